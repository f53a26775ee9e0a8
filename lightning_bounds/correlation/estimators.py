"""Statistics of weight matrices. All are diagnostics: theory suggests them, and they guarantee nothing.

For h units shared by two layers, `incoming` (h x p) holds each unit's incoming weights and `outgoing` (h x q) its
outgoing ones. A statistic that is undefined is NaN, never 0. Each is a tensor on the weights' device, so that all of a
model's can be read with one wait. The functions take a batch of layers or pairs and give a value for each; only small
ones may come several at a time, since those are copied whole.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lightning_bounds.isolation.devices import block_entries, is_host

MAX_UNITS = 2048
_BLOCK_ENTRIES = 1 << 20
_STRIP_ROWS = 128
_EXACT_UNITS = 128


def sample_units(count: int) -> Tensor | slice:
    """All units, or a fixed random `MAX_UNITS` of them."""
    if count <= MAX_UNITS:
        return slice(None)
    return torch.randperm(count, generator=torch.Generator().manual_seed(0), device="cpu")[:MAX_UNITS]


@dataclass(frozen=True)
class IndexedRows:
    """A matrix that is read in blocks and never copied whole. Row i joins the slices `source[index[i]]`.

    `index` is on the host.
    """

    source: Tensor
    index: Tensor

    @property
    def columns(self) -> int:
        return self.index.shape[1:].numel() * self.source.shape[1:].numel()

    def whole(self) -> Tensor:
        return self.selected(self.source).reshape(len(self.index), -1)

    def selected(self, part: Tensor) -> Tensor:
        """The chosen slices of some columns of `source`."""
        return part if self._device_index is None else part.index_select(0, self._device_index)

    @cached_property
    def _device_index(self) -> Tensor | None:
        index = self.index.flatten()
        is_all = torch.equal(index, torch.arange(len(self.source), device=index.device))
        return None if is_all else index.to(self.source.device)


# Matrices of one type, on one device, with equally many rows.
Matrices = Sequence[IndexedRows]


def _column_blocks(matrices: Matrices, dtype: torch.dtype = torch.float64) -> Iterator[Tensor]:
    """Blocks of whole columns, as (matrices, rows, columns). They are new tensors, free to be overwritten."""
    if len(matrices) > 1:  # Columns of zeros change no statistic.
        yield pad_sequence([matrix.whole().T for matrix in matrices], batch_first=True).to(dtype).mT
        return
    matrix, source = matrices[0], matrices[0].source
    entries = block_entries(source.numel(), source.device, on_host=_BLOCK_ENTRIES)
    for part in source.split(max(1, entries // max(1, matrix.index.numel() * source.shape[2:].numel())), dim=1):
        # The copy keeps the source's layout, since transposing is slow and matrix products do not need it.
        yield matrix.selected(part).to(dtype, copy=True).reshape(1, len(matrix.index), -1)


def _upper_products(blocks: Iterable[Tensor]) -> list[Tensor]:
    """The rows' inner products over (sets, rows, columns) blocks, as strips that start on the diagonal.

    Leaving out what lies below it saves almost half of the work.
    """
    strips: list[Tensor] = []
    for block in blocks:
        for number, start in enumerate(range(0, block.shape[1], _STRIP_ROWS)):
            factors = block[:, start : start + _STRIP_ROWS], block[:, start:].mT
            if number < len(strips):
                strips[number].baddbmm_(*factors)
            else:
                strips.append(torch.bmm(*factors))
    return strips


def _gram(matrices: Matrices) -> list[Tensor]:
    """The rows' inner products. The host multiplies many rows in float32, at half the cost, if they fit its range."""

    def strips(dtype: torch.dtype) -> list[Tensor]:
        return [strip.double() for strip in _upper_products(_column_blocks(matrices, dtype))]

    rows = matrices[0]
    if len(rows.index) > _EXACT_UNITS and rows.source.dtype != torch.float64 and is_host(rows.source.device):
        narrow = strips(torch.float32)
        if all(bool((strip.diagonal(0, 1, 2).log10().abs() < 20).all()) for strip in narrow):
            return narrow
        del narrow
    return strips(torch.float64)


def _inner_product(first: list[Tensor], second: list[Tensor]) -> Tensor:
    """The Frobenius inner product of each two symmetric matrices with a zero diagonal, from their upper strips."""
    return 2 * torch.stack([(one * other).sum((1, 2)) for one, other in zip(first, second, strict=True)]).sum(0)


def _centre_cosines(gram: list[Tensor], weights: Tensor, count: Tensor) -> None:
    """In place, from inner products to the cosines between distinct rows, centred as the unbiased HSIC needs.

    Each row of `weights` is 1 / length for the `count` rows that take part, and 0 for the others.
    """
    bands = [slice(start, start + _STRIP_ROWS) for start in range(0, weights.shape[1], _STRIP_ROWS)]
    margins = torch.zeros_like(weights)
    for rows, strip in zip(bands, gram, strict=True):
        strip.mul_(weights[:, None, rows.start :]).mul_(weights[:, rows, None])[..., :_STRIP_ROWS].triu_(1)
        margins[:, rows.start :] += strip.sum(1)
        margins[:, rows] += strip.sum(2)
    margins /= count[:, None] - 2
    takes_part = weights.sign()
    margins -= takes_part * margins.sum(1, keepdim=True) / (2 * (count[:, None] - 1))
    factors, partners = torch.stack([margins, takes_part], 2), torch.stack([takes_part, margins], 1)
    for rows, strip in zip(bands, gram, strict=True):
        strip.baddbmm_(factors[:, rows], partners[..., rows.start :], alpha=-1)[..., :_STRIP_ROWS].triu_(1)


def rounding_noise(dtype: torch.dtype, length: int) -> float:
    """The size of the cosines that rounding to `dtype` leaves between orthogonal vectors of this length."""
    return max(1e-6, torch.finfo(dtype).eps / math.sqrt(length))


def alignment(incoming: Matrices, outgoing: Matrices) -> Tensor:
    """Linear CKA, with the unbiased HSIC estimator, between the units' incoming and outgoing directions.

    It is near 0 for independent weights (spread about 1.5 / h), 1 when the two are equal, and unchanged by permuting
    or positively rescaling the units. Units of zero norm are dropped. It is undefined for fewer than four units, and
    when all directions on one side make the same angle with each other, as orthogonal ones do.

    >>> weights, units = torch.randn(8, 5, generator=torch.Generator().manual_seed(0)), torch.arange(8)
    >>> round(alignment([IndexedRows(weights, units)], [IndexedRows(3 * weights, units)]).item(), 6)
    1.0
    """
    grams = _gram(incoming), _gram(outgoing)
    lengths = torch.stack([torch.cat([strip.diagonal(0, 1, 2) for strip in gram], 1) for gram in grams]).sqrt()
    alive = (lengths > 0).all(0)
    count = alive.sum(1)
    is_defined, norms = count >= 4, []
    for side, gram, own in zip((incoming, outgoing), grams, lengths, strict=True):
        _centre_cosines(gram, torch.where(alive, 1 / own, 0.0), count)
        norms.append(_inner_product(gram, gram).sqrt())
        noises = (rounding_noise(rows.source.dtype, rows.columns) for rows in side)
        is_defined &= norms[-1] / count > torch.stack([own.new_full((), noise) for noise in noises])
    return torch.where(is_defined, _inner_product(*grams) / (norms[0] * norms[1]), math.nan)


def _mean_standardised_column(matrices: Matrices) -> Tensor:
    """A row for each matrix. It is NaN if every column is constant."""
    total = matrices[0].source.new_zeros(len(matrices), len(matrices[0].index), 1, dtype=torch.float64)
    count = total.new_zeros(len(matrices))
    for block in _column_blocks(matrices):
        centred = block.sub_(block[:, :1].clone())  # A constant column becomes exactly 0.
        lengths = centred.sub_(centred.mean(1, keepdim=True)).square().sum(1).sqrt()
        total.baddbmm_(centred, torch.where(lengths > 0, 1 / lengths, 0.0)[..., None])
        count += lengths.count_nonzero(1)
    return total[..., 0] / count[:, None]


def pearson_and_cosine(incoming: Matrices, outgoing: Matrices) -> tuple[Tensor, Tensor]:
    """The mean Pearson correlation across the units between an incoming and an outgoing column, and a cosine.

    The first is the inner product of the two sides' mean standardised columns, without the constant columns. The second
    is their cosine, a correlation that a Gaussian can have. It is undefined where a side's columns cancel, as those of
    two opposite outputs do.
    """
    first, second = _mean_standardised_column(incoming), _mean_standardised_column(outgoing)
    product, lengths = (first * second).sum(1), torch.stack([first, second]).norm(dim=2)
    return product, torch.where(lengths.amin(0) > 1e-6, product / lengths.prod(0), math.nan)


def _mean_absolute_cosines(vectors: Tensor, entries: int) -> Tensor:
    """The mean absolute cosine within each set of (sets, units, length); NaN without two nonzero sampled vectors."""
    chosen, units = sample_units(vectors.shape[1]), min(vectors.shape[1], MAX_UNITS)
    parts = vectors.split(max(1, entries // units), dim=2)
    lengths = torch.stack([part[:, chosen].double().norm(dim=2, keepdim=True) for part in parts]).norm(dim=0)
    divisor = lengths.masked_fill(lengths == 0, 1)
    # Float32 is faster, but near its ends it would lose a length's digits.
    if is_host(vectors.device) and bool((divisor.log10().abs() < 30).all()):
        divisor = divisor.to(torch.promote_types(vectors.dtype, torch.float32))
    total: Tensor = lengths.new_zeros(len(vectors))
    for strip in _upper_products((part[:, chosen] / divisor).float().contiguous() for part in parts):
        strip[:, :, :_STRIP_ROWS].triu_(1)
        total += strip.abs_().sum((1, 2))
    alive: Tensor = lengths.count_nonzero((1, 2))
    return 2 * total / (alive * (alive - 1))


def compared_vectors(weight: Tensor, groups: int) -> Tensor:
    """(sets, units, length): a group's units or, with several kernel positions, their filters for one input channel."""
    grouped: Tensor = weight.unflatten(0, (groups, -1))
    return grouped.squeeze(3) if weight.shape[2] == 1 else grouped.transpose(1, 2).flatten(0, 1)


def within_layer_correlation(weights: Sequence[Tensor], groups: int = 1) -> Tensor:
    """The mean absolute cosine between the incoming weights of distinct units.

    The `weights` all have one shape, (units, inputs, kernel positions). With more than one position, the filters are
    compared per input channel and the results averaged. Independent weights of length M give about sqrt(2 / (pi M)).
    Zero vectors are left out, only units of one group are compared, and M = 1 has no value.

    >>> round(within_layer_correlation([torch.tensor([[[1.0], [0.0]], [[-1.0], [1.0]]])]).item(), 4)
    0.7071
    """
    weight = weights[0] if len(weights) == 1 else torch.cat(list(weights))
    vectors = compared_vectors(weight, len(weights) * groups)
    _, units, length = vectors.shape
    if units < 2 or length < 2:
        return weight.new_full((len(weights),), math.nan)
    entries = block_entries(weight.numel(), weight.device, on_host=_BLOCK_ENTRIES)
    blocks = vectors.split(max(1, 2 * entries // (units * max(units, length))))
    return torch.cat([_mean_absolute_cosines(block, entries) for block in blocks]).view(len(weights), -1).nanmean(1)
