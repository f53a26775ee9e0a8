"""PathNormMonitor's bounds in the weights and its certified accuracy."""

import copy
import io
import math

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn
from torch.nn.functional import cross_entropy

from lightning_bounds import (
    BoundsMonitor,
    MonitorWarning,
    PathNormMonitor,
    certified_accuracy,
    certify,
    log10_path_metric_bound,
)
from tests.helpers.harness import TRAIN, VAL, Classifier, assert_has, fit, mlp, said
from tests.helpers.models import Function


def test_movement_between_measurements():
    nets, monitor = [], PathNormMonitor()
    keep = LambdaCallback(
        on_train_epoch_end=lambda trainer, module: nets.append(copy.deepcopy(module.net).cpu().eval())
    )
    fit(Classifier(), monitor, keep, max_epochs=3)
    assert "path_metric/log10_upper" not in monitor.history[0]
    x = TRAIN.tensors[0]
    for record, before, after in zip(monitor.history[1:], nets, nets[1:], strict=False):
        distance = log10_path_metric_bound(before, after, x)
        flips = torch.cat([(a * b < 0).flatten() for a, b in zip(before.parameters(), after.parameters(), strict=True)])
        expected = {
            "path_metric/log10_upper": distance,
            "output_change/log10_upper": distance + math.log10(x.abs().max()),
        }
        assert_has(record, {**expected, "path_metric/flipped_signs": flips.double().mean().item()})
        changes = (before(x) - after(x)).abs().sum(1).log10()
        assert (changes - record["output_change/log10_measured"]).abs().min() < 1e-4
        assert changes.median() < record["output_change/log10_measured"] < record["output_change/log10_upper"]


def test_the_copy_of_the_weights_is_not_stored_and_can_be_turned_off():
    monitors = PathNormMonitor(), PathNormMonitor(track_weights=False, prefix="off/")
    fit(Classifier(nn.Sequential(nn.Linear(6, 20_000), nn.Tanh(), nn.Linear(20_000, 3))), *monitors)
    torch.save(monitors[0].state_dict(), stored := io.BytesIO())
    assert stored.tell() < 20_000
    assert ["path_metric/log10_upper" in monitor.history[-1] for monitor in monitors] == [True, False]


@pytest.mark.parametrize(
    "front", [lambda: [nn.LayerNorm(6)], lambda: [Function(lambda x: (x > 0).long()), nn.Embedding(2, 1), nn.Flatten()]]
)
@pytest.mark.may_warn("Skipped the path-norm", "Skipped the Lipschitz bound, the path-norm", "not differentiable")
def test_movement_is_measured_where_it_has_no_bound(front):
    fit(Classifier(nn.Sequential(*front(), mlp())), monitor := BoundsMonitor())
    assert "output_change/log10_measured" in monitor.history[-1]
    assert "output_change/log10_upper" not in monitor.history[-1]


@pytest.mark.parametrize("schedule", [{}, {"every_n_train_steps": 6}])
def test_certified_accuracy(schedule):
    module, monitor = Classifier(), PathNormMonitor(certified_radius=0.1, class_names=["a", "b", "c"], **schedule)
    fit(module, monitor)
    x, labels = VAL.tensors
    flags = certify(module.net, x, labels, 0.1, method="splitting").is_certified.double()
    by_paths = certified_accuracy(module.net, [VAL.tensors], 0.1)
    assert 0 < by_paths.overall < flags.mean() < by_paths.clean
    per_class = {f"certified_accuracy/{name}": float(flags[labels == index].mean()) for index, name in enumerate("abc")}
    assert_has(monitor.history[-1], {"certified/accuracy": float(flags.mean()), **per_class})


def test_outputs_that_are_not_the_scored_logits_are_not_certified():
    module = Classifier(loss=lambda self, batch: cross_entropy(self.net(batch[0])[:, [2, 0, 1]], batch[1]))
    with pytest.warns(MonitorWarning, match="certified"):
        fit(module, monitor := PathNormMonitor(certified_radius=0.1))
    assert all("certified/accuracy" not in record for record in monitor.history)
    assert "rearranges" in said(monitor)
