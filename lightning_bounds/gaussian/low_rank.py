"""A parametrization that keeps a weight's rank low through training."""

import torch
from torch import Tensor, nn

from lightning_bounds.arguments import checked_integer, plain_values


class LowRank(nn.Module):
    """A parametrization for `torch.nn.utils.parametrize` that stores a weight as the product of two thin factors.

    Registering it, or assigning to the weight, keeps the largest singular values, split evenly between the factors.

    Args:
        shape: The weight's shape.
        rank: How many singular values to keep.

    >>> layer = nn.Linear(6, 8)
    >>> _ = nn.utils.parametrize.register_parametrization(layer, "weight", LowRank(layer.weight.shape, 2))
    >>> [tuple(factor.shape) for factor in layer.parametrizations.weight.parameters()]
    [(8, 2), (2, 6)]
    """

    def __init__(self, shape: tuple[int, ...], rank: int) -> None:
        super().__init__()
        self.shape = tuple(plain_values(shape))
        self.rank = checked_integer("rank", rank)

    def forward(self, left: Tensor, right: Tensor) -> Tensor:
        return (left @ right).view(self.shape)

    def right_inverse(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        matrix = weight.flatten(1).to(torch.promote_types(weight.dtype, torch.float32))
        left, values, right = torch.linalg.svd(matrix, full_matrices=False)
        roots = values[: self.rank].sqrt()
        left, right = left[:, : self.rank] * roots, roots[:, None] * right[: self.rank]
        return left.to(weight.dtype).contiguous(), right.to(weight.dtype).contiguous()

    def extra_repr(self) -> str:
        return f"rank={self.rank}"
