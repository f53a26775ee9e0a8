"""The steepest slope that can be found at given points: what a Lipschitz bound is compared with."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from lightning_bounds.errors import CannotMeasureError, UnsupportedModelError
from lightning_bounds.graph.capture import Graph, Network
from lightning_bounds.graph.fidelity import discrepancies
from lightning_bounds.graph.inputs import by_example, example_count

_ROUNDS = 2
# Taken off the result, so that rounding cannot lift an underestimate above a tight bound. Some of torch's
# derivatives use float32 constants even in float64.
_ROUNDING = 8 * torch.finfo(torch.float32).eps


def steepest_slope(points: Graph, single: Graph) -> float:
    """log10 of the largest `||J(x)^T u||_1` found over the examples x in `points` and sign vectors u."""
    if not points.sources:
        raise CannotMeasureError("The outputs depend on no floating-point input or embedding, so they have no slope.")
    source, given = points.sources[0], points.given()
    exact = torch.float32 if any(value.is_mps for value in given.values()) else torch.float64

    def outputs_at(x: Tensor) -> Tensor:
        return torch.cat([output.flatten() for output in points.run_as(x.dtype, {**given, source: x})])

    def differentiable(dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        x = points.run_as(dtype, given, [source])[0].detach().clone().requires_grad_()
        if not (outputs := outputs_at(x)).requires_grad:
            raise CannotMeasureError("The model's outputs are not differentiable in its input.")
        return x, outputs

    with torch.inference_mode(False), torch.enable_grad():
        # The search only chooses the signs, so neither float32 nor the finite difference can inflate the result.
        x, outputs = differentiable(torch.float32)
        signs = torch.randn(outputs.shape, generator=torch.Generator().manual_seed(0), device="cpu").sign().to(outputs)
        step = 1e-2 * (float(x.detach().abs().mean()) or 1.0)
        for _ in range(_ROUNDS):
            (gradient,) = torch.autograd.grad(outputs, x, signs, retain_graph=True)
            with torch.no_grad():
                change = outputs_at(x + step * gradient.sign()) - outputs
                signs = torch.where(change.abs() > 0, change.sign(), signs)
        del outputs
        x, outputs = differentiable(exact)
        (gradient,) = torch.autograd.grad(outputs, x, signs.to(outputs))
    steepest = float(by_example(gradient, single.sources[0].shape, example_count(points.example)).abs().sum(1).max())
    if not (steepest < math.inf and bool(outputs.isfinite().all())):
        raise CannotMeasureError("The model's outputs or their gradient contain NaN or infinity.")
    return math.log10(steepest * (1 - _ROUNDING)) if steepest else -math.inf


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
    return steepest_slope(network.trace(network.arguments(inputs)), single)
