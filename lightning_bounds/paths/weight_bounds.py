"""Bounds on how far the outputs move when the weights do."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_bounds.arguments import checked_number, is_integer, plain
from lightning_bounds.errors import CannotMeasureError
from lightning_bounds.graph.adjacency import find_layers, read_outside_layers
from lightning_bounds.graph.capture import Graph
from lightning_bounds.graph.inputs import map_leaves
from lightning_bounds.graph.layers import as_layer
from lightning_bounds.graph.nodes import Kind, ModuleTensor, Node, ancestors, evaluate
from lightning_bounds.graph.operators import named_arguments
from lightning_bounds.isolation.devices import as_float64
from lightning_bounds.paths.captured import LN_10, CapturedPaths, rounded_up
from lightning_bounds.paths.domains.base import Reader
from lightning_bounds.paths.domains.difference import Differences
from lightning_bounds.paths.domains.norm import PathSums
from lightning_bounds.paths.numbers.logarithms import LogNumbers
from lightning_bounds.paths.numbers.plain import PlainNumbers, in_float64
from lightning_bounds.paths.path_graph import PathGraph
from lightning_bounds.program.interpreter import Program
from lightning_bounds.program.steps import Linear, Step


def log10_distance(paths: CapturedPaths, other: Reader, program: Program | None = None) -> float:
    """log10 U between the captured model's current constants and those that `other` gives for the same steps."""
    paths.require(PathSums)
    paths.require_finite_weights()
    program = program or paths.program

    def own(step: Step) -> list[Any]:
        return step.read_constants({})

    def log_excesses(numbers: LogNumbers | PlainNumbers) -> Tensor:
        outputs = program.run(Differences(numbers, own, other))
        return numbers.logs(torch.cat([excess.flatten() for output in outputs for excess in output[1:]]))

    with paths.computing():
        return rounded_up(paths.per_example(in_float64(paths.device, log_excesses))).item() / LN_10


def log10_distance_to(paths: CapturedPaths, replaced: Mapping[Node, Tensor]) -> float:
    """log10 U to the same model with other values at some of its constant nodes."""
    # This pass holds ten tensors in float64 for each of the model's, which on large images outweighs a small batch.
    paths.require(PathSums)
    return log10_distance(paths, lambda step: step.read_constants(replaced), paths.shortened)


def log10_input_factor(graph: Graph, input_bound: float) -> float:
    """log10 of max(1, ||x||_inf), which turns U into a bound on the outputs' change. x includes any embeddings."""
    input_bound = checked_number("input_bound", input_bound)
    return math.log10(max(1.0, input_bound, *(table.abs().max().item() for table in _embedding_tables(graph))))


def log10_change_bound(paths: CapturedPaths, other: Reader, input_bound: float) -> float:
    """log10 of the most that the constants of `other` move the outputs, in l1, for `||x||_inf <= input_bound`."""
    return log10_distance(paths, other) + log10_input_factor(paths.graph, input_bound)


def _architecture(graph: Graph) -> list[tuple[Node, Any]]:
    """Each operation on the input, with its arguments: other such operations by position, constants by shape."""
    varying = {node: index for index, node in enumerate(n for n in graph.nodes if n.kind is not Kind.CONSTANT)}

    def described(node: Node) -> Any:
        settings = (node.args, node.kwargs, getattr(node.function, "keywords", None))
        settings = map_leaves(lambda operand: ("node", varying.get(operand, operand.shape)), settings, Node)
        place = [index for index, end in enumerate((*graph.inputs, *graph.outputs)) if end is node]
        return node.name, node.shape, place, map_leaves(Tensor.tolist, settings)

    return [(node, described(node)) for node in varying]


def _embedding_tables(graph: Graph) -> list[Tensor]:
    return evaluate([named_arguments(node)["weight"] for node in graph.sources if node.name == "aten.embedding"])


def log10_path_metric_bound(model: nn.Module, other: nn.Module, example_input: Any) -> float:
    """log10 of a U with `||model(x) - other(x)||_1 <= max(||x||_inf, 1) * U`. A bound, for any signs.

    With mu the smaller magnitude where the two weights' signs agree and 0 elsewhere, BatchNorm folded first,
    `U = ||Phi(model)||_1 + ||Phi(other)||_1 - 2 ||Phi(mu)||_1`. Where `other` is `model` pruned, that is the l1
    distance of their paths. For tokens, x stands for their embeddings.

    Args:
        model: A module that has a path-norm.
        other: The same architecture with other weights.
        example_input: A batch. The result holds for examples of its shape and type, with its non-tensor arguments.

    Returns:
        log10 U, which is -inf for equal weights.

    >>> model, other = nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False)
    >>> _ = nn.init.constant_(model.weight, 4.0), nn.init.constant_(other.weight, -6.0)
    >>> round(log10_path_metric_bound(model, other, torch.zeros(1, 1)), 6)
    1.0
    """
    first, second = (PathGraph(network, example_input).current() for network in (model, other))
    for paths in (first, second):
        paths.require(PathSums)
        paths.require_finite_weights()
    mine, theirs = _architecture(first.graph), _architecture(second.graph)
    differing = [node for (node, a), (_, b) in zip(mine, theirs, strict=False) if a != b]
    if differing or len(first.program.steps) != len(second.program.steps):
        where = f"{differing[0].name} in {differing[0].module}" if differing else "their outputs"
        raise ValueError(f"`model` and `other` must have one architecture, but they differ at {where}.")
    if not all(map(torch.equal, _embedding_tables(first.graph), _embedding_tables(second.graph))):
        raise CannotMeasureError("The two models' embeddings differ, and paths start only after them.")
    twins = dict(zip(first.program.steps, second.program.steps, strict=True))
    return log10_distance(first, lambda step: twins[step].read_constants({}))


def round_to_grid(weight: Tensor, bits: int) -> Tensor:
    """The nearest of 2^bits - 1 evenly spaced levels between minus and plus the tensor's largest magnitude."""
    step = weight.abs().max() / (2 ** (bits - 1) - 1)
    return (weight / step).round() * step if step > 0 else weight


def quantized_constants(paths: CapturedPaths, quantize: int | Callable[[Tensor], Tensor]) -> Reader:
    """Reads the model's constants with the weights of its layers quantized."""
    quantize = plain(quantize)
    if not callable(quantize) and (not is_integer(quantize) or not 2 <= quantize <= 32):
        raise ValueError(f"`quantize` must be a number of bits from 2 to 32, or a function; got {quantize!r}.")
    weights = {layer.stored_weight() for layer in find_layers(paths.graph)}
    for node in read_outside_layers(paths.graph):
        if node in weights or node.name in ("aten.linear", "aten.convolution"):
            raise CannotMeasureError(f"{node.module} also acts on a constant, where paths do not follow its weight.")

    def quantized(step: Step) -> list[Any]:
        layer = as_layer(step.origin) if isinstance(step, Linear) else None
        if layer is None:
            return step.read_constants({})
        weight = evaluate([node := layer.stored_weight()])[0].detach()
        rounded = quantize(weight.clone()) if callable(quantize) else round_to_grid(weight, quantize)
        if not isinstance(rounded, Tensor) or rounded.shape != weight.shape or not rounded.is_floating_point():
            raise ValueError("`quantize` must return a floating-point tensor of the weight's shape: dequantize them.")
        return step.read_constants({node: rounded})

    return quantized


def log10_quantization_bound(
    model: nn.Module, example_input: Any, *, quantize: int | Callable[[Tensor], Tensor] = 8, input_bound: float = 1.0
) -> float:
    """log10 of the most that quantizing the weights moves the outputs, in l1, for `||x||_inf <= input_bound`. A bound.

    Only the weights of linear layers and convolutions are quantized, not biases, norms or activations.
    `measure_quantization` gives the bound beside a measurement.

    Args:
        model: A module that has a path-norm.
        example_input: A batch. The result holds for examples of its shape and type, with its non-tensor arguments.
        quantize: Maps a weight to its rounded values; or a number of bits, for symmetric rounding per tensor.
        input_bound: The largest absolute entry of any input that the bound covers.

    Returns:
        log10 of the bound, for one example.

    >>> layer = nn.Linear(2, 1)
    >>> layer.weight.data = torch.tensor([[1.0, 0.9]])
    >>> round(log10_quantization_bound(layer, torch.zeros(1, 2), quantize=2), 5)
    -1.0
    """
    paths = PathGraph(model, example_input).current()
    return log10_change_bound(paths, quantized_constants(paths, quantize), input_bound)


@dataclass(frozen=True)
class Neighbourhood:
    """The weights in which each effective one has moved by at most `rho` times its magnitude plus `radius`."""

    rho: float
    radius: float

    @classmethod
    def checked(cls, rho: float, radius: float) -> "Neighbourhood":
        radius = checked_number("radius", radius)
        return cls(checked_number("rho", rho, above=None if radius else 0, below=1), radius)

    def reach(self, weight: Tensor) -> Tensor:
        return self.rho * weight.abs() + self.radius

    def constants(self, step: Step, move: Callable[[Node, Tensor], Tensor]) -> list[Any]:
        """The step's constants, after `move` has acted on those that come from the model's parameters and buffers."""

        def is_weight(node: Node, value: Tensor) -> bool:
            is_stored = any(isinstance(found.function, ModuleTensor) for found in ancestors([node]))
            return is_stored and value.is_floating_point()

        constants = zip(step.constants, step.read_constants({}), strict=True)
        return [move(node, value) if node and is_weight(node, value) else value for node, value in constants]

    def grown_constants(self, paths: CapturedPaths) -> Reader:
        """Reads the weights that are farthest from 0. No others give a larger bound, also where a sign flips."""
        if _embedding_tables(paths.graph):
            raise CannotMeasureError(
                "Paths start after the embedding and cannot move it. Pass the part that follows it."
            )

        def grown(node: Node, weight: Tensor) -> Tensor:
            weight = as_float64(weight)
            return weight + self.reach(weight).copysign(weight)

        return partial(self.constants, move=grown)


def log10_sharpness_bound(
    model: nn.Module,
    example_input: Any,
    *,
    rho: float = 0.01,
    radius: float = 0.0,
    input_bound: float = 1.0,
    loss_lipschitz: float = 1.0,
) -> float:
    """log10 of the most that the loss changes when each weight w moves by up to `rho * abs(w) + radius`. A bound.

    The weights are the effective ones, biases included, with each BatchNorm folded into a scale and a shift. What
    is computed from parameters alone, as under weight normalisation, moves as one weight. Growing every weight is the
    worst case, so the bound is that of `log10_path_metric_bound` to the grown weights. `measure_sharpness` gives it
    beside a measurement.

    Args:
        model: A module that has a path-norm.
        example_input: A batch. The result holds for examples of its shape and type, with its non-tensor arguments.
        rho: The share of its magnitude by which each weight may move, below 1. It may be 0 if `radius` is not.
        radius: How far each weight may move besides. Unlike `rho`, it makes the bound depend on the neurons' scales.
        input_bound: The largest absolute entry of any input that the bound covers.
        loss_lipschitz: The loss's Lipschitz constant in the l1 norm of the outputs; 1 for cross-entropy.

    Returns:
        log10 of the bound, for one example's loss.

    >>> layer = nn.Linear(10, 1, bias=False)
    >>> _ = nn.init.ones_(layer.weight)
    >>> round(log10_sharpness_bound(layer, torch.zeros(1, 10), rho=0.01), 6)
    -1.0
    """
    nearby = Neighbourhood.checked(rho, radius)
    loss_lipschitz = checked_number("loss_lipschitz", loss_lipschitz, above=0)
    paths = PathGraph(model, example_input).current()
    return log10_change_bound(paths, nearby.grown_constants(paths), input_bound) + math.log10(loss_lipschitz)
