"""Cross-layer and within-layer correlation during training."""

from collections.abc import Callable
from typing import Any, Literal

from torch import Tensor

from lightning_bounds.engine.callback import MeasuringCallback
from lightning_bounds.engine.options import Options
from lightning_bounds.quantities.correlation import Correlation


class CrossLayerCorrelationMonitor(MeasuringCallback):
    """Logs the alignment and Pearson correlation of adjacent layers' weights, and the correlation within each layer.

    It also logs what these correlations would add to the KL of a PAC-Bayes bound, summed over the layers or pairs.
    Each comes with its value by chance, and `findings` names the pairs that are aligned beyond chance and the layers
    that could be narrower. All are diagnostics: they guarantee nothing, and are weak predictors of the generalization
    gap. Layers are paired by the data flow.

    Args:
        submodule, batch_fn, output_fn, prefix, on_unsupported, summary, report: As for `ClassGapMonitor`.
        every_n_epochs, every_n_train_steps, time_budget: Likewise.
    """

    def __init__(
        self,
        *,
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
        super().__init__(Options.among(locals()), [Correlation()])
