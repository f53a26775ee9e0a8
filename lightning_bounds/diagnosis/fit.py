"""Overfitting and underfitting."""

import math
from collections.abc import Collection, Iterator

import numpy as np

from lightning_bounds.diagnosis.course import Course, Point
from lightning_bounds.diagnosis.evidence import Evidence, Weighed, grouped, sentence
from lightning_bounds.diagnosis.finding import Finding
from lightning_bounds.diagnosis.significance import binomial_tail, least_difference, median_of_others, stratified

# Smaller gaps, and smaller growths of one, change no decision.
_GAP = 0.05
_GROWTH = 0.03
_MUCH_ERROR = 0.2
# Every run starts out underfitted.
_FIRST_EPOCHS = 2
# An error that has not gone below this share of another has not really improved on it.
_NO_BETTER = 0.9

_REGULARISE = "Add data, augmentation or regularisation."


def _plateau(evidence: Evidence, course: Course) -> Point | None:
    """The first measurement that validation has not improved on since, beyond one standard error."""
    _, error = evidence.overall_errors
    noise = math.sqrt(error * (1 - error) / evidence.held_out.examples.sum())
    return next((point for point in course.curve if point.held_out <= error + noise), None)


def overfitting(evidence: Evidence, course: Course, level: float, explained: Collection[int]) -> Iterator[Weighed]:
    """A gap that grows while validation stands still, and classes whose gap no other finding has `explained`."""
    train, held_out, gaps = evidence.train, evidence.held_out, evidence.gaps
    counts = held_out.errors, held_out.examples, train.errors, train.examples
    (train_error, error), since = evidence.overall_errors, _plateau(evidence, course)
    # A shifted or rare class has a gap of its own, which stopping earlier or regularising would not close.
    is_open = ~np.isnan(gaps) & ~np.isin(np.arange(len(gaps)), list(explained))
    is_large = is_open.any() and np.average(gaps[is_open], weights=held_out.examples[is_open]) >= _GAP
    is_real = is_large and stratified(*(count[is_open] for count in counts)) <= level / 2
    has_grown = since is not None and (error - train_error) - (since.held_out - since.train) >= _GROWTH
    if since is not None and is_real and has_grown:
        best = min(course.curve, key=lambda point: point.held_out)
        text = (
            f"Since epoch {since.epochs - 1} the training error has gone from {since.train:.1%} to {train_error:.1%}, "
            f"and the {held_out.word} error from {since.held_out:.1%} to {error:.1%}."
        )
        advice = f"Training for longer does not help; validation was best in epoch {best.epochs - 1}. {_REGULARISE}"
        harm = max(error - best.held_out, (error - train_error) / 10)
        yield Finding("overfitting", text, advice, (), held_out.name, held_out.mistakes()), harm
    typical = median_of_others(gaps)
    stands_out = least_difference(*counts, level / (2 * len(gaps))) > _GAP + typical.clip(0)
    found = [label for label in np.flatnonzero(stands_out & ~np.isnan(gaps)).tolist() if label not in explained]
    saw_start = bool(course.curve) and course.curve[0].epochs <= _FIRST_EPOCHS < (evidence.epochs or 0)
    for classes, harm in grouped(found, (gaps - typical) * evidence.shares):
        text = f"{evidence.named(classes)}: {evidence.errors_of(classes)}, where the typical gap is "
        text += f"{typical[classes[0]]:+.0%}"
        advice = "Add examples of it, or augmentation."
        if not saw_start:
            text += "; without measurements from early to late in training, this may be overfitting or a shift"
            advice = "Compare its examples in the two splits. If they look alike, add examples or augmentation."
        examples = held_out.mistakes(classes)
        yield Finding("overfitting", sentence(f"{text}."), advice, classes, held_out.name, examples), harm


def _guessing_error(evidence: Evidence) -> float | None:
    """The error of always guessing the commonest class, if the model does no better, overall and class by class."""
    train, sizes = evidence.train, evidence.class_sizes * (evidence.train.examples > 0)
    guessing, classes = 1 - sizes.max() / sizes.sum(), int((sizes > 0).sum())
    error = np.nansum(train.rates * sizes) / sizes.sum()
    # Among 1,000 classes an error of 90% is far better than a guess, so the accuracies are compared too.
    pairs = (error, guessing), (np.nanmean(train.rates), 1 - 1 / classes)
    is_no_better = all(own >= _NO_BETTER * guess and 1 - own <= 2 * (1 - guess) for own, guess in pairs)
    return float(guessing) if classes > 1 and is_no_better else None


def underfitting(evidence: Evidence, course: Course, level: float) -> Iterator[Weighed]:
    """Much error on training and almost no gap, once the first epochs are over."""
    train, (train_error, error), word = evidence.train, evidence.overall_errors, evidence.held_out.word
    is_early = evidence.epochs is not None and evidence.epochs <= _FIRST_EPOCHS
    errors = f"the error is {train_error:.0%} in training and {error:.0%} in {word}"
    if (guessing := _guessing_error(evidence)) is not None and (evidence.is_last or not is_early):
        commonest = evidence.name_of(int(evidence.class_sizes.argmax()))
        text = f"The model is no better than always guessing {commonest}, at {guessing:.0%} training error: {errors}."
        advice = "Check the learning rate, that the weights get gradients, and that the labels belong to the inputs."
        yield Finding("underfitting", text, advice, (), "train", train.mistakes()), 1.0
        return
    halfway = next((point for point in course.curve if 2 * point.epochs >= (evidence.epochs or 0)), None)
    is_falling = halfway is not None and evidence.epochs is not None and train_error < _NO_BETTER * halfway.train
    size = train.examples.sum()
    is_much = binomial_tail(train_error * size, size, _MUCH_ERROR) <= level and error > _MUCH_ERROR
    has_gap = error - train_error > max(_GAP, (1 - _NO_BETTER) * error)
    if is_much and not has_gap and not is_early and (evidence.is_last or not is_falling):
        text = f"The model does not fit its training data: {errors}{', and still falling' * is_falling}."
        advice = (
            "Train for longer." if is_falling else "Try a larger model, another learning rate or less regularisation."
        )
        if halfway is None or (halfway is course.curve[-1] and evidence.is_last):  # No trend has been seen.
            advice = (
                "Train for longer if the loss is still falling; otherwise try a larger model or less regularisation."
            )
        advice += " If that does not help, the inputs do not determine the labels, or both splits have wrong ones."
        yield Finding("underfitting", text, advice, (), "train", train.mistakes()), min(train_error, error) / 2
