"""Finds the pairs of adjacent layers, and which output unit of the first is which input unit of the second.

Every entry of every activation is labelled with the layer and the unit that it comes from. Labels are integers that
sort by depth and then by time, so where branches meet, the largest label is the deepest layer that ran last.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from lightning_bounds import torch_access
from lightning_bounds.errors import CannotMeasureError
from lightning_bounds.graph.capture import Graph
from lightning_bounds.graph.indices import ALONG_A_DIMENSION
from lightning_bounds.graph.layers import Layer, as_layer
from lightning_bounds.graph.nodes import Kind, ModuleTensor, Node, ancestors, evaluate
from lightning_bounds.graph.operators import (
    CASTS,
    as_function_of,
    aten_names,
    data_operands,
    is_move,
    is_pointwise,
    named_arguments,
    producer,
)

_UNITS = 1 << 24
NORMS = aten_names("batch_norm instance_norm layer_norm group_norm rms_norm")
_ENTRYWISE = CASTS | aten_names("_prelu_kernel hardswish log_sigmoid_forward rrelu masked_fill copy leaky_relu gelu")
_PRODUCTS = aten_names("mm bmm addmm _sparse_addmm _sparse_mm")
_REDUCTIONS = aten_names("mean sum amax amin max min")


@dataclass(frozen=True, eq=False)
class Pair:
    """`second` reads `first`: its input unit `i` is unit `units[i]` of `first`, or another layer's where that is -1."""

    first: Layer
    second: Layer
    units: Tensor


def find_layers(graph: Graph) -> list[Layer]:
    return [layer for node in graph.nodes if (layer := as_layer(node)) is not None]


def require_layers(graph: Graph) -> list[Layer]:
    if layers := find_layers(graph):
        return layers
    raise CannotMeasureError("The model has no linear layer or convolution, and only those are measured.")


def read_outside_layers(graph: Graph) -> set[Node]:
    """The constant nodes that reach the outputs other than as the weight of a layer on an input-dependent value."""
    weights = {layer.node: layer.weight for layer in find_layers(graph)}
    varying = (node for node in graph.nodes if node.kind is not Kind.CONSTANT)
    read = (operand for node in varying for operand in node.operands if operand is not weights.get(node))
    return set(ancestors(node for node in (*read, *graph.outputs) if node.kind is Kind.CONSTANT))


def find_pairs(graph: Graph) -> list[Pair]:
    """Each layer with the one that feeds it through operations that keep channels apart."""
    layers = find_layers(graph)
    position = {layer.node: index for index, layer in enumerate(layers)}
    varying = [node for node in graph.nodes if node.kind is not Kind.CONSTANT]
    last_reader = {operand: node for node in varying for operand in producer(node).operands}
    depth: dict[Node, int] = {}
    labels: dict[Node, Tensor] = {}
    pairs, learned = [], _depending_on_parameters(graph)
    for node in varying:
        depth[node] = max((depth.get(operand, 0) for operand in node.operands), default=0) + (node in position)
        if node in position:
            layer = layers[position[node]]
            if layer.input in labels and (feed := _feeding_units(labels[layer.input], layer.unit_axis)) is not None:
                pairs.append(Pair(layers[feed[0] % len(layers)], layer, feed[1]))
            own = (depth[node] * len(layers) + position[node]) * _UNITS + torch.arange(node.shape[layer.unit_axis])
            labels[node] = own.view(-1, *[1] * (len(node.shape) - 2) * layer.is_convolution).expand(node.shape)
        elif (passed := _pass_labels(node, labels, learned)) is not None:
            labels[node] = passed
        for operand in producer(node).operands:
            if last_reader[operand] is node:
                labels.pop(operand, None)
    return pairs


def skipped_pairs(graph: Graph, layers: list[Layer], pairs: Sequence[Pair]) -> list[tuple[Layer, Layer, str]]:
    """Two layers and a reason, for each layer whose input or output meets another layer but is in none of `pairs`."""
    by_node = {layer.node: layer for layer in layers}
    order = {layer: position for position, layer in enumerate(layers)}
    unread = set(layers) - {pair.first for pair in pairs}
    fed = {pair.second for pair in pairs}
    skipped = []
    reaching: dict[Node, set[Layer]] = {}  # The layers that a node reads with no other layer between.
    for node in graph.nodes:
        if node.kind is Kind.CONSTANT:
            continue
        feeding = set[Layer]().union(*(reaching[operand] for operand in node.operands if operand in reaching))
        if (layer := by_node.get(node)) is None:
            reaching[node] = feeding
            continue
        reaching[node], listed = {layer}, feeding & unread
        if feeding and layer not in fed:
            listed.add(max(feeding, key=order.__getitem__))
        unread -= listed
        reason = "the second is paired with another layer" if layer in fed else "their units are mixed on the way"
        skipped += [(first, layer, reason) for first in sorted(listed, key=order.__getitem__)]
    return skipped


def _depending_on_parameters(graph: Graph) -> set[Node]:
    found: set[Node] = set()
    for node in graph.nodes:
        reader = node.function
        is_parameter = isinstance(reader, ModuleTensor) and reader.attribute in torch_access.parameter_table(
            reader.owner
        )
        if is_parameter or not found.isdisjoint(node.operands):
            found.add(node)
    return found


def _compact(labels: Tensor) -> Tensor:
    """Drop the repeats along broadcast dimensions."""
    return labels[tuple(slice(0, 1) if stride == 0 else slice(None) for stride in labels.stride())]


def _common(labels: Tensor, dims: list[int]) -> Tensor:
    """The deepest layer's label along `dims`, or 0 where several of its units are mixed."""
    if not dims:
        return labels
    compact = _compact(labels)
    top = compact.amax(dims, keepdim=True)
    mixed = ((compact // _UNITS == top // _UNITS) & (compact != top)).any(dims, keepdim=True)
    reduced = {dim % labels.ndim for dim in dims}
    return top.masked_fill(mixed, 0).expand([1 if dim in reduced else n for dim, n in enumerate(labels.shape)])


def _feeding_units(labels: Tensor, axis: int) -> tuple[int, Tensor] | None:
    per_unit = _common(labels, [dim for dim in range(labels.ndim) if dim != axis % labels.ndim]).flatten()
    rank = int(per_unit.max()) // _UNITS
    return (rank, torch.where(per_unit // _UNITS == rank, per_unit % _UNITS, -1)) if rank else None


def _pass_labels(node: Node, labels: dict[Node, Tensor], learned: set[Node]) -> Tensor | None:
    source = producer(node)
    if not node.is_float or labels.keys().isdisjoint(source.operands):
        return None
    arguments = named_arguments(node)

    def label(operand: Node) -> Tensor:
        return labels.get(operand, torch.zeros((), dtype=torch.long).expand(operand.shape))

    first = label(source.operands[0])
    if node.name == "aten.clone" or source.name in NORMS:
        return first
    if source.name == "aten.constant_pad_nd":
        return torch.nn.functional.pad(first, arguments["pad"])
    if "pool" in source.name or "upsample" in source.name:
        spatial = next((int(letter) for letter in source.name if letter.isdigit()), 1)
        return _common(first, list(range(-spatial, 0))).expand(node.shape)
    if source.name in _PRODUCTS:
        # A matrix without parameters, such as a graph's adjacency, mixes along one dimension and keeps the other.
        left, right = [operand for operand in source.args if isinstance(operand, Node)][-2:]
        if left not in learned or right not in learned:
            return _across_rows(node, [right], -2, label) if right in learned else _across_rows(node, [left], -1, label)
        if Kind.CONSTANT in (left.kind, right.kind):
            return None
        # So do attention's weights, on either side of the values. The units of queries and keys are summed over.
        sides = _across_rows(node, [left], -1, label), _across_rows(node, [right], -2, label)
        return _deepest([side for side in sides if side is not None], node)
    if source.name == "aten.scaled_dot_product_attention":
        attended = _common(label(arguments["value"]), [-2])
        if arguments["enable_gqa"]:
            attended = attended.repeat_interleave(node.shape[-3] // attended.shape[-3], -3)
        return attended.expand(node.shape)
    if source.name in ALONG_A_DIMENSION and not (is_move(node) and arguments["index"].kind is Kind.CONSTANT):
        return _across_rows(node, [n for n in source.operands if n.is_float], arguments["dim"], label)
    if source.name == "aten.index_put" and arguments["accumulate"] and len(arguments["indices"]) == 1:
        return _across_rows(node, [arguments["self"], arguments["values"]], 0, label)
    if is_move(node):
        values, indices = data_operands(node)
        if all(index.kind is Kind.CONSTANT for index in indices):
            chosen = [index.cpu() for index in evaluate(indices)]
            return as_function_of(node, values + indices)(*map(label, values), *chosen)
        if source.name == "aten.index" and len(arguments["indices"]) == 1 and len(node.shape) == first.ndim:
            return _across_rows(node, values, 0, label)
        if first.shape[-1:] != node.shape[-1:]:
            return None
        # Whichever rows the data picks, such as a sequence's last token, they keep their features.
        return _common(first, list(range(first.ndim - 1))).flatten().expand(node.shape)
    if source.name in _REDUCTIONS and "other" not in arguments:
        dims = arguments.get("dim")
        dims = [dims] if isinstance(dims, int) else dims or range(first.ndim)
        return _common(first, list(dims)).reshape(node.shape)
    if is_pointwise(source) or source.name in _ENTRYWISE:
        return _deepest(list(map(label, source.operands)), node)
    return None


def _deepest(labels: list[Tensor], node: Node) -> Tensor | None:
    return reduce(torch.maximum, map(_compact, labels)).expand(node.shape) if labels else None


def _across_rows(node: Node, operands: list[Node], dim: int, label: Callable[[Node], Tensor]) -> Tensor | None:
    """The labels after the operands' entries are picked, moved or added up along `dim`, in any way."""
    rows = [
        _common(label(operand), [dim])
        for operand in operands
        if len(operand.shape) == len(node.shape) and operand.shape.numel()
    ]
    fits = all(size in (1, wanted) for row in rows for size, wanted in zip(row.shape, node.shape, strict=True))
    return _deepest(rows, node) if fits and node.shape else None
