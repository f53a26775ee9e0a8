"""Non-negative tensors held as they are, in float64: the fewest operations, for the usual case in which that fits."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from lightning_bounds import torch_access
from lightning_bounds.isolation.devices import moved
from lightning_bounds.paths.numbers.logarithms import LogNumbers, in_logarithms

T = TypeVar("T")

# A value of at least this, times the square of another, stays above float64's 1e-308. Any float32 is that large.
_SMALLEST = 1e-100
_MOST_UNCHECKED_ENTRIES = 1 << 16


class PlainNumbers:
    """The arithmetic of path sums on floats. Weights enter as `abs(w) ** q`, with q at most 2.

    Results are right only if `have_fitted()` afterwards, which is the one wait for their device.
    """

    def __init__(self, device: torch.device, q: float = 1.0) -> None:
        self.device = device
        self.q = q
        self._unchecked: dict[int, Tensor] = {}
        self._unchecked_entries = 0
        self._fits = torch.ones((), dtype=torch.bool, device=device)

    def full(self, shape: torch.Size, value: float) -> Tensor:
        return self.lift(torch.full((), value, dtype=torch.float64, device=self.device)).expand(shape)

    def lift(self, constant: Tensor) -> Tensor:
        magnitudes = moved(constant, self.device, torch.float64).abs()
        if constant.dtype is torch.float64:
            self._to_check(magnitudes)
        return magnitudes if self.q == 1 else magnitudes**self.q

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        return a + b

    def affine(self, x: Tensor, scale: Tensor | None, shift: Tensor | None) -> Tensor:
        if scale is not None:
            x = self._to_check(x) * self.lift(scale)
        return x if shift is None else x + self.lift(shift)

    def scaling(self, magnitudes: Tensor) -> Callable[[Tensor], Tensor]:
        return self.applying(magnitudes, torch.mul, is_narrow=False)

    def applying(
        self, magnitudes: Tensor, function: Callable[[Tensor, Tensor], Tensor], *, is_narrow: bool
    ) -> Callable[[Tensor], Tensor]:
        """As for `LogNumbers`."""
        return partial(self._product, function, magnitudes if is_narrow else self._to_check(magnitudes))

    def linear(self, x: Tensor, weight: Tensor, function: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        return self._product(function, self.lift(weight), x)

    def total(self, x: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
        return function(x)

    def move(self, values: list[Tensor], function: Callable[..., Tensor]) -> Tensor:
        return function(*values)

    def logs(self, x: Tensor) -> Tensor:
        return self._to_check(x).log()

    def have_fitted(self) -> bool:
        """Whether all factors and results were finite, and no product of two can have underflowed."""
        self._check()
        return bool(self._fits)

    def _product(self, function: Callable[[Tensor, Tensor], Tensor], factor: Tensor, x: Tensor) -> Tensor:
        return function(self._to_check(x), factor)

    def _to_check(self, values: Tensor) -> Tensor:
        self._unchecked[id(values)] = values
        self._unchecked_entries += values.numel()
        if self._unchecked_entries > _MOST_UNCHECKED_ENTRIES:
            self._check()
        return values

    def _check(self) -> None:
        if self._unchecked_entries:
            values = torch.cat([tensor.flatten() for tensor in self._unchecked.values()])
            smallest, largest = values.masked_fill_(values == 0, 1.0).aminmax()
            self._fits &= (smallest >= _SMALLEST) & (largest < torch.inf)
        self._unchecked, self._unchecked_entries = {}, 0


def in_float64(device: torch.device, logs: Callable[[LogNumbers | PlainNumbers], T], q: float = 1.0) -> T:
    """`logs(numbers)`, without gradients: on plain floats if all values fit them, and otherwise on logarithms."""
    if q <= 2:
        with torch_access.below_autograd():
            result = logs(numbers := PlainNumbers(device, q))
        if numbers.have_fitted():
            return result
    return in_logarithms(device, logs, q)
