"""The statistical tests behind the findings, and how their false-alarm rate is shared out."""

import math
from typing import Any

import numpy as np
import scipy

from lightning_bounds.diagnosis.examples import Floats, Mask

# For each kind of finding: the chance that sampling noise raises it at any measurement of a run, for any class.
FALSE_ALARM_RATE = 0.01
# Label noise gets this many times as much. With shift and leakage that makes 5% for all faults in the data.
LABEL_NOISE_FACTOR = 3
_HALF_SPENT_AFTER = 10
# The share of their rate that measurements after the end of training keep for label noise.
_KEPT_FOR_LATER = 0.2


def level_at(measurement: int) -> float:
    """The share of the false-alarm rate that the nth measurement may spend. The shares of all add up to the rate.

    >>> round(sum(level_at(n) for n in range(1, 100_000)), 5)
    0.01
    """
    before = _HALF_SPENT_AFTER + measurement - 1
    return FALSE_ALARM_RATE * _HALF_SPENT_AFTER / (before * (before + 1))


def label_noise_level(measurement: int, last_of_training: int | None) -> float:
    """As `level_at`, for label noise. The last measurement of training also spends most of the later ones' shares.

    >>> round(sum(label_noise_level(n, 12) for n in range(1, 100_000)), 5)
    0.03
    """
    level = LABEL_NOISE_FACTOR * level_at(measurement)
    if last_of_training is None or measurement < last_of_training:
        return level
    if measurement > last_of_training:
        return _KEPT_FOR_LATER * level
    later_shares = LABEL_NOISE_FACTOR * FALSE_ALARM_RATE * _HALF_SPENT_AFTER / (_HALF_SPENT_AFTER + measurement)
    return level + (1 - _KEPT_FOR_LATER) * later_shares


def fisher(hits: Any, trials: Any, other_hits: Any, other_trials: Any) -> Floats:
    """The p-value of Fisher's exact test that the first rate is the higher one.

    >>> round(float(fisher(3, 3, 0, 3)), 6)
    0.05
    """
    hits, trials, other_hits, other_trials = (
        np.rint(count).astype(np.int64) for count in (hits, trials, other_hits, other_trials)
    )
    return np.asarray(
        np.nan_to_num(scipy.stats.hypergeom.sf(hits - 1, trials + other_trials, hits + other_hits, trials), nan=1.0)
    )


def significant_among(hits: Any, trials: Any, other_hits: Any, other_trials: Any, *, level: float) -> Mask:
    """Fisher's test for many pairs of rates, at this level for all together.

    Tables with too few hits ever to be significant do not count in Bonferroni's correction (Tarone 1990). That is
    what keeps the test useful among the million pairs of 1,000 classes.
    """
    total = hits + other_hits
    most = np.minimum(total, trials)
    smallest = np.exp(
        _log_choose(trials, most) + _log_choose(other_trials, total - most) - _log_choose(trials + other_trials, total)
    )
    divisors = np.arange(1, len(smallest) + 2)
    testable = np.searchsorted(np.sort(smallest), level / divisors, side="right")
    corrected = level / divisors[testable <= divisors][0]
    found = (smallest <= corrected) & (hits * other_trials > other_hits * trials)
    found[found] = fisher(hits[found], trials[found], other_hits[found], other_trials[found]) <= corrected
    return np.asarray(found)


def _log_choose(count: Any, chosen: Any) -> Any:
    return (
        scipy.special.gammaln(count + 1) - scipy.special.gammaln(chosen + 1) - scipy.special.gammaln(count - chosen + 1)
    )


def binomial_tail(hits: float, trials: float, rate: float) -> float:
    """The chance of at least this many hits. It also bounds that of trials whose unequal rates have this mean."""
    return 1.0 if hits <= trials * rate + 1 else float(scipy.special.betainc(hits, trials - hits + 1, rate))


def stratified(hits: Floats, trials: Floats, other_hits: Floats, other_trials: Floats) -> float:
    """The p-value that the first rate is the higher one within the classes, whatever the classes' sizes."""
    total = hits + other_hits
    expected = (total * trials / np.maximum(trials + other_trials, 1)).sum()
    return binomial_tail(hits.sum(), total.sum(), expected / max(total.sum(), 1))


def least_difference(hits: Any, trials: Any, other_hits: Any, other_trials: Any, level: float) -> Floats:
    """A lower confidence limit for the first rate minus the second, from their Clopper-Pearson limits (MOVER)."""
    trials, other_trials = np.maximum(trials, 1e-9), np.maximum(other_trials, 1e-9)
    rate, other = hits / trials, other_hits / other_trials
    low = np.nan_to_num(scipy.special.betaincinv(hits, trials - hits + 1, level), nan=0.0) * (hits > 0)
    high = 1 - np.nan_to_num(scipy.special.betaincinv(other_trials - other_hits, other_hits + 1, level), nan=0.0)
    return np.asarray(rate - other - np.hypot(rate - low, high - other))


def normal_limit(level: float) -> float:
    """How many standard errors a one-sided test at this level asks for."""
    return -float(scipy.special.ndtri(level))


def median_of_others(values: Floats) -> Floats:
    """For each class, the median of the other classes' values. NaN takes no part, and is the median of nothing.

    >>> median_of_others(np.array([1.0, 2.0, 9.0, math.nan])).tolist()
    [5.5, 5.0, 1.5, 2.0]
    """
    ordered = np.sort(values[~np.isnan(values)])
    if len(ordered) < 2:
        return np.full(len(values), math.nan)
    own = np.searchsorted(ordered, values)  # NaN comes after all.
    others = len(ordered) - ~np.isnan(values)
    lower, upper = (ordered[middle + (middle >= own)] for middle in ((others - 1) // 2, others // 2))
    return np.asarray((lower + upper) / 2)
