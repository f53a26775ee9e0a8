"""How much of a run's time a monitor takes, and whether another measurement fits into its share."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter

from lightning.pytorch import Trainer

from lightning_bounds.engine.schedule import Periodic

# Without a budget, the user is told once if the schedule takes more than this share of the run.
COSTLY_SHARE = 0.1


class TimeBudget:
    """The wall-clock time of one run. A chance is an occasion on which the schedule would measure."""

    def __init__(self, share: float | None) -> None:
        self.share = share
        self.missed_epoch: int | None = None  # The epoch of the latest chance, if it was passed over.
        self._start = perf_counter()
        self._spent = 0.0
        # At the first two chances and the latest: the monitor's time so far, and everything else's.
        self._chances: list[tuple[float, float]] = []
        self._last_cost = self._largest_cost = 0.0

    @contextmanager
    def spending(self) -> Iterator[None]:
        start = perf_counter()
        try:
            yield
        finally:
            self._spent += perf_counter() - start

    def has_room(self) -> bool:
        """Called once at each chance: whether a measurement fits now, with time set aside for the run's last."""
        elapsed = perf_counter() - self._start
        is_first = not self._chances
        if not is_first and self.missed_epoch is None:
            self._last_cost = self._spent - self._chances[-1][0]
            self._largest_cost = max(self._largest_cost, self._last_cost)
        self._chances[2:] = []
        self._chances.append((self._spent, elapsed - self._spent))
        needed = self._spent + self._last_cost + self._largest_cost
        return is_first or self.share is None or needed <= self.share * elapsed

    @property
    def recurring_share(self) -> float:
        """The share of the time that measurements have taken, without the first and its one-off costs."""
        if len(self._chances) < 2:
            return 0.0
        own = self._spent - self._chances[1][0]
        return own / (own + self._chances[-1][1] - self._chances[0][1] or math.inf)


def is_last_chance(trainer: Trainer, schedule: Periodic, batches_done: int, *, validates: bool) -> bool:
    """Whether the Trainer's limits leave no later chance. `batches_done` counts within the epoch."""
    per_epoch, per_step = trainer.num_training_batches, trainer.accumulate_grad_batches
    epochs_left = trainer.max_epochs - trainer.current_epoch - 1 if (trainer.max_epochs or -1) > 0 else math.inf  # type: ignore[operator]
    left = (0 if trainer.is_last_batch else per_epoch - batches_done) + (epochs_left and epochs_left * per_epoch)
    if trainer.max_steps >= 0:
        left = min(left, (trainer.max_steps - trainer.global_step) * per_step)
    if schedule.every_n_train_steps:
        distance: float = schedule.every_n_train_steps * per_step / max(1, len(trainer.optimizers))
    elif (
        validates
        and (interval := trainer.val_check_batch)
        and (interval < per_epoch or not trainer.check_val_every_n_epoch)
    ):
        distance = interval
    else:
        distance = per_epoch * (schedule.every_n_epochs or (validates and trainer.check_val_every_n_epoch) or 1)
    return left < distance
