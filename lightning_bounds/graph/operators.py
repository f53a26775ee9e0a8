"""Families of ATen operators, and access to a node's arguments by name."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import Tensor

from lightning_bounds import torch_access
from lightning_bounds.graph.inputs import map_leaves
from lightning_bounds.graph.nodes import Node
from lightning_bounds.isolation.model import written_tensors


def aten_names(*groups: str) -> frozenset[str]:
    return frozenset(f"aten.{name}" for group in groups for name in group.split())


_VIEWS = (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default)
CASTS = aten_names("_to_copy")
RESHAPES = aten_names("view _unsafe_view squeeze unsqueeze alias clone detach")
# Each entry of the result is one entry of a floating-point argument, chosen by shapes and integer arguments.
MOVES = RESHAPES | {"overlay"} | aten_names(
    "permute transpose t expand repeat slice select index index_select gather diagonal unfold cat stack",
    "split split_with_sizes unsafe_split unbind roll flip rot90 pixel_shuffle pixel_unshuffle channel_shuffle",
    "reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d replication_pad3d",
    "upsample_nearest1d upsample_nearest2d upsample_nearest3d",
    "_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d",
    "slice_scatter select_scatter index_put",
)  # fmt: skip


def operator_name(func: Any) -> str:
    """`aten.add` for every overload of `add` and `add_`."""
    name = str(func.overloadpacket if hasattr(func, "overloadpacket") else func)
    return name if name.endswith("__") else name.removesuffix("_")


@dataclass(frozen=True)
class Operator:
    """An ATen operator that leaves its arguments alone: those it would overwrite are copied first.

    The other fields hold what torch declares about it, which is slow to look up at every call.
    """

    overload: Any
    name: str
    defaults: dict[str, Any] = field(compare=False)
    tags: frozenset[torch.Tag]
    is_composite: bool
    is_mutable: bool

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.is_mutable and len(args) == 1 and not kwargs and isinstance(args[0], Tensor):
            args = (args[0].clone(),)  # The quick way, for activations.
        elif self.is_mutable and (written := written_tensors(self.overload, args, kwargs)):
            copies = {id(tensor): tensor.clone() for tensor in written}
            args, kwargs = map_leaves(lambda tensor: copies.get(id(tensor), tensor), (args, kwargs))
        if self.overload in _VIEWS:  # A replayed tensor may have other strides than the recorded one.
            return torch.ops.aten.reshape.default(*args, **kwargs)
        return self.overload(*args, **kwargs)


@cache
def operator_of(overload: Any) -> Operator:
    schema = torch_access.schema_of(overload)
    defaults = {argument.name: argument.default_value for argument in schema.arguments}
    is_composite = overload.namespace == "aten" and torch_access.is_composite(overload)
    return Operator(
        overload, operator_name(overload), defaults, frozenset(overload.tags), is_composite, schema.is_mutable
    )


def may_have_side_effects(node: Node) -> bool:
    """Whether the operator may draw random numbers, or is not torch's own."""
    function = node.function
    return isinstance(function, Operator) and (
        torch.Tag.nondeterministic_seeded in function.tags or function.overload.namespace != "aten"
    )


def is_pointwise(node: Node) -> bool:
    """Whether torch declares that each entry of the result depends on that entry of the operands alone."""
    return isinstance(node.function, Operator) and _has_pointwise_variant(node.function.overload)


@cache
def _has_pointwise_variant(overload: Any) -> bool:
    # Some in-place variants lack the tag that the plain operator has.
    packet = getattr(torch.ops.aten, overload.overloadpacket.__name__.removesuffix("_"), None)
    overloads = [overload, *(getattr(packet, name) for name in packet.overloads())] if packet else []
    return any(torch.Tag.pointwise in variant.tags for variant in overloads)


def producer(node: Node) -> Node:
    """The operator behind `node`, which may be just one of its results."""
    return node.args[0] if node.name == "getitem" else node


def is_move(node: Node) -> bool:
    """Whether the node only rearranges, repeats or drops entries."""
    source = producer(node)
    if source.name == "aten.index_put":
        return not named_arguments(node)["accumulate"]
    reinterprets_bits = (
        isinstance(source.function, Operator) and torch_access.overload_name(source.function.overload) == "dtype"
    )
    return source.name in MOVES and not reinterprets_bits


def named_arguments(node: Node) -> dict[str, Any]:
    """The arguments of the operator behind `node` under their schema names, with defaults filled in."""
    source = producer(node)
    if not isinstance(source.function, Operator):
        return {}
    defaults = source.function.defaults
    return {**defaults, **dict(zip(defaults, source.args, strict=False)), **source.kwargs}


def data_operands(node: Node) -> tuple[list[Node], list[Node]]:
    """The operands whose entries a move takes, and its indices."""
    source, arguments = producer(node), named_arguments(node)
    given = arguments.get("indices", [arguments.get("index")])
    indices = [operand for operand in source.operands if any(operand is index for index in given)]
    return [n for n in source.operands if n not in indices and n is not source.kwargs.get("out")], indices


def as_function_of(node: Node, operands: list[Node]) -> Callable[..., Tensor]:
    """The operator behind `node`, as a function of the values of `operands` (which must be all that it has)."""
    source = producer(node)
    if "out" in source.kwargs:
        assert isinstance(source.function, Operator)
        options = {key: value for key, value in source.kwargs.items() if key != "out"}
        source = Node(source.function.overload.overloadpacket, source.args, options)

    def function(*values: Tensor) -> Tensor:
        result = source.run(dict(zip(operands, values, strict=True)).__getitem__)
        return result[node.args[1]] if node.name == "getitem" else result  # type: ignore[no-any-return]

    return function
