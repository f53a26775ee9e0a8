"""Notices when a capture no longer applies, because the model's structure or the kind of input has changed."""

from itertools import islice
from typing import Any

import numpy as np
from torch import Tensor, nn

from lightning_bounds import torch_access
from lightning_bounds.graph.inputs import Arguments, example_count, holds_examples, placed_leaves
from lightning_bounds.isolation.state import ATOMS, SEARCH_WIDTH, is_foreign

_DEPTH = 4


def _is_immutable(value: Any) -> bool:
    return type(value) in ATOMS or (type(value) is tuple and all(map(_is_immutable, value)))


def _described(value: Any, depth: int = 0) -> Any:
    """A snapshot of `value` that stops comparing equal when `value` changes in a way that outdates a capture."""
    if type(value) in ATOMS:
        return value
    if isinstance(value, Tensor) and depth == 0:
        return value.shape, value.dtype  # It is read by name, so its values may change.
    if isinstance(value, np.ndarray | np.generic):
        return value.shape, hash(value.tobytes())
    if depth < _DEPTH and isinstance(value, list | tuple | set | dict):
        items = value.items() if isinstance(value, dict) else value
        return len(value), [_described(item, depth + 1) for item in islice(items, SEARCH_WIDTH)]
    if depth < _DEPTH and hasattr(value, "__dict__") and not (is_foreign(type(value)) or isinstance(value, nn.Module)):
        return [_described(item, depth + 1) for item in vars(value).values()]
    return _Same(value)


class _Same:
    """Compares by identity, and keeps the object alive so that no other can take its address."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value


def call_signature(inputs: Arguments) -> list[Any]:
    """All that a capture depends on in a batch: its layout, an example's shapes and types, and non-tensor values."""
    count = example_count(inputs)

    def described(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.dtype, leaf.ndim, leaf.shape[holds_examples(leaf, count) :]
        if isinstance(leaf, slice):
            return _described((leaf.start, leaf.stop, leaf.step))
        return type(leaf), _described(leaf)

    return [(place, described(leaf)) for place, leaf in placed_leaves(inputs)]


class Structure:
    """A model's modules, hooks, tensors and settings: all that a capture depends on but the weights' values."""

    def __init__(self, model: nn.Module) -> None:
        self._watched = []
        for module in model.modules():
            names = [name for name in vars(module) if name not in torch_access.MODULE_INTERNALS]
            simple = [name for name in names if _is_immutable(vars(module)[name])]
            self._watched.append((module, simple, [name for name in names if name not in simple]))
        self._tensors = [*model.parameters(), *model.buffers()]  # Kept alive, so that their ids stay theirs.
        self._original = self._read()

    def has_changed(self) -> bool:
        now = self._read()
        # Types come first, because a setting that has become a tensor cannot be compared.
        return list(map(type, now)) != list(map(type, self._original)) or now != self._original

    def _read(self) -> list[Any]:
        state: list[Any] = []
        for module, simple, others in self._watched:
            attributes = vars(module)
            state += (type(module), len(attributes), *torch_access.child_table(module).values())
            state += torch_access.forward_hooks(module)
            state += map(attributes.get, simple)
            state += [_described(attributes.get(name)) for name in others]
            for tensor in (*torch_access.parameter_table(module).values(), *torch_access.buffer_table(module).values()):
                if tensor is not None:
                    state += (id(tensor), tensor.shape, tensor.dtype, tensor.device)
        return state
