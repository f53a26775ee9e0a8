"""Natural and adversarial risk, and their generalization gaps, during training."""

from collections.abc import Callable, Iterable
from typing import Any, Literal

from torch import Tensor

from lightning_bounds.arguments import checked_integer, plain_values
from lightning_bounds.engine.callback import MeasuringCallback
from lightning_bounds.engine.options import Options
from lightning_bounds.quantities.robust_gap.quantity import RobustGap
from lightning_bounds.robustness.attack import RESTARTS, STEPS, Attack
from lightning_bounds.robustness.gaps import RobustGaps
from lightning_bounds.robustness.threat import Norm, PerChannel, Threat

ATTACKED_EXAMPLES = 1000


class RobustGapMonitor(MeasuringCallback):
    """Logs the error with and without attack on both splits, and the gaps with 95% intervals, overall and per class.

    These are measurements, and a stronger attack may find more errors. The attack is `projected_gradient_attack`.
    By default a measurement takes up to 20 forward and backward passes over 2,000 examples, whatever the size of the
    data. In `validate` and `test` without training data, only the held-out side is measured.

    Args:
        epsilon: The radius, in the units of the network's input: after any normalisation by the data set, a transfer
            hook or the step, and before any inside the module that the step calls. With `std`, in raw units.
        norm: "linf" or "l2".
        input_range: The lowest and highest value that an input may take, in the same units, or None for no limit.
            "auto" is (0, 1) if the training sample lies in that range, and no limit otherwise.
        mean: With `std`, says that the network's input is `(raw - mean) / std`: a number, or one per channel.
        std: See `mean`.
        steps: Gradient steps in each restart.
        restarts: How many searches, each against another wrong class.
        probe_size: How many examples of each split are attacked. Both samples are fixed.
        class_names, train_loader, ignore_index: As for `ClassGapMonitor`.
        submodule, batch_fn, output_fn, prefix, on_unsupported, summary, report: Likewise.
        every_n_epochs, every_n_train_steps, time_budget: Likewise.
    """

    def __init__(
        self,
        epsilon: float,
        *,
        norm: Norm = "linf",
        input_range: tuple[float, float] | Literal["auto"] | None = "auto",
        mean: PerChannel | None = None,
        std: PerChannel | None = None,
        steps: int = STEPS,
        restarts: int = RESTARTS,
        class_names: Iterable[str] | None = None,
        train_loader: Any = None,
        probe_size: int = ATTACKED_EXAMPLES,
        ignore_index: int | None = None,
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
        is_inferred = isinstance(input_range, str) and input_range == "auto"
        ranges: list[Any] = [(0, 1), None] if is_inferred else [input_range]
        mean, std = plain_values(mean), plain_values(std)  # Both threats read them.
        threats = [Threat(norm, ends, mean, std) for ends in ranges]
        probe_size = checked_integer("probe_size", probe_size)
        self._robust_gap = RobustGap(epsilon, threats, Attack(steps, restarts), probe_size, class_names)
        super().__init__(Options.among(locals()), [self._robust_gap])

    @property
    def robust_gaps(self) -> RobustGaps | None:
        """The last measurement in this process, for every class."""
        return self._robust_gap.latest
