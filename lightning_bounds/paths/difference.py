"""The domain of bounds in the weights. Values are logarithms.

For two sets of weights, let mu be the smaller magnitude where their signs agree and 0 elsewhere. Each unit carries
M, mu's own l1 path sum, and for each set D, by how much its path sum exceeds M. Carrying D avoids the subtraction
of nearly equal norms.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_bounds.errors import CannotMeasureError
from lightning_bounds.paths.log_numbers import LogNumbers, log_add
from lightning_bounds.paths.norm import PathSums, Reader
from lightning_bounds.paths.steps import Domain, Step


@dataclass(frozen=True)
class Both:
    """One constant in both sets of weights."""

    first: Tensor
    second: Tensor

    @property
    def shape(self) -> torch.Size:
        return self.first.shape

    def split(self, rows: int) -> list["Both"]:
        return list(map(Both, self.first.split(rows), self.second.split(rows)))

    def shared_and_excesses(self, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        """abs(mu), and how far each set's magnitudes lie above it."""
        first, second = (
            t.to(device) if t.is_floating_point() else t.to(device).double() for t in (self.first, self.second)
        )
        first_size, second_size = first.abs(), second.abs()
        shared = torch.minimum(first_size, second_size).masked_fill_(first.signbit() != second.signbit(), 0).double()
        return shared, first_size - shared, second_size - shared


class Carried(NamedTuple):
    shared: Tensor
    first_excess: Tensor
    second_excess: Tensor


class Differences(Domain[Carried]):
    def __init__(self, device: torch.device, first: Reader, second: Reader) -> None:
        self._numbers = LogNumbers(device)
        self._sums = PathSums(self._numbers)
        self._readers = first, second

    def read(self, step: Step) -> list[Any]:
        first, second = (reader(step) for reader in self._readers)
        return [None if a is None else Both(a, b) for a, b in zip(first, second, strict=True)]

    def source(self, limit: Both | None, *, shape: torch.Size, is_primary: bool) -> Carried:
        return Carried(*(self._numbers.full(shape, value) for value in (1.0, 0.0, 0.0)))

    def constant(self, constant: Both) -> Carried:
        return Carried(*map(self._numbers.lift, constant.shared_and_excesses(self._numbers.device)))

    def _weighted(self, x: Carried, weight: Both, times: Callable[[Tensor], Callable[[Tensor], Tensor]]) -> Carried:
        """abs(W) D + (abs(W) - abs(mu)) M, regrouped so that abs(W) itself is not needed."""
        shared, *excesses = weight.shared_and_excesses(self._numbers.device)
        times_shared = times(shared)
        grown = (
            log_add(times_shared(carried), times(excess)(log_add(carried, x.shared)))
            for carried, excess in zip(x[1:], excesses, strict=True)
        )
        return Carried(times_shared(x.shared), *grown)

    def affine(self, x: Carried, scale: Both | None, shift: Both | None) -> Carried:
        if scale is not None:
            x = self._weighted(x, scale, lambda factor: lambda part: self._numbers.affine(part, factor, None))
        return x if shift is None else self.add(x, self.constant(shift))

    def linear_block(self, x: Carried, weight: Both, function: Callable[[Tensor, Tensor], Tensor]) -> Carried:
        is_narrow = torch.float64 not in (weight.first.dtype, weight.second.dtype)

        def times(magnitudes: Tensor) -> Callable[[Tensor], Tensor]:
            bands = self._numbers.one_band(magnitudes) if is_narrow else self._numbers.weight_bands(magnitudes)
            return lambda part: self._numbers.through(part, bands, function)

        return self._weighted(x, weight, times)

    def add(self, a: Carried, b: Carried) -> Carried:
        return Carried(*map(log_add, a, b))

    def move(self, *arguments: Any, function: Callable[..., Tensor], count: int) -> Carried:
        if not all(torch.equal(index.first.cpu(), index.second.cpu()) for index in arguments[count:]):
            raise CannotMeasureError("An index or boolean mask differs between the two models, so their paths differ.")
        indices = [index.first for index in arguments[count:]]
        parts = zip(*arguments[:count], strict=True)
        return Carried(*(self._sums.move(*part, *indices, function=function, count=count) for part in parts))

    def total(self, x: Carried, *, function: Callable[[Tensor], Tensor]) -> Carried:
        return Carried(*(self._numbers.total(part, function) for part in x))

    def maximum(self, x: Carried, *, largest: Any, total: Callable[[Tensor], Tensor], window: int) -> Carried:
        return self.total(x, function=total)

    def pointwise(self, x: Carried, *, lipschitz: float, at_zero: float, largest: float) -> Carried:
        return Carried(
            *(
                self._sums.pointwise(part, lipschitz=lipschitz, at_zero=added, largest=largest)
                for part, added in zip(x, (at_zero, 0.0, 0.0), strict=True)
            )
        )

    def slope(self, x: Carried, slope: Both) -> Carried:
        shared, *excesses = slope.shared_and_excesses(self._numbers.device)
        grown = (
            log_add(self._sums.slope(carried, own), self._numbers.affine(x.shared, excess, None))
            for carried, own, excess in zip(x[1:], (slope.first, slope.second), excesses, strict=True)
        )
        return Carried(self._sums.slope(x.shared, shared), *grown)
