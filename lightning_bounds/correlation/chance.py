"""What the statistics would be by chance.

For a pair, chance is a shuffle of the shared units between the two layers, which leaves each layer as it is. Within a
layer it is a shuffle of the weights' signs, which keeps every weight's size and place, and so any sparsity.
"""

import math
from functools import cache, lru_cache

import numpy as np
import scipy
import torch
from torch import Tensor

SHUFFLED_UNITS = 128
_ROW_DISTANCE = 61


def alignment_spread(units: float) -> float:
    """The exact standard deviation of the alignment over all shuffles of this many live units. Its mean is 0.

    The centred cosines lie in a space of h (h - 3) / 2 dimensions, in which shuffles favour no direction.

    >>> round(alignment_spread(100), 4)
    0.0144
    """
    return math.sqrt(2 / (units * (units - 3)))


def alignment_p_value(alignment: float, spread: float, spread_of_terms: float) -> float:
    """A cautious estimate of the chance that a shuffle gives at least this alignment: the larger of two tails.

    With many units the alignment is a weighted sum of chi-squares, and a single one has the heaviest tail. But a few
    alike units on either side can meet by luck more often than that allows. So the alignment, a sum over pairs of
    units, must also be large against `spread_of_terms`, the root of its terms' summed squares.

    >>> round(alignment_p_value(0.1, alignment_spread(100), 0.015), 4), round(alignment_p_value(0.1, 0.014, 0.1), 4)
    (0.001, 0.1587)
    """
    if alignment <= 0:
        return 1.0
    chi_square = 1 + math.sqrt(2) * alignment / spread
    return max(math.erfc(math.sqrt(chi_square / 2)), math.erfc(alignment / spread_of_terms / math.sqrt(2)) / 2)


def pearson_spread(lengths: float, units: int) -> float:
    """The exact standard deviation of two centred vectors' inner product over all shuffles of one. Its mean is 0.

    `lengths` is the product of their lengths.
    """
    return lengths / math.sqrt(units - 1)


@cache
def cross_layer_kl(compared: int, units: int) -> float:
    """The mean of `kl.cross_layer_kl` for the cosine of two random centred vectors with `compared` entries.

    Over shuffles the cosine has the same mean and variance as that one, 0 and 1 / (compared - 1).

    >>> round(cross_layer_kl(100, 100), 3)
    0.513
    """
    return units / 2 * float(scipy.special.digamma((compared - 1) / 2) - scipy.special.digamma((compared - 2) / 2))


class RandomSigns:
    """Fixed random signs for `SHUFFLED_UNITS` rows of up to `length` weights. No global generator is used.

    Each row is a window of one short sequence, so they take next to no memory. The products of two rows' signs, on
    which a cosine depends, are still independent and fair.
    """

    def __init__(self, length: int) -> None:
        self._sequence = torch.from_numpy(_sign_sequence(SHUFFLED_UNITS * _ROW_DISTANCE + length))
        self._copies: dict[torch.device, Tensor] = {}

    def applied(self, block: Tensor, first_column: int, draws: int) -> Tensor:
        """`draws` copies of (sets, units, columns) with other signs, as (draws * sets, units, columns)."""
        if block.device not in self._copies:
            self._copies[block.device] = self._sequence.to(block.device)
        strides = SHUFFLED_UNITS // draws * _ROW_DISTANCE, 0, _ROW_DISTANCE, 1
        signs = self._copies[block.device].as_strided((draws, 1, *block.shape[1:]), strides, first_column)
        return (block * signs).flatten(0, 1)


@lru_cache(maxsize=4)
def _sign_sequence(length: int) -> np.ndarray:
    return np.where(np.random.default_rng(0).random(length) < 0.5, -1, 1).astype(np.float32)
