import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

from lightning_bounds import log10_path_norm, path_magnitude_scores, path_norm_penalty, rescale_neurons_
from lightning_bounds.graph.capture import Network
from lightning_bounds.paths.scores import masks_for
from tests.helpers.models import Function, ResidualNet
from tests.oracles import paths as oracle
from tests.oracles.random_graphs import random_network, randomised


@pytest.mark.parametrize(("seed", "q"), [*((seed, 1) for seed in range(12)), *((seed, 2) for seed in range(4))])
def test_a_score_is_the_share_of_the_enumerated_paths_that_removing_the_weight_takes(seed, q):
    model, x = random_network(seed, depth=5)
    whole, scores = oracle.path_norm(model, x, q), path_magnitude_scores(model, x, q=q)
    layers = {name for name, m in model.named_modules() if isinstance(m, nn.Linear | nn.modules.conv._ConvNd)}
    assert scores.keys() == {f"{name}.weight" for name in layers}
    for name, score in scores.items():
        for position in torch.randperm(score.numel())[:2]:
            other = copy.deepcopy(model)
            other.get_parameter(name).data.view(-1)[position] = 0
            share = 1 - (oracle.path_norm(other, x, q) / whole) ** q
            assert score.view(-1)[position].item() == pytest.approx(share, abs=1e-9)


@pytest.mark.parametrize("seed", range(12))
def test_removing_weights_moves_the_output_by_at_most_their_scores(seed):
    model, x = random_network(seed)
    scores, other = path_magnitude_scores(model, x), copy.deepcopy(model)
    masks = masks_for(scores, 0.4)
    for name, mask in masks.items():
        other.get_parameter(name).data.mul_(mask)
    bound = 3 * 10 ** log10_path_norm(model, x) * sum(scores[name][~mask].sum() for name, mask in masks.items())
    points = 3 * torch.randn(100, *x.shape[1:], dtype=x.dtype).sign()
    assert (model(points) - other(points)).abs().sum(1).max() <= bound + 1e-12


@pytest.mark.parametrize(("dtype", "decades"), [(torch.float32, 12), (torch.float64, 12), (torch.float64, 200)])
@pytest.mark.parametrize("options", [{"q": 1}, {"q": 2}, {"q": 2, "calibrated": True}], ids=str)
def test_rescaling_changes_no_score_and_no_mask(dtype, decades, options, device):
    model, x = randomised(ResidualNet(64)).eval().to(device, dtype), torch.zeros(1, 1, 8, 8).to(device, dtype)
    before = path_magnitude_scores(model, x, **options)
    rescale_neurons_(model, x, decades=decades, layers=["norm", "hidden"])
    after = path_magnitude_scores(model, x, **options)
    torch.testing.assert_close(after, before, rtol=1e-4, atol=0, check_dtype=False)
    if dtype == torch.float64:
        torch.testing.assert_close(masks_for(after, 0.6), masks_for(before, 0.6))


def test_effective_weights_are_scored_and_the_model_gets_no_gradient():
    plain, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.PReLU(), nn.Linear(4, 2)), torch.zeros(1, 4)
    model = copy.deepcopy(plain)
    prune.l1_unstructured(model[0], "weight", 0.5), parametrizations.weight_norm(model[3])
    plain[0].weight.data.mul_(model[0].weight_mask)
    with torch.no_grad():
        scores = path_magnitude_scores(model.requires_grad_(False), x)
    torch.testing.assert_close(scores, path_magnitude_scores(plain, x))
    assert list(scores) == ["0.weight", "3.weight"]
    assert all(parameter.grad is None for parameter in plain.parameters())


def test_reused_transposed_and_computed_weights():
    layer = nn.Linear(2, 2, bias=False)
    nn.init.ones_(layer.weight)
    for function in (lambda x, a: a(a(x)), lambda x, a: (x @ a.weight.T) @ a.weight):
        assert (
            path_magnitude_scores(Function(function, layer), torch.ones(1, 2))["parts.0.weight"].tolist()
            == [[0.5] * 2] * 2
        )
    centred = Function(lambda x, a: nn.functional.linear(x, a.weight - 2 * a.weight.mean()), layer)
    assert path_magnitude_scores(centred, torch.ones(1, 2)) == {}


@pytest.mark.parametrize("decades", [0, 200])
def test_the_penalty_has_the_gradient_of_the_path_norm(decades):
    model, x = randomised(ResidualNet(3)).double(), torch.zeros(5, 1, 8, 8).double()
    model.first.weight.data[0] = 0
    if decades:
        rescale_neurons_(model, x, decades=decades, layers=["norm", "hidden"])
    penalty = path_norm_penalty(model, x)
    assert penalty.expm1().log10().item() == pytest.approx(log10_path_norm(model, x))
    penalty.backward()
    for parameter in model.parameters():
        values = []
        for factor in (1 + 1e-6, (1 - 1e-6) / (1 + 1e-6), 1 / (1 - 1e-6)):
            parameter.data.view(-1)[-1] *= factor
            values.append(path_norm_penalty(model, x).item())
        assert (parameter.grad * parameter).view(-1)[-1].item() == pytest.approx(
            (values[0] - values[1]) / 2e-6, abs=1e-6
        )
        assert parameter.grad.isfinite().all()


def test_the_penalty_captures_once_per_shape_and_stays_out_of_copies(monkeypatch):
    captures, capture = [], Network.capture
    monkeypatch.setattr(Network, "capture", lambda *args: (captures.append(1), capture(*args))[1])
    model = nn.Sequential(nn.Conv1d(1, 2, 1), nn.BatchNorm1d(2), nn.Dropout(), nn.LogSoftmax(1))
    for batch, length in ((8, 3), (8, 3), (2, 3), (8, 5)):
        x = torch.randn(batch, 1, length)
        (model(x).sum() + path_norm_penalty(model, x)).backward()
    assert len(captures) == 2
    assert b"lightning_bounds" not in pickle.dumps(model)
    twin = copy.deepcopy(model)
    twin[0].weight.data.mul_(100)
    assert path_norm_penalty(twin, x) > path_norm_penalty(model, x)


def without_gradients(x, first, second):
    with torch.no_grad():
        hidden = first(x).relu()
    return second(hidden)


CUT_GRADIENTS = {
    "detach": lambda x, a, b: b(a(x).relu().detach()),
    "detach in place": lambda x, a, b: b(a(x).relu().detach_()),
    "data": lambda x, a, b: b(a(x).relu().data),
    "detached output": lambda x, a, b: b(a(x).relu()).detach(),
    "no_grad": without_gradients,
    "detached weight": lambda x, a, b: b((x @ a.weight.detach().T + a.bias.detach()).relu()),
    "weight's data": lambda x, a, b: b(nn.functional.linear(x, a.weight.data, a.bias.data).relu()),
}


@pytest.mark.parametrize("name", CUT_GRADIENTS)
def test_scores_and_the_penalty_follow_paths_where_the_model_cuts_its_gradient(name):
    layers, x = [nn.Linear(4, 8), nn.Linear(8, 3)], torch.zeros(1, 4)
    results = []
    for model in (Function(CUT_GRADIENTS[name], *layers), Function(lambda x, a, b: b(a(x).relu()), *layers)):
        gradients = torch.autograd.grad(path_norm_penalty(model, x), list(model.parameters()))
        results.append((path_magnitude_scores(model, x), gradients))
    torch.testing.assert_close(*results)
    assert results[0][0]["parts.0.weight"].min() > 0


def test_the_penalty_keeps_a_straight_through_gradient():
    layer = nn.Linear(2, 1, bias=False)
    layer.weight.data = torch.tensor([[1.2, -1.9]])
    model = Function(lambda x, a: x @ (a.weight + (a.weight.round() - a.weight).detach()).T, layer)
    path_norm_penalty(model, torch.zeros(1, 2)).backward()
    torch.testing.assert_close(layer.weight.grad, torch.tensor([[1.0, -1.0]]) / (1 + 3))


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("q", [1, 2])
def test_scores_computed_in_blocks_are_the_same(seed, q, monkeypatch):
    shared = nn.Linear(6, 6)
    tied = nn.Sequential(shared, nn.ReLU(), shared, nn.Linear(6, 5)), torch.zeros(1, 6)
    model, x = random_network(seed) if seed else tied
    expected = path_magnitude_scores(model, x, q=q)
    monkeypatch.setattr("lightning_bounds.paths.domains.base._BLOCK_ENTRIES", 8)
    monkeypatch.setattr("lightning_bounds.paths.scores._LARGE_WEIGHT", 8)
    torch.testing.assert_close(path_magnitude_scores(model, x, q=q), expected)
