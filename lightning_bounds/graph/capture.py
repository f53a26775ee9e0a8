"""A model's captured graph, and how it is made."""

import copy
import heapq
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from lightning_bounds.errors import CannotMeasureError, UnsupportedOperation, UserCodeError, users_code
from lightning_bounds.graph.calls import Call, CallLog
from lightning_bounds.graph.closeness import agree
from lightning_bounds.graph.indices import IndexOutOfRangeError
from lightning_bounds.graph.inputs import Arguments, cloned, example_count, map_leaves, take_examples, tensors_in
from lightning_bounds.graph.masked_means import MaskedMean, find_masked_means
from lightning_bounds.graph.nodes import Evaluation, Kind, ModuleTensor, Node, RunNode, ancestors, evaluate
from lightning_bounds.graph.operators import CASTS, RESHAPES, is_move, may_have_side_effects
from lightning_bounds.graph.replay import Replay
from lightning_bounds.graph.rows import keeps_rows_apart
from lightning_bounds.graph.stand_ins import StandIns
from lightning_bounds.graph.tracer import Tracer
from lightning_bounds.isolation.devices import has_float64
from lightning_bounds.isolation.model import full_precision, untouched

_RECURRENT = ("aten.lstm", "aten.gru", "aten.rnn_tanh", "aten.rnn_relu")
_FINAL_ACTIVATIONS = ("aten.softmax", "aten.log_softmax", "aten.sigmoid", "aten.log_sigmoid_forward")


@dataclass(frozen=True)
class Graph:
    """The operations that lead from a model's inputs to its floating-point outputs, for one input shape.

    `branches` and `escapes` list where Python read values that depend on the input, and `assumptions` what it read of
    the weights. `batch` is what the caller gave, of which `example` may hold only the first example.
    `needs_whole_batch` says why it holds them all, if a single one was asked for. `calls` are the torch functions that
    the model called, or None if some operators ran without one. `stores_values` says that it took values out of torch,
    and was not seen to look at them.
    """

    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    example: Arguments
    order: dict[Node, int]
    branches: tuple[UnsupportedOperation, ...]
    escapes: tuple[UnsupportedOperation, ...]
    assumptions: tuple[tuple[Node, Any], ...]
    calls: list[Call] | None
    batch: Arguments
    needs_whole_batch: str | None = None
    dropped_activation: str | None = None
    stores_values: bool = False
    # By the nodes that are asked for and those that are given.
    _evaluations: dict[tuple[tuple[Node, ...], ...], Evaluation] = field(default_factory=dict, compare=False)

    @cached_property
    def nodes(self) -> list[Node]:
        """Every node that an output needs, in the order in which they ran."""
        return sorted(ancestors(self.outputs), key=self.order.__getitem__)

    @cached_property
    def sources(self) -> list[Node]:
        """Where floating-point values enter: float inputs, then embeddings, then casts of integer inputs.

        The first is the input that Lipschitz bounds and slopes refer to. For a model on tokens, that is the embedding
        even if its padding mask comes as floats.
        """
        floats = [node for node in self.nodes if node.name == "input" and node.is_float]
        embeddings = [n for n in self.nodes if n.name == "aten.embedding" and _reads_discrete_input(n)]
        casts = [n for n in self.nodes if n.name in CASTS and _reads_discrete_input(n) and _only_moves_input(n.args[0])]
        if floats and embeddings and self.masks.issuperset(floats) and self.are_binary(self.masks):
            return embeddings + floats + casts
        return floats + embeddings + casts

    @cached_property
    def masked_means(self) -> dict[Node, MaskedMean]:
        return find_masked_means(self.nodes)

    @cached_property
    def masks(self) -> frozenset[Node]:
        """The integer and floating-point inputs that a mean uses as padding masks."""
        return frozenset().union(*(mean.masks for mean in self.masked_means.values()))

    def are_binary(self, inputs: frozenset[Node]) -> bool:
        """Whether these inputs hold only 0 and 1, in all of `batch`."""
        return all(bool(((x == 0) | (x == 1)).all()) for node, x in self.given(self.batch).items() if node in inputs)

    @cached_property
    def stored(self) -> dict[str, Node]:
        """The parameters and buffers that the outputs depend on, by dotted name."""
        return {node.function.path: node for node in self.nodes if isinstance(node.function, ModuleTensor)}

    @property
    def device(self) -> torch.device:
        """Where the model computes: the device of its largest weight or input."""
        tensors = [*(node.function() for node in self._largest_stored), *tensors_in(self.example)]
        return max(tensors, key=Tensor.numel).device

    @cached_property
    def _largest_stored(self) -> list[Node]:
        return heapq.nlargest(1, self.stored.values(), key=lambda node: node.shape.numel())

    @cached_property
    def has_recurrence(self) -> bool:
        return any(node.name in _RECURRENT for node in self.nodes)

    @cached_property
    def depends_on_values(self) -> bool:
        """Whether other values of the inputs, the weights or a literal tensor might have given another graph."""
        has_literals = any(node.name in ("literal", "overlay") for node in self.nodes)
        return bool(has_literals or self.branches or self.escapes or self.assumptions or self.stores_values)

    @cached_property
    def keeps_rows_apart(self) -> bool:
        return keeps_rows_apart(self.order)

    @cached_property
    def may_have_side_effects(self) -> bool:
        """Whether a replay might draw random numbers, or run the user's code in a custom operator."""
        return any(map(may_have_side_effects, self.nodes))

    def exchange_batch(self, batch: Arguments) -> None:
        """Let go of `batch` for a later one with the same kind of examples."""
        vars(self)["batch"] = map_leaves(Tensor.detach, batch)

    def on(self, inputs: Arguments) -> "Graph":
        """The same graph for other inputs of the same shapes."""
        other = copy.copy(self)  # Unlike `replace`, this keeps what is cached.
        vars(other).update(example=inputs, batch=inputs)
        return other

    def given(self, inputs: Arguments | None = None) -> dict[Node, Any]:
        return dict(zip(self.inputs, tensors_in(inputs or self.example), strict=True))

    def assumptions_hold(self) -> bool:
        """Whether the weights that the model read as Python numbers still have the values it read."""
        with torch.no_grad():
            pairs = zip(evaluate([node for node, _ in self.assumptions]), self.assumptions, strict=True)
            return all(agree(torch.as_tensor(now), torch.as_tensor(then), 0.0) for now, (_, then) in pairs)

    def without_final_activation(self) -> "Graph":
        """The graph up to the logits, if its only output is a softmax, log-softmax or sigmoid of them."""
        node = self.outputs[0]
        while node.operands and (node.name in {*RESHAPES, *CASTS, "getitem", "aten.log"} or _takes_all(node)):
            node = node.operands[0]
        if len(self.outputs) > 1 or node.name not in _FINAL_ACTIVATIONS:
            return self
        name = node.name.removeprefix("aten.").removesuffix("_forward")
        return replace(self, outputs=(node.args[0],), dropped_activation=name)

    def run(self, given: dict[Node, Any], outputs: Sequence[Node] | None = None, run: RunNode = Node.run) -> list[Any]:
        """`evaluate`, which works out its order only once."""
        if (ends := (tuple(outputs or self.outputs), tuple(given))) not in self._evaluations:
            self._evaluations[ends] = Evaluation(*ends)
        return self._evaluations[ends].run(given, run)

    def run_as(
        self,
        dtype: torch.dtype,
        given: dict[Node, Any],
        outputs: Sequence[Node] | None = None,
        replaced: Mapping[Node, Tensor] | None = None,
    ) -> list[Tensor]:
        """Replay with the weights as they are stored or `replaced`, but all that depends on the input in `dtype`.

        A device without float64 leaves that type to the host, where the results then are.
        """
        replay = Replay(dtype, dtype == torch.float64 and not has_float64(self.device), replaced or {})
        with full_precision():
            return [replay.cast(value) for value in self.run(given, outputs, replay.run)]


def _takes_all(node: Node) -> bool:
    """Whether the node is an index that keeps every entry, as `[:, 0]` does on a single column."""
    return node.name in ("aten.select", "aten.slice") and node.shape.numel() == node.operands[0].shape.numel()


def _reads_discrete_input(node: Node) -> bool:
    return node.is_float and max(operand.kind for operand in node.operands) is Kind.DISCRETE


def _only_moves_input(node: Node) -> bool:
    """Whether an integer tensor is no larger than the inputs that it was made from, or than 1."""
    return node.dtype == torch.bool or all(n.name == "input" or is_move(n) for n in ancestors([node]))


def _outline(graph: Graph) -> list[tuple[str, torch.Size]]:
    return [(node.name, node.shape) for node in graph.nodes]


def _floats_in(result: Any) -> list[Tensor]:
    return [tensor for tensor in tensors_in(result) if tensor.is_floating_point()]


class Network:
    """A function to measure, and the module that owns its weights. For a plain model they are the same."""

    def __init__(self, root: nn.Module, function: Callable[..., Any] | None = None) -> None:
        if not isinstance(root, nn.Module):
            raise TypeError(f"`model` must be a torch.nn.Module, got {type(root).__name__}.")
        self.root = root
        self.function = root if function is None else function

    def arguments(self, inputs: Any) -> Arguments:
        """Keyword inputs in the order of the model's signature, which decides what the first input is."""
        given = Arguments.of(inputs)
        if len(given.kwargs) < 2 or self.function is not self.root or isinstance(self.root, torch.jit.ScriptModule):
            return given
        declared = [name for name in inspect.signature(self.root.forward).parameters if name in given.kwargs]
        return Arguments(given.args, {**dict.fromkeys(declared), **given.kwargs})

    @contextmanager
    def isolated(self) -> Iterator[None]:
        """Eval mode and full precision. Whatever the model changes meanwhile is undone."""
        with untouched(self.root), full_precision():
            yield

    def run(self, inputs: Arguments, log: CallLog) -> list[Tensor]:
        """The floating-point outputs. `log` sees the torch functions that are called. Use it within `isolated()`."""
        log.enter(tensors_in(scratch := cloned(inputs)))
        with log:
            result = self._call(scratch)
        log.leave(outputs := _floats_in(result))
        return [tensor.clone() for tensor in outputs]

    def outputs(self, inputs: Arguments) -> list[Tensor]:
        """The floating-point outputs of one isolated run."""
        with self.isolated():
            return self.run(inputs, CallLog())

    def _call(self, inputs: Arguments) -> Any:
        with users_code(f"On inputs of shapes {[tuple(tensor.shape) for tensor in tensors_in(inputs)]}, the model"):
            return inputs.passed_to(self.function)

    def trace(self, inputs: Arguments) -> Graph:
        """The graph of one call on exactly these inputs."""
        if any(nn.parameter.is_lazy(parameter) for parameter in self.root.parameters()):
            raise CannotMeasureError("The model has uninitialised lazy parameters. Run one batch through it first.")
        try:
            with self.isolated():
                return self._record(inputs)
        except IndexOutOfRangeError:
            raise
        except UserCodeError as error:
            self.outputs(inputs)  # Raises if the model also fails without the tracer.
            raise RuntimeError("The model runs, but recording its operations failed.") from error.__cause__

    def _record(self, inputs: Arguments, stand_ins: StandIns | None = None) -> Graph:
        example, scratch, tracer = cloned(inputs), cloned(inputs), Tracer(self.root, stand_ins)
        placeholders = tuple(map(tracer.add_input, tensors_in(scratch)))
        with tracer.recording():
            result = self._call(scratch)
        outputs = tuple(map(tracer.node_of, _floats_in(result)))
        if not outputs:
            raise CannotMeasureError(
                f"The model returned no floating-point tensor, but {type(result).__name__}. Measure the part of it "
                "that gives the logits."
            )
        notes = tuple(tracer.branches), tuple(tracer.escapes), tuple(tracer.assumptions)
        return Graph(placeholders, outputs, example, tracer.order, *notes, tracer.calls, example)

    def capture(self, example_input: Any) -> Graph:
        """The graph for one example of the batch `example_input`, or for all of it if the model cannot take one."""
        batch = self.arguments(example_input)
        if example_count(batch) == 0:
            raise ValueError(
                "`example_input` must be a batch of at least one example: a tensor, or a tuple or dict of tensors. "
                f"Got {type(example_input).__name__} without any."
            )
        graph = replace(self._smallest_trace(batch), batch=map_leaves(Tensor.detach, batch))
        if (graph.branches or graph.escapes) and self._only_stores_what_it_reads(graph):
            return replace(graph, branches=(), escapes=(), stores_values=True)
        return graph

    def _smallest_trace(self, batch: Arguments) -> Graph:
        failures = []
        # `squeeze()` drops the batch dimension of a single example, so many models need the example twice.
        for rows in ([0], [0, 0]):
            try:
                return self.trace(take_examples(batch, rows))
            except UserCodeError as error:
                failures.append(str(error))
        try:
            return replace(self.trace(batch), needs_whole_batch=failures[0])
        except UserCodeError as error:
            advice = "Shape, dtype and device must be those that the model takes."
            raise UserCodeError(f"{error}. {advice}") from error.__cause__

    def _only_stores_what_it_reads(self, graph: Graph) -> bool:
        """Whether the model runs alike without looking at what it takes out of torch, then or in its next call."""
        stand_ins = StandIns()

        def runs_alike() -> bool:
            trial = self._record(graph.example, stand_ins)
            return not (stand_ins.were_read or trial.branches or trial.escapes) and _outline(trial) == _outline(graph)

        try:
            with self.isolated():
                return runs_alike() and runs_alike()
        except UserCodeError:  # Code outside Python does not accept a stand-in.
            return False
        finally:
            stand_ins.withdraw()
