"""Plug-in estimates of the mutual information with a pair's mask bit, for many pairs at once."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def count_tables(rows: Array, states: Array, masks: Array, shape: tuple[int, int]) -> Array:
    """How often each state came with each bit, as (bit, state, row), where `shape` is (states, rows)."""
    cells = (masks * shape[0] + states) * shape[1] + rows
    return np.bincount(cells.ravel(), minlength=2 * shape[0] * shape[1]).reshape(2, *shape)


def mutual_information(tables: Array) -> Array:
    """In nats, for each row of counts (bit, state, row). Independent counts give exactly 0.

    >>> mutual_information(np.array([[[2, 1], [0, 1]], [[0, 1], [2, 1]]])).round(4).tolist()
    [0.6931, 0.0]
    """
    by_bit = tables.sum(1, keepdims=True)
    runs = by_bit.sum(0)[0]
    ratios = np.divide(tables * runs, by_bit * tables.sum(0), out=np.ones(tables.shape), where=tables > 0)
    information: Array = np.maximum((tables * np.log(ratios)).sum((0, 1)) / runs, 0)
    return information


def information_without_one(tables: Array) -> Array:
    """For each cell of the counts (bit, state, row), its row's information after one run is taken out of that cell.

    With h(n) = n ln n, the runs times the information is the sum of h over the cells, less its sums over both margins,
    plus h(runs). Taking out a run changes one term of each.
    """

    def h(counts: Array) -> Array:
        return np.asarray(counts * np.log(np.maximum(counts, 1)))

    runs = tables.sum((0, 1))
    cell, bit, state, total = (h(n) - h(n - 1) for n in (tables, tables.sum(1, keepdims=True), tables.sum(0), runs))
    return np.asarray(np.maximum(runs * mutual_information(tables) - cell + bit + state - total, 0) / (runs - 1))


def prediction_states(predictions: Array) -> Array:
    """Both predictions (side, pair, run) as one number, from 0 up in each pair, so that tables stay small."""
    first, second = predictions
    values = first * (second.max() + 1) + second
    order = values.argsort(1)
    ordered = np.take_along_axis(values, order, 1)
    ranks = np.zeros(values.shape, np.int64)
    np.cumsum(ordered[:, 1:] != ordered[:, :-1], axis=1, out=ranks[:, 1:])
    states = np.empty_like(ranks)
    np.put_along_axis(states, order, ranks, 1)
    return states
