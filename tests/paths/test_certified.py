import math

import pytest
import torch
import torchvision
from torch import nn

from lightning_bounds import (
    PathGraph,
    certified_accuracy,
    certified_radii,
    generalization_bounds,
    log10_path_norm,
    projected_gradient_attack,
)
from lightning_bounds.paths.generalization import Architecture
from tests.helpers.models import Function, with_ones
from tests.oracles import paths as oracle
from tests.oracles.random_graphs import random_network, randomised


def predictions(model, points):
    return model(points).argmax(1)


@pytest.mark.parametrize("seed", range(25))
def test_radii_follow_the_formula_and_no_attack_breaks_them(seed):
    model, x = random_network(seed)
    points = torch.randn(20, *x.shape[1:], dtype=x.dtype)
    labels, rows = predictions(model, points), model.stages[-1].function.weight
    before_last = torch.tensor(
        [oracle.sensitivity(neuron) for neuron in oracle.neuron_graph(model, x)[-2]], dtype=x.dtype
    )
    expected = model(points).diff().abs().flatten() / ((rows[0] - rows[1]).abs() @ before_last)
    radii = certified_radii(model, points, labels)
    torch.testing.assert_close(radii, expected, rtol=1e-6, atol=0)
    assert projected_gradient_attack(model, points, labels, radii.clamp(max=1e6), steps=20).is_robust.all()
    assert certified_radii(model, points, 1 - labels).tolist() == [0] * 20


def test_a_linear_classifiers_radius_is_exact(device):
    model, points = nn.Linear(5, 4).to(device), torch.randn(300, 5, device=device)
    labels = predictions(model, points)
    radii = certified_radii(nn.Sequential(model, nn.LogSoftmax(1)), points, labels)
    assert projected_gradient_attack(model, points, labels, radii, restarts=3).is_robust.all()
    corners = torch.cartesian_prod(*[torch.tensor([-1.0, 1.0], device=device)] * 5)
    beyond = points[:, None] + (1.001 * radii + 1e-5).float()[:, None, None] * corners
    assert (model(beyond).argmax(2) != labels[:, None]).any(1).all()


def test_without_a_final_linear_layer_the_two_sensitivities_add_up():
    model = Function(lambda x: x * torch.tensor([1.0, 3.0, 10.0]))
    assert certified_radii(model, torch.tensor([[8.0, 0.0, -0.3]]), torch.tensor([0])).item() == pytest.approx(
        1, rel=1e-4
    )


def test_on_a_box_a_radius_ends_at_its_wall():
    model = nn.Sequential(Function(lambda x: x * x.sigmoid()), randomised(nn.Linear(2, 2)))
    model[1].bias.data = torch.tensor([1000.0, 0.0])
    points = torch.tensor([[0.5, -1.5], [0.0, 3.0]])
    assert certified_radii(model, points, torch.zeros(2), input_bound=2).tolist() == [0.5, 0.0]


def test_certified_accuracy_per_class_over_batches():
    model, points = nn.Linear(3, 4), torch.randn(600, 3)
    labels = predictions(model, points).clamp(max=2)
    is_certified = (certified_radii(model, points, labels) > 0.2).double()
    result = certified_accuracy(model, zip(points.split(257), labels.split(257), strict=True), 0.2)
    assert (result.overall, result.clean) == pytest.approx(
        (is_certified.mean().item(), (predictions(model, points) == labels).double().mean().item())
    )
    torch.testing.assert_close(
        result.per_class, torch.stack([is_certified[labels == c].mean() for c in range(4)]), equal_nan=True
    )
    for data, message in (([], "no batch"), (points, "must yield"), ([(points, labels[:5])], "5 targets for 600")):
        with pytest.raises(ValueError, match=message):
            certified_accuracy(model, data, 0.2)


@pytest.mark.parametrize(("depth", "expected"), [(18, 0.088093), (34, 0.114522), (50, 0.135905)])
def test_the_reference_table_of_resnets(depth, expected):
    architecture = Architecture.of(
        PathGraph(torchvision.models.get_model(f"resnet{depth}"), torch.zeros(1, 3, 224, 224)).current()
    )
    assert architecture == Architecture(depth, 1, 9, 150_528, 1000)
    assert architecture.prefactor(1_268_355, 2.64) == pytest.approx(expected, abs=1e-6)


def test_generalization_bounds_by_hand():
    model = nn.Linear(1, 2, bias=False)
    model.weight.data = torch.tensor([[-0.003], [0.004]])
    x = torch.cat([torch.full((2000,), -1.0), torch.full((38_000,), 2.0)])[:, None]
    result = generalization_bounds(model, [(x, torch.ones(40_000))], margin=0.01)
    factor = 4 * 2 * math.sqrt(math.log(3) + math.log(3 * 2 * 2)) / 200
    assert 10**result.log10_loss_gap == pytest.approx(factor * math.sqrt(2) * 0.007)
    assert 10**result.log10_top1_error == pytest.approx(0.05 + 2 * factor * 0.007 / 0.01)
    assert "vacuous" not in str(result)
    assert 10 ** generalization_bounds(model, [(x[::40], torch.ones(1000))]).log10_l2_over_margin == pytest.approx(
        0.005 / 0.014
    )
    wrong = generalization_bounds(with_ones(nn.Linear(1, 2)), [(x[:5], torch.ones(5))])
    assert wrong.log10_top1_error is None
    assert "vacuous" in str(wrong)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize(("q", "r"), [(1, 2), (2, 1), (1, math.inf)])
def test_mixed_norms(seed, q, r):
    model, x = random_network(seed)
    each = torch.tensor([oracle.norm_of([output], q) for output in oracle.neuron_graph(model, x)[-1]], dtype=x.dtype)
    assert 10 ** log10_path_norm(model, x, q=q, r=r) == pytest.approx(each.norm(r).item())


def test_a_softmax_over_part_of_the_classes_is_refused():
    with pytest.raises(ValueError, match="one vector per example"):
        certified_radii(Function(lambda x: x.view(-1, 2, 2).softmax(-1).flatten(1)), torch.ones(1, 4), [0])
