import copy
import math

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from lightning_bounds import (
    CannotMeasureError,
    log10_lipschitz_bound,
    log10_path_metric_bound,
    log10_path_norm,
    log10_quantization_bound,
    log10_sharpness_bound,
    path_magnitude_scores,
    rescale_neurons_,
)
from tests.helpers.models import Function, ResidualNet, with_ones
from tests.oracles import paths as oracle
from tests.oracles.random_graphs import random_network, randomised


@torch.no_grad()
def changed(model, change, kinds=nn.Module):
    twin = copy.deepcopy(model)
    for module in twin.modules():
        for parameter in module.parameters(recurse=False) if isinstance(module, kinds) else ():
            parameter.copy_(change(parameter))
    return twin


@torch.no_grad()
def largest_change(model, other, x, size):
    points = size * torch.randn(200, *x.shape[1:], dtype=x.dtype).clamp(-1, 1)
    return (model(points) - other(points)).abs().sum(1).max().item()


@pytest.mark.parametrize("seed", range(50))
def test_equals_the_enumerated_paths_and_no_change_exceeds_it(seed):
    model, x = random_network(seed)
    other = changed(model, lambda weight: weight + 0.7 * torch.randn_like(weight))
    bound = 10 ** log10_path_metric_bound(model, other, x)
    assert bound == pytest.approx(oracle.distance_bound(model, other, x), rel=1e-8)
    for size in (0.1, 1.0, 20.0):
        assert largest_change(model, other, x, size) <= max(size, 1) * bound


@pytest.mark.parametrize("seed", range(20))
def test_for_pruning_it_is_the_distance_between_the_paths(seed):
    model, x = random_network(seed, homogeneous=True)
    other = changed(
        model, lambda weight: weight * (torch.rand_like(weight) < 0.7), (nn.Linear, nn.modules.conv._ConvNd)
    )
    assert 10 ** log10_path_metric_bound(model, other, x) == pytest.approx(
        oracle.path_distance(model, other, x), rel=1e-8
    )


def chain(first, activation, second):
    model = nn.Sequential(nn.Linear(1, 1, bias=False), activation, nn.Linear(1, 1, bias=False))
    model[0].weight.data.fill_(first), model[2].weight.data.fill_(second)
    return model


@pytest.mark.parametrize(("activation", "weights", "expected"), [(nn.ReLU(), (-1, -1), 2), (nn.Tanh(), (10, 0.1), 1.8)])
def test_two_networks_with_the_same_paths_and_different_outputs(activation, weights, expected):
    model, other, x = chain(1, activation, 1), chain(weights[0], activation, weights[1]), torch.ones(1, 1)
    assert 10 ** log10_path_metric_bound(model, other, x) == pytest.approx(expected)
    assert 0.5 < largest_change(model, other, x, 1) <= expected


@pytest.mark.parametrize(("slopes", "expected"), [((0.2, 0.5), 0.3), ((0.2, -3.0), 3.2), ((2.0, 3.0), 1.0)])
def test_a_learned_slope(slopes, expected):
    model, other = (chain(1, nn.PReLU(init=slope), 1) for slope in slopes)
    assert 10 ** log10_path_metric_bound(model, other, torch.ones(1, 1)) == pytest.approx(expected)
    assert largest_change(model, other, torch.ones(1, 1), 1) == pytest.approx(expected)


@pytest.mark.parametrize(("dtype", "step"), [(torch.float32, 2**-23), (torch.float64, 1e-7), (torch.float64, 2**-50)])
def test_nearby_weights_do_not_cancel(dtype, step):
    model = with_ones(nn.Sequential(*(nn.Linear(200, 200, bias=False, dtype=dtype) for _ in range(5))))
    other = changed(model, lambda weight: weight * (1 + step))
    expected = 200**6 * math.expm1(5 * math.log1p(step))
    assert 10 ** log10_path_metric_bound(model, other, torch.ones(1, 200, dtype=dtype)) == pytest.approx(
        expected, rel=1e-7
    )


def test_equal_weights_rescaling_and_torchs_pruning(device):
    model, x = randomised(ResidualNet(6)).eval().double().to(device), torch.zeros(1, 1, 8, 8).double().to(device)
    assert log10_path_metric_bound(model, copy.deepcopy(model), x) == -math.inf
    pruned = copy.deepcopy(model)
    prune.l1_unstructured(pruned.first, "weight", 0.5)
    lost = 10 ** log10_path_norm(model, x) - 10 ** log10_path_norm(pruned, x)
    assert 10 ** log10_path_metric_bound(model, pruned, x) == pytest.approx(lost)
    other = changed(model, lambda weight: weight + torch.randn_like(weight))
    before = log10_path_metric_bound(model, other, x)
    for network in (model, other):
        rescale_neurons_(network, x, decades=12)
    assert log10_path_metric_bound(model, other, x) == pytest.approx(before, abs=1e-9)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (nn.Linear(2, 2), nn.Linear(2, 3)),
        (nn.LeakyReLU(0.1), nn.LeakyReLU(0.2)),
        (nn.ReLU(), nn.Tanh()),
        (Function(lambda x: x - torch.ones(2)), Function(lambda x: torch.ones(2) - x)),
        (Function(lambda x: x.chunk(2, 1)[0]), Function(lambda x: x.chunk(2, 1)[1])),
        (Function(lambda x: x[:, [0, 1]]), Function(lambda x: x[:, [1, 0]])),
    ],
)
def test_different_architectures_are_refused(first, second):
    with pytest.raises(ValueError, match="differ"):
        log10_path_metric_bound(first, second, torch.ones(1, 2))


def test_different_embeddings_are_refused():
    with pytest.raises(CannotMeasureError, match="embeddings differ"):
        log10_path_metric_bound(nn.Embedding(3, 2), nn.Embedding(3, 2), torch.ones(1, 2, dtype=torch.long))


@pytest.mark.parametrize("seed", range(15))
def test_quantization(seed):
    model, x = random_network(seed)
    other = copy.deepcopy(model)
    for layer in (module for module in other.modules() if isinstance(module, nn.Linear | nn.modules.conv._ConvNd)):
        levels = torch.linspace(-1, 1, 7, dtype=x.dtype) * layer.weight.abs().max().item()
        layer.weight.data = levels[(layer.weight[..., None] - levels).abs().argmin(-1)]
    bound = 10 ** log10_quantization_bound(model, x, quantize=3, input_bound=5)
    assert bound == pytest.approx(5 * oracle.distance_bound(model, other, x), rel=1e-7)
    assert largest_change(model, other, x, 5) <= bound


def test_a_quantizer_of_ones_own():
    layer = with_ones(nn.Linear(10, 1))
    assert log10_quantization_bound(layer, torch.ones(1, 10), quantize=torch.zeros_like) == pytest.approx(1)
    with pytest.raises(ValueError, match="dequantize"):
        log10_quantization_bound(layer, torch.ones(1, 10), quantize=torch.Tensor.char)


@pytest.mark.parametrize("seed", range(15))
def test_no_relative_perturbation_changes_the_loss_by_more_than_the_sharpness_bound(seed):
    model, x = random_network(seed)
    bound = 10 ** log10_sharpness_bound(model, x, rho=0.3, input_bound=2)
    points, labels = 2 * torch.randn(50, *x.shape[1:], dtype=x.dtype).sign(), torch.randint(2, (50,))
    for _ in range(10):
        other = changed(
            model, lambda w: w * (1 + 0.3 * torch.randn_like(w).sign()), (nn.Linear, nn.modules.conv._ConvNd)
        )
        losses = [nn.functional.cross_entropy(net(points), labels, reduction="none") for net in (model, other)]
        assert (losses[0] - losses[1]).abs().max() <= bound


def test_the_sharpness_bound_is_reached_by_growing_positive_weights():
    model, x = with_ones(nn.Sequential(nn.Linear(4, 4), nn.AvgPool1d(2), nn.ReLU(), nn.Linear(2, 1))), torch.ones(1, 4)
    reached = (changed(model, lambda weight: 1.1 * weight)(x) - model(x)).item()
    assert 10 ** log10_sharpness_bound(model, x, rho=0.1, loss_lipschitz=3) == pytest.approx(3 * reached, rel=1e-5)


def test_a_layer_on_a_learned_constant_is_neither_quantized_nor_scored():
    model, x = Function(lambda x, a: a(x) - a(-torch.ones(1, 2)), nn.Linear(2, 1)), torch.ones(1, 2)
    assert path_magnitude_scores(model, x) == {}
    with pytest.raises(CannotMeasureError, match="acts on a constant"):
        log10_quantization_bound(model, x)


def test_embeddings_count_as_the_input():
    model = nn.Sequential(nn.Embedding.from_pretrained(torch.full((2, 10), 10.0)), with_ones(nn.Linear(10, 1)))
    tokens = torch.zeros(1, dtype=torch.long)
    assert log10_quantization_bound(model, tokens, quantize=torch.zeros_like) == pytest.approx(2)
    with pytest.raises(CannotMeasureError, match="embedding"):
        log10_sharpness_bound(model, tokens)


def test_a_boolean_mask_as_a_factor():
    model, x = Function(lambda x, a: a(x * torch.tensor([True, False])), with_ones(nn.Linear(2, 1))), torch.ones(1, 2)
    bounds = log10_quantization_bound(model, x, quantize=torch.zeros_like), log10_lipschitz_bound(model, x)
    assert bounds == pytest.approx((0, 0), abs=1e-9)
