"""Permutation p-values and intervals over runs, for any weighted sum of supersamples' gaps and bounds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lightning_bounds.classwise.cmi_resampling import Runs, resampled_sums
from lightning_bounds.classwise.information import Array

# Leaving out one of two runs leaves a single one, whose information is always 0.
MIN_RUNS_FOR_INTERVAL = 3
_TIE = 1e-9  # Sums of the same terms in another order differ by rounding.


@dataclass(frozen=True)
class ByBound:
    """A value for each of the three bounds, shaped and named as in `CmiBounds`."""

    delta_cmi_bound: Tensor
    e_cmi_bound: Tensor
    f_cmi_bound: Tensor


@dataclass(frozen=True)
class ByBoundAndGap(ByBound):
    """The same, and one for the gap."""

    gap: Tensor


@dataclass(frozen=True)
class ErrorBars:
    """The sampling error over runs, for the supersamples as they were drawn. Measurements.

    Attributes:
        low, high: An interval for the mean of each estimate over repetitions of the experiment with as many runs. For a
            bound that mean includes the plug-in bias. With only 2 runs a bound's interval is NaN.
        p_value: The chance of a bound's estimate at least as large if the predictions did not depend on the masks.
    """

    low: ByBoundAndGap
    high: ByBoundAndGap
    p_value: ByBound


@dataclass(frozen=True)
class WeightedRuns:
    """One supersample's part in a result: each group's sum over pairs, times its weight."""

    runs: Runs
    weights: Array


def error_bars(
    estimates: Tensor, parts: Sequence[WeightedRuns], confidence: float, permutations: int, seed: int
) -> ErrorBars:
    """`estimates` is (the gap and the three bounds, group). Without the second dimension, the groups are summed."""
    from scipy.stats import t

    generator, is_pooled = np.random.default_rng(seed), estimates.ndim == 1
    permuted, variances, freedom = np.zeros(()), [], []
    for part in parts:
        values = resampled_sums(part.runs, len(part.weights), permutations, generator) * part.weights[:, None, None]
        values = values.sum(0) if is_pooled else values.swapaxes(0, 1)
        permuted = permuted + values[1:, ..., : 1 + permutations]
        largest_weight = part.weights.max() if is_pooled else part.weights
        variances.append(_variance(values[..., 1 + permutations :], largest_weight))
        freedom.append(len(part.runs.masks) - 1)
    p_value = (permuted >= permuted[..., :1] - _TIE).mean(-1)
    variance = np.sum(variances, 0)
    # Welch's degrees of freedom. A group without examples has no variance, and needs none.
    spread = sum(part**2 / count for part, count in zip(variances, freedom, strict=True))
    welch = np.divide(variance**2, spread, out=np.ones_like(variance), where=variance > 0)
    margin = t.isf((1 - confidence) / 2, welch) * np.sqrt(variance)
    if min(freedom) + 1 < MIN_RUNS_FOR_INTERVAL:
        margin[1:] = math.nan
    margins, p_values = (torch.from_numpy(values).to(estimates.device) for values in (margin, p_value))
    low, high = estimates - margins, estimates + margins
    low[1:].clamp_(min=0)
    lower, upper = (ByBoundAndGap(delta, e, f, gap) for gap, delta, e, f in (low, high))
    return ErrorBars(lower, upper, ByBound(*p_values.masked_fill(estimates[1:].isnan(), math.nan)))


def _variance(left_out: Array, weight: Array) -> Array:
    """The jackknife's variance, plus that of two more mistakes.

    Where mistakes are rare the runs may show none, and the jackknife alone would claim an exact 0. One mistake moves a
    pair's term in the gap by 1 / runs, and its term in a bound by about sqrt(2 ln 2 / runs).
    """
    runs = left_out.shape[-1]
    squared_steps = np.array([1 / runs**2, *[2 * math.log(2) / runs] * 3])
    return np.asarray((runs - 1) * left_out.var(-1) + 2 * np.multiply.outer(squared_steps, weight**2))
