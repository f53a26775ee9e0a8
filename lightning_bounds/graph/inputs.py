"""Tensors inside batches and call arguments, however they are nested."""

import copy
import dataclasses
import operator
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_bounds.isolation.state import ATOMS

Place = tuple[Any, ...]
_PLAIN_SEQUENCES = (tuple, list)
# From this size on, saving a copy of a tensor is worth a comparison, which waits for its device.
LARGE_BYTES = 4 << 20


class Opaque:
    """A base class for objects that the functions here treat as leaves, even if they are dataclasses."""


def _children(tree: Any) -> Mapping[Any, Any]:
    if type(tree) in ATOMS or isinstance(tree, Opaque):
        return {}
    if type(tree) is dict or isinstance(tree, Mapping):
        return tree
    if isinstance(tree, list | tuple):
        return dict(enumerate(tree))
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        return {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}
    if hasattr(tree, "pin_memory") or hasattr(tree, "to"):  # A batch class of the user's.
        return {} if isinstance(tree, Tensor | nn.Module | type) else getattr(tree, "__dict__", {})
    return {}


def placed_tensors(tree: Any, place: Place = ()) -> Iterator[tuple[Place, Tensor]]:
    """Each tensor in nested sequences, mappings, dataclasses and batch objects, with the keys that lead to it."""
    if isinstance(tree, Tensor):
        yield place, tree
    for key, child in _children(tree).items():
        yield from placed_tensors(child, (*place, key))


def _may_hold(tree: Any, leaf_type: Any) -> bool:
    return type(tree) not in ATOMS or isinstance(tree, leaf_type)


def leaves_in(tree: Any, leaf_type: Any) -> list[Any]:
    """The leaves of the given type, in the order in which `map_leaves` visits them."""
    if isinstance(tree, leaf_type):
        return [tree]
    found = []
    for child in tree if type(tree) in _PLAIN_SEQUENCES else _children(tree).values():
        if _may_hold(child, leaf_type):
            found += leaves_in(child, leaf_type)
    return found


def tensors_in(tree: Any) -> list[Tensor]:
    return leaves_in(tree, Tensor)


def placed_leaves(tree: Any, place: Place = ()) -> Iterator[tuple[Place, Any]]:
    """As `placed_tensors`, but also with everything that is not a tensor."""
    if not (children := _children(tree)):
        yield place, tree
    for key, child in children.items():
        yield from placed_leaves(child, (*place, key))


def settings_in(tree: Any) -> list[Any]:
    """The numbers, strings and arrays beside the tensors."""
    if children := _children(tree):
        return [setting for child in children.values() for setting in settings_in(child)]
    if isinstance(tree, slice):
        return settings_in((tree.start, tree.stop, tree.step))
    if isinstance(tree, np.ndarray | np.generic):
        return [tree.tolist()]
    return [tree] if isinstance(tree, int | float | str) else []


def tensor_at(tree: Any, *place: Any) -> Any:
    for key in place:
        tree = _children(tree)[key]
    return tree


def map_leaves(function: Callable[[Any], Any], tree: Any, leaf_type: Any = Tensor) -> Any:
    """A copy of the structure with `function` applied to each leaf of the given type."""
    if isinstance(tree, leaf_type):
        return function(tree)
    if type(tree) in _PLAIN_SEQUENCES:  # The quick way, for the arguments of every operator.
        items = [map_leaves(function, item, leaf_type) if _may_hold(item, leaf_type) else item for item in tree]
        return tree if all(map(operator.is_, items, tree)) else type(tree)(items)
    if not (children := _children(tree)):
        return tree
    mapped = {key: map_leaves(function, child, leaf_type) for key, child in children.items()}
    if all(mapped[key] is child for key, child in children.items()):
        return tree
    if isinstance(tree, list | tuple):
        return getattr(tree, "_make", type(tree))(list(mapped.values()))
    if isinstance(tree, Mapping) and not isinstance(tree, MutableMapping):
        return mapped
    result = copy.copy(tree)
    for key, child in mapped.items():
        if isinstance(result, MutableMapping):
            result[key] = child
        else:
            object.__setattr__(result, key, child)
    return result


def cloned(tree: Any) -> Any:
    return map_leaves(lambda tensor: tensor.detach().clone(), tree)


def cloned_unless_in(batch: Any, tree: Any, least_bytes: int = 0) -> Any:
    """A copy of `tree`, in which each tensor of at least that size that equals one of `batch` is that one."""

    def layout(tensor: Tensor) -> tuple[Any, ...] | None:
        is_dense = tensor.layout == torch.strided and not tensor.is_nested
        return (tensor.shape, tensor.dtype, tensor.device, tensor.stride()) if is_dense else None

    def kept(tensor: Tensor) -> Tensor:
        if tensor.numel() * tensor.element_size() >= least_bytes and (wanted := layout(tensor)):
            for own in tensors_in(batch):
                if layout(own) == wanted and torch.equal(own, tensor):
                    return own
        return tensor.detach().clone()

    return map_leaves(kept, tree)


def host_copy(tree: Any) -> Any:
    """Ordinary tensors in host memory, also when made in inference mode."""
    with torch.inference_mode(False):
        return map_leaves(lambda tensor: tensor.detach().to("cpu", copy=True), tree)


def example_count(batch: Any) -> int:
    """The batch size: the length of the first tensor that is not a scalar, or 0 if there is none."""
    return next((len(tensor) for tensor in tensors_in(batch) if tensor.ndim), 0)


def take_examples(batch: Any, rows: slice | list[int]) -> Any:
    """The chosen rows of every dense tensor that is as long as the batch."""
    count = example_count(batch)
    return map_leaves(lambda tensor: tensor[rows] if holds_examples(tensor, count) else tensor, batch)


def holds_examples(tensor: Tensor, count: int) -> bool:
    """Whether the tensor has a row for each of a batch's `count` examples. Otherwise they all share it."""
    return tensor.shape[:1] == (count,) and tensor.layout == torch.strided


def by_example(values: Tensor, single_shape: Sequence[int], count: int) -> Tensor:
    """One row per example. The batch dimension is the one in which `values` differs from a single example's shape."""
    if count > 1 and values.ndim == len(single_shape):
        differing = (axis for axis, size in enumerate(single_shape) if values.shape[axis] != size)
        values = values.movedim(next(differing, 0), 0)
    return values.reshape(count, -1)


@dataclass(frozen=True)
class Arguments:
    """Positional and keyword arguments for a model."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def of(cls, inputs: Any) -> "Arguments":
        """A tuple is positional, a mapping is by keyword, and anything else is the only argument."""
        if isinstance(inputs, Arguments):
            return inputs
        if isinstance(inputs, Mapping):
            return cls((), dict(inputs))
        return cls(tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,), {})

    def passed_to(self, function: Callable[..., Any]) -> Any:
        return function(*self.args, **self.kwargs)
