"""Reads a graph as a plain stack, a chain of random layers and activations, which is all that the theory covers."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_bounds.errors import CannotMeasureError
from lightning_bounds.gaussian.activations import GaussianActivation, as_activation
from lightning_bounds.gaussian.signals import bottlenecks
from lightning_bounds.gaussian.stages import FilterAxis, Stage
from lightning_bounds.graph.adjacency import require_layers
from lightning_bounds.graph.capture import Graph
from lightning_bounds.graph.inputs import example_count
from lightning_bounds.graph.layers import Layer
from lightning_bounds.graph.nodes import Kind, ModuleTensor, Node, ancestors, evaluate
from lightning_bounds.graph.operators import CASTS, RESHAPES, is_move, named_arguments, producer

_MIXING = ("norm", "softmax", "pool", "attention")
_MAX_STANDARD_ERRORS = 8


@dataclass(frozen=True)
class PlainStack:
    """One stage per layer, with the variances measured on its weights. `head` is the activation after the last layer.

    The counts of nonzero weights and biases say how well those variances are known.
    """

    inputs: Tensor
    stages: list[Stage]
    head: GaussianActivation
    weight_counts: list[int]
    bias_counts: list[int]

    @property
    def is_padded(self) -> bool:
        return any(any(axis.padding) for stage in self.stages for axis in stage.filter_axes)


@torch.no_grad()
def plain_stack(graph: Graph, stored: Mapping[Node, Tensor] | None = None) -> PlainStack:
    """The graph from its first layer on, as a stack. `CannotMeasureError` names the first part that does not fit."""
    layers, given = require_layers(graph), dict(stored or {})
    _require_chain(graph, layers)
    stages, weight_counts, bias_counts, known = [], [], [], dict[GaussianActivation, GaussianActivation]()
    for before, layer in zip([None, *layers], layers, strict=False):
        _require_plain(layer, before, example_count(graph.example))
        f = as_activation("identity") if before is None else _activation(before, layer.input, given)
        weight, bias = _parameters(layer, given)
        variances = float(weight.square().mean()) * layer.by_unit(weight)[0].numel(), float(bias.square().mean())
        stages.append(Stage(known.setdefault(f, f), *variances, _filter_axes(layer)))
        weight_counts.append(int(weight.count_nonzero()))
        bias_counts.append(int(bias.count_nonzero()))
    (inputs,) = graph.run_as(torch.float32, {**graph.given(), **given}, [layers[0].input])
    head = _activation(layers[-1], graph.outputs[0], given)
    return PlainStack(inputs.cpu().double(), stages, head, weight_counts, bias_counts)


def _require_chain(graph: Graph, layers: list[Layer]) -> None:
    cuts, seen = set(bottlenecks(graph)), set[Node]()
    if len(graph.outputs) > 1:
        raise CannotMeasureError("the model has several outputs")
    for layer in layers:
        if layer.node not in cuts:
            raise CannotMeasureError(f"a branch or skip connection bypasses `{layer.name}`")
        own = {n for n in ancestors([layer.weight]) if isinstance(n.function, ModuleTensor) and len(n.shape) > 1}
        if own & seen:
            raise CannotMeasureError(f"the weight of `{layer.name}` is used more than once")
        seen |= own


def _require_plain(layer: Layer, before: Layer | None, examples: int) -> None:
    shape = layer.input.shape
    if layer.groups > 1 or (layer.is_convolution and not layer.out_first):
        raise CannotMeasureError(f"`{layer.name}` is a grouped or transposed convolution")
    if shape[0] != examples or (len(shape) != 2 and not layer.is_convolution):
        raise CannotMeasureError(f"`{layer.name}` is applied to several tokens or positions of each example")
    if layer.is_convolution and before is not None and shape != before.node.shape:
        raise CannotMeasureError(f"the input of `{layer.name}` is reshaped, resized, or padded outside the convolution")


def _parameters(layer: Layer, given: dict[Node, Any]) -> tuple[Tensor, Tensor]:
    arguments = named_arguments(layer.node)
    bias = arguments["self"] if layer.node.name == "aten.addmm" else arguments.get("bias")
    is_scaled = (arguments.get("alpha", 1), arguments.get("beta", 1)) != (1, 1)
    if is_scaled or (bias is not None and bias.kind is not Kind.CONSTANT):
        raise CannotMeasureError(f"`{layer.name}` is scaled, or has a bias that depends on the input")
    weight, *biases = (t.detach().cpu().double() for t in evaluate([layer.weight, *filter(None, [bias])], given))
    if not all(bool(tensor.isfinite().all()) for tensor in (weight, *biases)):
        raise CannotMeasureError(f"`{layer.name}` contains NaN or infinity")
    if abs(float(weight.sum())) > _MAX_STANDARD_ERRORS * math.sqrt(float(weight.square().sum())):
        raise CannotMeasureError(f"the weights of `{layer.name}` are not centred on 0, as random ones are")
    return weight, biases[0] if biases else weight.new_zeros(1)


def _filter_axes(layer: Layer) -> tuple[FilterAxis, ...]:
    if not layer.is_convolution:
        return ()
    arguments, sizes = named_arguments(layer.node), layer.weight.shape[2:]
    strides, paddings, dilations = (list(arguments[name]) * len(sizes) for name in ("stride", "padding", "dilation"))
    return tuple(map(FilterAxis, sizes, strides, zip(paddings, paddings, strict=True), dilations))


def _activation(layer: Layer, end: Node, given: dict[Node, Any]) -> GaussianActivation:
    """What happens between a layer's output and `end`, as a function of single numbers."""
    between = [node for node in ancestors([end], given=[layer.node]) if node.kind is not Kind.CONSTANT]
    for node in between:
        if node.name not in RESHAPES | CASTS and not _may_be_entrywise(node, layer.node.shape.numel()):
            raise CannotMeasureError(f"{_described([node])} is not an entrywise activation")
    constants = [operand for node in between for operand in node.operands if operand.kind is Kind.CONSTANT]
    scalars = {
        node: value.detach().cpu().double().reshape(()).clone()
        for node, value in zip(constants, evaluate(constants, given), strict=True)
    }

    def run(node: Node, value_of: Any) -> Any:
        if node.name in CASTS:
            return value_of(node.args[0]).double()
        return value_of(node.args[0]) if node.name in RESHAPES else node.run(value_of)

    try:
        return as_activation(lambda x: evaluate([end], {**scalars, layer.node: x}, run)[0])
    except ValueError:
        raise CannotMeasureError(f"{_described(between)} is not an entrywise activation") from None


def _may_be_entrywise(node: Node, entries: int) -> bool:
    source = producer(node)
    if is_move(node) or source.is_random or any(word in source.name for word in _MIXING):
        return False
    has_scalars = all(operand.shape.numel() == 1 for operand in source.operands if operand.kind is Kind.CONSTANT)
    return has_scalars and (node.dtype is None or node.shape.numel() == entries)


def _described(nodes: list[Node]) -> str:
    operators = dict.fromkeys(producer(node).name.removeprefix("aten.") for node in nodes if node.name not in RESHAPES)
    return f"{', '.join(operators)} in `{nodes[0].module}`"
