"""What `certified_radius` and the arguments beside it allow an attacker."""

from typing import Any, Literal

from torch import Tensor

from lightning_bounds.arguments import checked_number, plain_values
from lightning_bounds.engine.measurement import Measurement
from lightning_bounds.graph.inputs import Arguments, tensors_in
from lightning_bounds.robustness.threat import PerChannel, Threat

InputRange = tuple[float, float] | Literal["auto"] | None


def moving_tensor(inputs: Arguments | None) -> Tensor | None:
    return next((tensor for tensor in tensors_in(inputs) if tensor.is_floating_point() and tensor.numel()), None)


class CertifiedThreat:
    """An l-infinity `radius` in raw units, or None for no certificate, and the `effort` to spend on proving it."""

    def __init__(
        self,
        radius: float | None,
        effort: float,
        input_range: InputRange,
        mean: PerChannel | None,
        std: PerChannel | None,
    ) -> None:
        self.is_wanted = radius is not None
        self.radius = 0.0 if radius is None else checked_number("certified_radius", radius, example="2 / 255")
        self.effort = checked_number("certified_effort", effort)
        self._is_inferred = isinstance(input_range, str) and input_range == "auto"
        ends: Any = (0, 1) if self._is_inferred else input_range
        mean, std = plain_values(mean), plain_values(std)  # Both threats read them.
        self._limited, self._unlimited = Threat("linf", ends, mean, std), Threat("linf", None, mean, std)

    def of_run(self, measurement: Measurement) -> Threat:
        """With "auto", the range is (0, 1) only if the training examples at hand lie in it."""
        samples = [moving_tensor(inputs) for inputs in (measurement.call.example, measurement.points.inputs)]
        if self._is_inferred and not all(x is not None and self._limited.admits(x) for x in samples):
            return self._unlimited
        return self._limited

    def of_batch(self, threat: Threat, inputs: Arguments) -> Threat:
        """The run's threat for these examples. A range that was given must hold them; an inferred one is dropped."""
        if (x := moving_tensor(inputs)) is None or threat is self._unlimited:
            return threat
        if not self._is_inferred:
            threat.require_admits(x)
        return threat if not self._is_inferred or threat.admits(x) else self._unlimited

    def reach(self, inputs: Arguments) -> Tensor | None:
        """How far each entry of one example's moving tensor may go in the model's units, if it is normalised."""
        if (x := moving_tensor(inputs)) is None or not self._limited.is_normalised:
            return None
        std = self._limited.normalisation(x)[1].cpu().double()
        return (self.radius * (1 + 2**-22) / std).expand(1, *x.shape[1:])  # `std` was rounded to float32.

    def description(self, threat: Threat, measured: str) -> str:
        text = f"Accuracy is certified at l-infinity radius {self.radius:.4g}, in the units of the inputs of {measured}"
        text += " with `mean` and `std` undone" * threat.is_normalised
        if threat.highest < float("inf") or threat.lowest > -float("inf"):
            return f"{text}, for inputs that stay in [{threat.lowest:g}, {threat.highest:g}]."
        advice = " If they are normalised, pass `mean=` and `std=` for a radius in raw units."
        return f"{text}, which have no limit.{advice * (not threat.is_normalised)}"
