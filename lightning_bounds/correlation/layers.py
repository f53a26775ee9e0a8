"""The correlation statistics of every layer and adjacent pair of a model."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lightning_bounds.correlation import estimators
from lightning_bounds.errors import CannotMeasureError
from lightning_bounds.graph.adjacency import Pair, find_layers, find_pairs
from lightning_bounds.graph.capture import Graph, Network
from lightning_bounds.graph.layers import Layer, as_layer
from lightning_bounds.graph.nodes import Kind, Node, Stored, ancestors, evaluate
from lightning_bounds.graph.operators import aten_names
from lightning_bounds.isolation import full_precision

_PRODUCTS = aten_names("mm addmm bmm baddbmm _trilinear lstm gru rnn_tanh rnn_relu")


@dataclass(frozen=True)
class LayerCorrelations:
    """Diagnostics by `<layer>-<next layer>` or by `<layer>`, in the order of the data flow.

    `skipped` gives the reason for each pair or layer that lacks a value.
    """

    alignment: dict[str, float]
    pearson: dict[str, float]
    within_layer: dict[str, float]
    skipped: dict[str, str]


def layer_correlations(model: nn.Module, example_input: Any) -> LayerCorrelations:
    """Alignment and Pearson correlation of each layer with the one that feeds it, and correlation within each layer.

    All are diagnostics. Layers are paired by the data flow of `example_input`, a batch.

    >>> model = nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 6))
    >>> model[2].weight.data = model[0].weight.data.T
    >>> {pair: round(value, 6) for pair, value in layer_correlations(model, torch.zeros(1, 6)).alignment.items()}
    {'0-2': 1.0}
    """
    return graph_correlations(Network(model).capture(example_input))


def require_layers(graph: Graph) -> list[Layer]:
    if layers := find_layers(graph):
        return layers
    raise CannotMeasureError("The model has no linear layer or convolution, so there are no weights to correlate.")


def graph_correlations(graph: Graph, stored: Mapping[Node, Tensor] | None = None) -> LayerCorrelations:
    """`stored` replaces parameters that cannot be read in place, such as sharded ones."""

    def weight_of(layer: Layer) -> Tensor:
        weight: Tensor = evaluate([layer.weight], dict(stored or {}))[0].detach()
        if not all(end.isfinite() for end in torch.aminmax(weight)):
            raise CannotMeasureError(f"The weight of `{layer.name}` contains NaN or infinity.")
        return layer.by_unit(weight.cpu() if weight.is_mps else weight)

    result = LayerCorrelations({}, {}, {}, {})

    def record(values: dict[str, float], name: str, value: float | None, why_not: str) -> None:
        if value is None:
            result.skipped.setdefault(name, why_not)
        else:
            values[name] = value

    with torch.no_grad(), full_precision():
        names = _distinct_names(require_layers(graph))
        for node in graph.nodes:
            if (
                node.kind is not Kind.CONSTANT
                and node.name in _PRODUCTS
                and as_layer(node) is None
                and _has_weights(node)
            ):
                result.skipped[f"{node.name} in {node.module}"] = "weights that are not applied as a linear layer's are"
        for name, layer in {name: layer for layer, name in names.items()}.items():
            within = estimators.within_layer_correlation(weight_of(layer), layer.groups)
            record(result.within_layer, name, within, "no two units with more than one shared input")
        for name, pair in {f"{names[p.first]}-{names[p.second]}": p for p in find_pairs(graph)}.items():
            if pair.first.groups > 1 or pair.second.groups > 1:
                result.skipped[name] = "grouped convolution"
            elif (sides := _shared_units(pair, weight_of(pair.first), weight_of(pair.second))) is None:
                result.skipped[name] = "some shared units are read more often than others"
            else:
                why_not = "fewer than 4 live units, or all at one angle to each other"
                record(result.alignment, name, estimators.alignment(*sides), why_not)
                record(result.pearson, name, estimators.pearson(*sides), "the weights do not vary across the units")
    return result


def _has_weights(node: Node) -> bool:
    behind = ancestors(operand for operand in node.operands if operand.kind is Kind.CONSTANT)
    return any(isinstance(found.function, Stored) and len(found.shape) > 1 for found in behind)


def _distinct_names(layers: list[Layer]) -> dict[Layer, str]:
    """A reused layer keeps one name; different slices or transposes of one weight get numbers."""
    variants: dict[str, list[Any]] = {}
    names = {}
    for layer in layers:
        name, seen = layer.name, variants.setdefault(layer.name, [])
        moves = ancestors([layer.weight], given=[layer.stored_weight()])
        variant = layer.out_first, [(node.name, node.args[1:]) for node in moves]
        if variant not in seen:
            seen.append(variant)
        names[layer] = f"{name}[{seen.index(variant)}]" if seen.index(variant) else name
    return names


def _shared_units(pair: Pair, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor] | None:
    """Each shared unit's incoming weights, and all the weights that read it."""
    sorted_units, columns = pair.units.sort(stable=True)
    units, readers = sorted_units[sorted_units >= 0].unique_consecutive(return_counts=True)
    if bool((readers != readers[0]).any()):
        return None
    columns = columns[sorted_units >= 0].view(len(units), -1)
    chosen = estimators.sample_units(len(units))
    incoming = first.index_select(0, units[chosen].to(first.device)).flatten(1)
    outgoing = second.transpose(0, 1).index_select(0, columns[chosen].flatten().to(second.device))
    return incoming, outgoing.view(len(incoming), -1)
