"""Which layers a bound in the weights comes from."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from lightning_bounds.graph.layers import as_layer
from lightning_bounds.isolation.devices import read_together
from lightning_bounds.paths.captured import CapturedPaths
from lightning_bounds.paths.domains.base import Reader
from lightning_bounds.paths.domains.difference import Both, Differences
from lightning_bounds.paths.numbers.logarithms import LogNumbers, in_logarithms, log_sum
from lightning_bounds.program.steps import Step


@dataclass(frozen=True)
class _Gated(Both):
    """A constant whose change is multiplied by its layer's gate. That is 1, and serves only for its gradient."""

    gate: Tensor

    def split(self, rows: int) -> list[Both]:
        return [replace(self, first=part.first, second=part.second) for part in super().split(rows)]

    def shared_and_excesses(self, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        shared, first, second = super().shared_and_excesses(device)
        return shared, first * self.gate, second * self.gate


class _GatedDifferences(Differences):
    def __init__(self, numbers: LogNumbers, other: Reader, gates: dict[str, Tensor]) -> None:
        super().__init__(numbers, lambda step: step.read_constants({}), other)
        self._gates = gates

    def read(self, step: Step) -> list[Any]:
        gate = self._gates[step.origin.module if (layer := as_layer(step.origin)) is None else layer.name]
        with torch.no_grad():
            pairs = super().read(step)
        return [None if both is None else _Gated(both.first.detach(), both.second.detach(), gate) for both in pairs]


def layer_shares(paths: CapturedPaths, other: Reader) -> dict[str, float]:
    """Each layer's share of the bound U between the model's constants and `other`'s, largest first. A diagnostic.

    A share is the derivative of U by the size of that layer's change, over the sum of all of them. For small changes
    that is the part of U which the layer's change gives alone. Layers without a share are left out.
    """
    gates: dict[str, Tensor] = defaultdict(
        lambda: torch.ones((), dtype=torch.float64, device=paths.device, requires_grad=True)
    )
    with paths.computing(with_gradients=True):
        outputs = in_logarithms(
            paths.device, lambda numbers: paths.shortened.run(_GatedDifferences(numbers, other, gates))
        )
        distance = log_sum(torch.cat([excess.flatten() for output in outputs for excess in output[1:]]))
        if not distance.requires_grad:
            return {}
        slopes = read_together(torch.autograd.grad(distance, list(gates.values()), materialize_grads=True))
    ranked = sorted(zip(gates, slopes, strict=True), key=lambda entry: -entry[1])
    return {name: slope / sum(slopes) for name, slope in ranked if slope > 0}
