"""Turns a graph into primitive steps, by one rule per operator."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_bounds import torch_access
from lightning_bounds.graph.capture import Graph
from lightning_bounds.graph.nodes import Kind, Node
from lightning_bounds.graph.operators import named_arguments, producer
from lightning_bounds.graph.tracer import KEPT_WHOLE, operator_name
from lightning_bounds.paths.steps import Program, Step

Rule = Callable[["Operation"], Step]
RULES: dict[str, Rule] = {}


class NoBoundError(Exception):
    """Raised by a rule, with the reason, for arguments that it cannot bound."""


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        for name in names:
            if name in RULES:
                raise ValueError(f"{name} already has a rule. A second one could silently change existing bounds.")
            RULES[name] = function
        return function

    return register


def register_rule(operator: Any) -> Callable[[Rule], Rule]:
    """Decorator that tells the bounds how to treat an operator from `torch.ops`, or a `torch.library.custom_op`.

    The rule gets an `Operation` and describes the operator with its methods. Bounds are only as right as the rule.

    >>> @register_rule(torch.ops.aten.asinh)
    ... def asinh(operation):
    ...     return operation.pointwise(operation["self"], lipschitz=1.0, at_zero=0.0)
    """
    if (overload := torch_access.as_operator(operator)) is None:
        raise TypeError(
            f"Expected an operator such as torch.ops.aten.asinh or a torch.library.custom_op, got {operator!r}. "
            "Wrap a Python function in torch.library.custom_op to give it a rule."
        )

    def register(function: Rule) -> Rule:
        rule(operator_name(overload))(function)
        KEPT_WHOLE.add(operator_name(overload))
        return function

    return register


def is_constant(argument: Any) -> bool:
    """Whether an argument is a number, or a tensor that does not depend on the input."""
    return not isinstance(argument, Step) and (not isinstance(argument, Node) or argument.kind is Kind.CONSTANT)


def derived(function: Callable[..., Any], *arguments: Any) -> Node:
    """A constant computed from others, anew at each evaluation."""
    return Node(function, arguments)


def _as_constant(argument: Any) -> Node | None:
    if argument is None or isinstance(argument, Node):
        return argument
    if not is_constant(argument):
        raise NoBoundError("an argument that must be constant depends on the input")
    value = torch.as_tensor(argument, dtype=torch.float64, device="cpu")
    return derived(lambda: value)


class Operation:
    """One use of an operator. `operation["name"]` is its argument of that name; the methods describe what it does.

    They take arguments and each other's results, and return a description of a tensor.
    """

    def __init__(self, node: Node, lowered: dict[Node, Step], steps: list[Step]) -> None:
        self.node = node
        self.arguments = named_arguments(node)
        self._lowered = lowered
        self._steps = steps

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    def step(self, primitive: str, operands: Any = (), constants: Any = (), **options: Any) -> Step:
        if not all(map(is_constant, constants)):
            raise NoBoundError("an argument that must be constant depends on the input")
        values = tuple(map(self.value, operands))
        name = producer(self.node).name
        self._steps.append(Step(primitive, self.node, values, tuple(map(_as_constant, constants)), options, name))
        return self._steps[-1]

    def value(self, argument: Any) -> Step:
        if isinstance(argument, Step):
            return argument
        return self.step("constant", constants=[argument]) if is_constant(argument) else self._lowered[argument]

    def pointwise(self, x: Any, *, lipschitz: float, at_zero: float, largest: float = math.inf) -> Step:
        """f(x) entry by entry, where f is `lipschitz`-Lipschitz, f(0) = `at_zero` and abs(f) <= `largest`."""
        if not (0 <= lipschitz < math.inf and math.isfinite(at_zero) and largest >= 0):
            raise NoBoundError(f"its Lipschitz constant is {lipschitz} and its value at 0 is {at_zero}")
        return self.step("pointwise", [x], lipschitz=lipschitz, at_zero=abs(at_zero), largest=largest)

    def affine(self, x: Any, *, scale: Any = None, shift: Any = None) -> Step:
        """`x * scale + shift` entry by entry, for constant `scale` and `shift`."""
        return self.value(x) if scale is None and shift is None else self.step("affine", [x], [scale, shift])

    def add(self, a: Any, b: Any) -> Step:
        """The sum or the difference of two tensors."""
        if is_constant(a):
            a, b = b, a
        return self.affine(a, shift=b) if is_constant(b) else self.step("add", [a, b])

    def multiply(self, a: Any, b: Any) -> Step:
        """The product of two tensors, entry by entry."""
        if is_constant(a):
            a, b = b, a
        return self.affine(a, scale=b) if is_constant(b) else self.step("product", [a, b], function=None)

    def bilinear(
        self, function: Callable[[Tensor, Tensor], Tensor], a: Any, b: Any, *, axis: int | None = None
    ) -> Step:
        """`function(a, b)`, which only adds up products of one entry of `a` and one of `b`, as a matmul does."""
        if is_constant(b):
            return self.step("linear", [a], [b], function=function, axis=axis)
        if is_constant(a):
            return self.step("linear", [b], [a], function=lambda x, weight: function(weight, x), axis=None)
        return self.step("product", [a, b], function=function)

    def move(self, function: Callable[..., Tensor], *values: Any, indices: Any = ()) -> Step:
        """`function(*values, *indices)`, which only selects, repeats and rearranges entries of the values."""
        return self.step("move", values, indices, function=function, count=len(values))

    def total(self, function: Callable[[Tensor], Tensor], x: Any) -> Step:
        """`function(x)`, which only adds up entries of `x`."""
        return self.step("total", [x], function=function)


def lower(graph: Graph) -> Program:
    """The graph as primitive steps. An operator without a rule becomes a step that no domain can run."""
    steps: list[Step] = []
    lowered: dict[Node, Step] = {}
    for node in graph.nodes:
        if node.kind is not Kind.CONSTANT and node.dtype is not None:
            lowered[node] = _lower_node(Operation(node, lowered, steps), graph, lowered)
    outputs = [Operation(node, lowered, steps).value(node) for node in graph.outputs]
    return Program(steps, outputs)


def _lower_node(operation: Operation, graph: Graph, lowered: dict[Node, Step]) -> Step:
    node, source = operation.node, producer(operation.node)
    if node in graph.sources or (node.kind is Kind.DISCRETE and node.dtype == torch.bool):
        is_primary = graph.sources[:1] == [node]
        # Masks and embeddings have their own limit, whatever the box.
        limit = operation["weight"] if node.name == "aten.embedding" else None
        if torch.bool in (node.dtype, *(operand.dtype for operand in node.operands)):
            limit = 1.0
        return operation.step("source", constants=[limit], shape=node.shape, is_primary=is_primary)
    try:
        if not node.is_float:
            raise NoBoundError(f"its result has type {node.dtype}, not a real floating-point type")
        if source.name not in RULES:
            raise NoBoundError("it has no rule (see `register_rule`)")
        return RULES[source.name](operation)
    except NoBoundError as refusal:
        # Keeping the operands lets one error list the problems before this one too.
        operands = [lowered[operand] for operand in source.operands if operand in lowered]
        return operation.step("unsupported", operands, reason=str(refusal))
