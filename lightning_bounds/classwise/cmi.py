"""Bounds on the gap of each class or group, from runs on the halves of one supersample.

The idea is from Laakom, Gabbouj, Schmidhuber and Bu (arXiv 2401.02904). A pair affects two groups at most, so the
work does not grow with their number.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

import numpy as np
import torch
from torch import Tensor

from lightning_bounds.arguments import plain
from lightning_bounds.classwise.cmi_error_bars import WeightedRuns
from lightning_bounds.classwise.cmi_inputs import (
    checked_count,
    checked_indices,
    checked_probabilities,
    checked_supersample,
    group_sizes,
)
from lightning_bounds.classwise.cmi_resampling import Runs
from lightning_bounds.classwise.cmi_results import CmiBounds, PermutedBounds
from lightning_bounds.classwise.information import Array, count_tables, mutual_information, prediction_states
from lightning_bounds.isolation.devices import float64_device

Metric = Literal["error", "recall", "specificity"]

_BLOCK_ENTRIES = 1 << 15  # Runs times pairs at once: small enough to stay in the processor's cache.


@dataclass(frozen=True)
class _Block:
    """Some pairs, with the runs last: `predictions` is (side, pair, run), and `masks` is (real or permuted, ...)."""

    pairs: slice
    predictions: Array
    masks: Array

    @property
    def rows(self) -> Array:
        return np.arange(self.predictions.shape[1])[:, None]

    def tables(self, states: Array, count: int) -> list[Array]:
        return [count_tables(self.rows, states, masks, (count, len(states))) for masks in self.masks]

    def prediction_terms(self) -> Array:
        """sqrt(2 I(both predictions; U)), as (real or permuted, pair)."""
        states = prediction_states(self.predictions)
        return np.stack([_term(tables) for tables in self.tables(states, int(states.max()) + 1)])


def _blocks(predictions: Array, masks: Array, seed: int) -> Iterator[_Block]:
    # Shuffling each pair's bits over the runs cuts their tie to the predictions.
    both = np.stack([masks, np.random.default_rng(plain(seed)).permuted(masks, axis=0)])
    step = max(1, _BLOCK_ENTRIES // len(masks))
    for start in range(0, masks.shape[1], step):
        pairs = slice(start, start + step)
        parts = predictions[:, pairs].T, both[:, :, pairs].transpose(0, 2, 1)
        yield _Block(pairs, *(part.astype(np.int64, order="C") for part in parts))


def _term(tables: Array) -> Array:
    """sqrt(2 I) for each row: a pair's term in a bound."""
    return np.asarray(np.sqrt(2 * mutual_information(tables)))


def _loss_terms(tables: Array, first: Array, second: Array) -> Array:
    """Each row's held-out loss, training loss, delta-CMI term and e-CMI term.

    The tables' states are 2 L0 + L1. `first` and `second` say whether a row's two examples belong to the group.
    """
    neither, only_second, only_first, both = tables.transpose(1, 0, 2)
    runs = tables.sum((0, 1))
    first_loss, second_loss = first * (only_first + both), second * (only_second + both)
    above, below = first * (only_first + both * ~second), second * (only_second + both * ~first)
    level = neither + only_second + only_first + both - above - below
    held_out, train = (first_loss[1] + second_loss[0]) / runs, (first_loss[0] + second_loss[1]) / runs
    return np.stack([held_out, train, _term(np.stack([above, level, below], 1)), _term(tables) * (first | second)])


def _runs(predictions: Any, labels: Any, masks: Any) -> Runs:
    """Checked copies, without groups. The result keeps them, so the largest is in the narrowest type."""
    predictions, labels, masks = checked_supersample(predictions, labels, masks)
    return Runs(predictions.astype(np.min_scalar_type(int(predictions.max()))), labels, masks, None)


def _result(runs: Runs, sizes: Array, seed: int, like: Any) -> CmiBounds:
    sums = (_false_positive_sums if runs.groups is None else _error_sums)(runs, len(sizes), seed)
    device = float64_device(like.device) if isinstance(like, Tensor) else "cpu"
    size = torch.from_numpy(sizes).to(device)
    real, permuted = (torch.from_numpy(sums).to(device) / size).masked_fill(size == 0, torch.nan)
    held_out, train, delta, e, f = real
    part = WeightedRuns(runs, np.divide(1, sizes, out=np.zeros_like(sizes), where=sizes > 0))
    return CmiBounds(held_out - train, delta, e, f, PermutedBounds(*permuted[2:]), train, size, parts=(part,))


def group_cmi_bounds(
    predictions: Any,
    labels: Any,
    masks: Any,
    groups: Any,
    *,
    num_groups: int | None = None,
    group_probabilities: Any = None,
    seed: int = 0,
) -> CmiBounds:
    """Each group's held-out error minus its training error, with the three CMI bounds of `class_cmi_bounds`.

    Args:
        predictions, labels, masks, seed: As for `class_cmi_bounds`. The loss is the error against `labels`.
        groups: The group of each example, such as a sensitive attribute, as (pairs, 2). -1 means none.
        num_groups: The length of the results. By default, up to the largest group.
        group_probabilities: Each group's probability, if known. It acts as `class_probabilities` does.
    Returns: The gaps and bounds, indexed by group.

    >>> masks = torch.tensor([[0], [1]])
    >>> predictions = torch.tensor([[[0, 1]], [[1, 0]]])  # Right only on what it was trained on.
    >>> group_cmi_bounds(predictions, [[0, 0]], masks, [[-1, 1]]).gap.tolist()
    [nan, 1.0]
    """
    runs = _runs(predictions, labels, masks)
    groups = checked_indices("groups", groups, runs.labels.shape, low=-1).astype(np.int64)
    probabilities = checked_probabilities("group_probabilities", group_probabilities, is_whole=False)
    count = checked_count("num_groups", num_groups, groups, probabilities)
    examples = np.bincount(groups[groups >= 0], minlength=count)
    sizes = group_sizes("group_probabilities", examples, len(groups), probabilities)
    return _result(replace(runs, groups=groups), sizes, seed, predictions)


def class_cmi_bounds(
    predictions: Any,
    labels: Any,
    masks: Any,
    *,
    metric: Metric = "error",
    num_classes: int | None = None,
    class_probabilities: Any = None,
    seed: int = 0,
) -> CmiBounds:
    """Each class's held-out error minus its training error, with its delta-CMI, e-CMI and f-CMI bounds.

    With the 0-1 loss L, D_i = 1{Y_i0 = y} L_i0 - 1{Y_i1 = y} L_i1, and n_y half the count of y among all labels,

        gap_y = sum_i E[(2 U_i - 1) D_i] / n_y,        |gap_y| <= sum_i sqrt(2 J_i) / n_y

    over the pairs that hold y. J_i is the information between U_i and D_i, both losses, or both predictions, which
    orders the three bounds. The inequality assumes fair, independent masks. J_i is a plug-in estimate over the runs,
    so these are measurements of bounds, and `permuted` shows what they read without any signal.

    Args:
        predictions: Predicted classes, (runs, pairs, 2).
        labels: True classes, (pairs, 2).
        masks: (runs, pairs); `masks[r, i]` is the example of pair i, 0 or 1, that run r trained on.
        metric: A gap is positive where the held-out half is worse. So "recall" gives the same as "error", and
            "specificity" has, for class c, the group Y != c with the loss 1{prediction = c}. `train` is always a
            loss: one minus the recall or the specificity.
        num_classes: The length of the results. By default, up to the largest label.
        class_probabilities: Each class's probability P(y), if known. Then n_y is n P(y) for n pairs, and the mean over
            supersamples estimates the class's expected gap without bias.
        seed: Seeds the permutation of the masks.
    Returns: The gaps and bounds, indexed by class. Its `error_bars()` gives p-values and intervals, and `overall()` the
        gap and bounds of all classes together.

    >>> masks = torch.tensor([[0], [1]])
    >>> predictions = torch.tensor([[[0, 1]], [[1, 0]]])  # Right only on what it was trained on.
    >>> bounds = class_cmi_bounds(predictions, torch.tensor([[0, 0]]), masks)
    >>> bounds.gap.tolist(), round(bounds.delta_cmi_bound.item(), 3)
    ([1.0], 1.177)
    """
    if metric not in get_args(Metric):
        raise ValueError(f"`metric` must be one of {list(get_args(Metric))}, got {metric!r}.")
    runs = _runs(predictions, labels, masks)
    probabilities = checked_probabilities("class_probabilities", class_probabilities)
    count, pairs = checked_count("num_classes", num_classes, runs.labels, probabilities), len(runs.labels)
    examples = np.bincount(runs.labels.ravel(), minlength=count)
    sizes = group_sizes("class_probabilities", examples, pairs, probabilities)
    if metric == "specificity":
        return _result(runs, pairs - sizes, seed, predictions)
    return _result(replace(runs, groups=runs.labels), sizes, seed, predictions)


def _error_sums(runs: Runs, count: int, seed: int) -> Array:
    """The sums over each group's pairs, as (real or permuted, the four loss terms and the f-CMI term, group)."""
    assert runs.groups is not None
    # The last column takes what belongs to no group, and the second example of a pair that lies within one group.
    sums = np.zeros((2, 5, count + 1))
    for block in _blocks(runs.predictions, runs.masks, seed):
        wrong = block.predictions != runs.labels[block.pairs].T[:, :, None]
        left, right = runs.groups[block.pairs].T
        kinds = zip(sums, block.tables(2 * wrong[0] + wrong[1], 4), block.prediction_terms(), strict=True)
        for total, tables, f_terms in kinds:
            for group in (left, np.where(left == right, -1, right)):
                terms = (*_loss_terms(tables, left == group, right == group), f_terms)
                for row, values in zip(total, terms, strict=True):
                    np.add.at(row, group, values)
    return sums[..., :-1]


def _false_positive_sums(runs: Runs, count: int, seed: int) -> Array:
    """As `_error_sums`, where class c has the group Y != c and the loss 1{prediction = c}."""
    sums, f_total = np.zeros((2, 5, count + 1)), np.zeros(2)
    for block in _blocks(runs.predictions, runs.masks, seed):
        # Only a class that some run predicted on a pair has a loss there. The last column takes unlabelled classes.
        predicted = np.minimum(block.predictions, count)
        keys, rows = np.unique(block.rows * (count + 1) + predicted, return_inverse=True)
        pair, group = np.divmod(keys, count + 1)
        rows, agree = rows.reshape(predicted.shape), predicted[0] == predicted[1]
        states = np.stack([2 + agree, 1 - agree])  # A class that is predicted on both examples counts once.
        left, right = runs.labels[block.pairs].T
        f_terms = block.prediction_terms()
        f_total += f_terms.sum(1)
        for total, bits, f_row in zip(sums, block.masks, f_terms, strict=True):
            tables = count_tables(rows, states, bits, (4, len(keys)))
            tables[:, 0] = np.stack([(1 - bits).sum(1), bits.sum(1)])[:, pair] - tables[:, 1:].sum(1)
            for row, values in zip(total, _loss_terms(tables, left[pair] != group, right[pair] != group), strict=False):
                np.add.at(row, group, values)
            np.subtract.at(total[4], left[left == right], f_row[left == right])
    sums[:, 4] = np.maximum(sums[:, 4] + f_total[:, None], 0)
    return sums[..., :-1]
