"""The correlation statistics of every layer and adjacent pair of a model."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_bounds.correlation import chance, kl
from lightning_bounds.correlation.reading import LayerStatistics, PairStatistics, WeightReader
from lightning_bounds.correlation.redundancy import FEWEST_INPUTS, RedundantUnits, redundant_units
from lightning_bounds.graph.adjacency import Pair, find_pairs, require_layers, skipped_pairs
from lightning_bounds.graph.capture import Graph, Network
from lightning_bounds.graph.hidden_units import hidden_units
from lightning_bounds.graph.layers import Layer, as_layer
from lightning_bounds.graph.nodes import Kind, ModuleTensor, Node, ancestors
from lightning_bounds.graph.operators import aten_names
from lightning_bounds.isolation.model import full_precision

_PRODUCTS = aten_names("mm addmm bmm baddbmm _trilinear lstm gru rnn_tanh rnn_relu")


@dataclass(frozen=True)
class LayerCorrelations:
    """Diagnostics by `<layer>-<next layer>` or by `<layer>`, in the order of the data flow.

    `skipped` gives the reason for each pair or layer that lacks a value. The two KL terms are in nats. By chance the
    alignment and the Pearson value are 0, with the standard deviations in `..._spread`, and the others have the values
    in `..._chance`. `alignment_p_value` is for one pair alone. `redundant` has the layers with many dead or
    near-duplicate units.
    """

    alignment: dict[str, float]
    pearson: dict[str, float]
    within_layer: dict[str, float]
    skipped: dict[str, str]
    cross_layer_kl: dict[str, float] = field(default_factory=dict)
    within_layer_kl: dict[str, float] = field(default_factory=dict)
    alignment_spread: dict[str, float] = field(default_factory=dict)
    alignment_p_value: dict[str, float] = field(default_factory=dict)
    pearson_spread: dict[str, float] = field(default_factory=dict)
    cross_layer_kl_chance: dict[str, float] = field(default_factory=dict)
    within_layer_chance: dict[str, float] = field(default_factory=dict)
    within_layer_kl_chance: dict[str, float] = field(default_factory=dict)
    redundant: dict[str, RedundantUnits] = field(default_factory=dict)


def layer_correlations(model: nn.Module, example_input: Any) -> LayerCorrelations:
    """The correlation of the weights between adjacent layers and within each layer. Diagnostics.

    Args:
        model: Its linear layers and convolutions are measured.
        example_input: A batch. Layers are paired by how it flows through the model.
    Returns: Alignments, Pearson and within-layer correlations and the terms that they add to a PAC-Bayes KL, each
        beside its value by chance, and the units that a layer could do without.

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
    result, names = LayerCorrelations({}, {}, {}, {}), _layer_names(graph)
    pairs = find_pairs(graph) if pairs is None else pairs
    layers, named_pairs = _by_name(names, pairs)
    for node in filter(_has_weights_outside_layer, graph.nodes):
        result.skipped[f"{node.name} in {node.module}"] = "weights that are not applied as a linear layer"
    for first, second, reason in skipped_pairs(graph, list(names), pairs):
        if (name := f"{names[first]}-{names[second]}") not in named_pairs:
            result.skipped[name] = reason
    uses = Counter(names.values())
    hidden = hidden_units(graph, [own for own in pairs if uses[names[own.first]] == uses[names[own.second]] == 1])
    with torch.no_grad(), full_precision():
        reader = WeightReader(layers, stored)
        for name, pair in named_pairs.items():
            if pair.first.groups > 1 or pair.second.groups > 1:
                result.skipped[name] = "grouped convolution"
            elif not reader.add_pair(name, pair, hidden[pair].vectors if pair in hidden else {}):
                result.skipped[name] = "some shared units are read more often than others"
        by_layer, by_pair = reader.read()
        for name, statistics in by_layer.items():
            _record_layer(result, name, statistics)
        for name, own in by_pair.items():
            _record_pair(result, name, own)
            if (pair := named_pairs[name]) in hidden and own.inputs >= FEWEST_INPUTS:
                products = partial(reader.incoming_products, pair)
                if found := redundant_units(hidden[pair], own.vectors, own.by_unit, products):
                    result.redundant[names[pair.first]] = found
    return result


def _has_value(result: LayerCorrelations, name: str, value: float, why_not: str) -> bool:
    if math.isnan(value):
        result.skipped.setdefault(name, why_not)
    return not math.isnan(value)


def _record_layer(result: LayerCorrelations, name: str, layer: LayerStatistics) -> None:
    if not _has_value(result, name, layer.correlation, "no two units with more than one shared input"):
        return
    result.within_layer[name] = layer.correlation
    if (term := kl.within_layer_kl(layer.correlation, layer.units, layer.inputs)) is None:
        result.skipped[name] = "parallel units, whose KL is infinite"
    else:
        result.within_layer_kl[name] = term
    if not math.isnan(layer.shuffled):
        result.within_layer_chance[name] = layer.shuffled
        if (
            term is not None
            and (by_chance := kl.within_layer_kl(layer.shuffled, layer.units, layer.inputs)) is not None
        ):
            result.within_layer_kl_chance[name] = by_chance


def _record_pair(result: LayerCorrelations, name: str, pair: PairStatistics) -> None:
    compared = len(pair.by_unit.index)
    if _has_value(result, name, pair.alignment, "fewer than 4 live units, or all at one angle to each other"):
        result.alignment[name] = pair.alignment
        spread = result.alignment_spread[name] = chance.alignment_spread(pair.live_units)
        result.alignment_p_value[name] = chance.alignment_p_value(pair.alignment, spread, pair.spread_of_terms)
    if _has_value(result, name, pair.pearson, "the weights do not vary across the units"):
        result.pearson[name] = pair.pearson
        result.pearson_spread[name] = chance.pearson_spread(pair.lengths, compared)
    term = kl.cross_layer_kl(pair.cosine, pair.units)
    if term is None or math.isnan(term):
        result.skipped.setdefault(name, "a correlation of 1 or none, which has no KL")
    else:
        result.cross_layer_kl[name] = term
        result.cross_layer_kl_chance[name] = chance.cross_layer_kl(compared, pair.units)


def _has_weights_outside_layer(node: Node) -> bool:
    if node.kind is Kind.CONSTANT or node.name not in _PRODUCTS or as_layer(node) is not None:
        return False
    behind = ancestors(operand for operand in node.operands if operand.kind is Kind.CONSTANT)
    return any(isinstance(found.function, ModuleTensor) and len(found.shape) > 1 for found in behind)


def _layer_names(graph: Graph) -> dict[Layer, str]:
    """Each use of a layer has the layer's name. Slices or transposes of one weight get numbers."""
    names = {layer: layer.name for layer in require_layers(graph)}
    uses, variants = Counter(names.values()), dict[str, list[Any]]()
    for layer, name in names.items():
        if uses[name] > 1:
            seen = variants.setdefault(name, [])
            moves = ancestors([layer.weight], given=[layer.stored_weight()])
            variant = layer.out_first, [(node.name, node.args[1:]) for node in moves]
            if variant not in seen:
                seen.append(variant)
            names[layer] = f"{name}[{seen.index(variant)}]" if seen.index(variant) else name
    return names


def _by_name(names: Mapping[Layer, str], pairs: Sequence[Pair]) -> tuple[dict[str, Layer], dict[str, Pair]]:
    named_pairs = {f"{names[pair.first]}-{names[pair.second]}": pair for pair in pairs}
    return {name: layer for layer, name in names.items()}, named_pairs


def named_layers_and_pairs(graph: Graph) -> tuple[dict[str, Layer], dict[str, Pair]]:
    """Layers and adjacent pairs by name. A reused layer counts once."""
    return _by_name(_layer_names(graph), find_pairs(graph))
