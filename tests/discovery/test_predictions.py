"""Errors are counted as the step counts them: at its threshold, and on the rows that it scores."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MetricCollection, classification
from torchmetrics.functional.classification import binary_accuracy, binary_auroc

from lightning_bounds import BoundsMonitor
from tests.helpers.harness import TRAIN, VAL, Classifier, assert_has, assert_no_gap, blobs, gaps_of, loaders, mlp, said
from tests.helpers.steps import measured, scored_by

TWO_CLASSES = blobs(90, 1, 2), blobs(50, 2, 2)


def error_gaps(is_wrong, splits):
    seen, unseen = (
        torch.stack([is_wrong(x, y)[y == c].double().mean() for c in y.unique()])
        for x, y in (split[:] for split in splits)
    )
    return {f"class_gap_error/{label}": gap for label, gap in enumerate((unseen - seen).tolist())}


def binary_loss(z, y):
    if z.shape[1] == 2:
        return cross_entropy(z, y)
    return functional.binary_cross_entropy_with_logits(z[:, 0], y.float())


def probability(z):
    return z.softmax(1)[:, 1] if z.shape[1] == 2 else z[:, 0].sigmoid()


def validated_by(metric, outputs=1, read=probability, loss=binary_loss):
    def validate(z, y):
        metric(read(z), y)
        return loss(z, y)

    module = scored_by(loss, mlp(outputs, noisy=False), validate)
    module.metric = metric
    return module


def collection(**thresholds):
    return MetricCollection({name: classification.BinaryAccuracy(t) for name, t in thresholds.items()})


@pytest.mark.parametrize("outputs", [1, 2])
@pytest.mark.parametrize(
    ("metric", "threshold"),
    [
        (lambda: classification.BinaryF1Score(threshold=0.7), 0.7),
        (lambda: lambda p, y: binary_accuracy(p, y, threshold=0.7), 0.7),
        (lambda: lambda p, y: ((p > 0.7).long() == y).sum(), 0.7),
        (lambda: lambda p, y: ((p >= 0.3) & (y == 1)).sum(), 0.3),
        (lambda: collection(usual=0.5, strict=0.7), 0.5),
        (lambda: classification.BinaryAUROC(thresholds=7), 0.5),
        (lambda: lambda p, y: binary_auroc(p, y, thresholds=4), 0.5),
        (lambda: lambda p, y: (p > 0.7).float().mean(), 0.5),
    ],
)
def test_errors_are_counted_at_the_steps_threshold(metric, threshold, outputs):
    module = validated_by(metric(), outputs)
    monitor = measured(module, loaders(*TWO_CLASSES))
    losses = {key: value for key, value in gaps_of(module.net, *TWO_CLASSES).items() if "loss" in key}
    errors = error_gaps(lambda x, y: (probability(module.net(x)) > threshold) != y, TWO_CLASSES)
    assert_has(monitor.history[-1], {**errors, **losses})
    assert ("own threshold" in said(monitor)) == (threshold != 0.5)


@pytest.mark.parametrize("arguments", [{}, {"batch_fn": tuple}, {"every_n_train_steps": 6}])
def test_a_metric_that_is_given_logits(arguments):
    module = validated_by(classification.BinaryAccuracy(0.7), read=lambda z: z[:, 0])
    monitor = measured(module, loaders(*TWO_CLASSES), BoundsMonitor(**arguments))
    assert_has(monitor.history[-1], error_gaps(lambda x, y: (probability(module.net(x)) > 0.7) != y, TWO_CLASSES))


def test_a_column_of_a_softmax_is_a_probability():
    module = validated_by(MetricCollection([classification.BinaryAUROC(), classification.BinaryAccuracy()]), 2)
    assert_has(measured(module, loaders(*TWO_CLASSES)).history[-1], gaps_of(module.net, *TWO_CLASSES))


def test_several_thresholds_are_refused():
    monitor = measured(validated_by(collection(loose=0.3, strict=0.7)), loaders(*TWO_CLASSES))
    assert_no_gap(monitor, "threshold of its own")


def test_a_certificate_is_not_given_for_another_threshold_and_the_advice_works():
    def run(**arguments):
        module = validated_by(classification.BinaryAccuracy(0.7))
        return module, measured(module, loaders(*TWO_CLASSES), BoundsMonitor(certified_radius=0.01, **arguments))

    _, monitor = run()
    assert "certified/accuracy" not in monitor.history[-1]
    assert "subtracts 0.8473" in said(monitor)
    module, monitor = run(output_fn=lambda z: z - 0.8473)
    assert "certified/accuracy" in monitor.history[-1]
    assert_has(monitor.history[-1], error_gaps(lambda x, y: (probability(module.net(x)) > 0.7) != y, TWO_CLASSES))


def test_a_metrics_top_k():
    module = validated_by(classification.MulticlassAccuracy(3, top_k=2), 3, lambda z: z.softmax(1), cross_entropy)
    monitor = measured(module)
    assert_has(monitor.history[-1], error_gaps(lambda x, y: module.net(x).argmin(1) == y, (TRAIN, VAL)))
    assert "top-2" in said(monitor)


def with_neighbours(split, batch_size):
    """Batches whose first rows are the examples to score, followed by rows that must not be."""

    def collate(rows):
        x, y = (torch.cat([part[rows], other[:40]]) for part, other in zip(split[:], blobs(40, 9)[:], strict=True))
        count = len(rows)
        kinds = {"int": count, "numpy": np.int64(count), "tensor": torch.tensor(count), "list": [count, 40]}
        return {"x": x, "y": y, "ids": torch.tensor(rows), "rows": list(range(count)), "total": count + 40, **kinds}

    return DataLoader(range(len(split)), batch_size, collate_fn=collate)


def picking(rows_of):
    def loss(self, batch):
        rows = rows_of(batch)
        return cross_entropy(self.net(batch["x"])[rows], batch["y"][rows])

    return loss


FOLLOWED = {
    "int": picking(lambda b: slice(b["int"])),
    "numpy": picking(lambda b: slice(b["numpy"])),
    "tensor": picking(lambda b: slice(b["tensor"])),
    "list": picking(lambda b: slice(b["list"][0])),
    "int()": picking(lambda b: slice(int(b["tensor"]))),
    "item": picking(lambda b: slice(b["tensor"].item())),
    "len": picking(lambda b: slice(len(b["ids"]))),
    "shape": picking(lambda b: slice(0, b["ids"].shape[0])),
    "range": picking(lambda b: range(b["int"])),
    "arange": picking(lambda b: torch.arange(b["int"])),
    "narrow": lambda self, b: cross_entropy(self.net(b["x"]).narrow(0, 0, b["int"]), b["y"].narrow(0, 0, b["int"])),
    "between layers": lambda self, b: cross_entropy(self.net[1:](self.net[0](b["x"])[: b["int"]]), b["y"][: b["int"]]),
    "of the losses": lambda self, b: cross_entropy(self.net(b["x"]), b["y"], reduction="none")[: b["int"]].mean(),
}


@pytest.mark.parametrize("name", FOLLOWED)
def test_a_count_of_rows_is_read_from_each_batch(name):
    module = Classifier(mlp(noisy=False), FOLLOWED[name])
    monitor = measured(module, (with_neighbours(TRAIN, 8), with_neighbours(VAL, 32)))
    assert_has(monitor.history[-1], {**gaps_of(module.net), "class_gap_probe/examples": 90})
    assert "lipschitz/log10_upper" in monitor.history[-1]


@pytest.mark.parametrize(
    "rows_of",
    [
        lambda b: slice(b["int"] - 2),
        lambda b: slice(len(b["ids"]) // 2),
        lambda b: slice(b["tensor"].item() - 2),
        lambda b: list(range(b["int"])),
        lambda b: torch.tensor(b["rows"]),
        lambda b: torch.from_numpy(np.arange(b["int"])),
        lambda b: torch.arange(b["int"] - 2),
        lambda b: torch.arange(len(b["y"])) < b["int"],
    ],
)
def test_rows_that_are_computed_in_python_are_refused(rows_of):
    monitor = measured(Classifier(loss=picking(rows_of)), (with_neighbours(TRAIN, 8), with_neighbours(VAL, 32)))
    assert_no_gap(monitor, "Python")


def test_a_column_that_the_batch_chooses_is_not_frozen():
    def tasks(split):
        return DataLoader([(x, y, index % 2) for index, (x, y) in enumerate(DataLoader(split, 16))], None)

    module = Classifier(
        nn.Sequential(mlp(6), nn.Unflatten(1, (2, 3))), lambda self, b: cross_entropy(self.net(b[0])[:, b[2]], b[1])
    )
    assert_no_gap(measured(module, (tasks(TRAIN), tasks(VAL))), "Python number")


def test_other_masks_on_the_losses_of_training_and_validation_are_refused():
    def loss(mask):
        return lambda self, b: -(self.net(b[0]).log_softmax(1).gather(1, b[1][:, None])[:, 0] * b[mask]).mean()

    graph = TensorDataset(*TRAIN.tensors, torch.arange(90) < 40, torch.arange(90) >= 40)
    assert_no_gap(measured(Classifier(loss=loss(2), val_loss=loss(3)), [DataLoader(graph, 90)] * 2), "different masks")
