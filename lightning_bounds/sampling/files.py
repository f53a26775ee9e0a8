"""The files that a data set's examples are read from, where it lists them as torchvision's data sets do."""

import os
import re
from bisect import bisect_right
from collections.abc import Callable, Sized
from typing import Any

from torch.utils import data

from lightning_bounds.errors import users_code

_ATTRIBUTES = (
    *("samples", "imgs", "_samples", "_image_files", "_images", "images"),
    *("paths", "image_paths", "file_paths", "files", "filenames"),
)
_EXTENSION = re.compile(r"\S\.[A-Za-z][A-Za-z0-9]{0,4}\Z")


def _path_in(entry: Any) -> str | None:
    """An entry is a path, or starts with one. A text without an extension is the example itself."""
    first = entry[0] if isinstance(entry, tuple | list) and entry else entry
    if isinstance(first, os.PathLike):
        return os.fsdecode(first)
    return str(first) if isinstance(first, str) and _EXTENSION.search(first) else None


def file_finder(dataset: Any) -> Callable[[int], str | None] | None:
    """A function from a position in the data set to its file, or None if the data set lists no files."""
    if isinstance(dataset, data.Subset):
        inner = file_finder(dataset.dataset)
        return None if inner is None else lambda position: inner(int(dataset.indices[position]))
    if isinstance(dataset, data.ConcatDataset):
        finders, starts = list(map(file_finder, dataset.datasets)), [0, *dataset.cumulative_sizes]

        def in_part(position: int) -> str | None:
            part = bisect_right(starts, position) - 1
            return None if (finder := finders[part]) is None else finder(position - starts[part])

        return in_part if any(finders) else None
    for entries in map(getattr(dataset, "__dict__", {}).get, _ATTRIBUTES):
        if isinstance(entries, list | tuple) and entries and _path_in(entries[0]) and isinstance(dataset, Sized):
            with users_code("The data set's `__len__`"):
                if len(entries) == len(dataset):
                    return _finder_in(entries)
    return None


def _finder_in(entries: Any) -> Callable[[int], str | None]:
    return lambda position: _path_in(entries[position])
