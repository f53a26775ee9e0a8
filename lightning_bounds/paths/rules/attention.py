"""Softmax and attention, which are bounded only on a box of inputs."""

import math

from lightning_bounds.paths.lowering import NoBoundError, Operation, is_constant, rule
from lightning_bounds.paths.steps import Step


@rule("aten.softmax")
def softmax(operation: Operation) -> Step:
    return operation.step("softmax", [operation["self"]], dim=operation["dim"])


@rule("aten.log_softmax")
def log_softmax(operation: Operation) -> Step:
    # x - logsumexp(x), and logsumexp moves by no more than the largest entry does.
    return operation.step("log_softmax", [operation["self"]], dim=operation["dim"])


@rule("aten.scaled_dot_product_attention")
def attention(operation: Operation) -> Step:
    if operation["dropout_p"]:
        raise NoBoundError("it applies dropout in eval mode")
    query, key, value, mask = (operation[name] for name in ("query", "key", "value", "attn_mask"))
    scale = 1 / math.sqrt(query.shape[-1]) if operation["scale"] is None else operation["scale"]
    if operation["enable_gqa"]:
        heads = query.shape[-3]
        key, value = (operation.move(lambda x: x.repeat_interleave(heads // x.shape[-3], -3), x) for x in (key, value))
    scores = operation.affine(operation.bilinear(lambda q, k: q @ k.mT, query, key), scale=scale)
    # Whatever a fixed mask hides or favours, the weights still lie in the simplex.
    if not is_constant(mask):
        if not mask.is_float:
            mask = operation.affine(mask, scale=0.0)
        scores = operation.add(scores, mask)
    return operation.step("attention", [scores, value], shape=operation.node.shape)
