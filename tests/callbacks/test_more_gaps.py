"""ClassGapMonitor on groups, sub-tasks, several labels, pixels and several validation loaders."""

import numpy as np
import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from lightning_bounds import (
    BoundsMonitor,
    CannotMeasureError,
    ClassGapMonitor,
    ClassGradientNoise,
    ConfigurationError,
    MonitorWarning,
    PacBayesMonitor,
    RobustGapMonitor,
)
from tests.helpers.harness import (
    TRAIN,
    VAL,
    Classifier,
    MemoryLogger,
    Stream,
    assert_has,
    blobs,
    fit,
    gaps_of,
    loaders,
    make_trainer,
    mlp,
    said,
)
from tests.oracles.gaps import expected_gaps, recall_and_specificity


def with_groups(data, name=int):
    return [(x, y, name(x[0] > 0)) for x, y in data]


def errors(net, data):
    return (net.eval()(data[:][0]).argmax(1) != data[:][1]).double()


def sex(is_positive):
    return "f/x" if is_positive else "m"


@pytest.mark.parametrize(
    ("name", "arguments", "tags"),
    [
        (int, {"group_by": 2}, "01"),
        (bool, {"group_by": -1, "group_names": ["no", "yes"]}, ["no", "yes"]),
        (sex, {"group_by": lambda batch: batch[2]}, ["m", "f/x"]),
    ],
)
def test_groups_recall_specificity_and_a_subtask(name, arguments, tags):
    module, best = Classifier(), ModelCheckpoint(monitor="group_gap/worst")
    monitor = ClassGapMonitor(class_names=["a", "b", "c"], subtask_weights={"a": 3, 2: 1}, **arguments)
    fit(module, monitor, best, data=loaders(with_groups(TRAIN, name), with_groups(VAL, name)))
    record, net = monitor.history[-1], module.net.eval()
    for value, tag in enumerate(tags):
        seen, unseen = (errors(net, data)[(data[:][0][:, 0] > 0) == value].mean() for data in (TRAIN, VAL))
        assert record[f"group_gap_error/{tag}"] == pytest.approx(unseen - seen)
        assert record[f"group_gap_error_low/{tag}"] < unseen - seen < record[f"group_gap_error_high/{tag}"]
    assert best.best_model_score.item() == pytest.approx(min(r["group_gap/worst"] for r in monitor.history))
    seen, unseen = (np.array(recall_and_specificity(net(x).argmax(1), y, 3)) for x, y in (TRAIN[:], VAL[:]))
    for kind, gaps in zip(("recall", "specificity"), seen - unseen, strict=True):
        assert [record[f"class_gap_{kind}/{tag}"] for tag in "abc"] == pytest.approx(gaps)
    assert record["subtask_gap/error"] == pytest.approx(np.average((seen - unseen)[0], weights=[3, 0, 1]))


def test_groups_named_by_strings_in_a_stream_of_dicts():
    def stream(data):
        return DataLoader(Stream([{"x": x, "y": y, "sex": g} for x, y, g in with_groups(data, sex)]), 16)

    module = Classifier(loss=lambda self, batch: functional.cross_entropy(self.net(batch["x"]), batch["y"]))
    fit(module, monitor := ClassGapMonitor(group_by="sex", probe_size=85), data=(stream(TRAIN), stream(VAL)))
    seen, unseen = (errors(module.net, data)[data[:][0][:, 0] <= 0].mean() for data in (TRAIN, VAL))
    assert monitor.history[-1]["group_gap_error/m"] == pytest.approx(unseen - seen)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"group_by": 5}, "failed on a batch"),
        ({"group_by": 2}, "must both hold"),
        ({"group_by": lambda batch: batch[0][:, 0]}, "bins"),
        ({"group_by": lambda batch: batch[1][:3]}, "3 groups for 16"),
        ({"group_by": 1, "group_names": ["a", "b"]}, "none for 2"),
        ({"subtask_weights": [1, 1]}, "each of the 3 classes"),
        ({"subtask_weights": {7: 1}}, "names class 7"),
        ({"subtask_weights": {"cat": 1}}, "not among the `class_names`"),
    ],
)
def test_a_mistake_fails_before_the_first_step(arguments, message):
    trainer = make_trainer(BoundsMonitor(**arguments))
    with pytest.raises(ConfigurationError, match=message):
        trainer.fit(Classifier(), *loaders(TRAIN, with_groups(VAL)))
    assert trainer.global_step == 0


def test_rows_that_the_step_reorders_are_not_matched_with_groups():
    def loss(self, batch):
        order = batch[0][:, 1].argsort()
        return functional.cross_entropy(self.net(batch[0][order]), batch[1][order])

    with pytest.raises(CannotMeasureError, match="cannot be matched with the groups"):
        fit(Classifier(loss=loss), ClassGapMonitor(group_by=2), data=loaders(with_groups(TRAIN), with_groups(VAL)))


def several_labels(data):
    return TensorDataset(data[:][0], (data[:][0][:, :3] + torch.randn(len(data), 3) > 0.5).float())


def focal(logits, targets):
    return (logits.sigmoid() - targets).square().mean()


MULTILABEL = {
    "logits": (lambda self, b: functional.binary_cross_entropy_with_logits(self.net(b[0]), b[1]), {}),
    "probabilities": (lambda self, b: functional.binary_cross_entropy(self.net(b[0]).sigmoid(), b[1]), {}),
    "metric": (lambda self, b: 0 * self.f1(self.net(b[0]).sigmoid(), b[1].long()) + focal(self.net(b[0]), b[1]), {}),
    "comparison": (lambda self, b: 0 * (((z := self.net(b[0])) > 0) == b[1]).sum() + focal(z, b[1]), {}),
    "declared": (lambda self, b: focal(self.net(b[0]), b[1]), {"batch_fn": tuple}),
}


@pytest.mark.parametrize("name", MULTILABEL)
def test_several_labels_per_example(name):
    (loss, arguments), train, val = MULTILABEL[name], several_labels(TRAIN), several_labels(VAL)
    module = Classifier(loss=loss)
    module.f1 = torchmetrics.F1Score("multilabel", num_labels=3)
    fit(module, monitor := ClassGapMonitor(**arguments), data=loaders(train, val))
    record, net = monitor.history[-1], module.net.eval()
    seen, unseen = (np.array(recall_and_specificity(net(x) > 0, y, 3)) for x, y in (train[:], val[:]))
    for kind, gaps in zip(("recall", "specificity"), seen - unseen, strict=True):
        assert [record[f"class_gap_{kind}/{label}"] for label in range(3)] == pytest.approx(gaps)
    seen, unseen = (
        functional.binary_cross_entropy_with_logits(net(x), y, reduction="none").mean(0) for x, y in (train[:], val[:])
    )
    assert [record[f"class_gap_loss/{label}"] for label in range(3)] == pytest.approx(
        (unseen - seen).tolist(), abs=1e-5
    )
    assert (record["class_gap_probe/examples"], "class_gap_error_low/0" in record) == (90, True)


def test_what_needs_one_class_per_example_is_skipped_for_several_labels():
    module, monitor = Classifier(loss=MULTILABEL["logits"][0]), BoundsMonitor(certified_radius=0.1)
    one_hot = (TensorDataset(data[:][0], functional.one_hot(data[:][1]).float()) for data in (TRAIN, VAL))
    with pytest.warns(MonitorWarning, match="needs one class per example"):
        fit(module, monitor, data=loaders(*one_hot))
    assert "class_gap/worst" in monitor.history[-1]
    assert "certified/accuracy" not in monitor.history[-1]


def dice(logits, targets):
    return -(logits.softmax(1)[:, 1] * (targets == 1)).mean()


def flattened_loss(logits, targets):
    return functional.cross_entropy(logits.movedim(1, -1).flatten(0, 2), targets.flatten(), ignore_index=255)


PIXELS = {
    "cross-entropy": (3, lambda z, y: functional.cross_entropy(z, y, ignore_index=255), {}),
    "flattened": (3, flattened_loss, {}),
    "declared": (3, dice, {"batch_fn": tuple, "ignore_index": 255}),
    "classes last": (3, dice, {"batch_fn": tuple, "ignore_index": 255, "output_fn": lambda z: z.movedim(1, -1)}),
    "mask": (1, lambda z, y: functional.binary_cross_entropy_with_logits(z[:, 0], y.float()), {}),
}


@pytest.mark.parametrize("name", PIXELS)
def test_a_label_per_pixel(name):
    outputs, loss, arguments = PIXELS[name]

    def images(count):
        labels = torch.randint(max(outputs, 2), (count, 4, 5))
        x = torch.randn(count, 2, 4, 5) + labels[:, None]
        return TensorDataset(x, labels.masked_fill((torch.rand(labels.shape) < 0.2) & (outputs > 1), 255))

    train, val = images(40), images(21)
    module = Classifier(nn.Conv2d(2, outputs, 3, padding=1), lambda self, batch: loss(self.net(batch[0]), batch[1]))
    fit(module, monitor := ClassGapMonitor(**arguments), data=loaders(train, val))
    flat = [part for x, y in (train[:], val[:]) for part in (module.net(x).movedim(1, -1)[y != 255], y[y != 255])]
    assert_has(monitor.history[-1], expected_gaps(*flat))
    assert not [key for key in monitor.history[-1] if "_low" in key or "_high" in key or "outlier" in key]
    assert "no intervals" in said(monitor)


def test_a_note_says_why_a_small_class_or_group_has_no_loss_interval():
    labels = torch.tensor([0] * 30 + [1] * 30 + [2] * 4)
    data = TensorDataset(torch.randn(64, TRAIN[0][0].numel()), labels)
    monitor = ClassGapMonitor(class_names=["cat", "dog", "fox"], group_by=lambda batch: batch[1] == 2)
    fit(Classifier(mlp()), monitor, data=loaders(data, data))
    record = monitor.history[-1]
    assert {"class_gap_loss/fox", "class_gap_error_low/fox", "class_gap_loss_low/cat"} <= record.keys()
    assert {"group_gap_loss/1", "group_gap_loss_high/0"} <= record.keys()
    assert not {"class_gap_loss_low/fox", "class_gap_loss_high/fox", "group_gap_loss_high/1"} & record.keys()
    assert "Classes with fewer than 10 examples" in said(monitor)
    assert "Groups with fewer than 10 examples" in said(monitor)


SHIFTED = blobs(41, 5)


class SeveralLoaders(Classifier):
    """The second loader's step flips the inputs, and the third's uses another head."""

    def __init__(self):
        super().__init__()
        self.other = mlp()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        x, y = batch
        functional.cross_entropy((self.other if dataloader_idx == 2 else self.net)(-x if dataloader_idx else x), y)


@pytest.mark.parametrize(
    ("schedule", "options"), [({}, {}), ({}, {"num_sanity_val_steps": 0}), ({"every_n_train_steps": 3}, {})]
)
def test_each_validation_loader_gets_its_own_gaps(schedule, options):
    module, monitor, logger = SeveralLoaders(), ClassGapMonitor(prefix="a/", **schedule), MemoryLogger()
    held_out = [DataLoader(data, 16) for data in (VAL, SHIFTED, SHIFTED)]
    stopper = EarlyStopping("a/loader1_class_gap/overall", patience=9)
    with pytest.warns(MonitorWarning, match="Skipped the class gap for held-out loader #2. The step scores it with"):
        fit(module, monitor, stopper, data=(loaders()[0], held_out), logger=logger, **options)
    net, record = module.net.eval(), monitor.history[-1]
    flipped = gaps_of(net, val=TensorDataset(-SHIFTED[:][0], SHIFTED[:][1]))
    assert_has(record, {**gaps_of(net), **{f"loader1_{key}": value for key, value in flipped.items()}})
    assert not [key for key in record if key.startswith("loader2")]
    assert logger.series("a/loader1_class_gap/worst")[-1][1] == pytest.approx(flipped["class_gap/worst"])
    assert stopper.best_score < 1


def test_with_many_classes_the_history_has_all_and_the_loggers_the_worst():
    train, val, logger = blobs(3000, 1, 150), blobs(3000, 2, 150), MemoryLogger()
    data = DataLoader(train, 1000), DataLoader(val, 1000)
    fit(module := Classifier(mlp(150)), monitor := ClassGapMonitor(), data=data, logger=logger, max_epochs=1)
    expected = gaps_of(module.net.eval(), train, val)
    assert_has(monitor.history[-1], {key: value for key, value in expected.items() if "loss" not in key})
    assert len({key for _, row in logger.rows for key in row if key.startswith("class_gap_error/")}) == 10


def entrywise(logits, labels):
    return functional.binary_cross_entropy_with_logits(logits, labels, reduction="none")


MASKED = {
    "weight": lambda z, y, mask: functional.binary_cross_entropy_with_logits(z, y, weight=mask.float()),
    "product": lambda z, y, mask: (mask.flatten() * entrywise(z, y).view(-1)).sum() / mask.sum(),
    "index": lambda z, y, mask: entrywise(z, y)[mask].mean(),
    "fill": lambda z, y, mask: entrywise(z, y).masked_fill(~mask, 0).mean(),
    "where": lambda z, y, mask: torch.where(~mask, 0, entrywise(z, y)).mean(),
    "only a curve": lambda z, y, mask: (loss := entrywise(z, y)).mean() + 0 * loss[mask].mean(),
}


@pytest.mark.parametrize("name", MASKED)
def test_entries_that_the_step_masks_are_left_out(name):
    train, val = (TensorDataset(*several_labels(data)[:], torch.rand(len(data), 3) < 0.6) for data in (TRAIN, VAL))
    module = Classifier(loss=lambda self, batch: MASKED[name](self.net(batch[0]), *batch[1:]))
    fit(module, monitor := ClassGapMonitor(), data=loaders(train, val), max_epochs=1)
    seen, unseen = (
        ((module.net.eval()(x) > 0) != y)[mask | (name == "only a curve")].double().mean()
        for x, y, mask in (train[:], val[:])
    )
    assert monitor.history[-1]["class_gap/overall"] == pytest.approx(unseen - seen)


@pytest.mark.parametrize("is_declared", [False, True])
def test_padded_tokens(is_declared):
    def sentences(count):
        return TensorDataset(torch.randn(count, 5, 6), torch.randint(3, (count, 5)), torch.rand(count, 5) < 0.7)

    def loss(self, batch):
        losses = self.criterion(self.net(batch[0]).flatten(0, 1), batch[1].flatten())
        return (losses * batch[2].flatten()).mean()

    train, val, module = sentences(30), sentences(20), Classifier(mlp(noisy=False), loss)
    module.criterion = nn.CrossEntropyLoss(reduction="none")
    declared = {"batch_fn": lambda b: (b[0].flatten(0, 1), b[1].masked_fill(~b[2], -100).flatten()), "submodule": "net"}
    fit(module, monitor := ClassGapMonitor(**declared if is_declared else {}), data=loaders(train, val), max_epochs=1)
    flat = [part for x, y, mask in (train[:], val[:]) for part in (module.net(x)[mask], y[mask])]
    assert_has(monitor.history[-1], expected_gaps(*flat))
    assert "class_gap_error_low/0" not in monitor.history[-1]


def test_a_squeezed_last_batch_of_one_example_with_several_labels():
    module = Classifier(loss=lambda self, b: entrywise(self.net(b[0]).squeeze(), b[1].squeeze()).mean())
    val = TensorDataset(*several_labels(VAL)[:17])
    fit(module, monitor := ClassGapMonitor(), data=loaders(several_labels(TRAIN), val), max_epochs=1)
    assert monitor.class_gaps.validation.examples.tolist() == [17] * 3


def test_a_head_that_an_argument_chooses_is_not_compared_with_another():
    class TwoHeads(SeveralLoaders):
        def forward(self, x, task):
            return (self.other if task else self.net)(x)

        def validation_step(self, batch, batch_idx, dataloader_idx=0):
            functional.cross_entropy(self(batch[0], dataloader_idx), batch[1])

    with pytest.warns(MonitorWarning, match="other modules or arguments"):
        fit(TwoHeads(), monitor := ClassGapMonitor(), data=(loaders()[0], [DataLoader(VAL, 16)] * 2), max_epochs=1)
    assert "loader1_class_gap/worst" not in monitor.history[-1]


def test_a_preparation_that_only_validation_needs_is_noticed():
    module = Classifier(val_loss=lambda self, batch: self.loss(((batch[0] - 128) / 50, batch[1])))
    with pytest.warns(MonitorWarning, match="on another scale"):
        fit(module, ClassGapMonitor(), data=loaders(val=TensorDataset(50 * VAL[:][0] + 128, VAL[:][1])), max_epochs=1)


def test_testing_the_best_checkpoint_keeps_the_history_and_the_training_data():
    module, monitor = Classifier(), ClassGapMonitor()
    trainer = fit(module, monitor, ModelCheckpoint(monitor="val_loss", mode="max"), max_epochs=3)
    trainer.test(module, DataLoader(SHIFTED, 16), ckpt_path="best", verbose=False)
    assert [record["stage"] for record in monitor.history] == ["fit"] * 3 + ["test"]
    assert_has(monitor.history[-1], gaps_of(module.net.eval(), val=SHIFTED))


def test_other_callbacks_take_an_ignore_index_too():
    train, val = (TensorDataset(x, y.masked_fill(torch.arange(len(y)) < 10, 7)) for x, y in (TRAIN[:], VAL[:]))
    module = Classifier(loss=lambda self, batch: self.net(batch[0]).square().mean())
    declared = {"batch_fn": tuple, "ignore_index": 7}
    robust, certificate = RobustGapMonitor(0.1, steps=1, **declared), PacBayesMonitor(scales=[0.1], **declared)
    noise = ClassGradientNoise([0, 1, 2], 1.0, **declared)
    fit(module, robust, certificate, noise, data=(DataLoader(train, 90), DataLoader(val, 50)), max_epochs=1)
    assert robust.history[-1]["robust_probe/validation_examples"] == 40
    assert certificate.certificate.examples == 80
    assert noise.last_std == pytest.approx(80**-0.5)
