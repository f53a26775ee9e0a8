"""Activations and maxima, which a linear bound passes by putting a line below them and one above."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_bounds.local.layers.base import Box, Boxes, Layer, Pulled, Rows, Sliding, Slopes, dot, taken
from lightning_bounds.local.rounding import Rounding, relative_error
from lightning_bounds.program.activations import Activation

# How far torch's activations may be from the true ones, in roundings of their argument, their value and 1.
_ACTIVATION_ROUNDINGS = 32
# An activation's relaxation takes a few hundred numbers per entry, so it is made for this many entries at a time.
_PIECE = 1 << 14


class Lines(NamedTuple):
    """Slopes and offsets of a linear function below a gate and of one above it. None is an offset of 0."""

    low_slope: Tensor
    low_offset: Tensor | None
    high_slope: Tensor
    high_offset: Tensor

    def take(self, rows: Rows) -> "Lines":
        return Lines(*(None if part is None else taken(part, rows) for part in self))  # type: ignore[arg-type]


class Gate(Layer):
    """A layer with one operand and a linear relaxation, which may have `choices` between 0 and 1 to optimise."""

    def lines(self, x: Box, choices: Tensor | None = None) -> Lines:
        """The relaxation on `x`. It holds for any choices, and allows for all rounding."""
        raise NotImplementedError

    def choices(self, x: Box) -> Tensor | None:
        """The choices that `lines` makes by default."""
        return None

    def unsettled(self, x: Box) -> Tensor:
        """The operand's entries for which a tighter box would give a better relaxation."""
        return (x.low < 0) & (x.high > 0)

    def needs_low_first(self, x: Box) -> Tensor:
        """The entries that a better lower limit is likelier to settle than a better upper one."""
        return x.centre > 0

    def relaxed(self, coefficients: Tensor, lines: Lines) -> Pulled:
        positive, negative = coefficients.relu(), coefficients.clamp(max=0)
        constant = dot(negative, lines.high_offset)
        if lines.low_offset is not None:
            constant = constant + dot(positive, lines.low_offset)
        return (self._spread(positive, negative, lines),), constant

    def _spread(self, positive: Tensor, negative: Tensor, lines: Lines) -> Tensor:
        return (positive * lines.low_slope[:, None]).addcmul_(negative, lines.high_slope[:, None])

    def losses(self, coefficients: Tensor, x: Box, lines: Lines) -> Tensor:
        """For one row of coefficients per example: about how much cutting each of the operand's entries would gain."""
        gap = lines.high_offset + (lines.high_slope - lines.low_slope) * x.centre - lines.low_offset  # type: ignore[operator]
        return coefficients.abs() * gap * self.unsettled(x)

    def _allowing(self, noise: Tensor, lines: Lines) -> Lines:
        """The lines moved apart by `noise`, and by the rounding of their offsets' products."""
        assert self.rounding is not None
        assert lines.low_offset is not None
        share = 2 * self.rounding.of_dot(self.size)
        low, high = lines.low_offset - noise, lines.high_offset + noise
        return lines._replace(low_offset=low - share * low.abs(), high_offset=high + share * high.abs())


class Relu(Gate):
    """Its choices are the lower lines' slopes."""

    def interval(self, *operands: Box) -> Box:
        return Box(operands[0].low.relu(), operands[0].high.relu())

    def choices(self, x: Box) -> Tensor:
        return (x.high > -x.low).to(x.low.dtype)

    def lines(self, x: Box, choices: Tensor | None = None) -> Lines:
        assert self.rounding is not None
        below, above = (-x.low).relu(), x.high.relu()
        width = above + below
        slope = above / width.masked_fill(width == 0, 1.0)
        is_open = self.unsettled(x)
        # Slopes of 0 and 1 multiply exactly, and a rounded lower slope stays between them.
        offset = slope * below * (1 + 2 * self.rounding.of_dot(self.size)) + width * is_open * self.rounding.of_work()
        return Lines(torch.where(is_open, self.choices(x) if choices is None else choices, slope), None, slope, offset)

    def losses(self, coefficients: Tensor, x: Box, lines: Lines) -> Tensor:
        # The lower line is exact on one side, so a cut gains less there.
        return torch.maximum(-coefficients, coefficients / 4) * lines.high_offset

    def pull_back_slopes(self, slopes: Slopes, boxes: Boxes) -> Sequence[Slopes]:
        x = boxes[self.operands[0]]
        is_on, may_be_on = (x.low >= 0) & (x.high > 0), ~(x.high <= 0)
        return (slopes.times(is_on[:, None].to(x.low.dtype), may_be_on[:, None].to(x.low.dtype)),)


class Curve(Gate):
    """Any activation of the table."""

    def __init__(self, x: Layer, activation: Activation, rounding: Rounding | None) -> None:
        super().__init__((x,), x.size, rounding)
        self.activation = activation

    def _noise(self, x: Box) -> Tensor:
        assert self.rounding is not None
        magnitude = 2 * self.activation.lipschitz * x.magnitude + (1 + abs(self.activation.at_zero))
        # Some of torch's activations have constants or thresholds of float32's precision in any type.
        share = relative_error(torch.float32, _ACTIVATION_ROUNDINGS) + self.rounding.of_both(_ACTIVATION_ROUNDINGS)
        return self.rounding.checked(share * magnitude, magnitude)

    def interval(self, *operands: Box) -> Box:
        (x,) = operands
        low, high = self.activation.range_on(x.low, x.high)
        if self.rounding is None:
            return Box(low, high)
        noise = self._noise(x)
        return Box(low - noise, high + noise)

    def unsettled(self, x: Box) -> Tensor:
        ends = self.activation.derivative(torch.stack([x.low, x.centre, x.high]))
        has_knot = ((x.low < (knots := x.low.new_tensor(self.activation.knots).view(-1, 1, 1))) & (knots < x.high)).any(
            0
        )
        return has_knot | (ends.amin(0) < ends.amax(0))

    def lines(self, x: Box, choices: Tensor | None = None) -> Lines:
        pieces = map(self.activation.relaxation, x.low.flatten().split(_PIECE), x.high.flatten().split(_PIECE))
        parts = zip(*((*below, *above) for below, above in pieces), strict=True)
        return self._allowing(self._noise(x), Lines(*(torch.cat(part).view_as(x.low) for part in parts)))

    def pull_back_slopes(self, slopes: Slopes, boxes: Boxes) -> Sequence[Slopes]:
        x = boxes[self.operands[0]]
        low, high = self.activation.slopes_on(x.low, x.high)
        error = relative_error(torch.float32, 2 * _ACTIVATION_ROUNDINGS) * self.activation.lipschitz
        least, most = self.activation.slopes
        return (slopes.times((low - error).clamp(min=least)[:, None], (high + error).clamp(max=most)[:, None]),)


class Prelu(Gate):
    """`x` where it is positive, and `slope * x` elsewhere, with any slope for each entry."""

    def __init__(self, x: Layer, slope: Tensor, rounding: Rounding | None) -> None:
        super().__init__((x,), x.size, rounding)
        self._slope = slope

    def _at(self, x: Tensor) -> Tensor:
        return torch.where(x > 0, x, self._slope * x)

    def _magnitude(self, x: Box) -> Tensor:
        return x.magnitude * self._slope.abs().clamp(min=1) * 2

    def interval(self, *operands: Box) -> Box:
        (x,) = operands
        values = self._at(self._corners(x))
        return self.noisy(values.amin(0), values.amax(0), self._magnitude(x))

    def _corners(self, x: Box) -> Tensor:
        return torch.stack([x.low, torch.zeros_like(x.low).clamp(x.low, x.high), x.high])

    def lines(self, x: Box, choices: Tensor | None = None) -> Lines:
        assert self.rounding is not None
        tangent = torch.where(x.centre > 0, 1.0, self._slope)
        chord = torch.where(self.unsettled(x), (self._at(x.high) - self._at(x.low)) / (x.high - x.low), tangent)
        low, high = torch.where(self._slope < 1, tangent, chord), torch.where(self._slope < 1, chord, tangent)
        corners = self._corners(x)
        lines = Lines(
            low, (self._at(corners) - low * corners).amin(0), high, (self._at(corners) - high * corners).amax(0)
        )
        return self._allowing(self.rounding.checked(self._magnitude(x) * self.rounding.of_both(), x.magnitude), lines)

    def pull_back_slopes(self, slopes: Slopes, boxes: Boxes) -> Sequence[Slopes]:
        x = boxes[self.operands[0]]
        ends = torch.where(x.low >= 0, 1.0, self._slope), torch.where(x.high <= 0, self._slope, 1.0)
        return (slopes.times(torch.minimum(*ends)[:, None], torch.maximum(*ends)[:, None]),)


class Windows(NamedTuple):
    """`entries` is (slots, windows). A short window repeats its first entry in the slots that are not `is_own`."""

    entries: Tensor
    is_own: Tensor
    overlap: int
    sliding: Sliding | None = None


class Maxima(Gate):
    """The largest entry of each window; with a ReLU before or after it, the largest of those and 0.

    Any mixture of a window's entries lies below it. For any t that is at least every lower limit l, and with upper
    limits u, `t + sum(relu(u - t) * (x - l) / (u - l))` lies above. The choices are the mixture and t.
    """

    def __init__(self, x: Layer, windows: Windows, has_relu: bool, rounding: Rounding | None) -> None:
        super().__init__((x,), windows.entries.shape[1], rounding)
        self.windows, self.has_relu, self.sliding = windows, has_relu, windows.sliding
        self.terms = windows.overlap * len(windows.entries)
        self.cost += 2 * windows.entries.numel()

    def _slots(self, values: Tensor) -> Tensor:
        entries = self.windows.entries
        return values.gather(1, entries.flatten().expand(len(values), -1)).view(-1, *entries.shape)

    def _largest(self, slots: Tensor) -> Tensor:
        largest = slots.amax(1, keepdim=True)
        return largest.relu() if self.has_relu else largest

    def _limits(self, x: Box) -> tuple[Tensor, Tensor, Tensor]:
        """Each slot's limits, and the least value of each window. A repeated entry counts as its lower limit."""
        low = self._slots(x.low)
        return low, torch.where(self.windows.is_own, self._slots(x.high), low), self._largest(low)

    def interval(self, *operands: Box) -> Box:
        return Box(*(self._largest(self._slots(end))[:, 0] for end in (operands[0].low, operands[0].high)))

    def _onto_entries(self, slots: Tensor) -> Tensor:
        total = slots.new_zeros(*slots.shape[:-2], self.operands[0].size)
        return total.scatter_add(-1, self.windows.entries.flatten().expand(*slots.shape[:-2], -1), slots.flatten(-2))

    def _contenders(self, x: Box) -> tuple[Tensor, Tensor]:
        """The slots that may be the largest, and the windows where that is open."""
        _, high, floor = self._limits(x)
        may_win = self.windows.is_own & ~(high < floor)
        is_open = may_win.sum(1, keepdim=True) > 1
        return may_win, is_open | ~(floor > 0) if self.has_relu else is_open

    def unsettled(self, x: Box) -> Tensor:
        may_win, is_open = self._contenders(x)
        return self._onto_entries((may_win & is_open).to(x.low.dtype)) > 0

    def _leaders(self, x: Box) -> Tensor:
        best, slot = self._slots(x.centre).max(1, keepdim=True)
        is_leader = torch.arange(len(self.windows.entries), device=slot.device)[:, None] == slot
        return (is_leader & (best > 0) if self.has_relu else is_leader).to(x.low.dtype)

    def needs_low_first(self, x: Box) -> Tensor:
        return self._onto_entries(self._leaders(x)) > 0

    def choices(self, x: Box) -> Tensor:
        # At the centre of the box, the upper plane is lowest when t is the second-largest upper limit.
        _, high, floor = self._limits(x)
        top = self._largest(high)
        second = high.where(high < top, floor).amax(1, keepdim=True).maximum(floor)
        second = top.where((high == top).sum(1, keepdim=True) > 1, second)
        level = (second - floor) / (top - floor).clamp(min=torch.finfo(high.dtype).tiny)
        leaders = self._leaders(x)
        of_zero = [1 - leaders.sum(1, keepdim=True)] if self.has_relu else []
        return torch.cat([leaders, *of_zero, level], 1)

    def lines(self, x: Box, choices: Tensor | None = None) -> Lines:
        assert self.rounding is not None
        choices = self.choices(x) if choices is None else choices
        low, high, floor = self._limits(x)
        mixture = choices[:, :-1] + torch.finfo(low.dtype).eps ** 2
        mixture = (mixture / mixture.sum(1, keepdim=True))[:, : low.shape[1]]
        level = floor + choices[:, -1:] * (self._largest(high) - floor)
        slope = (high - level).relu() / (high - low).masked_fill(high == low, 1.0)
        offset = level[:, 0] - (slope * low).sum(1)
        magnitude = level.abs()[:, 0] + ((slope + mixture) * torch.maximum(-low, self._slots(x.high))).sum(1)
        noise = magnitude.detach() * (4 * self.rounding.of_work(self.terms))
        return self._allowing(noise, Lines(mixture, torch.zeros_like(offset), slope, offset))

    def _spread(self, positive: Tensor, negative: Tensor, lines: Lines) -> Tensor:
        return self._onto_entries(super()._spread(positive[:, :, None], negative[:, :, None], lines))

    def losses(self, coefficients: Tensor, x: Box, lines: Lines) -> Tensor:
        # Cutting an entry's range does not decide which of a window's entries wins.
        return torch.zeros_like(x.low)

    def pull_back_slopes(self, slopes: Slopes, boxes: Boxes) -> Sequence[Slopes]:
        may_win, is_open = self._contenders(boxes[self.operands[0]])
        gates = ((may_win & ~is_open)[:, None].to(slopes.centre.dtype), may_win[:, None].to(slopes.centre.dtype))
        slots = Slopes(slopes.centre[:, :, None], slopes.radius[:, :, None]).times(*gates)
        return (Slopes(self._onto_entries(slots.centre), self._onto_entries(slots.radius)),)
