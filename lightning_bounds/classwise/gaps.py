"""Validation minus training, by class, group and sub-task, with confidence intervals."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lightning_bounds.arguments import checked_number, plain_values
from lightning_bounds.classwise.counts import ClassCounts, ClassTotals
from lightning_bounds.classwise.intervals import Estimate, loss_gap, newcombe
from lightning_bounds.classwise.outliers import outlying_classes
from lightning_bounds.classwise.tally import Group, OutcomeCounts
from lightning_bounds.errors import CannotMeasureError, ConfigurationError

CONFIDENCE = 0.95


@dataclass(frozen=True)
class GroupGaps:
    """The error and loss gap of each group in `names`."""

    names: list[Group]
    error: Estimate
    loss: Estimate


@dataclass(frozen=True)
class SubtaskGap:
    """The classes' error gaps under given weights. `to_training` compares with the whole training error instead."""

    error: Estimate
    to_training: float


@dataclass(frozen=True)
class ClassGaps:
    """The generalization gap of each class. Measurements; an interval holds for its class, not for all at once.

    Every gap is positive where validation is worse, so `recall` and `specificity` are training minus validation.
    `reweighted` is the overall gap with the class frequencies of validation on both splits.
    `outliers` is 1 or -1 where a class's error gap is above or below the typical class's, corrected for the
    number of classes, and 0 elsewhere. `specificity` and `groups` need `OutcomeCounts`.
    """

    error: Estimate
    loss: Estimate
    worst: float
    mean: float
    overall: float
    train: ClassTotals
    validation: ClassTotals
    recall: Estimate
    outliers: Tensor
    reweighted: float
    specificity: Estimate | None = None
    groups: GroupGaps | None = None
    subtask: SubtaskGap | None = None


def normalised_weights(weights: Sequence[float] | Tensor, classes: int) -> Tensor:
    weights = weights if isinstance(weights, Tensor) else plain_values(weights)
    try:
        given = torch.as_tensor(weights.cpu() if isinstance(weights, Tensor) else weights, dtype=torch.float64)
    except (TypeError, ValueError) as error:
        raise ConfigurationError(f"`subtask_weights` must be numbers, got {weights!r:.80}.") from error
    if given.shape != (classes,) or not bool((given >= 0).all()) or not 0 < given.sum() < math.inf:
        raise ConfigurationError(
            f"`subtask_weights` must give each of the {classes} classes a weight of at least 0, and one of them more; "
            f"got {weights!r:.80}."
        )
    return given / given.sum()


def _weighted_pool(weights: Tensor, totals: ClassTotals, is_multilabel: bool) -> ClassTotals:
    """The classes pooled with these weights. The pool is empty if a class with a positive weight has no examples."""
    pooled = totals.pooled(weights)
    if bool((totals.examples[weights > 0] == 0).any()):
        return pooled.at_most(weights.new_zeros(()))
    return pooled.at_most(totals.examples.max()) if is_multilabel else pooled


def class_gaps(
    train: ClassCounts | ClassTotals | OutcomeCounts,
    validation: ClassCounts | ClassTotals | OutcomeCounts,
    *,
    train_class_sizes: Sequence[float] | Tensor | None = None,
    subtask_weights: Sequence[float] | Tensor | None = None,
    confidence: float = CONFIDENCE,
) -> ClassGaps:
    """Each class's generalization gap, validation minus training, in error and in cross-entropy. Measurements.

    Errors get Newcombe's interval. Losses get one that allows for rare, confident mistakes, if both splits have at
    least 10 examples. Pixels are not independent, so they get no intervals or outliers.

    Args:
        train, validation: The counts of the same weights on the two splits.
        train_class_sizes: The real size of each class, if `train` is a stratified sample. It weights all pooled values.
        subtask_weights: One weight per class, to also get the gap of a task with those class shares.
        confidence: The level of the intervals.
    Returns: The gaps. A class that is missing from either split has NaN, and is left out of `worst` and `mean`.

    >>> train, validation = ClassCounts(2), ClassCounts(2)
    >>> train.update(torch.tensor([-1.0, 1.0]), torch.tensor([0, 1]))
    >>> validation.update(torch.tensor([-1.0, 1.0, -1.0]), torch.tensor([0, 1, 1]))
    >>> class_gaps(train, validation).error.value.tolist()
    [0.0, 0.5]
    """
    confidence = checked_number("confidence", confidence, above=0, below=1, example="0.95")
    tallies = [side for side in (train, validation) if isinstance(side, OutcomeCounts)]
    are_independent = all(side.are_independent for side in tallies)
    is_multilabel = any(side.is_multilabel for side in tallies)
    seen, unseen = (side if isinstance(side, ClassTotals) else side.totals() for side in (train, validation))
    if len(seen.examples) != len(unseen.examples):
        raise CannotMeasureError(f"The splits have scores for {len(seen.examples)} and {len(unseen.examples)} classes.")

    def compared(first: ClassTotals, second: ClassTotals, *, by_loss: bool = False) -> Estimate:
        estimate = (loss_gap if by_loss else newcombe)(first, second, confidence)
        return estimate if are_independent else estimate.without_interval()

    error = compared(seen, unseen)
    defined = error.value[~error.value.isnan()]
    if len(defined) == 0:
        raise CannotMeasureError("No class has examples in both the training and the validation split.")
    sizes = seen.examples if train_class_sizes is None else seen.examples.new_tensor(plain_values(train_class_sizes))
    sizes = sizes * (seen.examples > 0)
    train_error = (seen.error_rate.nan_to_num(0.0) * sizes).sum() / sizes.sum()
    overall = float(unseen.errors.sum() / unseen.examples.sum() - train_error)
    outliers = outlying_classes(seen, unseen, confidence, share_examples=is_multilabel) * are_independent
    loss, worst, mean = compared(seen, unseen, by_loss=True), float(defined.max()), float(defined.mean())
    reweighted = float((error.value * unseen.examples).nansum() / unseen.examples[~error.value.isnan()].sum())
    gaps = ClassGaps(error, loss, worst, mean, overall, seen, unseen, error, outliers, reweighted)
    if subtask_weights is not None:
        weights = normalised_weights(subtask_weights, len(sizes)).to(sizes)
        subtask = compared(*(_weighted_pool(weights, side, is_multilabel) for side in (seen, unseen)))
        to_training = (unseen.error_rate * weights)[weights > 0].sum() - train_error
        gaps = replace(gaps, subtask=SubtaskGap(subtask, float(to_training)))
    if isinstance(train, OutcomeCounts) and isinstance(validation, OutcomeCounts):
        recall = compared(train.positives(), validation.positives()) if is_multilabel else error
        gaps = replace(gaps, recall=recall, specificity=compared(train.negatives(sizes), validation.negatives()))
        found = {name for name in (*train.groups, *validation.groups) if name is not None}
        if names := sorted(found, key=lambda name: (isinstance(name, str), name)):
            sides = train.by_group(names, sizes), validation.by_group(names)
            gaps = replace(gaps, groups=GroupGaps(names, compared(*sides), compared(*sides, by_loss=True)))
    return gaps
