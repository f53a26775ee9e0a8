"""Path-norms and Lipschitz bounds during training."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

from torch import Tensor

from lightning_bounds.dashboard.keys import MAX_LOGGED_LAYERS
from lightning_bounds.engine.callback import MeasuringCallback
from lightning_bounds.engine.options import Options
from lightning_bounds.engine.quantity import Moment, Quantity, Reading
from lightning_bounds.engine.schedule import Schedule
from lightning_bounds.errors import CannotMeasureError, UnsupportedModelError
from lightning_bounds.paths.domains.norm import PathSums
from lightning_bounds.paths.domains.sensitivity import BoxSensitivities
from lightning_bounds.paths.growth import Growth
from lightning_bounds.quantities.certification import Certification
from lightning_bounds.quantities.movement import Movement
from lightning_bounds.robustness.slope import steepest_slope


class PathNorm(Quantity):
    title = "path-norm"
    keys = ("path_norm/log10_l1", "path_norm/log10_l2")
    essential = False

    def check(self, moment: Moment) -> tuple[str, ...]:
        if moment.ranks.rank == 0:
            require_path_norm(moment)
        return self.keys

    def measure(self, moment: Moment) -> Reading:
        require_path_norm(moment)
        norms = (moment.paths.log10_bound_on_norm(), moment.paths.log10_norm(2.0))
        return Reading(dict(zip(self.keys, norms, strict=True)))


def require_path_norm(moment: Moment) -> None:
    """Where not even the Lipschitz bound exists, give its error, so that the user reads one list and not two."""
    moment.paths.require(BoxSensitivities)
    if blockers := moment.paths.program.unsupported(PathSums):
        operators = ", ".join(dict.fromkeys(blocker.operator.removeprefix("aten.") for blocker in blockers))
        raise CannotMeasureError(f"Paths do not describe {operators}, first used in {blockers[0].module}.")


class LipschitzBound(Quantity):
    title = "Lipschitz bound"
    keys = ("lipschitz/log10_upper", "lipschitz/log10_upper_on_box")
    uses_training_data = True

    def check(self, moment: Moment) -> tuple[str, ...]:
        if moment.ranks.rank:
            return self.keys
        moment.paths.require(BoxSensitivities)
        return (self.keys[moment.paths.needs_box],)

    def measure(self, moment: Moment) -> Reading:
        paths = moment.paths
        paths.require(BoxSensitivities)
        input_bound = moment.input_bound if paths.needs_box else None
        growth = Growth()
        bound = paths.log10_lipschitz_bound(input_bound, growth.see)
        reading = Reading({self.keys[paths.needs_box]: bound})
        for position, (layer, factor) in enumerate(growth.log10_factors(bound).items()):
            values = reading.values if position < MAX_LOGGED_LAYERS else reading.unlogged
            values[f"lipschitz_log10_growth/{layer}"] = factor
        if input_bound is not None:
            reading.notes.append(
                f"The Lipschitz bound holds on the probe data's box: inputs with no entry above {input_bound:.4g} in "
                "absolute value."
            )
        if paths.graph.dropped_activation:
            reading.notes.append(
                f"Bounds and slopes are for the logits, before the final {paths.graph.dropped_activation}."
            )
        if paths.graph.sources and paths.graph.sources[0].name == "aten.embedding":
            reading.notes.append(f"Bounds and slopes start after the embedding `{paths.graph.sources[0].module}`.")
        return reading


class MeasuredSlope(Quantity):
    title = "measured slope"
    keys = ("lipschitz/log10_measured",)
    essential = False
    uses_training_data = True

    def check(self, moment: Moment) -> tuple[str, ...]:
        if moment.ranks.rank == 0 and moment.paths.discrepancies:
            raise UnsupportedModelError(moment.paths.problems(BoxSensitivities))
        return self.keys

    def measure(self, moment: Moment) -> Reading:
        self.check(moment)
        return Reading({self.keys[0]: steepest_slope(moment.points_graph, moment.paths.graph)})


def path_quantities(
    track_weights: bool, certified_radius: float | None, class_names: Sequence[str] | None
) -> list[Quantity]:
    quantities = [LipschitzBound(), PathNorm(), MeasuredSlope()]
    if track_weights:
        quantities.append(Movement())
    if certified_radius is not None:
        quantities.append(Certification(certified_radius, class_names))
    return quantities


class PathNormMonitor(MeasuringCallback):
    """Logs the path-norms, a Lipschitz bound from the inputs (l-infinity) to the logits (l1), and the measured slope.

    A model with products, attention or LayerNorm has no path-norm. It gets a bound on the box that holds the probe
    data.

    Args:
        track_weights: Also bound and measure how far the outputs moved since the last measurement. This keeps one
            copy of the weights in host memory, and none in checkpoints.
        certified_radius: Also log the validation accuracy, overall and per class, that no change of the input up to
            this l-infinity radius can undo.
        class_names: For that accuracy. This and the other arguments are those of `ClassGapMonitor`.
    """

    def __init__(
        self,
        *,
        track_weights: bool = True,
        certified_radius: float | None = None,
        class_names: Sequence[str] | None = None,
        submodule: str | None = None,
        batch_fn: Callable[[Any], tuple[Any, Any]] | None = None,
        output_fn: Callable[[Any], Tensor] | None = None,
        every_n_epochs: int | None = None,
        every_n_train_steps: int | None = None,
        prefix: str = "",
        on_unsupported: Literal["raise", "warn"] = "raise",
        summary: bool = True,
    ) -> None:
        schedule = Schedule(every_n_epochs, every_n_train_steps)
        options = Options(submodule, batch_fn, output_fn, schedule, prefix, on_unsupported, summary)
        super().__init__(options, path_quantities(track_weights, certified_radius, class_names))
