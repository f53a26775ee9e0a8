"""Limits on rounding errors: those of the model, and those of the bound's own arithmetic."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

# Roundings that a step may make beside those of its sums: constants, scales, centres and radii.
SLACK = 8


def relative_error(dtype: torch.dtype, roundings: float) -> float:
    """The largest relative error after so many roundings, such as that of a sum of so many terms in any order."""
    return math.expm1(min(roundings * torch.finfo(dtype).eps / 2, 50.0))


@dataclass(frozen=True)
class Rounding:
    """The model computes in `model` or better, and the bound in `work`. No bound adds up more than `parts` parts.

    Each layer's result may be off by a `noise`, which intervals add to their width and linear bounds treat as one
    more input. A coefficient's own rounding error, times the value that it multiplies, has that form too.
    """

    model: torch.dtype
    work: torch.dtype
    parts: int

    def of_model(self, roundings: float) -> float:
        return relative_error(self.model, roundings)

    def of_work(self, roundings: float = 0) -> float:
        return relative_error(self.work, roundings + SLACK)

    def of_both(self, roundings: float = 0) -> float:
        return self.of_model(roundings + SLACK) + self.of_work(roundings)

    def of_dot(self, size: int) -> float:
        """The relative error that a dot product of this length has once it is part of a bound."""
        return self.of_work(size + self.parts)

    @property
    def underflow(self) -> float:
        """What a bound can lose to coefficients that underflow, since `checked` limits the values they multiply."""
        return 2.0**32 * torch.finfo(self.work).tiny * math.sqrt(torch.finfo(self.work).max)

    def checked(self, noise: Tensor, magnitude: Tensor, terms: int = 1) -> Tensor:
        """`noise` with room for underflow and its own rounding. It is NaN, which proves nothing, near overflow."""
        model, work = torch.finfo(self.model), torch.finfo(self.work)
        limit = min(model.max / 2, math.sqrt(work.max))
        noise = noise * (1 + 2 * self.of_dot(noise.shape[-1] + terms)) + (terms + SLACK) * max(model.tiny, work.tiny)
        return noise if bool(magnitude.max() < limit) else noise.where(magnitude < limit, torch.nan)
