"""Rescales a network's neurons without changing its function.

Each entry of each activation is labelled with the neuron whose factor it carries. Neurons that meet, as in a residual
sum, are tied to one factor. Those that reach an output, or an operation that a factor cannot pass, keep the factor 1.
"""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from lightning_bounds.arguments import checked_integer, checked_number, one_or_several
from lightning_bounds.errors import CannotMeasureError, ConfigurationError, UnsupportedModelError
from lightning_bounds.graph.capture import Graph
from lightning_bounds.graph.layers import Layer, as_layer
from lightning_bounds.graph.nodes import Kind, ModuleTensor, Node, ancestors
from lightning_bounds.graph.operators import named_arguments, producer
from lightning_bounds.isolation.devices import HOST, moved
from lightning_bounds.isolation.model import storage_address
from lightning_bounds.paths.path_graph import PathGraph
from lightning_bounds.program import steps
from lightning_bounds.program.activations import Activation
from lightning_bounds.program.interpreter import Program

# The label of all entries whose factor is 1. Labels are floats, so that the program's own functions can move them.
_FIXED = torch.zeros((), dtype=torch.float64, device=HOST)


@dataclass(frozen=True)
class _Units:
    """A layer or a BatchNorm: its weight and any bias, and the labels of its output units and of a layer's inputs."""

    module: str
    parameters: list[Tensor]
    outputs: Tensor
    layer: Layer | None
    inputs: Tensor

    def exponents(self, by_label: Tensor) -> list[Tensor]:
        """For each parameter, the powers of 2 that multiply its entries."""
        outputs = by_label[self.outputs]
        if self.layer is None:
            return [outputs, outputs]
        groups = self.layer.groups
        matrices = outputs.view(groups, -1, 1) - by_label[self.inputs].view(groups, 1, -1)
        matrix = (matrices if self.layer.out_first else matrices.mT).flatten(0, 1)
        return [matrix.view(*matrix.shape, *[1] * (self.parameters[0].ndim - 2)), outputs]


def _is_homogeneous(activation: Activation) -> bool:
    """Whether f(c x) = c f(x) for c > 0. Each other activation bends or saturates somewhere in float64's range."""
    signs = _FIXED.new_tensor([-1.0, 1.0])
    at_one = activation.function(signs)
    return all(torch.equal(activation.function(c * signs), c * at_one) for c in (2.0**-1000, 2.0**1000))


def _passes_factors(step: steps.Step) -> bool:
    if isinstance(step, steps.Pointwise):
        return step.is_exact and _is_homogeneous(step.activation)
    if isinstance(step, steps.Affine):
        return step.is_exact and step.constants[1] is None
    return step.is_exact and isinstance(step, steps.Add | steps.Move | steps.Total | steps.Extreme | steps.Prelu)


def _sharing_memory(nodes: Iterable[Node]) -> set[Node]:
    """The stored and literal tensors that may overlap another, as views of one weight do, or that repeat entries."""
    spans, shared = [], set()
    for node in nodes:
        if node.name in ("stored", "literal") and storage_address(tensor := node.function()) and tensor.numel():
            entries = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
            spans.append((tensor.data_ptr(), tensor.data_ptr() + entries * tensor.element_size(), node))
            if entries < tensor.numel():
                shared.add(node)
    reached, furthest = 0, list[Node]()
    for start, end, node in sorted(spans, key=lambda span: span[0]):
        if start < reached:
            shared.update([node, *furthest])
        if end > reached:
            reached, furthest = end, [node]
    return shared


def _behind_discrete_results(graph: Graph, program: Program) -> list[Node]:
    """The nodes outside the program that give integers or booleans, such as a predicted class, which may be returned.

    The indices that come with one of the program's maxima stay the same whenever its values can take a factor.
    """
    inside = set(graph.nodes)
    discrete = [node for node in graph.order if node.kind is Kind.VARIABLE and node.dtype and not node.is_float]
    indices = [node for node in discrete if producer(node) in inside]
    return ancestors(discrete, given=[*indices, *(step.origin for step in program.steps)])


class _Neurons:
    """The layers whose units could take factors, and which of those factors must be equal."""

    def __init__(self, graph: Graph, program: Program) -> None:
        self.units: list[_Units] = []
        self._count, self._ties = 1, [torch.zeros(2, 1, dtype=torch.long, device=HOST)]
        discrete, assumed = _behind_discrete_results(graph, program), ancestors(node for node, _ in graph.assumptions)
        nodes = {*graph.nodes, *discrete}
        self._readers = Counter(operand for node in nodes for operand in node.operands)
        self._readers.update([*graph.outputs, *assumed, *_sharing_memory({*nodes, *assumed})])
        labels: dict[steps.Step, Tensor] = {}
        for node, group in groupby(program.steps, lambda step: step.origin):
            own = list(group)
            if all(map(_passes_factors, own)):
                for step in own:
                    labels[step] = self._passed(step, *(labels[operand] for operand in step.operands))
            else:
                entering = [labels[operand] for step in own for operand in step.operands if operand not in own]
                labels.update(dict.fromkeys(own, self._started(node, entering).expand(node.shape)))
        read = {operand for node in discrete for operand in node.operands}
        for step in (*program.outputs, *(step for step in program.steps if step.origin in read)):
            self._tie(labels[step], _FIXED)

    def groups(self) -> Tensor:
        """For each label, a number that it shares with all labels that it is tied to."""
        from scipy.sparse import coo_array, csgraph

        ties = torch.cat(self._ties, 1).int().numpy()  # Older releases of SciPy take only 32-bit indices.
        links = coo_array(([True] * ties.shape[1], tuple(ties)), shape=(self._count, self._count))
        return torch.from_numpy(csgraph.connected_components(links, directed=False)[1]).long()

    def _tie(self, first: Tensor, second: Tensor) -> None:
        pairs = (first.long() * self._count + second.long())[first != second].unique()
        self._ties.append(torch.stack([pairs // self._count, pairs % self._count]))

    def _passed(self, step: steps.Step, *operands: Tensor) -> Tensor:
        """The labels after a step whose result scales with its operands."""
        constants, x = [value.detach() for value in step.read_constants({}) if value is not None], operands[0]
        if isinstance(step, steps.Move):
            return step.function(*operands, *(index.to(HOST) for index in constants))
        if isinstance(step, steps.Total | steps.Extreme):
            total = step.function if isinstance(step, steps.Total) else step.total
            counts, sums, squares = (total(x**power) for power in range(3))
            means = (sums / counts.clamp(min=1)).round()
            if torch.equal(sums, counts * means) and torch.equal(squares, counts * means**2):
                return means  # Each window holds a single neuron.
            self._tie(x, _FIXED)
            return _FIXED.expand(means.shape)
        self._tie(x, operands[-1])
        return x.expand(torch.broadcast_shapes(*(tensor.shape for tensor in (*operands, *constants))))

    def _own_parameters(self, node: Node) -> list[Tensor]:
        """The weight and any bias of a layer or BatchNorm, if they are stored as they are and serve nothing else."""
        arguments = named_arguments(node)
        is_layer = node.name in ("aten.linear", "aten.convolution") and as_layer(node) is not None
        if not (is_layer or node.name == "aten.batch_norm") or arguments["weight"] is None:
            return []
        nodes = [own for own in (arguments["weight"], arguments["bias"]) if own is not None]
        if not all(isinstance(own.function, ModuleTensor) and self._readers[own] == 1 for own in nodes):
            return []
        return [own.function() for own in nodes] if all(len(bias.shape) == 1 for bias in nodes[1:]) else []

    def _started(self, node: Node, entering: list[Tensor]) -> Tensor:
        """The labels after an operator that no factor passes: new ones if it has units of its own."""
        parameters = self._own_parameters(node)
        layer, inputs = as_layer(node) if parameters else None, _FIXED
        if layer is None:
            for labels in entering:
                self._tie(labels, _FIXED)
        else:
            by_unit = entering[0].movedim(layer.unit_axis, -1).reshape(-1, entering[0].shape[layer.unit_axis])
            self._tie(by_unit, inputs := by_unit[0])
        if not parameters:
            return _FIXED
        axis = (1 if layer is None else layer.unit_axis) % len(node.shape)
        outputs = torch.arange(self._count, self._count + node.shape[axis], device=HOST)
        self._count += len(outputs)
        self.units.append(_Units(node.module, parameters, outputs, layer, inputs.long()))
        return outputs.double().view(-1, *[1] * (len(node.shape) - 1 - axis))


def _times_power_of_two(parameter: Tensor, exponents: Tensor, module: str) -> Tensor:
    before, factors = moved(parameter.detach(), HOST, torch.float64), torch.exp2(exponents.double())
    after = (before * factors).to(parameter.dtype)
    if not torch.equal(after / factors, before):
        raise ConfigurationError(
            f"Rescaled, the weights of {module} would leave the range of {parameter.dtype}. Pass fewer `decades`, or "
            "use `model.double()`."
        )
    return after


def rescale_neurons_(
    model: nn.Module, example_input: Any, *, decades: float = 2.0, layers: Iterable[str] | None = None, seed: int = 0
) -> dict[str, Tensor]:
    """Multiplies neurons' incoming weights by random factors and divides their outgoing ones, in place.

    The outputs in eval mode stay the same, so this shows whether a quantity depends on how the neurons are scaled.
    The factors are powers of 2, which round nothing. A neuron is a unit or channel of a linear layer, a convolution or
    a BatchNorm. It is rescaled if it reaches only linear layers and convolutions, through ReLU and its leaky forms,
    pooling, reshaping, concatenation and sums. Neurons that are added up share a factor. Shared, masked and
    parametrized weights stay as they are, and so do the neurons on both sides of them.

    Args:
        model: Any module. Pass a `copy.deepcopy` to keep the original.
        example_input: A batch (a tensor, or a tuple or dict of arguments).
        decades: The factors lie between `10 ** -decades` and `10 ** decades`, evenly in their logarithm.
        layers: Rescale only the neurons of the modules with these dotted names, and those added to them.
        seed: Decides the factors. Models of one architecture get the same ones.

    Returns:
        The factor of each output unit, by the name of each module that has neurons to rescale.

    Raises:
        CannotMeasureError: if no neuron can be rescaled.

    >>> model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), torch.randn(5, 4)
    >>> before = model(x)
    >>> list(rescale_neurons_(model, x)), torch.equal(model(x), before)
    (['0'], True)
    """
    largest = math.floor(checked_number("decades", decades, least=0.5, most=300) * math.log2(10))
    generator = torch.Generator().manual_seed(checked_integer("seed", seed, least=0, most=2**63 - 1))
    paths = PathGraph(model, example_input).current()
    if problems := [*paths.graph.branches, *paths.discrepancies]:
        raise UnsupportedModelError(problems)
    paths.require_finite_weights()
    neurons = _Neurons(paths.graph, paths.program)
    groups = neurons.groups()
    free = {units.module: units for units in neurons.units if (groups[units.outputs] != groups[0]).any()}
    if not free:
        raise CannotMeasureError(
            "No neuron of the model can be rescaled. That takes two layers with plain weights, and between them no "
            "activation but ReLU or a leaky form of it."
        )
    names = list(free) if layers is None else one_or_several(layers)
    if not names or not all(name in free for name in names):
        raise ConfigurationError(
            f"`layers` must name some of {list(free)}, whose neurons can be rescaled; got {names}."
        )
    is_chosen = torch.isin(groups, torch.cat([groups[own.outputs] for own in neurons.units if own.module in names]))
    drawn = torch.randint(-largest, largest + 1, groups.shape, generator=generator, device=HOST)
    is_rescaled = is_chosen & (groups != groups[0])
    by_label = drawn[groups] * is_rescaled
    # All values first, so that a refusal leaves the model as it was.
    rescaled = [
        (parameter, _times_power_of_two(parameter, exponents, units.module))
        for units in neurons.units
        for parameter, exponents in zip(units.parameters, units.exponents(by_label), strict=False)
    ]
    with torch.no_grad():
        for parameter, values in rescaled:
            parameter.copy_(values)
    return {name: by_label[own.outputs].double().exp2() for name, own in free.items() if is_rescaled[own.outputs].any()}
