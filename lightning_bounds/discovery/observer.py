"""Records one of the user's steps, without changing it, as a graph of operations from the batch to the loss."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torchmetrics import Metric, MetricCollection

from lightning_bounds import torch_access
from lightning_bounds.discovery.criteria import Candidate, Criterion, CriterionCall, loss_call, metric_call
from lightning_bounds.discovery.recording import Recording, hooked, replaced
from lightning_bounds.graph.closeness import agree
from lightning_bounds.graph.inputs import (
    Arguments,
    cloned,
    example_count,
    map_leaves,
    placed_tensors,
    settings_in,
    tensor_at,
    tensors_in,
)
from lightning_bounds.graph.nodes import Kind, Node, module_paths, stored_tensors, unbound
from lightning_bounds.isolation.state import ATOMS

_DECISIONS = {"argmax", "max", "gt", "ge", "__gt__", "__ge__", "round"}
_READS_SIZES = {"size", "__len__", "numel"}
_TAKES_SIZES = {"zeros", "ones", "full", "arange", "new_zeros", "new_ones", "view", "reshape", "expand", "repeat"}
_READS_VALUES = {"item", "__float__", "__int__", "tolist", "numpy", "__array__"}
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


class StepObserver(TorchFunctionMode):
    """Records a step: one node for each outermost module call, and for each torch function outside the modules."""

    def __init__(self, root: nn.Module, batch: Any, part: nn.Module | None = None) -> None:
        super().__init__()
        self.root = root
        self.original_batch = cloned(batch)
        self.batch = Node(unbound, name="batch", kind=Kind.VARIABLE)
        self.size = Node(example_count, (self.batch,), name="size")
        self.size.kind = Kind.CONSTANT  # `torch.zeros(len(x), 8)` is no input.
        self.recording = Recording()
        self.candidates: list[Candidate] = []
        self.values: dict[Node, Tensor] = {}
        self.weighted: set[Node] = set()
        self.after_python_read: set[Node] = set()
        self.after_size_read: set[Node] = set()
        self.last_output: Node | None = None
        self.part_arguments: Arguments | None = None
        self._error: Exception | None = None
        self._part = part
        self._paths = module_paths(root)
        self._stored = {id(t): reader for m, path in self._paths.items() for t, reader in stored_tensors(m, path)}
        self._nodes: dict[int, Node] = {}
        self._open_call: Node | None = None
        self._criteria_inside: list[CriterionCall] = []
        self._python_read_values = self._python_read_sizes = False
        parts = batch.values() if isinstance(batch, Mapping) else batch if isinstance(batch, list | tuple) else ()
        self._without_tensors = [part for part in parts if type(part) not in ATOMS and not tensors_in(part)]
        self._paused = False
        self._track(self.batch, batch)

    @contextmanager
    def observing(self) -> Iterator[None]:
        metrics = [module for module in self._paths if isinstance(module, Metric)]
        # Hooks inside a compiled module would only make it compile again.
        wrappers = [module for module in self._paths if hasattr(module, torch_access.COMPILED_MODULE)]
        compiled = {inner for wrapper in wrappers for inner in wrapper.modules() if inner is not wrapper}
        modules = [m for m in self._paths if not isinstance(m, Metric | MetricCollection) and m not in compiled]
        with ExitStack() as stack:
            before, after = partial(self._unobserved, self._before), partial(self._unobserved, self._after)
            stack.enter_context(hooked(self.root, modules, before, after))
            for metric in metrics:
                stack.enter_context(replaced(metric, "update", partial(self._update, metric, metric.update)))
            stack.enter_context(self)
            yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if not torch.compiler.is_compiling():
            self._unobserved(self._record, func, args, kwargs, result)
        return result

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
        update(*args, **kwargs)

    def _before(self, module: nn.Module, arguments: Arguments) -> None:
        if module is self._part and self.part_arguments is None:
            self.part_arguments = cloned(arguments)
        self.recording.before(module, arguments)
        if self.recording.depth == 1:
            name = self._paths[module] or "forward"
            self._open_call = Node(ModuleCall(module), (map_leaves(self._node_of, arguments),), name=name)
            self._note_python_values(self._open_call, (*arguments.args, *arguments.kwargs.values()))

    def _after(self, module: nn.Module, output: Any) -> None:
        self.recording.after(module, output)
        if self.recording.depth or (call := self._open_call) is None:
            return
        has_weights = next(module.parameters(), None) is not None
        if has_weights or module is self.root or next(self.root.parameters(), None) is None:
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
        if name in ("eq", "__eq__") and len(tensors := tensors_in(args)) == 2:
            for scores, targets in (tensors, tensors[::-1]):
                comparison = CriterionCall(Criterion.COMPARISON, "comparison with the targets", scores, targets)
                self._note_criterion(comparison)
        is_from_batch = bool(args) and id(args[0]) in self._nodes and self._nodes[id(args[0])].kind is Kind.VARIABLE
        if is_from_batch:
            self._python_read_values |= name in _READS_VALUES and args[0].is_floating_point()
            self._python_read_sizes |= name in _READS_SIZES or isinstance(result, torch.Size)
        if name == "__setitem__":
            result = args[0]
        if not tensors_in(result):
            return
        node = Node(*self._repeatable(func, name, args, kwargs, result), name=name)
        if name not in CONVERSIONS:
            self._note_python_values(node, (*args, *kwargs.values()))
        self._track(node, result)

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
            args = map_leaves(lambda size: self.size if size == count else size, args, int)
        elif "dropout" in name and "training" in kwargs:
            kwargs = {**kwargs, "training": False}
        elif name in ("to", "type_as") and result.device != torch.device("cpu") == args[0].device:
            func, args, kwargs = Tensor.to, (args[0], result.device, result.dtype), {}
        elif args and result is args[0] and name not in CONVERSIONS:
            func = partial(_on_a_copy, func)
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
        scores, decisions = self._find(criterion.scores, nearby), None
        if scores is not None and criterion.kind in (Criterion.METRIC, Criterion.COMPARISON):
            decided_from = self._before_decision(scores)
            decisions = None if decided_from is None else criterion.scores
            scores = decided_from if decided_from or criterion.kind is Criterion.COMPARISON else scores
        if scores is None or scores not in self.weighted or not self.values[scores].is_floating_point():
            return
        targets = self._find(criterion.targets, nearby)
        target_values = criterion.targets if targets is None else self.values[targets]
        criterion = dataclasses.replace(criterion, scores=cloned(self.values[scores]), targets=cloned(target_values))
        self.candidates.append(Candidate(criterion, scores, targets, cloned(decisions)))

    def _find(self, tensor: Tensor, nearby: list[Node]) -> Node | None:
        if id(tensor) in self._nodes:
            return self._nodes[id(tensor)]
        return next((node for node in nearby if agree(self.values[node].flatten(), tensor.flatten(), 0.0)), None)

    def _before_decision(self, node: Node) -> Node | None:
        """The scores that an argmax or a threshold turned into these predicted classes."""
        while node.name in CONVERSIONS and node.operands:
            node = node.operands[0]
        return node.operands[0] if node.name in _DECISIONS else None
