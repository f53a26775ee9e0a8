"""Natural and adversarial risk, and their generalization gaps, during training."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from lightning_bounds.engine import trainer_access
from lightning_bounds.engine.callback import MeasuringCallback
from lightning_bounds.engine.held_out import HeldOutBatch
from lightning_bounds.engine.options import Options
from lightning_bounds.engine.quantity import Moment, Quantity, Reading
from lightning_bounds.engine.schedule import Schedule
from lightning_bounds.errors import CannotMeasureError, ConfigurationError
from lightning_bounds.graph.inputs import example_count
from lightning_bounds.quantities.class_gap.values import interval_values
from lightning_bounds.quantities.classes import ClassTags, logged_classes, pooled, real_class_sizes
from lightning_bounds.quantities.robust_gap.inputs import require_the_steps_classifier, units_note, victim_of
from lightning_bounds.robustness.attack import RESTARTS, STEPS, Attack
from lightning_bounds.robustness.gaps import Risks, RobustGaps, attack_counts, robust_gaps
from lightning_bounds.robustness.threat import Norm, PerChannel, Threat, checked_radii
from lightning_bounds.robustness.victim import differentiating
from lightning_bounds.sampling.loaders import is_indexable

ATTACKED_EXAMPLES = 1000

_AUGMENTED = (
    "The attacked training examples are augmented, so the natural and the robust gap read low. Pass clean ones as "
    "`train_loader=`."
)
_STALLED = (
    "The gradient is exactly 0 at most of the examples that withstood the attack, so the adversarial risk may read "
    "far too low. Look for rounding, thresholds or dead units in the model."
)


@dataclass
class _Side:
    """One rank's counts on one split."""

    counts: Tensor | None = None
    is_distinct_on_ranks: bool = False


@dataclass
class _Part:
    threat: Threat
    note: str
    train: _Side = field(default_factory=_Side)
    held_out: _Side = field(default_factory=_Side)
    class_sizes: dict[int, float] | None = None
    origin: str = ""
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
    uses_held_out = True
    uses_training_data = True

    def __init__(
        self, epsilon: float, threats: Sequence[Threat], search: Attack, size: int, class_names: Sequence[str] | None
    ) -> None:
        """Of several `threats`, the first whose range holds the training sample is taken."""
        self._radius = checked_radii(epsilon)
        if self._radius.ndim:
            raise ConfigurationError(f"`epsilon` must be one number, got {epsilon!r}. Use a monitor for each radius.")
        self._threats, self._search, self._size = threats, search, size
        self._tags = ClassTags(class_names)
        self.latest: RobustGaps | None = None

    def check(self, moment: Moment) -> tuple[str, ...]:
        self._tags.check(moment)
        with moment.evaluating():
            require_the_steps_classifier(moment)
            if not moment.splits.copies_training_batches:
                moment.splits.for_class_gap(moment.call)
            victim, labels = victim_of(moment, moment.call.first_batch)
            if len(labels):
                self._threats[-1].require_admits(victim.source)
                with differentiating(moment.call.network.root):
                    # Aimed at the predictions, so that a gradient is taken even if all of them are wrong.
                    predictions = victim.logits(victim.source, torch.arange(len(labels))).argmax(1)
                    Attack(1, 1).run(victim, predictions, self._radius, self._threats[-1])
        return self.keys

    def start(self, moment: Moment) -> _Part:
        self._tags.check(moment)
        with moment.evaluating():
            require_the_steps_classifier(moment)
            probe = moment.splits.for_class_gap(moment.call)
            part = self._new_part(moment, probe.visit)
            part.class_sizes, part.origin, part.is_augmented = probe.class_sizes, probe.origin, probe.is_augmented
            samples = [(probe, part.train)]
            if any(map(is_indexable, trainer_access.held_out_loaders(moment.trainer)[:1])):
                # The start of the user's own pass would not do: validation data are often sorted by class.
                samples.append((moment.splits.held_out(), part.held_out))
            else:
                part.wanted_from_stream = self._size
            for sample, side in samples:
                sample.visit(partial(self._attack, moment, part.threat, side))
                side.is_distinct_on_ranks = sample.is_distinct_on_ranks
        return part

    def add(self, part: _Part, held_out: HeldOutBatch, moment: Moment) -> None:
        count = min(part.wanted_from_stream, example_count(held_out.batch))
        if count > 0:
            with moment.evaluating():
                self._attack(moment, part.threat, part.held_out, held_out.batch, count)
            part.wanted_from_stream -= count

    def _new_part(self, moment: Moment, visit: Callable[[Callable[[Any], None]], None]) -> _Part:
        """Settle the input range, and say what `epsilon` means on these inputs."""
        threats, ends = list(self._threats), list[float]()

        def include(batch: Any) -> None:
            source = victim_of(moment, batch)[0].source
            if len(source):
                threats[:-1] = [threat for threat in threats[:-1] if threat.admits(source)]
                ends.extend(threats[-1].extent(source)[:2])

        visit(include)
        if not ends:  # This rank's share of a small sample may be empty.
            include(moment.call.first_batch)
        extent = min(ends, default=0.0), max(ends, default=0.0)
        return _Part(threats[0], units_note(moment, threats[0], float(self._radius), *extent))

    def _attack(self, moment: Moment, threat: Threat, side: _Side, batch: Any, limit: int | None = None) -> None:
        victim, labels = victim_of(moment, batch, limit)
        if len(labels) == 0:
            return
        self._threats[-1].require_admits(victim.source)
        with differentiating(moment.call.network.root):
            counts = attack_counts(self._search.run(victim, labels, self._radius, threat), labels)
        side.counts = counts if side.counts is None else side.counts + counts

    def finish(self, parts: list[_Part], memory: dict[str, Any]) -> Reading:
        first = parts[0]
        if len({(part.threat.lowest, part.threat.highest) for part in parts}) > 1:
            raise CannotMeasureError("Only some ranks' inputs lie in [0, 1]. Pass `input_range=`, or None for none.")
        train = pooled([part.train.counts for part in parts], first.train.is_distinct_on_ranks, "training")
        held_out = pooled([part.held_out.counts for part in parts], first.held_out.is_distinct_on_ranks, "held-out")
        known = ((part.class_sizes, None if part.train.counts is None else part.train.counts[0]) for part in parts)
        gaps = self.latest = robust_gaps(train, held_out, train_class_sizes=real_class_sizes(known, train.shape[1]))
        logged = logged_classes(gaps.adversarial_by_class.gap.value, memory, "least_robust_classes")
        tags = [(index, self._tags[index]) for index in logged]
        values = _values("", gaps.adversarial, gaps.adversarial_by_class, tags)
        values |= _values("natural_", gaps.natural, gaps.natural_by_class, tags)
        is_augmented = any(part.is_augmented for part in parts)
        values["robust_probe/train_examples"] = float(train[0].sum())
        values["robust_probe/validation_examples"] = float(held_out[0].sum())
        values["robust_probe/augmented"] = float(is_augmented)
        cost = (
            f"Attacking {held_out[0].sum():,.0f} held-out examples and {first.origin} ({train[0].sum():,.0f}), each "
            f"with up to {self._search.restarts} x {self._search.steps} steps. A stronger attack may find more."
        )
        examples, _, broken, stalled = (train + held_out).sum(1).tolist()
        warnings = [_AUGMENTED] * is_augmented + [_STALLED] * (stalled > (examples - broken) / 2)
        return Reading(values, [first.note, cost], warnings)


class RobustGapMonitor(MeasuringCallback):
    """Logs the error with and without attack on both splits, and the gaps with 95% intervals, overall and per class.

    These are measurements, and a stronger attack may find more errors. The attack is `projected_gradient_attack`.
    By default a measurement takes up to 20 forward and backward passes over 2,000 examples, whatever the size of the
    data. The arguments that are not listed are those of `ClassGapMonitor`.

    Args:
        epsilon: The radius, in the units of the network's input: after any normalisation by the data set, a transfer
            hook or the step, and before any inside the module that the step calls. With `std`, in raw units.
        norm: "linf" or "l2".
        input_range: The lowest and highest value that an input may take, in the same units, or None for no limit.
            "auto" is (0, 1) if the training sample lies in that range, and no limit otherwise.
        mean: With `std`, says that the network's input is `(raw - mean) / std`: a number, or one per channel.
        std: See `mean`.
        steps: Gradient steps in each restart.
        restarts: How many searches, each against another wrong class.
        probe_size: How many examples of each split are attacked. Both samples are fixed.
    """

    def __init__(
        self,
        epsilon: float,
        *,
        norm: Norm = "linf",
        input_range: tuple[float, float] | Literal["auto"] | None = "auto",
        mean: PerChannel | None = None,
        std: PerChannel | None = None,
        steps: int = STEPS,
        restarts: int = RESTARTS,
        class_names: Sequence[str] | None = None,
        train_loader: Any = None,
        probe_size: int = ATTACKED_EXAMPLES,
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
        is_inferred = isinstance(input_range, str) and input_range == "auto"
        ranges: list[Any] = [(0, 1), None] if is_inferred else [input_range]
        threats = [Threat(norm, ends, mean, std) for ends in ranges]
        self._robust_gap = RobustGap(epsilon, threats, Attack(steps, restarts), probe_size, class_names)
        super().__init__(options, [self._robust_gap])

    @property
    def robust_gaps(self) -> RobustGaps | None:
        """The last measurement in this process, for every class."""
        return self._robust_gap.latest
