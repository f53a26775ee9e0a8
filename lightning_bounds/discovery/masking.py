"""Finds a mask from the batch by which a step leaves entries out of its loss, such as padding or missing labels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_bounds.discovery.criteria import CriterionCall
from lightning_bounds.discovery.observer import CONVERSIONS, StepObserver
from lightning_bounds.graph.nodes import Kind, Node
from lightning_bounds.isolation.devices import as_float64

IGNORED = -100
_KEEP_NONZERO = {"mul", "mul_", "multiply", "__mul__", "__rmul__", "__imul__", "__getitem__", "masked_select", "where"}
_DROP_NONZERO = {"masked_fill", "masked_fill_"}


def _only_use(observer: StepObserver, node: Node | None) -> Node | None:
    """The one operation that reads `node`. A loss with several uses, say one per group, is not masked as a whole."""
    while node is not None:
        uses = [other for other in observer.values if node in other.operands]
        if len(uses) != 1 or uses[0].name not in CONVERSIONS:
            return uses[0] if len(uses) == 1 else None
        node = uses[0]
    return None


def _is_mask(observer: StepObserver, node: Node, targets: Tensor) -> bool:
    if node.kind is not Kind.VARIABLE or node in observer.weighted or node not in observer.values:
        return False
    values = as_float64(observer.values[node].flatten())
    picks_a_side = any(torch.equal(side, targets.flatten().to(values.device).double()) for side in (values, 1 - values))
    return not picks_a_side and bool((values == 0).any() | (values == 1).all())


def _mask_from(index_into: Callable[..., Tensor], targets: Tensor, index: Any) -> Tensor:
    positions = torch.arange(targets.numel(), device=targets.device).view(targets.shape)
    return torch.isin(positions, index_into(positions, index))


def _picked_entries(observer: StepObserver, use: Node, targets: Node) -> Node | None:
    """A mask of the entries of a loss that `use` picks by positions or a count from the batch."""
    loss, *index = use.operands
    is_positional = all(node not in observer.values or observer.values[node].dtype != torch.bool for node in index)
    if not any(node.kind is Kind.VARIABLE for node in index) or not observer.weighted.isdisjoint(index):
        return None
    if not is_positional or observer.values[loss].shape != observer.values[targets].shape:
        return None
    mask = Node(_mask_from, (use.function, targets, use.args[1]), name="picked")
    if use in observer.after_python_read:
        observer.after_python_read.add(mask)
    return mask


def loss_mask(observer: StepObserver, criterion: CriterionCall, targets: Node) -> tuple[Node, bool] | None:
    """The mask that the step applies to this loss, if any, and whether its nonzero entries are those that count."""
    weight = observer.first_nodes.get(id(criterion.weight)) if criterion.is_binary else None
    if weight is not None and _is_mask(observer, weight, criterion.targets):
        return weight, True
    is_entrywise = criterion.loss is not None and criterion.loss.ndim > 0
    use = _only_use(observer, observer.first_nodes.get(id(criterion.loss))) if is_entrywise else None
    if use is None or use.name not in _KEEP_NONZERO | _DROP_NONZERO:
        return None
    if use.name == "__getitem__" and (picked := _picked_entries(observer, use, targets)) is not None:
        return picked, True
    mask = next((operand for operand in use.operands if _is_mask(observer, operand, criterion.targets)), None)
    if mask is None or (use.name == "__getitem__" and observer.values[mask].dtype != torch.bool):
        return None
    is_else_branch = use.name == "where" and any(use.args[2:] == (node,) for node in observer.weighted)
    return mask, use.name in _KEEP_NONZERO and not is_else_branch


def masked_targets(targets: Tensor, mask: Tensor, keeps_nonzero: bool, ignore_index: int) -> Tensor:
    mask = mask.reshape(targets.shape) if mask.numel() == targets.numel() else mask.expand_as(targets)
    targets = targets.float() if targets.is_floating_point() else targets.long()
    return targets.masked_fill((mask == 0) == keeps_nonzero, ignore_index)
