"""In which layers a Lipschitz bound grows."""

import math
from collections import defaultdict
from typing import Any

from lightning_bounds.graph.layers import as_layer
from lightning_bounds.paths.domains.sensitivity import Bounded
from lightning_bounds.program.steps import Attention, Linear, Product, Softmax, Standardize, Step, UnitVector

_STARTS_LAYER = Linear | Product | Softmax | Attention | Standardize | UnitVector


class Growth:
    """Splits a Lipschitz bound into one factor per layer. A diagnostic. Pass `see` as the bound's `on_step`.

    Each rise of the largest sensitivity, among the values still in use, counts toward the latest layer. Activations,
    BatchNorm and pooling thus belong to the layer before them.
    """

    def __init__(self) -> None:
        self._by_layer: dict[str, float] = defaultdict(float)
        self._layer: str | None = None
        self._live: dict[Step, float] = {}
        self._level = 0.0

    def see(self, step: Step, value: Any, finished: set[Step]) -> None:
        logs = value.sensitivity if isinstance(value, Bounded) else value
        self._live[step] = logs.max().item() / math.log(10) if logs.numel() else -math.inf
        for operand in finished:
            del self._live[operand]
        if isinstance(step, _STARTS_LAYER):
            self._layer = step.origin.module if (layer := as_layer(step.origin)) is None else layer.name
        if self._layer is not None and math.isfinite(level := max(self._live.values())):
            self._by_layer[self._layer] += level - self._level
            self._level = level

    def log10_factors(self, log10_bound: float) -> dict[str, float]:
        """log10 of each layer's factor. They add up to the bound; the last one includes the sum over the outputs."""
        if self._layer is None or not math.isfinite(log10_bound):
            return {}
        return {**self._by_layer, self._layer: self._by_layer[self._layer] + log10_bound - self._level}
