"""Bounds found on receptive fields equal those found on whole images."""

import pytest
import torch
from torch import nn

from lightning_bounds.graph.capture import Network
from lightning_bounds.graph.inputs import Arguments
from lightning_bounds.local import patches
from lightning_bounds.local.examples import Examples
from lightning_bounds.local.network import LayeredNetwork, plain_arithmetic
from lightning_bounds.local.tightening import tightened
from lightning_bounds.paths.captured import CapturedPaths
from lightning_bounds.robustness.threat import Threat
from tests.helpers.models import Function
from tests.oracles.random_graphs import randomised


def block(x, first, second, shortcut):
    return second(first(x).relu()) - shortcut(x)


def preactivated(x, first, second, shortcut):
    """The ReLU sees less of its operand than the shortcut does."""
    return second((z := first(x)).relu()) + shortcut(z)


MIDDLES = {
    "strided": lambda: nn.Conv2d(2, 2, (3, 2), (2, 1), (2, 0)),
    "dilated groups": lambda: nn.Sequential(nn.Conv2d(2, 4, 2, 1, 1, (2, 1), 2), nn.BatchNorm2d(4)),
    "max-pool": lambda: nn.Sequential(nn.MaxPool2d(2), nn.Conv2d(2, 2, 2, padding=1)),
    "overlapping max-pool": lambda: nn.Sequential(nn.MaxPool2d((3, 2), (2, 1), dilation=(1, 2)), nn.Conv2d(2, 2, 1)),
    "average": lambda: nn.Sequential(nn.AvgPool2d(3, 2, 1), nn.Conv2d(2, 2, 1), nn.Tanh(), nn.Conv2d(2, 2, 1)),
    "residual": lambda: Function(block, nn.Conv2d(2, 3, 3, 2, 1), nn.Conv2d(3, 2, 3, 1, 1), nn.Conv2d(2, 2, 1, 2)),
    "preactivated": lambda: Function(preactivated, nn.Conv2d(2, 2, 1), nn.Conv2d(2, 2, 1), nn.Conv2d(2, 2, 3, 1, 1)),
}


@pytest.mark.parametrize(("norm", "small_matrix"), [("linf", 1 << 17), ("l2", 0)])
@pytest.mark.parametrize("name", MIDDLES)
def test_patches_give_the_same_boxes(name, norm, small_matrix, monkeypatch):
    monkeypatch.setattr(patches, "_SMALL_MATRIX", small_matrix)
    model = nn.Sequential(nn.Conv2d(1, 2, 3, padding=1), nn.ReLU(), MIDDLES[name](), nn.ReLU())
    model, x = randomised(model.double()).eval(), torch.rand(2, 1, 15, 14, dtype=torch.float64)
    paths = CapturedPaths(Network(model), Network(model).capture(x))
    examples = Examples.checked(paths, Arguments.of(x), 0.3, Threat(norm, (0, 1), None, None))
    with plain_arithmetic(paths):
        network = LayeredNetwork(paths, torch.float64, {})
        last, given = network.gates[-1].operands[0], examples.given(network)
        network.patches(last).network.batch_size = 37
        found = tightened(network, given, 1e12).boxes[last]
        optimised = tightened(network, given, 1e12, ascent_steps=1).boxes[last]
        network.patches = lambda _: None
        expected, loose = tightened(network, given, 1e12).boxes[last], network.intervals(given).boxes[last]
    torch.testing.assert_close((found.low, found.high), (expected.low, expected.high), rtol=1e-6, atol=1e-6)
    assert (found.radius < loose.radius - 1e-3).any()
    points = (x + 0.3 / 15 ** (norm == "l2") * torch.randn(20, *x.shape).sign().double()).clamp(0, 1)
    values = model[:-1](points.flatten(0, 1)).view(20, 2, -1)
    assert ((optimised.low <= values) & (values <= optimised.high)).all()
