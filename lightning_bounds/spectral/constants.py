"""Brings a program's constants to the host, in few transfers and with little memory on their device."""

from torch import Tensor

from lightning_bounds.graph.capture import Graph
from lightning_bounds.graph.nodes import Node, ancestors, evaluate
from lightning_bounds.isolation.devices import HOST, is_host, moved_together
from lightning_bounds.program.interpreter import Program
from lightning_bounds.program.steps import Source

# A transfer first joins its tensors on their device. It takes about this share of them all, or this many entries.
_SHARE = 1 / 8
_FEW_ENTRIES = 1 << 17


def _groups(nodes: list[Node]) -> list[list[Node]]:
    """The nodes from the smallest up, so that a large one travels alone and needs no copy on its device."""
    limit = max(_FEW_ENTRIES, _SHARE * sum(node.shape.numel() for node in nodes))
    groups: list[list[Node]] = []
    room = 0.0
    for node in sorted(nodes, key=lambda node: node.shape.numel()):
        if not groups or node.shape.numel() > room:
            groups.append([])
            room = limit
        groups[-1].append(node)
        room -= node.shape.numel()
    return groups


def host_constants(graph: Graph, program: Program) -> dict[Node, Tensor]:
    """The current value of each constant of the steps. What the rules derive from the weights is computed there."""
    held = {
        node: value
        for step in program.steps
        for node, value in zip(step.constants, step.held, strict=False)
        if node and is_host(value.device)
    }
    steps = (step for step in program.steps if not isinstance(step, Source))
    wanted = [node for step in steps for node in step.constants if node and node not in held]
    derived = ancestors(wanted, given=graph.order)
    recorded = [n for n in dict.fromkeys([*wanted, *(n for d in derived for n in d.operands)]) if n in graph.order]
    given: dict[Node, Tensor] = {}
    for group in _groups(recorded):
        given.update(zip(group, moved_together(evaluate(group), HOST), strict=True))
    return held | dict(zip(wanted, evaluate(wanted, given), strict=True))
