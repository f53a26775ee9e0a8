import copy
import itertools
import math

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from lightning_bounds import (
    CannotMeasureError,
    ConfigurationError,
    log10_path_metric_bound,
    log10_quantization_bound,
    log10_sharpness_bound,
    measure_quantization,
    measure_sharpness,
)
from lightning_bounds.paths.domains import base
from tests.helpers.models import Function, ResidualNet, with_ones
from tests.oracles.random_graphs import random_network, randomised


def with_weights(model, change, only=None):
    twin = copy.deepcopy(model)
    for name, layer in twin.named_modules():
        if isinstance(layer, nn.Linear | nn.modules.conv._ConvNd) and only in (None, name):
            layer.weight.data = change(layer.weight.data)
    return twin


def corners(model, rho, radius):
    """The model at each corner of the box around its parameters."""
    centre = nn.utils.parameters_to_vector(model.parameters()).detach()
    for signs in itertools.product((-1, 1), repeat=len(centre)):
        nn.utils.vector_to_parameters(centre + torch.tensor(signs) * (rho * centre.abs() + radius), model.parameters())
        yield model


def batch_for(x):
    return 2 * torch.randn(8, *x.shape[1:], dtype=x.dtype), torch.arange(8) % 2


@pytest.mark.parametrize("seed", range(6))
def test_quantization_is_measured_on_the_rounded_model(seed):
    model, x = random_network(seed)
    x, _ = batch_for(x)
    found = measure_quantization(model, x, quantize=torch.round)
    change = (model(x) - with_weights(model, torch.round)(x)).abs().sum(1).max().item()
    assert 10**found.log10_measured == pytest.approx(change, rel=1e-9)
    assert found.input_bound == x.abs().max().item()
    bound = log10_quantization_bound(model, x, quantize=torch.round, input_bound=found.input_bound)
    assert found.log10_measured <= found.log10_upper == bound


def test_random_rounding_is_drawn_once():
    model, x = with_ones(nn.Linear(1, 1)), torch.ones(1, 1)
    found = measure_quantization(model, x, quantize=lambda weight: weight + torch.rand_like(weight))
    assert found.log10_measured == pytest.approx(found.log10_upper, abs=1e-9)


@pytest.mark.parametrize("block_entries", [1 << 22, 8])
def test_a_share_of_a_small_change_is_what_the_layer_gives_alone(block_entries, monkeypatch):
    monkeypatch.setattr(base, "_BLOCK_ENTRIES", block_entries)
    model, x = randomised(ResidualNet(4)).double().eval(), torch.randn(2, 1, 8, 8).double()

    def fine(weight):
        return weight.round(decimals=6)

    shares = measure_quantization(model, x, quantize=fine).layer_shares
    names = "stem", "first", "second", "hidden", "head"
    alone = {name: 10 ** log10_path_metric_bound(model, with_weights(model, fine, name), x) for name in names}
    assert shares == pytest.approx({name: value / sum(alone.values()) for name, value in alone.items()}, rel=1e-4)
    assert list(shares) == sorted(alone, key=alone.get, reverse=True)


def test_no_change_has_no_effect_and_no_layers():
    found = measure_quantization(nn.Linear(2, 2), torch.ones(3, 2), quantize=torch.clone)
    assert (found.log10_upper, found.log10_measured, found.layer_shares) == (-math.inf, -math.inf, {})
    assert "none" in str(found)


def test_tokens_and_squeezed_outputs():
    model = Function(lambda x, a, b: b(a(x).sum(1)).squeeze(), nn.Embedding(500, 3), nn.Linear(3, 2)).double()
    tokens = torch.randint(500, (5, 4))
    found = measure_quantization(model, tokens, quantize=torch.zeros_like)
    change = (model(tokens) - model.parts[1].bias).abs().sum(1).max().item()
    assert (10**found.log10_measured, found.input_bound) == (pytest.approx(change), 0)


@pytest.mark.parametrize(("rho", "radius"), [(0.2, 0), (0, 0.05), (0.1, 0.05)])
@pytest.mark.parametrize("examples", [1, 8])
def test_the_ascent_ends_at_a_corner_of_a_linear_model(rho, radius, examples):
    model, x, y = nn.Linear(2, 2).double(), torch.randn(examples, 2).double(), torch.arange(examples) % 2
    found = 10 ** measure_sharpness(model, x, y, rho=rho, radius=radius).log10_measured
    before = cross_entropy(model(x), y).item()
    rises = sorted(cross_entropy(corner(x), y).item() - before for corner in corners(model, rho, radius))
    # The loss of one example has one peak. That of several has more, and the ascent may end at a lower one.
    assert pytest.approx(found, rel=1e-9) in rises[-1 if examples == 1 else len(rises) // 2 :]


@pytest.mark.parametrize("activation", [nn.ReLU, nn.Sigmoid, nn.PReLU])
def test_an_absolute_radius_covers_flipped_signs_and_zeros(activation):
    model = nn.Sequential(nn.Linear(1, 2), activation(), nn.Linear(2, 1)).double()
    model[0].weight.data[0], model[2].weight.data[0, 0] = 0, -0.0
    x, grown = torch.linspace(-1, 1, 9).double()[:, None], copy.deepcopy(model)
    for parameter in grown.parameters():
        parameter.data += torch.where(parameter < 0, -2.0, 2.0)
    bound, before = 10 ** log10_sharpness_bound(model, x, rho=0, radius=2), model(x)
    if activation is not nn.PReLU:
        assert bound == pytest.approx(10 ** log10_path_metric_bound(model, grown, x))
    assert bound / 5 < max((corner(x) - before).abs().max() for corner in corners(model, 0, 2)) <= bound


@pytest.mark.parametrize("seed", range(6))
def test_sharpness_lies_below_its_bound_and_leaves_no_trace(seed):
    model, x = random_network(seed)
    (x, y), state = batch_for(x), copy.deepcopy(model.state_dict())
    with torch.inference_mode():
        found = measure_sharpness(model.train(), x.clone(), y.clone(), rho=0.1, radius=0.01, steps=2)
    bound = log10_sharpness_bound(model, x, rho=0.1, radius=0.01, input_bound=found.input_bound)
    assert -math.inf < found.log10_measured <= found.log10_upper == bound
    assert sum(found.layer_shares.values()) == pytest.approx(1)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert model.training
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_loss_of_ones_own_reaches_the_bound():
    model = with_ones(nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.ReLU(), nn.Linear(3, 1)))
    arguments = model, torch.ones(2, 2), torch.zeros(2, 1)
    options = {"radius": 0.5, "loss": lambda outputs, targets: 3 * (outputs - targets).abs()}
    found = measure_sharpness(*arguments, **options, loss_lipschitz=3)
    assert found.log10_measured == pytest.approx(found.log10_upper, abs=1e-9)
    with pytest.raises(ConfigurationError, match="more than `loss_lipschitz=1` allows"):
        measure_sharpness(*arguments, **options)


def test_mistakes_are_named():
    model, x, y = nn.Linear(2, 2), torch.full((3, 2), -2.0), torch.zeros(3).long()
    with pytest.raises(ConfigurationError, match="`inputs` reach 2"):
        measure_quantization(model, x, input_bound=1)
    with pytest.raises(ValueError, match="NaN"):
        measure_quantization(model, x * torch.tensor([[1], [1], [math.nan]]))
    with pytest.raises(ConfigurationError, match="`rho`"):
        measure_sharpness(model, x, y, rho=0)
    with pytest.raises(ConfigurationError, match="`radius`"):
        log10_sharpness_bound(model, x, radius=-1)
    with pytest.raises(CannotMeasureError, match="`loss`"):
        measure_sharpness(model, x, y[:2])
    with pytest.raises(TypeError, match="`targets`"):
        measure_sharpness(model, x, [0, 0, 0])


def test_cross_entropy_is_refused_where_it_would_mean_nothing_or_be_steeper_than_stated():
    x, single = torch.randn(3, 2), nn.Linear(2, 1)
    for model, targets in ((single, torch.ones(3, 1)), (nn.Sequential(single, nn.Flatten(0)), torch.ones(3))):
        with pytest.raises(ConfigurationError, match="binary_cross_entropy_with_logits"):
            measure_sharpness(model, x, targets)
        found = measure_sharpness(model, x, targets, loss=nn.functional.binary_cross_entropy_with_logits, steps=1)
        assert -math.inf < found.log10_measured <= found.log10_upper
    for targets in (torch.ones(3, 4), -torch.eye(3, 4)):
        with pytest.raises(ConfigurationError, match="class probabilities"):
            measure_sharpness(nn.Linear(2, 4), x, targets)
    found = measure_sharpness(nn.Linear(2, 4), x, torch.randn(3, 4).softmax(1), steps=1)
    assert -math.inf < found.log10_measured <= found.log10_upper
