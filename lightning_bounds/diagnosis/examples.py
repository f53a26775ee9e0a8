"""What is known about single examples: their results at one measurement, and a running record over all of them."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from lightning_bounds.diagnosis.inputs import scrambled

Integers = NDArray[np.int64]
Floats = NDArray[np.floating[Any]]
Mask = NDArray[np.bool_]
Columns = dict[str, NDArray[Any]]

# Stands for a position, a class or a fingerprint that is not known.
UNKNOWN = -1
# A measurement keeps this many of an example's likeliest other classes, and the record one more.
RIVALS = 3
# A loss counts for no more than this in an average, so that one infinite value does not erase the others.
_LARGEST_LOSS = 1e30


def combined(*columns: Integers) -> Integers:
    """One hash for each row of these columns."""
    total = torch.zeros(len(columns[0]), dtype=torch.long, device="cpu")
    for column in columns:
        total = scrambled(total + torch.from_numpy(np.ascontiguousarray(column)))
    return total.numpy()


def weight_before_memorising(train_loss: float, held_out_loss: float) -> float:
    """How much a measurement counts in the training examples' suspicion.

    Once the training loss falls below the held-out loss, wrong labels are being memorised, and their losses say less.

    >>> weight_before_memorising(0.9, 0.6), weight_before_memorising(0.3, 0.6)
    (1.0, 0.0625)
    """
    return max((train_loss / held_out_loss) ** 4, 1e-12) if 0 <= train_loss < held_out_loss else 1.0


def occurrences(values: Integers) -> Integers:
    """How often each value has occurred before.

    >>> occurrences(np.array([7, 3, 7, 7])).tolist()
    [0, 0, 1, 2]
    """
    order = values.argsort(kind="stable")
    found = np.empty(len(values), dtype=np.int64)
    found[order] = np.arange(len(values)) - np.searchsorted(values[order], values[order])
    return found


def is_oversampled(train: Integers, held_out: Integers) -> Mask:
    """Given hashes of the inputs: the training examples that repeat an earlier one which validation does not have.

    They are no further evidence, and a test that counted them would raise false alarms.

    >>> is_oversampled(np.array([7, 7, 3, 3]), np.array([3])).tolist()
    [False, True, False, False]
    """
    return np.asarray((occurrences(train) > 0) & ~np.isin(train, held_out) & (train != UNKNOWN))


def places_in(known: Integers, wanted: Integers) -> Integers:
    """Where each wanted value stands among the known ones, or `UNKNOWN`."""
    if not len(known):
        return np.full(len(wanted), UNKNOWN)
    order = known.argsort()
    places = order[np.searchsorted(known[order], wanted).clip(max=len(known) - 1)]
    return np.where(known[places] == wanted, places, UNKNOWN)


@dataclass(frozen=True)
class Scores:
    """The results of one measurement, with one entry for each example.

    `rivals` has a row of up to `RIVALS` classes other than the label, from the likeliest down. Without classes, as in
    regression, `label` is `UNKNOWN`. `fingerprint` is a hash of the input, and `path` its file or None.
    """

    position: Integers
    path: NDArray[np.object_]
    fingerprint: Integers
    label: Integers
    prediction: Integers
    rivals: Integers
    loss: Floats
    rival_probabilities: Floats

    @classmethod
    def joined(cls, parts: Sequence["Scores"]) -> "Scores":
        return cls(*(np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(cls)))

    def __len__(self) -> int:
        return len(self.position)

    def __getitem__(self, rows: Integers | Mask) -> "Scores":
        return Scores(*(getattr(self, field.name)[rows] for field in fields(self)))

    @cached_property
    def identity(self) -> Integers:
        """Recognises an example at the next measurement. One whose input or label has changed is a new one."""
        content = combined(self.position, self.fingerprint, self.label)
        return combined(content, occurrences(content))


def _with_new_rivals(rivals: Integers, sums: Floats, scores: Scores) -> tuple[Integers, Floats]:
    """Add a measurement's probabilities to the rivals' sums. Those with the largest sums keep the places."""
    is_same = rivals[:, :, None] == scores.rivals[:, None]
    sums = sums + np.einsum("ijk,ik->ij", is_same, scores.rival_probabilities)
    sums = np.hstack([sums, np.where(is_same.any(1), -1.0, scores.rival_probabilities)])
    kept = np.arange(len(sums))[:, None], np.argsort(-sums, axis=1, kind="stable")[:, : rivals.shape[1]]
    return np.hstack([rivals, scores.rivals])[kept], sums[kept]


@dataclass(frozen=True)
class ExampleRecord:
    """The latest scores of a split's examples, and sums over all the measurements that each took part in.

    Late in training wrong labels are memorised, and only the averages still show them (Pleiss et al. 2020). Of the
    other classes' probabilities, those of each example's strongest rivals are summed, and kept from the largest down.
    """

    latest: Scores
    measurements: Integers
    summed_weight: Floats
    summed_loss: Floats
    summed_probability: Floats
    rivals: Integers
    summed_rival_probabilities: Floats

    @classmethod
    def of(cls, scores: Scores, earlier: "ExampleRecord | None" = None, weight: float = 1.0) -> "ExampleRecord":
        """The record after this measurement, whose losses have this `weight`. Unscored examples are forgotten."""
        count, slots = len(scores), (len(scores), RIVALS + 1)
        measurements, loss, probability = np.zeros(count, dtype=np.int64), np.zeros(count), np.zeros(count)
        rivals, sums, weights = np.full(slots, UNKNOWN), np.zeros(slots), np.zeros(count)
        if earlier is not None:
            places = places_in(earlier.latest.identity, scores.identity)
            seen, before = places != UNKNOWN, places[places != UNKNOWN]
            measurements[seen], loss[seen] = earlier.measurements[before], earlier.summed_loss[before]
            probability[seen], rivals[seen] = earlier.summed_probability[before], earlier.rivals[before]
            sums[seen], weights[seen] = earlier.summed_rival_probabilities[before], earlier.summed_weight[before]
        new_loss = scores.loss.astype(np.float64).clip(max=_LARGEST_LOSS)
        loss, probability = loss + weight * new_loss, probability + np.exp(-new_loss.clip(0))
        return cls(
            scores, measurements + 1, weights + weight, loss, probability, *_with_new_rivals(rivals, sums, scores)
        )

    def __getitem__(self, rows: Mask) -> "ExampleRecord":
        return ExampleRecord(*(getattr(self, field.name)[rows] for field in fields(self)))

    @cached_property
    def suspicion(self) -> Floats:
        """The loss, averaged over the measurements with their weights."""
        return self.summed_loss / self.summed_weight

    @cached_property
    def leads(self) -> Floats:
        """By how much each rival's probability exceeds the label's, averaged over the measurements."""
        excess = self.summed_rival_probabilities - self.summed_probability[:, None]
        return np.asarray(excess / self.measurements[:, None])

    def positions(self, chosen: Mask) -> tuple[int, ...]:
        """The known positions of the chosen examples, from the highest suspicion down."""
        rows = np.flatnonzero(chosen & (self.latest.position != UNKNOWN))
        return tuple(self.latest.position[rows[np.argsort(-self.suspicion[rows], kind="stable")]].tolist())

    def columns(self) -> Columns:
        """What `monitor.examples` gives."""
        latest = self.latest
        columns: Columns = {"index": latest.position, "label": latest.label, "prediction": latest.prediction}
        columns |= {"loss": latest.loss, "suspicion": self.suspicion}
        return columns | ({"path": latest.path} if latest.path.astype(bool).any() else {})
