"""Whether signals survive a network's depth, from before the first step onward."""

from collections.abc import Callable
from typing import Any, Literal

from torch import Tensor

from lightning_bounds.engine.callback import MeasuringCallback
from lightning_bounds.engine.options import Options
from lightning_bounds.engine.schedule import Periodic
from lightning_bounds.quantities.signals import SignalPropagation
from lightning_bounds.sampling.points import POINTS


class SignalPropagationMonitor(MeasuringCallback):
    """Logs each layer's variance, correlation between examples and gradient growth, from before the first step.

    These are measurements on 16 training examples, for any model. BatchNorm uses their statistics unless it is frozen,
    as in training, and dropout is off. From the first measurement, a note says whether the network starts ordered,
    critical or chaotic. For a plain dense or convolutional stack the infinite-width prediction is logged beside it.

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
        schedule = Periodic(every_n_epochs, every_n_train_steps, includes_start=True)
        super().__init__(Options.among(locals(), schedule=schedule, probe_size=POINTS), [SignalPropagation()])
