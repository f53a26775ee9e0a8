"""Runs the estimators over a model's weights on their device, and brings all results to the host with one wait."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from lightning_bounds.correlation import estimators
from lightning_bounds.correlation.batches import SMALL_ENTRIES, Batches, size_class
from lightning_bounds.correlation.chance import RandomSigns
from lightning_bounds.correlation.estimators import IndexedRows, Matrices
from lightning_bounds.correlation.redundancy import UnitWeights
from lightning_bounds.errors import CannotMeasureError
from lightning_bounds.graph.adjacency import Pair
from lightning_bounds.graph.layers import Layer
from lightning_bounds.graph.nodes import Node, evaluate
from lightning_bounds.isolation.devices import HOST, float64_device, moved_together

_Sides = tuple[IndexedRows, IndexedRows]
_NUMBERS_OF_A_PAIR = 6


@dataclass(frozen=True)
class LayerStatistics:
    """The mean absolute cosine as it is and under shuffled signs, and the sizes that its KL term needs."""

    correlation: float
    shuffled: float
    units: int
    inputs: int


@dataclass(frozen=True)
class PairStatistics:
    """The estimators' results for `units` shared units of `inputs` incoming weights, and the vectors asked for."""

    alignment: float
    spread_of_terms: float
    live_units: float
    pearson: float
    cosine: float
    lengths: float
    units: int
    inputs: int
    by_unit: UnitWeights
    vectors: dict[str, np.ndarray]


@dataclass(frozen=True)
class _AddedPair:
    index: np.ndarray
    units: int
    inputs: int
    vectors: Mapping[str, Node]


class WeightReader:
    """Measures the `layers`, and any pairs added. `stored` replaces parameters that cannot be read in place."""

    def __init__(self, layers: Mapping[str, Layer], stored: Mapping[Node, Tensor] | None) -> None:
        self._layers, self._stored = layers, stored or {}
        self._small_weights: dict[Node, Tensor] = {}
        self._shapes: dict[str, torch.Size] = {}
        self._pairs: dict[str, _AddedPair] = {}
        # Whichever way a weight is stored, a compared vector is one of its first two dimensions, or its kernel.
        shapes = [layer.weight.shape for layer in layers.values()]
        signs = RandomSigns(max(max(*shape, math.prod(shape[2:])) for shape in shapes))
        self._within = Batches(partial(estimators.within_layer_correlation, signs=signs))
        self._across = Batches(_pair_table)
        for name, layer in layers.items():
            vectors = estimators.compared_vectors(self._weight(layer), layer.groups)
            sets, units, length = self._shapes[name] = vectors.shape
            kind = size_class(units), size_class(length)
            self._within.add(name, vectors, sets * kind[0] * max(kind), (kind, vectors.dtype, vectors.device))

    def _weight(self, layer: Layer) -> Tensor:
        """Large weights are not kept, since a mask or a parametrization makes a new tensor of each."""
        if (weight := self._small_weights.get(layer.node)) is None:
            weight = evaluate([layer.weight], self._stored)[0].detach()
            weight = layer.by_unit(weight.to(float64_device(weight.device)))
            if weight.numel() <= SMALL_ENTRIES:
                self._small_weights[layer.node] = weight
        return weight

    def add_pair(self, name: str, pair: Pair, vectors: Mapping[str, Node]) -> bool:
        """Whether the pair can be measured. `vectors` have an entry for each unit of its first layer."""
        if (sides := shared_rows(pair, self._weight(pair.first), self._weight(pair.second))) is None:
            return False
        incoming, outgoing = sides
        if incoming.index is None:
            index, units = np.arange(incoming.rows), incoming.rows
        else:
            index, units = incoming.index.numpy(), len(set(pair.units.tolist()) - {-1})
        self._pairs[name] = _AddedPair(index, units, incoming.columns, vectors)
        rows = size_class(incoming.rows)
        kind = rows, *((side.source.dtype, side.source.device) for side in sides)
        self._across.add(name, sides, rows * max(rows, incoming.columns, outgoing.columns), kind)
        return True

    def read(self) -> tuple[dict[str, LayerStatistics], dict[str, PairStatistics]]:
        """The statistics by name, in the order of the layers and pairs."""
        within, across = self._within.results(), self._across.results()
        vectors = evaluate([node for pair in self._pairs.values() for node in pair.vectors.values()], self._stored)
        tensors = moved_together([*within.values(), *across.values(), *vectors], HOST)
        arrays = (tensor.double().numpy() for tensor in tensors)
        layers = {name: own for names in within for name, own in self._layer_statistics(names, next(arrays))}
        rows = {name: row for names in across for name, row in zip(names, next(arrays), strict=True)}
        pairs = {
            name: _pair_statistics(pair, rows[name], {key: next(arrays)[pair.index] for key in pair.vectors})
            for name, pair in self._pairs.items()
        }
        return {name: layers[name] for name in self._layers}, pairs

    def _layer_statistics(self, names: tuple[str, ...], table: np.ndarray) -> Iterator[tuple[str, LayerStatistics]]:
        """The means over each layer's rows of `table`."""
        rows = iter(table.tolist())
        for name in names:
            sets, units, length = self._shapes[name]
            correlations, shuffled, sizes = zip(*islice(rows, sets), strict=True)
            if not math.isfinite(sum(sizes)):
                raise CannotMeasureError(f"The weight of `{self._layers[name].name}` contains NaN or infinity.")
            correlation, by_chance = (_mean_of_defined(own if length > 1 else ()) for own in (correlations, shuffled))
            yield name, LayerStatistics(correlation, by_chance, units, sets * length)

    def incoming_products(self, pair: Pair) -> np.ndarray:
        """The upper triangle of the inner products between the shared units' incoming weights."""
        sides = shared_rows(pair, self._weight(pair.first), self._weight(pair.second))
        assert sides is not None
        products, start = np.zeros((sides[0].rows, sides[0].rows)), 0
        for strip in moved_together(estimators.gram_strips(Matrices(sides[0])), HOST):
            products[start : start + strip.shape[1], start:] = strip[0].numpy()
            start += strip.shape[1]
        return products


def _mean_of_defined(values: tuple[float, ...]) -> float:
    defined = [value for value in values if not math.isnan(value)]
    return sum(defined) / len(defined) if defined else math.nan


def _pair_table(pairs: list[_Sides]) -> Tensor:
    """A row for each pair: its numbers, then three for each unit."""
    incoming, outgoing = (Matrices(*side) for side in zip(*pairs, strict=True))
    found = estimators.alignment(incoming, outgoing)
    numbers = torch.stack([*found[:3], *estimators.pearson_and_cosine(incoming, outgoing)], 1)
    return torch.cat([numbers, *found.lengths, found.closest], 1)


def _pair_statistics(pair: _AddedPair, row: np.ndarray, vectors: dict[str, np.ndarray]) -> PairStatistics:
    alignment, of_terms, live, pearson, cosine, lengths = row[:_NUMBERS_OF_A_PAIR].tolist()
    by_unit = UnitWeights(pair.index, *row[_NUMBERS_OF_A_PAIR:].reshape(3, -1)[:, : len(pair.index)])
    return PairStatistics(
        alignment, of_terms, live, pearson, cosine, lengths, pair.units, pair.inputs, by_unit, vectors
    )


def shared_rows(pair: Pair, first: Tensor, second: Tensor) -> _Sides | None:
    """Each shared unit's incoming and outgoing weights, or None if some units are read more often than others."""
    if first.shape[0] <= estimators.MAX_UNITS and pair.units.tolist() == list(range(first.shape[0])):
        return IndexedRows(first), IndexedRows(second.transpose(0, 1))
    sorted_units, columns = pair.units.sort(stable=True)
    units, readers = sorted_units[sorted_units >= 0].unique_consecutive(return_counts=True)
    if bool((readers != readers[0]).any()):
        return None
    columns = columns[sorted_units >= 0].view(len(units), -1)
    chosen = estimators.sample_units(len(units))
    return IndexedRows(first, units[chosen]), IndexedRows(second.transpose(0, 1), columns[chosen])
