"""The steepest slope that can be found at given points: what a Lipschitz bound is compared with."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_bounds.errors import CannotMeasureError, UnsupportedModelError
from lightning_bounds.graph.capture import Graph, Network
from lightning_bounds.graph.fidelity import discrepancies
from lightning_bounds.graph.inputs import by_example, example_count
from lightning_bounds.isolation.devices import differentiable_kernels, widest_float

_ROUNDS = 2
# Taken off the result, so that rounding cannot lift an underestimate above a tight bound. Some of torch's
# derivatives use float32 constants even in float64.
_ROUNDING = 8 * torch.finfo(torch.float32).eps


def steepest_slope(chunks: Sequence[Graph], single: Graph) -> float:
    """log10 of the largest `||J(x)^T u||_1` found over sign vectors u and the examples x in chunks of one size."""
    if not chunks[0].sources:
        raise CannotMeasureError("The outputs depend on no floating-point input or embedding, so they have no slope.")
    with differentiable_kernels(has_recurrence=chunks[0].has_recurrence):
        size = torch.stack([_source_values(points, torch.float32).abs().mean() for points in chunks]).mean()
        step = 1e-2 * size.masked_fill(size == 0, 1.0)
        starts = _random_signs([node.shape.numel() for node in chunks[0].outputs], len(chunks)).to(size)
        slopes = [_steepest_in(points, single, signs, step) for points, signs in zip(chunks, starts, strict=True)]
    if not (steepest := float(torch.stack(slopes).max())) < math.inf:
        raise CannotMeasureError("The model's outputs or their gradient contain NaN or infinity.")
    return math.log10(steepest * (1 - _ROUNDING)) if steepest else -math.inf


def _source_values(points: Graph, dtype: torch.dtype) -> Tensor:
    return points.run_as(dtype, points.given(), points.sources[:1])[0].detach()


def _random_signs(output_sizes: list[int], chunks: int) -> Tensor:
    """A row for each chunk. An example's signs do not depend on how the batch was split."""
    drawn = torch.randn(chunks * sum(output_sizes), generator=torch.Generator().manual_seed(0), device="cpu").sign()
    return torch.cat([part.view(chunks, -1) for part in drawn.split([chunks * size for size in output_sizes])], 1)


def _steepest_in(points: Graph, single: Graph, signs: Tensor, step: Tensor) -> Tensor:
    """The largest slope among one chunk's examples, and NaN if an output is not finite."""
    source, given = points.sources[0], points.given()

    def outputs_at(x: Tensor) -> Tensor:
        return torch.cat([output.flatten() for output in points.run_as(x.dtype, {**given, source: x})])

    def differentiable(dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        x = _source_values(points, dtype).clone().requires_grad_()
        if not (outputs := outputs_at(x)).requires_grad:
            raise CannotMeasureError("The model's outputs are not differentiable in its input.")
        return x, outputs

    # The search only chooses the signs, so neither float32 nor the finite difference can inflate the result.
    x, outputs = differentiable(torch.float32)
    signs = signs.to(outputs)
    for _ in range(_ROUNDS):
        (gradient,) = torch.autograd.grad(outputs, x, signs, retain_graph=True)
        with torch.no_grad():
            change = outputs_at(x + step * gradient.sign()) - outputs
            signs = torch.where(change.abs() > 0, change.sign(), signs)
    del outputs
    x, outputs = differentiable(widest_float(points.device))
    (gradient,) = torch.autograd.grad(outputs, x, signs.to(outputs))
    slopes = by_example(gradient, single.sources[0].shape, example_count(points.example)).abs().sum(1)
    return torch.where(outputs.isfinite().all(), slopes.max(), torch.nan)


def log10_measured_slope(model: nn.Module, inputs: Any) -> float:
    """The steepest slope of the model that a gradient search finds at some examples, from l-infinity to l1.

    A measurement that underestimates the Lipschitz constant, so `log10_lipschitz_bound` for the same shape of example
    is never below it. A bound for another shape can be.

    Args:
        model: The network to measure.
        inputs: A batch of examples: a tensor, or a tuple or dict of arguments.
    Returns: log10 of the slope, or minus infinity for a slope of 0.

    >>> layer = nn.Linear(10, 1)
    >>> _ = nn.init.constant_(layer.weight, -10.0)
    >>> round(log10_measured_slope(layer, torch.zeros(4, 10)), 4)
    2.0
    """
    network = Network(model)
    single = network.capture(inputs)
    if problems := discrepancies(network, single):
        raise UnsupportedModelError(problems)
    return steepest_slope([network.trace(network.arguments(inputs))], single)
