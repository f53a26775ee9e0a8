"""A likelihood-ratio test for sums of binomial rates that holds for small counts and far in the tails."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

_LOG_MULTIPLIER_RANGE = (-5.0, 25.0)
_BISECTIONS = 12


def _penalised_rates(counts: Floats, trials: Floats, multiplier: Floats) -> Floats:
    """The rates p that maximise the binomial log-likelihood minus `multiplier` * p. Each is the root of a quadratic."""
    middle = trials + multiplier
    root = np.sqrt(np.maximum(middle**2 - 4 * multiplier * counts, 0))
    return np.minimum(2 * counts / np.maximum(middle + root, 1e-300), 1)


def deviance(counts: Floats, trials: Floats, total: float) -> Floats:
    """Twice the log-likelihood ratio against the hypothesis that the rates of a column add up to at most `total`.

    It is found as the maximum of the Lagrange dual, so an inexact multiplier can only make it smaller.

    Args:
        counts: The successes of independent binomials, of shape (rates, tests). They need not be integers.
        trials: Their positive numbers of trials, of the same shape.
        total: The largest sum of the rates that the hypothesis allows.

    Returns:
        One value per test, which is 0 where the observed rates agree with the hypothesis.
    """
    from scipy.special import rel_entr

    low, high = (np.full(counts.shape[1:], end) for end in _LOG_MULTIPLIER_RANGE)
    for _ in range(_BISECTIONS + 1):
        middle = (low + high) / 2
        rates = _penalised_rates(counts, trials, np.exp(middle))
        excess = rates.sum(0) - total
        low, high = np.where(excess > 0, middle, low), np.where(excess > 0, high, middle)
    # Rounding can leave a rate at exactly 1 although a tiny share of its trials failed.
    rates = np.minimum(rates, 1 - 1e-15)
    divergence = rel_entr(counts, trials * rates) + rel_entr(np.maximum(trials - counts, 0), trials * (1 - rates))
    return np.asarray(np.maximum(2 * (divergence.sum(0) + np.exp(middle) * excess), 0))


def rates_exceed(counts: Floats, trials: Floats, total: float, level: float) -> NDArray[np.bool_]:
    """Whether the rates of each column add up to more than `total`, beyond chance.

    To subtract a rate, count its failures and add 1 to `total`. The verdict must survive taking half a success from
    any one count. Without this continuity correction, counts near 0 reject up to ten times too often.

    Args:
        counts: The successes of independent binomials, of shape (rates, tests).
        trials: Their positive numbers of trials, of the same shape.
        total: The largest sum of the rates that the hypothesis allows.
        level: The one-sided probability of a false verdict in each test, below 1/2.

    Returns:
        One verdict per test.
    """
    from scipy.special import ndtri

    threshold = ndtri(level) ** 2
    exceeds = np.ones(counts.shape[1], dtype=bool)
    for correction in np.eye(len(counts))[:, :, None] / 2:
        if exceeds.any():
            corrected = np.maximum(counts[:, exceeds] - correction, 0)
            exceeds[exceeds] = deviance(corrected, trials[:, exceeds], total) > threshold
    return exceeds
