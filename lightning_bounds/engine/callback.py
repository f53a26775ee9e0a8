"""The callbacks' base class. It only passes Lightning's hooks on, and keeps errors from reaching the training loop."""

from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from lightning.pytorch import LightningModule, Trainer

from lightning_bounds.engine import trainer_access
from lightning_bounds.engine.namespaces import Callback
from lightning_bounds.engine.options import Options
from lightning_bounds.engine.quantity import Quantity
from lightning_bounds.engine.ranks import unsupported_strategy
from lightning_bounds.engine.run import Run
from lightning_bounds.errors import CannotMeasureError, ConfigurationError
from lightning_bounds.reporting.history import History, Record
from lightning_bounds.reporting.writer import Writer


class MeasuringCallback(Callback):
    """Finds the model's call and measures quantities on it. By itself it never changes training."""

    def __init__(self, options: Options, quantities: Sequence[Quantity]) -> None:
        self._options = options
        self._quantities = quantities
        self._history = History()
        self._run: Run | None = None
        self._stage: str | None = None
        # Lightning forgets the loaders that were passed to `fit`, and a later `test` compares with them.
        self._trained_on: WeakKeyDictionary[LightningModule, list[Any]] | None = None

    @property
    def history(self) -> list[Record]:
        """One dict per measurement: `stage`, `epoch`, `step` (the global step), and the values by unprefixed key."""
        self._history.collect()
        return self._history.records

    @property
    def notes(self) -> list[str]:
        """What the monitor has said about what it inferred and what it skipped."""
        self._history.collect()
        return list(dict.fromkeys(self._history.notes.values()))

    @property
    def state_key(self) -> str:
        return self._generate_state_key(prefix=self._options.prefix)

    def state_dict(self) -> dict[str, Any]:
        return self._history.state()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # `test(ckpt_path="best")` must not cut the history back to that epoch.
        if self._stage in (None, "fit") or not self._history.records:
            self._history.load(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        self._history.collect()
        return {**vars(self), "_run": None, "_trained_on": None}

    def _pass_on(self, event: Callable[..., None], *args: Any) -> None:
        if (run := self._run) is None:
            return
        try:
            event(run, *args)
        except Exception as error:
            if run.may_raise and isinstance(error, CannotMeasureError | ConfigurationError):
                raise
            run.writer.tell(event.__name__, f"A measurement failed, and the run goes on: {error!r}", is_warning=True)

    def _begin(self, trainer: Trainer) -> None:
        writer = Writer(trainer, type(self).__name__, self._options.prefix, self._history)
        if (refusal := unsupported_strategy(trainer)) is None:
            quantities = [q for q in self._quantities if trainer.state.fn == "fit" or not q.in_training_only]
            trained_on = self._trained_on.get(trainer.lightning_module, []) if self._trained_on else []
            self._run = Run(trainer, self._options, quantities, self._history, writer, trained_on)
        elif self._options.on_unsupported == "raise":
            raise CannotMeasureError(refusal)
        else:
            writer.tell("strategy", f"Nothing is measured. {refusal}", is_warning=True)

    def _end(self) -> None:
        self._pass_on(Run.close)
        self._run = self._stage = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._end()
        self._stage = stage
        if trainer.is_global_zero:
            self._history.collect()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._end()
        if trainer.is_global_zero and trainer_access.forks_or_spawns(trainer):
            self._history.send_home()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if isinstance(exception, KeyboardInterrupt):
            self._pass_on(lambda run: run.writer.draw_figures())
        self._end()

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._begin(trainer)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._pass_on(Run.start_training)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._pass_on(Run.before_training_batch, batch, batch_idx)

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Any) -> None:
        self._pass_on(Run.before_backward)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._pass_on(Run.after_training_batch)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._pass_on(Run.end_training_epoch)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._trained_on = WeakKeyDictionary({pl_module: trainer_access.training_loaders(trainer)})
        self._pass_on(lambda run: run.writer.draw_figures())

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._options.summary:
            self._pass_on(lambda run: run.writer.print_summary())

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit":
            self._begin(trainer)
        self._pass_on(Run.start_held_out_pass)

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        step_name = "test_step" if trainer.testing else "validation_step"
        self._pass_on(Run.before_held_out_batch, step_name, batch, dataloader_idx)

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._pass_on(Run.after_held_out_batch, batch, dataloader_idx)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._pass_on(Run.end_held_out_pass)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._pass_on(lambda run: run.writer.flush())

    on_test_start = on_validation_start
    on_test_batch_start = on_validation_batch_start
    on_test_batch_end = on_validation_batch_end
    on_test_epoch_end = on_validation_epoch_end
    on_test_end = on_validation_end
