"""The part of a convolutional network that one position of a layer sees, as a small network of its own.

It is the same for every position, so each position of each example becomes one example of the small network. A row of
coefficients then has the size of the receptive field, and not that of the image.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from lightning_bounds.local.layers.base import Box, Boxes, Grid, Layer, Pulled, Sliding
from lightning_bounds.local.layers.gates import Curve, Gate, Lines, Maxima, Relu, Windows
from lightning_bounds.local.layers.linear import Given, LinearMap, Sum, Tail, Weighted
from lightning_bounds.local.passes import BATCH_ENTRIES, Passes, State
from lightning_bounds.local.region import Ball

# Up to this many entries, a convolution on a patch is fastest as a matrix.
_SMALL_MATRIX = 1 << 17


class _NoPatchError(Exception):
    """Some layer does not treat all positions alike."""


@dataclass(frozen=True)
class _Field:
    """The part of a layer on `grid` that position p sees: along each axis, `size` entries from `stride * p + start`."""

    grid: Grid
    stride: tuple[int, ...]
    start: tuple[int, ...]
    size: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.grid[0], *self.size

    def behind(self, sliding: Sliding | None) -> "_Field":
        if sliding is None:
            return self
        if sliding.result != self.grid:
            raise _NoPatchError
        axes = zip(sliding.kernel, self.stride, self.start, self.size, strict=True)
        found = ((s * k.stride, a * k.stride - k.padding, (n - 1) * k.stride + k.span) for k, s, a, n in axes)
        return _Field(sliding.operand, *zip(*found, strict=True))

    def joined(self, other: "_Field") -> "_Field":
        if (self.grid, self.stride) != (other.grid, other.stride):
            raise _NoPatchError
        start = tuple(map(min, self.start, other.start))
        ends = (max(self.start[axis] + self.size[axis], other.start[axis] + other.size[axis]) for axis in (0, 1))
        return replace(self, start=start, size=tuple(end - first for end, first in zip(ends, start, strict=True)))

    def entries(self, positions: Tensor, width: int) -> tuple[Tensor, Tensor]:
        """(positions, entries): where each entry is in the whole layer, and whether it is not beyond its edge."""
        (channels, height, columns), count = self.grid, partial(torch.arange, device=positions.device)
        y = (positions // width * self.stride[0] + self.start[0]).view(-1, 1, 1, 1) + count(self.size[0])[:, None]
        x = (positions % width * self.stride[1] + self.start[1]).view(-1, 1, 1, 1) + count(self.size[1])
        index = (count(channels).view(-1, 1, 1) * height + y.clamp(0, height - 1)) * columns + x.clamp(0, columns - 1)
        return index.flatten(1), ((y >= 0) & (y < height) & (x >= 0) & (x < columns)).expand_as(index).flatten(1)


class _Cropped(Layer):
    """A `field` within the `whole` patch of a layer, and 0 where a mask, the second operand, marks padding."""

    def __init__(self, x: Layer, field: _Field, whole: _Field) -> None:
        size = math.prod(field.shape)
        super().__init__((x, Given(size, x.rounding)), size, x.rounding)
        self.field, self._margins = field, list[int]()
        for axis in (1, 0):
            before = field.start[axis] - whole.start[axis]
            self._margins += [before, whole.size[axis] - field.size[axis] - before]

    def pull_back(self, coefficients: Tensor, boxes: Boxes) -> Pulled:
        coefficients = coefficients * boxes[self.operands[1]].low[:, None]
        if any(self._margins):
            coefficients = functional.pad(coefficients.unflatten(2, self.field.shape), self._margins).flatten(2)
        return (coefficients,), None


class Patches:
    """The small network of `layer`, which lies on `grid`. It has backward passes only, on the whole network's boxes."""

    def __init__(self, whole: Passes, layer: Layer, grid: Grid) -> None:
        self._whole, self._grid = whole, grid
        self._fields = {layer: _Field(grid, (1, 1), (0, 0), (1, 1))}
        for later in reversed(whole.behind(layer)):
            for operand in later.operands:
                field = self._fields[later].behind(later.sliding)
                self._fields[operand] = field.joined(self._fields.get(operand, field))
        if 2 * sum(math.prod(field.shape) for field in self._fields.values()) > sum(x.size for x in self._fields):
            raise _NoPatchError
        self._small: dict[Layer, Layer] = {}
        self._crops: list[_Cropped] = []
        for earlier in whole.behind(layer):
            self._small[earlier] = self._shrunk(earlier)
        self.network = Passes(self._small[whole.input], self._small[layer], whole.dtype, whole.device, whole.rounding)

    @classmethod
    def of(cls, whole: Passes, layer: Layer) -> "Patches | None":
        """None unless the layer's receptive fields are small, and made by 2-d convolutions, pools and sums."""
        sliding = next((earlier.sliding for earlier in reversed(whole.behind(layer)) if earlier.sliding), None)
        if sliding is None or math.prod(sliding.result) != layer.size or whole.input not in whole.behind(layer):
            return None
        try:
            return cls(whole, layer, sliding.result)
        except _NoPatchError:
            return None

    def _shrunk(self, layer: Layer) -> Layer:
        own, rounding = self._fields[layer], layer.rounding
        seen, size = own.behind(layer.sliding), math.prod(own.shape)
        if math.prod(own.grid) != layer.size:
            raise _NoPatchError
        operands = [self._small[operand] for operand in layer.operands]
        for place, operand in enumerate(layer.operands):
            if self._fields[operand] != seen or (layer.sliding and isinstance(layer, Weighted)):
                self._crops.append(_Cropped(operands[place], seen, self._fields[operand]))
                operands[place] = self._crops[-1]
        if isinstance(layer, Given):
            return Given(size, rounding)
        if isinstance(layer, Relu):
            return Relu(operands, size, rounding)
        if isinstance(layer, Curve):
            return Curve(operands[0], layer.activation, rounding)
        if isinstance(layer, Sum):
            return Sum(operands[0], operands[1], layer.sign, 0, rounding)
        if isinstance(layer, Maxima) and layer.sliding and bool(layer.windows.is_own.all()):
            return Maxima(operands[0], _windows(layer, seen), layer.has_relu, rounding)
        if isinstance(layer, Weighted) and (layer.mapping is None or layer.sliding):
            scale, shift = (_by_channel(part, own) for part in (layer.tail.scale, layer.tail.shift))
            return Weighted(operands[0], layer.mapping and _mapping(layer, own, seen), Tail(scale, shift), rounding)
        raise _NoPatchError

    def pieces(self, state: State) -> Iterator[tuple[slice, slice, State]]:
        """Some examples, some positions, and the small network's state with one row for each pair of them."""
        count, positions = len(state.boxes[self._whole.input].low), math.prod(self._grid[1:])
        for first in range(0, positions, self.network.batch_size):
            some = slice(first, min(positions, first + self.network.batch_size))
            places = torch.arange(some.start, some.stop, device=self._whole.device)
            index = {layer: field.entries(places, self._grid[2])[0] for layer, field in self._fields.items()}
            masks = [crop.field.entries(places, self._grid[2])[1].to(self._whole.dtype) for crop in self._crops]
            step = max(1, BATCH_ENTRIES // (len(places) * self.network.entries))
            for start in range(0, count, step):
                small = self._gathered(state.take(examples := slice(start, start + step)), index)
                for crop, mask in zip(self._crops, masks, strict=True):
                    mask = mask.repeat(min(step, count - start), 1)
                    small.boxes[crop.operands[1]] = Box(mask, mask)
                yield examples, some, small

    def _gathered(self, state: State, index: dict[Layer, Tensor]) -> State:
        def patches(values: Tensor | None, layer: Layer) -> Tensor:
            if values is None:
                return None  # type: ignore[return-value]
            found = values.gather(-1, index[layer].flatten().expand(*values.shape[:-1], -1))
            return found.view(*values.shape[:-1], *index[layer].shape).movedim(-2, 1).flatten(0, 1)

        small = State({})
        for layer, own in self._small.items():
            box = state.boxes[layer]
            low, high = patches(box.low, layer), patches(box.high, layer)
            if isinstance(box, Ball):
                distance = box.distance.repeat_interleave(len(index[layer]), 0)
                small.boxes[own] = Ball(low, high, None, patches(box.example, layer), distance)
            else:
                small.boxes[own] = Box(low, high, patches(box.noise, layer))
            if isinstance(layer, Gate) and isinstance(own, Gate):
                small.lines[own] = Lines(*(patches(part, layer) for part in state.lines_of(layer)))
        return small


def _by_channel(values: Tensor | None, field: _Field) -> Tensor | None:
    """A layer's scales or shifts on a patch."""
    if values is None:
        return None
    values = values.view(field.grid[0], -1)
    if not bool((values == values[:, :1]).all()):
        raise _NoPatchError
    return values[:, 0].repeat_interleave(math.prod(field.size))


def _windows(layer: Maxima, seen: _Field) -> Windows:
    assert layer.sliding is not None
    index = torch.arange(math.prod(seen.shape), device=layer.windows.entries.device).view(seen.shape)
    for axis, (span, stride, _, dilation) in enumerate(layer.sliding.kernel, 1):
        index = index.unfold(axis, span, stride)[..., ::dilation]
    index = index.flatten(3).flatten(0, 2).T.contiguous()
    return Windows(index, torch.ones_like(index, dtype=torch.bool), layer.windows.overlap)


def _mapping(layer: Weighted, own: _Field, seen: _Field) -> LinearMap:
    assert layer.mapping is not None
    assert layer.sliding is not None
    spans, strides, _, dilations = zip(*layer.sliding.kernel, strict=True)
    weight, size = layer.mapping.weight, math.prod(own.shape)
    if weight.ndim == 0:  # A pool's sums.
        weight = weight.expand(own.grid[0], 1, *spans)

    def transpose(rows: Tensor, weight: Tensor) -> Tensor:
        groups = seen.grid[0] // weight.shape[1]
        return functional.conv_transpose2d(
            rows.unflatten(1, own.shape), weight, None, strides, 0, 0, groups, dilations
        ).flatten(1)

    mapping = replace(layer.mapping, transpose=transpose, weight=weight, size=size)
    if size * max(size, math.prod(seen.shape)) > _SMALL_MATRIX and own.size != (1, 1):
        return mapping
    matrix = transpose(torch.eye(size, dtype=weight.dtype, device=weight.device), weight)
    return replace(mapping, transpose=torch.matmul, weight=matrix, is_matrix=True)
