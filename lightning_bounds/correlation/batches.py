"""Computes a statistic of many small weights at once, since starting an operator costs more than its arithmetic."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, TypeVar

from torch import Tensor

Item = TypeVar("Item")

# A batch is copied whole and in float64, so these two limit the memory that it takes.
_SMALL_ENTRIES = 1 << 13
_BATCH_SIZE = 16
_FEW_UNITS = 128


class Batches(Generic[Item]):
    """Passes named items to `compute`, which gives a result for each: small items of a kind together, others alone."""

    def __init__(self, compute: Callable[[list[Item]], Sequence[Any]]) -> None:
        self._compute = compute
        self._waiting: dict[Hashable, dict[str, Item]] = {}
        self._results: dict[str, Any] = {}

    def add(self, name: str, item: Item, weights: Sequence[Tensor], units: int, kind: Hashable = None) -> None:
        """`item` is made of `weights`, and compares this many `units`."""
        self._results[name] = None  # Keeps the order of the names.
        if units > _FEW_UNITS or any(weight.numel() > _SMALL_ENTRIES for weight in weights):
            self._run({name: item})
            return
        kind = (kind, units, *((weight.dtype, weight.device) for weight in weights))
        self._waiting.setdefault(kind, {})[name] = item
        if len(self._waiting[kind]) == _BATCH_SIZE:
            self._run(self._waiting.pop(kind))

    def results(self) -> dict[str, Any]:
        while self._waiting:
            self._run(self._waiting.popitem()[1])
        return self._results

    def _run(self, items: dict[str, Item]) -> None:
        self._results.update(zip(items, self._compute(list(items.values())), strict=True))
