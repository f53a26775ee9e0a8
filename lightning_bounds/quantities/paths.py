"""Path-norms, the Lipschitz bound, and the slope that is measured beside it."""

from collections.abc import Iterable

from lightning_bounds.dashboard.keys import MAX_LOGGED_LAYERS
from lightning_bounds.engine.measurement import Measurement
from lightning_bounds.engine.quantity import Quantity, Reading
from lightning_bounds.errors import CannotMeasureError, UnsupportedModelError
from lightning_bounds.paths.captured import CapturedPaths
from lightning_bounds.paths.domains.norm import PathSums
from lightning_bounds.paths.domains.sensitivity import BoxSensitivities
from lightning_bounds.paths.growth import Growth
from lightning_bounds.quantities.certification import Certification
from lightning_bounds.quantities.movement import Movement
from lightning_bounds.robustness.slope import steepest_slope


class PathNorm(Quantity):
    """With several shapes of example, each norm is the largest over them."""

    title = "path-norm"
    keys = ("path_norm/log10_l1", "path_norm/log10_l2")
    essential = False
    covers_shapes = True
    in_other_modes = "refused"

    def check(self, measurement: Measurement) -> tuple[str, ...]:
        require_path_norm(measurement.paths)
        return self.keys

    def measure(self, measurement: Measurement) -> Reading:
        self.check(measurement)
        by_shape = measurement.shapes.each(_norms)
        return Reading(dict(zip(self.keys, map(max, zip(*by_shape, strict=True)), strict=True)))


def _norms(paths: CapturedPaths) -> tuple[float, float]:
    require_path_norm(paths)
    return paths.log10_bound_on_norm(), paths.log10_norm(2.0)


def require_path_norm(paths: CapturedPaths) -> None:
    """Where not even the Lipschitz bound exists, give its error, so that the user reads one list and not two."""
    paths.require(BoxSensitivities)
    if blockers := paths.program.unsupported(PathSums):
        operators = ", ".join(dict.fromkeys(blocker.operator.removeprefix("aten.") for blocker in blockers))
        raise CannotMeasureError(f"Paths do not describe {operators}, first used in {blockers[0].module}.")


def _bound_and_growth(paths: CapturedPaths, input_bound: float | None) -> tuple[float, dict[str, float]]:
    paths.require(BoxSensitivities)
    growth = Growth()
    bound = paths.log10_lipschitz_bound(input_bound, growth.see)
    return bound, growth.log10_factors(bound)


class LipschitzBound(Quantity):
    """With several shapes of example, the largest of their bounds."""

    title = "Lipschitz bound"
    keys = ("lipschitz/log10_upper", "lipschitz/log10_upper_on_box", "lipschitz/box")
    covers_shapes = True
    in_other_modes = "refused"
    uses_training_data = True

    def check(self, measurement: Measurement) -> tuple[str, ...]:
        measurement.paths.require(BoxSensitivities)
        return self.keys[1:] if measurement.paths.needs_box else self.keys[:1]

    def measure(self, measurement: Measurement) -> Reading:
        paths = measurement.paths
        paths.require(BoxSensitivities)
        needs_box = any(other.needs_box for other in measurement.shapes.all())
        input_bound = measurement.input_bound if needs_box else None
        bound, factors = max(measurement.shapes.each(_bound_and_growth, input_bound), key=lambda found: found[0])
        reading = Reading({self.keys[needs_box]: bound}, notes=measurement.scope_notes())
        for position, (layer, factor) in enumerate(factors.items()):
            values = reading.values if position < MAX_LOGGED_LAYERS else reading.unlogged
            values[f"lipschitz_log10_growth/{layer}"] = factor
        if input_bound is not None:
            reading.values["lipschitz/box"] = input_bound
            reading.note(
                "box",
                f"The Lipschitz bound holds on the probe data's box: inputs with no entry above {input_bound:.4g} in "
                "absolute value. `lipschitz/box` logs that limit at each measurement.",
            )
        if activation := paths.graph.dropped_activation:
            reading.note("final activation", f"Bounds and slopes are for the logits, before the final {activation}.")
        if paths.graph.sources and (source := paths.graph.sources[0]).name == "aten.embedding":
            reading.note("embedding", f"Bounds and slopes start after the embedding `{source.module}`.")
        return reading


class MeasuredSlope(Quantity):
    title = "measured slope"
    keys = ("lipschitz/log10_measured",)
    in_other_modes = "refused"
    essential = False
    uses_training_data = True

    def check(self, measurement: Measurement) -> tuple[str, ...]:
        if measurement.paths.discrepancies:
            raise UnsupportedModelError(measurement.paths.problems(BoxSensitivities))
        return self.keys

    def measure(self, measurement: Measurement) -> Reading:
        self.check(measurement)
        chunks = measurement.points_in_chunks(with_gradients=True)
        return Reading({self.keys[0]: steepest_slope(chunks, measurement.shapes.of_points.graph)})


def path_quantities(
    track_weights: bool, certified_radius: float | None, class_names: Iterable[str] | None
) -> list[Quantity]:
    quantities = [LipschitzBound(), PathNorm(), MeasuredSlope()]
    if track_weights:
        quantities.append(Movement())
    if certified_radius is not None:
        quantities.append(Certification(certified_radius, class_names))
    return quantities
