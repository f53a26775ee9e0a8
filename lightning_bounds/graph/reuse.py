"""Keeps what was derived from a capture, for later captures that prove to be the same computation.

Everything is kept under the `fingerprint` of a fresh capture, and in a form that refers to no module and no tensor of
the model's. So nothing can be stale, and nothing holds a device's memory.
"""

from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

from torch import Tensor

from lightning_bounds import torch_access
from lightning_bounds.graph.adjacency import Pair, find_layers, find_pairs
from lightning_bounds.graph.capture import Graph
from lightning_bounds.graph.inputs import Arguments, example_count
from lightning_bounds.graph.nodes import Kind, ModuleTensor, Node, rewired, unbound
from lightning_bounds.graph.staleness import call_signature

_NO_INPUTS = Arguments((), {})


def fingerprint(graph: Graph) -> Hashable | None:
    """Equal for two graphs only if they apply the same operators and settings to tensors of the same names and shapes.

    None if the graph also depends on values: those of a literal tensor, or those that Python read.
    """
    if not _has_no_values(graph):
        return None
    positions = {node: position for position, node in enumerate(graph.nodes)}

    def described(argument: Any) -> Hashable:
        if isinstance(argument, Node):
            return positions[argument]
        # The text tells 1 from 1.0 and True, and 0.0 from -0.0.
        return tuple(map(described, argument)) if isinstance(argument, list | tuple) else repr(argument)

    def line(node: Node) -> Hashable:
        function = node.function
        if isinstance(function, ModuleTensor):
            return (
                function.path,
                function.attribute in torch_access.parameter_table(function.owner),
                node.shape,
                node.dtype,
            )
        return function, described(node.args), described([*node.kwargs.items()]), node.module, node.shape, node.dtype

    ends = tuple(map(positions.get, graph.inputs)), described(graph.outputs)
    return graph.device, graph.dropped_activation, ends, tuple(map(line, graph.nodes))


def _has_no_values(graph: Graph) -> bool:
    has_literals = any(node.name in ("literal", "overlay") for node in graph.nodes)
    return not (has_literals or graph.branches or graph.escapes or graph.assumptions)


def _reading(
    graph: Graph, functions: dict[Node, Callable[..., Any]], inputs: Arguments
) -> tuple[Graph, dict[Node, Node]]:
    """A copy of the graph on other inputs, with other functions at some nodes, and each copied node's copy."""
    copies = rewired(graph.outputs, {node: replace(node, function=function) for node, function in functions.items()})
    order = {copies.get(node, node): position for position, node in enumerate(graph.nodes)}
    outputs = tuple(copies.get(node, node) for node in graph.outputs)
    return replace(graph, outputs=outputs, order=order, example=inputs, batch=inputs, calls=None), copies


class KeptDerivations:
    """The layer pairs and the graphs of larger batches that belong to the latest captures."""

    def __init__(self) -> None:
        self._pairs: dict[Hashable, list[tuple[int, int, Tensor]]] = {}
        self._traced_for: Any = None
        # By the number of examples: a graph whose stored tensors are unbound, and their nodes by name.
        self._traces: dict[int, tuple[Graph, dict[str, Node]]] = {}

    def pairs(self, graph: Graph) -> list[Pair]:
        """`find_pairs(graph)`."""
        has_indices = any(node.kind is Kind.CONSTANT and not node.is_float for node in graph.nodes)
        if has_indices or (key := fingerprint(graph)) is None:  # The values of indices decide which units meet.
            return find_pairs(graph)
        layers = find_layers(graph)
        if (kept := self._pairs.get(key)) is None:
            places = {layer: place for place, layer in enumerate(layers)}
            kept = [(places[pair.first], places[pair.second], pair.units) for pair in find_pairs(graph)]
            self._pairs = {key: kept}
        return [Pair(layers[first], layers[second], units) for first, second, units in kept]

    def trace(self, checked: Graph, inputs: Arguments, trace: Callable[[Arguments], Graph]) -> Graph:
        """`trace(inputs)`, for a model that has just been shown to do to each example what the graph `checked` does."""
        signature, count = call_signature(inputs), example_count(inputs)
        key = fingerprint(checked) if signature == call_signature(checked.example) else None
        if key is None or self._traced_for != (key, signature):
            self._traced_for, self._traces = (key, signature), {}
        if count in self._traces:
            graph, stored = self._traces[count]
            return _reading(graph, {node: checked.stored[name].function for name, node in stored.items()}, inputs)[0]
        graph = trace(inputs)
        readers = [node for node in graph.nodes if isinstance(node.function, ModuleTensor)]
        is_alike = len(readers) == len(graph.stored) and graph.stored.keys() == checked.stored.keys()
        if key is not None and is_alike and _has_no_values(graph):
            bare, copies = _reading(graph, dict.fromkeys(readers, unbound), _NO_INPUTS)
            self._traces[count] = bare, {name: copies[node] for name, node in graph.stored.items()}
        return graph
