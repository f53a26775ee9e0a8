"""Reads the images that findings list. They are read only for a logger that is about to draw them, or the report."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import DataLoader

from lightning_bounds.dashboard.findings import heading
from lightning_bounds.dashboard.gallery import COLUMNS, ROWS, Gallery, Picture
from lightning_bounds.diagnosis.examples import Columns
from lightning_bounds.diagnosis.finding import Finding
from lightning_bounds.errors import CannotMeasureError
from lightning_bounds.graph.inputs import example_count, tensors_in
from lightning_bounds.reporting.history import History
from lightning_bounds.sampling.samples import LoaderSample

MAX_GALLERIES = 12
_SMALLEST_SIDE, _LARGEST_SIDE = 8, 256
_CHANNELS = (1, 3, 4)


def images_in(batch: Any) -> Tensor | None:
    """The first tensor that holds an image per example, in the shape (examples, height, width, 1 or 3)."""
    for tensor in tensors_in(batch):
        if tensor.ndim not in (3, 4) or len(tensor) != example_count(batch) or tensor.is_complex() or tensor.is_sparse:
            continue
        if tensor.ndim == 3:  # Unless it is square, it is likelier a sequence.
            images = tensor[..., None] if tensor.shape[1] == tensor.shape[2] else tensor[..., :0, None]
        else:
            images = tensor.movedim(1, 3) if tensor.shape[1] in _CHANNELS else tensor
        if images.shape[3] in _CHANNELS and min(images.shape[1:3]) >= _SMALLEST_SIDE:
            return images[..., :3]
    return None


def _read(loader: DataLoader[Any], positions: Sequence[int]) -> dict[int, NDArray[Any]]:
    found: list[NDArray[Any]] = []

    def keep(batch: Any) -> None:
        if (images := images_in(batch)) is not None:
            stride = math.ceil(max(images.shape[1:3]) / _LARGEST_SIDE)
            found.extend(images[:, ::stride, ::stride].detach().float().cpu().numpy())

    with suppress(CannotMeasureError):  # The finding stands without its pictures.
        LoaderSample(loader, positions, keep=False).read(keep)
    return dict(zip(positions, found, strict=True)) if len(found) == len(positions) else {}


def _picture(position: int, pixels: NDArray[Any], columns: Columns, names: Sequence[str] | None) -> Picture:
    def spelled(value: Any) -> str:
        if isinstance(value, np.floating):
            return "" if np.isnan(value) else f"{value:.3g}"
        return names[value] if names else f"class {value}"

    row = np.flatnonzero(columns["index"] == position)[0]
    return Picture(position, pixels, spelled(columns["label"][row]), spelled(columns["prediction"][row]))


def galleries(history: History, loader_of: Callable[[str], DataLoader[Any] | None]) -> list[Gallery]:
    """The first examples of each of the latest findings, for the splits that have a loader of images."""
    shown: dict[Finding, Sequence[int]] = {f: f.examples[: COLUMNS * ROWS] for f in history.diagnosed if f.examples}
    shown = dict(list(shown.items())[:MAX_GALLERIES])
    images = {}
    for split in {finding.split for finding in shown if finding.split}:
        if (loader := loader_of(split)) is not None:
            images[split] = _read(loader, sorted({p for f, own in shown.items() if f.split == split for p in own}))
    found, names = [], history.shown_names
    for finding, positions in shown.items():
        if finding.split and (read := images.get(finding.split)):
            classes = ", ".join(names[label] if names else f"class {label}" for label in finding.classes[:2])
            classes += " and more" * (len(finding.classes) > 2)
            subject = heading(finding) + f": {classes}" * bool(classes)
            title = (
                f"{subject[:56]}\n{len(positions)} of {len(finding.examples):,} in {finding.split}; label → prediction"
            )
            columns = history.examples[finding.split]
            pictures = [_picture(position, read[position], columns, names) for position in positions]
            found.append(Gallery(f"{title}; epoch {history.records[-1]['epoch']}", pictures, finding))
    return found
