"""In which layers a Lipschitz bound grows."""

import math
from collections import defaultdict
from typing import Any

from torch import Tensor

from lightning_bounds.graph.layers import as_layer
from lightning_bounds.isolation.devices import read_together
from lightning_bounds.paths.domains.sensitivity import Bounded
from lightning_bounds.program.steps import Attention, Linear, Product, Softmax, Standardize, Step, UnitVector

_STARTS_LAYER = Linear | Product | Softmax | Attention | Standardize | UnitVector


class Growth:
    """Splits a Lipschitz bound into one factor per layer. A diagnostic. Pass `see` as the bound's `on_step`.

    Each rise of the largest sensitivity, among the values still in use, counts toward the latest layer. Activations,
    BatchNorm and pooling thus belong to the layer before them.
    """

    def __init__(self) -> None:
        # By step: the logarithm of its largest sensitivity, still on its device, and the steps that it finishes.
        self._seen: dict[Step, tuple[Tensor, set[Step]]] = {}

    def see(self, step: Step, value: Any, finished: set[Step]) -> None:
        logs = value.sensitivity if isinstance(value, Bounded) else value
        self._seen[step] = logs.max() if logs.numel() else logs.new_full((), -math.inf), finished

    def log10_factors(self, log10_bound: float) -> dict[str, float]:
        """log10 of each layer's factor. They add up to the bound; the last one includes the sum over the outputs."""
        factors: dict[str, float] = defaultdict(float)
        live: dict[Step, float] = {}
        name, level = None, 0.0
        for step, largest in zip(self._seen, read_together([top for top, _ in self._seen.values()]), strict=True):
            live[step] = largest / math.log(10)
            for operand in self._seen[step][1]:
                del live[operand]
            if isinstance(step, _STARTS_LAYER):
                name = step.origin.module if (layer := as_layer(step.origin)) is None else layer.name
            if name is not None and math.isfinite(now := max(live.values())):
                factors[name] += now - level
                level = now
        if name is None or not math.isfinite(log10_bound):
            return {}
        return {**factors, name: factors[name] + log10_bound - level}
