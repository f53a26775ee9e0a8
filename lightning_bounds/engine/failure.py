"""Errors as values, so that they stay with the quantity that they hit and can travel between ranks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from lightning_bounds.errors import CannotMeasureError, ConfigurationError, UnsupportedModelError


@dataclass(frozen=True)
class Failure:
    """An error that can be pickled, and holds on to no tensors."""

    error: CannotMeasureError | ConfigurationError

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        if isinstance(error, UnsupportedModelError):
            return cls(UnsupportedModelError(error.operations))
        if isinstance(error, CannotMeasureError | ConfigurationError):
            return cls(type(error)(str(error)))
        return cls(CannotMeasureError(f"It failed with {type(error).__name__}: {error}"))

    def throw(self) -> NoReturn:
        raise self.error.with_traceback(None)


def attempt(function: Callable[[], Any]) -> Any:
    try:
        return function()
    except Exception as error:
        return Failure.of(error)


def first_failure(parts: Sequence[Any]) -> Failure | None:
    return next((part for part in parts if isinstance(part, Failure)), None)
