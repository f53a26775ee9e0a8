"""How far the weights and the outputs have moved between two measurements."""

import math
import weakref
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_bounds.dashboard.notes import NoteKind
from lightning_bounds.engine.measurement import Measurement
from lightning_bounds.engine.quantity import Quantity, QuantityState, Reading, StoredState
from lightning_bounds.errors import CannotMeasureError, UnsupportedModelError
from lightning_bounds.graph.capture import Graph
from lightning_bounds.graph.inputs import settings_in
from lightning_bounds.graph.nodes import ModuleTensor, ancestors, module_paths, stored_tensors
from lightning_bounds.paths.captured import CapturedPaths
from lightning_bounds.paths.domains.norm import PathSums
from lightning_bounds.paths.domains.sensitivity import BoxSensitivities
from lightning_bounds.paths.weight_bounds import log10_distance_to, log10_input_factor
from lightning_bounds.quantities.weight_copies import OnDevice, kept, on_host
from lightning_bounds.robustness.output_change import log10_largest_change, log10_output_change
from lightning_bounds.sampling.points import ProbePoints

_CHANGED = (
    "The outputs' movement is left out wherever more than the weights has changed since the last measurement: a Python "
    "number in the model, its operations, or the shapes of the examples."
)
_NEW_SHAPE = "The outputs' movement has no bound at a measurement in which validation shows a new shape of example."


def has_weight_bound(measurement: Measurement) -> bool:
    """Paths start after an embedding, so they cannot see its own movement."""
    paths = measurement.paths
    return not paths.problems(PathSums) and all(source.name != "aten.embedding" for source in paths.graph.sources)


def _fingerprint(tensors: list[Tensor]) -> float:
    magnitudes = (tensor if tensor.dtype == torch.bool else tensor.abs() for tensor in tensors)
    return math.fsum(float(magnitude.sum(dtype=torch.float64)) for magnitude in magnitudes)


def _is_same(first: Tensor, second: Tensor) -> bool:
    return first.dtype == second.dtype and first.layout == torch.strided and torch.equal(first, second)


def _has_python_numbers(graph: Graph) -> bool:
    """Whether the graph computes with a literal or a Python float other than BatchNorm's."""
    operations = [node for node in graph.nodes if node.name != "aten.batch_norm"]
    settings = settings_in([(node.args, node.kwargs) for node in operations])
    return any(node.name == "literal" for node in operations) or any(isinstance(value, float) for value in settings)


@dataclass
class _LastMeasurement(QuantityState):
    """What recognises the last measured model: its weights' fingerprint, and a digest of all else for each shape."""

    fingerprint: float | None = None
    outlines: list[str] | None = None  # Checkpoints of the first release have none.

    def has(self, paths: CapturedPaths) -> bool:
        """Whether the model computed this capture's graph, with other weights."""
        return not _has_python_numbers(paths.graph) if self.outlines is None else paths.digest in self.outlines

    def stored(self) -> StoredState:
        fingerprint = {} if self.fingerprint is None else {"weights_fingerprint": [self.fingerprint]}
        return {**fingerprint, **({} if self.outlines is None else {"outlines": list(self.outlines)})}

    def restored(self, stored: StoredState) -> "_LastMeasurement":
        return _LastMeasurement(stored.get("weights_fingerprint", [None])[0], stored.get("outlines"))


class Movement(Quantity):
    title = "movement of the weights"
    keys = (
        "output_change/log10_measured",
        "path_metric/flipped_signs",
        "path_metric/log10_upper",
        "output_change/log10_upper",
        "output_change/box",
    )
    state: _LastMeasurement
    essential = False
    covers_shapes = True
    in_other_modes = "refused"
    uses_training_data = True
    in_training_only = True

    def __init__(self) -> None:
        self.state = _LastMeasurement()
        self._copy: dict[str, Tensor] = {}
        self._copied_with: _LastMeasurement | None = None  # The state that describes `_copy`, unless it was restored.
        # Those of the weights in `_copy`. This outlives the run, so it holds nothing on the device.
        self._outputs: tuple[weakref.ref[ProbePoints], Tensor] | None = None
        self._owner: weakref.ref[nn.Module] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_copy": {}, "_outputs": None, "_owner": None}

    def prepare(self, model: nn.Module) -> None:
        if self._owner is not None and self._owner() is model:
            return
        self._copy, self._copied_with, self._outputs, self._owner = {}, None, None, weakref.ref(model)
        if self.state.fingerprint is not None:
            # A resumed run starts from the checkpoint's weights, which are often those of the last measurement.
            held = (found for module, path in module_paths(model).items() for found in stored_tensors(module, path))
            now = {reader.path: tensor for tensor, reader in held}
            self._copy = kept(on_host(now), now)

    def check(self, measurement: Measurement) -> tuple[str, ...]:
        paths = measurement.paths
        if paths.discrepancies:
            raise UnsupportedModelError(paths.problems(BoxSensitivities))
        if any(isinstance(n.function, ModuleTensor) for n in ancestors(node for node, _ in paths.graph.assumptions)):
            raise CannotMeasureError("The model reads a weight as a Python number, so it cannot be run on older ones.")
        return self.keys if has_weight_bound(measurement) else self.keys[:2]

    def measure(self, measurement: Measurement) -> Reading:
        keys = self.check(measurement)
        captures = self._captures(measurement)
        now = {name: node.function() for paths in captures for name, node in paths.graph.stored.items()}
        values = on_host(now)
        try:
            measurement.paths.require_finite_weights()
            return self._compare(measurement, now, values, keys) if self._holds_last_weights(now) else Reading()
        finally:
            self._copy, self.state = {}, _LastMeasurement()  # Freed first, so that a CPU never holds two copies.
            outputs = measurement.outputs_at_points
            self._outputs = None if outputs is None else (weakref.ref(measurement.points), outputs)
            self._copy = kept(values, now)
            outlines = [paths.digest for paths in captures]
            self.state = self._copied_with = _LastMeasurement(_fingerprint(list(self._copy.values())), outlines)

    def _captures(self, measurement: Measurement) -> list[CapturedPaths]:
        shapes = measurement.shapes
        return [shapes.of_points] if shapes.are_too_many else shapes.all()

    def extend(self, part: Reading, measurement: Measurement) -> Reading:
        """The last weights are gone by now, so the new shape gets its first bound at the next measurement."""
        self.state.outlines = [paths.digest for paths in self._captures(measurement)]
        if part.values.keys() & self.keys[2:]:
            part.note("movement", _NEW_SHAPE, NoteKind.OMISSION)
        return Reading({key: part.values[key] for key in self.keys[:2] if key in part.values}, notes=part.notes)

    def _holds_last_weights(self, now: dict[str, Tensor]) -> bool:
        if not now or any(name not in self._copy or self._copy[name].shape != now[name].shape for name in now):
            return False
        is_own = self._copied_with is self.state and now.keys() == self._copy.keys()
        found = (self.state.fingerprint or 0.0) if is_own else _fingerprint([self._copy[name] for name in now])
        return math.isfinite(found) and math.isclose(found, self.state.fingerprint or 0.0, rel_tol=1e-12)

    def _measured(self, measurement: Measurement, changed: dict[str, Tensor]) -> float:
        if not changed:
            return -math.inf
        if self._outputs and self._outputs[0]() is measurement.points and measurement.outputs_at_points is not None:
            return log10_largest_change([(self._outputs[1], measurement.outputs_at_points)])
        chunks = measurement.points_in_chunks(with_gradients=False)
        return log10_output_change(chunks, measurement.shapes.of_points.graph, partial(OnDevice, copies=changed))

    def _compare(
        self, measurement: Measurement, now: dict[str, Tensor], values: dict[str, Tensor], keys: tuple[str, ...]
    ) -> Reading:
        shapes = measurement.shapes
        weights = {name: values[name] for name, tensor in now.items() if isinstance(tensor, nn.Parameter)}
        flips = sum(int((weight.sign() * self._copy[name].sign() < 0).sum()) for name, weight in weights.items())
        share = flips / sum(weight.numel() for weight in weights.values()) if weights else math.nan
        reading = Reading({"path_metric/flipped_signs": share})
        if not all(map(self.state.has, self._captures(measurement))):
            reading.note("movement", _CHANGED, NoteKind.OMISSION)
            return reading
        # What has not changed, such as a frozen backbone, need not go back to the device.
        changed = {name: self._copy[name] for name in now if not _is_same(self._copy[name], values[name])}
        reading.values = {"output_change/log10_measured": self._measured(measurement, changed), **reading.values}
        if keys != self.keys or shapes.are_too_many:
            cause = (
                "the data have too many shapes"
                if keys == self.keys
                else "paths do not cover all of this model's weights"
            )
            reading.note("movement", f"The outputs' movement is measured but not bounded: {cause}.", NoteKind.OMISSION)
            return reading
        distance = max(log10_distance_to(paths, OnDevice(paths.graph, changed)) for paths in shapes.all())
        upper = distance + log10_input_factor(measurement.paths.graph, measurement.input_bound)
        reading.values |= zip(self.keys[2:], (distance, upper, measurement.input_bound), strict=True)
        return reading
