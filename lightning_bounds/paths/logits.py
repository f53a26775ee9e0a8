"""Tells a classifier's single logit from a probability, whose class changes at 1/2 and not at 0."""

import math
from collections.abc import Callable, Iterable
from functools import cache

import torch
from torch import Tensor

from lightning_bounds.errors import CannotMeasureError
from lightning_bounds.paths.captured import CapturedPaths
from lightning_bounds.program import steps

Range = tuple[float, float]
_ANY = -math.inf, math.inf


def require_logits(paths: CapturedPaths) -> None:
    """Refuse a single score that stays within [0, 1] or below 0. As a logit, it would certify one class everywhere."""
    outputs = paths.program.outputs
    if len(outputs) == 1 and paths.graph.outputs[0].shape.numel() == paths.examples:

        @cache
        def range_of(step: steps.Step) -> Range:
            return _range(step, range_of) if step.is_exact else _ANY

        low, high = range_of(outputs[0])
        if low < high and ((low >= 0 and high <= 1 + 1e-6) or high <= 0):
            raise CannotMeasureError(
                f"The model's one score stays within [{low:.3g}, {high:.3g}], so it is a probability or its logarithm, "
                "and not a logit. Return the logit, or a plain sigmoid of it, or one score for each of the two classes."
            )


def _hull(values: Iterable[float]) -> Range:
    values = list(values)
    return _ANY if any(map(math.isnan, values)) else (min(values), max(values))


def _ends(constant: Tensor | None, otherwise: float = 0.0) -> Range:
    if constant is None or not constant.numel():
        return otherwise, otherwise
    return _hull(float(end) for end in (constant.detach().min(), constant.detach().max()))


def _times(a: Range, b: Range) -> Range:
    return _hull(x * y for x in a for y in b)


def _plus(a: Range, b: Range) -> Range:
    return _hull((a[0] + b[0], a[1] + b[1]))


def _range(step: steps.Step, range_of: Callable[[steps.Step], Range]) -> Range:
    """Limits on all of the step's entries, for any input. They stop at the last linear layer."""
    operands = map(range_of, step.operands)
    match step:
        case steps.Softmax():
            return 0.0, 1.0
        case steps.LogSoftmax():
            return -math.inf, 0.0
        case steps.Constant():
            return _ends(*step.read_constants({}))
        case steps.Move() | steps.Extreme():
            return _hull(end for ends in operands for end in ends)
        case steps.Pointwise() if step.activation.slopes[0] >= 0 or step.activation.slopes[1] <= 0:
            return _hull(step.activation.function(torch.tensor(next(operands), device="cpu").double()).tolist())
        case steps.Affine() if (x := next(operands)) != _ANY:
            scale, shift = step.read_constants({})
            return _plus(_times(x, _ends(scale, 1.0)), _ends(shift))
        case steps.Add():
            return _plus(next(operands), _times(next(operands), (step.sign, step.sign)))
        case steps.Product() if step.function is None:
            return _times(*operands)
        case steps.Total() if step.operator in ("aten.sum", "aten.mean"):
            count = step.origin.operands[0].shape.numel() // max(step.origin.shape.numel(), 1)
            return _times(next(operands), (count, count))
    return _ANY
