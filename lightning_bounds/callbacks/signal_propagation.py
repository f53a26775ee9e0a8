"""Whether signals survive a network's depth, from before the first step onward."""

import math
from collections import Counter
from collections.abc import Callable
from typing import Any, Literal

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn

from lightning_bounds.engine.callback import MeasuringCallback
from lightning_bounds.engine.options import Options
from lightning_bounds.engine.quantity import Moment, Quantity, Reading
from lightning_bounds.engine.run import Run
from lightning_bounds.engine.schedule import Schedule
from lightning_bounds.errors import CannotMeasureError
from lightning_bounds.gaussian.plain_stack import plain_stack
from lightning_bounds.gaussian.prediction import Phase, phase_of, predicted_signals
from lightning_bounds.gaussian.signals import Signals, layers_deep, measure_signals
from lightning_bounds.graph.adjacency import require_layers
from lightning_bounds.graph.capture import Graph
from lightning_bounds.graph.inputs import example_count, host_copy
from lightning_bounds.graph.nodes import ModuleTensor, Node
from lightning_bounds.isolation.model import untouched
from lightning_bounds.isolation.state import preserved
from lightning_bounds.sampling.points import POINTS

MAX_SIGNAL_LAYERS = 1024


class SignalPropagation(Quantity):
    """`kept` stands in for the weights in a measurement that could not be made before the first step."""

    title = "signal propagation"
    keys = ("signal/log10_variance_growth", "signal/correlation", "signal/log10_gradient_growth", "signal/chi")
    uses_training_data = True
    measures_initial_weights = True
    kept: dict[tuple[nn.Module, str], Tensor] | None = None

    def check(self, moment: Moment) -> tuple[str, ...]:
        if moment.ranks.rank:
            return self.keys
        require_layers(moment.graph)
        return self.keys if max(layers_deep(moment.graph).values()) > 1 else self.keys[:-1]

    def measure(self, moment: Moment) -> Reading:
        graph = moment.points_graph
        stored, reading = self._stored(moment), Reading()
        devices = {tensor.device for tensor in graph.given().values()}
        # A model that samples in eval mode draws again when it is replayed.
        with untouched(moment.call.network.root), preserved(devices=devices, seed=0):
            signals = measure_signals(graph, stored)
        reading.values = _by_key(graph, signals, "")
        reading.notes = _gaps(graph, signals)
        if moment.trainer.global_step == 0 or self.kept is not None:
            _add_prediction(reading, graph, stored, starts=moment.trainer.state.fn == "fit")
        return reading

    def _stored(self, moment: Moment) -> dict[Node, Tensor]:
        readers = {node: node.function for node in moment.points_graph.nodes if isinstance(node.function, ModuleTensor)}
        if moment.ranks.is_sharded:
            whole = moment.ranks.weights.whole(list(readers))
        else:
            places = {node: (reader.owner, reader.attribute) for node, reader in readers.items()}
            whole = {node: self.kept[place] for node, place in places.items() if self.kept and place in self.kept}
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


def _gaps(graph: Graph, signals: Signals) -> list[str]:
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
    notes = [
        f"{cause} at {sum(flags)} of {len(names)} layers, first at `{names[flags.index(True)]}`."
        for cause, flags in causes.items()
        if any(flags)
    ]
    if example_count(graph.example) < 2:
        notes.append("Correlations are between the examples of one batch, and the batches hold only one.")
    if len(names) > MAX_SIGNAL_LAYERS:
        notes.append(f"Of {len(names)} layers, at most {MAX_SIGNAL_LAYERS} evenly spaced ones get their own keys.")
    return notes


def _add_prediction(reading: Reading, graph: Graph, stored: dict[Node, Tensor], *, starts: bool) -> None:
    if not starts:
        reading.notes.append("The theory describes untrained weights, so it predicts only at the start of `fit`.")
        return
    try:
        stack = plain_stack(graph, stored)
        predicted, phase = predicted_signals(stack), phase_of(stack)
    except CannotMeasureError as obstacle:
        reading.notes.append(f"No prediction: the theory covers plain stacks of random layers, and {obstacle}.")
        return
    except (ValueError, RuntimeError, OverflowError) as error:
        reading.notes.append(f"No prediction: the theory could not be evaluated. {error}")
        return
    reading.values.update(_by_key(graph, predicted, "_predicted"))
    if phase is not None:
        reading.notes.append(_described(phase, reading.values["signal_predicted/chi"]))


def _described(phase: Phase, own_chi: float) -> str:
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


class SignalPropagationMonitor(MeasuringCallback):
    """Logs each layer's variance, correlation between examples and gradient growth, from before the first step.

    These are measurements on 16 training examples in eval mode, for any model. For a plain dense or convolutional
    stack the infinite-width prediction is logged beside the first of them, and a note says whether the network starts
    ordered, critical or chaotic. The arguments are those of `ClassGapMonitor`.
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
        options = Options(submodule, batch_fn, output_fn, schedule, prefix, on_unsupported, summary, probe_size=POINTS)
        self._signals = SignalPropagation()
        super().__init__(options, [self._signals])

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        super().on_train_batch_start(trainer, pl_module, batch, batch_idx)
        self._pass_on(self._keep_initial_weights)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._pass_on(self._measure_kept_weights)
        super().on_train_batch_end(trainer, pl_module, outputs, batch, batch_idx)

    def _end(self) -> None:
        self._signals.kept = None
        super()._end()

    def _keep_initial_weights(self, run: Run) -> None:
        """Without a sanity check the first step shows the model's call, but a manual one also changes the weights."""
        trainer, module = run.trainer, run.trainer.lightning_module
        if run.is_checked or trainer.global_step > 0:
            return
        if any(hasattr(parameter, "full_tensor") for parameter in module.parameters()):
            advice = "Sharded weights can be measured before the first step only after a sanity check. Turn it on."
            run.writer.tell("initial weights", advice)
        elif not module.automatic_optimization:
            self._signals.kept = {
                (owner, name): host_copy(tensor)
                for owner in module.modules()
                for name, tensor in (*owner.named_parameters(recurse=False), *owner.named_buffers(recurse=False))
                if trainer.is_global_zero and not nn.parameter.is_lazy(tensor)
            }

    def _measure_kept_weights(self, run: Run) -> None:
        if self._signals.kept is None:
            return
        known = len(self._history.records)
        try:
            run.measure_now(False)
        finally:
            self._signals.kept = None
        for record in self._history.records[known:]:
            record["step"] = 0
