"""Confidence intervals for differences between two splits."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_bounds.classwise.counts import ClassTotals


@dataclass(frozen=True)
class Estimate:
    """A value per class with its interval. NaN means that there is none."""

    value: Tensor
    low: Tensor
    high: Tensor

    def without_interval(self) -> "Estimate":
        return Estimate(self.value, *torch.full((2, *self.value.shape), math.nan).to(self.value))

    def times(self, factors: Tensor) -> "Estimate":
        """For factors of at least 0."""
        return Estimate(self.value * factors, self.low * factors, self.high * factors)

    def minus(self, other: "Estimate", *, is_independent: bool = True) -> "Estimate":
        """The margins of independent estimates add in squares (Zou and Donner's MOVER), and at worst as they are."""
        add = torch.hypot if is_independent else torch.add
        value = self.value - other.value
        below = add(self.value - self.low, other.high - other.value)
        return Estimate(value, value - below, value + add(self.high - self.value, other.value - other.low))


def wilson(totals: ClassTotals, confidence: float) -> Estimate:
    from scipy.special import ndtri

    z, rate, n = float(ndtri((1 + confidence) / 2)), totals.error_rate, totals.examples
    centre = (totals.errors + z**2 / 2) / (n + z**2)
    half_width = z * (n * (rate * (1 - rate)).clamp(min=0) + z**2 / 4).sqrt() / (n + z**2)
    return Estimate(rate, centre - half_width, centre + half_width)


def clopper_pearson(totals: ClassTotals, confidence: float) -> Estimate:
    """Exact limits. Wilson's are too narrow in the far tails that a correction for many classes reaches."""
    from scipy.special import betaincinv

    errors, correct = totals.errors.cpu().numpy(), (totals.examples - totals.errors).clamp(min=0).cpu().numpy()
    low, fewest_correct = (
        torch.as_tensor(betaincinv(own, other + 1, (1 - confidence) / 2)).nan_to_num(0.0).to(totals.errors)
        for own, other in ((errors, correct), (correct, errors))
    )
    return Estimate(totals.error_rate, low, 1 - fewest_correct)


def newcombe(train: ClassTotals, validation: ClassTotals, confidence: float) -> Estimate:
    return wilson(validation, confidence).minus(wilson(train, confidence))


def welch(train: ClassTotals, validation: ClassTotals, confidence: float) -> Estimate:
    from scipy.special import stdtrit

    sizes = torch.stack([train.examples, validation.examples])
    spreads = torch.stack([side.squared_loss - side.loss * side.mean_loss for side in (train, validation)]).clamp(min=0)
    variances = (spreads / (sizes * (sizes - 1))).masked_fill(sizes < 2, math.nan)
    freedom = variances.sum(0).square() / (variances.square() / (sizes - 1)).sum(0)
    quantile = torch.from_numpy(stdtrit(freedom.nan_to_num(1.0).cpu().numpy(), (1 + confidence) / 2)).to(sizes)
    gap = (validation.mean_loss - train.mean_loss).nan_to_num(math.nan, math.nan, math.nan)
    half_width = quantile * variances.sum(0).sqrt()
    return Estimate(gap, gap - half_width, gap + half_width)
