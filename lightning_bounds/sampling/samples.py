"""Fixed samples of a split: drawn from a loader, or copied from a stream as it passes."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from lightning_bounds.graph.inputs import cloned, example_count, host_copy, settings_in, take_examples, tensors_in
from lightning_bounds.sampling.loaders import batch_size_of, reading

CACHE_BYTES = 256 << 20
SCAN_EXAMPLES = 100_000
SCAN_BYTES = 1 << 30

Visitor = Callable[[Any], object]


def _size_in_bytes(batch: Any) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(batch))


class CopiedSample:
    """Host copies of the first `size` examples of a stream of batches, up to `CACHE_BYTES`."""

    def __init__(self, size: float) -> None:
        self._size = size
        self._batches: list[Any] = []
        self._bytes = 0
        self.examples = 0

    @property
    def is_full(self) -> bool:
        return self.examples >= self._size or self._bytes >= CACHE_BYTES

    def close(self) -> None:
        """Stop accepting batches, unless the sample is still empty."""
        self._size = self.examples or self._size

    def offer(self, batch: Any) -> None:
        if self.is_full or example_count(batch) == 0:
            return
        has_lists = bool(settings_in(batch))  # Those would not be cut with the tensors.
        if self.examples + example_count(batch) > self._size and not has_lists:
            batch = take_examples(batch, slice(int(self._size) - self.examples))
        self._batches.append(host_copy(batch))
        self._bytes += _size_in_bytes(batch)
        self.examples += example_count(batch)

    def visit(self, visitor: Visitor) -> None:
        for batch in self._batches:
            visitor(cloned(batch))


class LoaderSample:
    """The examples with the given keys. They are kept in memory if they fit, and read again at each visit if not."""

    def __init__(
        self, loader: DataLoader[Any], keys: Sequence[Any], *, share: slice = slice(None), keep: bool = True
    ) -> None:
        size = batch_size_of(loader)
        self._loader = loader
        self._keys = [list(keys[start : start + size]) for start in range(0, len(keys), size)][share]
        self._keep = keep
        self._cache: list[Any] | None = None

    def read(self, visitor: Visitor, *, seed: int = 0) -> None:
        with reading(self._loader, self._keys, seed=seed) as batches:
            for batch in batches:
                visitor(batch)

    def visit(self, visitor: Visitor) -> None:
        if self._cache is not None:
            for batch in self._cache:
                visitor(cloned(batch))
            return
        kept: list[Any] = []

        def keep_and_visit(batch: Any) -> None:
            # Cloning only protects the tensors that can be found, so other kinds of batch are read again.
            if self._keep and 0 < _size_in_bytes(batch) * len(self._keys) <= CACHE_BYTES:
                kept.append(host_copy(batch))
            visitor(batch)

        self.read(keep_and_visit)
        self._cache = kept if len(kept) == len(self._keys) else None


def shuffled(keys: Sequence[Any], count: int) -> list[Any]:
    """A uniform sample of `count` keys, the same at every call, and a prefix of any larger one."""
    order = torch.randperm(len(keys), generator=torch.Generator().manual_seed(0), device="cpu")
    return [keys[position] for position in order[:count].tolist()]


def stratified_positions(labels: Tensor, size: int) -> Tensor:
    """Positions of `size` examples: the first few of each class, in equal numbers as far as small classes allow."""
    order = labels.argsort(stable=True)
    _, counts = labels[order].unique_consecutive(return_counts=True)
    rank_in_class = torch.empty_like(order)
    rank_in_class[order] = torch.arange(len(labels)) - (counts.cumsum(0) - counts).repeat_interleave(counts)
    return rank_in_class.argsort(stable=True)[:size].sort().values


def _scan_labels(
    loader: DataLoader[Any], keys: list[Any], size: int, labels_of: Callable[[Any], Tensor]
) -> Tensor | None:
    """The labels of a prefix of `keys`, or None if a batch does not have one label per example."""
    step = batch_size_of(loader)
    chunks = [keys[start : start + step] for start in range(0, len(keys), step)]
    labels, examples, read_bytes = [], 0, 0
    with reading(loader, chunks) as batches:
        for chunk, batch in zip(chunks, batches, strict=True):
            read_bytes += _size_in_bytes(batch)
            labels.append(labels_of(batch).to("cpu", copy=True))
            examples += len(chunk)
            if len(labels[-1]) != len(chunk):
                return None
            if read_bytes >= SCAN_BYTES and examples >= size:
                break
    return torch.cat(labels)


def stratified_keys(
    loader: DataLoader[Any],
    keys: Sequence[Any],
    size: int,
    labels_of: Callable[[Any], Tensor] | None,
    ignored: int | None,
) -> tuple[list[Any], dict[int, float] | None]:
    """At most `size` keys, stratified by class, and the estimated size of each class among all `keys`.

    The sizes are None if the sample already has the real proportions: it is everything, or it had to be uniform.
    """
    if len(keys) <= size:
        return list(keys), None
    candidates = shuffled(keys, max(size, SCAN_EXAMPLES))
    labels = None if labels_of is None else _scan_labels(loader, candidates, size, labels_of)
    if labels is None or len(labels.unique()) > size:
        return candidates[:size], None
    scored = torch.arange(len(labels)) if ignored is None else (labels != ignored).nonzero().flatten()
    chosen = scored[stratified_positions(labels[scored], size)]
    sizes = {label: count * len(keys) / len(labels) for label, count in Counter(labels[scored].tolist()).items()}
    return [candidates[position] for position in chosen.tolist()], sizes


def copied_from(batches: Iterable[Any], size: float) -> CopiedSample:
    sample = CopiedSample(size)
    for batch in batches:
        sample.offer(batch)
        if sample.is_full:
            break
    return sample
