"""The `ModelCall` that the user declared with `batch_fn`, `output_fn` or `submodule`."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from lightning_bounds.discovery import inference
from lightning_bounds.discovery.call import ModelCall, Task, replay
from lightning_bounds.discovery.observer import ModuleCall, StepObserver
from lightning_bounds.discovery.recording import Recording, hooked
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
    if part is None:
        with suppress(CannotMeasureError):
            output = inference.network_output(observer, inference.best_candidate(observer))
            calls = [node for node in inference.module_calls(output) if node in observer.weighted]
            if len(calls) != 1 or not isinstance(calls[0].function, ModuleCall):
                network, _, description = inference.observed_network(observer, output)
                return network.function, _only_logits, description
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


def _network(root: nn.Module, model: Callable[..., Any], to_logits: OutputFn, name: str) -> Network:
    return Network(root, users_code(name)(lambda *args, **kwargs: to_logits(model(*args, **kwargs))))


def declared_call(
    observer: StepObserver,
    evaluating: inference.Evaluating,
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
    inference.require_tensor(logits)
    candidate = inference.best_candidate(observer, part)
    task: Task | str | None = inference.why_not_classes(candidate)
    if not isinstance(labels, Tensor):
        task = f"`batch_fn` returned {type(labels).__name__} as targets, not a tensor of class labels."
    if task is None:
        form = Form.of(logits, labels, candidate.is_binary if candidate else None)
        probabilities = inference.are_probabilities(observer, scores, form)
        ignore_index = candidate.criterion.ignore_index if candidate else None
        task = Task(scores, targets, probabilities, ignore_index, "`batch_fn`", form)
        if form is Form.PIXELS and logits.shape[:-1] == labels.shape:
            task = (
                f"With scores of shape {tuple(logits.shape)}, the classes could be the second or the last dimension. "
                "Crop one of them in `batch_fn=` and `output_fn=`, or leave both out."
            )
    network = _network(observer.root, model, to_logits, description)
    return ModelCall(
        network, description, example, observer.batch, inputs, task, observer.original_batch, is_inferred=False
    )


def narrowed_to(call: ModelCall, part: nn.Module, observer: StepObserver, output_fn: OutputFn | None) -> ModelCall:
    """The call with `part` as its network, on the inputs that the model gives it. The scores stay the model's."""
    root, name = observer.root, f"`{module_paths(observer.root)[part]}`"
    if call.description == name:
        return call

    def reaching_part(arguments: Arguments) -> Arguments:
        recording = Recording()
        with hooked(root, [part], recording.before, recording.after):
            arguments.passed_to(call.network.function)
        return recording.calls[0].arguments if recording.calls else arguments

    is_used = isinstance(call.task, Task) and inference.runs_through(call.task.scores, part)
    task = call.task
    if isinstance(task, Task) and not is_used:
        task = f"The step's scores do not come from {name}. {inference.batch_fn_advice(observer, name)}"
    # A module that the step does not run, such as an averaged copy, takes the same inputs as the one that it does.
    example = observer.part_arguments or call.example
    follows_batch = call.inputs is not None and (is_used or observer.part_arguments is None)
    inputs = Node(reaching_part, (call.inputs,), name="arguments") if follows_batch else None
    network = _network(root, part, output_fn if output_fn and not is_used else lambda output: output, name)
    return replace(
        call, network=network, description=name, example=example, inputs=inputs, task=task, has_fixed_inputs=False
    )
