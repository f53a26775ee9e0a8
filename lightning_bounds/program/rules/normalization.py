"""Normalisation by stored statistics, which is affine, and by the input's own, which is bounded only on a box."""

import math
import operator

import torch
from torch import Tensor

from lightning_bounds.graph.nodes import Node
from lightning_bounds.graph.operators import named_arguments
from lightning_bounds.program.lowering import NoBoundError, Operation, derived, rule
from lightning_bounds.program.steps import Standardize, Step, UnitVector


def _fold(
    gamma: Tensor | None, beta: Tensor | None, mean: Tensor, variance: Tensor, eps: float, shape: tuple[int, ...]
) -> tuple[Tensor, Tensor]:
    """BatchNorm as `x * a + c`, in float64 because `c` is a difference."""
    a = (variance.double() + eps).rsqrt()
    if gamma is not None:
        a = a * gamma
    c = -mean * a if beta is None else torch.addcmul(beta, mean, a, value=-1)
    return a.view(shape), c.view(shape)


def _channel_shape(operation: Operation) -> tuple[int, ...]:
    return (-1, *[1] * (len(operation.node.shape) - 2))


@rule("aten.batch_norm")
def batch_norm(operation: Operation) -> Step:
    if operation.arguments.get("training") or operation["running_mean"] is None:
        raise NoBoundError("it uses the batch's statistics in eval mode, not running ones")
    names = ("weight", "bias", "running_mean", "running_var", "eps")
    folded = derived(_fold, *(operation[name] for name in names), _channel_shape(operation))
    scale, shift = (Node(operator.getitem, (folded, index)) for index in (0, 1))
    return operation.affine(operation["input"], scale=scale, shift=shift)


def _checked_eps(eps: float) -> float:
    if not eps > 0:
        raise NoBoundError("its eps is 0, so its slope has no limit")
    return eps


def _standardize(operation: Operation, size: int, eps: float, weight_shape: tuple[int, ...]) -> Step:
    """The input standardised in groups of `size` entries, and then scaled and shifted by the layer's weights."""
    is_centred = operation.node.name != "aten.rms_norm"
    x = operation.step(Standardize, [operation["input"]], size=size, is_centred=is_centred, eps=_checked_eps(eps))
    scale, shift = (
        None if weight is None else derived(torch.reshape, weight, weight_shape)
        for weight in (operation["weight"], operation.arguments.get("bias"))
    )
    return operation.affine(x, scale=scale, shift=shift)


@rule("aten.layer_norm", "aten.rms_norm")
def layer_norm(operation: Operation) -> Step:
    shape = tuple(operation["normalized_shape"])
    # RMSNorm's default eps is that of the type it computes in, which is at least float32.
    default_eps = torch.finfo(torch.float64 if operation.node.dtype == torch.float64 else torch.float32).eps
    eps = default_eps if operation["eps"] is None else operation["eps"]
    return _standardize(operation, math.prod(shape), eps, shape)


@rule("aten.group_norm", "aten.instance_norm")
def group_norm(operation: Operation) -> Step:
    if not operation.arguments.get("use_input_stats", True):
        return batch_norm(operation)
    shape = operation.node.shape
    size = shape[1:].numel() // operation.arguments.get("num_groups", shape[1])
    return _standardize(operation, size, operation["eps"], _channel_shape(operation))


def unit_vector(operation: Operation) -> Step:
    """`F.normalize`, which arrives as `x / x.norm(2, dim, keepdim=True).clamp_min(eps).expand_as(x)`."""
    x, divisor = operation["self"], operation["other"]
    clamp = divisor.operands[0] if divisor.name == "aten.expand" else divisor
    if clamp.name in ("aten.clamp_min", "aten.clamp") and clamp.operands[0].name == "aten.linalg_vector_norm":
        limits, norm = named_arguments(clamp), named_arguments(clamp.operands[0])
        is_floor = isinstance(limits["min"], int | float) and limits.get("max") is None
        if is_floor and norm["self"] is x and norm["ord"] == 2 and norm["keepdim"] and norm["dim"]:
            unit = operation.step(UnitVector, [x], dims=tuple(norm["dim"]), eps=_checked_eps(limits["min"]))
            shape = operation.node.shape  # A divisor that was expanded beyond `x` repeats the result.
            return unit if shape == x.shape else operation.move(lambda values: values.expand(shape), unit)
    raise NoBoundError("it divides by something that depends on the input")
