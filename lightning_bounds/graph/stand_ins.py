"""Stand-ins for the arrays and numbers that a model takes out of torch, which notice whether it looks at them.

A stand-in can be stored, and summarised by operations whose result has a fixed shape and type and that raise for no
finite value; their results are stand-ins again. Anything else counts as a read. So if a forward pass reads none, it
would have done the same whatever values they held.
"""

import gc
import operator
import weakref
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from lightning_bounds.graph.inputs import map_leaves

_METADATA = {"shape", "ndim", "size", "dtype", "nbytes"}
# Methods of arrays and functions of NumPy, which may take a stand-in as their first argument.
_SUMMARIES = {
    name
    for names in (
        "copy astype item tolist reshape ravel flatten squeeze transpose stack concatenate vstack hstack round clip",
        "sum mean std var min max amin amax argmin argmax median percentile quantile norm histogram",
    )
    for name in names.split()
}


class StandIns:
    """The stand-ins of one trial run. `were_read` says whether the model looked at the values of any."""

    def __init__(self) -> None:
        self.were_read = False
        self._made: list[weakref.ref[StandIn]] | None = []

    def conceal(self, value: Any) -> Any:
        """`value` with its arrays and numbers replaced by stand-ins."""
        if type(value) in (list, tuple):
            return type(value)(map(self.conceal, value))
        # A truth value cannot be concealed, since `value is True` would read it unnoticed.
        if self._made is None or not _is_numeric(value) or type(value) in (bool, np.bool_):
            self.were_read = True
            return value
        stand_in = StandIn(value, self)
        self._made.append(weakref.ref(stand_in))
        return stand_in

    def withdraw(self) -> None:
        """End the trial. Stand-ins that the model has put somewhere lasting, such as a global log, become values."""
        made, self._made = self._made or [], None
        survivors = [stand_in for reference in made if (stand_in := reference()) is not None]
        _replace_everywhere({id(stand_in): (stand_in, stand_in.concealed) for stand_in in survivors})


class StandIn:
    """Acts as the array or number `concealed`, and tells its trial when that is read or overwritten."""

    __slots__ = ("__weakref__", "concealed", "trial")

    def __init__(self, concealed: Any, trial: StandIns) -> None:
        object.__setattr__(self, "concealed", concealed)
        object.__setattr__(self, "trial", trial)

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # For `isinstance`.
        return type(self.concealed)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.concealed, name)
        if name in _SUMMARIES:
            return partial(self._summary, lambda value, *args, **kwargs: getattr(value, name)(*args, **kwargs), self)
        if name == "T":
            return self.trial.conceal(found)
        return found if name in _METADATA else self._read(getattr, self, name)

    def __len__(self) -> int:
        return len(self.concealed)

    def __iter__(self) -> Any:
        return map(self.trial.conceal, self.concealed)

    def __getitem__(self, index: Any) -> Any:
        return self.trial.conceal(self.concealed[index])  # NumPy reads a stand-in in the index, which is noticed.

    def __round__(self, *digits: Any) -> Any:
        return self._summary(round, self, *digits)

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        return self._read(np.asarray, self, *args, **kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        name, options = function.__name__, (*args[1:], *kwargs.values())
        # A rule such as "auto" takes the number of bins from the values, and `overwrite_input` reorders them.
        has_rule = name == "histogram" and any(type(option) is str for option in options)
        may_reorder = name in ("median", "percentile", "quantile") and (len(args) > 3 or "overwrite_input" in kwargs)
        is_summary = name in _SUMMARIES and args and not (has_rule or may_reorder)
        return (self._summary if is_summary else self._read)(function, *args, **kwargs)

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        # A power of integers raises for some values, and a user's ufunc may do anything.
        is_total = getattr(np, ufunc.__name__, None) is ufunc and ufunc is not np.power
        if is_total and method == "__call__" and not options:
            return self._arithmetic(ufunc, *operands)
        return self._read(getattr(ufunc, method), *operands, **options)

    def _read(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.trial.were_read = True
        return function(*_revealed(args), **_revealed(kwargs))

    def _arithmetic(self, function: Callable[..., Any], *operands: Any) -> Any:
        values = _revealed(operands)
        return self.trial.conceal(function(*values)) if all(map(_is_numeric, values)) else self._read(function, *values)

    def _summary(self, function: Callable[..., Any], data: Any, *args: Any, **kwargs: Any) -> Any:
        values = _revealed(data)
        arrays = values if type(values) in (list, tuple) else [values]
        # An array among the options may be the `out` that receives the values.
        if all(map(_is_numeric, arrays)) and _is_plain_option((*args, *kwargs.values())):
            return self.trial.conceal(function(values, *args, **kwargs))
        return self._read(function, data, *args, **kwargs)

    def _operator(self, name: str, *operands: Any) -> Any:
        # Python's numbers raise on division by 0, and powers raise or change type for some values.
        is_partial = name in ("truediv", "pow") and type(operands[1]) is StandIn
        is_partial |= name == "pow" and not isinstance(self.concealed, np.ndarray | np.generic)
        if is_partial and not (name == "truediv" and isinstance(operands[1].concealed, np.ndarray | np.generic)):
            return self._read(getattr(operator, name), *operands)
        return self._arithmetic(getattr(operator, name), *operands)

    def _in_place(self, name: str, other: Any) -> Any:
        if not isinstance(self.concealed, np.ndarray):
            return self._operator(name, self, other)
        may_alias_tensor = self.concealed.base is not None or name == "pow"
        return (self._read if may_alias_tensor else self._arithmetic)(getattr(operator, f"i{name}"), self, other)


def _define_special_methods() -> None:
    """Python looks these up on the class, so `__getattr__` does not see them."""

    def define(name: str, method: Callable[..., Any]) -> None:
        setattr(StandIn, f"__{name}__", method)

    for name in ("add", "sub", "mul", "truediv", "pow", "lt", "le", "gt", "ge", "eq", "ne", "neg", "abs"):
        define(name, lambda self, *other, name=name: self._operator(name, self, *other))
    for name in ("add", "sub", "mul", "truediv", "pow"):
        define(f"r{name}", lambda self, other, name=name: self._operator(name, other, self))
        define(f"i{name}", lambda self, other, name=name: self._in_place(name, other))
    reads = "bool int float index hash str repr format contains setitem setattr reduce_ex floordiv mod matmul"
    for name in reads.split():
        define(name, lambda self, *args, name=name: self._read(getattr, self, f"__{name}__")(*_revealed(args)))


_define_special_methods()


def _revealed(tree: Any) -> Any:
    return map_leaves(lambda stand_in: stand_in.concealed, tree, StandIn)


def _is_numeric(value: Any) -> bool:
    if type(value) is np.ndarray or isinstance(value, np.generic):
        return value.dtype.kind in "biuf"
    return type(value) in (bool, int, float)


def _is_plain_option(option: Any) -> bool:
    if type(option) in (list, tuple):
        return all(map(_is_plain_option, option))
    return option is None or type(option) in (bool, int, float, str, type) or isinstance(option, np.dtype)


def _replace_everywhere(replacements: dict[int, tuple[Any, Any]]) -> None:
    """Put each (old, new) pair's new object wherever a list, deque, dict, tuple or attribute holds the old one."""
    if not replacements:
        return
    pairs = set(map(id, replacements.values()))
    olds = tuple(old for old, _ in replacements.values())
    rebuilt = {}
    for holder in gc.get_referrers(*olds):
        if holder is olds or id(holder) in pairs:
            continue
        if isinstance(holder, tuple):
            items = [replacements.get(id(item), (item, item))[1] for item in holder]
            rebuilt[id(holder)] = holder, getattr(holder, "_make", tuple)(items)
            continue
        table = holder if isinstance(holder, list | deque | dict) else getattr(holder, "__dict__", {})
        for key, item in list(table.items() if isinstance(table, dict) else enumerate(table)):
            if id(item) in replacements:
                table[key] = replacements[id(item)][1]
    _replace_everywhere(rebuilt)
