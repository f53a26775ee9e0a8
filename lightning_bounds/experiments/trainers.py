"""A new Trainer for each run, from the module's own Lightning namespace."""

import copy
import importlib
import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import lightning.pytorch
import pytorch_lightning
import torch

from lightning_bounds import torch_access
from lightning_bounds.errors import ConfigurationError
from lightning_bounds.isolation.devices import started_gpus
from lightning_bounds.isolation.state import preserved, reachable
from lightning_bounds.reporting.loggers import is_a

_ONE_EACH = "To use several, start one process for each, with `train(job=..., jobs=...)`."


def original_module(module: Any) -> Any:
    return getattr(module, torch_access.COMPILED_MODULE, module)


def defines_validation(module: Any) -> bool:
    return bool(type(original_module(module)).validation_step.__qualname__ != "LightningModule.validation_step")


def listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def new_trainer(
    module: Any, callback: Any, options: Mapping[str, Any], *, root: Path, shows_bar: bool, advice: str = _ONE_EACH
) -> Any:
    """A Trainer with `callback` besides those in `options`. `advice` is for a user who asks for several devices."""
    is_standalone = isinstance(original_module(module), pytorch_lightning.LightningModule)
    namespace: Any = pytorch_lightning if is_standalone else lightning.pytorch
    options = copy.deepcopy(dict(options))  # A callback such as EarlyStopping must not remember the last run.
    callbacks, plugins = listed(options.pop("callbacks", None)), listed(options.pop("plugins", None))
    if not any(is_a(plugin, "ClusterEnvironment") for plugin in plugins):
        # Otherwise the tasks of a cluster job would be taken for the ranks of one run.
        plugins.append(importlib.import_module(f"{namespace.__name__}.plugins.environments").LightningEnvironment())
    defaults = {
        "devices": 1,
        "logger": False,
        "default_root_dir": root,
        "enable_model_summary": False,
        "enable_checkpointing": any(is_a(own, "Checkpoint") for own in callbacks),
        "enable_progress_bar": shows_bar or any(is_a(own, "ProgressBar") for own in callbacks),
    }
    trainer = namespace.Trainer(**{**defaults, **options}, callbacks=[*callbacks, callback], plugins=plugins)
    if not is_a(trainer.strategy, "SingleDeviceStrategy"):
        raise ConfigurationError(f"A run takes one device, and cannot use {type(trainer.strategy).__name__}. {advice}")
    return trainer


@contextmanager
def seeded(owners: list[Any], seed: int) -> Iterator[None]:
    """Seeds the global generators and those that `owners` hold, and puts them back afterwards."""
    with preserved(reachable(owners), devices=started_gpus(), seed=seed):
        torch.manual_seed(seed)  # For the accelerators.
        yield


@contextmanager
def without_banners() -> Iterator[None]:
    """Lightning lists the hardware for every Trainer, which would bury the progress. Warnings still show."""
    with ExitStack() as stack:
        for name in ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric"):
            logger = logging.getLogger(name)
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(max(logger.getEffectiveLevel(), logging.WARNING))
        yield
