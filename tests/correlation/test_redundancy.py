"""A layer that is said to have units to spare computes nearly the same once they are merged away."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import fusion

from lightning_bounds import BoundsMonitor, layer_correlations
from lightning_bounds.correlation import estimators
from lightning_bounds.dashboard.findings import findings
from lightning_bounds.diagnosis.finding import Finding
from tests.helpers.harness import Classifier, blobs, fit
from tests.helpers.models import Function


@torch.no_grad()
def narrowed(model, found):
    """Without those units of the first layer. It uses no data: a dead unit is replaced by its value at the input 0."""
    first, *between, last = copy.deepcopy(model).eval()
    if isinstance(between[0], nn.BatchNorm1d):
        fuse = fusion.fuse_linear_bn_eval if isinstance(first, nn.Linear) else fusion.fuse_conv_bn_eval
        first = fuse(first, between.pop(0))
    lengths = torch.cat([first.weight.flatten(1), first.bias[:, None]], 1).norm(dim=1)
    outgoing = last.weight.view(len(last.weight), len(lengths), -1)
    for unit, twin in found.duplicates.items():
        outgoing[:, twin] += outgoing[:, unit] * lengths[unit] / lengths[twin]
    for unit in found.dead:
        last.bias += outgoing[:, unit].sum(1) * between[0](first.bias[unit])
    kept = [unit for unit in range(len(lengths)) if unit not in {*found.dead, *found.duplicates}]
    first.weight.data, first.bias.data, last.weight.data = (
        first.weight[kept],
        first.bias[kept],
        outgoing[:, kept].flatten(1),
    )
    return nn.Sequential(first, *between, last)


def relative_change(model, other, x):
    before = model.eval()(x)
    return ((other(x) - before).norm() / (before - before.mean(0)).norm()).item()


def planted(*between, factor=3.0):
    """Of 40 units, 10 to 19 nearly repeat 0 to 9. 20 reads nothing, 21 is not read, and 22 is far below 0."""
    model = nn.Sequential(nn.Linear(12, 40), *between, nn.Linear(40, 5))
    weight, bias = model[0].weight.data, model[0].bias.data
    weight[10:20], bias[10:20] = factor * (weight[:10] + 0.003 * torch.randn(10, 12)), factor * bias[:10]
    weight[20] *= 1e-4
    model[-1].weight.data[:, 21] = 0
    bias[22] = -50
    return model


def redundant(model, shape=(12,)):
    return layer_correlations(model, torch.zeros(1, *shape)).redundant


@pytest.mark.parametrize(
    ("activation", "factor", "dead"),
    [
        (nn.ReLU(), 3, (20, 21, 22)),
        (nn.LeakyReLU(0.2), 3, (20, 21)),
        (nn.GELU(), 1, (20, 21, 22)),
        (nn.Tanh(), 1, (20, 21, 22)),
    ],
)
def test_merging_planted_units_keeps_the_function(activation, factor, dead):
    model, x = planted(activation, nn.Dropout(), factor=factor), torch.randn(200, 12)
    found = redundant(model)["0"]
    assert (found.examined, found.dead, found.duplicates) == (40, dead, {10 + unit: unit for unit in range(10)})
    assert relative_change(model, narrowed(model, found), x) < 0.03
    wrong = type(found)(40, dead, {30 + unit: unit for unit in range(10)})
    assert relative_change(model, narrowed(model, wrong), x) > 0.1


def test_batch_norm_decides_which_channels_are_alike():
    norm = nn.BatchNorm1d(20, momentum=1.0)
    model = nn.Sequential(nn.Conv1d(4, 20, 3), norm, nn.ReLU(), nn.MaxPool1d(2), nn.Flatten(), nn.Linear(60, 5))
    model[0].weight.data[5:12] = 7 * model[0].weight.data[0]
    model[0].weight.data[15] *= 0.02  # BatchNorm undoes that.
    norm.bias.data[10], norm.weight.data[11], norm.weight.data[12], norm.bias.data[13] = 0.5, -1, 0, -20
    model(x := torch.randn(200, 4, 8) + 1)
    found = redundant(model, (4, 8))["0"]
    assert (found.dead, found.duplicates) == ((12, 13), dict.fromkeys(range(5, 10), 0))
    assert relative_change(model, narrowed(model, found), x) < 1e-3


def test_a_layer_that_training_left_too_wide_can_be_narrowed():
    (x, labels), (unseen, _) = blobs(300, 1).tensors, blobs(500, 2).tensors
    model = nn.Sequential(nn.Linear(6, 64), nn.ReLU(), nn.Linear(64, 3))
    assert redundant(model, (6,)) == {}
    optimizer = torch.optim.Adam(model.parameters(), 0.02, weight_decay=0.01)
    for _ in range(600):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), labels).backward()
        optimizer.step()
    narrow = narrowed(model, redundant(model, (6,))["0"])
    assert len(narrow[0].weight) <= 48
    assert relative_change(model, narrow, unseen) < 0.03


def test_units_that_only_look_alike_are_not_reported():
    assert redundant(planted(nn.Tanh())) == {}  # Three times the weights give another function.
    other_bias, opposite = planted(nn.ReLU()), planted(nn.ReLU(), factor=-1)
    other_bias[0].bias.data[10:20] += 1
    assert redundant(other_bias) == redundant(opposite) == {}


@pytest.mark.parametrize(
    "forward",
    [
        lambda x, a, b: b(a(x).relu() + x.repeat(1, 4)[:, :40]),
        lambda x, a, b: b(nn.functional.layer_norm(a(x), (40,))),
        lambda x, a, b: b(a(x).relu() * torch.arange(40)),
        lambda x, a, b: (b(hidden := a(x).relu()), hidden),
        lambda x, a, b: b(a(x).relu()) + a(2 * x)[:, :5],
    ],
)
def test_units_that_something_else_needs_are_not_reported(forward):
    first, _, last = planted(nn.ReLU())
    assert redundant(Function(lambda x, a, b: b(a(x).relu()), first, last))
    assert redundant(Function(forward, first, last)) == {}


def test_strips_and_samples_keep_the_units_indices(monkeypatch):
    model = planted(nn.ReLU())
    whole = redundant(model)["0"]
    monkeypatch.setattr(estimators, "_STRIP_ROWS", 7)
    assert redundant(model)["0"] == whole
    monkeypatch.setattr(estimators, "MAX_UNITS", 38)
    sampled = redundant(model)["0"]
    assert sampled.examined == 38
    assert set(sampled.dead) <= set(whole.dead)
    assert {abs(unit - twin) for unit, twin in sampled.duplicates.items()} == {10}


def test_the_finding_names_the_layer_and_comes_after_those_about_the_data():
    net, monitor = nn.Sequential(nn.Linear(6, 12), *planted(nn.ReLU())), BoundsMonitor(summary=False)
    fit(Classifier(net), monitor, max_epochs=1, limit_train_batches=1, gradient_clip_val=1e-6)
    assert "net.1 (3 dead and 10 near-duplicates in 40 units)" in monitor.findings[-1].text
    kinds = [finding.kind for finding in findings(monitor.history, diagnosed=[Finding("shift", "")])]
    assert (kinds[0], kinds[-1]) == ("shift", "redundant_units")


@pytest.mark.parametrize("activation", [nn.Tanh(), nn.Sigmoid(), nn.ReLU6()])
def test_saturated_units_do_not_make_the_others_look_dead(activation):
    model = nn.Sequential(nn.Linear(12, 40), activation, nn.Linear(40, 5))
    model[0].weight.data[:4] *= 1000
    assert redundant(model) == {}
