"""Looks inside the modules that may compute a step's loss, such as a loss module or a `forward` that returns the loss.

A step is first recorded with one node per module call, since anything finer would keep every activation in memory.
"""

from typing import Any

from lightning_bounds import torch_access
from lightning_bounds.discovery.observer import StepObserver
from lightning_bounds.discovery.recording import Evaluating
from lightning_bounds.errors import UserCodeError
from lightning_bounds.graph.inputs import tensors_in
from lightning_bounds.graph.nodes import Kind, Node, ancestors, rewired


def open_modules(observer: StepObserver, evaluating: Evaluating, *, with_weights: bool) -> bool:
    """Replace the calls that may hide a loss by their operations, one level deep. False if there were none."""
    calls = [call for call in observer.module_calls if call not in observer.superseded]
    feeding = set(ancestors(op for call in calls if observer.runs_weighted_module(call) for op in call.operands))
    calls = [call for call in calls if call not in feeding and call not in observer.opened]
    calls = [call for call in calls if observer.runs_weighted_module(call) == with_weights]
    calls = [call for call in calls if _may_hide_loss(observer, call)]
    # From the last, since opening a call replaces the nodes that follow it.
    for call in reversed(calls):
        _open(observer, call, evaluating)
    return bool(calls)


def _may_hide_loss(observer: StepObserver, call: Node) -> bool:
    """Whether the call returns a scalar or no scores at all, or takes several tensors, of which one may be labels."""
    module, output = observer.module_calls[call].module, observer.module_calls[call].output
    is_layer = type(module).__module__.startswith(("torch.nn.", "torch.jit.")) and observer.runs_weighted_module(call)
    if call not in observer.weighted or is_layer or hasattr(module, torch_access.COMPILED_MODULE):
        return False
    ranks = [tensor.ndim for tensor in tensors_in(output) if tensor.is_floating_point()]
    return not ranks or 0 in ranks or sum(operand.kind is Kind.VARIABLE for operand in call.operands) > 1


def _open(observer: StepObserver, call: Node, evaluating: Evaluating) -> None:
    observer.opened.add(call)
    nodes = observer.current_nodes
    try:
        inner = observer.record_inside(call, evaluating)
    except UserCodeError:
        return  # It stays one node.
    places = {call: (), **{node: node.args[1:] for node in nodes if node.name == "pick" and call in node.operands}}
    copies = rewired(nodes, {node: inner[place] for node, place in places.items() if place in inner})
    for node, copy in copies.items():
        if node not in places:
            _inherit(observer, node, copy)
    observer.superseded |= {call, *copies}


def _inherit(observer: StepObserver, node: Node, copy: Node) -> None:
    reads = observer.after_python_read, observer.after_size_read
    for marked in (observer.weighted, *reads, observer.opened, observer.in_metrics):
        if node in marked:
            marked.add(copy)
    tables: list[dict[Node, Any]] = [observer.values, observer.numbers.values, observer.module_calls]
    for table in tables:
        if node in table:
            table[copy] = table[node]
