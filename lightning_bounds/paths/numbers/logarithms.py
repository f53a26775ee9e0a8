"""Non-negative tensors held as their natural logarithms in float64. Each entry has its own range, so none is lost."""

import math
from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import TypeVar

import torch
from torch import Tensor

from lightning_bounds.errors import CannotMeasureError
from lightning_bounds.isolation.devices import is_host, moved

# Entries within e^-300 of each other are multiplied in one pass: their products stay above float64's 1e-308.
_BAND_WIDTH = 300.0
_MAX_BANDS = 32

Bands = list[tuple[Tensor, float | Tensor]]
T = TypeVar("T")


def log_of(values: Tensor) -> Tensor:
    """The logarithm of non-negative values, with gradient 0, not NaN, at 0."""
    if not values.requires_grad:
        return values.log()
    is_zero = values == 0
    return values.masked_fill(is_zero, 1.0).log().masked_fill(is_zero, -math.inf)


def log_add(a: Tensor, b: Tensor) -> Tensor:
    if not (a.requires_grad or b.requires_grad):
        return torch.logaddexp(a, b)
    top = torch.maximum(a, b).detach().nan_to_num(0.0, 0.0, 0.0)
    return log_of((a - top).exp() + (b - top).exp()) + top


def log_multiply(a: Tensor, b: Tensor) -> Tensor:
    """A zero factor gives zero even against an infinite one, such as the magnitude of an attention mask."""
    return torch.where((a == -math.inf) | (b == -math.inf), -math.inf, a + b)


def log_sum(logs: Tensor) -> Tensor:
    top = logs.detach().max().nan_to_num(0.0, 0.0, 0.0)
    return log_of((logs - top).exp().sum()) + top


def _product_of_bands(function: Callable[[Tensor, Tensor], Tensor], first: Bands, second: Bands) -> Tensor:
    return reduce(log_add, (log_of(function(a, b)) + (i + j) for a, i in first for b, j in second))


class LogNumbers:
    """The arithmetic of path sums on logarithms. Weights enter as `abs(w) ** q`."""

    def __init__(self, device: torch.device, q: float = 1.0) -> None:
        self.device = device
        self.q = q

    def full(self, shape: torch.Size, value: float) -> Tensor:
        logarithm = self.q * math.log(value) if value else -math.inf
        return torch.full((), logarithm, dtype=torch.float64, device=self.device).expand(shape)

    def lift(self, constant: Tensor) -> Tensor:
        logs = log_of(moved(constant, self.device, torch.float64).abs())
        return logs if self.q == 1 else logs * self.q

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        return log_add(a, b)

    def affine(self, x: Tensor, scale: Tensor | None, shift: Tensor | None) -> Tensor:
        if scale is not None:
            x = self.scaling(scale)(x)
        return x if shift is None else log_add(x, self.lift(shift))

    def scaling(self, scale: Tensor) -> Callable[[Tensor], Tensor]:
        """The function that multiplies by `scale`, entry by entry."""
        factor = self.lift(scale)
        is_plain = self._is_finite_without_zeros(factor) and not torch.is_grad_enabled()
        return factor.add if is_plain else partial(log_multiply, factor)

    def applying(
        self, magnitudes: Tensor, function: Callable[[Tensor, Tensor], Tensor], *, is_narrow: bool
    ) -> Callable[[Tensor], Tensor]:
        """`function(x, magnitudes)` for any x, with q = 1. Narrow magnitudes lie within the range of float32."""
        bands = self.one_band(magnitudes) if is_narrow else self.weight_bands(magnitudes)
        return lambda x: self.through(x, bands, function)

    def _is_finite_without_zeros(self, logs: Tensor) -> bool:
        """Whether that is known of the numbers. Infinity and NaN are refused."""
        if math.isfinite(logs.sum().item()):
            return True
        self._require_finite(logs.max())
        return False

    def weight_bands(self, weight: Tensor) -> Bands:
        if self.q == 1 and weight.dtype != torch.float64:
            return self.one_band(weight.to(self.device).abs())
        return list(self._bands(self.lift(weight)))

    def one_band(self, magnitudes: Tensor) -> Bands:
        """Values within the range of float32 span less than a band, so they need no logarithms."""
        self._require_finite(magnitudes.max())
        return [(magnitudes.double(), 0.0)]

    def through(self, x: Tensor, bands: Bands, function: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        return _product_of_bands(function, list(self._bands(x)), bands)

    def linear(self, x: Tensor, weight: Tensor, function: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        return self.through(x, self.weight_bands(weight), function)

    def product(self, a: Tensor, b: Tensor, function: Callable[[Tensor, Tensor], Tensor] | None) -> Tensor:
        return log_multiply(a, b) if function is None else self.through(a, list(self._bands(b)), function)

    def total(self, x: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
        return reduce(log_add, (log_of(function(values)) + shift for values, shift in self._bands(x)))

    def move(self, values: list[Tensor], function: Callable[..., Tensor]) -> Tensor:
        return function(*values)

    def logs(self, x: Tensor) -> Tensor:
        return x

    def _require_finite(self, largest: Tensor) -> None:
        if not largest.item() < math.inf:
            raise CannotMeasureError("A weight or constant of the model is NaN or infinite, so it has no finite bound.")

    def _bands(self, logs: Tensor) -> Iterator[tuple[Tensor, float | Tensor]]:
        """Pairs (values, shift) with values in [0, 1] whose `values * exp(shift)` add up to the tensor."""
        lowest, highest = map(Tensor.item, torch.aminmax(logs.detach()))
        if highest - lowest <= _BAND_WIDTH:  # The usual case. Zeros, infinity and NaN all fail this.
            yield (logs - highest).exp(), highest
            return
        for band in range(_MAX_BANDS):
            self._require_finite(largest := logs.max())
            top = largest.item()
            if top == -math.inf:
                if band == 0:
                    yield logs.exp(), 0.0
                return
            relative = logs - top
            below = (relative < -_BAND_WIDTH) & (logs > -math.inf)
            if band == _MAX_BANDS - 1 or not bool(below.any()):
                # Whatever is still left is rounded up, so a bound stays one.
                yield relative.masked_fill(below, -_BAND_WIDTH).exp(), top
                return
            yield relative.masked_fill(below, -math.inf).exp(), top
            logs = logs.masked_fill(~below, -math.inf)


class _OneBandNumbers(LogNumbers):
    """Never reads a value. It assumes that each tensor is finite and fits one band, and notes if one did not."""

    def __init__(self, device: torch.device, q: float) -> None:
        super().__init__(device, q)
        self.was_right = torch.ones((), dtype=torch.bool, device=device)

    def _require_finite(self, largest: Tensor) -> None:
        self.was_right &= largest < math.inf

    def _is_finite_without_zeros(self, logs: Tensor) -> bool:
        self._require_finite(logs.max())
        return False

    def _bands(self, logs: Tensor) -> Iterator[tuple[Tensor, float | Tensor]]:
        self._require_finite(top := logs.detach().max())
        top = top.nan_to_num(0.0, 0.0, 0.0)
        relative = logs - top
        self.was_right &= relative.detach().nan_to_num(neginf=0.0).min() >= -_BAND_WIDTH
        yield relative.exp(), top


def in_logarithms(device: torch.device, run: Callable[[LogNumbers], T], q: float = 1.0) -> T:
    """`run(numbers)`. An accelerator is waited for only once, unless the values need several bands and a second run."""
    if not is_host(device):
        result = run(numbers := _OneBandNumbers(device, q))
        if numbers.was_right.item():
            return result
    return run(LogNumbers(device, q))
