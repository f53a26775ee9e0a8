"""The domain of bounds in the weights.

For two sets of weights, let mu be the smaller magnitude where their signs agree and 0 elsewhere. Each unit carries
M, mu's own l1 path sum, and for each set D, by how much its path sum exceeds M. Carrying D avoids the subtraction
of nearly equal norms.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_bounds.errors import CannotMeasureError
from lightning_bounds.isolation.devices import moved
from lightning_bounds.paths.domains.base import LipschitzFunction, PathDomain, Reader
from lightning_bounds.paths.domains.norm import PathSums
from lightning_bounds.paths.numbers.logarithms import LogNumbers
from lightning_bounds.paths.numbers.plain import PlainNumbers
from lightning_bounds.program import steps


@dataclass(frozen=True)
class Both:
    """One constant in both sets of weights."""

    first: Tensor
    second: Tensor

    @property
    def shape(self) -> torch.Size:
        return self.first.shape

    @property
    def device(self) -> torch.device:
        return self.first.device

    def split(self, rows: int) -> list["Both"]:
        return list(map(Both, self.first.split(rows), self.second.split(rows)))

    def shared_and_excesses(self, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        """abs(mu), and how far each set's magnitudes lie above it."""
        first, second = (
            moved(t, device, t.dtype if t.is_floating_point() else torch.float64) for t in (self.first, self.second)
        )
        first_size, second_size = first.abs(), second.abs()
        shared = torch.minimum(first_size, second_size).masked_fill_(first.signbit() != second.signbit(), 0).double()
        return shared, first_size - shared, second_size - shared


class Carried(NamedTuple):
    """M and both sets' D."""

    shared: Tensor
    first_excess: Tensor
    second_excess: Tensor


class Differences(PathDomain[Carried]):
    """M and D, for the two sets of constants that `first` and `second` read."""

    def __init__(self, numbers: LogNumbers | PlainNumbers, first: Reader, second: Reader) -> None:
        self._numbers = numbers
        self._sums = PathSums(self._numbers)
        self._readers = first, second

    def read(self, step: steps.Step) -> list[Any]:
        first, second = (reader(step) for reader in self._readers)
        return [None if a is None else Both(a, b) for a, b in zip(first, second, strict=True)]

    def source(self, step: steps.Source, limit: Both | None) -> Carried:
        return Carried(*(self._numbers.full(step.shape, value) for value in (1.0, 0.0, 0.0)))

    def constant(self, step: steps.Step, constant: Both) -> Carried:
        return Carried(*map(self._numbers.lift, constant.shared_and_excesses(self._numbers.device)))

    def _weighted(self, x: Carried, weight: Both, times: Callable[[Tensor], Callable[[Tensor], Tensor]]) -> Carried:
        """abs(W) D + (abs(W) - abs(mu)) M, regrouped so that abs(W) itself is not needed."""
        shared, *excesses = weight.shared_and_excesses(self._numbers.device)
        times_shared = times(shared)
        grown = (
            self._numbers.add(times_shared(carried), times(excess)(self._numbers.add(carried, x.shared)))
            for carried, excess in zip(x[1:], excesses, strict=True)
        )
        return Carried(times_shared(x.shared), *grown)

    def affine(self, step: steps.Affine, x: Carried, scale: Both | None, shift: Both | None) -> Carried:
        if scale is not None:
            x = self._weighted(x, scale, self._numbers.scaling)
        return x if shift is None else self.add(step, x, self.constant(step, shift))

    def linear_block(self, x: Carried, weight: Both, function: steps.Bilinear) -> Carried:
        is_narrow = torch.float64 not in (weight.first.dtype, weight.second.dtype)
        return self._weighted(x, weight, partial(self._numbers.applying, function=function, is_narrow=is_narrow))

    def add(self, step: steps.Step, a: Carried, b: Carried) -> Carried:
        return Carried(*map(self._numbers.add, a, b))

    def move(self, step: steps.Move, *arguments: Any) -> Carried:
        count = len(arguments) - len(step.constants)
        if not all(torch.equal(index.first.cpu(), index.second.cpu()) for index in arguments[count:]):
            raise CannotMeasureError("An index or boolean mask differs between the two models, so their paths differ.")
        indices = [index.first for index in arguments[count:]]
        return Carried(*(self._sums.move(step, *part, *indices) for part in zip(*arguments[:count], strict=True)))

    def total(self, step: steps.Total, x: Carried) -> Carried:
        return Carried(*(self._sums.total(step, part) for part in x))

    def extreme(self, step: steps.Choice, x: Carried) -> Carried:
        return Carried(*(self._sums.extreme(step, part) for part in x))

    def lipschitz_map(self, function: LipschitzFunction, x: Carried) -> Carried:
        excesses = (self._sums.grown(excess, function.lipschitz) for excess in x[1:])
        return Carried(self._sums.lipschitz_map(function, x.shared), *excesses)

    def prelu(self, step: steps.Prelu, x: Carried, slope: Both) -> Carried:
        shared, *excesses = slope.shared_and_excesses(self._numbers.device)
        grown = (
            self._numbers.add(self._sums.prelu(step, carried, own), self._numbers.affine(x.shared, excess, None))
            for carried, own, excess in zip(x[1:], (slope.first, slope.second), excesses, strict=True)
        )
        return Carried(self._sums.prelu(step, x.shared, shared), *grown)
