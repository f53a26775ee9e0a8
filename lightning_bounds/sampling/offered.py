"""The columns of a data set that may hold its labels, which would spare reading the examples."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import data

from lightning_bounds.errors import CannotMeasureError
from lightning_bounds.isolation.data import isolated
from lightning_bounds.isolation.members import attributes_of

_LABEL_ATTRIBUTES = ("targets", "labels", "_labels", "y")

Column = np.ndarray[Any, Any]


def _as_array(values: Any) -> Column | None:
    if isinstance(values, range):
        return np.arange(values.start, values.stop, values.step)
    if isinstance(values, Tensor):
        is_column = values.layout == torch.strided and values.ndim > 0 and values.numel() == len(values)
        if not is_column:
            return None
        host = values.detach().cpu()
        return (host.float() if host.is_floating_point() else host).numpy()
    with suppress(TypeError, ValueError, RuntimeError):  # Rows of unequal length, or of tensors on a device.
        # The first row is looked at alone, since converting a list of images would copy them all.
        if isinstance(values, Sequence) and np.size(values[:1]) != 1:
            return None
        return np.asarray(values) if isinstance(values, Sequence) or hasattr(values, "__array__") else None
    return None


def _column(values: Any, length: int) -> Column | None:
    """`values` as an array, if they are one number or name for each of `length` examples."""
    if (array := _as_array(values)) is None or array.shape not in ((length,), (length, 1)) or length == 0:
        return None
    column = array.reshape(-1)
    column = column.astype(str) if column.dtype == object and isinstance(column[0], str) else column
    return column if column.dtype.kind in "biufU" else None


def _positions(keys: Any, dataset: Any) -> Column | None:
    """The keys as an array, if they are positions in `dataset`."""
    array = _column(keys, len(keys))
    if array is None or array.dtype.kind not in "iu" or not hasattr(dataset, "__len__"):
        return None
    return array if array.min() >= 0 and array.max() < len(dataset) else None


def below_subsets(dataset: Any, keys: Sequence[Any]) -> tuple[Any, Column | None]:
    """The data set under any `Subset`s, and the keys' positions in it, or None if the keys are no positions."""
    positions = _positions(keys, dataset)
    while positions is not None and type(dataset) is data.Subset:
        if (indices := _positions(dataset.indices, dataset.dataset)) is None:
            break
        dataset, positions = dataset.dataset, indices[positions]
    return dataset, positions


def offered_labels(dataset: Any) -> list[Column]:
    """The candidates, likeliest first. None of them is verified."""
    if not hasattr(dataset, "__len__"):
        return []
    if isinstance(dataset, data.ConcatDataset):
        return [np.concatenate(parts) for parts in zip(*map(offered_labels, dataset.datasets), strict=False)]
    if isinstance(dataset, data.Subset):
        positions = _positions(dataset.indices, dataset.dataset)
        return [] if positions is None else [column[positions] for column in offered_labels(dataset.dataset)]
    if isinstance(dataset, data.TensorDataset):
        columns = [_column(tensor, len(dataset)) for tensor in reversed(dataset.tensors)]
    else:
        columns = [_attribute(dataset, name) for name in _LABEL_ATTRIBUTES]
    return [column for column in columns if column is not None]


def _attribute(dataset: Any, name: str) -> Column | None:
    if name in (attributes := attributes_of(dataset) or {}):
        return _column(attributes[name], len(dataset))

    def read() -> Iterator[Column | None]:
        yield _column(getattr(dataset, name), len(dataset))

    if hasattr(type(dataset), name):  # A property is the user's code, which may fill a cache or raise.
        with suppress(CannotMeasureError), isolated(read, [dataset], seed=0, what=f"`{name}`") as columns:
            return next(columns)  # type: ignore[no-any-return]
    return None
