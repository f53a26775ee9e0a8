"""Tests by experiment whether a step treats two of its tensors as class scores and their labels.

The step's own operations run again on made-up scores and labels. A loss has to fall as each labelled class's score
rises against its rivals, and a metric has to count right predictions. A regression target, a mask, a group or an
action in reinforcement learning does neither.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from lightning_bounds.discovery.logits import Link, softmax_of
from lightning_bounds.discovery.network import before_conversions
from lightning_bounds.discovery.observer import StepObserver
from lightning_bounds.discovery.tail import Tail, on_host, random_like
from lightning_bounds.errors import users_code
from lightning_bounds.graph.nodes import Kind, Node
from lightning_bounds.targets.outcomes import Form

# Logits at which a prediction is certain, and the number of classes whose mistakes a metric is shown.
_CERTAIN = 20.0
_TRIED_CLASSES = 4
# Twice this leaves a float32 sigmoid below 1, so a hand-written `log(1 - p)` stays finite.
_NEARLY_CERTAIN = 7.5


@dataclass(frozen=True)
class Reading:
    """A way to read two tensors as scores and labels. `axis` holds the classes; without one each score is binary."""

    scores: Node
    labels: Node
    axis: int | None
    form: Form
    is_one_hot: bool = False
    ignore_index: int | None = None
    # A mask from the batch, and whether its nonzero entries are those that count.
    mask: tuple[Node, bool] | None = None


def _without_ones(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def is_zero_or_one(values: Tensor) -> bool:
    return bool(((values == 0) | (values == 1)).all())


def readings(observer: StepObserver, scores: Node, labels: Node) -> Iterator[Reading]:
    """The readings that the shapes and the observed values allow."""
    values, given = observer.values[scores], observer.values[labels]
    shape = tuple(values.shape)
    is_alike = _without_ones(shape) == _without_ones(given.shape) and is_zero_or_one(given)
    for axis in (1, -1)[: max(0, values.ndim - 1)]:
        form = Form.CLASSES if values.shape[2:].numel() == 1 else Form.PIXELS if axis == 1 else Form.TOKENS
        if shape[axis] > 1 and _without_ones(values.select(axis, 0).shape) == _without_ones(given.shape):
            yield Reading(scores, labels, axis, form)
        elif shape[axis] > 1 and is_alike and bool((given.reshape(shape).sum(axis) == 1).all()):
            yield Reading(scores, labels, axis, form, is_one_hot=True)
    if values.ndim and _without_ones(shape) == _without_ones(given.shape):
        yield Reading(scores, labels, None, Form.of(values, given, is_binary=True))


class LabelExperiment:
    """One reading, tried on one `objective` that the step computes from both tensors.

    Logits are passed around as a table with a row per entry, and labels as a vector. `link` turns logits into the
    kind of values that the scores hold, if those are not logits.
    """

    def __init__(self, observer: StepObserver, objective: Node, reading: Reading, link: Link | None) -> None:
        self._observer, self._objective, self._reading = observer, objective, reading
        self._scores, self._labels = observer.values[reading.scores], observer.values[reading.labels]
        self._is_binary = reading.axis is None
        self._classes = 2 if reading.axis is None else self._scores.shape[reading.axis]
        self._entries = self._scores.numel() // (1 if self._is_binary else self._classes)
        self._link = link if reading.axis is None else softmax_of(self._scores, reading.axis)
        self._tail = Tail(observer, objective, [reading.scores, reading.labels])
        self._noise = random_like(self._scores).reshape(self._entries, -1)

    def _from_table(self, table: Tensor) -> Tensor:
        if (axis := self._reading.axis) is None:
            return table.reshape(self._scores.shape)
        return table.reshape(self._scores.movedim(axis, -1).shape).movedim(-1, axis).contiguous()

    def _value(self, logits: Tensor, labels: Tensor, masks: dict[Node, Tensor]) -> Tensor:
        scores = self._from_table(logits)
        labels = self._from_table(one_hot(labels, self._classes)) if self._reading.is_one_hot else labels
        given = {self._reading.labels: labels, **masks}
        given = {node: self._like(node, values) for node, values in given.items()}
        given[self._reading.scores] = scores.clone() if self._link is None else self._link(scores)
        tail = Tail(self._observer, self._objective, given) if masks else self._tail
        return tail.run(given)[0].double().sum()  # type: ignore[no-any-return]

    def _like(self, node: Node, values: Tensor) -> Tensor:
        observed = self._observer.values[node]
        return on_host(values.reshape(observed.shape).to(observed.dtype))  # type: ignore[no-any-return]

    def _predicting(self, classes: Tensor, margin: float) -> Tensor:
        """Logits that put the given classes ahead by `margin`."""
        classes = classes.clamp(0, self._classes - 1)
        table = 2 * classes[:, None] - 1 if self._is_binary else one_hot(classes, self._classes)
        return margin * table.to(self._noise.dtype)

    def _mistaking(self, labels: Tensor, label: int, rival: int) -> Tensor:
        """Logits that are right, except that they take `label` for `rival` and rank it last."""
        right = self._predicting(labels, _CERTAIN / 2)
        wrong = self._predicting(torch.full_like(labels, rival), _CERTAIN) - right
        return wrong.where(labels[:, None] == label, right)

    def _side_inputs(self) -> list[Node]:
        """The batch's other tensors that take part in the objective."""
        observer = self._observer
        found = (node for node in self._tail.fixed if node.kind is Kind.VARIABLE and node not in observer.weighted)
        return list(dict.fromkeys(before_conversions(node)[-1] for node in found if node in observer.values))

    def label_sets(self) -> Iterator[list[int]]:
        """The labels to try: the classes, and a value that the step may ignore. Nothing if the real ones do not fit."""
        observer, classes = self._observer, range(self._classes)
        seen = [] if self._reading.is_one_hot else [int(label) for label in self._labels.unique().tolist()]
        outside = [label for label in seen if label not in classes]
        # Other weights, such as a random field's transitions, mean that the scores alone do not make the prediction.
        weights = [node for node in self._tail.fixed if node in observer.weighted and node.kind is Kind.CONSTANT]
        has_weights = any(observer.values[node].ndim > 1 for node in weights if node in observer.values)
        if len(outside) > 1 or has_weights or any(map(observer.runs_weighted_module, self._tail.steps)):
            return
        # The observed batch may happen to lack the ignored value.
        named = [n.args[1] for n in self._tail.steps if n.name.strip("_") in ("eq", "ne") and len(n.args) == 2]
        named += [node.kwargs.get("ignore_index") for node in self._tail.steps]
        named = [value for value in named if type(value) is int and value not in classes]
        for extra in [named[:1], []] if named and not outside and not self._reading.is_one_hot else [outside]:
            yield list(dict.fromkeys([0, classes[-1], *extra, *seen, *islice(classes, self._entries)]))

    def _labellings(self, label_set: list[int]) -> list[Tensor]:
        """Two labellings that differ in every entry, so that whatever follows both follows the labels."""
        order = torch.randperm(self._entries, generator=torch.Generator().manual_seed(0), device="cpu")
        return [order.new_tensor(label_set)[(order + shift) % len(label_set)] for shift in (0, 1)]

    def _gradient(self, labels: Tensor, masks: dict[Node, Tensor]) -> Tensor:
        """At logits near 0, where no loss is flat. Exactly 0 is the kink of many."""
        with torch.enable_grad():
            logits = (0.01 * self._noise).requires_grad_()
            if not (value := self._value(logits, labels, masks)).requires_grad:
                return torch.zeros_like(logits)
            with users_code("The loss's gradient"):
                return torch.autograd.grad(value, logits, materialize_grads=True)[0]

    def _masks(self, labels: Tensor) -> list[tuple[Node, bool]]:
        """The side inputs that switch entries off, which the observed batch need not show."""
        found, is_set = [], self._noise[:, 0] > self._noise[:, 0].median()
        for node in self._side_inputs():
            if self._observer.values[node].numel() == self._entries and is_zero_or_one(self._observer.values[node]):
                counts = self._gradient(labels, {node: is_set}).any(1)
                found += [(node, side) for side in (True, False) if counts.any() and not counts[is_set != side].any()]
        return found

    def _with_ignored(self, counts: dict[int, bool]) -> Reading | None:
        """The reading, if all classes count but for one label at most."""
        ignored = [label for label, is_counted in counts.items() if not is_counted]
        counted = [label for label, is_counted in counts.items() if is_counted]
        if len(ignored) > 1 or len(counted) < 2 or not all(0 <= label < self._classes for label in counted):
            return None
        return replace(self._reading, ignore_index=ignored[0] if ignored else None)

    def as_loss(self, label_set: list[int]) -> Reading | None:
        """The reading, with what the step leaves out, if the objective is a classification loss."""
        labellings = self._labellings(label_set)
        if len(masks := self._masks(labellings[0])) > 1:
            return None
        everything = {node: torch.full((self._entries,), side, device="cpu") for node, side in masks}
        labels, gradient = torch.cat(labellings), torch.cat([self._gradient(each, everything) for each in labellings])
        counts = gradient.any(1)
        counted = set(labels[counts].tolist())
        reading = self._with_ignored({label: label in counted for label in labels.unique().tolist()})
        if reading is None:
            return None
        if not bool((counts | (labels == reading.ignore_index)).all()) and not self._mines_hard_entries(reading):
            return None  # The step leaves entries out by a rule that is not known.
        labels, gradient = labels[counts], gradient[counts]
        if self._is_binary:
            is_loss = bool((gradient[:, 0] * (2 * labels - 1) < 0).all())
            is_loss = is_loss and self._has_boundary_at_zero(labellings[0], everything)
        else:
            own = gradient.gather(1, labels[:, None])[:, 0]
            is_loss = bool(((own < 0) & (own == gradient.amin(1)) & (gradient.amax(1) > 0)).all())
            # With one-hot rows, only competition between the scores tells classes from several labels.
            competes = gradient.sum(1).abs() < 0.01 * own.abs()
            is_loss = is_loss and (not self._reading.is_one_hot or bool(competes.all()))
        return replace(reading, mask=masks[0] if masks else None) if is_loss else None

    def _mines_hard_entries(self, reading: Reading) -> bool:
        """Whether the loss can only have left entries out for being easy, as a top-k or Lovász loss does."""
        sorts = any(node.name in ("sort", "topk") for node in self._tail.steps)
        return sorts and not self._side_inputs() and reading.ignore_index not in range(self._classes)

    def _has_boundary_at_zero(self, labels: Tensor, masks: dict[Node, Tensor]) -> bool:
        """A regression on 0 and 1 would punish certainty, and a ranking loss would not mind a common shift."""
        for margin in (_CERTAIN, _NEARLY_CERTAIN):
            right = self._predicting(labels, margin)
            values = [float(self._value(z, labels, masks)) for z in (0 * right, right, 2 * right, right + 1.1 * margin)]
            if all(map(math.isfinite, values)):
                break
        undecided, certain, more_certain, shifted = values
        gain = undecided - certain
        return gain > 0 and abs(more_certain - certain) < 1e-3 * gain < shifted - certain

    def as_metric(self, label_set: list[int]) -> Reading | None:
        """The reading, if the objective depends on the predictions alone and falls with every kind of mistake."""
        if self._side_inputs():
            return None
        labels = self._labellings(label_set)[0]
        right = self._predicting(labels, _CERTAIN / 2)
        best = float(self._value(right, labels, {}))
        if float(self._value(0.6 * right, labels, {})) != best:
            return None
        counts = {}
        for label in label_set[: min(_TRIED_CLASSES, self._entries)]:
            rivals = {(label + step) % self._classes for step in (1, -1)}
            values = [float(self._value(self._mistaking(labels, label, rival), labels, {})) for rival in rivals]
            counts[label] = all(value < best for value in values)
            if not counts[label] and any(value != best for value in values):
                return None
        return self._with_ignored(counts)
