"""The Lipschitz bound within `certified_radius` of the probe points, and the slope that is found there."""

import torch

from lightning_bounds.dashboard.notes import NoteKind
from lightning_bounds.engine.measurement import Measurement
from lightning_bounds.engine.quantity import Quantity, Reading
from lightning_bounds.errors import CannotMeasureError
from lightning_bounds.graph.inputs import Arguments, example_count
from lightning_bounds.local.compiler import Compiler
from lightning_bounds.local.examples import Examples
from lightning_bounds.local.lipschitz import local_bounds
from lightning_bounds.local.network import moving_input
from lightning_bounds.local.slopes import local_slopes
from lightning_bounds.paths.captured import CapturedPaths
from lightning_bounds.paths.domains.sensitivity import BoxSensitivities
from lightning_bounds.quantities.certified_threat import CertifiedThreat

# The search for slopes restarts only on networks with at most this many entries in one example's tensors.
_SMALL, _RESTARTS = 1 << 15, 4


def _refusal(paths: CapturedPaths) -> CannotMeasureError | None:
    """What rules out bounds around examples, on a model that has other bounds."""
    try:
        moving_input(paths)
        paths.require(Compiler)
    except CannotMeasureError as refusal:
        return refusal
    return None


class LocalLipschitz(Quantity):
    """Both numbers are about the balls around the probe points, and so about those points' shape alone."""

    title = "local Lipschitz bound"
    keys = ("lipschitz_local/log10_upper", "lipschitz_local/log10_measured")
    in_other_modes = "refused"
    essential = False
    uses_training_data = True

    def __init__(self, allowed: CertifiedThreat) -> None:
        self._allowed = allowed

    def check(self, measurement: Measurement) -> tuple[str, ...]:
        measurement.paths.require(BoxSensitivities)
        return () if _refusal(measurement.paths) else self.keys

    def measure(self, measurement: Measurement) -> Reading:
        measurement.paths.require(BoxSensitivities)
        paths, reading = measurement.shapes.of_points, Reading()
        if refusal := _refusal(paths):
            reading.note("local Lipschitz bound", f"There is no local Lipschitz bound. {refusal}", NoteKind.OMISSION)
            return reading
        position, threat = paths.graph.inputs.index(moving_input(paths)), self._allowed.of_run(measurement)

        def around(inputs: Arguments) -> Examples:
            # An augmented example may lie outside the range. Bound and search both let it stay where it is.
            radii = torch.full((example_count(inputs),), self._allowed.radius, dtype=torch.float64, device="cpu")
            return Examples(inputs, position, radii, threat)

        assert measurement.points.inputs is not None
        bounds = local_bounds(paths, around(measurement.points.inputs))
        is_small = sum(node.shape.numel() for node in paths.graph.nodes if node.kind) <= _SMALL
        search = {"restarts": _RESTARTS} if is_small else {"restarts": 1, "steps": 2}
        chunks = measurement.points_in_chunks(with_gradients=True)
        slopes = torch.cat([local_slopes(chunk, paths.graph, around(chunk.example), **search) for chunk in chunks])
        reading.values = dict(zip(self.keys, (float(bounds.max()), float(slopes.max())), strict=True))
        return reading
