"""Checks an operator's indices before it runs. On a GPU, one out of range would end the whole process."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from lightning_bounds.errors import UserCodeError
from lightning_bounds.graph.operators import aten_names

# Operators whose first arguments are (self, dim, index), and those whose first are (self, indices).
ALONG_A_DIMENSION = aten_names(
    "index_select gather scatter scatter_add scatter_reduce index_add index_reduce index_copy index_fill"
)
_ADVANCED = aten_names("index index_put _index_put_impl _unsafe_index _unsafe_index_put")
_SPARSE = "aten._sparse_coo_tensor_with_dims_and_tensors"
INDEXING = ALONG_A_DIMENSION | _ADVANCED | {_SPARSE}


class IndexOutOfRangeError(UserCodeError):
    """The model was stopped before it used an index that is out of range."""


def _indices_and_sizes(name: str, args: Any) -> Iterator[tuple[Tensor, int]]:
    """Each integer index that the operator `name`, one of `INDEXING`, gets, and the size of the dimension it is for."""
    if name == _SPARSE:
        yield from zip(args[3], args[2], strict=False)
    elif name in ALONG_A_DIMENSION:
        if -args[0].ndim <= args[1] < args[0].ndim:
            yield args[2], args[0].shape[args[1]]
    else:
        sizes = list(args[0].shape)
        for index in args[1]:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            if index is not None and not is_mask and sizes:
                yield index, sizes[0]
            del sizes[: index.ndim if is_mask else 1]


def require_in_range(name: str, args: Any) -> None:
    for index, size in _indices_and_sizes(name, args):
        if bool(((index >= size) | (index < -size)).any()):
            raise IndexOutOfRangeError(f"The model gave {name} an index out of range for a dimension of size {size}")
