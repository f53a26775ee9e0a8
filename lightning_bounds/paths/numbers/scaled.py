"""Non-negative tensors held as floats with one logarithmic scale each: fast, and honest about what does not fit.

The scales stay on the device, so the host never waits for it during a pass. A `Ledger` checks afterwards that nothing
was lost to underflow or overflow. If something was, `OutOfRangeError` sends the caller to a wider type.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from lightning_bounds.isolation.devices import moved
from lightning_bounds.paths.numbers.logarithms import log_of
from lightning_bounds.paths.numbers.underflow import Ledger, OutOfRangeError, Range

# The scale of a tensor of zeros. It is finite so that differences of scales are never NaN.
_LOG_ZERO = -1e30


@dataclass(slots=True)
class Scaled:
    """`data * exp(log_scale)`, where `log_scale` is a float64 scalar."""

    data: Tensor
    log_scale: Tensor
    range: Range


def _log_smallest(values: Tensor) -> Tensor:
    """The logarithm of the smallest magnitude that is not 0; infinite if there is none."""
    if not values.numel():
        return values.new_full((), math.inf, dtype=torch.float64)
    magnitudes = values.abs()
    return magnitudes.masked_fill_(magnitudes == 0, math.inf).min().double().log()


def _log_smallest_term(log_factor: Tensor, values: Tensor) -> Tensor:
    """The smaller of a factor and its products with `values`; infinite if all of those are 0 anyway."""
    log_value = _log_smallest(values)
    return log_factor + torch.where(log_value < math.inf, log_value.clamp(max=0), log_value)


def _divided(values: Tensor, largest: Tensor) -> tuple[Tensor, Tensor]:
    """`values` over their largest entry, and its logarithm."""
    return values / torch.where(largest > 0, largest, 1.0), largest.double().log().clamp_(min=_LOG_ZERO)


def _no_gain() -> float:
    return 1.0


class ScaledNumbers:
    """The arithmetic of path sums on scaled floats. Weights enter as `abs(w) ** q`.

    With `takes_magnitudes`, the weights of linear steps are known to be non-negative.
    """

    def __init__(self, device: torch.device, dtype: torch.dtype, q: float, *, takes_magnitudes: bool = False) -> None:
        self.device = device
        self.dtype = dtype
        self.q = q
        self._takes_magnitudes = takes_magnitudes
        self._ledger = Ledger(dtype)
        self._workspace = torch.empty(0, dtype=dtype, device=device)

    def full(self, shape: torch.Size, value: float) -> Scaled:
        data = torch.full(shape, float(value > 0), dtype=self.dtype, device=self.device)
        log_scale = data.new_full((), self.q * math.log(value) if value else _LOG_ZERO, dtype=torch.float64)
        return Scaled(data, log_scale, Range(float(value > 0)))

    def lift(self, constant: Tensor) -> Scaled:
        return self.affine(self.full(constant.shape, 0.0), None, constant)

    def add(self, a: Scaled, b: Scaled) -> Scaled:
        return self._combined([a, b], torch.add)

    def move(self, values: list[Scaled], function: Callable[..., Tensor]) -> Scaled:
        if len(values) > 1:
            return self._combined(values, function)
        return Scaled(function(values[0].data), values[0].log_scale, values[0].range)

    def _combined(self, values: list[Scaled], function: Callable[..., Tensor]) -> Scaled:
        """`function` of the values, once they are all on the largest of their scales."""
        log_scale = reduce(torch.maximum, (value.log_scale for value in values))
        parts = [(value.log_scale - log_scale, value.data) for value in values]
        data = function(*(part * log_ratio.exp().to(self.dtype) for log_ratio, part in parts))

        def log_smallest_term() -> Tensor:
            return reduce(torch.minimum, (_log_smallest_term(*part) for part in parts))

        return self._recorded(data, log_scale, values, _no_gain, log_smallest_term)

    def affine(self, x: Scaled, scale: Tensor | None, shift: Tensor | None) -> Scaled:
        log_product, factor = x.log_scale, None
        if scale is not None:
            factor, log_factor = self._normalised(scale)
            log_product = log_product + log_factor
        if shift is None:
            assert factor is not None
            log_scale, data = log_product, x.data * factor.to(self.dtype)
        else:
            term, log_term = self._normalised(shift)
            log_scale = torch.maximum(log_product, log_term)
            gain, offset = (log_product - log_scale).exp(), term * (log_term - log_scale).exp()
            factor = gain if factor is None else factor * gain
            data = torch.addcmul(offset.to(self.dtype), x.data, factor.to(self.dtype))

        def log_smallest_term() -> Tensor:
            log_weight = 0.0 if scale is None else self.q * _log_smallest(moved(scale, self.device, torch.float64))
            smallest = _log_smallest_term(x.log_scale - log_scale + log_weight, x.data)
            if shift is None:
                return smallest
            return torch.minimum(smallest, self.q * _log_smallest(moved(shift, self.device, torch.float64)) - log_scale)

        return self._recorded(data, log_scale, [x], _no_gain, log_smallest_term)

    def linear(self, x: Scaled, weight: Tensor, function: Callable[[Tensor, Tensor], Tensor]) -> Scaled:
        def gain() -> float:  # An output reads each weight at most once.
            powers = self._powers(moved(weight.detach(), self.device, self.dtype))
            return powers.sum().item() + torch.finfo(self.dtype).tiny * powers.numel()

        def log_smallest_term() -> Tensor:
            log_weight = _log_smallest(moved(weight, self.device, torch.promote_types(weight.dtype, self.dtype)))
            has_any = log_weight < math.inf
            return _log_smallest_term(
                torch.where(has_any, log_weight.clamp(max=0) * max(self.q, 1.0), log_weight), x.data
            )

        if not isinstance(weight, torch.nn.Parameter):  # A masked or parametrized weight would otherwise be freed.
            self._ledger.keep(weight.numel())
        data = function(x.data, self._powers(moved(weight, self.device, self.dtype)))
        return self._recorded(data, x.log_scale, [x], gain, log_smallest_term, normalise=True)

    def total(self, x: Scaled, function: Callable[[Tensor], Tensor]) -> Scaled:
        data = function(x.data)
        return self._recorded(data, x.log_scale, [x], x.data.numel, lambda: _log_smallest(x.data), normalise=True)

    def logs(self, x: Scaled) -> Tensor:
        self._ledger.settle()
        if x.range.loss:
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

    def _normalised(self, constant: Tensor) -> tuple[Tensor, Tensor]:
        """`abs(constant) ** q` over its largest entry, and the logarithm of that entry."""
        magnitudes = moved(constant, self.device, torch.float64).abs()
        largest = magnitudes.detach().max() if magnitudes.numel() else magnitudes.new_zeros(())
        magnitudes, log_largest = _divided(magnitudes, largest)
        return (magnitudes, log_largest) if self.q == 1 else (magnitudes**self.q, self.q * log_largest)

    def _recorded(
        self,
        data: Tensor,
        log_scale: Tensor,
        operands: list[Scaled],
        gain: Callable[[], float],
        log_smallest_term: Callable[[], Tensor],
        *,
        normalise: bool = False,
    ) -> Scaled:
        if data.numel() == 0:
            return self.full(data.shape, 0.0)
        smallest, largest = torch.aminmax(data.detach())
        ranges = [operand.range for operand in operands]
        result = self._ledger.record((smallest, largest), ranges, gain, log_smallest_term, is_normalised=normalise)
        self._ledger.keep(sum(operand.data.numel() for operand in operands))
        if normalise:
            data, log_largest = _divided(data, largest)
            log_scale = log_scale + log_largest
        return Scaled(data, log_scale, result)
