"""Finds the network in an observed step: the operations from the first use of the weights to the scores."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from lightning_bounds.discovery.call import replay
from lightning_bounds.discovery.criteria import Candidate, Criterion
from lightning_bounds.discovery.observer import CONVERSIONS, ModuleCall, StepObserver
from lightning_bounds.errors import CannotMeasureError
from lightning_bounds.graph.capture import Network
from lightning_bounds.graph.inputs import example_count
from lightning_bounds.graph.nodes import Kind, Node, ancestors

NO_MODULE_CALLED = "The step was not seen to call any module on its batch"
_SELECTIONS = {"__getitem__", "index_select", "narrow"}


def module_calls(node: Node) -> list[Node]:
    return [found for found in ancestors([node]) if isinstance(found.function, ModuleCall)]


def _modules_behind(node: Node) -> list[nn.Module]:
    return [found.function.module for found in ancestors([node]) if isinstance(found.function, ModuleCall)]


def runs_through(node: Node, part: nn.Module) -> bool:
    """Whether a module behind `node` contains `part`, or lies in it."""
    return any(part in module.modules() or module in part.modules() for module in _modules_behind(node))


def batch_items(observer: StepObserver, nodes: Iterable[Node]) -> list[Node]:
    """The tensors and numbers of the batch itself that `nodes` are computed from."""
    return [node for node in ancestors(nodes) if observer.batch in node.operands and node is not observer.size]


def preference(scores: Node, part: nn.Module | None) -> tuple[bool, bool]:
    """A sort key that puts first the scores that run through `part`, and then those that are trained."""
    is_trained = any(weight.requires_grad for module in _modules_behind(scores) for weight in module.parameters())
    return part is not None and not runs_through(scores, part), not is_trained


def best_candidate(candidates: list[Candidate], part: nn.Module | None = None) -> Candidate | None:
    """The candidate to measure: after `preference`, a classifier's scores that are used most often."""

    def rank(candidate: Candidate) -> tuple[Any, ...]:
        # One metric may compare its predictions with the labels many times.
        alike = [other.decisions is None for other in candidates if other.scores is candidate.scores]
        uses = sum(alike) + (not all(alike))
        kind = candidate.criterion.kind
        # A metric may take one column of the scores that a loss takes whole.
        is_column = kind is not Criterion.LOSS and any(
            other.criterion.kind is Criterion.LOSS
            and other.criterion.scores.numel() == 2 * candidate.criterion.scores.numel()
            and other.scores in ancestors([candidate.scores])
            for other in candidates
        )
        return *preference(candidate.scores, part), kind is Criterion.REGRESSION, is_column, -uses, kind

    return min(candidates, key=rank, default=None)


def before_conversions(node: Node, also: Iterable[str] = ()) -> list[Node]:
    """`node`, and each earlier form of it before a change of shape, type or device, or an operation in `also`."""
    names, forms = CONVERSIONS.union(also) - {"pick"}, [node]
    while forms[-1].name in names and not isinstance(forms[-1].function, ModuleCall) and forms[-1].operands:
        forms.append(forms[-1].operands[0])
    return forms


def before_selections(node: Node) -> list[Node]:
    """Like `before_conversions`, but also from before any entries were picked."""
    return before_conversions(node, _SELECTIONS)


def _network_inputs(observer: StepObserver, output: Node) -> list[Node]:
    """The values made from the batch alone that go into operations with weights."""
    inputs = {
        operand: None
        for node in ancestors([output])
        if node in observer.weighted
        for operand in node.operands
        if operand.kind is Kind.VARIABLE and operand not in observer.weighted
    }
    leaves = batch_items(observer, [output])
    # Two views of one image, say, are not two independent inputs.
    has_views = len(observer.values.keys() & inputs) > len(observer.values.keys() & leaves)
    uses_size = observer.size in ancestors([output], given=inputs)
    return leaves if leaves and (uses_size or has_views) else list(inputs)


def observed_network(observer: StepObserver, output: Node | None) -> tuple[Network, list[Node], str]:
    """The step's computation from its first use of the weights to `output`, its inputs, and its name."""
    if output is None or not (inputs := _network_inputs(observer, output)):
        raise CannotMeasureError(NO_MODULE_CALLED)

    size = observer.size  # The function must not keep the observer alive, with all of the step's tensors.

    def function(*values: Tensor) -> Any:
        return replay([output], {**dict(zip(inputs, values, strict=True)), size: example_count(values)})[0]

    inside = ancestors([output], given=[*inputs, observer.size])
    names = dict.fromkeys(f"`{node.name}`" for node in inside if node.name not in ("pick", "stored", "number"))
    shown = list(names) if len(names) <= 6 else [*list(names)[:3], "...", *list(names)[-2:]]
    return Network(observer.root, function), inputs, " then ".join(shown)
