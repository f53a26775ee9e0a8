"""Digests of an experiment's data and model, to detect records that another experiment wrote."""

import hashlib
import inspect
import os
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from lightning_bounds.errors import CannotMeasureError, ConfigurationError, users_code
from lightning_bounds.experiments.trainers import listed
from lightning_bounds.graph.inputs import settings_in, tensors_in
from lightning_bounds.isolation.data import isolated
from lightning_bounds.isolation.model import storage_address
from lightning_bounds.isolation.state import preserved, reachable
from lightning_bounds.reporting.loggers import is_a
from lightning_bounds.sampling.loaders import is_plain

DIGEST_BATCH = 64
_LEARNING_OPTIONS = (
    *("precision", "gradient_clip_val", "gradient_clip_algorithm"),
    *("accumulate_grad_batches", "max_steps", "limit_train_batches"),
)
_PASSIVE_CALLBACKS = (
    *("MeasuringCallback", "Checkpoint", "ProgressBar", "ModelSummary"),
    *("LearningRateMonitor", "DeviceStatsMonitor", "ThroughputMonitor"),
)
_LIGHTNING_ATTRIBUTES = {"training", "prepare_data_per_node", "allow_zero_length_dataloader_with_multiple_devices"}


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]


class _BatchDigests(Dataset[str]):
    """Each batch is read from one seed, so augmentation comes out the same with any number of workers."""

    def __init__(self, loader: DataLoader[Any], batches: list[Sequence[int]]) -> None:
        self._dataset, self._collate, self._batches = loader.dataset, loader.collate_fn, batches

    def __len__(self) -> int:
        return len(self._batches)

    def __getitem__(self, index: int) -> str:
        with preserved(reachable([self._dataset, self._collate]), seed=0):
            [batch] = DataLoader(self._dataset, batch_sampler=[list(self._batches[index])], collate_fn=self._collate)
        content = hashlib.sha256(repr(settings_in(batch)).encode(errors="backslashreplace"))
        for tensor in tensors_in(batch):
            flat = tensor.detach().cpu().to_dense().flatten().clone(memory_format=torch.contiguous_format)
            content.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
            content.update(flat.view(torch.uint8).numpy().tobytes())
        return content.hexdigest()


def examples_digest(loader: DataLoader[Any], keys: Sequence[int]) -> str:
    """A hash of the tensors, numbers and strings in these examples, as `loader` collates them."""
    batches = [keys[start : start + DIGEST_BATCH] for start in range(0, len(keys), DIGEST_BATCH)]
    digesting = DataLoader(
        _BatchDigests(loader, [batches[0], *batches]),
        batch_size=None,
        num_workers=loader.num_workers,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
        generator=torch.Generator(),
    )
    if loader.num_workers or is_plain(loader):
        again, *digests = digesting
    else:
        with isolated(digesting.__iter__, [loader.dataset, loader.collate_fn], seed=0, what="The data set") as found:
            again, *digests = found
    if again != digests[0]:
        raise ConfigurationError(
            "Reading the same examples twice from one seed gives different values, so runs on them cannot be matched. "
            "Pass the examples without augmentation as `clean_dataset=`."
        )
    return _digest("".join(digests))


def _learned_tensors(module: nn.Module) -> dict[int, str]:
    """The names of the trainable parameters and of the running statistics in use, by where they are stored."""
    tensors: dict[str, Any] = {name: weight for name, weight in module.named_parameters() if weight.requires_grad}
    for path, part in module.named_modules():
        if part.training and getattr(part, "track_running_stats", False):
            tensors.update(part.named_buffers(path, recurse=False))
    return {storage_address(tensor) or id(tensor): name for name, tensor in tensors.items()}


def shared_learned_tensors(module: nn.Module, other: nn.Module) -> list[str]:
    """The names of the tensors that both modules hold, so that training one would change the other."""
    others = _learned_tensors(other)
    return [name for place, name in _learned_tensors(module).items() if place in others]


def _is_plain(value: Any) -> bool:
    """Whether the value's `repr` is the same in every process. An absolute path may differ between machines."""
    if isinstance(value, list | tuple):
        return 0 < len(value) <= 32 and all(map(_is_plain, value))
    return type(value) in (int, float, bool) or (type(value) is str and not os.path.isabs(value))


def _described(owner: Any, values: Mapping[str, Any]) -> str:
    return f"{type(owner).__name__}({', '.join(f'{k}={v!r}' for k, v in sorted(values.items()) if _is_plain(v))})"


def _optimizers(module: Any) -> dict[str, str]:
    """The optimizers' numeric settings, unless they need a Trainer. Flags are left out, as torch keeps adding some."""
    try:
        with warnings.catch_warnings(), preserved():
            warnings.simplefilter("ignore")
            with users_code("`configure_optimizers`"):
                configured = module.configure_optimizers()
    except CannotMeasureError:
        return {}
    groups = [
        _described(optimizer, {k: v for k, v in group.items() if isinstance(v, float | tuple)})
        for optimizer in reachable([configured])
        if isinstance(optimizer, torch.optim.Optimizer)
        for group in optimizer.param_groups
    ]
    return {"optimizers": ", ".join(dict.fromkeys(groups))}


def _callbacks(callbacks: Any) -> dict[str, str]:
    """The callbacks that may change training, each with the arguments that it keeps under the same name."""
    described = []
    for callback in listed(callbacks):
        if is_a(callback, *_PASSIVE_CALLBACKS) and not is_a(callback, "PathMagnitudePruning"):
            continue
        kept = {name.lstrip("_"): value for name, value in vars(callback).items()}
        arguments = inspect.signature(type(callback).__init__).parameters
        described.append(_described(callback, {name: kept.get(name) for name in arguments}))
    return {"callbacks": ", ".join(described)} if described else {}


def learner_settings(module: nn.Module, trainer_options: Mapping[str, Any]) -> dict[str, str]:
    """The module's class, layers, plain values and optimizers, and the Trainer's options that affect learning."""
    attributes = {**vars(module), **getattr(module, "hparams", {})}
    public = {k: v for k, v in attributes.items() if str(k)[:1] != "_" and k not in _LIGHTNING_ATTRIBUTES}
    shapes = [tuple(p.shape) for p in module.parameters() if not nn.parameter.is_lazy(p)]
    layers = [type(part).__name__ + re.sub(r"0x\w+", "", part.extra_repr()) for part in module.modules()]
    return {
        "module": type(module).__name__,
        "layers": _digest(f"{layers}{shapes}"),
        **{f"module.{name}": repr(value) for name, value in public.items() if _is_plain(value)},
        **_optimizers(module),
        **_callbacks(trainer_options.get("callbacks")),
        **{name: str(trainer_options[name]) for name in _LEARNING_OPTIONS if name in trainer_options},
    }
