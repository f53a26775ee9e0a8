"""The steepest slope that can be found at given points: what a Lipschitz bound is compared with."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from lightning_bounds.errors import CannotMeasureError, UnsupportedModelError
from lightning_bounds.graph.capture import Graph, Network
from lightning_bounds.graph.fidelity import discrepancies
from lightning_bounds.graph.inputs import Arguments, example_count
from lightning_bounds.graph.nodes import Node

_ROUNDS = 3
# Taken off the result, so that rounding cannot lift an underestimate above a tight bound. Some of torch's
# derivatives use float32 constants even in float64.
_ROUNDING = 32 * torch.finfo(torch.float32).eps


def by_example(values: Tensor, single: Node) -> Tensor:
    """One row per example. The batch dimension is the one in which `values` differs from a single example's shape."""
    sizes = zip(values.shape, single.shape, strict=False)
    axis = (
        next((axis for axis, (many, one) in enumerate(sizes) if many != one), 0)
        if values.ndim == len(single.shape)
        else 0
    )
    values = torch.atleast_1d(values).movedim(axis, 0)
    return values.reshape(len(values), -1)


def working_dtype(graph: Graph) -> torch.dtype:
    return torch.float64 if any(node.dtype == torch.float64 for node in graph.outputs) else torch.float32


def steepest_slope(points: Graph, single: Graph) -> float:
    """log10 of the largest `||J(x)^T u||_1` found over the examples x in `points` and sign vectors u."""
    if not points.sources:
        raise CannotMeasureError("The outputs depend on no floating-point input or embedding, so they have no slope.")
    source, dtype = points.sources[0], working_dtype(points)
    generator = torch.Generator().manual_seed(0)
    with torch.inference_mode(False), torch.enable_grad():
        x = points.run_as(dtype, points.given(), [source])[0].detach().clone().requires_grad_()

        def outputs_at(value: Tensor) -> Tensor:
            return torch.cat([output.flatten() for output in points.run_as(dtype, {**points.given(), source: value})])

        outputs = outputs_at(x)
        if not bool(outputs.isfinite().all()):
            raise CannotMeasureError("The model's outputs contain NaN or infinity.")
        if not outputs.requires_grad:
            raise CannotMeasureError("The model's outputs are not differentiable in its input.")
        signs = torch.randn(outputs.shape, generator=generator, device="cpu").sign().to(outputs)
        step = 1e-2 * (float(x.detach().abs().mean()) or 1.0)
        steepest = 0.0
        for remaining in reversed(range(_ROUNDS)):
            (gradient,) = torch.autograd.grad(outputs, x, signs, retain_graph=bool(remaining))
            rows = (
                gradient.reshape(1, -1)
                if example_count(points.example) == 1
                else by_example(gradient, single.sources[0])
            )
            slope = float(rows.abs().sum(1).max())
            if not slope < math.inf:
                raise CannotMeasureError("The gradient in the input is NaN or infinite.")
            steepest = max(steepest, slope)
            if remaining:
                # The difference only chooses the next signs, so its error cannot inflate the result.
                with torch.no_grad():
                    signs = torch.where(outputs_at(x + step * gradient.sign()) >= outputs, 1.0, -1.0).to(outputs)
    return math.log10(steepest * (1 - _ROUNDING)) if steepest else -math.inf


def log10_measured_slope(model: nn.Module, inputs: Any) -> float:
    """log10 of the steepest slope found at the examples in `inputs`, from l-infinity to l1.

    A measurement that underestimates the Lipschitz constant, so `log10_lipschitz_bound` is never below it.

    >>> layer = nn.Linear(10, 1)
    >>> _ = nn.init.constant_(layer.weight, -10.0)
    >>> round(log10_measured_slope(layer, torch.zeros(4, 10)), 4)
    2.0
    """
    network = Network(model)
    single = network.capture(inputs)
    if problems := discrepancies(network, single):
        raise UnsupportedModelError(problems)
    return steepest_slope(network.trace(Arguments.of(inputs)), single)
