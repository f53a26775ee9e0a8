"""The ModelCheckpoint and EarlyStopping callbacks that watch a monitor's keys, and whether it can serve them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from lightning.pytorch import Trainer

from lightning_bounds.dashboard.keys import for_loader
from lightning_bounds.engine import trainer_access
from lightning_bounds.engine.failure import Failure
from lightning_bounds.engine.quantity import Quantity
from lightning_bounds.engine.schedule import Schedule
from lightning_bounds.errors import ConfigurationError
from lightning_bounds.reporting.writer import Writer

# Lightning sets the validation loaders up late if the first epoch has no validation.
_LOADERS_IF_UNKNOWN = 16


class Watchers:
    def __init__(self, trainer: Trainer, writer: Writer) -> None:
        self._trainer = trainer
        self._writer = writer
        self._found: list[Any] = []

    def _tags(self, quantity: Quantity, keys: Sequence[str]) -> list[str]:
        count = len(trainer_access.held_out_loaders(self._trainer)) or _LOADERS_IF_UNKNOWN
        loaders = range(count if quantity.uses_every_loader else 1)
        return [self._writer.tag(for_loader(key, loader)) for key in keys for loader in loaders]

    def find(self, quantities: Sequence[Quantity], schedule: Schedule, *, validates: bool) -> None:
        tags = {tag for quantity in quantities for tag in self._tags(quantity, quantity.keys)}
        callbacks = trainer_access.callbacks(self._trainer)
        self._found = [
            c for c in callbacks if trainer_access.is_a(c, "ModelCheckpoint", "EarlyStopping") and c.monitor in tags
        ]
        for watcher in self._found:
            _require_fresh(schedule, watcher, self._trainer, validates=validates)
            self._writer.hold_place_for(watcher)

    def missing_key(
        self, promised: Mapping[Quantity, Sequence[str]], failures: Mapping[Quantity, Failure]
    ) -> ConfigurationError | None:
        tags = {tag for quantity, keys in promised.items() for tag in self._tags(quantity, keys)}
        for watcher in self._found:
            if watcher.monitor not in tags:
                causes = [f.error for q, f in failures.items() if watcher.monitor in self._tags(q, q.keys)]
                return ConfigurationError(
                    f"{type(watcher).__name__} watches `{watcher.monitor}`, which this model does not have. "
                    f"Watch one of {sorted(tags)}. {causes[0] if causes else ''}".strip()
                )
        return None


def _require_fresh(schedule: Schedule, watcher: Any, trainer: Trainer, *, validates: bool) -> None:
    """A stale value would use up EarlyStopping's patience, or name a checkpoint after other weights."""
    unit, period = trainer_access.watch_interval(trainer, watcher)
    if unit != "time" and not _keeps_up(schedule, unit, period, trainer, validates):
        every = f"every {period} {unit}" if period > 1 else f"every {unit[:-1]}"
        own = f"`every_n_train_steps={period}`" if unit == "steps" else "no `every_n_...` argument"
        if unit == "epochs" and trainer.check_val_every_n_epoch != 1:
            own = f"`every_n_epochs={period}`"
        raise ConfigurationError(
            f"{type(watcher).__name__} reads `{watcher.monitor}` {every}, more often than it is measured. Give "
            f"the monitor {own}, or make {type(watcher).__name__} look only when there is a new value."
        )


def _keeps_up(schedule: Schedule, unit: str, period: int, trainer: Trainer, validates: bool) -> bool:
    epochs_between_validations = trainer.check_val_every_n_epoch or 1
    if schedule.every_n_train_steps is not None:
        if unit == "steps":
            return period % schedule.every_n_train_steps == 0
        within_epochs = unit == "validations" and epochs_between_validations == 1
        batches = trainer.val_check_batch if within_epochs else trainer.num_training_batches
        epochs = period if unit == "epochs" else max(period, epochs_between_validations)
        steps = (batches or math.inf) * epochs / trainer.accumulate_grad_batches
        return steps > schedule.every_n_train_steps - 1
    if unit == "steps":
        return False
    if unit == "validations":
        return math.lcm(period, epochs_between_validations) % (schedule.every_n_epochs or 1) == 0
    return period % (schedule.every_n_epochs or (epochs_between_validations if validates else 1)) == 0
