"""Run a model and leave no trace of it."""

import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from lightning_bounds import torch_access
from lightning_bounds.isolation.journal import Journal
from lightning_bounds.isolation.precision import full_precision
from lightning_bounds.isolation.reads import is_stock_layer
from lightning_bounds.isolation.state import preserved
from lightning_bounds.isolation.tensors import (
    SavedTensors,
    WatchedTensors,
    size_in_bytes,
    storage_address,
    written_tensors,
)

__all__ = ["full_precision", "storage_address", "untouched", "written_tensors"]

# Copying what the model's own code gets hold of costs nothing per operator. Beyond these sizes, watching every
# operator is the smaller price.
HANDED_OUT_BYTES = 64 << 20
MODEL_BYTES = 1 << 30
_hand_out_much = weakref.WeakSet[nn.Module]()


def _tensor_protection(model: nn.Module, tensors: dict[nn.Module, list[Tensor]]) -> SavedTensors:
    if any(map(torch_access.is_sharded, tensors)):
        return WatchedTensors(is_sharded=True)
    sizes = {module: sum(map(size_in_bytes, own)) for module, own in tensors.items() if own}
    handed_out = sum(size for module, size in sizes.items() if not is_stock_layer(module))
    is_large = model in _hand_out_much or handed_out > HANDED_OUT_BYTES or sum(sizes.values()) > MODEL_BYTES
    is_scripted = any(isinstance(module, torch.jit.ScriptModule) for module in sizes)
    return WatchedTensors() if is_large or is_scripted else SavedTensors()


def _own_tensors(module: nn.Module) -> list[Tensor]:
    tables = torch_access.parameter_table(module), torch_access.buffer_table(module)
    return [tensor for table in tables for tensor in table.values() if tensor is not None]


@contextmanager
def untouched(model: nn.Module) -> Iterator[None]:
    """Run `model` eagerly, in eval mode and without gradients, then undo whatever the run changed.

    Restored: each submodule's mode, attributes, parameters and buffers, whatever its code and hooks read through
    those, and the generators of the host and the model's devices. docs/isolation.md lists what cannot be.
    """
    held = {module: _own_tensors(module) for module in model.modules()}
    tensors = _tensor_protection(model, held)
    journal = Journal(tensors)
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(preserved(devices={tensor.device for own in held.values() for tensor in own}))
        stack.callback(tensors.restore)
        stack.enter_context(journal.recording())
        for module in held:
            journal.protect(module)
        for module in held:
            # Not `eval()`: overrides of it merge adapters into the weights, and `train()` would unfreeze BatchNorm.
            if getattr(module, "training", False):
                if isinstance(module, torch.jit.ScriptModule) or torch_access.is_uninitialised(module):
                    stack.callback(setattr, module, "training", True)
                    module.training = False
                else:
                    object.__setattr__(module, "training", False)
        if isinstance(tensors, WatchedTensors):
            stack.enter_context(tensors)
        yield
    if tensors.bytes_given > HANDED_OUT_BYTES:
        _hand_out_much.add(model)
