import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

from lightning_bounds import CannotMeasureError, ConfigurationError, UnsupportedModelError, rescale_neurons_
from tests.helpers.models import Function, ResidualNet
from tests.oracles.random_graphs import random_network, randomised


def rescaled_names(model, x, **options):
    """The modules whose neurons were rescaled, after a check that the weights changed and the function did not."""
    state, points = copy.deepcopy(model.state_dict()), 3 * torch.randn(20, *x.shape[1:], dtype=x.dtype)
    before = model.eval()(points)
    try:
        factors = rescale_neurons_(model, x, **{"decades": 6, **options})
    except CannotMeasureError:
        factors = {}
    torch.testing.assert_close(model(points), before, rtol=0, atol=0)
    assert any(not torch.equal(value, state[name]) for name, value in model.state_dict().items()) == bool(factors)
    return list(factors)


@pytest.mark.parametrize("networks", [12, pytest.param(200, marks=pytest.mark.slow)])
def test_random_networks_keep_their_function(networks):
    counts = [len(rescaled_names(*random_network(seed, homogeneous=seed % 2, depth=9))) for seed in range(networks)]
    assert sum(map(bool, counts)) >= networks / 4


def test_residual_channels_share_the_factors_that_are_returned():
    model, x = randomised(ResidualNet(16)).eval(), torch.zeros(1, 1, 8, 8)
    original = copy.deepcopy(model)
    factors = rescale_neurons_(model, x)
    assert list(factors) == ["stem", "norm", "second", "hidden"]
    assert torch.equal(factors["stem"], factors["second"])
    for name in ("stem", "norm", "hidden"):
        assert torch.equal(model.get_submodule(name).bias, original.get_submodule(name).bias * factors[name])
        assert 0.01 <= factors[name].min() < 1 < factors[name].max() <= 100
    assert rescaled_names(original, x, layers=["stem"]) == ["stem", "second"]


def test_the_seed_alone_decides_the_factors():
    drawn = []
    for seed in (1, 1, 2):
        model, x = ResidualNet(8), torch.zeros(1, 1, 8, 8)
        state = torch.get_rng_state()
        drawn.append(rescale_neurons_(model, x, seed=seed)["norm"].tolist())
        assert torch.equal(torch.get_rng_state(), state)
        assert model.training
    assert drawn[0] == drawn[1] != drawn[2]


@pytest.mark.parametrize(
    ("between", "passes"),
    [
        *((module, True) for module in (nn.PReLU(4), nn.LeakyReLU(), nn.Dropout(), Function(lambda x: x.clamp(min=0)))),
        (Function(lambda x: torch.cat([x[:, 2:], 2 * x[:, :2]], 1)), True),
        (Function(lambda x: x - x.flip(1).relu()), True),
        *((module, False) for module in (nn.ReLU6(), nn.GELU(), nn.Softplus(), nn.LayerNorm(4), nn.Softmax(1))),
        (Function(lambda x: x.clamp(max=1e30)), False),
        (Function(lambda x: x + 1), False),
        (Function(lambda x: x * x), False),
        (Function(lambda x: x.cumsum(1)), False),
        (Function(lambda x: x - x.mean(1, keepdim=True)), False),
        (Function(lambda x: x * (x > 1)), False),
    ],
)
def test_what_a_factor_passes(between, passes):
    model = nn.Sequential(nn.Linear(3, 4), between, nn.Linear(4, 2))
    assert rescaled_names(model, torch.randn(2, 3)) == ["0"] * passes


def test_grouped_and_transposed_convolutions_and_flattening():
    layers = nn.Conv1d(2, 4, 1), nn.Conv1d(4, 6, 2, groups=2), nn.ConvTranspose1d(6, 9, 2, groups=3)
    model = nn.Sequential(*layers, nn.AvgPool1d(2), nn.Flatten(), nn.Linear(18, 2))
    assert rescaled_names(model, torch.randn(1, 2, 4)) == ["0", "1", "2"]


@pytest.mark.parametrize(
    "kind", ["shared", "aliased", "overlapping", "in a bias", "repeated", "masked", "parametrized"]
)
def test_a_weight_that_is_not_plain_keeps_the_neurons_on_both_sides(kind):
    layers = [nn.Linear(4, 4) for _ in range(5)]
    if kind == "shared":
        layers[4].weight = layers[3].weight
    elif kind == "aliased":
        layers[4].weight.data = layers[3].weight.data.T
    elif kind == "overlapping":
        memory = torch.randn(5, 4)
        layers[3].weight.data, layers[4].weight.data = memory[:4], memory[1:]
    elif kind == "in a bias":
        layers[4].bias.data = layers[3].weight.data[2]
    elif kind == "repeated":
        layers[3].weight.data = torch.randn(4).expand(4, 4)
    elif kind == "masked":
        prune.l1_unstructured(layers[3], "weight", 0.5)
    else:
        parametrizations.weight_norm(layers[3])
    assert rescaled_names(nn.Sequential(*layers), torch.randn(2, 4)) == ["0", "1"]


def test_a_view_of_a_weight_that_the_model_does_not_hold_counts_as_sharing_it():
    net = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))
    row = net[0].weight.detach()[2]
    assert rescaled_names(Function(lambda x, net: net(x) + row * x, net), torch.randn(2, 4)) == ["parts.0.1"]


def test_weights_that_lie_side_by_side_in_one_vector_are_plain():
    net = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(net.parameters()), net.parameters())
    assert rescaled_names(net, torch.randn(2, 4)) == ["0", "1"]


@pytest.mark.parametrize(
    ("discrete", "rescaled"),
    [
        (lambda hidden, logits, head: logits.argmax(1), ["parts.0", "parts.1"]),
        (lambda hidden, logits, head: hidden > 0.1, ["parts.1"]),
        (lambda hidden, logits, head: hidden.chunk(2, 1)[1].argmax(1), ["parts.1"]),
        (lambda hidden, logits, head: head(hidden.clone()).max(1).indices, ["parts.1"]),
    ],
)
def test_integer_and_boolean_outputs_stay_the_same(discrete, rescaled):
    def forward(x, first, second, last, head):
        hidden = first(x).relu()
        logits = last(nn.functional.max_pool1d(second(hidden)[..., None], 1, return_indices=True)[0][..., 0])
        return logits, discrete(hidden, logits, head)

    assert rescaled_names(Function(forward, *(nn.Linear(4, 4) for _ in range(4))), torch.randn(2, 4)) == rescaled


def test_refusals_leave_the_model_as_it_was():
    model, x = ResidualNet(8), torch.zeros(1, 1, 8, 8)
    state = copy.deepcopy(model.state_dict())
    with pytest.raises(ConfigurationError, match=r"range of torch\.float32"):
        rescale_neurons_(model, x, decades=100, layers=["hidden"])
    with pytest.raises(ConfigurationError, match=r"`layers` must name some of .*'norm'.*got \['head'\]"):
        rescale_neurons_(model, x, layers=["head"])
    with pytest.raises(UnsupportedModelError):
        rescale_neurons_(Function(lambda x, net: net(x) if net(x).sum() > 0 else -net(x), model), x)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
