"""The maps that the l2 bound takes a step apart into, apart from layers."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from lightning_bounds.isolation.devices import HOST
from lightning_bounds.paths.numbers.logarithms import LogNumbers
from lightning_bounds.program.steps import Bilinear, Reduction
from lightning_bounds.spectral import gram
from lightning_bounds.spectral.eigenvalues import EPS
from lightning_bounds.spectral.gram import Gram


def ones(shape: Sequence[int]) -> Tensor:
    return torch.ones(tuple(shape), dtype=torch.float64, device=HOST)


def transposed(function: Reduction, shape: Sequence[int], values: Tensor) -> Tensor:
    """The transpose of a linear function of tensors of that shape, applied to `values`."""
    with torch.inference_mode(False), torch.enable_grad():  # The first also undoes `below_autograd`.
        x = ones(shape).requires_grad_()
        return torch.autograd.grad(function(x), x, values)[0]


class Channels(NamedTuple):
    """Which entries of a tensor form its channels: they are the middle axis of `view(-1, number, inner)`.

    A reshape thus changes nothing. With one channel all entries are alike, and with one position each is on its own.
    """

    number: int
    inner: int = 1

    @classmethod
    def along(cls, shape: Sequence[int], axis: int) -> "Channels":
        return cls(shape[axis], math.prod(shape[axis:][1:])) if shape[axis] > 1 else cls(1)

    def axis_in(self, shape: Sequence[int]) -> int | None:
        return next((axis for axis in range(len(shape)) if self.number > 1 and self.along(shape, axis) == self), None)


class Map(Protocol):
    def pull(self, influence: Tensor) -> Tensor:
        """The influence of the operand's channels, from that of the result's."""

    def push(self, x: Gram, before: Tensor, after: Tensor) -> Gram:
        """The result's matrix, from the operand's and from the influences of both."""


@dataclass(frozen=True)
class Scaling:
    """Multiplies each channel by `signs * exp(logs)`."""

    logs: Tensor | float
    signs: Tensor | None = None

    def pull(self, influence: Tensor) -> Tensor:
        return influence + self.logs

    def push(self, x: Gram, before: Tensor, after: Tensor) -> Gram:
        return x.times(self.logs, self.signs)


@dataclass(frozen=True)
class Slopes:
    """Applies functions with slopes between `low` and `high` to the entries."""

    low: float
    high: float

    def pull(self, influence: Tensor) -> Tensor:
        steepest = max(-self.low, self.high)
        return influence if steepest in (0, 1) else influence + math.log(steepest)

    def push(self, x: Gram, before: Tensor, after: Tensor) -> Gram:
        return x.activated(self.low, self.high, before)


# Leaves a diagonal matrix, for a step of which only the magnitudes are known.
ANY_SIGNS = Slopes(-1.0, 1.0)


@dataclass(frozen=True)
class Regrouping:
    """Sees a tensor with that many `entries` as other channels, each as large as the largest of its entries."""

    entries: int
    old: Channels
    new: Channels

    def _spread(self, logs: Tensor, old: Channels, new: Channels) -> Tensor:
        return logs[:, None].expand(self.entries // math.prod(old), *old).reshape(-1, *new)

    def pull(self, influence: Tensor) -> Tensor:
        squares = self._spread(2 * influence - math.log(self.entries / self.new.number), self.new, self.old)
        return squares.logsumexp((0, 2)) / 2

    def push(self, x: Gram, before: Tensor, after: Tensor) -> Gram:
        if self.old.number == 1:
            return Gram(x.logs.expand(self.new.number))
        return Gram(self._spread(x.diagonal(before).logs, self.old, self.new).amax((0, 2)))


@dataclass(frozen=True)
class Selection:
    """Takes the channels `chosen` out of `count`, or zeros for -1, and reads no position more than `repeats` times."""

    chosen: Tensor
    count: int
    repeats: int

    def pull(self, influence: Tensor) -> Tensor:
        places, squares = self.chosen + 1, 2 * influence
        top = squares.new_full((self.count + 1,), -math.inf).scatter_reduce_(0, places, squares, "amax")
        sums = torch.bincount(places, (squares - top[places]).exp_().nan_to_num_(0.0), self.count + 1)
        return (sums.log_() + top)[1:] / 2

    def push(self, x: Gram, before: Tensor, after: Tensor) -> Gram:
        if len(self.chosen) > gram.MAX_CHANNELS:
            x = x.diagonal(before)
        chosen = self.chosen.clamp(min=0)
        logs = x.logs[chosen].masked_fill_(self.chosen < 0, -math.inf) + math.log(self.repeats) / 2
        if x.matrix is not None:
            return Gram.above(logs, x.matrix[chosen][:, chosen])
        copies = torch.bincount(self.chosen + 1)[self.chosen + 1]
        return Gram.above(logs + copies.double().log_() / 2)


@dataclass(frozen=True)
class Magnitudes:
    """The rule for any linear map A, from magnitudes alone. Each entry is a channel of its own, before and after.

    By the Schur test, a diagonal d becomes `|A| (d * |A|^T v) / v` for any positive v. If each result follows only one
    of the entries that A adds up, the first `|A|` is replaced by `largest`.
    """

    function: Bilinear
    weight: Tensor
    shapes: tuple[torch.Size, torch.Size]
    largest: Reduction | None = None

    def _back(self, logs: Tensor, q: float) -> Tensor:
        def function(values: Tensor, weight: Tensor) -> Tensor:
            return transposed(lambda x: self.function(x, weight), self.shapes[0], values)

        return LogNumbers(HOST, q).linear(logs.reshape(self.shapes[1]), self.weight, function)

    def pull(self, influence: Tensor) -> Tensor:
        return self._back(2 * influence, 2.0).flatten() / 2

    def push(self, x: Gram, before: Tensor, after: Tensor) -> Gram:
        v, matters = torch.zeros_like(after), after.isfinite()
        if self.largest is None and matters.any():
            v = after.clamp(min=after[matters].min().item()).sub_(~matters * 30)
        spread = 2 * x.diagonal(before).logs.reshape(self.shapes[0]) + self._back(v, 1.0)
        sums = self.largest(spread) if self.largest else LogNumbers(HOST).linear(spread, self.weight, self.function)
        # Logarithms of both signs may have cancelled, so the error follows the operands and not the result.
        error = 2 * (gram.scale_error(spread) + gram.scale_error(v)) + EPS * (len(before) + len(after))
        return Gram.above((sums.flatten() - v) / 2 + error)


def without_weight(function: Reduction) -> Callable[[Tensor, Tensor], Tensor]:
    """A sum of entries as a bilinear function, whose weight is one number."""
    return lambda x, weight: function(x) * weight
