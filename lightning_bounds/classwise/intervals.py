"""Confidence intervals for differences between two splits."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lightning_bounds.classwise.counts import ClassTotals

MIN_EXAMPLES_FOR_LOSS_INTERVAL = 10
_MIN_EXAMPLES_FOR_WILSON = 10
_MUCH_LARGER = 5
_WIDE_GAP = 0.49
# The cross-entropy of a mistake that leaves the right class a probability of 6 in a million.
_MIN_UNSEEN_LOSS = 12.0


@dataclass(frozen=True)
class Estimate:
    """Values with the two ends of their confidence intervals, all of one shape. NaN means that there is none."""

    value: Tensor
    low: Tensor
    high: Tensor

    def without_interval(self) -> "Estimate":
        return Estimate(self.value, *torch.full((2, *self.value.shape), math.nan).to(self.value))

    def where(self, condition: Tensor, other: "Estimate") -> "Estimate":
        """These values, with this interval where `condition` holds and that of `other` elsewhere."""
        return Estimate(self.value, self.low.where(condition, other.low), self.high.where(condition, other.high))

    def minus(self, other: "Estimate") -> "Estimate":
        """The difference of two independent estimates, whose margins add in squares (Zou and Donner's MOVER)."""
        value = self.value - other.value
        below = torch.hypot(self.value - self.low, other.high - other.value)
        above = torch.hypot(self.high - self.value, other.value - other.low)
        return Estimate(value, value - below, value + above)


def wilson(totals: ClassTotals, confidence: float) -> Estimate:
    """The error rates with Wilson's score interval."""
    from scipy.special import ndtri

    z, rate, n = float(ndtri((1 + confidence) / 2)), totals.error_rate, totals.examples
    centre = (totals.errors + z**2 / 2) / (n + z**2)
    half_width = z * (n * (rate * (1 - rate)).clamp(min=0) + z**2 / 4).sqrt() / (n + z**2)
    return Estimate(rate, centre - half_width, centre + half_width)


def clopper_pearson(totals: ClassTotals, confidence: float) -> Estimate:
    """The error rates with Clopper and Pearson's exact interval."""
    from scipy.special import betaincinv

    # Many classes have the same counts, and the quantiles are slow. A complex number holds each pair for `unique`.
    errors, correct = totals.errors.cpu().numpy(), (totals.examples - totals.errors).clamp(min=0).cpu().numpy()
    pairs, places = np.unique(errors + 1j * correct, return_inverse=True)
    low, fewest_correct = (
        torch.as_tensor(betaincinv(own, other + 1, (1 - confidence) / 2)[places]).nan_to_num(0.0).to(totals.errors)
        for own, other in ((pairs.real, pairs.imag), (pairs.imag, pairs.real))
    )
    return Estimate(totals.error_rate, low.view_as(totals.errors), 1 - fewest_correct.view_as(totals.errors))


def newcombe(train: ClassTotals, validation: ClassTotals, confidence: float) -> Estimate:
    """Validation minus training error with Newcombe's interval, widened with exact limits where it covers too rarely.

    Wilson's limits, which it joins, lie too close to a count of a few errors or a few right answers. That shows where
    the other split adds little margin of its own. So Clopper and Pearson's limits replace them where a split has fewer
    than 10 examples, and at the outer end of a gap of about 50 points or more. Beside a split that is five
    times larger, each margin is at least the exact margin of the smaller split alone.

    Args:
        train: The totals on training data.
        validation: The totals on validation data, of the same shape.
        confidence: The level of the interval, such as 0.95.

    Returns:
        The gaps and their intervals, which are NaN where a split has no examples.
    """
    seen, unseen = clopper_pearson(train, confidence), clopper_pearson(validation, confidence)
    exact, gap = unseen.minus(seen), wilson(validation, confidence).minus(wilson(train, confidence))
    seen, unseen = (
        limits.where(other.examples >= _MUCH_LARGER * own.examples, Estimate(*[limits.value] * 3))
        for limits, own, other in ((seen, train, validation), (unseen, validation, train))
    )
    alone = unseen.minus(seen)
    low = torch.minimum(gap.low, exact.low.where(gap.value < -_WIDE_GAP, alone.low))
    high = torch.maximum(gap.high, exact.high.where(gap.value > _WIDE_GAP, alone.high))
    # Effective sizes are rounded, since 10 equally weighted examples may come out as 9.999.
    is_small = torch.minimum(train.examples, validation.examples).round() < _MIN_EXAMPLES_FOR_WILSON
    return exact.where(is_small, Estimate(gap.value, low, high))


def _unseen_loss(totals: ClassTotals) -> Tensor:
    """How large a loss the sample may have missed: twice the loss-weighted mean loss, of the class or of all classes.

    For losses with an exponential tail, that is four times the tail's mean.
    """
    loss, squared = (sums.where(totals.squared_loss.isfinite(), 0.0) for sums in (totals.loss, totals.squared_loss))
    own, shared = squared / loss, squared.sum(-1, keepdim=True) / loss.sum(-1, keepdim=True)
    return (2 * torch.maximum(own.nan_to_num(0.0), shared.nan_to_num(0.0))).clamp(min=_MIN_UNSEEN_LOSS)


def _mean_loss_quantile(totals: ClassTotals, extra_loss: Tensor | float, probability: float) -> Tensor:
    """A quantile of the Bayesian bootstrap's mean loss with one more example, from the gamma law of equal moments."""
    from scipy.special import gammaincinv

    examples = totals.examples + 1
    mean = (totals.loss + extra_loss) / examples
    variance = ((totals.squared_loss + extra_loss**2) / examples - mean**2) / (examples + 1)
    shape = mean**2 / variance
    quantile = torch.as_tensor(gammaincinv(shape.cpu().numpy(), probability)).to(mean) * mean / shape
    return torch.where(variance <= 0, mean, quantile)


def loss_gap(train: ClassTotals, validation: ClassTotals, confidence: float) -> Estimate:
    """Validation minus training cross-entropy, with an interval that allows for rare, confident mistakes.

    A few large losses make up most of a mean cross-entropy. A sample that lacks them has both a low mean and a low
    variance, so Student's and Welch's intervals miss. Here each split's upper limit is computed as if it had one more
    example with a large loss, and its lower limit as if it had one more with no loss. On losses of 0 or 1 that
    construction gives Clopper and Pearson's limits. The large loss is at least 12, and grows with the losses seen.
    No interval holds for every unbounded loss: this one fails if the mean is due to far larger losses than that.

    Whether an interval is given depends on the sizes alone. A rule that looked at the losses or errors would select
    the samples that overestimate them.

    Args:
        train: The totals on training data, with the classes or groups along the last axis.
        validation: The totals on validation data, of the same shape.
        confidence: The level of the interval, such as 0.95.

    Returns:
        The gaps, which are NaN where a loss is not finite. The interval is also NaN where a split has fewer than 10
        examples.
    """
    unseen_loss, tail = torch.maximum(_unseen_loss(train), _unseen_loss(validation)), (1 - confidence) / 2
    seen, unseen = (
        Estimate(
            side.mean_loss.nan_to_num(math.nan, math.nan, math.nan),
            _mean_loss_quantile(side, 0.0, tail),
            _mean_loss_quantile(side, unseen_loss, 1 - tail),
        )
        for side in (train, validation)
    )
    gap = unseen.minus(seen)
    # Effective sizes are rounded, since 10 equally weighted examples may come out as 9.999.
    has_enough = torch.minimum(train.examples, validation.examples).round() >= MIN_EXAMPLES_FOR_LOSS_INTERVAL
    return gap.where(has_enough, gap.without_interval())
