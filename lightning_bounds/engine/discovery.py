"""Finds out how the LightningModule calls its model, by watching steps that it runs anyway."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_bounds.discovery import inference
from lightning_bounds.discovery.call import ModelCall, Task
from lightning_bounds.discovery.declared import declared_call, narrowed_to
from lightning_bounds.discovery.observer import StepObserver
from lightning_bounds.discovery.recording import CallMismatchError, Recording, hooked, replaced
from lightning_bounds.engine import trainer_access
from lightning_bounds.engine.options import Options
from lightning_bounds.errors import CannotMeasureError, UserCodeError
from lightning_bounds.graph.inputs import cloned
from lightning_bounds.isolation.model import untouched


@contextmanager
def evaluating(trainer: Trainer) -> Iterator[None]:
    """The conditions of a validation step, leaving no trace."""
    with (
        untouched(trainer.lightning_module),
        trainer_access.as_validation(trainer),
        trainer.precision_plugin.forward_context(),
    ):
        yield


def around_next_step(trainer: Trainer, step_name: str, context: Callable[[], AbstractContextManager[Any]]) -> ExitStack:
    """Run the strategy's next step inside `context`. Unlike pairs of hooks, several of these nest properly."""
    step = getattr(trainer.strategy, step_name)
    patch = ExitStack()

    def wrapped(*args: Any, **kwargs: Any) -> Any:
        patch.close()
        with context():
            return step(*args, **kwargs)

    patch.enter_context(replaced(trainer.strategy, step_name, wrapped))
    return patch


class Discovery:
    """Holds the best `ModelCall` so far. One seen in validation replaces one seen in training.

    Each held-out loader has its own, since a step may branch on `dataloader_idx`. `first` is the first loader's.
    """

    def __init__(self, trainer: Trainer, options: Options, first: "Discovery | None" = None) -> None:
        self._first = first
        self._trainer = trainer
        self._options = options
        self._part = options.part_of(trainer.lightning_module)
        self._found: ModelCall | Exception = CannotMeasureError("No step has run yet.")
        self._patch = ExitStack()
        self._observer: StepObserver | None = None
        self._observed_training = False
        self._is_observed = False
        self._unexplained: tuple[Any, Recording] | None = None
        self._from_training: ModelCall | None = None
        self.saw_held_out = False
        self.batch: Any = None
        self.recording: Recording | None = None

    @property
    def call(self) -> ModelCall:
        if isinstance(self._found, Exception):
            raise self._found.with_traceback(None)
        return self._found

    @property
    def is_settled(self) -> bool:
        """Whether a training step could add nothing."""
        task = self._found.task if isinstance(self._found, ModelCall) else None
        return self.saw_held_out and self._unexplained is None and not (isinstance(task, Task) and task.row_selectors)

    @property
    def may_drift(self) -> bool:
        return isinstance(self._found, ModelCall) and self._found.may_drift

    def scores_of_step(self) -> tuple[Tensor, Tensor] | None:
        """The last step's scores and targets, or None if the model has to be run for them.

        Raises if the step gave its model other inputs than the inferred call does. It is then observed afresh.
        """
        call = self._found
        if not isinstance(call, ModelCall) or self.recording is None or not self.recording.is_usable:
            return None
        try:
            return call.scores_of(cloned(self.batch), self.recording)
        except (CallMismatchError, UserCodeError):
            if not call.is_inferred:
                return None  # The step made another call than the one that `batch_fn` describes.
        except CannotMeasureError:
            return None  # What needs the scores will give this reason itself.
        self.saw_held_out = False
        raise CannotMeasureError(
            "The step gave its model other inputs than those inferred from its first batch. "
            "Pass `batch_fn=` to say what they are."
        )

    def before_training_step(self, batch: Any) -> None:
        # Forcing compiled training code to run eagerly would change its bits, so that is left unobserved.
        self._observe("training_step", batch, nullcontext, is_visible=not trainer_access.is_compiled(self._trainer))
        self._observed_training = True

    def before_held_out_step(self, step_name: str, batch: Any, *, is_first: bool, wants_scores: bool) -> None:
        self.cancel()
        self.batch, self.recording = None, None
        is_compiled = trainer_access.is_compiled(self._trainer)
        if is_first and (not self.saw_held_out or self.may_drift):
            stance = (lambda: torch.compiler.set_stance("force_eager")) if is_compiled else nullcontext
            observer = self._observe(step_name, batch, stance, is_visible=True)
            self._observed_training = False
            self.batch, self.recording = cloned(batch), observer.recording
        elif isinstance(self._found, ModelCall) and (wants_scores or is_first):
            self.batch = cloned(batch)  # The step may edit the batch in place.
            if not is_compiled:
                recording = self.recording = Recording()
                root, modules = self._trainer.lightning_module, self._found.modules
                self._patch = around_next_step(
                    self._trainer, step_name, lambda: hooked(root, modules, recording.before, recording.after)
                )

    def _observe(self, step_name: str, batch: Any, stance: Any, *, is_visible: bool) -> StepObserver:
        self.cancel()
        observer = self._observer = StepObserver(self._trainer.lightning_module, batch, self._part)
        self._is_observed = False

        @contextmanager
        def observing() -> Iterator[None]:
            with stance(), observer.observing() if is_visible else nullcontext():
                yield
            self._is_observed = True

        self._patch = around_next_step(self._trainer, step_name, observing)
        return observer

    @property
    def step_has_returned(self) -> bool:
        return self._observer is not None and self._is_observed

    def cancel(self) -> None:
        self._patch.close()
        self._observer = None

    def after_step(self) -> None:
        """Draw the conclusions from the step that was just observed, if one was."""
        observer, is_complete = self._observer, self._is_observed
        self.cancel()
        if observer is None or not is_complete:
            return
        found: ModelCall | Exception
        try:
            found = self._conclude(observer)
            if self._options.ignore_index is not None and isinstance(found.task, Task):
                found = replace(found, task=replace(found.task, ignore_index=self._options.ignore_index))
        except Exception as error:
            found = error.with_traceback(None)
        if self._observed_training:
            self._from_training = found if isinstance(found, ModelCall) else None
            # The same operations with today's Python values, such as an annealed temperature.
            is_update = self.may_drift and isinstance(found, ModelCall) and found.outline == self.call.outline
            if not self.saw_held_out or is_update:
                self._found = found
        else:
            self._found, self.saw_held_out = found, True
            has_no_loss = not observer.candidates and self._options.batch_fn is None
            self._unexplained = (observer.original_batch, observer.recording) if has_no_loss else None
        if self._first is not None:
            self._from_training = self._first._from_training
        self._prefer_training_call()
        self._require_same_rows()
        if self._first is not None and self._unexplained is not None:
            self.saw_held_out = False  # Look again, once training has shown its call.

    def _require_same_rows(self) -> None:
        """On a graph with masks, repeating validation's call on the training batch would score validation's rows."""
        call = self._found
        if isinstance(call, ModelCall) and isinstance(call.task, Task) and self._from_training is not None:
            trained = self._from_training.task
            if len(call.task.row_selectors) > 1 and getattr(trained, "row_selectors", None) != call.task.row_selectors:
                self._found = replace(call, task="Training and validation choose the rows to score by different masks.")

    def _prefer_training_call(self) -> None:
        """Where validation calls no known loss, the training step's call serves if validation made the same one."""
        call = self._from_training
        if self._unexplained is None or call is None:
            return
        (batch, recording), self._unexplained = self._unexplained, None
        if isinstance(call.task, Task) and recording.calls:
            try:
                call.scores_of(batch, recording)
            except Exception:
                return
            self._found = call

    def _conclude(self, observer: StepObserver) -> ModelCall:
        trainer, options = self._trainer, self._options
        if observer.original_batch is None:
            raise CannotMeasureError("The step takes `dataloader_iter`, so no callback is shown its batch.")
        with trainer_access.as_validation(trainer):
            if options.batch_fn is not None:
                has_forward = trainer_access.defines_forward(trainer)
                return declared_call(
                    observer, lambda: evaluating(trainer), self._part, options.batch_fn, options.output_fn, has_forward
                )
            try:
                call = inference.infer_call(observer, lambda: evaluating(trainer), self._part, options.output_fn)
            except CannotMeasureError as error:
                why = " (a compiled training step cannot be watched)" if trainer_access.is_compiled(trainer) else ""
                raise CannotMeasureError(f"{error}{why}. {inference.batch_fn_advice(observer)}") from None
            return call if self._part is None else narrowed_to(call, self._part, observer, options.output_fn)
