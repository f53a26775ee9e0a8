"""Records the ATen operators of one real forward pass as a graph without side effects.

In-place operators become copies, writes through views become explicit overlays, and every way for an input's
value to leave torch (a branch, `.item()`, NumPy) is noted, since the graph then holds for that input alone.
"""

import operator
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from lightning_bounds import torch_access
from lightning_bounds.errors import UnsupportedOperation
from lightning_bounds.graph.calls import Call, CallLog
from lightning_bounds.graph.cells import UNFUSED_CELLS
from lightning_bounds.graph.indices import INDEXING, require_in_range
from lightning_bounds.graph.inputs import cloned, map_leaves, tensors_in
from lightning_bounds.graph.nodes import Kind, ModuleTensor, Node, module_paths, root_label, stored_tensors, unbound
from lightning_bounds.graph.operators import Operator, aten_names, operator_of
from lightning_bounds.graph.stand_ins import StandIns
from lightning_bounds.isolation.devices import is_host
from lightning_bounds.isolation.model import storage_address, written_tensors

aten = torch.ops.aten

# Operators made of other operators are recorded as their parts, except these: their parts differ between devices,
# or hide what a rule needs to know.
KEPT_WHOLE: set[str] = set() | aten_names(
    "linear batch_norm instance_norm layer_norm group_norm rms_norm softmax log_softmax",
    "max_pool1d max_pool2d max_pool3d adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d",
    "scaled_dot_product_attention lstm gru rnn_tanh rnn_relu rrelu",
)
_EMPTY = aten_names("empty empty_like new_empty empty_strided new_empty_strided")
_SHAPE_ONLY = _EMPTY | aten_names("zeros_like ones_like full_like new_zeros new_ones new_full lift_fresh")
_NEVER_VIEWS = aten_names("convolution linear batch_norm layer_norm mm addmm bmm")  # Not worth asking.
_PROMOTING = aten_names("add sub rsub mul div cat")
_READS_METADATA = ("prim.", "aten.sym_", "aten.is_same_size", "aten.is_contiguous", "aten.is_pinned")
# Operators that are recorded as a simpler one, on the first of their arguments. TorchScript's tracer uses the first.
_SIMPLER = {
    aten._convolution.default: (aten.convolution.default, 9),
    aten._reshape_alias.default: (aten.view.default, 2),
}
_READS_LISTS = {"tensor", "as_tensor", "asarray", "new_tensor"}
_CONCEALABLE = {"numpy", "tolist", "item"}
_LEAVES_TORCH = {"numpy", "tolist", "__array__", "__dlpack__"}
_UNDISPATCHED = {*_READS_LISTS, *_CONCEALABLE, *_LEAVES_TORCH, "__set__"}


def _offsets(tensor: Tensor) -> Tensor:
    extent = tensor.untyped_storage().nbytes() // tensor.element_size()
    return torch.arange(extent).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _overlay(old: Tensor, new: Tensor, index: Tensor) -> Tensor:
    return torch.cat([old.flatten(), new.flatten()])[index]


@dataclass(slots=True)
class _Entry:
    """A live tensor's node, and the writes to its memory, shared with its views, that the node already includes."""

    tensor: weakref.ref[Tensor]
    node: Node
    writes: list[tuple[Node, Tensor]] = field(default_factory=list)
    writes_seen: int = 0


class Tracer(torch_access.EagerDispatchMode):
    """Builds a node for each operator that runs within `recording()`. `node_of` gives any tensor's node.

    With `stand_ins`, the model gets those in place of the input-dependent arrays and numbers that it asks for.
    """

    def __init__(self, root: nn.Module, stand_ins: StandIns | None = None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.stand_ins = stand_ins
        self.order: dict[Node, int] = {}
        self.branches: list[UnsupportedOperation] = []
        self.escapes: list[UnsupportedOperation] = []
        self.assumptions: list[tuple[Node, Any]] = []
        self._paths = module_paths(root)
        self._root_name = root_label(root)
        self._stored = {
            id(tensor): reader
            for module, path in self._paths.items()
            for tensor, reader in stored_tensors(module, path)
        }
        self.calls: (
            list[Call] | None
        ) = []  # None once an operator has run outside any torch function, as in TorchScript.
        self.caller: FrameType | None = None  # The frame that has called the torch function now running.
        self._entries: dict[int, _Entry] = {}
        self._memory_of_leaves: dict[int, list[tuple[Node, Tensor]]] = {}

    @contextmanager
    def recording(self) -> Iterator[None]:
        # Below autograd, operators such as `linear` arrive whole. Inference mode would do the same, but the
        # tensors made in it cannot be used in training afterwards.
        log = _FunctionCalls(self)
        with torch_access.below_autograd(), log, self:
            yield
        self.calls = None if self.calls is None else log.calls

    def add_input(self, tensor: Tensor) -> Node:
        kind = Kind.VARIABLE if tensor.is_floating_point() or tensor.is_complex() else Kind.DISCRETE
        node = self._describe(Node(unbound, name="input", module=self._root_name, kind=kind), tensor)
        self._entries[id(tensor)] = _Entry(weakref.ref(tensor), node)
        return node

    def node_of(self, tensor: Tensor) -> Node:
        entry = self._entries.get(id(tensor))
        if entry is None or entry.tensor() is not tensor:  # The id of a freed tensor may be used again.
            entry = self._add_leaf(tensor)
        if entry.writes_seen == len(entry.writes):
            return entry.node
        for written, target in entry.writes[entry.writes_seen :]:
            if target is not tensor:
                written = self._overlaid(entry.node, tensor, written, target)
            entry.node = written
        entry.writes_seen = len(entry.writes)
        return entry.node

    def varies(self, tensor: Tensor) -> bool:
        """Whether the tensor may depend on the input."""
        entry = self._entries.get(id(tensor))
        if entry is None or entry.tensor() is not tensor:
            return False
        return entry.node.kind is not Kind.CONSTANT or any(node.kind is not Kind.CONSTANT for node, _ in entry.writes)

    def note_escape(self, name: str, tensor: Tensor, *, is_read: bool) -> None:
        """Record that the method `name` read or replaced the values of `tensor` without an ATen operator."""
        node = self.node_of(tensor)
        if is_read and node.kind is Kind.CONSTANT:
            self.assumptions.append((node, tensor.detach().clone()))
        else:
            self.escapes.append(
                UnsupportedOperation(
                    name, self._module_path(), "the value is used outside torch, and may affect the output"
                )
            )

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.caller is None:
            self.calls = None
        if simpler := _SIMPLER.get(func):
            func, args = simpler[0], args[: simpler[1]]
        function = operator_of(func)
        name = function.name
        if name in UNFUSED_CELLS and not is_host(args[0].device):
            with self, torch_access.below_autograd():
                return UNFUSED_CELLS[name](*args, **kwargs)
        if function.is_composite and name not in KEPT_WHOLE:
            return torch_access.call_as_parts(self, func, args, kwargs)
        if name in _SHAPE_ONLY:
            result = func(*args, **kwargs)
            value = torch.zeros_like(result) if name in _EMPTY else result.clone()
            node = self._describe(Node(partial(Tensor.detach, value), name="literal"), result)
            self._entries[id(result)] = _Entry(weakref.ref(result), node)
            return result
        recorded_args = map_leaves(self.node_of, tuple(args))
        recorded_kwargs = map_leaves(self.node_of, kwargs) if kwargs else {}
        if is_random := torch.Tag.nondeterministic_seeded in function.tags:
            # A replay must not advance a generator that training draws from.
            recorded = recorded_args, recorded_kwargs
            recorded_args, recorded_kwargs = map_leaves(torch.Generator.clone_state, recorded, torch.Generator)
        if name in INDEXING and any(self.node_of(index).kind is not Kind.CONSTANT for index in tensors_in(args[1:])):
            require_in_range(name, args)
        result = func(*args, **kwargs)
        if name in _PROMOTING and result.is_floating_point():
            recorded_args = map_leaves(partial(self._promoted, result.dtype), recorded_args, Node)
        node = Node(function, recorded_args, recorded_kwargs, name, self._module_path())
        if is_random and name not in KEPT_WHOLE:
            node.kind, node.is_random = Kind.VARIABLE, True
        if torch.Tag.dynamic_output_shape in function.tags:
            self._note_shape_from_values(node, args)
        self._track(node, function, args, kwargs, result)
        return result

    def _promoted(self, dtype: torch.dtype, operand: Node) -> Node:
        """Spell out the cast in `pixels / 255`, since a cast is where an integer input becomes a source."""
        if operand.kind is not Kind.DISCRETE or operand.is_float:
            return operand
        to_copy = operator_of(aten._to_copy.default)
        cast = Node(to_copy, (operand,), {"dtype": dtype}, to_copy.name, self._module_path())
        return self._describe(cast, torch.empty(operand.shape, dtype=dtype, device="meta"))

    def _note_shape_from_values(self, node: Node, args: Any) -> None:
        """Treat a shape that depends on values, as in `len(x[x > 0])`, like a call of `.item()`."""
        deciding = tensors_in(args)
        if node.name == "aten.index":
            deciding = [index for index in tensors_in(args[1]) if index.dtype in (torch.bool, torch.uint8)]
        for tensor in deciding:
            self._note_read(self.node_of(tensor), tensor)

    def _note_read(self, node: Node, value: Any) -> None:
        if node.kind is Kind.CONSTANT:
            self.assumptions.append((node, cloned(value)))
        else:
            name, reason = "a data-dependent branch or `.item()`", "other inputs may take other operations"
            self.branches.append(UnsupportedOperation(name, self._module_path(), reason))

    def _track(self, node: Node, function: Operator, args: Any, kwargs: Any, result: Any) -> None:
        outputs = []
        if isinstance(result, Tensor):
            outputs = [(node, result)]
        elif isinstance(result, tuple | list):
            self._describe(node, None)
            outputs = [
                (Node(operator.getitem, (node, index), name="getitem", module=node.module), tensor)
                for index, tensor in enumerate(result)
                if isinstance(tensor, Tensor)
            ]
        elif isinstance(result, bool | int | float | complex):
            if not node.name.startswith(_READS_METADATA):
                self._note_read(node, result)
            return
        writes_values = function.is_mutable and torch.Tag.inplace_view not in function.tags
        written = written_tensors(function.overload, args, kwargs) if writes_values else []
        for output_node, tensor in outputs:
            self._describe(output_node, tensor)
            if written and any(tensor is target for target in written):
                self._entries[id(tensor)].writes.append((output_node, tensor))
                continue
            address = 0 if node.name in _NEVER_VIEWS else storage_address(tensor)
            base = next((given for given in tensors_in(args) if address and storage_address(given) == address), None)
            writes = [] if base is None else self._entries[id(base)].writes
            self._entries[id(tensor)] = _Entry(weakref.ref(tensor), output_node, writes, len(writes))
        for target in written:
            if node.kind is not Kind.CONSTANT and _is_shared_outside_torch(target):
                self.escapes.append(UnsupportedOperation(node.name, node.module, "it writes to a NumPy array's memory"))
            if not any(tensor is target for _, tensor in outputs):
                # The operator returns nothing for what it wrote, so the graph cannot know the new value.
                unknown = Node(unbound, name=node.name, module=node.module, kind=Kind.VARIABLE)
                self._entries[id(target)].writes.append((self._describe(unknown, target), target))

    def _overlaid(self, old: Node, tensor: Tensor, new: Node, target: Tensor) -> Node:
        mine, theirs = _offsets(tensor), _offsets(target)
        origin = torch.empty(mine.untyped_storage().nbytes() // mine.element_size(), dtype=torch.long)
        origin[mine] = torch.arange(mine.numel()).view(mine.shape)
        origin[theirs] = torch.arange(theirs.numel()).view(theirs.shape) + mine.numel()
        index = origin[mine]
        if bool((index < mine.numel()).all()):
            return old
        return self._describe(
            Node(partial(_overlay, index=index), (old, new), name="overlay", module=new.module), tensor
        )

    def _add_leaf(self, tensor: Tensor) -> _Entry:
        reader = self._stored.get(id(tensor))
        address = storage_address(tensor)
        if (reader is None or not reader.reads(tensor)) and (module := self._running_module()) is not None:
            # A sharded module swaps its parameters in as it runs.
            held = stored_tensors(module, self._paths[module])
            reader = next((found for candidate, found in held if candidate is tensor), None)
        if isinstance(reader, ModuleTensor):
            node = Node(reader, name="stored", module=self._paths[reader.owner] or self._root_name)
        else:
            node = Node(lambda: tensor, name="literal")
        writes = self._memory_of_leaves.setdefault(address, []) if address else []
        entry = self._entries[id(tensor)] = _Entry(weakref.ref(tensor), self._describe(node, tensor), writes)
        return entry

    def _describe(self, node: Node, tensor: Tensor | None) -> Node:
        if tensor is not None:
            node.shape, node.dtype = tensor.shape, tensor.dtype
        if node.kind is Kind.DISCRETE and node.name in ("aten.embedding", "aten._to_copy") and node.is_float:
            node.kind = Kind.VARIABLE
        self.order[node] = len(self.order)
        return node

    def _running_module(self) -> nn.Module | None:
        # Hooks would miss `module.forward(x)`, and would be one more thing to take off the model.
        frame: FrameType | None = self.caller or sys._getframe(1)
        while frame is not None:
            if frame.f_code.co_argcount and frame.f_code.co_varnames[0] == "self":
                owner = frame.f_locals.get("self")
                if isinstance(owner, nn.Module) and owner in self._paths:
                    return owner
            frame = frame.f_back
        return None

    def _module_path(self) -> str:
        module = self._running_module()
        return (self._paths[module] if module is not None else "") or self._root_name


def _is_shared_outside_torch(tensor: Tensor) -> bool:
    # Torch fixes the size of memory that it has lent to NumPy or borrowed from it.
    return tensor.is_cpu and bool(storage_address(tensor)) and not tensor.untyped_storage().resizable()


class _FunctionCalls(CallLog):
    """Tells the tracer who calls each torch function, and of the tensor methods that bypass the dispatcher.

    Its log has shapes only for the results that depend on the input.
    """

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name, tracer = kwargs or {}, getattr(func, "__name__", ""), self._tracer
        tracer.caller = sys._getframe(1)
        try:
            result = self._undispatched(func, name, args, kwargs) if name in _UNDISPATCHED else func(*args, **kwargs)
        finally:
            tracer.caller = None
        self.note(func, args, kwargs, result.shape if isinstance(result, Tensor) and tracer.varies(result) else None)
        return result

    def _undispatched(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        replaces_data = name == "__set__" and func.__self__.__name__ == "data"
        escaping = list(args[:1]) if name in _LEAVES_TORCH or replaces_data else []
        if name in _READS_LISTS:
            escaping = tensors_in([data for data in (*args, *kwargs.values()) if isinstance(data, list | tuple)])
        with torch_access.without_dispatch_modes():
            stand_ins = self._tracer.stand_ins if name in _CONCEALABLE else None
            if stand_ins is not None and self._tracer.node_of(args[0]).kind is not Kind.CONSTANT:
                return stand_ins.conceal(func(args[0].clone(), *args[1:], **kwargs))
            for tensor in escaping:
                label = "Tensor.data = ..." if replaces_data else f"Tensor.{name}"
                self._tracer.note_escape(label, tensor, is_read=not replaces_data)
        return func(*args, **kwargs)
