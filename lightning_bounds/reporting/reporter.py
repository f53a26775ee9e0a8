"""Sends a monitor's values to its history and the loggers, and its notes to the user."""

import sys
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from torch.nn.parameter import is_lazy

from lightning_bounds.dashboard.gallery import Gallery
from lightning_bounds.dashboard.keys import as_float32, in_stage, is_headline
from lightning_bounds.dashboard.notes import Note, NoteKind, Notes
from lightning_bounds.dashboard.report.data import RunResults
from lightning_bounds.dashboard.tables import closing_summary
from lightning_bounds.errors import InternalErrorWarning, MonitorWarning, UserCodeError
from lightning_bounds.reporting.csv import CsvAdapter
from lightning_bounds.reporting.files import RunFolder
from lightning_bounds.reporting.history import History
from lightning_bounds.reporting.loggers import LoggerAdapter, Sender, Update, is_a
from lightning_bounds.reporting.mlflow import MlflowAdapter
from lightning_bounds.reporting.space import is_out_of_space, require_room, survive_full_folder
from lightning_bounds.reporting.tensorboard import TensorBoardAdapter
from lightning_bounds.reporting.wandb import WandbAdapter

_RESERVE = 16 << 20
_ADAPTERS: dict[str, type[LoggerAdapter]] = {
    "TensorBoardLogger": TensorBoardAdapter,
    "CSVLogger": CsvAdapter,
    "MLFlowLogger": MlflowAdapter,
    "WandbLogger": WandbAdapter,
}
_has_terminal = ContextVar("has_terminal", default=True)


def _adapter(logger: Any, sender: Sender) -> LoggerAdapter:
    return next((kind for name, kind in _ADAPTERS.items() if is_a(logger, name)), LoggerAdapter)(logger, sender)


@contextmanager
def without_terminal() -> Iterator[None]:
    """Monitors keep their notes meanwhile, and leave it to the caller to `show` them."""
    token = _has_terminal.set(False)
    try:
        yield
    finally:
        _has_terminal.reset(token)


def show(text: str, kind: NoteKind) -> None:
    """Many scripts silence warnings, and some turn them into errors. Either way the text is shown, once."""
    category = InternalErrorWarning if kind is NoteKind.INTERNAL_ERROR else MonitorWarning
    with warnings.catch_warnings(record=True) as would_be_shown, suppress(MonitorWarning):
        if kind.is_warning:
            warnings.warn(text, category, stacklevel=1)
    if would_be_shown:
        warnings.warn(text, category, stacklevel=1)
    else:
        with suppress(OSError, ValueError):  # A closed pipe, or a terminal that cannot show a class name.
            print(text, file=sys.stderr, flush=True)


class Reporter:
    """Lives for one `fit`, `validate` or `test`. Every rank keeps the history, and only the first writes or prints."""

    def __init__(self, trainer: Trainer, name: str, prefix: str, history: History, *, uploads_images: bool) -> None:
        self.history = history
        self._name, self._prefix = name, prefix
        self._stage = trainer.state.fn.value if trainer.state.fn else ""
        self._is_first_rank = trainer.is_global_zero
        sender = Sender(name, prefix, self._stage, uploads_images)
        self._adapters = [_adapter(logger, sender) for logger in trainer.loggers if self._is_first_rank]
        weights = (p for p in trainer.lightning_module.parameters() if not is_lazy(p))
        # A checkpoint with two moments for each weight, beside the one that it replaces.
        self._reserve = _RESERVE + 6 * sum(weight.numel() * weight.element_size() for weight in weights)
        self._unwritten: dict[str, float] = {}
        self._has_new_notes = False
        self._last_step: int | None = None
        self.told: Notes = {}  # The notes of this call alone.

    def _tag(self, key: str) -> str:
        return self._prefix + in_stage(key, self._stage)

    def headlines(self, values: Mapping[str, Any]) -> dict[str, float]:
        """The headline values among `values`, by their tags and as loggers store them."""
        return {self._tag(key): as_float32(key, values[key]) for key in filter(is_headline, values)}

    def tell(self, *notes: Note) -> None:
        """Keep the notes. The terminal gets the first on each subject, TensorBoard and the history the latest."""
        new = {note.text: note.kind for note in notes if (note.kind, note.subject) not in self.history.notes}
        for note in notes:
            self.told[note.kind, note.subject] = note
            self._has_new_notes |= self.history.add_note(note)
        for text, kind in new.items() if self._is_first_rank and _has_terminal.get() else ():
            show(f"{self._name}: {text}", kind)

    def record(self, labels: Mapping[str, Any], values: Mapping[str, float], unlogged: Mapping[str, float]) -> None:
        """Add a measurement to the history. Its `values` reach the loggers with the next `flush`."""
        self.history.records.append({"stage": self._stage, **labels, **values, **unlogged})
        self._unwritten.update(values)

    def flush(self, step: int, epoch: int) -> None:
        """Write what is new to the loggers, at the x-coordinate `step`."""
        values, has_new_notes = self._unwritten, self._has_new_notes
        self._unwritten, self._has_new_notes = {}, False
        if not self._is_first_rank or not (values or has_new_notes):
            return
        keys = {self._tag(key): key for key in values}
        # Outside `fit` the headlines go through the module's `log`, so that `validate` and `test` return them.
        plotted = {tag: key for tag, key in keys.items() if self._stage == "fit" or not is_headline(key)}
        scalars = {tag: as_float32(key, values[key]) for tag, key in plotted.items()}
        self._to_each_logger(lambda to: to.write(Update(step, epoch, scalars, keys, self.history, has_new_notes)))
        self._last_step = step if values else self._last_step

    def draw_figures(self, galleries: Callable[[], list[Gallery]], *, is_last: bool) -> None:
        if (step := self._last_step) is not None:
            self._to_each_logger(lambda to: to.draw(self.history, galleries, step, is_last=is_last))

    def print_summary(self) -> None:
        if self._last_step is not None:
            from rich.console import Console

            records = [record for record in self.history.records if record["stage"] == self._stage]
            summary = closing_summary(records, self.history.notes.values(), self.history.diagnosed)
            with suppress(OSError, ValueError):
                Console().print(f"\n{self._name} {self._prefix}", style="bold", markup=False, highlight=False, end="")
                Console().print("", summary)

    def publish(
        self, results: RunResults, folder: RunFolder | None, uploaders: Collection[tuple[str, str]]
    ) -> str | None:
        """Write the report of all the monitors to the folder and the loggers. Returns the page's path, if any.

        `uploaders` are the identities of the monitors whose pictures may leave this machine.
        """
        page = None
        try:
            if folder and any(adapter.logger is folder.logger for adapter in self._adapters):  # It is not full.
                page = folder.write(results, self._reserve, uploaders)
        except OSError as error:
            text = f"The report could not be written. `save_report(path)` writes it elsewhere. {error}"
            self.tell(Note(NoteKind.LOGGER_FAILED, "report", text))
        for_upload = results.without_pictures(but_of=uploaders)
        self._to_each_logger(lambda to: to.publish(results if to.is_local() else for_upload))
        return page

    def _to_each_logger(self, write: Callable[[LoggerAdapter], None]) -> None:
        for adapter in list(self._adapters):
            try:
                require_room(adapter.logger.save_dir, self._reserve)
                survive_full_folder(adapter.logger, partial(self._failed, adapter))
                write(adapter)
            except (UserCodeError, OSError) as error:
                self._failed(adapter, error)

    def _failed(self, adapter: LoggerAdapter, error: Exception) -> None:
        name = type(adapter.logger).__name__
        text = f"Values are missing from {name}, though not from the monitor's `history`. {error}"
        if is_out_of_space(error):
            adapter.recover()
            self._adapters = [other for other in self._adapters if other is not adapter]
            text = f"The folder of {name} is full, so the monitor writes no more to it. Its `history` goes on. {error}"
        self.tell(Note(NoteKind.LOGGER_FAILED, name, text))
