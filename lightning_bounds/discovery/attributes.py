"""The tensors that modules hold in buffers and plain attributes, which a step may replace."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torchmetrics import Metric

from lightning_bounds import torch_access
from lightning_bounds.graph.inputs import tensor_at

# A module, and the name of one of its attributes.
Attribute = tuple[nn.Module, str]


def _may_be_state(value: Any) -> bool:
    """Whether `value` is None, a tensor, or a few tensors in tuples or lists, as a recurrent layer's state is."""
    if isinstance(value, tuple | list):
        return len(value) <= 16 and all(map(_may_be_state, value))
    return value is None or isinstance(value, Tensor)


def held_tensors(modules: Iterable[nn.Module]) -> dict[Attribute, Any]:
    """The present value of each attribute that could be recurrent state."""
    tables = ((m, {**torch_access.buffer_table(m), **vars(m)}) for m in modules if not isinstance(m, Metric))
    held = (((module, name), value) for module, table in tables for name, value in table.items())
    return {key: list(value) if isinstance(value, list) else value for key, value in held if _may_be_state(value)}


def tensor_in(attribute: Attribute, *place: Any) -> Any:
    return tensor_at(getattr(*attribute), *place)
