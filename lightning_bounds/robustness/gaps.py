"""Natural and adversarial risk on two splits, and their gaps."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_bounds.classwise.counts import ClassTotals
from lightning_bounds.classwise.gaps import CONFIDENCE
from lightning_bounds.classwise.intervals import Estimate, newcombe
from lightning_bounds.robustness.attack import AttackResult


@dataclass(frozen=True)
class Risks:
    """Error rates, and validation minus training with its 95% interval. Scalars, or indexed by class with NaN gaps."""

    train: Tensor
    validation: Tensor
    gap: Estimate


@dataclass(frozen=True)
class RobustGaps:
    """Measurements. Each adversarial risk is an underestimate; their gap may err either way."""

    natural: Risks
    adversarial: Risks
    natural_by_class: Risks
    adversarial_by_class: Risks


def attack_counts(result: AttackResult, labels: Tensor) -> Tensor:
    """Per class: the examples, the errors without attack, the errors under attack, and the stalled attacks."""
    flags = torch.stack([torch.ones_like(result.is_correct), ~result.is_correct, ~result.is_robust, result.is_stalled])
    return torch.zeros(4, result.classes, dtype=torch.float64).index_add_(1, labels.cpu(), flags.cpu().double())


def _totals(examples: Tensor, errors: Tensor) -> ClassTotals:
    return ClassTotals(examples, errors, torch.zeros_like(errors), torch.zeros_like(errors))


def robust_gaps(train: Tensor, validation: Tensor, *, train_class_sizes: Tensor | None = None) -> RobustGaps:
    """From each split's `attack_counts`, with Newcombe's intervals.

    An example counts towards the adversarial risk if it is misclassified with or without attack. If `train` is a
    stratified sample, `train_class_sizes` gives the real size of each class, which weights the overall values.

    >>> train, validation = torch.tensor([[4.0, 4], [0, 0], [1, 1]]), torch.tensor([[4.0, 4], [1, 0], [3, 1]])
    >>> robust_gaps(train, validation).adversarial_by_class.gap.value.tolist()
    [0.5, 0.0]
    """
    sizes = train[0] if train_class_sizes is None else train_class_sizes.to(train)
    by_class = [(_totals(train[0], train[row]), _totals(validation[0], validation[row])) for row in (1, 2)]
    overall = [(first.pooled(sizes), second.pooled(validation[0])) for first, second in by_class]
    return RobustGaps(*(Risks(a.error_rate, b.error_rate, newcombe(a, b, CONFIDENCE)) for a, b in overall + by_class))
