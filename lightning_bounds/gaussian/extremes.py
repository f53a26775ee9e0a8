"""Keeps a signal that fades or explodes over many layers inside the range of a float."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

# In powers of ten. No float32 bias is as small or as large as `_EXTREME`.
_EXTREME, _RESCALED, _LIMIT = 50, 80, 110


@dataclass
class CarriedScale:
    """The powers of ten taken out of a signal so far.

    Near 0 and near infinity the usual activations are straight lines or constants. So a rescaled signal that stays
    extreme is still off by the same factor, and one that a bias or a saturation brought back is not off at all.
    """

    log10_removed: float = 0.0

    def true_size(self, log10_size: float) -> float:
        return log10_size + self.log10_removed if abs(log10_size) > _EXTREME else log10_size

    def rescaling(self, log10_size: float) -> float:
        """The factor that brings a signal of this size back into range. No skip connection may bypass the signal."""
        if not _EXTREME < abs(log10_size) < math.inf:
            self.log10_removed = 0.0
            return 1.0
        true_size = self.true_size(log10_size)
        wanted = true_size if abs(true_size) <= _LIMIT else math.copysign(_RESCALED, true_size)
        self.log10_removed = true_size - wanted
        return float(10 ** (wanted - log10_size))


def log10_norm(values: Tensor) -> float:
    """log10 of the l2 norm, without squaring anything out of range."""
    largest = float(values.abs().max()) if values.numel() else 0.0
    if not 0 < largest < math.inf:
        return largest or -math.inf
    return math.log10(largest) + math.log10(float((values / largest).square().sum())) / 2


def log10_root_mean_square(values: Tensor) -> float:
    return log10_norm(values) - math.log10(max(1, values.numel())) / 2


def mean_off_diagonal(gram: Tensor) -> float:
    """The mean cosine over pairs of different nonzero examples, from their inner products; NaN without any pair."""
    lengths = gram.diagonal().sqrt()
    is_pair = torch.outer(lengths > 0, lengths > 0).fill_diagonal_(False)
    return float((gram / lengths / lengths[:, None])[is_pair].mean().clamp(-1, 1))
