"""Pointwise functions."""

import math
from functools import partial

from lightning_bounds.graph.nodes import Node
from lightning_bounds.paths.lowering import NoBoundError, Operation, rule
from lightning_bounds.paths.rules.pooling import entrywise_extreme
from lightning_bounds.paths.steps import Step

# Lipschitz constant (rounded up), value at 0, largest magnitude.
_FIXED = {
    "relu": (1.0, 0.0, math.inf),
    "abs": (1.0, 0.0, math.inf),
    "neg": (1.0, 0.0, math.inf),
    "softshrink": (1.0, 0.0, math.inf),
    "tanh": (1.0, 0.0, 1.0),
    "sigmoid": (1 / 4, 0.5, 1.0),
    "hardsigmoid": (1 / 6, 0.5, 1.0),
    "hardswish": (3 / 2, 0.0, math.inf),
    "silu": (1.09984, 0.0, math.inf),
    "mish": (1.08850, 0.0, math.inf),
    "log_sigmoid_forward": (1.0, math.log(2), math.inf),
    "sin": (1.0, 0.0, 1.0),
    "cos": (1.0, 1.0, 1.0),
    "erf": (2 / math.sqrt(math.pi), 0.0, 1.0),
    "atan": (1.0, 0.0, math.pi / 2),
}


def _fixed(lipschitz: float, at_zero: float, largest: float, operation: Operation) -> Step:
    return operation.pointwise(operation["self"], lipschitz=lipschitz, at_zero=at_zero, largest=largest)


for _name, _constants in _FIXED.items():
    rule(f"aten.{_name}")(partial(_fixed, *_constants))


@rule("aten.gelu")
def gelu(operation: Operation) -> Step:
    lipschitz = 1.12900 if operation["approximate"] == "tanh" else 1.12891
    return operation.pointwise(operation["self"], lipschitz=lipschitz, at_zero=0.0)


@rule("aten.leaky_relu")
def leaky_relu(operation: Operation) -> Step:
    return operation.pointwise(operation["self"], lipschitz=max(1.0, abs(operation["negative_slope"])), at_zero=0.0)


@rule("aten.rrelu")
def rrelu(operation: Operation) -> Step:
    if operation["training"]:
        raise NoBoundError("it is random in eval mode")
    slope = (operation["lower"] + operation["upper"]) / 2
    return operation.pointwise(operation["self"], lipschitz=max(1.0, abs(slope)), at_zero=0.0)


@rule("aten._prelu_kernel")
def prelu(operation: Operation) -> Step:
    return operation.step("slope", [operation["self"]], [operation["weight"]])


@rule("aten.elu", "aten.celu")
def elu(operation: Operation) -> Step:
    alpha = operation["alpha"]
    rate = operation["input_scale"] if "input_scale" in operation.arguments else 1 / alpha
    if rate < 0:
        raise NoBoundError("it grows exponentially for negative inputs")
    lipschitz = abs(operation.arguments.get("scale", 1.0)) * max(1.0, abs(alpha * rate))
    return operation.pointwise(operation["self"], lipschitz=lipschitz, at_zero=0.0)


@rule("aten.softplus")
def softplus(operation: Operation) -> Step:
    # torch switches to the identity at the threshold. From 20 on, the jump there is below float32 rounding.
    if operation["threshold"] < 20:
        raise NoBoundError("it jumps at a threshold below 20")
    return operation.pointwise(operation["self"], lipschitz=1.0, at_zero=math.log(2) / operation["beta"])


@rule("aten.threshold")
def threshold(operation: Operation) -> Step:
    if operation["threshold"] != operation["value"]:
        raise NoBoundError("it jumps at its threshold")
    return operation.pointwise(operation["self"], lipschitz=1.0, at_zero=max(0.0, operation["value"]))


@rule("aten.hardtanh", "aten.clamp", "aten.clamp_min", "aten.clamp_max")
def clamp(operation: Operation) -> Step:
    low, high = (operation.arguments.get(end, operation.arguments.get(f"{end}_val")) for end in ("min", "max"))
    if isinstance(low, Node) or isinstance(high, Node):
        return entrywise_extreme(operation, *(x for x in (operation["self"], low, high) if x is not None))
    low, high = -math.inf if low is None else low, math.inf if high is None else high
    at_zero = min(max(0.0, low), high)
    return operation.pointwise(operation["self"], lipschitz=1.0, at_zero=at_zero, largest=max(abs(low), abs(high)))


@rule("aten.glu")
def glu(operation: Operation) -> Step:
    dim = operation["dim"]
    value = operation.move(lambda x: x.chunk(2, dim)[0], operation["self"])
    gate = operation.move(lambda x: x.chunk(2, dim)[1], operation["self"])
    return operation.multiply(value, operation.pointwise(gate, lipschitz=1 / 4, at_zero=0.5, largest=1.0))
