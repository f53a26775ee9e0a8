"""Products, softmax and norms. They have intervals, at which a linear bound stops unless a factor is fixed."""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from lightning_bounds.local.layers.base import Box, Boxes, Layer, Pulled, Slopes, dot, product_range
from lightning_bounds.local.layers.linear import is_set
from lightning_bounds.local.rounding import Rounding
from lightning_bounds.program.steps import Bilinear


class Times(Layer):
    """`a * b`, entry by entry."""

    def interval(self, *operands: Box) -> Box:
        a, b = operands
        low, high = product_range(a.low, a.high, b.low, b.high)
        return self.noisy(low.relu() if self.operands[0] is self.operands[1] else low, high, a.magnitude * b.magnitude)

    def pull_back_slopes(self, slopes: Slopes, boxes: Boxes) -> Sequence[Slopes]:
        return [slopes.times(boxes[other].low[:, None], boxes[other].high[:, None]) for other in self.operands[::-1]]


class Masked(Times):
    """The `count` terms of each mean over a padding mask. The weights do not move, so linear bounds pass through."""

    def __init__(self, x: Layer, weights: Layer, count: int, rounding: Rounding | None) -> None:
        super().__init__((x, weights), x.size, rounding)
        self._count = count

    def interval(self, *operands: Box) -> Box:
        x, weights = operands
        low, high = product_range(x.low, x.high, weights.low, weights.high)
        if self.rounding is None:
            return Box(low, high)
        magnitude = x.magnitude * weights.magnitude
        # The model may add up before it divides, and overflow there.
        noise = self.rounding.checked(magnitude * self.rounding.of_both(), x.magnitude * self._count)
        return Box(low - noise, high + noise, noise)

    def pull_back(self, coefficients: Tensor, boxes: Boxes) -> Pulled:
        x, weights = (boxes[operand] for operand in self.operands)
        # The weights have a radius only in a model with several types, where a cast may have rounded them.
        constant = -dot(coefficients.abs(), x.magnitude * weights.radius * 2)
        noise = self.noise_cost(coefficients, boxes)
        return (coefficients * weights.centre[:, None],), constant if noise is None else constant + noise


class Contraction(Layer):
    """`function(a, b)` on one example's flat operands, which adds up at most `terms` products for each result."""

    def __init__(
        self, operands: Sequence[Layer], function: Bilinear, size: int, terms: int, rounding: Rounding | None
    ) -> None:
        super().__init__(operands, size, rounding)
        self._function, self._summands, self.terms = function, terms, size * terms

    def interval(self, *operands: Box) -> Box:
        (a, b), function = operands, torch.vmap(self._function)
        centre = function(a.centre, b.centre)
        radius = function(a.centre.abs(), b.radius) + function(a.radius, b.magnitude)
        return self.noisy(centre - radius, centre + radius, function(a.magnitude, b.magnitude), 2 * self._summands + 8)

    def pull_back_slopes(self, slopes: Slopes, boxes: Boxes) -> Sequence[Slopes]:
        def of_example(rows: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, ...]:
            return torch.vmap(torch.func.vjp(self._function, a, b)[1])(rows)  # type: ignore[no-any-return]

        sizes = torch.vmap(of_example)(slopes.magnitude, *(boxes[operand].magnitude for operand in self.operands))
        return list(map(Slopes.within, sizes))


class Grouped(Layer):
    """Base of the layers that couple the entries along `dims` of their first operand, which has `shape`."""

    def __init__(
        self, operands: Sequence[Layer], shape: Sequence[int], dims: Sequence[int], rounding: Rounding | None
    ) -> None:
        super().__init__(operands, math.prod(shape), rounding)
        self._shape = tuple(shape) or (1,)
        self._dims = tuple(dim % len(self._shape) - len(self._shape) for dim in dims)
        self.terms = math.prod(self._shape[dim] for dim in self._dims)
        self._error = 0.0 if rounding is None else rounding.of_both(self.terms)

    def _over_group(self, reduction: object, values: Tensor) -> Tensor:
        """For each entry, the `reduction` of its group."""
        shaped = values.unflatten(-1, self._shape)
        return reduction(shaped, self._dims, keepdim=True).expand_as(shaped).reshape(values.shape)  # type: ignore[operator, no-any-return]

    def _sum(self, values: Tensor) -> Tensor:
        return self._over_group(torch.sum, values)

    def _max(self, values: Tensor) -> Tensor:
        return self._over_group(torch.amax, values)


class Softmax(Grouped):
    """With a second operand, it sees only the entries where that is set, and is 0 if it sees none."""

    def interval(self, *operands: Box) -> Box:
        low, high = operands[0].low, operands[0].high
        if len(operands) > 1:
            low, high = (end.where(is_set(operands[1]), -torch.inf) for end in (low, high))
        top, tiny = self._max(high).detach(), torch.finfo(low.dtype).tiny
        top = top.masked_fill(top.isneginf(), 0.0) if len(operands) > 1 else top
        least, most = (low - top).exp(), (high - top).exp() + tiny
        others_most = self._sum(most) * (1 + self._error) - most
        others_least = (self._sum(least) * (1 - self._error) - least - self.terms * tiny).relu()
        is_hidden = high.isneginf() & ~top.isinf()
        low, high = least / (least + others_most + tiny), (most / (most + others_least)).masked_fill(is_hidden, 0.0)
        # An exponent's rounding is a relative error of its power, and grows until that underflows.
        return self.noisy(low, high, torch.ones_like(low), self.terms - 4 * int(math.log(tiny)))

    def pull_back_slopes(self, slopes: Slopes, boxes: Boxes) -> Sequence[Slopes]:
        sizes = slopes.magnitude
        own = Slopes.within(boxes[self].high[:, None] * (sizes + self._max(sizes)))
        return (own, Slopes.within(torch.zeros_like(sizes)))[: len(self.operands)]


class LogSoftmax(Grouped):
    def interval(self, *operands: Box) -> Box:
        (x,) = operands
        least, most = (self._over_group(torch.logsumexp, end) for end in (x.low, x.high))
        magnitude = self._max(x.magnitude.masked_fill(x.high.isneginf(), 0.0)) + 1 + math.log(self.terms)
        return self.noisy(x.low - most, (x.high - least).clamp(max=0), 2 * magnitude, self.terms)

    def pull_back_slopes(self, slopes: Slopes, boxes: Boxes) -> Sequence[Slopes]:
        return (Slopes(slopes.centre, slopes.radius + boxes[self].high.exp()[:, None] * self._sum(slopes.magnitude)),)


class Normalised(Grouped):
    """Base of the layers that divide by a length, which the Jacobian's spectral norm is at most the inverse of."""

    eps: float

    def _parts(self, x: Box) -> tuple[Box, Tensor, Tensor]:
        """Limits on the numerator, and the least and the greatest divisor."""
        raise NotImplementedError

    def _norms(self, x: Box) -> tuple[Tensor, Tensor]:
        """The least and the greatest l2 norm of each entry's group."""
        tiny = self.terms * torch.finfo(x.low.dtype).tiny

        def norm(values: Tensor) -> Tensor:
            return (self._sum(values.square()) + tiny).sqrt()

        by_entries = norm((x.centre.abs() - x.radius - self._error * x.magnitude).relu())
        least = torch.maximum(by_entries, norm(x.centre) - norm(x.radius) - self._error * norm(x.magnitude))
        return (least * (1 - self._error) - math.sqrt(tiny)).relu(), norm(x.magnitude) * (1 + self._error)

    def _quotient(self, x: Box, largest: Tensor | float) -> Box:
        numerator, least, most = self._parts(x)
        low, high = product_range(numerator.low, numerator.high, 1 / most, 1 / least)
        low, high = low.clamp(min=-largest), high.clamp(max=largest)
        # The second term is 0, or NaN where the model's sum of squares may overflow.
        squares = self._sum(x.magnitude.square()) * 4
        overflow = 0.0 if self.rounding is None else 0 * self.rounding.checked(squares, squares)
        return self.noisy(low, high, torch.maximum(-low, high) + overflow)

    def pull_back_slopes(self, slopes: Slopes, boxes: Boxes) -> Sequence[Slopes]:
        sizes, least = slopes.magnitude, self._parts(boxes[self.operands[0]])[1]
        top = self._max(sizes).clamp(min=torch.finfo(sizes.dtype).tiny)
        return (Slopes.within(top * self._sum((sizes / top).square()).sqrt() / least[:, None]),)


class Standardized(Normalised):
    is_centred: bool

    def _errors(self, x: Box) -> tuple[Tensor, Tensor]:
        """Of the model's mean, and of its variance, which it may compute as a difference of squares."""
        if not self.is_centred:
            return torch.zeros_like(x.low), torch.zeros_like(x.low)
        return 2 * self._error * self._max(x.magnitude), 4 * self._error * self._sum(x.magnitude.square()) / self.terms

    def _parts(self, x: Box) -> tuple[Box, Tensor, Tensor]:
        mean_error, variance_error = self._errors(x)
        if self.is_centred:
            centre = x.centre - self._sum(x.centre) / self.terms
            radius = x.radius * (1 - 2 / self.terms) + self._sum(x.radius) / self.terms + mean_error
            x = Box(centre - radius, centre + radius)
        least, most = (norm.square() / self.terms for norm in self._norms(x))
        return x, ((least - variance_error).relu() + self.eps).sqrt(), (most + variance_error + self.eps).sqrt()

    def interval(self, *operands: Box) -> Box:
        mean_error, variance_error = self._errors(operands[0])
        largest = (self.terms * (1 + variance_error / self.eps)).sqrt() + mean_error / math.sqrt(self.eps)
        return self._quotient(operands[0], largest * (1 + self._error))


class UnitVector(Normalised):
    def _parts(self, x: Box) -> tuple[Box, Tensor, Tensor]:
        least, most = map(partial(torch.clamp, min=self.eps), self._norms(x))
        return x, least, most

    def interval(self, *operands: Box) -> Box:
        return self._quotient(operands[0], 1 + self._error)
