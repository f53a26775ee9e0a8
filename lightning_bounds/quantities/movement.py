"""How far the weights and the outputs have moved between two measurements."""

import math
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lightning_bounds.dashboard.notes import Note, NoteKind
from lightning_bounds.engine.measurement import Measurement
from lightning_bounds.engine.quantity import Quantity, QuantityState, Reading, StoredState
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


def has_weight_bound(measurement: Measurement) -> bool:
    """Paths start after an embedding, so they cannot see its own movement."""
    paths = measurement.paths
    return not paths.problems(PathSums) and all(source.name != "aten.embedding" for source in paths.graph.sources)


def _fingerprint(tensors: list[Tensor]) -> float:
    return math.fsum(float(tensor.abs().sum(dtype=torch.float64)) for tensor in tensors)


@dataclass
class _LastWeights(QuantityState):
    """A checkpoint holds no copy of the last measured weights, only a fingerprint to recognise them by."""

    fingerprint: float | None = None

    def stored(self) -> StoredState:
        return {} if self.fingerprint is None else {"weights_fingerprint": [self.fingerprint]}

    def restored(self, stored: StoredState) -> "_LastWeights":
        return _LastWeights(*stored.get("weights_fingerprint", ()))


class Movement(Quantity):
    title = "movement of the weights"
    keys = (
        "output_change/log10_measured",
        "path_metric/flipped_signs",
        "path_metric/log10_upper",
        "output_change/log10_upper",
        "output_change/box",
    )
    state: _LastWeights
    essential = False
    uses_training_data = True
    in_training_only = True

    def __init__(self) -> None:
        self.state = _LastWeights()
        self._copy: dict[str, Tensor] = {}
        self._owner: weakref.ref[nn.Module] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_copy": {}, "_owner": None}

    def prepare(self, model: nn.Module) -> None:
        if self._owner is not None and self._owner() is model:
            return
        self._copy, self._owner = {}, weakref.ref(model)
        if self.state.fingerprint is not None:
            # A resumed run starts from the checkpoint's weights, which are often those of the last measurement.
            held = (found for module, path in module_paths(model).items() for found in stored_tensors(module, path))
            self._copy = {reader.path: host_copy(tensor) for tensor, reader in held}

    def check(self, measurement: Measurement) -> tuple[str, ...]:
        paths = measurement.paths
        if paths.discrepancies:
            raise UnsupportedModelError(paths.problems(BoxSensitivities))
        if any(isinstance(n.function, ModuleTensor) for n in ancestors(node for node, _ in paths.graph.assumptions)):
            raise CannotMeasureError("The model reads a weight as a Python number, so it cannot be run on older ones.")
        return self.keys if has_weight_bound(measurement) else self.keys[:2]

    def measure(self, measurement: Measurement) -> Reading:
        keys = self.check(measurement)
        now = {name: node.function() for name, node in measurement.paths.graph.stored.items()}
        try:
            measurement.paths.require_finite_weights()
            return self._compare(measurement, now, keys) if self._holds_last_weights(now) else Reading()
        finally:
            self._copy = {}  # Freed first, so that there never are two.
            self._copy = {name: host_copy(tensor) for name, tensor in now.items()}
            self.state.fingerprint = _fingerprint(list(self._copy.values()))

    def _holds_last_weights(self, now: dict[str, Tensor]) -> bool:
        if not now or any(name not in self._copy or self._copy[name].shape != now[name].shape for name in now):
            return False
        found = _fingerprint([self._copy[name] for name in now])
        return math.isfinite(found) and math.isclose(found, self.state.fingerprint or 0.0, rel_tol=1e-12)

    def _compare(self, measurement: Measurement, now: dict[str, Tensor], keys: tuple[str, ...]) -> Reading:
        paths, points = measurement.paths, measurement.points_graph
        weights = {name: tensor for name, tensor in now.items() if isinstance(tensor, nn.Parameter)}
        flips = sum(
            int((weight.detach().cpu().sign() * self._copy[name].sign() < 0).sum()) for name, weight in weights.items()
        )
        share = flips / sum(weight.numel() for weight in weights.values()) if weights else math.nan
        values = [log10_output_change(points, paths.graph, OnDevice(points, self._copy)), share]
        if keys != self.keys:
            text = "The outputs' movement is measured but not bounded: paths do not cover all of this model's weights."
            return Reading(dict(zip(keys, values, strict=True)), notes=[Note(NoteKind.OMISSION, "movement", text)])
        distance = log10_distance_to(paths, OnDevice(paths.graph, self._copy))
        values += [
            distance,
            distance + log10_input_factor(paths.graph, measurement.input_bound),
            measurement.input_bound,
        ]
        return Reading(dict(zip(keys, values, strict=True)))
