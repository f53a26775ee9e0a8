"""Keeps a monitor's own passes from talking to the other ranks.

Ranks run the model a different number of times, and often only the first does. A collective call inside the model
would therefore wait for ever, or pair up with an unrelated one.
"""

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import distributed

from lightning_bounds import torch_access
from lightning_bounds.errors import CannotMeasureError

_COMMUNICATES = re.compile(r"_?(all|broadcast|reduce|gather|scatter|i?send|i?recv|batch_p2p|(monitored_)?barrier)")
# Other threads, such as one that saves a checkpoint, may go on communicating.
_thread = threading.local()


@contextmanager
def collectives(*, are_allowed: bool) -> Iterator[None]:
    """Inside `without_collectives`, say whether this thread may make collective calls."""
    before, _thread.is_refusing = getattr(_thread, "is_refusing", False), not are_allowed
    try:
        yield
    finally:
        _thread.is_refusing = before


def _refusing(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
    def collective(*args: Any, **kwargs: Any) -> Any:
        if getattr(_thread, "is_refusing", False):
            raise CannotMeasureError(
                f"The model talks to the other ranks (`{name.strip('_')}`), so one rank cannot run it alone. Move that "
                "call into the step's loss, or name a part of the model without it as `submodule=`."
            )
        return original(*args, **kwargs)

    return collective


@contextmanager
def without_collectives() -> Iterator[None]:
    """Inside, a collective call by this thread raises `CannotMeasureError` before anything is sent."""
    with ExitStack() as stack:
        owners = {
            distributed.ProcessGroup: list(vars(distributed.ProcessGroup)),
            **torch_access.functional_collectives(),
        }
        for owner, names in owners.items():
            for name in filter(_COMMUNICATES.match, names):
                original = getattr(owner, name)
                stack.callback(setattr, owner, name, vars(owner)[name])
                setattr(owner, name, _refusing(name, original))
        stack.enter_context(collectives(are_allowed=False))
        yield
