"""E f(u) f(v) for pairs of Gaussian variables: in closed form where there is one, else from a table."""

import math
from collections.abc import Callable
from functools import cache, lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from lightning_bounds.errors import CannotMeasureError
from lightning_bounds.gaussian.activations import GaussianActivation
from lightning_bounds.gaussian.quadrature import LATTICE_STEP, REACH, nodes_around, stencil

# Takes a block of correlations (..., rows, columns), which it may overwrite, and the slices of examples that it covers.
Products = Callable[[Tensor, slice, slice], Tensor]

MAX_NODES = 320
_RADII_PER_NODE = 4
_SMALLEST_LOG_RADIUS = -12
_ANGLES = 4096
_MAX_TERMS = 1024
_NEGLECTED_SHARE = 1e-9


def products(activation: GaussianActivation, deviation: Tensor, gain: Tensor, dtype: torch.dtype) -> Products:
    """A function from correlations to gain_i gain_j E f(u_i) f(u_j), where u_i has `deviation[..., i, 0]`.

    Both tensors are float64. `dtype`, that of the correlations, must be too unless f is two straight lines.
    """
    if activation.slopes is not None:
        return _two_lines(activation.slopes, deviation * gain, dtype)
    if activation.is_erf:
        return _erf(deviation, gain)
    return _sine(deviation, gain) if activation.is_sine else _series(activation, deviation, gain)


def _two_lines(slopes: tuple[float, float], amplitude: Tensor, dtype: torch.dtype) -> Products:
    """f is p u + m |u|, and E |u| |v| = (2 / pi) (sqrt(1 - c^2) + c asin c) for unit variances."""
    linear, absolute = (slopes[1] + slopes[0]) ** 2 / 4, (slopes[1] - slopes[0]) ** 2 / (2 * math.pi)
    if absolute and dtype == torch.float32 and amplitude.is_cpu:
        return _two_lines_without_arcsine(linear, absolute, amplitude)
    factor = (amplitude * math.sqrt(absolute or linear)).to(dtype)
    one = factor.new_ones(())

    def block(correlation: Tensor, rows: slice, columns: slice) -> Tensor:
        if absolute:
            sine = torch.addcmul(one, correlation, correlation, value=-1).sqrt_()
            product = sine.addcmul_(correlation, correlation.asin().add_(linear / absolute))
        else:
            product = correlation.clone()
        return product.mul_(factor[..., rows, :]).mul_(factor[..., columns, :].mT)

    return block


@cache
def _smooth_part() -> tuple[float, float, float, float]:
    """A, B, C, D in sqrt(1 - c^2) + c asin c = (pi / 2) |c| + t^1.5 (A + B t + C t / (D + t)), with t = 1 - |c|."""
    t = (1 + np.polynomial.chebyshev.chebpts1(32)) / 2
    exact = (np.sqrt(t * (2 - t)) - (1 - t) * np.arccos(1 - t)) / t**1.5
    # Multiplied by D + t, the fit is linear.
    terms = np.stack([np.ones_like(t), t, t * t, -exact], 1) * t[:, None] ** 1.5
    constant, linear, square, pole = np.linalg.lstsq(terms, exact * t**2.5, rcond=None)[0].tolist()
    return constant / pole, square, linear - constant / pole - square * pole, pole


def _two_lines_without_arcsine(linear: float, absolute: float, amplitude: Tensor) -> Products:
    """`_two_lines` with a rational function, exact to float32's rounding, for the arcsine that takes half the time."""
    rising, falling = linear + absolute * math.pi / 2, linear - absolute * math.pi / 2
    factor = (amplitude * math.sqrt(rising)).float()
    is_scaled = bool((factor != 1).any())
    a, b, c, d = _smooth_part()
    one, constant, pole = factor.new_tensor([1, a, d])

    def block(correlation: Tensor, rows: slice, columns: slice) -> Tensor:
        if float(correlation.amin()) >= 0:  # As after any ReLU.
            t = one - correlation
        else:
            t = one - correlation.abs()
            functional.leaky_relu_(correlation, falling / rising)
        smooth = t + pole
        torch.addcdiv(constant, t, smooth, value=c, out=smooth).add_(t, alpha=b).mul_(t)
        product = correlation.addcdiv_(smooth, t.rsqrt_(), value=absolute / rising)  # Quicker than `sqrt`.
        return product.mul_(factor[..., rows, :]).mul_(factor[..., columns, :].mT) if is_scaled else product

    return block


def _erf(deviation: Tensor, gain: Tensor) -> Products:
    inner = deviation * (0.5 + deviation.square()).rsqrt()
    outer = gain * math.sqrt(2 / math.pi)

    def block(correlation: Tensor, rows: slice, columns: slice) -> Tensor:
        angle = correlation.mul_(inner[..., rows, :]).mul_(inner[..., columns, :].mT).clamp_(-1, 1).asin_()
        return angle.mul_(outer[..., rows, :]).mul_(outer[..., columns, :].mT)

    return block


def _sine(deviation: Tensor, gain: Tensor) -> Products:
    """exp(-(q1 + q2) / 2) sinh k, arranged so that nothing overflows or cancels."""

    def block(correlation: Tensor, rows: slice, columns: slice) -> Tensor:
        left, right, size = deviation[..., rows, :], deviation[..., columns, :].mT, correlation.abs()
        decay = (left * right * (size - 1) - (left - right).square() / 2).exp()
        product = (decay * (-2 * left * right * size).expm1() / 2).copysign(correlation)
        return product.mul_(gain[..., rows, :]).mul_(gain[..., columns, :].mT)

    return block


def tabulated_mean_square(activation: GaussianActivation, deviation: Tensor) -> Tensor:
    """E f(u)^2 from the table of products. The table is least accurate here, at correlation 1."""
    nodes = nodes_around(deviation)
    at_one = _table(activation, tuple(nodes.tolist()))[0].sum(0).to(deviation.device)
    found = [
        (at_one[index[:, :, None], index[:, None]] * weights[:, :, None] * weights[:, None]).sum((1, 2))
        for index, weights in (stencil(part, nodes) for part in deviation.flatten().split(1 << 12))
    ]
    return torch.cat(found).view(deviation.shape)


def _series(activation: GaussianActivation, deviation: Tensor, gain: Tensor) -> Products:
    """Sums the table's Chebyshev series in the correlation by Clenshaw's recurrence."""
    nodes = nodes_around(deviation)
    if len(nodes) > MAX_NODES:
        raise CannotMeasureError(
            f"The inputs' sizes spread over more than {int(MAX_NODES * LATTICE_STEP / math.log(10))} powers of ten, "
            f"which is too wide to tabulate {activation.name}. Normalise the inputs, or add a bias variance."
        )
    table, is_used = _table(activation, tuple(nodes.tolist()))
    table = table.to(deviation.device)

    def interpolating(examples: slice) -> Tensor:
        index, weights = stencil(deviation[..., examples, 0], nodes)
        dense = weights.new_zeros(*weights.shape[:-1], len(nodes)).scatter_(-1, index, weights)
        return (dense * gain[..., examples, :]).reshape(-1, *dense.shape[-2:])

    def block(correlation: Tensor, rows: slice, columns: slice) -> Tensor:
        left, right = interpolating(rows), interpolating(columns).mT
        c = correlation.reshape(-1, *correlation.shape[-2:])
        last, before_last = torch.zeros_like(c), torch.zeros_like(c)
        for degree in reversed(range(len(table))):
            if is_used[degree]:
                before_last.baddbmm_(left @ table[degree], right, beta=-1)
            else:
                before_last.neg_()
            last, before_last = before_last.addcmul_(c, last, value=2 if degree else 1), last
        return last.view(correlation.shape)

    return block


@lru_cache(maxsize=16)
def _table(activation: GaussianActivation, nodes: tuple[int, ...]) -> tuple[Tensor, list[bool]]:
    """`table[m, a, b]` multiplies cos(m t) for the deviations of nodes a and b, at correlation cos t.

    In polar coordinates u = s_a r cos(p) and v = s_b r cos(p - t). The trapezoid rule in p is then a circular
    correlation, which one Fourier transform gives for every t. The rule in log r shares the lattice's steps, so the
    nodes share their evaluations of f.
    """
    step = LATTICE_STEP / _RADII_PER_NODE
    offsets = torch.arange(int(_SMALLEST_LOG_RADIUS / step), int(math.log(REACH) / step) + 1, device="cpu")
    squares = (2 * step * offsets.double()).exp()
    weights = step * squares * (-squares / 2).exp()
    places, index = (_RADII_PER_NODE * offsets.new_tensor(nodes)[:, None] + offsets).unique(return_inverse=True)
    cosines = torch.linspace(0, math.pi, _ANGLES // 2 + 1, dtype=torch.float64, device="cpu").cos()
    radii = (step * places.double()).exp()[:, None]
    spectra = torch.cat([torch.fft.irfft(activation(r * cosines))[:, :_MAX_TERMS].clone() for r in radii.split(32)])
    spectra[:, 1:] *= math.sqrt(2)
    energy = torch.stack([weights @ spectra[row].square() for row in index])
    shares = (energy / energy.sum(1, keepdim=True)).nan_to_num().amax(0)
    terms = max(1, int((shares.flip(0).cumsum(0) > _NEGLECTED_SHARE).sum()))
    features = (spectrum[index] * weights.sqrt() for spectrum in spectra[:, :terms].T.contiguous())
    return torch.stack([feature @ feature.T for feature in features]), (shares[:terms] > 1e-24).tolist()
