"""Non-negative tensors held as floats with one logarithmic scale each: fast, and honest about what does not fit.

Where a term may have underflowed, the tensor carries a limit on what each entry lost. That limit grows with the
values, and is dropped once every entry is so much larger that it is below rounding. If that never happens,
`OutOfRangeError` sends the caller to a wider type.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_bounds.isolation.devices import as_float64, moved
from lightning_bounds.paths.numbers.logarithms import log_of

_MOST_TERMS = 2.0**24
_WINDOW = 2.0**16


class OutOfRangeError(ArithmeticError):
    """The entries of one tensor lie too far apart for this type."""


@dataclass(slots=True)
class Scaled:
    """`data * exp(log_scale)`. No entry of `data` is above `largest`, or has lost more than `loss` to underflow."""

    data: Tensor
    log_scale: float
    largest: float
    loss: float = 0.0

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
    return math.log(magnitudes.masked_fill_(magnitudes == 0, math.inf).min().item()) if values.numel() else math.inf


def _may_be_anything() -> float:
    return -math.inf


class ScaledNumbers:
    """The arithmetic of path sums on scaled floats. Weights enter as `abs(w) ** q`.

    With `takes_magnitudes`, the weights of linear steps are known to be non-negative.
    """

    def __init__(self, device: torch.device, dtype: torch.dtype, q: float, *, takes_magnitudes: bool = False) -> None:
        self.device = device
        self.dtype = dtype
        self.q = q
        self._takes_magnitudes = takes_magnitudes
        self._tiny = torch.finfo(dtype).tiny
        # A gradient also has to be right for the weights that carry only a small share of the paths.
        self._negligible = torch.finfo(dtype).eps ** (2 if torch.is_grad_enabled() else 1)
        self._workspace = torch.empty(0, dtype=dtype, device=device)

    def full(self, shape: torch.Size, value: float) -> Scaled:
        data = torch.full(shape, float(value > 0), dtype=self.dtype, device=self.device)
        return Scaled(data, self.q * math.log(value) if value else 0.0, float(value > 0))

    def lift(self, constant: Tensor) -> Scaled:
        return self.affine(self.full(constant.shape, 0.0), None, constant)

    def add(self, a: Scaled, b: Scaled) -> Scaled:
        if a.log_largest < b.log_largest:
            a, b = b, a
        log_ratio = b.log_scale - a.log_scale if b.largest else 0.0
        ratio = math.exp(log_ratio)
        data, loss = torch.add(a.data, b.data, alpha=ratio), a.loss + ratio * b.loss
        return self._checked(data, a.log_scale, loss, b.largest, lambda: log_ratio + min(0.0, _log_smallest(b.data)))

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
                spread = 0.0 if scale is None else self.q * _log_smallest(as_float64(scale)) - log_factor
                terms += [spread, spread + log_gain + min(0.0, _log_smallest(x.data))]
            if shift is not None:
                terms.append(self.q * _log_smallest(as_float64(shift)) - log_scale)
            return min(terms)

        return self._checked(data, log_scale, gain * x.loss, x.largest, log_smallest_term)

    def linear(self, x: Scaled, weight: Tensor, function: Callable[[Tensor, Tensor], Tensor]) -> Scaled:
        powers = self._powers(moved(weight, self.device, self.dtype))
        # An output reads each weight at most once.
        loss = x.loss * (powers.sum().item() + self._tiny * powers.numel()) if x.loss else 0.0

        def log_smallest_term() -> float:
            return min(0.0, _log_smallest(weight)) * max(self.q, 1.0) + min(0.0, _log_smallest(x.data))

        return self._checked(function(x.data, powers), x.log_scale, loss, x.largest, log_smallest_term)

    def total(self, x: Scaled, function: Callable[[Tensor], Tensor]) -> Scaled:
        return self._checked(function(x.data), x.log_scale, x.loss * x.data.numel(), 1.0, lambda: _log_smallest(x.data))

    def move(self, values: list[Scaled], function: Callable[..., Tensor]) -> Scaled:
        base = max(values, key=lambda value: value.log_largest)
        ratios = [math.exp(value.log_scale - base.log_scale) if value.largest else 1.0 for value in values]
        data = function(*(v.data if ratio == 1 else v.data * ratio for v, ratio in zip(values, ratios, strict=True)))
        loss = max(value.loss * ratio for value, ratio in zip(values, ratios, strict=True))
        if all(ratio == 1 for ratio in ratios):
            return Scaled(data, base.log_scale, base.largest, loss)
        return self._checked(data, base.log_scale, loss, _WINDOW, _may_be_anything)

    def logs(self, x: Scaled) -> Tensor:
        if x.loss:
            raise OutOfRangeError
        return log_of(x.data.double()) + x.log_scale

    def _powers(self, weight: Tensor) -> Tensor:
        if self._takes_magnitudes and self.q == 1:
            return weight
        if torch.is_grad_enabled():
            return weight.abs() if self.q == 1 else weight.abs() ** self.q
        # Fresh memory for each layer would cost more in page faults than the absolute value does.
        if len(self._workspace) < weight.numel():
            self._workspace = self._workspace.new_empty(0).resize_(weight.numel())
        powers = torch.abs(weight, out=self._workspace[: weight.numel()].view(weight.shape))
        return powers if self.q == 1 else powers.pow_(self.q)

    def _normalised(self, constant: Tensor | None) -> tuple[Tensor | None, float]:
        """`abs(constant) ** q` over its largest entry, and the logarithm of that entry."""
        if constant is None:
            return None, 0.0
        magnitudes = moved(constant, self.device, torch.float64).abs()
        largest = magnitudes.max().item() if magnitudes.numel() else 0.0
        magnitudes = magnitudes / (largest or 1.0)
        return magnitudes if self.q == 1 else magnitudes**self.q, self.q * _log(largest)

    def _checked(
        self, data: Tensor, log_scale: float, loss: float, amplification: float, log_smallest_term: Callable[[], float]
    ) -> Scaled:
        """`amplification` is the most that a factor which underflowed could have been multiplied by."""
        if data.numel() == 0:
            return Scaled(data, log_scale, 0.0)
        smallest, largest = (end.item() for end in torch.aminmax(data.detach()))
        new_loss = self._tiny * _MOST_TERMS * max(1.0, amplification)
        # Exact zeros are common after pruning, and cost nothing if no term was small enough to vanish.
        if loss or (new_loss > self._negligible * smallest and log_smallest_term() < math.log(self._tiny)):
            loss += new_loss
        if not (largest < math.inf and loss <= self._negligible * largest):
            raise OutOfRangeError
        if loss <= self._negligible * smallest:
            loss = 0.0
        if largest == 0 or 1 / _WINDOW <= largest <= _WINDOW:
            return Scaled(data, log_scale, largest, loss)
        loss /= largest
        if smallest < self._tiny * largest and _log_smallest(data) < math.log(self._tiny * largest):
            loss += self._tiny
        return Scaled(data / largest, log_scale + math.log(largest), 1.0, loss)
