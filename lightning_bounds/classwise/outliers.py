"""Which classes have an error gap that differs from the typical class's by more than chance allows among so many."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lightning_bounds.classwise.counts import ClassTotals
from lightning_bounds.classwise.likelihood_ratio import Floats, rates_exceed

Mask = NDArray[np.bool_]

_SUSPECT_STANDARD_ERRORS = 2.0
_MAX_DOUBTED_CLASSES = 3
_MAX_ROUNDS = 10


@dataclass(frozen=True)
class _Splits:
    """The counts of two splits, of shape (2, ..., classes). A gap is the second's error rate minus the first's."""

    examples: Floats
    errors: Floats
    share_examples: bool

    def swapped(self) -> "_Splits":
        return replace(self, examples=self.examples[::-1], errors=self.errors[::-1])

    @property
    def gaps(self) -> Floats:
        return np.asarray(self.errors[1] / self.examples[1] - self.errors[0] / self.examples[0])

    @property
    def standard_errors(self) -> Floats:
        """Agresti and Caffo's, which are not 0 for a class without errors."""
        rates = (self.errors + 1) / (self.examples + 2)
        return np.asarray(np.sqrt((rates * (1 - rates) / self.examples).sum(0)))

    @property
    def weights(self) -> Floats:
        """Each class's say in a pooled gap: Mantel and Haenszel's weight, capped at its upper quartile."""
        precisions = 1 / (1 / self.examples).sum(0)
        return np.asarray(np.minimum(precisions, np.quantile(precisions, 0.75, -1, method="lower", keepdims=True)))


def _median_gap(gaps: Floats) -> Floats:
    """The middle gap along the last axis. Of two middle ones, it is that nearer to 0."""
    ordered, classes = np.sort(gaps), gaps.shape[-1]
    lower, upper = ordered[..., (classes - 1) // 2, None], ordered[..., classes // 2, None]
    return np.where(abs(lower) <= abs(upper), lower, upper)


def _pooled_others(splits: _Splits, pool: Mask, tested: Mask) -> tuple[Floats, Floats]:
    """For each tested class, the error rates of the other classes in `pool`, and the effective numbers of examples.

    The weights are the same on both splits, so other class frequencies in training do not pass for a gap.
    """
    weights, rates = splits.weights * pool, splits.errors / splits.examples

    def summed(values: Floats) -> Floats:
        return np.asarray(np.maximum(values.sum(-1, keepdims=True) - values, 0)[..., tested])

    total = summed(weights)
    rate = np.minimum(summed(weights * rates) / total, 1)
    if splits.share_examples:  # At worst all labels err on the same examples, and their standard errors add.
        return rate, (total / summed(weights / np.sqrt(splits.examples))) ** 2
    # Kish's effective size, or less where the errors vary most in the classes whose examples weigh most.
    squares = weights**2 / splits.examples
    observed = summed(squares * rates * (1 - rates)) / np.maximum(rate * (1 - rate), 1e-9)
    return rate, total**2 / np.maximum(summed(squares), observed)


def _exceed_pool(splits: _Splits, pool: Mask, tested: Mask, level: float) -> Mask:
    """Those of the tested classes whose gap is above that of the other classes in `pool`, at this one-sided level."""
    tested = tested & (pool.sum(-1, keepdims=True) > pool)
    rate, examples = (splits.errors / splits.examples)[:, tested], splits.examples[:, tested]
    pool_rate, pool_examples = _pooled_others(splits, pool, tested)
    if splits.share_examples:
        # The variance of a difference is largest if the label errs only on examples where the others do not.
        both_wrong, both_right = rate * pool_rate, (1 - rate) * (1 - pool_rate)
        correlation = np.sqrt(np.minimum(both_wrong, both_right) / np.maximum(both_wrong, both_right).clip(1e-300))
        examples, pool_examples = examples / (1 + correlation), pool_examples / (1 + correlation)
    rates = np.stack([1 - rate[0], rate[1], pool_rate[0], 1 - pool_rate[1]])
    trials = np.concatenate([examples, pool_examples])
    exceeds = np.zeros(tested.shape, dtype=bool)
    exceeds[tested] = rates_exceed(rates * trials, trials, 2, level)
    return exceeds


def _without_strongest_witnesses(splits: _Splits, pool: Mask, accused: Mask) -> Mask:
    """`pool` without the few classes, always a minority, that pull its gap furthest below those of `accused`."""
    gaps, count = splits.gaps, min(_MAX_DOUBTED_CLASSES, (pool.shape[-1] - 1) // 2)
    accused_gap = (gaps * accused).sum(-1, keepdims=True) / np.maximum(accused.sum(-1, keepdims=True), 1)
    pull = np.where(pool & ~accused, splits.weights * (accused_gap - gaps), -np.inf)
    remaining = pool.copy()
    np.put_along_axis(remaining, np.argpartition(-pull, count)[..., :count], False, -1)
    return remaining


def _above_typical(splits: _Splits, level: float) -> Mask:
    """The classes whose gap is above the typical one, at this one-sided level for all classes together."""
    excess = splits.gaps - _median_gap(splits.gaps)
    classes = excess.shape[-1]
    comparisons = classes if classes > 2 else 1
    # Leaving out low classes can only make the test more cautious, so a suspicion is enough. High ones need a verdict.
    is_not_low = excess >= -_SUSPECT_STANDARD_ERRORS * splits.standard_errors
    named, tested = np.zeros(excess.shape, dtype=bool), excess > 0
    for _ in range(_MAX_ROUNDS):
        found = _exceed_pool(splits, is_not_low & ~named, tested, level / comparisons)
        if found.any():
            found = _exceed_pool(splits, _without_strongest_witnesses(splits, ~named, found), found, level)
        if not found.any():
            break
        named |= found
        tested &= ~named & found.any(-1, keepdims=True)
    return named


def outlier_signs(examples: Floats, errors: Floats, confidence: float, *, share_examples: bool = False) -> Floats:
    """`outlying_classes` for counts of shape (2, ..., classes), training first, in which every class has examples."""
    splits, level = _Splits(examples, errors, share_examples), (1 - confidence) / 2
    return _above_typical(splits, level).astype(np.float64) - _above_typical(splits.swapped(), level)


def outlying_classes(
    train: ClassTotals, validation: ClassTotals, confidence: float, *, share_examples: bool = False
) -> Tensor:
    """Tests which classes have an error gap that differs from the typical class's.

    A class above the median gap is compared with the pooled other classes, without those that look too low or have
    been named already, by a likelihood-ratio test with Bonferroni's correction. The verdict must also stand, without
    that correction, when the three classes that support it most are left out. Classes below the median are tested
    likewise. Of two classes, the one whose gap is nearer to 0 counts as typical.

    Args:
        train: The totals on training data. Only classes with examples in both splits take part.
        validation: The totals on validation data.
        confidence: Where all gaps are equal, no class at all is named with at least this probability.
        share_examples: Whether the classes are labels of the same examples, whose errors may be correlated.

    Returns:
        Per class, 1 if its gap is above the typical one, -1 if it is below, and 0 if the data cannot tell.
    """
    has_gap = (train.examples > 0) & (validation.examples > 0)
    signs = torch.zeros_like(has_gap, dtype=torch.long)
    if has_gap.sum() >= 2:
        examples, errors = (
            torch.stack(sides)[:, has_gap].cpu().double().numpy()
            for sides in ((train.examples, validation.examples), (train.errors, validation.errors))
        )
        found = outlier_signs(examples, errors, confidence, share_examples=share_examples)
        signs[has_gap] = torch.from_numpy(found).to(signs)
    return signs
