"""Per-class errors and losses from scikit-learn."""

import numpy as np
import torch
from sklearn.metrics import accuracy_score, log_loss, multilabel_confusion_matrix, recall_score


def probabilities(logits):
    logits = logits.detach().cpu().double().reshape(len(logits), -1)
    return (
        torch.cat([1 - logits.sigmoid(), logits.sigmoid()], 1) if logits.shape[1] == 1 else logits.softmax(1)
    ).numpy()


def class_errors(logits, labels):
    scores = probabilities(logits)
    classes = range(scores.shape[1])
    return 1 - recall_score(labels.cpu(), scores.argmax(1), labels=classes, average=None, zero_division=np.nan)


def class_losses(logits, labels):
    scores, labels = probabilities(logits), labels.cpu().numpy()
    classes = range(scores.shape[1])
    return np.array(
        [log_loss(labels[labels == c], scores[labels == c], labels=classes) if c in labels else np.nan for c in classes]
    )


def expected_gaps(train_logits, train_labels, val_logits, val_labels):
    """The values that a monitor should log, by key."""
    errors = class_errors(val_logits, val_labels) - class_errors(train_logits, train_labels)
    losses = class_losses(val_logits, val_labels) - class_losses(train_logits, train_labels)
    train, val = (
        accuracy_score(labels.cpu(), probabilities(logits).argmax(1))
        for logits, labels in ((train_logits, train_labels), (val_logits, val_labels))
    )
    values = {
        "class_gap/worst": np.nanmax(errors),
        "class_gap/mean": np.nanmean(errors),
        "class_gap/overall": train - val,
    }
    for name, gaps in (("error", errors), ("loss", losses)):
        values.update({f"class_gap_{name}/{index}": gap for index, gap in enumerate(gaps) if not np.isnan(gap)})
    return values


def recall_and_specificity(predictions, labels, classes, weights=None):
    """Per class, for labels (examples,) or (examples, classes)."""
    wanted = None if np.ndim(labels) == 2 else range(classes)
    tables = multilabel_confusion_matrix(labels, predictions, labels=wanted, sample_weight=weights)
    with np.errstate(invalid="ignore"):
        return tables[:, 1, 1] / tables[:, 1].sum(1), tables[:, 0, 0] / tables[:, 0].sum(1)
