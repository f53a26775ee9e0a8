"""What deserves a line, though it may be intended: other class shares, overconfidence, and a partial view."""

import math
from collections.abc import Iterator

import numpy as np
import scipy

from lightning_bounds.diagnosis.evidence import FEW_TO_COMPARE, Evidence, Weighed
from lightning_bounds.diagnosis.finding import Finding
from lightning_bounds.diagnosis.significance import normal_limit

# The share of the examples that would have to change class for the splits to agree.
_OTHER_SHARES = 0.1
_OVERCONFIDENCE = 0.05


def class_shares(evidence: Evidence, level: float) -> Iterator[Weighed]:
    """Pearson's test that both splits have the same class frequencies."""
    table = np.stack([evidence.class_sizes, evidence.held_out.examples])
    expected = table.sum(1, keepdims=True) * table.sum(0) / table.sum()
    statistic = ((table - expected) ** 2 / expected.clip(1)).sum()
    train, held_out = table / table.sum(1, keepdims=True)
    is_real = scipy.special.chdtrc(max(1, table.any(0).sum() - 1), statistic) <= level
    if is_real and abs(train - held_out).sum() / 2 >= _OTHER_SHARES:
        label = int(abs(train - held_out).argmax())
        text = (
            f"The classes have other shares in the two splits: {evidence.name_of(label)} is {train[label]:.1%} of "
            f"training and {held_out[label]:.1%} of {evidence.held_out.word}."
        )
        yield Finding("class_shares", text, "If that is not intended, stratify the split.", (label,)), 0.0


def overconfidence(evidence: Evidence, level: float) -> Iterator[Weighed]:
    """Whether the probability of the predicted class exceeds the held-out accuracy."""
    if (record := evidence.held_out.record) is None:
        return
    own, rival = np.exp(-record.latest.loss), record.latest.rival_probabilities[:, 0]
    confidence, is_right = np.maximum(own, rival), own > rival  # Also where the errors are top-k.
    # Half an error keeps the variance above 0 for a model that is always certain.
    noise = math.sqrt((confidence * (1 - confidence)).sum() + 0.5) / len(confidence)
    if confidence.mean() - is_right.mean() >= max(_OVERCONFIDENCE, normal_limit(level) * noise):
        text = (
            f"In {evidence.held_out.word} the model gives its predictions {confidence.mean():.0%} probability on "
            f"average, and {is_right.mean():.0%} of them are right."
        )
        yield Finding("overconfidence", text, "If you use the probabilities, fit a temperature on held-out data."), 0.0


def not_looked_at(evidence: Evidence) -> Iterator[Weighed]:
    """What a sample of the training set cannot show, so that no finding does not pass for an all-clear."""
    train = evidence.train
    if train.record is None or not train.not_looked_at:
        return
    seen, size = len(train.record.latest), len(train.record.latest) + train.not_looked_at
    text = (
        f"Only {seen:,} of {size:,} training examples were looked at, so copies of the others in "
        f"{evidence.held_out.word} go unnoticed, as do their wrong labels."
    )
    typical = float(np.median(train.examples[evidence.class_sizes > 0]))
    if len(train.examples) > 1 and typical < FEW_TO_COMPARE:
        text += (
            f" With about {typical:.0f} of each class, a shift or label noise in a single class can hardly be shown."
        )
    yield Finding("not_looked_at", text, "`probe_size=None` looks at all of them, for a longer pass."), 0.0
