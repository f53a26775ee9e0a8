"""Pruning by path magnitude during training."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn

from lightning_bounds.engine import trainer_access
from lightning_bounds.engine.callback import MeasuringCallback
from lightning_bounds.engine.options import Options
from lightning_bounds.engine.quantity import Moment, Quantity, Reading
from lightning_bounds.engine.run import Run
from lightning_bounds.engine.schedule import Schedule
from lightning_bounds.errors import CannotMeasureError, ConfigurationError
from lightning_bounds.graph.capture import Graph
from lightning_bounds.graph.inputs import host_copy
from lightning_bounds.graph.nodes import Node, evaluate
from lightning_bounds.paths.domains.norm import PathSums
from lightning_bounds.paths.scores import magnitude_scores, masks_for, scored_weights
from lightning_bounds.paths.weight_bounds import log10_distance_to, log10_input_factor
from lightning_bounds.quantities.pruning.masks import Masks, maskable, packed
from lightning_bounds.robustness.output_change import log10_output_change


@dataclass
class _Choice(Reading):
    masks: dict[str, Tensor] = field(default_factory=dict)


class _ChooseMasks(Quantity):
    """The first rank ranks the weights, and every rank then finds its choice in `chosen`."""

    title = "pruning"
    keys = ("pruning/sparsity", "pruning/log10_output_change_upper", "pruning/log10_output_change_measured")
    uses_training_data = True
    in_training_only = True

    def __init__(self, masks: Masks) -> None:
        self._masks = masks
        self.amount = 0.0
        self.chosen: dict[str, Tensor] | None = None

    def _prunable(self, moment: Moment) -> tuple[set[str], list[str]]:
        moment.paths.require(PathSums)
        weights = scored_weights(moment.paths.graph, moment.paths.modules)
        scored = {name for name, _ in weights.values()}
        # torch applies a mask when the weight's own module is called, so a weight that another reads would go stale.
        read_by_others = {
            name for node, (name, _) in weights.items() if name.rpartition(".")[0] not in (node.module, "")
        }
        names = (scored - read_by_others) & {*maskable(moment.trainer.lightning_module), *self._masks.current()}
        if not names:
            raise CannotMeasureError("The model has no linear layer or convolution with a plain, trainable weight.")
        return names, sorted(scored - names)

    def check(self, moment: Moment) -> tuple[str, ...]:
        self._prunable(moment)
        return self.keys

    def measure(self, moment: Moment) -> Reading:
        names, left_out = self._prunable(moment)
        paths, points = moment.paths, moment.points_graph
        # In float32, rounding alone could swap two weights at the threshold.
        scores = {name: score for name, score in magnitude_scores(paths, torch.float64).items() if name in names}
        masks = masks_for(scores, self.amount, self._masks.current())

        def masked(graph: Graph) -> dict[Node, Tensor]:
            chosen = {
                node: masks[name] for name, node in scored_weights(graph, paths.modules).values() if name in masks
            }
            return {node: (w := evaluate([node])[0].detach()) * mask.to(w.device) for node, mask in chosen.items()}

        dropped = sum(int((~mask).sum()) for mask in masks.values())
        choice = _Choice({self.keys[0]: dropped / sum(mask.numel() for mask in masks.values())}, masks=masks)
        distance = log10_distance_to(paths, masked(paths.graph))
        choice.values[self.keys[1]] = distance + log10_input_factor(paths.graph, moment.input_bound)
        choice.values[self.keys[2]] = log10_output_change(points, paths.graph, masked(points))
        if left_out:
            choice.notes.append(f"Left unpruned, being frozen, shared, masked or parametrized: {', '.join(left_out)}")
        return choice

    def finish(self, parts: list[Any], memory: dict[str, Any]) -> Reading:
        self.chosen = parts[0].masks
        return super().finish(parts, memory)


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
        submodule, batch_fn, output_fn, prefix: As for `ClassGapMonitor`.
    """

    def __init__(
        self,
        amount: float = 0.5,
        *,
        after_epochs: int | Sequence[int] = 1,
        rewind_to_epoch: int | None = None,
        submodule: str | None = None,
        batch_fn: Callable[[Any], tuple[Any, Any]] | None = None,
        output_fn: Callable[[Any], Tensor] | None = None,
        prefix: str = "",
    ) -> None:
        if not isinstance(amount, float) or not 0 < amount < 1:
            raise ConfigurationError(f"`amount` must be a share between 0 and 1, such as 0.6; got {amount!r}.")
        epochs = list(after_epochs) if isinstance(after_epochs, Sequence) else [after_epochs]
        if (
            not epochs
            or not all(isinstance(epoch, int) and epoch >= 0 for epoch in epochs)
            or epochs != sorted(set(epochs))
        ):
            raise ConfigurationError(f"`after_epochs` must be increasing counts of epochs, got {after_epochs!r}.")
        if rewind_to_epoch is not None and rewind_to_epoch not in range(epochs[0]):
            raise ConfigurationError(
                f"`rewind_to_epoch` must be from 0 to before {epochs[0]}, got {rewind_to_epoch!r}."
            )
        self._amount, self._after_epochs, self._rewind_to_epoch = amount, epochs, rewind_to_epoch
        self._masks = Masks()
        self._choose = _ChooseMasks(self._masks)
        self._steps_done = 0
        self._rewind: dict[str, Tensor] = {}
        self._pending: dict[str, Tensor] = {}
        self._may_be_behind = self._was_loaded = False
        never = Schedule(sys.maxsize, None)
        super().__init__(Options(submodule, batch_fn, output_fn, never, prefix, "raise"), [self._choose])

    def state_dict(self) -> dict[str, Any]:
        own = {"steps_done": self._steps_done, "kept_zeros": self._masks.kept_zeros(), "rewind": self._rewind}
        return {**super().state_dict(), "pruning": {**own, "pending": self._pending}}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        own = state_dict["pruning"]
        self._steps_done, self._rewind = own["steps_done"], own["rewind"]
        self._pending, self._was_loaded = own["pending"], True
        self._masks.expect(own["kept_zeros"])

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_fit_start(trainer, pl_module)
        callbacks = trainer_access.callbacks(trainer)
        if any(trainer_access.is_a(other, "WeightAveraging", "StochasticWeightAveraging") for other in callbacks):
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
            self._steps_done, self._rewind, self._pending = 0, {}, {}
            self._masks.expect({})
        self._was_loaded = False
        self._masks.put_back(pl_module)
        super().on_train_start(trainer, pl_module)
        if trainer.global_step == 0:
            if (
                self._after_epochs[0] == 0
                and self._run is not None
                and not self._run.is_checked
                and not trainer_access.is_dry_run(trainer)
            ):
                raise ConfigurationError(
                    "Pruning before training learns the model's call from the sanity check. Turn that on, with a "
                    "validation step that calls a loss, or pass `after_epochs=1`."
                )
            self._advance(trainer, 0, at_train_epoch_end=False)
        needs_copy = self._rewind_to_epoch is not None and self._steps_done < len(self._after_epochs)
        if needs_copy and not self._rewind and trainer.current_epoch > (self._rewind_to_epoch or 0):
            raise ConfigurationError(
                f"The run resumes after epoch {self._rewind_to_epoch}, and has no weights to rewind to."
            )
        if self._rewind_to_epoch == trainer.current_epoch and not self._rewind and needs_copy:
            self._rewind = _saved_tensors(pl_module)
        self._may_be_behind = True

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._apply_pending(trainer)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        super().on_train_batch_end(trainer, pl_module, outputs, batch, batch_idx)
        if self._may_be_behind:
            # A run that resumes just before a step has to see one batch before it knows the model's call.
            self._may_be_behind = False
            self._advance(trainer, trainer.current_epoch, at_train_epoch_end=False)
            self._apply_pending(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_epoch_end(trainer, pl_module)
        if self._rewind_to_epoch == trainer.current_epoch + 1 and not self._steps_done:
            self._rewind = _saved_tensors(pl_module)
        self._advance(trainer, trainer.current_epoch + 1, at_train_epoch_end=True)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._rewind:  # A run that stops early must not end on rewound weights.
            self._apply_pending(trainer)
        self._masks.make_permanent()
        super().on_train_end(trainer, pl_module)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        super().on_exception(trainer, pl_module, exception)
        self._masks.make_permanent()

    def _advance(self, trainer: Trainer, epochs_done: int, *, at_train_epoch_end: bool) -> None:
        due = sum(epoch <= epochs_done for epoch in self._after_epochs)
        if due <= self._steps_done or self._run is None or not self._run.is_checked:
            return
        self._choose.amount = 1 - (1 - self._amount) ** (due / len(self._after_epochs))
        self._pass_on(Run.measure_now, at_train_epoch_end)
        masks, self._choose.chosen = self._choose.chosen, None
        if masks is not None:
            # They wait for the next epoch, so that this one's checkpoint holds the weights that earned its metrics.
            self._pending, self._steps_done = packed(masks), due

    def _apply_pending(self, trainer: Trainer) -> None:
        if not self._pending:
            return
        self._masks.apply_packed(trainer.lightning_module, self._pending)
        self._pending = {}
        if self._rewind:
            self._masks.load_weights(trainer.lightning_module, self._rewind)
            for optimizer in trainer.optimizers:
                optimizer.state.clear()
        if self._steps_done == len(self._after_epochs):
            self._rewind = {}
