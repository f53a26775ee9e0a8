"""Equal inputs: across the splits they are leakage, and under different labels they are label noise.

Both hold only where equal inputs are not natural, as they are in a table of a few categorical columns.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from lightning_bounds.diagnosis.evidence import Evidence, Profiles, Weighed
from lightning_bounds.diagnosis.examples import (
    UNKNOWN,
    ExampleRecord,
    Floats,
    Integers,
    Mask,
    Scores,
    combined,
    occurrences,
)
from lightning_bounds.diagnosis.finding import Finding
from lightning_bounds.diagnosis.inputs import REGIONS
from lightning_bounds.diagnosis.significance import FALSE_ALARM_RATE, binomial_tail

# Where a larger share of the training examples repeats an earlier one, repeats are part of the data.
_COMMON_REPEATS = 0.1
_PROFILES_COMPARED = 1000
# An input that training has this often, and validation too, is frequent. One or two are placeholders, such as a blank
# image or a row of defaults. More are the head of a distribution whose tail also repeats by chance.
_FREQUENT = 3
_PLACEHOLDERS = 2
# Fewer pairs of different inputs that agree in one part may be near copies, and say nothing about chance.
_PARTLY_EQUAL_PAIRS = 5
# With this many inputs twice within a split, under one label, the data may have been drawn from a limited pool.
_PAIRS_OF_A_POOL = 2


def _equal_pairs(values: Integers) -> Integers:
    """For each column, the number of pairs of rows that agree in it."""
    ordered, rows = np.sort(values, axis=0), np.arange(len(values))[:, None]
    starts = np.where(np.diff(ordered, axis=0, prepend=ordered[:1]) != 0, rows, 0)
    return np.asarray((rows - np.maximum.accumulate(starts)).sum(0))


def _log_chance_of_equality(profiles: Profiles) -> float:
    """The logarithm of the chance that two inputs are equal: the larger of two estimates from how often parts are."""
    values = profiles.values[:: math.ceil(len(profiles.values) / _PROFILES_COMPARED), :REGIONS]
    bits = np.ascontiguousarray(values, dtype=np.float32).view(np.int32).astype(np.int64)
    # Single regions are far from independent, so only half of their information is counted.
    by_region = float(np.log((2 * _equal_pairs(bits) + 1) / (len(bits) * (len(bits) - 1) + 1)).sum() / 2)
    # Cutting the inputs in two allows for any dependence within each part, such as a user's and an item's features.
    firsts = combined((bits + (np.arange(REGIONS) << 32)).ravel()).reshape(bits.shape).cumsum(1)
    firsts = firsts[occurrences(firsts[:, -1]) == 0]
    first, second = _equal_pairs(firsts), _equal_pairs(firsts[:, -1:] - firsts)
    both = (first * second)[np.minimum(first, second) >= _PARTLY_EQUAL_PAIRS]
    return max(by_region, math.log(both.max() / math.comb(len(firsts), 2) ** 2)) if len(both) else by_region


def are_repeats_natural(train: Scores, profiles: Profiles | None, examples: int) -> bool:
    """Whether chance could make two of this many examples equal."""
    if profiles is None or (occurrences(train.fingerprint) > 0).mean() > _COMMON_REPEATS:
        return True
    return _log_chance_of_equality(profiles) + math.log(examples**2 / 2) > math.log(FALSE_ALARM_RATE)


@dataclass(frozen=True)
class _Pairs:
    """The inputs that occur exactly twice in both splits together.

    Attributes:
        in_training: How many of each pair's two examples are training examples.
        have_one_label: Whether the two have the same label.
        chances: By that number and pair, its chance if the examples had been split at random.
    """

    in_training: Integers
    have_one_label: Mask
    chances: dict[int, Floats]

    @classmethod
    def of(cls, train: Scores, held_out: Scores) -> "_Pairs":
        labels = np.concatenate([train.label, held_out.label]) - UNKNOWN
        _, inputs, counts = np.unique(
            np.concatenate([train.fingerprint, held_out.fingerprint]), return_inverse=True, return_counts=True
        )
        rows = np.flatnonzero(counts[inputs] == 2)
        pairs = rows[inputs[rows].argsort()].reshape(-1, 2)
        # A stratified probe takes another share of each class, and the two examples may have different labels.
        sizes, (first, second) = np.bincount(labels), labels[pairs].T
        trained = np.bincount(labels[: len(train)], minlength=len(sizes))
        is_same, others = first == second, sizes - trained
        ways = sizes[first] * (sizes[second] - is_same)
        chances = {
            1: (trained[first] * others[second] + trained[second] * others[first]) / ways,
            2: trained[first] * (trained[second] - is_same) / ways,
        }
        return cls((pairs < len(train)).sum(1), is_same, chances)

    def p_value(self, in_training: int) -> float:
        """The chance that a random split gives so many pairs with this number of training examples."""
        chances, found = self.chances[in_training], int((self.in_training == in_training).sum())
        return binomial_tail(found, len(chances), float(chances.mean())) if found else 1.0

    def may_be_from_a_pool(self, profiles: Profiles | None, level: float) -> bool:
        """Whether rows repeat within the splits, and in training no more than elsewhere. Equal images are copies."""
        are_rows = profiles is not None and len(profiles.shape or ()) <= 1
        within = (self.have_one_label & (self.in_training != 1)).sum()
        return bool(are_rows and within >= _PAIRS_OF_A_POOL and self.p_value(2) > level)


def _frequent_inputs(train: Scores, held_out: Scores) -> Integers:
    inputs, counts = np.unique(train.fingerprint, return_counts=True)
    return np.asarray(np.intersect1d(inputs[counts >= _FREQUENT], held_out.fingerprint))


def _contradicted(train: Scores) -> Mask:
    """The examples whose input also occurs under another label."""
    is_new = occurrences(combined(train.fingerprint, train.label)) == 0
    inputs, labels = np.unique(train.fingerprint[is_new], return_counts=True)
    return np.asarray(np.isin(train.fingerprint, inputs[labels > 1]) & (train.fingerprint != UNKNOWN))


def _classes(labels: Integers) -> tuple[int, ...]:
    """From the commonest down."""
    classes, counts = np.unique(labels[labels != UNKNOWN], return_counts=True)
    return tuple(classes[np.argsort(-counts, kind="stable")].tolist())


def _contradictions(evidence: Evidence, record: ExampleRecord, chosen: Mask, *, may_be_chance: bool) -> Weighed:
    classes, examples = _classes(record.latest.label[chosen]), record.positions(chosen)
    text = (
        f"{chosen.sum():,} training examples have the same input as one with another label, in "
        f"{evidence.named(classes)}"
    )
    if may_be_chance:
        text += ": either inputs recur by chance and do not determine the label, or one of the labels is wrong."
        return Finding("equal_inputs", text, "If they are copies, keep one of each.", classes, "train", examples), 0.0
    advice = "Keep one of each, with the right label."
    return Finding("label_noise", f"{text}.", advice, classes, "train", examples), float(chosen.mean() / 2)


def equal_inputs(evidence: Evidence, level: float) -> Iterator[Weighed]:
    """Findings from exact copies. It also serves examples without classes."""
    record, held_out_record, word = evidence.train.record, evidence.held_out.record, evidence.held_out.word
    if record is None or held_out_record is None:
        return
    train, held_out = record.latest, held_out_record.latest
    is_copy = np.isin(held_out.fingerprint, train.fingerprint) & (held_out.fingerprint != UNKNOWN)
    is_contradicted = _contradicted(train)
    if not is_copy.any() and not is_contradicted.any():
        return
    frequent, pairs, profiles = _frequent_inputs(train, held_out), _Pairs.of(train, held_out), evidence.train.profiles
    are_few = len(frequent) > _PLACEHOLDERS or are_repeats_natural(train, profiles, len(train) + len(held_out))
    is_natural = are_few or pairs.may_be_from_a_pool(profiles, level / 2)
    is_contradicted &= ~np.isin(train.fingerprint, frequent)
    if is_contradicted.any() and not are_few:
        yield _contradictions(evidence, record, is_contradicted, may_be_chance=is_natural)
    is_explained = is_copy & (pairs.p_value(1) > level / 2 if is_natural else np.isin(held_out.fingerprint, frequent))
    copies = f"of {len(held_out):,} {word} examples have exactly the input of a training example"
    if is_explained.any():
        text = (
            f"{is_explained.sum():,} {copies}, which chance can explain: either some inputs are common, or rows were "
            "repeated before the split."
        )
        advice = "If rows were repeated, as by oversampling, split the data first."
        examples = tuple(sorted(held_out_record.positions(is_explained)))
        yield Finding("equal_inputs", text, advice, (), evidence.held_out.name, examples), 0.0
    is_copy &= ~is_explained
    if not is_copy.any():
        return
    text = f"{is_copy.sum():,} {copies}"
    text += ", more than the repeats within each split explain." if is_natural else "."
    advice = f"Remove them from one split, since they make the {word} error read low. Look for near copies too."
    examples = tuple(sorted(held_out_record.positions(is_copy)))
    finding = Finding("leakage", text, advice, _classes(held_out.label[is_copy]), evidence.held_out.name, examples)
    yield finding, float(is_copy.sum() / max(len(held_out), evidence.held_out.examples.sum()))
