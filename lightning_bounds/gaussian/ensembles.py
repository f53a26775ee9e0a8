"""Pseudo-iid weights: centred, uncorrelated entries of variance `weight_variance / fan_in`, in exchangeable rows.

The fan-in is the size of one row. Numbers are drawn on the generator's device, in at least float32.
"""

import math
from collections.abc import Callable

import torch
from torch import Generator, Tensor, nn

from lightning_bounds import torch_access
from lightning_bounds.arguments import checked_integer, checked_number
from lightning_bounds.isolation.model import full_precision


def normal_(tensor: Tensor, *, weight_variance: float = 1.0, generator: Generator | None = None) -> Tensor:
    """Fill a weight in place with independent Gaussian entries.

    Args:
        tensor: A weight shaped (outputs, inputs, *filter).
        weight_variance: The variance of an entry, times the fan-in.
        generator: The source of random numbers; by default, torch's global one.
    Returns: `tensor`.

    >>> round(float(normal_(torch.empty(300, 1000), weight_variance=2).square().sum(1).mean()), 1)
    2.0
    """
    return _fill(tensor, weight_variance, generator, lambda matrix: matrix.normal_(generator=generator))


def uniform_(tensor: Tensor, *, weight_variance: float = 1.0, generator: Generator | None = None) -> Tensor:
    """Fill a weight in place with independent uniform entries.

    Args:
        tensor: A weight shaped (outputs, inputs, *filter).
        weight_variance: The variance of an entry, times the fan-in.
        generator: The source of random numbers; by default, torch's global one.
    Returns: `tensor`.

    >>> bool(uniform_(torch.empty(5, 12)).abs().max() <= 0.5)
    True
    """
    limit = math.sqrt(3)
    return _fill(tensor, weight_variance, generator, lambda matrix: matrix.uniform_(-limit, limit, generator=generator))


def orthogonal_(tensor: Tensor, *, weight_variance: float = 1.0, generator: Generator | None = None) -> Tensor:
    """Fill an m x n weight in place with a Haar semi-orthogonal matrix times sqrt(weight_variance * max(m, n) / n).

    Args:
        tensor: A weight shaped (outputs, inputs, *filter).
        weight_variance: The variance of an entry, times the fan-in.
        generator: The source of random numbers; by default, torch's global one.
    Returns: `tensor`.

    >>> weight = orthogonal_(torch.empty(2, 5), weight_variance=3)
    >>> torch.allclose(weight @ weight.T, 3 * torch.eye(2), atol=1e-5)
    True
    """

    def draw(matrix: Tensor) -> Tensor:
        return nn.init.orthogonal_(matrix, math.sqrt(max(matrix.shape)), generator=generator)

    return _fill(tensor, weight_variance, generator, draw)


def low_rank_(tensor: Tensor, rank: int, *, weight_variance: float = 1.0, generator: Generator | None = None) -> Tensor:
    """Fill a weight in place with a low-rank product C P, where C has Haar-orthonormal columns and P is Gaussian.

    Args:
        tensor: A weight shaped (outputs, inputs, *filter).
        rank: The number of columns of C. The Gaussian-process limit needs it to grow with the width.
        weight_variance: The variance of an entry, times the fan-in.
        generator: The source of random numbers; by default, torch's global one.
    Returns: `tensor`.

    >>> int(torch.linalg.matrix_rank(low_rank_(torch.empty(8, 6), 2)))
    2
    """
    rank = checked_integer("rank", rank)

    def draw(matrix: Tensor) -> Tensor:
        rows, columns = matrix.shape
        if rank > (full := min(rows, columns)):
            raise ValueError(f"`rank` must be at most {full} for a {rows} x {columns} weight, got {rank}.")
        basis = nn.init.orthogonal_(matrix.new_empty(rows, rank), math.sqrt(rows / rank), generator=generator)
        return basis @ matrix[:rank].normal_(generator=generator)

    return _fill(tensor, weight_variance, generator, draw)


def block_sparse_(
    tensor: Tensor, density: float, *, weight_variance: float = 1.0, generator: Generator | None = None
) -> Tensor:
    """Fill a weight in place with Gaussian blocks on the diagonal, then shuffle the rows and the columns.

    A filter is kept or dropped whole. The entries are scaled for the density that is actually reached.

    Args:
        tensor: A weight shaped (outputs, inputs, *filter).
        density: Every output reads `round(density * inputs)` inputs, and at least one.
        weight_variance: The variance of an entry, times the fan-in.
        generator: The source of random numbers; by default, torch's global one.
    Returns: `tensor`.

    >>> (block_sparse_(torch.empty(4, 8), 0.25) != 0).sum(1).tolist()
    [2, 2, 2, 2]
    """
    masked_normal_(tensor, density, weight_variance, generator)
    return tensor


def masked_normal_(tensor: Tensor, density: float, weight_variance: float, generator: Generator | None) -> Tensor:
    """`block_sparse_`, but returning the mask: a weight may round to 0 without being pruned."""
    density = checked_number("density", density, above=0, most=1)
    masks = []

    def draw(matrix: Tensor) -> Tensor:
        outputs, inputs = tensor.shape[:2]
        read = max(1, round(density * inputs))
        blocks = min(outputs, math.ceil(inputs / read))
        rows, columns = (torch.randperm(n, generator=generator, device=matrix.device) for n in (outputs, inputs))
        starts = rows * blocks // outputs * inputs // blocks
        mask = (columns - starts[:, None]) % inputs < read
        masks.append(mask.repeat_interleave(matrix.shape[1] // inputs, 1))
        return matrix.normal_(0, math.sqrt(inputs / read), generator=generator).masked_fill_(~masks[0], 0)

    _fill(tensor, weight_variance, generator, draw)
    return masks[0].view(tensor.shape).to(tensor.device) if masks else torch.ones_like(tensor, dtype=torch.bool)


def scratch_like(tensor: Tensor, generator: Generator | None) -> Tensor:
    if not isinstance(generator, (Generator, type(None))):
        raise TypeError(f"`generator` must be a torch.Generator, got {generator!r}. Seed one with `manual_seed`.")
    device = tensor.device if generator is None else generator.device
    return torch.empty(tensor.shape, dtype=torch.promote_types(tensor.dtype, torch.float32), device=device)


def _fill(
    tensor: Tensor, weight_variance: float, generator: Generator | None, draw: Callable[[Tensor], Tensor]
) -> Tensor:
    """`draw` turns a scratch matrix into one whose entries have variance 1."""
    weight_variance = checked_number("weight_variance", weight_variance)
    if not isinstance(tensor, Tensor) or not tensor.is_floating_point():
        found = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
        raise TypeError(f"`tensor` must be a floating-point tensor, such as `layer.weight`, got {found}.")
    if tensor.ndim < 2:
        raise ValueError(f"`tensor` must be shaped (outputs, inputs, *filter), got {tuple(tensor.shape)}.")
    if tensor.grad_fn is not None and not torch_access.is_view_of_leaf(tensor):
        raise ValueError(
            "`tensor` is computed from other tensors, as a pruned or parametrized weight is, so filling it would "
            "change nothing. Initialise the layer first."
        )
    if tensor.numel() and not tensor.is_meta:
        with torch.no_grad(), full_precision():
            matrix = draw(scratch_like(tensor, generator).flatten(1))
            tensor.copy_(matrix.mul_(math.sqrt(weight_variance / matrix.shape[1])).view(tensor.shape))
    return tensor
