"""Keeps a log folder that the monitors help to fill from ending the run."""

import errno
import os
import shutil
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from weakref import WeakKeyDictionary

from lightning_bounds.isolation.patches import replaced

_NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_WRITING_METHODS = ("log_metrics", "save", "finalize")
_RECOVER: WeakKeyDictionary[Any, Callable[[Exception], None]] = WeakKeyDictionary()


def is_out_of_space(error: BaseException | None) -> bool:
    """Also where a logger has wrapped the system's error in one of its own."""
    while error is not None and not (isinstance(error, OSError) and error.errno in _NO_SPACE):
        error = error.__cause__
    return error is not None


def require_room(folder: str | None, reserve: int) -> None:
    """Raise unless the folder's disk has `reserve` bytes left for the user's own logs and checkpoints."""
    if folder and os.path.isdir(folder) and (free := shutil.disk_usage(folder).free) < reserve:
        raise OSError(f"The monitor leaves the last {free / 2**20:,.1f} MB of its disk to your logs and checkpoints.")


def survive_full_folder(logger: Any, recover: Callable[[Exception], None]) -> None:
    """Until the logger is finalized, call `recover` where a write finds no space, and let the run go on.

    That includes the user's own writes, which might have fitted without the monitor's.
    """
    is_guarded, _RECOVER[logger] = logger in _RECOVER, recover  # Of several monitors, the last to write.
    if is_guarded:
        return

    def guard(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def guarded(*args: Any, **kwargs: Any) -> Any:
            try:
                return method(*args, **kwargs)
            except (OSError, ValueError) as error:
                if not is_out_of_space(error):
                    raise
                _RECOVER.get(logger, recover)(error)
            finally:
                if name == "finalize":
                    guards.close()

        return guarded

    guards = ExitStack()
    guards.callback(_RECOVER.pop, logger)
    for name in _WRITING_METHODS:
        guards.enter_context(replaced(logger, name, guard(name, getattr(logger, name))))
