"""The measured change of the outputs when the weights change, to compare with the bounds on that change."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from lightning_bounds.graph.capture import Graph
from lightning_bounds.graph.inputs import by_example, example_count
from lightning_bounds.graph.nodes import Node
from lightning_bounds.isolation.devices import widest_float


def log10_output_change(
    chunks: Sequence[Graph], single: Graph, replaced: Callable[[Graph], Mapping[Node, Tensor]]
) -> float:
    """log10 of the largest l1 change of an example's outputs when some constants are replaced. A measurement.

    `replaced` gives the other constants for the graph of each chunk of examples.
    """

    def rows(points: Graph, constants: Mapping[Node, Tensor]) -> Tensor:
        with torch.no_grad():  # In float32, rounding would pass for movement between nearby weights.
            outputs = points.run_as(widest_float(points.device), points.given(), replaced=constants)
        return output_rows(outputs, points, single)

    return log10_largest_change((rows(points, replaced(points)), rows(points, {})) for points in chunks)


def beyond_rounding(before: Tensor, after: Tensor) -> Tensor:
    """The size of each entry's change, less an allowance, so that rounding cannot lift it above a tight bound."""
    return ((before - after).abs() - 64 * torch.finfo(before.dtype).eps * before.abs()).clamp(min=0)


def output_rows(outputs: Sequence[Tensor], points: Graph, single: Graph) -> Tensor:
    """All outputs of the graph `points`, with one row for each example."""
    count, pairs = example_count(points.example), zip(outputs, single.outputs, strict=True)
    return torch.cat([by_example(output.detach(), node.shape, count) for output, node in pairs], 1)


def log10_largest_change(pairs: Iterable[tuple[Tensor, Tensor]]) -> float:
    """log10 of the largest l1 distance between a row before and after."""
    change = float(torch.stack([beyond_rounding(*pair).sum(1).max() for pair in pairs]).max())
    return math.log10(change) if change else -math.inf
