"""The few primitive steps that every operator is reduced to, and the interpreter that carries a value through them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from lightning_bounds.errors import UnsupportedOperation
from lightning_bounds.graph.nodes import Node, ancestors

Value = TypeVar("Value")

# A larger weight is applied in blocks of rows, so that its absolute value is never held whole.
_BLOCK_ENTRIES = 1 << 22


class Window(NamedTuple):
    """How a convolution or pool slides along one axis."""

    span: int
    stride: int
    padding: int


@dataclass(eq=False, repr=False)
class Step:
    """`domain.<primitive>(*operands, *constants, **options)`, on behalf of the graph's node `origin`."""

    primitive: str
    origin: Node
    operands: tuple["Step", ...] = ()
    constants: tuple[Node | None, ...] = ()
    options: dict[str, Any] = field(default_factory=dict)
    operator: str = ""
    windows: tuple[Window, ...] = ()

    @cached_property
    def _constant_nodes(self) -> list[Node]:
        return ancestors(node for node in self.constants if node is not None)

    def read_constants(self, given: Mapping[Node, Tensor]) -> list[Any]:
        """The constants' current values, with those of the nodes in `given` replaced."""
        values: dict[Node, Any] = {}
        for node in self._constant_nodes:
            values[node] = given[node] if node in given else node.run(values.__getitem__)
        return [None if node is None else values[node] for node in self.constants]


# Is shown each step, its value, and the steps whose values are not needed after it.
Watcher = Callable[[Step, Any, set[Step]], None]


class Domain(Generic[Value]):
    """What is carried along the paths. A domain has one method for each primitive that it can bound.

    ================  ==========================================================================================
    source            where values enter
    constant          a tensor that does not depend on the input
    affine            `x * scale + shift`, entry by entry; either may be None
    linear            `function(x, weight)`, a sum of products of one entry of each
    add               the sum or difference of two branches
    move              `function(*values, *indices)`, which only selects and rearranges entries
    total             `function(x)`, which sums entries with weight 1
    maximum           the largest or smallest entry of a window; `largest` and `total` reduce those windows
    pointwise         a function of each entry, with its Lipschitz constant, value at 0 and largest magnitude
    slope             a leaky ReLU whose slope is a tensor
    ================  ==========================================================================================

    `product`, `softmax`, `attention` and `standardize` have bounds only on a box of inputs.
    """

    missing_primitive = "it has no path-norm"

    def read(self, step: Step) -> list[Any]:
        return step.read_constants({})

    def move(self, *arguments: Any, function: Callable[..., Tensor], count: int) -> Value:
        raise NotImplementedError

    def linear_block(self, x: Value, weight: Any, function: Callable[[Tensor, Tensor], Tensor]) -> Value:
        raise NotImplementedError

    def linear(self, x: Value, weight: Any, *, function: Callable[[Tensor, Tensor], Tensor], axis: int | None) -> Value:
        """`axis` is the output dimension that the weight's rows map to, if there is one."""
        if axis is None or weight.shape.numel() <= _BLOCK_ENTRIES:
            return self.linear_block(x, weight, function)
        rows = max(1, _BLOCK_ENTRIES // weight.shape[1:].numel())
        blocks = [self.linear_block(x, block, function) for block in weight.split(rows)]
        return self.move(*blocks, function=lambda *parts: torch.cat(parts, axis), count=len(blocks))


class Program:
    """The steps that `outputs` need, in order."""

    def __init__(self, steps: Sequence[Step], outputs: Sequence[Step]) -> None:
        needed = set(outputs)
        for step in reversed(steps):
            if step in needed:
                needed.update(step.operands)
        self.steps = [step for step in steps if step in needed]
        self.outputs = tuple(outputs)
        last_reader = {operand: step for step in self.steps for operand in step.operands}
        self._last_reads = [
            {operand for operand in step.operands if last_reader[operand] is step and operand not in self.outputs}
            for step in self.steps
        ]

    def unsupported(self, domain: type[Domain[Any]]) -> list[UnsupportedOperation]:
        return [
            UnsupportedOperation(
                step.operator, step.origin.module, step.options.get("reason", domain.missing_primitive)
            )
            for step in self.steps
            if not hasattr(domain, step.primitive)
        ]

    def run(self, domain: Domain[Value], watch: Watcher | None = None) -> list[Value]:
        values: dict[Step, Value] = {}
        for step, finished in zip(self.steps, self._last_reads, strict=True):
            constants = domain.read(step) if step.constants else ()
            operands = [values[operand] for operand in step.operands]
            values[step] = getattr(domain, step.primitive)(*operands, *constants, **step.options)
            if watch is not None:
                watch(step, values[step], finished)
            for operand in finished:
                del values[operand]
        return [values[step] for step in self.outputs]
