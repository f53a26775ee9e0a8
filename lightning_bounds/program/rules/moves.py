"""Operators that select, repeat, pad or rearrange entries."""

import torch
from torch import Tensor

from lightning_bounds.graph.nodes import Kind
from lightning_bounds.graph.operators import CASTS, MOVES, as_function_of, data_operands, is_move
from lightning_bounds.program.lowering import NoBoundError, Operation, derived, is_constant, out_of_place, rule
from lightning_bounds.program.rules.pooling import entrywise_choice
from lightning_bounds.program.steps import Select, Step, Unsupported

_SCATTERS = {"aten.slice_scatter", "aten.select_scatter"}


@rule(*MOVES - _SCATTERS)
def move(operation: Operation) -> Step:
    if not is_move(operation.node):
        raise NoBoundError("it accumulates, or reinterprets the bits of its input")
    values, indices = data_operands(operation.node)
    if not all(map(is_constant, indices)):
        raise NoBoundError("its indices depend on the input")
    # These change no value. The gradients of bounds have to pass a `detach`, and `torch.vmap` refuses memory formats.
    if operation.node.name in ("aten.detach", "aten.clone"):
        return operation.move(lambda x: x, *values)
    return operation.move(as_function_of(out_of_place(operation.node), values + indices), *values, indices=indices)


@rule(*_SCATTERS)
def scatter(operation: Operation) -> Step:
    # As a look-up, because under `torch.vmap` these operators give wrong gradients or refuse negative positions.
    (old, new), place = (operation["self"], operation["src"]), list(operation.arguments.values())[2:]
    positions = torch.arange(old.shape.numel() + new.shape.numel(), device="cpu")
    kept, written = positions.split([old.shape.numel(), new.shape.numel()])
    index = operation.node.function(kept.view(old.shape), written.view(new.shape), *place)
    return operation.move(
        lambda a, b, at: torch.cat([a.flatten(), b.flatten()])[at], old, new, indices=[derived(lambda: index)]
    )


@rule(*CASTS)
def cast(operation: Operation) -> Step:
    return operation.value(operation["self"])


@rule("aten.copy", "aten.fill", "aten.zero")
def overwrite(operation: Operation) -> Step:
    shape = operation.node.shape
    content = operation.arguments.get("src", operation.arguments.get("value", 0.0))
    return operation.move(lambda x: x.expand(shape), content)


@rule("aten.constant_pad_nd")
def constant_pad(operation: Operation) -> Step:
    widths = operation["pad"]

    def pad(x: Tensor, filling: Tensor) -> Tensor:
        inside = torch.nn.functional.pad(torch.ones_like(x, dtype=torch.bool), widths)
        return torch.where(inside, torch.nn.functional.pad(x, widths), filling)

    return operation.move(pad, operation["self"], operation["value"])


@rule("aten.where", "aten.masked_fill")
def select(operation: Operation) -> Step:
    if "mask" in operation.arguments:
        condition, chosen, otherwise = operation["mask"], operation["value"], operation["self"]
    else:
        condition, chosen, otherwise = operation["condition"], operation["self"], operation["other"]
    if condition.kind is Kind.VARIABLE:
        # Named through the comparison that made the condition, which is refused as well.
        return operation.step(
            Unsupported, [chosen, otherwise, condition], reason="it may jump where its condition flips"
        )
    if condition.kind is Kind.DISCRETE:
        return entrywise_choice(operation, Select, chosen, otherwise, operation.mask(condition))
    return operation.move(lambda a, b, mask: torch.where(mask, a, b), chosen, otherwise, indices=[condition])
