"""Per-class generalization gaps during training."""

import operator
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any, Literal

import torch
from torch import Tensor

from lightning_bounds.classwise.gaps import ClassGaps, class_gaps, normalised_weights
from lightning_bounds.classwise.tally import OutcomeCounts
from lightning_bounds.dashboard.wording import AUGMENTED
from lightning_bounds.discovery.call import ModelCall
from lightning_bounds.engine.callback import MeasuringCallback
from lightning_bounds.engine.failure import Failure, attempt
from lightning_bounds.engine.held_out import HeldOutBatch
from lightning_bounds.engine.options import PROBE_SIZE, Options
from lightning_bounds.engine.quantity import Moment, Quantity, Reading
from lightning_bounds.engine.schedule import Schedule
from lightning_bounds.errors import CannotMeasureError, ConfigurationError
from lightning_bounds.graph.inputs import cloned
from lightning_bounds.quantities.class_gap.groups import GroupBy, Grouping
from lightning_bounds.quantities.class_gap.values import gap_reading
from lightning_bounds.quantities.classes import ClassTags, real_class_sizes, require_classifier
from lightning_bounds.sampling.points import differs_in_scale

SubtaskWeights = Sequence[float] | Mapping[str | int, float]

_OTHER_SCALE = (
    "Prepared as validation prepares its batches, the training examples reach the model on another scale, so the "
    "class gaps may be wrong. Pass training examples in the form of the first validation loader's as `train_loader=`."
)


@dataclass
class _Side:
    """One rank's counts on one loader."""

    counts: OutcomeCounts = field(default_factory=OutcomeCounts)
    is_distinct_on_ranks: bool = False
    failure: Failure | None = None


@dataclass
class _Part:
    train: _Side = field(default_factory=_Side)
    held_out: dict[int, _Side] = field(default_factory=partial(defaultdict, _Side))
    class_sizes: dict[int, float] | None = None
    origin: str = ""
    is_augmented: bool = False
    is_on_another_scale: bool = False


def _pooled(sides: list[_Side], split: str) -> OutcomeCounts:
    for side in sides:
        if side.failure is not None:
            side.failure.throw()
    counts = [side.counts for side in sides if side.counts.classes]
    if not counts:
        raise CannotMeasureError(f"The {split} loader gave no examples.")
    # Without a distributed sampler every rank may hold the same data, which must not narrow the intervals.
    are_replicas = not sides[0].is_distinct_on_ranks and all(map(counts[0].equals, counts))
    return counts[0] if are_replicas else reduce(operator.add, counts)


class ClassGap(Quantity):
    title = "class gap"
    uses_held_out = True
    uses_every_loader = True
    uses_training_data = True

    def __init__(self, class_names: Sequence[str] | None, grouping: Grouping, subtask: SubtaskWeights | None) -> None:
        self._tags = ClassTags(class_names)
        self._grouping = grouping
        self._subtask = subtask
        self.latest: ClassGaps | None = None
        self.keys = (
            "class_gap/worst",
            "class_gap/mean",
            "class_gap/overall",
            "class_gap/reweighted",
            "class_gap/outliers",
        )
        self.keys += ("group_gap/worst",) * grouping.is_wanted
        if subtask is not None:
            self.keys += tuple(f"subtask_gap/{end}" for end in ("error", "error_low", "error_high", "to_training"))

    def _subtask_weights(self, classes: int) -> Tensor | None:
        if not isinstance(self._subtask, Mapping):
            return None if self._subtask is None else normalised_weights(self._subtask, classes)
        given = {self._tags.index_of(name): weight for name, weight in self._subtask.items()}
        if outside := given.keys() - range(classes):
            raise ConfigurationError(f"`subtask_weights` names class {outside.pop()}, but there are {classes} classes.")
        return normalised_weights([given.get(index, 0.0) for index in range(classes)], classes)

    def _count(self, counts: OutcomeCounts, call: ModelCall, batch: Any) -> None:
        groups = self._grouping.of(batch) if self._grouping.is_wanted else None
        counts.add(call.outcomes(batch), groups)

    def check(self, moment: Moment) -> tuple[str, ...]:
        require_classifier(moment)
        counts = OutcomeCounts()
        with moment.evaluating():
            self._count(counts, moment.call, cloned(moment.call.first_batch))
            self._tags.require_classes(counts.classes)
            self._subtask_weights(counts.classes)
            if not moment.splits.copies_training_batches:
                probe = moment.splits.for_class_gap(moment.call)
                if self._grouping.is_wanted:
                    probe.visit(self._grouping.of)
        needs_interval = ("/outliers", "_low", "_high")
        return tuple(key for key in self.keys if counts.are_independent or not key.endswith(needs_interval))

    def start(self, moment: Moment) -> _Part:
        require_classifier(moment)
        part = _Part()
        with moment.evaluating():
            probe = moment.splits.for_class_gap(moment.call)
            probe.visit(partial(self._count, part.train.counts, moment.call))
            part.is_on_another_scale = attempt(partial(differs_in_scale, moment.call, probe.first_batch)) is True
        part.train.is_distinct_on_ranks = probe.is_distinct_on_ranks
        part.class_sizes, part.origin, part.is_augmented = probe.class_sizes, probe.origin, probe.is_augmented
        return part

    def add(self, part: _Part, held_out: HeldOutBatch, moment: Moment) -> None:
        def count() -> None:
            with torch.inference_mode(False):
                outcomes = held_out.outcomes()
                side.counts.add(outcomes, self._grouping.of(held_out.batch) if self._grouping.is_wanted else None)

        side = part.held_out[held_out.loader]
        side.is_distinct_on_ranks = held_out.is_distinct_on_ranks
        side.failure = side.failure or attempt(count)

    def finish(self, parts: list[_Part], memory: dict[str, Any]) -> Reading:
        train = _pooled([part.train for part in parts], "training")
        self._tags.require_classes(train.classes)
        own = [part.train.counts.totals().examples if part.train.counts.classes else None for part in parts]
        sizes = real_class_sizes(zip((part.class_sizes for part in parts), own, strict=True), train.classes)
        weights = self._subtask_weights(train.classes)

        def read(loader: int) -> Reading:
            held_out = _pooled([part.held_out[loader] for part in parts], "held-out")
            gaps = class_gaps(train, held_out, train_class_sizes=sizes, subtask_weights=weights)
            self.latest = self.latest if loader else gaps
            has_intervals = train.are_independent and held_out.are_independent
            return gap_reading(gaps, self._tags, self._grouping, memory, loader, has_intervals=has_intervals)

        reading = read(0)
        for loader in sorted({loader for part in parts for loader in part.held_out} - {0}):
            if isinstance(other := attempt(partial(read, loader)), Failure):
                reading.warnings.append(f"No class gap for held-out loader #{loader}. {other.error}")
            else:
                reading.values.update(other.values)
                reading.notes.append("The class gaps of held-out loader n, counted from 0, are under `loader<n>_...`.")
        counted = train.totals().examples
        examples = float(counted.max() if train.is_multilabel else counted.sum())
        is_augmented = any(part.is_augmented for part in parts)
        reading.values.update({"class_gap_probe/examples": examples, "class_gap_probe/augmented": float(is_augmented)})
        unit = "" if train.are_independent else " pixels or tokens"
        reading.notes.insert(0, f"The training side of the class gap is {parts[0].origin} ({examples:,.0f}{unit}).")
        if not train.are_independent:
            reading.notes.append("Pixels or tokens of one example are not independent, so the gaps have no intervals.")
        if any(part.is_on_another_scale for part in parts):
            reading.warnings.append(_OTHER_SCALE)
        if is_augmented:
            reading.warnings.append(AUGMENTED)
        return reading


class ClassGapMonitor(MeasuringCallback):
    """Logs each class's validation error and loss minus its training error and loss, with 95% intervals.

    Also its recall and specificity gaps, and which classes differ from the overall gap by more than chance. These are
    measurements. Both splits are measured in eval mode on the same weights. Targets may be one class per example,
    several labels per example, or a class per pixel or token; the last get no intervals.

    Args:
        class_names: One name per class, in label order. By default a class is logged under its index.
        train_loader: Clean training examples to measure on, all of them; or the name of a method of the DataModule
            or LightningModule that returns their loader. By default, a sample of the Trainer's training data.
        probe_size: The size of that sample, which is fixed and stratified by class.
        group_by: Also log the gap of each group. The position or key of the batch's item that holds an integer or a
            string per example, or a function of the batch that returns them.
        group_names: The names of the groups 0, 1, ...
        subtask_weights: Also log the gap of a sub-task: one weight per class, or a dict from some classes' names or
            labels to theirs. They are scaled to add up to 1.
        ignore_index: A label to leave out, where the step's loss does not reveal it.
        submodule: Dotted name of the part of the LightningModule to measure.
        batch_fn: `batch -> (inputs, targets)`, where the step's own way cannot be inferred.
        output_fn: `output -> logits`, likewise.
        every_n_epochs: Measure in every nth epoch. By default, at each validation.
        every_n_train_steps: Measure after every nth optimizer step instead.
        prefix: Put before every key, as it is.
        on_unsupported: Whether what cannot be measured ends the run before training, or is explained once.
        summary: End training with a short table in the terminal.
    """

    def __init__(
        self,
        *,
        class_names: Sequence[str] | None = None,
        train_loader: Any = None,
        probe_size: int = PROBE_SIZE,
        group_by: GroupBy | None = None,
        group_names: Sequence[str] | None = None,
        subtask_weights: SubtaskWeights | None = None,
        ignore_index: int | None = None,
        submodule: str | None = None,
        batch_fn: Callable[[Any], tuple[Any, Any]] | None = None,
        output_fn: Callable[[Any], Tensor] | None = None,
        every_n_epochs: int | None = None,
        every_n_train_steps: int | None = None,
        prefix: str = "",
        on_unsupported: Literal["raise", "warn"] = "raise",
        summary: bool = True,
    ) -> None:
        schedule = Schedule(every_n_epochs, every_n_train_steps)
        self._class_gap = ClassGap(class_names, Grouping(group_by, group_names), subtask_weights)
        options = Options(
            submodule,
            batch_fn,
            output_fn,
            schedule,
            prefix,
            on_unsupported,
            summary,
            train_loader=train_loader,
            probe_size=probe_size,
            ignore_index=ignore_index,
        )
        super().__init__(options, [self._class_gap])

    @property
    def class_gaps(self) -> ClassGaps | None:
        """The last measurement in this process, for every class."""
        return self._class_gap.latest
