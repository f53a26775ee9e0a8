"""Reads chosen examples of a DataLoader's data without touching the loader, its data set or any generator."""

import multiprocessing
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import data

from lightning_bounds import progress
from lightning_bounds.isolation.data import isolated, users_items
from lightning_bounds.isolation.shared_memory import unshare
from lightning_bounds.isolation.state import GLOBAL_GENERATORS, is_generator, preserved, reachable, seed_generator

_THE_DATA = "The data set or its `collate_fn`"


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
    if type(sampler) is data.SubsetRandomSampler:
        return _distinct(sampler.indices), is_shared

    def draw_one_epoch() -> Iterator[list[Any]]:
        drawn = islice(sampler, len(sampler if hasattr(sampler, "__len__") else loader.dataset))  # type: ignore[arg-type]
        yield _distinct((key for batch in drawn for key in batch) if sampler is loader.batch_sampler else drawn)

    with isolated(draw_one_epoch, [sampler], seed=0, what="The loader's sampler") as epochs:
        return next(epochs), is_shared


def _distinct(keys: Iterable[Any]) -> list[Any]:
    return sorted({key.item() if isinstance(key, Tensor) else key for key in keys})


def batch_size_of(loader: data.DataLoader[Any]) -> int:
    return loader.batch_size or getattr(loader.batch_sampler, "batch_size", None) or 32


def in_batches(keys: Sequence[Any], size: int) -> list[list[Any]]:
    return [list(keys[start : start + size]) for start in range(0, len(keys), size)]


def shuffled(keys: Sequence[Any], count: int) -> list[Any]:
    """A uniform sample of `count` keys, the same at every call, and a prefix of any larger one."""
    order = torch.randperm(len(keys), generator=torch.Generator().manual_seed(0), device="cpu")
    return [keys[position] for position in order[:count].tolist()]


def _runs_no_users_code(dataset: Any) -> bool:
    """Whether indexing it runs only torch's, NumPy's or Python's own code, which changes nothing."""
    if type(dataset) is data.TensorDataset:
        return all(map(_runs_no_users_code, dataset.tensors))
    if type(dataset) is data.Subset:
        return _runs_no_users_code(dataset.indices) and _runs_no_users_code(dataset.dataset)
    if type(dataset) in (data.ConcatDataset, data.StackDataset):
        parts = dataset.datasets
        return all(map(_runs_no_users_code, parts.values() if isinstance(parts, dict) else parts))
    return type(dataset) in (Tensor, np.ndarray, list, tuple, range)


def is_plain(loader: data.DataLoader[Any]) -> bool:
    """Whether reading runs none of the user's code, so that it has no side effects and gives the same every time."""
    collate = loader.collate_fn
    is_known = collate is data.default_collate or str(getattr(collate, "__module__", "")).startswith(
        "lightning_bounds."
    )
    return is_known and not (loader.num_workers and loader.worker_init_fn) and _runs_no_users_code(loader.dataset)


@dataclass(frozen=True)
class _WorkerSetUp:
    """Before the user's own set-up, parts a worker from shared memory and seeds its data set's generators."""

    seed: int
    collate_fn: Any
    users_set_up: Callable[[int], None] | None

    def __call__(self, worker: int) -> None:
        unshare()
        generators = filter(
            is_generator, reachable([getattr(data.get_worker_info(), "dataset", None), self.collate_fn])
        )
        for seed, generator in enumerate(generators, start=self.seed + len(GLOBAL_GENERATORS)):
            seed_generator(generator, seed)
        if self.users_set_up is not None:
            self.users_set_up(worker)


def _started(loader: data.DataLoader[Any]) -> Iterator[Any]:
    """A daemon may start no workers, lest they outlive it. These end with the reading, or when their parent does."""
    process = multiprocessing.current_process()
    is_daemon, process.daemon = process.daemon, False
    try:
        return iter(loader)
    finally:
        process.daemon = is_daemon


@contextmanager
def _directly(produce: Callable[[], Iterable[Any]], seed: int, what: str) -> Iterator[Iterator[Any]]:
    with preserved(seed=seed), closing(users_items(produce, what)) as items:
        yield items


@contextmanager
def reading(
    loader: data.DataLoader[Any], batches: list[list[Any]], *, seed: int = 0, description: str = "Reading examples"
) -> Iterator[Iterator[Any]]:
    """The given batches of keys, loaded and collated as `loader` would, with augmentation drawn from `seed`.

    A loader with workers is read by fresh workers of the same kind. One without is read by a forked process, unless
    it runs none of the user's code.
    """
    workers = 0 if is_plain(loader) else min(loader.num_workers, len(batches))

    def load() -> Iterator[Any]:
        fresh = data.DataLoader(
            loader.dataset,
            batch_sampler=batches,
            collate_fn=loader.collate_fn,
            num_workers=workers,
            worker_init_fn=_WorkerSetUp(seed, loader.collate_fn, loader.worker_init_fn),
            multiprocessing_context=loader.multiprocessing_context if workers else None,
            timeout=loader.timeout if workers else 0,
            generator=torch.Generator().manual_seed(seed),
        )
        return _started(fresh) if workers else iter(fresh)

    if workers or is_plain(loader) or not batches:
        source = _directly(load, seed, _THE_DATA)
    else:
        source = isolated(load, [loader.dataset, loader.collate_fn], seed=seed, what=_THE_DATA)
    with source as loaded, closing(progress.tracked(loaded, description, len(batches))) as counted:
        yield counted


def streaming(stream: Iterable[Any]) -> AbstractContextManager[Iterator[Any]]:
    """The batches of a stream that training does not read, from a fixed seed."""
    if getattr(stream, "num_workers", 0):  # Its own workers do the reading.
        return _directly(partial(iter, stream), 0, "The given loader")
    return isolated(partial(iter, stream), [stream], seed=0, what="The given loader")
