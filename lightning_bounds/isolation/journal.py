"""Undoes what the user's code changes when it has to run in the training process.

Nothing is searched in advance. An object runs on a copy of its attribute table, and what an attribute holds is saved,
whole, the first time that the attribute is read. So the cost depends on what the code uses, not on what it holds, and
a cache is never restored without the flags that go with it.
"""

import array
import enum
import io
import operator
import os
import socket
import sys
import threading
import types
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.jit import ScriptModule

from lightning_bounds import torch_access
from lightning_bounds.isolation import snapshots
from lightning_bounds.isolation.iterators import stand_in_for
from lightning_bounds.isolation.members import (
    METHODS,
    attributes_of,
    cell_values,
    functions_of,
    imported_by,
    names_in,
    slot_values,
    slots_of,
    variables_in,
)
from lightning_bounds.isolation.origins import is_foreign, is_library
from lightning_bounds.isolation.reads import AttributeWatch, WatchedTable, can_be_watched
from lightning_bounds.isolation.state import (
    ATOMS,
    GLOBAL_GENERATORS,
    is_generator,
    preserved,
    save_generator,
    save_seed_sequence,
    seed_generator,
)
from lightning_bounds.isolation.tensors import SavedTensors, WatchedTensors

ARRAY_BYTES = 256 << 20
_RESOURCES = (io.IOBase, socket.socket, threading.Thread, type(threading.Lock()), type(threading.RLock()))
_CALLED_BY_SYNTAX = (
    *("__call__", "__getitem__", "__setitem__", "__getattr__", "__setattr__"),
    *("__iter__", "__next__", "__len__", "__contains__", "__enter__", "__exit__"),
)
# What runs, without being named, when code makes an instance or applies an autograd function.
_CALLED_ON_CLASS = ("__new__", "__init__", "__post_init__", "forward", *_CALLED_BY_SYNTAX)

Undo = list[Callable[[], object]]


class Journal:
    """The saved state of the objects that were given to `protect`, and of all that is then read through them.

    With `seed`, each generator is seeded when it is first read. Arrays beyond `ARRAY_BYTES` in all are not copied:
    they are read-only meanwhile if `locks_large_arrays`, and unprotected if not.
    """

    def __init__(self, tensors: SavedTensors, *, seed: int | None = None, locks_large_arrays: bool = True) -> None:
        self.tensors = tensors
        self._next_seed = None if seed is None else seed + len(GLOBAL_GENERATORS)
        self._locks_large_arrays = locks_large_arrays
        self._array_bytes = 0
        self._stand_ins: dict[int, tuple[Any, Any]] = {}
        self._readers: dict[int, Callable[[str], None]] = {}
        self._reads: set[tuple[int, str]] = set()
        self._is_saved_outright: dict[type, bool] = {}
        self._undo: Undo = []
        self._undo_globals: Undo = []
        self._empty_tables: list[Any] = []

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Receive the reads of watched objects, also of an enclosing journal's, and undo everything on exit."""
        token, imported = _innermost.set(self), len(sys.modules)
        try:
            yield
        finally:
            _innermost.reset(token)
            # An import cannot be undone, so neither is what it may have registered in the user's globals.
            if len(sys.modules) == imported or all(map(is_library, list(sys.modules)[imported:])):
                self._undo += self._undo_globals
            for table in filter(None, self._empty_tables):
                table.clear()
            self._undo_all()
            self._readers.clear()

    def _undo_all(self) -> None:
        """An error or a Ctrl-C in one step does not stop the others, since a checkpoint may be saved after it."""
        try:
            while self._undo:
                self._undo.pop()()
        finally:
            if self._undo:
                self._undo_all()

    def protect(self, value: Any) -> None:
        self._protected(value, self._undo)

    def note_read(self, owner: Any, name: str) -> None:
        if (read := (id(owner), name)) not in self._reads:
            self._reads.add(read)
            if id(owner) not in self._stand_ins:  # An enclosing journal watches it.
                self.protect(owner)
            if reader := self._readers.get(id(owner)):
                reader(name)

    def _protected(self, value: Any, undo: Undo, *, is_named: bool = True) -> Any:
        """Save `value`, and return what code should use meanwhile: itself or, if it cannot be restored, a stand-in.

        `is_named` is false for an item of a container, which the code may never look at.
        """
        kind = type(value)
        if kind in ATOMS:
            return value
        if id(value) not in self._stand_ins:
            if not is_named and _is_frame(kind):
                return value
            self._stand_ins[id(value)] = value, value
            if (stand_in := self._save(value, kind, undo)) is not None:
                self._stand_ins[id(value)] = self._stand_ins[id(stand_in)] = value, stand_in
        return self._stand_ins[id(value)][1]

    def _lend(self, value: Any, undo: Undo, put: Callable[[Any], object]) -> None:
        """Save a variable's value. If it needs a stand-in, `put` assigns that to the variable until the end."""
        if (used := self._protected(value, undo)) is not value:
            self._undo.append(partial(put, value))
            put(used)

    def _save(self, value: Any, kind: type, undo: Undo) -> Any:
        """A stand-in, or None if `value` itself can be used."""
        if issubclass(kind, Tensor):
            self.tensors.protect(value)
        elif issubclass(kind, nn.Module):
            self._save_module(value, undo)
        elif is_generator(value):
            self._save_generator(value)
        elif issubclass(kind, np.random.SeedSequence):
            self._undo.append(save_seed_sequence(value))
        elif issubclass(kind, array.array):
            undo.append(partial(value.__setitem__, slice(None), value[:]))
        elif issubclass(kind, np.ndarray):
            return self._save_array(value, undo)
        elif issubclass(kind, tuple):
            return self._save_tuple(value, undo)
        elif issubclass(kind, snapshots.CONTAINERS):
            self._save_container(value, undo)
        elif issubclass(kind, type):
            self._save_class(value)
        elif kind is types.FunctionType:
            self._save_function(value, undo)
        elif kind in (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType):
            return self._save_method(value, undo)
        elif kind is partial:
            return self._save_partial(value, undo)
        elif kind in METHODS:
            for function in functions_of(value):
                self._protected(function, undo)
        elif hasattr(kind, "__next__") and is_library(kind.__module__) and not _is_file(value):
            return stand_in_for(value, partial(self._protected, undo=undo))
        elif _is_frame(kind):
            return value.copy() if 8 * value.size <= ARRAY_BYTES else None
        elif not _is_left_alone(value):
            self._save_instance(value, undo)
        else:  # Of what the Trainer holds, this is the user's.
            self._protected((attributes_of(value) or {}).get("datamodule"), undo)
        return None

    def _save_generator(self, generator: Any) -> None:
        self._undo.append(save_generator(generator))
        if self._next_seed is not None:
            seed_generator(generator, self._next_seed)
            self._next_seed += 1

    def _save_array(self, values: np.ndarray[Any, Any], undo: Undo) -> Any:
        if values.dtype == object:
            self._save_tuple(tuple(values.flat), undo)
        if not values.flags.writeable:
            return None
        if self._array_bytes + values.nbytes <= ARRAY_BYTES:
            self._array_bytes += values.nbytes
            undo.append(snapshots.of_array(values))
        elif self._locks_large_arrays:
            (view := values.view()).flags.writeable = False
            return view
        return None

    def _save_tuple(self, items: tuple[Any, ...], undo: Undo) -> Any:
        if ATOMS.issuperset(map(type, items)):
            return None
        used = [self._protected(item, undo, is_named=False) for item in items]
        return tuple(used) if type(items) is tuple and any(map(operator.is_not, used, items)) else None

    def _save_container(self, container: Any, undo: Undo) -> None:
        undo.append(restore := snapshots.of_container(container))
        is_dict = isinstance(container, dict)
        if not ATOMS.issuperset(map(type, dict.values(container) if is_dict else container)):
            for key, item in list(dict.items(container) if is_dict else enumerate(container)):
                if (used := self._protected(item, undo, is_named=False)) is not item and not isinstance(container, set):
                    snapshots.base_of(container).__setitem__(container, key, used)
                    self._undo.append(restore)  # Even among the globals: no stand-in may stay.
        if can_be_watched(type(container)) and type(container) is not OrderedDict:
            self._save_instance(container, undo)

    def _save_method(self, method: Any, undo: Undo) -> Any:
        owner = self._protected(method.__self__, undo)
        self._protected(getattr(method, "__func__", None), undo)
        return None if owner is method.__self__ else getattr(owner, method.__name__, None)

    def _save_partial(self, call: partial[Any], undo: Undo) -> Any:
        function, args, _ = (self._protected(part, undo) for part in (call.func, call.args, call.keywords))
        return None if function is call.func and args is call.args else partial(function, *args, **call.keywords)

    def _save_function(self, function: types.FunctionType, undo: Undo) -> None:
        """Its closure, defaults and attributes, and the globals that it names. A library's globals are not undone."""
        self._protected(vars(function).get("__wrapped__"), undo)
        if is_foreign(function):
            return
        if cells := function.__closure__:
            undo.append(snapshots.of_closure(function))
            for position, value in cell_values(function).items():
                self._lend(value, undo, partial(setattr, cells[position], "cell_contents"))
        for held in (function.__defaults__, function.__kwdefaults__, vars(function)):
            self._protected(held, undo)
        code = function.__code__
        self._save_globals(function.__globals__, variables_in(code, "LOAD_GLOBAL", "STORE_GLOBAL"), names_in(code))
        for module in imported_by(function):
            self._save_globals(vars(module), names_in(code), names_in(code))

    def _save_globals(self, namespace: dict[str, Any], names: Iterable[str], attributes: tuple[str, ...]) -> None:
        """The globals of these `names` and, of those that are classes or Python modules, these `attributes`."""
        if is_library(namespace.get("__name__")):
            for generator in filter(is_generator, map(namespace.get, names)):
                self.protect(generator)
            return
        unread = [name for name in names if (id(namespace), name) not in self._reads]
        self._reads.update((id(namespace), name) for name in unread)
        self._undo_globals.append(snapshots.of_entries(namespace, unread))
        for name in filter(namespace.__contains__, names):
            value = namespace[name]
            self._lend(value, self._undo_globals, partial(namespace.__setitem__, name))
            if issubclass(type(value), type):
                self._save_members(value, attributes + _CALLED_ON_CLASS * (not is_library(value.__module__)))
            elif type(value) is types.ModuleType and any((id(vars(value)), a) not in self._reads for a in attributes):
                self._save_globals(vars(value), attributes, attributes)

    def _save_class(self, kind: type) -> None:
        if not is_library(kind.__module__):
            self._undo_globals.append(snapshots.of_class(kind))
            for base in kind.__bases__:
                self.protect(base)

    def _save_members(self, kind: type, names: Iterable[str]) -> None:
        """The class attributes and methods of these names, and the ones that those methods name in turn."""
        for base in kind.__mro__:
            members = {} if is_foreign(base) else vars(base)
            for name in filter(members.__contains__, names):
                member = members[name]
                if (id(base), name) in self._reads:
                    continue
                self._reads.add((id(base), name))
                if is_library(base.__module__) and not (is_generator(member) or type(member) is types.FunctionType):
                    continue
                self._lend(member, self._undo_globals, partial(type.__setattr__, base, name))
                for function in () if is_library(base.__module__) else functions_of(member):
                    self._save_members(kind, names_in(function.__code__))

    def _save_instance(self, owner: Any, undo: Undo) -> None:
        kind, attributes = type(owner), attributes_of(owner)
        if not can_be_watched(kind):
            self._protected(attributes, undo)
            return
        if attributes is not None and attributes is not owner:
            undo.append(snapshots.of_attributes(owner))
        self._watch(owner, attributes or {}, undo)

    def _watch(self, owner: Any, before: dict[str, Any], undo: Undo) -> None:
        """Save each of the attributes in `before`, and each slot, when it is first read."""
        kind, originals = type(owner), {**slot_values(owner), **before}
        if slots_of(kind):
            undo.append(snapshots.of_slots(owner))

        def save_attribute(name: str) -> None:
            attributes = attributes_of(owner) or {}
            value = attributes[name] if name in attributes else slot_values(owner).get(name)
            # What the code has put there itself is dropped anyway.
            if value is not None and value is originals.get(name):
                is_slot = name not in attributes
                put = partial(slots_of(kind)[name].__set__, owner) if is_slot else partial(attributes.__setitem__, name)
                self._lend(value, undo, put)
            self._save_members(kind, [name])

        self._readers[id(owner)] = save_attribute
        self._undo.append(_attribute_watch.start(owner))
        if not is_foreign(kind):
            self.protect(kind)
            self._save_members(kind, _CALLED_BY_SYNTAX)

    def _save_module(self, module: nn.Module, undo: Undo) -> None:
        if isinstance(module, ScriptModule):  # Its code and its tables are not in Python.
            for tensor in (*module.parameters(), *module.buffers()):
                self.tensors.protect(tensor)
            return
        if torch_access.is_uninitialised(module):  # Its first call cannot be undone, so none of it is.
            return
        originals = vars(module)
        undo.append(snapshots.of_attributes(module))
        attributes, holds_objects = vars(module), False
        for name, value in originals.items():
            if name not in torch_access.MODULE_INTERNALS:
                holds_objects = holds_objects or not (type(value) in ATOMS or _is_constant(value))
            elif name in torch_access.TENSOR_TABLES:
                attributes[name] = self._tensor_table(module, name, value)
            elif type(value) in ATOMS:
                continue
            elif value:
                self._save_container(value, undo)
            else:
                self._empty_tables.append(value)
        if holds_objects or not self._saved_without_watching(type(module)):
            self._watch(module, {k: v for k, v in originals.items() if k != torch_access.RNN_WEIGHTS}, undo)

    def _saved_without_watching(self, kind: type) -> bool:
        """Watching slows every read of an attribute. A class of methods and constants is quicker to save outright."""
        if kind not in self._is_saved_outright:
            own = [base for base in kind.__mro__ if not is_library(base.__module__)]
            members = {name: member for base in own for name, member in vars(base).items() if not name.startswith("__")}
            self._is_saved_outright[kind] = all(type(m) in METHODS or _is_constant(m) for m in members.values())
            if self._is_saved_outright[kind]:
                self.protect(kind)
                self._save_members(kind, ["forward", *members, *_CALLED_BY_SYNTAX])
        return self._is_saved_outright[kind]

    def _tensor_table(self, module: nn.Module, name: str, table: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(self.tensors, WatchedTensors):
            return WatchedTable(table, module, _report_tensor) if table else {}
        for tensor in dict.values(table):
            if tensor is not None:
                self.tensors.protect(tensor)
        # A sharded model swaps its parameters as it runs, and keeps its own record of which are in place.
        return table if self.tensors.is_sharded and name == torch_access.TENSOR_TABLES[0] else dict(table)


def _is_constant(value: Any) -> bool:
    """Whether it is plain at a glance: a number, a string, or a short tuple of those."""
    return type(value) in ATOMS or (type(value) is tuple and len(value) <= 8 and ATOMS.issuperset(map(type, value)))


def _is_frame(kind: type) -> bool:
    """Whether it is a library's array-like class, such as a data frame or a sparse matrix."""
    is_array_like = hasattr(kind, "size") and hasattr(kind, "copy") and hasattr(kind, "__setitem__")
    return is_array_like and is_library(kind.__module__) and not issubclass(kind, np.ndarray | np.generic | Mapping)


def _is_file(value: Any) -> bool:
    return hasattr(type(value), "write") or hasattr(type(value), "read")


def _is_left_alone(value: Any) -> bool:
    """The training stack's objects, and a library's objects that stand for something outside the process."""
    kind = type(value)
    if is_foreign(kind) or issubclass(kind, (types.ModuleType, enum.Enum, *_RESOURCES)):
        return True
    held = (attributes_of(value) or {}).values() if is_library(kind.__module__) else ()
    return any(issubclass(type(item), _RESOURCES) for item in held)


def _report_attribute(owner: Any, name: str) -> None:
    if (journal := _innermost.get()) is not None:
        journal.note_read(owner, name)


def _report_tensor(tensor: Tensor) -> None:
    if (journal := _innermost.get()) is not None:
        journal.tensors.protect(tensor)


_innermost = ContextVar[Journal | None]("innermost_journal", default=None)
_attribute_watch = AttributeWatch(_report_attribute)
with suppress(AttributeError):  # Where there are forks, what they change needs no undoing.
    os.register_at_fork(after_in_child=lambda: _innermost.set(None))


@contextmanager
def unchanged(owners: Iterable[Any], *, seed: int | None = None, locks_large_arrays: bool = True) -> Iterator[None]:
    """On exit, undo what was changed through `owners`, and restore the global generators.

    Args:
        owners: Objects or functions of the user's that are about to run.
        seed: If given, the global generators and each one that is read through `owners` start from it.
        locks_large_arrays: Whether NumPy arrays that are too large to copy are made read-only meanwhile.
    """
    enclosing = _innermost.get()
    tensors = SavedTensors() if enclosing is None else enclosing.tensors
    journal = Journal(tensors, seed=seed, locks_large_arrays=locks_large_arrays)
    with preserved(seed=seed), journal.recording():
        try:
            for owner in owners:
                journal.protect(owner)
            yield
        finally:
            if enclosing is None:
                tensors.restore()
