"""Raises a linear bound by gradient ascent on the relaxations' choices and on the multipliers of any cuts."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from lightning_bounds.local.layers.base import Layer, Rows, dot
from lightning_bounds.local.layers.gates import Gate
from lightning_bounds.local.passes import Objective, Passes, State

_FIRST_STEP, _LAST_STEP = 0.5, 0.05
_MOMENTUM, _AVERAGING = 0.5, 0.9
# The gradient costs about twice the bound itself, and the relaxations as much again.
PASSES_PER_STEP = 5


@dataclass
class Dual:
    """The free variables of a bound, with one row per objective. Any values in their ranges give a valid bound.

    `sides` is 1 where an entry was cut from below and -1 where from above. Its multiplier, which is at least 0,
    weighs the distance to that end of the entry's box (beta-CROWN, Wang et al. 2021).
    """

    choices: dict[Gate, Tensor]
    sides: dict[Layer, Tensor] = field(default_factory=dict)
    multipliers: dict[Layer, Tensor] = field(default_factory=dict)

    @classmethod
    def initial(cls, network: Passes, layer: Layer, state: State) -> "Dual":
        # In a patch, a gate that reads only a part of its operand has no box for that part, and keeps its lines.
        gates = (gate for gate in network.behind(layer) if isinstance(gate, Gate) and gate.operands[0] in state.boxes)
        found = {gate: gate.choices(state.boxes[gate.operands[0]]) for gate in gates}
        return cls({gate: choices for gate, choices in found.items() if choices is not None})

    def take(self, rows: Rows) -> "Dual":
        return Dual(*({key: values[rows] for key, values in part.items()} for part in vars(self).values()))


def _bound(network: Passes, objective: Objective, state: State, dual: Dual, seen: dict[Layer, Tensor]) -> Tensor:
    assert network.rounding is not None
    for gate, choices in dual.choices.items():
        state.lines[gate] = gate.lines(state.boxes[gate.operands[0]], choices)
    added = {layer: (-side * dual.multipliers[layer])[:, None] for layer, side in dual.sides.items()}
    bound = network.sweep(objective, state, added=added, seen=seen)
    for layer, side in dual.sides.items():
        end = torch.where(side > 0, state.boxes[layer].low, state.boxes[layer].high)
        bound = bound - dot(added[layer], end - side * end.abs() * (2 * network.rounding.of_dot(layer.size)))
    return bound[:, 0]


def ascend(
    network: Passes, objective: Objective, state: State, dual: Dual, steps: int
) -> tuple[Tensor, dict[Layer, Tensor]]:
    """The best bound found for an objective of one row per example, and the last step's coefficients on each layer.

    It leaves the last values in `dual`, and their relaxations in `state`. The steps are Adam's, projected.
    """
    variables = [*dual.choices.values(), *dual.multipliers.values()]
    moments = [(torch.zeros_like(variable), torch.zeros_like(variable)) for variable in variables]
    best = torch.full_like(objective.signs[:, 0, 0], -torch.inf)
    seen: dict[Layer, Tensor] = {}
    for step in range(steps if variables else 0):
        before = network.work
        with torch.enable_grad():
            for variable in variables:
                variable.requires_grad_()
            bound = _bound(network, objective, state, dual, seen)
            # A gate behind a product or a norm does not reach the bound.
            gradients = torch.autograd.grad(bound.sum(), variables, allow_unused=True) if bound.requires_grad else ()
        network.work += (PASSES_PER_STEP - 1) * (network.work - before)
        best = torch.fmax(best, bound.detach())
        if not step:
            # A multiplier has to be about as large as the coefficients that it works against.
            scales = [1.0] * len(dual.choices) + [seen[layer].detach().abs().amax(2) / 4 for layer in dual.multipliers]
        size = _FIRST_STEP * (_LAST_STEP / _FIRST_STEP) ** (step / max(steps - 1, 1))
        size *= (1 - _AVERAGING ** (step + 1)) ** 0.5 / (1 - _MOMENTUM ** (step + 1))
        for variable in variables:
            variable.requires_grad_(False)
        for index, (variable, gradient, (mean, square)) in enumerate(zip(variables, gradients, moments, strict=False)):
            if gradient is not None:
                mean.lerp_(gradient, 1 - _MOMENTUM)
                square.lerp_(gradient.square(), 1 - _AVERAGING)
                variable += (mean / square.sqrt()).nan_to_num_(0.0, 0.0, 0.0) * (size * scales[index])
                variable.clamp_(0, 1 if index < len(dual.choices) else None)
    return torch.fmax(best, _bound(network, objective, state, dual, seen)), seen
