"""The KL divergence of a Gaussian posterior whose adjacent layers are correlated."""

import math
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from lightning_bounds.arguments import plain
from lightning_bounds.errors import ConfigurationError
from lightning_bounds.isolation.devices import HOST, moved


def correlated_layers_kl(
    moves: Iterable[Tensor], noise: float | Iterable[float], correlations: float | Iterable[Any]
) -> float:
    """KL(posterior || prior) in nats, for a Gaussian posterior in which only adjacent layers are correlated.

    It is sum ||move_l||^2 / (2 s_l^2) - ln det(R) / 2. The prior has independent weights, both have the standard
    deviation s_l in layer l, and R is the posterior's block-tridiagonal correlation matrix. The formula is exact; with
    measured correlations it is a diagnostic.

    Args:
        moves: For each layer in order, the posterior's mean minus the prior's, in any shape.
        noise: The standard deviation s, for all layers or for each.
        correlations: For each two adjacent layers, the matrix of correlations between their flattened weights. Or a
            number, for each pair or for all, which fills the matrix; that form costs nothing for layers of any size.
    Returns: The divergence. It is least without correlation.
    Raises:
        ConfigurationError: If no Gaussian has these correlations. For two layers of n and m weights, a number must be
            smaller than 1 / sqrt(n m).

    >>> round(correlated_layers_kl([torch.ones(2), torch.zeros(2)], 1.0, [0.25]), 4)
    1.1438
    """
    means, given = [_on_host(move) for move in moves], plain(correlations)
    blocks = list(map(_on_host, given if isinstance(given, Iterable) else [given] * (len(means) - 1)))
    sizes = [mean.numel() for mean in means]
    scales = _on_host(list(noise) if isinstance(noise, Iterator) else noise)
    if not means or len(blocks) != len(means) - 1:
        raise ConfigurationError(
            f"`correlations` must have one entry fewer than `moves`, got {len(blocks)} for {len(means)} layers."
        )
    if scales.shape not in ((), (len(means),)) or not bool(((scales > 0) & scales.isfinite()).all()):
        raise ConfigurationError(f"`noise` must be a positive number, or one for each layer; got {scales.tolist()}.")
    distance = float((torch.stack([mean.square().sum() for mean in means]) / (2 * scales.square())).sum())
    if not math.isfinite(distance):
        raise ConfigurationError("`moves` must be finite, but they contain NaN or infinity.")
    return distance - _log_determinant(_as_matrices(blocks, list(pairwise(sizes)))) / 2


def _on_host(values: Any) -> Tensor:
    if isinstance(values, Tensor):
        return moved(values.detach(), HOST, torch.float64)
    return torch.tensor(values, dtype=torch.float64, device=HOST)


def _as_matrices(blocks: list[Tensor], shapes: list[tuple[int, int]]) -> list[Tensor]:
    """Constant blocks correlate only each layer's mean weight, so a chain of them is one of single numbers."""
    if all(block.ndim == 0 for block in blocks):
        return [block.view(1, 1) * math.sqrt(math.prod(shape)) for block, shape in zip(blocks, shapes, strict=True)]
    for index, (block, shape) in enumerate(zip(blocks, shapes, strict=True)):
        if block.shape not in ((), shape):
            raise ConfigurationError(
                f"`correlations[{index}]` must be a number or have the shape {shape}, got {tuple(block.shape)}."
            )
    return [block.expand(shape) for block, shape in zip(blocks, shapes, strict=True)]


def _log_determinant(blocks: list[Tensor]) -> float:
    """Of the matrix with identities on its diagonal and `blocks` beside it, by a block Cholesky factorisation."""
    total, factor = 0.0, None
    for index, block in enumerate(blocks):
        scaled = block if factor is None else torch.linalg.solve_triangular(factor, block, upper=False)
        remaining = torch.eye(block.shape[1], dtype=torch.float64, device=HOST) - scaled.T @ scaled
        factor, failed = torch.linalg.cholesky_ex(remaining)
        total += 2 * float(factor.diagonal().log().sum())
        if failed or not math.isfinite(total):
            raise ConfigurationError(
                f"No Gaussian has these `correlations`: up to entry {index}, their matrix is not positive definite. "
                "Make them smaller. Between layers of n and m weights, a number must be below 1 / sqrt(n m)."
            )
    return total
