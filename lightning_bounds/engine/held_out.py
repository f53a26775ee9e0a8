"""Batches of validation or test data, with the scores that the user's own step gave them."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor

from lightning_bounds.discovery.call import ModelCall
from lightning_bounds.discovery.recording import CallMismatchError, RecordedCall, Recording, hooked
from lightning_bounds.engine import trainer_access
from lightning_bounds.engine.discovery import Discovery
from lightning_bounds.engine.failures import result_of
from lightning_bounds.engine.modes import StepConditions
from lightning_bounds.engine.ranks import is_spread_over_ranks, padding_in_batch
from lightning_bounds.engine.splits import Probe
from lightning_bounds.engine.steps import WrappedStep, evaluating
from lightning_bounds.errors import CannotMeasureError, UserCodeError
from lightning_bounds.graph.inputs import (
    LARGE_BYTES,
    cloned,
    cloned_unless_in,
    example_count,
    take_examples,
    tensors_in,
)
from lightning_bounds.targets.outcomes import Outcomes


@dataclass
class HeldOutBatch:
    """One batch of a held-out loader. Without `step_scores`, the model is run on it when the scores are needed.

    Its last `padding` examples are a distributed sampler's repeats, which all results leave out.
    """

    trainer: Trainer
    call: ModelCall
    batch: Any
    loader: int
    is_distinct_on_ranks: bool
    padding: int = 0
    step_scores: tuple[Tensor, Tensor] | None = None
    step_losses: list[Tensor] | Exception | None = None
    sample: Probe | None = None  # What it was drawn from, unless it belongs to the user's own pass.

    @property
    def examples(self) -> int:
        return example_count(self.batch) - self.padding

    @contextmanager
    def set_aside(self, users_batch: Any) -> Iterator[None]:
        """While nothing reads the batch, its large tensors take no memory beside the user's equal ones."""
        if all(tensor.numel() * tensor.element_size() < LARGE_BYTES for tensor in tensors_in(self.batch)):
            yield
            return
        self.batch = cloned_unless_in(users_batch, self.batch, LARGE_BYTES)
        try:
            yield
        finally:
            self.batch = cloned(self.batch)

    @cached_property
    def _scores(self) -> tuple[Tensor, Tensor]:
        scores, targets = self.step_scores or self._own_scores(self.batch)
        if not self.padding:
            return scores, targets
        if targets.shape[:1] == (example_count(self.batch),) or not self.examples:
            return scores[: self.examples], targets[: self.examples]
        return self._own_scores(take_examples(self.batch, slice(self.examples)))

    def _own_scores(self, batch: Any) -> tuple[Tensor, Tensor]:
        with evaluating(self.trainer):
            return self.call.scores_of(cloned(batch))

    def losses(self) -> list[Tensor]:
        """A regression's `losses_of` the whole batch, with its padding."""
        if self.step_losses is not None:
            return result_of(self.step_losses)
        with evaluating(self.trainer):
            return self.call.losses_of(cloned(self.batch))

    def classify(self) -> tuple[Tensor, Tensor]:
        """Logits and labels, without the examples that the loss ignores."""
        return self.call.as_classes(*self._scores, self.examples)

    def outcomes(self) -> Outcomes:
        return self.call.as_outcomes(*self._scores, self.examples)


class HeldOutPass:
    """Follows one of the user's validation or test passes, and takes the scores from its steps."""

    def __init__(self, trainer: Trainer, discovery: Discovery) -> None:
        self._trainer, self._discovery = trainer, discovery
        self.examples_seen = Counter[int]()
        self.conditions = StepConditions()
        # Of the running step: its batch before the step could edit it, and its module calls.
        self._batch: Any = None
        self._recording: Recording | None = None
        self._step: WrappedStep | None = None

    def before_step(self, batch: Any, loader: int, *, wants_scores: bool) -> None:
        """Observe or record the step. A loader's first step always is, to check the known call against it."""
        self.cancel()
        is_first = not self.examples_seen[loader]
        name = "test_step" if self._trainer.testing else "validation_step"
        if is_first and self._discovery.has_to_observe(loader):
            self._recording = self._discovery.observe(name, batch, loader)
            self._batch = self._recording.batch
        elif (is_first or wants_scores) and isinstance(call := self._discovery.known(loader), ModelCall):
            self._discovery.cancel()
            self._batch = cloned(batch)
            if not trainer_access.is_compiled(self._trainer):
                self._recording = calls = Recording(self._batch)
                hooks = partial(hooked, self._trainer.lightning_module, call.modules, calls.before, calls.after)
                self._step = WrappedStep(self._trainer, name, hooks)

    def after_step(self, batch: Any, loader: int) -> HeldOutBatch:
        """The step's batch with its scores. Raises if the call is not known, or is not the one that the step made."""
        batch, recording = batch if self._batch is None else self._batch, self._recording
        self.cancel()
        if loader == 0 or not self.examples_seen:
            self._note_conditions(recording.calls if recording else [])
        source, examples = trainer_access.held_out_loaders(self._trainer)[loader], max(1, example_count(batch))
        padding = padding_in_batch(source, self.examples_seen[loader], examples)
        self.examples_seen[loader] += examples
        self._discovery.conclude()
        self.conditions.has_live_dropout = self._discovery.saw_live_dropout
        call = result_of(self._discovery.known(loader))
        found = HeldOutBatch(self._trainer, call, batch, loader, is_spread_over_ranks(source), padding)
        if recording is not None and recording.is_usable:
            try:
                if call.loss is None:
                    found.step_scores = call.scores_of(cloned(batch), recording)
                else:
                    found.step_losses = call.losses_of(cloned(batch), recording)
            except (CallMismatchError, UserCodeError):
                if call.loss is not None:  # The other quantities do not depend on it.
                    self._discovery.contradict(loader)
                    found.step_losses = CannotMeasureError("The step's loss cannot be repeated on every batch.")
                elif call.is_inferred:  # A step need not make the call that `batch_fn` describes.
                    self._discovery.contradict(loader)
                    raise CannotMeasureError(
                        "The step gave its model other inputs than those inferred from its first batch: it branches "
                        "on the batch, or carries state. If they follow from the batch alone, say how with `batch_fn=`."
                    ) from None
            except CannotMeasureError:
                pass  # A quantity that needs the scores will meet this refusal itself.
        return found

    def _note_conditions(self, calls: list[RecordedCall]) -> None:
        afterwards = (module for module in self._trainer.lightning_module.modules() if module.training)
        self.conditions.in_training_mode.update(afterwards, *(call.in_training_mode for call in calls))
        self.conditions.is_autocast |= any(call.is_autocast for call in calls)

    def cancel(self) -> None:
        if self._step is not None:
            self._step.cancel()
        self._batch = self._recording = self._step = None
