"""Linear layers, convolutions and matrix products."""

import torch
from torch import Tensor

from lightning_bounds.program.lowering import Operation, derived, is_constant, rule
from lightning_bounds.program.rules.pooling import kernel_axes
from lightning_bounds.program.steps import Step


@rule("aten.linear")
def linear(operation: Operation) -> Step:
    weight, bias = operation["weight"], operation["bias"]
    axis = -1 if len(weight.shape) == 2 else None
    product = operation.bilinear(torch.nn.functional.linear, operation["input"], weight, axis=axis)
    return product if bias is None else operation.add(product, bias)


@rule("aten.convolution")
def convolution(operation: Operation) -> Step:
    geometry = [operation[name] for name in ("stride", "padding", "dilation", "transposed", "output_padding", "groups")]
    axis = None if operation["transposed"] or operation["groups"] > 1 else 1
    kernel = () if operation["transposed"] else kernel_axes(operation["weight"].shape[2:], *geometry[:3])

    def convolve(x: Tensor, weight: Tensor) -> Tensor:
        return torch.convolution(x, weight, None, *geometry)

    product = operation.bilinear(convolve, operation["input"], operation["weight"], axis=axis, kernel=kernel)
    if (bias := operation["bias"]) is None:
        return product
    shape = (-1, *[1] * (len(operation.node.shape) - 2))

    def per_channel(values: Tensor) -> Tensor:
        return values.reshape(shape)

    return operation.add(
        product, derived(per_channel, bias) if is_constant(bias) else operation.move(per_channel, bias)
    )


@rule("aten.mm", "aten.bmm", "aten.mv", "aten.dot")
def matrix_product(operation: Operation) -> Step:
    first, second = list(operation.arguments.values())[:2]
    return operation.bilinear(torch.matmul, first, second)


@rule("aten.addmm", "aten.baddbmm", "aten.addmv")
def matrix_product_with_sum(operation: Operation) -> Step:
    summand, first, second = list(operation.arguments.values())[:3]
    both_constant = is_constant(first) and is_constant(second)
    product = derived(torch.matmul, first, second) if both_constant else operation.bilinear(torch.matmul, first, second)
    product = operation.times(product, operation["alpha"])
    if operation["beta"] == 0:  # torch then ignores the summand, which may be uninitialised.
        return operation.value(product)
    return operation.add(product, operation.times(summand, operation["beta"]))
