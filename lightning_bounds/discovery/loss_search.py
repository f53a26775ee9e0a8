"""Finds the loss of a step without classes, and takes it apart into one loss per example."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from lightning_bounds.discovery import network
from lightning_bounds.discovery.call import ModelCall, replay
from lightning_bounds.discovery.criteria import Criterion
from lightning_bounds.discovery.example_loss import ExampleLoss
from lightning_bounds.discovery.inference import MAX_DEPTH, NO_LOSS
from lightning_bounds.discovery.observer import CONVERSIONS, StepObserver
from lightning_bounds.discovery.opening import open_modules
from lightning_bounds.discovery.recording import Evaluating
from lightning_bounds.discovery.task import why_not_classes
from lightning_bounds.errors import CannotMeasureError
from lightning_bounds.graph.closeness import agree
from lightning_bounds.graph.inputs import cloned, example_count, take_examples
from lightning_bounds.graph.nodes import Kind, Node, ancestors, rewired

_ADDITIONS = {"add", "radd", "iadd"}
_SUBTRACTIONS = {"sub", "rsub", "isub", "subtract"}
_DIVISIONS = {"div", "truediv", "itruediv", "true_divide"}
_LINEAR = _ADDITIONS | _SUBTRACTIONS | _DIVISIONS | {"neg", "mul", "rmul", "imul"}
# The operations that take a prediction and a target on one scale.
_DIFFERENCES = _SUBTRACTIONS | {"mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"}
_NOT_BY_EXAMPLE = (
    " Nor is there a gap in its loss, which is no repeatable mean or sum of one number per example. A root of a mean, "
    "a mean over masked entries, noise, or a term that compares the batch's examples rules that out."
)


@dataclass(frozen=True)
class _Terms:
    """One number per example, whose sum or mean is a scalar of the step."""

    node: Node
    is_summed: bool


def _reduced_by_example(values: Tensor, examples: int, is_summed: bool) -> Tensor:
    rows = values.reshape(examples, -1).to(torch.promote_types(values.dtype, torch.float32))
    return rows.sum(1) if is_summed else rows.mean(1)


def _rows_of(observer: StepObserver, entries: Node, *, is_summed: bool) -> Node:
    return Node(_reduced_by_example, (entries, observer.size, is_summed), name="by_example")


def _terms(observer: StepObserver, scalar: Node) -> _Terms | None:
    """The scalar's computation with each reduction over the batch left out. It is a guess until it is verified."""
    name, reduction = scalar.name.strip("_"), scalar.kwargs.get("reduction")
    if reduction in ("mean", "sum", "batchmean"):
        entries = replace(scalar, kwargs={**scalar.kwargs, "reduction": "none"})
        return _Terms(_rows_of(observer, entries, is_summed=reduction != "mean"), reduction == "sum")
    variables = [op for op in scalar.operands if op.kind is Kind.VARIABLE and op not in observer.numbers.values]
    variables = [operand for operand in variables if operand.name not in ("new_zeros", "new_tensor")]
    if not variables or not all(operand in observer.values for operand in variables):
        return None
    if name in ("mean", "sum") and observer.values[variables[0]].ndim:
        is_graded = observer.values[network.before_conversions(variables[0])[-1]].is_floating_point()
        return _Terms(_rows_of(observer, variables[0], is_summed=name == "sum"), name == "sum") if is_graded else None
    if name in ("mean", "sum") or scalar.name in CONVERSIONS:
        return _terms(observer, variables[0])
    return _linear_terms(observer, scalar, variables) if name in _LINEAR else None


def _linear_terms(observer: StepObserver, scalar: Node, variables: list[Node]) -> _Terms | None:
    parts = {operand: terms for operand in variables if (terms := _terms(observer, operand))}
    if len(parts) < len(variables) or len({terms.is_summed for terms in parts.values()}) > 1:
        return None
    name, first, count = scalar.name.strip("_"), parts[variables[0]], example_count(observer.original_batch)
    if name in _DIVISIONS and first.is_summed and scalar in observer.after_size_read:
        divisor = scalar.args[1]
        if isinstance(divisor, int) and divisor % count == 0:  # `.sum() / len(targets)` is a mean.
            return _Terms(Node(torch.div, (first.node, divisor // count), name="by_example"), False)
    # An addition in place could not turn a single number into one per example.
    operation = replace(scalar, function=torch.add) if name in _ADDITIONS else scalar
    return _Terms(rewired([operation], {op: terms.node for op, terms in parts.items()})[operation], first.is_summed)


def _is_verified(observer: StepObserver, scalar: Node, terms: _Terms, evaluating: Evaluating) -> bool:
    """Whether the terms give the step's own value, and stay the same for each example in another batch."""
    if not observer.after_python_read.isdisjoint(ancestors([scalar])):
        return False
    batch, count = observer.original_batch, example_count(observer.original_batch)
    rows = [*reversed(range(count // 2, count)), count - 1]
    try:
        recorded = replay([terms.node], {observer.batch: cloned(batch)}, observer.recording)[0]
        with evaluating():
            whole, part = (
                replay([terms.node], {observer.batch: cloned(given)})[0]
                for given in (batch, take_examples(batch, rows))
            )
    except CannotMeasureError:
        return False
    if recorded.shape != (count,) or whole.shape != (count,):
        return False
    values = (observer.values[node] for node in ancestors([scalar]) if node in observer.values)
    tolerance = max(1e-3, *(16 * torch.finfo(value.dtype).eps for value in values if value.is_floating_point()))
    reduce = torch.sum if terms.is_summed else torch.mean
    distance = (reduce(recorded) - observer.values[scalar].reshape(())).detach().abs()
    is_repeatable = not observer.recording.is_usable or agree(recorded, whole, tolerance)
    is_own_value = bool(distance <= tolerance * reduce(recorded.abs()))
    return is_own_value and is_repeatable and agree(whole[rows], part, 10 * min(tolerance, 0.01))


def _meetings(observer: StepObserver, scalar: Node) -> Iterator[tuple[Node, Node, Node]]:
    """Each operation after the last weights that takes a result of the model and a tensor from the batch."""
    last = [node for node in ancestors([scalar]) if node.kind is Kind.VARIABLE and observer.applies_weights(node)]
    for node in ancestors([scalar], given=last):
        tensors = [op for op in node.operands if op.kind is Kind.VARIABLE and op in observer.values]
        results, given = ([op for op in tensors if (op in observer.weighted) == side] for side in (True, False))
        if results and given:
            yield node, results[0], given[0]


def _compared(observer: StepObserver, scalar: Node) -> tuple[Node, Node] | None:
    """The predictions and targets, if the model reaches the loss only through their difference."""
    for node, predictions, targets in _meetings(observer, scalar):
        others = (found for found in ancestors([scalar], given=[predictions]) if found.kind is Kind.VARIABLE)
        is_alike = observer.values[predictions].shape == observer.values[targets].shape
        if node.name.strip("_") in _DIFFERENCES and is_alike and not any(map(observer.applies_weights, others)):
            return predictions, targets
    return None


def _possible_losses(observer: StepObserver) -> tuple[list[Node], bool]:
    """The scalars that judge the model by targets, likeliest first, and whether the step declared them as its loss."""
    scalars = [
        node
        for node in observer.current_nodes
        if node in observer.weighted
        and observer.values[node].numel() == 1
        and observer.values[node].is_floating_point()
    ]
    scalars = [n for n in scalars if observer.in_metrics.isdisjoint(ancestors([n])) and any(_meetings(observer, n))]
    # Opening a module replaces its nodes, so a declared loss is found again by its value.
    declared = [
        node
        for node in scalars
        if any(agree(observer.values[node].reshape(()), value, 1e-6) for value in observer.declared_losses)
    ]
    parts = set(ancestors(operand for node in declared or scalars for operand in node.operands))
    return [node for node in declared or scalars if node not in parts], bool(declared)


def _open_losses(observer: StepObserver, evaluating: Evaluating) -> None:
    for _ in range(MAX_DEPTH):
        open_modules(observer, evaluating, with_weights=False)


def with_example_loss(
    call: ModelCall, observer: StepObserver, evaluating: Evaluating, part: nn.Module | None
) -> ModelCall:
    """The call with its step's loss, if the step has no classes. Where that loss has no gap, its `task` says why."""
    candidate = network.best_candidate([c for c in observer.candidates if c.criterion.kind is not Criterion.METRIC])
    if not isinstance(call.task, str) or call.task not in (NO_LOSS, why_not_classes(observer, candidate)):
        return call
    if not example_count(observer.original_batch):
        return call
    _open_losses(observer, evaluating)
    scalars, is_declared = _possible_losses(observer)
    scalars = [scalar for scalar in scalars if part is None or network.runs_through(scalar, part)]
    for scalar in scalars[:1] if is_declared else scalars:
        if (terms := _terms(observer, scalar)) and _is_verified(observer, scalar, terms, evaluating):
            known = network.before_conversions(scalar)[-1]
            name = f"`{known.name}`" if "reduction" in known.kwargs else "the step's own loss"
            compared = _compared(observer, scalar)
            loss = ExampleLoss(observer.batch, terms.node, name, is_declared, compared)
            return replace(call, loss=loss)
    return replace(call, task=call.task + _NOT_BY_EXAMPLE * bool(scalars))
