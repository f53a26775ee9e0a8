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
    _, first, inputs, counts = np.unique(
        np.concatenate([train.fingerprint, held_out.fingerprint]),
        return_index=True,
        return_inverse=True,
        return_counts=True,
    )
    twice, in_training = counts == 2, np.bincount(inputs[: len(train)], minlength=len(counts))
    sizes = np.bincount(labels)
    trained = np.bincount(labels[: len(train)], minlength=len(sizes))
    # Equal inputs may have different labels, and so be split like the data as a whole.
    by_class = 2 * trained * (sizes - trained) / np.maximum(sizes * (sizes - 1), 1)
    chances = np.maximum(by_class, 2 * len(train) * len(held_out) / (len(labels) * (len(labels) - 1)))
    rate = float(chances[labels[first[twice]]].mean()) if twice.any() else 1.0
    return binomial_tail(int((in_training[twice] == 1).sum()), int(twice.sum()), rate)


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
    is_natural = are_repeats_natural(train, evidence.train.profiles, len(train) + len(held_out))
    if is_contradicted.any() and not is_natural:
        classes = _classes(train.label[is_contradicted])
        text = (
            f"{is_contradicted.sum():,} training examples have the same input as one with another label, in "
            f"{evidence.named(classes)}.{evidence.unseen(evidence.train)}"
        )
        advice = "Keep one of each, with the right label."
        finding = Finding("label_noise", text, advice, classes, "train", record.positions(is_contradicted))
        yield finding, float(is_contradicted.mean() / 2)
    if not is_copy.any():
        return
    text = f"{is_copy.sum():,} of {len(held_out):,} {word} examples have exactly the input of a training example"
    if is_natural and _chance_of_so_many_shared(train, held_out) > level:
        text += ", which chance can explain: either few inputs are possible, or rows were repeated before the split."
        yield Finding("equal_inputs", text, "If rows were repeated, split the data first."), 0.0
        return
    text += ", more than the repeats within each split explain." if is_natural else "."
    text += evidence.unseen(evidence.train, evidence.held_out)
    advice = f"Remove them from one split, since they make the {word} error read low. Look for near copies too."
    advice += " `probe_size=None` compares with all training examples." * bool(evidence.unseen(evidence.train))
    examples = tuple(sorted(held_out_record.positions(is_copy)))
    finding = Finding("leakage", text, advice, _classes(held_out.label[is_copy]), evidence.held_out.name, examples)
    yield finding, float(is_copy.sum() / max(len(held_out), evidence.held_out.examples.sum()))
