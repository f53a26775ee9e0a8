"""The callbacks' base class. It keeps their state between runs, and passes Lightning's hooks to a `MonitorRun`."""

import math
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import lightning.pytorch
import pytorch_lightning
from lightning.pytorch import LightningModule, Trainer

from lightning_bounds.dashboard.findings import findings
from lightning_bounds.dashboard.notes import as_texts
from lightning_bounds.dashboard.report.data import RunResults
from lightning_bounds.diagnosis.examples import Columns
from lightning_bounds.diagnosis.finding import Finding
from lightning_bounds.engine import trainer_access
from lightning_bounds.engine.checkpoint import EvaluatedCheckpoint
from lightning_bounds.engine.failures import Phase, attempt, explained
from lightning_bounds.engine.mailbox import Mailbox
from lightning_bounds.engine.options import Options
from lightning_bounds.engine.quantity import Quantity
from lightning_bounds.engine.results import Contributor, conclude, results_so_far
from lightning_bounds.engine.run import MonitorRun
from lightning_bounds.engine.splits import Splits
from lightning_bounds.errors import CannotMeasureError, ConfigurationError
from lightning_bounds.reporting.files import save_page
from lightning_bounds.reporting.history import DETAIL_BYTES, History
from lightning_bounds.reporting.reporter import Reporter

if TYPE_CHECKING:
    Callback = lightning.pytorch.Callback
else:

    class Callback(lightning.pytorch.Callback, pytorch_lightning.Callback):
        """A callback that the Trainers of both `lightning` and `pytorch_lightning` accept."""


class MeasuringCallback(Callback):
    """Finds the model's call and measures quantities on it. By itself it never changes training."""

    def __init__(self, options: Options, quantities: Sequence[Quantity]) -> None:
        self._options = options
        self._quantities = quantities
        self._history = History()
        self._mailbox = Mailbox()
        self._run: MonitorRun | None = None
        self._trainer: Trainer | None = None  # During a run.
        self._is_first_rank = True
        self._page: str | None = None  # The path of the report, until it has been printed.
        self._stage: str | None = None
        self._checkpoint: EvaluatedCheckpoint | None = None
        # How many records at the history's start came with an evaluated checkpoint, and not from a run of this monitor.
        self._borrowed = 0
        # Lightning forgets the loaders that were passed to `fit`, and a later `test` compares with them.
        self._trained_on: WeakKeyDictionary[LightningModule, list[Any]] | None = None

    @property
    def history(self) -> list[dict[str, Any]]:
        """One dict per measurement: `stage`, `epoch`, `step` (the global step), and the values by unprefixed key."""
        self._collect()
        return self._history.records

    @property
    def notes(self) -> list[str]:
        """What the monitor has said about what it inferred and what it skipped, each in its latest form."""
        self._collect()
        return as_texts(self._history.notes.values())

    @property
    def findings(self) -> list[Finding]:
        """What the latest measurement shows in the light of the earlier ones, in order of harm."""
        self._collect()
        return findings(self._history.records, self._history.notes.values(), self._history.diagnosed)

    def examples(self, split: str) -> Columns:
        """The latest results for single examples, as columns that `pandas.DataFrame` takes.

        Args:
            split: "train" for the examples of the probe, "validation" or "test".

        Returns:
            NumPy arrays: `index`, the position in the data set, or -1 where that cannot be known; `label`;
            `prediction`; `loss`; `suspicion`, a weighted mean of the measurements' losses, higher for examples
            that are likelier mislabelled; and `path`, if the data set lists its files. For a regression, `label` is
            the target; it and `prediction` are NaN unless they are one number per example.
        """
        self._collect()
        if split not in ("train", "validation", "test"):
            raise ConfigurationError(f'`split` must be "train", "validation" or "test", got {split!r}.')
        if split not in self._history.examples:
            raise CannotMeasureError(
                f'There is no record of the examples in "{split}". ClassGapMonitor and BoundsMonitor keep one from '
                "their first measurement on, unless examples have several labels, pixels or tokens. No checkpoint "
                "holds it."
            )
        return {name: column.copy() for name, column in self._history.examples[split].items()}

    def save_report(self, path: str | os.PathLike[str]) -> Path:
        """Write the report of the run so far: one HTML file that needs no network.

        It covers the other monitors of the last Trainer too. Of several ranks, only the first writes.

        Args:
            path: The file to write. Its folder is made if there is none.

        Returns:
            That path.
        """
        from lightning_bounds.dashboard.report.page import render_page

        return save_page(render_page(self._results()), path) if self._is_first_rank else Path(path)

    def _results(self) -> RunResults:
        self._collect()
        if self._run is not None and self._trainer is not None:
            company = [monitor for monitor in self._monitors_of(self._trainer) if monitor._options.report]
            return results_so_far(
                self._trainer, [m._as_contributor() for m in (company if self in company else [self])]
            )
        if self._history.results is None and not self._history.records:
            raise CannotMeasureError("There is nothing to report yet. Call `fit`, `validate` or `test` first.")
        return self._history.results or RunResults(type(self).__name__, [self._as_contributor().results([])])

    def _monitors_of(self, trainer: Trainer) -> list["MeasuringCallback"]:
        """A monitor whose hooks another callback calls is not in the Trainer's list, and stands alone."""
        found = [callback for callback in trainer_access.callbacks(trainer) if isinstance(callback, MeasuringCallback)]
        return found if self in found else [self]

    def _as_contributor(self) -> Contributor:
        return Contributor(type(self).__name__, self._options, self._history, self._run)

    @property
    def state_key(self) -> str:
        return self._generate_state_key(prefix=self._options.prefix)

    def state_dict(self) -> dict[str, Any]:
        return self._stored(DETAIL_BYTES)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        records = self._history.records
        if self._stage in (None, "fit"):
            self._restore(state_dict)
            self._borrowed = 0
        elif not any(record["stage"] == "fit" for record in records[self._borrowed :]):
            # The checkpoint's training goes before the evaluations. A live run's is never cut back to a checkpoint.
            evaluations = records[self._borrowed :]
            self._restore(state_dict)
            self._borrowed = len(records)
            records += evaluations

    def _stored(self, detail_bytes: float) -> dict[str, Any]:
        memory = {name: value for quantity in self._quantities for name, value in quantity.state.stored().items()}
        return {**self._history.stored(detail_bytes), "memory": memory}

    def _restore(self, state: dict[str, Any]) -> None:
        self._history.restore(state)
        for quantity in self._quantities:
            quantity.state = quantity.state.restored(state["memory"])

    def _collect(self) -> None:
        """Take over what a spawned process left. The next spawned one does so too, if the parent has not looked."""
        if (state := self._mailbox.receive()) is not None:
            self._restore_spawned(state)

    def _restore_spawned(self, state: dict[str, Any]) -> None:
        self._restore(state)
        self._history.take_over(state)

    def __getstate__(self) -> dict[str, Any]:
        self._collect()
        return {**vars(self), "_run": None, "_trainer": None, "_checkpoint": None, "_trained_on": None}

    def _pass_on(self, hook: Callable[..., None], *args: Any) -> None:
        if self._run is not None:
            with self._run.budget.spending(), self._run.guarded():
                hook(self._run, *args)

    def _begin(self, trainer: Trainer) -> None:
        name, options = type(self).__name__, self._options
        reporter = Reporter(trainer, name, options.prefix, self._history, uploads_images=options.upload_images)
        trained_on = self._trained_on.get(trainer.lightning_module, []) if self._trained_on else []
        run = MonitorRun(trainer, self._options, self._quantities, reporter, Splits(trainer, self._options, trained_on))
        run.labels = {} if self._checkpoint is None else self._checkpoint.labels
        self._run, self._trainer = run if run.begin() else None, trainer

    def _end(self) -> None:
        self._pass_on(MonitorRun.close)
        if self._checkpoint is not None:
            self._checkpoint.close()
        self._run = self._trainer = self._stage = self._checkpoint = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._end()
        self._stage, self._is_first_rank = stage, trainer.is_global_zero
        self._checkpoint = EvaluatedCheckpoint(trainer) if stage in ("validate", "test") else None
        if trainer.is_global_zero:
            self._collect()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":  # After Lightning's own table of results.
            self._conclude(trainer)
        if trainer.is_global_zero and trainer_access.forks_or_spawns(trainer):
            self._pass_on(lambda _: self._mailbox.send({**self._stored(math.inf), **self._history.unstored()}))
        self._end()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        monitors = self._monitors_of(trainer)
        if self is monitors[0]:
            for monitor in monitors if isinstance(exception, KeyboardInterrupt) else ():
                monitor._pass_on(MonitorRun.draw_figures)
            self._report(trainer, type(exception).__name__)
        self._print_path()
        self._end()

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._begin(trainer)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._pass_on(MonitorRun.start_training)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._pass_on(MonitorRun.before_training_batch, batch, batch_idx)

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Any) -> None:
        self._pass_on(MonitorRun.before_backward)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._pass_on(MonitorRun.after_training_batch)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._pass_on(MonitorRun.end_training_epoch)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._trained_on = WeakKeyDictionary({pl_module: trainer_access.training_loaders(trainer)})
        self._pass_on(MonitorRun.end_training)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._conclude(trainer)

    def _conclude(self, trainer: Trainer) -> None:
        """The Trainer's first monitor writes the report for all, and its last prints the path below the summaries."""
        if self is self._monitors_of(trainer)[0]:
            self._report(trainer)
        if self._options.summary:
            self._pass_on(lambda run: run.reporter.print_summary())
        self._print_path()

    def _report(self, trainer: Trainer, interruption: str = "") -> None:
        monitors = self._monitors_of(trainer)
        if self._run is not None and self._run.phase is not Phase.STOPPING and trainer.is_global_zero:
            page = attempt(conclude, trainer, [monitor._as_contributor() for monitor in monitors], interruption)
            if isinstance(page, Exception):
                self._run.reporter.tell(*explained({"report": page}))
            elif any(monitor._options.summary for monitor in monitors):
                monitors[-1]._page = page

    def _print_path(self) -> None:
        page, self._page = self._page, None
        if page is not None:
            with suppress(OSError, ValueError):  # A closed pipe, or a terminal that cannot show the path.
                print(f"Report: {page}", flush=True)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit":
            self._begin(trainer)
        self._pass_on(MonitorRun.start_held_out_pass)

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._pass_on(MonitorRun.before_held_out_batch, batch, dataloader_idx)

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._pass_on(MonitorRun.after_held_out_batch, batch, dataloader_idx)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._pass_on(MonitorRun.end_held_out_pass)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._pass_on(MonitorRun.flush)

    on_test_start = on_validation_start
    on_test_batch_start = on_validation_batch_start
    on_test_batch_end = on_validation_batch_end
    on_test_epoch_end = on_validation_epoch_end
    on_test_end = on_validation_end


def rehearse(monitor: MeasuringCallback, training_batch: Callable[[], Any]) -> None:
    """Let a monitor that sees no `fit` learn from a training step. See `Discovery.rehearse`."""
    monitor._pass_on(MonitorRun.rehearse, training_batch)


def results_of(monitor: MeasuringCallback) -> RunResults:
    """What the monitor's `save_report` would show."""
    return monitor._results()
