"""Fixed samples of a split: drawn from a loader, or copied from a stream as it passes."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from lightning_bounds import progress
from lightning_bounds.graph.inputs import cloned, example_count, host_copy, settings_in, take_examples, tensors_in
from lightning_bounds.sampling.labels import LabelFinder, stratified_positions
from lightning_bounds.sampling.loaders import batch_size_of, in_batches, reading, shuffled, streaming

__all__ = ["CopiedSample", "LoaderSample", "Visitor", "copied_from", "shuffled", "stratified_keys"]

CACHE_BYTES = 256 << 20
_MEASURING = "Measuring"

Visitor = Callable[[Any], object]


def _size_in_bytes(batch: Any) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(batch))


def _visit_copies(batches: list[Any], visitor: Visitor) -> None:
    with closing(progress.tracked(batches, _MEASURING, len(batches))) as counted:
        for batch in counted:
            visitor(cloned(batch))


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
        _visit_copies(self._batches, visitor)


class LoaderSample:
    """The examples with the given keys. They are kept in memory if they fit, and read again at each visit if not."""

    def __init__(
        self, loader: DataLoader[Any], keys: Sequence[Any], *, share: slice = slice(None), keep: bool = True
    ) -> None:
        self.loader = loader
        self._keys = in_batches(keys, batch_size_of(loader))[share]
        self._keep = keep
        self._cache: list[Any] | None = None

    @property
    def keys(self) -> list[Any]:
        """Those of this rank's share, in the order in which they are visited."""
        return [key for batch in self._keys for key in batch]

    def read(self, visitor: Visitor, *, seed: int = 0) -> None:
        with reading(self.loader, self._keys, seed=seed, description=_MEASURING) as batches:
            for batch in batches:
                visitor(batch)

    def visit(self, visitor: Visitor) -> None:
        if self._cache is not None:
            _visit_copies(self._cache, visitor)
            return
        kept: list[Any] = []

        def keep_and_visit(batch: Any) -> None:
            # Cloning only protects the tensors that can be found, so other kinds of batch are read again.
            if self._keep and 0 < _size_in_bytes(batch) * len(self._keys) <= CACHE_BYTES:
                kept.append(host_copy(batch))
            visitor(batch)

        self.read(keep_and_visit)
        self._cache = kept if len(kept) == len(self._keys) else None


def stratified_keys(
    loader: DataLoader[Any],
    keys: Sequence[Any],
    size: int,
    labels_of: Callable[[Any], Tensor] | None,
    ignored: int | None,
    finder: LabelFinder | None = None,
) -> tuple[list[Any], dict[int, float] | None]:
    """At most `size` keys, stratified by class, and the estimated size of each class among all `keys`.

    The sizes are None if the sample already has the real proportions: it is everything, or it had to be uniform.
    """
    if len(keys) <= size:
        return list(keys), None
    found = None if labels_of is None else (finder or LabelFinder()).find(loader, keys, size, labels_of)
    if found is None or len(found[1].unique()) > size:
        return shuffled(keys, size), None
    candidates, labels = found
    scored = torch.arange(len(labels)) if ignored is None else (labels != ignored).nonzero().flatten()
    chosen = scored[stratified_positions(labels[scored], size)]
    sizes = {label: count * len(keys) / len(labels) for label, count in Counter(labels[scored].tolist()).items()}
    return [candidates[position] for position in chosen.tolist()], sizes


def copied_from(batches: Iterable[Any], size: float) -> CopiedSample:
    sample = CopiedSample(size)
    with streaming(batches) as loaded, closing(progress.tracked(loaded, "Reading examples")) as counted:
        for batch in counted:
            sample.offer(batch)
            if sample.is_full:
                break
    return sample
