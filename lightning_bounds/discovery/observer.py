"""Records one of the user's steps, without changing it, as a graph of operations from the batch to the loss."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torchmetrics import Metric, MetricCollection

from lightning_bounds import torch_access
from lightning_bounds.discovery.attributes import Attribute, held_tensors, tensor_in
from lightning_bounds.discovery.criteria import Candidate, Criterion, CriterionCall, loss_call, metric_call
from lightning_bounds.discovery.numbers import BatchNumbers
from lightning_bounds.discovery.recording import Evaluating, RecordedCall, Recording, hooked
from lightning_bounds.errors import users_code
from lightning_bounds.graph.closeness import agree
from lightning_bounds.graph.inputs import (
    Arguments,
    Place,
    cloned,
    example_count,
    map_leaves,
    placed_tensors,
    settings_in,
    tensor_at,
    tensors_in,
)
from lightning_bounds.graph.nodes import Kind, Node, ancestors, module_paths, stored_tensors, unbound
from lightning_bounds.isolation.patches import replaced
from lightning_bounds.isolation.state import ATOMS

_DECISIONS = {"argmax", "max", "gt", "ge", "__gt__", "__ge__", "round"}
_READS_SIZES = {"size", "__len__", "numel"}
_TAKES_SIZES = {"zeros", "ones", "full", "arange", "new_zeros", "new_ones", "view", "reshape", "expand", "repeat"}
_READS_VALUES = {"item", "__float__", "__int__", "__index__", "tolist", "numpy", "__array__"}
_IN_PLACE_OPERATORS = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__iand__", "__ior__"}
CONVERSIONS = {
    *("pick", "view", "reshape", "view_as", "flatten", "squeeze", "unsqueeze", "contiguous", "clone", "detach"),
    *("to", "type", "type_as", "float", "double", "long", "int", "cpu", "__get__"),
}


@dataclass(frozen=True)
class ModuleCall:
    module: nn.Module

    def __call__(self, arguments: Arguments) -> Any:
        return arguments.passed_to(self.module)


def _on_a_copy(function: Callable[..., Any], target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    target = target.clone()
    function(target, *args, **kwargs)
    return target


def _reshape_each_example(tensor: Tensor, sizes: tuple[int, ...]) -> Tensor:
    return tensor.reshape(len(tensor), *sizes)


def _are_resampled(scores: Node, targets: Node) -> bool:
    """Whether both are rows drawn by one index that has nothing to do with the batch, as in a bootstrap."""
    index = scores.kwargs.get("index")
    is_shared = scores.name == targets.name == "index_select" and scores.kwargs == targets.kwargs
    return is_shared and scores.kwargs.get("dim") == 0 and isinstance(index, Node) and index.kind is Kind.CONSTANT


def _has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


class StepObserver(TorchFunctionMode):
    """Records a step: one node for each outermost module call, and for each torch function outside the modules."""

    def __init__(self, root: nn.Module, batch: Any, part: nn.Module | None = None) -> None:
        super().__init__()
        self.root = root
        self.original_batch = cloned(batch)
        self.batch = Node(unbound, name="batch", kind=Kind.VARIABLE)
        self.size = Node(example_count, (self.batch,), name="size")
        self.size.kind = Kind.CONSTANT  # `torch.zeros(len(x), 8)` is no input.
        self.recording = Recording(self.original_batch)
        self.candidates: list[Candidate] = []
        self.values: dict[Node, Tensor] = {}
        # By a tensor's id, the node that made it, whatever was done to it in place later.
        self.first_nodes: dict[int, Node] = {}
        self.weighted: set[Node] = set()
        self.after_python_read: set[Node] = set()
        self.after_size_read: set[Node] = set()
        self.module_calls: dict[Node, RecordedCall] = {}
        # The calls whose insides were recorded afterwards, and the nodes that those insides replaced.
        self.opened: set[Node] = set()
        self.superseded: set[Node] = set()
        self.numbers = BatchNumbers(self.batch, batch)
        # The attributes that the step gave other tensors, with their values before and after it.
        self.reassigned: dict[Attribute, tuple[Any, Any]] = {}
        self.in_metrics: set[Node] = set()  # What `log`, or a torchmetrics object's `update`, computes.
        self.declared_losses: list[Tensor] = []  # The numbers that the step returned, or logged as a loss.
        self.last_output: Node | None = None
        self.is_part_called = False
        self.part_arguments: Arguments | None = None
        self._error: Exception | None = None
        self._part = part
        self._live_dropouts: set[Node] = set()
        self._paths = module_paths(root)
        self._held = held_tensors(self._paths)
        self._stored: dict[int, Callable[[], Tensor]] = {
            id(tensor): partial(tensor_in, attribute, *place)
            for attribute, value in self._held.items()
            for place, tensor in placed_tensors(value)
        }
        self._stored |= {id(t): reader for m, path in self._paths.items() for t, reader in stored_tensors(m, path)}
        # Hooks inside a compiled module would only make it compile again.
        wrappers = [module for module in self._paths if hasattr(module, torch_access.COMPILED_MODULE)]
        self._compiled = {inner for wrapper in wrappers for inner in wrapper.modules() if inner is not wrapper}
        self._kept_alive: list[Arguments] = []  # Tensors are known by their ids.
        self._nodes: dict[int, Node] = {}
        self._running_call: Node | None = None
        self._criteria_inside: list[CriterionCall] = []
        self._python_read_values = self._python_read_sizes = False
        parts = batch.values() if isinstance(batch, Mapping) else batch if isinstance(batch, list | tuple) else ()
        self._without_tensors = [part for part in parts if type(part) not in ATOMS and not tensors_in(part)]
        self._paused = False
        self._batch_tensors = self._track(self.batch, batch)

    @contextmanager
    def observing(self) -> Iterator[None]:
        with self._recording_calls(), ExitStack() as stack:
            if self._part is not None and self._part is not self.root and self._part not in self._compiled:
                # A step may call `part.forward(x)`, which no hook sees.
                stack.enter_context(
                    hooked(self._part, [self._part], partial(self._unobserved, self._note_part), lambda *_: None)
                )
            if callable(log := getattr(self.root, "log", None)):
                stack.enter_context(replaced(self.root, "log", partial(self._log, log)))
            yield
        self._unobserved(self._note_reassigned)

    def _log(self, log: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        given = dict(zip(("name", "value"), args, strict=False)) | kwargs
        if not torch.compiler.is_compiling() and "loss" in str(given.get("name")).lower():
            self.note_loss(given.get("value"))
        self._keep_statistics(log, args, kwargs)

    def _keep_statistics(self, function: Callable[..., None], args: Any, kwargs: Any) -> None:
        earlier = len(self.values)
        function(*args, **kwargs)
        if not torch.compiler.is_compiling():
            self.in_metrics.update(list(self.values)[earlier:])

    def note_loss(self, value: Any) -> None:
        """Take in what the step returns or logs as its loss."""

        def note(loss: Any) -> None:
            if isinstance(loss, float) or (isinstance(loss, Tensor) and loss.numel() == 1):
                with torch_access.unobserved():  # Another monitor's observer would take the copy for the step's loss.
                    self.declared_losses.append(torch.as_tensor(loss).detach().reshape(()).clone())

        self._unobserved(note, value.get("loss", value.get("val_loss")) if isinstance(value, Mapping) else value)

    @contextmanager
    def _recording_calls(self, opened: nn.Module | None = None) -> Iterator[None]:
        metrics = [module for module in self._paths if isinstance(module, Metric)]
        modules = [m for m in self._paths if not isinstance(m, Metric | MetricCollection) and m not in self._compiled]
        modules = [module for module in modules if module is not opened]
        with ExitStack() as stack:
            before, after = partial(self._unobserved, self._before), partial(self._unobserved, self._after)
            stack.enter_context(hooked(self.root, modules, before, after))
            for metric in metrics:
                stack.enter_context(replaced(metric, "update", partial(self._update, metric, metric.update)))
            stack.enter_context(self)
            yield

    def _note_part(self, _: nn.Module, arguments: Arguments) -> None:
        self.part_arguments = self.part_arguments or cloned(arguments)

    def _note_reassigned(self) -> None:
        for attribute, value in held_tensors(self._paths).items():
            before = self._held.get(attribute)
            if list(map(id, tensors_in(before))) != list(map(id, tensors_in(value))):
                self.reassigned[attribute] = before, value

    @property
    def current_nodes(self) -> list[Node]:
        """The tensors of the step, in their order, with the insides of opened modules in place of their calls."""
        return [node for node in self.values if node not in self.superseded]

    @property
    def scores_have_live_dropout(self) -> bool:
        """Whether the step's own code dropped values at random between the weights and the scores."""
        ends = [candidate.scores for candidate in self.candidates] or filter(None, [self.last_output])
        return not self.weighted.isdisjoint(self._live_dropouts.intersection(ancestors(ends)))

    def value_of(self, node: Node) -> Any:
        """The tensor or number that `node` stood for in the observed step."""
        if node is self.size:
            return example_count(self.original_batch)
        return self.values[node] if node in self.values else self.numbers.values[node]

    def runs_weighted_module(self, node: Node) -> bool:
        return isinstance(node.function, ModuleCall) and _has_weights(node.function.module)

    def applies_weights(self, node: Node) -> bool:
        """Whether `node` is the result of a module with weights, or of an operation on a weight."""
        if self.runs_weighted_module(node.operands[0] if node.name == "pick" else node):
            return True
        return any(operand.kind is Kind.CONSTANT and operand in self.weighted for operand in node.operands)

    def record_inside(self, call: Node, evaluating: Evaluating) -> dict[Place, Node]:
        """Run a recorded module call again and record its operations. Gives the nodes of its outputs, by place."""
        recorded, outer_output = self.module_calls[call], self.last_output
        try:
            with evaluating():
                self._kept_alive.append(arguments := cloned(recorded.arguments))
                self._nodes |= {id(tensor): tensor_at(call.args[0], *at) for at, tensor in placed_tensors(arguments)}
                with self._recording_calls(recorded.module), users_code(f"`{call.name}`"):
                    output = arguments.passed_to(recorded.module)
        finally:
            self.last_output = outer_output or self.last_output
        self.raise_own_error()
        return {place: self._node_of(tensor) for place, tensor in placed_tensors(output)}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if args and not torch.compiler.is_compiling():
            self._unobserved(self._keep_before_write, getattr(func, "__name__", ""), args[0])
        result = func(*args, **kwargs)
        if not torch.compiler.is_compiling():
            self._unobserved(self._record, func, args, kwargs, result)
        return result

    def _keep_before_write(self, name: str, target: Any) -> None:
        """An in-place operation makes a new node, and the old one has to keep its old value."""
        is_in_place = name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))
        if self.recording.depth or not is_in_place or (node := self._nodes.get(id(target))) is None:
            return
        if node.kind is Kind.VARIABLE or not (node.name == "stored" or node in self.weighted):  # Not an optimizer's.
            self.values[node] = cloned(target)

    def _unobserved(self, note: Callable[..., None], *args: Any) -> None:
        """Run the observer's own code unrecorded. An error in it must not break the step, so it is raised later."""
        if self._paused or self._error is not None:
            return
        self._paused = True
        try:
            note(*args)
        except Exception as error:  # `raise_own_error` raises it after the step.
            self._error = error
        finally:
            self._paused = False

    def raise_own_error(self) -> None:
        if self._error is not None:
            raise self._error

    def _update(self, metric: Metric, update: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if not torch.compiler.is_compiling():
            self._unobserved(lambda: self._note_criterion(metric_call(metric, args, kwargs)))
        self._keep_statistics(update, args, kwargs)

    def _before(self, module: nn.Module, arguments: Arguments) -> None:
        if module is self._part:
            self.is_part_called = True
            self._note_part(module, arguments)
        self.recording.before(module, arguments)
        if self.recording.depth == 1:
            name = self._paths[module] or "forward"
            given = map_leaves(self._node_of, self.numbers.in_module_call(arguments))
            self._running_call = Node(ModuleCall(module), (given,), name=name)
            self.module_calls[self._running_call] = self.recording.calls[-1]
            self._note_python_values(self._running_call, (*arguments.args, *arguments.kwargs.values()))

    def _after(self, module: nn.Module, output: Any) -> None:
        self.recording.after(module, output)
        if self.recording.depth or (call := self._running_call) is None:
            return
        has_weights = _has_weights(module)
        if has_weights or module is self.root or not _has_weights(self.root):
            self.weighted.add(call)
        outputs = self._track(call, output)
        if any(self.values[node].is_floating_point() and self.values[node].ndim for node in outputs):
            self.last_output = call if has_weights or not self.weighted - {call} else self.last_output
        inside, self._criteria_inside = self._criteria_inside, []
        for criterion in inside:
            self._add_candidate(criterion, [*call.operands, *outputs])

    def _record(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        self._note_criterion(loss_call(func, args, kwargs, result))
        if self.recording.depth:
            return
        name = getattr(func, "__name__", "")
        if name in ("eq", "__eq__", "ne", "__ne__") and len(tensors := tensors_in(args)) == 2:
            for scores, targets in (tensors, tensors[::-1]):
                comparison = CriterionCall(Criterion.COMPARISON, "comparison with the targets", scores, targets)
                self._note_criterion(comparison)
        if args and id(args[0]) in self._nodes and self._nodes[id(args[0])].kind is Kind.VARIABLE:
            self._note_read(name, args[0], result)
        if name == "__setitem__":
            result = args[0]
        if not tensors_in(result):
            return
        node = Node(*self._repeatable(func, name, args, kwargs, result), name=name)
        if "dropout" in name and kwargs.get("training") and kwargs.get("p"):
            self._live_dropouts.add(node)
        if name not in CONVERSIONS:
            self._note_python_values(node, (*args, *kwargs.values()))
        if name in ("__getitem__", "index_select") and self._picks_frozen_rows(name, node):
            self.after_python_read.add(node)
        self._track(node, result)

    def _note_read(self, name: str, tensor: Tensor, result: Any) -> None:
        """Note it if the step turned the values or sizes of a tensor that depends on the batch into Python numbers."""
        node = self._nodes[id(tensor)]
        if name in _READS_VALUES and tensor.is_floating_point():
            self._python_read_values = True
        if (
            name in _READS_VALUES
            and node not in self.weighted
            and (isinstance(result, int) or not tensor.is_floating_point())
        ):
            self.numbers.note_values(node, tensor)
        if name in _READS_SIZES or isinstance(result, torch.Size):
            self._python_read_sizes = True
            # Labels must not depend on the model, so the batch's own sizes stand in for those of its output.
            for item in self._batch_tensors if node in self.weighted else [node]:
                self.numbers.note_sizes(item, self.values[item])

    def _picks_frozen_rows(self, name: str, node: Node) -> bool:
        """Whether `node` picks rows by a list, array or new tensor that the step may have made from its batch."""
        index = node.args[-1] if name == "index_select" else node.args[1]
        index = node.kwargs.get("index", index[0] if isinstance(index, tuple) and index else index)
        if isinstance(index, Node) and index.kind is Kind.CONSTANT:
            sources = ancestors([index], given=[self.size])
            if any(source.function in self._stored.values() for source in sources if source.name == "stored"):
                return False
            follows_size = any(self.size in source.operands for source in sources)
            return self.numbers.has_values or (self._python_read_sizes and not follows_size)
        return isinstance(index, list | np.ndarray) and (self.numbers.has_values or self._python_read_sizes)

    def _note_python_values(self, node: Node, arguments: tuple[Any, ...]) -> None:
        """Python values are recorded as they stand, which is wrong for other batches if they came from this one."""
        settings = settings_in((node.args, node.kwargs))
        takes_batch_part = any(argument is part for argument in arguments for part in self._without_tensors)
        if takes_batch_part or (
            self._python_read_values and any(isinstance(value, float | list) for value in settings)
        ):
            self.after_python_read.add(node)
        if self._python_read_sizes and settings:
            self.after_size_read.add(node)

    def _repeatable(self, func: Any, name: str, args: Any, kwargs: Any, result: Any) -> tuple[Any, Any, Any]:
        """The call in a form that changes no argument, takes any batch size, and has dropout off."""
        sizes = tuple(args[1]) if len(args) == 2 and isinstance(args[1], tuple | list) else args[1:]
        if name in ("view", "reshape") and args[0].ndim and sizes[:1] == (len(args[0]),):
            func, args = _reshape_each_example, (args[0], sizes[1:])
        elif name in _TAKES_SIZES and self._python_read_sizes:
            count = example_count(self.original_batch)
            args = [tuple(argument) if isinstance(argument, torch.Size) else argument for argument in args]
            if name == "arange":
                func, args, kwargs = self.numbers.in_function_call(func, name, args, kwargs)
            args = map_leaves(lambda size: self.size if size == count else size, args, int)
        elif "dropout" in name and "training" in kwargs:
            kwargs = {**kwargs, "training": False}
        elif name in ("to", "type_as") and result.device != torch.device("cpu") == args[0].device:
            func, args, kwargs = Tensor.to, (args[0], result.device, result.dtype), {}
        elif args and result is args[0] and name not in CONVERSIONS:
            func = partial(_on_a_copy, func)
        func, args, kwargs = self.numbers.in_function_call(func, name, args, kwargs)
        return func, *map_leaves(self._node_of, (tuple(args), kwargs))

    def _node_of(self, tensor: Tensor) -> Node:
        if id(tensor) not in self._nodes:
            reader = self._stored.get(id(tensor))
            node = Node(reader or (lambda: tensor), name="stored")
            if isinstance(tensor, nn.Parameter):
                self.weighted.add(node)
            self._track(node, tensor)
        return self._nodes[id(tensor)]

    def _track(self, node: Node, result: Any) -> list[Node]:
        if not self.weighted.isdisjoint(node.operands):
            self.weighted.add(node)
        tracked = []
        for place, tensor in placed_tensors(result):
            picked = Node(tensor_at, (node, *place), name="pick") if place else node
            if node in self.weighted:
                self.weighted.add(picked)
            self._nodes[id(tensor)], self.values[picked] = picked, tensor
            self.first_nodes.setdefault(id(tensor), picked)
            tracked.append(picked)
        return tracked

    def _note_criterion(self, criterion: CriterionCall | None) -> None:
        if criterion is None:
            return
        if self.recording.depth and not {id(criterion.scores), id(criterion.targets)} <= self._nodes.keys():
            self._criteria_inside.append(criterion)
        else:
            self._add_candidate(criterion, [])

    def _add_candidate(self, criterion: CriterionCall, nearby: list[Node]) -> None:
        """Keep the call if its scores come from the model. Inside a module, its tensors are matched by value."""
        scores, targets = self._find(criterion.scores, nearby), self._find(criterion.targets, nearby)
        if criterion.kind is Criterion.METRIC and scores and targets and _are_resampled(scores, targets):
            scores, targets = scores.operands[0], targets.operands[0]
        given, decisions = scores, None
        if scores is not None and criterion.kind in (Criterion.METRIC, Criterion.COMPARISON):
            decided_from = self._before_decision(scores)
            decisions = None if decided_from is None else self.values[scores]
            scores = decided_from if decided_from or criterion.kind is Criterion.COMPARISON else scores
        if scores is None or scores not in self.weighted or not self.values[scores].is_floating_point():
            return
        target_values = criterion.targets if targets is None else self.values[targets]
        criterion = dataclasses.replace(criterion, scores=cloned(self.values[scores]), targets=cloned(target_values))
        predictions = None if decisions is None else given
        self.candidates.append(Candidate(criterion, scores, targets, predictions, cloned(decisions)))

    def _find(self, tensor: Tensor, nearby: list[Node]) -> Node | None:
        if id(tensor) in self._nodes:
            return self._nodes[id(tensor)]
        return next((node for node in nearby if agree(self.values[node].flatten(), tensor.flatten(), 0.0)), None)

    def _before_decision(self, node: Node) -> Node | None:
        """The scores that an argmax or a threshold turned into these predicted classes."""
        while node.name in CONVERSIONS and node.operands:
            node = node.operands[0]
        return node.operands[0] if node.name in _DECISIONS else None
