"""Switches off the kernels that round float32 more coarsely."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from lightning_bounds.isolation.devices import autocast_types

_KERNELS = {"cuda": ("matmul",), "cudnn": ("conv", "rnn"), "mkldnn": ("matmul", "conv", "rnn")}


def _kernel_flags(backends: Iterable[str] = tuple(_KERNELS)) -> list[Any]:
    """The objects with an `fp32_precision` flag. Before torch 2.9 there are none."""
    if not hasattr(torch.backends, "fp32_precision"):
        return []
    return [getattr(getattr(torch.backends, backend), name) for backend in backends for name in _KERNELS[backend]]


def _restore(kernels: Any, precision: str) -> None:
    if kernels.fp32_precision != precision:
        kernels.fp32_precision = "none"  # A flag that followed its backend's goes on following it.
        if kernels.fp32_precision != precision:
            kernels.fp32_precision = precision


def _older_flag(read: Callable[[], Any]) -> Any:
    """None if torch refuses to read it, as it does once the user has set the newer flags to something else."""
    try:
        return read()
    except RuntimeError:
        return None


def autocast_devices() -> list[str]:
    """The types of device on which autocast is on."""
    return list(filter(torch.is_autocast_enabled, autocast_types()))


def has_coarse_kernels(device: torch.device, *, uses_cudnn: bool) -> bool:
    """Whether torch's flags allow TF32 or bfloat16 for float32 there. For cuDNN's convolutions they do by default."""
    if not _kernel_flags():
        has_coarse_cudnn = device.type == "cuda" and uses_cudnn and torch.backends.cudnn.allow_tf32
        return has_coarse_cudnn or torch.get_float32_matmul_precision() != "highest"
    backends = {"cuda": ("cuda", "cudnn")[: 1 + uses_cudnn], "cpu": ("mkldnn",)}.get(device.type, ())
    return any(kernels.fp32_precision not in ("none", "ieee") for kernels in _kernel_flags(backends))


@contextmanager
def full_precision() -> Iterator[None]:
    """Switch off autocast and the reduced-precision float32 kernels (TF32, bfloat16).

    Torch has an older and a newer set of flags, and raises when code reads an older one that disagrees with the
    newer. So both are set, and the model can read whichever it could read before.
    """
    cudnn, flags = torch.backends.cudnn, _kernel_flags()
    with ExitStack() as stack:
        for kernels in flags:
            stack.callback(_restore, kernels, kernels.fp32_precision)
        if (precision := _older_flag(torch.get_float32_matmul_precision)) not in (None, "highest"):
            stack.callback(torch.set_float32_matmul_precision, precision)
            torch.set_float32_matmul_precision("highest")
        if _older_flag(lambda: cudnn.allow_tf32):
            stack.callback(setattr, cudnn, "allow_tf32", True)
            cudnn.allow_tf32 = False
        for kernels in flags:
            if kernels.fp32_precision not in ("none", "ieee"):
                kernels.fp32_precision = "ieee"
        for device_type in autocast_devices():
            stack.enter_context(torch.autocast(device_type, enabled=False))
        yield
