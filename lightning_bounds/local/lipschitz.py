"""A Lipschitz bound that holds around each example."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lightning_bounds.graph.capture import Network
from lightning_bounds.isolation.devices import HOST, float64_device, moved, widest_float
from lightning_bounds.local.examples import Examples
from lightning_bounds.local.layers.base import Layer, Slopes
from lightning_bounds.local.limits import InputRange, checked_threat
from lightning_bounds.local.network import LayeredNetwork, plain_arithmetic
from lightning_bounds.local.passes import BATCH_ENTRIES, State
from lightning_bounds.local.tightening import full_work, tightened
from lightning_bounds.paths.captured import CapturedPaths

# The work for each example: on the box before one gate, and on the gradients.
ALLOWANCE = 1 << 26
# Boxes are tightened only if doing so everywhere takes at most this many allowances.
_TOO_LARGE = 32


def local_bounds(paths: CapturedPaths, examples: Examples, allowance: float = ALLOWANCE) -> Tensor:
    """log10 of each example's bound, on the host: the least of those that the allowance pays for and the global one."""
    with plain_arithmetic(paths):
        network = LayeredNetwork(paths, widest_float(examples.moving.device), {})
        paths.require_finite_weights()
        can_tighten = full_work(network) <= _TOO_LARGE * allowance
        if full_work(network) > _TOO_LARGE**2 * allowance and not paths.needs_box:
            # Intervals leave every gate of such a network open.
            return torch.full((len(examples),), paths.log10_lipschitz_bound(None), dtype=torch.float64, device=HOST)
        found = []
        for first in range(0, len(examples), network.batch_size):
            given = examples.take(slice(first, first + network.batch_size)).given(network)
            state = tightened(network, given, allowance) if can_tighten else network.intervals(given)
            found.append(moved(_least_bound(network, state, allowance), HOST, torch.float64))
    logs = (torch.cat(found) / paths.examples).log10() + 1e-12
    return logs if paths.needs_box else logs.clamp(max=paths.log10_lipschitz_bound(None))


def _least_bound(network: LayeredNetwork, state: State, allowance: float) -> Tensor:
    """The slope from l-infinity to l1 is the largest l1 norm of the gradient of `signs . outputs`."""
    assert network.rounding is not None
    outputs, rows = network.output.size, allowance / network.row_cost(network.output)
    ones = state.boxes[network.output].low.new_ones(1, outputs)
    if outputs <= 1 + math.log2(max(rows, 1)):
        # A sign vector and its negative have the same norm, so the last sign stays 1.
        places = 2 ** torch.arange(outputs, device=network.device)
        bits = torch.arange(2 ** (outputs - 1), device=network.device)[:, None] // places % 2
        signs = ones - 2 * bits
        bounds = _gradient_norms(network, state, signs, torch.zeros_like(signs)).amax(1)
    elif outputs <= rows and outputs**2 <= 8 * BATCH_ENTRIES:
        each = ones[0].diag()
        bounds = _gradient_norms(network, state, each, torch.zeros_like(each)).sum(1)
    else:
        bounds = torch.full_like(state.boxes[network.output].low[:, 0], torch.inf)
    bounds = torch.fmin(bounds, _gradient_norms(network, state, torch.zeros_like(ones), ones)[:, 0])
    # A box that is NaN has left its gates' ranges unknown.
    is_known = torch.stack([~(box.low + box.high).isnan().any(1) for box in state.boxes.values()]).all(0)
    bounds = bounds * (1 + 2 * network.rounding.of_dot(network.input.size + outputs)) + network.rounding.underflow
    return bounds.where(is_known & ~bounds.isnan(), torch.inf)


def _pieces(count: int, size: int) -> Iterator[slice]:
    return (slice(first, first + size) for first in range(0, count, size))


def _gradient_norms(network: LayeredNetwork, state: State, centre: Tensor, radius: Tensor) -> Tensor:
    """(examples, rows): limits on the l1 norm of the gradient, for weights `centre +- radius` on the outputs."""
    at_once = max(
        1, BATCH_ENTRIES // 8 // max(layer.cost if layer in network.gates else layer.size for layer in network.layers)
    )
    norms = centre.new_empty(len(state.boxes[network.input].low), len(centre))
    for examples in _pieces(len(norms), max(1, at_once // len(centre))):
        part = state.take(examples)
        for rows in _pieces(len(centre), at_once):
            start = Slopes(*(values[rows].expand(len(norms[examples]), -1, -1) for values in (centre, radius)))
            norms[examples, rows] = _input_slopes(network, part, start).magnitude.sum(2)
    return norms


def _input_slopes(network: LayeredNetwork, state: State, start: Slopes) -> Slopes:
    assert network.rounding is not None
    pending: dict[Layer, Slopes] = {network.output: start}
    for layer in reversed(network.layers):
        if layer.operands:
            slopes = pending.pop(layer).widened(2 * network.rounding.of_work(layer.terms + len(network.layers)))
            for operand, sent in zip(layer.operands, layer.pull_back_slopes(slopes, state.boxes), strict=True):
                pending[operand] = pending[operand] + sent if operand in pending else sent
    return pending[network.input]


def log10_local_lipschitz_bound(
    model: nn.Module, inputs: Any, radius: float | Tensor, *, input_range: InputRange | None = None
) -> Tensor:
    """For each example, log10 of an L with `||f(x) - f(x')||_1 <= L * ||x - x'||_inf` within `radius` of it. A bound.

    Limits on the gradient are carried backward through the range of each activation's slope on the ball. With few
    outputs, that is done for every vector of their signs. It is never above `log10_lipschitz_bound`.

    Args:
        model: A module made of supported operators. It is taken in eval mode.
        inputs: A batch: a tensor, or a tuple or dict of arguments. Only the first floating-point tensor moves.
        radius: In l-infinity and the units of the model's input; one number, a vector with one per example, or a
            tensor with more axes that broadcasts against the inputs.
        input_range: The lowest and highest value of an input, such as (0, 1). Each may be a tensor that broadcasts
            against the inputs. By default there is no limit.

    Returns:
        One number per example, in float64: on the device of the inputs, or on the CPU if that has no float64.

    Raises:
        UnsupportedModelError: with every operation that has no sound rule.

    >>> model = nn.Sequential(nn.ReLU(), nn.Linear(2, 1))
    >>> model[1].weight.data = torch.tensor([[10.0, 90.0]])
    >>> log10_local_lipschitz_bound(model, torch.tensor([[1.0, -1.0], [1.0, 0.0]]), 0.5).round(decimals=4).tolist()
    [1.0, 2.0]
    """
    (threat, ends), network = checked_threat("linf", input_range), Network(model)
    paths = CapturedPaths(network, network.capture(inputs))
    examples = Examples.checked(paths, network.arguments(inputs), radius, threat, ends)
    return local_bounds(paths, examples).to(float64_device(examples.moving.device))
