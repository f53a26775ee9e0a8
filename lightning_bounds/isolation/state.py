"""The generators and containers that a user's objects can reach, and how to put them back as they were."""

import functools
import operator
import random
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch

_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_CONTAINERS = (list, dict, set, deque)
ATOMS = frozenset({str, bytes, int, float, bool, type(None)})
_SEARCH_LIMIT = 20_000
SEARCH_WIDTH = 256
# What these own is not the user's state, and may be in use by another thread.
_FOREIGN = frozenset(
    {"builtins", "typing", "abc", "logging", "threading", "queue", "multiprocessing", "asyncio", "concurrent", "numpy"}
    | {"lightning", "pytorch_lightning", "lightning_bounds", "tensorboard", "wandb", "mlflow", "tqdm", "rich", "torch"}
    | {"torchmetrics", "lightning_utilities", "matplotlib"}
)


def is_foreign(definition: Any) -> bool:
    """Whether a class or function belongs to a library whose insides are left alone."""
    module = getattr(definition, "__module__", None) or ""
    return module.partition(".")[0] in _FOREIGN and not module.startswith("torch.utils.data")


def _referents(owner: Any) -> Iterable[Any]:
    if isinstance(owner, (*_CONTAINERS, tuple)):
        return islice(owner.values() if isinstance(owner, dict) else owner, SEARCH_WIDTH)
    if isinstance(owner, types.MethodType):
        return owner.__self__, owner.__func__
    if isinstance(owner, functools.partial):
        return owner.func, owner.args, owner.keywords
    if isinstance(owner, types.FunctionType):
        if is_foreign(owner):
            return ()
        cells = [cell.cell_contents for cell in owner.__closure__ or () if "empty" not in repr(cell)]
        return *cells, owner.__defaults__, *map(owner.__globals__.get, owner.__code__.co_names)
    if isinstance(owner, type):
        return () if is_foreign(owner) else (*vars(owner).values(), *owner.__bases__)
    is_open = not is_foreign(type(owner)) or isinstance(owner, torch.nn.Module)
    return (vars(owner), type(owner)) if is_open and hasattr(owner, "__dict__") else ()


def reachable(owners: Iterable[Any], *, besides: Iterable[Any] = ()) -> Iterator[Any]:
    """The objects that `owners` refer to through attributes, containers, closures and globals, breadth first."""
    seen, queue = set(map(id, besides)), deque(owners)
    limit = len(seen) + _SEARCH_LIMIT
    while queue and len(seen) < limit:
        owner = queue.popleft()
        if type(owner) not in ATOMS and id(owner) not in seen:
            seen.add(id(owner))
            yield owner
            queue.extend(_referents(owner))


def _save_generator(generator: Any) -> Callable[[], object]:
    if isinstance(generator, np.random.Generator):
        return partial(setattr, generator.bit_generator, "state", generator.bit_generator.state)
    if generator is random or isinstance(generator, random.Random):
        return partial(generator.setstate, generator.getstate())
    return partial(generator.set_state, generator.get_state())


def _seed_generator(generator: Any, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        generator.seed(seed)


def _items(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _refill(container: Any, items: list[Any]) -> None:
    now = _items(container)
    if len(now) == len(items) and all(map(operator.is_, now, items)):
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(items[: len(items) // 2], items[len(items) // 2 :], strict=True):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(items)


@contextmanager
def preserved(
    objects: Iterable[Any] = (), *, devices: Iterable[torch.device] = (), seed: int | None = None
) -> Iterator[None]:
    """On exit, put back the global generators, those of `devices`, and the generators and containers among `objects`.

    With `seed`, the generators are seeded first.
    """
    generators: list[Any] = [torch.default_generator, np.random, random]
    with ExitStack() as stack:
        for found in objects:
            if issubclass(type(found), _CONTAINERS):
                stack.callback(_refill, found, _items(found))
            elif issubclass(type(found), _GENERATORS) and not isinstance(found, random.SystemRandom):
                generators.append(found)
        for offset, generator in enumerate(generators):
            stack.callback(_save_generator(generator))
            if seed is not None:
                _seed_generator(generator, seed + offset)
        for device in devices:
            if device.type not in ("cpu", "meta"):
                backend = torch.get_device_module(device)
                stack.callback(backend.set_rng_state, backend.get_rng_state(device), device)
        yield
