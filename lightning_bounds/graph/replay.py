"""Runs recorded operations again in another floating-point type, on any device and in little memory."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_bounds.graph.inputs import map_leaves
from lightning_bounds.graph.layers import Layer, as_layer
from lightning_bounds.graph.nodes import Kind, Node
from lightning_bounds.graph.operators import CASTS, named_arguments
from lightning_bounds.isolation.devices import HOST, block_entries, is_host, moved
from lightning_bounds.isolation.model import storage_address

ValueOf = Callable[[Node], Any]


def as_constant(tensor: Tensor) -> Tensor:
    """The tensor in a form that autograd can save, and does not differentiate."""
    if tensor.is_inference():
        return tensor.clone()
    return tensor.detach() if tensor.requires_grad else tensor


@dataclass(frozen=True)
class Replay:
    """Computes all that depends on the input in `dtype`, and with `on_host` on the CPU. Constants stay as they are.

    A constant in `replaced` is looked up only when its turn comes, so the mapping may fetch it then.
    """

    dtype: torch.dtype
    on_host: bool
    replaced: Mapping[Node, Tensor]

    def cast(self, tensor: Tensor) -> Tensor:
        if tensor.dtype is self.dtype and not self.on_host:
            return tensor
        dtype = self.dtype if tensor.is_floating_point() else tensor.dtype
        return moved(tensor, HOST, dtype) if self.on_host else tensor.to(dtype)

    def run(self, node: Node, value_of: ValueOf) -> Any:
        if node.kind is Kind.CONSTANT:
            value = self.replaced[node] if node in self.replaced else node.run(value_of)
            return map_leaves(as_constant, value)
        if node.name == "aten.detach" or (node.name in CASTS and node.is_float and node.args[0].is_float):
            return value_of(node.args[0])
        if self.on_host and "device" in node.kwargs:
            node = Node(node.function, node.args, {**node.kwargs, "device": HOST})
        elif not self.on_host and node.dtype is not self.dtype and (layer := as_layer(node)) is not None:
            weight = value_of(layer.weight)
            if weight.dtype != self.dtype and not is_host(weight.device):
                return self._in_blocks(layer, weight, value_of)
        return map_leaves(self.cast, node.run(lambda operand: map_leaves(self.cast, value_of(operand))))

    def _in_blocks(self, layer: Layer, weight: Tensor, value_of: ValueOf) -> Any:
        """The layer on a few output units at a time, so that no whole copy of its weight is made."""
        bias = named_arguments(layer.node).get("bias")
        has_own_rows = layer.out_first and layer.groups == 1 and (bias is None or bias.shape == weight.shape[:1])
        entries = block_entries(weight.numel(), weight.device, on_host=weight.numel())
        if not has_own_rows or entries == weight.numel():
            return self._applied(layer, weight, value_of, {})
        rows = max(1, entries // weight[0].numel())
        blocks = []
        for start in range(0, len(weight), rows):
            given = {} if bias is None else {bias: value_of(bias)[start : start + rows]}
            blocks.append(self._applied(layer, weight[start : start + rows], value_of, given))
        return torch.cat(blocks, layer.unit_axis)

    def _applied(self, layer: Layer, weight: Tensor, value_of: ValueOf, given: Mapping[Node, Tensor]) -> Any:
        """Autograd would keep the cast weight for the backward pass. It is cast again then instead."""
        widened = self.cast(weight)
        address = storage_address(widened)

        def pack(saved: Tensor) -> Any:
            is_weight = address and storage_address(saved) == address
            return (saved.shape, saved.stride(), saved.storage_offset()) if is_weight else saved.detach()

        def unpack(packed: Any) -> Tensor:
            return packed if isinstance(packed, Tensor) else self.cast(weight).as_strided(*packed)

        with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            values = {**given, layer.weight: widened}
            return self.cast(layer.node.run(lambda node: self.cast(values[node] if node in values else value_of(node))))
