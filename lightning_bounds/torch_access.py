"""Every private member of torch that the package reads, in one place for when a new release moves one."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as without_dispatch_modes

__all__ = ["TorchDispatchMode", "without_dispatch_modes"]

# The attribute under which `torch.compile` keeps the module that it wraps.
COMPILED_MODULE = "_orig_mod"
# The attributes that every module has: its tables of parameters, children and hooks, and its mode.
MODULE_INTERNALS = frozenset(vars(nn.Module()))
TENSOR_TABLES = ("_parameters", "_buffers")
# A recurrent layer's list of its own parameters.
RNN_WEIGHTS = "_flat_weights"
Convolution = nn.modules.conv._ConvNd
# BatchNorm, SyncBatchNorm and InstanceNorm, which may keep running statistics.
Norm = nn.modules.batchnorm._NormBase
# Even with gradients off, passing through autograd takes a sixth of the time of an operator on a small tensor.
below_autograd = torch._C._AutoDispatchBelowAutograd
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


@contextmanager
def unobserved() -> Iterator[None]:
    """Hide tensor operations from all function and dispatch modes, such as a tracer's."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


def is_uninitialised(module: nn.Module) -> bool:
    """Whether it is a lazy module that has not run yet."""
    return "_initialize_hook" in vars(module)


def is_sharded(module: nn.Module) -> bool:
    """Whether FSDP2 manages the module."""
    return hasattr(type(module), "_get_fsdp_state")


def parameter_table(module: nn.Module) -> dict[str, Any]:
    """The dict in which the module keeps its own parameters. Changing it changes the module."""
    return module._parameters


def buffer_table(module: nn.Module) -> dict[str, Any]:
    """The dict in which the module keeps its own buffers. Changing it changes the module."""
    return module._buffers


def saved_tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """The parameters and the buffers that a checkpoint holds, without running the hooks of `state_dict`."""
    yield from model.named_parameters()
    for path, module in model.named_modules():
        for name, buffer in module.named_buffers(recurse=False):
            if name not in module._non_persistent_buffers_set:
                yield f"{path}.{name}".lstrip("."), buffer


def child_table(module: nn.Module) -> dict[str, Any]:
    return module._modules


def forward_hooks(module: nn.Module) -> dict[int, Any]:
    """The hooks that run before and after `forward`, by their unique number."""
    return {**vars(module).get("_forward_pre_hooks", {}), **vars(module).get("_forward_hooks", {})}


def runs_torchs_own_layer(module: nn.Module) -> bool:
    """Whether a linear layer or convolution overrides none of the methods that apply its weight."""
    methods = (getattr(module, name) for name in ("forward", "_conv_forward") if hasattr(module, name))
    return all(method.__module__.startswith("torch.nn.modules.") for method in methods)


def write_count(tensor: Tensor) -> int:
    """How often the tensor has been changed in place. Tensors made in inference mode keep no count."""
    return 0 if tensor.is_inference() else tensor._version


def is_view_of_leaf(tensor: Tensor) -> bool:
    return tensor._base is not None and tensor._base.is_leaf


def schema_of(overload: Any) -> Any:
    """An ATen operator's declaration: its arguments, and which of them it overwrites."""
    return overload._schema


def overload_name(overload: Any) -> str:
    return str(overload._overloadname)


def as_operator(candidate: Any) -> Any:
    """The entry of `torch.ops` that `candidate` is or, as a `torch.library.custom_op`, stands for; otherwise None."""
    operator = getattr(candidate, "_opoverload", candidate)
    return operator if isinstance(operator, torch._ops.OpOverload | torch._ops.OpOverloadPacket) else None


def is_composite(overload: Any) -> bool:
    """Whether torch's C++ code defines the ATen operator by calling others."""
    return bool(overload.has_kernel_for_dispatch_key(_COMPOSITE)) and torch._C._dispatch_has_kernel_for_dispatch_key(
        overload.name(), _COMPOSITE
    )


def call_as_parts(mode: TorchDispatchMode, overload: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Within `mode`'s handler, run a composite operator so that the mode sees the operators that it is made of."""
    torch._C._push_on_torch_dispatch_stack(mode)
    try:
        with below_autograd():
            return overload._op_dk(_COMPOSITE, *args, **kwargs)
    finally:
        torch._C._pop_torch_dispatch_stack(None)


class EagerDispatchMode(TorchDispatchMode):
    """A mode for use with the compiler off. Torch otherwise guards every call of the handler against it."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def unscales_its_own_gradients(optimizer: torch.optim.Optimizer) -> bool:
    """Fused optimizers undo mixed precision's loss scale themselves."""
    return getattr(optimizer, "_step_supports_amp_scaling", False)


def prefetches_forward(sharded_module: Any) -> bool:
    """Whether an FSDP2 module's forward pass also gathers other modules' weights."""
    return bool(sharded_module._get_fsdp_state()._states_to_forward_prefetch)


def forward_order(sharded_module: Any) -> list[Any]:
    """FSDP2's list of past forward calls, by which its backward pass prefetches."""
    return sharded_module._get_fsdp_state()._comm_ctx.post_forward_order  # type: ignore[no-any-return]


@cache
def functional_collectives() -> dict[Any, list[str]]:
    """The namespaces of `torch.ops` that hold collective calls as operators, each with its operators' names."""
    found: dict[Any, list[str]] = {}
    for namespace, _, name in (operator.partition("::") for operator in torch._C._dispatch_get_all_op_names()):
        if namespace.startswith("_c10d_functional"):
            found.setdefault(getattr(torch.ops, namespace), []).append(name.partition(".")[0])
    return {namespace: list(dict.fromkeys(names)) for namespace, names in found.items()}


def added_backend_name() -> str:
    """The device type under which a backend from outside torch has registered, or a placeholder."""
    return torch._C._get_privateuse1_backend_name()
