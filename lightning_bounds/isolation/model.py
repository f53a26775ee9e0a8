"""Run a model and leave no trace of it."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lightning_bounds import torch_access
from lightning_bounds.isolation.state import preserved, reachable


@contextmanager
def full_precision() -> Iterator[None]:
    """Switch off autocast and the reduced-precision float32 kernels (TF32, bfloat16)."""
    backends: Any = torch.backends
    with ExitStack() as stack:
        for kernels in (backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul, backends.mkldnn.conv):
            if kernels.fp32_precision not in ("none", "ieee"):
                stack.callback(setattr, kernels, "fp32_precision", kernels.fp32_precision)
                kernels.fp32_precision = "ieee"
        for device_type in ("cpu", "cuda", "mps"):
            if torch.is_autocast_enabled(device_type):
                stack.enter_context(torch.autocast(device_type, enabled=False))
        yield


def storage_address(tensor: Tensor) -> int:
    """Where the tensor's memory starts, or 0 if it has no plain memory of its own."""
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__ or tensor.layout != torch.strided:
        return 0
    return 0 if nn.parameter.is_lazy(tensor) else tensor.untyped_storage().data_ptr()


def written_tensors(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """The arguments that an ATen operator declares it overwrites."""
    if not (schema := torch_access.schema_of(operator)).is_mutable:
        return []
    written = [
        args[position] if position < len(args) else kwargs.get(argument.name)
        for position, argument in enumerate(schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]
    listed = (argument if isinstance(argument, list | tuple) else [argument] for argument in written)
    return [tensor for tensors in listed for tensor in tensors if isinstance(tensor, Tensor)]


class _UndoWrites(torch_access.TorchDispatchMode):
    """Copies a watched tensor just before an operator overwrites it, so that no copy of the model is needed."""

    def __init__(self, watched: Iterable[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._aliases = [(tensor, tensor.data) for tensor in watched if storage_address(tensor)]
        self._unwritten: dict[int, list[Tensor]] = {}
        for _, data in self._aliases:
            self._unwritten.setdefault(storage_address(data), []).append(data)
        self._copies: list[tuple[Tensor, Tensor]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        written = written_tensors(func, args, kwargs)
        if "batch_norm" in func.__name__ or "instance_norm" in func.__name__:
            # These update their running statistics without declaring it.
            written = [tensor for tensor in args[1:] if isinstance(tensor, Tensor)]
        for tensor in written:
            self._copies += [(data, data.clone()) for data in self._unwritten.pop(storage_address(tensor), ())]
        return func(*args, **kwargs)

    def undo(self) -> None:
        for data, copy in self._copies:
            if storage_address(data):  # A sharded model frees gathered weights.
                with torch.inference_mode(data.is_inference()):
                    data.copy_(copy)
        for tensor, data in self._aliases:
            if storage_address(data) and storage_address(tensor) != storage_address(data):
                tensor.data = data


@contextmanager
def untouched(model: nn.Module) -> Iterator[None]:
    """Run `model` eagerly, in eval mode and without gradients, then undo whatever the run changed.

    Restored: each submodule's mode and attributes, the containers and generators that those and its hooks can
    reach, every parameter and buffer that was written to, and the global generators.
    """
    modules = list(model.modules())
    held = [
        value for module in modules for name, value in vars(module).items() if name not in torch_access.MODULE_INTERNALS
    ]
    held += map(torch_access.buffer_table, modules)
    held += [hook for module in modules for hook in torch_access.forward_hooks(module).values()]
    state = list(reachable(held, besides=modules))
    tensors = [*model.parameters(), *(found for found in state if isinstance(found, Tensor))]
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(preserved([*map(vars, modules), *state], devices={tensor.device for tensor in tensors}))
        for module in (module for module in modules if getattr(module, "training", False)):
            # Not `eval()`: overrides of it merge adapters into the weights, and `train()` would unfreeze BatchNorm.
            if isinstance(module, torch.jit.ScriptModule):
                stack.callback(setattr, module, "training", module.training)
            module.training = False
        writes = _UndoWrites(tensors)
        stack.callback(writes.undo)
        with writes:
            yield
