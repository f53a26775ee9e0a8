"""The l2 bound is never below a slope that the model attains, and is exact where it should be."""

import copy
import math
from itertools import pairwise

import pytest
import torch
from torch import nn
from torch.nn import functional

from lightning_bounds import (
    CannotMeasureError,
    UnsupportedModelError,
    log10_l2_lipschitz_bound,
    register_rule,
    rescale_neurons_,
)
from lightning_bounds.graph.capture import Network
from lightning_bounds.paths.captured import CapturedPaths
from lightning_bounds.paths.domains.norm import PathSums
from lightning_bounds.paths.growth import Growth
from lightning_bounds.spectral import gram, layers
from lightning_bounds.spectral.bound import l2_bound
from tests.helpers.models import Function, ResidualNet
from tests.helpers.operators import OPERATIONS, as_model
from tests.oracles.random_graphs import random_network, randomised
from tests.oracles.spectral import FreeGate, jacobians, steepest_jacobian, steepest_over_gates


def slow(*values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def bound(model, x):
    return 10 ** log10_l2_lipschitz_bound(model, x)


def captured(model, x):
    network = Network(model)
    return CapturedPaths(network, network.capture(x))


def example(*shape):
    return torch.randn(1, *shape, dtype=torch.float64)


def mlp(*widths, activation=nn.ReLU):
    parts = [part for a, b in pairwise(widths) for part in (nn.Linear(a, b), activation())]
    return nn.Sequential(*parts[:-1])


def spectral_norm(matrix):
    return torch.linalg.matrix_norm(matrix.detach().double(), 2).item()


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize("before", ["convolution", *slow("linear", "nothing")])
def test_every_operator_with_a_path_norm_is_bounded(name, before):
    """The layer before it correlates the entries along one axis or the other."""
    layer = {"convolution": nn.Conv1d(2, 2, 1), "linear": nn.Linear(4, 4), "nothing": nn.Identity()}[before]
    model, x = nn.Sequential(randomised(layer.double()), as_model(OPERATIONS[name])), example(2, 4)
    paths = captured(model, x)
    if problems := paths.problems(PathSums):
        with pytest.raises(UnsupportedModelError, match=problems[0].operator):
            l2_bound(paths)
    else:
        rounding = 1e-7 * (name == "hardsigmoid")  # torch's derivative holds 1/6 in float32.
        assert steepest_jacobian(model, x, 3) * (1 - rounding) <= 10 ** l2_bound(paths).log10_upper < math.inf


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("seed", [*range(30), *slow(*range(30, 400))])
def test_random_graphs_and_their_margins(seed, monkeypatch):
    if seed % 3 == 0:  # The rules for wide tensors.
        monkeypatch.setattr(gram, "MAX_CHANNELS", 2)
    model, x = random_network(seed, depth=2 + seed % 6)
    found, result = jacobians(model, x), l2_bound(captured(model, x))
    if any(isinstance(module, nn.Hardsigmoid) for module in model.modules()):
        found *= 1 - 1e-7  # torch's derivative holds 1/6 in float32.
    assert torch.linalg.matrix_norm(found, 2).max() <= 10**result.log10_upper < math.inf
    assert (found[:, 0] - found[:, 1]).norm(dim=1).max() <= result.log_margin_rates(torch.tensor([0]))[0, 1].exp()


@pytest.mark.parametrize(
    ("activation", "low", "high"),
    [
        (nn.ReLU, 0, 1),
        (nn.Sigmoid, 0, 0.25),
        (nn.Hardswish, -0.5, 1.5),
        (lambda: nn.LeakyReLU(0.6), 0.6, 1),
        (lambda: nn.LeakyReLU(-2.5), -2.5, 1),
        (lambda: Function(torch.abs), -1, 1),
    ],
)
def test_no_pattern_of_gates_is_steeper_and_some_come_close(activation, low, high):
    def convolutional(make):
        block = Function(
            lambda x, a, b, c: x - c(b(a(x))), nn.Conv1d(3, 3, 2, 1, "same", 2), make(), nn.Conv1d(3, 3, 1)
        )
        return nn.Sequential(nn.Conv1d(2, 3, 3, 2), make(), block, make(), nn.Flatten(), nn.Linear(12, 2))

    for build, x, slack in (
        (lambda make: mlp(5, 8, 8, 3, activation=make), example(5), 3),
        (convolutional, example(2, 9), math.inf),
    ):
        model, free = randomised(build(activation).double()), build(lambda: FreeGate(low, high)).double()
        free.load_state_dict(model.state_dict())
        floor = steepest_over_gates(free, x)
        assert floor <= bound(model, x) <= slack * floor


@pytest.mark.parametrize(("inputs", "outputs"), [(1, 1), (7, 3), (3, 7), (300, 200), (5, 3000), (3000, 5)])
def test_one_linear_layer_gives_its_spectral_norm(inputs, outputs):
    layer = nn.Linear(inputs, outputs)
    assert 1 <= bound(layer, torch.zeros(2, inputs)) / spectral_norm(layer.weight) <= 1 + 1e-6


@pytest.mark.parametrize("last", [4, 2100])
def test_linear_layers_in_a_row_cancel(last):
    model = nn.Sequential(nn.Linear(9, 200), nn.BatchNorm1d(200), nn.Linear(200, last))
    model, x = randomised(model.double().eval()), example(9)
    exact = spectral_norm(model[2].weight * model[1].weight / (model[1].running_var + 1e-5).sqrt() @ model[0].weight)
    assert 1 <= bound(model, x) / exact <= 1 + 1e-5


@pytest.mark.parametrize(
    ("model", "shape", "expected"),
    [
        (nn.MaxPool2d(3, 2, 1), (2, 8, 8), 2),
        (nn.MaxPool1d(2, 2, dilation=2), (2, 9), math.sqrt(2)),
        (nn.AvgPool2d(2), (2, 4, 4), 1 / 2),
        (nn.AdaptiveAvgPool2d(1), (2, 5, 5), 1 / 5),
        (nn.Upsample(scale_factor=3), (2, 2, 2), 3),
        (Function(lambda x: x + x), (3,), 2),
        (Function(lambda x: (x, 2 * x)), (3,), math.sqrt(5)),
        (Function(lambda x: torch.cat([x, 2 * x], 1)), (3,), math.sqrt(3) * math.sqrt(2)),
        (Function(lambda x: 0 * x + 1), (3,), 0),
        (Function(lambda x: x[:, :0].sum(1) + x[:, 0]), (2, 3), 1),
    ],
)
def test_hand_computed_bounds(model, shape, expected):
    assert bound(model, example(*shape)) == pytest.approx(expected)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Conv2d(4, 6, 3, 2, 1, groups=2),
        lambda: nn.Conv2d(4, 8, 3, 1, 1, groups=4),
        lambda: nn.Conv2d(4, 3, 3, 2, 2, 2),
        lambda: nn.Conv2d(4, 3, 3, 1, 1, padding_mode="replicate"),
        lambda: nn.ConvTranspose2d(4, 6, 3, 2, groups=2),
        lambda: Function(lambda x, a: x.permute(0, 2, 3, 1).flatten(1) @ a.weight.T, nn.Linear(100, 3)),
        lambda: Function(lambda x, a: a.weight @ x[0].flatten(1), nn.Linear(4, 3)),
        lambda: Function(lambda x, a: a(torch.cat([x[:, 1:], x.flip(2)[:, :2]], 1)), nn.Conv2d(5, 2, 1)),
    ],
)
@pytest.mark.parametrize("is_positive", [False, True])
def test_layers_on_correlated_channels(make, is_positive):
    model, x = randomised(nn.Sequential(nn.Conv2d(2, 4, 1), make()).double()), example(2, 5, 5)
    for weight in model.parameters() if is_positive else ():  # Where nothing cancels, the rules are nearly exact.
        weight.data = 1 + weight.data.abs() / 10
    exact = steepest_jacobian(model, x, 1)
    assert exact <= bound(model, x) <= 5 * exact


def test_wide_layers_are_taken_in_blocks(monkeypatch):
    model, x = mlp(40, 50, 60, 4).double(), example(40)
    whole, sizes, congruence = bound(model, x), [], layers._congruence
    monkeypatch.setattr(gram, "MAX_CHANNELS", 16)
    monkeypatch.setattr(layers, "_BLOCK_ENTRIES", 700)
    monkeypatch.setattr(
        layers, "_congruence", lambda rows, matrix: sizes.append(rows.shape) or congruence(rows, matrix)
    )
    assert steepest_jacobian(model, x) <= bound(model, x) <= 5 * whole
    assert max(size[1] for size in sizes) <= 16
    assert max(size.numel() for size in sizes) <= 700
    assert bound(model[0], x) >= spectral_norm(model[0].weight)


@pytest.mark.parametrize(("dtype", "decades"), [(torch.float32, 6), (torch.float64, 140)])
@pytest.mark.parametrize("max_channels", [4, 2048])
def test_rescaling_neurons_changes_nothing(dtype, decades, max_channels, monkeypatch):
    monkeypatch.setattr(gram, "MAX_CHANNELS", max_channels)
    model, x = randomised(ResidualNet(6)).to(dtype).eval(), example(1, 6, 6).to(dtype)
    before = log10_l2_lipschitz_bound(model, x)
    rescale_neurons_(model, x, decades=decades)
    assert log10_l2_lipschitz_bound(model, x) == pytest.approx(before, abs=1e-5)


@pytest.mark.parametrize("decades", [-200, 200])
def test_scales_beyond_float64(decades):
    model, x = mlp(3, 4, 4, 4, 2).double(), example(3)
    paths = captured(model, x)
    before = l2_bound(paths).log10_upper
    for layer in model[::2]:
        layer.weight.data *= 10.0**decades
    assert l2_bound(paths).log10_upper == pytest.approx(before + 4 * decades, abs=1e-7)


def test_dead_and_unread_channels_cost_nothing():
    model, x = mlp(5, 8, 3), example(5).float()
    model[0].weight.data[:2], model[2].weight.data[:, 2:4] = 0, 0
    smaller = copy.deepcopy(model)
    smaller[0].weight.data, smaller[0].bias.data = model[0].weight.data[4:], model[0].bias.data[4:]
    smaller[2].weight.data = model[2].weight.data[:, 4:]
    assert bound(model, x) == pytest.approx(bound(smaller, x))
    model[0].weight.data.zero_()
    assert bound(model, x) == 0


def test_cancellation_below_rounding_is_not_lost():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1)).double()
    model[0].weight.data = torch.tensor([[1.0, 0.0], [1.0, 1e-10]], dtype=torch.float64)
    model[1].weight.data = torch.tensor([[1.0, -1.0]], dtype=torch.float64)
    assert 1e-10 <= bound(model, example(2)) <= 1e-4


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_weights_that_are_not_finite_are_named(value):
    model = mlp(2, 3, 2)
    paths = captured(model, torch.zeros(1, 2))
    model[2].weight.data[0, 0] = value
    with pytest.raises(CannotMeasureError, match=r"`2\.weight` contains NaN or infinity"):
        l2_bound(paths)


def test_only_the_first_input_moves_and_masks_stay():
    class Pooled(nn.Module):
        def forward(self, x, other, mask):
            kept = torch.where(mask[..., None], 3 * x, 100 * other.tanh())
            return (kept * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)

    # With one token left, the mean is that token.
    assert 3 <= bound(Pooled(), (example(4, 2), example(4, 2), torch.ones(1, 4, dtype=torch.bool))) <= 3.001


@pytest.mark.parametrize(
    ("name", "rule"),
    [
        ("affine", lambda op: op.multiply(op["x"], torch.ones(2))),
        ("move", lambda op: op.move(lambda x: x, op["x"])),
        ("bilinear", lambda op: op.bilinear(functional.linear, op["x"], torch.eye(2), axis=-1)),
        ("pointwise", lambda op: op.pointwise(op["x"], lipschitz=1.0, at_zero=0.0)),
        ("no_step", lambda op: op.value(op["x"])),
    ],
)
def test_a_rule_that_gives_only_magnitudes_lets_nothing_cancel(name, rule):
    flip = torch.library.custom_op(
        f"tests::flip_{name}", lambda x: x * x.new_tensor([1, -1]), mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    register_rule(flip)(rule)
    model = Function(lambda x: flip(x @ torch.ones(1, 2)) @ torch.tensor([[1.0], [-1.0]]))
    assert bound(model, torch.ones(1, 1)) == pytest.approx(2)


def test_margin_rates_of_a_linear_layer_are_the_distances_of_its_rows():
    layer, labels = nn.Linear(6, 4).double(), torch.tensor([2, 0, 2])
    rates = l2_bound(captured(layer, example(6))).log_margin_rates(labels).exp()
    torch.testing.assert_close(rates, torch.cdist(layer.weight[labels], layer.weight).detach())
    single = nn.Linear(6, 1).double()
    rates = l2_bound(captured(single, example(6))).log_margin_rates(torch.tensor([0, 1])).exp()
    torch.testing.assert_close(rates, (1 - torch.eye(2).double()) * single.weight.detach().norm())


def test_growth_is_laid_at_the_layer_that_causes_it():
    model, growth = mlp(4, 4, 4, 4), Growth()
    for layer, gain in zip(model[::2], (1, 1000, 0.1), strict=True):
        nn.init.orthogonal_(layer.weight, gain)
    factors = growth.log10_factors(l2_bound(captured(model, torch.zeros(1, 4)), growth).log10_upper)
    assert factors == pytest.approx({"0": 0, "2": 3, "4": -1}, abs=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "most"), [("resnet18.a1_in1k", 18.5), ("resnet50.a1_in1k", 36.5)])
def test_pretrained_resnets(name, most):
    import timm

    model = timm.create_model(name, pretrained=True).eval()
    assert 1 < log10_l2_lipschitz_bound(model, torch.zeros(1, 3, 224, 224)) <= most
