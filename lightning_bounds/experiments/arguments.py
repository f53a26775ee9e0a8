"""Checks an experiment's data sets, and the options that it passes on."""

from collections.abc import Mapping
from typing import Any

from torch.utils.data import IterableDataset

from lightning_bounds.errors import ConfigurationError

OWN_LOADER_OPTIONS = {"dataset", "batch_size", "shuffle", "sampler", "batch_sampler", "generator", "in_order"}
OWN_TRAINER_OPTIONS = {"max_epochs", "fast_dev_run", "overfit_batches"}


def size_of(name: str, dataset: Any) -> int:
    if isinstance(dataset, IterableDataset) or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise ConfigurationError(
            f"`{name}` must be a data set with a length and indices, got {type(dataset).__name__}."
        )
    is_columns = isinstance(dataset, tuple) and all(hasattr(part, "shape") for part in dataset)
    if is_columns or (isinstance(dataset, Mapping) and 0 not in dataset):
        raise ConfigurationError(
            f"`{name}[i]` must be the ith example, and this {type(dataset).__name__} holds columns or splits. Pass one "
            "split, or `TensorDataset(inputs, labels)`."
        )
    return len(dataset)


def without(name: str, options: Mapping[str, Any] | None, own: set[str]) -> dict[str, Any]:
    if taken := sorted(own & set(options or {})):
        raise ConfigurationError(f"`{name}` must not set {taken}: the experiment decides what each run trains on.")
    return dict(options or {})
