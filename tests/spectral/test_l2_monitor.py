"""The monitors log the l2 bound above a measured l2 slope."""

import math

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_bounds import BoundsMonitor, MonitorWarning, PathNormMonitor, figures, log10_l2_lipschitz_bound
from lightning_bounds.graph.capture import Network
from lightning_bounds.robustness.slope import steepest_slopes
from tests.helpers.harness import TRAIN, Classifier, fit, mlp
from tests.helpers.models import Function
from tests.oracles.spectral import flat_outputs


def measured(model, points, chunk):
    network = Network(model)
    chunks = [network.trace(network.arguments(part)) for part in points.split(chunk)]
    return 10 ** steepest_slopes(chunks, network.capture(points)).log10_l2


def steepest_at(model, points):
    found = (torch.func.jacrev(lambda x: flat_outputs(model, x))(point[None]).flatten(1) for point in points)
    return max(torch.linalg.matrix_norm(jacobian, 2).item() for jacobian in found)


@pytest.mark.parametrize(
    ("arrange", "share"),
    [
        (lambda y: y, 0.7),
        (lambda y: y.T, 0.7),
        (lambda y: (y[:, :1], 3 * y[:, 1:]), 0.7),
        (lambda y: y.T.flatten(), 0.3),  # No axis tells the examples apart.
        (lambda y: 1e25 * y, 0.7),
        (lambda y: 1e12 + y, 0.1),  # Float32 sees no change.
    ],
)
def test_the_measured_slope_is_just_below_the_jacobians(arrange, share):
    model, points = Function(lambda x, net: arrange(net(x)), mlp(noisy=False)).eval(), TRAIN.tensors[0][:8]
    slope, exact = measured(model, points, 8), steepest_at(model.double(), points.double())
    assert share * exact <= slope <= exact


def test_chunks_give_the_same_slope():
    model, points = mlp().eval(), TRAIN.tensors[0][:8]
    assert measured(model, points, 2) == pytest.approx(measured(model, points, 8), rel=1e-4)


def test_the_keys_and_the_figure():
    fit(module := Classifier(), monitor := BoundsMonitor())
    record, bound = monitor.history[-1], log10_l2_lipschitz_bound(module.net, TRAIN.tensors[0])
    assert record["lipschitz_l2/log10_upper"] == pytest.approx(bound)
    assert bound - 0.5 < record["lipschitz_l2/log10_measured"] < bound
    bars = figures.lipschitz_l2_growth(monitor.history).axes[0].patches
    assert (len(bars), sum(bar.get_width() for bar in bars)) == (2, pytest.approx(bound))


@pytest.mark.may_warn("shape")
def test_the_bound_covers_the_shape_that_only_validation_has():
    net = nn.Sequential(Function(lambda x: x.sum(1)), nn.Linear(6, 3))
    train, validation = (DataLoader([(x.expand(rows, 6), y) for x, y in TRAIN], 32) for rows in (1, 4))
    fit(Classifier(net), monitor := PathNormMonitor(), data=(train, validation), max_epochs=1)
    expected = math.log10(2 * torch.linalg.matrix_norm(net[1].weight, 2).item())
    assert monitor.history[-1]["lipschitz_l2/log10_upper"] == pytest.approx(expected, abs=1e-6)


def test_a_model_without_a_path_norm_gets_the_slope_and_one_warning():
    with pytest.warns(MonitorWarning, match="Skipped the path-norm and the l2 bound") as caught:
        fit(Classifier(nn.Sequential(nn.LayerNorm(6), mlp())), monitor := PathNormMonitor(), max_epochs=1)
    assert sum(issubclass(warning.category, MonitorWarning) for warning in caught) == 1
    assert [key for key in monitor.history[-1] if key.startswith("lipschitz_l2")] == ["lipschitz_l2/log10_measured"]
