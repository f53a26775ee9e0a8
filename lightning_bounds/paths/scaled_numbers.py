"""Non-negative tensors held as floats with one logarithmic scale each: fast, and honest about what does not fit.

Every operation checks that underflow cost it nothing. Either all entries of its result lie far above the smallest
float, so that vanished terms were below rounding, or no term could have vanished. Otherwise it raises
`OutOfRangeError`, and the caller turns to a wider type.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_bounds.paths.log_numbers import log_of

_HEADROOM = 2.0**44  # 2^24 for rounding and 2^20 for the terms of one sum
_WINDOW = 2.0**16


class OutOfRangeError(ArithmeticError):
    """The entries of one tensor lie too far apart for this type."""


@dataclass(slots=True)
class Scaled:
    """`data * exp(log_scale)`, with no entry of `data` above `largest`."""

    data: Tensor
    log_scale: float
    largest: float

    @property
    def log_largest(self) -> float:
        return self.log_scale + _log(self.largest)


def _log(value: float) -> float:
    if not value < math.inf:
        raise OutOfRangeError
    return math.log(value) if value > 0 else -math.inf


def _log_smallest(values: Tensor) -> float:
    """The logarithm of the smallest magnitude that is not 0; infinite if there is none."""
    magnitudes = values.detach().abs()
    return math.log(magnitudes.masked_fill_(magnitudes == 0, math.inf).min().item())


class ScaledNumbers:
    """The arithmetic of path sums on scaled floats. Weights enter as `abs(w) ** q`."""

    def __init__(self, device: torch.device, dtype: torch.dtype, q: float) -> None:
        self.device = device
        self.dtype = dtype
        self.q = q
        self._tiny = torch.finfo(dtype).tiny
        self._log_tiny = math.log(self._tiny)

    def full(self, shape: torch.Size, value: float) -> Scaled:
        data = torch.full(shape, float(value > 0), dtype=self.dtype, device=self.device)
        return Scaled(data, self.q * math.log(value) if value else 0.0, float(value > 0))

    def lift(self, constant: Tensor) -> Scaled:
        return self.affine(self.full(constant.shape, 0.0), None, constant)

    def add(self, a: Scaled, b: Scaled) -> Scaled:
        if a.log_largest < b.log_largest:
            a, b = b, a
        log_ratio = b.log_scale - a.log_scale if b.largest else 0.0
        data = torch.add(a.data, b.data, alpha=math.exp(log_ratio))
        return self._checked(data, a.log_scale, b.largest, lambda: log_ratio + min(0.0, _log_smallest(b.data)))

    def affine(self, x: Scaled, scale: Tensor | None, shift: Tensor | None) -> Scaled:
        factor, log_factor = self._normalised(scale)
        term, log_term = (None, -math.inf) if shift is None else self._normalised(shift)
        log_scale = max(x.log_largest + log_factor, log_term)
        if log_scale == -math.inf:
            log_scale = 0.0
        log_gain = x.log_scale + log_factor - log_scale if x.largest else -math.inf
        gain = math.exp(log_gain)
        offset = None if term is None else (term * math.exp(log_term - log_scale)).to(self.dtype)
        if factor is None:
            assert offset is not None
            data = torch.add(offset, x.data, alpha=gain)
        else:
            factor = (factor * gain).to(self.dtype)
            data = x.data * factor if offset is None else torch.addcmul(offset, x.data, factor)

        def log_smallest_term() -> float:
            terms = [math.inf]
            if log_gain > -math.inf:
                spread = 0.0 if scale is None else self.q * _log_smallest(scale.double()) - log_factor
                terms += [spread, spread + log_gain + min(0.0, _log_smallest(x.data))]
            if shift is not None:
                terms.append(self.q * _log_smallest(shift.double()) - log_scale)
            return min(terms)

        return self._checked(data, log_scale, x.largest, log_smallest_term)

    def linear(self, x: Scaled, weight: Tensor, function: Callable[[Tensor, Tensor], Tensor]) -> Scaled:
        magnitudes = weight.to(self.device, self.dtype).abs()
        data = function(x.data, magnitudes if self.q == 1 else magnitudes**self.q)

        def log_smallest_term() -> float:
            return min(1.0, _log_smallest(weight)) * max(self.q, 1.0) + min(0.0, _log_smallest(x.data))

        return self._checked(data, x.log_scale, x.largest, log_smallest_term)

    def total(self, x: Scaled, function: Callable[[Tensor], Tensor]) -> Scaled:
        return self._checked(function(x.data), x.log_scale, 1.0, lambda: _log_smallest(x.data))

    def move(self, values: list[Scaled], function: Callable[..., Tensor]) -> Scaled:
        base = max(values, key=lambda value: value.log_largest)
        log_ratios = [value.log_scale - base.log_scale if value.largest else 0.0 for value in values]
        parts = [v.data * math.exp(ratio) if ratio else v.data for v, ratio in zip(values, log_ratios, strict=True)]
        if not any(log_ratios):
            return Scaled(function(*parts), base.log_scale, base.largest)

        def log_smallest_term() -> float:
            return min(r + min(0.0, _log_smallest(v.data)) for v, r in zip(values, log_ratios, strict=True))

        return self._checked(function(*parts), base.log_scale, _WINDOW, log_smallest_term)

    def logs(self, x: Scaled) -> Tensor:
        return log_of(x.data.double()) + x.log_scale

    def _normalised(self, constant: Tensor | None) -> tuple[Tensor | None, float]:
        """`abs(constant) ** q` over its largest entry, and the logarithm of that entry."""
        if constant is None:
            return None, 0.0
        magnitudes = constant.to(self.device, torch.float64).abs()
        largest = magnitudes.max().item() if magnitudes.numel() else 0.0
        magnitudes = magnitudes / (largest or 1.0)
        return magnitudes if self.q == 1 else magnitudes**self.q, self.q * _log(largest)

    def _checked(
        self, data: Tensor, log_scale: float, amplification: float, log_smallest_term: Callable[[], float]
    ) -> Scaled:
        """`amplification` is the most that a factor which underflowed could have been multiplied by."""
        if data.numel() == 0:
            return Scaled(data, log_scale, 0.0)
        smallest, largest = (end.item() for end in torch.aminmax(data.detach()))
        if not largest < math.inf:
            raise OutOfRangeError
        if smallest < self._tiny * _HEADROOM * max(1.0, amplification) and log_smallest_term() < self._log_tiny:
            raise OutOfRangeError
        if largest == 0 or 1 / _WINDOW <= largest <= _WINDOW:
            return Scaled(data, log_scale, largest)
        if smallest < self._tiny * largest and _log_smallest(data) < self._log_tiny + math.log(largest):
            raise OutOfRangeError
        return Scaled(data / largest, log_scale + math.log(largest), 1.0)
