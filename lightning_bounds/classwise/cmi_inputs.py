"""Checks the arrays of a supersample."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_bounds.arguments import checked_integer
from lightning_bounds.classwise.information import Array
from lightning_bounds.errors import ConfigurationError
from lightning_bounds.targets.labels import MAX_CLASSES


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


def checked_count(name: str, given: int | None, members: Array) -> int:
    """The number of classes or groups: `given` if it covers all `members`, and by default just enough for them."""
    least = max(1, int(members.max()) + 1)
    return least if given is None else checked_integer(name, given, least=least, most=MAX_CLASSES)
