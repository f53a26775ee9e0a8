"""Each layer's variance, correlation between examples and gradient growth, beside the theory's prediction."""

import math
from collections import Counter

from torch import Tensor

from lightning_bounds.dashboard.notes import Note, NoteKind
from lightning_bounds.engine.measurement import Measurement
from lightning_bounds.engine.quantity import Quantity, Reading
from lightning_bounds.errors import CannotMeasureError
from lightning_bounds.gaussian.plain_stack import plain_stack
from lightning_bounds.gaussian.prediction import SignalPhase, phase_of, predicted_signals
from lightning_bounds.gaussian.signals import Signals, layers_deep, measure_signals
from lightning_bounds.graph.adjacency import require_layers
from lightning_bounds.graph.capture import Graph
from lightning_bounds.graph.inputs import example_count
from lightning_bounds.graph.nodes import ModuleTensor, Node
from lightning_bounds.isolation.model import untouched
from lightning_bounds.isolation.state import preserved

MAX_SIGNAL_LAYERS = 1024


class SignalPropagation(Quantity):
    title = "signal propagation"
    keys = ("signal/log10_variance_growth", "signal/correlation", "signal/log10_gradient_growth", "signal/chi")
    uses_training_data = True
    works_sharded = True
    in_other_modes = "unaffected"

    def check(self, measurement: Measurement) -> tuple[str, ...]:
        if failure := measurement.graph.needs_whole_batch:
            raise CannotMeasureError(f"The model does not run on a part of its batch. {failure}")
        require_layers(measurement.graph)
        return self.keys if max(layers_deep(measurement.graph).values()) > 1 else self.keys[:-1]

    def measure(self, measurement: Measurement) -> Reading:
        graph = measurement.points_graph
        stored = self._stored(measurement)
        devices = {tensor.device for tensor in graph.given().values()}
        # A model that samples in eval mode draws again when it is replayed.
        with untouched(measurement.call.network.root), preserved(devices=devices, seed=0):
            signals = measure_signals(graph, stored)
        reading = Reading(_by_key(graph, signals, ""), notes=_omissions(graph, signals))
        if measurement.step == 0:
            _add_prediction(reading, graph, stored, starts=measurement.trainer.state.fn == "fit")
        return reading

    def _stored(self, measurement: Measurement) -> dict[Node, Tensor]:
        readers = {
            node: node.function for node in measurement.points_graph.nodes if isinstance(node.function, ModuleTensor)
        }
        if measurement.ranks.is_sharded:
            whole = measurement.ranks.weights.whole(list(readers))
        else:
            places = {node: (reader.owner, reader.attribute) for node, reader in readers.items()}
            initial = measurement.initial_weights or {}
            whole = {node: initial[place] for node, place in places.items() if place in initial}
        return {node: tensor.to(readers[node]().device) for node, tensor in whole.items()}


def _layer_names(graph: Graph) -> list[str]:
    """A layer that runs several times is numbered from its second run on."""
    runs, names = Counter[str](), []
    for name in (layer.name for layer in require_layers(graph)):
        runs[name] += 1
        names.append(name if runs[name] == 1 else f"{name}#{runs[name]}")
    return names


def _by_key(graph: Graph, signals: Signals, suffix: str) -> dict[str, float]:
    names, depths = _layer_names(graph), list(layers_deep(graph).values())
    last = max(range(len(names)), key=lambda index: (depths[index], index))
    growth = signals.log10_gradient[0] - signals.log10_gradient[last]
    headlines = {
        "log10_variance_growth": signals.log10_variance[last] - signals.log10_variance[0],
        "correlation": signals.correlation[last],
        "log10_gradient_growth": growth,
        "chi": 10 ** min(growth / (depths[last] - 1), 300) if depths[last] > 1 else math.nan,
    }
    values = {f"signal{suffix}/{name}": value for name, value in headlines.items()}
    stride = math.ceil(len(names) / MAX_SIGNAL_LAYERS)
    for group, column in vars(signals).items():
        values.update(
            (f"signal_{group}{suffix}/{name}", value)
            for name, value in zip(names[::stride], column[::stride], strict=True)
        )
    return values


def _omissions(graph: Graph, signals: Signals) -> list[Note]:
    """Why values are missing."""
    names = _layer_names(graph)
    causes = {
        "The output is exactly 0, which has no logarithm,": [v == -math.inf for v in signals.log10_variance],
        "The output is NaN or infinite even in float64": [not v < math.inf for v in signals.log10_variance],
        "The gradient is exactly 0, which has no logarithm,": [v == -math.inf for v in signals.log10_gradient],
        "No gradient can be taken": [not v < math.inf for v in signals.log10_gradient],
        "No two nonzero examples can be told apart, so there is no correlation,": list(
            map(math.isnan, signals.correlation)
        ),
    }
    texts = {
        cause: f"{cause} at {sum(flags)} of {len(names)} layers, first at `{names[flags.index(True)]}`."
        for cause, flags in causes.items()
        if any(flags)
    }
    if example_count(graph.example) < 2:
        texts["batch"] = "Correlations are between the examples of one batch, and the batches hold only one."
    if len(names) > MAX_SIGNAL_LAYERS:
        texts["keys"] = f"Of {len(names)} layers, at most {MAX_SIGNAL_LAYERS} evenly spaced ones get their own keys."
    return [Note(NoteKind.OMISSION, subject, text) for subject, text in texts.items()]


def _add_prediction(reading: Reading, graph: Graph, stored: dict[Node, Tensor], *, starts: bool) -> None:
    if not starts:
        reading.note("prediction", "The theory describes untrained weights, so it predicts only at the start of `fit`.")
        return
    try:
        stack = plain_stack(graph, stored)
    except CannotMeasureError as obstacle:
        text = f"No prediction: the theory covers plain stacks of random layers, and {obstacle}."
        reading.note("start", text, NoteKind.SIGNAL, "Read `signal/chi`: near 1, gradients keep their size.")
        return
    try:
        predicted, phase = predicted_signals(stack), phase_of(stack)
    except CannotMeasureError as error:
        reading.note("start", f"No prediction: the theory could not be evaluated. {error}", NoteKind.SIGNAL)
        return
    reading.values.update(_by_key(graph, predicted, "_predicted"))
    if phase is not None:
        advice = "" if phase.name == "critical" else "Initialise it with `init.edge_of_chaos_`."
        reading.note("start", _described(phase, reading.values["signal_predicted/chi"]), NoteKind.SIGNAL, advice)


def _described(phase: SignalPhase, own_chi: float) -> str:
    """A stack may end long before its variance reaches the fixed point, so `own_chi` can be far from the phase's."""
    if phase.name == "critical":
        effect = f"within {phase.tolerance:.2g} of 1, so gradients keep their size there"
    else:
        change = "shrinks" if phase.name == "ordered" else "grows"
        layers = 1 / abs(math.log10(phase.chi)) if phase.chi else 0.0
        effect = f"so there a gradient's squared norm {change} tenfold every {layers:.3g} layers on its way back"
    explosion = " The variance grows without limit." if phase.variance_explodes and phase.name != "critical" else ""
    is_far = abs(own_chi - phase.chi) > 0.1 * phase.chi
    own = f" Over this network's own layers, the predicted factor averages {own_chi:.3g}." if is_far else ""
    return (
        f"The network starts {phase.name}: at the fixed point of its hidden layers chi is {phase.chi:.3g}, {effect}."
        f"{own}{explosion} The theory holds at initialisation only."
    )
