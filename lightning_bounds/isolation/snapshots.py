"""Each function saves one kind of state completely, and returns the function that puts it back."""

import operator
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from lightning_bounds.isolation.members import cell_values, slot_values, slots_of, variables_in

CONTAINERS = (OrderedDict, dict, list, set, deque, bytearray)
_MISSING = object()

Restore = Callable[[], object]


def base_of(container: Any) -> Any:
    """The built-in class whose methods change the container, whatever a subclass forbids or adds."""
    return next(base for base in CONTAINERS if issubclass(type(container), base))


def of_container(container: Any) -> Restore:
    base = base_of(container)
    is_dict = issubclass(base, dict)

    def contents() -> tuple[list[Any], list[Any]]:
        return list(base.__iter__(container)), list(base.values(container)) if is_dict else []

    def restore() -> None:
        keys_now, values_now = contents()
        is_same = len(keys_now) == len(keys) and all(map(operator.is_, keys_now, keys))
        if is_same and all(map(operator.is_, values_now, values)):
            return
        base.clear(container)
        if is_dict:
            for key, value in zip(keys, values, strict=True):
                base.__setitem__(container, key, value)
        else:
            (set.update if base is set else base.extend)(container, keys)

    keys, values = contents()
    return restore


def of_array(array: np.ndarray[Any, Any]) -> Restore:
    copy = array.copy()

    def restore() -> None:
        if array.shape != copy.shape:
            array.resize(copy.shape, refcheck=False)
        if array.tobytes() != copy.tobytes():  # Writing would dirty a mapped file.
            array[...] = copy

    return restore


def of_attributes(owner: Any) -> Restore:
    """The object gets a copy of its `__dict__`, so the original is never written to."""
    original = object.__getattribute__(owner, "__dict__")
    try:
        object.__setattr__(owner, "__dict__", original.copy())
    except (AttributeError, TypeError):  # A base class that is written in C forbids it.
        return of_container(original)
    return partial(object.__setattr__, owner, "__dict__", original)


def of_slots(owner: Any) -> Restore:
    values = slot_values(owner)

    def restore() -> None:
        for name, slot in slots_of(type(owner)).items():
            if name in values:
                slot.__set__(owner, values[name])
            else:
                with suppress(AttributeError):
                    slot.__delete__(owner)

    return restore


def of_closure(function: types.FunctionType) -> Restore:
    """The variables that the function declares `nonlocal`. The others belong to the code around it."""
    cells, code = function.__closure__ or (), function.__code__
    assigned = variables_in(code, "STORE_DEREF")
    values = {at: value for at, value in cell_values(function).items() if code.co_freevars[at] in assigned}

    def restore() -> None:
        for position, value in values.items():
            cells[position].cell_contents = value

    return restore


def of_entries(namespace: dict[str, Any], names: Iterable[str]) -> Restore:
    """These names in a Python module's globals."""
    values = {name: namespace.get(name, _MISSING) for name in names}

    def restore() -> None:
        for name, value in values.items():
            if value is _MISSING:
                namespace.pop(name, None)
            elif namespace.get(name, _MISSING) is not value:
                namespace[name] = value

    return restore


def of_class(kind: type) -> Restore:
    """The class's own attributes, apart from Python's special ones."""
    values = dict(vars(kind))

    def restore() -> None:
        for name in [name for name in {*values, *vars(kind)} if not name.startswith("__")]:
            if name not in values:
                type.__delattr__(kind, name)
            elif vars(kind).get(name, _MISSING) is not values[name]:
                type.__setattr__(kind, name, values[name])

    return restore
