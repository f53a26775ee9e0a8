"""A simulated accelerator: ordinary tensors on torch's spare backend, whose memory is the host's.

Importing this module registers the backend for the whole process, and Lightning would then take it for hardware. So
only the tests in tests/devices import it, in a process of their own. docs/devices.md lists what it imitates.
"""

import sys
import warnings
import weakref
from collections import Counter
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor
from torch.utils import backend_registration
from torch.utils._python_dispatch import _disable_current_modes

aten = torch.ops.aten
NAME = "simulated"
_HOST = torch.device("cpu")
_HOST_KERNELS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)

_COPIES = {"_copy_from", "copy_"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
# The host needs their value, or their result's shape.
_WAITS = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "_unique2", "unique_consecutive"}
_NONDETERMINISTIC = {"_adaptive_avg_pool2d_backward", "adaptive_max_pool2d_backward", "avg_pool3d_backward"}
# They only rewrite a tensor's shape and strides, which the CPU's kernels do for any device.
_VIEWS = {"as_strided", "view", "_reshape_alias", "unfold", "set_", "view_as_real", "view_as_complex", "is_set_to"}
# Their shared implementation would look for a vendor's library.
_DISPATCHED_BY_DEVICE = {"convolution", "convolution_backward", "_copy_from", "native_group_norm", "native_layer_norm"}
_NEED_SCALAR_OVERLOAD = {"remainder", "fmod", "bitwise_and", "bitwise_or", "bitwise_xor", "xlogy", "copysign"}
# About what CUDA's fused transformer layer differs by, since it takes GELU's tanh approximation.
_FUSED_DEVIATION = 1e-3


@dataclass
class State:
    """The simulator's settings and meters. `syncs` counts by the line of the package that caused them."""

    has_float64: bool = True
    live_bytes: int = 0
    peak_bytes: int = 0
    syncs: Counter = field(default_factory=Counter)
    generator: torch.Generator = field(default_factory=torch.Generator)


state = State()


class _Backend(backend_registration._DummyBackendModule):
    def manual_seed_all(self, seed):
        state.generator.manual_seed(seed + 1)  # Not the host's numbers.

    manual_seed = manual_seed_all

    def get_rng_state(self, device=None):
        return state.generator.get_state()

    def set_rng_state(self, new_state, device=None):
        state.generator.set_state(new_state)

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]


backend_registration._setup_privateuseone_for_python_backend(NAME, _Backend())
torch.autograd.set_multithreading_enabled(False)
DEVICE = torch.device(NAME, 0)

# By address: the host's storage, kept for as long as the device's storage that points into it.
_allocations = {}


def _is_on_device(value):
    return isinstance(value, Tensor) and value.device == DEVICE


def _release(address):
    state.live_bytes -= _allocations.pop(address)[0].nbytes()


def _device_storage(memory):
    memory = memory if memory.nbytes() else torch.UntypedStorage(8)
    if (address := memory.data_ptr()) in _allocations:
        return _allocations[address][1]()
    storage = torch._C._construct_storage_from_data_pointer(address, DEVICE, memory.nbytes())
    _allocations[address] = memory, weakref.ref(storage, lambda _: _release(address))
    state.live_bytes += memory.nbytes()
    state.peak_bytes = max(state.peak_bytes, state.live_bytes)
    return storage


def _device_view(host, tensor=None):
    """A tensor on the device, by default a new one, that shares the memory of `host`."""
    if host.dtype == torch.float64 and not state.has_float64:
        raise TypeError("Cannot convert a tensor to float64, which this device does not support.")
    tensor = torch._C._acc.create_empty_tensor((0,), host.dtype) if tensor is None else tensor
    layout = _device_storage(host.untyped_storage()), host.storage_offset(), host.shape, host.stride()
    aten.set_.source_Storage_storage_offset.redispatch(_HOST_KERNELS, tensor, *layout)
    return tensor


def _host_view(tensor):
    if tensor.numel() == 0:
        return torch.empty(tensor.shape, dtype=tensor.dtype)
    memory = _allocations[tensor.untyped_storage().data_ptr()][0]
    return torch.empty(0, dtype=tensor.dtype).set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())


def _mapped(function, value):
    return type(value)(_mapped(function, v) for v in value) if type(value) in (list, tuple) else function(value)


def _count_sync():
    frame = sys._getframe(1)
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if module.startswith("lightning_bounds.") and not frame.f_code.co_name.startswith("__torch_"):
            state.syncs[f"{module}:{frame.f_lineno}"] += 1
            return
        frame = frame.f_back


def _check_devices(operator, name, args, tensors):
    """Raise where CUDA does, and count what makes the host wait: reads, and transfers in either direction."""
    on_host = [tensor for tensor in tensors if not _is_on_device(tensor)]
    if name in _COPIES:
        is_sync = bool(on_host)
    elif name in _INDEXING:  # Indices may come from the host, and a mask's count has to go there.
        is_sync = any(i is not None and (not _is_on_device(i) or i.dtype == torch.bool) for i in args[1])
        if not _is_on_device(args[0]) or any(t.ndim and not _is_on_device(t) for t in args[2:3]):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {operator}")
    else:
        is_sync = name in _WAITS
        takes_scalars = torch.Tag.pointwise in operator.tags or name.startswith(("fill", "masked_fill", "_foreach"))
        if any(tensor.ndim or not takes_scalars for tensor in on_host):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {operator}")
    if is_sync:
        _count_sync()


def _rounded_to_tf32(value):
    if not (isinstance(value, Tensor) and value.dtype == torch.float32 and value.ndim > 1):
        return value
    return ((value.contiguous().view(torch.int32) + (1 << 12)) >> 13 << 13).view(torch.float32)


def _compute(operator, name, args, kwargs):
    """The operator on host tensors, with the habits of CUDA's kernels."""
    if name in _NONDETERMINISTIC and torch.are_deterministic_algorithms_enabled():
        message = f"{name} does not have a deterministic implementation"
        if not torch.is_deterministic_algorithms_warn_only_enabled():
            raise RuntimeError(message)
        warnings.warn(message, stacklevel=1)
    if name in ("mm", "addmm", "bmm") and torch.backends.cuda.matmul.fp32_precision == "tf32":
        args = _mapped(_rounded_to_tf32, args)
    if name == "_transformer_encoder_layer_fwd":
        return operator(*args, **kwargs) * (1 + _FUSED_DEVIATION)
    if torch.Tag.nondeterministic_seeded not in operator.tags:
        # A number that stood for a tensor, as in `x % 2`, arrives unwrapped, and only another overload takes it.
        return (operator.overloadpacket if name in _NEED_SCALAR_OVERLOAD else operator)(*args, **kwargs)
    with torch.random.fork_rng(devices=[], device_type="cpu"):
        torch.set_rng_state(state.generator.get_state())
        result = operator(*args, **kwargs)
        state.generator.set_state(torch.get_rng_state())
    return result


def _run(operator, name, args, kwargs):
    originals, tensors = {}, []

    def to_host(value):
        if isinstance(value, torch.Generator):
            raise RuntimeError(f"Expected a '{NAME}' device type for generator but found 'cpu', in {operator}")
        if not isinstance(value, Tensor):
            return _HOST if isinstance(value, torch.device) else value
        tensors.append(value)
        host = _host_view(value) if _is_on_device(value) else value
        originals[id(host)] = value
        return host

    def to_device(host):
        if not isinstance(host, Tensor):
            return host
        given = originals.get(id(host))
        is_unchanged = given is not None and (given.shape, given.stride()) == (host.shape, host.stride())
        return given if is_unchanged else _device_view(host, given)

    host_args, host_kwargs = _mapped(to_host, args), {key: _mapped(to_host, value) for key, value in kwargs.items()}
    _check_devices(operator, name, args, tensors)
    if name not in _COPIES:
        return _mapped(to_device, _compute(operator, name, host_args, host_kwargs))
    source, target = (0, 1) if name == "_copy_from" else (1, 0)
    if not state.has_float64 and _is_on_device(args[source]) and args[target].dtype == torch.float64:
        host_args[target].zero_()  # MPS is reported to write nothing, without an error.
    else:
        host_args[target].copy_(host_args[source])
    return args[target]


def _kernel(operator, name, *args, **kwargs):
    with torch._C.DisableTorchFunction(), torch._C._AutoDispatchBelowADInplaceOrView(), torch._C._DisableAutocast():
        if not torch._C._len_torch_dispatch_stack():
            return _run(operator, name, args, kwargs)
        with _disable_current_modes():
            return _run(operator, name, args, kwargs)


def _fused_lstm_cell(from_input, from_hidden, cell, input_bias=None, hidden_bias=None):
    gates = from_input + from_hidden + (0 if input_bias is None else input_bias + hidden_bias)
    enter, forget, candidate, leave = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + enter.sigmoid() * candidate.tanh()
    return leave.sigmoid() * cell.tanh(), cell, gates


def _fused_gru_cell(from_input, from_hidden, hidden, input_bias=None, hidden_bias=None):
    if input_bias is not None:
        from_input, from_hidden = from_input + input_bias, from_hidden + hidden_bias
    new, old = from_input.chunk(3, 1), from_hidden.chunk(3, 1)
    candidate = (new[2] + (new[0] + old[0]).sigmoid() * old[2]).tanh()
    return torch.lerp(candidate, hidden, (new[1] + old[1]).sigmoid()), from_input


def _recurrent_layer(operator, x, hidden, weights, has_biases, layers, dropout, train, *rest):
    """cuDNN would raise only in the backward pass, where an error can abort the process."""
    if torch.backends.cudnn.enabled and not train and torch.is_grad_enabled() and x.requires_grad:
        raise RuntimeError("cudnn RNN backward can only be called in training mode")
    composite = torch._C.DispatchKey.CompositeImplicitAutograd
    return operator._op_dk(composite, x, hidden, weights, has_biases, layers, dropout, train, *rest)


def _register_kernels(library):
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for full_name in torch._C._dispatch_get_all_op_names():
        name, _, overload = full_name.removeprefix("aten::").partition(".")
        if not full_name.startswith("aten::") or name == "_fused_sdp_choice":
            continue
        is_primitive = has_kernel(full_name, "CPU") and not has_kernel(full_name, "CompositeImplicitAutograd")
        if is_primitive or (name in _DISPATCHED_BY_DEVICE and not overload):
            operator = getattr(getattr(aten, name), overload or "default")
            kernel = partial(operator.redispatch, _HOST_KERNELS) if name in _VIEWS else partial(_kernel, operator, name)
            library.impl(operator, kernel, "PrivateUse1")
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        library.impl("_thnn_fused_lstm_cell", _fused_lstm_cell, key)
        library.impl("_thnn_fused_gru_cell", _fused_gru_cell, key)
    for operator in (aten.lstm.input, aten.gru.input):
        library.impl(operator, partial(_recurrent_layer, operator), "AutogradPrivateUse1")


def _deepcopy(tensor, memo, on_host=Tensor.__deepcopy__):
    """The backend has no allocator, so it cannot clone a storage."""
    if not _is_on_device(tensor):
        return on_host(tensor, memo)
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


_library = torch.library.Library("aten", "IMPL")
_register_kernels(_library)
Tensor.__deepcopy__ = _deepcopy
