"""What a forward pass asks of torch, in a form that is equal for two passes only if they are the same computation."""

import weakref
from collections.abc import Iterable
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from lightning_bounds import torch_access
from lightning_bounds.graph.calls import CallLog

Flow = list[Any]

_PLAIN = (Tensor, nn.Parameter)
_SEQUENCES = (tuple, list, torch.Size)
_BY_VALUE = frozenset(
    {int, bool, str, type(None), type(...), torch.dtype, torch.device, torch.layout, torch.memory_format}
)


class FlowLog(CallLog):
    """Also fills `flow`: each torch function, its Python arguments, and where each of its tensors came from.

    A tensor is one of those given to `enter`, or the result of an earlier function. Any other, and any argument that
    cannot be compared, makes the flow unequal to all others.
    """

    def __init__(self) -> None:
        super().__init__()
        self.flow: Flow = []
        self._origins: dict[int, tuple[weakref.ref[Tensor], int, int]] = {}

    def enter(self, tensors: Iterable[Any]) -> None:
        """Inputs and weights are known by their order, and by an earlier place if they have two."""
        for tensor in tensors:
            if type(tensor) in _PLAIN and tensor.layout == torch.strided and not tensor.is_nested:
                earlier = self._origins[id(tensor)][1] if id(tensor) in self._origins else None
                self._note_origin(tensor)
                self.flow.append((earlier, type(tensor), tensor.shape, tensor.stride(), tensor.dtype, tensor.device))
            else:
                self.flow.append(object())

    def leave(self, outputs: list[Tensor]) -> None:
        self.flow.append(self._described(outputs))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.flow.append((func, self._described(args), kwargs and (*kwargs, self._described([*kwargs.values()]))))
        result = super().__torch_function__(func, types, args, kwargs)
        for tensor in result if isinstance(result, tuple | list) else (result,):
            if type(tensor) in _PLAIN:
                self._note_origin(tensor)
                self.flow.append(tensor.dtype)
        return result

    def _note_origin(self, tensor: Tensor) -> None:
        self._origins[id(tensor)] = weakref.ref(tensor), len(self.flow), torch_access.write_count(tensor)

    def _described(self, arguments: Iterable[Any]) -> list[Any]:
        described: list[Any] = []
        for argument in arguments:
            kind = type(argument)
            if (origin := self._origins.get(id(argument))) and origin[0]() is argument:
                # The count shows a write that no torch function made, as in TorchScript.
                described += Tensor, origin[1], torch_access.write_count(cast(Tensor, argument)) - origin[2]
            elif kind in _BY_VALUE:
                described += kind, argument
            elif kind is float:
                described += kind, argument.hex()  # 0.0 equals -0.0.
            elif isinstance(argument, np.number):
                described += kind, argument.tobytes()
            elif kind in _SEQUENCES:
                described += kind, self._described(argument)
            elif kind is slice:
                described += kind, self._described((argument.start, argument.stop, argument.step))
            else:
                described.append(object())
        return described
