"""The margin bound with and without the correlation of adjacent layers in its KL. Both are diagnostics."""

import math
from collections.abc import Callable, Mapping

from torch import Tensor

from lightning_bounds.correlation.layers import graph_correlations
from lightning_bounds.dashboard.notes import NoteKind
from lightning_bounds.engine.measurement import Measurement
from lightning_bounds.engine.quantity import Reading
from lightning_bounds.errors import CannotMeasureError
from lightning_bounds.graph.adjacency import find_pairs
from lightning_bounds.graph.layers import Layer
from lightning_bounds.graph.nodes import ModuleTensor, ancestors
from lightning_bounds.pac_bayes.margin import margin_bound, sampled_margin_terms
from lightning_bounds.pac_bayes.prior import Prior
from lightning_bounds.pac_bayes.weights import Weights


def margin_reading(
    measurement: Measurement,
    prior: Prior,
    trained: Mapping[str, Tensor],
    classify: Callable[[Weights], tuple[Tensor, Tensor]],
    examples: int,
    delta: float,
) -> Reading:
    """Both bounds have the same margin and the same noise in each layer, so only their KL differs."""
    reading = Reading()
    try:
        terms = sampled_margin_terms(prior, trained, classify)
    except CannotMeasureError:  # Its noise can overflow half precision, and it is only a diagnostic.
        return reading
    if terms is None or examples < 2:
        return reading
    kls = {"independent": terms.kl}
    try:
        kls["correlated"] = terms.kl + _correlation_term(measurement, prior)
    except CannotMeasureError as error:
        reading.note("correlated margin", f"There is no margin bound with correlation. {error}", NoteKind.OMISSION)
    for name, kl in kls.items():
        key = "pac_bayes/margin_bound" + "_correlated" * (name == "correlated")
        reading.values |= {
            key: margin_bound(terms.margin_error, kl, examples, delta),
            f"pac_bayes_margin_kl/{name}": kl,
        }
    return reading


def _correlation_term(measurement: Measurement, prior: Prior) -> float:
    """The sum of the pairs' terms. A layer that gets no noise is correlated with nothing."""
    parameters = measurement.trainer.lightning_module.named_parameters(remove_duplicate=False)
    drawn = {id(parameter) for name, parameter in parameters if name in prior.drawn}

    def gets_noise(layer: Layer) -> bool:
        readers = (node.function for node in ancestors([layer.weight]))
        return any(isinstance(reader, ModuleTensor) and id(reader()) in drawn for reader in readers)

    found = measurement.kept.derived(find_pairs, measurement.graph)
    pairs = [pair for pair in found if gets_noise(pair.first) and gets_noise(pair.second)]
    return math.fsum(graph_correlations(measurement.graph, None, pairs).cross_layer_kl.values()) if pairs else 0.0
