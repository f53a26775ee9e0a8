"""How far a run goes and has come, read from its Trainer or from a checkpoint that no monitor wrote to."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from lightning.pytorch import Trainer

from lightning_bounds.guarantee.account import Account
from lightning_bounds.guarantee.schedulers import saved_tallies

USE_A_TEST_SET = "`test` still gives a bound, on examples that chose nothing."
OTHER_SCHEDULER = (
    "follows a metric in a way that cannot be counted. Use a fixed schedule, or torch's own `ReduceLROnPlateau`, made "
    f"before training and stepped once at a time. {USE_A_TEST_SET}"
)


def planned_validations(trainer: Trainer) -> int | None:
    """How many validations the Trainer's limits allow for, or None if they do not say."""
    per_epoch, interval, every = trainer.num_training_batches, trainer.val_check_batch, trainer.check_val_every_n_epoch
    epochs = math.inf if trainer.max_epochs in (None, -1) else trainer.max_epochs or 0
    if interval is None or not per_epoch or not isinstance(trainer.val_check_interval, int | float):  # By the clock.
        return None
    if math.isinf(per_epoch):
        return int(epochs // (every or 1)) or None if math.isinf(interval) and math.isfinite(epochs) else None
    by_steps = math.inf if trainer.max_steps == -1 else trainer.max_steps * trainer.accumulate_grad_batches
    if math.isinf(batches := min(epochs * per_epoch, by_steps)):
        return None
    if every is None:
        return int(batches // interval) or None
    whole, rest = divmod(batches, per_epoch)
    return int(whole // every * (per_epoch // interval) + rest // interval) or None


def may_validate_after(trainer: Trainer, batch_idx: int) -> bool:
    """Whether a validation can be foreseen after this training batch."""
    done = batch_idx + 1 if trainer.check_val_every_n_epoch else trainer.fit_loop.total_batch_idx + 1
    interval = trainer.val_check_batch
    return trainer.enable_validation and (trainer.is_last_batch or (interval is not None and done % interval == 0))


def reconstructed_account(checkpoint: Mapping[str, Any]) -> Account | None:
    """The account that Lightning's own counters give, or None if the checkpoint lacks them.

    They do not say how many validations were planned. So a run that validated at most once an epoch is counted by its
    epochs, and any other by its optimizer steps.
    """
    loop = checkpoint.get("loops", {}).get("fit_loop", {})
    names = "epoch_progress", "epoch_loop.batch_progress", "epoch_loop.val_loop.batch_progress"
    if "lr_schedulers" not in checkpoint or "global_step" not in checkpoint or not loop.keys() >= set(names):
        return None
    if (tallies := saved_tallies(checkpoint["lr_schedulers"])) is None:
        return Account(obstacle=f"A scheduler in the checkpoint {OTHER_SCHEDULER}")
    epochs, training, validation = (loop[name] for name in names)
    account, epoch = Account(cuts=tuple(tallies), is_reconstructed=True), epochs["current"]["ready"]
    validations = validation["total"]["ready"] // max(1, validation["current"]["ready"])
    if training.get("is_last_batch") and validations <= epoch and epoch:
        return replace(account, validations=epoch, steps_later=None)
    return account.later(checkpoint["global_step"])
