"""What the infinite-width theory expects of a plain stack's signals, and which phase the stack is in."""

import math
from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean, geometric_mean
from typing import Literal

import torch
from torch import Tensor

from lightning_bounds.gaussian.activations import GaussianActivation
from lightning_bounds.gaussian.criticality import mean_field
from lightning_bounds.gaussian.extremes import CarriedScale, mean_off_diagonal
from lightning_bounds.gaussian.plain_stack import PlainStack
from lightning_bounds.gaussian.quadrature import mean_square_slope
from lightning_bounds.gaussian.signals import Signals
from lightning_bounds.gaussian.stages import input_directions, input_variance

Phase = Literal["ordered", "critical", "chaotic"]
_CRITICAL_BAND = 0.02


@dataclass(frozen=True)
class SignalPhase:
    """Ordered, critical or chaotic: a diagnostic. It is that of infinite depth, and ignores padding."""

    name: Phase
    chi: float


def predicted_signals(stack: PlainStack) -> Signals:
    """The kernel's recursion on the stack's own inputs, and the mean-field recursion for the gradient. Diagnostics.

    Backwards, each layer multiplies the gradient's squared norm by sw2 E f'(u)^2, position by position.
    """
    variance, everyone = input_variance(stack.inputs), slice(None)
    directions = input_directions(stack.inputs, variance, torch.float64)
    correlation = (directions @ directions.mT).clamp_(-1, 1)
    scale, variances, sizes, correlations = CarriedScale(), [], [], []
    for stage in stack.stages:
        before, variance = variance, stage.variance_after(variance)
        correlation = stage.correlation_map(before, variance, torch.float64)(correlation, everyone, everyone)
        covariance = correlation * variance.sqrt() * variance.sqrt().mT
        correlations.append(mean_off_diagonal(covariance.reshape(-1, *covariance.shape[-2:]).sum(0)))
        size = float(variance.mean().log10()) / 2
        sizes.append(2 * scale.true_size(size))
        variances.append(variance := variance * scale.rescaling(size) ** 2)
    return Signals(sizes, correlations, _gradients(stack, variances))


def _gradients(stack: PlainStack, variances: list[Tensor]) -> list[float]:
    energy = mean_square_slope(stack.head, variances[-1]) / variances[-1].numel()
    found = [float(energy.sum().log10())]
    for stage, variance in zip(stack.stages[:0:-1], variances[-2::-1], strict=True):
        with torch.inference_mode(False), torch.enable_grad():
            # The gradient spreads by the transpose of the mean over a filter's offsets.
            positions = torch.zeros(variance.shape, dtype=variance.dtype, device="cpu", requires_grad=True)
            (spread,) = torch.autograd.grad(stage.mixed(positions), positions, (energy / energy.sum()).nan_to_num())
        energy = stage.weight_variance * mean_square_slope(stage.activation, variance) * spread
        found.append(found[-1] + float(energy.sum().log10()))
    return found[::-1]


def phase_of(stack: PlainStack) -> SignalPhase | None:
    """The phase of an infinitely deep network with the hidden layers' mean variances, or None for a single layer.

    Critical is within 2% of 1, plus about two standard errors: chi is estimated from finitely many weights and biases.
    """
    hidden = range(1, max(2, len(stack.stages) - 1))  # The last layer is often scaled differently, or zero.
    if len(stack.stages) < 2:
        return None
    if not all(stack.stages[index].weight_variance for index in hidden):
        return SignalPhase("ordered", 0.0)
    groups: defaultdict[GaussianActivation, list[int]] = defaultdict(list)
    for index in hidden:
        groups[stack.stages[index].activation].append(index)
    initial = float(stack.stages[0].variance_after(input_variance(stack.inputs)).mean())
    limits = {
        activation: mean_field(
            activation,
            weight_variance=geometric_mean(stack.stages[index].weight_variance for index in members),
            bias_variance=fmean(stack.stages[index].bias_variance for index in members),
            initial_variance=initial,
        )
        for activation, members in groups.items()
    }
    chi = math.prod(limits[activation].chi ** (len(members) / len(hidden)) for activation, members in groups.items())
    weights, biases = (sum(counts[index] for index in hidden) for counts in (stack.weight_counts, stack.bias_counts))
    tolerance = _CRITICAL_BAND + 2 * math.sqrt(2 / weights) + (0.2 * math.sqrt(2 / biases) if biases else 0)
    if abs(chi - 1) <= tolerance:
        return SignalPhase("critical", chi)
    return SignalPhase("ordered" if chi < 1 else "chaotic", chi)
