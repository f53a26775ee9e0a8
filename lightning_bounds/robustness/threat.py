"""Which changes of an input an attacker may make."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from lightning_bounds.arguments import plain, plain_values
from lightning_bounds.errors import CannotMeasureError, ConfigurationError
from lightning_bounds.isolation.devices import moved

Norm = Literal["linf", "l2"]
PerChannel = float | Sequence[float] | Tensor


def checked_numbers(name: str, value: Any, expected: str) -> Tensor:
    """A number or any array of them, in float64 on the host."""
    try:
        if not isinstance(plain(value), bool):
            values = value.cpu() if isinstance(value, Tensor) else plain_values(value)
            return torch.as_tensor(values, dtype=torch.float64).detach()
    except (TypeError, ValueError, RuntimeError):
        pass
    raise ConfigurationError(f"`{name}` must be {expected}, got {value!r}.")


def checked_radii(epsilon: Any, name: str = "epsilon") -> Tensor:
    radii = checked_numbers(name, epsilon, expected := "a finite number of at least 0, such as 8 / 255")
    if not bool(((radii >= 0) & (radii < math.inf)).all()):
        raise ConfigurationError(f"`{name}` must be {expected}, got {epsilon!r}.")
    return radii


class Threat:
    """The threat model: a norm and a range of values, both in raw units. The model takes `(raw - mean) / std`."""

    def __init__(
        self, norm: Norm, input_range: Sequence[float] | None, mean: PerChannel | None, std: PerChannel | None
    ) -> None:
        if norm not in ("linf", "l2"):
            raise ConfigurationError(f'`norm` must be "linf" or "l2", got {norm!r}.')
        self.norm: Norm = plain(norm)
        expected = "(lowest, highest), such as (0, 1), or None"
        ends = checked_numbers("input_range", (-math.inf, math.inf) if input_range is None else input_range, expected)
        if ends.shape != (2,) or not ends[0] < ends[1]:
            raise ConfigurationError(f"`input_range` must be {expected}, got {input_range!r}.")
        self.lowest, self.highest = float(ends[0]), float(ends[1])
        self.is_normalised = mean is not None or std is not None
        self._mean = checked_numbers("mean", 0.0 if mean is None else mean, "a number, or one per channel")
        self._std = checked_numbers("std", 1.0 if std is None else std, "a number, or one per channel")
        if not bool(self._mean.isfinite().all() & ((self._std > 0) & (self._std < math.inf)).all()):
            raise ConfigurationError(f"`mean` must be finite, and `std` finite and above 0; got {mean!r} and {std!r}.")

    def normalisation(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the standard deviation, shaped for `inputs` and in float32 at least."""
        dtype = torch.promote_types(inputs.dtype, torch.float32)
        shaped = []
        for name, given in (("mean", self._mean), ("std", self._std)):
            values = given.reshape(-1, *[1] * (inputs.ndim - 2)) if given.ndim == 1 else given
            try:
                values.expand(1, *inputs.shape[1:])
            except RuntimeError:
                raise ConfigurationError(
                    f"`{name}` has shape {tuple(given.shape)}, and an example {tuple(inputs.shape[1:])}. Give one "
                    "number, one per channel (an example's first dimension), or a tensor that broadcasts to an example."
                ) from None
            shaped.append(moved(values, inputs.device, dtype))
        return shaped[0], shaped[1]

    def extent(self, inputs: Tensor) -> tuple[float, float, float]:
        """The lowest and the highest raw value, and how far rounding may have moved them."""
        mean, std = self.normalisation(inputs)
        lowest, highest = map(float, torch.aminmax(inputs * std + mean))
        if not math.isfinite(highest - lowest):
            raise CannotMeasureError("The inputs contain NaN or infinity.")
        return lowest, highest, 4 * torch.finfo(inputs.dtype).eps * max(-lowest, highest, float(mean.abs().max()))

    def admits(self, inputs: Tensor) -> bool:
        lowest, highest, rounding = self.extent(inputs)
        return self.lowest - rounding <= lowest and highest <= self.highest + rounding

    def require_admits(self, inputs: Tensor) -> None:
        if not self.admits(inputs):
            lowest, highest, _ = self.extent(inputs)
            undone = " with `mean` and `std` undone" * self.is_normalised
            raise ConfigurationError(
                f"The model's inputs{undone} run from {lowest:.4g} to {highest:.4g}, outside `input_range` "
                f"({self.lowest:g}, {self.highest:g}). If they are normalised, pass the `mean` and `std` that were "
                "used; otherwise widen the range."
            )


class Region:
    """The offsets, in raw units and one row per example, that a threat allows around some inputs.

    In l-infinity, `radii` may be (examples, entries). `ends`, as (examples, entries, 2), replace the threat's range.
    """

    def __init__(self, threat: Threat, inputs: Tensor, radii: Tensor, ends: Tensor | None = None) -> None:
        mean, std = threat.normalisation(inputs)
        self._norm, self._shape = threat.norm, inputs.shape[1:]
        self._inputs = inputs.reshape(len(inputs), -1)
        self._std = std.expand(1, *self._shape).reshape(1, -1)
        self._radii = radii.to(std) if radii.ndim == 2 else radii.to(std).reshape(-1, 1)
        lowest, highest = (threat.lowest, threat.highest) if ends is None else ends.to(std).unbind(2)
        raw = (inputs.to(std) * std + mean).reshape(len(inputs), -1)
        # An input may always stay where it is, also if rounding has put it outside the range.
        self._low = torch.maximum((lowest - raw).clamp(max=0), -self._radii)
        self._high = torch.minimum((highest - raw).clamp(min=0), self._radii)

    def centre(self) -> Tensor:
        return torch.zeros_like(self._low)

    def random_offsets(self, generator: torch.Generator) -> Tensor:
        """All examples share one draw, so that an example's fate does not depend on its place in a batch."""
        noise = torch.empty(self._std.shape, dtype=torch.float32, device="cpu")
        if self._norm == "linf":
            noise.uniform_(-1, 1, generator=generator)
        else:
            noise = torch.nn.functional.normalize(noise.normal_(generator=generator))
        return (noise.to(self._low) * self._radii).clamp(self._low, self._high)

    def stepped(self, offsets: Tensor, gradient: Tensor, size: float) -> Tensor:
        """A step of `size` radii in the norm's steepest direction, and back into the region."""
        gradient = gradient.reshape(offsets.shape).to(offsets).nan_to_num(0.0)
        if self._norm == "linf":
            return offsets.addcmul(gradient.sign(), size * self._radii).clamp(self._low, self._high)
        # Pushing against the range's ends would use up the step's length and move nothing.
        is_blocked = torch.where(gradient > 0, offsets >= self._high, offsets <= self._low)
        direction = _unit_rows(_unit_rows(gradient.masked_fill(is_blocked, 0)) / self._std)
        offsets = offsets.addcmul(direction, size * self._radii).clamp(self._low, self._high)
        shrink: Tensor = (self._radii / offsets.norm(dim=1, keepdim=True)).nan_to_num(1.0).clamp(max=1)
        return offsets * shrink

    def points(self, offsets: Tensor) -> Tensor:
        """The model's inputs. Rounding goes towards the example, or in half precision it would leave the region."""
        change = offsets / self._std
        points = (self._inputs + change).to(self._inputs.dtype)
        is_too_far = (points.to(change) - self._inputs).abs() > change.abs()
        return torch.where(is_too_far, points.nextafter(self._inputs), points).reshape(-1, *self._shape)

    def keep(self, rows: Tensor) -> None:
        self._inputs, self._radii = self._inputs[rows], self._radii[rows]
        self._low, self._high = self._low[rows], self._high[rows]


def _unit_rows(rows: Tensor) -> Tensor:
    # Scaled first, since the squares of a tiny gradient underflow.
    largest = rows.abs().amax(1, keepdim=True)
    return torch.nn.functional.normalize(rows / largest.masked_fill(largest == 0, 1))
