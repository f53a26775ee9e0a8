import copy
import math

import pytest
import torch
import torchvision
from torch import nn
from torch.nn.utils import parametrizations, prune

from lightning_bounds import PathGraph, log10_lipschitz_bound, log10_measured_slope, log10_path_norm, rescale_neurons_
from lightning_bounds.paths.domains import base
from lightning_bounds.paths.domains.norm import PathSums
from lightning_bounds.paths.numbers.logarithms import LogNumbers
from lightning_bounds.paths.shortening import shortened
from tests.helpers.models import Function, ResidualNet, with_ones
from tests.oracles import paths as oracle
from tests.oracles.random_graphs import random_network, randomised


@pytest.mark.parametrize("seed", range(120))
def test_norms_and_bound_equal_the_enumerated_paths(seed):
    model, x = random_network(seed)
    graph = PathGraph(model, x)
    for q in (1, 2, 3.5):
        assert 10 ** graph.log10_norm(q) == pytest.approx(oracle.path_norm(model, x, q), rel=1e-9)
    assert 10 ** graph.log10_lipschitz_bound() == pytest.approx(oracle.lipschitz_bound(model, x), rel=1e-9)


@pytest.mark.parametrize("seed", range(30))
def test_float32_and_logarithms_give_the_same_sums(seed):
    model, x = random_network(seed)
    paths, expected = PathGraph(model, x).current(), oracle.path_norm(model, x, 2) ** 2
    with paths.computing():
        assert paths.log_output_sums(2, dtype=torch.float32).exp().sum().item() == pytest.approx(expected, rel=1e-5)
        logs = paths.program.run(PathSums(LogNumbers(x.device, 2)))[0]
    assert logs.exp().sum().item() == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("seed", range(80))
def test_skipping_equal_rows_changes_neither_the_sums_nor_their_gradients(seed):
    model, x = random_network(seed, scale=6)
    paths, results = PathGraph(model, x).current(), []
    for program in (paths.program, shortened(paths.program)):
        sums = program.run(PathSums(LogNumbers(x.device)))[0]
        results.append((sums, torch.autograd.grad(sums.sum(), list(model.parameters()), materialize_grads=True)))
    torch.testing.assert_close(*results)


def test_deep_convolutional_networks_with_concatenation_and_skips():
    model, x = torchvision.models.DenseNet(2, (14, 3), 4, 1).eval(), torch.zeros(1, 3, 140, 100)
    for parameter in model.parameters():
        parameter.data.normal_(0, 5)
    paths = PathGraph(model, x).current()
    with paths.computing():
        expected = paths.program.run(PathSums(LogNumbers(x.device)))[0].flatten()
        torch.testing.assert_close(paths.log_output_sums(1, dtype=torch.float32), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("seed", range(200, 260))
def test_no_slope_exceeds_the_bound_and_the_bound_is_within_the_norm(seed):
    model, x = random_network(seed)
    points = torch.randn(32, *x.shape[1:], dtype=x.dtype)
    moved = points + 0.1 * torch.randn_like(points).sign()
    secant = (model(points) - model(moved)).abs().sum(1).max().item() / 0.1
    bound = log10_lipschitz_bound(model, x)
    assert secant <= 10**bound
    assert log10_measured_slope(model, points) <= bound <= log10_path_norm(model, x) + 1e-9


def no_bias(inputs):
    return nn.Linear(inputs, 1, bias=False)


@pytest.mark.parametrize(
    ("model", "shape", "q", "expected"),
    [
        (nn.Sequential(no_bias(10), nn.ReLU6(), no_bias(1)), (10,), 1, 10),
        (Function(lambda x, a, b: a(x) - b(x), no_bias(3), no_bias(3)), (3,), 1, 6),
        (Function(lambda x, a: a((x - 1) / 0.5), no_bias(3)), (3,), 1, 12),
        (nn.Sequential(nn.Conv2d(1, 1, 1, bias=False), nn.MaxPool2d(2, ceil_mode=True)), (1, 3, 3), 1, 9),
        (nn.Sequential(nn.Conv2d(1, 1, 1, bias=False), nn.AdaptiveAvgPool2d(3)), (1, 5, 5), 2, 4 / 3),
        (Function(lambda x, a: a(a(x)), nn.Linear(2, 2)), (2,), 1, 2 * (2 * 3 + 1)),
        (Function(lambda x, a: torch.add(x, a(x), alpha=-3), nn.Linear(2, 2, bias=False)), (2,), 1, 2 + 3 * 4),
        (Function(lambda x, a: a(x).squeeze().sum(-1), nn.Linear(3, 2, bias=False)), (3,), 1, 6),
        (Function(lambda x, a: a(x.squeeze().flatten(1)), no_bias(4)), (1, 4), 1, 4),
        (nn.AvgPool2d(2, divisor_override=8), (1, 2, 2), 2, math.sqrt(4 / 64)),
        (Function(lambda x: x.masked_fill(torch.tensor([True, False]), -3.0)), (2,), 1, 4),
        (Function(lambda x: x.clamp(min=torch.tensor([2.0, -5.0]))), (2,), 1, 9),
        (Function(lambda x: torch.einsum("bi,ij->bj", x, torch.full((3, 2), -2.0))), (3,), 1, 12),
        (Function(lambda x: (x.max(1).values, x.cumsum(1))), (3,), 1, 3 + 6),
    ],
)
def test_hand_computed_norms(model, shape, q, expected):
    assert 10 ** log10_path_norm(with_ones(model), torch.zeros(3, *shape), q=q) == pytest.approx(expected)


def test_prelu_scales_each_channel_by_its_slope_if_that_is_steeper_than_one():
    model = nn.PReLU(3)
    model.weight.data = torch.tensor([0.2, -3.0, 2.0])
    assert 10 ** log10_path_norm(model, torch.zeros(1, 3, 2), q=2) == pytest.approx(math.sqrt(2 * (1 + 9 + 4)))
    assert 10 ** log10_lipschitz_bound(model, torch.zeros(1, 3, 2)) == pytest.approx(2 * (1 + 3 + 2))


@pytest.mark.parametrize("dims", [1, 2, 3])
@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
def test_padding_modes_of_convolutions(dims, mode):
    layer = getattr(nn, f"Conv{dims}d")(2, 2, 3, padding=2, padding_mode=mode).double()
    ones = torch.ones(1, 2, *[3] * dims, dtype=torch.float64)
    squared = {name: weight**2 for name, weight in layer.named_parameters()}
    expected = torch.func.functional_call(layer, squared, ones).sum().sqrt().item()
    assert 10 ** log10_path_norm(layer, ones, q=2) == pytest.approx(expected)


def scale_a_slice(x):
    y = x.clone()
    y[:, :2] *= 3
    return y


def write_after_taking_a_view(x):
    y = x + 0
    view = y.view(-1, 2, 2)
    y.mul_(5)
    return view


def write_through_a_view_and_ignore_the_result(x):
    y = x * 1
    y.t()[0].add_(x[:, 1], alpha=10)
    return y


def fill_an_empty_tensor(x):
    y = x.new_empty(len(x), 6)
    y[:, :4] = x
    y[:, 4:].fill_(-2)
    return y


def write_to_data(x):
    y = x * 1
    y.data.mul_(7)
    return y


def write_to_out(x):
    y = torch.empty_like(x)
    torch.add(x, x, out=y)
    return y


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (scale_a_slice, 8),
        (write_after_taking_a_view, 20),
        (write_through_a_view_and_ignore_the_result, 14),
        (fill_an_empty_tensor, 8),
        (write_to_data, 28),
        (write_to_out, 8),
        (lambda x: x.mul_(2).relu_().unsqueeze_(1), 8),
    ],
)
def test_in_place_operations(function, expected):
    x = torch.ones(2, 4)
    assert 10 ** log10_path_norm(Function(function), x) == pytest.approx(expected)
    assert torch.equal(x, torch.ones(2, 4))


@pytest.mark.parametrize("width", [8, 96])
@pytest.mark.parametrize("seed", range(3))
def test_rescaling_neurons_changes_nothing(seed, width, device):
    torch.manual_seed(seed)
    model, x = randomised(ResidualNet(width)).eval().to(device), torch.zeros(1, 1, 8, 8, device=device)
    graph = PathGraph(model, x)

    def values():
        return [*(graph.log10_norm(q) for q in (1, 2, 4, 16)), graph.log10_lipschitz_bound()]

    before = values()
    rescale_neurons_(model, x, decades=12, seed=seed)
    assert values() == pytest.approx(before, abs=1e-5)


@pytest.mark.parametrize("gain", [1e3, 1e-3])
def test_no_overflow_or_underflow_at_depth(gain):
    layer = nn.Linear(300, 300, bias=False)
    nn.init.constant_(layer.weight, gain / 300)
    graph = PathGraph(nn.Sequential(*[layer] * 400), torch.zeros(1, 300))
    expected = 400 * math.log10(gain) + math.log10(300)
    assert [graph.log10_norm(), graph.log10_lipschitz_bound()] == pytest.approx([expected] * 2, abs=1e-3)


@pytest.mark.parametrize("repeats", [1, 3, 30])
def test_a_tiny_channel_is_not_lost_beside_a_large_one(repeats):
    shrink, grow, last = (nn.Linear(300, width, bias=False) for width in (300, 300, 1))
    shrink.weight.data = torch.diag(torch.tensor([1e-25] + [1.0] * 299))
    grow.weight.data = torch.diag(torch.tensor([1e30] + [1.0] * 299))
    nn.init.ones_(last.weight)
    model = nn.Sequential(*[shrink] * repeats, *[grow] * repeats, last)
    expected = math.log10(10 ** (5 * repeats) + 299)
    assert log10_path_norm(model, torch.zeros(1, 300)) == pytest.approx(expected, abs=1e-4)


def test_large_weights_are_applied_in_blocks_with_the_same_result(monkeypatch):
    model, x = ResidualNet(8).eval(), torch.zeros(1, 1, 8, 8)
    expected = log10_path_norm(model, x), log10_lipschitz_bound(model, x)
    monkeypatch.setattr(base, "_BLOCK_ENTRIES", 20)
    assert (log10_path_norm(model, x), log10_lipschitz_bound(model, x)) == pytest.approx(expected)


def test_a_dead_network_has_norm_zero():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 1, bias=False))
    nn.init.zeros_(model[1].weight)
    assert log10_path_norm(model, torch.zeros(1, 3)) == log10_lipschitz_bound(model, torch.zeros(1, 3)) == -math.inf


@pytest.mark.parametrize(
    "reparametrize",
    [
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        parametrizations.orthogonal,
        nn.utils.spectral_norm,
    ],
)
def test_a_graph_follows_masks_and_parametrizations_that_come_later(reparametrize):
    layer, x = nn.Linear(4, 4, bias=False), torch.zeros(1, 4)
    graph = PathGraph(layer, x)
    reparametrize(layer)
    with torch.no_grad():
        next(layer.parameters()).mul_(3)
    state = copy.deepcopy(layer.state_dict())
    norm = 10 ** graph.log10_norm()
    torch.testing.assert_close(layer.state_dict(), state, rtol=0, atol=0)
    assert norm == pytest.approx(layer.eval()(torch.eye(4)).abs().sum().item(), rel=1e-5)


def test_a_graph_follows_weights_modules_settings_and_types():
    model = with_ones(nn.Sequential(no_bias(2), nn.LeakyReLU(2.0)))
    graph = PathGraph(model, torch.zeros(1, 2))
    changes = [
        (lambda: None, 4),
        (lambda: model[0].weight.data.mul_(3), 12),
        (lambda: setattr(model[1], "negative_slope", 5.0), 30),
        (lambda: model.append(with_ones(nn.Linear(1, 2))), 62),
        (lambda: model.double(), 62),
        (lambda: model[0].register_forward_hook(lambda module, args, output: 2 * output), 122),
    ]
    for change, expected in changes:
        change()
        assert 10 ** graph.log10_norm() == pytest.approx(expected)


@pytest.mark.parametrize(
    "read", [lambda w: w.item(), lambda w: w.tolist()[0][0], lambda w: float(w.detach().numpy()[0, 0])]
)
def test_a_graph_follows_a_weight_that_is_read_as_a_number(read):
    model = with_ones(Function(lambda x, gain: x * read(gain.weight), no_bias(1)))
    graph = PathGraph(model, torch.zeros(1, 2))
    model.parts[0].weight.data.fill_(50)
    assert graph.log10_norm() == pytest.approx(2)


def test_several_inputs_by_position_or_name():
    class Two(nn.Module):
        def forward(self, image, extra):
            return 2 * image.sum(1) + 5 * extra.sum(1)

    image, extra = torch.randn(4, 3), torch.randn(4, 2)
    assert 10 ** log10_path_norm(Two(), (image, extra)) == pytest.approx(16)
    assert 10 ** log10_lipschitz_bound(Two(), {"image": image, "extra": extra}) == pytest.approx(6)


def test_token_models_start_after_the_embedding_and_bytes_after_the_cast():
    model = nn.Sequential(nn.Embedding(7, 3), nn.Flatten(), with_ones(no_bias(6)))
    assert 10 ** log10_lipschitz_bound(model, torch.tensor([[1, 2]])) == pytest.approx(6)
    pixels = torch.zeros(1, 510, dtype=torch.uint8)
    assert 10 ** log10_lipschitz_bound(Function(lambda x: x.float() / 255), pixels) == pytest.approx(2)


@pytest.mark.parametrize("ending", [nn.Softmax(1), nn.LogSoftmax(1), nn.Sigmoid()])
def test_to_logits_drops_the_final_activation(ending):
    model = nn.Sequential(with_ones(nn.Linear(5, 2, bias=False)), ending)
    assert PathGraph(model, torch.zeros(1, 5), to_logits=True).log10_norm() == pytest.approx(1)


def test_autocast_and_inference_mode_do_not_reach_the_result(device):
    model, x = ResidualNet(96).to(device), torch.zeros(1, 1, 8, 8, device=device)
    expected = log10_path_norm(model, x)
    with torch.autocast(device.type, torch.bfloat16), torch.inference_mode():
        assert log10_path_norm(model, x.clone()) == expected


@pytest.mark.slow
def test_reference_values_of_pretrained_resnet18():
    import timm

    graph = PathGraph(timm.create_model("resnet18.a1_in1k", pretrained=True), torch.zeros(1, 3, 224, 224))
    assert [graph.log10_norm(q) for q in (1, 2, 4)] == pytest.approx([32.856597, 6.489209, 1.301811], abs=2e-6)


def test_a_bias_and_batch_norms_shift_start_separate_paths():
    model, x = with_ones(nn.Sequential(nn.Linear(1, 1), nn.BatchNorm1d(1, eps=0.75))).eval(), torch.zeros(1, 1)
    model[1].running_var.fill_(0.25), model[1].running_mean.fill_(2)
    fused = nn.utils.fuse_linear_bn_eval(*model)
    assert [10 ** log10_path_norm(net, x) for net in (model, fused)] == pytest.approx([3, 1])
    assert PathGraph(model, x).log10_lipschitz_bound() == pytest.approx(PathGraph(fused, x).log10_lipschitz_bound())
