"""The pictures of findings' examples, small enough to be embedded in the page."""

import base64
import io
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_bounds.dashboard.gallery import Gallery, displayable
from lightning_bounds.dashboard.report.data import Thumbnail
from lightning_bounds.diagnosis.finding import Finding

_LARGEST_SIDE = 128


def _png(pixels: NDArray[Any]) -> str:
    from PIL import Image

    image, file = Image.fromarray(np.rint(255 * pixels).astype(np.uint8)), io.BytesIO()
    image.thumbnail((_LARGEST_SIDE, _LARGEST_SIDE))
    image.save(file, "png")
    return base64.b64encode(file.getvalue()).decode()


def thumbnails(galleries: Iterable[Gallery], findings: Sequence[Finding]) -> list[Thumbnail]:
    """The pictures of the galleries that belong to one of these findings."""
    return [
        Thumbnail(
            findings.index(gallery.finding), int(picture.position), picture.label, picture.prediction, _png(image)
        )
        for gallery in galleries
        if gallery.finding in findings
        for picture, image in zip(gallery.pictures, displayable([p.pixels for p in gallery.pictures]), strict=True)
    ]
