"""Whether two runs gave the same tensor."""

import torch
from torch import Tensor


def differs(first: Tensor, second: Tensor, tolerance: float) -> Tensor:
    """Where the two differ by more than `tolerance` times the first's largest finite entry. NaN equals NaN."""
    first, second = first.detach().cpu().double(), second.detach().cpu().double()
    scale = float(first.nan_to_num(0.0, 0.0, 0.0).abs().max()) if first.numel() else 0.0
    return ~torch.isclose(first, second, rtol=0.0, atol=tolerance * scale, equal_nan=True)


def agree(first: Tensor, second: Tensor, tolerance: float | None = None) -> bool:
    """Whether the two are equal up to `tolerance`, by default up to what another kernel's rounding may cause."""
    if first.shape != second.shape:
        return False
    if torch.strided not in (first.layout, second.layout):
        first, second = (tensor.to_sparse_coo().coalesce() for tensor in (first, second))
        return agree(first.indices(), second.indices()) and agree(first.values(), second.values(), tolerance)
    if first.dtype == second.dtype and first.device == second.device and torch.equal(first, second):
        return True
    if tolerance is None:
        epsilons = [torch.finfo(tensor.dtype).eps for tensor in (first, second) if tensor.is_floating_point()]
        tolerance = max(1e-4, 16 * max(epsilons)) if first.is_floating_point() else 0.0
    return not bool(differs(first, second, tolerance).any())
