"""A guarantee on the true error of the weights as they are."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from lightning_bounds.arguments import checked_integer, checked_number
from lightning_bounds.engine.callback import MeasuringCallback
from lightning_bounds.engine.options import Options
from lightning_bounds.errors import ConfigurationError
from lightning_bounds.quantities.certified_threat import CertifiedThreat, InputRange
from lightning_bounds.quantities.error_bound.ledger import Ledger
from lightning_bounds.quantities.error_bound.quantity import ErrorBound
from lightning_bounds.robustness.threat import PerChannel

COMPARED_EXAMPLES = 100_000


class ErrorBoundMonitor(MeasuringCallback):
    """Logs upper bounds on the true error of the weights as they are, overall and per class, from held-out data.

    With probability 1 - `delta`, all bounds of a `fit` hold together, resumes included, so they also hold for the
    checkpoint that was picked as best. `validate` allows for the whole run that made the weights, and gives no bound
    if that is not known. `test` takes a single look, for data that chose nothing. Each of their calls spends its own
    `delta`. The examples must be independent draws from the distribution that the network will meet; `notes` lists
    what was counted, and what could not be checked.

    Args:
        delta: The chance that any bound of the run is wrong.
        certified_radius: Also bound the error under any attack within this l-infinity radius.
        certified_effort, input_range, mean, std: As for `PathNormMonitor`.
        probe_size: The most training examples that the held-out ones are compared with, or None for all. They are
            read once.
        class_names, train_loader, ignore_index: As for `ClassGapMonitor`.
        submodule, batch_fn, output_fn, prefix, on_unsupported, summary, report: Likewise.
        every_n_epochs, every_n_train_steps, time_budget: Likewise. Measuring less often does not tighten the bounds.
    """

    def __init__(
        self,
        *,
        delta: float = 0.05,
        certified_radius: float | None = None,
        certified_effort: float = 1.0,
        input_range: InputRange = "auto",
        mean: PerChannel | None = None,
        std: PerChannel | None = None,
        class_names: Iterable[str] | None = None,
        train_loader: Any = None,
        probe_size: int | None = COMPARED_EXAMPLES,
        ignore_index: int | None = None,
        submodule: str | None = None,
        batch_fn: Callable[[Any], tuple[Any, Any]] | None = None,
        output_fn: Callable[[Any], Tensor] | None = None,
        every_n_epochs: int | None = None,
        every_n_train_steps: int | None = None,
        prefix: str = "",
        on_unsupported: Literal["raise", "warn"] = "raise",
        summary: bool = True,
        report: bool = True,
        time_budget: float | None = None,
    ) -> None:
        delta = checked_number("delta", delta, least=1e-100, below=1, example="0.05 for 95% confidence")
        allowed = CertifiedThreat(certified_radius, certified_effort, input_range, mean, std)
        self._bound = ErrorBound(delta, allowed, class_names)
        super().__init__(Options.among(locals()), [self._bound])

    def assume_checkpoint(self, checkpoint: Mapping[str, Any], *, among: int = 1) -> None:
        """Say that the next `validate` or `test` is of a checkpoint's weights, which you load yourself.

        Args:
            checkpoint: What `torch.load` gave. The run that made it is counted from there.
            among: How many checkpoints are evaluated so. They share `delta`, so their bounds hold together.
        """
        if not isinstance(checkpoint, Mapping):
            raise ConfigurationError(f"`checkpoint` must be what `torch.load` gave, got {type(checkpoint).__name__}.")
        self._collect()
        self._bound.state.among = checked_integer("among", among)
        self._bound.state.load(checkpoint)

    def _restore_spawned(self, state: dict[str, Any]) -> None:
        super()._restore_spawned(state)
        self._bound.end_call()  # The call's `teardown` ran in the other process.

    def _to_ledger(self, hook: Callable[..., None], *args: Any) -> None:
        self._pass_on(lambda _: hook(self._bound.state, *args))

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self._bound.state.attach(pl_module)
        if self._checkpoint is not None:  # Outside `fit`, Lightning 2.4 does not call `on_load_checkpoint`.
            self._checkpoint.on_load = self._bound.state.load

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._bound.state.load(checkpoint)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().teardown(trainer, pl_module, stage)
        self._bound.end_call()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if isinstance(exception, KeyboardInterrupt) and self._bound.state.is_training:
            self._to_ledger(Ledger.note_weights, pl_module)
        super().on_exception(trainer, pl_module, exception)
        self._bound.end_call()

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_fit_start(trainer, pl_module)
        self._to_ledger(Ledger.start_fit, pl_module)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._to_ledger(Ledger.start_training, trainer)
        super().on_train_start(trainer, pl_module)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._to_ledger(Ledger.before_training_batch, pl_module)
        super().on_train_batch_start(trainer, pl_module, batch, batch_idx)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._to_ledger(Ledger.after_training_batch, trainer, batch_idx)
        super().on_train_batch_end(trainer, pl_module, outputs, batch, batch_idx)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._to_ledger(Ledger.end_epoch, trainer)
        super().on_train_epoch_end(trainer, pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._to_ledger(Ledger.end_training, trainer)
        super().on_train_end(trainer, pl_module)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._to_ledger(Ledger.end_fit, trainer)
        super().on_fit_end(trainer, pl_module)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_validation_start(trainer, pl_module)
        self._to_ledger(Ledger.start_pass, trainer)

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._to_ledger(Ledger.before_held_out_batch, trainer)
        super().on_validation_batch_start(trainer, pl_module, batch, batch_idx, dataloader_idx)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._to_ledger(Ledger.end_pass, trainer)
        super().on_validation_end(trainer, pl_module)

    on_test_start = on_validation_start
    on_test_batch_start = on_validation_batch_start
    on_test_end = on_validation_end
