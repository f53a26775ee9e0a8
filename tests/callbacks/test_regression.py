"""The gap in a regression's own loss."""

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch import nn
from torch.nn.functional import gaussian_nll_loss, huber_loss, l1_loss, mse_loss
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MeanAbsoluteError, MeanMetric

from lightning_bounds import BoundsMonitor, ClassGapMonitor
from tests.helpers.harness import (
    Classifier,
    MemoryLogger,
    assert_has,
    fit,
    make_trainer,
    said,
    seed_all,
    training_state,
)
from tests.helpers.regression import TRAIN, VAL, loaders, losses_one_by_one, net, noisy_line
from tests.helpers.steps import measured, scored_by


def gaps(loss, network, train=TRAIN, val=VAL):
    seen, unseen = (losses_one_by_one(loss, network, split).mean() for split in (train, val))
    return {"loss_gap/train": seen, "loss_gap/validation": unseen, "loss_gap/overall": unseen - seen}


def kinds(monitor):
    return {finding.kind: finding for finding in monitor.findings if finding.kind != "loss_gap"}


def accumulated(z, y, _):
    total = z.new_zeros(())
    total += mse_loss(z, y)
    total += 0.5 * l1_loss(z, y)
    return total


LOSSES = {
    "known": lambda z, y, _: mse_loss(z, y),
    "summed": lambda z, y, _: huber_loss(z, y, reduction="sum", delta=0.3),
    "read in Python": lambda z, y, _: (loss := mse_loss(z, y), loss.item())[0],
    "hand-written": lambda z, y, _: ((z - y) ** 2).mean(),
    "divided by the size": lambda z, y, _: (z - y).abs().sum() / len(y),
    "weighted": lambda z, y, group: ((z - y)[:, 0].square() * (1 + group)).mean(),
    "several terms": accumulated,
    "negative": lambda z, y, _: gaussian_nll_loss(z, y, torch.full_like(z, 0.5)) - 9,
}


def test_each_of_two_monitors_finds_the_loss():
    monitors = [ClassGapMonitor(train_loader=loaders()[0], prefix=prefix, summary=False) for prefix in ("a/", "b/")]
    module = Classifier(net(), lambda self, batch: mse_loss(self.net(batch[0]), batch[1]))
    make_trainer(*monitors).validate(module, loaders()[1], verbose=False)
    for monitor in monitors:
        assert_has(monitor.history[0], gaps(LOSSES["known"], module.net), 1e-4)


@pytest.mark.parametrize("name", LOSSES)
def test_the_gap_is_in_the_steps_loss_of_each_example(name):
    monitor = measured(module := scored_by(LOSSES[name], net()), loaders(), ClassGapMonitor())
    assert_has(monitor.history[-1], gaps(LOSSES[name], module.net), 1e-4)
    assert "label" not in said(monitor)
    assert name != "known" or "the gap is in `mse_loss`" in said(monitor)


@pytest.mark.parametrize(
    "loss",
    [
        lambda z, y, _: mse_loss(z, y).sqrt(),
        lambda z, y, _: (z - y.T).square().mean(),
        lambda z, y, _: (z - y - (z - y).mean()).square().mean(),
        lambda z, y, group: ((z - y)[:, 0].square() * group).sum() / group.sum(),
        lambda z, y, _: mse_loss(z + torch.randn_like(z), y),
    ],
)
def test_a_loss_that_is_no_mean_over_examples_has_no_gap(loss):
    monitor = measured(scored_by(loss, net()), loaders(), ClassGapMonitor(on_unsupported="warn"))
    assert not monitor.history
    assert "Nor is there a gap in its loss" in said(monitor)


def test_a_factor_that_changes_is_followed():
    module = Classifier(net(), lambda self, batch: (1 + self.current_epoch) * mse_loss(self.net(batch[0]), batch[1]))
    monitor = measured(module, loaders(), ClassGapMonitor(), max_epochs=2)
    assert_has(monitor.history[-1], gaps(lambda z, y, _: 2 * mse_loss(z, y), module.net))


class WithMetrics(Classifier):
    """Validation computes other numbers before its loss, and logs the loss only through a metric or not at all."""

    def __init__(self, name):
        super().__init__(net(), lambda self, batch: self.criterion(self.net(batch[0]), batch[1]))
        self.criterion, self.mae, self.average, self.name = nn.MSELoss(), MeanAbsoluteError(), MeanMetric(), name

    def validation_step(self, batch, batch_idx):
        z = self.net(batch[0])
        self.mae(z, batch[1])
        self.log("val_l1", l1_loss(z, batch[1]))
        if self.name:
            self.average(loss := self.criterion(z, batch[1]))
            self.log(self.name, loss)


@pytest.mark.parametrize("name", ["val_loss", "val_mse", None])
def test_the_loss_is_told_from_the_metrics(name):
    monitor = measured(module := WithMetrics(name), loaders(), ClassGapMonitor())
    assert_has(monitor.history[-1], gaps(LOSSES["known"], module.net))


@pytest.mark.parametrize("arguments", [{}, {"every_n_train_steps": 7}, {"batch_fn": lambda batch: batch[:2]}])
def test_groups_examples_and_the_baseline(arguments):
    monitor = ClassGapMonitor(group_by=2, group_names=["a", "{b}"], **arguments)
    measured(module := scored_by(LOSSES["known"], net()), loaders(), monitor, num_sanity_val_steps=0)
    record, (seen, unseen) = (
        monitor.history[-1],
        (losses_one_by_one(LOSSES["known"], module.net, s) for s in (TRAIN, VAL)),
    )
    gap = unseen[VAL[:][2] == 1].mean() - seen[TRAIN[:][2] == 1].mean()
    assert_has(record, {"group_gap_loss/{b}": gap, "loss_gap/baseline": float(TRAIN[:][1].var(correction=0))})
    assert record["loss_gap/overall_low"] < record["loss_gap/overall"] < record["loss_gap/overall_high"]
    for split, data, losses in (("train", TRAIN, seen), ("validation", VAL, unseen)):
        columns = monitor.examples(split)
        assert columns["index"].tolist() == list(range(len(data)))
        assert columns["loss"] == pytest.approx(losses, abs=1e-5)
        assert columns["label"].tolist() == data[:][1][:, 0].tolist()
        assert (columns["prediction"] - columns["label"]) ** 2 == pytest.approx(losses, abs=1e-4)


def test_training_is_unchanged_and_a_test_has_its_own_keys(capsys):
    states, logger = [], MemoryLogger()
    for callbacks in ([], [monitor := BoundsMonitor(), EarlyStopping("loss_gap/overall")]):
        seed_all()
        trainer = fit(module := scored_by(LOSSES["known"], net()), *callbacks, data=loaders(), logger=logger)
        states.append(training_state(module))
    assert states[0] == states[1]
    (results,) = trainer.test(module, DataLoader(test := noisy_line(40, 3), 16), verbose=False)
    assert results["test_loss_gap/overall"] == pytest.approx(
        gaps(LOSSES["known"], module.net, val=test)["loss_gap/overall"], abs=1e-5
    )
    assert len(monitor.examples("test")["index"]) == 40
    assert capsys.readouterr().out.count("Loss gap.") == 2


class Memoriser(Classifier):
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


def test_overfitting_is_named_with_the_worst_examples_also_after_a_resume(tmp_path):
    train, val = (TensorDataset(x := torch.randn(64, 30), x[:, :1] + torch.randn(64, 1)) for _ in range(2))
    data, saver = (DataLoader(train, 64), DataLoader(val, 64)), ModelCheckpoint(tmp_path, "last")
    module = Memoriser(
        nn.Sequential(nn.Linear(30, 64), nn.ReLU(), nn.Linear(64, 1)), lambda m, b: mse_loss(m.net(b[0]), b[1])
    )
    fit(module, ClassGapMonitor(), saver, data=data, max_epochs=1)
    monitor = ClassGapMonitor(every_n_epochs=10)
    fit(module, monitor, data=data, max_epochs=20, ckpt_path=saver.best_model_path)
    assert list(kinds(monitor)) == ["overfitting"]
    found = kinds(monitor)["overfitting"]
    assert found.examples[0] == np.argmax(losses_one_by_one(mse_loss, module.net, val))
    assert "without measurements" not in found.text


def with_copies():
    return TensorDataset(*(torch.cat([own, copied]) for own, copied in zip(VAL[:], TRAIN[:5], strict=True)))


@pytest.mark.parametrize(
    ("kind", "train", "val"),
    [
        (None, TRAIN, VAL),
        ("leakage", TRAIN, with_copies()),
        ("shift", TRAIN, TensorDataset(VAL[:][0] + 3, *VAL[:][1:])),
        ("shift", TRAIN, TensorDataset(VAL[:][0], VAL[:][1] + 3, VAL[:][2])),
        ("underfitting", *(TensorDataset(s[:][0], s[:][1].flip(0), s[:][2]) for s in (noisy_line(300, 4), VAL))),
    ],
)
def test_each_fault_gets_its_finding_and_no_other(kind, train, val):
    module = scored_by(lambda z, y, _: 0.3 * mse_loss(z, y), nn.Linear(6, 1))
    monitor = measured(module, loaders(train, val), ClassGapMonitor(), max_epochs=3)
    assert list(kinds(monitor)) == [kind] * bool(kind)
    assert not any(word in f.text + f.advice for f in monitor.findings for word in ("class", "label"))
    assert kind != "leakage" or kinds(monitor)[kind].examples == tuple(range(len(VAL), len(VAL) + 5))


def test_wrong_targets_in_training_are_listed():
    train = noisy_line(400, 5)
    train.tensors[1][:40] += torch.tensor([6.0, -6.0]).repeat(20)[:, None]
    module = scored_by(lambda z, y, _: 0.3 * mse_loss(z, y), nn.Linear(6, 1))
    monitor = measured(module, loaders(train, noisy_line(300, 6)), ClassGapMonitor(), max_epochs=2)
    finding = kinds(monitor)["label_noise"]
    assert finding.split == "train"
    assert len(set(finding.examples) ^ set(range(40))) <= 6


def test_validate_alone_with_a_shuffled_loader():
    monitor, module = ClassGapMonitor(train_loader=loaders()[0]), scored_by(LOSSES["hand-written"], net())
    make_trainer(monitor).validate(module, DataLoader(VAL, 16, shuffle=True), verbose=False)
    expected = losses_one_by_one(LOSSES["known"], module.net, VAL)
    assert monitor.examples("validation")["loss"] == pytest.approx(expected, abs=1e-5)


class Regressor(Classifier):
    def loss(self, batch):
        return mse_loss(self.net(batch[0]), batch[1])


@pytest.mark.slow
def test_two_ranks_count_each_example_once():
    monitor, module = ClassGapMonitor(group_by=2), Regressor(net())
    fit(module, monitor, data=loaders(), accelerator="cpu", devices=2, strategy="ddp_fork", max_epochs=1)
    assert_has(monitor.history[-1], gaps(LOSSES["known"], module.net))
    assert monitor.examples("validation")["label"].tolist() == VAL[:][1][:, 0].tolist()
