"""Class gaps as logged values, and what there is to say about them."""

from collections.abc import Iterable

from lightning_bounds.classwise.gaps import ClassGaps
from lightning_bounds.classwise.intervals import MIN_EXAMPLES_FOR_LOSS_INTERVAL, Estimate
from lightning_bounds.dashboard.keys import SHOWN_CLASSES
from lightning_bounds.dashboard.notes import NoteKind
from lightning_bounds.dashboard.wording import listed
from lightning_bounds.engine.quantity import Reading
from lightning_bounds.quantities.class_gap.groups import Grouping
from lightning_bounds.quantities.classes import MAX_LOGGED_CLASSES, NEWLY_FOLLOWED, ClassTags, FollowedClasses

MAX_RECORDED_CLASSES = 1000


def interval_values(group: str, estimate: Estimate, tags: Iterable[tuple[int, str]]) -> dict[str, float]:
    """`<group>/<tag>`, `<group>_low/<tag>` and `<group>_high/<tag>` for each index and its tag."""
    ends = {"": estimate.value.tolist(), "_low": estimate.low.tolist(), "_high": estimate.high.tolist()}
    return {f"{group}{end}/{tag}": values[index] for index, tag in tags for end, values in ends.items()}


def _note_missing_loss_intervals(reading: Reading, what: str, loss: Estimate, tags: ClassTags | list[str]) -> None:
    if missing := (loss.value.isfinite() & loss.low.isnan()).nonzero().flatten().tolist():
        text = (
            f"{what.capitalize()} with fewer than {MIN_EXAMPLES_FOR_LOSS_INTERVAL} examples in a split, by effective "
            f"size, have no interval for their loss gap, since one unseen mistake would outweigh them all "
            f"({len(missing):,}): {listed([tags[index] for index in missing])}"
        )
        reading.note(f"loss intervals of {what}", text, NoteKind.OMISSION)


def _errors(gaps: ClassGaps, classes: list[tuple[int, str]]) -> tuple[dict[str, float], dict[str, float]]:
    """The errors behind these classes' gaps, and the numbers of examples behind those."""
    errors, counts = dict[str, float](), dict[str, float]()
    classes = [(index, tag) for index, tag in classes if gaps.validation.examples[index]]
    for split, totals in (("train", gaps.train), ("validation", gaps.validation)):
        rates, examples = totals.error_rate.tolist(), totals.examples.tolist()
        errors |= {f"class_error_{split}/{tag}": rates[index] for index, tag in classes}
        counts |= {f"class_examples_{split}/{tag}": examples[index] for index, tag in classes}
    return errors, counts


def errors_and_gaps(gaps: ClassGaps, tags: ClassTags) -> dict[str, float]:
    """Every class's errors, numbers of examples and error gap."""
    classes = [(index, tags[index]) for index in range(len(gaps.outliers))]
    errors, counts = _errors(gaps, classes)
    return errors | counts | interval_values("class_gap_error", gaps.error, classes)


def _per_class(gaps: ClassGaps, tags: ClassTags, followed: FollowedClasses, loader: int) -> Reading:
    classes, reading = len(gaps.outliers), Reading()
    badness = gaps.error.value + 2 * (gaps.outliers > 0)
    logged = [(index, tags[index]) for index in followed.updated(badness, loader)]
    errors, reading.unlogged = _errors(gaps, logged)
    reading.values |= errors
    logged = [(index, tag) for index, tag in logged if not gaps.error.value[index].isnan()]
    for name in ("error", "loss", "recall", "specificity"):
        reading.values.update(interval_values(f"class_gap_{name}", getattr(gaps, name), logged))
    ranked = badness.nan_to_num(-2.0).argsort(descending=True, stable=True)
    named = ranked[gaps.outliers[ranked] != 0][:MAX_LOGGED_CLASSES].tolist()
    for index in named + [index for index, _ in logged if gaps.error.low[index].isfinite()]:
        reading.values[f"class_gap_outlier/{tags[index]}"] = float(gaps.outliers[index])
    if classes > MAX_LOGGED_CLASSES:
        worst = ranked.tolist()
        sizes = gaps.error.value.tolist()
        hardest = gaps.validation.error_rate.nan_to_num(-1.0).argsort(descending=True, stable=True).tolist()
        for values in _errors(
            gaps, [(index, tags[index]) for index in worst[:SHOWN_CLASSES] + hardest[:NEWLY_FOLLOWED]]
        ):
            reading.unlogged |= values
        reading.unlogged |= {f"class_gap_error/{tags[index]}": sizes[index] for index in worst[:MAX_RECORDED_CLASSES]}
        reading.unlogged |= interval_values(
            "class_gap_error", gaps.error, ((i, tags[i]) for i in worst[:SHOWN_CLASSES])
        )
        text = (
            f"Of the {classes:,} classes, those that have been among the {NEWLY_FOLLOWED} worst get their own "
            f"keys, up to {MAX_LOGGED_CLASSES}. The monitor's `class_gaps` holds them all."
        )
        reading.note("classes with keys", text, NoteKind.OMISSION)
    if missing := gaps.error.value.isnan().nonzero().flatten().tolist():
        names = listed([tags[index] for index in missing])
        text = f"Classes without examples in one of the splits have no gap ({len(missing):,}): {names}"
        reading.note("missing classes", text, NoteKind.OMISSION)
    return reading


def gap_reading(
    gaps: ClassGaps, tags: ClassTags, grouping: Grouping, followed: FollowedClasses, loader: int, *, has_intervals: bool
) -> Reading:
    reading = _per_class(gaps, tags, followed, loader)
    values = {"class_gap/worst": gaps.worst, "class_gap/mean": gaps.mean, "class_gap/overall": gaps.overall}
    values["class_gap/reweighted"] = gaps.reweighted
    values["class_error/worst"] = float(gaps.validation.error_rate.nan_to_num(0.0).max())
    if has_intervals:
        values["class_gap/outliers"] = float(gaps.outliers.count_nonzero())
        _note_missing_loss_intervals(reading, "classes", gaps.loss, tags)
    if gaps.groups is not None:
        group_tags = grouping.tags(gaps.groups.names)
        names = list(enumerate(group_tags))
        if has_intervals:
            _note_missing_loss_intervals(reading, "groups", gaps.groups.loss, group_tags)
        if gaps.groups.error.value.isnan().all():
            text = "No group has examples in both splits, so there is no gap by group."
            reading.note("groups", text, NoteKind.RESERVATION)
        else:
            values["group_gap/worst"] = float(gaps.groups.error.value.nan_to_num(-2.0).max())
        values |= interval_values("group_gap_error", gaps.groups.error, names)
        values |= interval_values("group_gap_loss", gaps.groups.loss, names)
    if gaps.subtask is not None:
        error = gaps.subtask.error
        ends = {"error": error.value, "error_low": error.low, "error_high": error.high}
        values |= {f"subtask_gap/{end}": float(value) for end, value in ends.items()}
        values["subtask_gap/to_training"] = gaps.subtask.to_training
        if error.value.isnan():
            text = "The sub-task has no gap while one of its classes is missing from a split."
            reading.note("sub-task", text, NoteKind.RESERVATION)
    reading.values = values | reading.values
    return reading
