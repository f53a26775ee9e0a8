"""Suggests a `batch_fn`, and only one that has been tried on the observed batch."""

from collections.abc import Iterator, Mapping
from itertools import islice, product
from typing import Any

from torch import nn

from lightning_bounds.discovery.call import Task
from lightning_bounds.discovery.criteria import Criterion
from lightning_bounds.discovery.declared import declared_call
from lightning_bounds.discovery.label_search import holds_integers, objectives
from lightning_bounds.discovery.network import batch_items
from lightning_bounds.discovery.observer import StepObserver
from lightning_bounds.discovery.recording import Evaluating
from lightning_bounds.errors import CannotMeasureError, ConfigurationError
from lightning_bounds.graph.inputs import Place, cloned, placed_tensors, tensor_at
from lightning_bounds.graph.nodes import Node, ancestors

# Each trial runs the model a few times.
_MAX_TRIALS = 6


def _places(observer: StepObserver, nodes: list[Node]) -> list[Place]:
    return [node.args[1:] for node in batch_items(observer, nodes) if node.name == "pick"]


def _spelled(batch: Any, place: Place) -> str:
    parents = [tensor_at(batch, *place[:depth]) for depth in range(len(place))]
    steps = zip(parents, place, strict=True)
    return "batch" + "".join(f"[{key!r}]" if isinstance(at, Mapping | list | tuple) else f".{key}" for at, key in steps)


def _choices(observer: StepObserver, output: Node | None) -> Iterator[tuple[list[Place], Place, bool]]:
    """Places of inputs, a place of labels, and whether the step is known to use those as labels."""
    tensors = dict(placed_tensors(observer.original_batch))
    inputs = [] if output is None else _places(observer, [output])
    classified = [c.targets for c in observer.candidates if c.targets and c.criterion.kind is not Criterion.REGRESSION]
    known = [place for place in _places(observer, classified) if holds_integers(tensors[place])]
    judged = [end for end in objectives(observer) if output in ancestors([end])]
    has_targets = output is not None and observer.batch in ancestors(judged, given=[output, observer.size])
    if not known and (observer.candidates or has_targets):
        return  # The step has targets, and they are no class labels from the batch.
    labels = known or [place for place in tensors if not tensors[place].is_floating_point() and place not in inputs]
    for place in labels:
        own = [other for other in inputs if other != place]
        # A model may also take the dict or tuple that holds its inputs.
        containers = [[parent] for parent in dict.fromkeys(other[:-1] for other in own) if parent]
        options = [own, *containers] if own else [[other] for other in tensors if other != place]
        yield from product(options, [place], [bool(known)])


def batch_fn_advice(
    observer: StepObserver, evaluating: Evaluating, output: Node | None = None, part: nn.Module | None = None
) -> str:
    """A sentence with a `batch_fn` that gives class scores and labels on the observed batch, or "" if none does.

    Args:
        observer: The observed step.
        evaluating: The conditions under which the model may run.
        output: The network's output, if the step showed one.
        part: The `submodule` that the user chose.
    """
    batch = observer.original_batch
    has_forward = type(observer.root).forward.__qualname__ not in ("LightningModule.forward", "_forward_unimplemented")
    for inputs, labels, is_known in islice(_choices(observer, output), _MAX_TRIALS):

        def batch_fn(batch: Any, inputs: list[Place] = inputs, labels: Place = labels) -> tuple[Any, Any]:
            return tuple(tensor_at(batch, *place) for place in inputs), tensor_at(batch, *labels)

        try:
            call = declared_call(observer, evaluating, part, batch_fn, None, has_forward)
            with evaluating():
                scores, targets = call.scores_of(cloned(batch))
            call.as_outcomes(scores, targets, len(targets) if targets.ndim else 1)
        except (CannotMeasureError, ConfigurationError):
            continue
        # One output for each integer is as likely a regression.
        if isinstance(call.task, Task) and (is_known or scores.numel() > targets.numel()):
            spelled = [_spelled(batch, place) for place in inputs]
            is_plain = len(inputs) == 1 and not isinstance(tensor_at(batch, *inputs[0]), Mapping | list | tuple)
            given = spelled[0] if is_plain else f"({', '.join(spelled)}{',' * (len(inputs) == 1)})"
            opening = "Pass" if is_known else f"If `{_spelled(batch, labels)}` holds class labels, pass"
            return (
                f" {opening} `batch_fn=lambda batch: ({given}, {_spelled(batch, labels)})`, and add to it whatever "
                f"the step always does to the inputs of {call.description}."
            )
    return ""
