"""Path-norms, the Lipschitz bounds, and the slopes that are measured beside them."""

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
from lightning_bounds.quantities.certified_threat import CertifiedThreat
from lightning_bounds.quantities.local_lipschitz import LocalLipschitz
from lightning_bounds.quantities.movement import Movement
from lightning_bounds.robustness.slope import steepest_slopes
from lightning_bounds.spectral.bound import l2_bound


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


def _add_growth(reading: Reading, group: str, factors: dict[str, float]) -> None:
    for position, (layer, factor) in enumerate(factors.items()):
        values = reading.values if position < MAX_LOGGED_LAYERS else reading.unlogged
        values[f"{group}/{layer}"] = factor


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
        _add_growth(reading, "lipschitz_log10_growth", factors)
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


def _l2_bound_and_growth(paths: CapturedPaths) -> tuple[float, dict[str, float]]:
    require_path_norm(paths)
    growth = Growth()
    bound = l2_bound(paths, growth).log10_upper
    return bound, growth.log10_factors(bound)


class L2LipschitzBound(Quantity):
    """With several shapes of example, the largest of their bounds. It is refused with the path-norm, in one warning."""

    title = "l2 bound"
    keys = ("lipschitz_l2/log10_upper",)
    essential = False
    covers_shapes = True
    in_other_modes = "refused"

    def check(self, measurement: Measurement) -> tuple[str, ...]:
        require_path_norm(measurement.paths)
        return self.keys

    def measure(self, measurement: Measurement) -> Reading:
        self.check(measurement)
        bound, factors = max(measurement.shapes.each(_l2_bound_and_growth), key=lambda found: found[0])
        reading = Reading({self.keys[0]: bound})
        _add_growth(reading, "lipschitz_l2_log10_growth", factors)
        return reading


class MeasuredSlope(Quantity):
    title = "measured slope"
    keys = ("lipschitz/log10_measured", "lipschitz_l2/log10_measured")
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
        *slopes, measurement.outputs_at_points = steepest_slopes(chunks, measurement.shapes.of_points.graph)
        return Reading(dict(zip(self.keys, slopes, strict=True)))


def path_quantities(track_weights: bool, allowed: CertifiedThreat, class_names: Iterable[str] | None) -> list[Quantity]:
    quantities = [LipschitzBound(), PathNorm(), L2LipschitzBound(), MeasuredSlope()]
    if track_weights:
        quantities.append(Movement())
    if allowed.is_wanted:
        quantities += [Certification(allowed, class_names), LocalLipschitz(allowed)]
    return quantities
