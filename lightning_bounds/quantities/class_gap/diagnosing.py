"""Connects the class gap's passes with the diagnosis."""

from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, TypeVar

import numpy as np
from lightning.pytorch import Trainer

from lightning_bounds.classwise.tally import OutcomeCounts
from lightning_bounds.diagnosis.copies import are_repeats_natural
from lightning_bounds.diagnosis.course import Course
from lightning_bounds.diagnosis.diagnose import Diagnosis
from lightning_bounds.diagnosis.evidence import Confusions, Split
from lightning_bounds.diagnosis.examples import UNKNOWN, ExampleRecord, Integers
from lightning_bounds.discovery.call import ModelCall
from lightning_bounds.discovery.observer import CONVERSIONS
from lightning_bounds.engine.held_out import HeldOutBatch
from lightning_bounds.engine.measurement import Measurement
from lightning_bounds.engine.quantity import QuantityState, StoredState
from lightning_bounds.engine.sources import MAX_HELD_OUT_EXAMPLES, example_inputs
from lightning_bounds.engine.steps import evaluating
from lightning_bounds.graph.inputs import example_count
from lightning_bounds.graph.nodes import ancestors
from lightning_bounds.quantities.class_gap.log import ExampleLog, InputSummary
from lightning_bounds.quantities.class_gap.records import Records, SplitExamples
from lightning_bounds.quantities.classes import FollowedClasses
from lightning_bounds.targets.outcomes import Outcomes

Log = TypeVar("Log", bound=ExampleLog)

_WITHOUT_EFFECTS = {*CONVERSIONS, "batch", "size", "arguments"}


@dataclass
class ClassGapState(QuantityState):
    """Checkpoints hold the classes that have keys and the diagnosis's course, but not the examples' records."""

    followed: FollowedClasses = field(default_factory=partial(FollowedClasses, "followed_classes"))
    diagnosis: Diagnosis = field(default_factory=Diagnosis)
    records: Records = field(default_factory=Records)

    def stored(self) -> StoredState:
        course = self.diagnosis.course
        return {**self.followed.stored(), **({"diagnosis": [course.stored()]} if course.measurements else {})}

    def restored(self, stored: StoredState) -> "ClassGapState":
        course = next(map(Course.restored, stored.get("diagnosis", ())), None)
        return ClassGapState(self.followed.restored(stored), Diagnosis(course))


@dataclass(frozen=True)
class Occasion:
    """When a measurement is made. `epochs` counts the running one, and is None outside training."""

    held_out: str
    epochs: int | None
    is_last: bool

    @classmethod
    def of(cls, measurement: Measurement) -> "Occasion":
        trainer = measurement.trainer
        if trainer.state.fn != "fit":
            return cls("test" if trainer.testing else "validation", None, True)
        if measurement.ends_training:
            return cls("validation", trainer.current_epoch, True)
        epochs = trainer.current_epoch + 1
        is_last = (
            0 < (trainer.max_epochs or 0) <= epochs
            or 0 <= trainer.max_steps <= trainer.global_step
            or trainer.should_stop
        )
        return cls("validation", epochs, is_last)


def has_examples(outcomes: Outcomes) -> bool:
    """Whether each entry is one example with one class."""
    return outcomes.are_independent and not outcomes.is_multilabel


def held_out_log(
    held_out: HeldOutBatch,
    measurement: Measurement,
    train: ExampleLog | None,
    earlier: ExampleRecord | None,
    kind: type[Log],
) -> Log:
    """A log of bounded size, which still keeps every copy of a training example that this rank knows of."""

    def training_fingerprints() -> Integers:
        scores = None if train is None else train.scores()
        if train is None or scores is None or are_repeats_natural(scores, train.profiles, MAX_HELD_OUT_EXAMPLES):
            return np.zeros(0, dtype=np.int64)
        return np.setdiff1d(np.append(scores.fingerprint, earlier.latest.fingerprint if earlier else UNKNOWN), UNKNOWN)

    sources, call = measurement.splits.sources, held_out.call
    if held_out.sample is None:
        source = sources.of_running_pass(call)
    else:
        source = sources.of_probe("held out", held_out.sample, call)
    return kind(source, MAX_HELD_OUT_EXAMPLES // measurement.ranks.count, cache(training_fingerprints))


def needed_inputs(log: ExampleLog | None, call: ModelCall, batch: Any, trainer: Trainer) -> InputSummary | None:
    """A summary of the batch's inputs, unless the log has one. Call this before the model can edit the batch."""
    if log is None or not log.needs_inputs(example_count(batch)):
        return None
    steps = ancestors([call.inputs] if call.inputs else [])
    with nullcontext() if all(step.name in _WITHOUT_EFFECTS for step in steps) else evaluating(trainer):
        return log.summary_of(example_inputs(call, batch))


def as_split(name: str, counts: OutcomeCounts, examples: SplitExamples | None) -> Split:
    """With several labels, a class's examples are those that have it."""
    totals = counts.positives()
    confusions = None if counts.is_multilabel else Confusions(*(column.numpy() for column in counts.confusions()))
    known = () if examples is None else (examples.record, examples.profiles, examples.size)
    return Split(name, totals.examples.numpy(), totals.errors.numpy(), confusions, *known)
