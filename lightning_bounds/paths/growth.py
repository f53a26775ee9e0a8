"""In which layers a Lipschitz bound grows."""

import math
from collections import defaultdict
from typing import Any

from lightning_bounds.graph.layers import as_layer
from lightning_bounds.paths.sensitivity import Bounded
from lightning_bounds.paths.steps import Step

_OWN_ENTRY = ("linear", "product", "softmax", "attention", "standardize")


class Growth:
    """Watches a pass, and credits each rise of the largest sensitivity among the live units to the latest layer.

    A diagnostic. Activations, BatchNorm and pooling count toward the layer before them.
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
        if step.primitive in _OWN_ENTRY:
            self._layer = step.origin.module if (layer := as_layer(step.origin)) is None else layer.name
        if self._layer is not None and math.isfinite(level := max(self._live.values())):
            self._by_layer[self._layer] += level - self._level
            self._level = level

    def log10_factors(self, log10_bound: float) -> dict[str, float]:
        """They add up to the bound. The sum over the outputs counts toward the last layer."""
        if self._layer is None or not math.isfinite(log10_bound):
            return {}
        return {**self._by_layer, self._layer: self._by_layer[self._layer] + log10_bound - self._level}
