"""What every logger gets: scalars. An adapter for one kind of logger adds to that."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from lightning_bounds.dashboard.gallery import Gallery
from lightning_bounds.dashboard.report.data import RunResults
from lightning_bounds.errors import users_code
from lightning_bounds.isolation.state import preserved
from lightning_bounds.reporting.history import History
from lightning_bounds.reporting.names import NameRules, spelled_tags


def is_a(instance: object, *class_names: str) -> bool:
    """`isinstance` by name, which holds across the `lightning` and `pytorch_lightning` namespaces."""
    return any(base.__name__ in class_names for base in type(instance).__mro__)


@dataclass(frozen=True)
class Sender:
    """The monitor that writes, in one `stage`. `uploads_images` lets pictures of examples leave this machine."""

    name: str
    prefix: str
    stage: str
    uploads_images: bool


@dataclass(frozen=True)
class Update:
    """What is new since the last write. `keys` maps each measured tag to its key; `scalars` are those to write."""

    step: int
    epoch: int
    scalars: dict[str, float]
    keys: dict[str, str]
    history: History
    has_new_notes: bool


@contextmanager
def calling_logger() -> Iterator[None]:
    """Around calls to a logger, whose errors are not ours. One that retries may draw random numbers for its pauses."""
    with preserved(), users_code("The logger"):
        yield


class LoggerAdapter:
    """One monitor's access to one of the Trainer's loggers."""

    def __init__(self, logger: Any, sender: Sender) -> None:
        self.logger, self._sender = logger, sender

    def is_local(self) -> bool:
        """Whether what is written to the logger is known to stay on this machine."""
        return False

    def write(self, update: Update) -> None:
        if update.scalars:
            tags = self._tags(update)
            self._log({tags[tag]: value for tag, value in update.scalars.items()}, update)

    def _name_rules(self) -> NameRules | None:
        """None for a logger that takes any name, and keeps all apart."""
        return None

    def _tags(self, update: Update) -> dict[str, str]:
        """The tag under which this logger gets each of ours."""
        if (rules := self._name_rules()) is None:
            return {tag: tag for tag in update.keys}
        return spelled_tags(update.keys, update.history.records[-1], rules, update.history.spellings)

    def _log(self, scalars: dict[str, float], update: Update) -> None:
        with calling_logger():
            self.logger.log_metrics({**scalars, "epoch": update.epoch}, step=update.step)
            self.logger.save()

    def recover(self) -> None:
        """After a write that found no space: make the logger ready for the user's next one."""

    def publish(self, results: RunResults) -> None:
        """At the end of a `fit`, `validate` or `test`, once for all monitors: add the report, if it keeps one."""

    def draw(self, history: History, galleries: Callable[[], list[Gallery]], step: int, *, is_last: bool) -> None:
        """Add the figures, if the logger can show any. Calling `galleries` reads images from the user's data."""
