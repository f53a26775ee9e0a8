"""Equal inputs: across the splits they are leakage, and under different labels they are label noise.

Both hold only where equal inputs are not natural, as they are in a table of a few categorical columns.
"""

import math
from collections.abc import Iterator

import numpy as np

from lightning_bounds.diagnosis.evidence import Evidence, Profiles, Weighed
from lightning_bounds.diagnosis.examples import UNKNOWN, Integers, Mask, Scores, combined, occurrences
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


def _log_chance_of_equality(profiles: Profiles) -> float:
    """The logarithm of the chance that two inputs are equal, if their regions were independent."""
    values = np.sort(profiles.values[:: math.ceil(len(profiles.values) / _PROFILES_COMPARED), :REGIONS], axis=0)
    total = 0.0
    for column in values.T:
        counts = np.unique(column, return_counts=True)[1]
        total += math.log(((counts * (counts - 1)).sum() + 1) / (len(column) * (len(column) - 1) + 1))
    return total


def are_repeats_natural(train: Scores, profiles: Profiles | None, examples: int) -> bool:
    """Whether chance could make two of this many examples equal."""
    if profiles is None or (occurrences(train.fingerprint) > 0).mean() > _COMMON_REPEATS:
        return True
    # Regions are far from independent, so only half of their information is counted.
    return _log_chance_of_equality(profiles) / 2 + math.log(examples**2 / 2) > math.log(FALSE_ALARM_RATE)


def _chance_of_so_many_shared(train: Scores, held_out: Scores) -> float:
    """Of the inputs that occur exactly twice, a random split puts a known share into both splits."""
    labels = np.concatenate([train.label, held_out.label]) - UNKNOWN
    _, inputs, counts = np.unique(
        np.concatenate([train.fingerprint, held_out.fingerprint]), return_inverse=True, return_counts=True
    )
    rows = np.flatnonzero(counts[inputs] == 2)
    if not len(rows):
        return 1.0
    pairs = rows[inputs[rows].argsort()].reshape(-1, 2)
    # A stratified probe takes another share of each class, and the two examples may have different labels.
    sizes, (first, second) = np.bincount(labels), labels[pairs].T
    trained = np.bincount(labels[: len(train)], minlength=len(sizes))
    ways = trained[first] * (sizes - trained)[second] + trained[second] * (sizes - trained)[first]
    chances = ways / (sizes[first] * (sizes[second] - (first == second)))
    return binomial_tail(int(((pairs < len(train)).sum(1) == 1).sum()), len(pairs), float(chances.mean()))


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
    frequent = _frequent_inputs(train, held_out)
    is_natural = len(frequent) > _PLACEHOLDERS
    is_natural |= are_repeats_natural(train, evidence.train.profiles, len(train) + len(held_out))
    is_contradicted &= ~np.isin(train.fingerprint, frequent)
    if is_contradicted.any() and not is_natural:
        classes = _classes(train.label[is_contradicted])
        text = (
            f"{is_contradicted.sum():,} training examples have the same input as one with another label, in "
            f"{evidence.named(classes)}.{evidence.unseen(evidence.train)}"
        )
        advice = "Keep one of each, with the right label."
        finding = Finding("label_noise", text, advice, classes, "train", record.positions(is_contradicted))
        yield finding, float(is_contradicted.mean() / 2)
    if is_natural:
        is_explained = is_copy & (_chance_of_so_many_shared(train, held_out) > level)
    else:
        is_explained = is_copy & np.isin(held_out.fingerprint, frequent)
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
    text += evidence.unseen(evidence.train, evidence.held_out)
    advice = f"Remove them from one split, since they make the {word} error read low. Look for near copies too."
    advice += " `probe_size=None` compares with all training examples." * bool(evidence.unseen(evidence.train))
    examples = tuple(sorted(held_out_record.positions(is_copy)))
    finding = Finding("leakage", text, advice, _classes(held_out.label[is_copy]), evidence.held_out.name, examples)
    yield finding, float(is_copy.sum() / max(len(held_out), evidence.held_out.examples.sum()))
