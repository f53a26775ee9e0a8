"""What an object or function holds, read without running any of its own code."""

import dis
import sys
import types
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any

METHODS = (types.FunctionType, cached_property, property, staticmethod, classmethod)


def attributes_of(owner: Any) -> dict[str, Any] | None:
    """The object's `__dict__`, if it has one."""
    try:
        attributes = object.__getattribute__(owner, "__dict__")
    except AttributeError:
        return None
    return attributes if isinstance(attributes, dict) else None


def slots_of(kind: type) -> dict[str, Any]:
    """The descriptors that `__slots__` gave a class and its bases, by name."""
    members = (item for base in kind.__mro__ if "__slots__" in vars(base) for item in vars(base).items())
    return {name: member for name, member in members if isinstance(member, types.MemberDescriptorType)}


def slot_values(owner: Any) -> dict[str, Any]:
    """The values of the slots that are set, by name."""
    values = {}
    for name, slot in slots_of(type(owner)).items():
        with suppress(AttributeError):
            values[name] = slot.__get__(owner)
    return values


def cell_values(function: types.FunctionType) -> dict[int, Any]:
    """The values of the closure's cells that are set, by position."""
    values = {}
    for position, cell in enumerate(function.__closure__ or ()):
        with suppress(ValueError):
            values[position] = cell.cell_contents
    return values


def functions_of(member: Any) -> Iterator[types.FunctionType]:
    """The functions that a class's member runs: itself, or what its decorators wrap."""
    if type(member) is types.FunctionType:
        yield member
        yield from functions_of(vars(member).get("__wrapped__"))
    elif type(member) in METHODS:
        for name in ("func", "fget", "fset", "__func__"):
            yield from functions_of(getattr(member, name, None))


def imported_by(function: types.FunctionType) -> list[types.ModuleType]:
    """The loaded Python modules that an `import` inside the function may mean, also a relative one."""
    if not (names := variables_in(function.__code__, "IMPORT_NAME")):
        return []
    parts = (function.__globals__.get("__package__") or "").split(".")
    packages = {".".join(parts[:length]) for length in range(len(parts) + 1)}
    found = (sys.modules.get(f"{package}.{name}".strip(".")) for package in packages for name in names)
    return [module for module in found if type(module) is types.ModuleType]


@lru_cache(maxsize=4096)
def names_in(code: types.CodeType) -> tuple[str, ...]:
    """The globals and attributes that the code mentions, also in its inner functions and comprehensions."""
    inner = (name for constant in code.co_consts if isinstance(constant, types.CodeType) for name in names_in(constant))
    return tuple(dict.fromkeys([*code.co_names, *inner]))


@lru_cache(maxsize=4096)
def variables_in(code: types.CodeType, *instructions: str) -> tuple[str, ...]:
    """The variables that the code, or its inner functions, use with these bytecode instructions."""
    own = [step.argval for step in dis.get_instructions(code) if step.opname in instructions]
    inner = (variables_in(part, *instructions) for part in code.co_consts if isinstance(part, types.CodeType))
    return tuple(dict.fromkeys([*own, *(name for names in inner for name in names)]))
