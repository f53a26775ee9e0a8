"""What a monitor's measurements are given, and what they give back."""

import math
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from lightning.pytorch import Trainer
from torch import nn

from lightning_bounds.discovery.call import ModelCall
from lightning_bounds.engine.discovery import evaluating
from lightning_bounds.engine.held_out import HeldOutBatch
from lightning_bounds.engine.ranks import Ranks
from lightning_bounds.engine.splits import Splits
from lightning_bounds.errors import CannotMeasureError
from lightning_bounds.graph.capture import Graph
from lightning_bounds.paths.captured import CapturedPaths
from lightning_bounds.sampling.points import ProbePoints


@dataclass
class Reading:
    """Values by key, things to say once, reservations to warn of once, and values for the history alone."""

    values: dict[str, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    unlogged: dict[str, float] = field(default_factory=dict)


class Moment:
    """The model at one measurement. One capture serves all quantities, and none is kept, so none goes stale."""

    def __init__(
        self,
        trainer: Trainer,
        call: ModelCall,
        splits: Splits,
        ranks: Ranks,
        memory: dict[str, Any],
        *,
        validates: bool,
    ) -> None:
        self.trainer = trainer
        self.call = call
        self.splits = splits
        self.ranks = ranks
        self.memory = memory
        self.validates = validates

    def evaluating(self) -> AbstractContextManager[None]:
        return evaluating(self.trainer)

    @cached_property
    def graph(self) -> Graph:
        with self.trainer.precision_plugin.forward_context():
            return self.call.network.capture(self.call.example)

    @cached_property
    def paths(self) -> CapturedPaths:
        if self.ranks.is_sharded:
            raise CannotMeasureError("Under FSDP2 no rank holds the whole model. Compute it from a checkpoint instead.")
        with self.trainer.precision_plugin.forward_context():
            return CapturedPaths(self.call.network, self.graph, to_logits=True)

    @cached_property
    def points(self) -> ProbePoints:
        with self.evaluating():
            return self.splits.points(self.call)

    @cached_property
    def points_graph(self) -> Graph:
        """The graph of the probe points as one batch, up to the logits."""
        assert self.points.inputs is not None
        with self.trainer.precision_plugin.forward_context():
            return self.call.network.trace(self.points.inputs).without_final_activation()

    @cached_property
    def input_bound(self) -> float:
        bound = self.points.input_bound(self.paths.graph)
        if not math.isfinite(bound):
            raise CannotMeasureError("The probe data contain NaN or infinity.")
        return bound


class Quantity:
    """One thing to measure. Each rank calls `start`, then `add` for each held-out batch, then `finish` on all parts.

    A quantity that is not `essential` is explained and skipped even under `on_unsupported="raise"`.
    """

    title: str
    keys: tuple[str, ...]
    essential = True
    uses_held_out = False
    uses_every_loader = False
    uses_training_data = False
    in_training_only = False
    measures_initial_weights = False

    def prepare(self, model: nn.Module, memory: dict[str, Any]) -> None:
        """On the first rank, at the start of training and before any step has changed the model."""

    def check(self, moment: Moment) -> tuple[str, ...]:
        """Before training: raise if this cannot be measured, and return the keys that it will have otherwise."""
        return self.keys

    def start(self, moment: Moment) -> Any:
        """This rank's part, which must be picklable. By default the first rank measures and the others wait."""
        return self.measure(moment) if moment.ranks.rank == 0 else None

    def measure(self, moment: Moment) -> Reading:
        raise NotImplementedError

    def add(self, part: Any, held_out: HeldOutBatch, moment: Moment) -> None:
        """Update `part` in place."""

    def finish(self, parts: list[Any], memory: dict[str, Any]) -> Reading:
        """`memory` holds lists of builtins that are kept in checkpoints."""
        return parts[0]  # type: ignore[no-any-return]
