"""Checksums by which a model's weights are recognised again."""

import hashlib
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lightning_bounds.isolation.devices import HOST, moved_together
from lightning_bounds.torch_access import saved_tensors


@dataclass(frozen=True)
class Checksums:
    """`whole` is of all parameters and saved buffers. `by_name` has those in floating point, so no counters."""

    whole: int
    by_name: dict[str, int]

    @classmethod
    def of(cls, model: nn.Module) -> "Checksums":
        # A sharded tensor is left alone, since reading it would involve the other ranks.
        tensors = {
            name: tensor.detach()
            for name, tensor in saved_tensors(model)
            if not nn.parameter.is_lazy(tensor) and tensor.layout == torch.strided and not hasattr(tensor, "placements")
        }
        with torch.no_grad():
            sums = [int(total) for total in moved_together(list(map(_sum_of_bits, tensors.values())), HOST)]
        whole = int.from_bytes(hashlib.blake2b(repr(sums).encode(), digest_size=7).digest(), "little")
        pairs = zip(tensors.items(), sums, strict=True)
        return cls(whole, {name: total for (name, tensor), total in pairs if tensor.is_floating_point()})

    def first_change(self, *earlier: "Checksums") -> str | None:
        """The name of the first tensor that is as in none of the `earlier` checksums that have it."""
        for name, total in self.by_name.items():
            if (before := [other.by_name[name] for other in earlier if name in other.by_name]) and total not in before:
                return name
        return None


def _sum_of_bits(tensor: Tensor) -> Tensor:
    """Exact, so it is the same on every device, and for float32 weights that a Trainer has widened."""
    real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return real.float().reshape(-1).view(torch.int32).sum(dtype=torch.int64)
