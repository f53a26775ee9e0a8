"""Classes with too few examples, and classes that are hard on both splits."""

from collections.abc import Collection, Iterator

import numpy as np

from lightning_bounds.diagnosis.evidence import FEW_TO_COMPARE, Evidence, Split, Weighed, grouped, sentence
from lightning_bounds.diagnosis.examples import Floats, Mask
from lightning_bounds.diagnosis.finding import Finding
from lightning_bounds.diagnosis.significance import median_of_others, significant_among

# A class is small below this share of the typical class's examples.
_SMALL = 0.25
# A small class with fewer training examples than this is reported even if it shows no harm.
_FEW_TO_LEARN = 50
_FEW_TO_JUDGE = 10
# "Much more error" is this much more than the typical class's, and at least half as much again.
_MUCH_MORE = 0.1

_REWEIGHT = "sample them more often or weight them in the loss"


def _typical_sizes(sizes: Floats) -> Floats:
    """The other classes' median size or, in a long tail where most classes are tiny, their mean."""
    mean = (sizes.sum() - sizes) / np.maximum((sizes > 0).sum() - (sizes > 0), 1)
    return np.asarray(np.fmax(median_of_others(np.where(sizes > 0, sizes, np.nan)), mean))


def is_small(sizes: Floats) -> Mask:
    return np.asarray(sizes < _SMALL * _typical_sizes(sizes))


def _is_much_worse(split: Split) -> Mask:
    return np.asarray(split.rates >= np.maximum(split.typical_rates + _MUCH_MORE, 1.5 * split.typical_rates))


def _is_surely_worse(split: Split, level: float) -> Mask:
    """Much more error than the typical class, and more than all the others together beyond chance."""
    others = split.errors.sum() - split.errors, split.examples.sum() - split.examples
    return _is_much_worse(split) & significant_among(split.errors, split.examples, *others, level=level)


def _is_always_wrong(evidence: Evidence) -> Mask:
    return np.asarray((evidence.train.rates == 1) & (evidence.held_out.rates == 1))


def _harm(evidence: Evidence) -> Floats:
    held_out = evidence.held_out
    return np.asarray((held_out.rates - np.nan_to_num(held_out.typical_rates)).clip(0) * evidence.shares)


def _taken_for(evidence: Evidence, classes: tuple[int, ...]) -> str:
    confusions = evidence.held_out.confusions
    rival = None if confusions is None or len(classes) > 1 else confusions.commonest_mistake(classes[0])
    return "" if rival is None else f", and is most often taken for {evidence.name_of(rival)}"


def _about(evidence: Evidence, kind: str, classes: tuple[int, ...], text: str, advice: str) -> Finding:
    held_out = evidence.held_out
    text = sentence(f"{evidence.named(classes)} {'has' if len(classes) == 1 else 'have'} {text}.")
    return Finding(kind, text, advice, classes, held_out.name, held_out.mistakes(classes))


def rare_classes(evidence: Evidence, level: float) -> Iterator[Weighed]:
    """Classes that training lacks, that are too small to be learnt well, or that have too few examples to judge."""
    sizes, held_out, harm = evidence.distinct_sizes, evidence.held_out, _harm(evidence)
    is_absent = (sizes == 0) & (held_out.examples > 0)
    if absent := tuple(np.flatnonzero(is_absent).tolist()):
        text = f"{held_out.examples[is_absent].sum():,.0f} {held_out.word} examples and none in training"
        finding = _about(evidence, "rare_class", absent, text, "Check the split and the mapping of the labels.")
        yield finding, float(evidence.shares[is_absent].sum())
    is_rare = (sizes > 0) & is_small(sizes) & ((sizes < _FEW_TO_LEARN) | _is_surely_worse(held_out, level))
    for classes, weight in grouped(np.flatnonzero(is_rare), harm):
        chosen, typical = list(classes), _typical_sizes(sizes)[classes[0]]
        count, is_repeated = round(sizes[chosen].max()), (sizes != evidence.class_sizes)[chosen].any()
        text = f"{'only' if len(classes) == 1 else 'at most'} {count:,}{' distinct' * bool(is_repeated)}"
        text += f" training example{'s' * (count != 1)}"
        text += f" where others have about {typical:,.0f}"
        if judged := held_out.examples[chosen].sum():
            text += f", with {held_out.errors[chosen].sum() / judged:.0%} error on {judged:,.0f} in {held_out.word}"
            text += _taken_for(evidence, classes)
        remedy = "augment them, since repeats add nothing new" if is_repeated else _REWEIGHT
        advice = f"Collect more examples. Until then, {remedy}."
        yield _about(evidence, "rare_class", classes, text, advice), weight
    is_few = held_out.examples < _FEW_TO_JUDGE
    is_unjudged = is_few & (sizes > 0) & ~is_rare & (is_small(held_out.examples) | _is_always_wrong(evidence))
    if unjudged := tuple(np.flatnonzero(is_unjudged).tolist()):
        text = f"fewer than {_FEW_TO_JUDGE} {held_out.word} examples, too few to be judged"
        if wrong := np.flatnonzero(is_unjudged & _is_always_wrong(evidence)).tolist():
            text += f"; every example of {evidence.named(wrong)} is classified wrongly, on both splits"
        yield _about(evidence, "rare_class", unjudged, text, "Hold out more of them, with a stratified split."), 0.0


def hard_classes(
    evidence: Evidence, level: float, *, rare: Collection[int] = (), noisy: Collection[int] = ()
) -> Iterator[Weighed]:
    """Classes with much more error than the typical one on both splits, unless they are `rare` or `noisy`."""
    train, held_out = evidence.train, evidence.held_out
    is_hard = _is_always_wrong(evidence)
    if train.record is not None:  # Pixels and tokens are not independent, and allow no test.
        is_hard |= (
            _is_surely_worse(held_out, level) & _is_much_worse(train) & ~np.isin(np.arange(len(is_hard)), list(noisy))
        )
    found = [label for label in np.flatnonzero(is_hard).tolist() if label not in rare]
    for classes, weight in grouped(found, _harm(evidence)):
        text, typical = evidence.errors_of(classes), held_out.typical_rates[classes[0]]
        text += f", against {typical:.0%} for the typical class" * bool(np.isfinite(typical))
        advice = (
            "Open these examples. Either the class is hard to tell from others, and needs more capacity, better "
            "inputs or more weight; or its labels are inconsistent in both splits."
        )
        yield _about(evidence, "hard_class", classes, text + _taken_for(evidence, classes), advice), weight


def failing_classes(evidence: Evidence, level: float, explained: Collection[int]) -> Iterator[Weighed]:
    """Classes with much more held-out error than the typical one, and too few training examples to show why."""
    train, held_out = evidence.train, evidence.held_out
    is_failing = _is_surely_worse(held_out, level) & (train.examples < FEW_TO_COMPARE)
    found = [label for label in np.flatnonzero(is_failing).tolist() if label not in explained]
    for classes, weight in grouped(found, _harm(evidence)):
        text = (
            f"{evidence.errors_of(classes)}, against {held_out.typical_rates[classes[0]]:.0%} for the typical class; "
            "on so few training examples this may be overfitting, a shift or a hard class"
        )
        advice = "Compare its examples in the two splits. If they look alike, add examples or augmentation."
        advice += " `probe_size=None` can tell which it is." * bool(train.not_looked_at)
        yield _about(evidence, "overfitting", classes, text, advice), weight
