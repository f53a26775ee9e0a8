"""What the l2 bound carries for each tensor, and how activations, sums and concatenations change it.

A tensor is seen as channels at positions. If J takes a change of the input to the tensor's change, the bound keeps one
channel-by-channel matrix P with `J J^T <= P (x) I`. For an invertible P, that says that the sum over the positions of
`dz^T P^-1 dz` is at most `||dx||^2`.

Many rules have free positive weights. Any choice gives a bound; they are chosen from each channel's `influence`, the
logarithm of how strongly the outputs depend on it, so that rescaling a neuron changes nothing.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from lightning_bounds.spectral.eigenvalues import EPS, estimated_largest, proved_inverse, proved_largest

# A tensor with more channels keeps only a diagonal matrix, which limits memory and time.
MAX_CHANNELS = 2048
_LEAST_SHARE = 1e-12


def shares(logs: Tensor) -> Tensor:
    """Positive numbers of at most 1, in proportion to `exp(logs)` unless they are negligible."""
    return (logs - logs.max()).exp_().nan_to_num_(1.0).clamp_(min=_LEAST_SHARE)


def scale_error(logs: Tensor) -> float:
    """The relative error of numbers whose logarithms took a few operations on `logs` and on logarithms of floats."""
    return 8 * EPS * (1000 + float(torch.linalg.vector_norm(logs.nan_to_num(neginf=0.0), math.inf)))


@dataclass(frozen=True, slots=True)
class Gram:
    """`P = diag(s) @ matrix @ diag(s)`, with `s = exp(logs)`, so that each channel has a range of its own.

    `matrix` has a diagonal of 1, and None stands for the identity. A channel that cannot change has `s = 0`.
    """

    logs: Tensor
    matrix: Tensor | None = None

    @staticmethod
    def above(logs: Tensor, matrix: Tensor | None = None, error: float = 0.0) -> "Gram":
        """A limit on the exact result, from `logs` as computed and a fresh `matrix` with entries off by `error`."""
        if matrix is None:
            return Gram(logs + scale_error(logs))
        size = len(logs)
        roots = matrix.diagonal().add_(2 * size * error).mul_(1 + 4 * size * scale_error(logs)).sqrt()
        return Gram(logs + roots.log(), matrix.div_(torch.outer(roots, roots)))

    def times(self, log_factors: Tensor | float, signs: Tensor | None = None) -> "Gram":
        """After each channel is multiplied by `signs * exp(log_factors)`."""
        if self.matrix is None:
            return Gram.above(self.logs + log_factors)
        logs = self.logs + log_factors
        growth = 1 + 4 * len(logs) * scale_error(logs)  # As in `above`, where a diagonal of 1 makes all roots equal.
        matrix = self.matrix / growth if signs is None else torch.outer(signs, signs / growth).mul_(self.matrix)
        return Gram(logs.add_(math.log(growth) / 2), matrix.fill_diagonal_(1.0))

    def diagonal(self, influence: Tensor, power: int = 1) -> "Gram":
        """A diagonal matrix above P, which stays valid when entries change their signs or shrink.

        With a `power` of 2 it is a multiple of `exp(-2 * influence)`, which is the best one for the outputs.
        """
        if self.matrix is None:
            return self
        weights = shares(power * (self.logs + influence)).sqrt_()
        level = proved_largest(torch.outer(weights, weights).mul_(self.matrix))
        return Gram.above(self.logs + (math.sqrt(level) / weights).log_())

    def activated(self, low: float, high: float, influence: Tensor) -> "Gram":
        """After a function of each entry whose slopes lie between `low` and `high`.

        For any diagonal U above P, the S-procedure gives `m^2 U (U - P)^-1 U - low * high * U` for the middle slope m.
        """
        if (steepest := max(-low, high)) == 0:
            return Gram(torch.full_like(self.logs, -math.inf))
        if self.matrix is None or low == high:
            return self.times(math.log(steepest))
        low, high = low / steepest, high / steepest
        middle, radius = abs(low + high) / 2, (high - low) / 2
        if middle < radius / 4:
            return self.diagonal(influence).times(math.log(steepest))
        weights = shares(self.logs + influence).sqrt_()
        balanced = torch.outer(weights, weights).mul_(self.matrix)
        # For one channel the best U is (1 + middle / radius) P. Less serves the many weaker directions better.
        level = (1 + 0.6 * middle / max(radius, middle / 10)) * estimated_largest(balanced)
        level, matrix = proved_inverse(balanced, level)
        matrix.mul_(middle**2).diagonal().sub_(low * high)
        return Gram.above(self.logs + (math.sqrt(level) / weights).log_() + math.log(steepest), matrix, 8 * EPS)

    def size(self, influence: Tensor) -> Tensor:
        """The logarithm of how strongly the outputs change through this tensor. An estimate."""
        return (self.logs + influence).mul_(2).logsumexp(0) / 2


def _divided(parts: Sequence[Gram], sizes: Sequence[Tensor]) -> list[Tensor]:
    """The `logs` of each `P / a`, for shares a that follow `sizes` and add up to 1."""
    weights = shares(torch.stack(list(sizes))).tolist()
    return [part.logs + math.log(math.fsum(weights) / own) / 2 for part, own in zip(parts, weights, strict=True)]


def _dense(part: Gram) -> Tensor:
    return torch.ones_like(part.logs).diag() if part.matrix is None else part.matrix


def summed(parts: Sequence[Gram], influence: Tensor) -> Gram:
    """For a sum or difference of tensors: the sum of `P / a`, by the Cauchy-Schwarz inequality."""
    logs = _divided(parts, [part.size(influence) for part in parts])
    if all(part.matrix is None for part in parts):
        return Gram.above(reduce(torch.logaddexp, (2 * own for own in logs)) / 2)
    top = reduce(torch.maximum, logs)
    ratios = [(own - top).exp_().nan_to_num_(0.0) for own in logs]
    terms = (torch.outer(ratio, ratio).mul_(_dense(part)) for ratio, part in zip(ratios, parts, strict=True))
    return Gram.above(top, reduce(Tensor.add_, terms), 4 * len(parts) * scale_error(top))


def concatenated(parts: Sequence[Gram], influences: Sequence[Tensor], sizes: Sequence[Tensor] | None = None) -> Gram:
    """For tensors that are joined along their channels: the block-diagonal matrix of `P / a`."""
    if sum(len(part.logs) for part in parts) > MAX_CHANNELS:
        parts = [part.diagonal(influence) for part, influence in zip(parts, influences, strict=True)]
    logs = torch.cat(_divided(parts, sizes or list(map(Gram.size, parts, influences))))
    is_diagonal = all(part.matrix is None for part in parts)
    return Gram.above(logs, None if is_diagonal else torch.block_diag(*map(_dense, parts)))
