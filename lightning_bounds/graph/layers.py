"""The linear layers and convolutions of a graph."""

from dataclasses import dataclass

from torch import Tensor, nn

from lightning_bounds.graph.nodes import Kind, Node, Stored, ancestors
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
        stored = [node.function for node in ancestors([self.weight]) if isinstance(node.function, Stored)]
        if not stored:
            return self.node.module
        path = stored[0].path
        if any(isinstance(reader.owner, nn.Linear | nn.modules.conv._ConvNd) for reader in stored[1:]):
            path = f"{self.node.module}.weight"
        for marker in (".parametrizations.weight", ".weight_", "_orig"):
            path = path.rpartition(marker)[0] or path
        return path.removesuffix(".weight").removesuffix("_weight")

    def by_unit(self, weight: Tensor) -> Tensor:
        """The weight as (output units, input units of a group, kernel positions)."""
        if not self.out_first:
            weight = weight.unflatten(0, (self.groups, -1)).transpose(1, 2).flatten(0, 1)
        return weight.reshape(weight.shape[0], weight.shape[1], -1)

    def stored_weight(self) -> Node:
        """The weight before any transposition or slicing on its way into the layer."""
        node = self.weight
        while is_move(node) and len(producer(node).operands) == 1:
            node = producer(node).operands[0]
        return node


def as_layer(node: Node) -> Layer | None:
    """The layer that `node` applies, if it multiplies something that varies by a matrix or kernel that does not."""
    if node.name not in ("aten.linear", "aten.convolution", "aten.mm", "aten.addmm"):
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
    return layer if applies_weight and len(layer.weight.shape) >= 2 else None
