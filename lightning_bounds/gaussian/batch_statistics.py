"""Rewrites a graph so that its norms use the batch's statistics, as they do in training.

The model itself stays in eval mode. So no running statistics move, dropout draws nothing, and `SyncBatchNorm` does not
wait for other ranks.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace

from torch import nn

from lightning_bounds import torch_access
from lightning_bounds.graph.capture import Graph
from lightning_bounds.graph.inputs import map_leaves
from lightning_bounds.graph.nodes import Kind, ModuleTensor, Node, ancestors
from lightning_bounds.graph.operators import named_arguments

# Each operator's argument that chooses the input's statistics over the running ones.
_SWITCHES = {"aten.batch_norm": "training", "aten.instance_norm": "use_input_stats"}


@dataclass(frozen=True)
class TrainingGraph:
    """The rewritten graph, and the names of the norms that have running statistics, by what became of them.

    `frozen` ones are in eval mode during training. The `unswitched` ones are not, but keep their running statistics
    too: they are not torch's modules, whose mode says what they do, or they get one value per channel.
    """

    graph: Graph
    switched: list[str]
    frozen: list[str]
    unswitched: list[str]


def with_batch_statistics(graph: Graph, in_training_mode: Collection[nn.Module]) -> TrainingGraph:
    """The graph in which the norms among `in_training_mode` normalise by the statistics of their own input."""
    switched, frozen, unswitched = [], [], []
    copies: dict[Node, Node] = {}
    for node in graph.nodes:
        copy = node
        if owners := _owners_of_running_mean(node):
            if not any(owner in in_training_mode for owner in owners):
                frozen.append(node.module)
            elif node.shape.numel() > node.shape[1] and all(isinstance(owner, torch_access.Norm) for owner in owners):
                switched.append(node.module)
                changes = {"running_mean": None, "running_var": None, _SWITCHES[node.name]: True}
                copy = replace(node, args=tuple((named_arguments(node) | changes).values()), kwargs={})
            else:
                unswitched.append(node.module)
        if copy is not node or not copies.keys().isdisjoint(node.operands):
            args, kwargs = map_leaves(lambda operand: copies.get(operand, operand), (copy.args, copy.kwargs), Node)
            copies[node] = replace(copy, args=args, kwargs=kwargs)
    outputs = tuple(copies.get(node, node) for node in graph.outputs)
    order = {copies.get(node, node): time for node, time in graph.order.items()}
    names = (list(dict.fromkeys(modules)) for modules in (switched, frozen, unswitched))
    return TrainingGraph(replace(graph, outputs=outputs, order=order), *names)


def _owners_of_running_mean(node: Node) -> list[nn.Module]:
    """The modules that hold the running mean by which the node normalises the data; none for any other node."""
    if node.name not in _SWITCHES or node.kind is Kind.CONSTANT:
        return []
    arguments = named_arguments(node)
    if arguments[_SWITCHES[node.name]]:
        return []
    sources = ancestors([arguments["running_mean"]])
    return [source.function.owner for source in sources if isinstance(source.function, ModuleTensor)]
