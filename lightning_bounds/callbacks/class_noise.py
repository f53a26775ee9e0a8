"""Gradient noise on the examples of chosen classes."""

import hashlib
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, distributed
from torch.optim import LBFGS, Optimizer

from lightning_bounds import torch_access
from lightning_bounds.engine import trainer_access
from lightning_bounds.engine.namespaces import Callback
from lightning_bounds.engine.options import Options
from lightning_bounds.engine.ranks import Ranks
from lightning_bounds.engine.schedule import Schedule
from lightning_bounds.errors import ConfigurationError, require_format
from lightning_bounds.quantities.class_noise.variance import NoiseVariance
from lightning_bounds.quantities.classes import ClassTags

FORMAT_VERSION = 1


def _class_indices(classes: Any, tags: ClassTags) -> list[int]:
    listed = classes.tolist() if hasattr(classes, "tolist") else classes
    listed = list(listed) if isinstance(listed, Sequence | set) and not isinstance(listed, str) else [listed]
    try:
        listed = [tags.index_of(c) if isinstance(c, str) else c for c in listed]
    except ConfigurationError as error:
        raise ConfigurationError(f"In `classes`, {error}") from None
    if not listed or not all(
        isinstance(c, numbers.Integral) and not isinstance(c, bool) and int(c) >= 0 for c in listed
    ):
        raise ConfigurationError(f"`classes` must be a label, a name or a list, such as [3, 5]; got {classes!r}.")
    return sorted(set(map(int, listed)))


def _require_supported(trainer: Trainer) -> None:
    strategy = trainer.strategy
    is_plain = trainer_access.is_a(strategy, "SingleDeviceStrategy", "DDPStrategy")
    if not is_plain or trainer_access.is_a(strategy, "DeepSpeedStrategy", "SingleDeviceXLAStrategy", "XLAStrategy"):
        raise ConfigurationError(
            f"ClassGradientNoise does not support {type(strategy).__name__}. Use one device or DDP."
        )
    if not trainer.lightning_module.automatic_optimization:
        raise ConfigurationError(
            "ClassGradientNoise needs automatic optimization: under manual optimization it cannot know which "
            "examples a gradient comes from, nor with which weight."
        )
    if any(isinstance(optimizer, LBFGS) for optimizer in trainer.optimizers):
        raise ConfigurationError("ClassGradientNoise does not support LBFGS, whose line search needs exact gradients.")


def _hardware(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else torch.backends.cpu.get_cpu_capability()


def _remaining_loss_scale(trainer: Trainer, optimizer: Optimizer) -> float:
    """Lightning unscales the gradients before `on_before_optimizer_step`, except for a fused optimizer."""
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    is_fused = torch_access.unscales_its_own_gradients(optimizer)
    return float(scaler.get_scale()) if scaler is not None and is_fused else 1.0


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
        class_names: Sequence[str] | None = None,
        seed: int | None = None,
        reduction: Literal["mean", "sum"] | None = None,
        ignore_index: int | None = None,
        submodule: str | None = None,
        batch_fn: Callable[[Any], tuple[Any, Any]] | None = None,
        output_fn: Callable[[Any], Tensor] | None = None,
    ) -> None:
        self._tags = ClassTags(class_names)
        self._classes = _class_indices(classes, self._tags)
        if isinstance(std, bool) or not hasattr(std, "__float__") or not 0 <= std < math.inf:
            raise ConfigurationError(f"`std` must be a finite number of at least 0, got {std!r}.")
        if not isinstance(seed, int | None):
            raise ConfigurationError(f"`seed` must be an integer or None, got {seed!r}.")
        if reduction not in (None, "mean", "sum"):
            raise ConfigurationError(f'`reduction` must be "mean", "sum" or None, got {reduction!r}.')
        self._std, self._seed, self._reduction = float(std), seed, reduction
        self._options = Options(
            submodule, batch_fn, output_fn, Schedule(None, None), "", "raise", ignore_index=ignore_index
        )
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
        _require_supported(trainer)
        ranks = Ranks(trainer)
        self._seed = ranks.gather(torch.initial_seed() if self._seed is None else self._seed)[0]
        # One seed gives the same numbers only on the same kind of processor.
        self._has_mixed_hardware = len(set(ranks.gather(_hardware(trainer.strategy.root_device)))) > 1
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
        scale = self._last_std * _remaining_loss_scale(trainer, optimizer)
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
        return torch.Generator(device).manual_seed(start + self._draws)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._fit is not None:
            self._fit.close()
        self._fit = None

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "fit")
