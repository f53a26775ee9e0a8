"""Sums, averages and extremes over windows and dimensions, and linear interpolation."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from lightning_bounds.graph.operators import as_function_of, producer
from lightning_bounds.program.lowering import Operation, rule
from lightning_bounds.program.steps import Choice, Extreme, KernelAxis, Reduction, Step


def _spatial_dims(operation: Operation) -> int:
    return next(int(letter) for letter in producer(operation.node).name if letter.isdigit())


def _own_function(operation: Operation) -> Reduction:
    return as_function_of(operation.node, [operation["self"]])


def entrywise_choice(operation: Operation, kind: type[Choice], a: Any, b: Any, *mask: Any, **fields: Any) -> Step:
    """`a` or `b` at each entry, chosen by size or by a mask."""
    shape = operation.node.shape
    pair = operation.move(lambda first, second: torch.stack([first.expand(shape), second.expand(shape)]), a, b)
    largest, total = partial(torch.amax, dim=0), partial(torch.sum, dim=0)
    return operation.step(kind, [pair, *mask], largest=largest, total=total, size=2, **fields)


def _per_axis(sizes: Any, dims: int) -> list[int]:
    listed: list[int] = [sizes] if isinstance(sizes, int) else list(sizes)
    return listed * dims if len(listed) == 1 else listed


def kernel_axes(sizes: Sequence[int], strides: Any, paddings: Any, dilations: Any) -> tuple[KernelAxis, ...]:
    per_axis = zip(sizes, *(_per_axis(given, len(sizes)) for given in (strides, paddings, dilations)), strict=True)
    return tuple(KernelAxis(gap * (size - 1) + 1, stride, padding, gap) for size, stride, padding, gap in per_axis)


def _window_sums(operation: Operation) -> tuple[Reduction, int, tuple[KernelAxis, ...]]:
    """The sum over each of a pool's windows, the size of a full window, and how it slides."""
    dims = _spatial_dims(operation)
    sizes = _per_axis(operation["kernel_size"], dims)
    dilations = operation.arguments.get("dilation", 1)
    kernel = kernel_axes(sizes, operation["stride"] or sizes, operation["padding"], dilations)
    inputs, outputs = operation["self"].shape, operation.node.shape

    def sums(x: Tensor) -> Tensor:
        for axis, (span, stride, padding, dilation) in enumerate(kernel, -dims):
            overhang = stride * (outputs[axis] - 1) + span - padding - inputs[axis]
            if padding or overhang:
                x = functional.pad(x, [0, 0] * (-axis - 1) + [padding, overhang])
            taps = x.unfold(axis, span, stride)[..., ::dilation]
            x = reduce(torch.add, taps.unbind(-1)) if taps.shape[-1] <= 4 else taps.sum(-1)
        return x

    return sums, math.prod(sizes), kernel


def _adaptive_window_sums(operation: Operation) -> tuple[Reduction, Tensor]:
    """The sum over each of an adaptive pool's windows, and their sizes."""
    dims = _spatial_dims(operation)
    output_size = operation.node.shape[-dims:]
    sizes = torch.ones((), dtype=torch.float64, device="cpu")
    for length, count in zip(operation["self"].shape[-dims:], output_size, strict=True):
        lengths = [-(-(index + 1) * length // count) - index * length // count for index in range(count)]
        sizes = sizes[..., None] * sizes.new_tensor(lengths)
    average = getattr(functional, f"adaptive_avg_pool{dims}d")
    if (size := sizes.max().item()) == sizes.min().item():  # A number needs no copy to the device.
        return lambda x: average(x, output_size) * size, sizes.max()
    return lambda x: average(x, output_size) * sizes.to(x), sizes


@rule(*(f"aten.max_pool{dims}d" for dims in (1, 2, 3)), *(f"aten.max_pool{dims}d_with_indices" for dims in (2, 3)))
def max_pool(operation: Operation) -> Step:
    sums, size, kernel = _window_sums(operation)
    largest = _own_function(operation)
    return operation.step(Extreme, [operation["self"]], largest=largest, total=sums, size=size, kernel=kernel)


@rule("aten.adaptive_max_pool2d", "aten.adaptive_max_pool3d")
def adaptive_max_pool(operation: Operation) -> Step:
    sums, sizes = _adaptive_window_sums(operation)
    largest = _own_function(operation)
    return operation.step(Extreme, [operation["self"]], largest=largest, total=sums, size=int(sizes.max()))


@rule("aten.avg_pool2d", "aten.avg_pool3d")
def average_pool(operation: Operation) -> Step:
    sums, _, kernel = _window_sums(operation)
    # Padding, `ceil_mode` and overrides give each window its own divisor. The pool itself knows them best.
    ones = torch.ones(1, *operation["self"].shape[-_spatial_dims(operation) :], dtype=torch.float64, device="cpu")
    weights = _own_function(operation)(ones) / sums(ones).clamp(min=1)
    step = operation.total(sums, operation["self"], kernel=kernel)
    return operation.affine(step, scale=weights.max() if weights.max() == weights.min() else weights[0])


@rule(*(f"aten.adaptive_avg_pool{dims}d" for dims in (1, 2, 3)))
def adaptive_average_pool(operation: Operation) -> Step:
    sums, sizes = _adaptive_window_sums(operation)
    return operation.affine(operation.total(sums, operation["self"]), scale=1 / sizes)


def _over_dims(operation: Operation, reduction: Callable[..., Tensor]) -> tuple[Reduction, int]:
    """`reduction` over the operator's dimensions, and how many entries go into each result."""
    dims = operation.arguments.get("dim")
    dims = [dims] if isinstance(dims, int) else dims or list(range(len(operation["self"].shape)))
    shape = operation.node.shape
    return lambda x: reduction(x, dims).reshape(shape), operation["self"].shape.numel() // max(shape.numel(), 1)


@rule("aten.sum")
def total(operation: Operation) -> Step:
    return operation.total(_over_dims(operation, torch.sum)[0], operation["self"])


@rule("aten.cumsum")
def running_total(operation: Operation) -> Step:
    return operation.total(partial(torch.cumsum, dim=operation["dim"]), operation["self"])


@rule("aten.mean")
def mean(operation: Operation) -> Step:
    sums, count = _over_dims(operation, torch.sum)
    return operation.affine(operation.total(sums, operation["self"]), scale=1 / count)


@rule("aten.amax", "aten.amin", "aten.max", "aten.min")
def extreme_over_dims(operation: Operation) -> Step:
    (largest, _), (sums, size) = _over_dims(operation, torch.amax), _over_dims(operation, torch.sum)
    is_minimum = producer(operation.node).name.endswith("min")
    return operation.step(Extreme, [operation["self"]], largest=largest, total=sums, size=size, is_minimum=is_minimum)


@rule("aten.maximum", "aten.minimum")
def extreme_of_two(operation: Operation) -> Step:
    is_minimum = operation.node.name == "aten.minimum"
    return entrywise_choice(operation, Extreme, operation["self"], operation["other"], is_minimum=is_minimum)


def _along_axis(axis: int, x: Tensor, matrix: Tensor) -> Tensor:
    return (x.movedim(axis, -1) @ matrix).movedim(-1, axis)


@rule("aten.upsample_linear1d", "aten.upsample_bilinear2d", "aten.upsample_trilinear3d")
def interpolate(operation: Operation) -> Step:
    scales = [value for name, value in operation.arguments.items() if name.startswith("scales")]
    result = operation.value(operation["self"])
    for axis, scale in enumerate(scales, start=2):
        identity = torch.eye(operation["self"].shape[axis], dtype=torch.float64, device="cpu")[None]
        size = [operation.node.shape[axis]]
        matrix = torch.ops.aten.upsample_linear1d.default(identity, size, operation["align_corners"], scale)[0]
        result = operation.bilinear(partial(_along_axis, axis), result, matrix)
    return result
