"""Reads chosen examples of a DataLoader's data without touching the loader or any generator."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.utils import data

from lightning_bounds.errors import users_code
from lightning_bounds.isolation.state import preserved, reachable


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


def own_sampler(loader: data.DataLoader[Any]) -> Any:
    """The user's sampler. Lightning spreads it over the ranks by passing it to a DistributedSampler as the data set."""
    sampler = sampler_of(loader)
    return getattr(sampler.dataset, "_sampler", sampler) if isinstance(sampler, data.DistributedSampler) else sampler


def examples_of(loader: data.DataLoader[Any]) -> tuple[Sequence[Any], bool]:
    """The data set keys that the loader can yield, and whether they cover all ranks rather than only this one."""
    sampler, is_shared = own_sampler(loader), isinstance(sampler_of(loader), data.DistributedSampler)
    if type(sampler) in (data.SequentialSampler, data.RandomSampler):
        return range(len(sampler.data_source)), is_shared
    if isinstance(sampler, data.DistributedSampler):
        return range(len(sampler.dataset)), is_shared  # type: ignore[arg-type]
    if type(sampler) is data.WeightedRandomSampler:
        return sampler.weights.nonzero().flatten().tolist(), is_shared
    with preserved(reachable([sampler]), seed=0), users_code("The loader's sampler"):
        # A copy, since iterating may advance an epoch counter. The data set that it may hold is not copied.
        twin = copy.deepcopy(sampler, {id(loader.dataset): loader.dataset})
        drawn = list(islice(twin, len(twin) if hasattr(twin, "__len__") else len(loader.dataset)))  # type: ignore[arg-type]
    keys = [key for batch in drawn for key in batch] if sampler is loader.batch_sampler else drawn
    return sorted({key.item() if isinstance(key, Tensor) else key for key in keys}), is_shared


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
    with preserved(reachable([loader.dataset, loader.collate_fn]), seed=seed):
        yield _loaded(fresh)


def _loaded(loader: data.DataLoader[Any]) -> Iterator[Any]:
    with users_code("The data set or its `collate_fn`"):  # What the consumer raises never enters a generator.
        yield from loader
