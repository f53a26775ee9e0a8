"""The findings that apply to a regression: leakage, shift, wrong targets, overfitting and underfitting."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass

import numpy as np
import scipy

from lightning_bounds.classwise.losses import LossTotals
from lightning_bounds.diagnosis.copies import equal_inputs
from lightning_bounds.diagnosis.diagnose import in_order_of_harm
from lightning_bounds.diagnosis.evidence import Evidence, Split, Weighed
from lightning_bounds.diagnosis.finding import Finding
from lightning_bounds.diagnosis.input_shift import input_shift
from lightning_bounds.diagnosis.significance import fisher, level_at
from lightning_bounds.engine.quantity import QuantityState, StoredState

# A gap matters from this share of the held-out loss on, unless it is a tiny share of the loss of predicting the mean.
_GAP, _TINY_GAP = 1 / 3, 0.01
# A loss that has not gone below this share of another has not really improved on it.
_NO_BETTER = 0.9
# Every run starts out underfitted.
_FIRST_EPOCHS = 2
_LISTED_EXAMPLES = 100
# The shares of both splits' examples, by largest loss, among which those of training may be too many.
_TAILS = np.array([0.005, 0.01, 0.02, 0.05, 0.1])


@dataclass
class LossCourse(QuantityState):
    """What earlier measurements showed. `had_early_gap` is None if the first came too late in training to tell."""

    measurements: int = 0
    had_early_gap: bool | None = None
    best_loss: float | None = None
    best_epoch: int = 0

    def stored(self) -> StoredState:
        return {"loss_course": [asdict(self)]} if self.measurements else {}

    def restored(self, stored: StoredState) -> "LossCourse":
        return LossCourse(**stored.get("loss_course", [{}])[0])


@dataclass(frozen=True)
class Losses:
    """Both splits' totals, and the training loss of always predicting the mean."""

    train: LossTotals
    held_out: LossTotals
    baseline: float | None


def _worst(split: Split) -> tuple[int, ...]:
    """The positions of the examples with the largest losses now."""
    assert split.record is not None
    latest = split.record.latest
    positions = latest.position[np.argsort(-latest.loss, kind="stable")]
    return tuple(positions[positions >= 0][:_LISTED_EXAMPLES].tolist())


def _has_gap(evidence: Evidence, losses: Losses, level: float) -> bool:
    """Whether the gap is large, and real by Mann and Whitney's test, whose level holds for any tail."""
    gap, floor = losses.held_out.mean - losses.train.mean, min(losses.train.floor, losses.held_out.floor)
    if gap <= max(_GAP * (losses.held_out.mean - floor), _TINY_GAP * ((losses.baseline or floor) - floor)):
        return False
    samples = (split.record.latest.loss for split in (evidence.held_out, evidence.train) if split.record)
    return bool(scipy.stats.mannwhitneyu(*samples, alternative="greater", method="asymptotic").pvalue <= level)


def _both(evidence: Evidence, losses: Losses) -> str:
    return (
        f"the loss is {losses.train.mean:.3g} on {losses.train.examples:,} training examples and "
        f"{losses.held_out.mean:.3g} on {losses.held_out.examples:,} {evidence.held_out.word} examples"
    )


def _shift(evidence: Evidence, losses: Losses, has_lasting_gap: bool, level: float) -> Iterator[Weighed]:
    train, held_out, word = evidence.train.profiles, evidence.held_out.profiles, evidence.held_out.word
    inputs = train and held_out and input_shift(train, held_out, level, may_be_augmented=evidence.may_be_augmented)
    if inputs and inputs.is_overall:
        text = (
            f"The inputs differ between the splits, with typical means of {inputs.means[0]:.3g} and "
            f"{inputs.means[1]:.3g} and spreads of {inputs.spreads[0]:.3g} and {inputs.spreads[1]:.3g}"
        )
    elif has_lasting_gap:
        text = "The gap has been large from the first measurement on"
    else:
        return
    advice = f"Check that training and {word} data have one source, and that inputs and targets are scaled alike."
    text = f"{text}: {_both(evidence, losses)}."
    yield Finding("shift", text, advice, (), evidence.held_out.name, _worst(evidence.held_out)), 1.0


def _wrong_targets(evidence: Evidence, losses: Losses, level: float) -> Iterator[Weighed]:
    """A much higher loss in training, and Fisher's test that training has more than its share of the largest losses."""
    train, held_out, word = evidence.train.record, evidence.held_out.record, evidence.held_out.word
    excess, floor = losses.train.mean - losses.held_out.mean, min(losses.train.floor, losses.held_out.floor)
    if train is None or held_out is None or evidence.may_be_augmented or excess <= _GAP * (losses.train.mean - floor):
        return
    seen, unseen = train.latest.loss[~evidence.oversampled], held_out.latest.loss
    limits = np.quantile(np.concatenate([seen, unseen]), 1 - _TAILS)
    hits, others = ((side[:, None] > limits).sum(0) for side in (seen, unseen))
    p_values = fisher(hits, len(seen), others, len(unseen))
    if p_values[best := p_values.argmin()] <= level / len(_TAILS):
        text = (
            f"{hits[best]:,} of {len(seen):,} training examples have a loss above {limits[best]:.3g}, against "
            f"{others[best]:,} of {len(unseen):,} in {word}."
        )
        advice = (
            "Open these examples, and correct or drop the wrong targets. If the targets are right, training holds a "
            f"harder kind of example than {word} does."
        )
        examples = train.positions(train.latest.loss > limits[best])
        yield Finding("label_noise", text, advice, (), "train", examples), float(hits[best] / len(seen))


def _overfitting(evidence: Evidence, losses: Losses, course: LossCourse) -> Weighed:
    text, advice = f"T{_both(evidence, losses)[1:]}", "Add data or regularisation, or use a smaller model."
    if_alike = f"Compare the two splits' inputs and targets. If they look alike: a{advice[1:]}"
    if course.had_early_gap is None or evidence.epochs is None or course.best_loss is None:
        text += "; without measurements from early in training, this may be overfitting or a shift"
        advice = if_alike
    elif course.had_early_gap:
        text += "; the gap came at once, which with so few examples of this size may be overfitting or a shift"
        advice = if_alike
    elif course.best_epoch < evidence.epochs - 1:
        text += f", where it was lowest in epoch {course.best_epoch}, at {course.best_loss:.3g}"
    if losses.baseline is not None and (course.best_loss or 0) > losses.baseline:
        advice += " Validation never beat predicting the mean, so the splits may also follow different rules."
    return Finding("overfitting", f"{text}.", advice, (), evidence.held_out.name, _worst(evidence.held_out)), 0.5


def _underfitting(evidence: Evidence, losses: Losses) -> Iterator[Weighed]:
    is_early = evidence.epochs is not None and evidence.epochs <= _FIRST_EPOCHS and not evidence.is_last
    floor = losses.train.floor
    if losses.baseline is None or is_early or losses.train.mean - floor <= _NO_BETTER * (losses.baseline - floor):
        return
    text = (
        f"The model is no better than always predicting the mean target, at a training loss of {losses.baseline:.3g}: "
        f"{_both(evidence, losses)}."
    )
    advice = "Check the learning rate, the targets' scale, and that the targets belong to the inputs."
    yield Finding("underfitting", text, advice, (), "train", _worst(evidence.train)), 1.0


def regression_findings(evidence: Evidence, losses: Losses, course: LossCourse) -> list[Finding]:
    """What this measurement shows in the light of the `course`, which it then joins."""
    course.measurements += 1
    level = level_at(course.measurements)
    has_gap = _has_gap(evidence, losses, level / 2)
    if evidence.epochs is not None:
        if course.best_loss is None and evidence.epochs <= _FIRST_EPOCHS:
            course.had_early_gap = has_gap
        if course.best_loss is None or losses.held_out.mean < course.best_loss:
            course.best_loss, course.best_epoch = losses.held_out.mean, evidence.epochs - 1
    is_too_early = has_gap and bool(course.had_early_gap) and not evidence.may_memorise_at_once
    shifts = list(_shift(evidence, losses, is_too_early, level / 2))
    overfitting = [_overfitting(evidence, losses, course)] if has_gap and not shifts else []
    faults = [*equal_inputs(evidence, level), *(shifts or _wrong_targets(evidence, losses, level))]
    return in_order_of_harm([*faults, *overfitting, *_underfitting(evidence, losses)], evidence)
