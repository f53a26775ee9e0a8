"""Recurrent state that a step leaves on its modules for the next one, as in truncated backpropagation."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from lightning_bounds.discovery.attributes import Attribute
from lightning_bounds.discovery.observer import StepObserver
from lightning_bounds.errors import UserCodeError
from lightning_bounds.graph.capture import Network
from lightning_bounds.graph.closeness import agree
from lightning_bounds.graph.inputs import Arguments, cloned, example_count, tensors_in
from lightning_bounds.isolation.patches import assigned


@contextmanager
def _holding(state: dict[Attribute, Any]) -> Iterator[None]:
    with ExitStack() as stack:
        for (module, name), value in state.items():
            stack.enter_context(assigned(module, name, value))
        yield


def _taking_state(network: Network, attributes: list[Attribute]) -> Network:
    def function(*args: Any) -> Any:
        with _holding(dict(zip(attributes, args[-1], strict=True))):
            return network.function(*args[:-1])

    return Network(network.root, function)


def with_carried_state(
    observer: StepObserver, network: Network, example: Arguments
) -> tuple[Network, Arguments] | None:
    """If the network's output depends on what the last step left behind: the network with that as a last input.

    State has one entry per example, which tells it from a cache or a running mean.
    """
    count = example_count(example)
    changed = {
        attribute: values
        for attribute, values in observer.reassigned.items()
        if any(tensor.is_floating_point() and count in tensor.shape[:2] for tensor in tensors_in(values[1]))
    }
    if not changed:
        return None
    stateful = _taking_state(network, list(changed))
    before, after = (Arguments((*example.args, cloned(state)), {}) for state in zip(*changed.values(), strict=True))
    try:
        is_read = not all(map(agree, stateful.outputs(before), stateful.outputs(after)))
    except UserCodeError:
        return None
    if is_read and all(map(agree, stateful.outputs(after), stateful.outputs(after))):
        return stateful, after
    return None
