"""Cross-layer and within-layer correlation of the weights."""

import math
from itertools import islice
from statistics import fmean

from lightning_bounds.correlation.layers import graph_correlations
from lightning_bounds.dashboard.keys import MAX_LOGGED_LAYERS
from lightning_bounds.dashboard.notes import NoteKind
from lightning_bounds.engine.measurement import Measurement
from lightning_bounds.engine.quantity import Quantity, Reading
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
    works_sharded = True
    in_other_modes = "unaffected"

    def check(self, measurement: Measurement) -> tuple[str, ...]:
        require_layers(measurement.graph)
        has_pair = any(pair.first.groups == pair.second.groups == 1 for pair in find_pairs(measurement.graph))
        return self.keys if has_pair else self.keys[3:]

    def measure(self, measurement: Measurement) -> Reading:
        whole = None
        if measurement.ranks.is_sharded:
            behind = ancestors(layer.weight for layer in require_layers(measurement.graph))
            whole = measurement.ranks.weights.whole(
                [node for node in behind if isinstance(node.function, ModuleTensor)]
            )
        pairs = measurement.kept.pairs(measurement.graph)
        found = graph_correlations(measurement.graph, whole, pairs)
        reading = Reading()
        by_key = found.alignment, found.pearson, found.cross_layer_kl, found.within_layer, found.within_layer_kl
        for key, values in zip(self.keys, by_key, strict=True):
            if values:
                reading.values[key] = (math.fsum if key.endswith("/kl") else fmean)(values.values())
            for name, value in islice(values.items(), MAX_LOGGED_LAYERS):
                reading.values[f"{key.replace('/', '_')}/{name}"] = value
        if not pairs:
            reading.note("pairs", "No layer feeds another, so there is no cross-layer correlation.", NoteKind.OMISSION)
        if len(found.within_layer) > MAX_LOGGED_LAYERS:
            text = f"Only the first {MAX_LOGGED_LAYERS} layers get their own keys. The headlines cover all."
            reading.note("layers with keys", text, NoteKind.OMISSION)
        for reason in dict.fromkeys(found.skipped.values()):
            names = ", ".join(name for name, why in found.skipped.items() if why == reason)
            reading.note(reason, f"Left out of a correlation ({reason}): {names}", NoteKind.OMISSION)
        return reading
