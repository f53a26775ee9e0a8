"""Measures what each layer of any model does to a batch of examples, and to a gradient on its way back."""

import math
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from lightning_bounds.errors import UserCodeError, users_code
from lightning_bounds.gaussian.extremes import CarriedScale, log10_norm, log10_root_mean_square, mean_off_diagonal
from lightning_bounds.graph.adjacency import find_layers, require_layers
from lightning_bounds.graph.capture import Graph
from lightning_bounds.graph.inputs import example_count, take_examples
from lightning_bounds.graph.nodes import Kind, Node
from lightning_bounds.isolation.devices import differentiable_kernels
from lightning_bounds.isolation.model import full_precision

_SAFE_IN_FLOAT32 = 40  # Powers of ten of a square.


@dataclass(frozen=True)
class Signals:
    """One entry per layer, in the order in which they ran. An entry that has no meaning is NaN.

    Attributes:
        log10_variance: Of the layer's output, as the mean square over examples, units and positions.
        correlation: The mean cosine between two examples' outputs.
        log10_gradient: The squared norm of a gradient at the layer's output, over that at the model's.
    """

    log10_variance: list[float]
    correlation: list[float]
    log10_gradient: list[float]


@dataclass(frozen=True)
class _Section:
    """A part of the graph that reads only `starts` and passes on only `ends`."""

    starts: list[Tensor]
    layers: dict[Node, Tensor]
    ends: list[Tensor]


def layers_deep(graph: Graph) -> dict[Node, int]:
    """For each layer, the most layers on a path that ends in it."""
    layers = {layer.node for layer in find_layers(graph)}
    depth: dict[Node, int] = {}
    for node in graph.nodes:
        depth[node] = max((depth[operand] for operand in node.operands), default=0) + (node in layers)
    return {node: count for node, count in depth.items() if node in layers}


def bottlenecks(graph: Graph) -> list[Node]:
    """The tensors that every path from the input to the output passes through."""
    varying = [node for node in graph.nodes if node.kind is Kind.VARIABLE]
    last_read = {operand: time for time, node in enumerate(varying) for operand in node.operands}
    last_read.update(dict.fromkeys(graph.outputs, len(varying)))
    found, pending_until = [], 0
    for time, node in enumerate(varying):
        if pending_until <= time and node.is_float:
            found.append(node)
        pending_until = max(pending_until, last_read[node])
    return found


def measure_signals(graph: Graph, stored: Mapping[Node, Tensor] | None = None) -> Signals:
    """The signals of the batch that `graph` was traced on. The gradient is that of the outputs times random signs.

    These are measurements. `stored` replaces parameters. The pass is repeated in float64 if float32 is too narrow.
    """
    signal_pass = _SignalPass(graph, {**graph.given(), **(stored or {})})
    with differentiable_kernels(has_recurrence=graph.has_recurrence), full_precision():
        if all(node.dtype != torch.float64 for node in signal_pass.layers):
            signals = signal_pass.measure(torch.float32)
            is_safe = all(abs(size) < _SAFE_IN_FLOAT32 for size in (*signals.log10_variance, *signals.log10_gradient))
            if is_safe:
                return signals
        return signal_pass.measure(torch.float64)


class _SignalPass:
    def __init__(self, graph: Graph, given: dict[Node, Tensor]) -> None:
        self.graph, self.given = graph, given
        self.layers = {layer.node: layer for layer in require_layers(graph)}
        self.count = example_count(graph.example)

    def measure(self, dtype: torch.dtype) -> Signals:
        sections, variances, correlations, scale = [], [], [], CarriedScale()
        entering: dict[Node, Tensor] = {}
        if sources := self.graph.sources:
            values = self.graph.run_as(dtype, self.given, sources)
            entering = {node: value.detach().clone() for node, value in zip(sources, values, strict=True)}
        others = dict(entering)
        for layers, ends in self._plan():
            starts = [value.requires_grad_() for value in entering.values()]
            values = self.graph.run_as(dtype, {**self.given, **others, **entering}, [*layers, *ends])
            sections.append(_Section(starts, dict(zip(layers, values, strict=False)), values[len(layers) :]))
            for node, output in sections[-1].layers.items():
                variances.append(2 * scale.true_size(log10_root_mean_square(output.detach())))
                correlations.append(self._correlation(node, output.detach()))
            passed = values[-1].detach()
            entering = {ends[-1]: passed * scale.rescaling(log10_root_mean_square(passed))}
        gradients = _backward(sections)
        return Signals(variances, correlations, [gradients.get(node, math.nan) for node in self.layers])

    def _plan(self) -> list[tuple[list[Node], list[Node]]]:
        """Each section's layers and ends. A section closes at the first bottleneck at or after a layer."""
        cuts, plan, layers = set(bottlenecks(self.graph)), [], []
        for node in self.graph.nodes:
            if node in self.layers:
                layers.append(node)
            if layers and node in cuts:
                plan.append((layers, [node]))
                layers = []
        return [*plan, (layers, list(self.graph.outputs))]

    def _correlation(self, node: Node, output: Tensor) -> float:
        if self.count < 2 or not output.numel() or (rows := self._by_example(node, output)) is None:
            return math.nan
        rows = (rows / rows.abs().amax(1, keepdim=True)).nan_to_num_()
        return mean_off_diagonal(rows @ rows.T)

    def _by_example(self, node: Node, output: Tensor) -> Tensor | None:
        """One row per example. Time may come first or be merged with the examples; a batch of copies shows which."""
        if len(output) == self.count and (output.ndim == 2 or self.layers[node].is_convolution):
            return output.flatten(1)
        axes = [axis for axis in range(output.ndim - 1) if output.shape[axis] % self.count == 0]
        leading = {n for a in axes for n in (output.shape[:a].numel(), output.shape[: a + 1].numel() // self.count)}
        for before in sorted(leading):
            if len(leading) == 1 or self._holds_copies(node, before):
                return output.reshape(before, self.count, -1).transpose(0, 1).flatten(1)
        return None

    def _holds_copies(self, node: Node, before: int) -> bool:
        if (copies := self._on_copies.get(node)) is None or copies.shape != node.shape:
            return False
        split = copies.reshape(before, self.count, -1)
        return bool((split - split[:, :1]).abs().max() <= 1e-3 * copies.abs().max())

    @cached_property
    def _on_copies(self) -> dict[Node, Tensor]:
        given = {**self.given, **self.graph.given(take_examples(self.graph.example, [0] * self.count))}
        # Only a model whose shapes depend on the examples' values can fail on other examples.
        guard = users_code("The model, on copies of one example,") if self.graph.branches else nullcontext()
        try:
            with guard:
                return dict(zip(self.layers, self.graph.run_as(torch.float32, given, list(self.layers)), strict=True))
        except UserCodeError:
            return {}


def _backward(sections: list[_Section]) -> dict[Node, float]:
    """The gradient is scaled back to size 1 between sections, so that it neither vanishes nor overflows."""
    generator = torch.Generator().manual_seed(0)
    arriving = [
        (2 * torch.randint(2, end.shape, generator=generator, device="cpu") - 1).to(end) for end in sections[-1].ends
    ]
    log10_factor = -math.log10(sum(signs.numel() for signs in arriving)) / 2
    found: dict[Node, float] = {}
    while sections:
        section = sections.pop()
        layers = {node: output for node, output in section.layers.items() if output.requires_grad}
        pairs = [pair for pair in zip(section.ends, arriving, strict=True) if pair[0].requires_grad]
        if not pairs:
            break
        ends, cotangents = zip(*pairs, strict=True)
        wanted = [*layers.values(), *section.starts]
        try:
            with users_code("The model's backward pass"):
                gradients = torch.autograd.grad(ends, wanted, cotangents, materialize_grads=True)
        except UserCodeError:  # One of the model's operators has no derivative.
            break
        found.update((node, 2 * (log10_factor + log10_norm(g))) for node, g in zip(layers, gradients, strict=False))
        if math.isfinite(size := log10_norm(gradients[-1])):
            arriving, log10_factor = [gradients[-1] / 10**size], log10_factor + size
        else:
            arriving = [gradients[-1]]
    return found
