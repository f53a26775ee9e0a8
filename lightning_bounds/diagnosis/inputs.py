"""Small summaries of a model's inputs: a hash that finds exact copies, and a profile that shows a shift."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

_GRID = 8
REGIONS = _GRID**2
# The columns of a profile that follow the regions' means.
MEAN, SPREAD = REGIONS, REGIONS + 1

_HASHED_AT_ONCE = 1 << 22
_ODD_MULTIPLIERS = (0x1E3779B97F4A7C15, 0x3F58476D1CE4E5B9, 0x14D049BB133111EB)


def scrambled(integers: Tensor) -> Tensor:
    """64-bit integers that look random, and depend on nothing but the given ones."""
    for multiplier in _ODD_MULTIPLIERS:
        integers = integers * multiplier
        integers = integers ^ (integers >> 31)
    return integers


def fingerprints(inputs: Sequence[Tensor]) -> Tensor:
    """A 64-bit hash of each example's bits, computed on the inputs' device. Zeros at the end do not change it.

    It is a sum of 16-bit words with pseudo-random weights, so two different examples agree with a chance of 2^-49.
    """
    total = torch.ones(len(inputs[0]), dtype=torch.long, device=inputs[0].device)
    for number, tensor in enumerate(inputs):
        words = tensor.detach().reshape(-1).contiguous()
        words = (words.view(torch.int16) if words.element_size() > 1 else words).view(len(tensor), -1)
        weights = scrambled(torch.arange(words.shape[1], device=words.device) + (1 + (number << 40)))
        # The products are four times as large as the words, so a batch is hashed in parts.
        rows = max(1, min(_HASHED_AT_ONCE // words.shape[1], math.ceil(len(words) / 4)))
        total += torch.cat([(part * weights).sum(1) for part in words.split(rows)]).to(total.device)
    return total


def profiles(inputs: Tensor) -> Tensor:
    """For each example, the means of up to 64 regions, then the mean and the standard deviation of all its entries.

    The regions of an image are a grid. Those of anything else are runs of neighbouring entries, or single columns.
    """
    values = inputs.detach().float()
    flat = values.reshape(len(values), -1)
    if values.ndim == 4:
        planes = values.mean(1 if values.shape[1] <= values.shape[3] else 3)[:, None]
        cell = [math.ceil(size / _GRID) for size in planes.shape[2:]]
        regions = functional.avg_pool2d(planes, cell, ceil_mode=True).flatten(1)
    else:
        regions = functional.avg_pool1d(flat[:, None], math.ceil(flat.shape[1] / REGIONS), ceil_mode=True).flatten(1)
    mean = flat.mean(1, keepdim=True)
    spread = (flat - mean).square().mean(1, keepdim=True).sqrt()
    return torch.cat([functional.pad(regions, (0, REGIONS - regions.shape[1])), mean, spread], 1).nan_to_num(0.0)
