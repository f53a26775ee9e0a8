"""Two ways to undo writes to tensors: copy each when it is handed out, or just before an operator overwrites it."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from lightning_bounds import torch_access

_DEVICE_BYTES = 4 << 20
_LARGEST_COPY = 1 << 30


def _is_plain(tensor: Tensor) -> bool:
    is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return not is_wrapper and tensor.layout == torch.strided and not nn.parameter.is_lazy(tensor)


def storage_address(tensor: Tensor) -> int:
    """Where the tensor's memory starts, or 0 if it has no plain memory of its own."""
    return tensor.untyped_storage().data_ptr() if _is_plain(tensor) else 0


def size_in_bytes(tensor: Tensor) -> int:
    return tensor.nbytes if _is_plain(tensor) else 0


@cache
def _written_arguments(operator: Any) -> list[tuple[int, str]]:
    arguments = enumerate(torch_access.schema_of(operator).arguments)
    return [(place, a.name) for place, a in arguments if a.alias_info is not None and a.alias_info.is_write]


def written_tensors(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """The arguments that an ATen operator declares it overwrites."""
    written = [args[place] if place < len(args) else kwargs.get(name) for place, name in _written_arguments(operator)]
    listed = (argument if isinstance(argument, list | tuple) else [argument] for argument in written)
    return [tensor for tensors in listed for tensor in tensors if isinstance(tensor, Tensor)]


def _without_repeats(data: Tensor) -> Tensor:
    """An expanded tensor cannot be written to, but the entries that it repeats can."""
    return data[tuple(slice(None if stride else 1) for stride in data.stride())] if 0 in data.stride() else data


class SavedTensors:
    """Copies each tensor that it is given: the first few megabytes on their device, the others to the host."""

    def __init__(self) -> None:
        self.bytes_given = 0
        self._aliases: dict[int, tuple[Tensor, Tensor, bool]] = {}
        self._copies: list[tuple[Tensor, Tensor]] = []

    def protect(self, tensor: Tensor) -> None:
        if id(tensor) not in self._aliases:
            with torch_access.unobserved():
                if _is_plain(tensor) and not tensor.is_nested:
                    self._aliases[id(tensor)] = tensor, tensor.data, tensor.requires_grad
                    self._save(_without_repeats(tensor.data))

    def _save(self, data: Tensor) -> None:
        self.bytes_given += data.nbytes
        if data.nbytes <= _LARGEST_COPY and storage_address(data):
            is_small = self.bytes_given <= _DEVICE_BYTES
            self._copies.append((data, data.clone() if is_small else data.to("cpu", copy=True)))

    def restore(self) -> None:
        """Writes go through aliases, so that a pending backward pass does not see its tensors as changed."""
        with torch_access.unobserved():
            for data, copy in reversed(self._copies):
                may_be_read_only = data.is_cpu and not data.untyped_storage().resizable()
                # A sharded model frees gathered weights.
                if storage_address(data) and not (may_be_read_only and torch.equal(data, copy)):
                    with torch.inference_mode(data.is_inference()):
                        data.copy_(copy)
            for tensor, data, requires_grad in self._aliases.values():
                is_moved = storage_address(tensor) != storage_address(data) or tensor.shape != data.shape
                if is_moved and (storage_address(data) or not data.numel()):
                    tensor.data = data
                if tensor.requires_grad != requires_grad and tensor.is_leaf:
                    tensor.requires_grad = requires_grad


class WatchedTensors(SavedTensors, torch_access.TorchDispatchMode):
    """Copies a tensor only when an operator is about to overwrite it, at a price in host time for every operator."""

    def __init__(self, *, is_sharded: bool = False) -> None:
        SavedTensors.__init__(self)
        torch_access.TorchDispatchMode.__init__(self)
        self.is_sharded = is_sharded
        self._unwritten: dict[int, list[Tensor]] = {}

    def _save(self, data: Tensor) -> None:
        if address := storage_address(data):
            self._unwritten.setdefault(address, []).append(data)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        written = written_tensors(func, args, kwargs)
        if "batch_norm" in func.__name__ or "instance_norm" in func.__name__:
            # These update their running statistics without declaring it.
            written = [tensor for tensor in args[1:] if isinstance(tensor, Tensor)]
        for tensor in written:
            self._copies += [(data, data.clone()) for data in self._unwritten.pop(storage_address(tensor), ())]
        return func(*args, **kwargs)
