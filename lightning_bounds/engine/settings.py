"""The hyperparameters of a run as text, by which the report tells runs apart."""

import os
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import is_dataclass
from enum import Enum
from typing import Any

import torch
from lightning.pytorch import Trainer

from lightning_bounds.arguments import plain
from lightning_bounds.engine import trainer_access
from lightning_bounds.errors import UserCodeError, users_code

_DEEPEST, _MOST_ITEMS, _LONGEST = 6, 32, 200
_OF_OPTIMIZERS = ("lr", "weight_decay", "momentum")


def _as_text(value: Any, depth: int) -> str:
    """Other objects are given by name, since their `repr` may be huge, or hold data or an address."""
    if isinstance(value := plain(value), str | int | float | os.PathLike | Enum | torch.dtype | None):
        return str(value)
    if isinstance(value, Sequence) and not isinstance(value, bytes) and depth < _DEEPEST:
        items = [_as_text(value[index], depth + 1) for index in range(min(len(value), _MOST_ITEMS))]
        return f"[{', '.join(items + ['…'] * (len(value) > _MOST_ITEMS))}]"
    return str(getattr(value, "__name__", type(value).__name__))


def _flattened(name: str, value: Any, depth: int = 0) -> Iterator[tuple[str, str]]:
    if isinstance(value, Namespace) or (is_dataclass(value) and not isinstance(value, type)):
        value = {field: getattr(value, field) for field in getattr(value, "__dataclass_fields__", None) or vars(value)}
    if isinstance(value, Mapping) and depth < _DEEPEST:
        for key, item in value.items():
            yield from _flattened(f"{name}.{key}", item, depth + 1)
    else:
        text = _as_text(value, depth)
        yield name, text[:_LONGEST] + "…" * (len(text) > _LONGEST)


def _of_training(trainer: Trainer) -> dict[str, Any]:
    names = ("max_epochs", "precision", "accumulate_grad_batches", "gradient_clip_val", "world_size")
    found = {f"trainer.{name}": getattr(trainer, name) for name in names}
    for number, optimizer in enumerate(trainer.optimizers):
        stem = f"optimizer{number or ''}"
        defaults = getattr(optimizer, "defaults", {})
        found |= {stem: type(optimizer), **{f"{stem}.{name}": defaults.get(name) for name in _OF_OPTIMIZERS}}
    found["train_loader.batch_size"] = getattr(trainer.train_dataloader, "batch_size", None)
    found["seed_everything"] = os.environ.get("PL_GLOBAL_SEED")
    return {name: value for name, value in found.items() if value is not None}


def settings_of(trainer: Trainer) -> dict[str, str]:
    """What the user saved with `save_hyperparameters`, and after training the main settings of the Trainer too."""
    given = {
        name: value for name, value in trainer_access.logged_hyperparameters(trainer).items() if str(name)[:1] != "_"
    }
    own = {"module": type(trainer.lightning_module), **(_of_training(trainer) if trainer.state.fn == "fit" else {})}
    settings: dict[str, str] = {}
    for name, value in (own | given).items():
        try:
            with users_code("Reading a hyperparameter"):  # A lazy configuration computes its values now.
                settings.update(_flattened(str(name), value))
        except UserCodeError:
            settings[str(name)] = type(value).__name__
    # Where the user saves `lr`, the same value as `optimizer.lr` would only repeat it.
    return {
        name: text
        for name, text in settings.items()
        if name in given or name not in own or settings.get(name.partition(".")[2]) != text
    }
