"""Reads the user's data sets, samplers and streams without changing what training will get from them."""

import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from itertools import islice
from typing import Any

import torch

from lightning_bounds.errors import users_code
from lightning_bounds.isolation import worker
from lightning_bounds.isolation.journal import unchanged
from lightning_bounds.isolation.state import preserved, reachable, seed_generators

_Items = Generator[Any, None, None]

# By the id of a live data set, sampler or stream, so that no worker is started or waited for in vain twice.
_obstacles: dict[int, str] = {}
_noted = ContextVar[set[str] | None]("noted_fallbacks", default=None)


@contextmanager
def noting_fallbacks() -> Iterator[set[str]]:
    """Gives a set, which gets a clause for each reason why data were read in this process during the block."""
    token = _noted.set(obstacles := set[str]())
    try:
        yield obstacles
    finally:
        _noted.reset(token)


def _remember(source: Any, obstacle: str) -> None:
    if (noted := _noted.get()) is not None:
        noted.add(obstacle)
    if id(source) not in _obstacles:
        with suppress(TypeError):  # A plain list has no weak references.
            weakref.finalize(source, _obstacles.pop, id(source), None)
            _obstacles[id(source)] = obstacle


def _is_on_device(held: Any) -> bool:
    """Pinned host memory counts, since a forked process may not inherit it."""
    if issubclass(type(held), torch.Tensor) and torch.cuda.is_initialized() and held.is_pinned():
        return True
    return issubclass(type(held), torch.Tensor | torch.Generator) and held.device.type not in ("cpu", "meta")


def _items_from_worker(produce: Callable[[], Iterable[Any]], owners: Sequence[Any], seed: int, what: str) -> _Items:
    if (obstacle := _obstacles.get(id(owners[0]))) is not None:
        raise worker.NoWorkerError(obstacle)
    if not worker.can_fork():
        raise worker.NoWorkerError("this platform cannot fork safely")
    held = list(reachable(owners))
    if any(map(_is_on_device, held)):
        raise worker.NoWorkerError("they hold tensors on a device")

    def seed_and_produce() -> Iterable[Any]:
        seed_generators(held, seed)
        return produce()

    return worker.in_worker(seed_and_produce, what)


@contextmanager
def isolated(
    produce: Callable[[], Iterable[Any]], owners: Sequence[Any], *, seed: int, what: str
) -> Iterator[Iterator[Any]]:
    """The items of `produce()`, from a forked worker or, where none serves, from this process under `unchanged`.

    Args:
        produce: Runs the user's code. It is called a second time if the worker fails.
        owners: The user's objects that it runs. If a worker fails on the first, none is tried on it again.
        seed: For the global generators and the owners' own.
        what: The subject of an error message, such as "The data set".
    """
    with preserved(seed=seed), closing(_items(produce, owners, seed, what)) as items:
        yield items


def _items(produce: Callable[[], Iterable[Any]], owners: Sequence[Any], seed: int, what: str) -> _Items:
    delivered = 0
    try:
        with closing(_items_from_worker(produce, owners, seed, what)) as items:
            for item in items:
                delivered += 1
                yield item
        return
    except worker.NoWorkerError as error:
        obstacle = str(error)
    with unchanged(owners, seed=seed, locks_large_arrays=False):
        for item in users_items(partial(_skipping, produce, delivered), what):
            _remember(owners[0], obstacle)  # Not before it has worked here, or the fork was not to blame.
            yield item


def _skipping(produce: Callable[[], Iterable[Any]], count: int) -> Iterable[Any]:
    return islice(produce(), count, None)


def users_items(produce: Callable[[], Iterable[Any]], what: str) -> _Items:
    """The items of `produce()`, with its errors as `UserCodeError`. What the consumer raises stays as it is."""
    with users_code(what):
        yield from produce()
