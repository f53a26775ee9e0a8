"""Tensors inside batches and call arguments, however they are nested."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

Place = tuple[Any, ...]


def _children(tree: Any) -> Mapping[Any, Any]:
    if isinstance(tree, Mapping):
        return tree
    if isinstance(tree, list | tuple):
        return dict(enumerate(tree))
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        return {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}
    return {}


def placed_tensors(tree: Any, place: Place = ()) -> Iterator[tuple[Place, Tensor]]:
    """Each tensor in nested sequences, mappings and dataclasses, with the keys that lead to it."""
    if isinstance(tree, Tensor):
        yield place, tree
    for key, child in _children(tree).items():
        yield from placed_tensors(child, (*place, key))


def tensors_in(tree: Any) -> list[Tensor]:
    return [tensor for _, tensor in placed_tensors(tree)]


def tensor_at(tree: Any, *place: Any) -> Any:
    for key in place:
        tree = _children(tree)[key]
    return tree


def map_leaves(function: Callable[[Any], Any], tree: Any, leaf_type: type = Tensor) -> Any:
    """A copy of the structure with `function` applied to each leaf of the given type."""
    if isinstance(tree, leaf_type):
        return function(tree)
    mapped = {key: map_leaves(function, child, leaf_type) for key, child in _children(tree).items()}
    if all(mapped[key] is child for key, child in _children(tree).items()):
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


def example_count(batch: Any) -> int:
    """The length of the first tensor that has one."""
    return next((len(tensor) for tensor in tensors_in(batch) if tensor.ndim), 0)


def take_examples(batch: Any, rows: slice | list[int]) -> Any:
    """The chosen rows of every tensor that is as long as the batch."""
    count = example_count(batch)
    return map_leaves(lambda tensor: tensor[rows] if tensor.ndim and len(tensor) == count else tensor, batch)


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
