"""Cross-layer and within-layer correlation during training."""

import math
from collections.abc import Callable
from itertools import islice
from statistics import fmean
from typing import Any, Literal

from torch import Tensor

from lightning_bounds.correlation.layers import graph_correlations
from lightning_bounds.dashboard.keys import MAX_LOGGED_LAYERS
from lightning_bounds.engine.callback import MeasuringCallback
from lightning_bounds.engine.options import Options
from lightning_bounds.engine.quantity import Moment, Quantity, Reading
from lightning_bounds.engine.schedule import Schedule
from lightning_bounds.graph.adjacency import find_pairs, require_layers
from lightning_bounds.graph.nodes import ModuleTensor, ancestors


class Correlation(Quantity):
    title = "layer correlations"
    keys = (
        "cross_layer/alignment",
        "cross_layer/pearson",
        "cross_layer/kl",
        "within_layer/correlation",
        "within_layer/kl",
    )

    def check(self, moment: Moment) -> tuple[str, ...]:
        if moment.ranks.rank:
            return self.keys
        require_layers(moment.graph)
        has_pair = any(pair.first.groups == pair.second.groups == 1 for pair in find_pairs(moment.graph))
        return self.keys if has_pair else self.keys[3:]

    def measure(self, moment: Moment) -> Reading:
        whole = None
        if moment.ranks.is_sharded:
            behind = ancestors(layer.weight for layer in require_layers(moment.graph))
            whole = moment.ranks.weights.whole([node for node in behind if isinstance(node.function, ModuleTensor)])
        found = graph_correlations(moment.graph, whole)
        reading = Reading()
        by_key = found.alignment, found.pearson, found.cross_layer_kl, found.within_layer, found.within_layer_kl
        for key, values in zip(self.keys, by_key, strict=True):
            if values:
                reading.values[key] = (math.fsum if key.endswith("/kl") else fmean)(values.values())
            for name, value in islice(values.items(), MAX_LOGGED_LAYERS):
                reading.values[f"{key.replace('/', '_')}/{name}"] = value
        if not found.pearson and not any("-" in name for name in found.skipped):
            reading.notes.append("No layer feeds another, so there is no cross-layer correlation.")
        if len(found.within_layer) > MAX_LOGGED_LAYERS:
            reading.notes.append(
                f"Only the first {MAX_LOGGED_LAYERS} layers get their own keys. The headlines cover all."
            )
        for reason in dict.fromkeys(found.skipped.values()):
            names = ", ".join(name for name, why in found.skipped.items() if why == reason)
            reading.notes.append(f"Left out of a correlation ({reason}): {names}")
        return reading


class CrossLayerCorrelationMonitor(MeasuringCallback):
    """Logs the alignment and Pearson correlation of adjacent layers' weights, and the correlation within each layer.

    It also logs what these correlations would add to the KL of a PAC-Bayes bound, summed over the layers or pairs.
    All are diagnostics: they guarantee nothing, and are weak predictors of the generalization gap. Layers are
    paired by the data flow. The arguments are those of `ClassGapMonitor`.
    """

    def __init__(
        self,
        *,
        submodule: str | None = None,
        batch_fn: Callable[[Any], tuple[Any, Any]] | None = None,
        output_fn: Callable[[Any], Tensor] | None = None,
        every_n_epochs: int | None = None,
        every_n_train_steps: int | None = None,
        prefix: str = "",
        on_unsupported: Literal["raise", "warn"] = "raise",
        summary: bool = True,
    ) -> None:
        schedule = Schedule(every_n_epochs, every_n_train_steps)
        super().__init__(
            Options(submodule, batch_fn, output_fn, schedule, prefix, on_unsupported, summary), [Correlation()]
        )
