"""Checks the arrays of a supersample."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_bounds.arguments import checked_integer, plain_values
from lightning_bounds.classwise.information import Array
from lightning_bounds.errors import ConfigurationError
from lightning_bounds.targets.labels import MAX_CLASSES

_ROUNDED = 0.005  # Probabilities may be given to a few digits.


def checked_indices(
    name: str, given: Any, shape: tuple[int | str, ...], *, low: int = 0, high: int = MAX_CLASSES - 1
) -> Array:
    """`given` as an array of whole numbers from `low` to `high`. A word in `shape` stands for any size."""
    if isinstance(given, Tensor):
        given = given.detach().cpu()
        given = given.float() if given.dtype == torch.bfloat16 else given
    values = np.asarray(given)
    fits = all(isinstance(size, str) or size == actual for size, actual in zip(shape, values.shape, strict=False))
    if values.ndim != len(shape) or not fits or values.size == 0:
        expected = ", ".join(map(str, shape))
        raise ConfigurationError(f"`{name}` must have the shape ({expected}) and not be empty, got {values.shape}.")
    if values.dtype.kind not in "biuf" or (values.dtype.kind == "f" and not (values == values.round()).all()):
        raise ConfigurationError(f"`{name}` must hold whole numbers, not scores or names; got {values.dtype} values.")
    if values.min() < low or values.max() > high:
        raise ConfigurationError(f"`{name}` must lie from {low} to {high:,}, got {values.min()} to {values.max()}.")
    return values


def checked_supersample(predictions: Any, labels: Any, masks: Any) -> tuple[Array, Array, Array]:
    predictions = checked_indices("predictions", predictions, ("runs", "pairs", 2))
    runs, pairs, _ = predictions.shape
    labels = checked_indices("labels", labels, (pairs, 2)).astype(np.int64)
    masks = checked_indices("masks", masks, (runs, pairs), high=1).astype(bool)
    if runs < 2:
        raise ValueError("One run always gives a mutual information of 0. Pass at least 2 runs; 20 are better.")
    if (masks == masks[0]).all():
        raise ValueError(
            "All runs have the same mask, which always gives a mutual information of 0. Draw a new fair bit "
            "for each run and pair."
        )
    return predictions, labels, masks


def checked_probabilities(name: str, given: Any, *, is_whole: bool = True) -> Array | None:
    """The probabilities of the classes or groups. Unless they must be the whole, they may sum to less than 1."""
    if given is None:
        return None
    values = np.asarray(plain_values(given))
    is_valid = values.ndim == 1 and values.dtype.kind in "iuf" and bool((values >= 0).all())
    if not is_valid or not (1 - _ROUNDED if is_whole else 0) < values.sum() < 1 + _ROUNDED:
        raise ConfigurationError(
            f"`{name}` must list numbers of at least 0 that sum to {'1' if is_whole else 'at most 1'}, in label order; "
            f"got {given!r:.80}."
        )
    return np.asarray(values / (values.sum() if is_whole else 1))


def group_sizes(name: str, examples: Array, pairs: int, probabilities: Array | None) -> Array:
    """The n_y that a group's sum is divided by: half its count of `examples`, or `pairs` times its probability."""
    if probabilities is None:
        return examples / 2
    if len(probabilities) != len(examples):
        raise ConfigurationError(f"`{name}` must have {len(examples)} entries, got {len(probabilities)}.")
    if impossible := np.flatnonzero((probabilities == 0) & (examples > 0)).tolist():
        raise ConfigurationError(f"`{name}` rules out examples that the supersample holds, for {impossible}.")
    return pairs * probabilities


def checked_count(name: str, given: int | None, members: Array, probabilities: Array | None) -> int:
    """The number of classes or groups: `given`, or by default just enough for all `members` and `probabilities`."""
    least = max(1, int(members.max()) + 1)
    if given is None:
        return least if probabilities is None else max(least, len(probabilities))
    return checked_integer(name, given, least=least, most=MAX_CLASSES)
