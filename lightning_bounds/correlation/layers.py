"""The correlation statistics of every layer and adjacent pair of a model."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_bounds.correlation import estimators, kl
from lightning_bounds.correlation.batches import Batches
from lightning_bounds.correlation.estimators import IndexedRows
from lightning_bounds.errors import CannotMeasureError
from lightning_bounds.graph.adjacency import Pair, find_pairs, require_layers
from lightning_bounds.graph.capture import Graph, Network
from lightning_bounds.graph.inputs import map_leaves, tensors_in
from lightning_bounds.graph.layers import Layer, as_layer
from lightning_bounds.graph.nodes import Kind, ModuleTensor, Node, ancestors, evaluate
from lightning_bounds.graph.operators import aten_names
from lightning_bounds.isolation.devices import float64_device, read_together
from lightning_bounds.isolation.model import full_precision

_PRODUCTS = aten_names("mm addmm bmm baddbmm _trilinear lstm gru rnn_tanh rnn_relu")


@dataclass(frozen=True)
class LayerCorrelations:
    """Diagnostics by `<layer>-<next layer>` or by `<layer>`, in the order of the data flow.

    `skipped` gives the reason for each pair or layer that lacks a value. The two KL terms are in nats.
    """

    alignment: dict[str, float]
    pearson: dict[str, float]
    within_layer: dict[str, float]
    skipped: dict[str, str]
    cross_layer_kl: dict[str, float] = field(default_factory=dict)
    within_layer_kl: dict[str, float] = field(default_factory=dict)


class _LayerStatistics(NamedTuple):
    """Here and for a pair, each statistic is a tensor until all are read, and then a float."""

    correlation: Any
    units: int
    inputs: int


class _PairStatistics(NamedTuple):
    alignment: Any
    pearson: Any
    cosine: Any
    units: int


def layer_correlations(model: nn.Module, example_input: Any) -> LayerCorrelations:
    """The correlation of the weights between adjacent layers and within each layer. Diagnostics.

    Args:
        model: Its linear layers and convolutions are measured.
        example_input: A batch. Layers are paired by how it flows through the model.
    Returns: Alignments, Pearson and within-layer correlations, and the terms that they add to a PAC-Bayes KL.

    >>> model = nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 6))
    >>> model[2].weight.data = model[0].weight.data.T
    >>> {pair: round(value, 6) for pair, value in layer_correlations(model, torch.zeros(1, 6)).alignment.items()}
    {'0-2': 1.0}
    """
    return graph_correlations(Network(model).capture(example_input))


def graph_correlations(
    graph: Graph, stored: Mapping[Node, Tensor] | None = None, pairs: Sequence[Pair] | None = None
) -> LayerCorrelations:
    """`layer_correlations` of a captured graph, whose `pairs` may be known already.

    `stored` replaces parameters that cannot be read in place.
    """
    extremes: dict[Layer, tuple[Tensor, Tensor]] = {}

    def weight_of(layer: Layer) -> Tensor:
        weight: Tensor = evaluate([layer.weight], stored)[0].detach()
        if layer not in extremes:
            extremes[layer] = weight.amin(), weight.amax()
        return layer.by_unit(weight.to(float64_device(weight.device)))

    def add_layer(name: str, layer: Layer) -> None:
        weight = weight_of(layer)
        within.add(name, (weight, layer.groups), [weight], len(weight), (weight.shape, layer.groups))

    def add_pair(name: str, pair: Pair) -> None:
        if pair.first.groups > 1 or pair.second.groups > 1:
            left_out[name] = "grouped convolution"
        elif (sides := shared_rows(pair, weight_of(pair.first), weight_of(pair.second))) is None:
            left_out[name] = "some shared units are read more often than others"
        else:
            units = len(set(pair.units.tolist()) - {-1})
            across.add(name, (*sides, units), [side.source for side in sides], units)

    within, across, left_out = Batches(_layer_statistics), Batches(_pair_statistics), dict[str, str]()
    with torch.no_grad(), full_precision():
        layers, named_pairs = named_layers_and_pairs(graph, pairs)
        for name, layer in layers.items():
            add_layer(name, layer)
        for name, pair in named_pairs.items():
            add_pair(name, pair)
        ends, by_layer, by_pair = _as_numbers((list(extremes.values()), within.results(), across.results()))
    for layer, own in zip(extremes, ends, strict=True):
        if not all(map(math.isfinite, own)):
            raise CannotMeasureError(f"The weight of `{layer.name}` contains NaN or infinity.")
    return _collected(graph, by_layer, {name: left_out.get(name) or by_pair[name] for name in named_pairs})


def _layer_statistics(layers: list[tuple[Tensor, int]]) -> list[_LayerStatistics]:
    """For weights of one shape, each with the same number of groups."""
    weight, groups = layers[0]
    correlations = estimators.within_layer_correlation([own for own, _ in layers], groups)
    return [_LayerStatistics(value, len(weight) // groups, groups * weight[0].numel()) for value in correlations]


def _pair_statistics(pairs: list[tuple[IndexedRows, IndexedRows, int]]) -> list[_PairStatistics]:
    """For incoming and outgoing weights, each with the number of units that they share."""
    incoming, outgoing, units = zip(*pairs, strict=True)
    values = estimators.alignment(incoming, outgoing), *estimators.pearson_and_cosine(incoming, outgoing)
    return list(map(_PairStatistics, *values, units))


def _as_numbers(tree: Any) -> Any:
    """The same structure with each tensor's value, for one wait on the device."""
    numbers = iter(read_together(tensors_in(tree)))
    return map_leaves(lambda _: next(numbers), tree)


def _collected(
    graph: Graph, by_layer: Mapping[str, _LayerStatistics], by_pair: Mapping[str, _PairStatistics | str]
) -> LayerCorrelations:
    result = LayerCorrelations({}, {}, {}, {})

    def record(values: dict[str, float], name: str, value: float | None, why_not: str) -> None:
        if value is None or math.isnan(value):
            result.skipped.setdefault(name, why_not)
        else:
            values[name] = value

    for node in filter(_has_weights_outside_layer, graph.nodes):
        result.skipped[f"{node.name} in {node.module}"] = "weights that are not applied as a linear layer"
    for name, layer in by_layer.items():
        record(result.within_layer, name, layer.correlation, "no two units with more than one shared input")
        if name in result.within_layer:
            record(result.within_layer_kl, name, kl.within_layer_kl(*layer), "parallel units, whose KL is infinite")
    for name, pair in by_pair.items():
        if isinstance(pair, str):
            result.skipped[name] = pair
            continue
        record(result.alignment, name, pair.alignment, "fewer than 4 live units, or all at one angle to each other")
        record(result.pearson, name, pair.pearson, "the weights do not vary across the units")
        term = kl.cross_layer_kl(pair.cosine, pair.units)
        record(result.cross_layer_kl, name, term, "a correlation of 1 or none, which has no KL")
    return result


def _has_weights_outside_layer(node: Node) -> bool:
    if node.kind is Kind.CONSTANT or node.name not in _PRODUCTS or as_layer(node) is not None:
        return False
    behind = ancestors(operand for operand in node.operands if operand.kind is Kind.CONSTANT)
    return any(isinstance(found.function, ModuleTensor) and len(found.shape) > 1 for found in behind)


def named_layers_and_pairs(
    graph: Graph, pairs: Sequence[Pair] | None = None
) -> tuple[dict[str, Layer], dict[str, Pair]]:
    """Layers and adjacent pairs by name. A reused layer counts once; slices or transposes of a weight get numbers."""
    variants: dict[str, list[Any]] = {}
    names = {}
    for layer in require_layers(graph):
        seen = variants.setdefault(name := layer.name, [])
        moves = ancestors([layer.weight], given=[layer.stored_weight()])
        variant = layer.out_first, [(node.name, node.args[1:]) for node in moves]
        if variant not in seen:
            seen.append(variant)
        names[layer] = f"{name}[{seen.index(variant)}]" if seen.index(variant) else name
    pairs = find_pairs(graph) if pairs is None else pairs
    named_pairs = {f"{names[pair.first]}-{names[pair.second]}": pair for pair in pairs}
    return {name: layer for layer, name in names.items()}, named_pairs


def shared_rows(pair: Pair, first: Tensor, second: Tensor) -> tuple[IndexedRows, IndexedRows] | None:
    """Each shared unit's incoming and outgoing weights, or None if some units are read more often than others."""
    if len(first) <= estimators.MAX_UNITS and torch.equal(pair.units, torch.arange(len(first), device="cpu")):
        return IndexedRows(first, pair.units), IndexedRows(second.transpose(0, 1), pair.units[:, None])
    sorted_units, columns = pair.units.sort(stable=True)
    units, readers = sorted_units[sorted_units >= 0].unique_consecutive(return_counts=True)
    if bool((readers != readers[0]).any()):
        return None
    columns = columns[sorted_units >= 0].view(len(units), -1)
    chosen = estimators.sample_units(len(units))
    return IndexedRows(first, units[chosen]), IndexedRows(second.transpose(0, 1), columns[chosen])
