"""Branch and bound: cuts a region in two until a linear bound is positive on every part."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lightning_bounds.local.ascent import Dual, ascend
from lightning_bounds.local.layers.base import Box, Layer, Rows
from lightning_bounds.local.network import LayeredNetwork
from lightning_bounds.local.passes import Objective, State
from lightning_bounds.local.region import halves, lowest_point
from lightning_bounds.local.tightening import tightened

ASCENT_STEPS = 12
# Limits the parts that wait in memory, which are at most one batch for each cut made on the way.
_MOST_CUTS = 64
# Given examples and a flat input for each, says which of those inputs the model misclassifies.
Confirm = Callable[[Tensor, Tensor], Tensor]


@dataclass
class _Parts:
    """Parts of regions, one per row. Each is for a row of the objective, and has `boxes` where it was cut."""

    rows: Tensor
    boxes: dict[Layer, Box]
    dual: Dual
    cuts: int = 0

    def take(self, rows: Rows) -> "_Parts":
        boxes = {layer: box.take(rows) for layer, box in self.boxes.items()}
        return _Parts(self.rows[rows], boxes, self.dual.take(rows), self.cuts)


class Splitting:
    """Tries to prove each row of `objective` positive. Row i is about the example `owners[i]` of `state`.

    An example is given up once it has needed more than `most_parts` parts, which does not depend on their order.
    """

    def __init__(
        self, network: LayeredNetwork, state: State, objective: Objective, owners: Tensor, confirm: Confirm
    ) -> None:
        self._network, self._state, self._objective = network, state, objective
        self._owners, self._confirm = owners, confirm

    def by_gates(self, most_parts: int) -> Tensor:
        """Which examples are proved by cutting the ranges of hidden entries, a ReLU's at 0."""
        dual = Dual.initial(self._network, self._objective.layer, self._state).take(self._owners)
        return self._search(self._root({}, dual), most_parts, self._cut_gate)

    def by_inputs(self, most_parts: int, allowance: float) -> Tensor:
        """Which examples are proved by cutting the region itself, which pays if the input has few entries."""
        region = self._state.boxes[self._network.input].take(self._owners)
        root = self._root({self._network.input: region}, Dual({}))
        return self._search(root, most_parts, lambda parts: self._cut_input(parts, allowance))

    def _root(self, boxes: dict[Layer, Box], dual: Dual) -> _Parts:
        return _Parts(torch.arange(len(self._owners), device=self._owners.device), boxes, dual)

    def _search(self, root: _Parts, most_parts: int, bound_and_cut: Callable[[_Parts], _Parts]) -> Tensor:
        self._is_lost = torch.zeros(
            len(self._state.boxes[self._network.input].low), dtype=torch.bool, device=root.rows.device
        )
        used, waiting = torch.zeros_like(self._is_lost, dtype=torch.long), [root]
        at_once = max(2, self._network.batch_size // 2)
        while waiting:
            parts = waiting.pop()
            parts = parts.take(~self._is_lost[self._owners[parts.rows]])
            if len(parts.rows) > at_once:
                waiting += [parts.take(slice(at_once, None)), parts.take(slice(at_once))]
            elif len(parts.rows):
                waiting.append(children := bound_and_cut(parts))
                owners = self._owners[children.rows]
                used.index_add_(0, owners, torch.full_like(owners, 1 if parts.cuts < _MOST_CUTS else most_parts + 1))
                self._is_lost |= used > most_parts
        return ~self._is_lost

    def _state_of(self, parts: _Parts) -> State:
        owners = self._owners[parts.rows]
        return State({layer: parts.boxes.get(layer) or box.take(owners) for layer, box in self._state.boxes.items()})

    def _still_open(self, parts: _Parts, bounds: Tensor, region: Box, seen: dict[Layer, Tensor]) -> Tensor:
        """The rows that are not proved. The point where each one's bound is least is tried on the model."""
        rows = (~(bounds > 0)).nonzero()[:, 0]
        if len(rows) and self._network.input in seen:
            owners = self._owners[parts.rows[rows]]
            points = lowest_point(region.take(rows), seen[self._network.input][rows, 0].nan_to_num())
            self._is_lost[owners[self._confirm(owners, points)]] = True
        return rows

    def _cut_input(self, parts: _Parts, allowance: float) -> _Parts:
        network, seen = self._network, dict[Layer, Tensor]()
        given = {layer: box for layer, box in self._state_of(parts).boxes.items() if not layer.operands}
        state, objective = tightened(network, given, allowance), self._objective.take(parts.rows)
        bounds = network.sweep(objective, state, seen=seen)[:, 0]
        bounds = torch.fmax(bounds, network.sweep(objective, state, by_intervals=True)[:, 0])
        region = state.boxes[network.input]
        rows = self._still_open(parts, bounds, region, seen)
        # An entry without a coefficient still widens the hidden layers' boxes.
        weights = seen[network.input][rows, 0].abs() if network.input in seen else torch.zeros_like(region.low[rows])
        weights = weights + weights.mean(1, keepdim=True) + torch.finfo(weights.dtype).eps
        lower, upper = halves(region.take(rows), (weights * region.radius[rows]).argmax(1))
        twice = rows.repeat(2)
        both = replace(
            region.take(twice), low=torch.cat([lower.low, upper.low]), high=torch.cat([lower.high, upper.high])
        )
        return _Parts(parts.rows[twice], {network.input: both}, parts.dual, parts.cuts + 1)

    def _cut_gate(self, parts: _Parts) -> _Parts:
        network, state = self._network, self._state_of(parts)
        bounds, seen = ascend(network, self._objective.take(parts.rows), state, parts.dual, ASCENT_STEPS)
        rows = self._still_open(parts, bounds, state.boxes[network.input], seen)
        gates = [gate for gate in network.gates if gate in seen]
        if not gates:
            self._is_lost[self._owners[parts.rows[rows]]] = True
            return parts.take(rows)
        losses = [gate.losses(seen[gate][:, 0], state.boxes[gate.operands[0]], state.lines[gate]) for gate in gates]
        worst, chosen = torch.cat(losses, 1)[rows].max(1)
        # A part with nothing left to cut only goes on with its ascent.
        can_cut = worst > 0
        children = parts.take(sources := torch.cat([rows, rows[can_cut]]))
        sides = torch.cat([can_cut.to(worst.dtype), -torch.ones_like(worst[can_cut])])[:, None]
        chosen, children.cuts = torch.cat([chosen, chosen[can_cut]])[:, None], parts.cuts + 1
        for gate in gates:
            layer = gate.operands[0]
            is_cut = (chosen == torch.arange(layer.size, device=chosen.device)) & (sides != 0)
            chosen = chosen - layer.size
            if bool(is_cut.any()):
                _cut(children, layer, children.boxes.get(layer) or state.boxes[layer].take(sources), is_cut * sides)
        return children


def _cut(parts: _Parts, layer: Layer, box: Box, sides: Tensor) -> None:
    """Keep the upper part of an entry's range where `sides` is 1, and the lower part where it is -1."""
    at = box.centre.masked_fill((box.low < 0) & (box.high > 0), 0.0)
    parts.boxes[layer] = replace(box, low=at.where(sides > 0, box.low), high=at.where(sides < 0, box.high))
    dual, zeros = parts.dual, torch.zeros_like(sides)
    dual.sides[layer] = sides.where(sides != 0, dual.sides.get(layer, zeros))
    dual.multipliers[layer] = dual.multipliers.get(layer, zeros).masked_fill(sides != 0, 0.0)
