"""The labels of a data set's examples, at the cost of as few reads as possible."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from lightning_bounds.errors import CannotMeasureError
from lightning_bounds.graph.inputs import tensors_in
from lightning_bounds.sampling.loaders import batch_size_of, in_batches, reading, shuffled
from lightning_bounds.sampling.offered import Column, below_subsets, offered_labels

# Up to this many examples, all are scanned. Of more, a fifth as many or twice the sample's size.
SCAN_EXAMPLES = 20_000
SCAN_BYTES = 1 << 30
CHECKED_EXAMPLES = 64
_MOST_OFFERED = 2_000_000


def stratified_positions(labels: Tensor, size: int) -> Tensor:
    """Positions of `size` examples: the first few of each class, in equal numbers as far as small classes allow."""
    order = labels.argsort(stable=True)
    _, counts = labels[order].unique_consecutive(return_counts=True)
    rank_in_class = torch.empty_like(order)
    rank_in_class[order] = torch.arange(len(labels)) - (counts.cumsum(0) - counts).repeat_interleave(counts)
    return rank_in_class.argsort(stable=True)[:size].sort().values


class _NoLabelEachError(CannotMeasureError):
    """A batch does not have one label per example."""


@dataclass(frozen=True)
class _Reader:
    loader: DataLoader[Any]
    labels_of: Callable[[Any], Tensor]

    def read(self, keys: list[Any], *, at_least: float = math.inf) -> list[int]:
        """The labels of `keys` or, once `SCAN_BYTES` and `at_least` examples have been read, of a prefix."""
        chunks, labels, read_bytes = in_batches(keys, batch_size_of(self.loader)), list[int](), 0
        with reading(self.loader, chunks, description="Reading labels") as batches:
            for chunk, batch in zip(chunks, batches, strict=True):
                read_bytes += sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(batch))
                if len(found := self.labels_of(batch).tolist()) != len(chunk):
                    raise _NoLabelEachError
                labels += found
                if read_bytes >= SCAN_BYTES and len(labels) >= at_least:
                    break
        return labels


class LabelFinder:
    """Finds labels for stratifying, and remembers those that it had to read, also across reloads of the data.

    Labels that a data set offers, or that were read before, are used only if they agree with a few fresh reads. They
    choose the sample and estimate the classes' sizes. Errors are always counted on the label read with the example.
    """

    def __init__(self) -> None:
        # By the class and length of the data set, since a reload may build an equal one anew.
        self._read_before: dict[tuple[type, int], list[dict[Any, int]]] = {}

    def find(
        self, loader: DataLoader[Any], keys: Sequence[Any], size: int, labels_of: Callable[[Any], Tensor]
    ) -> tuple[list[Any], Tensor] | None:
        """At least `size` of the keys, drawn uniformly, and their labels. None if examples do not have one each."""
        reader = _Reader(loader, labels_of)
        source, positions = below_subsets(loader.dataset, keys)
        try:
            offered = None if positions is None else _offered(reader, keys, source, positions)
            return offered or self._scan(reader, keys, source, positions, size)
        except _NoLabelEachError:
            return None

    def _scan(
        self, reader: _Reader, keys: Sequence[Any], source: Any, positions: Column | None, size: int
    ) -> tuple[list[Any], Tensor]:
        is_small = len(keys) <= SCAN_EXAMPLES
        count = len(keys) if is_small else max(2 * size, SCAN_EXAMPLES // 5)
        if is_small or positions is None:
            rows = shuffled(range(len(keys)), count)
        else:  # By position in the data set itself, so that two subsets of it scan the same examples.
            rows = np.argsort(_scrambled(positions), kind="stable")[:count].tolist()
        scanned = [keys[row] for row in rows]
        names = scanned if positions is None else positions[rows].tolist()
        known = self._still_true(reader, source, dict(zip(names, scanned, strict=True)))
        if unknown := [row for row, name in enumerate(names) if name not in known]:
            labels = reader.read([scanned[row] for row in unknown], at_least=sum(row < size for row in unknown))
            known.update(zip((names[row] for row in unknown), labels, strict=False))
        count = next((row for row in unknown if names[row] not in known), len(names))
        return scanned[:count], torch.tensor([known[name] for name in names[:count]], dtype=torch.int64, device="cpu")

    def _still_true(self, reader: _Reader, source: Any, key_of: dict[Any, Any]) -> dict[Any, int]:
        """The labels from an earlier scan that fresh reads confirm, or else a new, empty record."""
        records = self._read_before.setdefault((type(source), len(source) if hasattr(source, "__len__") else 0), [])
        for known in records:
            checked = [name for name in key_of if name in known][:CHECKED_EXAMPLES]
            if checked and reader.read([key_of[name] for name in checked]) == [known[name] for name in checked]:
                return known
        records[:] = [{}, *records[:3]]  # Several loaders may have data sets of one class and length.
        return records[0]


def _scrambled(positions: Column) -> Column:
    """A fixed pseudo-random number for each position: the mixing function of SplitMix64."""
    mixed: Column = positions.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    mixed ^= mixed >> np.uint64(31)
    return mixed


def _offered(reader: _Reader, keys: Sequence[Any], source: Any, positions: Column) -> tuple[list[Any], Tensor] | None:
    """The keys in random order with the labels that the data set offers, if real reads confirm those."""
    if len(keys) <= 4 * CHECKED_EXAMPLES or not (columns := offered_labels(source)):
        return None
    rows = shuffled(range(len(keys)), _MOST_OFFERED)
    in_order = [keys[row] for row in rows]
    for column in columns:
        if (labels := _verified(reader, in_order, column[positions[rows]])) is not None:
            return in_order, labels
    return None


def _verified(reader: _Reader, keys: list[Any], column: Column) -> Tensor | None:
    """The labels that the column's values stand for, if they do so one to one. A `target_transform` may rename them."""
    values, codes = np.unique(column, return_inverse=True)
    if not 2 <= len(values) <= len(column) // 2:
        return None
    # Examples of every value catch a column that is right about the large classes only.
    rows = np.union1d(np.arange(CHECKED_EXAMPLES), stratified_positions(torch.from_numpy(codes), 2 * CHECKED_EXAMPLES))
    labels = np.asarray(reader.read([keys[row] for row in rows.tolist()]))
    if column.dtype.kind in "iu" and np.array_equal(labels, column[rows]):
        return torch.from_numpy(column.astype(np.int64))
    pairs = np.unique(np.stack([codes[rows], labels]), axis=1)
    is_one_to_one = len(values) == pairs.shape[1] == len(np.unique(pairs[0])) == len(np.unique(pairs[1]))
    return torch.from_numpy(pairs[1][codes]) if is_one_to_one else None
