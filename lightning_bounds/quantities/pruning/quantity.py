"""Choosing which weights to prune, and bounding how far that moves the outputs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lightning_bounds.dashboard.notes import NoteKind
from lightning_bounds.engine.measurement import Measurement
from lightning_bounds.engine.quantity import Quantity, Reading
from lightning_bounds.engine.schedule import Schedule
from lightning_bounds.errors import CannotMeasureError
from lightning_bounds.graph.capture import Graph
from lightning_bounds.graph.inputs import Arguments
from lightning_bounds.graph.nodes import Node, evaluate
from lightning_bounds.paths.domains.norm import PathSums
from lightning_bounds.paths.scores import magnitude_scores, masks_for, scored_weights
from lightning_bounds.paths.weight_bounds import log10_distance_to, log10_input_factor
from lightning_bounds.quantities.pruning.masks import Masks, maskable, packed
from lightning_bounds.quantities.pruning.statistics import EXAMPLES, Statistics, has_statistics
from lightning_bounds.robustness.output_change import log10_output_change


@dataclass
class _Choice(Reading):
    packed_masks: dict[str, Tensor] = field(default_factory=dict)
    statistics: dict[str, Tensor] = field(default_factory=dict)
    steps: int = 0


@dataclass
class PruningPlan(Schedule):
    """When to prune and how much, and how far the run has got."""

    amount: float
    after_epochs: list[int]
    steps_done: int = 0
    # Packed masks that wait for the next epoch, so that this one's checkpoint holds the weights that were validated.
    pending: dict[str, Tensor] = field(default_factory=dict)
    # BatchNorm's refreshed buffers, which are loaded with those masks.
    statistics: dict[str, Tensor] = field(default_factory=dict)
    # The epoch that `fit` began in, until its first batch has shown the model's call and a missed step is made up.
    began_in: int | None = None

    def steps_due(self, epochs_done: int) -> int:
        return sum(epoch <= epochs_done for epoch in self.after_epochs)

    def at_start(self) -> bool:
        return self.steps_due(0) > self.steps_done

    def at_step(self, before: int, after: int) -> bool:
        return self.began_in is not None and self.steps_due(self.began_in) > self.steps_done

    def at_epoch_end(self, epoch: int, *, validates: bool, was_measured: bool) -> bool:
        return self.steps_due(epoch + 1) > self.steps_done


def _refreshed(measurement: Measurement, masked: Callable[[Graph], Mapping[Node, Tensor]]) -> dict[str, Tensor]:
    """BatchNorm's buffers for the masked weights, by name, rounded to their own types."""
    statistics = Statistics()

    def add(inputs: Arguments) -> None:
        if statistics.examples < EXAMPLES:
            with measurement.trainer.precision_plugin.forward_context():
                graph = measurement.call.network.trace(inputs)
            statistics.add(graph, masked(graph))

    with measurement.evaluating():
        measurement.splits.visit_inputs(measurement.call, add)
    stored = measurement.paths.graph.stored
    found = {name: value.to(stored[name].dtype) for name, value in statistics.by_name().items() if name in stored}
    if bad := [name for name, value in found.items() if not value.isfinite().all()]:
        raise CannotMeasureError(f"The refreshed `{bad[0]}` would contain NaN or infinity. Check the training data.")
    return found


class Pruning(Quantity):
    """The first rank ranks the weights, and every rank then finds the masks and statistics in its plan."""

    title = "pruning"
    keys = ("pruning/sparsity", "pruning/log10_output_change_upper", "pruning/log10_output_change_measured")
    uses_training_data = True
    covers_shapes = True
    in_training_only = True

    def __init__(self, masks: Masks, plan: PruningPlan, q: float, calibrated: bool, refreshes: bool) -> None:
        self._masks, self._plan, self._q, self._calibrated, self._refreshes = masks, plan, q, calibrated, refreshes

    def _prunable(self, measurement: Measurement) -> tuple[set[str], list[str]]:
        measurement.paths.require(PathSums)
        weights = scored_weights(measurement.paths.graph, measurement.paths.modules)
        scored = {name for name, _ in weights.values()}
        # torch applies a mask when the weight's own module is called, so a weight that another reads would go stale.
        read_by_others = {
            name for node, (name, _) in weights.items() if name.rpartition(".")[0] not in (node.module, "")
        }
        names = (scored - read_by_others) & {*maskable(measurement.trainer.lightning_module), *self._masks.current()}
        if not names:
            raise CannotMeasureError("The model has no linear layer or convolution with a plain, trainable weight.")
        return names, sorted(scored - names)

    def check(self, measurement: Measurement) -> tuple[str, ...]:
        self._prunable(measurement)
        return self.keys

    def measure(self, measurement: Measurement) -> Reading:
        names, left_out = self._prunable(measurement)
        paths, points = measurement.paths, measurement.points_in_chunks(with_gradients=False)
        # In float32, rounding alone could swap two weights at the threshold.
        scores = magnitude_scores(paths, torch.float64, self._q, self._calibrated)
        scores = {name: score for name, score in scores.items() if name in names}
        steps = self._plan.steps_due(measurement.trainer.current_epoch + measurement.ends_epoch)
        amount = 1 - (1 - self._plan.amount) ** (steps / len(self._plan.after_epochs))
        masks = masks_for(scores, amount, self._masks.current())

        def masked(graph: Graph) -> dict[Node, Tensor]:
            chosen = {
                node: masks[name] for name, node in scored_weights(graph, paths.modules).values() if name in masks
            }
            return {node: (w := evaluate([node])[0].detach()) * mask.to(w.device) for node, mask in chosen.items()}

        statistics = _refreshed(measurement, masked) if self._refreshes and has_statistics(paths.graph) else {}

        def changed(graph: Graph) -> dict[Node, Tensor]:
            buffers = ((node, statistics[name]) for name, node in graph.stored.items() if name in statistics)
            return {**masked(graph), **{node: value.to(node.function().device) for node, value in buffers}}

        dropped = sum(int((~mask).sum()) for mask in masks.values())
        choice = _Choice(packed_masks=packed(masks), statistics=statistics, steps=steps)
        choice.values[self.keys[0]] = dropped / sum(mask.numel() for mask in masks.values())
        choice.values[self.keys[2]] = log10_output_change(points, measurement.shapes.of_points.graph, changed)
        try:
            distance = max(log10_distance_to(own, changed(own.graph)) for own in measurement.shapes.all())
        except CannotMeasureError as refusal:  # The pruning itself needs only the first shape.
            choice.note("pruning's bound", f"The pruning step has no bound. {refusal}", NoteKind.OMISSION)
        else:
            choice.values[self.keys[1]] = distance + log10_input_factor(paths.graph, measurement.input_bound)
            choice.values["pruning/box"] = measurement.input_bound
            choice.notes += measurement.scope_notes()
        if self._refreshes and not statistics:
            choice.note("refresh", "The model has no BatchNorm with running statistics to refresh.", NoteKind.OMISSION)
        if left_out:
            text = f"Left unpruned, being frozen, shared, masked or parametrized: {', '.join(left_out)}"
            choice.note("unpruned", text, NoteKind.OMISSION)
        return choice

    def finish(self, parts: list[Any], loader: int) -> Reading:
        self._plan.pending, self._plan.steps_done = parts[0].packed_masks, parts[0].steps
        self._plan.statistics = parts[0].statistics
        return super().finish(parts, loader)
