"""Which entries each result of a pool or convolution is taken over."""

import torch
from torch import Tensor

from lightning_bounds.local.layers.base import Sliding
from lightning_bounds.local.layers.gates import Windows
from lightning_bounds.program import steps


def sliding_of(step: steps.Sliding, operand: tuple[int, ...], result: tuple[int, ...]) -> Sliding | None:
    """The geometry of torch's own 2-d convolutions and pools on a single image."""
    is_known = step.operator == "aten.convolution" or step.operator.startswith(("aten.max_pool2d", "aten.avg_pool2d"))
    if is_known and len(step.kernel) == 2 and len(operand) == 4 and operand[0] == 1:
        return Sliding(step.kernel, operand[1:], result[1:])
    return None


def windows_of(step: steps.Extreme, shape: tuple[int, ...], device: torch.device) -> tuple[Windows, tuple[int, ...]]:
    """The step's windows on an operand of this shape, and the shape of its result."""
    with torch.enable_grad():
        ones = torch.ones(shape, dtype=torch.float64, device="cpu", requires_grad=True)
        sizes = step.total(ones)
        numbers = torch.arange(1, sizes.numel() + 1, dtype=torch.float64, device="cpu").view_as(sizes)
        (uses,) = torch.autograd.grad(sizes, ones, torch.ones_like(sizes), retain_graph=True)
        (owners,) = torch.autograd.grad(sizes, ones, numbers)
    if (overlap := round(float(uses.max()))) <= 1:
        index = _disjoint(owners.flatten().round().long() - 1, sizes.numel(), step.size)
    else:
        index = _overlapping(shape, [_along_axis(step, shape, sizes.shape, axis) for axis in range(-len(shape), 0)])
    is_own, sliding = index >= 0, sliding_of(step, shape, tuple(sizes.shape))
    index = torch.where(is_own, index, index.amax(0))
    return Windows(index.to(device), is_own.to(device), max(overlap, 1), sliding), tuple(sizes.shape)


def _disjoint(owners: Tensor, count: int, slots: int) -> Tensor:
    """(slots, windows) from the window of each entry. -1 stands for no window, and for an empty slot."""
    entries = owners.argsort(stable=True)[int((owners < 0).sum()) :]
    windows = owners[entries]
    index = owners.new_full((slots, count), -1)
    index[torch.arange(len(entries), device="cpu") - torch.searchsorted(windows, windows), windows] = entries
    return index


def _along_axis(step: steps.Extreme, shape: tuple[int, ...], result: torch.Size, axis: int) -> Tensor:
    """(slots, windows) along one axis of a pool. Without a kernel the pool is adaptive, or leaves the axis alone."""
    length, places = shape[axis], torch.arange(result[axis], device="cpu")
    if -axis <= len(step.kernel):
        span, stride, padding, dilation = step.kernel[axis]
        index = places * stride - padding + torch.arange(0, span, dilation, device="cpu")[:, None]
        return index.masked_fill((index < 0) | (index >= length), -1)
    starts, ends = places * length // len(places), -(-(places + 1) * length // len(places))
    index = starts + torch.arange(int((ends - starts).max()), device="cpu")[:, None]
    return index.masked_fill(index >= ends, -1)


def _overlapping(shape: tuple[int, ...], axes: list[Tensor]) -> Tensor:
    index = torch.zeros(1, 1, dtype=torch.long, device="cpu")
    for length, along in zip(shape, axes, strict=True):
        outer, inner = index[:, None, :, None], along[None, :, None, :]
        index = (outer * length + inner).masked_fill((outer < 0) | (inner < 0), -1).flatten(2).flatten(0, 1)
    return index
