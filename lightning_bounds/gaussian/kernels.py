"""The covariance of an infinitely wide network's outputs, computed one block of pairs at a time."""

import hashlib
import math
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from lightning_bounds.arguments import checked_integer, checked_number, plain_values, require_finite_tensor
from lightning_bounds.gaussian.activations import as_activation
from lightning_bounds.gaussian.stages import FilterAxis, Stage, input_directions, input_variance
from lightning_bounds.isolation.devices import has_float64, is_host
from lightning_bounds.isolation.model import full_precision
from lightning_bounds.program.activations import Elementwise

# On the CPU a block stays in the cache through all layers. An accelerator needs larger ones to be kept busy.
_HOST_BLOCK_BYTES = 1 << 19
_ACCELERATOR_BLOCK_BYTES = 1 << 25


def nngp_kernel(
    x1: Tensor,
    x2: Tensor,
    *,
    depth: int,
    activation: str | Elementwise,
    weight_variance: float,
    bias_variance: float,
) -> Tensor:
    """The neural-network Gaussian-process (NNGP) kernel: the output covariance of an infinitely wide dense network.

    K^1 = sb2 + sw2 <x, x'> / d and K^(l+1) = sb2 + sw2 E f(u) f(v) with (u, v) ~ N(0, K^l). It describes untrained
    pseudo-iid weights with an iid first layer.

    Args:
        x1, x2: Two batches of examples. Each example is flattened.
        depth: The number of hidden layers.
        activation: f, by name or as a callable.
        weight_variance, bias_variance: sw2, the weights' variance times the fan-in, and sb2, the biases' variance.
    Returns: K^(depth+1) as (len(x1), len(x2)), with the inputs' device and dtype (at least float32) and no gradient.

    >>> x = torch.tensor([[1.0, 1.0], [1.0, -1.0]])
    >>> nngp_kernel(x, x, depth=1, activation="relu", weight_variance=2, bias_variance=0)
    tensor([[2.0000, 0.6366],
            [0.6366, 2.0000]])
    """
    _check_inputs(x1, x2, range(2, 65), "(examples, features)")
    stages = _stages(depth, activation, weight_variance, bias_variance)
    return _kernel(x1.flatten(1), x2.flatten(1), stages)


def convolutional_nngp_kernel(
    x1: Tensor,
    x2: Tensor,
    *,
    depth: int,
    activation: str | Elementwise,
    weight_variance: float,
    bias_variance: float,
    kernel_size: int | Sequence[int] = 3,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | Literal["same", "valid"] = "same",
    dilation: int | Sequence[int] = 1,
) -> Tensor:
    """The NNGP kernel of `depth` convolutions with infinitely many channels, then `Flatten` and a dense layer.

    Each convolution averages E f(u) f(v) over its filter's offsets, and padded positions count 0.

    Args:
        x1, x2: Two batches, shaped (examples, channels, *positions) with 1 to 3 dimensions of positions.
        depth, activation, weight_variance, bias_variance: As for `nngp_kernel`.
        kernel_size, stride, padding, dilation: As for torch's convolutions, and the same in every layer.
    Returns: The covariances, as `nngp_kernel` gives them.

    >>> x = torch.ones(1, 1, 3)
    >>> convolutional_nngp_kernel(x, x, depth=1, activation="linear", weight_variance=3, bias_variance=0)
    tensor([[7.]])
    """
    _check_inputs(x1, x2, range(3, 6), "(examples, channels, *positions) with 1 to 3 dimensions of positions")
    axes = _axes(x1.ndim - 2, kernel_size, stride, padding, dilation)
    return _kernel(x1, x2, _stages(depth, activation, weight_variance, bias_variance, *axes))


def _check_inputs(x1: Tensor, x2: Tensor, dimensions: range, layout: str) -> None:
    if x2 is None:
        raise TypeError("`x2` must be a tensor, got None. For the kernel of `x1` with itself, pass it twice.")
    for name, x in (("x1", x1), ("x2", x2)):
        require_finite_tensor(name, x)
        if x.ndim not in dimensions or 0 in x.shape[1:]:
            raise ValueError(f"`{name}` must be shaped {layout}, got {tuple(x.shape)}.")
    if x1.shape[1:] != x2.shape[1:]:
        raise ValueError(f"`x1` and `x2` must hold examples of one shape, got {tuple(x1.shape)} and {tuple(x2.shape)}.")
    if x1.device != x2.device:
        raise ValueError(f"`x1` and `x2` must be on one device, got {x1.device} and {x2.device}.")


def _axes(dimensions: int, kernel_size: Any, stride: Any, padding: Any, dilation: Any) -> tuple[FilterAxis, ...]:
    def each(name: str, value: Any, least: int) -> list[int]:
        value = plain_values(value)
        values = value if isinstance(value, list) else [value] * dimensions
        if len(values) != dimensions:
            raise ValueError(f"`{name}` must be one integer, or {dimensions} for these inputs, got {value!r}.")
        return [checked_integer(name, entry, least=least) for entry in values]

    sizes, dilations = each("kernel_size", kernel_size, 1), each("dilation", dilation, 1)
    if (padding := plain_values(padding)) == "same":
        spans = [gap * (size - 1) for size, gap in zip(sizes, dilations, strict=True)]
        paddings = [(span // 2, span - span // 2) for span in spans]
    else:
        paddings = [(zeros, zeros) for zeros in each("padding", 0 if padding == "valid" else padding, 0)]
    return tuple(map(FilterAxis, sizes, each("stride", stride, 1), paddings, dilations))


def _stages(
    depth: int, activation: str | Elementwise, weight_variance: float, bias_variance: float, *axes: FilterAxis
) -> list[Stage]:
    depth = checked_integer("depth", depth, least=0)
    variances = checked_number("weight_variance", weight_variance), checked_number("bias_variance", bias_variance)
    activations = [as_activation("identity"), *[as_activation(activation)] * depth]
    return [Stage(f, *variances, axes if layer < depth else ()) for layer, f in enumerate(activations)]


def _first_occurrences(inputs: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """For each example of all `inputs` in turn, the index of the first one that equals it."""
    parts = (part.flatten(1).to(dtype) + 0.0 for x in inputs for part in x.split(256))  # Adding 0 turns -0 into 0.
    digests = (hashlib.sha256(row.tobytes()).digest() for part in parts for row in part.cpu().numpy())
    first: dict[bytes, int] = {}
    return torch.tensor([first.setdefault(digest, i) for i, digest in enumerate(digests)], device=inputs[0].device)


@torch.no_grad()
@full_precision()
def _kernel(x1: Tensor, x2: Tensor, stages: list[Stage]) -> Tensor:
    if not has_float64(x1.device):
        return _kernel(x1.cpu(), x2.cpu(), stages).to(x1.device)
    is_double = torch.float64 in (x1.dtype, x2.dtype)
    kernel = x1.new_empty(len(x1), len(x2), dtype=torch.float64 if is_double else torch.float32)
    if not kernel.numel():
        return kernel
    # A convolution mixes positions of very different variance, so its blocks hold covariances, and need the range.
    # A curved activation can be chaotic, and would then amplify float32's rounding between similar examples.
    is_benign = x1.ndim == 2 and stages[-1].activation.slopes is not None
    dtype = kernel.dtype if is_benign else torch.float64
    is_symmetric = x1.dtype == x2.dtype and torch.equal(x1, x2)
    inputs, offset = ((x1,), 0) if is_symmetric else ((x1, x2), len(x1))
    variance = at_input = torch.cat([input_variance(x) for x in inputs], -2)
    if not bool(variance.isfinite().all()):
        raise ValueError("The squares of the inputs overflow float64. Normalise the inputs.")
    maps = []
    for layer, stage in enumerate(stages, 1):
        before, variance = variance, stage.variance_after(variance)
        _require_range(variance, kernel.dtype if layer == len(stages) else torch.float64, layer)
        maps.append(stage.correlation_map(before, variance, dtype))
    deviation, first = variance.sqrt(), _first_occurrences(inputs, kernel.dtype)
    entries = (_HOST_BLOCK_BYTES if is_host(x1.device) else _ACCELERATOR_BLOCK_BYTES) // dtype.itemsize
    side = max(16, math.isqrt(entries // x1.shape[2:].numel()))

    for top in range(0, len(x1), side):
        rows = slice(top, min(top + side, len(x1)))
        row_directions = input_directions(x1[rows], at_input[..., rows, :], dtype)
        for left in range(top if is_symmetric else 0, len(x2), side):
            own = slice(left, min(left + side, len(x2)))
            columns = slice(own.start + offset, own.stop + offset)
            block = (row_directions @ input_directions(x2[own], at_input[..., columns, :], dtype).mT).clamp_(-1, 1)
            for correlation_map in maps:
                block = correlation_map(block, rows, columns)
            block = block * deviation[rows] * deviation[columns].T
            # Rounding leaves equal examples just short of correlation 1, and a chaotic network would drive them apart.
            block = variance[first[rows]].where(first[rows, None] == first[columns], block)
            if is_symmetric:
                block = block.triu() + block.triu(1).T if top == left else block
                kernel[own, rows] = block.T
            kernel[rows, own] = block
    return kernel


def _require_range(variance: Tensor, dtype: torch.dtype, layer: int) -> None:
    if not float(variance.max()) <= torch.finfo(dtype).max:
        advice = "Pass float64 inputs, or lower" if dtype != torch.float64 else "Lower"
        raise ValueError(
            f"The variance at layer {layer} overflows {dtype}. {advice} `weight_variance` or `depth`; "
            "`edge_of_chaos` gives the weight variance that keeps it in check."
        )
