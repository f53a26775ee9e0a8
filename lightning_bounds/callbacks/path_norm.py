"""Path-norms and Lipschitz bounds during training."""

from collections.abc import Callable, Iterable
from typing import Any, Literal

from torch import Tensor

from lightning_bounds.engine.callback import MeasuringCallback
from lightning_bounds.engine.options import Options
from lightning_bounds.quantities.certified_threat import CertifiedThreat, InputRange
from lightning_bounds.quantities.paths import path_quantities
from lightning_bounds.robustness.threat import PerChannel


class PathNormMonitor(MeasuringCallback):
    """Logs the path-norms, Lipschitz bounds from the inputs to the logits, and the measured slopes beside them.

    One bound goes from l-infinity to l1, and one from l2 to l2. A model with products, attention or LayerNorm has no
    path-norm and no l2 bound. It gets the first bound on the box that holds the probe data.

    Args:
        track_weights: Also bound and measure how far the outputs moved since the last measurement. This keeps one
            copy of the weights in host memory, and none in checkpoints.
        certified_radius: Also log the validation accuracy, overall and per class, that no change of the input up to
            this l-infinity radius can undo, beside that under attack, and a Lipschitz bound within that radius of a
            few training examples.
        certified_effort: Multiplies the limits on the work for that accuracy. At 1, a measurement takes at most about
            100 seconds on one CPU core; at 0, only the bounds that hold for all inputs are used.
        input_range: The lowest and highest value that an input may take, or None for no limit. "auto" is (0, 1) if
            the training examples lie in that range, and no limit otherwise.
        mean, std: Say that the network's input is `(raw - mean) / std`: a number, or one per channel. The radius and
            the range are then in raw units.
        class_names: One name per class, in label order, for that accuracy.
        submodule, batch_fn, output_fn, prefix, on_unsupported, summary, report: As for `ClassGapMonitor`.
        every_n_epochs, every_n_train_steps, time_budget: Likewise.
    """

    def __init__(
        self,
        *,
        track_weights: bool = True,
        certified_radius: float | None = None,
        certified_effort: float = 1.0,
        input_range: InputRange = "auto",
        mean: PerChannel | None = None,
        std: PerChannel | None = None,
        class_names: Iterable[str] | None = None,
        submodule: str | None = None,
        batch_fn: Callable[[Any], tuple[Any, Any]] | None = None,
        output_fn: Callable[[Any], Tensor] | None = None,
        every_n_epochs: int | None = None,
        every_n_train_steps: int | None = None,
        prefix: str = "",
        on_unsupported: Literal["raise", "warn"] = "raise",
        summary: bool = True,
        report: bool = True,
        time_budget: float | None = None,
    ) -> None:
        allowed = CertifiedThreat(certified_radius, certified_effort, input_range, mean, std)
        super().__init__(Options.among(locals()), path_quantities(track_weights, allowed, class_names))
