"""Whether two runs gave the same tensor."""

import torch
from torch import Tensor


def rounding(*tensors: Tensor) -> float:
    """The relative difference that another kernel or order of summation may cause."""
    return max([1e-4, *(16 * torch.finfo(tensor.dtype).eps for tensor in tensors if tensor.is_floating_point())])


def differs(first: Tensor, second: Tensor, tolerance: float) -> Tensor:
    """Where the two differ by more than `tolerance` times the first's largest finite entry. NaN equals NaN."""
    first, second = first.detach().cpu().double(), second.detach().cpu().double()
    scale = float(first.nan_to_num(0.0, 0.0, 0.0).abs().max()) if first.numel() else 0.0
    return ~torch.isclose(first, second, rtol=0.0, atol=tolerance * scale, equal_nan=True)


def agree(first: Tensor, second: Tensor, tolerance: float | None = None) -> bool:
    """Whether the two are equal up to `tolerance`, by default up to rounding."""
    if first.shape != second.shape:
        return False
    if first.dtype == second.dtype and first.device == second.device and torch.equal(first, second):
        return True
    if tolerance is None:
        tolerance = rounding(first, second) if first.is_floating_point() else 0.0
    return not bool(differs(first, second, tolerance).any())
