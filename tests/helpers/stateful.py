"""Each kind of state that a user's model or data code may keep. `build()` gives a function with such a state."""

import array
import functools
import itertools
import random
import types
from collections import OrderedDict, deque

import numpy as np
import torch

GLOBAL = {}
CALLS = 0
APPLIED = []


class Cache:
    """Its values depend on the order of the calls, and it breaks if the flags and the values get out of step."""

    def __init__(self, flags):
        self.is_loaded, self.values = flags, {}

    def __call__(self, key):
        if not self.is_loaded[key]:
            self.values[key], self.is_loaded[key] = len(self.values), True
        return self.values[key]


class Slotted:
    __slots__ = ("calls", "generator", "late")

    def __init__(self):
        self.calls, self.generator = itertools.count(), np.random.default_rng(0)

    def __call__(self, key):
        self.late = getattr(self, "late", 0) + 1
        return next(self.calls) + self.generator.random() + self.late


class Countdown:
    def __init__(self):
        self.left, self.inner = 10**6, iter(range(10**6))

    def __next__(self):
        self.left -= 1
        return self.left + 2 * next(self.inner)


class FlaggedDict(dict):
    size = 0

    def __call__(self, key):
        self.size += 1
        self[self.size] = key
        return sum(self.values()) + self.size


def in_a_class():
    class Shared:
        calls, seen, counter = 0, [], itertools.count()

        def __call__(self, key):
            type(self).calls += 1
            Shared.seen.append(key)
            return self.calls + len(self.seen) + next(self.counter)

    return Shared()


def in_globals():
    global CALLS
    CALLS = 0
    GLOBAL.update(generator=random.Random(0), seen=[])

    def draw(key):
        global CALLS
        CALLS += 1
        GLOBAL["seen"].append(key)
        return CALLS + len(GLOBAL["seen"]) + GLOBAL["generator"].random()

    return draw


def in_a_closure():
    calls, generator = 0, torch.Generator().manual_seed(0)

    def draw(key, seen=[]):  # noqa: B006
        nonlocal calls
        calls += 1
        seen.append(key)
        return calls + len(seen) + torch.rand(1, generator=generator).item()

    return draw


def many_generators():
    generators = [np.random.default_rng(seed) for seed in range(1000)]
    return lambda key: generators[-1 - key].random()


def in_containers():
    state = types.SimpleNamespace(recent=deque(maxlen=3), order=OrderedDict(a=1, b=2), seen=set(), bank=torch.zeros(2))

    def draw(key):
        state.recent.append(key), state.order.move_to_end(next(iter(state.order))), state.seen.add(key)
        state.bank[key % 2] += 1
        return sum(state.recent) + next(iter(state.order.values())) + len(state.seen) + float(state.bank[0])

    return draw


def in_class_methods():
    class Registry:
        seen = []  # noqa: RUF012

        @classmethod
        def note(cls, key):
            cls.seen.append(key)
            return len(cls.seen)

    GLOBAL.update(seen=[]), APPLIED.clear()
    registry = Registry()
    return lambda key: registry.note(key) + Ticket().number + int(Counting.apply(torch.zeros(())))


class Ticket:
    def __init__(self):
        GLOBAL["seen"].append(1)
        self.number = len(GLOBAL["seen"])


class Counting(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        APPLIED.append(1)
        return x + len(APPLIED)


def imported_in_the_function():
    def draw(key):
        from tests.helpers import stateful

        stateful.CALLS += 1
        return stateful.CALLS

    in_globals()
    return draw


class ThroughItsTable:
    def __init__(self):
        self.seen = []

    def __call__(self, key):
        self.__dict__["seen"].append(key)
        return len(vars(self)["seen"])


def appending(items):
    return lambda key: (items().append(key), len(items()))[1]


def in_an_array_of_objects():
    lists = np.empty(1, object)
    lists[0] = []
    return appending(lambda: lists[0])


def drawing(source, draw):
    return lambda key: float(draw(source))


def advancing(iterator):
    return lambda key: next(iterator)


STATEFUL = {
    "cache with NumPy flags": lambda: Cache(np.zeros(100, bool)),
    "cache with tensor flags": lambda: Cache(torch.zeros(100, dtype=torch.bool)),
    "cache with byte flags": lambda: Cache(bytearray(100)),
    "slots": Slotted,
    "dict with attributes": FlaggedDict,
    "class attributes": in_a_class,
    "globals": in_globals,
    "closure": in_a_closure,
    "many generators": many_generators,
    "bound method of a generator": lambda: functools.partial(np.random.default_rng(0).normal, 0.0),
    "containers": in_containers,
    "class methods and constructors": in_class_methods,
    "imported in the function": imported_in_the_function,
    "through __dict__": ThroughItsTable,
    "array of objects": in_an_array_of_objects,
    "array.array": lambda: appending(lambda numbers=array.array("i"): numbers),  # noqa: B008
    "Sobol sequence": lambda: drawing(torch.quasirandom.SobolEngine(1), lambda engine: engine.draw()),
    "bit generator": lambda: drawing(np.random.PCG64(0), lambda bits: bits.random_raw()),
    "spawning generator": lambda: drawing(np.random.default_rng(0), lambda parent: parent.spawn(1)[0].random()),
    "seed sequence": lambda: drawing(np.random.SeedSequence(0), lambda seeds: seeds.spawn(1)[0].generate_state(1)[0]),
    "partial of next": lambda: drawing(functools.partial(next, itertools.count()), lambda count: count()),
    "cycle": lambda: advancing(itertools.cycle(range(7))),
    "chain": lambda: advancing(itertools.chain([5, 3], map(abs, range(10**6)))),
    "the user's own iterator": lambda: advancing(Countdown()),
}


def generator_function():
    """Its state is a suspended frame, which only a fork can copy."""
    return advancing(number for number in range(10**6))
