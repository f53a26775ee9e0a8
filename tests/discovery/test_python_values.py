"""Steps that compute with Python values: sizes, settings and lists are followed, or refused."""

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, log_softmax, mse_loss, nll_loss
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset, default_collate

from lightning_bounds import BoundsMonitor, log10_lipschitz_bound
from lightning_bounds.discovery.observer import StepObserver
from tests.helpers.harness import (
    TRAIN,
    VAL,
    Classifier,
    all_values,
    assert_has,
    assert_no_gap,
    blobs,
    fit,
    gaps_of,
    loaders,
    mlp,
    said,
)
from tests.helpers.models import Function


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp()

    def forward(self, x, scale):
        return self.body(x) * (scale if isinstance(scale, float) else torch.tensor(scale)[:, None].to(x))


@pytest.mark.parametrize(("schedule", "validates"), [({}, True), ({"every_n_train_steps": 6}, True), ({}, False)])
@pytest.mark.may_warn("no validation data")
def test_an_argument_that_the_step_anneals_is_followed(schedule, validates):
    module = Classifier(Scaled(), lambda self, b: cross_entropy(self.net(b[0], scale=1.0 + self.current_epoch), b[1]))
    fit(module, monitor := BoundsMonitor(**schedule), data=loaders()[: 1 + validates])
    expected = all_values(Function(lambda x, body: 2 * body(x), module.net.body))
    assert_has(monitor.history[-1], {key: value for key, value in expected.items() if validates or "gap" not in key})


def test_an_ordinary_step_is_watched_once_however_long_it_is(monkeypatch):
    def loss(self, batch):
        x = batch[0]
        for _ in range(40):
            x = self.net[0](x.view(x.size(0), -1))
        return cross_entropy(self.net[1](x), batch[1])

    watched, observing = [], StepObserver.observing
    monkeypatch.setattr(StepObserver, "observing", lambda self: (watched.append(1), observing(self))[1])
    fit(module := Classifier(nn.ModuleList([nn.Linear(6, 6), nn.Linear(6, 3)]), loss), monitor := BoundsMonitor())
    assert len(watched) == 1
    assert_has(monitor.history[-1], gaps_of(nn.Sequential(*[module.net[0]] * 40, module.net[1])))


@pytest.mark.may_warn("cannot be repeated", "could not be checked on other values")
def test_a_list_from_the_batch_is_not_taken_for_a_constant():
    def collate(items):
        return *default_collate(items), [1.0 + int(y) for _, y in items]

    module = Classifier(Scaled(), lambda self, b: cross_entropy(self.net(b[0], b[2]), b[1]))
    data = [DataLoader(split, 50, collate_fn=collate) for split in (blobs(50, 1), VAL)]
    fit(module, monitor := BoundsMonitor(), data=data)
    assert_no_gap(monitor, "Python values from the batch")


@pytest.mark.may_warn("size that differs")
def test_a_length_that_differs_between_batches_is_not_taken_for_a_constant():
    def sequences(split, length):
        return TensorDataset(split.tensors[0][:, None].repeat(1, length, 1), split.tensors[1])

    module = Classifier(mlp(noisy=False), lambda self, b: cross_entropy(self.net(b[0]).sum(1) / b[0].size(1), b[1]))
    fit(module, monitor := BoundsMonitor(), data=loaders(sequences(TRAIN, 2), sequences(VAL, 3)))
    assert_no_gap(monitor, "size that differs between batches")


def test_the_batch_size_is_followed():
    def scores(net, x):
        crops = torch.stack([x, x + torch.ones(x.size(0), 6, device=x.device)], 1)
        return net(crops.view(-1, 6)).view(len(x), 2, -1).mean(1)

    fit(
        module := Classifier(loss=lambda self, b: cross_entropy(scores(self.net, b[0]), b[1])),
        monitor := BoundsMonitor(),
    )
    expected = gaps_of(lambda x: scores(module.net.eval(), x))
    assert_has(monitor.history[-1], {**expected, "lipschitz/log10_upper": log10_lipschitz_bound(module.net, VAL[:][0])})


def test_reading_values_for_an_assertion_is_no_obstacle():
    def loss(self, batch):
        assert batch[1].max().item() < 3
        return nll_loss(log_softmax(self.net(batch[0] / 2.0), 1), batch[1])

    fit(module := Classifier(loss=loss), monitor := BoundsMonitor())
    assert_has(monitor.history[-1], gaps_of(lambda x: module.net.eval()(x / 2)))


@pytest.mark.may_warn("different masks")
def test_masks_that_differ_between_training_and_validation_are_refused():
    def loss(mask):
        return lambda self, b: cross_entropy(self.net(b[0])[b[mask]], b[1][b[mask]])

    graph = TensorDataset(*TRAIN.tensors, torch.arange(90) < 40, torch.arange(90) >= 40)
    fit(Classifier(loss=loss(2), val_loss=loss(3)), monitor := BoundsMonitor(), data=[DataLoader(graph, 90)] * 2)
    assert_no_gap(monitor, "different masks")


@pytest.mark.may_warn("threshold of its own")
def test_a_threshold_of_the_steps_own_is_refused():
    def loss(self, batch):
        scores = self.net(batch[0])[:, 0]
        ((scores > 0.5) == batch[1]).sum()
        return mse_loss(scores, batch[1].float())

    module = Classifier(nn.Linear(6, 1), loss)
    nn.init.constant_(module.net.bias, 0.3)
    fit(module, monitor := BoundsMonitor(), data=loaders(blobs(90, 1, 2), blobs(50, 2, 2)))
    assert_no_gap(monitor, "threshold of its own")


@pytest.mark.may_warn("Paths do not describe softmax")
def test_probabilities_are_known_by_their_values():
    net = Function(lambda x, a, b: (a(x).softmax(1) + b(x).softmax(1)) / 2, mlp(), mlp())
    module = Classifier(net, lambda self, b: -self.net(b[0])[:, 0].mean())
    fit(module, monitor := BoundsMonitor(batch_fn=tuple))
    assert_has(monitor.history[-1], gaps_of(lambda x: net.eval()(x).log()))


def test_of_several_losses_a_frozen_teachers_is_not_taken():
    module = Classifier(loss=lambda self, b: sum(cross_entropy(net(b[0]), b[1]) for net in (self.teacher, self.net)))
    module.teacher = mlp().requires_grad_(False)
    fit(module, monitor := BoundsMonitor())
    assert_has(monitor.history[-1], all_values(module.net))
    assert "one of several losses" in said(monitor)


def test_a_batch_class_of_the_users():
    class Batch:
        def __init__(self, items):
            self.x, self.y = default_collate(items)

        def to(self, device, **options):
            self.x, self.y = self.x.to(device), self.y.to(device)
            return self

    module = Classifier(loss=lambda self, batch: cross_entropy(self.net(batch.x), batch.y))
    fit(module, monitor := BoundsMonitor(), data=loaders(collate_fn=Batch))
    assert_has(monitor.history[-1], all_values(module.net))


def test_a_training_set_that_grows_at_each_reload():
    class Growing(Classifier):
        def train_dataloader(self):
            return DataLoader(TRAIN, 15, sampler=SubsetRandomSampler(range(30 + 60 * self.current_epoch)))

    fit(module := Growing(), monitor := BoundsMonitor(), data=(None, loaders()[1]), reload_dataloaders_every_n_epochs=1)
    assert [record["class_gap_probe/examples"] for record in monitor.history] == [30, 90]
    assert_has(monitor.history[-1], all_values(module.net))
