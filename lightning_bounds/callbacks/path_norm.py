"""Path-norms and Lipschitz bounds during training."""

from collections.abc import Callable, Iterable
from typing import Any, Literal

from torch import Tensor

from lightning_bounds.engine.callback import MeasuringCallback
from lightning_bounds.engine.options import Options
from lightning_bounds.quantities.paths import path_quantities


class PathNormMonitor(MeasuringCallback):
    """Logs the path-norms, Lipschitz bounds from the inputs to the logits, and the measured slopes beside them.

    One bound goes from l-infinity to l1, and one from l2 to l2. A model with products, attention or LayerNorm has no
    path-norm and no l2 bound. It gets the first bound on the box that holds the probe data.

    Args:
        track_weights: Also bound and measure how far the outputs moved since the last measurement. This keeps one
            copy of the weights in host memory, and none in checkpoints.
        certified_radius: Also log the validation accuracy, overall and per class, that no change of the input up to
            this l-infinity radius can undo.
        class_names: One name per class, in label order, for that accuracy.
        submodule, batch_fn, output_fn, prefix, on_unsupported, summary: As for `ClassGapMonitor`.
        every_n_epochs, every_n_train_steps, time_budget: Likewise.
    """

    def __init__(
        self,
        *,
        track_weights: bool = True,
        certified_radius: float | None = None,
        class_names: Iterable[str] | None = None,
        submodule: str | None = None,
        batch_fn: Callable[[Any], tuple[Any, Any]] | None = None,
        output_fn: Callable[[Any], Tensor] | None = None,
        every_n_epochs: int | None = None,
        every_n_train_steps: int | None = None,
        prefix: str = "",
        on_unsupported: Literal["raise", "warn"] = "raise",
        summary: bool = True,
        time_budget: float | None = None,
    ) -> None:
        super().__init__(Options.among(locals()), path_quantities(track_weights, certified_radius, class_names))
