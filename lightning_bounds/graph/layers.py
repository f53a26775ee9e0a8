"""The linear layers and convolutions of a graph."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor, nn

from lightning_bounds import torch_access
from lightning_bounds.graph.nodes import Kind, ModuleTensor, Node, ancestors
from lightning_bounds.graph.operators import is_move, named_arguments, producer


@dataclass(frozen=True)
class Layer:
    """One application of a weight. `out_first` says whether the weight's first dimension counts output units."""

    node: Node
    input: Node
    weight: Node
    out_first: bool
    groups: int = 1
    is_convolution: bool = False

    @property
    def unit_axis(self) -> int:
        """The dimension of the input and of the output that counts units or channels."""
        return 1 if self.is_convolution else -1

    @property
    def name(self) -> str:
        """The module's dotted name, or the weight's where a module applies weights itself."""
        stored = [node.function for node in ancestors([self.weight]) if isinstance(node.function, ModuleTensor)]
        if not stored:
            return self.node.module
        path = stored[0].path
        if any(isinstance(reader.owner, nn.Linear | torch_access.Convolution) for reader in stored[1:]):
            path = f"{self.node.module}.weight"
        owner, _, attribute = re.sub(r"\.?parametrizations\.(\w+)\..*", r".\1", path).rpartition(".")
        attribute = re.sub(r"(^|_)weight(_[guv])?$", "", re.sub(r"_(orig|mask)$", "", attribute))
        return ".".join(filter(None, (owner, attribute))) or self.node.module

    def by_unit(self, weight: Tensor) -> Tensor:
        """The weight as (output units, input units of a group, kernel positions)."""
        if self.node.name == "aten.bmm":
            weight = weight[0]
        if not self.out_first:
            weight = weight.unflatten(0, (self.groups, -1)).transpose(1, 2).flatten(0, 1)
        return weight.reshape(weight.shape[0], weight.shape[1], -1)

    def stored_weight(self) -> Node:
        """The weight before any transposition or slicing on its way into the layer."""
        node = self.weight
        while is_move(node) and len(producer(node).operands) == 1:
            node = producer(node).operands[0]
        return node

    def prunable_weight(self, modules: Mapping[str, nn.Module]) -> tuple[str, Node] | None:
        """The name and node of the tensor in which a 0 is a missing edge; None if the layer computes its weight."""
        module = modules.get(self.node.module)
        # Torch's own layers apply their `weight` as it is, however masks or parametrizations make it.
        if isinstance(module, nn.Linear | torch_access.Convolution) and torch_access.runs_torchs_own_layer(module):
            return "weight" if self.node.module.startswith("(") else f"{self.node.module}.weight", self.weight
        node = self.stored_weight()
        if isinstance(node.function, ModuleTensor):
            return node.function.path, node
        paths = [operand.function.path for operand in node.operands if isinstance(operand.function, ModuleTensor)]
        name = min(paths, default="").removesuffix("_mask")
        return (name, node) if node.name == "aten.mul" and sorted(paths) == [f"{name}_mask", f"{name}_orig"] else None


def as_layer(node: Node) -> Layer | None:
    """The layer that `node` applies, if it multiplies something that varies by a matrix or kernel that does not."""
    if node.name not in ("aten.linear", "aten.convolution", "aten.mm", "aten.addmm", "aten.bmm"):
        return None
    arguments = named_arguments(node)
    if node.name == "aten.convolution":
        transposed, groups = arguments["transposed"], arguments["groups"]
        layer = Layer(node, arguments["input"], arguments["weight"], not transposed, groups, is_convolution=True)
    elif node.name == "aten.linear":
        layer = Layer(node, arguments["input"], arguments["weight"], out_first=True)
    else:
        layer = Layer(node, arguments.get("mat1", arguments["self"]), arguments["mat2"], out_first=False)
    applies_weight = layer.weight.kind is Kind.CONSTANT and layer.input.kind is not Kind.CONSTANT
    if node.name == "aten.bmm" and layer.weight.shape[0] > 1:  # einsum applies one matrix as a batch of one.
        return None
    return layer if applies_weight and len(layer.weight.shape) >= 2 else None
