"""What becomes of an error: how it is kept, whether it ends the run, and what the user is told.

There are four kinds: a refusal (`CannotMeasureError`), the user's mistake (`ConfigurationError`), a lack of memory
(`MemoryError`), and a bug in this package (`InternalError`).
"""

import copy
import traceback
from collections.abc import Callable, Iterable, Mapping
from enum import Enum
from typing import Any, TypeVar

from lightning_bounds.dashboard.notes import Note, NoteKind
from lightning_bounds.errors import (
    CannotMeasureError,
    ConfigurationError,
    InternalError,
    UnsupportedModelError,
    is_out_of_memory,
)

T = TypeVar("T")


class Phase(Enum):
    """Where a monitor stands in a `fit`, `validate` or `test`."""

    CHECKING = "trying the configuration, before any optimizer step"
    WAITING = "in `fit`, until a step shows how the model is called"
    TRAINING = "in `fit`, after the start-up check"
    FIRST_EVALUATION = "in `validate` or `test`, without any earlier measurement"
    LATER_EVALUATION = "in `validate` or `test`, after earlier measurements"
    STOPPING = "an error is on its way to the user"


def ends_run(error: Exception, phase: Phase, *, is_required: bool) -> bool:
    """Whether `error` may leave the monitor. `is_required` says that the user asked for refusals to be raised."""
    if isinstance(error, ConfigurationError):
        return phase in (Phase.CHECKING, Phase.WAITING, Phase.FIRST_EVALUATION)
    if phase is Phase.FIRST_EVALUATION:  # It has no check of its own, and NaN scores, say, are no fault of the set-up.
        return is_required and isinstance(error, UnsupportedModelError)
    return is_required and phase is Phase.CHECKING and isinstance(error, CannotMeasureError)


def is_verdict(error: Exception) -> bool:
    """Whether the error says something about the user's set-up, so that trying again would give it again."""
    return isinstance(error, CannotMeasureError | ConfigurationError)


def kept(error: Exception) -> Exception:
    """The error as one of the four kinds, without a traceback: it holds no tensors, and can go to another rank."""
    if is_verdict(error) or isinstance(error, InternalError):
        return copy.copy(error)
    if is_out_of_memory(error):
        return MemoryError(str(error).partition("\n")[0])
    lines = traceback.format_exception(error, chain=False)
    return InternalError("".join(lines[-2:]), "".join(traceback.format_exception(error)).rstrip())


def attempt(function: Callable[..., T], *args: Any) -> T | Exception:
    """The function's result or its `kept` error. The caller has to report that error, or raise it by `result_of`."""
    try:
        return function(*args)
    except Exception as error:
        return kept(error)


def result_of(outcome: T | Exception) -> T:
    if isinstance(outcome, Exception):
        raise kept(outcome)
    return outcome


def first_error(outcomes: Iterable[Any]) -> Exception | None:
    return next((outcome for outcome in outcomes if isinstance(outcome, Exception)), None)


def _cause(error: Exception) -> tuple[Any, ...]:
    return type(error), *error.args[:1]


def explained(errors: Mapping[str, Exception]) -> list[Note]:
    """A note for each title of what was skipped. Those with one cause share one text, so that it is shown once."""
    notes = []
    for title, error in errors.items():
        alike = {name: other for name, other in errors.items() if _cause(other) == _cause(error)}
        *others, last = alike
        skipped = f"Skipped the {', the '.join(others)}{' and the ' * bool(others)}{last}."
        if isinstance(error, InternalError):
            cause = "This is an internal error of lightning_bounds, and the run goes on. Please report it:"
            notes.append(Note(NoteKind.INTERNAL_ERROR, title, f"{skipped} {cause}\n{alike[last].args[-1]}"))
        elif isinstance(error, MemoryError):
            cause = f"The monitor ran out of memory, and will try again at the next measurement. {error}".rstrip()
            notes.append(Note(NoteKind.OUT_OF_MEMORY, title, f"{skipped} {cause}"))
        else:
            notes.append(Note(NoteKind.SKIPPED, title, f"{skipped} {error}"))
    return notes
