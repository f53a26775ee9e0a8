"""Recognises graphs whose operators all treat each row of a batch by itself, as those of plain CNNs and MLPs do."""

from collections.abc import Iterable

from lightning_bounds.graph.nodes import Kind, Node
from lightning_bounds.graph.operators import CASTS, aten_names, is_pointwise, named_arguments

# These leave the first dimension of their first argument alone, if it has a second.
_PER_ROW = CASTS | aten_names(
    "convolution linear mm group_norm view _unsafe_view clone detach avg_pool2d avg_pool3d",
    "max_pool1d max_pool2d max_pool3d adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d",
)
_ALONG_DIMENSIONS = aten_names("cat mean sum amax softmax log_softmax")


def keeps_rows_apart(nodes: Iterable[Node]) -> bool:
    """Whether, in a graph of one example, all that depends on the input has one row that no operator combines."""
    return all(node.shape[:1] == (1,) and _is_per_row(node) for node in nodes if node.kind is not Kind.CONSTANT)


def _is_per_row(node: Node) -> bool:
    varying = [operand for operand in node.operands if operand.kind is not Kind.CONSTANT]
    if node.name in _PER_ROW or (node.name == "aten.batch_norm" and not named_arguments(node)["training"]):
        return len(varying) == 1 and varying[0] is node.args[0] and len(varying[0].shape) > 1
    if node.name in _ALONG_DIMENSIONS:
        dims, count = named_arguments(node).get("dim"), len(varying[0].shape)
        return all(dim % count for dim in ([dims] if isinstance(dims, int) else dims or [0]))
    return node.name == "input" or (is_pointwise(node) and all(len(x.shape) == len(node.shape) for x in varying))
