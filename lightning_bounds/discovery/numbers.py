"""Keeps the Python numbers that a step takes from its batch from being recorded as constants.

Torch sees `scores[:count]` only as `scores[:32]`. A number that equals one from the batch is therefore read from each
batch anew where it is a length. Where its origin is in doubt, a batch for which it may differ is refused.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from lightning_bounds.errors import CannotMeasureError
from lightning_bounds.graph.inputs import map_leaves, placed_leaves, settings_in, tensor_at
from lightning_bounds.graph.nodes import Node

_INDEXING = ("__getitem__", "__setitem__")
_ARITHMETIC = {"add", "sub", "rsub", "mul", "div", "truediv", "rtruediv", "rdiv", "lt", "le", "gt", "ge", "eq", "ne"}
# The position of `dim` among the arguments of the functions that cut a tensor at given lengths.
_CUTTING = {"narrow": 1, "split": 2, "tensor_split": 2, "split_with_sizes": 2}
_DIFFERS = (
    "The step computes with a Python number that may come from its batch ({}), and for another batch it cannot be "
    "told what that number would be. Index with a tensor from the batch, or pass `batch_fn=`."
)


@dataclass(frozen=True)
class _Span:
    """A slice or a range in a form whose bounds can be nodes."""

    kind: Callable[..., Any]
    bounds: tuple[Any, ...]


def _with_spans(function: Callable[..., Any], *args: Any) -> Any:
    return function(*map_leaves(lambda span: span.kind(*span.bounds), args, _Span))


def _common_value(observed: Any, *values: Any) -> Any:
    if any(value != values[0] for value in values):
        raise CannotMeasureError(_DIFFERS.format(repr(observed)))
    return values[0]


def _unless_changed(number: Any, observed: list[Any], *values: Any) -> Any:
    if list(values) != observed:
        raise CannotMeasureError(_DIFFERS.format(repr(number)))
    return number


def _integers_in(tree: Any) -> list[Any]:
    return [value for value in settings_in(tree) if type(value) in (int, list)]


def _number_at(batch: Any, *place: Any) -> Any:
    value = tensor_at(batch, *place)
    return value.item() if isinstance(value, np.generic) else value


class BatchNumbers:
    """The numbers that a step may have taken from its batch: Python values in it, and sizes and values that it read.

    `values` holds the observed value of every node made here.
    """

    def __init__(self, batch_node: Node, batch: Any) -> None:
        self.values: dict[Node, Any] = {}
        self._batch = batch_node
        found = (place for place, leaf in placed_leaves(batch) if isinstance(leaf, int | float | str | np.number))
        self._places = {place: _number_at(batch, *place) for place in found}
        self._reads: list[Node] = []
        self._sizes: dict[tuple[Node, int], Node] = {}
        integers = _integers_in(batch)
        self._all_integers = [self._node(integers, _integers_in, batch_node)] if integers else []

    @property
    def has_values(self) -> bool:
        """Whether the step can know any integers from the batch other than its sizes."""
        return bool(self._reads or self._all_integers)

    def note_values(self, node: Node, tensor: Tensor) -> None:
        """The step has turned an integer tensor into Python numbers."""
        read = Tensor.item if tensor.numel() == 1 else Tensor.tolist
        self._reads.append(self._node(read(tensor), read, node))

    def note_sizes(self, node: Node, tensor: Tensor) -> None:
        for axis, size in enumerate(tensor.shape):
            if (node, axis) not in self._sizes:
                self._sizes[node, axis] = self._node(size, Tensor.size, node, axis)

    def in_module_call(self, arguments: Any) -> Any:
        """The arguments, with a node for each Python value that may come from the batch."""
        return map_leaves(self._length, arguments, int | float | str | np.number)

    def in_function_call(self, function: Any, name: str, args: Any, kwargs: Any) -> tuple[Any, Any, Any]:
        """The same for a torch function, of whose integers only some are lengths or operands."""
        if name in _INDEXING:
            is_tuple = isinstance(args[1], tuple)
            index = [self._index(entry, axis) for axis, entry in enumerate(args[1] if is_tuple else [args[1]])]
            return partial(_with_spans, function), (args[0], tuple(index) if is_tuple else index[0], *args[2:]), kwargs
        if name in _CUTTING:
            place = _CUTTING[name]
            axis = args[place] if len(args) > place else kwargs.get("dim", 0)
            follow = partial(map_leaves, self._row_count if axis == 0 else self._length, leaf_type=int)
            args = [argument if position == place else follow(argument) for position, argument in enumerate(args)]
            return function, args, {key: value if key == "dim" else follow(value) for key, value in kwargs.items()}
        if name == "arange":
            return function, map_leaves(self._length, args, int), kwargs
        if name.strip("_").removeprefix("i") in _ARITHMETIC:
            return function, map_leaves(self._operand, args, int | float), kwargs
        return function, args, kwargs

    def _node(self, value: Any, function: Callable[..., Any], *args: Any, name: str = "number") -> Node:
        node = Node(function, args, name=name)
        self.values[node] = value
        return node

    def _equal_to(self, number: Any, *, in_lists: bool = False) -> list[Node]:
        """Of a list only the first entry can count: one of positions holds almost any small number."""
        number = number.item() if isinstance(number, np.generic) else number

        def is_same(value: Any) -> bool:
            return type(value) is type(number) and value == number

        places = [place for place, value in self._places.items() if is_same(value)]
        places = [
            place for place in places if len(place) < 2 or type(place[-1]) is not int or (in_lists and not place[-1])
        ]
        found = [self._node(number, _number_at, self._batch, *place) for place in places]
        return found + [read for read in self._reads if is_same(self.values[read])]

    def _guarded(self, number: Any, sources: list[Node]) -> Any:
        observed = [self.values[source] for source in sources]
        return self._node(number, _unless_changed, number, observed, *sources) if sources else number

    def _followed(self, number: Any, sources: list[Node]) -> Any:
        if not sources or number in (-1, 0, 1):  # These are far more often written out.
            return self._guarded(number, sources)
        return self._node(number, _common_value, number, *sources)

    def _operand(self, number: Any) -> Any:
        return self._guarded(number, self._equal_to(number))

    def _length(self, number: Any) -> Any:
        return self._followed(number, self._equal_to(number))

    def _row_count(self, number: Any) -> Any:
        sizes = [(axis, node) for (_, axis), node in self._sizes.items() if self.values[node] == number]
        lengths = [node for axis, node in sizes if axis == 0] or [node for _, node in sizes]
        if (sources := self._equal_to(number, in_lists=True) + lengths) or number in (-1, 0, 1):
            return self._followed(number, sources)
        # A number that picks rows is seldom written out, so it may have been computed from any of the batch's.
        return self._guarded(number, [*self._all_integers, *self._reads, *self._sizes.values()])

    def _index(self, entry: Any, axis: int) -> Any:
        if not isinstance(entry, slice | range):
            return self._operand(entry) if isinstance(entry, int | np.integer) else entry
        bounds = entry.start, entry.stop, entry.step
        return _Span(type(entry), map_leaves(self._length if axis else self._row_count, bounds, int | np.integer))
