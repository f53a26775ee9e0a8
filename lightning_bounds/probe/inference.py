"""From an observed step to a `ModelCall`: propose one, and accept only what reproduces the observation."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor, nn

from lightning_bounds.errors import CannotMeasureError, ConfigurationError
from lightning_bounds.graph.capture import Network
from lightning_bounds.graph.closeness import agree
from lightning_bounds.graph.inputs import Arguments, cloned, tensors_in
from lightning_bounds.graph.nodes import Kind, Node, ancestors, evaluate
from lightning_bounds.probe.call import ModelCall, Task, replay
from lightning_bounds.probe.evidence import Evidence, Witness
from lightning_bounds.probe.observer import CONVERSIONS, ModuleCall, StepObserver
from lightning_bounds.probe.recording import Recording

Evaluating = Callable[[], AbstractContextManager[Any]]

_AFTER_THE_NETWORK = (CONVERSIONS - {"pick"}) | {"__getitem__", "index_select"}
UNSEEN = "The step was not seen to call any module on its batch"


def best_evidence(observer: StepObserver, part: nn.Module | None = None) -> Evidence | None:
    """The first of the most telling sightings; one that runs through `part` if there is such."""

    def misses_part(evidence: Evidence) -> bool:
        return part is not None and not runs_through(evidence.scores, part)

    return min(observer.evidence, key=lambda found: (misses_part(found), found.sighting.witness), default=None)


def module_calls(node: Node) -> list[Node]:
    return [found for found in ancestors([node]) if isinstance(found.function, ModuleCall)]


def runs_through(node: Node, part: nn.Module) -> bool:
    """Whether a module behind `node` contains `part`, or lies in it."""
    called = [found.function.module for found in ancestors([node]) if isinstance(found.function, ModuleCall)]
    return any(part in module.modules() or module in part.modules() for module in called)


def network_output(observer: StepObserver, evidence: Evidence | None) -> Node:
    """The scores before any rows were selected from them, or else what the last module with weights returned."""
    if observer.error is not None:
        raise CannotMeasureError(f"The step could not be followed ({observer.error!r})")
    output = observer.last_output if evidence is None else evidence.scores
    if output is None:
        raise CannotMeasureError(UNSEEN)
    while output.name in _AFTER_THE_NETWORK and not isinstance(output.function, ModuleCall) and output.operands:
        output = output.operands[0]
    return output


def _network_inputs(observer: StepObserver, output: Node) -> list[Node]:
    """Where the batch first meets the weights."""
    behind = ancestors([output])
    inputs = {
        operand: None
        for node in behind
        if node in observer.weighted
        for operand in node.operands
        if operand.kind is Kind.VARIABLE and operand not in observer.weighted
    }
    leaves = [node for node in behind if observer.batch in node.operands]
    # Two views of one image, say, are not two independent inputs.
    return leaves if len(inputs) > len(leaves) > 0 else list(inputs)


def observed_network(observer: StepObserver, output: Node) -> tuple[Network, list[Node], str]:
    """The step's computation from its first use of the weights to `output`, its inputs, and its name."""
    inputs = _network_inputs(observer, output)
    if not inputs:
        raise CannotMeasureError(UNSEEN)

    def function(*values: Tensor) -> Any:
        return evaluate([output], dict(zip(inputs, values, strict=True)))[0]

    inside = ancestors([output], given=inputs)
    names = dict.fromkeys(f"`{node.name}`" for node in inside if node.name not in ("pick", "stored"))
    shown = list(names) if len(names) <= 6 else [*list(names)[:3], "...", *list(names)[-2:]]
    return Network(observer.root, function), inputs, " then ".join(shown)


def _reproduces(observer: StepObserver, nodes: list[Node], expected: list[Any], evaluating: Evaluating | None) -> bool:
    """Replay from the batch as it arrived: on the modules' recorded outputs, or for real inside `evaluating`."""
    if not observer.after_python_read.isdisjoint(ancestors(nodes)):
        return False
    given = {observer.batch: cloned(observer.original_batch)}
    try:
        if evaluating is None:
            actual = replay(nodes, given, observer.recording)
        else:
            with evaluating():
                actual = evaluate(nodes, given)
    except Exception:
        return False
    return all(map(agree, tensors_in(expected), tensors_in(actual)))


def are_probabilities(root: nn.Module, scores: Node, batch_node: Node, batch: Any) -> bool:
    """Whether the scores end in a softmax or a sigmoid. Their values cannot tell: small logits lie in [0, 1] too."""
    network = Network(root, lambda given: evaluate([scores], {batch_node: given})[0])
    graph = network.trace(Arguments((batch,), {}))
    took_log = any(node.name == "aten.log" for node in graph.nodes[-3:])
    return graph.without_final_activation().dropped_activation in ("softmax", "sigmoid") and not took_log


def why_not_classes(evidence: Evidence | None) -> str | None:
    """What rules out a class gap, whatever `batch_fn` may say."""
    if evidence is None:
        return None
    sighting = evidence.sighting
    if sighting.witness is Witness.REGRESSION:
        return f"The step's loss is `{sighting.name}`: this is regression, which has no classes."
    if sighting.is_binary and sighting.scores.shape[1:].numel() > 1:
        return f"`{sighting.name}` scores several labels or pixels per example, which have no class error."
    return None


def _task(observer: StepObserver, evidence: Evidence | None, scores: Node, evaluating: Evaluating) -> Task | str:
    if evidence is None:
        return "The step calls no known classification loss or metric on the model's output."
    if (reason := why_not_classes(evidence)) is not None:
        return reason
    sighting, targets = evidence.sighting, evidence.targets
    if targets is None or targets.kind is not Kind.VARIABLE or targets in observer.weighted:
        return f"The targets of `{sighting.name}` do not come from the batch."
    ends, expected = [evidence.scores, targets], [sighting.scores, sighting.targets]
    if not _reproduces(observer, ends, expected, None):
        return "The step prepares its inputs or targets in a way that cannot be repeated (mixup, noise or NumPy)."
    if observer.recording.is_usable and not _reproduces(observer, ends, expected, evaluating):
        return "Running the model again on the same batch gives other scores: it is random or stateful in eval mode."
    probabilities = sighting.are_probabilities if scores is evidence.scores else None
    if probabilities is None:
        probabilities = are_probabilities(observer.root, scores, observer.batch, observer.original_batch)
    return Task(scores, targets, probabilities, sighting.ignore_index, f"`{sighting.name}`")


def _require_logits(output_fn: Callable[[Any], Tensor], call: Node, recording: Recording) -> None:
    assert isinstance(call.function, ModuleCall)
    output = next(made.output for made in reversed(recording.calls) if made.module is call.function.module)
    try:
        logits = output_fn(cloned(output))
    except Exception as error:
        raise ConfigurationError(
            f"`output_fn` failed on what `{call.name}` returned ({type(output).__name__}): {error!r}"
        ) from error
    if not isinstance(logits, Tensor):
        raise ConfigurationError(f"`output_fn` must return one tensor of logits, got {type(logits).__name__}.")


def infer_call(
    observer: StepObserver, evaluating: Evaluating, part: nn.Module | None, output_fn: Callable[[Any], Tensor] | None
) -> ModelCall:
    """The call that the observed step made. Raises `CannotMeasureError` if it ran no model at all."""
    evidence = best_evidence(observer, part)
    output = network_output(observer, evidence)
    scores = output if evidence is None else evidence.scores
    if output_fn is not None:
        weighted_calls = [node for node in module_calls(output) if node in observer.weighted]
        if not weighted_calls:
            raise CannotMeasureError(UNSEEN)
        scores = output = Node(output_fn, (weighted_calls[-1],), name="output_fn")
        _require_logits(output_fn, weighted_calls[-1], observer.recording)
    network, inputs, description = observed_network(observer, output)
    example = Arguments(tuple(cloned(observer.values[node]) for node in inputs), {})
    # A module may have overwritten its input since, so the recording, not `example`, is what a replay has to match.
    calls = module_calls(output)[:1] or inputs
    repeatable = _reproduces(observer, calls, [] if calls is not inputs else [example], None)
    arguments = Node(lambda *values: Arguments(values, {}), tuple(inputs), name="arguments") if repeatable else None
    task = _task(observer, evidence, scores, evaluating)
    if isinstance(task, str) and why_not_classes(evidence) is None:
        task = f"{task} {batch_fn_advice(observer, description)}"
    return ModelCall(network, description, example, observer.batch, arguments, task, observer.original_batch)


def batch_fn_advice(observer: StepObserver, description: str = "the model") -> str:
    places = [
        "batch" + "".join(f"[{key!r}]" for key in n.args[1:]) for n in observer.values if observer.batch in n.operands
    ]
    inputs, targets = (places[0], places[-1]) if len(places) > 1 else ("batch[0]", "batch[1]")
    return (
        f"Pass a function that returns the inputs of {description} and the class labels, adapting "
        f"`batch_fn=lambda batch: ({inputs}, {targets})`."
    )
