"""What a graph computes apart from its weights' values, in a form that can be compared between captures."""

import hashlib
from typing import Any

import torch
from torch import Tensor

from lightning_bounds.graph.capture import Graph
from lightning_bounds.graph.inputs import map_leaves
from lightning_bounds.graph.nodes import ModuleTensor, Node


def _contents(tensor: Tensor) -> str:
    flat = tensor.detach().cpu().to_dense().flatten().clone(memory_format=torch.contiguous_format)
    return f"{tuple(tensor.shape)} {hashlib.sha256(flat.view(torch.uint8).numpy().data).hexdigest()}"


def outline(graph: Graph) -> list[str]:
    """One line for each node: its operator, operands and Python arguments, and the values of any literal tensor."""
    positions = {node: position for position, node in enumerate(graph.nodes)}

    def described(leaf: Any) -> str:
        if isinstance(leaf, Node):
            return f"%{positions[leaf]}"
        return _contents(leaf) if isinstance(leaf, Tensor) else "a device"

    def line(node: Node) -> str:
        given: Any = node.args, node.kwargs, getattr(node.function, "keywords", None)
        if isinstance(node.function, ModuleTensor):
            given = node.function.path
        elif node.name == "literal":
            given = node.function()
        places = [place for place, end in enumerate((*graph.inputs, *graph.outputs)) if end is node]
        for kind in (Node, Tensor, torch.device):
            given = map_leaves(described, given, kind)
        return f"{node.name} {tuple(node.shape)} {node.dtype} {places} {given}"

    return list(map(line, graph.nodes))


def outline_digest(graph: Graph) -> str:
    return hashlib.sha256("\n".join(outline(graph)).encode()).hexdigest()[:32]
