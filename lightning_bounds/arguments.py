"""Checks of users' arguments. Each returns a plain Python value, or names the argument in its error."""

import math
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from lightning_bounds.errors import ConfigurationError


def checked_variance(name: str, value: Any) -> float:
    if isinstance(value, bool | str) or not hasattr(value, "__float__") or not 0 <= float(value) < math.inf:
        raise ValueError(f"`{name}` must be a finite number of at least 0, got {value!r}.")
    return float(value)


def checked_integer(name: str, value: Any, *, least: int = 1, most: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
        allowed = f"of at least {least}" if most == math.inf else f"from {least} to {most:,}"
        raise ConfigurationError(f"`{name}` must be an integer {allowed}, got {value!r}.")
    return int(value)


def checked_fraction(name: str, value: Any) -> float:
    if isinstance(value, bool | str) or not hasattr(value, "__float__") or not 0 < float(value) <= 1:
        raise ValueError(f"`{name}` must be above 0 and at most 1, got {value!r}.")
    return float(value)


def require_positive(name: str, value: float, *, zero_allowed: bool = False) -> None:
    is_number = isinstance(value, int | float | Tensor) or hasattr(value, "__float__")
    if not is_number or not (0 < value < math.inf or (zero_allowed and value == 0)):
        least = "of at least" if zero_allowed else "above"
        raise ValueError(f"`{name}` must be a finite number {least} 0, got {value!r}.")


def require_finite_tensor(name: str, value: Any) -> None:
    if not isinstance(value, Tensor) or value.is_complex():
        found = value.dtype if isinstance(value, Tensor) else type(value).__name__
        raise TypeError(f"`{name}` must be a real torch.Tensor, got {found}. Convert it with torch.as_tensor.")
    if value.layout != torch.strided:
        raise TypeError(f"`{name}` must be a dense tensor, got {value.layout}. Convert it with `.to_dense()`.")
    if value.is_floating_point() and value.numel() and not (value.min().isfinite() and value.max().isfinite()):
        raise ValueError(f"`{name}` contains NaN or infinity. Remove or replace those examples.")
