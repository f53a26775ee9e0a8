"""Validation minus training, class by class, with confidence intervals."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_bounds.classwise.counts import ClassCounts, ClassTotals
from lightning_bounds.errors import CannotMeasureError

CONFIDENCE = 0.95


@dataclass(frozen=True)
class Estimate:
    """A value per class with its interval. NaN means that there is none."""

    value: Tensor
    low: Tensor
    high: Tensor


@dataclass(frozen=True)
class ClassGaps:
    """The generalization gap of each class. Measurements; an interval holds for its class, not for all at once."""

    error: Estimate
    loss: Estimate
    worst: float
    mean: float
    overall: float
    train: ClassTotals
    validation: ClassTotals


def _wilson(totals: ClassTotals, z: float) -> tuple[Tensor, Tensor]:
    rate, n = totals.error_rate, totals.examples
    centre = (totals.errors + z**2 / 2) / (n + z**2)
    half_width = z * (n * rate * (1 - rate) + z**2 / 4).sqrt() / (n + z**2)
    return centre - half_width, centre + half_width


def _newcombe(train: ClassTotals, validation: ClassTotals, confidence: float) -> Estimate:
    from scipy.special import ndtri

    z = float(ndtri((1 + confidence) / 2))
    (train_low, train_high), (val_low, val_high) = _wilson(train, z), _wilson(validation, z)
    gap = validation.error_rate - train.error_rate
    below = torch.hypot(validation.error_rate - val_low, train_high - train.error_rate)
    above = torch.hypot(val_high - validation.error_rate, train.error_rate - train_low)
    return Estimate(gap, gap - below, gap + above)


def _welch(train: ClassTotals, validation: ClassTotals, confidence: float) -> Estimate:
    from scipy.special import stdtrit

    sizes = torch.stack([train.examples, validation.examples])
    spreads = torch.stack([side.squared_loss - side.loss * side.mean_loss for side in (train, validation)]).clamp(min=0)
    variances = (spreads / (sizes * (sizes - 1))).masked_fill(sizes < 2, math.nan)
    freedom = variances.sum(0).square() / (variances.square() / (sizes - 1)).sum(0)
    quantile = torch.from_numpy(stdtrit(freedom.nan_to_num(1.0).cpu().numpy(), (1 + confidence) / 2)).to(sizes)
    gap = (validation.mean_loss - train.mean_loss).nan_to_num(math.nan, math.nan, math.nan)
    half_width = quantile * variances.sum(0).sqrt()
    return Estimate(gap, gap - half_width, gap + half_width)


def class_gaps(
    train: ClassCounts | ClassTotals,
    validation: ClassCounts | ClassTotals,
    *,
    train_class_sizes: Tensor | None = None,
    confidence: float = CONFIDENCE,
) -> ClassGaps:
    """Error gaps with Newcombe's interval and cross-entropy gaps with Welch's, for the same weights on both splits.

    If `train` is a stratified sample, `train_class_sizes` gives the real size of each class, which weights the
    overall gap. A class that is missing from either split has NaN and is left out of `worst` and `mean`.

    >>> train, validation = ClassCounts(2), ClassCounts(2)
    >>> train.update(torch.tensor([-1.0, 1.0]), torch.tensor([0, 1]))
    >>> validation.update(torch.tensor([-1.0, 1.0, -1.0]), torch.tensor([0, 1, 1]))
    >>> class_gaps(train, validation).error.value.tolist()
    [0.0, 0.5]
    """
    if not 0 < confidence < 1:
        raise ValueError(f"`confidence` must lie between 0 and 1, such as 0.95; got {confidence!r}.")
    train = train.totals() if isinstance(train, ClassCounts) else train
    validation = validation.totals() if isinstance(validation, ClassCounts) else validation
    error = _newcombe(train, validation, confidence)
    defined = error.value[~error.value.isnan()]
    if len(defined) == 0:
        raise CannotMeasureError("No class has examples in both the training and the validation split.")
    sizes = (train.examples if train_class_sizes is None else train_class_sizes.to(train.examples)) * (
        train.examples > 0
    )
    train_error = (train.error_rate.nan_to_num(0.0) * sizes).sum() / sizes.sum()
    overall = validation.errors.sum() / validation.examples.sum() - train_error
    loss = _welch(train, validation, confidence)
    return ClassGaps(error, loss, float(defined.max()), float(defined.mean()), float(overall), train, validation)
