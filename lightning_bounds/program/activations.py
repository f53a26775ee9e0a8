"""The table of activations: each one's function, and bounds on its values and slopes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

Elementwise = Callable[[Tensor], Tensor]
# A relaxation bounds the function on this many even cells of the interval, which its knots cut further.
_CELLS = 16


class Line(NamedTuple):
    """`slope * x + offset`, entry by entry."""

    slope: Tensor
    offset: Tensor


@dataclass(frozen=True, eq=False)
class Activation:
    """A continuous function of one number, applied to each entry of a tensor.

    All its slopes lie within `slopes`, and no value is larger in magnitude than `largest`. Between two `knots` it
    is smooth, monotone, and either convex or concave; with a `period`, the knots repeat. The bounds on an interval
    follow from that alone. They take `low <= high` of one shape, with a finite sum and difference, and hold up to the
    rounding of their type.
    """

    function: Elementwise
    slopes: tuple[float, float]
    knots: tuple[float, ...] = (0.0,)
    largest: float = math.inf
    period: float | None = None

    @property
    def lipschitz(self) -> float:
        return max(map(abs, self.slopes))

    @cached_property
    def at_zero(self) -> float:
        return self.function(torch.zeros((), dtype=torch.float64, device="cpu")).item()

    def derivative(self, x: Tensor) -> Tensor:
        slope: Tensor = torch.func.vjp(self.function, x)[1](torch.ones_like(x))[0]
        return slope

    def range_on(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        """The least and the greatest value between `low` and `high`."""
        if self.slopes[0] >= 0:
            return self.function(low), self.function(high)
        values = self.function(self._points(low, high))
        return self._unless_knots_miss(low, high, (values.amin(0), values.amax(0)), (-self.largest, self.largest))

    def slopes_on(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        """The least and the greatest slope between `low` and `high`. A kink at either end may count as inside."""
        slopes = self.derivative(self._points(low, high))
        return self._unless_knots_miss(low, high, (slopes.amin(0), slopes.amax(0)), self.slopes)

    def relaxation(self, low: Tensor, high: Tensor) -> tuple[Line, Line]:
        """A line below the function and one above it, between `low` and `high`. For a ReLU they are CROWN's.

        Each is flat, or as steep as the chord or the tangent in the middle: whichever is closest there.
        """
        middle, width = (low + high) / 2, high - low
        chord = (self.function(high) - self.function(low)) / width.masked_fill(width == 0, 1.0)
        slopes = torch.stack([torch.zeros_like(chord), chord, self.derivative(middle)])
        below, above = self.offsets(slopes, low[None], high[None])

        def best(offsets: Tensor, side: int) -> Line:
            chosen = (side * (slopes * middle + offsets)).argmin(0, keepdim=True)
            return Line(slopes.gather(0, chosen)[0], offsets.gather(0, chosen)[0])

        return best(below, -1), best(above, 1)

    def offsets(self, slope: Tensor, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        """Limits below and above `function(x) - slope * x` between `low` and `high`, for any slope."""
        x = self._points(low, high, _CELLS).sort(0).values
        values, rates, widths = self.function(x) - slope * x, self.derivative(x) - slope, x.diff(dim=0)
        # On each cell, a convex or concave function lies between its chord and the tangent at either end.
        tangents = values[:-1] + widths * rates[:-1], values[1:] - widths * rates[1:]
        below = torch.cat([values, torch.maximum(*tangents)]).amin(0)
        above = torch.cat([values, torch.minimum(*tangents)]).amax(0)
        if self.period is None:
            return below, above
        ends = slope * low, slope * high
        from_range = -self.largest - torch.maximum(*ends), self.largest - torch.minimum(*ends)
        return self._unless_knots_miss(low, high, (below, above), from_range)

    def _unless_knots_miss(
        self, low: Tensor, high: Tensor, limits: tuple[Tensor, Tensor], otherwise: Sequence[Tensor | float]
    ) -> tuple[Tensor, Tensor]:
        """`limits`, or `otherwise` on intervals longer than a period, or so far out that rounding moves the knots."""
        if self.period is None:
            return limits
        # A knot near x is off by about eps * x, and the value at an extremum by the square of that.
        miss = (high - low > self.period) | (torch.maximum(-low, high) > torch.finfo(low.dtype).eps ** -0.5)
        return torch.where(miss, otherwise[0], limits[0]), torch.where(miss, otherwise[1], limits[1])

    def _points(self, low: Tensor, high: Tensor, cells: int = 1) -> Tensor:
        """Stacked: the ends of even cells, and each knot with a neighbour on both sides, where a kink's slopes are."""
        knots = low.new_tensor(self.knots).view(-1, *[1] * low.ndim)
        if self.period is not None:
            knots = knots + self.period * ((low.detach() - knots) / self.period).ceil()
        neighbours = [knots.nextafter(knots.new_tensor(side)) for side in (-math.inf, math.inf)]
        even = [low, *(low.lerp(high, index / cells) for index in range(1, cells)), high]
        return torch.cat([torch.stack(even), torch.cat([knots, *neighbours]).clamp(low, high)])


def leaky_relu(slope: float) -> Activation:
    return Activation(partial(functional.leaky_relu, negative_slope=slope), (min(slope, 1.0), max(slope, 1.0)))


def elu(alpha: float, scale: float = 1.0, rate: float = 1.0) -> Activation:
    """`scale * x` for positive x, and otherwise `scale * alpha * (exp(rate * x) - 1)`, with a rate of at least 0."""
    slopes = (0.0, scale, scale * (alpha * rate))
    return Activation(lambda x: torch.ops.aten.elu(x, alpha, scale, rate), (min(slopes), max(slopes)))


def softplus(beta: float, threshold: float) -> Activation:
    return Activation(partial(functional.softplus, beta=beta, threshold=threshold), (0.0, 1.0), (threshold / beta,))


def softshrink(width: float) -> Activation:
    return Activation(partial(functional.softshrink, lambd=width), (0.0, 1.0), (-width, width))


def clamp(low: float, high: float) -> Activation:
    return Activation(partial(torch.clamp, min=low, max=high), (0.0, 1.0), (low, high), max(abs(low), abs(high)))


_QUARTER_TURNS = tuple(quarter * math.pi / 2 for quarter in range(4))
# Irrational slopes are rounded outward. Irrational knots are the zeros of the first and second derivatives.
ACTIVATIONS = {
    "abs": Activation(torch.abs, (-1.0, 1.0)),
    "atan": Activation(torch.atan, (0.0, 1.0), largest=math.pi / 2),
    "cos": Activation(torch.cos, (-1.0, 1.0), _QUARTER_TURNS, 1.0, 2 * math.pi),
    "elu": elu(1.0),
    "erf": Activation(torch.erf, (0.0, 2 / math.sqrt(math.pi)), largest=1.0),
    "gelu": Activation(functional.gelu, (-0.12891, 1.12891), (-math.sqrt(2), -0.7517915246935645, math.sqrt(2))),
    "gelu_tanh": Activation(
        # torch's own derivative is NaN once x squared overflows.
        lambda x: torch.where(x > 30, x, functional.gelu(x.clamp(-30, 30), approximate="tanh")),
        (-0.129, 1.129),
        (-1.4185040087908283, -0.7524614220710163, 1.4185040087908283),
    ),
    # torch's own has a derivative of only float32's precision.
    "hardsigmoid": Activation(lambda x: (x.clamp(-3, 3) + 3) / 6, (0.0, 1 / 6), (-3.0, 3.0), 1.0),
    "hardswish": Activation(functional.hardswish, (-1 / 2, 3 / 2), (-3.0, -1.5, 3.0)),
    "hardtanh": Activation(functional.hardtanh, (0.0, 1.0), (-1.0, 1.0), 1.0),
    "identity": Activation(torch.clone, (1.0, 1.0)),
    "leaky_relu": leaky_relu(0.01),
    "log_sigmoid": Activation(functional.logsigmoid, (0.0, 1.0)),
    "mish": Activation(
        functional.mish, (-0.11253, 1.0885), (-2.256376396360793, -1.1924312145154952, 1.4905711794854284)
    ),
    "neg": Activation(torch.neg, (-1.0, -1.0)),
    "relu": Activation(torch.relu, (0.0, 1.0)),
    "selu": elu(1.6732632423543772, 1.0507009873554805),
    "sigmoid": Activation(torch.sigmoid, (0.0, 1 / 4), largest=1.0),
    "silu": Activation(
        functional.silu, (-0.09984, 1.09984), (-2.3993572805154675, -1.2784645427610737, 2.3993572805154675)
    ),
    "sin": Activation(torch.sin, (-1.0, 1.0), _QUARTER_TURNS, 1.0, 2 * math.pi),
    "softplus": softplus(1.0, 40.0),  # From 40 on, torch's switch to the identity is below float64's rounding.
    "softsign": Activation(functional.softsign, (0.0, 1.0), largest=1.0),
    "tanh": Activation(torch.tanh, (0.0, 1.0), largest=1.0),
}
