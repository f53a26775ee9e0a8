"""What TensorBoard gets beyond scalars: descriptions, the Custom Scalars layout, texts and figures."""

import math
import textwrap
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from time import perf_counter
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

import lightning_bounds.figures as figures
from lightning_bounds.dashboard.findings import findings, heading, where_examples
from lightning_bounds.dashboard.gallery import Gallery, gallery_figure
from lightning_bounds.dashboard.keys import KINDS, entry_of, without_loader
from lightning_bounds.dashboard.layout import charted_tag, is_charted, layout
from lightning_bounds.dashboard.records import Records
from lightning_bounds.dashboard.wording import as_markdown_text, as_markdown_with_code
from lightning_bounds.diagnosis.finding import Finding
from lightning_bounds.errors import CannotMeasureError
from lightning_bounds.isolation.state import preserved
from lightning_bounds.reporting.loggers import LoggerAdapter, Update

# Figures are drawn at the first and the last measurement, and between them for at most this share of the time.
_FIGURE_SHARE = 0.002

# TensorBoard serves only a run's last layout, so all monitors of a logger add to one. Tags map to (prefix, key).
_LOGGED: WeakKeyDictionary[Any, dict[str, tuple[str, str]]] = WeakKeyDictionary()


class TensorBoardAdapter(LoggerAdapter):
    """One monitor's access to one TensorBoardLogger, whose private members are read only here."""

    def __init__(self, logger: Any, prefix: str, name: str) -> None:
        super().__init__(logger)
        self._logger_prefix = f"{logger._prefix}{logger.LOGGER_JOIN_CHAR}" if logger._prefix else ""
        self._prefix = self._logger_prefix + prefix
        self._name = name
        self._next_drawing = 0.0
        self._records_drawn = self._galleries_drawn = 0

    def write(self, update: Update) -> None:
        written = self._introduce(update.scalars, update.keys, update.step)
        if update.scalars:
            self._log({tag: value for tag, value in update.scalars.items() if tag not in written}, update)
        notes = update.history.notes.values()
        if update.has_new_notes:
            self._write_notes(dict.fromkeys(note.text for note in notes), update.step)
        records, diagnosed = (update.history.records, update.history.diagnosed) if update.keys else ([], [])
        self._write_findings(findings(records, notes, diagnosed), update.step)

    def recover(self) -> None:
        """A writer that has failed raises at every later call, so the logger is made to open another file."""
        self.logger._experiment = None
        _LOGGED.pop(self.logger, None)

    def _introduce(self, values: Mapping[str, float], keys: Mapping[str, str], step: int) -> set[str]:
        """Lay out the tags that are new, and write their first value, which alone can carry a description.

        `keys` gives each tag's key. Returns the tags that were written.
        """
        from tensorboard.compat.proto.summary_pb2 import DATA_CLASS_SCALAR, Summary, SummaryMetadata

        logged, own = _LOGGED.setdefault(self.logger, {}), self._logger_prefix
        for tag, value in values.items():
            if (copy := charted_tag(own + tag)) != own + tag and is_charted(without_loader(keys[tag])):
                self.logger.experiment.add_scalar(copy, value, step)
        if not (new := [tag for tag in keys if tag not in logged]):
            return set()
        for tag in new:
            key = without_loader(keys[tag])
            logged[tag] = own + tag.removesuffix(key), key
        self.logger.experiment.add_custom_scalars(layout(logged.values()))
        if type(self.logger).log_metrics.__qualname__ != "TensorBoardLogger.log_metrics":
            return set()  # A subclass may filter or rename what it is given.
        summary, written = Summary(), set()
        for tag in new:
            if tag in values and (entry := entry_of(keys[tag])) is not None:
                meaning = as_markdown_text(f"{entry.meaning[0].upper()}{entry.meaning[1:]}.")
                metadata = SummaryMetadata(
                    summary_description=f"{meaning}\n\n**{entry.kind.capitalize()}:** {KINDS[entry.kind]}.",
                    plugin_data=SummaryMetadata.PluginData(plugin_name="scalars"),
                    data_class=DATA_CLASS_SCALAR,
                )
                summary.value.add(tag=own + tag, simple_value=values[tag], metadata=metadata)
                written.add(tag)
        self.logger.experiment._get_file_writer().add_summary(summary, step)
        return written

    def _write_notes(self, notes: Iterable[str], step: int) -> None:
        # Indented, Markdown shows it as it is, whatever the class and module names hold.
        text = textwrap.indent("\n\n".join(map(_wrapped, notes)), "    ")
        self.logger.experiment.add_text(f"{self._prefix}notes/{self._name}", text, step)

    def _write_findings(self, found: Iterable[Finding], step: int) -> None:
        paragraphs = [
            f"**{heading(finding)}.** {as_markdown_text(finding.text)}"
            + (f" *What to try:* {as_markdown_with_code(finding.advice)}" if finding.advice else "")
            + (f" {as_markdown_text(where_examples(finding))}" if finding.examples else "")
            for finding in found
        ]
        if paragraphs:
            self.logger.experiment.add_text(f"{self._prefix}findings/{self._name}", "\n\n".join(paragraphs), step)

    def draw(self, records: Records, galleries: Callable[[], list[Gallery]], step: int, *, is_last: bool) -> None:
        start = perf_counter()
        if len(records) == self._records_drawn or (start < self._next_drawing and not is_last):
            return
        self._next_drawing = math.inf  # If it fails, only the last drawing is tried again.
        self._records_drawn, stage = len(records), records[-1]["stage"]
        shown = [record for record in records if record["stage"] == stage]
        with preserved(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
            prefix = self._prefix + "test_" * (stage == "test")
            for name in figures.__all__:
                with suppress(CannotMeasureError):
                    self._write_figure(f"{prefix}figures/{name}", getattr(figures, name)(shown), step)
            found = galleries()
            # TensorBoard would go on showing the images of a finding that is gone.
            gone = [Gallery("No further finding has examples now", ())] * (self._galleries_drawn - len(found))
            for rank, gallery in enumerate([*found, *gone], 1):
                self._write_figure(f"{prefix}finding_examples/{rank}", gallery_figure(gallery), step)
            self._galleries_drawn = len(found)
        self._next_drawing = start + (perf_counter() - start) / _FIGURE_SHARE

    def _write_figure(self, tag: str, figure: Any, step: int) -> None:
        from matplotlib.backends.backend_agg import FigureCanvasAgg

        canvas = FigureCanvasAgg(figure)
        canvas.draw()  # type: ignore[no-untyped-call]
        pixels = np.asarray(canvas.buffer_rgba())[..., :3]  # type: ignore[no-untyped-call]
        self.logger.experiment.add_image(tag, pixels, step, dataformats="HWC")


def _wrapped(text: str) -> str:
    return "\n".join(textwrap.fill(line, 110, break_on_hyphens=False) for line in text.splitlines())
