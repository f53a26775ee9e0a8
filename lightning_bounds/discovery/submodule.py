"""Narrows a `ModelCall` to the `submodule` that the user chose, on the inputs that the model gives it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from lightning_bounds.discovery.advice import batch_fn_advice
from lightning_bounds.discovery.call import ModelCall, Task
from lightning_bounds.discovery.declared import OutputFn, users_network
from lightning_bounds.discovery.network import runs_through
from lightning_bounds.discovery.observer import StepObserver
from lightning_bounds.discovery.recording import Recording, hooked
from lightning_bounds.errors import CannotMeasureError, UserCodeError
from lightning_bounds.graph.capture import Network
from lightning_bounds.graph.closeness import agree
from lightning_bounds.graph.inputs import Arguments, cloned, tensors_in
from lightning_bounds.graph.nodes import Node, module_paths
from lightning_bounds.isolation.model import untouched


def _calls_of(call: ModelCall, modules: list[nn.Module], arguments: Arguments) -> Recording:
    recording = Recording()
    with hooked(call.network.root, modules, recording.before, recording.after):
        arguments.passed_to(call.network.function)
    return recording


def _reaching(call: ModelCall, entry: nn.Module, arguments: Arguments) -> Arguments:
    """What `entry` is given when the network is given `arguments`."""
    if not (calls := _calls_of(call, [entry], arguments).calls):
        raise CannotMeasureError("The model does not run the `submodule` on every batch.")
    return calls[0].arguments


def _shapes(*modules: nn.Module) -> list[Any]:
    return [weight.shape for module in modules for weight in module.parameters()]


def _in_turn(call: ModelCall, part: nn.Module) -> tuple[nn.Module, Callable[..., Any], Arguments] | None:
    """The first child, all as one function, and its inputs, if the model runs a container's children one by one."""
    if not isinstance(part, nn.Sequential | nn.ModuleList) or not (children := list(part)):
        return None
    function = nn.Sequential(*children)
    with untouched(call.network.root):
        calls = _calls_of(call, list(dict.fromkeys(children)), cloned(call.example)).calls[: len(children)]
        if [made.module for made in calls] != children:
            return None
        try:
            output = cloned(calls[0].arguments).passed_to(users_network(part, function, None, "").function)
        except UserCodeError:
            return None
    # A loop may add residuals or activations between the children, and then the container is not what runs.
    is_same = all(map(agree, tensors_in(calls[-1].output), tensors_in(output)))
    return (children[0], function.forward, calls[0].arguments) if is_same else None


def network_of_part(call: ModelCall, part: nn.Module) -> tuple[Network, Arguments] | None:
    """What `narrowed_to` would measure for a part that the network runs, and its inputs. None for any other part."""
    root = call.network.root
    with untouched(root):
        calls = _calls_of(call, [part], cloned(call.example)).calls
    if calls:
        return users_network(root, part, None, "The part"), calls[0].arguments
    in_turn = _in_turn(call, part)
    return in_turn and (users_network(root, in_turn[1], None, "The part"), in_turn[2])


def _like_its_twin(call: ModelCall, part: nn.Module) -> tuple[nn.Module | None, Arguments] | None:
    """The module that an unused `part`, such as an averaged copy, stands in for, and that module's inputs."""
    if not (shapes := _shapes(part)):
        return None
    if shapes == _shapes(*call.modules) and call.network.root not in call.modules:
        return None, call.example
    types = {type(module) for module in part.modules()}
    twins = [module for module in call.network.root.modules() if type(module) in types and _shapes(module) == shapes]
    with untouched(call.network.root):
        calls = _calls_of(call, twins, cloned(call.example)).calls
    return (calls[0].module, calls[0].arguments) if calls else None


def _never_called(observer: StepObserver, call: ModelCall, part: nn.Module) -> CannotMeasureError:
    paths = module_paths(observer.root)
    with untouched(observer.root):
        calls = _calls_of(call, [module for module in part.modules() if _shapes(module)], cloned(call.example)).calls
    names = ", ".join(dict.fromkeys(f"`{paths[made.module]}`" for made in calls[:3]))
    advice = f"Choose one of its parts that does run: {names}." if calls else "Give them with `batch_fn=`."
    return CannotMeasureError(f"The step never calls `{paths[part]}` as a whole, so its inputs are unknown. {advice}")


def narrowed_to(call: ModelCall, part: nn.Module, observer: StepObserver, output_fn: OutputFn | None) -> ModelCall:
    """The call with `part` as its network, on the inputs that the model gives it. The scores stay the model's."""
    root, name = observer.root, f"`{module_paths(observer.root)[part]}`"
    if call.description == name:
        return call
    is_used = isinstance(call.task, Task) and runs_through(call.task.scores, part)
    entry: nn.Module | None = part
    function: Callable[..., Any] = part
    if (example := observer.part_arguments) is not None:
        # Only a module's call, not one of its `forward`, shows up again when the network is replayed.
        follows_batch = is_used and observer.is_part_called
    elif in_turn := _in_turn(call, part):
        (entry, function, example), follows_batch = in_turn, True
    elif twin := _like_its_twin(call, part):
        (entry, example), follows_batch, is_used = twin, True, False
    else:
        raise _never_called(observer, call, part)
    inputs = call.inputs if follows_batch else None
    if inputs is not None and entry is not None:
        inputs = Node(partial(_reaching, call, entry), (inputs,), name="arguments")
    task = call.task
    if isinstance(task, Task) and not is_used:
        advice = batch_fn_advice(observer, partial(untouched, root), task.scores, part)
        task = f"The step's scores do not come from {name}.{advice}"
    network = users_network(root, function, None if is_used else output_fn, name)
    return replace(
        call, network=network, description=name, example=example, inputs=inputs, task=task, has_fixed_inputs=False
    )
