"""A progress bar for work that turns out to be slow. Quick work shows nothing."""

import time
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import TypeVar

from tqdm.auto import tqdm

DELAY_SECONDS = 3.0
Item = TypeVar("Item")

# When the enclosing `shown` began, or None where progress is not shown.
_began = ContextVar[float | None]("progress_began", default=None)


@contextmanager
def shown(is_wanted: bool) -> Iterator[None]:
    """Let `tracked` draw bars once this block has run for a few seconds, be it in one long loop or many short ones."""
    token = _began.set(time.monotonic() if is_wanted else None)
    try:
        yield
    finally:
        _began.reset(token)


def tracked(
    items: Iterable[Item], description: str, total: int | None = None, unit: str = "batch"
) -> Generator[Item, None, None]:
    """`items`, counted on a bar that disappears when they end. A broken terminal loses the bar and nothing else."""
    began, bar = _began.get(), None
    try:
        for done, item in enumerate(items, start=1):
            yield item
            if began is not None and time.monotonic() - began >= DELAY_SECONDS:
                try:
                    if bar is None:
                        bar = tqdm(desc=description, total=total, initial=done - 1, unit=unit, leave=False)
                    bar.update()
                except (OSError, ValueError, ImportError):
                    began = None
    finally:
        if bar is not None:
            with suppress(OSError, ValueError):
                bar.close()
