"""Softmax and attention, which are bounded only on a box of inputs."""

import math

from lightning_bounds.program.lowering import NoBoundError, Operation, is_constant, rule
from lightning_bounds.program.steps import Attention, LogSoftmax, Softmax, Step


@rule("aten.softmax")
def softmax(operation: Operation) -> Step:
    return operation.step(Softmax, [operation["self"]], dim=operation["dim"])


@rule("aten.log_softmax")
def log_softmax(operation: Operation) -> Step:
    return operation.step(LogSoftmax, [operation["self"]], dim=operation["dim"])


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
    visible, bias = (mask, None) if mask is not None and not mask.is_float else (1.0, mask)
    if not is_constant(bias):
        scores, bias = operation.add(scores, bias), None
    return operation.step(Attention, [scores, value, visible], [bias], is_causal=operation["is_causal"])
