"""What a classifier got right and wrong, entry by entry, whatever form its targets have."""

from dataclasses import dataclass
from enum import Enum

import torch
from torch import Tensor

from lightning_bounds.errors import CannotMeasureError
from lightning_bounds.targets.labels import class_labels, classification


class Form(Enum):
    """How scores and targets are laid out."""

    CLASSES = "one class per example"
    PIXELS = "one class per pixel or token"
    TOKENS = "one class per token, scored along the last dimension"
    LABELS = "several labels per example, each with its own score"
    MASK = "two classes, with every score one pixel or token"

    @classmethod
    def of(cls, scores: Tensor, targets: Tensor, is_binary: bool | None) -> "Form":
        """The form of these tensors. `is_binary`: whether each score is a yes-or-no prediction; None if unknown."""
        if scores.shape[1:].numel() > 1 and scores.numel() == targets.numel():
            is_one_hot = scores.shape[1] > 1 and bool((targets.reshape(scores.shape).sum(1) - 1).abs().max() < 0.01)
            if is_binary or (is_binary is None and not is_one_hot):
                return cls.MASK if scores.ndim == 3 or scores.shape[1] == 1 else cls.LABELS
        if scores.shape[2:].numel() == 1:
            return cls.CLASSES
        is_last, is_second = (targets.shape == scores.select(axis, 0).shape for axis in (-1, 1))
        return cls.TOKENS if is_last and not is_second else cls.PIXELS

    @property
    def class_axis(self) -> int | None:
        """The dimension along which classes compete, if they do."""
        return None if self in (Form.LABELS, Form.MASK) else -1 if self is Form.TOKENS else 1


@dataclass(frozen=True)
class DecisionRule:
    """How logits become predictions.

    Of two classes, class 1 is predicted above the probability `threshold`. With `top_k`, a label among the k highest
    scores counts as predicted, as in torchmetrics.
    """

    threshold: float = 0.5
    top_k: int = 1

    def predictions(self, logits: Tensor, labels: Tensor) -> Tensor:
        if self.threshold != 0.5:
            return (logits.softmax(1)[:, 1] > self.threshold).long()
        if self.top_k == 1:
            return logits.argmax(1)
        return labels.where((logits.topk(self.top_k).indices == labels[:, None]).any(1), logits.argmax(1))


HIGHEST_SCORE = DecisionRule()


@dataclass(frozen=True)
class Outcomes:
    """One entry per scored example, pixel, or label of an example.

    An entry is about the class `subjects`. With one class per entry that is its label, `truths` is 1, and
    `predictions` is a class. With several labels, `truths` and `predictions` say whether the label is present.
    `rows` is the example that it belongs to, where that is known.
    """

    subjects: Tensor
    truths: Tensor
    predictions: Tensor
    losses: Tensor
    rows: Tensor | None
    classes: int
    is_multilabel: bool
    are_independent: bool
    logits: Tensor | None = None  # With one class per entry.


def _one_row_per_entry(scores: Tensor, targets: Tensor, form: Form) -> tuple[Tensor, Tensor]:
    if form is Form.CLASSES:
        return scores, targets
    axis = 1 if form is Form.LABELS else form.class_axis
    if axis is not None and targets.numel() == scores.numel():
        targets = targets.reshape(scores.shape).movedim(axis, -1)
    if axis is not None:
        scores = scores.movedim(axis, -1)
    if form.class_axis is None:
        return scores.flatten(), targets.flatten()
    return scores.flatten(0, -2), targets.flatten(0, -2) if targets.shape == scores.shape else targets.flatten()


def outcomes_of(
    scores: Tensor,
    targets: Tensor,
    form: Form,
    *,
    are_probabilities: bool = False,
    ignore_index: int | None = None,
    rule: DecisionRule = HIGHEST_SCORE,
) -> Outcomes:
    flat_scores, flat_targets = _one_row_per_entry(scores.detach(), targets.detach(), form)
    if form.class_axis is None and flat_scores.shape != flat_targets.shape:
        raise CannotMeasureError(
            f"Expected one target per score, got scores {tuple(scores.shape)} and targets {tuple(targets.shape)}."
        )
    given = class_labels(flat_targets).to(scores.device)
    logits, labels = classification(flat_scores, given, are_probabilities=are_probabilities, ignore_index=ignore_index)
    places = torch.arange(len(given), device=given.device)
    places = places if len(labels) == len(given) else places[given != ignore_index]
    rows = places if form is Form.CLASSES else places // (len(given) // max(1, len(scores)) or 1)
    losses = -logits.log_softmax(1).gather(1, labels[:, None]).flatten()
    predictions = rule.predictions(logits, labels)
    if form is Form.LABELS:
        count, is_plain = scores.shape[1], scores.shape[2:].numel() == 1
        return Outcomes(places % count, labels, predictions, losses, rows, count, True, is_plain)
    ones = torch.ones_like(labels)
    return Outcomes(labels, ones, predictions, losses, rows, logits.shape[1], False, form is Form.CLASSES, logits)
