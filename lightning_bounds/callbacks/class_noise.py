"""Gradient noise on the examples of chosen classes."""

import hashlib
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, distributed
from torch.optim import Optimizer

from lightning_bounds.arguments import checked_number, checked_optional_integer, plain
from lightning_bounds.engine.callback import Callback
from lightning_bounds.engine.options import Options
from lightning_bounds.engine.ranks import Ranks
from lightning_bounds.errors import ConfigurationError, require_format
from lightning_bounds.isolation.devices import hardware_name, new_generator
from lightning_bounds.quantities.class_noise.setup import (
    class_indices,
    remaining_loss_scale,
    require_supported,
)
from lightning_bounds.quantities.class_noise.variance import NoiseVariance
from lightning_bounds.quantities.classes import ClassTags

FORMAT_VERSION = 1


class ClassGradientNoise(Callback):
    """Adds independent N(0, std^2) noise to every entry of the gradient of each example of the chosen classes.

    This callback changes training. It needs no per-example gradients: with b_y chosen examples in a batch of b, the
    noise on the mean is one draw of deviation std * sqrt(b_y) / b. The variances of accumulated batches and of all
    ranks add up likewise. The noise is added after unscaling and before clipping, and no global generator is used.
    The idea is from Laakom, Gabbouj, Schmidhuber and Bu (arXiv 2401.02904).

    Args:
        classes: The label or name of a class, or several.
        std: The noise's standard deviation on one example's gradient.
        class_names: One name per class, in label order, if `classes` has names.
        seed: By default, the first rank's `torch.initial_seed()`. A checkpoint's seed takes its place.
        reduction: Whether the step's loss is the "mean" or the "sum" over its examples. By default the mean, and a
            loss that is seen to be anything else is refused.
        ignore_index, submodule, batch_fn, output_fn: As for `ClassGapMonitor`, but for the training step.
    """

    def __init__(
        self,
        classes: int | str | Sequence[int | str],
        std: float,
        *,
        class_names: Iterable[str] | None = None,
        seed: int | None = None,
        reduction: Literal["mean", "sum"] | None = None,
        ignore_index: int | None = None,
        submodule: str | None = None,
        batch_fn: Callable[[Any], tuple[Any, Any]] | None = None,
        output_fn: Callable[[Any], Tensor] | None = None,
    ) -> None:
        self._tags = ClassTags(class_names)
        self._classes = class_indices(classes, self._tags)
        self._std = checked_number("std", std)
        self._seed = checked_optional_integer("seed", seed, example=0)
        if reduction not in (None, "mean", "sum"):
            raise ConfigurationError(f'`reduction` must be "mean", "sum" or None, got {reduction!r}.')
        self._reduction = plain(reduction)
        self._options = Options.among(locals())
        self._draws = 0
        self._last_std = 0.0
        self._has_mixed_hardware = False
        self._fit: NoiseVariance | None = None

    @property
    def last_std(self) -> float:
        """The standard deviation of the noise in the last optimizer step's gradient."""
        return self._last_std

    @property
    def state_key(self) -> str:
        return self._generate_state_key(classes=self._classes)

    def state_dict(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, "seed": self._seed, "draws": self._draws}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        require_format(state_dict, FORMAT_VERSION, "noise state", "resume without ClassGradientNoise")
        self._seed, self._draws = state_dict["seed"], state_dict["draws"]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_fit": None}

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        require_supported(trainer)
        ranks = Ranks(trainer)
        self._seed = ranks.gather(torch.initial_seed() if self._seed is None else self._seed)[0]
        # One seed gives the same numbers only on the same kind of processor.
        self._has_mixed_hardware = len(set(ranks.gather(hardware_name(trainer.strategy.root_device)))) > 1
        self._fit = NoiseVariance(trainer, self._options, self._classes, self._tags, self._reduction)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        assert self._fit is not None
        self._fit.before_step(batch)

    def on_before_zero_grad(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        assert self._fit is not None
        self._fit.variance = 0.0

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        assert self._fit is not None
        self._fit.before_backward()

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        assert self._fit is not None
        gradients = [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
        if any(gradient.is_sparse for gradient in gradients):
            raise ConfigurationError("ClassGradientNoise adds dense noise. Build the embeddings with `sparse=False`.")
        self._last_std = self._std * math.sqrt(self._fit.take_variance())
        if self._last_std == 0:
            return
        generator = self._next_generator(trainer.strategy.root_device)
        scale = self._last_std * remaining_loss_scale(trainer, optimizer)
        for gradient in gradients:
            dtype = torch.promote_types(gradient.dtype, torch.float32)
            noise = torch.randn(gradient.shape, generator=generator, dtype=dtype, device=generator.device)
            if self._has_mixed_hardware:
                distributed.broadcast(noise, src=0)
            gradient.detach().add_(noise.to(gradient.device), alpha=scale)

    def _next_generator(self, device: torch.device) -> torch.Generator:
        """Seeded for each draw, so that the state is two integers, which hold on any device and number of ranks."""
        # Hashed, so that neither the global generator nor the callback of another class draws the same numbers.
        start = int.from_bytes(hashlib.sha256(f"{self._seed} {self._classes}".encode()).digest()[:7], "big")
        self._draws += 1
        return new_generator(device).manual_seed(start + self._draws)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._fit is not None:
            self._fit.close()
        self._fit = None

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "fit")
