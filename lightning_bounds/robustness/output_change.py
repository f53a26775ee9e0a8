"""The measured change of the outputs when the weights change, to compare with the bounds on that change."""

import math
from collections.abc import Callable, Mapping, Sequence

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
    largest = float(torch.stack([_largest_change(points, single, replaced(points)) for points in chunks]).max())
    return math.log10(largest) if largest else -math.inf


def beyond_rounding(before: Tensor, after: Tensor) -> Tensor:
    """The size of each entry's change, less an allowance, so that rounding cannot lift it above a tight bound."""
    return ((before - after).abs() - 64 * torch.finfo(before.dtype).eps * before.abs()).clamp(min=0)


def _largest_change(points: Graph, single: Graph, replaced: Mapping[Node, Tensor]) -> Tensor:
    count = example_count(points.example)
    dtype = widest_float(points.device)  # In float32, rounding would pass for movement between nearby weights.
    with torch.no_grad():
        after = points.run_as(dtype, points.given())
        before = points.run_as(dtype, points.given(), replaced=replaced)
    changes = [
        by_example(beyond_rounding(a, b), node.shape, count).sum(1)
        for a, b, node in zip(before, after, single.outputs, strict=True)
    ]
    return torch.stack(changes).sum(0).max()
