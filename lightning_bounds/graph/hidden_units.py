"""Finds the layers that can be made narrower on their own: those whose units lead only to one next layer."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lightning_bounds.graph.adjacency import Pair
from lightning_bounds.graph.capture import Graph
from lightning_bounds.graph.nodes import Kind, Node
from lightning_bounds.graph.operators import CASTS, MOVES, aten_names, is_pointwise, named_arguments

_REARRANGING = MOVES | CASTS | aten_names("mean amax") | {"getitem"}
# A positive factor on their input comes out as the same factor.
_HOMOGENEOUS = aten_names("relu leaky_relu")
# They are constant, or nearly so, on very negative inputs.
_SATURATING = aten_names("relu hardtanh gelu silu mish hardswish elu softplus tanh sigmoid")


@dataclass(frozen=True)
class HiddenUnits:
    """What happens to each unit between a pair's layers: a bias, BatchNorm, then activations, pooling and reshaping.

    `vectors` has the `bias`, and BatchNorm's `gamma`, `beta`, `mean` and `variance`, where there are any.
    """

    vectors: dict[str, Node]
    eps: float
    is_homogeneous: bool
    saturates: bool


def hidden_units(graph: Graph, pairs: Sequence[Pair]) -> dict[Pair, HiddenUnits]:
    """The pairs with nothing else between their layers. A residual sum, a gate or LayerNorm ties units to others."""
    readers: dict[Node, list[Node | None]] = defaultdict(list, {node: [None] for node in graph.outputs})
    for node in graph.nodes:
        for operand in node.operands:
            readers[operand].append(node)
    return {pair: found for pair in pairs if (found := _between(pair, readers)) is not None}


def _between(pair: Pair, readers: dict[Node, list[Node | None]]) -> HiddenUnits | None:
    first, norm, activations = pair.first.node, dict[str, Any](), set[str]()
    node = first
    while len(readers[node]) == 1 and (reader := readers[node][0]) is not None:
        if reader is pair.second.node:
            return _described(pair, norm, activations)
        if reader.name == "aten.batch_norm" and node is first and (pair.first.is_convolution or len(node.shape) == 2):
            norm = named_arguments(reader)
        elif len(reader.operands) > 1:
            break
        elif reader.name not in _REARRANGING and "pool" not in reader.name:
            if reader.name not in _HOMOGENEOUS | _SATURATING and not is_pointwise(reader):
                break
            activations.add(reader.name)
        node = reader
    return None


def _described(pair: Pair, norm: dict[str, Any], activations: set[str]) -> HiddenUnits | None:
    node = pair.first.node
    vectors = {"bias": named_arguments(node).get("self" if node.name == "aten.addmm" else "bias")}
    if norm:
        if norm["training"] or norm["running_mean"] is None:
            return None
        vectors |= {"gamma": norm["weight"], "beta": norm["bias"]}
        vectors |= {"mean": norm["running_mean"], "variance": norm["running_var"]}
    given = {name: vector for name, vector in vectors.items() if vector is not None}
    shape = (node.shape[pair.first.unit_axis],)
    if any(vector.kind is not Kind.CONSTANT or vector.shape != shape for vector in given.values()):
        return None
    is_homogeneous, saturates = activations <= _HOMOGENEOUS, bool(activations) and activations <= _SATURATING
    return HiddenUnits(given, norm.get("eps", 0.0), is_homogeneous, saturates)
