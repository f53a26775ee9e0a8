"""A log of the torch functions that a forward pass calls, which is far cheaper to make than a graph."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_SETTINGS = (bool, float)


class Call(NamedTuple):
    """A function, its arguments that cannot be sizes, and the shape of its result if that is one tensor."""

    function: Any
    settings: list[bool | float]
    shape: torch.Size | None


class CallLog(TorchFunctionMode):
    """Fills `calls` while it is active. As any such mode does, it keeps transformer layers off their fused kernels."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []

    def enter(self, tensors: Iterable[Any]) -> None:
        """Called before the pass, with tensors that it may read."""

    def leave(self, outputs: list[Tensor]) -> None:
        """Called after the pass, with its results."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        self.note(func, args, kwargs, result.shape if isinstance(result, Tensor) and not result.is_nested else None)
        return result

    def note(self, func: Any, args: Any, kwargs: dict[str, Any], shape: torch.Size | None) -> None:
        settings = [value for value in (*args, *kwargs.values()) if type(value) in _SETTINGS]
        self.calls.append(Call(func, settings, shape))
