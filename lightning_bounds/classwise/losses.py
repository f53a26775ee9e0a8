"""The gap in a loss of any scale, such as a squared error, with an interval that allows for heavy tails."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy

from lightning_bounds.classwise.likelihood_ratio import Floats
from lightning_bounds.classwise.tally import Group

MIN_EXAMPLES = 30
_KEPT_LARGEST = 101
# Losses with a tail index of 1 have no mean, and just above it no sample shows the mean.
_LOWEST_TAIL_INDEX = 1.0
# How many times larger than any loss seen the one is that a sample may have missed, if the tail index is 2.
_UNSEEN = 10.0


@dataclass(frozen=True)
class LossTotals:
    """All that an interval needs of a sample of losses. `largest` are in rising order. Two can be added with `+`."""

    examples: int
    mean: float
    squared_deviations: float
    smallest: float
    largest: tuple[float, ...]

    @classmethod
    def of(cls, losses: Floats) -> "LossTotals":
        ordered = np.sort(losses.astype(np.float64))
        with np.errstate(invalid="ignore"):
            mean, deviations = float(ordered.mean()), float(ordered.var() * len(ordered))
        return cls(len(ordered), mean, deviations, float(ordered[0]), tuple(ordered[-_KEPT_LARGEST:].tolist()))

    def __add__(self, other: "LossTotals") -> "LossTotals":
        examples, step = self.examples + other.examples, other.mean - self.mean
        between = step * step * self.examples * other.examples / examples
        return LossTotals(
            examples,
            self.mean + step * other.examples / examples,
            self.squared_deviations + other.squared_deviations + between,
            min(self.smallest, other.smallest),
            tuple(sorted(self.largest + other.largest)[-_KEPT_LARGEST:]),
        )

    @property
    def floor(self) -> float:
        """The lowest loss to expect: 0, unless the loss can be negative, as a log-likelihood can."""
        return min(0.0, self.smallest)

    @property
    def tail_index(self) -> float:
        """Hill's estimate of the power by which the chance of a larger loss falls, from the √n largest."""
        tail = np.array(self.largest[-1 - math.isqrt(self.examples) :]) - self.floor
        if tail[0] == 0:
            return math.inf if tail[-1] == 0 else 0.0
        return 1 / excess if (excess := float(np.log(tail[1:] / tail[0]).mean())) > 0 else math.inf


class GroupedLosses:
    """The totals of all examples, under None, and of each group. Two can be added with `+`."""

    def __init__(self) -> None:
        self.by_group: dict[Group | None, LossTotals] = {}

    def add(self, losses: Floats, groups: Sequence[Group] = ()) -> None:
        rows: dict[Group | None, list[int]] = {}
        for row, group in enumerate(groups):
            rows.setdefault(group, []).append(row)
        for name, chosen in {None: losses, **{group: losses[own] for group, own in rows.items()}}.items():
            if len(chosen):
                self._include(name, LossTotals.of(chosen))

    def _include(self, group: Group | None, totals: LossTotals) -> None:
        self.by_group[group] = self.by_group[group] + totals if group in self.by_group else totals

    def __add__(self, other: "GroupedLosses") -> "GroupedLosses":
        total = GroupedLosses()
        for group, totals in (*self.by_group.items(), *other.by_group.items()):
            total._include(group, totals)
        return total

    def equals(self, other: "GroupedLosses") -> bool:
        """Whether both saw the same losses, in any order."""
        mine, theirs = (side.by_group.get(None, LossTotals(0, 0.0, 0.0, 0.0, ())) for side in (self, other))
        return mine.examples == theirs.examples and np.allclose(mine.largest, theirs.largest, rtol=1e-4, atol=0)


def _mean_quantile(totals: LossTotals, extra_loss: float, probability: float) -> float:
    """A quantile of the Bayesian bootstrap's mean with one more example, from the gamma law of equal moments."""
    both = totals + LossTotals(1, extra_loss, 0.0, extra_loss, ())
    excess, variance = both.mean - both.floor, both.squared_deviations / (both.examples * (both.examples + 1))
    if variance <= 0 or excess <= 0:
        return both.mean
    shape = excess * excess / variance
    return both.floor + float(scipy.special.gammaincinv(shape, probability)) * excess / shape


def _margins(totals: LossTotals, confidence: float) -> tuple[float, float]:
    unseen = totals.floor + (totals.largest[-1] - totals.floor) * _UNSEEN ** (2 / totals.tail_index)
    tail = (1 - confidence) / 2
    low, high = _mean_quantile(totals, totals.floor, tail), _mean_quantile(totals, unseen, 1 - tail)
    return totals.mean - low, high - totals.mean


def gap_interval(train: LossTotals, held_out: LossTotals, confidence: float = 0.95) -> tuple[float, float] | None:
    """An interval for the held-out minus the training mean loss. A measurement.

    A sample that lacks the rare large losses has both a low mean and a low variance, so Welch's interval misses. Here
    each split's upper limit is computed as if it had one more example, whose loss exceeds all those seen by a factor
    that grows with the weight of their tail. No interval holds for every unbounded loss (Bahadur and Savage 1956):
    this one fails if the mean is due to a kind of outlier of which the sample holds none.

    Args:
        train: The totals on training data.
        held_out: The totals on held-out data.
        confidence: The level of the interval.

    Returns:
        Its two ends. None with fewer than 30 examples in a split, or a tail so heavy that there may be no mean.
    """
    for totals in (train, held_out):
        is_usable = totals.examples >= MIN_EXAMPLES and math.isfinite(totals.squared_deviations)
        if not is_usable or totals.tail_index < _LOWEST_TAIL_INDEX:
            return None
    (train_below, train_above), (below, above) = _margins(train, confidence), _margins(held_out, confidence)
    gap = held_out.mean - train.mean
    return gap - math.hypot(below, train_above), gap + math.hypot(above, train_below)
