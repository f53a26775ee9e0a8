"""Temporary methods and hooks on the user's objects, which no copy or pickle of those objects inherits.

A step may copy its model to make a teacher, and a spawned loader worker gets a pickle of the whole Trainer if its
`collate_fn` is a method of the DataModule.
"""

import operator
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import update_wrapper
from typing import Any

from torch.utils.hooks import RemovableHandle

_temporary_hooks: set[int] = set()


class _Patch:
    """Calls `function`. In a copy of its owner it becomes the method that it hides."""

    def __init__(self, function: Callable[..., Any], owner: object, name: str) -> None:
        update_wrapper(self, getattr(owner, name), updated=())  # A step may pick arguments by the signature.
        self._function = function
        attributes = vars(owner)
        # The copy has no attributes yet when `getattr` is called, so it gives the class's method.
        self._hidden = (operator.getitem, ([attributes[name]], 0)) if name in attributes else (getattr, (owner, name))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._hidden


@contextmanager
def assigned(owner: object, name: str, value: Any) -> Iterator[None]:
    """Set an attribute of one instance for the duration of the context."""
    attributes = vars(owner)
    previous = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        attributes.pop(name, None)
        attributes.update(previous)


def replaced(owner: object, name: str, method: Callable[..., Any]) -> AbstractContextManager[None]:
    """Replace a method of one instance for the duration of the context, but not in the instance's copies."""
    return assigned(owner, name, _Patch(method, owner, name))


def _without_temporary_hooks(table: OrderedDict[int, Any]) -> Callable[[int], tuple[Any, ...]]:
    return lambda _: (OrderedDict, (), None, None, (item for item in table.items() if item[0] not in _temporary_hooks))


@contextmanager
def temporary(hook: RemovableHandle) -> Iterator[None]:
    """Keep a hook that was just registered out of its module's copies, and remove it on exit."""
    with ExitStack() as stack:
        _temporary_hooks.add(hook.id)
        stack.callback(_temporary_hooks.discard, hook.id)
        for reference in (hook.hooks_dict_ref, *hook.extra_dict_ref):
            if isinstance(table := reference(), OrderedDict):
                stack.enter_context(replaced(table, "__reduce_ex__", _without_temporary_hooks(table)))
        with hook:
            yield
