"""Turns a graph into primitive steps, by one rule per operator."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_bounds import torch_access
from lightning_bounds.arguments import plain
from lightning_bounds.graph.capture import Graph
from lightning_bounds.graph.nodes import Kind, Node, ancestors
from lightning_bounds.graph.operators import Operator, named_arguments, operator_name, producer
from lightning_bounds.graph.tracer import KEPT_WHOLE
from lightning_bounds.isolation.devices import float64_device
from lightning_bounds.program import steps
from lightning_bounds.program.activations import ACTIVATIONS, Activation
from lightning_bounds.program.interpreter import Program
from lightning_bounds.program.steps import Bilinear, KernelAxis, Reduction, Step

Rule = Callable[["Operation"], Step]
RULES: dict[str, Rule] = {}
_USERS_RULES: set[str] = set()
_INEXACT_RULES: set[str] = set()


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


def register_rule(operator: Any, *, exact: bool = False) -> Callable[[Rule], Rule]:
    """Decorator that tells the bounds how to treat an operator from `torch.ops`, or a `torch.library.custom_op`.

    The rule gets an `Operation` and describes the operator with its methods. Bounds are only as right as the rule.

    Args:
        operator: The operator, with all its overloads.
        exact: Whether the description equals the operator, signs included. Otherwise it need only be right in
            magnitude, so that `add` may stand for a difference, and only path bounds accept the operator.

    Returns:
        A decorator that registers the rule and returns it.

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
        _USERS_RULES.add(operator_name(overload))
        if not exact:
            _INEXACT_RULES.add(operator_name(overload))
        return function

    return register


def needs_users_rule(graph: Graph) -> bool:
    """Whether a rule from `register_rule` applies. Unlike the built-in ones, it may read values that change."""
    return any(node.name in _USERS_RULES for node in graph.nodes)


def is_constant(argument: Any) -> bool:
    """Whether an argument is a number, or a tensor that does not depend on the input."""
    return not isinstance(argument, Step) and (not isinstance(argument, Node) or argument.kind is Kind.CONSTANT)


def _where_float64_exists(value: Any) -> Any:
    return value.to(float64_device(value.device)) if isinstance(value, Tensor) and not value.is_cpu else value


def derived(function: Callable[..., Any], *arguments: Any) -> Node:
    """A constant computed from others, anew at each evaluation and on a device that has float64."""

    def compute(*values: Any) -> Any:
        return function(*map(_where_float64_exists, values))

    return Node(compute, arguments)


def out_of_place(node: Node) -> Node:
    """The node with `add` for `add_`, and so on: `torch.vmap` cannot write a batch into a tensor that all share."""
    name = str(node.function.overload.overloadpacket) if isinstance(node.function, Operator) else node.name
    variant = getattr(torch.ops.aten, node.name.removeprefix("aten."), None) if name == f"{node.name}_" else None
    return node if variant is None else Node(variant, node.args, node.kwargs)


def _as_constant(argument: Any) -> Node | None:
    if argument is None or isinstance(argument, Node):
        return argument
    value = torch.as_tensor(argument, dtype=torch.float64, device="cpu")
    return derived(lambda: value)


class Operation:
    """One use of an operator. `operation["name"]` is its argument of that name; the methods describe what it does.

    They take arguments and each other's results, and return a description of a tensor.
    """

    def __init__(self, node: Node, lowered: dict[Node, Step], made: list[Step]) -> None:
        self.node = node
        self.arguments = named_arguments(node)
        self._lowered = lowered
        self._made = made

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    def step(self, kind: type[Step], operands: Any = (), constants: Any = (), **fields: Any) -> Step:
        """A new step of that kind, on arguments of the operator, numbers or earlier steps."""
        if not all(map(is_constant, constants)):
            raise NoBoundError("an argument that must be constant depends on the input")
        values, nodes = tuple(map(self.value, operands)), tuple(map(_as_constant, constants))
        is_exact = producer(self.node).name not in _INEXACT_RULES
        self._made.append(kind(origin=self.node, operands=values, constants=nodes, is_exact=is_exact, **fields))
        return self._made[-1]

    def value(self, argument: Any) -> Step:
        """The step that gives `argument`."""
        if isinstance(argument, Step):
            return argument
        return self.step(steps.Constant, constants=[argument]) if is_constant(argument) else self._lowered[argument]

    def mask(self, condition: Node) -> Step:
        """The step that is 1 where a tensor made from discrete inputs is not 0, and 0 elsewhere."""
        if condition.dtype == torch.bool:
            return self.value(condition)
        node = Node(Tensor.bool, (condition,), module=condition.module, shape=condition.shape, dtype=torch.bool)
        return self.fixed_source(node)

    def fixed_source(self, node: Node) -> Step:
        """The step that gives a tensor within [-1, 1] that depends only on inputs which the bounds hold fixed."""
        operation = Operation(node, self._lowered, self._made)
        return operation.step(steps.Source, constants=[1.0], shape=node.shape, is_primary=False)

    def activation(self, x: Any, activation: str | Activation) -> Step:
        """An activation of each entry of `x`: a record, or the name of one in the table, such as "sin"."""
        if isinstance(activation, str):
            if activation not in ACTIVATIONS:
                raise ValueError(f"There is no activation named {activation!r}. Pass one of {list(ACTIVATIONS)}.")
            activation = ACTIVATIONS[activation]
        _require_finite_limits(activation.lipschitz, activation.at_zero, activation.largest)
        return self.step(steps.Pointwise, [x], activation=activation)

    def pointwise(self, x: Any, *, lipschitz: float, at_zero: float, largest: float = math.inf) -> Step:
        """f(x) entry by entry, where f is `lipschitz`-Lipschitz, f(0) = `at_zero` and abs(f) <= `largest`.

        This does not say what f is, so only path bounds accept it, even in an exact rule.
        """
        lipschitz, at_zero, largest = map(plain, (lipschitz, at_zero, largest))
        _require_finite_limits(lipschitz, at_zero, largest)
        step = self.step(steps.LipschitzMap, [x], lipschitz=lipschitz, at_zero=at_zero, largest=largest)
        step.is_exact = False
        return step

    def affine(self, x: Any, *, scale: Any = None, shift: Any = None) -> Step:
        """`x * scale + shift` entry by entry, for constant `scale` and `shift`."""
        return self.value(x) if scale is None and shift is None else self.step(steps.Affine, [x], [scale, shift])

    def add(self, a: Any, b: Any) -> Step:
        """`a + b`. In a rule that is not exact, it may also stand for the difference."""
        if is_constant(a):
            a, b = b, a
        return self.affine(a, shift=b) if is_constant(b) else self.step(steps.Add, [a, b], sign=1)

    def subtract(self, a: Any, b: Any) -> Step:
        """`a - b`."""
        if is_constant(b):
            # Widened first, since an unsigned integer has no negative.
            negated = derived(lambda c: -c.to(torch.promote_types(c.dtype, torch.long)), _as_constant(b))
            return self.affine(a, shift=negated)
        return self.add(self.activation(b, "neg"), a) if is_constant(a) else self.step(steps.Add, [a, b], sign=-1)

    def times(self, x: Any, factor: float) -> Any:
        """`x * factor`, which stays a constant if `x` is one."""
        if factor == 1:
            return x
        if is_constant(x):
            return derived(lambda constant: torch.as_tensor(constant, dtype=torch.float64) * factor, x)
        return self.affine(x, scale=factor)

    def multiply(self, a: Any, b: Any) -> Step:
        """`a * b`, entry by entry."""
        if is_constant(a):
            a, b = b, a
        return self.affine(a, scale=b) if is_constant(b) else self.step(steps.Product, [a, b], function=None)

    def bilinear(
        self, function: Bilinear, a: Any, b: Any, *, axis: int | None = None, kernel: tuple[KernelAxis, ...] = ()
    ) -> Step:
        """`function(a, b)`, which only adds up products of one entry of `a` and one of `b`, as a matmul does."""
        if is_constant(b):
            return self.step(steps.Linear, [a], [b], function=function, axis=axis, kernel=kernel)
        if is_constant(a):
            return self.step(steps.Linear, [b], [a], function=lambda x, weight: function(weight, x), axis=None)
        return self.step(steps.Product, [a, b], function=function)

    def move(self, function: Callable[..., Tensor], *values: Any, indices: Any = ()) -> Step:
        """`function(*values, *indices)`, which only selects, repeats and rearranges entries of the values."""
        return self.step(steps.Move, values, indices, function=function)

    def total(self, function: Reduction, x: Any, *, kernel: tuple[KernelAxis, ...] = ()) -> Step:
        """`function(x)`, which only adds up entries of `x`."""
        return self.step(steps.Total, [x], function=function, kernel=kernel)


def _require_finite_limits(lipschitz: float, at_zero: float, largest: float) -> None:
    if not (0 <= lipschitz < math.inf and math.isfinite(at_zero) and largest >= 0):
        raise NoBoundError(f"its Lipschitz constant is {lipschitz} and its value at 0 is {at_zero}")


def lower(graph: Graph) -> Program:
    """The graph as primitive steps. An operator without a rule becomes a step that no domain can run."""
    made: list[Step] = []
    lowered: dict[Node, Step] = {}
    for node in graph.nodes:
        if node.kind is not Kind.CONSTANT and node.dtype is not None:
            lowered[node] = _lower_node(Operation(node, lowered, made), graph, lowered)
    outputs = [Operation(node, lowered, made).value(node) for node in graph.outputs]
    return Program(made, outputs)


def _masked_mean(operation: Operation, graph: Graph) -> Step:
    mean, shape = graph.masked_means[operation.node], operation.node.shape
    if not graph.are_binary(mean.masks):
        raise NoBoundError("it divides by the sum of an input, which is bounded only for a mask of 0 and 1")
    if graph.sources[0] in ancestors([mean.weights]):
        raise NoBoundError("its mask is the first floating-point input, which the bound moves; pass the mask later")
    return operation.step(
        steps.Average,
        [operation.move(lambda x: x.expand(mean.shape), mean.values), operation.fixed_source(mean.weights)],
        largest=lambda x: x.amax(mean.dims).reshape(shape),
        total=lambda x: x.sum(mean.dims).reshape(shape),
        size=mean.shape.numel() // shape.numel(),
    )


def _lower_node(operation: Operation, graph: Graph, lowered: dict[Node, Step]) -> Step:
    node, source = operation.node, producer(operation.node)
    if node in graph.sources or (node.kind is Kind.DISCRETE and node.dtype == torch.bool):
        is_primary = graph.sources[:1] == [node]
        # Masks and embeddings have their own limit, whatever the box.
        limit = operation["weight"] if node.name == "aten.embedding" else None
        if torch.bool in (node.dtype, *(operand.dtype for operand in node.operands)):
            limit = 1.0
        return operation.step(steps.Source, constants=[limit], shape=node.shape, is_primary=is_primary)
    try:
        if not node.is_float:
            raise NoBoundError(f"its result has type {node.dtype}, not a real floating-point type")
        if node in graph.masked_means:
            return _masked_mean(operation, graph)
        if source.name not in RULES:
            raise NoBoundError("it has no rule (see `register_rule`)")
        step = RULES[source.name](operation)
        # A rule that returns its argument as it is may still stand for a change of signs.
        return operation.move(lambda x: x, step) if source.name in _INEXACT_RULES and step.is_exact else step
    except NoBoundError as refusal:
        # Keeping the operands lets one error list the problems before this one too.
        operands = [lowered[operand] for operand in source.operands if operand in lowered]
        return operation.step(steps.Unsupported, operands, reason=str(refusal))
