"""Radii and ranges that differ between entries and between examples."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional

from lightning_bounds import ConfigurationError, certified_loss, certify, log10_local_lipschitz_bound
from lightning_bounds.local import passes
from lightning_bounds.local.limits import rounded_inward
from lightning_bounds.local.region import Ball
from tests.oracles.verification import least_margin

SHAPE = (3, 3, 2, 3)
FUNCTIONS = [certify, certified_loss, lambda m, x, _, *a, **k: log10_local_lipschitz_bound(m, x, *a, **k)]


def assert_within(points, low, high):
    assert ((low.double() <= points) & (points <= high.double())).all()


@pytest.mark.parametrize("range_shape", [(), (3,), (3, 1, 1), (3, 1, 1, 1), SHAPE])
@pytest.mark.parametrize("radius_shape", [(2, 1), (3, 1, 1), (3, 1, 1, 1), SHAPE])
def test_a_linear_classifier_is_decided_by_its_worst_corner(radius_shape, range_shape):
    model, radius = nn.Sequential(nn.Flatten(), nn.Linear(18, 1)), torch.rand(radius_shape, dtype=torch.float64)
    ends = tuple(side * (0.3 + torch.rand(range_shape, dtype=torch.float64)) for side in (-1, 1))
    x, labels = torch.randn(SHAPE).clamp(-0.29, 0.29), torch.ones(3)
    low, high = (x - radius).maximum(ends[0]), (x + radius).minimum(ends[1])
    least = model(low.where(model[1].weight.view(SHAPE[1:]) > 0, high).float()).detach()[:, 0]
    loss = certified_loss(model, x, labels, radius, input_range=ends)
    torch.testing.assert_close(loss, functional.softplus(-least).mean())
    for level in (least.median() - 1e-4, least.median() + 1e-4):
        shifted = nn.Sequential(model, nn.Linear(1, 1))
        shifted[1].weight.data, shifted[1].bias.data = torch.ones(1, 1), -level[None]
        result = certify(shifted, x, labels, radius, input_range=ends)
        assert torch.equal(result.is_certified, least > level)
        assert torch.equal(result.is_broken, least < level)
        assert_within(result.points, low, high)


@pytest.mark.parametrize("given_as", ["radius", "range"])
@pytest.mark.parametrize(("inputs", "width"), [(3, 0.6), pytest.param(20, 0.2, marks=pytest.mark.slow)])
def test_splitting_a_box_agrees_with_an_exact_solver(inputs, width, given_as, monkeypatch):
    model = nn.Sequential(nn.Linear(inputs, 8), nn.ReLU(), nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 2))
    x = torch.rand(100, inputs)
    model[-1].bias.data -= model(x).mean(0).detach()
    radius, labels = width * (torch.rand(x.shape, dtype=torch.float64) - 0.2).relu(), model(x).argmax(1)
    linear = certify(model, x, labels, radius)
    rows = (~linear.is_certified & ~linear.is_broken).nonzero()[:6, 0]
    x, labels, radius = x[rows], labels[rows], radius[rows]
    low, high = x - radius, x + radius
    exact = torch.tensor(
        [least_margin(model, *row) for row in zip(low.numpy(), high.numpy(), labels.tolist(), strict=True)]
    )
    limits = {"radius": radius} if given_as == "radius" else {"radius": 1.0, "input_range": (low, high)}
    monkeypatch.setattr(passes, "BATCH_ENTRIES", 250)
    result = certify(model, x, labels, method="splitting", **limits)
    assert result.is_certified.any()
    assert (exact[result.is_certified] > 0).all()
    assert result.is_certified[exact > 0.002].all()
    assert result.is_broken[exact < -0.002].all()
    assert_within(result.points, low, high)


def test_a_range_for_each_entry_counts_in_l2():
    model, x = nn.Linear(2, 1), torch.tensor([[0.0, 0.5]] * 2)
    model.weight.data, model.bias.data = torch.tensor([[10.0, 1.0]]), torch.tensor([0.0])
    lowest = torch.tensor([[0.0, -math.inf], [-0.01, -math.inf]])
    result = certify(model, x, torch.ones(2), 0.49, norm="l2", input_range=(lowest, math.inf))
    assert (result.is_certified.tolist(), result.is_broken.tolist()) == ([True, False], [False, True])


def test_the_local_lipschitz_bound_counts_only_the_units_that_the_box_can_turn_on():
    model, x = nn.Sequential(nn.ReLU(), nn.Linear(2, 1)), -torch.ones(2, 2)
    model[1].weight.data, reach = torch.tensor([[10.0, 100.0]]), torch.tensor([[2.0, 0.5], [0.5, 2.0]])
    for limits in ({"radius": reach}, {"radius": 9.0, "input_range": (-math.inf, x + reach)}):
        assert log10_local_lipschitz_bound(model, x, **limits).tolist() == pytest.approx([1, 2])


@pytest.mark.parametrize("method", ["linear", "splitting"])
@pytest.mark.parametrize("lowest", [0.7, torch.tensor([0.7], dtype=torch.float64)])
def test_a_point_that_rounding_puts_outside_the_range_is_no_counterexample(lowest, method):
    model, x = nn.Linear(1, 1), torch.linspace(1, 50, 20)[:, None]
    # In float32, 0.7 rounds down, and the model is wrong only from there on.
    model.weight.data, model.bias.data = torch.ones(1, 1), torch.tensor([-0.7])
    assert not certify(model, x, torch.ones(20), 99.0, input_range=(lowest, 50), method=method).is_broken.any()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_ends_are_rounded_to_the_nearest_number_within_them(dtype):
    ends = torch.tensor([[0.1, 0.7], [-0.7, -0.1], [0.0, 1.0], [-1e300, 1e300]], dtype=torch.float64)
    inward = rounded_inward(ends, dtype)
    beyond = inward.nextafter(torch.tensor([-math.inf, math.inf], dtype=dtype))
    assert_within(inward, ends[:, :1], ends[:, 1:])
    assert ((beyond[:, 0] < ends[:, 0]) & (beyond[:, 1] > ends[:, 1])).all()


def steep_model(sign=1):
    """`0.01 + sign * 1e45 * x`."""
    model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Linear(1, 1))
    model[0].weight.data.fill_(sign * 1e30)
    model[1].weight.data.fill_(1e15)
    model[1].bias.data.fill_(0.01)
    return model


def test_a_radius_too_small_for_float32_is_not_taken_for_0():
    result = certify(steep_model(), torch.zeros(3, 1), torch.ones(3), [0.0, 1e-46, 1e-45], method="splitting")
    assert result.is_certified.tolist() == [True, False, False]
    assert not result.is_broken.any()


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("form", [float, lambda end: torch.tensor([end], dtype=torch.float64)])
def test_an_end_too_small_for_float32_is_not_taken_for_0(form, sign):
    ends = [form(end) for end in sorted([-sign * 1e-46, 0.0])]
    result = certify(steep_model(sign), torch.zeros(1, 1), torch.ones(1), 1.0, input_range=ends)
    assert not result.is_certified.any()
    assert not result.is_broken.any()


@pytest.mark.parametrize(("entries", "scale"), [(4, 1e-25), (3072, 1.0)])
def test_a_counterexample_is_within_its_l2_radius(entries, scale):
    model, radii = nn.Linear(entries, 1), scale * torch.linspace(1, 3, 21, dtype=torch.float64)
    model.weight.data.fill_(1 / scale)
    model.bias.data.fill_(0.5)
    result = certify(model, torch.zeros(21, entries), torch.ones(21), radii, norm="l2")
    assert result.is_broken.all()
    assert (result.points.double().norm(dim=1) <= radii).all()


def test_a_large_entry_does_not_excuse_a_small_one_outside_its_range():
    model, highest = nn.Linear(2, 1), torch.tensor([2e6, 1.0])
    certify(model, torch.tensor([[1e6, 1 + 1e-7], [1e6, -1e-7]]), torch.ones(2), 0.5, input_range=(0, highest))
    with pytest.raises(ConfigurationError, match="outside `input_range`"):
        certify(model, torch.tensor([[1e6, 1.4]]), torch.ones(1), 0.5, input_range=(0, highest))


def test_the_l2_bounds_of_a_linear_classifier_stay_within_the_limit_on_memory(monkeypatch):
    sizes, offsets = [], Ball.offsets

    def recorded(ball, coefficients):
        sizes.append((found := offsets(ball, coefficients))[0].numel())
        return found

    monkeypatch.setattr(Ball, "offsets", recorded)
    model, x = nn.Linear(200, 10), torch.rand(200, 200)
    certify(model, x, model(x).argmax(1), 0.01, norm="l2", method="intervals")
    assert max(sizes) <= passes.BATCH_ENTRIES


@pytest.mark.parametrize("function", FUNCTIONS)
def test_limits_that_do_not_fit_are_refused(function):
    x, labels, model = torch.rand(4, 3), torch.zeros(4), nn.Linear(3, 2)
    for radius in (torch.ones(4, 2), torch.ones(1, 4, 3), -x):
        with pytest.raises(ConfigurationError, match="`radius` must be"):
            function(model, x, labels, radius)
    for ends in ((torch.zeros(4), 1), (torch.zeros(2), torch.ones(3)), (x, x - 1), (x * math.nan, 1), (x,), (x, "1")):
        with pytest.raises(ConfigurationError, match="`input_range` must be"):
            function(model, x, labels, 0.1, input_range=ends)
    lowest = x.clone()
    lowest[2, 1] += 0.001
    with pytest.raises(ConfigurationError, match=r"at \(2, 1\) .* outside `input_range`"):
        function(model, x, labels, 0.1, input_range=(lowest, 2))


def test_l2_takes_one_radius_for_each_example():
    x, labels, model = torch.rand(4, 3), torch.zeros(4), nn.Linear(3, 2)
    with pytest.raises(ConfigurationError, match="In l2"):
        certify(model, x, labels, x, norm="l2")
    assert certify(model, x, model(x).argmax(1), torch.zeros(4, 1), norm="l2").is_certified.all()
