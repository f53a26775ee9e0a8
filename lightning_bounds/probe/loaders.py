"""Reads chosen examples of a DataLoader's data without touching the loader or any generator."""

import copy
import gc
import types
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.utils import data

from lightning_bounds.isolation import GENERATOR_TYPES, preserved_randomness

_SEARCH_LIMIT = 20_000
_SEARCH_WIDTH = 256


def _referents(owner: Any) -> list[Any]:
    if isinstance(owner, types.FunctionType):
        named = [owner.__globals__.get(name) for name in owner.__code__.co_names]
        return [*(owner.__closure__ or ()), owner.__defaults__, *named]
    if isinstance(owner, list | tuple | dict):
        return list(islice(owner.values() if isinstance(owner, dict) else owner, _SEARCH_WIDTH))
    if isinstance(owner, type):
        is_library = (owner.__module__ or "").partition(".")[0] in ("builtins", "torch", "numpy", "typing", "abc")
        return [] if is_library else [*vars(owner).values(), *owner.__bases__]
    return [] if isinstance(owner, types.ModuleType | Tensor | set) else gc.get_referents(owner)


def owned_generators(*owners: Any) -> list[Any]:
    """The random generators that these objects can reach through attributes, closures and the globals they name."""
    found, seen, queue = [], set[int](), deque(owners)
    while queue and len(seen) < _SEARCH_LIMIT:
        owner = queue.popleft()
        if type(owner) in (str, int, float, bool, type(None)) or id(owner) in seen:
            continue
        seen.add(id(owner))
        if issubclass(type(owner), GENERATOR_TYPES):
            found.append(owner)
        else:
            queue.extend(_referents(owner))
    return found


def is_indexable(loader: Any) -> bool:
    """Whether a fresh DataLoader over the same dataset would give the same kind of batch."""
    return (
        isinstance(loader, data.DataLoader)
        and type(loader).__iter__ is data.DataLoader.__iter__
        and not isinstance(loader.dataset, data.IterableDataset)
        and loader.batch_sampler is not None
    )


def sampler_of(loader: data.DataLoader[Any]) -> Any:
    return loader.batch_sampler.sampler if type(loader.batch_sampler) is data.BatchSampler else loader.batch_sampler


def examples_of(loader: data.DataLoader[Any]) -> tuple[Sequence[Any], bool]:
    """The keys of the examples that the loader can yield, and whether those are all ranks' rather than this one's."""
    sampler = sampler_of(loader)
    if not isinstance(sampler, data.DistributedSampler):
        return _sampled_keys(sampler, loader), False
    # Lightning spreads another sampler over the ranks by posing it as a dataset.
    wrapped = getattr(sampler.dataset, "_sampler", None)
    return range(len(sampler.dataset)) if wrapped is None else _sampled_keys(wrapped, loader), True  # type: ignore[arg-type]


def _sampled_keys(sampler: Any, loader: data.DataLoader[Any]) -> Sequence[Any]:
    if type(sampler) in (data.SequentialSampler, data.RandomSampler):
        return range(len(sampler.data_source))
    if type(sampler) is data.WeightedRandomSampler:
        return sampler.weights.nonzero().flatten().tolist()
    with preserved_randomness(owned_generators(sampler), seed=0):
        # A copy, since iterating may advance an epoch counter. The data set that it may hold is not copied.
        twin = copy.deepcopy(sampler, {id(loader.dataset): loader.dataset})
        drawn = list(islice(twin, len(twin) if hasattr(twin, "__len__") else len(loader.dataset)))  # type: ignore[arg-type]
    keys = [key for batch in drawn for key in batch] if sampler is loader.batch_sampler else drawn
    return sorted({key.item() if isinstance(key, Tensor) else key for key in keys})


def batch_size_of(loader: data.DataLoader[Any]) -> int:
    return loader.batch_size or getattr(loader.batch_sampler, "batch_size", None) or 32


@contextmanager
def reading(loader: data.DataLoader[Any], batches: list[list[Any]], *, seed: int = 0) -> Iterator[Iterable[Any]]:
    """The given batches of keys, loaded and collated as `loader` would, with augmentation drawn from `seed`."""
    # Data sets that expect workers open their files lazily, and a file opened here would be shared by later workers.
    workers = min(loader.num_workers, len(batches))
    fresh = data.DataLoader(
        loader.dataset,
        batch_sampler=batches,
        collate_fn=loader.collate_fn,
        num_workers=workers,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context if workers else None,
        generator=torch.Generator().manual_seed(seed),
    )
    with preserved_randomness(owned_generators(loader.dataset, loader.collate_fn), seed=seed):
        yield fresh
