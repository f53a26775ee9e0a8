"""Each layer's variance, correlation between examples and gradient growth, beside the theory's prediction."""

import math
from collections import Counter

from torch import Tensor

from lightning_bounds.dashboard.notes import Note, NoteKind
from lightning_bounds.dashboard.wording import listed
from lightning_bounds.engine import trainer_access
from lightning_bounds.engine.measurement import Measurement
from lightning_bounds.engine.quantity import Quantity, Reading
from lightning_bounds.errors import CannotMeasureError
from lightning_bounds.gaussian.batch_statistics import TrainingGraph, with_batch_statistics
from lightning_bounds.gaussian.plain_stack import plain_stack
from lightning_bounds.gaussian.prediction import phase_of, predicted_signals
from lightning_bounds.gaussian.signals import Signals, layers_deep, measure_signals
from lightning_bounds.gaussian.verdict import Growth, Theory, verdict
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
    uses_training_modes = True
    works_sharded = True
    in_other_modes = "unaffected"

    def check(self, measurement: Measurement) -> tuple[str, ...]:
        if failure := measurement.graph.needs_whole_batch:
            raise CannotMeasureError(f"The model does not run on a part of its batch. {failure}")
        require_layers(measurement.graph)
        return self.keys if max(layers_deep(measurement.graph).values()) > 1 else self.keys[:-1]

    def measure(self, measurement: Measurement) -> Reading:
        trainer = measurement.trainer
        training = with_batch_statistics(measurement.points_graph, trainer_access.modules_in_training_mode(trainer))
        graph, stored = training.graph, self._stored(measurement)
        devices = {tensor.device for tensor in graph.given().values()}
        # A model that samples in eval mode draws again when it is replayed.
        with untouched(measurement.call.network.root), preserved(devices=devices, seed=0):
            signals = measure_signals(graph, stored)
        reading = Reading(_by_key(graph, signals, ""), notes=_omissions(graph, signals) + _statistics_notes(training))
        if measurement.step == 0 and trainer.state.fn == "fit":
            _describe_start(reading, graph, stored, _growth(graph, signals))
        elif measurement.step == 0:
            text = "The theory describes untrained weights, so it predicts only at the start of `fit`."
            reading.note("prediction", text)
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


def _last_layer(graph: Graph) -> tuple[int, int]:
    """The depth and the index of the deepest layer."""
    return max((depth, index) for index, depth in enumerate(layers_deep(graph).values()))


def _growth(graph: Graph, signals: Signals) -> Growth:
    (depth, last), gradients, variances = _last_layer(graph), signals.log10_gradient, signals.log10_variance
    return Growth(gradients[0] - gradients[last], variances[last] - variances[0], depth - 1)


def _by_key(graph: Graph, signals: Signals, suffix: str) -> dict[str, float]:
    names, growth = _layer_names(graph), _growth(graph, signals)
    headlines = {
        "log10_variance_growth": growth.log10_variance,
        "correlation": signals.correlation[_last_layer(graph)[1]],
        "log10_gradient_growth": growth.log10_gradient,
        "chi": growth.chi,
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


def _statistics_notes(training: TrainingGraph) -> list[Note]:
    """Which statistics the norms used."""
    count = example_count(training.graph.example)
    sentences = {
        f"use the statistics of the {count} measured examples, as training uses a batch's": training.switched,
        "are in eval mode during training, and use their running statistics": training.frozen,
        "use their running statistics, which training may not: they are not torch's own modules, or get one value per "
        "channel": training.unswitched,
    }
    text = " ".join(f"Norms that {what}: {listed(names, 3)}." for what, names in sentences.items() if names)
    return [Note(NoteKind.SCOPE, "batch statistics", text)] if text else []


def _describe_start(reading: Reading, graph: Graph, stored: dict[Node, Tensor], measured: Growth) -> None:
    """Add the prediction, where the theory has one, and the verdict."""
    theory, missing = None, ""
    try:
        stack = plain_stack(graph, stored)
    except CannotMeasureError as obstacle:
        missing = f"No prediction: the theory covers plain stacks of random layers, and {obstacle}."
    else:
        try:
            predicted, limit = predicted_signals(stack), phase_of(stack)
        except CannotMeasureError as error:
            missing = f"No prediction: the theory could not be evaluated. {error}"
        else:
            reading.values.update(_by_key(graph, predicted, "_predicted"))
            theory = None if limit is None else Theory(_growth(graph, predicted), limit, stack.is_padded)
    text, advice = verdict(measured, theory)
    if text or missing:
        reading.note("start", f"{text} {missing}".strip(), NoteKind.SIGNAL, advice)
