"""Mean-field theory: how a deep, wide, random network changes variances and correlations with depth."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import torch

from lightning_bounds.arguments import checked_number
from lightning_bounds.gaussian.activations import GaussianActivation, as_activation
from lightning_bounds.gaussian.products import products
from lightning_bounds.gaussian.quadrature import expectation, mean_square_of
from lightning_bounds.program.activations import Elementwise

_SMALLEST_VARIANCE, _LARGEST_VARIANCE = 1e-12, 1e8
_ROUNDING = 1e-9


@dataclass(frozen=True)
class MeanField:
    """The limit of many infinitely wide layers at initialisation. All of it is diagnostic.

    Attributes:
        fixed_point: q*, the variance that the pre-activations settle at; infinite if they grow without limit.
        chi: The factor by which each layer multiplies a gradient's squared norm: below 1 ordered, above 1 chaotic.
        depth_scale: The layers over which correlations come e times closer to their limit; infinite at chi = 1.
            Where the variance has no limit, the layers over which a gradient's squared norm changes e times.
    """

    weight_variance: float
    bias_variance: float
    fixed_point: float
    chi: float
    depth_scale: float


def edge_of_chaos(activation: str | Elementwise, bias_variance: float) -> MeanField:
    """The critical weight variance, at which gradients neither vanish nor explode with depth. A diagnostic.

    It solves q* = sb2 + sw2 E f(u)^2 and chi = sw2 E f'(u)^2 = 1 for u ~ N(0, q*), with q* attracting, or raises a
    `ValueError`. ReLU and leaky ReLU are critical only without biases, and then keep any variance; q* is given as 1.

    Args:
        activation: f, by name or as a callable.
        bias_variance: sb2, the variance of the biases.
    Returns: The critical point. Weights should have the variance `weight_variance / fan_in`.

    >>> round(edge_of_chaos("tanh", 0.05).weight_variance, 6)
    1.760955
    """
    f, bias_variance = as_activation(activation), checked_number("bias_variance", bias_variance)
    refusal = f"{f.name} has no stable critical point at bias variance {bias_variance:g}"
    if f.slopes is not None and any(f.slopes):
        if bias_variance:
            raise ValueError(f"{refusal}: where chi is 1, its variance grows without limit. Use bias variance 0.")
        return MeanField(1 / mean_square_of(f.slopes), 0.0, 1.0, 1.0, math.inf)
    if bias_variance == 0 and (weight_variance := _critical_at_zero(f)) is not None:
        return MeanField(weight_variance, 0.0, 0.0, 1.0, math.inf)

    # Each q is the critical fixed point of exactly one pair of variances.
    def bias_for(q: float) -> float:
        return q - _signal(f, q) / gain if 0 < (gain := _gain(f, q)) < math.inf else math.nan

    def instability(q: float) -> float:
        """The variance map's slope minus 1. The slope of E f(u)^2 in q is E f(u) f'(u) u / q."""
        gain = _gain(f, q)
        return expectation(lambda u: f(u) * f.derivative(u) * u, q) / (q * gain) - 1 if gain else math.nan

    highest, cause = _LARGEST_VARIANCE * max(1.0, bias_variance), "no variance solves both equations"
    for q in _roots(lambda q: bias_for(q) - bias_variance, bias_variance or 1e-3, highest):
        if (excess := instability(q)) < 0:
            return MeanField(1 / _gain(f, q), bias_variance, q, 1.0, math.inf)
        cause = f"the fixed point {q:.4g} repels, since the variance map's slope there is {1 + excess:.4g}"
    turning_points = (bias_for(q) for q in _roots(instability, 1e-2, 1e3) if instability(1.1 * q) < -_ROUNDING)
    least = next((bias for bias in turning_points if bias > bias_variance), None)
    advice = "Use another activation." if least is None else f"It needs a bias variance above {least:.3g}."
    raise ValueError(f"{refusal}: {cause}. {advice}")


def mean_field(
    activation: str | Elementwise, *, weight_variance: float, bias_variance: float, initial_variance: float = 1.0
) -> MeanField:
    """The infinite-depth limit of a wide random network, for any variances. A diagnostic.

    The depth scale is -1 / ln of the correlation map's slope at its stable fixed point, which is chi if chi < 1.

    Args:
        activation: By name or as a callable.
        weight_variance, bias_variance: The weights' variance times the fan-in, and the biases' variance.
        initial_variance: The variance of the first layer's outputs.
    Returns: The fixed point that `initial_variance` converges to, with chi and the depth scale there.

    >>> found = mean_field("relu", weight_variance=1.0, bias_variance=0.5)
    >>> found.fixed_point, found.chi, round(found.depth_scale, 4)
    (1.0, 0.5, 1.4427)
    """
    f = as_activation(activation)
    weight_variance = checked_number("weight_variance", weight_variance)
    bias_variance = checked_number("bias_variance", bias_variance)
    q = _fixed_point(f, weight_variance, bias_variance, checked_number("initial_variance", initial_variance))
    chi = weight_variance * _gain(f, min(max(q, 1e-30), 1e30))
    if abs(chi - 1) < _ROUNDING:
        return MeanField(weight_variance, bias_variance, q, chi, math.inf)
    slope = _chaotic_slope(f, weight_variance, q) if chi > 1 and 0 < q < math.inf else chi
    depth_scale = math.inf if slope == 1 else 1 / abs(math.log(slope)) if slope > 0 else 0.0
    return MeanField(weight_variance, bias_variance, q, chi, depth_scale)


def _signal(f: GaussianActivation, variance: float) -> float:
    """E f(u)^2 for u ~ N(0, variance)."""
    return expectation(lambda u: f(u).square(), variance)


def _gain(f: GaussianActivation, variance: float) -> float:
    """E f'(u)^2 for u ~ N(0, variance)."""
    return mean_square_of(f.slopes) if f.slopes else expectation(lambda u: f.derivative(u).square(), variance)


def _roots(function: Callable[[float], float], start: float, end: float) -> Iterator[float]:
    """The sign changes on a geometric grid, in order from `start`."""
    from scipy.optimize import brentq

    steps = max(1, math.ceil(abs(math.log2(end / start))))
    grid = (start * (end / start) ** (step / steps) for step in range(steps + 1))
    for (a, at_a), (b, at_b) in pairwise((q, function(q)) for q in grid):
        if math.isfinite(at_a) and math.isfinite(at_b) and (at_a < 0) != (at_b < 0):
            yield brentq(function, a, b, xtol=1e-300, rtol=1e-13, disp=False)


def _critical_at_zero(f: GaussianActivation) -> float | None:
    """The critical weight variance if q* = 0 attracts without biases. The map's slope is 1, so curvature decides."""
    gain = _gain(f, 1e-40)
    attracts = gain > 0 and all(_signal(f, q) <= gain * q * (1 + _ROUNDING) for q in (1e-30, 1e-4, 1e-2, 1.0))
    return float(f"{1 / gain:.14g}") if attracts else None


def _fixed_point(f: GaussianActivation, weight_variance: float, bias_variance: float, start: float) -> float:
    if f.slopes is not None:
        chi = weight_variance * mean_square_of(f.slopes)
        if abs(chi - 1) < _ROUNDING:
            return math.inf if bias_variance else start
        return bias_variance / (1 - chi) if chi < 1 else math.inf

    def drift(q: float) -> float:
        return bias_variance + weight_variance * _signal(f, q) - q

    start = max(start, _SMALLEST_VARIANCE)
    if drift(start) >= 0:
        return next(_roots(drift, start, _LARGEST_VARIANCE * max(1.0, start, weight_variance)), math.inf)
    return next(_roots(drift, start, min(start, bias_variance or _SMALLEST_VARIANCE) / 2), 0.0)


def _chaotic_slope(f: GaussianActivation, weight_variance: float, q: float) -> float:
    """The correlation map's slope at its fixed point below 1."""
    deviation = torch.full((1, 1), math.sqrt(q), dtype=torch.float64, device="cpu")
    product_of = products(f, deviation, math.sqrt(weight_variance) / deviation, torch.float64)

    def product(distance: float) -> float:
        return float(product_of(torch.full_like(deviation, 1 - distance), slice(1), slice(1)))

    # In distances from correlation 1, which the map keeps in place.
    at_one = product(0.0)
    distance = next(_roots(lambda d: at_one - product(d) - d, 1.5, 1e-7), None)
    if distance is None:
        return 1.0
    step = 1e-3 * distance
    return (product(distance - step) - product(distance + step)) / (2 * step)
