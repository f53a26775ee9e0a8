"""Checks an experiment's data sets, and the options that it passes on."""

from collections.abc import Mapping
from typing import Any

from torch.utils.data import IterableDataset

from lightning_bounds.arguments import plain
from lightning_bounds.errors import ConfigurationError

_RESERVED = {
    "loader_options": {"dataset", "batch_size", "shuffle", "sampler", "batch_sampler", "generator", "in_order"},
    "trainer_options": {"max_epochs", "fast_dev_run", "overfit_batches"},
}


def checked_length(name: str, dataset: Any) -> int:
    kind = type(dataset).__name__
    if isinstance(dataset, IterableDataset) or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise ConfigurationError(f"`{name}` must be a data set with a length and indices, got {kind}.")
    is_columns = isinstance(dataset, tuple) and all(hasattr(part, "shape") for part in dataset)
    if is_columns or (isinstance(dataset, Mapping) and 0 not in dataset):
        raise ConfigurationError(
            f"`{name}[i]` must be the ith example, and this {kind} holds columns or splits. Pass one "
            "split, or `TensorDataset(inputs, labels)`."
        )
    return len(dataset)


def checked_options(name: str, options: Mapping[str, Any] | None) -> dict[str, Any]:
    if taken := sorted(_RESERVED[name] & set(options or {})):
        raise ConfigurationError(f"`{name}` must not set {taken}: the experiment decides what each run trains on.")
    return {option: plain(value) for option, value in (options or {}).items()}
