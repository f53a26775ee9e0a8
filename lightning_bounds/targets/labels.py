"""Brings a classifier's scores and targets into one form, or says why they are not a classifier's."""

import math

import torch
from torch import Tensor

from lightning_bounds.errors import CannotMeasureError

MAX_CLASSES = 1_000_000
SOFT_LABELS = "The targets are regression values or soft labels, as mixup and smoothing make them, and not classes."


class SoftLabelsError(CannotMeasureError):
    """The targets are not whole numbers."""


def class_labels(targets: Tensor) -> Tensor:
    """Integer labels from a vector, a column or one-hot rows."""
    targets = torch.atleast_1d(targets.detach())
    if targets.ndim > 1 and targets.shape[1:].numel() == 1:
        targets = targets.flatten()
    if targets.ndim > 2:
        raise CannotMeasureError(
            f"The targets have shape {tuple(targets.shape)}: a label per pixel or token, not one per example."
        )
    if targets.is_floating_point() and not bool((targets == targets.round()).all()):
        raise SoftLabelsError(f"{SOFT_LABELS} Give hard labels with `batch_fn=` or `train_loader=`.")
    if targets.ndim == 1:
        return targets.long()
    if not bool(((targets == 0) | (targets == 1)).all() & (targets.sum(1) == 1).all()):
        raise CannotMeasureError(
            f"The targets have shape {tuple(targets.shape)} and are not one-hot: several labels per example "
            "have no class error."
        )
    return targets.long().argmax(1)


def class_logits(scores: Tensor, count: int, *, are_probabilities: bool = False) -> Tensor:
    """Logits with one row per example and one column per class. A single score is that of class 1 against class 0."""
    if count == 1 and scores.ndim < 2:
        scores = scores.reshape(1, -1)  # `squeeze()` took the batch dimension of a single example.
    if scores.ndim == 0 or len(scores) != count or scores.shape[2:].numel() != 1:
        raise CannotMeasureError(
            f"Expected scores of shape ({count}, classes) or ({count},) for {count} labels, got {tuple(scores.shape)}."
        )
    scores = scores.detach().reshape(count, scores.shape[1:].numel())
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
    if scores.shape[1] > MAX_CLASSES:
        raise CannotMeasureError(f"The model scores {scores.shape[1]:,} classes. The limit is {MAX_CLASSES:,}.")
    if scores.shape[1] == 1:
        scores = torch.cat([1 - scores if are_probabilities else torch.zeros_like(scores), scores], dim=1)
    # Like torch's own losses, count a probability that rounded to 0 as e^-100.
    logits = scores.log().clamp(min=-100) if are_probabilities else scores
    if not bool((logits.amax(1).abs() < math.inf).all()):
        raise CannotMeasureError("The model's scores contain NaN or infinity, so it predicts no class.")
    return logits


def classification(
    scores: Tensor, targets: Tensor, *, are_probabilities: bool = False, ignore_index: int | None = None
) -> tuple[Tensor, Tensor]:
    """Logits (examples, classes) and labels (examples,), without the ignored examples."""
    labels = class_labels(targets).to(scores.device)
    logits = class_logits(scores, len(labels), are_probabilities=are_probabilities)
    if ignore_index is not None and bool((labels == ignore_index).any()):
        logits, labels = logits[labels != ignore_index], labels[labels != ignore_index]
    outside = (labels < 0) | (labels >= logits.shape[1])
    if bool(outside.any()):
        raise CannotMeasureError(
            f"Found the label {int(labels[outside][0])}, but the model scores classes 0 to {logits.shape[1] - 1}. "
            "Map the labels into that range, or make it the loss's `ignore_index`."
        )
    return logits, labels
