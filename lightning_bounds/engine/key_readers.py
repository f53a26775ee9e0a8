"""The ModelCheckpoint and EarlyStopping callbacks that read a monitor's keys, and whether it can serve them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from lightning.pytorch import Trainer

from lightning_bounds.dashboard.keys import for_loader
from lightning_bounds.engine import trainer_access
from lightning_bounds.engine.options import Options
from lightning_bounds.engine.quantity import Quantity
from lightning_bounds.engine.schedule import Periodic
from lightning_bounds.errors import ConfigurationError
from lightning_bounds.reporting.loggers import is_a

# Lightning sets the validation loaders up late if the first epoch has no validation.
_LOADERS_IF_UNKNOWN = 16


def offer(trainer: Trainer, values: Mapping[str, float]) -> None:
    """Make the values, by tag, visible to other callbacks, and to the caller of `validate` or `test`."""
    for tag, value in values.items():
        trainer_access.callback_metrics(trainer)[tag] = torch.tensor(value, dtype=torch.float32)
        if trainer.state.fn != "fit":
            trainer.lightning_module.log(tag, value, add_dataloader_idx=False)


def _tags(trainer: Trainer, options: Options, quantity: Quantity, keys: Sequence[str]) -> set[str]:
    count = len(trainer_access.held_out_loaders(trainer)) or _LOADERS_IF_UNKNOWN
    loaders = range(count if quantity.uses_every_loader else 1)
    return {options.prefix + for_loader(key, loader) for key in keys for loader in loaders}


def _readers(trainer: Trainer, options: Options, quantities: Iterable[Quantity]) -> list[Any]:
    tags = {tag for quantity in quantities for tag in _tags(trainer, options, quantity, quantity.keys)}
    callbacks = trainer_access.callbacks(trainer)
    return [c for c in callbacks if is_a(c, "ModelCheckpoint", "EarlyStopping") and c.monitor in tags]


def require_promised_keys(
    trainer: Trainer, options: Options, promised: Mapping[Quantity, Sequence[str] | Exception]
) -> None:
    """`promised` has the keys that each quantity will log for this model, or why it will log none."""
    tags = set[str]().union(*(_tags(trainer, options, q, k) for q, k in promised.items() if isinstance(k, Sequence)))
    for quantity, outcome in promised.items():
        for reader in _readers(trainer, options, [quantity]):
            if reader.monitor not in tags:
                raise ConfigurationError(
                    f"{type(reader).__name__} watches `{reader.monitor}`, which this model does not have. "
                    f"Watch one of {sorted(tags)}. {outcome if isinstance(outcome, Exception) else ''}".strip()
                )


def require_fresh_keys(trainer: Trainer, options: Options, quantities: Sequence[Quantity], *, validates: bool) -> None:
    """A stale value would use up EarlyStopping's patience, or name a checkpoint after other weights."""
    for reader in _readers(trainer, options, quantities):
        # A reader ends the run if its key is missing or not finite, so until there is a value it sees the worst.
        worst = torch.finfo(torch.float32).max * (1 if reader.mode == "min" else -1)
        trainer_access.callback_metrics(trainer).setdefault(reader.monitor, torch.tensor(worst, dtype=torch.float32))
        schedule, (unit, period) = options.schedule, trainer_access.reading_interval(trainer, reader)
        if unit == "time" or (isinstance(schedule, Periodic) and _keeps_up(schedule, unit, period, trainer, validates)):
            continue
        every = f"every {period} {unit}" if period > 1 else f"every {unit[:-1]}"
        own = f"`every_n_train_steps={period}`" if unit == "steps" else "no `every_n_...` argument"
        if unit == "epochs" and trainer.check_val_every_n_epoch != 1:
            own = f"`every_n_epochs={period}`"
        raise ConfigurationError(
            f"{type(reader).__name__} reads `{reader.monitor}` {every}, more often than it is measured. Give "
            f"the monitor {own}, or make {type(reader).__name__} look only when there is a new value."
        )


def _keeps_up(schedule: Periodic, unit: str, period: int, trainer: Trainer, validates: bool) -> bool:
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
