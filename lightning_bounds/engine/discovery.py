"""Finds out how the LightningModule calls its model, by observing steps that it runs anyway."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer

from lightning_bounds.discovery.advice import batch_fn_advice
from lightning_bounds.discovery.call import ModelCall, Task
from lightning_bounds.discovery.declared import declared_call
from lightning_bounds.discovery.example_loss import ExampleLoss
from lightning_bounds.discovery.inference import infer_call
from lightning_bounds.discovery.loss_search import with_example_loss
from lightning_bounds.discovery.observer import StepObserver
from lightning_bounds.discovery.recording import Recording
from lightning_bounds.discovery.submodule import narrowed_to
from lightning_bounds.engine import trainer_access
from lightning_bounds.engine.failures import attempt, is_verdict, result_of
from lightning_bounds.engine.options import Options
from lightning_bounds.engine.steps import WrappedStep, evaluating
from lightning_bounds.errors import CannotMeasureError, users_code
from lightning_bounds.graph.inputs import settings_in
from lightning_bounds.isolation.devices import unfused_transformers


@dataclass(frozen=True)
class _PendingStep:
    """A step that is being observed. `loader` is the index of its held-out loader, or None in training."""

    step: WrappedStep
    observer: StepObserver
    loader: int | None


@dataclass(frozen=True)
class _HeldOutCall:
    """What a step showed on one held-out loader."""

    call: ModelCall | Exception
    # The batch and the module calls of a step that called no known loss, until a training step explains them.
    unexplained: tuple[Any, Recording] | None = None
    is_contradicted: bool = False
    has_live_dropout: bool = False


class Discovery:
    """Keeps the call that training makes, and that of each held-out loader, since a step may branch on the loader.

    Monitors measure the first held-out loader's call, and training's until that has been seen.
    """

    def __init__(self, trainer: Trainer, options: Options, *, finds_loss: bool = False) -> None:
        self._trainer, self._options, self._finds_loss = trainer, options, finds_loss
        self._training: ModelCall | Exception = CannotMeasureError("No step has run yet.")
        self._held_out: dict[int, _HeldOutCall] = {}
        self._pending: _PendingStep | None = None

    def known(self, loader: int = 0) -> ModelCall | Exception:
        """The call to measure on a held-out loader, or why there is none."""
        call = self._held_out[loader].call if loader in self._held_out else self._training
        if loader == 0 or not (_has_task(call) or _loss_of(call)):
            return call
        if isinstance(first := self.known(), Exception):
            return first
        other = CannotMeasureError("The step scores it with other modules or arguments than the first loader.")
        return call if result_of(call).runs_like(first) else other

    @property
    def saw_held_out(self) -> bool:
        return 0 in self._held_out and not self._held_out[0].is_contradicted

    @property
    def saw_live_dropout(self) -> bool:
        """Whether the held-out step itself applies dropout on the way to its scores. The known call has it off."""
        return 0 in self._held_out and self._held_out[0].has_live_dropout

    @property
    def is_settled(self) -> bool:
        """Whether a training step could add nothing."""
        if not self.saw_held_out or self._held_out[0].unexplained is not None:
            return False
        call = self.known()
        if isinstance(call, Exception):
            return is_verdict(call)
        return not (_row_selectors(call) or _masks(call) or len(call.loss_origins) > 2)

    def may_be_outdated(self, loader: int = 0) -> bool:
        """Whether the step has to be observed again before a measurement."""
        call = self._held_out[loader].call if loader in self._held_out else self._training
        return (
            not is_verdict(call) if isinstance(call, Exception) else call.may_drift or bool(settings_in(call.example))
        )

    def has_to_observe(self, loader: int) -> bool:
        """Whether the next pass over a held-out loader should start with an observed step."""
        return loader not in self._held_out or self._held_out[loader].is_contradicted or self.may_be_outdated(loader)

    @property
    def step_has_returned(self) -> bool:
        return self._pending is not None and self._pending.step.has_returned

    def observe(self, step_name: str, batch: Any, loader: int | None = None) -> Recording:
        """Observe the next step, and give the record of its module calls. `conclude` then learns from it."""
        self.cancel()
        module = self._trainer.lightning_module
        observer = StepObserver(module, batch, self._options.part_of(module))
        contexts: list[Callable[[], Any]] = [observer.observing]
        if trainer_access.is_compiled(self._trainer):
            # Forcing compiled training code to run eagerly would change its bits, so that is left unobserved.
            contexts = [] if loader is None else [partial(torch.compiler.set_stance, "force_eager"), *contexts]
        step = WrappedStep(self._trainer, step_name, *contexts, on_return=observer.note_loss)
        self._pending = _PendingStep(step, observer, loader)
        return observer.recording

    def rehearse(self, training_batch: Callable[[], Any]) -> None:
        """Outside `fit`, after the first held-out step: observe a training step too, if that could add anything.

        It runs like any pass of the monitors, without gradients and without a trace. A manual one would step.
        """
        self.conclude()
        module = self._trainer.lightning_module
        if self.is_settled or not module.automatic_optimization:
            return
        takes_index = len(inspect.signature(module.training_step).parameters) > 1
        with suppress(CannotMeasureError), evaluating(self._trainer):
            self.observe("training_step", batch := training_batch())
            with users_code("`training_step`"):
                self._trainer.strategy.training_step(batch, *[0] * takes_index)
        self.conclude()

    def cancel(self) -> None:
        if self._pending is not None:
            self._pending.step.cancel()
        self._pending = None

    def contradict(self, loader: int) -> None:
        """A step did not make the call that is known for its loader, so the next pass observes it afresh."""
        self._held_out[loader] = replace(self._held_out[loader], is_contradicted=True)

    def conclude(self) -> None:
        """Learn from the step that was just observed, if one was."""
        pending = self._pending
        self.cancel()
        if pending is None or not pending.step.has_returned:
            return
        observer = pending.observer
        call = attempt(_call_seen_by, observer, self._trainer, self._options, self._finds_loss)
        if pending.loader is not None:
            has_no_loss = not observer.candidates and self._options.batch_fn is None
            has_no_loss |= (loss := _loss_of(call)) is not None and not loss.is_declared
            unexplained = (observer.original_batch, observer.recording) if has_no_loss else None
            has_live_dropout = self._options.batch_fn is None and observer.scores_have_live_dropout
            self._held_out[pending.loader] = _HeldOutCall(call, unexplained, has_live_dropout=has_live_dropout)
        else:
            self._training = call
            if 0 in self._held_out and self.may_be_outdated() and _updates(call, self.known()):
                self._held_out[0] = replace(self._held_out[0], call=_with_rule_of(self.known(), call))
        if isinstance(self._training, ModelCall):
            self._held_out = {loader: _reconciled(seen, self._training) for loader, seen in self._held_out.items()}


def _has_task(call: ModelCall | Exception) -> bool:
    return isinstance(call, ModelCall) and isinstance(call.task, Task)


def _loss_of(call: ModelCall | Exception) -> ExampleLoss | None:
    return call.loss if isinstance(call, ModelCall) else None


def _row_selectors(call: ModelCall) -> set[Any]:
    return call.task.row_selectors if isinstance(call.task, Task) else set()


def _masks(call: ModelCall) -> set[Any]:
    return call.task.masks if isinstance(call.task, Task) else set()


def _with_rule_of(old: ModelCall | Exception, new: ModelCall | Exception) -> ModelCall | Exception:
    """Validation's threshold stays, since training seldom has the same metrics."""
    if isinstance(old, ModelCall) and isinstance(old.task, Task) and isinstance(new, ModelCall):
        return replace(new, task=replace(new.task, rule=old.task.rule)) if isinstance(new.task, Task) else new
    return new


def _score_other_rows(held_out: ModelCall, training: ModelCall) -> bool:
    rows, masks = _row_selectors(held_out), _masks(held_out)
    has_other_mask = (
        bool(masks)
        and bool(_masks(training) or _row_selectors(training))
        and masks.isdisjoint(_masks(training) | _row_selectors(training))
    )
    return has_other_mask or (len(rows) > 1 and rows != _row_selectors(training))


def _updates(new: ModelCall | Exception, old: ModelCall | Exception) -> bool:
    """Whether `new` fills a gap, or has the same operations with today's Python values, such as a temperature."""
    return isinstance(new, ModelCall) and (isinstance(old, Exception) or new.outline == old.outline)


def _with_loss_of(training: ModelCall, call: ModelCall, step: tuple[Any, Recording] | None) -> ModelCall | Exception:
    """A held-out step that only logs metrics gets training's loss, if it made the same module calls."""
    if call.loss_origins - training.loss_origins and training.loss_origins - call.loss_origins:
        return replace(call, task="The losses of training and validation read different items of a batch.", loss=None)
    if step is None or (call.loss is not None and call.loss.is_declared):
        return call
    outcome = attempt(training.losses_of, *step)
    if isinstance(outcome, Exception):
        return call if isinstance(outcome, CannotMeasureError) else outcome
    return replace(call, loss=training.loss)


def _reconciled(seen: _HeldOutCall, training: ModelCall) -> _HeldOutCall:
    """A held-out loader's call in the light of the training step's."""
    call = seen.call
    if seen.unexplained is not None and _has_task(training) and seen.unexplained[1].calls:
        outcome = attempt(training.scores_of, *seen.unexplained)
        if not isinstance(outcome, CannotMeasureError):  # Validation made the same module calls, so training's serves.
            call = outcome if isinstance(outcome, Exception) else training
    if isinstance(call, ModelCall) and isinstance(call.task, str) and training.loss is not None:
        call = _with_loss_of(training, call, seen.unexplained)
    # On a graph with masks, repeating validation's call on the training batch would score validation's rows.
    if isinstance(call, ModelCall) and _score_other_rows(call, training):
        call = replace(call, task="Training and validation choose the rows to score by different masks.")
    return replace(seen, call=call, unexplained=None)


def _call_seen_by(observer: StepObserver, trainer: Trainer, options: Options, finds_loss: bool) -> ModelCall:
    if observer.original_batch is None:
        raise CannotMeasureError("The step takes `dataloader_iter`, so no callback is shown its batch.")
    part, own_pass = options.part_of(trainer.lightning_module), partial(evaluating, trainer)
    # Being observed kept the step off the fused kernels, and its replays have to give the same values.
    with trainer_access.as_validation(trainer), unfused_transformers():
        if options.batch_fn is not None:
            has_forward = trainer_access.defines_forward(trainer)
            call = declared_call(observer, own_pass, part, options.batch_fn, options.output_fn, has_forward)
        else:
            try:
                call = infer_call(observer, own_pass, part, options.output_fn)
            except CannotMeasureError as error:
                why = " (a compiled training step cannot be watched)" if trainer_access.is_compiled(trainer) else ""
                raise CannotMeasureError(f"{error}{why}.{batch_fn_advice(observer, own_pass)}") from None
            call = call if part is None else narrowed_to(call, part, observer, options.output_fn)
        call = with_example_loss(call, observer, own_pass, part) if finds_loss else call
    if options.ignore_index is not None and isinstance(call.task, Task):
        return replace(call, task=replace(call.task, ignore_index=options.ignore_index))
    return call
