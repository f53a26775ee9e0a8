"""What every logger gets: scalars. An adapter for one kind of logger adds to that."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lightning_bounds.dashboard.gallery import Gallery
from lightning_bounds.dashboard.records import Records
from lightning_bounds.dashboard.report.data import RunResults
from lightning_bounds.errors import users_code
from lightning_bounds.reporting.history import History


def is_a(instance: object, *class_names: str) -> bool:
    """`isinstance` by name, which holds across the `lightning` and `pytorch_lightning` namespaces."""
    return any(base.__name__ in class_names for base in type(instance).__mro__)


@dataclass(frozen=True)
class Update:
    """What is new since the last write. `keys` maps each measured tag to its key; `scalars` are those to write."""

    step: int
    epoch: int
    scalars: dict[str, float]
    keys: dict[str, str]
    history: History
    has_new_notes: bool


class LoggerAdapter:
    """One monitor's access to one of the Trainer's loggers."""

    def __init__(self, logger: Any) -> None:
        self.logger = logger

    def write(self, update: Update) -> None:
        if update.scalars:
            self._log(update.scalars, update)

    def _log(self, scalars: dict[str, float], update: Update) -> None:
        with users_code("The logger"):
            self.logger.log_metrics({**scalars, "epoch": update.epoch}, step=update.step)
            self.logger.save()

    def recover(self) -> None:
        """After a write that found no space: make the logger ready for the user's next one."""

    def publish(self, results: RunResults) -> None:
        """At the end of a `fit`, `validate` or `test`, once for all monitors: add the report, if it keeps one."""

    def draw(self, records: Records, galleries: Callable[[], list[Gallery]], step: int, *, is_last: bool) -> None:
        """Add the figures, if the logger can show any. Calling `galleries` reads images from the user's data."""
