"""What the loggers that show images have in common: when the figures are drawn, and which are."""

import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

import lightning_bounds.figures as figures
from lightning_bounds.dashboard.gallery import Gallery, gallery_figure
from lightning_bounds.errors import CannotMeasureError
from lightning_bounds.isolation.state import preserved
from lightning_bounds.reporting.history import History
from lightning_bounds.reporting.loggers import LoggerAdapter, Sender

# RGB pixels of the shape (height, width, 3), by tag.
Images = dict[str, NDArray[np.uint8]]

# Figures are drawn at the first and the last measurement, and between them for at most this share of the time.
_FIGURE_SHARE = 0.002


def _pixels(figure: Any) -> NDArray[np.uint8]:
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    canvas = FigureCanvasAgg(figure)
    canvas.draw()  # type: ignore[no-untyped-call]
    return np.asarray(canvas.buffer_rgba())[..., :3]  # type: ignore[no-untyped-call]


class MediaAdapter(LoggerAdapter, ABC):
    """Draws the figures for a logger, and the pictures of examples if that logger may have them."""

    def __init__(self, logger: Any, sender: Sender) -> None:
        super().__init__(logger, sender)
        self._next_drawing = 0.0
        self._records_drawn = self._galleries_drawn = 0

    def draw(self, history: History, galleries: Callable[[], list[Gallery]], step: int, *, is_last: bool) -> None:
        start, records, stage = perf_counter(), history.records, self._sender.stage
        if len(records) == self._records_drawn or (start < self._next_drawing and not is_last):
            return
        self._next_drawing = math.inf  # If it fails, only the last drawing is tried again.
        self._records_drawn = len(records)
        self._write_texts(history, step)
        shown, images = [record for record in records if record["stage"] == stage], {}
        with preserved(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
            prefix = self._image_prefix()
            for name in figures.__all__:
                with suppress(CannotMeasureError):
                    images[f"{prefix}figures/{name}"] = _pixels(getattr(figures, name)(shown))
            found = galleries() if self._sender.uploads_images or self.is_local() else []
            # The logger would go on showing the images of a finding that is gone.
            gone = [Gallery("No further finding has examples now", ())] * (self._galleries_drawn - len(found))
            for rank, gallery in enumerate([*found, *gone], 1):
                images[f"{prefix}finding_examples/{rank}"] = _pixels(gallery_figure(gallery))
        if images:
            self._write_images(images, step)
        self._galleries_drawn = len(found)
        self._next_drawing = start + (perf_counter() - start) / _FIGURE_SHARE

    def _image_prefix(self) -> str:
        return self._sender.prefix + "test_" * (self._sender.stage == "test")

    def _text_tag(self, kind: str) -> str:
        return f"{self._sender.prefix}{kind}/{self._sender.name}"

    def _write_texts(self, history: History, step: int) -> None:
        """Write the findings and the notes, if each is an upload that is too dear for every measurement."""

    @abstractmethod
    def _write_images(self, images: Images, step: int) -> None: ...
