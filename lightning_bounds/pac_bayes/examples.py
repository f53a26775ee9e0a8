"""Splitting a data set for the prior, and recognising an example that comes twice."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import data

from lightning_bounds.arguments import checked_number, plain
from lightning_bounds.errors import CannotMeasureError, ConfigurationError
from lightning_bounds.graph.inputs import tensors_in
from lightning_bounds.isolation.data import isolated
from lightning_bounds.sampling import loaders

_CHUNK = 256


def split_for_prior(
    dataset: data.Dataset[Any], *, prior_share: float = 0.5, seed: int = 0
) -> tuple[data.Subset[Any], data.Subset[Any]]:
    """Split a data set at random into a part to train a PAC-Bayes prior on, and a part to certify on.

    Args:
        dataset: A data set with a length.
        prior_share: The share of the examples that goes to the prior.
        seed: With the length, it alone decides the split. So every rank and every resume gets the same parts, and an
            augmented data set is split like its unaugmented copy.
    Returns: The prior's examples and the certifying ones, as two disjoint `Subset`s.

    >>> [len(part) for part in split_for_prior(data.TensorDataset(torch.arange(10)), prior_share=0.7)]
    [7, 3]
    """
    if isinstance(dataset, data.DataLoader | data.IterableDataset) or not hasattr(dataset, "__len__"):
        raise ConfigurationError(f"`dataset` must be a data set with a length, got {type(dataset).__name__}.")
    count = len(dataset)
    prior_share = checked_number("prior_share", prior_share, above=0, below=1)
    if not 0 < round(prior_share * count) < count:
        raise ConfigurationError(
            f"`prior_share={prior_share}` of {count:,} examples leaves one part empty. Give a share between 0 and 1."
        )
    order = np.random.default_rng(plain(seed)).permutation(count).tolist()
    size = round(prior_share * count)
    return data.Subset(dataset, order[:size]), data.Subset(dataset, order[size:])


def _leaves(item: Any) -> Iterator[np.ndarray[Any, Any]]:
    if isinstance(item, Tensor):
        dense = item.detach().cpu().to_dense()
        yield (dense.float() if dense.is_floating_point() else dense).numpy()
    elif isinstance(item, str | bytes):
        yield np.frombuffer(item.encode(errors="replace") if isinstance(item, str) else item, np.uint8)
    elif isinstance(item, Mapping | list | tuple):
        for part in item.values() if isinstance(item, Mapping) else item:
            yield from _leaves(part)
    elif (array := np.asarray(item)).dtype != object:
        yield array
    else:
        yield from _leaves(tensors_in(item) or getattr(item, "__dict__", ()))


def _fingerprint(item: Any) -> int:
    """A hash of one example. Labels, ids and file names are left out beside arrays, since a copy may have others."""
    parts = list(item.values()) if isinstance(item, Mapping) else item if isinstance(item, list | tuple) else [item]
    arrays = [part for part in parts if not isinstance(part, str | int | float) and getattr(part, "ndim", 1) > 0]
    digest = hashlib.blake2b(digest_size=8)
    for leaf in _leaves(arrays or parts):
        digest.update(leaf.tobytes())
    return int.from_bytes(digest.digest(), "little", signed=True)


def _fingerprint_each(items: list[Any]) -> list[int]:
    return list(map(_fingerprint, items))


def _fingerprints(loader: data.DataLoader[Any], keys: Sequence[int], seed: int) -> Tensor:
    hashing = data.DataLoader(
        loader.dataset,
        collate_fn=_fingerprint_each,
        num_workers=loader.num_workers,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
    )
    chunks = [list(keys[start : start + _CHUNK]) for start in range(0, len(keys), _CHUNK)]
    with loaders.reading(hashing, chunks, seed=seed) as batches:
        found = [value for batch in batches for value in batch]
    if len(found) != len(keys):  # `__getitems__` gives a collated batch, and not a list of examples.
        dataset = loader.dataset
        with isolated(
            lambda: (_fingerprint(dataset[k]) for k in keys), [dataset], seed=seed, what="The data set"
        ) as each:
            found = list(each)
    return torch.tensor(found, dtype=torch.int64, device="cpu")


@dataclass(frozen=True)
class Fingerprints:
    """What tells examples apart: a hash of each one's content, and its position in the data set below any `Subset`."""

    contents: Tensor
    positions: Tensor
    source_length: int
    is_random: bool

    @classmethod
    def of(cls, loader: data.DataLoader[Any], keys: Sequence[int]) -> "Fingerprints":
        source: Any = loader.dataset
        positions = torch.tensor(list(keys), dtype=torch.int64, device="cpu")
        while isinstance(source, data.Subset):
            positions, source = torch.as_tensor(source.indices, dtype=torch.int64).cpu()[positions], source.dataset
        contents = _fingerprints(loader, keys, 0)
        # Twice in a row, since every reading starts from the same state of any counter in the data set.
        is_random = not torch.equal(contents[:_CHUNK].repeat(2), _fingerprints(loader, [*keys[:_CHUNK]] * 2, 1))
        return cls(contents, positions % max(1, len(source)), len(source), is_random)

    @property
    def is_part(self) -> bool:
        return len(self.positions.unique()) < self.source_length


def find_repeats(examples: Fingerprints, seen: Sequence[Fingerprints]) -> Tensor:
    """Which examples equal an earlier one, or one that the prior saw. An overlap too large for chance is refused."""
    is_seen = torch.zeros(len(examples.contents), dtype=torch.bool, device="cpu")
    shared = 0
    for other in seen:
        is_seen |= torch.isin(examples.contents, other.contents)
        has_same_source = other.source_length == examples.source_length
        if other.is_random and not has_same_source:
            raise CannotMeasureError(
                "The prior's examples are augmented and come from another data set than the certifying ones, so an "
                "overlap cannot be ruled out. Split the augmented data set and an unaugmented copy with "
                "`split_for_prior`, or pass the prior's clean examples as `trained_on=`."
            )
        if has_same_source and (other.is_random or other.is_part):
            shared += int(torch.isin(examples.positions, other.positions).sum())
    if shared or is_seen.double().mean() > 0.05:
        raise CannotMeasureError(
            f"The prior saw {max(shared, int(is_seen.sum())):,} of the {len(is_seen):,} certifying examples, in "
            "training or validation. Split the data with `split_for_prior`, train the prior on the first part, and "
            "pass the second as `certify_on=`."
        )
    return later_copies(examples.contents) | is_seen


def later_copies(fingerprints: Tensor) -> Tensor:
    """Which examples equal an earlier one."""
    is_copy = torch.ones_like(fingerprints, dtype=torch.bool)
    is_copy[np.unique(fingerprints.numpy(), return_index=True)[1]] = False
    return is_copy
