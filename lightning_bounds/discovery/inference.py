"""Infers a `ModelCall` from an observed step, and accepts only what reproduces the step's own values."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from lightning_bounds.discovery.call import ModelCall, Task, replay
from lightning_bounds.discovery.criteria import Candidate, Criterion
from lightning_bounds.discovery.masking import IGNORED, loss_mask, masked_targets
from lightning_bounds.discovery.observer import CONVERSIONS, ModuleCall, StepObserver
from lightning_bounds.discovery.recording import CallMismatchError, Recording
from lightning_bounds.errors import CannotMeasureError, ConfigurationError, UserCodeError
from lightning_bounds.graph.capture import Network
from lightning_bounds.graph.closeness import agree
from lightning_bounds.graph.inputs import Arguments, cloned, example_count, settings_in, tensors_in
from lightning_bounds.graph.nodes import Kind, Node, ancestors
from lightning_bounds.targets.labels import class_logits
from lightning_bounds.targets.outcomes import Form

Evaluating = Callable[[], AbstractContextManager[Any]]

_AFTER_THE_NETWORK = (CONVERSIONS - {"pick"}) | {"__getitem__", "index_select"}
NO_MODULE_CALLED = "The step was not seen to call any module on its batch"


def best_candidate(observer: StepObserver, part: nn.Module | None = None) -> Candidate | None:
    """The candidate to measure: preferably one whose scores run through `part`, are trained, and are used most."""

    def rank(candidate: Candidate) -> tuple[Any, ...]:
        misses_part = part is not None and not runs_through(candidate.scores, part)
        is_trained = any(p.requires_grad for module in _modules_behind(candidate.scores) for p in module.parameters())
        uses = sum(other.scores is candidate.scores for other in observer.candidates)
        kind = candidate.criterion.kind
        return misses_part, not is_trained, kind is Criterion.REGRESSION, -uses, kind

    return min(observer.candidates, key=rank, default=None)


def _modules_behind(node: Node) -> list[nn.Module]:
    return [found.function.module for found in ancestors([node]) if isinstance(found.function, ModuleCall)]


def module_calls(node: Node) -> list[Node]:
    return [found for found in ancestors([node]) if isinstance(found.function, ModuleCall)]


def runs_through(node: Node, part: nn.Module) -> bool:
    """Whether a module behind `node` contains `part`, or lies in it."""
    return any(part in module.modules() or module in part.modules() for module in _modules_behind(node))


def network_output(observer: StepObserver, candidate: Candidate | None) -> Node:
    """The scores before any rows were selected from them, or else what the last module with weights returned."""
    output = observer.last_output if candidate is None else candidate.scores
    if output is None:
        raise CannotMeasureError(NO_MODULE_CALLED)
    while output.name in _AFTER_THE_NETWORK and not isinstance(output.function, ModuleCall) and output.operands:
        output = output.operands[0]
    return output


def _network_inputs(observer: StepObserver, output: Node) -> list[Node]:
    """The tensors made from the batch alone that go into operations with weights."""
    behind = ancestors([output])
    inputs = {
        operand: None
        for node in behind
        if node in observer.weighted
        for operand in node.operands
        if operand.kind is Kind.VARIABLE and operand not in observer.weighted
    }
    leaves = [node for node in behind if observer.batch in node.operands and node is not observer.size]
    # Two views of one image, say, are not two independent inputs.
    uses_size = observer.size in ancestors([output], given=inputs)
    return leaves if leaves and (uses_size or len(inputs) > len(leaves)) else list(inputs)


def observed_network(observer: StepObserver, output: Node) -> tuple[Network, list[Node], str]:
    """The step's computation from its first use of the weights to `output`, its inputs, and its name."""
    inputs = _network_inputs(observer, output)
    if not inputs:
        raise CannotMeasureError(NO_MODULE_CALLED)

    def function(*values: Tensor) -> Any:
        return replay([output], {**dict(zip(inputs, values, strict=True)), observer.size: example_count(values)})[0]

    inside = ancestors([output], given=[*inputs, observer.size])
    names = dict.fromkeys(f"`{node.name}`" for node in inside if node.name not in ("pick", "stored"))
    shown = list(names) if len(names) <= 6 else [*list(names)[:3], "...", *list(names)[-2:]]
    return Network(observer.root, function), inputs, " then ".join(shown)


def _reproduces(observer: StepObserver, nodes: list[Node], expected: list[Any], evaluating: Evaluating | None) -> bool:
    """Whether a replay gives the `expected` values. Modules really run only if `evaluating` is given."""
    if not observer.after_python_read.isdisjoint(ancestors(nodes)):
        return False
    given = {observer.batch: cloned(observer.original_batch)}
    try:
        with (evaluating or nullcontext)():
            actual = replay(nodes, given, None if evaluating else observer.recording)
    except (UserCodeError, CallMismatchError):
        return False
    return all(map(agree, tensors_in(expected), tensors_in(actual)))


def are_probabilities(observer: StepObserver, scores: Node, form: Form) -> bool:
    """Whether the scores are distributions. One score's values cannot tell, since small logits lie in [0, 1] too."""
    network = Network(observer.root, lambda given: replay([scores], {observer.batch: given})[0])
    values = network.outputs(batch := Arguments((observer.original_batch,), {}))[0]
    if form.class_axis is not None and values.ndim > 1 and values.shape[form.class_axis] > 1:
        totals = values.sum(form.class_axis)
        return bool((values >= 0).all()) and agree(torch.ones_like(totals), totals)
    graph = network.trace(batch)
    return bool((values >= 0).all()) and graph.without_final_activation().dropped_activation == "sigmoid"


def why_not_classes(candidate: Candidate | None) -> str | None:
    """The reason why the step is no classification, if there is one that no `batch_fn` could remove."""
    if candidate is not None and candidate.criterion.kind is Criterion.REGRESSION:
        return f"The step's loss is `{candidate.criterion.name}`: this is regression, which has no classes."
    return None


def _predictions(scores: Tensor, form: Form, count: int, probabilities: bool) -> Tensor:
    if form is Form.CLASSES:
        return class_logits(scores, count, are_probabilities=probabilities).argmax(1)
    return (scores > 0.5 * probabilities).long() if form.class_axis is None else scores.argmax(form.class_axis)


def _task(observer: StepObserver, candidate: Candidate | None, scores: Node, evaluating: Evaluating) -> Task | str:
    if candidate is None:
        return "The step calls no known classification loss or metric on the model's output."
    if (reason := why_not_classes(candidate)) is not None:
        return reason
    criterion, targets = candidate.criterion, candidate.targets
    if targets is None or targets.kind is not Kind.VARIABLE or targets in observer.weighted:
        return f"The targets of `{criterion.name}` do not come from the batch."
    ends, expected = [candidate.scores, targets], [criterion.scores, criterion.targets]
    if not _reproduces(observer, ends, expected, None):
        return "The step's preparation cannot be repeated: it uses mixup, noise, or Python values from the batch."
    if observer.recording.is_usable and not _reproduces(observer, ends, expected, evaluating):
        return "Running the model again on the same batch gives other scores: it is random or stateful in eval mode."
    values = criterion.scores
    if scores is not candidate.scores:
        with evaluating():
            values = replay([scores], {observer.batch: cloned(observer.original_batch)})[0]
    form = Form.of(values, criterion.targets, candidate.is_binary)
    probabilities = criterion.are_probabilities if scores is candidate.scores else None
    if probabilities is None:
        probabilities = are_probabilities(observer, scores, form)
    if candidate.decisions is not None and scores is candidate.scores:
        if form is Form.PIXELS and values.shape[:-1] == candidate.decisions.shape:
            form = Form.TOKENS if torch.equal(values.argmax(-1), candidate.decisions.long()) else form
        predictions = _predictions(values, form, candidate.decisions.numel(), probabilities)
        if not torch.equal(predictions.flatten(), candidate.decisions.flatten().long()):
            return "The step predicts classes by a threshold of its own. `output_fn=` can shift the scores to match it."
    found_in = f"`{criterion.name}`"
    losses = [other for other in observer.candidates if other.criterion.kind is Criterion.LOSS]
    if len({network_output(observer, other) for other in losses}) > 1:
        found_in += ", one of several losses on different scores (`submodule=` chooses another)"
    ignore_index = criterion.ignore_index
    if (masking := loss_mask(observer, criterion)) is not None:
        ignore_index = IGNORED if ignore_index is None else ignore_index
        targets = Node(masked_targets, (targets, *masking, ignore_index), name="masked")
        is_one_hot = form.class_axis is not None and values.numel() == criterion.targets.numel() > len(values)
        if is_one_hot or not _reproduces(observer, [masking[0], targets], [observer.values[masking[0]]], None):
            return f"The step masks `{criterion.name}` in a way that cannot be repeated on its labels."
        found_in += ", without the entries that the step masks"
    shapes = _fixed_shapes(observer, [scores, targets])
    return Task(scores, targets, probabilities, ignore_index, found_in, form, shapes)


def _fixed_shapes(observer: StepObserver, ends: list[Node]) -> tuple[tuple[int | None, ...], ...] | None:
    """The batch's shapes, with None for each size that no recorded number can stem from."""
    suspects = observer.after_size_read.intersection(ancestors(ends))
    numbers = [value for node in suspects for value in settings_in((node.args, node.kwargs))]
    if not numbers:
        return None
    count = example_count(observer.original_batch)
    return tuple(
        (count if count in numbers else None, *t.shape[1:])[: t.ndim] for t in tensors_in(observer.original_batch)
    )


def _require_logits(output_fn: Callable[[Any], Tensor], call: Node, recording: Recording) -> None:
    assert isinstance(call.function, ModuleCall)
    output = next(made.output for made in reversed(recording.calls) if made.module is call.function.module)
    try:
        require_tensor(replay([Node(output_fn, (call,), name="output_fn")], {call: cloned(output)})[0])
    except UserCodeError as error:
        raise ConfigurationError(
            f"`output_fn` failed on what `{call.name}` returned ({type(output).__name__}): {error.__cause__!r}"
        ) from error


def require_tensor(logits: Any) -> None:
    if not isinstance(logits, Tensor):
        raise ConfigurationError(f"`output_fn` must return one tensor of logits, got {type(logits).__name__}.")


def infer_call(
    observer: StepObserver, evaluating: Evaluating, part: nn.Module | None, output_fn: Callable[[Any], Tensor] | None
) -> ModelCall:
    """The call that the observed step made. Raises `CannotMeasureError` if it ran no model at all."""
    observer.raise_own_error()
    candidate = best_candidate(observer, part)
    output = network_output(observer, candidate)
    scores = output if candidate is None else candidate.scores
    if output_fn is not None:
        weighted_calls = [node for node in module_calls(output) if node in observer.weighted]
        if not weighted_calls:
            raise CannotMeasureError(NO_MODULE_CALLED)
        scores = output = Node(output_fn, (weighted_calls[-1],), name="output_fn")
        _require_logits(output_fn, weighted_calls[-1], observer.recording)
    network, inputs, description = observed_network(observer, output)
    example = Arguments(tuple(cloned(observer.values[node]) for node in inputs), {})
    # A module may have overwritten its input since, so the recording, not `example`, is what a replay has to match.
    calls = module_calls(output)[:1] or inputs
    repeatable = _reproduces(observer, calls, [] if calls is not inputs else [example], None)
    arguments = Node(lambda *values: Arguments(values, {}), tuple(inputs), name="arguments") if repeatable else None
    task = _task(observer, candidate, scores, evaluating)
    if isinstance(task, str) and why_not_classes(candidate) is None:
        task = f"{task} {batch_fn_advice(observer, description)}"
    return ModelCall(network, description, example, observer.batch, arguments, task, observer.original_batch)


def batch_fn_advice(observer: StepObserver, description: str = "the model") -> str:
    places = [
        "batch" + "".join(f"[{key!r}]" for key in n.args[1:])
        for n in observer.values
        if n.name == "pick" and observer.batch in n.operands
    ]
    inputs, targets = (places[0], places[-1]) if len(places) > 1 else ("batch[0]", "batch[1]")
    return (
        f"Pass a function that returns the inputs of {description} and the class labels, adapting "
        f"`batch_fn=lambda batch: ({inputs}, {targets})`."
    )
