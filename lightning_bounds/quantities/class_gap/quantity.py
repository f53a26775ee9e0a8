"""Each class's held-out error and loss minus its training error and loss."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_bounds.arguments import plain_values
from lightning_bounds.classwise.gaps import ClassGaps, class_gaps, normalised_weights
from lightning_bounds.classwise.tally import OutcomeCounts
from lightning_bounds.dashboard.keys import for_loader
from lightning_bounds.dashboard.notes import NoteKind
from lightning_bounds.dashboard.wording import AUGMENTED
from lightning_bounds.diagnosis.evidence import Evidence
from lightning_bounds.diagnosis.examples import weight_before_memorising
from lightning_bounds.engine.held_out import HeldOutBatch
from lightning_bounds.engine.measurement import Measurement
from lightning_bounds.engine.quantity import Quantity, Reading
from lightning_bounds.engine.ranks import RankCounts, pooled
from lightning_bounds.errors import ConfigurationError
from lightning_bounds.graph.inputs import cloned, example_count
from lightning_bounds.isolation.pooling import quick_pooling
from lightning_bounds.quantities.class_gap.diagnosing import (
    ClassGapState,
    Occasion,
    as_split,
    has_examples,
    held_out_log,
    needed_inputs,
)
from lightning_bounds.quantities.class_gap.groups import Grouping
from lightning_bounds.quantities.class_gap.log import ExampleLog
from lightning_bounds.quantities.class_gap.values import errors_and_gaps, gap_reading
from lightning_bounds.quantities.class_pictures import for_figures
from lightning_bounds.quantities.classes import ClassTags, real_class_sizes
from lightning_bounds.sampling.names import declared_names
from lightning_bounds.sampling.points import differs_in_scale
from lightning_bounds.targets.outcomes import Form, Outcomes

SubtaskWeights = Sequence[float] | Mapping[str | int, float]

_OTHER_SCALE = (
    "Prepared as validation prepares its batches, the training examples reach the model on another scale, so the "
    "class gaps may be wrong. Pass training examples in the form of the first validation loader's as `train_loader=`."
)


@dataclass
class _Part:
    train: RankCounts[OutcomeCounts]
    class_sizes: dict[int, float] | None
    origin: str
    is_augmented: bool
    occasion: Occasion
    may_be_augmented: bool
    population: int | None
    scored: int = 0
    is_on_another_scale: bool = False
    declared_names: Sequence[Sequence[str]] = ()
    train_log: ExampleLog | None = None
    held_out_log: ExampleLog | None = None
    held_out: dict[int, RankCounts[OutcomeCounts]] = field(default_factory=partial(defaultdict, RankCounts))


class ClassGap(Quantity):
    title = "class gap"
    state: ClassGapState

    def __init__(self, class_names: Iterable[str] | None, grouping: Grouping, subtask: SubtaskWeights | None) -> None:
        self.tags = ClassTags(class_names)
        self.grouping = grouping
        self._subtask = plain_values(subtask)
        self.state = ClassGapState()
        self.latest: ClassGaps | None = None
        self.evidence: Evidence | None = None  # Of the latest measurement, with its confusions and records.
        self.keys = tuple(f"class_gap/{name}" for name in ("worst", "mean", "overall", "reweighted", "outliers"))
        self.keys += ("class_error/worst",)
        self.keys += ("group_gap/worst",) * grouping.is_wanted
        if subtask is not None:
            self.keys += tuple(f"subtask_gap/{end}" for end in ("error", "error_low", "error_high", "to_training"))

    def _subtask_weights(self, classes: int) -> Tensor | None:
        if not isinstance(self._subtask, Mapping):
            return None if self._subtask is None else normalised_weights(self._subtask, classes)
        given = {self.tags.index_of(name): weight for name, weight in self._subtask.items()}
        if outside := given.keys() - range(classes):
            raise ConfigurationError(f"`subtask_weights` names class {outside.pop()}, but there are {classes} classes.")
        return normalised_weights([given.get(index, 0.0) for index in range(classes)], classes)

    def _count(self, tally: RankCounts[OutcomeCounts], batch: Any, score: Callable[[], Outcomes]) -> Outcomes:
        groups = self.grouping.of(batch) if self.grouping.is_wanted else None  # Before the model can edit the batch.
        tally.counts = tally.counts or OutcomeCounts()
        tally.counts.add(outcomes := score(), groups)
        return outcomes

    def check(self, measurement: Measurement) -> tuple[str, ...]:
        if measurement.trainer.current_epoch == 0 and not measurement.trainer.ckpt_path:
            self.state = ClassGapState(self.state.followed)  # Another run says nothing about this one.
        batch = cloned(measurement.call.first_batch)
        measurement.call.require_task()
        with measurement.evaluating():
            counts = self._count(RankCounts(), batch, partial(measurement.call.outcomes, batch))
            self.tags.require_classes(counts.classes)
            self._subtask_weights(counts.classes)
            if not measurement.splits.copies_training_batches:
                probe = measurement.splits.training(measurement.call)
                if self.grouping.is_wanted:
                    probe.visit(self.grouping.of)
        needs_interval = ("/outliers", "_low", "_high")
        return tuple(key for key in self.keys if counts.are_independent or not key.endswith(needs_interval))

    def measure(self, measurement: Measurement) -> _Part:
        call = measurement.call
        call.require_task()

        def count(batch: Any) -> None:
            if probe.is_on_another_scale is None:
                probe.is_on_another_scale = differs_in_scale(call, batch)
            examples, inputs = example_count(batch), needed_inputs(part.train_log, call, batch, measurement.trainer)
            outcomes = self._count(part.train, batch, partial(call.outcomes, batch))
            part.scored += examples
            part.train_log = part.train_log if has_examples(outcomes) else None
            if part.train_log is not None:
                part.train_log.add(outcomes, examples, inputs)

        with measurement.evaluating(), quick_pooling(call.network.root):
            probe = measurement.splits.training(call)
            tally = RankCounts[OutcomeCounts](is_distinct=probe.is_distinct_on_ranks)
            occasion, may_be_augmented = Occasion.of(measurement), probe.is_augmented or probe.is_copied
            part = _Part(
                tally, probe.class_sizes, probe.origin, probe.is_augmented, occasion, may_be_augmented, probe.population
            )
            if call.require_task().form is Form.CLASSES:
                part.train_log = ExampleLog(measurement.splits.sources.of_probe("train", probe, call))
            probe.visit(count)
            part.declared_names = declared_names(measurement.splits.datasets(), measurement.trainer.lightning_module)
        part.is_on_another_scale = bool(probe.is_on_another_scale)
        return part

    def add(self, part: _Part, held_out: HeldOutBatch, measurement: Measurement) -> None:
        part.held_out[held_out.loader].is_distinct = held_out.is_distinct_on_ranks
        with torch.inference_mode(False):
            outcomes = self._count(part.held_out[held_out.loader], held_out.batch, held_out.outcomes)
            if held_out.loader or not has_examples(outcomes):
                return
            earlier = self.state.records.by_split.get("train")
            log = part.held_out_log = part.held_out_log or held_out_log(
                held_out, measurement, part.train_log, earlier, ExampleLog
            )
            inputs = needed_inputs(log, held_out.call, held_out.batch, measurement.trainer)
            log.add(outcomes, example_count(held_out.batch), inputs)

    def finish(self, parts: list[_Part], loader: int) -> Reading:
        train = pooled([part.train for part in parts], "training")
        self.tags.require_classes(train.classes)
        self.tags.adopt(parts[0].declared_names, train.classes)
        known = (
            (part.class_sizes, part.train.counts.totals().examples if part.train.counts else None) for part in parts
        )
        sizes, weights = real_class_sizes(known, train.classes), self._subtask_weights(train.classes)
        held_out = pooled([part.held_out[loader] for part in parts], "held-out")
        gaps = class_gaps(train, held_out, train_class_sizes=sizes, subtask_weights=weights)
        has_intervals = train.are_independent and held_out.are_independent
        reading = gap_reading(gaps, self.tags, self.grouping, self.state.followed, loader, has_intervals=has_intervals)
        if loader:
            reading.unlogged = {}
            reading.notes = [replace(note, subject=for_loader(note.subject, loader)) for note in reading.notes]
            reading.note(
                "loaders' keys", "The class gaps of held-out loader n, counted from 0, are under `loader<n>_...`."
            )
        else:
            self.latest = gaps
            _describe_training_side(reading, train, parts)
            self._diagnose(reading, parts, train, held_out, sizes)
            assert self.evidence is not None
            reading.unlogged |= for_figures(gaps, self.evidence, self.tags)
            reading.class_names = self.tags.shown
            reading.are_names_found = self.tags.names is None and self.tags.shown is not None
        return reading

    def all_class_values(self) -> dict[str, float]:
        return {} if self.latest is None else errors_and_gaps(self.latest, self.tags)

    def _diagnose(
        self, reading: Reading, parts: list[_Part], train: OutcomeCounts, held_out: OutcomeCounts, sizes: Tensor
    ) -> None:
        first, records = parts[0], self.state.records
        name, seen, unseen = first.occasion.held_out, None, None
        if train.are_independent and held_out.are_independent:
            losses = (float(side.loss.sum() / side.examples.sum()) for side in (train.totals(), held_out.totals()))
            logs, weight = [part.train_log for part in parts], weight_before_memorising(*losses)
            seen = records.updated("train", logs, first.train.is_distinct, reading, weight)
            unseen = records.updated(name, [p.held_out_log for p in parts], first.held_out[0].is_distinct, reading)
        # Ranks that all counted the same examples have each added the classes' sizes.
        replicas = sum(float(p.train.counts.totals().examples.sum()) for p in parts if p.train.counts)
        training = as_split("train", train, seen)
        if seen is None:
            scored = sum(part.scored for part in parts) if first.train.is_distinct else first.scored
            training = replace(training, size=first.population, scored=scored)
        self.evidence = Evidence(
            training,
            as_split(name, held_out, unseen),
            (sizes * train.totals().examples.sum() / replicas).numpy(),
            self.tags.name_of,
            first.occasion.epochs,
            first.occasion.is_last,
            any(part.may_be_augmented for part in parts),
        )
        reading.findings = self.state.diagnosis.findings(self.evidence)


def _describe_training_side(reading: Reading, train: OutcomeCounts, parts: list[_Part]) -> None:
    counted = train.totals().examples
    examples = float(counted.max() if train.is_multilabel else counted.sum())
    is_augmented = any(part.is_augmented for part in parts)
    reading.values.update({"class_gap_probe/examples": examples, "class_gap_probe/augmented": float(is_augmented)})
    unit = "" if train.are_independent else " pixels or tokens"
    reading.note("training side", f"The training side of the class gap is {parts[0].origin} ({examples:,.0f}{unit}).")
    if not train.are_independent:
        text = "Pixels or tokens of one example are not independent, so the gaps have no intervals."
        reading.note("dependent entries", text, NoteKind.OMISSION)
    if any(part.is_on_another_scale for part in parts):
        reading.note("scale of the training side", _OTHER_SCALE, NoteKind.RESERVATION)
    if is_augmented:
        reading.note("augmentation", AUGMENTED, NoteKind.RESERVATION)
