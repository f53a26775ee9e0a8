"""What differs when training runs in several processes."""

import operator
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import reduce
from typing import Any, Generic, TypeVar

import torch
from lightning.pytorch import Trainer
from torch import Tensor, distributed
from torch.utils.data import DistributedSampler

from lightning_bounds.classwise.losses import GroupedLosses
from lightning_bounds.classwise.tally import OutcomeCounts
from lightning_bounds.engine import trainer_access
from lightning_bounds.engine.collectives import without_collectives
from lightning_bounds.engine.sharding import WeightService, prefetches
from lightning_bounds.errors import CannotMeasureError
from lightning_bounds.reporting.loggers import is_a
from lightning_bounds.sampling.loaders import is_indexable, sampler_of

T = TypeVar("T")
Counts = TypeVar("Counts", Tensor, OutcomeCounts, GroupedLosses)


def unsupported_strategy(trainer: Trainer, *, allows_sharding: bool = True) -> str | None:
    """Why a callback cannot be right under this Trainer's strategy, if that is so."""
    strategy = trainer.strategy
    if allows_sharding and is_a(strategy, "ModelParallelStrategy"):
        if trainer_access.is_tensor_parallel(trainer):
            return "Tensor parallelism is not supported. Pass `tensor_parallel_size=1` to ModelParallelStrategy."
        if prefetches(trainer.lightning_module):
            return "FSDP2 with `set_modules_to_forward_prefetch` is not supported. Leave prefetching to its default."
        return None
    is_plain = is_a(strategy, "SingleDeviceStrategy", "DDPStrategy")
    if is_plain and not is_a(strategy, "DeepSpeedStrategy", "SingleDeviceXLAStrategy", "XLAStrategy"):
        return None
    choices = "one device, DDP, or FSDP2 through ModelParallelStrategy" if allows_sharding else "one device or DDP"
    return f"{type(strategy).__name__} is not supported. Use {choices}."


class Ranks:
    """Every rank makes the same collective calls, whatever failed on it, so none is left waiting."""

    def __init__(self, trainer: Trainer) -> None:
        self.rank, self.count = trainer.global_rank, trainer.world_size
        self._model = trainer.lightning_module
        self.weights = WeightService(self._model, self.gather)
        self.is_sharded = bool(self.weights.modules)

    def gather(self, value: T) -> list[T]:
        if self.count == 1:
            return [value]
        values = [value] * self.count
        with torch.inference_mode(False):
            distributed.all_gather_object(values, value)
        return values

    @contextmanager
    def working_alone(self) -> Iterator[None]:
        """Every rank enters this. Inside, each may run the model as often as it likes, and none waits for another."""
        with self.weights.serving(), without_collectives() if self.count > 1 else nullcontext():
            yield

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


@dataclass
class RankCounts(Generic[Counts]):
    """One rank's counts on one split. `is_distinct` says that no other rank was given the same examples."""

    counts: Counts | None = None
    is_distinct: bool = False

    def add(self, counts: Counts) -> None:
        self.counts = counts if self.counts is None else self.counts + counts


def pooled(by_rank: Sequence[RankCounts[Counts]], split: str) -> Counts:
    """The counts of all ranks together."""
    if not (counts := [own.counts for own in by_rank if own.counts is not None]):
        raise CannotMeasureError(f"The {split} loader gave no examples.")
    # Without a distributed sampler every rank may hold the same data, which must not narrow the intervals.
    is_equal = counts[0].equal if isinstance(counts[0], Tensor) else counts[0].equals
    are_replicas = not by_rank[0].is_distinct and all(map(is_equal, counts))
    return counts[0] if are_replicas else reduce(operator.add, counts)


def is_spread_over_ranks(loader: Any) -> bool:
    return is_indexable(loader) and isinstance(sampler_of(loader), DistributedSampler)


def padding_in_batch(loader: Any, examples_before: int, examples: int) -> int:
    """How many examples at the end of this batch a distributed sampler repeated to make the ranks equal."""
    if not is_spread_over_ranks(loader):
        return 0
    sampler = sampler_of(loader)
    genuine = len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))
    return min(examples, max(0, examples_before + examples - genuine))
