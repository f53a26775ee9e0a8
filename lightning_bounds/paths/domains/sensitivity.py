"""The domains of Lipschitz bounds in the input. On a box, values are logarithms.

The sensitivity S of a unit bounds its change per unit of l-infinity change of the input. On a box of inputs, a
magnitude M is carried beside it, which bounds the unit's absolute value.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_bounds.paths.domains.base import LipschitzFunction, PathDomain
from lightning_bounds.paths.domains.norm import PathSums
from lightning_bounds.paths.numbers.logarithms import LogNumbers, log_add, log_multiply
from lightning_bounds.program import steps


class Sensitivities(PathSums):
    """S for all inputs: the path-norm's pass without anything that does not move with the input."""

    missing_primitive = "it is bounded only on a box of inputs (pass `input_bound`)"

    def source(self, step: steps.Source, limit: Tensor | None) -> Any:
        return self.numbers.full(step.shape, float(step.is_primary))

    def constant(self, step: steps.Constant, constant: Tensor) -> Any:
        return self.numbers.full(constant.shape, 0.0)

    def affine(self, step: steps.Affine, x: Tensor, scale: Tensor | None, shift: Tensor | None) -> Any:
        x = self.numbers.affine(x, scale, None)
        return x if shift is None else x.expand(np.broadcast_shapes(x.shape, shift.shape))

    def extreme(self, step: steps.Choice, x: Tensor) -> Any:
        return step.largest(x)  # A minimum, too, moves by no more than the entry that moves most.

    def lipschitz_map(self, function: LipschitzFunction, x: Tensor) -> Any:
        return self.grown(x, function.lipschitz)


class _Magnitudes(PathSums):
    """M: the path-norm's pass from the corner of the box, capped by bounded functions."""

    def __init__(self, numbers: LogNumbers, input_bound: float) -> None:
        super().__init__(numbers)
        self._input_bound = input_bound

    def source(self, step: steps.Source, limit: Tensor | None) -> Any:
        own = 0.0 if limit is None else limit.abs().max().item()
        return self.numbers.full(step.shape, max(own, self._input_bound) if step.is_primary or limit is None else own)

    def extreme(self, step: steps.Choice, x: Tensor) -> Any:
        return step.largest(x)

    def lipschitz_map(self, function: LipschitzFunction, x: Tensor) -> Any:
        return torch.minimum(super().lipschitz_map(function, x), self.numbers.full(torch.Size(), function.largest))


class Bounded(NamedTuple):
    """The logarithms of S and M."""

    sensitivity: Tensor
    magnitude: Tensor


def _on_both(primitive: str) -> Callable[..., Bounded]:
    def run(self: "BoxSensitivities", *arguments: Any) -> Bounded:
        halves = ([a[index] if isinstance(a, Bounded) else a for a in arguments] for index in (0, 1))
        return Bounded(*(getattr(part, primitive)(*half) for part, half in zip(self.parts, halves, strict=True)))

    return run


class BoxSensitivities(PathDomain[Bounded]):
    """S and M for inputs with no entry above `input_bound` in absolute value."""

    def __init__(self, numbers: LogNumbers, input_bound: float) -> None:
        self.parts = Sensitivities(numbers), _Magnitudes(numbers, input_bound)
        self._numbers = numbers

    source = _on_both("source")
    constant = _on_both("constant")
    affine = _on_both("affine")
    add = _on_both("add")
    move = _on_both("move")
    total = _on_both("total")
    extreme = _on_both("extreme")
    lipschitz_map = _on_both("lipschitz_map")
    prelu = _on_both("prelu")

    def linear_block(self, x: Bounded, weight: Tensor, function: steps.Bilinear) -> Bounded:
        bands = self._numbers.weight_bands(weight)
        return Bounded(*(self._numbers.through(part, bands, function) for part in x))

    def product(self, step: steps.Product, a: Bounded, b: Bounded) -> Bounded:
        times = partial(self._numbers.product, function=step.function)
        sensitivity = log_add(times(a.magnitude, b.sensitivity), times(a.sensitivity, b.magnitude))
        return Bounded(sensitivity, times(a.magnitude, b.magnitude))

    def softmax(self, step: steps.Softmax, x: Bounded) -> Bounded:
        # p_i moves by at most 2 p_i (1 - p_i) max S.
        sensitivity = x.sensitivity.amax(step.dim, keepdim=True).expand_as(x.sensitivity) - math.log(2)
        return Bounded(sensitivity, self._numbers.full(sensitivity.shape, 1.0))

    def log_softmax(self, step: steps.LogSoftmax, x: Bounded) -> Bounded:
        # x - logsumexp(x), and logsumexp moves by no more than the largest entry does.
        sensitivity, magnitude = (log_add(part, part.amax(step.dim, keepdim=True)) for part in x)
        log_count = self._numbers.full(torch.Size(), math.log(magnitude.shape[step.dim]))
        return Bounded(sensitivity, log_add(magnitude, log_count))

    def attention(self, step: steps.Attention, scores: Bounded, values: Bounded, *masks: Any) -> Bounded:
        # Whatever the masks, a row's weights add up to at most 1, and together move by at most its scores' largest S.
        own_change, magnitude = (part.amax(-2, keepdim=True) for part in values)
        sensitivity = log_add(own_change, log_multiply(magnitude, scores.sensitivity.amax(-1, keepdim=True)))
        return Bounded(sensitivity.expand(step.origin.shape), magnitude.expand(step.origin.shape))

    def standardize(self, step: steps.Standardize, x: Bounded) -> Bounded:
        groups = _divided_by_length(x.sensitivity.reshape(-1, step.size), (1,), math.sqrt(step.eps))
        shape = x.sensitivity.shape
        return Bounded(groups.reshape(shape), self._numbers.full(shape, math.sqrt(step.size - step.is_centred)))

    def unit_vector(self, step: steps.UnitVector, x: Bounded) -> Bounded:
        sensitivity = _divided_by_length(x.sensitivity, step.dims, step.eps)
        return Bounded(sensitivity, self._numbers.full(sensitivity.shape, 1.0))


def _divided_by_length(sensitivity: Tensor, dims: tuple[int, ...], least_length: float) -> Tensor:
    """S after a group is divided by its own length: the Jacobian's spectral norm is at most 1 / `least_length`."""
    return ((2 * sensitivity).logsumexp(dims, keepdim=True) / 2 + math.log(1 / least_length)).expand_as(sensitivity)
