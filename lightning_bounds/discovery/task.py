"""Turns a candidate for a step's scores and labels into a `Task`, if a replay gives the step's own values."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from lightning_bounds.discovery.call import Task, replay
from lightning_bounds.discovery.criteria import Candidate, Criterion
from lightning_bounds.discovery.masking import IGNORED, loss_mask, masked_targets
from lightning_bounds.discovery.network import batch_items, before_selections
from lightning_bounds.discovery.observer import StepObserver
from lightning_bounds.discovery.recording import Evaluating
from lightning_bounds.errors import CannotMeasureError
from lightning_bounds.graph.capture import Network
from lightning_bounds.graph.closeness import agree
from lightning_bounds.graph.inputs import Arguments, cloned, settings_in, tensors_in
from lightning_bounds.graph.nodes import Kind, Node, ancestors
from lightning_bounds.targets.labels import class_logits
from lightning_bounds.targets.outcomes import Form

UNREPEATABLE = "The step's preparation cannot be repeated: it uses mixup, noise, or Python values from the batch."
RANDOM_MODEL = "Running the model again on the same batch gives other scores: it is random or stateful in eval mode."
OWN_THRESHOLD = "The step predicts classes by a threshold of its own. `output_fn=` can shift the scores to match it."


def reproduces(observer: StepObserver, nodes: list[Node], expected: list[Any], evaluating: Evaluating | None) -> bool:
    """Whether a replay gives the `expected` values. Modules really run only if `evaluating` is given."""
    if not observer.after_python_read.isdisjoint(ancestors(nodes)):
        return False
    given = {observer.batch: cloned(observer.original_batch)}
    try:
        with (evaluating or nullcontext)():
            actual = replay(nodes, given, None if evaluating else observer.recording)
    except CannotMeasureError:
        return False
    return all(map(agree, tensors_in(expected), tensors_in(actual)))


def are_probabilities(observer: StepObserver, scores: Node, form: Form) -> bool:
    """Whether the scores are distributions. One score's values cannot tell, since small logits lie in [0, 1] too."""
    if scores in observer.values and bool((observer.values[scores] < 0).any()):
        return False

    def network_to(end: Node) -> Network:
        return Network(observer.root, lambda given: replay([end], {observer.batch: given})[0])

    values = network_to(scores).outputs(batch := Arguments((observer.original_batch,), {}))[0]
    if not bool((values >= 0).all()):
        return False
    if form.class_axis is not None and values.ndim > 1 and values.shape[form.class_axis] > 1:
        totals = values.sum(form.class_axis)
        return agree(torch.ones_like(totals), totals)
    # One score may also be a column of a softmax.
    graph = network_to(before_selections(scores)[-1]).trace(batch)
    return graph.without_final_activation().dropped_activation in ("sigmoid", "softmax")


def reconstructs_input(observer: StepObserver, scores: Node, targets: Node) -> bool:
    """Whether the targets are one of the model's inputs, or were made from the whole of one entry by entry."""
    values = observer.values[targets]
    inputs = [node for node in batch_items(observer, [scores]) if node in observer.values]
    alike = [node for node in inputs if observer.values[node].numel() == values.numel()]
    sources = batch_items(observer, [targets])
    if sources and set(sources) <= set(alike):
        return len(inputs) == len(sources)  # A model that is handed the labels besides its inputs may ignore them.
    return len(inputs) == 1 and any(agree(observer.values[node].flatten(), values.flatten(), 0.0) for node in alike)


def why_not_classes(observer: StepObserver, candidate: Candidate | None) -> str | None:
    """The reason why the step is no classification, if there is one that no `batch_fn` could remove."""
    if candidate is None:
        return None
    name, targets = candidate.criterion.name, candidate.targets
    if candidate.criterion.kind is Criterion.REGRESSION:
        return f"The step's loss is `{name}`: this is regression, which has no classes."
    if candidate.is_binary and targets is not None and reconstructs_input(observer, candidate.scores, targets):
        return f"The targets of `{name}` are the model's input: this is an autoencoder, which has no classes."
    return None


def _predictions(scores: Tensor, form: Form, count: int, probabilities: bool) -> Tensor:
    if form is Form.CLASSES:
        return class_logits(scores, count, are_probabilities=probabilities).argmax(1)
    return (scores > 0.5 * probabilities).long() if form.class_axis is None else scores.argmax(form.class_axis)


def task_of(observer: StepObserver, candidate: Candidate, scores: Node, evaluating: Evaluating) -> Task | str:
    """The task with the candidate's labels and these `scores`, or the reason why there is none."""
    if (reason := why_not_classes(observer, candidate)) is not None:
        return reason
    criterion, targets = candidate.criterion, candidate.targets
    found_in = criterion.name if criterion.kind is Criterion.HAND_WRITTEN else f"`{criterion.name}`"
    if targets is None or targets.kind is not Kind.VARIABLE or targets in observer.weighted:
        return f"The targets of {found_in} do not come from the batch."
    ends, expected = [candidate.scores, targets], [criterion.scores, criterion.targets]
    if not reproduces(observer, ends, expected, None):
        return UNREPEATABLE
    if observer.recording.is_usable and not reproduces(observer, ends, expected, evaluating):
        return RANDOM_MODEL
    values = criterion.scores
    if scores is not candidate.scores:
        with evaluating():
            values = replay([scores], {observer.batch: cloned(observer.original_batch)})[0]
    form = candidate.form if scores is candidate.scores else None
    form = form or Form.of(values, criterion.targets, candidate.is_binary)
    probabilities = criterion.are_probabilities if scores is candidate.scores else None
    if probabilities is None:
        probabilities = are_probabilities(observer, scores, form)
    if candidate.decisions is not None and scores is candidate.scores:
        if form is Form.PIXELS and values.shape[:-1] == candidate.decisions.shape:
            form = Form.TOKENS if torch.equal(values.argmax(-1), candidate.decisions.long()) else form
        predictions = _predictions(values, form, candidate.decisions.numel(), probabilities)
        if not torch.equal(predictions.flatten(), candidate.decisions.flatten().long()):
            return OWN_THRESHOLD
    losses = [other.scores for other in observer.candidates if other.criterion.kind is Criterion.LOSS]
    if len({before_selections(node)[-1] for node in set(losses).intersection(observer.current_nodes)}) > 1:
        found_in += ", one of several losses on different scores (`submodule=` chooses another)"
    ignore_index = criterion.ignore_index
    if (masking := candidate.mask or loss_mask(observer, criterion, targets)) is not None:
        ignore_index = IGNORED if ignore_index is None else ignore_index
        targets = Node(masked_targets, (targets, *masking, ignore_index), name="masked")
        is_one_hot = form.class_axis is not None and values.numel() == criterion.targets.numel() > len(values)
        if is_one_hot or not reproduces(observer, [masking[0], targets], [observer.values.get(masking[0])], None):
            return f"The step masks {found_in} in a way that cannot be repeated on its labels."
        found_in += ", without the entries that the step masks"
    shapes = _fixed_shapes(observer, [scores, targets])
    return Task(scores, targets, probabilities, ignore_index, found_in, form, shapes)


def _fixed_shapes(observer: StepObserver, ends: list[Node]) -> tuple[tuple[int | None, ...], ...] | None:
    """The batch's shapes, with None for each size that no recorded number can stem from."""
    suspects = observer.after_size_read.intersection(ancestors(ends))
    numbers = [value for node in suspects for value in settings_in((node.args, node.kwargs))]
    if not numbers:
        return None
    shapes = [tensor.shape for tensor in tensors_in(observer.original_batch)]
    return tuple((shape[0] if shape[0] in numbers else None, *shape[1:]) if shape else () for shape in shapes)
