"""How far the weights and the outputs have moved between two measurements."""

import math
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lightning_bounds.engine.quantity import Moment, Quantity, Reading
from lightning_bounds.errors import CannotMeasureError, UnsupportedModelError
from lightning_bounds.graph.capture import Graph
from lightning_bounds.graph.inputs import host_copy
from lightning_bounds.graph.nodes import ModuleTensor, Node, ancestors, module_paths, stored_tensors
from lightning_bounds.paths.domains.norm import PathSums
from lightning_bounds.paths.domains.sensitivity import BoxSensitivities
from lightning_bounds.paths.weight_bounds import log10_distance_to, log10_input_factor
from lightning_bounds.robustness.output_change import log10_output_change


class OnDevice(dict[Node, Tensor]):
    """Host copies of stored tensors, each moved to its original's device only while it is in use."""

    def __init__(self, graph: Graph, copies: Mapping[str, Tensor]) -> None:
        super().__init__({node: copies[name] for name, node in graph.stored.items() if name in copies})

    def __getitem__(self, node: Node) -> Tensor:
        return super().__getitem__(node).to(node.function().device)


def has_weight_bound(moment: Moment) -> bool:
    """Paths start after an embedding, so they cannot see its own movement."""
    paths = moment.paths
    return not paths.problems(PathSums) and all(source.name != "aten.embedding" for source in paths.graph.sources)


def _fingerprint(tensors: list[Tensor]) -> float:
    return math.fsum(float(tensor.abs().sum(dtype=torch.float64)) for tensor in tensors)


class Movement(Quantity):
    title = "movement of the weights"
    keys = (
        "output_change/log10_measured",
        "path_metric/flipped_signs",
        "path_metric/log10_upper",
        "output_change/log10_upper",
    )
    essential = False
    uses_training_data = True
    in_training_only = True

    def __init__(self) -> None:
        self._copy: dict[str, Tensor] = {}
        self._owner: weakref.ref[nn.Module] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Movement, ()

    def prepare(self, model: nn.Module, memory: dict[str, Any]) -> None:
        if self._owner is not None and self._owner() is model:
            return
        self._copy, self._owner = {}, weakref.ref(model)
        if "weights_fingerprint" in memory:
            # A resumed run starts from the checkpoint's weights, which are often those of the last measurement.
            held = (found for module, path in module_paths(model).items() for found in stored_tensors(module, path))
            self._copy = {reader.path: host_copy(tensor) for tensor, reader in held}

    def check(self, moment: Moment) -> tuple[str, ...]:
        if moment.ranks.rank:
            return self.keys
        paths = moment.paths
        if paths.discrepancies:
            raise UnsupportedModelError(paths.problems(BoxSensitivities))
        if any(isinstance(n.function, ModuleTensor) for n in ancestors(node for node, _ in paths.graph.assumptions)):
            raise CannotMeasureError("The model reads a weight as a Python number, so it cannot be run on older ones.")
        return self.keys if has_weight_bound(moment) else self.keys[:2]

    def measure(self, moment: Moment) -> Reading:
        keys = self.check(moment)
        now = {name: node.function() for name, node in moment.paths.graph.stored.items()}
        try:
            moment.paths.require_finite_weights()
            return self._compare(moment, now, keys) if self._holds_last_weights(now, moment.memory) else Reading()
        finally:
            self._copy = {}  # Freed first, so that there never are two.
            self._copy = {name: host_copy(tensor) for name, tensor in now.items()}
            moment.memory["weights_fingerprint"] = [_fingerprint(list(self._copy.values()))]

    def _holds_last_weights(self, now: dict[str, Tensor], memory: dict[str, Any]) -> bool:
        if not now or any(name not in self._copy or self._copy[name].shape != now[name].shape for name in now):
            return False
        (expected,) = memory.get("weights_fingerprint", [math.nan])
        return math.isfinite(expected) and math.isclose(
            _fingerprint([self._copy[name] for name in now]), expected, rel_tol=1e-12
        )

    def _compare(self, moment: Moment, now: dict[str, Tensor], keys: tuple[str, ...]) -> Reading:
        paths, points = moment.paths, moment.points_graph
        weights = {name: tensor for name, tensor in now.items() if isinstance(tensor, nn.Parameter)}
        flips = sum(
            int((weight.detach().cpu().sign() * self._copy[name].sign() < 0).sum()) for name, weight in weights.items()
        )
        share = flips / sum(weight.numel() for weight in weights.values()) if weights else math.nan
        values = [log10_output_change(points, paths.graph, OnDevice(points, self._copy)), share]
        if keys != self.keys:
            note = "The outputs' movement is measured but not bounded: paths do not cover all of this model's weights."
            return Reading(dict(zip(keys, values, strict=True)), [note])
        distance = log10_distance_to(paths, OnDevice(paths.graph, self._copy))
        values += [distance, distance + log10_input_factor(paths.graph, moment.input_bound)]
        return Reading(dict(zip(keys, values, strict=True)))
