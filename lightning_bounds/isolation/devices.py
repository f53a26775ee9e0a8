"""What a device can do, and how tensors get on and off it. Other code asks here, and never reads a device's name."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from lightning_bounds import torch_access

HOST = torch.device("cpu")
# On an accelerator a weight is worked on in this many blocks, so that float64 copies of one stay below its own size.
_BLOCKS = 16
_SMALLEST_BLOCK = 1 << 17


def is_host(device: torch.device) -> bool:
    """Whether this is the CPU, where Python reads a value without waiting and memory is not scarce."""
    return device == HOST or device.type == HOST.type  # The first is much quicker.


def has_float64(device: torch.device) -> bool:
    """Whether the device can hold float64 tensors. Apple's MPS cannot."""
    if is_host(device):
        return True
    try:
        torch.empty(0, dtype=torch.float64, device=device)
    except TypeError:
        return False
    return True


def float64_device(device: torch.device) -> torch.device:
    """Where to compute in float64 with tensors from `device`: there if it can, and otherwise on the host."""
    return device if has_float64(device) else HOST


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float64 if has_float64(device) else torch.float32


def moved(tensor: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """`tensor.to(device, dtype)` in two steps, so that float64 never meets a device that may lack it.

    On MPS, one call that both moves and casts to float64 can return without having written the result.
    """
    if tensor.device == device:
        return tensor if tensor.dtype is dtype else tensor.to(dtype)
    if tensor.ndim == 0 and is_host(tensor.device) and not is_host(device) and not tensor.requires_grad:
        return torch.full((), tensor.item(), dtype=dtype, device=device)  # Unlike a transfer, this does not wait.
    return tensor.to(dtype).to(device) if tensor.dtype == torch.float64 else tensor.to(device).to(dtype)


def as_float64(tensor: Tensor) -> Tensor:
    """The tensor in float64, on the host if its own device has no such type."""
    return moved(tensor, float64_device(tensor.device), torch.float64)


def moved_together(tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """The detached tensors on `device`, with one transfer from each other device, since each makes the host wait.

    Tensors that are there already are not copied.
    """
    results = [tensor.detach() for tensor in tensors]
    for source in {tensor.device for tensor in results} - {device}:
        places = [i for i, t in enumerate(results) if t.device == source and t.layout == torch.strided and t.numel()]
        if len(places) < 2:
            continue
        places.sort(key=lambda place: -results[place].itemsize)  # Widest first, so that each part stays aligned.
        parts = [_bytes_of(results[place]) for place in places]
        arrived = torch.cat(parts).to(device).split([len(part) for part in parts])
        for place, part in zip(places, arrived, strict=True):
            results[place] = part.view(results[place].dtype).view(results[place].shape)
    return [tensor.to(device) for tensor in results]


def _bytes_of(tensor: Tensor) -> Tensor:
    flat = tensor.resolve_conj().resolve_neg().contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)  # A single entry may have any stride.


def read_together(scalars: Sequence[Tensor]) -> list[float]:
    """The values of tensors with one entry each, for one wait on their device."""
    is_on_host = all(scalar.is_cpu for scalar in scalars)
    return [float(scalar.item()) for scalar in (scalars if is_on_host else moved_together(scalars, HOST))]


def block_entries(entries: int, device: torch.device, *, on_host: int) -> int:
    """How many of a weight's `entries` to work on at once. The host takes `on_host`, and no device takes more."""
    return on_host if is_host(device) else min(on_host, max(_SMALLEST_BLOCK, entries // _BLOCKS))


def new_generator(device: torch.device) -> torch.Generator:
    """A generator on the device, or on the host if the device has only its global one."""
    try:
        return torch.Generator(device)
    except RuntimeError:
        return torch.Generator()


def autocast_types() -> set[str]:
    """The device types whose autocast may be on: the CPU's, those that torch ships with, and any added backend's."""
    added = torch_access.added_backend_name()
    return {"cpu", "cuda", "mps", "xpu", *([added] if hasattr(torch, added) else [])}


def started_gpus() -> list[torch.device]:
    """The GPUs whose generators can be read without starting CUDA."""
    return [torch.device("cuda", i) for i in range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)]


def hardware_name(device: torch.device) -> str:
    """What decides the numbers that a seeded generator gives: an accelerator's model, or the CPU's instruction set."""
    if is_host(device):
        return torch.backends.cpu.get_cpu_capability()
    backend = torch.get_device_module(device)
    return str(backend.get_device_name(device)) if hasattr(backend, "get_device_name") else device.type


@contextmanager
def without_cudnn() -> Iterator[None]:
    was_enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = was_enabled


@contextmanager
def differentiable_kernels(*, has_recurrence: bool) -> Iterator[None]:
    """Gradients are on, and each operator has a backward pass, also if training never needs one.

    cuDNN's recurrent layers have none in eval mode. Under `deterministic=True`, CUDA refuses some that only frozen
    layers would need, such as that of adaptive pooling; their rounding may then vary, which training never sees.
    """
    with torch.inference_mode(False), torch.enable_grad(), ExitStack() as stack:
        if has_recurrence:
            stack.enter_context(without_cudnn())
        if torch.are_deterministic_algorithms_enabled() and not torch.is_deterministic_algorithms_warn_only_enabled():
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", message=".*deterministic")
            stack.callback(torch.use_deterministic_algorithms, True)
            torch.use_deterministic_algorithms(True, warn_only=True)
        yield


@contextmanager
def unfused_transformers() -> Iterator[None]:
    """Keep transformer layers off their fused kernel, which on CUDA has another GELU."""
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)
