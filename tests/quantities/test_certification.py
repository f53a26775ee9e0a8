"""Certified accuracy and the local Lipschitz bound in the monitors."""

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

import lightning_bounds as lb
from lightning_bounds.quantities import proofs
from tests.helpers.harness import TRAIN, VAL, Classifier, assert_has, fit, loaders, mlp, said

MEAN, STD = torch.linspace(0.3, 0.6, 6), torch.linspace(0.1, 0.3, 6)


def as_pixels(data, mean=0.0, std=1.0):
    return TensorDataset(((data.tensors[0] / 2 + 0.3).clamp(0, 1) - mean) / std, data.tensors[1])


def monitored(module, data=None, radius=0.1, **options):
    fit(
        module,
        monitor := lb.PathNormMonitor(certified_radius=radius, summary=False, **options),
        data=data,
        max_epochs=1,
    )
    return monitor


def share(flags):
    return float(flags.double().mean())


@pytest.mark.parametrize(("options", "ends"), [({}, (0, 1)), ({"input_range": None}, None)])
@pytest.mark.parametrize("units", [{}, {"mean": MEAN, "std": STD}])
def test_it_is_certified_under_the_threat_that_the_attack_has(options, ends, units):
    module, val = Classifier(), as_pixels(VAL, **units)
    monitor = monitored(module, loaders(as_pixels(TRAIN, **units), val), **options, **units)
    is_robust = lb.projected_gradient_attack(
        module.net, *val.tensors, 0.1, input_range=ends, restarts=6, **units
    ).is_robust
    is_correct, labels = module.net.eval()(val.tensors[0]).argmax(1) == val.tensors[1], val.tensors[1]
    assert 0 < share(is_robust) < share(is_correct)
    flags = {"": is_robust, "attacked_": is_robust, "clean_": is_correct}
    assert_has(monitor.history[-1], {f"certified/{kind}accuracy": share(found) for kind, found in flags.items()})
    assert_has(
        monitor.history[-1], {f"certified_{k}accuracy/1": share(found[labels == 1]) for k, found in flags.items()}
    )
    assert ("stay in [0, 1]" in said(monitor)) == bool(ends)


def test_examples_outside_a_given_range_are_refused():
    with pytest.raises(lb.ConfigurationError, match="outside `input_range`"):
        monitored(Classifier(), input_range=(0, 1))


def test_without_effort_the_l2_bound_still_counts():
    # The paths through the first two layers cancel, which only the l2 bound sees.
    turn = torch.linalg.qr(torch.randn(6, 6))[0]
    net = nn.Sequential(nn.Linear(6, 6, bias=False), nn.Linear(6, 6, bias=False), nn.Linear(6, 3, bias=False))
    net[0].weight.data, net[1].weight.data, net[2].weight.data = turn, turn.T.clone(), torch.eye(3, 6)
    module, (x, labels) = Classifier(net), VAL.tensors
    module.configure_optimizers = lambda: torch.optim.SGD(net.parameters(), lr=0.0)
    monitor = monitored(module, radius=0.2, certified_effort=0)
    leads = x.gather(1, labels[:, None]) - x[:, :3].scatter(1, labels[:, None], -torch.inf)
    expected = share(leads.amin(1) > 2**0.5 * 0.2 * 6**0.5)
    assert expected > lb.certified_accuracy(net, [VAL.tensors], 0.2).overall
    assert monitor.history[-1]["certified/accuracy"] == pytest.approx(expected)
    assert "certified/attacked_accuracy" not in monitor.history[-1]


def test_once_the_work_is_spent_the_rest_get_cheaper_proofs(monkeypatch):
    monkeypatch.setattr(proofs, "WORK", 1)
    monitor = monitored(module := Classifier())
    assert (
        monitor.history[-1]["certified/accuracy"] >= lb.certified_accuracy(module.net, [VAL.tensors], 0.1).overall > 0
    )
    assert "certified/attacked_accuracy" not in monitor.history[-1]
    assert "ran out" in said(monitor)


def test_a_model_on_tokens_keeps_its_path_certificate():
    net = nn.Sequential(nn.Embedding(2, 1), nn.Flatten(), mlp())
    data = [TensorDataset((part.tensors[0] > 0.5).long(), part.tensors[1]) for part in (TRAIN, VAL)]
    record = monitored(Classifier(net), loaders(*data), track_weights=False).history[-1]
    assert record["certified/accuracy"] >= lb.certified_accuracy(net, [data[1].tensors], 0.1).overall > 0
    assert "lipschitz_local/log10_upper" not in record


class WithForward(Classifier):
    def __init__(self, head):
        super().__init__(loss=lambda self, batch: cross_entropy(self(batch[0]), batch[1]))
        self.head = head

    def forward(self, x):
        return self.head(self.net(x))


def test_a_submodule_that_gives_the_logits_is_certified():
    records = []
    for options in ({}, {"submodule": "net"}):
        torch.manual_seed(0)
        records.append(monitored(WithForward(nn.LogSoftmax(1)), **options).history[-1])
    assert records[0]["certified/accuracy"] == records[1]["certified/accuracy"] > 0


@pytest.mark.parametrize("head", [lambda: nn.Linear(3, 3), lambda: nn.Linear(3, 4), nn.Tanh])
def test_a_submodule_before_the_logits_is_refused(head):
    with pytest.raises(lb.CannotMeasureError, match="not the logits"):
        monitored(WithForward(head()), submodule="net")


def test_the_local_lipschitz_keys_lie_between_the_slope_at_the_points_and_the_global_bound():
    record = monitored(Classifier(), radius=0.3).history[-1]
    keys = ("lipschitz/log10_measured", "lipschitz_local/log10_measured", "lipschitz_local/log10_upper")
    at_points, in_balls, bound = (record[key] for key in keys)
    assert at_points <= in_balls + 1e-5 <= bound + 1e-5 < record["lipschitz/log10_upper"]
