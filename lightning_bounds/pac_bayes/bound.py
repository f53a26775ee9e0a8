"""From a network's counted errors to an upper bound on its true error: the PAC-Bayes inequality, and the exact tail."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

_ROUNDING = 1e-12
_LEAST_LOG_DELTA = -400.0


def _least_excluded(
    is_excluded: Callable[[NDArray[np.float64]], NDArray[np.bool_]], low: NDArray[np.float64]
) -> NDArray[np.float64]:
    """By bisection, the least error rate above `low` that the evidence excludes, or 1."""
    high = np.ones_like(low)
    for _ in range(50):
        middle = (low + high) / 2
        is_above = is_excluded(middle)
        low, high = np.where(is_above, low, middle), np.where(is_above, middle, high)
    return high


def inverse_kl(error: ArrayLike, limit: ArrayLike) -> NDArray[np.float64]:
    """The largest p with kl(error || p) <= limit, rounded up. kl is the divergence between two Bernoulli laws.

    >>> round(float(inverse_kl(0.0, np.log(2))), 9)
    0.5
    """
    from scipy.special import rel_entr

    error, limit = np.broadcast_arrays(np.asarray(error, np.float64), np.asarray(limit, np.float64))
    # A limit that is NaN excludes nothing.
    return _least_excluded(lambda p: rel_entr(error, p) + rel_entr(1 - error, 1 - p) > limit + _ROUNDING, error)


def error_upper(
    errors: ArrayLike, examples: ArrayLike, log_ratio: float, delta: float, *, dropped: ArrayLike = 0
) -> NDArray[np.float64]:
    """A bound on the true error of one drawn network w, which fails with probability at most `delta`:

        kl(errors / n || true error) <= max(0, log_ratio + ln(2 sqrt(n) / delta)) / n

    `log_ratio` is ln(posterior density / prior density) at w. The n examples are independent draws, and the prior
    does not depend on them. The bound also holds if any of `dropped` further, rightly classified examples were such
    draws too. Without examples it is 1.

    >>> round(float(error_upper(100, 1000, 0.0, 0.05)), 4)
    0.1396
    """
    count = np.maximum(np.asarray(examples, np.float64), 1)
    nats = np.maximum(log_ratio + np.log(2 * np.sqrt(count + np.asarray(dropped)) / delta), 0)
    return np.where(np.asarray(examples) > 0, inverse_kl(np.asarray(errors) / count, nats / count), 1.0)


def binomial_upper(errors: ArrayLike, examples: ArrayLike, log_delta: float) -> NDArray[np.float64]:
    """The Clopper-Pearson bound on the true error of a fixed network, rounded up. It fails with probability delta.

    It is the error rate at which so few errors in n independent examples have the probability delta, and 1 if all are
    errors. It also holds if rightly classified examples were left out, or wrong ones added. `log_delta` is ln(delta).

    >>> round(float(binomial_upper(410, 5000, math.log(0.05))), 4)
    0.0887
    """
    from scipy.special import betainc, betaincinv

    wrong, count = np.broadcast_arrays(np.asarray(errors, np.float64), np.asarray(examples, np.float64))
    size, right, delta = np.maximum(count, 1), np.maximum(count - wrong, 1), math.exp(log_delta) * (1 - 1e-8)
    if log_delta < _LEAST_LOG_DELTA:  # The tail would underflow. Chernoff's bound on it is then barely larger.
        return np.where(count > wrong, inverse_kl(wrong / size, -log_delta / size), 1.0)

    def is_excluded(rate: NDArray[np.float64]) -> NDArray[np.bool_]:
        return np.asarray(betainc(right, wrong + 1, 1 - rate) <= delta)

    upper = np.minimum(1 - betaincinv(right, wrong + 1, delta) + _ROUNDING, 1)
    if not (is_excluded(upper) & ~is_excluded(upper - 2 * _ROUNDING)).all():  # Older SciPy inverts far tails badly.
        upper = np.minimum(_least_excluded(is_excluded, np.zeros_like(size)) + _ROUNDING, 1)
    return np.where(count > wrong, upper, 1.0)


@dataclass(frozen=True)
class ErrorCounts:
    """Per class: the errors, the examples that count, and the repeated examples that were left out."""

    errors: Tensor
    examples: Tensor
    dropped: Tensor

    @classmethod
    def of(cls, is_wrong: Tensor, labels: Tensor, classes: int, *, is_repeat: Tensor | None = None) -> "ErrorCounts":
        """A repeat may be a copy, which must not count, or a coincidence, which must. So it counts only if wrong."""
        is_dropped = torch.zeros_like(is_wrong) if is_repeat is None else is_repeat & ~is_wrong
        return cls(*(labels[chosen].bincount(minlength=classes) for chosen in (is_wrong, ~is_dropped, is_dropped)))

    @property
    def total(self) -> int:
        return int(self.examples.sum())

    def overall_upper(self, log_ratio: float, delta: float) -> float:
        return float(error_upper(int(self.errors.sum()), self.total, log_ratio, delta, dropped=int(self.dropped.sum())))

    def class_upper(self, log_ratio: float, delta: float) -> Tensor:
        """All classes' bounds hold together with probability 1 - delta."""
        errors, examples, dropped = self.errors.numpy(), self.examples.numpy(), self.dropped.numpy()
        return torch.from_numpy(error_upper(errors, examples, log_ratio, delta / len(errors), dropped=dropped))

    def exact_overall_upper(self, log_delta: float) -> float:
        """For a network that was fixed before the examples were drawn."""
        return float(binomial_upper(int(self.errors.sum()), self.total, log_delta))

    def exact_class_upper(self, log_delta: float) -> Tensor:
        """Likewise. All classes' bounds hold together, except with probability exp(`log_delta`)."""
        each = log_delta - math.log(len(self.errors))
        return torch.from_numpy(binomial_upper(self.errors.numpy(), self.examples.numpy(), each))
