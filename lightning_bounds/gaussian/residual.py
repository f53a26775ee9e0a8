"""Finds a model's residual branches, and how much to shrink their layers so that depth does no harm."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import Any

from torch import Tensor, nn

from lightning_bounds import torch_access
from lightning_bounds.errors import CannotMeasureError, UserCodeError, users_code
from lightning_bounds.graph.adjacency import NORMS, find_layers
from lightning_bounds.graph.capture import Graph, Network
from lightning_bounds.graph.inputs import Arguments
from lightning_bounds.graph.nodes import Kind, ModuleTensor, Node, ancestors
from lightning_bounds.graph.operators import named_arguments

_SIDE = 16  # Of a made-up image.
_WITHOUT_SUMS = nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d


@dataclass(frozen=True)
class Branch:
    """What a residual sum in `module` adds to its skip connection.

    Its size is set by the `layers` after its last norm, of which every path passes at least `depth`. Where a norm
    comes last, `depth` is 0, and the `norms` set it.
    """

    module: str
    depth: int
    layers: set[nn.Module]
    norms: set[nn.Module]


def owners(node: Node | None) -> set[nn.Module]:
    """The modules whose tensors a weight is computed from."""
    return {n.function.owner for n in ancestors(filter(None, [node])) if isinstance(n.function, ModuleTensor)}


def residual_branches(graph: Graph) -> list[Branch]:
    """One for each sum of two values with a common origin. The skip connection is the side with fewer layers."""
    weights = {layer.node: layer.weight for layer in find_layers(graph)}
    upstream: dict[Node, int] = {}  # A bit for each layer and input that a value depends on.
    fewest: dict[Node, int] = {}  # Layers on the shortest path to it.
    layer_bits, branches = 0, []
    for time, node in enumerate(node for node in graph.nodes if node.kind is Kind.VARIABLE):
        operands, is_layer = [operand for operand in node.operands if operand in upstream], node in weights
        layer_bits |= is_layer << time
        upstream[node] = reduce(or_, (upstream[operand] for operand in operands), (is_layer or not operands) << time)
        fewest[node] = min((fewest[operand] for operand in operands), default=0) + is_layer
        if node.name in ("aten.add", "aten.sub") and len(operands) == 2:
            skip, end = sorted(operands, key=lambda operand: (fewest[operand], graph.order[operand]))
            own = upstream[end] & ~upstream[skip] & layer_bits
            if own and upstream[end] & upstream[skip]:
                outside = [other for other, bits in upstream.items() if not bits & own]
                branches.append(_branch(node.module, ancestors([end], given=outside), weights))
    return branches


def _branch(module: str, nodes: list[Node], weights: dict[Node, Node]) -> Branch:
    """`nodes` lead from the branch's first layers to its end, operands first."""
    found: dict[Node, Branch] = {}
    for node in (node for node in nodes if node.kind is Kind.VARIABLE):
        before = [found[operand] for operand in node.operands if operand in found]
        if node.name in NORMS:
            weight = named_arguments(node)["weight"]
            found[node] = Branch(module, 0, set(), owners(weight) if weight and not weight.operands else set())
        else:
            depth = min((part.depth for part in before), default=0) + (node in weights)
            layers = owners(weights.get(node)).union(*(part.layers for part in before))
            norms = set[nn.Module]().union(*(part.norms for part in before if not depth))
            found[node] = Branch(module, depth, layers, norms)
    return found[nodes[-1]]


def guessed_branches(module: nn.Module, path: str = "") -> list[str]:
    """The names of the modules with a residual sum, found without an example of the input.

    The module is run on made-up inputs that fit its layers. Until one goes through, the sums before each failure
    count, and then the module's parts are tried.
    """
    layers = [part for part in module.modules() if isinstance(part, nn.Linear | torch_access.Convolution)]
    found: list[str] = []
    for example in [] if type(module) in _WITHOUT_SUMS else _made_up_inputs(layers):
        with suppress(CannotMeasureError), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They would be about a call that the user did not make.
            graph, is_whole = _traced_until_failure(module, layers, example)
            found += [_joined(path, branch.module) for branch in residual_branches(graph)]
            if is_whole:
                return found
    return found + [
        name for own, part in module.named_children() for name in guessed_branches(part, _joined(path, own))
    ]


def _traced_until_failure(module: nn.Module, layers: Sequence[nn.Module], example: Tensor) -> tuple[Graph, bool]:
    """The graph, and whether the module ran to its end. If it did not, the outputs are what its layers were given."""
    given: list[Any] = []
    is_whole = False

    def run(x: Tensor) -> Any:
        nonlocal is_whole
        with suppress(UserCodeError), users_code("The model"):
            outputs, is_whole = module(x), True
            return outputs
        return given

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(lambda _, arguments: given.extend(arguments)))
        return Network(module, run).trace(Arguments.of(example)), is_whole


def _joined(path: str, name: str) -> str:
    """A graph names its outermost module by its class, in brackets."""
    return (path or name) if not path or name.startswith("(") else f"{path}.{name}"


def _made_up_inputs(layers: Sequence[Any]) -> Iterator[Tensor]:
    """One of each shape that a layer takes, since the one that runs first need not be registered first."""
    weights: dict[tuple[int, ...], Tensor] = {}
    for layer in layers:
        if isinstance(layer, nn.Linear):
            weights |= {(2, layer.in_features): layer.weight, (2, 2, layer.in_features): layer.weight}
        else:
            weights[(2, layer.in_channels, *[_SIDE] * len(layer.kernel_size))] = layer.weight
    return (weight.new_ones(shape) for shape, weight in weights.items())
