"""A regression's held-out loss minus its training loss."""

import math
import statistics
from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import ref

import numpy as np
import torch

from lightning_bounds.classwise.losses import MIN_EXAMPLES, GroupedLosses, LossTotals, gap_interval
from lightning_bounds.classwise.tally import Group
from lightning_bounds.dashboard.keys import for_loader
from lightning_bounds.dashboard.notes import NoteKind
from lightning_bounds.dashboard.wording import AUGMENTED, listed
from lightning_bounds.diagnosis.evidence import Evidence, Split
from lightning_bounds.engine.held_out import HeldOutBatch
from lightning_bounds.engine.measurement import Measurement
from lightning_bounds.engine.quantity import Quantity, Reading
from lightning_bounds.engine.ranks import RankCounts, pooled
from lightning_bounds.engine.splits import Probe
from lightning_bounds.errors import CannotMeasureError
from lightning_bounds.graph.inputs import cloned, example_count
from lightning_bounds.quantities.class_gap.diagnosing import Occasion, held_out_log, needed_inputs
from lightning_bounds.quantities.class_gap.groups import Grouping
from lightning_bounds.quantities.class_gap.records import Records
from lightning_bounds.quantities.regression.baseline import loss_of_the_mean
from lightning_bounds.quantities.regression.findings import LossCourse, Losses, regression_findings
from lightning_bounds.quantities.regression.log import LossLog, LossTally, regression_columns


@dataclass
class _Side:
    """One rank's results on one split. `is_distinct` says that no other rank was given the same examples."""

    tally: LossTally = field(default_factory=LossTally)
    is_distinct: bool = False
    log: LossLog | None = None


@dataclass
class LossPart:
    train: _Side
    baseline: float | None
    origin: str
    is_augmented: bool
    may_be_augmented: bool
    occasion: Occasion
    held_out: dict[int, _Side] = field(default_factory=partial(defaultdict, _Side))


class LossGap(Quantity):
    title = "loss gap"
    state: LossCourse
    keys = tuple(f"loss_gap/{name}" for name in ("overall", "overall_low", "overall_high", "train", "validation"))

    def __init__(self, grouping: Grouping) -> None:
        self._grouping = grouping
        self._records = Records()
        self._baseline: tuple[ref[Probe], float | None] | None = None
        self.state = LossCourse()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_baseline": None}

    def _groups(self, batch: Any) -> list[Group]:
        return self._grouping.of(batch) if self._grouping.is_wanted else []

    def check(self, measurement: Measurement) -> tuple[str, ...]:
        if measurement.trainer.current_epoch == 0 and not measurement.trainer.ckpt_path:
            self.state, self._records = LossCourse(), Records()  # Another run says nothing about this one.
        with measurement.evaluating():
            self._groups(cloned(measurement.call.first_batch))
            if not measurement.splits.copies_training_batches:
                probe = measurement.splits.training(measurement.call)
                if self._grouping.is_wanted:
                    probe.visit(self._groups)
        return self.keys

    def measure(self, measurement: Measurement) -> LossPart:
        call = measurement.call

        def score(batch: Any) -> None:
            groups, inputs = self._groups(batch), needed_inputs(log, call, batch, measurement.trainer)
            examples, results = example_count(batch), call.losses_of(batch)
            train.tally.add(results[0], groups)
            log.add_results(results, examples, inputs)

        with measurement.evaluating():
            probe = measurement.splits.training(call)
            log = LossLog(measurement.splits.sources.of_probe("train", probe, call))
            train = _Side(is_distinct=probe.is_distinct_on_ranks, log=log)
            probe.visit(score)
            if self._baseline is None or self._baseline[0]() is not probe or call.may_drift:
                self._baseline = ref(probe), loss_of_the_mean(call, probe)
        may_be_augmented, occasion = probe.is_augmented or probe.is_copied, Occasion.of(measurement)
        return LossPart(train, self._baseline[1], probe.origin, probe.is_augmented, may_be_augmented, occasion)

    def add(self, part: LossPart, held_out: HeldOutBatch, measurement: Measurement) -> None:
        if held_out.call.require_loss().outline != measurement.call.require_loss().outline:
            raise CannotMeasureError("The step has another loss here than on the first held-out loader.")
        side = part.held_out[held_out.loader]
        side.is_distinct = held_out.is_distinct_on_ranks
        with torch.inference_mode(False):
            groups, results = self._groups(held_out.batch), held_out.losses()
            side.tally.add(results[0][: held_out.examples], groups)
            if held_out.loader == 0:
                earlier = self._records.by_split.get("train")
                side.log = side.log or held_out_log(held_out, measurement, part.train.log, earlier, LossLog)
                inputs = needed_inputs(side.log, held_out.call, held_out.batch, measurement.trainer)
                side.log.add_results(results, held_out.examples, inputs)

    def finish(self, parts: list[LossPart], loader: int) -> Reading:
        sides = [part.train for part in parts], [part.held_out[loader] for part in parts]
        train, held_out = _pooled(sides[0], "training"), _pooled(sides[1], "held-out")
        baselines = [part.baseline for part in parts if part.baseline is not None]
        losses = Losses(
            train.by_group[None], held_out.by_group[None], statistics.fmean(baselines) if baselines else None
        )
        if not math.isfinite(losses.train.mean + losses.held_out.mean):
            raise CannotMeasureError("The step's loss is NaN or infinite for some examples.")
        reading = self._reading(train, held_out, loader)
        if loader:
            return reading
        if losses.baseline is not None:
            reading.values["loss_gap/baseline"] = losses.baseline
        first = parts[0]
        text = f"The training side of the loss gap is {first.origin} ({losses.train.examples:,})."
        reading.note("training side", text)
        if any(part.is_augmented for part in parts):
            reading.note("augmentation", AUGMENTED, NoteKind.RESERVATION)
        splits = (
            self._split("train", sides[0], losses.train, reading),
            self._split(first.occasion.held_out, sides[1], losses.held_out, reading),
        )
        when, may_be_augmented = first.occasion, any(part.may_be_augmented for part in parts)
        evidence = Evidence(splits[0], splits[1], splits[0].examples, str, when.epochs, when.is_last, may_be_augmented)
        reading.findings = regression_findings(evidence, losses, self.state)
        return reading

    def _reading(self, train: GroupedLosses, held_out: GroupedLosses, loader: int) -> Reading:
        means = {"loss_gap/train": train.by_group[None].mean, "loss_gap/validation": held_out.by_group[None].mean}
        reading, without_interval = Reading(means), list[str]()
        groups = sorted(
            (group for group in train.by_group if group is not None and group in held_out.by_group), key=str
        )
        tags: dict[Group | None, str] = dict(zip(groups, self._grouping.tags(groups), strict=True))
        for group in (None, *groups):
            key = "loss_gap/overall{}" if group is None else "group_gap_loss{}/"
            seen, unseen = train.by_group[group], held_out.by_group[group]
            interval = gap_interval(seen, unseen)
            ends = {"": unseen.mean - seen.mean, **dict(zip(("_low", "_high"), interval or (), strict=False))}
            reading.values |= {key.format(end) + tags.get(group, ""): value for end, value in ends.items()}
            without_interval += [tags.get(group, "overall")] * (interval is None)
        if without_interval:
            text = (
                f"A loss gap has no interval with fewer than {MIN_EXAMPLES} examples in a split, or where a few "
                f"examples make up so much of the loss that its mean cannot be estimated: {listed(without_interval)}"
            )
            reading.note(for_loader("loss intervals", loader), text, NoteKind.OMISSION)
        if self._grouping.is_wanted and not groups:
            text = "No group has examples in both splits, so there is no gap by group."
            reading.note(for_loader("groups", loader), text, NoteKind.RESERVATION)
        return reading

    def _split(self, name: str, sides: list[_Side], totals: LossTotals, reading: Reading) -> Split:
        examples = self._records.updated(name, [side.log for side in sides], sides[0].is_distinct, reading)
        assert examples is not None
        reading.examples[name] = regression_columns(examples.record)
        counts = np.array([float(totals.examples)]), np.zeros(1)
        return Split(name, *counts, None, examples.record, examples.profiles, examples.size)


def _pooled(sides: list[_Side], split: str) -> GroupedLosses:
    totals = [side.tally.totals() for side in sides]
    return pooled(
        [RankCounts(t if t.by_group else None, s.is_distinct) for t, s in zip(totals, sides, strict=True)], split
    )
