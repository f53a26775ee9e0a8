"""What `ClassGradientNoise` needs to know about its arguments, the Trainer and the hardware."""

from typing import Any

from lightning.pytorch import Trainer
from torch.optim import LBFGS, Optimizer

from lightning_bounds import torch_access
from lightning_bounds.arguments import is_integer, one_or_several
from lightning_bounds.engine.ranks import unsupported_strategy
from lightning_bounds.errors import ConfigurationError
from lightning_bounds.quantities.classes import ClassTags


def class_indices(classes: Any, tags: ClassTags) -> list[int]:
    try:
        listed = [tags.index_of(c) if isinstance(c, str) else c for c in one_or_several(classes)]
    except ConfigurationError as error:
        raise ConfigurationError(f"In `classes`, {error}") from None
    if not listed or not all(is_integer(c) and c >= 0 for c in listed):
        raise ConfigurationError(f"`classes` must be a label, a name or a list, such as [3, 5]; got {classes!r}.")
    return sorted(set(map(int, listed)))


def require_supported(trainer: Trainer) -> None:
    if (refusal := unsupported_strategy(trainer, allows_sharding=False)) is not None:
        raise ConfigurationError(f"ClassGradientNoise cannot add its noise. {refusal}")
    if not trainer.lightning_module.automatic_optimization:
        raise ConfigurationError(
            "ClassGradientNoise needs automatic optimization: under manual optimization it cannot know which "
            "examples a gradient comes from, nor with which weight."
        )
    if any(isinstance(optimizer, LBFGS) for optimizer in trainer.optimizers):
        raise ConfigurationError("ClassGradientNoise does not support LBFGS, whose line search needs exact gradients.")


def remaining_loss_scale(trainer: Trainer, optimizer: Optimizer) -> float:
    """Lightning unscales the gradients before `on_before_optimizer_step`, except for a fused optimizer."""
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    is_fused = torch_access.unscales_its_own_gradients(optimizer)
    return float(scaler.get_scale()) if scaler is not None and is_fused else 1.0
