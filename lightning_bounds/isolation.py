"""Run a model, or read data, and leave no trace of it."""

import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

GENERATOR_TYPES = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"_buffers"}


def _save_generator(generator: Any) -> Callable[[], object]:
    if isinstance(generator, np.random.Generator):
        return partial(setattr, generator.bit_generator, "state", generator.bit_generator.state)
    if isinstance(generator, random.SystemRandom):
        return lambda: None
    if generator is random or isinstance(generator, random.Random):
        return partial(generator.setstate, generator.getstate())
    return partial(generator.set_state, generator.get_state())


def _seed_generator(generator: Any, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        generator.seed(seed)


@contextmanager
def preserved_randomness(
    generators: Iterable[Any] = (), *, devices: Iterable[torch.device] = (), seed: int | None = None
) -> Iterator[None]:
    """Put the global generators, those of `devices` and the given ones back on exit. With `seed`, seed them first."""
    with ExitStack() as stack:
        for offset, generator in enumerate((torch.default_generator, np.random, random, *generators)):
            stack.callback(_save_generator(generator))
            if seed is not None:
                _seed_generator(generator, seed + offset)
        for device in devices:
            if device.type not in ("cpu", "meta"):
                backend = torch.get_device_module(device)
                stack.callback(backend.set_rng_state, backend.get_rng_state(device), device)
        yield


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
    if not operator._schema.is_mutable:
        return []
    written = [
        args[position] if position < len(args) else kwargs.get(argument.name)
        for position, argument in enumerate(operator._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]
    return [tensor for tensor in tree_leaves(written) if isinstance(tensor, Tensor)]


class _UndoWrites(TorchDispatchMode):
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


def _refill(container: Any, content: Any) -> None:
    container.clear()
    (container.extend if isinstance(container, list | deque) else container.update)(content)


@contextmanager
def untouched(model: nn.Module) -> Iterator[None]:
    """Run `model` eagerly, in eval mode and without gradients, then undo whatever the run changed.

    Restored: each submodule's mode and attributes, the containers and generators among those attributes, every
    parameter and buffer that was written to, and the global generators.
    """
    saved: list[tuple[Any, Any]] = []
    tensors: list[Tensor] = []
    generators = []
    modules = list(model.modules())
    for module in modules:
        attributes = vars(module)
        saved.append((attributes, dict(attributes)))
        tensors += [*module.parameters(recurse=False), *module.buffers(recurse=False)]
        for name in attributes.keys() - _MODULE_INTERNALS:
            value = attributes[name]
            if type(value) in (list, dict, set, deque):
                saved.append((value, value.copy()))
            elif isinstance(value, Tensor):
                tensors.append(value)
            elif isinstance(value, GENERATOR_TYPES):
                generators.append(value)
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(preserved_randomness(generators, devices={tensor.device for tensor in tensors}))
        for container, content in saved:
            stack.callback(_refill, container, content)
        for module in modules:
            # Not `eval()`: overrides of it merge adapters into the weights, and `train()` would unfreeze BatchNorm.
            if isinstance(module, torch.jit.ScriptModule):
                stack.callback(setattr, module, "training", module.training)
            module.training = False
        writes = _UndoWrites(tensors)
        stack.callback(writes.undo)
        with writes:
            yield
