"""Bounds on a box: each rule against the formula, and against a search for a steeper slope."""

import math

import pytest
import torch
import torchvision
from torch import nn
from torch.nn import functional

from lightning_bounds import (
    log10_lipschitz_bound,
    log10_measured_slope,
)
from tests.helpers.models import Function, with_ones
from tests.helpers.operators import OPERATIONS, as_model


def steepest_secant(model, box):
    """Gradient ascent on pairs of nearby points, from starts of every scale within the box."""
    x = (box * 10 ** (-2 * torch.rand(64, 1, 1)) * torch.randn(64, 2, 4)).double().clamp(-box, box)
    direction, steepest = torch.randn_like(x), 0.0
    for _ in range(15):
        x.requires_grad_(), direction.requires_grad_()
        here = x.clamp(-box, box)
        there = (here + 1e-2 * box * direction.clamp(-1, 1)).clamp(-box, box)
        slopes = (model(here) - model(there)).abs().flatten(1).sum(1) / (here - there).abs().amax((1, 2)).clamp(
            min=1e-3 * box
        )
        steepest = max(steepest, slopes.max().item())
        ascent = torch.autograd.grad(slopes.sum(), (x, direction), materialize_grads=True)
        x, direction = (x + 0.05 * box * ascent[0].sign()).detach(), (direction + 0.5 * ascent[1].sign()).detach()
    return steepest


@pytest.mark.parametrize("name", OPERATIONS)
def test_no_search_finds_a_slope_above_the_bound(name):
    operation = as_model(OPERATIONS[name])
    # Squaring the result makes the bound depend on the rule's magnitude as well as on its sensitivity.
    for model in (operation, Function(lambda x, part: part(x) * part(x), operation)):
        for box in (0.3, 4.0):
            bound = 10 ** log10_lipschitz_bound(model, torch.zeros(1, 2, 4).double(), input_bound=box)
            assert steepest_secant(model, box) <= bound * (1 + 1e-5 * (name == "arithmetic")) < math.inf


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (Function(lambda x: x * (x + 1)), 4 * (3 * 1 + 1 * 4)),
        (Function(lambda x: x * x.sigmoid()), 4 * (3 / 4 + 1 * 1)),
        (nn.Softmax(2), 4 / 2),
        (nn.LayerNorm(4, eps=0.01), 4 * 2 / 0.1),
        (Function(lambda x, norm: norm(x) * x, with_ones(nn.LayerNorm(4, eps=0.01))), 4 * (math.sqrt(3) + 1 + 20 * 3)),
        (Function(lambda x: functional.normalize(x, dim=2, eps=0.5)), 4 * 2 / 0.5),
        (Function(lambda x: functional.scaled_dot_product_attention(x, x, x)), 4 * (1 + 3 * (4 * 2 * 3 / 2))),
    ],
)
def test_hand_computed_bounds(model, expected):
    assert 10 ** log10_lipschitz_bound(model, torch.zeros(1, 1, 4), input_bound=3) == pytest.approx(expected)


def test_magnitudes_past_float64_keep_a_finite_bound():
    model = nn.Sequential(*[Function(torch.square)] * 20)
    expected = 20 * math.log10(2) + (2**20 - 1)
    assert log10_lipschitz_bound(model, torch.zeros(1, 1), input_bound=10) == pytest.approx(expected)


def test_masks_and_embeddings_count_at_their_own_size_whatever_the_box():
    class Masked(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding.from_pretrained(torch.full((2, 1), 50.0))

        def forward(self, tokens, mask):
            x = self.table(tokens)[..., 0]
            return (x * x * mask).masked_fill(~mask, 0.0)

    inputs = torch.zeros(1, 3, dtype=torch.long), torch.zeros(1, 3, dtype=torch.bool)
    assert 10 ** log10_lipschitz_bound(Masked(), inputs, input_bound=0.1) == pytest.approx(3 * 100)


SMALL_CLASSIFIERS = {
    "swin_v2": lambda models: models.SwinTransformer(
        [4, 4], 8, [2, 1], [2, 2], [3, 3], block=models.swin_transformer.SwinTransformerBlockV2
    ),
    "vit": lambda models: models.VisionTransformer(32, 8, 1, 2, 8, 8, num_classes=3),
    "mobilenet": lambda models: models.mobilenet_v3_small(),
}


@pytest.mark.parametrize("name", SMALL_CLASSIFIERS)
def test_small_torchvision_classifiers(name, device):
    model, x = SMALL_CLASSIFIERS[name](torchvision.models).to(device), torch.rand(2, 3, 32, 32, device=device)
    nn.init.normal_([module for module in model.modules() if isinstance(module, nn.Linear)][-1].weight)
    assert -math.inf < log10_measured_slope(model, x) < log10_lipschitz_bound(model, x, input_bound=1) < math.inf
