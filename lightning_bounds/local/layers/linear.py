"""The layers that are linear in their operands, which coefficients pass through unchanged but for rounding."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from lightning_bounds.local.layers.base import Box, Boxes, Layer, Pulled, Sliding, Slopes
from lightning_bounds.local.region import Ball
from lightning_bounds.local.rounding import SLACK, Rounding

# A matrix product does about this many multiplications in the time that an entrywise operation touches one entry.
_PRODUCTS_PER_ENTRY = 32
# From this many rows per example on, it pays to leave out the weights of each example's dead units.
_MANY_ROWS = 24


class Given(Layer):
    """An input or a constant. Its box comes from outside."""

    def __init__(self, size: int, rounding: Rounding | None, constant: Tensor | None = None) -> None:
        super().__init__((), size, rounding)
        self.constant = constant


class Gather(Layer):
    """The entries at `index` among a zero and then all the operands' entries."""

    def __init__(self, operands: Sequence[Layer], index: Tensor, repeats: int, rounding: Rounding | None) -> None:
        super().__init__(operands, len(index), rounding)
        self._index, self.terms = index, repeats

    def interval(self, *operands: Box) -> Box:
        def gathered(parts: list[Tensor]) -> Tensor:
            return torch.cat([torch.zeros_like(parts[0][:, :1]), *parts], 1)[:, self._index]

        box = Box(gathered([box.low for box in operands]), gathered([box.high for box in operands]))
        if self.rounding is None or self.terms == 1:
            return box
        return Box(box.low, box.high, box.magnitude * (2 * self.rounding.of_work(self.terms)))

    def _scattered(self, rows: Tensor) -> Sequence[Tensor]:
        sizes = [1, *(operand.size for operand in self.operands)]
        return torch.split(rows.new_zeros(*rows.shape[:2], sum(sizes)).index_add(2, self._index, rows), sizes, 2)[1:]

    def pull_back(self, coefficients: Tensor, boxes: Boxes) -> Pulled:
        return self._scattered(coefficients), self.noise_cost(coefficients, boxes)

    def pull_back_slopes(self, slopes: Slopes, boxes: Boxes) -> Sequence[Slopes]:
        return list(map(Slopes, self._scattered(slopes.centre), self._scattered(slopes.radius)))


class Sum(Layer):
    """`a + sign * b`, which the model may have computed as part of a sum of `terms` numbers."""

    def __init__(self, a: Layer, b: Layer, sign: int, terms: int, rounding: Rounding | None) -> None:
        super().__init__((a, b), a.size, rounding)
        self.sign, self._summands = sign, terms

    def interval(self, *operands: Box) -> Box:
        a, b = operands
        low, high = (a.low + b.low, a.high + b.high) if self.sign > 0 else (a.low - b.high, a.high - b.low)
        # An entry that is masked with -inf stays so exactly.
        magnitude = (a.magnitude + b.magnitude).masked_fill(high.isneginf(), 0.0)
        return self.noisy(low, high, magnitude, self._summands)

    def pull_back(self, coefficients: Tensor, boxes: Boxes) -> Pulled:
        return (coefficients, coefficients if self.sign > 0 else -coefficients), self.noise_cost(coefficients, boxes)

    def pull_back_slopes(self, slopes: Slopes, boxes: Boxes) -> Sequence[Slopes]:
        return slopes, Slopes(self.sign * slopes.centre, slopes.radius)


class Selection(Layer):
    """The first half of `pair` where a mask that does not move is set, and the second half elsewhere."""

    def interval(self, *operands: Box) -> Box:
        pair, mask = operands
        low, high = (end[:, : self.size].where(is_set(mask), end[:, self.size :]) for end in (pair.low, pair.high))
        return Box(low, high)

    def _routed(self, rows: Tensor, boxes: Boxes) -> tuple[Tensor, Tensor]:
        first = rows * is_set(boxes[self.operands[1]])[:, None]
        return torch.cat([first, rows - first], 2), torch.zeros_like(rows)

    def pull_back(self, coefficients: Tensor, boxes: Boxes) -> Pulled:
        return self._routed(coefficients, boxes), None

    def pull_back_slopes(self, slopes: Slopes, boxes: Boxes) -> Sequence[Slopes]:
        return list(map(Slopes, self._routed(slopes.centre, boxes), self._routed(slopes.radius, boxes)))


def is_set(mask: Box) -> Tensor:
    return mask.centre.abs() > 0.5


@dataclass(frozen=True)
class LinearMap:
    """`forward(x, weight)` and its transpose in x, both on (rows, entries).

    A result adds up at most `fan_in` products, and an entry goes into at most `fan_out`. `is_matrix` says that
    `weight` is the map's matrix, and `has_plain_rows` that no entry goes into the same result twice.
    """

    forward: Callable[[Tensor, Tensor], Tensor]
    transpose: Callable[[Tensor, Tensor], Tensor]
    weight: Tensor
    size: int
    fan_in: int
    fan_out: int
    is_matrix: bool = False
    has_plain_rows: bool = False
    weight_error: float = 0.0  # In roundings of 1, where the model computes the weights in its own way.
    sliding: Sliding | None = None

    @cached_property
    def absolute(self) -> Tensor:
        return self.weight.abs()

    def transposed(self, rows: Tensor, weight: Tensor) -> Tensor:
        """The transpose on (examples, rows, entries)."""
        if self.is_matrix and rows.shape[1] >= _MANY_ROWS and not rows.requires_grad:
            is_live = (rows.amax(1) != 0) | (rows.amin(1) != 0)
            if 0 < (count := int(is_live.sum(1).max())) < 0.8 * self.size:
                live = is_live.to(rows.dtype).topk(count, sorted=False).indices
                chosen = weight.index_select(0, live.flatten()).view(*live.shape, -1)
                return rows.gather(2, live[:, None].expand(-1, rows.shape[1], -1)) @ chosen
        return self.transpose(rows.flatten(0, 1), weight).reshape(*rows.shape[:2], -1)


@dataclass(frozen=True)
class Tail:
    """`x * scale + shift`, made of `steps` such steps. Their shifts add up to at most `shifted` in magnitude."""

    scale: Tensor | None = None
    shift: Tensor | None = None
    shifted: Tensor | None = None
    steps: int = 0

    def then(self, scale: Tensor | None, shift: Tensor | None, shifted: Tensor | None) -> "Tail":
        tail = replace(self, steps=self.steps + 1)
        if scale is not None:
            scaled = (None, None) if self.shift is None else (self.shift * scale, self.shifted * scale.abs())  # type: ignore[operator]
            tail = Tail(scale if self.scale is None else self.scale * scale, scaled[0], scaled[1], tail.steps)
        if shift is not None and tail.shift is not None:
            shift, shifted = tail.shift + shift, tail.shifted + shifted  # type: ignore[operator]
        return tail if shift is None else replace(tail, shift=shift, shifted=shifted)


class Weighted(Layer):
    """A linear map, if there is one, and then a scale and a shift for each entry."""

    def __init__(self, x: Layer, mapping: LinearMap | None, tail: Tail, rounding: Rounding | None) -> None:
        super().__init__((x,), x.size if mapping is None else mapping.size, rounding)
        self.mapping, self.tail = mapping, tail
        self.terms = SLACK * tail.steps
        if mapping is not None:
            self.sliding = mapping.sliding
            self.terms += mapping.fan_out
            self.cost += self.size * mapping.fan_in // _PRODUCTS_PER_ENTRY

    def _mapped(self, x: Tensor, *, is_size: bool = False) -> Tensor:
        if self.mapping is not None:
            x = self.mapping.forward(x, self.mapping.absolute if is_size else self.mapping.weight)
        return x if self.tail.scale is None else x * (self.tail.scale.abs() if is_size else self.tail.scale)

    def interval(self, *operands: Box) -> Box:
        (x,) = operands
        if self.mapping is None:  # By its ends, which may be -inf.
            ends = self._mapped(x.low), self._mapped(x.high)
            low, high = torch.minimum(*ends), torch.maximum(*ends)
        else:
            centre, radius = self._mapped(x.centre), self._mapped(x.radius, is_size=True)
            low, high = centre - radius, centre + radius
            if isinstance(x, Ball) and self.mapping.has_plain_rows:
                centre, radius = self._mapped(x.example), x.distance * self._row_norms(x.example[:1])
                low, high = low.maximum(centre - radius), high.minimum(centre + radius)
        noise = None if self.rounding is None else self._noise(x, torch.maximum(-low, high), self.rounding)
        if self.tail.shift is not None:
            low, high = low + self.tail.shift, high + self.tail.shift
        return Box(low, high) if noise is None else Box(low - noise, high + noise, noise)

    def _row_norms(self, like: Tensor) -> Tensor:
        assert self.mapping is not None
        assert self.rounding is not None
        squares = self.mapping.forward(torch.ones_like(like), self.mapping.weight.square())
        squares = squares * (1 + self.rounding.of_work(2 * self.mapping.fan_in + self.terms))
        norms = (squares + self.mapping.fan_in * torch.finfo(like.dtype).tiny).sqrt()
        return norms if self.tail.scale is None else norms * self.tail.scale.abs()

    def _noise(self, x: Box, largest: Tensor, rounding: Rounding) -> Tensor:
        """`largest` limits the result before its shift."""
        mapping, tail = self.mapping, self.tail
        fan_in, others = 0 if mapping is None else mapping.fan_in, SLACK * max(tail.steps, 1)
        if mapping is None:
            sizes = largest.masked_fill(x.high.isneginf(), 0.0)
        else:
            sizes = self._mapped(x.magnitude, is_size=True)
        # In any order, no partial sum exceeds the positive or the negative products' total: (sizes + largest) / 2.
        summing, rest = rounding.of_model(fan_in + others) - rounding.of_model(others), rounding.of_model(others)
        noise = sizes * (summing / 2 + rest + 2 * rounding.of_work(fan_in // 2 + self.terms // 2))
        if mapping is not None:
            noise = noise.add(largest, alpha=summing / 2)
            if mapping.weight_error:
                noise = noise + x.magnitude.amax(1, keepdim=True) * self._largest_scale * rounding.of_model(
                    mapping.weight_error
                )
        if tail.shifted is not None:
            noise = noise + tail.shifted * (summing + rest + rounding.of_dot(self.size + others))
        if mapping is not None and tail.scale is not None:
            # What underflows or overflows does so before the scale.
            noise = noise + tail.scale.abs() * ((fan_in + SLACK) * torch.finfo(rounding.model).tiny)
            sizes = sizes / tail.scale.abs().clamp(torch.finfo(sizes.dtype).tiny, 1.0)
        return rounding.checked(noise, sizes if tail.shifted is None else sizes + tail.shifted, fan_in)

    @property
    def _largest_scale(self) -> Tensor | float:
        return 1.0 if self.tail.scale is None else self.tail.scale.abs()

    def pull_back(self, coefficients: Tensor, boxes: Boxes) -> Pulled:
        constant = self.noise_cost(coefficients, boxes)
        if self.tail.shift is not None:
            shifted = coefficients @ self.tail.shift
            constant = shifted if constant is None else constant + shifted
        if self.tail.scale is not None:
            coefficients = coefficients * self.tail.scale
        if self.mapping is not None:
            coefficients = self.mapping.transposed(coefficients, self.mapping.weight)
        return (coefficients,), constant

    def pull_back_entries(self, entries: Tensor, signs: Tensor, boxes: Boxes) -> Pulled | None:
        if self.mapping is None or not self.mapping.is_matrix:
            return None
        constant, noise = torch.zeros_like(signs), boxes[self].noise
        if self.tail.shift is not None:
            constant = signs * self.tail.shift[entries]
        if noise is not None:
            constant = constant - noise.gather(1, entries.flatten(1).expand(len(noise), -1)).view(
                -1, *entries.shape[1:]
            )
        factors = signs if self.tail.scale is None else signs * self.tail.scale[entries]
        rows = torch.nn.functional.embedding_bag(
            entries.flatten(0, 1), self.mapping.weight, mode="sum", per_sample_weights=factors.flatten(0, 1)
        )
        return (rows.unflatten(0, entries.shape[:2]),), constant.sum(2)

    def pull_back_slopes(self, slopes: Slopes, boxes: Boxes) -> Sequence[Slopes]:
        centre, radius = slopes.centre, slopes.radius
        if self.tail.scale is not None:
            centre, radius = centre * self.tail.scale, radius * self.tail.scale.abs()
        if (mapping := self.mapping) is not None:
            centre, radius = mapping.transposed(centre, mapping.weight), mapping.transposed(radius, mapping.absolute)
        return (Slopes(centre, radius),)
