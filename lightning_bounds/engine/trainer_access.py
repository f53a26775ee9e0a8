"""All that is read from the Trainer's private members, in one place for when a new release moves them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import CombinedLoader
from torch import Tensor, nn

from lightning_bounds.errors import users_code
from lightning_bounds.reporting.loggers import is_a


def logger_step(trainer: Trainer, *, at_train_epoch_end: bool = False) -> int:
    """The x-coordinate that the user's own metrics get now. It counts batches, which `global_step` does not."""
    if (chosen := callback_metrics(trainer).get("step")) is not None:
        return int(chosen)
    return max(0, trainer.fit_loop.epoch_loop._batches_that_stepped - at_train_epoch_end)


def epoch_of_weights(trainer: Trainer) -> int:
    """The last epoch that was begun. After a `fit`, `current_epoch` has already counted on to the next."""
    begun = trainer.fit_loop.epoch_progress.current.ready
    return begun - 1 if begun else trainer.current_epoch


def callback_metrics(trainer: Trainer) -> dict[str, Tensor]:
    """Unlike the public property, this does not make Lightning compute the user's metrics early."""
    return trainer._logger_connector._callback_metrics


def callbacks(trainer: Trainer) -> list[Any]:
    return list(trainer.callbacks)  # type: ignore[attr-defined]


def datamodule(trainer: Trainer) -> Any:
    return trainer.datamodule  # type: ignore[attr-defined]


def logged_hyperparameters(trainer: Trainer) -> dict[str, Any]:
    """Those of the DataModule and the module, unless `save_hyperparameters` was told to keep them from the loggers."""
    owners = [owner for owner in (datamodule(trainer), trainer.lightning_module) if owner is not None]
    return {name: value for owner in owners if owner._log_hyperparams for name, value in owner.hparams.items()}


def is_dry_run(trainer: Trainer) -> bool:
    return bool(trainer.fast_dev_run)  # type: ignore[attr-defined]


def is_stopping(trainer: Trainer) -> bool:
    """Whether a request to stop is being followed. `min_epochs` and `min_steps` can put that off."""
    return trainer.should_stop and trainer.fit_loop._can_stop_early


def is_compiled(trainer: Trainer) -> bool:
    return trainer.lightning_module._compiler_ctx is not None


def defines_forward(trainer: Trainer) -> bool:
    owner = next(base for base in type(trainer.lightning_module).__mro__ if "forward" in vars(base))
    return owner.__name__ != "LightningModule"


def is_tensor_parallel(trainer: Trainer) -> bool:
    return getattr(trainer.strategy, "_tensor_parallel_size", 1) != 1


def forks_or_spawns(trainer: Trainer) -> bool:
    return is_a(trainer.strategy.launcher, "_MultiProcessingLauncher")


@contextmanager
def as_validation(trainer: Trainer) -> Iterator[None]:
    """Some DataModules and modules augment or not by the Trainer's stage."""
    stage = trainer.state.stage
    if not trainer.testing:
        trainer.validating = True
    try:
        yield
    finally:
        trainer.state.stage = stage


def modules_in_training_mode(trainer: Trainer) -> set[nn.Module]:
    """The modules that training runs in training mode. An evaluation puts all in eval mode, and keeps a record."""
    is_evaluating = trainer.evaluating or trainer.sanity_checking
    recorded = trainer._evaluation_loop._module_mode.mode if is_evaluating else {}
    return {module for name, module in trainer.lightning_module.named_modules() if recorded.get(name, module.training)}


def transferred(trainer: Trainer, batch: Any, dataloader_idx: int = 0) -> Any:
    """The batch after the precision plugin and the three transfer hooks."""
    with users_code("Transferring a batch to the device"):
        batch = trainer.precision_plugin.convert_input(batch)
        batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=dataloader_idx)
        return trainer.strategy.batch_to_device(batch, dataloader_idx=dataloader_idx)


def has_transfer_hooks(trainer: Trainer) -> bool:
    """Whether the user's code sees a batch on its way to the device."""
    names = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
    owners = [owner for owner in (datamodule(trainer), trainer.lightning_module) if owner is not None]
    hooks = {name: [getattr(getattr(owner, name), "__qualname__", "") for owner in owners] for name in names}
    return any(found != f"DataHooks.{name}" for name in names for found in hooks[name])


def loaders_in(collection: Any) -> list[Any]:
    """The iterables in whatever a `*_dataloader` hook may return."""
    if collection is None:
        return []
    if is_a(collection, "CombinedLoader"):
        return list(collection.flattened)
    parts = list(collection.values()) if isinstance(collection, dict) else collection
    if isinstance(parts, list | tuple) and parts and all(is_a(part, "DataLoader", "IterableDataset") for part in parts):
        return list(parts)
    return [collection]


def training_loaders(trainer: Trainer) -> list[Any]:
    """The loaders that training uses or, before any training, those that the module or DataModule would give."""
    if (combined := trainer.fit_loop._combined_loader) is not None:
        return list(combined.flattened)
    return declared_loaders(trainer, "train_dataloader")


def declared_loaders(trainer: Trainer, method: str) -> list[Any]:
    """The loaders that the DataModule's or module's method of this name gives, if either has one."""
    for owner in (datamodule(trainer), trainer.lightning_module):
        if owner is not None and getattr(type(owner), method).__qualname__ != f"DataHooks.{method}":
            with users_code(f"`{method}`"):
                given = getattr(owner, method)()
            return loaders_in(given)
    return []


def loaded_training_data(trainer: Trainer) -> object:
    """An object that is replaced each time the Trainer loads its training data."""
    return trainer.fit_loop._combined_loader


def assume_training(trainer: Trainer, loaders: list[Any], epoch: int, step: int) -> None:
    """Make a Trainer that has not trained answer for its training data, epoch and step as in the midst of a `fit`."""
    loop = trainer.fit_loop
    loop._combined_loader = CombinedLoader(loaders[0] if len(loaders) == 1 else loaders) if loaders else None
    loop.epoch_progress.current.completed = epoch
    loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step.total.completed = step
    loop.epoch_loop.manual_optimization.optim_step_progress.total.completed = step


def held_out_loaders(trainer: Trainer) -> list[Any]:
    """The loaders of the running or, in training, the next evaluation; empty while they are not set up."""
    loop = trainer.fit_loop.epoch_loop.val_loop if trainer.state.fn == "fit" else trainer._evaluation_loop
    return [] if loop._combined_loader is None else list(loop._combined_loader.flattened)


def reading_interval(trainer: Trainer, reader: Any) -> tuple[str, int]:
    """When a ModelCheckpoint or EarlyStopping reads its key: ("steps" | "epochs" | "validations" | "time", period)."""
    if is_a(reader, "EarlyStopping"):
        return "epochs" if reader._check_on_train_epoch_end else "validations", 1
    if reader._every_n_train_steps:
        return "steps", reader._every_n_train_steps
    if not reader._every_n_epochs:
        return "time", 0
    return "epochs" if reader._should_save_on_train_epoch_end(trainer) else "validations", reader._every_n_epochs
