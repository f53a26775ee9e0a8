"""The steepest slope that a search finds around each example: what a local Lipschitz bound is compared with."""

import math

import torch
from torch import Tensor

from lightning_bounds.errors import CannotMeasureError
from lightning_bounds.graph.capture import Graph
from lightning_bounds.graph.inputs import by_example
from lightning_bounds.isolation.devices import HOST, differentiable_kernels, moved, widest_float
from lightning_bounds.local.examples import Examples
from lightning_bounds.robustness.threat import Region

STEPS = 6
# Taken off the result, so that rounding cannot lift an underestimate above a tight bound.
_ROUNDING = 8 * torch.finfo(torch.float32).eps


def local_slopes(batch: Graph, single: Graph, examples: Examples, restarts: int, steps: int = STEPS) -> Tensor:
    """For each example, on the host: log10 of the largest `||J(x)^T u||_1` found for sign vectors u and allowed x.

    `batch` is the graph of all the examples, and `single` that of one. Each step takes the best signs for the last
    gradient's direction, and moves x so that the outputs change more along that direction.
    """
    source, count, generator = batch.inputs[examples.position], len(examples), torch.Generator().manual_seed(0)

    def outputs_at(x: Tensor) -> Tensor:
        outputs = zip(batch.run_as(x.dtype, {**batch.given(), source: x}), single.outputs, strict=True)
        return torch.cat([by_example(output, node.shape, count) for output, node in outputs], 1)

    def gradient_at(x: Tensor, signs: Tensor) -> Tensor:
        if not (outputs := outputs_at(x := x.detach().requires_grad_())).requires_grad:
            raise CannotMeasureError("The model's outputs are not differentiable in its input.")
        return torch.autograd.grad(outputs, x, signs.to(outputs))[0].reshape(count, -1)

    with differentiable_kernels(has_recurrence=batch.has_recurrence):
        best_x = examples.moving.clone()
        std = examples.threat.normalisation(best_x)[1]
        radii, range_ends = examples.search_limits()
        region, size = Region(examples.threat, best_x.clone(), radii, range_ends), best_x.to(std.dtype).abs().mean()
        reach = (radii.reshape(count, -1).amax(1).view(-1, *[1] * (best_x.ndim - 1)) / std).clamp(
            min=1e-3 * size.masked_fill(size == 0, 1.0)
        )
        with torch.no_grad():
            best_signs = torch.ones_like(outputs_at(best_x.to(std.dtype)))
        best = radii.new_zeros(count)
        for restart in range(restarts):
            offsets = region.random_offsets(generator) if restart else region.centre()
            signs = torch.randn(best_signs.shape[1], generator=generator, device="cpu").sign().to(best_signs)
            signs = signs.expand_as(best_signs)
            for step in range(steps):
                x = (points := region.points(offsets)).to(std.dtype)
                gradient = gradient_at(x, signs)
                is_better = (slopes := gradient.abs().sum(1)) > best
                best, best_signs = slopes.where(is_better, best), signs.where(is_better[:, None], best_signs)
                best_x = points.where(is_better.view(-1, *[1] * (x.ndim - 1)), best_x)
                if step < steps - 1:
                    ends = [(x + side * reach * gradient.sign().view_as(x)).requires_grad_() for side in (1, -1)]
                    change = outputs_at(ends[0]) - outputs_at(ends[1])
                    signs = change.detach().sign().where(change != 0, signs)
                    offsets = region.stepped(offsets, torch.add(*torch.autograd.grad(change, ends, signs)), 0.5)
        # The search only chose the points and the signs, so its rounding cannot inflate the result.
        found = gradient_at(best_x.to(widest_float(best_x.device)), best_signs).abs().sum(1)
    if not float((found := moved(found, HOST, torch.float64)).max()) < math.inf:
        raise CannotMeasureError("The model's outputs or their gradient contain NaN or infinity.")
    return (found * (1 - _ROUNDING)).log10()
