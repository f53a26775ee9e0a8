"""A supersample's gap and bounds again and again: with the masks permuted, and with one run left out.

All four are sums over pairs, so a few shuffles of each pair's bits combine into any number of permutations.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from lightning_bounds.classwise.information import (
    Array,
    count_tables,
    information_without_one,
    mutual_information,
    prediction_states,
)

# Of each pair's bits. The test is exact with any number; with 15 it loses about 3% of its z-score.
_SHUFFLES = 15
_BLOCK_ENTRIES = 1 << 18


@dataclass(frozen=True)
class Runs:
    """The arrays of a supersample. `groups` is None for specificity, where class c has the group Y != c."""

    predictions: Array
    labels: Array
    masks: Array
    groups: Array | None

    def members_and_losses(self, pairs: slice, count: int) -> Iterator[tuple[Array, Array, Array]]:
        """Each pair once for every group that it touches, in rounds. A round gives each pair's group or -1, which of
        its examples belong to that, as (side, pair), and their losses, as (side, pair, run)."""
        predictions, labels = self.predictions[:, pairs].T, self.labels[pairs].T
        if self.groups is None:
            for label in range(count):
                yield np.where((labels != label).any(0), label, -1), labels != label, predictions == label
        else:
            left, right = groups = self.groups[pairs].T
            for group in (left, np.where(left == right, -1, right)):
                yield group, groups == group, predictions != labels[..., None]


def resampled_sums(runs: Runs, count: int, permutations: int, generator: np.random.Generator) -> Array:
    """The sums over pairs, as (group, the gap and the three bounds, resample), before they are divided by the size.

    The resamples are the runs as they are, then the permutations, then the runs without each one in turn. The gap
    has only the last kind.
    """
    width = 1 + permutations + len(runs.masks)
    sums = torch.zeros(4, count, width, dtype=torch.float64, device="cpu")
    step = max(1, _BLOCK_ENTRIES // width)
    for start in range(0, len(runs.labels), step):
        pairs = slice(start, start + step)
        real = runs.masks[:, pairs].T.astype(np.int64)
        bits = np.stack([real, *(generator.permuted(real, axis=1) for _ in range(_SHUFFLES))])
        # The real bits are among the choices. Under the null they are one of equals, which makes the test exact.
        choices = generator.integers(len(bits), size=(len(real), 1 + permutations))
        choices[:, 0] = 0
        f_terms = _bound_terms(prediction_states(runs.predictions[:, pairs].T.astype(np.int64)), bits, choices)
        for group, members, losses in runs.members_and_losses(pairs, count):
            _add(sums[3], group[group >= 0], f_terms[group >= 0])
            if (rows := (group >= 0) & losses.any((0, 2))).any():
                first, second = losses[:, rows].astype(np.int64)
                differences = members[0, rows, None] * first - members[1, rows, None] * second
                chosen = bits[:, rows], choices[rows]
                _add(sums[0, :, 1 + permutations :], group[rows], _gap_terms_without_one(differences, real[rows]))
                _add(sums[1], group[rows], _bound_terms(differences + 1, *chosen))
                _add(sums[2], group[rows], _bound_terms(2 * first + second, *chosen))
    return sums.numpy().swapaxes(0, 1)


def _add(sums: torch.Tensor, groups: Array, terms: Array) -> None:
    sums.index_add_(0, torch.from_numpy(groups), torch.from_numpy(terms))  # Far quicker than NumPy's `add.at`.


def _gap_terms_without_one(differences: Array, bits: Array) -> Array:
    """Each pair's mean of (2 U - 1) D over the other runs, as (pair, run)."""
    by_run = (2 * bits - 1) * differences
    return np.asarray((by_run.sum(1, keepdims=True) - by_run) / (by_run.shape[1] - 1))


def _bound_terms(states: Array, bits: Array, choices: Array) -> Array:
    """Each pair's sqrt(2 I(state; U)), as (pair, resample)."""
    rows, shape = np.arange(len(states))[:, None], (int(states.max()) + 1, len(states))
    tables = [count_tables(rows, states, shuffled, shape) for shuffled in bits]
    terms = np.sqrt(2 * np.stack([mutual_information(table) for table in tables], 1))
    without_one = np.sqrt(2 * information_without_one(tables[0]))[bits[0], states, rows]
    return np.hstack([np.take_along_axis(terms, choices, 1), without_one])
