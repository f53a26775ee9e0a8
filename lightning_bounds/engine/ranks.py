"""What differs when training runs in several processes."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch
from lightning.pytorch import Trainer
from torch import distributed
from torch.utils.data import DistributedSampler

from lightning_bounds.engine import trainer_access
from lightning_bounds.engine.sharding import WeightService, prefetches
from lightning_bounds.engine.trainer_access import is_a
from lightning_bounds.sampling.loaders import is_indexable, sampler_of

T = TypeVar("T")


def unsupported_strategy(trainer: Trainer) -> str | None:
    """Why no monitor can be right under this Trainer's strategy, if that is so."""
    strategy = trainer.strategy
    if is_a(strategy, "ModelParallelStrategy"):
        if trainer_access.is_tensor_parallel(trainer):
            return "Tensor parallelism is not supported. Pass `tensor_parallel_size=1` to ModelParallelStrategy."
        if prefetches(trainer.lightning_module):
            return "FSDP2 with `set_modules_to_forward_prefetch` is not supported. Leave prefetching to its default."
        return None
    is_plain = is_a(strategy, "SingleDeviceStrategy", "DDPStrategy")
    if is_plain and not is_a(strategy, "DeepSpeedStrategy", "SingleDeviceXLAStrategy", "XLAStrategy"):
        return None
    return f"{type(strategy).__name__} is not supported. Use one device, DDP, or FSDP2 through ModelParallelStrategy."


class Ranks:
    """Every rank makes the same collective calls, whatever failed on it, so none is left waiting."""

    def __init__(self, trainer: Trainer) -> None:
        self.rank, self.count = trainer.global_rank, trainer.world_size
        self._model = trainer.lightning_module
        self.weights = WeightService(self._model, self.gather)
        self.is_sharded = bool(self.weights.modules)

    @property
    def share(self) -> slice:
        return slice(self.rank, None, self.count)

    def gather(self, value: T) -> list[T]:
        if self.count == 1:
            return [value]
        values = [value] * self.count
        with torch.inference_mode(False):
            distributed.all_gather_object(values, value)
        return values

    @contextmanager
    def with_first_ranks_statistics(self) -> Iterator[None]:
        """BatchNorm statistics differ between ranks until validation starts. The first rank's are the ones saved."""
        norms = [m for m in self._model.modules() if self.count > 1 and getattr(m, "track_running_stats", False)]
        with ExitStack() as stack:
            for norm in norms:
                for name, own in list(norm.named_buffers(recurse=False)):
                    distributed.broadcast(shared := own.clone(), src=0)
                    stack.callback(setattr, norm, name, own)
                    setattr(norm, name, shared)
            yield


def is_spread_over_ranks(loader: Any) -> bool:
    return is_indexable(loader) and isinstance(sampler_of(loader), DistributedSampler)


def padding_in_batch(loader: Any, examples_before: int, examples: int) -> int:
    """How many examples at the end of this batch a distributed sampler repeated to make the ranks equal."""
    if not is_spread_over_ranks(loader):
        return 0
    sampler = sampler_of(loader)
    genuine = len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))
    return min(examples, max(0, examples_before + examples - genuine))
