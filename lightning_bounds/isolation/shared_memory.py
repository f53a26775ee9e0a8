"""Gives a reading process its own copy-on-write view of shared memory, which a fork alone would go on sharing.

Data sets keep caches there, in `share_memory_()` tensors or `multiprocessing` arrays, for their loader's workers.
"""

import ctypes
import mmap
import os
import sys
from contextlib import suppress
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from lightning_bounds.isolation.tensors import storage_address

_MAP_FIXED = 0x10
# Not a file on disk: a database that maps one also writes to it, and the two would get out of step.
_IN_MEMORY = ("/dev/shm/torch_", "/dev/shm/psm_", "/pym-")


def _descriptors_by_inode() -> dict[int, int]:
    found = {}
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):  # That of the listing itself is closed by now.
            if any(part in os.readlink(f"/proc/self/fd/{descriptor}") for part in _IN_MEMORY):
                found[os.fstat(descriptor).st_ino] = descriptor
    return found


def unshare() -> None:
    """On Linux, keep this process's later writes to shared memory from all others. Only for a worker."""
    if sys.platform != "linux" or not os.path.isdir("/proc/self/fd") or not (descriptors := _descriptors_by_inode()):
        return
    remap = ctypes.CDLL(None).mmap
    remap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
    remap.restype = ctypes.c_void_p
    access, private = mmap.PROT_READ | mmap.PROT_WRITE, []
    for line in Path("/proc/self/maps").read_text(errors="replace").splitlines():
        span, rights, offset, _, inode = line.split()[:5]
        if rights == "rw-s" and int(inode) in descriptors and any(part in line for part in _IN_MEMORY):
            start, end = (int(address, 16) for address in span.split("-"))
            flags = mmap.MAP_PRIVATE | _MAP_FIXED
            if remap(start, end - start, access, flags, descriptors[int(inode)], int(offset, 16)) != start:
                raise OSError("A private view of the data set's shared memory could not be mapped.")
            private.append(range(start, end))

    def reduce_by_value(tensor: Tensor) -> Any:
        """Torch would send the name of the shared memory, where what was written here is missing."""
        address = storage_address(tensor)
        is_private = any(address in addresses for addresses in private)
        return reduce_tensor(tensor.detach().clone() if is_private else tensor)

    ForkingPickler.register(Tensor, reduce_by_value)
