"""Networks drawn between the prior and the trained weights."""

import math
import secrets
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lightning_bounds.errors import CannotMeasureError, ConfigurationError
from lightning_bounds.pac_bayes.prior import Prior
from lightning_bounds.pac_bayes.weights import Weights

MAX_GRID_SIDE = 64


def fresh_generator() -> np.random.Generator:
    """Seeded by the operating system. Under `seed_everything`, a user could tune against noise that repeats."""
    return np.random.default_rng(secrets.randbits(128))


@dataclass(frozen=True)
class Grid:
    """The candidate posteriors: standard deviations s of the noise, and fractions a of the way to the trained weights.

    It is fixed before any example is read, and `delta` is divided over all its points, tried or not.
    """

    scales: tuple[float, ...] = tuple(0.001 * 2 ** (step / 2) for step in range(18))
    fractions: tuple[float, ...] = tuple(2 ** (step / 2) for step in range(-15, 1))

    def __post_init__(self) -> None:
        for name, values in vars(self).items():
            are_numbers = all(isinstance(value, int | float) and 1e-9 <= value <= 1e9 for value in values)
            if not are_numbers or not 0 < len(values) <= MAX_GRID_SIDE:
                raise ConfigurationError(
                    f"`{name}` must be 1 to {MAX_GRID_SIDE} numbers between 1e-9 and 1e9, got {values!r:.200}."
                )
            object.__setattr__(self, name, tuple(sorted(set(map(float, values)))))

    def __len__(self) -> int:
        return len(self.scales) * len(self.fractions)


class Draws:
    """w = w0 + a (trained - w0) + s e for one standard normal e, which is drawn after the weights are known.

    The density ratio is that of w in float64. Rounding w to the model's dtype is part of the network: the ratio of
    the rounded w would be wrong, since rounding can erase the noise.
    """

    def __init__(self, prior: Prior, trained: Mapping[str, Tensor], generator: np.random.Generator) -> None:
        self._prior = prior
        self._dtypes = {name: tensor.dtype for name, tensor in trained.items()}
        self._moves = {name: trained[name].detach().cpu().double() - prior.weights[name] for name in prior.drawn}
        self.squared_distance = math.fsum(float(move.square().sum()) for move in self._moves.values())
        if not math.isfinite(self.squared_distance):
            raise CannotMeasureError("The weights contain NaN or infinity.")
        self.redraw(generator)

    def redraw(self, generator: np.random.Generator) -> None:
        self._noise = {
            name: torch.from_numpy(generator.standard_normal(move.numel())).view(move.shape)
            for name, move in self._moves.items()
        }
        self._noise_along_move = math.fsum(float((self._noise[n] * move).sum()) for n, move in self._moves.items())

    def kl(self, fraction: float, scale: float) -> float:
        """KL(posterior || prior), which is the mean of `log_ratio`."""
        return (fraction / scale) ** 2 * self.squared_distance / 2

    def log_ratio(self, fraction: float, scale: float) -> float:
        """(||w - w0||^2 - ||w - mu||^2) / (2 s^2), in a form that does not cancel."""
        return self.kl(fraction, scale) + fraction / scale * self._noise_along_move

    def weights(self, fraction: float, scale: float) -> Weights:
        """The drawn parameters, and the prior's other tensors."""
        weights = {}
        for name, tensor in self._prior.weights.items():
            if name in self._moves:
                tensor = (self._noise[name] * scale).add_(self._moves[name], alpha=fraction).add_(tensor)
            weights[name] = tensor.to(self._dtypes[name])
        return weights
