"""Statistics of weight matrices. All are diagnostics: theory suggests them, and they guarantee nothing.

For h units shared by two layers, `incoming` (h x p) holds each unit's incoming weights and `outgoing` (h x q) its
outgoing ones. A statistic that is undefined is NaN, never 0. Each is a tensor on the weights' device, so that all of a
model's can be read with one wait. The functions take a batch of layers or pairs and give a value for each; only small
ones may come several at a time, since those are copied whole.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_bounds.correlation.batches import padded, size_class
from lightning_bounds.correlation.chance import SHUFFLED_UNITS, RandomSigns
from lightning_bounds.isolation.devices import block_entries, is_host

MAX_UNITS = 2048
_BLOCK_ENTRIES = 1 << 20
_STRIP_ROWS = 128
_EXACT_UNITS = 128
_MANY_SETS = 16  # A layer with more gets enough shuffled cosines from a quarter of the usual units.


def sample_units(count: int) -> Tensor | slice:
    """All units, or a fixed random `MAX_UNITS` of them."""
    if count <= MAX_UNITS:
        return slice(None)
    return torch.randperm(count, generator=torch.Generator().manual_seed(0), device="cpu")[:MAX_UNITS]


@dataclass(frozen=True)
class IndexedRows:
    """A matrix that is read in blocks and never copied whole. Row i joins the slices `source[index[i]]`.

    `index` is on the host. Without one, row i is `source[i]`.
    """

    source: Tensor
    index: Tensor | None = None

    @cached_property
    def rows(self) -> int:
        return (self.source if self.index is None else self.index).shape[0]

    @cached_property
    def columns(self) -> int:
        return math.prod(self.source.shape[1:]) * (1 if self.index is None else math.prod(self.index.shape[1:]))

    def whole(self) -> Tensor:
        return self.selected(self.source).reshape(self.rows, -1)

    def selected(self, part: Tensor) -> Tensor:
        """The chosen slices of some columns of `source`."""
        return part if self._device_index is None else part.index_select(0, self._device_index)

    @cached_property
    def _device_index(self) -> Tensor | None:
        return None if self.index is None else self.index.flatten().to(self.source.device)


class Matrices:
    """Matrices of one type on one device. Several are padded with zeros to one shape, which changes no statistic."""

    def __init__(self, *members: IndexedRows) -> None:
        self.members = members

    @cached_property
    def _padded(self) -> Tensor:
        return padded([own.selected(own.source).reshape(1, own.rows, -1) for own in self.members], torch.float64)

    def column_blocks(self, dtype: torch.dtype = torch.float64) -> Iterator[Tensor]:
        """Blocks of whole columns, as (matrices, rows, columns). They are new tensors, free to be overwritten."""
        if len(self.members) > 1:
            yield self._padded.to(dtype, copy=True)
            return
        matrix, source = self.members[0], self.members[0].source
        entries = block_entries(source.numel(), source.device, on_host=_BLOCK_ENTRIES)
        for part in source.split(max(1, entries * source.shape[1] // max(1, matrix.rows * matrix.columns)), dim=1):
            # The copy keeps the source's layout, since transposing is slow and matrix products do not need it.
            yield matrix.selected(part).to(dtype, copy=True).reshape(1, matrix.rows, -1)

    def per_member(self, numbers: list[float]) -> Tensor:
        """The numbers on the members' device. Equal ones need no transfer, for which the host would wait."""
        source = self.members[0].source
        if len(set(numbers)) == 1:
            return source.new_full((len(numbers),), numbers[0], dtype=torch.float64)
        return torch.tensor(numbers, dtype=torch.float64, device="cpu").to(source.device)


def _add_upper_products(strips: list[Tensor], block: Tensor) -> None:
    """Add the rows' inner products in (sets, rows, columns) to strips that start on the diagonal, or start those.

    Leaving out what lies below it saves almost half of the work.
    """
    rows = block.shape[1]
    for number, start in enumerate(range(0, rows, _STRIP_ROWS)):
        band, rest = (block[:, start : start + _STRIP_ROWS], block[:, start:]) if rows > _STRIP_ROWS else (block, block)
        if number < len(strips):
            strips[number].baddbmm_(band, rest.mT)
        else:
            strips.append(torch.bmm(band, rest.mT))


def _without_diagonal(strip: Tensor) -> Tensor:
    """In place, only the entries for two distinct rows, each once."""
    (strip[..., :_STRIP_ROWS] if strip.shape[2] > _STRIP_ROWS else strip).triu_(1)
    return strip


def gram_strips(matrices: Matrices) -> list[Tensor]:
    """The rows' inner products. The host multiplies many rows in float32, at half the cost, if they fit its range."""

    def strips(dtype: torch.dtype) -> list[Tensor]:
        found: list[Tensor] = []
        for block in matrices.column_blocks(dtype):
            _add_upper_products(found, block)
        return [strip.double() for strip in found]

    first = matrices.members[0]
    if first.rows > _EXACT_UNITS and first.source.dtype != torch.float64 and is_host(first.source.device):
        narrow = strips(torch.float32)
        if all(bool((strip.diagonal(0, 1, 2).log10().abs() < 20).all()) for strip in narrow):
            return narrow
        del narrow
    return strips(torch.float64)


def _norm(strips: list[Tensor]) -> Tensor:
    """The Frobenius norm of each matrix's strips."""
    norms: list[Tensor] = [torch.linalg.vector_norm(strip, dim=(1, 2)) for strip in strips]
    return reduce(torch.hypot, norms)


def _bands(gram: list[Tensor]) -> Iterator[tuple[slice, Tensor]]:
    return ((slice(number * _STRIP_ROWS, (number + 1) * _STRIP_ROWS), strip) for number, strip in enumerate(gram))


def _largest_earlier(cosines: list[Tensor]) -> Tensor:
    """For each row, its largest absolute cosine with an earlier one."""
    largest = cosines[0].abs().amax(1)
    for rows, strip in islice(_bands(cosines), 1, None):
        largest[:, rows.start :].clamp_(min=strip.abs().amax(1))
    return largest


def _centre(cosines: list[Tensor], takes_part: Tensor, count: Tensor) -> None:
    """In place, as the unbiased HSIC needs. Each row of `takes_part` is 1 for `count` rows and 0 for the others."""
    margins = torch.zeros_like(takes_part)
    for rows, strip in _bands(cosines):
        margins[:, rows.start :].add_(strip.sum(1))
        margins[:, rows].add_(strip.sum(2))
    margins /= count - 2
    margins -= takes_part * margins.sum(1, keepdim=True) / (2 * count - 2)
    factors, partners = torch.stack([margins, takes_part], 2), torch.stack([takes_part, margins], 1)
    for rows, strip in _bands(cosines):
        _without_diagonal(strip.baddbmm_(factors[:, rows], partners[..., rows.start :], alpha=-1))


def rounding_noise(dtype: torch.dtype, length: int) -> float:
    """The size of the cosines that rounding to `dtype` leaves between orthogonal vectors of this length."""
    return max(1e-6, torch.finfo(dtype).eps / math.sqrt(length))


class Alignment(NamedTuple):
    """For each pair, its alignment and what was found on the way."""

    value: Tensor
    spread_of_terms: Tensor  # The value is a sum over pairs of units. This is the root of the terms' summed squares.
    live_units: Tensor
    lengths: Tensor  # Of the incoming and the outgoing weights, as (2, pairs, units).
    closest: Tensor  # Each unit's largest absolute cosine with an earlier one, in incoming weights.


def alignment(incoming: Matrices, outgoing: Matrices) -> Alignment:
    """Linear CKA, with the unbiased HSIC estimator, between the units' incoming and outgoing directions.

    It is near 0 for independent weights, 1 when the two are equal, and unchanged by permuting or positively rescaling
    the units. Units of zero norm are dropped. It is undefined for fewer than four units, and when all directions on
    one side make the same angle with each other, as orthogonal ones do.

    >>> weights = torch.randn(8, 5, generator=torch.Generator().manual_seed(0))
    >>> round(alignment(Matrices(IndexedRows(weights)), Matrices(IndexedRows(3 * weights))).value.item(), 6)
    1.0
    """
    grams = gram_strips(incoming), gram_strips(outgoing)
    lengths = torch.stack([torch.cat([strip.diagonal(0, 1, 2) for strip in gram], 1) for gram in grams]).sqrt()
    alive = lengths.amin(0) > 0
    for gram, scales in zip(grams, torch.where(alive, lengths.reciprocal(), 0.0), strict=True):
        for rows, strip in _bands(gram):
            _without_diagonal(strip.mul_(scales[:, None, rows.start :]).mul_(scales[:, rows, None]))
    closest, takes_part = _largest_earlier(grams[0]), alive.double()
    count = takes_part.sum(1)
    is_defined, norms = count >= 4, []
    for side, cosines in zip((incoming, outgoing), grams, strict=True):
        _centre(cosines, takes_part, count[:, None])
        norms.append(math.sqrt(2) * _norm(cosines))
        noise = side.per_member([rounding_noise(own.source.dtype, own.columns) for own in side.members])
        is_defined &= norms[-1] > noise * count
    scale = torch.where(is_defined, 2 / (norms[0] * norms[1]), math.nan)
    terms = [one.mul_(other) for one, other in zip(*grams, strict=True)]
    value = scale * reduce(torch.add, (strip.sum((1, 2)) for strip in terms))
    return Alignment(value, scale * _norm(terms), count, lengths, closest)


def _mean_standardised_column(matrices: Matrices, shares: Tensor) -> Tensor:
    """A row for each matrix. It is NaN if every column is constant. `shares` is 1 / rows, and 0 in the padding."""
    totals, counts, is_real = [], [], shares.sign().mT
    for block in matrices.column_blocks():
        centred = block.sub_(block[:, :1].clone())  # A constant column becomes exactly 0.
        centred.sub_(shares @ centred)
        lengths = (centred.mul_(is_real) if len(block) > 1 else centred).square().sum(1, keepdim=True).sqrt()
        totals.append(centred @ torch.where(lengths > 0, lengths.reciprocal(), 0.0).mT)
        counts.append(lengths.count_nonzero(2))
    return reduce(torch.add, totals).squeeze(2) / reduce(torch.add, counts)


def pearson_and_cosine(incoming: Matrices, outgoing: Matrices) -> tuple[Tensor, Tensor, Tensor]:
    """The mean Pearson correlation across the units between an incoming and an outgoing column, and a cosine.

    The first is the inner product of the two sides' mean standardised columns, without the constant columns. The second
    is their cosine, a correlation that a Gaussian can have. It is undefined where a side's columns cancel, as those of
    two opposite outputs do. The third result is the product of their lengths.
    """
    sizes: list[float] = [own.rows for own in incoming.members]
    rows = incoming.per_member(sizes).view(-1, 1, 1)
    shares = (torch.arange(max(sizes), device=rows.device) < rows) / rows
    means = torch.stack([_mean_standardised_column(side, shares) for side in (incoming, outgoing)])
    product, lengths = means.prod(0).sum(1), torch.linalg.vector_norm(means, dim=2)
    scale = lengths.prod(0)
    return product, torch.where(lengths.amin(0) > 1e-6, product / scale, math.nan), scale


def _mean_absolute(cosines: list[Tensor], alive: Tensor) -> Tensor:
    """Within each set, averaged over the draws if the strips hold several."""
    total = reduce(torch.add, (_without_diagonal(strip).abs_().sum((1, 2)).double() for strip in cosines))
    count = alive.sum((1, 2))
    return 2 * total.view(-1, len(count)).mean(0) / (count * (count - 1))


def _within_sets(vectors: Tensor, entries: int, signs: RandomSigns, draws: int, step: int) -> Tensor:
    units = vectors.shape[1]
    chosen, width = sample_units(units), max(1, entries // min(units, MAX_UNITS))
    parts = vectors.split(width, dim=2)
    norms = (torch.linalg.vector_norm(part[:, chosen].double(), dim=2, keepdim=True) for part in parts)
    lengths = reduce(torch.hypot, norms)
    alive = lengths != 0
    divisor = torch.where(alive, lengths, 1.0)
    # Float32 is faster, but near its ends it would lose a length's digits.
    if is_host(vectors.device) and bool(divisor.log10().abs().max() < 30):
        divisor = divisor.to(torch.promote_types(vectors.dtype, torch.float32))
    cosines, shuffled = list[Tensor](), list[Tensor]()
    for number, part in enumerate(parts):
        directions = (part[:, chosen] / divisor).float().contiguous()
        _add_upper_products(cosines, directions)
        _add_upper_products(shuffled, signs.applied(directions[:, ::step], number * width, draws))
    size = lengths.sum((1, 2))
    if units > MAX_UNITS:
        size += vectors.amax().double() - vectors.amin().double()
    return torch.stack([_mean_absolute(cosines, alive), _mean_absolute(shuffled, alive[:, ::step]), size], 1)


def compared_vectors(weight: Tensor, groups: int) -> Tensor:
    """(sets, units, length): a group's units or, with several kernel positions, their filters for one input channel."""
    if groups == 1:
        return weight.permute(2, 0, 1) if weight.shape[2] == 1 else weight.transpose(0, 1)
    grouped: Tensor = weight.unflatten(0, (groups, -1))
    return grouped.squeeze(3) if weight.shape[2] == 1 else grouped.transpose(1, 2).flatten(0, 1)


def within_layer_correlation(layers: Sequence[Tensor], signs: RandomSigns) -> Tensor:
    """The mean absolute cosine between distinct units, for each set of the layers' `compared_vectors`.

    Each set's row has that mean, the same under shuffled signs, and a number that is finite if all weights are. Zero
    vectors are left out, and without two others the means are NaN. Independent weights of length M give about
    sqrt(2 / (pi M)). The shuffles take evenly spaced units of a wide layer, and a narrow one several times.

    >>> found = within_layer_correlation([torch.tensor([[[1.0, 0.0], [-1.0, 1.0]]])], RandomSigns(2))
    >>> round(found[0, 0].item(), 4)
    0.7071
    """
    vectors = layers[0] if len(layers) == 1 else padded(layers, layers[0].dtype)
    sets, units, length = vectors.shape
    has_many_sets = len(layers) == 1 and sets > _MANY_SETS
    step = math.ceil(min(units, MAX_UNITS) / (SHUFFLED_UNITS // 4 if has_many_sets else SHUFFLED_UNITS))
    draws = max(1, SHUFFLED_UNITS // 2 // size_class(units))
    entries = block_entries(vectors.numel(), vectors.device, on_host=_BLOCK_ENTRIES) // draws
    blocks = vectors.split(max(1, 2 * entries // (units * max(units, length))))
    return torch.cat([_within_sets(block, entries, signs, draws, step) for block in blocks])
