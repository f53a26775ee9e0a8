"""The capture that outlives a measurement, with what was derived from it. Each measurement verifies it first."""

from collections.abc import Callable
from typing import Any, TypeVar

from lightning_bounds.graph.capture import Graph, Network
from lightning_bounds.graph.fidelity import flow_if_unchanged
from lightning_bounds.graph.inputs import Arguments, example_count
from lightning_bounds.graph.nodes import Kind, module_paths
from lightning_bounds.graph.staleness import call_signature
from lightning_bounds.paths.captured import CapturedPaths
from lightning_bounds.program.lowering import needs_users_rule

T = TypeVar("T")


def _surroundings(network: Network, example: Arguments) -> Any:
    """What a capture depends on beside the model's own computation: the form of an example, and the modules' names."""
    modules = module_paths(network.root)
    return call_signature(example), modules, list(map(type, modules))


class KeptCapture:
    """Nothing is kept of a capture that depends on values, through a branch, a literal, a mask or a user's rule."""

    def __init__(self) -> None:
        self._graph: Graph | None = None
        self._paths: CapturedPaths | None = None
        self._surroundings: Any = None
        self._derived: dict[Any, Any] = {}

    def capture(self, network: Network, example: Arguments) -> Graph:
        """The kept graph if the model is shown to compute it still, and otherwise a fresh one."""
        graph, paths, before = self._graph, self._paths, self._surroundings
        self._surroundings = _surroundings(network, example)
        if graph and paths and before == self._surroundings and flow_if_unchanged(network, graph) == paths.flow:
            for own in (graph, paths.graph):
                own.exchange_batch(example)  # The earlier one would stay on the device for this alone.
            return graph
        self._graph, self._paths, self._derived = None, None, {}
        return network.capture(example)

    def paths(self, network: Network, graph: Graph) -> CapturedPaths:
        """The checked program of a result of `capture`."""
        if graph is self._graph and self._paths is not None:
            return self._paths
        paths = CapturedPaths(network, graph, to_logits=True)
        if paths.flow is not None and not (graph.depends_on_values or graph.masks or needs_users_rule(graph)):
            self._graph, self._paths = graph, paths
        return paths

    def derived(self, function: Callable[[Graph], T], graph: Graph) -> T:
        """`function(graph)`, for a function that reads no values but those of integer constants, such as indices."""
        if graph is not self._graph:
            return function(graph)
        if function in self._derived:
            return self._derived[function]  # type: ignore[no-any-return]
        result = function(graph)
        if all(node.is_float or node.dtype is None for node in graph.nodes if node.kind is Kind.CONSTANT):
            self._derived[function] = result
        return result

    def trace(self, single: CapturedPaths, inputs: Arguments, trace: Callable[[Arguments], Graph]) -> Graph:
        """`trace(inputs)`, for examples like the one that `single` was captured on."""
        if single is not self._paths or call_signature(inputs) != self._surroundings[0]:
            return trace(inputs)
        if (graph := self._derived.get(count := example_count(inputs))) is None:
            graph = trace(inputs)
            if graph.depends_on_values or graph.stored.keys() != single.graph.stored.keys():
                return graph
        self._derived[count] = graph.on(inputs)
        return self._derived[count]  # type: ignore[no-any-return]
