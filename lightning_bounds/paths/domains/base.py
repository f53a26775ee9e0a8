"""What all path domains share: they count magnitudes, and forget signs and which function is applied."""

from collections.abc import Callable
from typing import Any

import torch

from lightning_bounds.isolation.devices import block_entries
from lightning_bounds.program import steps
from lightning_bounds.program.activations import Activation
from lightning_bounds.program.interpreter import Domain, Value

# Gives a step's constants in place of the model.
Reader = Callable[[steps.Step], list[Any]]
# Both have a Lipschitz constant, a value at 0 and a largest magnitude, which is all that paths see of a function.
LipschitzFunction = Activation | steps.LipschitzMap
# A larger weight is applied in blocks of rows, so that its absolute value is never held whole.
_BLOCK_ENTRIES = 1 << 22


class PathDomain(Domain[Value]):
    """A subclass defines `linear_block`, `lipschitz_map`, `extreme` and `move`, from which the steps below follow."""

    missing_primitive = "it has no path-norm"
    ignores_signs = True
    linear_block: Callable[..., Value]
    lipschitz_map: Callable[..., Value]
    extreme: Callable[..., Value]
    move: Callable[..., Value]

    def pointwise(self, step: steps.Pointwise, x: Value) -> Value:
        return self.lipschitz_map(step.activation, x)

    def select(self, step: steps.Select, pair: Value, mask: Value) -> Value:
        return self.extreme(step, pair)  # The bound holds whichever entry is taken.

    def average(self, step: steps.Average, x: Value, weights: Value) -> Value:
        return self.extreme(step, x)  # A mean is no larger, and moves no faster, than the most extreme of its entries.

    def linear(self, step: steps.Linear, x: Value, weight: Any) -> Value:
        entries = block_entries(weight.shape.numel(), weight.device, on_host=_BLOCK_ENTRIES)
        if (axis := step.axis) is None or weight.shape.numel() <= entries:
            return self.linear_block(x, weight, step.function)
        rows = max(1, entries // weight.shape[1:].numel())
        blocks = [self.linear_block(x, block, step.function) for block in weight.split(rows)]
        return self.move(steps.Move(origin=step.origin, function=lambda *parts: torch.cat(parts, axis)), *blocks)
