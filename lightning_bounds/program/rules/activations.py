"""Pointwise functions."""

import math

from lightning_bounds.graph.nodes import Node
from lightning_bounds.graph.operators import aten_names, producer
from lightning_bounds.program import activations
from lightning_bounds.program.lowering import NoBoundError, Operation, rule
from lightning_bounds.program.rules.pooling import entrywise_choice
from lightning_bounds.program.steps import Extreme, Prelu, Step


@rule(*aten_names("relu abs neg tanh sigmoid hardsigmoid hardswish silu mish log_sigmoid_forward sin cos erf atan"))
def without_parameters(operation: Operation) -> Step:
    name = producer(operation.node).name.removeprefix("aten.").removesuffix("_forward")
    return operation.activation(operation["self"], name)


@rule("aten.gelu")
def gelu(operation: Operation) -> Step:
    return operation.activation(operation["self"], "gelu_tanh" if operation["approximate"] == "tanh" else "gelu")


@rule("aten.softshrink")
def softshrink(operation: Operation) -> Step:
    return operation.activation(operation["self"], activations.softshrink(operation["lambd"]))


@rule("aten.leaky_relu")
def leaky_relu(operation: Operation) -> Step:
    return operation.activation(operation["self"], activations.leaky_relu(operation["negative_slope"]))


@rule("aten.rrelu")
def rrelu(operation: Operation) -> Step:
    if operation["training"]:
        raise NoBoundError("it is random in eval mode")
    slope = (operation["lower"] + operation["upper"]) / 2
    return operation.activation(operation["self"], activations.leaky_relu(slope))


@rule("aten._prelu_kernel")
def prelu(operation: Operation) -> Step:
    return operation.step(Prelu, [operation["self"]], [operation["weight"]])


@rule("aten.elu", "aten.celu")
def elu(operation: Operation) -> Step:
    alpha, scale = operation["alpha"], operation.arguments.get("scale", 1.0)
    rate = operation["input_scale"] if "input_scale" in operation.arguments else 1 / alpha
    if rate < 0:
        raise NoBoundError("it grows exponentially for negative inputs")
    return operation.activation(operation["self"], activations.elu(alpha, scale, rate))


@rule("aten.softplus")
def softplus(operation: Operation) -> Step:
    # torch switches to the identity at the threshold. From 20 on, the jump there is below float32 rounding.
    if operation["threshold"] < 20:
        raise NoBoundError("it jumps at a threshold below 20")
    if operation["beta"] == 0:
        raise NoBoundError("its beta is 0, so its value is infinite")
    return operation.activation(operation["self"], activations.softplus(operation["beta"], operation["threshold"]))


@rule("aten.threshold")
def threshold(operation: Operation) -> Step:
    if operation["threshold"] != operation["value"]:
        raise NoBoundError("it jumps at its threshold")
    return operation.activation(operation["self"], activations.clamp(operation["value"], math.inf))


@rule("aten.hardtanh", "aten.clamp", "aten.clamp_min", "aten.clamp_max")
def clamp(operation: Operation) -> Step:
    x = operation["self"]
    low, high = (operation.arguments.get(end, operation.arguments.get(f"{end}_val")) for end in ("min", "max"))
    if isinstance(low, Node) or isinstance(high, Node):
        x = x if low is None else entrywise_choice(operation, Extreme, x, low)
        return operation.value(x) if high is None else entrywise_choice(operation, Extreme, x, high, is_minimum=True)
    low, high = -math.inf if low is None else low, math.inf if high is None else high
    return operation.activation(x, activations.clamp(low, high))


@rule("aten.glu")
def glu(operation: Operation) -> Step:
    dim = operation["dim"]
    value = operation.move(lambda x: x.chunk(2, dim)[0], operation["self"])
    gate = operation.move(lambda x: x.chunk(2, dim)[1], operation["self"])
    return operation.multiply(value, operation.activation(gate, "sigmoid"))
