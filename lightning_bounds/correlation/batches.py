"""Computes a statistic of many small weights at once, since starting an operator costs more than its arithmetic."""

from collections.abc import Callable, Hashable, Sequence
from typing import Generic, TypeVar

import torch
from torch import Tensor

Item = TypeVar("Item")

# A batch is copied whole and in float64, so these two limit the memory that it takes.
SMALL_ENTRIES = 1 << 14
_BATCH_SIZE = 32


def size_class(size: int) -> int:
    """The next power of two, and at least 16. Sizes of one class are padded to share a batch."""
    return max(16, 1 << (size - 1).bit_length())


def padded(parts: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """Three-dimensional tensors joined along the first dimension, and filled up with zeros along the others."""
    counts, rows, columns = zip(*(part.shape for part in parts), strict=True)
    joined = parts[0].new_zeros(sum(counts), max(rows), max(columns), dtype=dtype)
    strides, start = joined.stride(), 0
    for part, count in zip(parts, counts, strict=True):
        joined.as_strided(part.shape, strides, start * strides[0]).copy_(part)  # One operator, where slices take three.
        start += count
    return joined


class Batches(Generic[Item]):
    """Passes named items to `compute`: small items of a kind together, and others alone."""

    def __init__(self, compute: Callable[[list[Item]], Tensor]) -> None:
        self._compute = compute
        self._waiting: dict[Hashable, dict[str, Item]] = {}
        self._results: dict[tuple[str, ...], Tensor] = {}

    def add(self, name: str, item: Item, entries: int, kind: Hashable) -> None:
        """`entries` is the most that the item takes in a padded batch."""
        if entries > SMALL_ENTRIES:
            self._run({name: item})
            return
        self._waiting.setdefault(kind, {})[name] = item
        if len(self._waiting[kind]) == _BATCH_SIZE:
            self._run(self._waiting.pop(kind))

    def results(self) -> dict[tuple[str, ...], Tensor]:
        """Each batch's result, by the names of its items."""
        while self._waiting:
            self._run(self._waiting.popitem()[1])
        return self._results

    def _run(self, items: dict[str, Item]) -> None:
        self._results[tuple(items)] = self._compute(list(items.values()))
