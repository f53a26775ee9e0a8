"""Infers a `ModelCall` from an observed step, and accepts only what reproduces the step's own values."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from torch import nn

from lightning_bounds.discovery import network
from lightning_bounds.discovery.advice import batch_fn_advice
from lightning_bounds.discovery.call import ModelCall, Task, replay
from lightning_bounds.discovery.criteria import Candidate, Criterion
from lightning_bounds.discovery.decisions import with_decision_rule
from lightning_bounds.discovery.declared import OutputFn, require_tensor
from lightning_bounds.discovery.label_search import found_by_behaviour, holds_integers
from lightning_bounds.discovery.logits import has_label_margin, without_loss_arithmetic
from lightning_bounds.discovery.observer import StepObserver
from lightning_bounds.discovery.opening import open_modules
from lightning_bounds.discovery.recording import Evaluating
from lightning_bounds.discovery.state import with_carried_state
from lightning_bounds.discovery.task import OWN_THRESHOLD, RANDOM_MODEL, reproduces, task_of, why_not_classes
from lightning_bounds.errors import CannotMeasureError, ConfigurationError, UserCodeError
from lightning_bounds.graph.inputs import Arguments, cloned, cloned_unless_in
from lightning_bounds.graph.nodes import Node

# How many levels of modules are searched for a loss inside them.
MAX_DEPTH = 3
NO_LOSS = (
    "The step calls no known classification loss or metric on the model's output, and treats nothing in the batch as "
    "its class labels."
)
_CARRIES_STATE = "The model carries state from one batch to the next, so an example has no score of its own."


@dataclass(frozen=True)
class _Outcome:
    """What came of one candidate: the scores to measure, and their task or why they have none."""

    candidate: Candidate | None
    scores: Node | None
    task: Task | str


def _candidates(observer: StepObserver, evaluating: Evaluating, part: nn.Module | None) -> Iterator[Candidate]:
    """Known losses and metrics first, then hand-written ones; and both again inside the modules that may hide one."""
    if best := network.best_candidate(observer.candidates, part):
        yield best
    for depth in range(MAX_DEPTH + 1):
        known = len(observer.candidates)
        if depth and not open_modules(observer, evaluating, with_weights=True):
            return
        for _ in range(MAX_DEPTH):
            open_modules(observer, evaluating, with_weights=False)
        inner = network.best_candidate(observer.candidates[known:], part)
        # A loss module may spread integer labels into one binary target per class. They remain classes.
        if inner is not None and not inner.is_binary:
            yield inner
        yield from found_by_behaviour(observer, evaluating, part)
        if inner is not None and inner.is_binary:
            yield inner


def _through_output_fn(observer: StepObserver, scores: Node, output_fn: OutputFn) -> Node:
    calls = [node for node in network.module_calls(scores) if node in observer.weighted]
    if not calls:
        raise CannotMeasureError(network.NO_MODULE_CALLED)
    logits, output = Node(output_fn, (calls[-1],), name="output_fn"), observer.module_calls[calls[-1]].output
    try:
        require_tensor(replay([logits], {calls[-1]: cloned(output)})[0])
    except UserCodeError as error:
        raise ConfigurationError(
            f"`output_fn` failed on what `{calls[-1].name}` returned ({type(output).__name__}): {error.__cause__!r}"
        ) from error
    return logits


def _outcome_of(
    observer: StepObserver, candidate: Candidate, evaluating: Evaluating, output_fn: OutputFn | None
) -> _Outcome:
    if output_fn is not None:
        scores = _through_output_fn(observer, candidate.scores, output_fn)
        return _Outcome(candidate, scores, task_of(observer, candidate, scores, evaluating))
    scores = without_loss_arithmetic(observer, candidate, evaluating)
    if isinstance(task := task_of(observer, candidate, scores, evaluating), Task):
        values = replay([scores], {observer.batch: cloned(observer.original_batch)}, observer.recording)[0]
        task = with_decision_rule(observer, replace(task, has_label_margin=has_label_margin(candidate, scores)), values)
    return _Outcome(candidate, scores, task)


def _best_outcome(
    observer: StepObserver, evaluating: Evaluating, part: nn.Module | None, output_fn: OutputFn | None
) -> _Outcome:
    """The first candidate that gives hard class labels. Failing that, the first of all, with its reason."""
    first = None
    for candidate in _candidates(observer, evaluating, part):
        outcome = _outcome_of(observer, candidate, evaluating, output_fn)
        if isinstance(outcome.task, Task) and holds_integers(candidate.criterion.targets):
            if candidate.criterion.kind is Criterion.HAND_WRITTEN:
                observer.candidates.append(candidate)
            return outcome
        if outcome.task in (OWN_THRESHOLD, RANDOM_MODEL):
            return outcome
        first = first or outcome
    if first is not None:
        return first
    output = observer.last_output
    if output is not None and output_fn is not None:
        output = _through_output_fn(observer, output, output_fn)
    return _Outcome(None, output, NO_LOSS)


def infer_call(
    observer: StepObserver, evaluating: Evaluating, part: nn.Module | None, output_fn: OutputFn | None
) -> ModelCall:
    """The call that the observed step made. Raises `CannotMeasureError` if it ran no model at all."""
    observer.raise_own_error()
    outcome = _best_outcome(observer, evaluating, part, output_fn)
    output, task = outcome.scores and network.before_selections(outcome.scores)[-1], outcome.task
    model, inputs, description = network.observed_network(observer, output)
    assert output is not None
    example = Arguments(cloned_unless_in(observer.original_batch, tuple(map(observer.value_of, inputs))), {})
    if stateful := with_carried_state(observer, model, example):
        return ModelCall(
            stateful[0], description, stateful[1], observer.batch, None, _CARRIES_STATE, observer.original_batch
        )
    # A module may have overwritten its input since, so the recording, not `example`, is what a replay has to match.
    calls = network.module_calls(output)[:1] or inputs
    repeatable = reproduces(observer, calls, [] if calls is not inputs else [example], None)
    arguments = Node(lambda *values: Arguments(values, {}), tuple(inputs), name="arguments") if repeatable else None
    if isinstance(task, str) and why_not_classes(observer, outcome.candidate) is None and task != OWN_THRESHOLD:
        task += batch_fn_advice(observer, evaluating, output)
    return ModelCall(model, description, example, observer.batch, arguments, task, observer.original_batch)
