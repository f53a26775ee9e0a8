"""Which classes have a gap that differs from the overall one by more than chance allows among so many."""

from torch import Tensor

from lightning_bounds.classwise.counts import ClassTotals
from lightning_bounds.classwise.intervals import Estimate, clopper_pearson


def _excess_error(totals: ClassTotals, sizes: Tensor, confidence: float, share_examples: bool) -> Estimate:
    """Each class's error minus the overall one, which is its difference from the rest times the rest's share."""
    rest = totals.pooled(sizes, leave_out_each=True)
    rest = rest.at_most(totals.examples.max()) if share_examples else rest
    excess = clopper_pearson(totals, confidence).minus(
        clopper_pearson(rest, confidence), is_independent=not share_examples
    )
    return excess.times(1 - sizes / sizes.sum())


def outlying_classes(
    train: ClassTotals, validation: ClassTotals, confidence: float, *, share_examples: bool = False
) -> Tensor:
    """Per class, 1 if its error gap is above the overall gap, -1 if it is below, and 0 if the data cannot tell.

    Where all gaps are equal, any class at all is named with probability below `1 - confidence` (Bonferroni). Both
    splits are weighted with the class frequencies of validation, so that other ones in training do not pass for a
    gap. Only classes with examples in both take part. `share_examples` is for several labels on the same examples.
    """
    has_gap = (train.examples > 0) & (validation.examples > 0)
    each = 1 - (1 - confidence) / max(1, int(has_gap.sum()))
    on_validation, on_train = (
        _excess_error(totals, validation.examples * has_gap, each, share_examples) for totals in (validation, train)
    )
    difference = on_validation.minus(on_train)
    return (difference.low > 0).long() - (difference.high < 0).long()
