"""The inputs that a bound has to cover around each example."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from lightning_bounds.local.layers.base import Box, Rows, dot
from lightning_bounds.local.rounding import Rounding
from lightning_bounds.robustness.threat import Threat

_DUAL_STEPS = 4


@dataclass(frozen=True)
class Ball(Box):
    """The points of a box that are within an l2 `distance`, one per row, of the `example`."""

    example: Tensor = None  # type: ignore[assignment]
    distance: Tensor = None  # type: ignore[assignment]

    @cached_property
    def magnitude(self) -> Tensor:
        """A part of the ball need not hold the example, which its bounds compute with too."""
        return torch.maximum(-self.low, self.high).maximum(self.example.abs())

    def take(self, rows: Rows) -> "Ball":
        return Ball(self.low[rows], self.high[rows], None, self.example[rows], self.distance[rows])

    def least(self, coefficients: Tensor, rounding: Rounding | None) -> Tensor:
        """The better of the box's bound and the Lagrange dual of the ball, which holds for any multiplier."""
        offsets, step = self.offsets(coefficients.detach())
        slack = (offsets.square().sum(2) - self.distance.square()) / (2 * step)
        dual = dot(coefficients, self.example) + (coefficients * offsets).sum(2) + slack
        if rounding is not None:
            share = 4 * rounding.of_dot(self.low.shape[1])
            dual = dual - share * (dot(coefficients.abs(), 2 * self.magnitude) + self.distance**2 / step)
        return torch.maximum(dual, super().least(coefficients, rounding))

    def offsets(self, coefficients: Tensor) -> tuple[Tensor, Tensor]:
        """The offsets in the box that minimise `coefficients . offsets + |offsets|^2 / (2 step)`, and that step."""
        limit = math.sqrt(torch.finfo(coefficients.dtype).max)
        low, high = (self.low - self.example)[:, None], (self.high - self.example)[:, None]
        step, offsets = torch.ones_like(coefficients[..., 0]), coefficients
        for _ in range(_DUAL_STEPS):
            step = (step * self.distance / offsets.norm(dim=2)).nan_to_num(1.0).clamp(1 / limit, limit)
            offsets = (-step[..., None] * coefficients).clamp(low, high)
        return offsets, step


def lowest_point(region: Box, coefficients: Tensor) -> Tensor:
    """For one row of coefficients per example, about where in the region their product is least."""
    if isinstance(region, Ball):
        return region.example + region.offsets(coefficients[:, None])[0][:, 0]
    return region.centre - coefficients.sign() * region.radius


def halves(region: Box, entries: Tensor) -> tuple[Box, Box]:
    """Each row's region, cut in two across one entry."""
    middle = region.centre.gather(1, entries[:, None])
    low, high = (end.scatter(1, entries[:, None], middle) for end in (region.low, region.high))
    return replace(region, high=high), replace(region, low=low)


def region_around(inputs: Tensor, radii: Tensor, ends: Tensor | None, threat: Threat, *, outward: bool = True) -> Box:
    """What `threat` allows around each row of `inputs`: flat, in the model's units, and in the type of `radii`.

    `radii` and `ends` are as for the attack's `Region`. With `outward`, it also holds the points that an attacker gets
    by rounding to the type of `inputs`.
    """
    dtype = radii.dtype
    x, radii = inputs.reshape(len(inputs), -1).to(dtype), radii.reshape(len(inputs), -1)
    mean, std = (part.expand(1, *inputs.shape[1:]).reshape(1, -1).to(dtype) for part in threat.normalisation(inputs))
    share = 4 * max(torch.finfo(inputs.dtype).eps, torch.finfo(dtype).eps) * outward
    reach = radii / std if threat.is_normalised else radii
    reach = x.abs().add_(reach).mul_(share).add_(reach) if outward else reach

    def in_model_units(end: Tensor | float, side: int) -> Tensor:
        slack = share * (mean.abs() + (end.abs() if isinstance(end, Tensor) else abs(end))) if outward else 0.0
        return (end - mean + side * slack) / std

    lowest, highest = (threat.lowest, threat.highest) if ends is None else ends.unbind(2)
    low = (x - reach).clamp_(min=in_model_units(lowest, -1)).clamp_(max=x)
    high = (x + reach).clamp_(max=in_model_units(highest, 1)).clamp_(min=x)
    if threat.norm == "linf":
        return Box(low, high)
    # The least distance keeps its square from underflowing.
    distance = radii / std.min() * (1 + share) + share * x.norm(dim=1, keepdim=True)
    return Ball(low, high, None, x, distance.clamp(min=2 * math.sqrt(torch.finfo(dtype).tiny)))
