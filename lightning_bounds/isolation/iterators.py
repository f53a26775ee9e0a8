"""Stand-ins for iterators, which cannot be moved back once they have advanced."""

import warnings
from collections.abc import Callable
from typing import Any, NoReturn

from lightning_bounds.errors import CannotMeasureError


class _Refusing:
    def __init__(self, original: Any) -> None:
        self._kind = type(original).__name__

    def __iter__(self) -> "_Refusing":
        return self

    def __next__(self, *_: Any) -> NoReturn:
        raise CannotMeasureError(
            f"The model or its data take items from an iterator that cannot be copied (a `{self._kind}`), so an extra "
            "pass would use up items meant for training. Advance it in the training step only, or index a sequence."
        )

    send = __next__


def stand_in_for(iterator: Any, protect: Callable[[Any], Any]) -> Any:
    """A copy of a built-in iterator at the same position or, if none can be made, an iterator that refuses.

    `protect` is applied to what the iterator is made of, which may be other iterators.
    """
    if type(iterator).__module__ not in ("builtins", "itertools", "collections", "_collections"):
        return _Refusing(iterator)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # From Python 3.14 on, itertools refuses.
            build, arguments, *state = iterator.__reduce__()
    except TypeError:
        return _Refusing(iterator)
    twin = build(*protect(arguments))
    if state and state[0] is not None:
        twin.__setstate__(protect(state[0]))
    return twin
