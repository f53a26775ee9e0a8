import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from lightning_bounds import edge_of_chaos, mean_field
from lightning_bounds.gaussian.activations import NAMED
from tests.oracles.gaussian import derivative, expectation, product


@pytest.mark.parametrize(
    ("activation", "bias_variance", "weight_variance"),
    [
        ("tanh", 0.05, 1.760955),
        (torch.tanh, 0.05, 1.760955),
        (nn.Tanh, 0.05, 1.760955),
        (lambda x: 2 * torch.sigmoid(2 * x) - 1, 0.05, 1.760955),
        ("erf", 0.05, 1.375839),
        ("tanh", 0, 1),
        ("erf", 0, math.pi / 4),
        ("ReLU", 0, 2),
        (nn.ReLU(inplace=True), 0, 2),
        (nn.PReLU(), 0, 2 / (1 + 0.25**2)),
        (lambda x: functional.leaky_relu(x, 0.3), 0, 2 / (1 + 0.3**2)),
    ],
)
def test_reference_values(activation, bias_variance, weight_variance):
    with torch.inference_mode():
        point = edge_of_chaos(activation, bias_variance)
    assert point.weight_variance == pytest.approx(weight_variance, abs=1e-6)
    assert (point.bias_variance, point.chi, point.depth_scale) == (bias_variance, 1, math.inf)


def test_a_steep_activation_keeps_its_digits():
    assert edge_of_chaos(lambda x: 1e8 * x.tanh(), 0).weight_variance == pytest.approx(1e-16, rel=1e-9, abs=0)


@pytest.mark.parametrize(
    ("name", "bias_variance"),
    [("tanh", 1e-6), ("tanh", 20), ("elu", 0.3), ("sigmoid", 0), ("gelu", 0.18), ("silu", 0.6), ("hardtanh", 0.1)],
)
def test_the_point_solves_both_equations_and_attracts(name, bias_variance):
    f, point = NAMED[name], edge_of_chaos(name, bias_variance)
    q, tolerance = point.fixed_point, 5e-4 if name == "hardtanh" else 1e-6

    def variance_map(q):
        return bias_variance + point.weight_variance * expectation(lambda u: f(u) ** 2, q)

    assert variance_map(q) == pytest.approx(q, rel=tolerance)
    assert point.weight_variance * expectation(lambda u: derivative(f)(u) ** 2, q) == pytest.approx(1, rel=tolerance)
    assert variance_map(1.001 * q) - variance_map(0.999 * q) < 0.002 * q


@pytest.mark.parametrize(
    ("activation", "bias_variance", "message"),
    [
        ("gelu", 0.05, r"no stable critical point.*repels.*above 0\.17"),
        ("gelu", 0.17, "repels"),
        ("gelu", 0, "no stable critical point"),
        ("silu", 0.5, r"repels.*above 0\.55"),
        ("relu", 0.05, "no stable critical point.*Use bias variance 0"),
        (nn.LeakyReLU(0.1), 1e-9, "no stable critical point"),
        ("softplus", 0.05, "no stable critical point"),
        (torch.sign, 0.05, "no stable critical point"),
        (torch.exp, 0.05, "no stable critical point"),
        (lambda x: 0 * x, 0, "no stable critical point"),
        ("tahn", 0.05, "no activation named"),
        (lambda x: x.softmax(0), 0.05, "two different values"),
        (torch.sum, 0.05, "shape"),
        (torch.log, 0.05, "NaN"),
        (lambda x: x.detach().tanh(), 0.05, "no derivative"),
        (lambda x: torch.from_numpy(np.tanh(x.numpy())), 0.05, "no derivative"),
        ("tanh", -0.1, "at least 0"),
        ("tanh", math.nan, "finite"),
    ],
)
def test_refusals(activation, bias_variance, message):
    with pytest.raises(ValueError, match=message):
        edge_of_chaos(activation, bias_variance)


@pytest.mark.parametrize("weight_variance", [1.0, 3.0])
def test_the_depth_scale_is_the_rate_at_which_correlations_settle(weight_variance):
    found = mean_field("tanh", weight_variance=weight_variance, bias_variance=0.05)
    q, covariances = found.fixed_point, [0.3 * found.fixed_point]
    assert 0.05 + weight_variance * product(torch.tanh, q, q, q) == pytest.approx(q)
    assert found.chi == pytest.approx(weight_variance * product(derivative(torch.tanh), q, q, q))
    for _ in range(45):
        covariances.append(0.05 + weight_variance * product(torch.tanh, q, q, covariances[-1]))
    a, b, c = covariances[-3:]
    assert found.depth_scale == pytest.approx(-1 / math.log((c - b) / (b - a)), rel=1e-3)


def test_variances_that_vanish_or_explode():
    assert mean_field("tanh", weight_variance=0.5, bias_variance=0).fixed_point == 0
    assert mean_field("tanh", weight_variance=0.5, bias_variance=0).chi == pytest.approx(0.5)
    assert mean_field("tanh", weight_variance=0, bias_variance=0.3).fixed_point == pytest.approx(0.3)
    for name in ("relu", "gelu"):
        found = mean_field(name, weight_variance=3, bias_variance=0.1)
        assert (found.fixed_point, found.chi) == (math.inf, pytest.approx(1.5))
