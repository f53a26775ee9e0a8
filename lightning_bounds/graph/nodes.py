"""A recorded computation: nodes that refer to earlier nodes, and how to run them again."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor, nn

from lightning_bounds import torch_access
from lightning_bounds.graph.inputs import Opaque, leaves_in, map_leaves
from lightning_bounds.isolation.state import ATOMS


class Kind(IntEnum):
    """What a node's value depends on. An operation has the highest kind among its operands."""

    CONSTANT = 0  # the weights and shapes alone
    DISCRETE = 1  # integer or boolean inputs, such as tokens and masks
    VARIABLE = 2  # a floating-point input


@dataclass(eq=False, repr=False)
class Node(Opaque):
    """One call, `function(*args, **kwargs)`, in which other nodes stand for tensors."""

    function: Callable[..., Any]
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    name: str = ""
    module: str = ""
    kind: Kind = Kind.CONSTANT
    shape: torch.Size = field(default_factory=torch.Size)
    dtype: torch.dtype | None = None
    is_random: bool = False
    operands: tuple["Node", ...] = field(init=False)
    # The positions of the nodes among `args`, or None if some are nested or given by keyword.
    _places: list[int] | None = field(init=False)

    def __post_init__(self) -> None:
        nodes = leaves_in((*self.args, *self.kwargs.values()), Node) if self.args or self.kwargs else []
        places = [place for place, argument in enumerate(self.args) if isinstance(argument, Node)]
        self.operands, self._places = tuple(dict.fromkeys(nodes)), places if len(places) == len(nodes) else None
        for operand in self.operands:
            if operand.kind > self.kind:
                self.kind = operand.kind

    @property
    def is_float(self) -> bool:
        return self.dtype is not None and self.dtype.is_floating_point

    def run(self, value_of: Callable[["Node"], Any]) -> Any:
        """Call the function on the operands' values."""
        if not self.operands:
            return self.function(*self.args, **self.kwargs)
        if self._places is None:
            args, kwargs = map_leaves(value_of, (self.args, self.kwargs), Node)
            return self.function(*args, **kwargs)
        args = list(self.args)
        for place in self._places:
            args[place] = value_of(args[place])
        return self.function(*args, **self.kwargs)


@dataclass(frozen=True)
class ModuleTensor:
    """Reads a parameter, buffer or tensor attribute by name, so that it is always the current one."""

    owner: nn.Module
    attribute: str
    path: str

    def __call__(self) -> Tensor:
        return getattr(self.owner, self.attribute)  # type: ignore[no-any-return]

    def held(self) -> Any:
        """What the module itself holds under the name, or None. Unlike a call, this never runs its code."""
        tables = vars(self.owner), torch_access.parameter_table(self.owner), torch_access.buffer_table(self.owner)
        return next((table[self.attribute] for table in tables if self.attribute in table), None)

    def reads(self, tensor: Tensor) -> bool:
        """Whether a call would give `tensor`. Where it can, this looks in the tables, which is much quicker."""
        owner, name = self.owner, self.attribute
        if type(owner).__getattr__ is nn.Module.__getattr__ and not (name in vars(owner) or hasattr(type(owner), name)):
            tables = torch_access.parameter_table(owner), torch_access.buffer_table(owner)
            return dict.get(tables[0], name) is tensor or dict.get(tables[1], name) is tensor
        return self() is tensor


def stored_tensors(module: nn.Module, path: str) -> Iterator[tuple[Tensor, ModuleTensor]]:
    """The tensors that `module` itself holds, each with its reader."""
    held = {**torch_access.parameter_table(module), **torch_access.buffer_table(module)}.items()
    attributes = vars(module)
    others = [(name, attributes[name]) for name in attributes if name not in torch_access.MODULE_INTERNALS]
    for attribute, value in (*held, *others):
        if type(value) not in ATOMS and isinstance(value, Tensor):
            yield value, ModuleTensor(module, attribute, f"{path}.{attribute}" if path else attribute)


def module_paths(root: nn.Module) -> dict[nn.Module, str]:
    """Each module's dotted name, the same with and without `torch.compile`."""
    compiled = torch_access.COMPILED_MODULE
    return {
        module: ".".join(part for part in path.split(".") if part != compiled) if compiled in path else path
        for path, module in root.named_modules()
    }


def root_label(root: nn.Module) -> str:
    """The name of the outermost module in messages, since its dotted name is empty."""
    return f"({type(root).__name__})"


def unbound() -> None:
    """The function of an input node: its value has to be given."""
    raise LookupError("An input of the recorded computation was given no value.")


def ancestors(outputs: Iterable[Node], *, given: Iterable[Node] = ()) -> list[Node]:
    """The nodes that `outputs` are computed from, operands first, without looking behind those `given`."""
    order: list[Node] = []
    seen = set(given)
    stack = [(node, False) for node in reversed(list(outputs))]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            if node.operands:
                stack += [(operand, False) for operand in reversed(node.operands)]
    return order


def rewired(outputs: Iterable[Node], replacements: dict[Node, Node]) -> dict[Node, Node]:
    """The replacements, and a copy that uses them of each node on the way from them to `outputs`."""
    copies = dict(replacements)
    for node in ancestors(outputs, given=replacements):
        if not copies.keys().isdisjoint(node.operands):
            args, kwargs = map_leaves(lambda operand: copies.get(operand, operand), (node.args, node.kwargs), Node)
            copies[node] = replace(node, args=args, kwargs=kwargs)
    return copies


RunNode = Callable[[Node, Callable[[Node], Any]], Any]


class Evaluation:
    """The order in which to compute `outputs` from the values of the nodes in `given`, for any number of runs."""

    def __init__(self, outputs: Sequence[Node], given: Iterable[Node]) -> None:
        self._outputs = outputs
        self._last_reads: dict[Node, list[Node]] = {node: [] for node in ancestors(outputs, given=given)}
        last_reader = {operand: node for node in self._last_reads for operand in node.operands}
        for operand in last_reader.keys() - outputs:
            self._last_reads[last_reader[operand]].append(operand)

    def run(self, given: Mapping[Node, Any], run: RunNode = Node.run) -> list[Any]:
        values = dict(given)
        value_of = values.__getitem__
        for node, finished in self._last_reads.items():
            values[node] = run(node, value_of)
            for operand in finished:
                del values[operand]
        return [values[node] for node in self._outputs]


def evaluate(outputs: Sequence[Node], given: Mapping[Node, Any] | None = None, run: RunNode = Node.run) -> list[Any]:
    """The values of `outputs`. Each intermediate value is dropped after its last use."""
    return Evaluation(outputs, given or ()).run(given or {}, run)
