"""Statistics of weight matrices. All are diagnostics: theory suggests them, and they guarantee nothing.

For h units shared by two layers, `incoming` (h x p) holds each unit's incoming weights and `outgoing` (h x q) its
outgoing ones. A statistic that is undefined is None, never 0.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

MAX_UNITS = 2048
_BLOCK_ENTRIES = 1 << 21


def sample_units(count: int) -> Tensor | slice:
    """All units, or a fixed random `MAX_UNITS` of them."""
    if count <= MAX_UNITS:
        return slice(None)
    return torch.randperm(count, generator=torch.Generator().manual_seed(0), device="cpu")[:MAX_UNITS]


def _column_blocks(matrix: Tensor) -> Iterator[Tensor]:
    for block in matrix.split(max(1, _BLOCK_ENTRIES // len(matrix)), dim=1):
        yield block.double()


def _centred_cosines(rows: Tensor) -> Tensor | None:
    """The cosines between distinct rows, centred so that an inner product of two such matrices is the unbiased HSIC."""
    count = len(rows)
    gram = rows.new_zeros(count, count, dtype=torch.float64)
    for block in _column_blocks(rows):
        gram.addmm_(block, block.T)
    lengths = gram.diagonal().sqrt()
    gram.div_(lengths).div_(lengths[:, None]).fill_diagonal_(0)
    margins = gram.sum(0) / (count - 2)
    gram.sub_(margins).sub_(margins[:, None]).add_(margins.sum() / (count - 1)).fill_diagonal_(0)
    # What rounding the weights leaves of the cosines between orthogonal rows.
    rounding = max(1e-6, torch.finfo(rows.dtype).eps / math.sqrt(rows.shape[1]))
    return gram if gram.norm() > rounding * count else None


def alignment(incoming: Tensor, outgoing: Tensor) -> float | None:
    """Linear CKA, with the unbiased HSIC estimator, between the units' incoming and outgoing directions.

    It is near 0 for independent weights (spread about 1.5 / h), 1 when the two are equal, and unchanged by permuting
    or positively rescaling the units. Units of zero norm are dropped. It is undefined for fewer than four units, and
    when all directions on one side make the same angle with each other, as orthogonal ones do.

    >>> weights = torch.randn(8, 5, generator=torch.Generator().manual_seed(0))
    >>> round(alignment(weights, 3 * weights), 6)
    1.0
    """
    alive = incoming.any(1) & outgoing.any(1)
    if int(alive.sum()) < 4:
        return None
    if not bool(alive.all()):
        incoming, outgoing = incoming[alive], outgoing[alive]
    first, second = _centred_cosines(incoming), _centred_cosines(outgoing)
    if first is None or second is None:
        return None
    return float(first.flatten().dot(second.flatten()) / (first.norm() * second.norm()))


def _mean_standardised_column(matrix: Tensor) -> Tensor | None:
    total, count = matrix.new_zeros(len(matrix), dtype=torch.float64), 0
    for block in _column_blocks(matrix):
        varies = (block != block[:1]).any(0)
        centred = block - block.mean(0)
        total += centred @ torch.where(varies, 1 / centred.square().sum(0).sqrt(), 0.0)
        count += int(varies.sum())
    return total / count if count else None


def pearson(incoming: Tensor, outgoing: Tensor) -> float | None:
    """The signed mean, over all pairs of one incoming and one outgoing column, of their correlation across the units.

    Constant columns have no correlation and are left out.

    >>> units = torch.tensor([[1.0], [2.0], [4.0]])
    >>> round(pearson(units, -units), 6)
    -1.0
    """
    first, second = _mean_standardised_column(incoming), _mean_standardised_column(outgoing)
    return None if first is None or second is None else float(first.dot(second))


def within_layer_correlation(weight: Tensor, groups: int = 1) -> float | None:
    """The mean absolute cosine between the incoming weights of distinct units.

    `weight` is (units, inputs, kernel positions). With more than one position, the filters are compared per input
    channel and the results averaged. Independent weights of length M give about sqrt(2 / (pi M)). Zero vectors are
    left out, only units of one group are compared, and M = 1 has no value.

    >>> round(within_layer_correlation(torch.tensor([[[1.0], [0.0]], [[-1.0], [1.0]]])), 4)
    0.7071
    """
    grouped = weight.unflatten(0, (groups, -1))
    grouped = grouped[:, sample_units(grouped.shape[1])]
    # (sets, units, length): the vectors within one set are compared.
    vectors = grouped.squeeze(3) if weight.shape[2] == 1 else grouped.transpose(1, 2).flatten(0, 1)
    _, units, length = vectors.shape
    if units < 2 or length < 2:
        return None
    means = []
    for block in vectors.split(max(1, _BLOCK_ENTRIES // (8 * units * max(units, length)))):
        block = block.to(torch.promote_types(block.dtype, torch.float32))
        largest = block.abs().amax(2, keepdim=True)
        alive = (largest > 0).sum((1, 2))
        scaled = (block / largest.masked_fill(largest == 0, 1)).float()
        directions = torch.nn.functional.normalize(scaled, dim=2)
        cosines = directions @ directions.mT
        cosines.diagonal(dim1=1, dim2=2).zero_()
        means.append((cosines.abs_().sum((1, 2)).double() / (alive * (alive - 1)))[alive > 1])
    defined = torch.cat(means)
    return float(defined.mean()) if len(defined) else None
