"""The measured change of the outputs when the weights change, to compare with the bounds on that change."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from lightning_bounds.graph.capture import Graph
from lightning_bounds.graph.inputs import by_example, example_count
from lightning_bounds.graph.nodes import Node


def log10_output_change(points: Graph, single: Graph, replaced: Mapping[Node, Tensor]) -> float:
    """log10 of the largest l1 change of an example's outputs when some constants are replaced. A measurement."""
    count = example_count(points.example)
    # In float32, rounding would pass for movement between nearby weights.
    dtype = torch.float32 if any(value.is_mps for value in points.given().values()) else torch.float64
    with torch.no_grad():
        before = points.run_as(dtype, {**points.given(), **replaced})
        after = points.run_as(dtype, points.given())
    # Taken off, so that rounding cannot lift the result above a tight bound.
    rounding = 64 * torch.finfo(dtype).eps
    changes = [
        by_example(((a - b).abs() - rounding * a.abs()).clamp(min=0), node.shape, count).sum(1)
        for a, b, node in zip(before, after, single.outputs, strict=True)
    ]
    largest = float(torch.stack(changes).sum(0).max())
    return math.log10(largest) if largest else -math.inf
