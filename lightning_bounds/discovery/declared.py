"""The `ModelCall` that the user declared with `batch_fn`, `output_fn` or `submodule`."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torch import Tensor, nn

from lightning_bounds.discovery import network
from lightning_bounds.discovery.call import ModelCall, Task, replay
from lightning_bounds.discovery.decisions import with_decision_rule
from lightning_bounds.discovery.observer import ModuleCall, StepObserver
from lightning_bounds.discovery.recording import Evaluating
from lightning_bounds.discovery.task import are_probabilities, why_not_classes
from lightning_bounds.errors import CannotMeasureError, ConfigurationError, UserCodeError, users_code
from lightning_bounds.graph.capture import Network
from lightning_bounds.graph.inputs import Arguments, cloned, placed_tensors, tensor_at
from lightning_bounds.graph.nodes import Node, module_paths
from lightning_bounds.targets.outcomes import Form

BatchFn = Callable[[Any], tuple[Any, Any]]
OutputFn = Callable[[Any], Tensor]


def _only_logits(output: Any) -> Tensor:
    """A model's output if it is a tensor; else its `logits`, or its only floating-point tensor that is not a loss."""
    tensors = {place: t for place, t in placed_tensors(output) if t.is_floating_point() and (t.ndim or not place)}
    if ("logits",) in tensors or len(tensors) == 1:
        return tensors.get(("logits",), next(iter(tensors.values())))
    raise ConfigurationError(
        f"The model returns {len(tensors)} floating-point tensors in a {type(output).__name__}. Say which holds the "
        "logits, as in `output_fn=lambda output: output[0]`."
    )


def _pair(batch_fn: BatchFn, batch: Any) -> tuple[Arguments, Any]:
    result = batch_fn(batch)
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise ConfigurationError(f"`batch_fn` must return (inputs, targets), got {type(result).__name__}.")
    return Arguments.of(result[0]), result[1]


def _default_model(root: nn.Module, has_forward: bool) -> nn.Module:
    children = [child for child in root.children() if next(child.parameters(), None) is not None]
    if has_forward or len(children) == 1:
        return root if has_forward else children[0]
    raise ConfigurationError(
        f"{type(root).__name__} defines no `forward`, and its step was not seen to call one module. Name the module "
        "that takes the inputs from `batch_fn` with `submodule=`."
    )


def _declared_model(observer: StepObserver, part: nn.Module | None, has_forward: bool) -> tuple[Any, Any, str]:
    """What takes `batch_fn`'s inputs (a module, if it is one), how to get logits from its output, and its name."""
    paths = module_paths(observer.root)
    candidate = network.best_candidate(observer.candidates)
    output = observer.last_output if candidate is None else network.before_selections(candidate.scores)[-1]
    if part is None and output is not None:
        with suppress(CannotMeasureError):
            calls = [node for node in network.module_calls(output) if node in observer.weighted]
            if len(calls) != 1 or not isinstance(calls[0].function, ModuleCall):
                chained, _, description = network.observed_network(observer, output)
                return chained.function, _only_logits, description
            is_picked = output.name == "pick" and output.operands[0] is calls[0]
            place = output.args[1:] if is_picked else None
            return calls[0].function.module, _picker(place), f"`{calls[0].name}`"
    model = _default_model(observer.root, has_forward) if part is None else part
    return model, _only_logits, f"`{paths[model] or 'forward'}`"


def _picker(place: tuple[Any, ...] | None) -> OutputFn:
    # Without labels among its inputs, a model that returned (loss, logits) returns the logits alone.
    def pick(output: Any) -> Tensor:
        with suppress(ConfigurationError):
            return _only_logits(output)
        return _only_logits(output if place is None else tensor_at(output, *place))

    return pick


def require_tensor(logits: Any) -> None:
    if not isinstance(logits, Tensor):
        raise ConfigurationError(f"`output_fn` must return one tensor of logits, got {type(logits).__name__}.")


def users_network(root: nn.Module, model: Callable[..., Any], output_fn: OutputFn | None, name: str) -> Network:
    """`model`, then `output_fn`, as a network whose exceptions are the user's."""
    to_logits = output_fn or (lambda output: output)
    return Network(root, users_code(name)(lambda *args, **kwargs: to_logits(model(*args, **kwargs))))


def declared_call(
    observer: StepObserver,
    evaluating: Evaluating,
    part: nn.Module | None,
    batch_fn: BatchFn,
    output_fn: OutputFn | None,
    has_forward: bool,
) -> ModelCall:
    """The model applied to the inputs that `batch_fn` returns. Raises `ConfigurationError` if that does not run."""
    observer.raise_own_error()
    model, default_output_fn, description = _declared_model(observer, part, has_forward)
    to_logits = output_fn or default_output_fn
    pair = Node(_pair, (batch_fn, observer.batch), name="batch_fn")
    inputs, targets = Node(tensor_at, (pair, 0)), Node(tensor_at, (pair, 1))
    run = ModuleCall(model) if isinstance(model, nn.Module) else lambda arguments: arguments.passed_to(model)
    scores = Node(to_logits, (Node(run, (inputs,), name=description.strip("`")),), name="output_fn")
    given = {observer.batch: cloned(observer.original_batch)}
    try:
        with evaluating():
            example, labels = cloned(replay([inputs, targets], given))
            logits = replay([scores], {inputs: cloned(example)})[0]
    except UserCodeError as error:
        raise ConfigurationError(
            f"`batch_fn`, then {description}, then `output_fn` failed on the first batch: {error}. `batch_fn` must "
            f"return (inputs, targets), with the inputs as {description} takes them."
        ) from error
    require_tensor(logits)
    candidate = network.best_candidate(observer.candidates, part)
    task: Task | str | None = why_not_classes(observer, candidate)
    if not isinstance(labels, Tensor):
        task = f"`batch_fn` returned {type(labels).__name__} as targets, not a tensor of class labels."
    if task is None:
        form = Form.of(logits, labels, candidate.is_binary if candidate else None)
        probabilities = are_probabilities(observer, scores, form)
        ignore_index = candidate.criterion.ignore_index if candidate else None
        task = Task(scores, targets, probabilities, ignore_index, "`batch_fn`", form)
        if form is Form.PIXELS and logits.shape[:-1] == labels.shape:
            task = (
                f"With scores of shape {tuple(logits.shape)}, the classes could be the second or the last dimension. "
                "Crop one of them in `batch_fn=` and `output_fn=`, or leave both out."
            )
        elif output_fn is None:
            task = with_decision_rule(observer, task, logits)
    declared = users_network(observer.root, model, to_logits, description)
    return ModelCall(
        declared, description, example, observer.batch, inputs, task, observer.original_batch, is_inferred=False
    )
