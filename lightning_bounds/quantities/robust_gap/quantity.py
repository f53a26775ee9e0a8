"""The error with and without attack on both splits, and the gaps between the splits."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_bounds.dashboard.notes import NoteKind
from lightning_bounds.engine import trainer_access
from lightning_bounds.engine.held_out import HeldOutBatch
from lightning_bounds.engine.measurement import Measurement
from lightning_bounds.engine.quantity import Quantity, Reading
from lightning_bounds.engine.ranks import RankCounts, pooled
from lightning_bounds.engine.splits import Probe
from lightning_bounds.errors import CannotMeasureError, ConfigurationError
from lightning_bounds.graph.inputs import example_count
from lightning_bounds.quantities.class_gap.values import interval_values
from lightning_bounds.quantities.classes import ClassTags, FollowedClasses, real_class_sizes
from lightning_bounds.quantities.robust_gap.inputs import require_the_steps_classifier, units_note, victim_of
from lightning_bounds.robustness.attack import Attack
from lightning_bounds.robustness.gaps import Risks, RobustGaps, attack_counts, robust_gaps
from lightning_bounds.robustness.threat import Threat, checked_radii
from lightning_bounds.robustness.victim import differentiating
from lightning_bounds.sampling.loaders import is_indexable

_AUGMENTED = (
    "The attacked training examples are augmented, so the natural and the robust gap read low. Pass clean ones as "
    "`train_loader=`."
)
_NO_TRAINING_DATA = (
    "There is no training data, so only the held-out error is measured under attack. For the gaps, pass it to the "
    "monitor as `train_loader=`."
)
_STALLED = (
    "The gradient is exactly 0 at most of the examples that withstood the attack, so the adversarial risk may read "
    "far too low. Look for rounding, thresholds or dead units in the model."
)


@dataclass
class _Part:
    threat: Threat
    note: str
    train: RankCounts[Tensor] = field(default_factory=RankCounts)
    held_out: RankCounts[Tensor] = field(default_factory=RankCounts)
    class_sizes: dict[int, float] | None = None
    origin: str | None = None  # Of the training sample, if there is one.
    is_augmented: bool = False
    wanted_from_stream: int = 0


def _values(kind: str, overall: Risks, by_class: Risks, tags: list[tuple[int, str]]) -> dict[str, float]:
    ends = {"": overall.gap.value, "_low": overall.gap.low, "_high": overall.gap.high}
    values = {f"robust/{kind}gap{end}": float(value) for end, value in ends.items()}
    for split in ("validation", "train"):
        values[f"robust/{kind}{split}_risk"] = float(getattr(overall, split))
        values |= {f"robust_{kind}{split}_risk/{tag}": float(getattr(by_class, split)[index]) for index, tag in tags}
    return values | interval_values(f"robust_{kind}gap", by_class.gap, tags)


class RobustGap(Quantity):
    """Each rank attacks its share of a fixed sample of each split."""

    title = "robust gap"
    keys = ("robust/gap", "robust/natural_gap", "robust/validation_risk", "robust/train_risk")
    state: FollowedClasses
    on_every_rank = True
    in_other_modes = "refused"
    uses_held_out = True
    uses_training_data = True

    def __init__(
        self, epsilon: float, threats: Sequence[Threat], search: Attack, size: int, class_names: Iterable[str] | None
    ) -> None:
        """Of several `threats`, the first whose range holds the training sample is taken."""
        self._radius = checked_radii(epsilon)
        if self._radius.ndim:
            raise ConfigurationError(f"`epsilon` must be one number, got {epsilon!r}. Use a monitor for each radius.")
        self._threats, self._search, self._size = threats, search, size
        self._tags = ClassTags(class_names)
        self.state = FollowedClasses("least_robust_classes")
        self.latest: RobustGaps | None = None

    def check(self, measurement: Measurement) -> tuple[str, ...]:
        self._tags.check(measurement)
        with measurement.evaluating():
            require_the_steps_classifier(measurement)
            if measurement.splits.has_training_data and not measurement.splits.copies_training_batches:
                measurement.splits.training(measurement.call)
            victim, labels = victim_of(measurement, measurement.call.first_batch)
            if len(labels):
                self._threats[-1].require_admits(victim.source)
                with differentiating(measurement.call.network.root):
                    # Aimed at the predictions, so that a gradient is taken even if all of them are wrong.
                    predictions = victim.logits(victim.source, torch.arange(len(labels))).argmax(1)
                    Attack(1, 1).run(victim, predictions, self._radius, self._threats[-1])
        return self.keys

    def measure(self, measurement: Measurement) -> _Part:
        self._tags.check(measurement)
        with measurement.evaluating():
            require_the_steps_classifier(measurement)
            splits, samples = measurement.splits, []
            probe = splits.training(measurement.call) if splits.has_training_data else None
            # The start of the user's own pass would not do: validation data are often sorted by class.
            is_sampled = any(map(is_indexable, trainer_access.held_out_loaders(measurement.trainer)[:1]))
            held_out = splits.held_out() if is_sampled else None
            part = self._new_part(measurement, probe or held_out, "training" if probe else "held-out")
            if probe is not None:
                part.class_sizes, part.origin, part.is_augmented = probe.class_sizes, probe.origin, probe.is_augmented
                samples.append((probe, part.train))
            if held_out is not None:
                samples.append((held_out, part.held_out))
            else:
                part.wanted_from_stream = self._size
            for sample, side in samples:
                sample.visit(partial(self._attack, measurement, part.threat, side))
                side.is_distinct = sample.is_distinct_on_ranks
        return part

    def add(self, part: _Part, held_out: HeldOutBatch, measurement: Measurement) -> None:
        count = min(part.wanted_from_stream, example_count(held_out.batch))
        if count > 0:
            with measurement.evaluating():
                self._attack(measurement, part.threat, part.held_out, held_out.batch, count)
            part.wanted_from_stream -= count

    def _new_part(self, measurement: Measurement, sample: Probe | None, split: str) -> _Part:
        """Settle the input range, and say what `epsilon` means on these inputs."""
        threats, ends = list(self._threats), list[float]()

        def include(batch: Any) -> None:
            source = victim_of(measurement, batch)[0].source
            if len(source):
                threats[:-1] = [threat for threat in threats[:-1] if threat.admits(source)]
                ends.extend(threats[-1].extent(source)[:2])

        if sample is not None:
            sample.visit(include)
        if not ends:  # This rank's share of a small sample may be empty.
            include(measurement.call.first_batch)
        extent = min(ends, default=0.0), max(ends, default=0.0)
        return _Part(threats[0], units_note(measurement, threats[0], float(self._radius), split, *extent))

    def _attack(
        self, measurement: Measurement, threat: Threat, side: RankCounts[Tensor], batch: Any, limit: int | None = None
    ) -> None:
        victim, labels = victim_of(measurement, batch, limit)
        if len(labels) == 0:
            return
        self._threats[-1].require_admits(victim.source)
        with differentiating(measurement.call.network.root):
            side.add(attack_counts(self._search.run(victim, labels, self._radius, threat), labels))

    def finish(self, parts: list[_Part], loader: int) -> Reading:
        first = parts[0]
        if len({(part.threat.lowest, part.threat.highest) for part in parts}) > 1:
            raise CannotMeasureError("Only some ranks' inputs lie in [0, 1]. Pass `input_range=`, or None for none.")
        held_out = pooled([part.held_out for part in parts], "held-out")
        train = pooled([part.train for part in parts], "training") if first.origin else torch.zeros_like(held_out)
        known = ((part.class_sizes, None if part.train.counts is None else part.train.counts[0]) for part in parts)
        gaps = self.latest = robust_gaps(train, held_out, train_class_sizes=real_class_sizes(known, train.shape[1]))
        by_class = gaps.adversarial_by_class
        logged = self.state.updated(by_class.gap.value if first.origin else by_class.validation)
        tags = [(index, self._tags[index]) for index in logged]
        values = _values("", gaps.adversarial, gaps.adversarial_by_class, tags)
        values |= _values("natural_", gaps.natural, gaps.natural_by_class, tags)
        for split in ("validation", "train"):
            turned = values[f"robust/{split}_risk"] - values[f"robust/natural_{split}_risk"]
            values[f"robust/turned_{split}_risk"] = turned
        is_augmented = any(part.is_augmented for part in parts)
        values["robust_probe/train_examples"] = float(train[0].sum())
        values["robust_probe/validation_examples"] = float(held_out[0].sum())
        values["robust_probe/augmented"] = float(is_augmented)
        others = f" and {first.origin} ({train[0].sum():,.0f})" if first.origin else ""
        cost = (
            f"Attacking {held_out[0].sum():,.0f} held-out examples{others}, each "
            f"with up to {self._search.restarts} x {self._search.steps} steps. A stronger attack may find more."
        )
        examples, _, broken, stalled = (train + held_out).sum(1).tolist()
        reading = Reading(values)
        reading.note("units of the radius", first.note)
        reading.note("attacked examples", cost)
        if not first.origin:
            reading.note("training side of the attack", _NO_TRAINING_DATA, NoteKind.OMISSION)
        if is_augmented:
            reading.note("augmentation", _AUGMENTED, NoteKind.RESERVATION)
        if stalled > (examples - broken) / 2:
            reading.note("stalled attack", _STALLED, NoteKind.RESERVATION)
        return reading
