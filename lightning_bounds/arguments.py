"""Checks of users' arguments. Each returns a plain Python value, or names the argument in its error."""

import math
from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_bounds.errors import ConfigurationError


def plain(value: Any) -> Any:
    """Python's own number, bool or string for one of NumPy or a 0-d tensor. Anything else is returned as it is.

    NumPy's values would make a checkpoint need pickle, print differently in a `state_key`, and round a bound to
    float32.

    >>> plain(np.float32(0.5)), plain(torch.tensor(3)), plain(np.str_("cat")), plain(None)
    (0.5, 3, 'cat', None)
    """
    return value.item() if isinstance(value, np.generic | np.ndarray | Tensor) and value.ndim == 0 else value


def plain_values(values: Any) -> Any:
    """`plain` throughout: a mapping becomes a dict, and an array, a generator or another iterable becomes a list.

    A set is returned as it is, because a list would claim an order that it does not have.

    >>> plain_values(np.arange(2)), plain_values({np.int64(1): torch.tensor(0.5)}), plain_values(iter("ab"))
    ([0, 1], {1: 0.5}, ['a', 'b'])
    """
    values = values.tolist() if isinstance(values, np.ndarray | Tensor) else plain(values)
    if isinstance(values, Mapping):
        return {plain(key): plain(value) for key, value in values.items()}
    if isinstance(values, Iterable) and not isinstance(values, str | bytes | set | frozenset):
        return list(map(plain, values))
    return values


def one_or_several(values: Any) -> list[Any]:
    """A list of plain values, for an argument that takes one value or any iterable of them, in any order."""
    values = plain_values(values)
    return list(map(plain, values)) if isinstance(values, list | set | frozenset) else [values]


def checked_names(name: str, values: Iterable[str] | None) -> list[str] | None:
    """The names of the labels 0, 1, ... as a list, or None for none. This uses up a generator, so keep the list."""
    names = plain_values(values)
    if not isinstance(names, list | None):
        raise ConfigurationError(
            f"`{name}` must list the names of the labels 0, 1, ... in that order, got {values!r:.80}."
        )
    return names


def is_integer(value: Any) -> bool:
    """Whether it is an integer of Python, NumPy or torch. True and False are not."""
    return isinstance(plain(value), Integral) and not isinstance(plain(value), bool)


def checked_integer(name: str, value: Any, *, least: int = 1, most: float = math.inf) -> int:
    if not is_integer(value) or not least <= int(value) <= most:
        allowed = f"of at least {least}" if most == math.inf else f"from {least} to {most:,}"
        raise ConfigurationError(f"`{name}` must be an integer {allowed}, got {value!r}.")
    return int(value)


def checked_optional_integer(name: str, value: Any, *, example: int) -> int | None:
    """An integer of either sign, or None."""
    if value is not None and not is_integer(value):
        raise ConfigurationError(f"`{name}` must be an integer such as {example}, or None; got {value!r}.")
    return None if value is None else int(value)


def checked_number(
    name: str,
    value: Any,
    *,
    least: float = 0,
    above: float | None = None,
    most: float | None = None,
    below: float | None = None,
    example: str = "",
) -> float:
    """A finite float, by default of at least 0. `least` and `most` are allowed values; `above` and `below` are not."""
    given = value.item() if isinstance(value, np.ndarray | Tensor) and math.prod(value.shape) == 1 else plain(value)
    is_number = hasattr(given, "__float__") and not isinstance(given, bool | complex | np.ndarray | Tensor)
    number = float(given) if is_number else math.nan
    limits = {f"of at least {least:g}": number >= least} if above is None else {f"above {above:g}": number > above}
    if most is not None:
        limits[f"at most {most:g}"] = number <= most
    if below is not None:
        limits[f"below {below:g}"] = number < below
    if not math.isfinite(number) or not all(limits.values()):
        such_as = f", such as {example};" if example else ","
        raise ConfigurationError(f"`{name}` must be a finite number {' and '.join(limits)}{such_as} got {value!r}.")
    return number


def require_finite_tensor(name: str, value: Any) -> None:
    if not isinstance(value, Tensor) or value.is_complex():
        found = value.dtype if isinstance(value, Tensor) else type(value).__name__
        raise TypeError(f"`{name}` must be a real torch.Tensor, got {found}. Convert it with torch.as_tensor.")
    if value.layout != torch.strided:
        raise TypeError(f"`{name}` must be a dense tensor, got {value.layout}. Convert it with `.to_dense()`.")
    if value.is_floating_point() and value.numel() and not (value.min().isfinite() and value.max().isfinite()):
        raise ValueError(f"`{name}` contains NaN or infinity. Remove or replace those examples.")
