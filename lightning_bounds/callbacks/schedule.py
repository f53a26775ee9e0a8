"""When a monitor measures, and whether the callbacks that watch its keys look more often than that."""

import math
from dataclasses import dataclass
from typing import Any

from lightning.pytorch import Trainer

from lightning_bounds.callbacks import trainer_access
from lightning_bounds.errors import ConfigurationError


def require_count(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise ConfigurationError(f"`{name}` must be an integer of at least 1, got {value!r}.")


@dataclass(frozen=True)
class Schedule:
    """By default at each validation, or at each epoch's end in a run without any."""

    every_n_epochs: int | None
    every_n_train_steps: int | None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None:
                require_count(name, value)
        if self.every_n_epochs and self.every_n_train_steps:
            raise ConfigurationError("Pass `every_n_epochs` or `every_n_train_steps`, not both.")

    def _is_due_in(self, epoch: int) -> bool:
        return self.every_n_train_steps is None and (epoch + 1) % (self.every_n_epochs or 1) == 0

    def at_validation(self, epoch: int) -> bool:
        return self._is_due_in(epoch)

    def at_epoch_end(self, epoch: int, *, validates: bool, was_measured: bool) -> bool:
        return self._is_due_in(epoch) and not was_measured and (self.every_n_epochs is not None or not validates)

    def at_step(self, before: int, after: int) -> bool:
        """With several optimizers a batch takes several steps, so it may jump over the multiple."""
        period = self.every_n_train_steps
        return period is not None and after // period > before // period

    def require_fresh_for(self, watcher: Any, trainer: Trainer, *, validates: bool) -> None:
        """A stale value would use up EarlyStopping's patience, or name a checkpoint after other weights."""
        unit, period = trainer_access.watch_interval(trainer, watcher)
        if unit != "time" and not self._keeps_up(unit, period, trainer, validates):
            every = f"every {period} {unit}" if period > 1 else f"every {unit[:-1]}"
            own = f"`every_n_train_steps={period}`" if unit == "steps" else "no `every_n_...` argument"
            if unit == "epochs" and trainer.check_val_every_n_epoch != 1:
                own = f"`every_n_epochs={period}`"
            raise ConfigurationError(
                f"{type(watcher).__name__} reads `{watcher.monitor}` {every}, more often than it is measured. Give "
                f"the monitor {own}, or make {type(watcher).__name__} look only when there is a new value."
            )

    def _keeps_up(self, unit: str, period: int, trainer: Trainer, validates: bool) -> bool:
        epochs_between_validations = trainer.check_val_every_n_epoch or 1
        if self.every_n_train_steps is not None:
            if unit == "steps":
                return period % self.every_n_train_steps == 0
            within_epochs = unit == "validations" and epochs_between_validations == 1
            batches = trainer.val_check_batch if within_epochs else trainer.num_training_batches
            epochs = period if unit == "epochs" else max(period, epochs_between_validations)
            steps = (batches or math.inf) * epochs / trainer.accumulate_grad_batches
            return steps > self.every_n_train_steps - 1
        if unit == "steps":
            return False
        if unit == "validations":
            return math.lcm(period, epochs_between_validations) % (self.every_n_epochs or 1) == 0
        return period % (self.every_n_epochs or (epochs_between_validations if validates else 1)) == 0


def watchers_of(trainer: Trainer, keys: set[str]) -> list[Any]:
    """The ModelCheckpoint and EarlyStopping callbacks that watch one of `keys`."""
    callbacks = trainer_access.callbacks(trainer)
    return [c for c in callbacks if trainer_access.is_a(c, "ModelCheckpoint", "EarlyStopping") and c.monitor in keys]
