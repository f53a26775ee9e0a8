"""All that one measurement gives the diagnosis, and the pieces of sentences that findings share."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lightning_bounds.diagnosis.examples import ExampleRecord, Floats, Integers, Mask, is_oversampled
from lightning_bounds.diagnosis.finding import Finding
from lightning_bounds.diagnosis.significance import median_of_others

_NAMED_CLASSES = 5
_HARDEST = 20
# Of each kind, this many classes get a finding of their own. The others share one.
OWN_FINDINGS = 4
# With fewer training examples than this for each number in an input, a single pass can memorise many of them.
_EXAMPLES_PER_FEATURE = 4
# With fewer scored training examples, even a class's total failure in validation may be no significant gap.
FEW_TO_COMPARE = 30

# A finding, and the share of the examples that it affects.
Weighed = tuple[Finding, float]


@dataclass(frozen=True)
class Confusions:
    """The cells of a confusion matrix that are not 0: `counts` examples had the label and the prediction."""

    labels: Integers
    predictions: Integers
    counts: Floats

    def commonest_mistake(self, label: int) -> int | None:
        mistakes = self.counts * ((self.labels == label) & (self.predictions != label))
        return int(self.predictions[mistakes.argmax()]) if mistakes.any() else None


@dataclass(frozen=True)
class Profiles:
    """The `inputs.profiles` of some of a split's examples. `shape` is one input's, or None if that varies."""

    labels: Integers
    values: Floats
    shape: tuple[int, ...] | None


@dataclass(frozen=True)
class Split:
    """One split at one measurement.

    `examples` and `errors` are counts by class. `size` is the number of examples in the data set, where that is known.
    There is no `record` where examples have several labels, or one for each pixel or token; `scored` is then
    the number of examples behind the counts.
    """

    name: str
    examples: Floats
    errors: Floats
    confusions: Confusions | None = None
    record: ExampleRecord | None = None
    profiles: Profiles | None = None
    size: int | None = None
    scored: int | None = None

    @cached_property
    def rates(self) -> Floats:
        """Each class's error; NaN without examples."""
        return np.asarray(self.errors / np.where(self.examples > 0, self.examples, np.nan))

    @cached_property
    def typical_rates(self) -> Floats:
        return median_of_others(self.rates)

    @property
    def word(self) -> str:
        return "training" if self.name == "train" else self.name

    @property
    def not_looked_at(self) -> int:
        """How many examples have no record or, where there are no records, were not scored."""
        if self.record is None:
            return 0 if self.size is None or self.scored is None else max(self.size - self.scored, 0)
        return max(self.size or 0, int(self.examples.sum())) - len(self.record.latest)

    def mistakes(self, classes: Sequence[int] | None = None) -> tuple[int, ...]:
        """The positions of the mistakes in these classes or in all. Classes without any give their hardest examples."""
        if self.record is None:
            return ()
        latest = self.record.latest
        is_wrong = latest.prediction != latest.label
        if classes is None:
            return self.record.positions(is_wrong)
        is_member = np.isin(latest.label, classes)
        return self.record.positions(is_wrong & is_member) or self.record.positions(is_member)[:_HARDEST]


@dataclass(frozen=True)
class Evidence:
    """One measurement.

    Attributes:
        train, held_out: The two splits, scored with the same weights.
        class_sizes: The real size of each class in training, of which `train` may be a stratified sample.
        name_of: The name to show for a label.
        epochs: How many passes over the training data have begun. None outside training, where that is not known.
        is_last: Whether no more training is planned.
        may_be_augmented: Whether the training examples may be harder than the held-out ones by design.
    """

    train: Split
    held_out: Split
    class_sizes: Floats
    name_of: Callable[[int], str]
    epochs: int | None = None
    is_last: bool = False
    may_be_augmented: bool = False

    @cached_property
    def gaps(self) -> Floats:
        return self.held_out.rates - self.train.rates

    @cached_property
    def oversampled(self) -> Mask:
        """Which examples of the training record are mere repeats."""
        assert self.train.record is not None
        assert self.held_out.record is not None
        return is_oversampled(self.train.record.latest.fingerprint, self.held_out.record.latest.fingerprint)

    @cached_property
    def distinct_sizes(self) -> Floats:
        """The `class_sizes`, but the number of distinct examples for a class that mostly consists of repeats."""
        assert self.train.record is not None
        distinct = np.bincount(self.train.record.latest.label[~self.oversampled], minlength=len(self.gaps))
        examples = np.bincount(self.train.record.latest.label, minlength=len(self.gaps))
        return np.where(2 * distinct < examples, distinct, self.class_sizes)

    @cached_property
    def may_memorise_at_once(self) -> bool:
        """Whether the examples are so few for their size that overfitting can leave a gap after one pass."""
        shape, size = None if self.train.profiles is None else self.train.profiles.shape, self.train.size
        return shape is not None and size is not None and size < _EXAMPLES_PER_FEATURE * math.prod(shape)

    @cached_property
    def shares(self) -> Floats:
        """The weight of each class in the harm: the mean of its held-out share and an equal share."""
        return np.asarray((self.held_out.examples / self.held_out.examples.sum() + 1 / len(self.gaps)) / 2)

    @cached_property
    def overall_errors(self) -> tuple[float, float]:
        """The training and the held-out error, both with the held-out frequencies of the classes that both have."""
        weights = self.held_out.examples * (self.train.examples > 0)
        train, held_out = (np.nansum(split.rates * weights) / weights.sum() for split in (self.train, self.held_out))
        return float(train), float(held_out)

    def named(self, classes: Sequence[int]) -> str:
        names = [self.name_of(label) for label in classes[:_NAMED_CLASSES]]
        names += [f"{len(classes) - len(names):,} more"] * (len(classes) > len(names))
        return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))

    def errors_of(self, classes: Sequence[int]) -> str:
        """Such as "2% error on 300 training examples and 95% on 200 validation examples"."""
        train, held_out = (
            (split.errors[list(classes)].sum(), split.examples[list(classes)].sum())
            for split in (self.train, self.held_out)
        )
        return (
            f"{train[0] / max(train[1], 1):.0%} error on {train[1]:,.0f} training examples and "
            f"{held_out[0] / max(held_out[1], 1):.0%} on {held_out[1]:,.0f} {self.held_out.word} examples"
        )

    @cached_property
    def unseen(self) -> str:
        """A sentence on the examples that were not looked at, if there may be any."""
        splits = self.train, self.held_out
        parts = [f"{split.not_looked_at:,} {split.word}" for split in splits if split.not_looked_at]
        text = f" {' and '.join(parts)} examples were not looked at." if parts else ""
        if self.train.size is None and self.train.record is not None:
            text += f" Any training examples beyond the first {len(self.train.record.latest):,} were not looked at."
        return text


def grouped(classes: Iterable[int], harm: Floats) -> Iterator[tuple[tuple[int, ...], float]]:
    """The most harmed classes one by one, then the others together, each with its harm."""
    harm = np.nan_to_num(harm)
    ranked = sorted(map(int, classes), key=lambda label: -harm[label])
    for group in [*([label] for label in ranked[:OWN_FINDINGS]), ranked[OWN_FINDINGS:]]:
        if group:
            # The others must not outrank those that were singled out.
            yield tuple(group), float(harm[group].max())


def sentence(text: str) -> str:
    """A sentence that may open with "class 3". The names that a user gave stay as they are."""
    return f"C{text[1:]}" if text.startswith("class ") else text
