"""A grid of the images that a finding lists."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from lightning_bounds.dashboard import drawing
from lightning_bounds.diagnosis.finding import Finding

if TYPE_CHECKING:
    from matplotlib.figure import Figure

COLUMNS, ROWS = 4, 2
_CAPTION_LENGTH = 13


@dataclass(frozen=True)
class Picture:
    """One example. `pixels` has the shape (height, width, 1 or 3), on any scale."""

    position: int
    pixels: NDArray[Any]
    label: str
    prediction: str


@dataclass(frozen=True)
class Gallery:
    title: str
    pictures: Sequence[Picture]
    finding: Finding | None = None


def displayable(images: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
    """The images with each channel stretched to [0, 1] over all of them, which undoes a normalisation."""
    values = np.ma.masked_invalid(np.concatenate([image.reshape(-1, image.shape[-1]) for image in images]))
    low, high = values.min(0).filled(0.0), values.max(0).filled(1.0)
    span = np.where(high > low, high - low, 1.0)
    scaled = (np.nan_to_num((image - low) / span).clip(0, 1) for image in images)
    return [np.broadcast_to(image, (*image.shape[:2], 3)) for image in scaled]


def gallery_figure(gallery: Gallery) -> "Figure":
    """Each image with its position in the corner, above its label and its prediction."""
    figure = drawing.new_figure(drawing.MAX_LABELS, gallery.title)
    figure.set_layout_engine("none")
    axes = figure.add_axes((0.0, 0.0, 1.0, 0.86), xlim=(0, COLUMNS), ylim=(ROWS, 0))
    axes.set_axis_off()
    width, height = figure.get_size_inches() * (1 / COLUMNS, 0.86 / ROWS)
    images = displayable([picture.pixels for picture in gallery.pictures]) if gallery.pictures else []
    for number, (picture, image) in enumerate(zip(gallery.pictures, images, strict=True)):
        top, centre = number // COLUMNS, number % COLUMNS + 0.5
        inches = min(0.94 * width / image.shape[1], 0.72 * height / image.shape[0])  # Of one pixel.
        half, bottom = inches * image.shape[1] / width / 2, top + inches * image.shape[0] / height
        axes.imshow(image, extent=(centre - half, centre + half, bottom, top), aspect="auto")
        box = {"facecolor": "white", "linewidth": 0, "pad": 0.8, "alpha": 0.85}
        axes.text(centre - half, top + 0.01, str(picture.position), size=drawing.SMALL, va="top", bbox=box)
        is_wrong = picture.prediction != picture.label
        lines = (
            (picture.label, "black"),
            (picture.prediction and f"→ {picture.prediction}", drawing.VERMILLION if is_wrong else "0.3"),
        )
        for row, (text, colour) in enumerate(lines):
            style: dict[str, Any] = {"size": drawing.SMALL, "color": colour, "ha": "center", "parse_math": False}
            axes.text(centre, bottom + 0.115 * (row + 1), drawing.shortened(text, _CAPTION_LENGTH), **style)
    return figure
