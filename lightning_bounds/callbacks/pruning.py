"""Pruning by path magnitude during training."""

from collections.abc import Callable, Sequence
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn

from lightning_bounds.arguments import checked_number, is_integer, one_or_several, plain
from lightning_bounds.engine import trainer_access
from lightning_bounds.engine.callback import MeasuringCallback
from lightning_bounds.engine.failures import Phase
from lightning_bounds.engine.options import Options
from lightning_bounds.errors import ConfigurationError
from lightning_bounds.graph.inputs import host_copy
from lightning_bounds.paths.scores import checked_calibration, checked_order
from lightning_bounds.quantities.pruning.masks import Masks
from lightning_bounds.quantities.pruning.quantity import Pruning, PruningPlan
from lightning_bounds.quantities.pruning.statistics import load_statistics
from lightning_bounds.reporting.loggers import is_a


def _saved_tensors(model: nn.Module) -> dict[str, Tensor]:
    return {name: host_copy(t) for name, t in model.state_dict().items() if isinstance(t, Tensor)}


class PathMagnitudePruning(MeasuringCallback):
    """Prunes the weights of linear layers and convolutions whose `path_magnitude_scores` are lowest over all layers.

    This callback changes training. Each step logs a bound on how far it moved the outputs, beside the measured
    change. `torch.nn.utils.prune` holds the masks during `fit`. Checkpoints, and the module afterwards, have ordinary
    weights with zeros in them.

    Args:
        amount: The share of the weights that is gone after the last step.
        after_epochs: After how many epochs to prune; 0 is before training. With several, each step keeps the same
            share of the remaining weights.
        rewind_to_epoch: After each step, set all weights and buffers back to what they were after this many epochs,
            and clear the optimizers' state. That copy is kept in checkpoints until the last step.
        q: The order of the path-norm whose scores rank the weights. 2 usually keeps more accuracy. The logged bound
            holds for either.
        calibrated: With `q=2`, match the scores to BatchNorm's running variances, which keeps more accuracy still.
        refresh_batch_norm: After each step, estimate BatchNorm's running statistics anew on 512 training examples. The
            logged bound and the measured change include that. It cannot be combined with `rewind_to_epoch`.
        submodule, batch_fn, output_fn, prefix, report: As for `ClassGapMonitor`.
    """

    def __init__(
        self,
        amount: float = 0.5,
        *,
        after_epochs: int | Sequence[int] = 1,
        rewind_to_epoch: int | None = None,
        q: float = 1.0,
        calibrated: bool = False,
        refresh_batch_norm: bool = False,
        submodule: str | None = None,
        batch_fn: Callable[[Any], tuple[Any, Any]] | None = None,
        output_fn: Callable[[Any], Tensor] | None = None,
        prefix: str = "",
        report: bool = True,
    ) -> None:
        amount = checked_number("amount", amount, above=0, below=1, example="0.6 for 60% of the weights")
        epochs, rewind_to_epoch = one_or_several(after_epochs), plain(rewind_to_epoch)
        if not epochs or not all(is_integer(epoch) and epoch >= 0 for epoch in epochs) or epochs != sorted(set(epochs)):
            raise ConfigurationError(f"`after_epochs` must be increasing counts of epochs, got {epochs!r}.")
        if rewind_to_epoch is not None and rewind_to_epoch not in range(epochs[0]):
            raise ConfigurationError(
                f"`rewind_to_epoch` must be from 0 to before {epochs[0]}, got {rewind_to_epoch!r}."
            )
        q, refresh_batch_norm = checked_order(q), plain(refresh_batch_norm)
        calibrated = checked_calibration(calibrated, q)
        if not isinstance(refresh_batch_norm, bool):
            raise ConfigurationError(f"`refresh_batch_norm` must be True or False, got {refresh_batch_norm!r}.")
        if refresh_batch_norm and rewind_to_epoch is not None:
            raise ConfigurationError(
                "`refresh_batch_norm` fits the statistics to the pruned weights, which `rewind_to_epoch` then "
                "replaces. Use one or the other; the training after a rewind renews the statistics."
            )
        # Supersample records describe this callback by these attributes. They leave out None, so that records from
        # before `q`, `calibrated` and `refresh_batch_norm` existed still match.
        self._q, self._calibrated = None if q == 1 else q, calibrated or None
        self._refresh_batch_norm = refresh_batch_norm or None
        self._amount, self._after_epochs, self._rewind_to_epoch = amount, epochs, rewind_to_epoch
        self._masks, self._plan = Masks(), PruningPlan(amount, epochs)
        self._rewind: dict[str, Tensor] = {}
        self._was_loaded = False
        pruning = Pruning(self._masks, self._plan, q, calibrated, refresh_batch_norm)
        super().__init__(Options.among(locals(), schedule=self._plan), [pruning])

    def state_dict(self) -> dict[str, Any]:
        own = {"steps_done": self._plan.steps_done, "kept_zeros": self._masks.kept_zeros(), "rewind": self._rewind}
        if self._plan.pending and self._plan.statistics:
            own["statistics"] = self._plan.statistics
        return {**super().state_dict(), "pruning": {**own, "pending": self._plan.pending}}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        own = state_dict["pruning"]
        self._plan.steps_done, self._rewind = own["steps_done"], own["rewind"]
        self._plan.pending, self._was_loaded = own["pending"], True
        self._plan.statistics = own.get("statistics", {})
        self._masks.expect(own["kept_zeros"])

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_fit_start(trainer, pl_module)
        callbacks = trainer_access.callbacks(trainer)
        if any(is_a(other, "WeightAveraging", "StochasticWeightAveraging") for other in callbacks):
            raise ConfigurationError("Weight averaging would fill pruned weights in again. Use one or the other.")
        last = (
            trainer.max_epochs
            if trainer.max_epochs not in (None, -1) and not trainer_access.is_dry_run(trainer)
            else None
        )
        if last is not None and self._after_epochs[-1] + (self._rewind_to_epoch is not None) > last:
            raise ConfigurationError(
                f"`after_epochs` goes up to {self._after_epochs[-1]}, but `max_epochs` is {last}. Prune earlier, "
                "and leave epochs to train after a rewind."
            )

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.global_step == 0 and not self._was_loaded:
            self._plan.steps_done, self._rewind, self._plan.pending = 0, {}, {}
            self._masks.expect({})
        self._was_loaded = False
        self._masks.put_back(pl_module)
        super().on_train_start(trainer, pl_module)
        is_unchecked = self._run is not None and self._run.phase is Phase.WAITING
        if (
            trainer.global_step == 0
            and self._plan.at_start()
            and is_unchecked
            and not trainer_access.is_dry_run(trainer)
        ):
            raise ConfigurationError(
                "Pruning before training learns the model's call from the sanity check. Turn that on, with a "
                "validation step that calls a loss, or pass `after_epochs=1`."
            )
        needs_copy = self._rewind_to_epoch is not None and self._plan.steps_done < len(self._after_epochs)
        if needs_copy and not self._rewind and trainer.current_epoch > (self._rewind_to_epoch or 0):
            raise ConfigurationError(
                f"The run resumes after epoch {self._rewind_to_epoch}, and has no weights to rewind to."
            )
        if self._rewind_to_epoch == trainer.current_epoch and not self._rewind and needs_copy:
            self._rewind = _saved_tensors(pl_module)
        self._plan.began_in = trainer.current_epoch

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._apply_pending(trainer)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        super().on_train_batch_end(trainer, pl_module, outputs, batch, batch_idx)
        if self._plan.began_in is not None:
            self._plan.began_in = None
            self._apply_pending(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._rewind_to_epoch == trainer.current_epoch + 1 and not self._plan.steps_done:
            self._rewind = _saved_tensors(pl_module)
        super().on_train_epoch_end(trainer, pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._rewind:  # A run that stops early must not end on rewound weights.
            self._apply_pending(trainer)
        self._masks.make_permanent()
        super().on_train_end(trainer, pl_module)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        super().on_exception(trainer, pl_module, exception)
        self._masks.make_permanent()

    def _apply_pending(self, trainer: Trainer) -> None:
        if not self._plan.pending:
            return
        self._masks.apply_packed(trainer.lightning_module, self._plan.pending)
        load_statistics(trainer.lightning_module, self._plan.statistics)
        self._plan.pending, self._plan.statistics = {}, {}
        if self._rewind:
            self._masks.load_weights(trainer.lightning_module, self._rewind)
            for optimizer in trainer.optimizers:
                optimizer.state.clear()
        if self._plan.steps_done == len(self._after_epochs):
            self._rewind = {}
