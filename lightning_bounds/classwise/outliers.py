"""Which classes have a gap that differs from the overall one by more than chance allows among so many."""

import torch
from torch import Tensor

from lightning_bounds.classwise.counts import ClassTotals
from lightning_bounds.classwise.intervals import Estimate, clopper_pearson


def _excess_error(totals: ClassTotals, sizes: Tensor, confidence: float, share_examples: bool) -> Estimate:
    """Each class's error minus the overall one, which is its difference from the rest times the rest's share."""
    weights = sizes / totals.examples.clamp(min=1)
    own = torch.stack([weights * totals.examples, weights * totals.errors, weights.square() * totals.examples])
    size, errors, squares = own.sum(1, keepdim=True) - own
    if share_examples:
        squares = size.square() / totals.examples.max()
    rest = ClassTotals.effective(torch.stack([size, errors, size, size]), squares)
    excess = clopper_pearson(totals, confidence).minus(
        clopper_pearson(rest, confidence), is_independent=not share_examples
    )
    return excess.times(size / sizes.sum())


def outlying_classes(
    train: ClassTotals, validation: ClassTotals, train_sizes: Tensor, confidence: float, *, share_examples: bool = False
) -> Tensor:
    """Per class, 1 if its error gap is above the overall gap, -1 if it is below, and 0 if the data cannot tell.

    Where all gaps are equal, any class at all is named with probability below `1 - confidence` (Bonferroni). Only
    classes with examples in both splits take part. `share_examples` is for several labels on the same examples.
    """
    has_gap = (train.examples > 0) & (validation.examples > 0)
    each = 1 - (1 - confidence) / max(1, int(has_gap.sum()))
    on_validation, on_train = (
        _excess_error(totals, sizes * has_gap, each, share_examples)
        for totals, sizes in ((validation, validation.examples), (train, train_sizes))
    )
    difference = on_validation.minus(on_train)
    return (difference.low > 0).long() - (difference.high < 0).long()
