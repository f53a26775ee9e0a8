"""Per-class generalization gaps during training."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from lightning_bounds.callbacks.base import MeasuringCallback
from lightning_bounds.callbacks.classes import (
    MAX_LOGGED_CLASSES,
    NEWLY_FOLLOWED,
    ClassTags,
    logged_classes,
    pooled,
    require_classifier,
)
from lightning_bounds.callbacks.options import PROBE_SIZE, Options
from lightning_bounds.callbacks.quantity import HeldOutBatch, Moment, Quantity, Reading
from lightning_bounds.callbacks.schedule import Schedule
from lightning_bounds.classwise.counts import ClassCounts, ClassTotals
from lightning_bounds.classwise.gaps import ClassGaps, class_gaps
from lightning_bounds.dashboard.tables import AUGMENTED


@dataclass
class _Side:
    """One rank's counts on one split."""

    counts: ClassCounts | None = None
    is_distinct_on_ranks: bool = False

    def update(self, logits: Tensor, labels: Tensor) -> None:
        if self.counts is None:
            self.counts = ClassCounts(logits.shape[1], sync_on_compute=False)
        self.counts.update(logits, labels)


@dataclass
class _Part:
    train: _Side = field(default_factory=_Side)
    held_out: _Side = field(default_factory=_Side)
    class_sizes: dict[int, float] | None = None
    origin: str = ""
    is_augmented: bool = False


def _pooled(sides: list[_Side], split: str) -> ClassTotals:
    sums = [None if side.counts is None else side.counts.sums for side in sides]
    return ClassTotals(*pooled(sums, sides[0].is_distinct_on_ranks, split))


def _class_sizes(parts: list[_Part], classes: int) -> Tensor:
    sizes = torch.zeros(classes, dtype=torch.float64)
    for part in parts:
        if part.class_sizes is not None:
            sizes[list(part.class_sizes)] += sizes.new_tensor(list(part.class_sizes.values()))
        elif part.train.counts is not None:
            sizes += part.train.counts.totals().examples
    return sizes


class ClassGap(Quantity):
    title = "class gap"
    keys = ("class_gap/worst", "class_gap/mean", "class_gap/overall")
    uses_held_out = True
    uses_training_data = True

    def __init__(self, class_names: Sequence[str] | None) -> None:
        self._tags = ClassTags(class_names)
        self.latest: ClassGaps | None = None

    def check(self, moment: Moment) -> tuple[str, ...]:
        self._tags.check(moment)
        if not moment.splits.copies_training_batches:
            with moment.evaluating():
                moment.splits.for_class_gap(moment.call)
        return self.keys

    def start(self, moment: Moment) -> _Part:
        require_classifier(moment)
        call, part = moment.call, _Part()
        with moment.evaluating():
            probe = moment.splits.for_class_gap(call)
            probe.visit(lambda batch: part.train.update(*call.classify(batch)))
        part.train.is_distinct_on_ranks = probe.is_distinct_on_ranks
        part.class_sizes, part.origin, part.is_augmented = probe.class_sizes, probe.origin, probe.is_augmented
        return part

    def add(self, part: _Part, held_out: HeldOutBatch, moment: Moment) -> None:
        with torch.inference_mode(False):
            part.held_out.update(*held_out.classify())
        part.held_out.is_distinct_on_ranks = held_out.is_distinct_on_ranks

    def finish(self, parts: list[_Part], memory: dict[str, Any]) -> Reading:
        train = _pooled([part.train for part in parts], "training")
        held_out = _pooled([part.held_out for part in parts], "held-out")
        classes = len(train.examples)
        self._tags.require_classes(classes)
        gaps = self.latest = class_gaps(train, held_out, train_class_sizes=_class_sizes(parts, classes))
        is_augmented = any(part.is_augmented for part in parts)
        reading = Reading(dict(zip(self.keys, (gaps.worst, gaps.mean, gaps.overall), strict=True)))
        for index in logged_classes(gaps.error.value, memory, "followed_classes"):
            for name, estimate in (("error", gaps.error), ("loss", gaps.loss)):
                for suffix, values in (("", estimate.value), ("_low", estimate.low), ("_high", estimate.high)):
                    reading.values[f"class_gap_{name}{suffix}/{self._tags[index]}"] = float(values[index])
        reading.values["class_gap_probe/examples"] = float(train.examples.sum())
        reading.values["class_gap_probe/augmented"] = float(is_augmented)
        reading.notes.append(f"The training side of the class gap is {parts[0].origin} ({train.examples.sum():,.0f}).")
        if missing := gaps.error.value.isnan().nonzero().flatten().tolist():
            names = ", ".join(self._tags[index] for index in missing[:5]) + (", ..." if len(missing) > 5 else "")
            reading.notes.append(
                f"Classes without examples in one of the splits have no gap ({len(missing):,}): {names}"
            )
        if classes > MAX_LOGGED_CLASSES:
            reading.notes.append(
                f"Of the {classes:,} classes, those that have been among the {NEWLY_FOLLOWED} worst get their own "
                f"keys, up to {MAX_LOGGED_CLASSES}. The monitor's `class_gaps` holds them all."
            )
        if is_augmented:
            reading.warnings.append(AUGMENTED)
        return reading


class ClassGapMonitor(MeasuringCallback):
    """Logs each class's validation error and loss minus its training error and loss, with 95% intervals.

    These are measurements. Both splits are measured in eval mode on the same weights.

    Args:
        class_names: One name per class, in label order. By default a class is logged under its index.
        train_loader: Clean training examples to measure on, all of them; or the name of a method of the DataModule
            or LightningModule that returns their loader. By default, a sample of the Trainer's training data.
        probe_size: The size of that sample, which is fixed and stratified by class.
        submodule: Dotted name of the part of the LightningModule to measure.
        batch_fn: `batch -> (inputs, targets)`, where the step's own way cannot be inferred.
        output_fn: `output -> logits`, likewise.
        every_n_epochs: Measure in every nth epoch. By default, at each validation.
        every_n_train_steps: Measure after every nth optimizer step instead.
        prefix: Put before every key, as it is.
        on_unsupported: Whether what cannot be measured ends the run before training, or is explained once.
    """

    def __init__(
        self,
        *,
        class_names: Sequence[str] | None = None,
        train_loader: Any = None,
        probe_size: int = PROBE_SIZE,
        submodule: str | None = None,
        batch_fn: Callable[[Any], tuple[Any, Any]] | None = None,
        output_fn: Callable[[Any], Tensor] | None = None,
        every_n_epochs: int | None = None,
        every_n_train_steps: int | None = None,
        prefix: str = "",
        on_unsupported: Literal["raise", "warn"] = "raise",
    ) -> None:
        schedule = Schedule(every_n_epochs, every_n_train_steps)
        self._class_gap = ClassGap(class_names)
        options = Options(submodule, batch_fn, output_fn, schedule, prefix, on_unsupported, train_loader, probe_size)
        super().__init__(options, [self._class_gap])

    @property
    def class_gaps(self) -> ClassGaps | None:
        """The last measurement in this process, for every class."""
        return self._class_gap.latest
