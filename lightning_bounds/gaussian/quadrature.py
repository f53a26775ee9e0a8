"""Expectations over one Gaussian variable, and the lattice of standard deviations that they are tabulated on."""

import math
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from lightning_bounds.errors import CannotMeasureError
from lightning_bounds.gaussian.activations import GaussianActivation
from lightning_bounds.program.activations import Elementwise

REACH = 12.0  # In standard deviations.
LATTICE_STEP = 0.1  # In the logarithm of the standard deviation.
ZERO_NODE = -(10**6)  # So far down the lattice that its standard deviation is exactly 0.
_STENCIL = range(-3, 5)
_LARGEST_DEVIATION = 1e153  # The variances at the nodes around it still fit into float64.


@cache
def _trapezoid_rule(spacing: float) -> tuple[Tensor, Tensor]:
    """Even steps that shrink geometrically towards 0, where a kink or a steep activation has all its detail."""
    with torch.inference_mode(False):
        scale = 4 * spacing
        t = torch.arange(-40, REACH / scale, 0.25, dtype=torch.float64, device="cpu")
        z = scale * functional.softplus(t, threshold=40)
        weights = spacing * t.sigmoid() * torch.exp(-z * z / 2) / math.sqrt(2 * math.pi)
        return torch.cat([-z, z]), torch.cat([weights, weights])


def expectation(function: Elementwise, variance: float, *, spacing: float = 1e-3) -> float:
    """E function(u) for u ~ N(0, variance), or infinity if the function outgrows the Gaussian's tails.

    >>> round(expectation(lambda u: u**4, 2.0), 10)
    12.0
    """
    z, weights = _trapezoid_rule(spacing)
    terms = function(math.sqrt(variance) * z) * weights
    sizes = terms.abs()
    total = float(sizes.sum())
    is_resolved = math.isfinite(total) and float(sizes.view(2, -1)[:, -1].max()) <= 1e-12 * total + 1e-25 * variance
    return float(terms.sum()) if is_resolved else math.inf


def mean_square(activation: GaussianActivation, variance: Tensor) -> Tensor:
    """E f(u)^2 for each entry of `variance`."""
    if activation.slopes is not None:
        return variance * mean_square_of(activation.slopes)
    if activation.is_erf:
        return 2 / math.pi * torch.asin(variance / (0.5 + variance))
    if activation.is_sine:
        return -(-2 * variance).expm1() / 2
    return _tabulated(lambda u: activation(u).square(), variance)


def mean_square_slope(activation: GaussianActivation, variance: Tensor) -> Tensor:
    """E f'(u)^2 for each entry of `variance`."""
    if activation.slopes is not None:
        return torch.full_like(variance, mean_square_of(activation.slopes))
    if activation.is_erf:
        return 4 / math.pi * (1 + 4 * variance).rsqrt()
    if activation.is_sine:
        return (1 + (-2 * variance).exp()) / 2
    return _tabulated(lambda u: activation.derivative(u).square(), variance)


def mean_square_of(slopes: tuple[float, float]) -> float:
    return (slopes[0] ** 2 + slopes[1] ** 2) / 2


def _tabulated(function: Callable[[Tensor], Tensor], variance: Tensor) -> Tensor:
    deviation = variance.sqrt()
    nodes = nodes_around(deviation)
    values = [expectation(function, math.exp(2 * LATTICE_STEP * node), spacing=4e-3) for node in nodes.tolist()]
    table = variance.new_tensor(values)
    parts = (stencil(part, nodes) for part in deviation.flatten().split(1 << 16))
    return torch.cat([(table[index] * weights).sum(-1) for index, weights in parts]).view(variance.shape).clamp(min=0)


def _position(deviation: Tensor) -> Tensor:
    return (deviation.log() / LATTICE_STEP).clamp(min=ZERO_NODE)


def nodes_around(deviation: Tensor) -> Tensor:
    """The lattice's nodes, in order, that interpolation at these standard deviations reads."""
    if not bool((deviation < _LARGEST_DEVIATION).all()):
        raise CannotMeasureError("The variance overflows float64. Use smaller weights or inputs.")
    below = _position(deviation).floor().long().unique()
    nodes: Tensor = (below[:, None] + below.new_tensor(_STENCIL)).unique()
    return nodes


def stencil(deviation: Tensor, nodes: Tensor) -> tuple[Tensor, Tensor]:
    """The positions in `nodes` to interpolate from, and their Lagrange weights, along a new last dimension."""
    position = _position(deviation)[..., None]
    below, offsets = position.floor(), position.new_tensor(_STENCIL)
    distances = position - below - offsets
    barycentric = position.new_tensor([(-1) ** k * math.comb(len(_STENCIL) - 1, k) for k in range(len(_STENCIL))])
    weights = barycentric / distances.where(distances != 0, 1e-100)
    return torch.searchsorted(nodes, (below + offsets).long().contiguous()), weights / weights.sum(-1, keepdim=True)
