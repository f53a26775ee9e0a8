"""The rule for linear layers and convolutions: P becomes the sum over the taps t of `K_t P K_t^T / p_t`."""

import math
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from lightning_bounds.errors import CannotMeasureError
from lightning_bounds.spectral import gram
from lightning_bounds.spectral.eigenvalues import EPS, proved_factor, proved_largest
from lightning_bounds.spectral.gram import Gram, concatenated, scale_error, shares

# A larger layer is taken in blocks of rows, which bounds the entries held at once and the products of rows.
_BLOCK_ENTRIES = 1 << 24
_MOST_PRODUCTS = 1 << 35
_CACHED_ENTRIES = 1 << 18
# Scales within e^-200 of the largest, times any float32 weight, have squares within the range of float64.
_SPREAD = 200.0
_TINY = 1e-200
# Products with a triangular factor or result skip its other half, in tiles of this size.
_TILE = 128


def require_finite(largest: float) -> None:
    if not largest < math.inf:
        raise CannotMeasureError("A weight or constant of the model is NaN or infinite, so it has no finite bound.")


def _scaled(weight: Tensor, logs: Tensor, dims: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """`weight * exp(logs)` as float64 values, and the logarithms of factors that were taken out of them.

    Each factor serves a slice along `dims`. No slice's largest entry underflows when it is squared.
    """
    values = weight.to(torch.float64, memory_format=torch.contiguous_format, copy=True)
    top = logs.max()
    relative = logs - top
    if weight.dtype != torch.float64 and relative.nan_to_num(-math.inf, neginf=0.0).min().item() > -_SPREAD:
        return values.mul_(relative.exp_()), top
    sizes = values.abs().log_().add_(logs)
    tops = sizes.amax(dims, keepdim=True).nan_to_num_(math.nan, math.nan, 0.0)
    return sizes.sub_(tops).exp_().copysign_(values), tops.flatten()


def _blocks(tensor: Tensor, rows: int) -> tuple[Tensor, ...]:
    return (tensor,) if rows >= tensor.shape[1] else tensor.split(rows, 1)


def _congruence(rows: Tensor, matrix: Tensor | None) -> Tensor:
    """The sum over the taps of `K_t @ matrix @ K_t.T`, for the block-diagonal K_t that `rows` holds."""
    groups, outputs, _, inputs = rows.shape
    flat = rows.view(groups * outputs, -1)
    if groups == 1:
        if matrix is not None and inputs > _TILE:
            return _square(_times_triangle(rows.view(-1, inputs), proved_factor(matrix)).view_as(flat))
        return _symmetric_product(flat if matrix is None else (rows @ matrix).view_as(flat), flat)
    if matrix is None:
        matrix = rows.new_ones(groups * inputs).diag()
    if inputs == 1:
        return _square(flat).mul_(matrix.repeat_interleave(outputs, 0).repeat_interleave(outputs, 1))
    blocks = matrix.reshape(groups, inputs, groups, inputs)
    terms = (torch.einsum("goi,gihj,hpj->gohp", tap, blocks, tap) for tap in rows.unbind(2))
    return _mirrored(reduce(Tensor.add_, terms).reshape(len(flat), -1))


def _symmetric_product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b.T`, which is known to be symmetric, so that little more than its lower triangle is computed."""
    if len(a) <= _TILE:
        return _mirrored(a @ b.T)
    product = a.new_empty(len(a), len(a))
    for start in range(0, len(a), _TILE):
        product[start : start + _TILE, : start + _TILE] = a[start : start + _TILE] @ b[: start + _TILE].T
    return _mirrored(product)


def _square(a: Tensor) -> Tensor:
    return _symmetric_product(a, a)


def _times_triangle(a: Tensor, lower: Tensor) -> Tensor:
    """`a @ lower`, written over `a`."""
    for start in range(0, len(lower), _TILE):
        a[:, start : start + _TILE] = a[:, start:] @ lower[start:, start : start + _TILE]
    return a


def _mirrored(matrix: Tensor) -> Tensor:
    return matrix.tril_().add_(matrix.tril(-1).T)


@dataclass(frozen=True)
class Layer:
    """A weight of shape (groups, outputs, taps, inputs), where each tap reads each position at most once.

    Taps that may read the same position have the same number in `classes`, and their shares p add up to 1. Without
    `classes`, no two taps do.
    """

    weight: Tensor
    classes: Tensor | None = None

    def pull(self, influence: Tensor) -> Tensor:
        by_output = influence.view(len(self.weight), -1, 1, 1)
        rows = self._rows_within(_CACHED_ENTRIES)
        parts = []
        for block, logs in zip(_blocks(self.weight, rows), _blocks(by_output, rows), strict=True):
            values, taken_out = _scaled(block, logs, (1, 2))
            parts.append(values.square_().sum((1, 2)).flatten().log_().add_(taken_out, alpha=2))
        squares = reduce(torch.logaddexp, parts)
        require_finite(squares.max().item())
        return squares / 2

    def push(self, x: Gram, before: Tensor, after: Tensor) -> Gram:
        groups, outputs, taps, inputs = self.weight.shape
        rows = min(gram.MAX_CHANNELS, self._rows_within(_BLOCK_ENTRIES), max(1, _MOST_PRODUCTS // self.weight.numel()))
        if groups > 1 or outputs <= rows:
            return self._dense(self.weight, x, after)
        if taps == 1 and inputs <= gram.MAX_CHANNELS:
            return self._tall(x, after)
        count = -(-outputs // rows)
        influences = after.tensor_split(count)
        blocks = zip(self.weight.tensor_split(count, 1), influences, strict=True)
        parts = [self._dense(block, x, influence).diagonal(influence, 2) for block, influence in blocks]
        sizes = [2 * (part.logs + influence).max() for part, influence in zip(parts, influences, strict=True)]
        return concatenated(parts, influences, sizes)

    def _rows_within(self, entries: int) -> int:
        return max(1, entries * self.weight.shape[1] // self.weight.numel())

    def _unit_rows(self, weight: Tensor, x: Gram, influence: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """`K_t diag(s) / sqrt(p_t)`, as rows of length 1 or 0 and the logarithms of their true lengths."""
        values, taken_out = _scaled(weight, x.logs.view(len(weight), 1, 1, -1), (2, 3))
        by_tap = torch.linalg.vector_norm(values, dim=3).flatten(0, 1)
        lengths = torch.linalg.vector_norm(by_tap, dim=1)
        factors: Tensor | float = 1.0
        if self.classes is not None and influence is not None:
            weights = shares(lengths.log().add_(taken_out).add_(influence)).div_(lengths.clamp(min=_TINY))
            sizes = torch.linalg.vector_norm(by_tap * weights[:, None], dim=0).add_(1e-9)
            factors = (torch.bincount(self.classes, sizes)[self.classes] / sizes).sqrt_()
            lengths = torch.linalg.vector_norm(by_tap * factors, dim=1)
        values.mul_((factors / lengths.clamp(min=_TINY)[:, None]).view(*weight.shape[:2], -1, 1))
        return values, lengths.log_().add_(taken_out)

    def _error(self, x: Gram, terms: int) -> float:
        """The rounding of `a @ x.matrix @ b` for unit rows a and b, when it is added up from that many terms."""
        largest_product = 1 if x.matrix is None else self.weight.shape[3]
        return largest_product * (4 * EPS * terms + 2 * scale_error(x.logs))

    def _dense(self, weight: Tensor, x: Gram, influence: Tensor) -> Gram:
        rows, logs = self._unit_rows(weight, x, influence)
        return Gram.above(logs, _congruence(rows, x.matrix), self._error(x, weight.shape[2:].numel()))

    def _tall(self, x: Gram, influence: Tensor) -> Gram:
        """With many outputs and few inputs, `F F^T` has the largest eigenvalue of the small matrix `F^T F`."""
        blocks = self.weight.split(self._rows_within(_BLOCK_ENTRIES), 1)
        logs = torch.cat([self._unit_rows(block, x)[1] for block in blocks])
        weights = shares(2 * (logs + influence)).sqrt_()
        small = logs.new_zeros(len(x.logs), len(x.logs))
        for block, own in zip(blocks, weights.split(self._rows_within(_BLOCK_ENTRIES)), strict=True):
            small += _square(self._unit_rows(block, x)[0].view(len(own), -1).mul_(own[:, None]).T)
        if x.matrix is not None:
            factor = proved_factor(x.matrix).T
            small = _symmetric_product(factor @ small, factor)
        small.diagonal().add_(2 * self._error(x, len(logs) + len(small)) * weights.square().sum())
        return Gram.above(logs + (math.sqrt(proved_largest(small)) / weights).log_())
