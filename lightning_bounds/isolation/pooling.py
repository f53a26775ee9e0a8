"""Max-pooling without its indices. Torch's CPU kernel always finds them, which can be most of a small CNN's pass."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor, nn

from lightning_bounds.isolation.patches import replaced

# Below this, the few extra operators cost more than they save.
_FEWEST_ENTRIES = 1 << 16


def _pair(setting: Any) -> list[int]:
    listed = list(setting) if isinstance(setting, tuple | list) else [setting]
    return [int(number) for number in (listed * 2)[:2]]


def _is_worth_it(x: Tensor) -> bool:
    is_plain = type(x) is Tensor and x.is_cpu and x.is_floating_point() and x.is_contiguous()
    return is_plain and x.numel() >= _FEWEST_ENTRIES and not x.requires_grad


def _pooled(pool: nn.MaxPool2d, input: Tensor) -> Any:
    if pool.ceil_mode or pool.return_indices or not _is_worth_it(input):
        return nn.MaxPool2d.forward(pool, input)
    sizes, strides, paddings, gaps = map(_pair, (pool.kernel_size, pool.stride, pool.padding, pool.dilation))
    x, strides = input, strides or sizes
    if any(paddings):
        x = nn.functional.pad(x, [paddings[1]] * 2 + [paddings[0]] * 2, value=-math.inf)
    for axis, size, stride, gap in zip((-2, -1), sizes, strides, gaps, strict=True):
        windows = x.unfold(axis, (size - 1) * gap + 1, stride)
        x = reduce(torch.maximum, windows.unbind(-1)[::gap])
    return x.clone(memory_format=torch.contiguous_format) if 1 in sizes else x.contiguous()


@contextmanager
def quick_pooling(model: nn.Module) -> Iterator[None]:
    """The model's `nn.MaxPool2d` layers give the same values, several times faster on a CPU. Not for captures."""
    with ExitStack() as stack:
        for module in model.modules():
            if type(module) is nn.MaxPool2d and "forward" not in vars(module):
                stack.enter_context(replaced(module, "forward", partial(_pooled, module)))
        yield
