"""The domains of Lipschitz bounds in the input. Values are logarithms.

The sensitivity S of a unit bounds its change per unit of l-infinity change of the input. On a box of inputs, a
magnitude M is carried beside it, which bounds the unit's absolute value.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_bounds.paths.log_numbers import LogNumbers, log_add, log_multiply
from lightning_bounds.paths.norm import PathSums
from lightning_bounds.paths.steps import Domain

Reduction = Callable[[Tensor], Tensor]


class Sensitivities(PathSums):
    """S for all inputs: the path-norm's pass without anything that does not move with the input."""

    missing_primitive = "it is bounded only on a box of inputs (pass `input_bound`)"

    def __init__(self, device: torch.device) -> None:
        super().__init__(LogNumbers(device))

    def source(self, limit: Tensor | None, *, shape: torch.Size, is_primary: bool) -> Any:
        return self.numbers.full(shape, float(is_primary))

    def constant(self, constant: Tensor) -> Any:
        return self.numbers.full(constant.shape, 0.0)

    def affine(self, x: Tensor, scale: Tensor | None, shift: Tensor | None) -> Any:
        x = self.numbers.affine(x, scale, None)
        return x if shift is None else x.expand(torch.broadcast_shapes(x.shape, shift.shape))

    def maximum(self, x: Tensor, *, largest: Reduction, total: Reduction, window: int) -> Any:
        return largest(x)

    def pointwise(self, x: Tensor, *, lipschitz: float, at_zero: float, largest: float) -> Any:
        return super().pointwise(x, lipschitz=lipschitz, at_zero=0.0, largest=largest)


class _Magnitudes(PathSums):
    """M: the path-norm's pass from the corner of the box, capped by bounded functions."""

    def __init__(self, device: torch.device, input_bound: float) -> None:
        super().__init__(LogNumbers(device))
        self._input_bound = input_bound

    def source(self, limit: Tensor | None, *, shape: torch.Size, is_primary: bool) -> Any:
        own = 0.0 if limit is None else limit.abs().max().item()
        return self.numbers.full(shape, max(own, self._input_bound) if is_primary or limit is None else own)

    def maximum(self, x: Tensor, *, largest: Reduction, total: Reduction, window: int) -> Any:
        return largest(x)

    def pointwise(self, x: Tensor, *, lipschitz: float, at_zero: float, largest: float) -> Any:
        grown = super().pointwise(x, lipschitz=lipschitz, at_zero=at_zero, largest=largest)
        return torch.minimum(grown, self.numbers.full(torch.Size(), largest))


class Bounded(NamedTuple):
    sensitivity: Tensor
    magnitude: Tensor


def _on_both(primitive: str) -> Callable[..., Bounded]:
    def run(self: "BoxSensitivities", *arguments: Any, **options: Any) -> Bounded:
        return Bounded(
            *(
                getattr(part, primitive)(*(a[i] if isinstance(a, Bounded) else a for a in arguments), **options)
                for i, part in enumerate(self.parts)
            )
        )

    return run


class BoxSensitivities(Domain[Bounded]):
    """S and M for inputs with no entry above `input_bound` in absolute value."""

    def __init__(self, device: torch.device, input_bound: float) -> None:
        self.parts = Sensitivities(device), _Magnitudes(device, input_bound)
        self._numbers = LogNumbers(device)

    source = _on_both("source")
    constant = _on_both("constant")
    affine = _on_both("affine")
    add = _on_both("add")
    move = _on_both("move")
    total = _on_both("total")
    maximum = _on_both("maximum")
    pointwise = _on_both("pointwise")
    slope = _on_both("slope")

    def linear_block(self, x: Bounded, weight: Tensor, function: Callable[[Tensor, Tensor], Tensor]) -> Bounded:
        bands = self._numbers.weight_bands(weight)
        return Bounded(*(self._numbers.through(part, bands, function) for part in x))

    def product(self, a: Bounded, b: Bounded, *, function: Callable[[Tensor, Tensor], Tensor] | None) -> Bounded:
        times = self._numbers.product
        sensitivity = log_add(times(a.magnitude, b.sensitivity, function), times(a.sensitivity, b.magnitude, function))
        return Bounded(sensitivity, times(a.magnitude, b.magnitude, function))

    def softmax(self, x: Bounded, *, dim: int) -> Bounded:
        # p_i moves by at most 2 p_i (1 - p_i) max S.
        sensitivity = x.sensitivity.amax(dim, keepdim=True).expand_as(x.sensitivity) - math.log(2)
        return Bounded(sensitivity, self._numbers.full(sensitivity.shape, 1.0))

    def log_softmax(self, x: Bounded, *, dim: int) -> Bounded:
        sensitivity, magnitude = (log_add(part, part.amax(dim, keepdim=True)) for part in x)
        return Bounded(
            sensitivity, log_add(magnitude, self._numbers.full(torch.Size(), math.log(magnitude.shape[dim])))
        )

    def attention(self, scores: Bounded, values: Bounded, *, shape: torch.Size) -> Bounded:
        # The weights of a row add up to 1, and together move by at most the largest S among its scores.
        own_change, magnitude = (part.amax(-2, keepdim=True) for part in values)
        sensitivity = log_add(own_change, log_multiply(magnitude, scores.sensitivity.amax(-1, keepdim=True)))
        return Bounded(sensitivity.expand(shape), magnitude.expand(shape))

    def standardize(self, x: Bounded, *, group_total: Reduction, gain: float, largest: float) -> Bounded:
        # The Jacobian's spectral norm is at most `gain`.
        sensitivity = group_total(2 * x.sensitivity) / 2 + math.log(gain)
        return Bounded(sensitivity, self._numbers.full(sensitivity.shape, largest))
