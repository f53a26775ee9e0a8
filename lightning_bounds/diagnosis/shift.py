"""A shortcut, or splits from different sources: inputs that differ, or a large gap from the first epochs on."""

from collections.abc import Collection, Iterator

import numpy as np

from lightning_bounds.diagnosis.course import Course
from lightning_bounds.diagnosis.evidence import Evidence, Weighed, grouped, sentence
from lightning_bounds.diagnosis.examples import UNKNOWN
from lightning_bounds.diagnosis.finding import Finding
from lightning_bounds.diagnosis.input_shift import InputShift
from lightning_bounds.diagnosis.significance import least_difference, median_of_others

# Memorising takes several passes over the data. It explains no large gap in the first ones, and no nearly total
# failure of one class in the early ones.
_FIRST_EPOCHS = 2
_EARLY_EPOCHS = 5
_SLIGHT_GAP = 0.03
_LARGE_GAP = 0.2
_LITTLE_ERROR = 0.25

_ADVICE = (
    "Compare {what} in the two splits side by side. Look for a mark, background or source that only one split has, "
    "and remove it or draw both splits from the same pool. Regularising will not help."
)


def _note_early_gaps(evidence: Evidence, course: Course, small: Collection[int], level: float) -> None:
    train, held_out = evidence.train, evidence.held_out
    # One epoch of a stream may repeat its examples any number of times.
    passes = evidence.epochs if train.size is not None else max(evidence.epochs or 0, course.measurements + 1)
    if evidence.epochs is None or passes is None:
        return
    passes *= round(evidence.class_sizes.sum() / evidence.distinct_sizes.sum())  # A data set may repeat itself too.
    if passes > _EARLY_EPOCHS:
        return
    counts = held_out.errors, held_out.examples, train.errors, train.examples
    least = least_difference(*counts, level / (2 * len(evidence.gaps)))
    is_large = (least > _LARGE_GAP + median_of_others(evidence.gaps).clip(0)) & (train.rates < _LITTLE_ERROR)
    if passes > 1:  # From the second pass on examples can be memorised, and the other classes would show it.
        is_large &= median_of_others(evidence.gaps) <= np.maximum(_SLIGHT_GAP, held_out.typical_rates / 2)
    if passes > _FIRST_EPOCHS:
        is_large &= held_out.rates > 1 - _LITTLE_ERROR
    found = [label for label in np.flatnonzero(is_large).tolist() if label not in small]
    if passes == 1 and (evidence.gaps > _LARGE_GAP).sum() > np.isfinite(evidence.gaps).sum() / 2:
        train_error, error = evidence.overall_errors
        size, train_size = held_out.examples.sum(), train.examples.sum()
        if least_difference(error * size, size, train_error * train_size, train_size, level / 2) > _LARGE_GAP:
            found.append(UNKNOWN)
    course.early_gaps = dict.fromkeys(found, evidence.epochs) | course.early_gaps


def _overall(evidence: Evidence, inputs: InputShift) -> Weighed:
    (train_error, error), word = evidence.overall_errors, evidence.held_out.word
    kind, errors = "shift", f"the error is {train_error:.0%} in training and {error:.0%} in {word}"
    if inputs.is_overall:
        text = (
            f"The splits can be told apart by their inputs alone, which typically have mean {inputs.means[0]:.3g} and "
            f"spread {inputs.spreads[0]:.3g} in training, and {inputs.means[1]:.3g} and {inputs.spreads[1]:.3g} in "
            f"{word}; {errors}."
        )
        advice = "Check that both splits are normalised and resized alike, and come from the same source."
    elif evidence.may_memorise_at_once:
        kind = "overfitting"
        text = (
            f"Most classes have had a large gap since the first epoch: {errors}; with so few examples for inputs of "
            "this size, that may be overfitting or a shift."
        )
        advice = "Compare the two splits' examples and labels. If they look alike, add data or regularisation."
    else:
        text = f"Most classes have had a large gap since the first epoch, too early for overfitting: {errors}."
        advice = _ADVICE.format(what="the examples and their labels")
    finding = Finding(kind, text, advice, (), evidence.held_out.name, evidence.held_out.mistakes())
    return finding, abs(error - train_error)


def shift(
    evidence: Evidence, course: Course, inputs: InputShift, level: float, *, small: set[int], noisy: set[int]
) -> Iterator[Weighed]:
    """Test this measurement, add what it shows to `course`, and report the shifts that still hold.

    A `small` class can be memorised at once, and the inputs of a `noisy` one differ because its labels are wrong.
    """
    _note_early_gaps(evidence, course, small, level)
    train_error, error = evidence.overall_errors
    if inputs.is_overall or (UNKNOWN in course.early_gaps and error - train_error > _LARGE_GAP):
        yield _overall(evidence, inputs)
        if inputs.is_overall or not evidence.may_memorise_at_once:
            return
    gaps, held_out = evidence.gaps, evidence.held_out
    early = {label for label in course.early_gaps if 0 <= label < len(gaps) and gaps[label] > _LARGE_GAP}
    visible = set(inputs.classes) - noisy
    for classes, harm in grouped(early | visible, abs(gaps) * evidence.shares):
        signs = ["the splits can be told apart by those inputs alone"] * (classes[0] in visible)
        if classes[0] in early:
            signs.append(f"the gap was already large in epoch {course.early_gaps[classes[0]] - 1}")
        text = f"{evidence.named(classes)}: {evidence.errors_of(classes)}; {', and '.join(signs)}."
        advice = _ADVICE.format(what=f"the examples of {evidence.named(classes)}")
        yield Finding("shift", sentence(text), advice, classes, held_out.name, held_out.mistakes(classes)), harm
