"""Sends values to the Trainer's callbacks and loggers, and tells the user each thing once."""

import math
import re
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer

from lightning_bounds.dashboard.keys import is_headline, is_upper_bound, without_loader
from lightning_bounds.dashboard.tables import summary_table
from lightning_bounds.engine import trainer_access
from lightning_bounds.reporting.history import History
from lightning_bounds.reporting.tensorboard import Board

_FLOAT32_MAX = torch.finfo(torch.float32).max
_ON_HELD_OUT = ("class_gap", "group_gap", "subtask_gap", "certified", "robust")


class MonitorWarning(UserWarning):
    """A monitor skipped a measurement, or has a reservation about one. Training goes on."""


def _as_float32(key: str, value: float) -> float:
    """Loggers store float32, and an upper bound must not be rounded down on the way."""
    rounded = np.float32(min(max(value, -_FLOAT32_MAX), _FLOAT32_MAX))
    if is_upper_bound(key) and float(rounded) < value:
        rounded = np.nextafter(rounded, np.float32(math.inf))
    return float(rounded)


def _print(text: str) -> None:
    with suppress(OSError, ValueError):  # A closed pipe, or a terminal that cannot show a class name.
        print(text, file=sys.stderr, flush=True)


def _warn_or_print(text: str) -> None:
    """Many scripts silence warnings, and some turn them into errors. Either way the text is shown, once."""
    with warnings.catch_warnings(record=True) as shown, suppress(MonitorWarning):
        warnings.warn(text, MonitorWarning, stacklevel=1)
    if shown:
        warnings.warn(text, MonitorWarning, stacklevel=1)
    else:
        _print(text)


class Writer:
    """The history's `notes` map each topic that the user has been told about to what was said."""

    def __init__(self, trainer: Trainer, name: str, prefix: str, history: History) -> None:
        self._trainer = trainer
        self._name = name
        self._prefix = prefix
        self._records, self._notes = history.records, history.notes
        self._boards = {
            id(logger): Board(logger, prefix, name)
            for logger in trainer.loggers
            if trainer_access.is_a(logger, "TensorBoardLogger")
        }
        self._unplotted: dict[str, float] = {}
        self._new_keys: dict[str, str] = {}
        self._has_new_notes = False
        self._last_step: int | None = None

    def tag(self, key: str) -> str:
        # The gap to the test split must not continue the curve of the gap to the validation split.
        split = "test_" if self._trainer.testing and without_loader(key).startswith(_ON_HELD_OUT) else ""
        return f"{self._prefix}{split}{key}"

    def offer(self, values: Mapping[str, Any]) -> None:
        """Make the headline values visible to ModelCheckpoint and EarlyStopping."""
        for key in filter(is_headline, values):
            value = torch.tensor(_as_float32(key, values[key]), dtype=torch.float32)
            trainer_access.offer_to_callbacks(self._trainer, self.tag(key), value)

    def hold_place_for(self, watcher: Any) -> None:
        """A watcher ends the run if its key is missing or not finite, so until there is a value it sees the worst."""
        worst = torch.tensor(_FLOAT32_MAX if watcher.mode == "min" else -_FLOAT32_MAX, dtype=torch.float32)
        trainer_access.offer_to_callbacks(self._trainer, watcher.monitor, worst, keep_existing=True)

    def publish(self, values: Mapping[str, float]) -> None:
        self.offer(values)
        self._new_keys.update((self.tag(key), key) for key in values)
        for key, value in values.items():
            if is_headline(key) and self._trainer.state.fn != "fit":
                # Only what goes through `log` is returned by `validate` and `test`.
                self._trainer.lightning_module.log(self.tag(key), _as_float32(key, value), add_dataloader_idx=False)
            else:
                self._unplotted[self.tag(key)] = _as_float32(key, value)

    def flush(self, *, at_train_epoch_end: bool = False) -> None:
        """Write to the loggers. This comes after the user's own epoch-end logging, which may choose the x-axis."""
        values, keys, has_new_notes = self._unplotted, self._new_keys, self._has_new_notes
        self._unplotted, self._new_keys, self._has_new_notes = {}, {}, False
        if not self._trainer.is_global_zero or not (keys or has_new_notes):
            return
        step = trainer_access.logger_step(self._trainer, at_train_epoch_end=at_train_epoch_end)
        self._last_step = step if keys else self._last_step

        def write(logger: Any) -> None:
            board = self._boards.get(id(logger))
            written = set() if board is None else board.introduce(values, keys, step)
            if values:
                rest = {tag: value for tag, value in values.items() if tag not in written}
                logger.log_metrics({**rest, "epoch": self._trainer.current_epoch}, step=step)
                logger.save()
            if board is not None:
                if has_new_notes:
                    board.write_notes(self._notes.values(), step)
                board.write_findings(self._records if keys else [], list(self._notes.values()), step)

        self._to_each_logger(write)
        if keys:
            self.draw_figures(is_last=False)

    def draw_figures(self, *, is_last: bool = True) -> None:
        try:
            for board in self._boards.values() if self._last_step is not None else ():
                board.draw(self._records, self._last_step or 0, is_last=is_last)
        except Exception as error:
            self.tell("figures", f"A figure could not be drawn: {error!r}", is_warning=True)

    def print_summary(self) -> None:
        if self._last_step is not None:
            from rich.console import Console

            with suppress(OSError, ValueError):
                Console().print(f"\n{self._name} {self._prefix}", style="bold", markup=False, highlight=False, end="")
                Console().print("", summary_table(self._records, max_classes=5, notes=list(self._notes.values())))

    def _to_each_logger(self, write: Callable[[Any], None]) -> None:
        for logger in self._trainer.loggers:
            try:
                write(logger)
            except Exception as error:
                self.tell(type(logger).__name__, f"{type(logger).__name__} failed: {error!r}", is_warning=True)

    def explain(self, causes: Mapping[str, str]) -> None:
        """Warn once of each quantity that was skipped, and together of those with one cause."""
        skipped = defaultdict(list)
        for title, cause in causes.items():
            if title not in self._notes:
                skipped[cause].append(title)
        for cause, titles in skipped.items():
            listed = " and the ".join(filter(None, [", the ".join(titles[:-1]), titles[-1]]))
            text = f"Skipped the {listed}. {cause}"
            self.tell(titles[0], text, is_warning=True)
            self._notes.update(dict.fromkeys(titles, text))

    def report(self, notes: list[str], reservations: list[str]) -> None:
        """A sentence that differs from an earlier one only in its numbers, other than a #1, is not said again."""
        for text in (*notes, *reservations):
            self.tell(re.sub(r"(?<![#\d])[\d.,]+", "", text)[:60], text, is_warning=text in reservations)

    def tell(self, topic: str, text: str, *, is_warning: bool = False) -> None:
        if topic in self._notes:
            return
        self._notes[topic] = text
        self._has_new_notes = True
        if self._trainer.is_global_zero:
            (_warn_or_print if is_warning else _print)(f"{self._name}: {text}")
