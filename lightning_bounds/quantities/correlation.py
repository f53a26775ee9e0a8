"""Cross-layer and within-layer correlation of the weights."""

import math
from collections.abc import Collection

from lightning_bounds import torch_access
from lightning_bounds.correlation.layers import LayerCorrelations, graph_correlations
from lightning_bounds.dashboard.keys import MAX_LOGGED_LAYERS
from lightning_bounds.dashboard.notes import NoteKind
from lightning_bounds.engine.measurement import Measurement
from lightning_bounds.engine.quantity import Quantity, Reading
from lightning_bounds.graph.adjacency import find_pairs, require_layers
from lightning_bounds.graph.hidden_units import hidden_units
from lightning_bounds.graph.nodes import ModuleTensor, ancestors

# Each headline key's field of `LayerCorrelations`, and the ending that gives the key and field of its value by chance.
_STATISTICS = {
    "cross_layer/alignment": ("alignment", "_spread"),
    "cross_layer/pearson": ("pearson", "_spread"),
    "cross_layer/kl": ("cross_layer_kl", "_chance"),
    "within_layer/correlation": ("within_layer", "_chance"),
    "within_layer/kl": ("within_layer_kl", "_chance"),
}


def _over_all(key: str, values: Collection[float]) -> float:
    """KL terms add up and the others are averaged. A mean's spread is that under independent shuffles of the pairs."""
    if key.endswith("_spread"):
        return math.hypot(*values) / len(values)
    return math.fsum(values) if "/kl" in key else math.fsum(values) / len(values)


def correlation_reading(found: LayerCorrelations) -> Reading:
    """Of the values by layer or pair, the loggers get only the statistics themselves."""
    reading = Reading()
    for statistic, (name, twin) in _STATISTICS.items():
        for ending in ("", twin):
            key, values = statistic + ending, getattr(found, name + ending)
            if values:
                reading.values[key] = _over_all(key, values.values())
            group = key.replace("/", "_")
            details = [(f"{group}/{subject}", value) for subject, value in values.items()]
            logged = 0 if ending else MAX_LOGGED_LAYERS
            reading.values.update(details[:logged])
            reading.unlogged.update(details[logged:])
    reading.unlogged |= {f"cross_layer_alignment_p_value/{pair}": p for pair, p in found.alignment_p_value.items()}
    for layer, units in found.redundant.items():
        counts = {"examined": units.examined, "dead": len(units.dead), "duplicate": len(units.duplicates)}
        reading.unlogged |= {f"units_{kind}/{layer}": float(count) for kind, count in counts.items()}
    return reading


class Correlation(Quantity):
    title = "layer correlations"
    keys = tuple(key + ending for key, (_, twin) in _STATISTICS.items() for ending in ("", twin))
    works_sharded = True
    in_other_modes = "unaffected"

    def check(self, measurement: Measurement) -> tuple[str, ...]:
        require_layers(measurement.graph)
        has_pair = any(pair.first.groups == pair.second.groups == 1 for pair in find_pairs(measurement.graph))
        return tuple(key for key in self.keys if has_pair or key.startswith("within_layer"))

    def measure(self, measurement: Measurement) -> Reading:
        whole, pairs = None, measurement.kept.derived(find_pairs, measurement.graph)
        if measurement.ranks.is_sharded:
            graph = measurement.graph
            vectors = (node for own in hidden_units(graph, pairs).values() for node in own.vectors.values())
            behind = ancestors([*(layer.weight for layer in require_layers(graph)), *vectors])
            whole = measurement.ranks.weights.whole(
                [node for node in behind if isinstance(node.function, ModuleTensor)]
            )
        with torch_access.below_autograd():
            found = graph_correlations(measurement.graph, whole, pairs)
        reading = correlation_reading(found)
        if not pairs:
            reading.note("pairs", "No layer feeds another, so there is no cross-layer correlation.", NoteKind.OMISSION)
        if len(found.within_layer) > MAX_LOGGED_LAYERS:
            text = (
                f"Only the first {MAX_LOGGED_LAYERS} layers get their own keys in the loggers. The headlines cover all."
            )
            reading.note("layers with keys", text, NoteKind.OMISSION)
        for reason in dict.fromkeys(found.skipped.values()):
            names = ", ".join(name for name, why in found.skipped.items() if why == reason)
            reading.note(reason, f"Left out of a correlation ({reason}): {names}", NoteKind.OMISSION)
        return reading
