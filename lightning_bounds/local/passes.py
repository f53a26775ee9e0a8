"""The passes over a graph of layers: intervals forward, and linear bounds backward."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_bounds.local.layers.base import Box, Layer, Pulled, Rows, dot
from lightning_bounds.local.layers.gates import Gate, Lines
from lightning_bounds.local.rounding import Rounding

# The most entries in the boxes of a batch of examples, and in one tensor of coefficients, unless one row has more.
BATCH_ENTRIES = 1 << 21
# Calling a layer takes about as long as touching this many entries.
_CALLS = 1 << 16


class Objective(NamedTuple):
    """Sums of a layer's `entries` with `signs`, both (examples, rows, terms): each row is one thing to bound."""

    layer: Layer
    entries: Tensor
    signs: Tensor

    def take(self, examples: Rows, rows: slice = slice(None)) -> "Objective":
        return Objective(self.layer, self.entries[examples, rows], self.signs[examples, rows])


@dataclass
class State:
    """What is known of a batch of examples: each layer's box, and each gate's relaxation once it was needed."""

    boxes: dict[Layer, Box]
    lines: dict[Gate, Lines] = field(default_factory=dict)

    def take(self, rows: Rows) -> "State":
        boxes = {layer: box.take(rows) for layer, box in self.boxes.items()}
        return State(boxes, {gate: lines.take(rows) for gate, lines in self.lines.items()})

    def lines_of(self, gate: Gate) -> Lines:
        if gate not in self.lines:
            self.lines[gate] = gate.lines(self.boxes[gate.operands[0]])
        return self.lines[gate]


class Passes:
    """The layers from the moving input to `output`, which compute in `dtype` on `device`.

    `work` counts what the passes have done, in entries touched, so that effort can be limited without a clock.
    """

    def __init__(
        self, moving: Layer, output: Layer, dtype: torch.dtype, device: torch.device, rounding: Rounding | None
    ) -> None:
        self.input, self.output, self.dtype, self.device, self.rounding = moving, output, dtype, device, rounding
        self.layers = _in_order(self.output)
        self.gates = [layer for layer in self.layers if isinstance(layer, Gate)]
        self.entries = sum(layer.size for layer in self.layers)
        self.batch_size = max(1, BATCH_ENTRIES // self.entries)
        self.behind = cache(_in_order)
        self.work = 0

    def row_cost(self, layer: Layer) -> int:
        """The work of carrying one row of coefficients from `layer` to the input."""
        return sum(earlier.cost for earlier in self.behind(layer))

    def intervals(self, given: Mapping[Layer, Box], before_gate: Callable[[Gate, State], None] | None = None) -> State:
        """A box for each layer. `before_gate` may tighten the box of each gate's operand before it is used."""
        state = State({layer: box for layer, box in given.items() if not layer.operands})
        for layer in self.layers:
            if layer.operands:
                if before_gate is not None and isinstance(layer, Gate):
                    before_gate(layer, state)
                state.boxes[layer] = layer.interval(*(state.boxes[operand] for operand in layer.operands))
        self.work += 3 * len(given[self.input].low) * self.row_cost(self.output)
        return state

    def lower_bounds(self, objective: Objective, state: State, *, by_intervals: bool = False) -> Tensor:
        """A lower bound on each row of `objective`, found in pieces of bounded memory."""
        examples, rows = objective.entries.shape[:2]
        layers = (objective.layer, *objective.layer.operands) if by_intervals else self.behind(objective.layer)
        at_once = max(1, BATCH_ENTRIES // max(layer.size for layer in layers))
        if examples * rows <= at_once:
            return self.sweep(objective, state, by_intervals=by_intervals)
        bounds, step = objective.signs.new_empty(examples, rows), max(1, at_once // rows)
        for first in range(0, examples, step):
            some = slice(first, first + step)
            part = state.take(some)
            for row in range(0, rows, at_once):
                chosen = slice(row, row + at_once)
                bounds[some, chosen] = self.sweep(objective.take(some, chosen), part, by_intervals=by_intervals)
        return bounds

    def sweep(
        self,
        objective: Objective,
        state: State,
        *,
        by_intervals: bool = False,
        added: Mapping[Layer, Tensor] | None = None,
        seen: dict[Layer, Tensor] | None = None,
    ) -> Tensor:
        """A lower bound on `objective`, plus `added` coefficients on other layers, by carrying it to the input.

        `by_intervals` stops after the objective's own layer. `seen` receives the coefficients on each layer.
        """
        start, boxes, rounding = objective.layer, state.boxes, self.rounding
        bound = objective.signs.new_full(objective.signs.shape[:2], 0.0 if rounding is None else -rounding.underflow)
        pending = dict(added or {})

        def send(layer: Layer, coefficients: Tensor) -> None:
            nonlocal bound
            if layer in pending:
                coefficients = pending[layer] + coefficients
                if rounding is not None:
                    bound = bound - rounding.of_work() * dot(coefficients.abs(), boxes[layer].magnitude)
            pending[layer] = coefficients

        def accept(layer: Layer, pulled: Pulled) -> None:
            nonlocal bound
            bound = bound if pulled[1] is None else bound + pulled[1]
            for operand, coefficients in zip(layer.operands, pulled[0], strict=False):
                send(operand, coefficients)

        if (pulled := start.pull_back_entries(objective.entries, objective.signs, boxes)) is not None:
            accept(start, pulled)
        else:
            send(start, bound.new_zeros(*bound.shape, start.size).scatter_add(2, objective.entries, objective.signs))
        for layer in reversed(self.behind(start)):
            if (coefficients := pending.pop(layer, None)) is None:
                continue
            if seen is not None:
                seen[layer] = coefficients
            self.work += _CALLS + bound.numel() * (layer.size if by_intervals else layer.cost)
            if by_intervals and (layer is not start or isinstance(layer, Gate)):
                bound = bound + boxes[layer].least(coefficients, rounding)
            elif isinstance(layer, Gate):
                accept(layer, layer.relaxed(coefficients, state.lines_of(layer)))
            else:
                accept(layer, layer.pull_back(coefficients, boxes))
        # An overflow may give any infinity.
        return bound.where(bound < torch.inf, torch.nan)


def _in_order(last: Layer) -> list[Layer]:
    """`last` and the layers that it needs, operands first."""
    order: dict[Layer, None] = {}
    stack = [last]
    while stack:
        if waiting := [operand for operand in stack[-1].operands if operand not in order]:
            stack.extend(waiting)
        else:
            order.setdefault(stack.pop())
    return list(order)
