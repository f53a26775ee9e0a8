"""Random generators: finding those that the user's objects hold, seeding them, and restoring their state."""

import functools
import random
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from lightning_bounds.isolation.members import attributes_of, cell_values, names_in, slot_values
from lightning_bounds.isolation.origins import is_foreign, is_library

__all__ = ["ATOMS", "SEARCH_WIDTH", "is_foreign", "preserved", "reachable"]

ATOMS = frozenset({str, bytes, int, float, bool, type(None)})
SEARCH_WIDTH = 256
GLOBAL_GENERATORS = (torch.default_generator, np.random, random)
_GENERATORS = (torch.Generator, np.random.Generator, np.random.BitGenerator, np.random.RandomState, random.Random)
_SEARCH_LIMIT = 200_000
_devices_in_use = ContextVar[frozenset[torch.device]]("devices_in_use", default=frozenset())


def is_generator(candidate: Any) -> bool:
    """Whether it is a random generator of torch, NumPy or Python with a state."""
    return issubclass(type(candidate), _GENERATORS) and not isinstance(candidate, random.SystemRandom)


def _referents(owner: Any) -> Iterable[Any]:
    kind = type(owner)
    if issubclass(kind, list | tuple | dict | set | deque):
        values = dict.values(owner) if issubclass(kind, dict) else owner
        first = next(iter(values), None)
        return values if is_generator(first) or issubclass(type(first), Dataset) else islice(values, SEARCH_WIDTH)
    if kind in (types.MethodType, types.BuiltinMethodType):
        return owner.__self__, getattr(owner, "__func__", None)
    if kind is functools.partial:
        return owner.func, owner.args, owner.keywords
    if kind is types.FunctionType:
        if is_foreign(owner):
            return [getattr(owner, "__wrapped__", None)]
        named = map(owner.__globals__.get, names_in(owner.__code__))
        named_by_it = filter(is_generator, named) if is_library(owner.__module__) else named
        return *cell_values(owner).values(), owner.__defaults__, *named_by_it
    if issubclass(kind, type):
        return () if is_foreign(owner) else (*vars(owner).values(), *owner.__bases__)
    if is_foreign(kind) and not issubclass(kind, torch.nn.Module):
        return ()
    return attributes_of(owner), kind, *slot_values(owner).values()


def reachable(owners: Iterable[Any]) -> Iterator[Any]:
    """The objects that `owners` refer to through attributes, containers, closures and globals, breadth first.

    Of a long container only the start is searched, unless it holds data sets or generators. So this serves to seed
    generators and to look for a kind of object, but not to save state.
    """
    seen: dict[int, Any] = {}
    queue = deque(owners)
    while queue and len(seen) < _SEARCH_LIMIT:
        owner = queue.popleft()
        if type(owner) not in ATOMS and id(owner) not in seen:
            seen[id(owner)] = owner
            yield owner
            queue.extend(_referents(owner))


def save_seed_sequence(sequence: Any) -> Callable[[], object]:
    """A function that resets the count of its children, which decides what it spawns next."""
    if not isinstance(sequence, np.random.SeedSequence):  # An old-style seed leaves none.
        return lambda: None
    names = ("spawn_key", "pool_size", "n_children_spawned")
    settings = {name: getattr(sequence, name) for name in names}

    def restore() -> None:
        if sequence.n_children_spawned != settings["n_children_spawned"]:  # It has no setter.
            np.random.SeedSequence.__init__(sequence, sequence.entropy, **settings)

    return restore


def save_generator(generator: Any) -> Callable[[], object]:
    """A function that puts the generator back into its present state."""
    if isinstance(generator, np.random.Generator):
        return save_generator(generator.bit_generator)
    if isinstance(generator, np.random.BitGenerator):
        restore_state = partial(setattr, generator, "state", generator.state)
        restore_children = save_seed_sequence(generator.seed_seq)
        return lambda: (restore_state(), restore_children())
    if generator is random or isinstance(generator, random.Random):
        return partial(generator.setstate, generator.getstate())
    if isinstance(generator, torch.Generator):
        return partial(generator.set_state, generator.get_state())
    return partial(generator.set_state, generator.get_state(legacy=False))


def seed_generator(generator: Any, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        seed_generator(generator.bit_generator, seed)
    elif isinstance(generator, np.random.BitGenerator):
        generator.state = type(generator)(seed).state
    else:
        generator.seed(seed)


def seed_generators(objects: Iterable[Any], seed: int) -> None:
    """Seed the host's global generators and those among `objects`, each differently."""
    for offset, generator in enumerate([*GLOBAL_GENERATORS, *filter(is_generator, objects)]):
        seed_generator(generator, seed + offset)


def _seed_device(backend: Any, device: torch.device, seed: int) -> None:
    if not hasattr(backend, "manual_seed"):  # All that torch asks of a backend from outside.
        backend.manual_seed_all(seed)
        return
    with backend.device(device) if hasattr(backend, "device") else nullcontext():
        backend.manual_seed(seed)


@contextmanager
def preserved(
    objects: Iterable[Any] = (), *, devices: Iterable[torch.device] = (), seed: int | None = None
) -> Iterator[None]:
    """Restore random generators on exit: the global ones, those among `objects`, and those of `devices`.

    The devices of any enclosing `preserved` or `untouched` count too. With `seed`, all are seeded on entry.
    """
    generators = list(filter(is_generator, objects))
    accelerators = _devices_in_use.get().union(device for device in devices if device.type not in ("cpu", "meta"))
    with ExitStack() as stack:
        stack.callback(_devices_in_use.reset, _devices_in_use.set(accelerators))
        for generator in (*GLOBAL_GENERATORS, *generators):
            stack.callback(save_generator(generator))
        for device in accelerators:
            backend = torch.get_device_module(device)
            stack.callback(backend.set_rng_state, backend.get_rng_state(device), device)
            if seed is not None:
                _seed_device(backend, device, seed)
        if seed is not None:
            seed_generators(generators, seed)
        yield
