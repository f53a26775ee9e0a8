"""The operations between a step's last weights and its loss, and how to run them on made-up values."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from lightning_bounds.discovery.observer import StepObserver
from lightning_bounds.discovery.recording import Evaluating
from lightning_bounds.errors import users_code
from lightning_bounds.graph.inputs import host_copy, map_leaves
from lightning_bounds.graph.nodes import Node, ancestors, evaluate
from lightning_bounds.isolation.model import full_precision

_HOST = torch.device("cpu")


def chain_behind(observer: StepObserver, node: Node) -> list[Node]:
    """`node`, and each earlier tensor through which all its dependence on the weights passes, up to the last ones."""
    order = {found: position for position, found in enumerate(ancestors([node]))}
    chain, front = [], {node}
    while front:
        latest = max(front, key=order.__getitem__)
        front.remove(latest)
        if not front and latest in observer.values and observer.values[latest].is_floating_point():
            chain.append(latest)
        if observer.applies_weights(latest):
            break
        front |= observer.weighted.intersection(latest.operands)
    return chain


def random_like(tensor: Tensor) -> Tensor:
    """Standard normal values on the CPU, the same at each call."""
    return torch.randn(tensor.shape, generator=torch.Generator().manual_seed(0), device=_HOST).to(_host_type(tensor))


def _host_type(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32) if tensor.is_floating_point() else tensor.dtype


def on_host(tree: Any) -> Any:
    """Copies on the CPU, in at least single precision."""
    return map_leaves(lambda tensor: tensor.to(_host_type(tensor)), host_copy(tree))


@contextmanager
def experimenting(evaluating: Evaluating) -> Iterator[None]:
    """The conditions under which a `Tail` runs."""
    with evaluating(), full_precision():
        yield


def _run_on_host(node: Node, value_of: Callable[[Node], Any]) -> Any:
    args, kwargs = map_leaves(lambda _: _HOST, map_leaves(value_of, (node.args, node.kwargs), Node), torch.device)
    with users_code(f"`{node.name}`"):
        return map_leaves(Tensor.cpu, node.function(*args, **kwargs))


class Tail:
    """`end` as a function of the `free` nodes, with everything else held at its observed value.

    It runs on the CPU: on an accelerator, a made-up value outside an operation's domain can end the whole process.
    """

    def __init__(self, observer: StepObserver, end: Node, free: Iterable[Node]) -> None:
        self._observer, self._end = observer, end
        moving = set(free)
        self.steps: list[Node] = []
        for node in ancestors([end], given=moving):
            if node not in observer.numbers.values and not moving.isdisjoint(node.operands):
                moving.add(node)
                self.steps.append(node)
        self.fixed = list(dict.fromkeys(op for node in self.steps for op in node.operands if op not in moving))

    def run(self, given: dict[Node, Tensor], outputs: list[Node] | None = None) -> list[Any]:
        """The values of `outputs`, by default of `end`. Raises `UserCodeError` if an operation rejects the values."""
        fixed = {node: on_host(self._observer.value_of(node)) for node in self.fixed}
        return evaluate(outputs or [self._end], {**fixed, **given}, _run_on_host)
