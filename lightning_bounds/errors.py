"""The errors that this package raises on purpose. Any other exception from its own code is a bug in it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

# Only CUDA's allocator has an error class of its own. The others raise a RuntimeError with one of these texts.
_OUT_OF_MEMORY = ("DefaultCPUAllocator:", "out of memory", "_STATUS_ALLOC_FAILED")
_MEASURE_A_PART = "Measure a part of the model that lacks them; a monitor takes its name as `submodule=`."


class ConfigurationError(ValueError):
    """The arguments of a monitor or its Trainer ask for something that cannot work."""


class CannotMeasureError(ValueError):
    """A quantity has no meaning, or no trustworthy value, for this model or data."""


class UserCodeError(CannotMeasureError):
    """The user's model, data or function raised when this package called it. `__cause__` is what it raised."""


class InternalError(RuntimeError):
    """A bug in this package. Made from another exception, its `args` are that one's last frame and traceback."""


class MonitorWarning(UserWarning):
    """A monitor skipped a measurement, or has a reservation about one. Training goes on."""


class InternalErrorWarning(MonitorWarning):
    """A monitor skipped a measurement because of a bug in this package."""


@dataclass(frozen=True)
class UnsupportedOperation:
    """One operation that cannot be bounded: its name, the module that runs it, and why."""

    operator: str
    module: str
    reason: str


class UnsupportedModelError(CannotMeasureError):
    """Lists every operation that cannot be bounded, with its module path."""

    def __init__(self, operations: Iterable[UnsupportedOperation], *, advice: str = _MEASURE_A_PART) -> None:
        self.operations, self.advice = tuple(dict.fromkeys(operations)), advice
        modules = defaultdict(list)
        for operation in self.operations:
            modules[operation.operator, operation.reason].append(operation.module)
        lines = [f"- {operator} in {', '.join(paths)}: {reason}" for (operator, reason), paths in modules.items()]
        super().__init__("\n".join(["These operations cannot be bounded:", *lines, advice]).rstrip())

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(type(self), advice=self.advice), (self.operations,)


def is_out_of_memory(error: BaseException) -> bool:
    is_torchs = type(error) is RuntimeError and any(text in str(error) for text in _OUT_OF_MEMORY)
    return is_torchs or isinstance(error, torch.OutOfMemoryError | MemoryError)


@contextmanager
def users_code(what: str) -> Iterator[None]:
    """Turn an exception from the user's code into a `UserCodeError` that names `what` was running.

    Keep this package's own logic outside, so that its bugs are not blamed on the user. Running out of memory is
    nobody's bug and passes through, as the package's deliberate errors do.
    """
    try:
        yield
    except (CannotMeasureError, ConfigurationError):
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise UserCodeError(f"{what} raised {type(error).__name__}: {error}") from error


def require_format(state: Any, version: int, what: str, otherwise: str) -> None:
    """Refuse stored state of another format. `otherwise` says what can be done without upgrading."""
    if (found := state.get("format_version") if isinstance(state, dict) else None) != version:
        raise ConfigurationError(
            f"The stored {what} has format {found!r}, and this release reads format {version}. Upgrade "
            f"lightning_bounds if a newer one wrote it, or {otherwise}."
        )
