"""Synthetic runs for the diagnosis: each example has a lasting difficulty, and new luck at each measurement."""

from dataclasses import dataclass, field

import numpy as np
import torch
from scipy.special import expit, ndtri

from lightning_bounds.diagnosis import inputs
from lightning_bounds.diagnosis.diagnose import Diagnosis
from lightning_bounds.diagnosis.evidence import Confusions, Evidence, Profiles, Split
from lightning_bounds.diagnosis.examples import ExampleRecord, Scores


@dataclass
class SyntheticSplit:
    """`errors` is each class's error, or a function of the epoch that gives it. `taken_for` overrides the model."""

    name: str
    sizes: np.ndarray
    errors: object
    generator: np.random.Generator
    taken_for: dict = field(default_factory=dict)
    record: ExampleRecord | None = None
    unscored: int = 0

    def __post_init__(self):
        self.labels = np.repeat(np.arange(len(self.sizes)), self.sizes)
        self.difficulty = self.generator.normal(size=len(self.labels))
        self.rivals = (self.labels + self.generator.integers(1, min(4, len(self.sizes)), len(self.labels))) % len(
            self.sizes
        )
        self.inputs = self.generator.normal(size=(len(self.labels), 8)).astype(np.float32)
        self.summaries = None

    def measured(self, epoch):
        count, classes, labels = len(self.labels), len(self.sizes), self.labels
        errors = np.broadcast_to(self.errors(epoch) if callable(self.errors) else self.errors, classes)
        luck = 0.8 * self.difficulty + 0.6 * self.generator.normal(size=count)
        probability, rivals = expit(2 * (luck - ndtri(errors)[labels])).clip(1e-6, 1), self.rivals.copy()
        probability[list(self.taken_for)], rivals[list(self.taken_for)] = 0.2, list(self.taken_for.values())
        predictions = np.where(probability > 0.5, labels, rivals)
        if self.summaries is None:
            x = torch.from_numpy(self.inputs)
            self.summaries = inputs.fingerprints([x]).numpy(), Profiles(labels, inputs.profiles(x).numpy(), x.shape[1:])
        known = np.arange(count), np.empty(count, dtype=object), self.summaries[0], labels, predictions
        scores = Scores(*known, rivals[:, None], -np.log(probability), 1 - probability[:, None])
        self.record = ExampleRecord.of(scores, self.record)
        cells, counts = np.unique(labels * classes + predictions, return_counts=True)
        wrong = np.bincount(labels, predictions != labels, classes)
        confusions = Confusions(cells // classes, cells % classes, counts.astype(float))
        size = count + self.unscored
        return Split(self.name, self.sizes.astype(float), wrong, confusions, self.record, self.summaries[1], size)


def splits(sizes, held_out_sizes, errors=0.1, held_out_errors=None, *, seed=0):
    """By default both splits come from one distribution, which is the case most prone to false alarms."""
    generator, sizes = np.random.default_rng(seed), np.asarray(sizes)
    held_out_errors = errors if held_out_errors is None else held_out_errors
    return (
        SyntheticSplit("train", sizes, errors, generator),
        SyntheticSplit("validation", np.broadcast_to(held_out_sizes, len(sizes)), held_out_errors, generator),
    )


def findings_by_epoch(train, held_out, epochs=range(1, 9), diagnosis=None, **evidence):
    diagnosis, sizes = diagnosis or Diagnosis(), train.sizes.astype(float)
    return [
        diagnosis.findings(
            Evidence(train.measured(epoch), held_out.measured(epoch), sizes, "class {}".format, epoch, **evidence)
        )
        for epoch in epochs
    ]


def named(findings):
    """The kinds and classes, without the remarks."""
    remarks = ("class_shares", "overconfidence", "equal_inputs", "not_looked_at")
    return [(finding.kind, finding.classes) for finding in findings if finding.kind not in remarks]
