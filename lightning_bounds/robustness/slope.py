"""The steepest slope that can be found at given points: what a Lipschitz bound is compared with."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_bounds import torch_access
from lightning_bounds.errors import CannotMeasureError, UnsupportedModelError
from lightning_bounds.graph.capture import Graph, Network
from lightning_bounds.graph.fidelity import discrepancies
from lightning_bounds.graph.inputs import by_example, example_count
from lightning_bounds.graph.replay import as_constant
from lightning_bounds.isolation.devices import differentiable_kernels, widest_float
from lightning_bounds.robustness.output_change import output_rows

_ROUNDS = 2
# Taken off the result, so that rounding cannot lift an underestimate above a tight bound. Some of torch's
# derivatives use float32 constants even in float64.
_ROUNDING = 8 * torch.finfo(torch.float32).eps
# The l2 bound is exact on linear layers even where their weights cancel, and a device may have only float32.
_L2_ROUNDING = 1e-4
_MOST_KEPT_OUTPUTS = 1 << 15


class Slopes(NamedTuple):
    """log10 of the steepest slopes found: from l-infinity to l1, and from l2 to l2.

    `outputs` are a by-product: each example's, on the host in the device's widest type, unless there are too many.
    """

    log10_l1: float
    log10_l2: float
    outputs: Tensor | None


def steepest_slopes(chunks: Sequence[Graph], single: Graph) -> Slopes:
    """The largest `||J(x)^T u||_1` found over sign vectors u and the examples x in chunks of one size.

    The l2 slope is `||J(x)^T u||_2 / ||u||_2`, for the largest change u of an example's outputs during that search.
    """
    if not chunks[0].sources:
        raise CannotMeasureError("The outputs depend on no floating-point input or embedding, so they have no slope.")
    with differentiable_kernels(has_recurrence=chunks[0].has_recurrence):
        size = torch.stack([_source_values(points, torch.float32).abs().mean() for points in chunks]).mean()
        step = 1e-2 * size.masked_fill(size == 0, 1.0)
        starts = _random_signs([node.shape.numel() for node in chunks[0].outputs], len(chunks)).to(size)
        keeps_outputs, slopes, outputs = starts.numel() <= _MOST_KEPT_OUTPUTS, [], []
        for points, signs in zip(chunks, starts, strict=True):
            found, own = _steepest_in(points, single, signs, step)
            slopes.append(found)
            if keeps_outputs and all(output.numel() % example_count(points.example) == 0 for output in own):
                outputs.append(output_rows(own, points, single))
            del own
    in_l1, changes, in_l2 = torch.stack(slopes).cpu().T
    if not (steepest := float(in_l1.max())) < math.inf:
        raise CannotMeasureError("The model's outputs or their gradient contain NaN or infinity.")
    lowered = steepest * (1 - _ROUNDING), float(in_l2[changes.argmax()]) * (1 - _L2_ROUNDING)
    log10_l1, log10_l2 = (math.log10(slope) if 0 < slope < math.inf else -math.inf for slope in lowered)
    return Slopes(log10_l1, log10_l2, torch.cat(outputs).cpu() if outputs else None)


def _source_values(points: Graph, dtype: torch.dtype) -> Tensor:
    return points.run_as(dtype, points.given(), points.sources[:1])[0].detach()


def _random_signs(output_sizes: list[int], chunks: int) -> Tensor:
    """A row for each chunk. An example's signs do not depend on how the batch was split."""
    drawn = torch.randn(chunks * sum(output_sizes), generator=torch.Generator().manual_seed(0), device="cpu").sign()
    return torch.cat([part.view(chunks, -1) for part in drawn.split([chunks * size for size in output_sizes])], 1)


def _lengths(rows: Tensor) -> Tensor:
    """The l2 norms along the last axis, without squares that overflow or vanish."""
    top = rows.abs().amax(-1, keepdim=True).clamp(min=torch.finfo(rows.dtype).tiny)
    return (rows / top).square().sum(-1).sqrt() * top[..., 0]


def _largest_change(change: Tensor, signs: Tensor, points: Graph, single: Graph) -> tuple[Tensor, Tensor]:
    """The length of the largest change of one example's outputs, and `change` with only that one, at length 1.

    `signs` stand in for a change too small for float32. An entry that is given to the wrong example only makes the
    direction less steep.
    """
    count, sizes = example_count(points.example), [node.shape.numel() for node in points.outputs]
    places = torch.arange(len(change), device=change.device)
    outputs = zip(places.split(sizes), points.outputs, single.outputs, strict=True)
    parts = [
        by_example(own.view(a.shape), b.shape, count) for own, a, b in outputs if len(own) and not len(own) % count
    ]
    rows = torch.cat(parts, 1) if parts else places[None]
    change = change.nan_to_num(0.0, 0.0, 0.0)
    length, example = _lengths(change[rows]).max(0, keepdim=True)
    direction = torch.where(length > 0, change / length, signs)
    return length[0], direction * torch.zeros_like(change).scatter_(0, rows[example][0], 1.0)


def _steepest_in(points: Graph, single: Graph, signs: Tensor, step: Tensor) -> tuple[Tensor, list[Tensor]]:
    """For one chunk, three numbers and the outputs.

    They are the largest l1 slope or, if an output is not finite, NaN; the largest change; and its l2 slope.
    """
    source, given = points.sources[0], points.given()
    given |= {node: as_constant(node.function()) for node in points.stored.values()}  # Read once for all passes.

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
        with torch.no_grad(), torch_access.below_autograd():
            change = outputs_at(x + step * gradient.sign()) - outputs
            signs = torch.where(change.abs() > 0, change.sign(), signs)
    del outputs
    length, direction = _largest_change(change, signs, points, single)
    x, outputs = differentiable(widest_float(points.device))
    direction = direction.to(outputs)
    in_l2 = _lengths(torch.autograd.grad(outputs, x, direction, retain_graph=True)[0].flatten()) / _lengths(direction)
    (gradient,) = torch.autograd.grad(outputs, x, signs.to(outputs))
    slopes = by_example(gradient, single.sources[0].shape, example_count(points.example)).abs().sum(1)
    found = torch.stack([torch.where(outputs.isfinite().all(), slopes.max(), torch.nan), length.to(in_l2), in_l2])
    parts = outputs.detach().split([node.shape.numel() for node in points.outputs])
    return found, [part.view(node.shape) for part, node in zip(parts, points.outputs, strict=True)]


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
    return steepest_slopes([network.trace(network.arguments(inputs))], single).log10_l1
