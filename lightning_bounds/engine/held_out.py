"""Batches of validation or test data, with the scores that the user's own step gave them."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor

from lightning_bounds.discovery.call import ModelCall, Task
from lightning_bounds.engine import trainer_access
from lightning_bounds.engine.discovery import Discovery, evaluating
from lightning_bounds.engine.failure import Failure, attempt
from lightning_bounds.engine.options import Options
from lightning_bounds.engine.ranks import is_spread_over_ranks, padding_in_batch
from lightning_bounds.errors import CannotMeasureError
from lightning_bounds.graph.inputs import cloned, example_count, take_examples
from lightning_bounds.targets.outcomes import Outcomes


@dataclass
class HeldOutBatch:
    """The last `padding` examples are a distributed sampler's repeats, which all results leave out.

    `get_call` gives the call that the step makes for this loader, or raises why that is not known.
    """

    batch: Any
    loader: int
    padding: int
    is_distinct_on_ranks: bool
    get_call: Callable[[], ModelCall]
    evaluating: Callable[[], AbstractContextManager[None]]
    step_scores: tuple[Tensor, Tensor] | None = None

    @property
    def examples(self) -> int:
        return example_count(self.batch) - self.padding

    @cached_property
    def _scores(self) -> tuple[Tensor, Tensor]:
        scores, targets = self.step_scores or self._own_scores(self.batch)
        if not self.padding:
            return scores, targets
        if targets.shape[:1] == (example_count(self.batch),) or not self.examples:
            return scores[: self.examples], targets[: self.examples]
        return self._own_scores(take_examples(self.batch, slice(self.examples)))

    def _own_scores(self, batch: Any) -> tuple[Tensor, Tensor]:
        with self.evaluating():
            return self.get_call().scores_of(cloned(batch))

    def classify(self) -> tuple[Tensor, Tensor]:
        """Logits and labels, without the examples that the loss ignores."""
        return self.get_call().as_classes(*self._scores, self.examples)

    def outcomes(self) -> Outcomes:
        return self.get_call().as_outcomes(*self._scores, self.examples)


class HeldOutLoader:
    """Follows the user's pass over one loader. `first` is the discovery of the first loader, for the others."""

    def __init__(self, trainer: Trainer, index: int, options: Options, first: Discovery | None = None) -> None:
        self._trainer, self._index, self._first = trainer, index, first
        self.discovery = Discovery(trainer, options, first)
        self.examples_seen = 0

    def call(self) -> ModelCall:
        call = self.discovery.call
        if self._first is not None and isinstance(call.task, Task) and not call.runs_like(self._first.call):
            raise CannotMeasureError("The step scores it with other modules or arguments than the first loader.")
        return call

    def before_step(self, step_name: str, batch: Any, *, wants_scores: bool) -> None:
        is_first = self.examples_seen == 0
        if is_first or wants_scores:
            self.discovery.before_held_out_step(step_name, batch, is_first=is_first, wants_scores=wants_scores)

    def after_step(self, batch: Any) -> HeldOutBatch:
        discovery, loader = self.discovery, trainer_access.held_out_loaders(self._trainer)[self._index]
        batch = batch if discovery.batch is None else discovery.batch
        examples = max(1, example_count(batch))
        padding = padding_in_batch(loader, self.examples_seen, examples)
        self.examples_seen += examples
        discovery.after_step()
        scores = attempt(discovery.scores_of_step)
        discovery.batch, discovery.recording = None, None
        get_call, scores = (scores.throw, None) if isinstance(scores, Failure) else (self.call, scores)
        own_pass = partial(evaluating, self._trainer)
        return HeldOutBatch(batch, self._index, padding, is_spread_over_ranks(loader), get_call, own_pass, scores)
