"""One batch of validation or test data, with the scores that the user's own step gave it."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor

from lightning_bounds.graph.inputs import cloned, example_count, take_examples
from lightning_bounds.probe.call import ModelCall
from lightning_bounds.probe.outcomes import Outcomes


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
