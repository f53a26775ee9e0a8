"""Bounds on a box: each rule against the formula, and against a search for a steeper slope."""

import math

import pytest
import torch
import torchvision
from torch import nn
from torch.nn import functional

from lightning_bounds import (
    UnsupportedModelError,
    log10_lipschitz_bound,
    log10_measured_slope,
    log10_path_norm,
    register_rule,
)
from lightning_bounds.graph.capture import Network
from lightning_bounds.graph.operators import producer
from lightning_bounds.paths.lowering import RULES
from tests.helpers.models import Function, with_ones
from tests.oracles.random_graphs import randomised

aten = torch.ops.aten
MASK = torch.tensor([[True, False, True, True], [False, True, True, False]])
INDEX = torch.tensor([3, 0, 0])
WEIGHT = torch.tensor([[1.0, -2.0], [0.5, 3.0], [-1.0, 0.0], [2.0, 2.0]], dtype=torch.float64)


def attend(x, **options):
    return functional.scaled_dot_product_attention(x, x.flip(-1), 2 * x, **options)


def each_example(function):
    return lambda x: torch.stack([function(example) for example in x])


def as_image(function, dims):
    return lambda x: function(x.reshape(len(x), *[1] * (dims - 1), 2, 4) if dims < 3 else x.reshape(len(x), 1, 2, 2, 2))


def overwritten(x):
    y = x.clone()
    y[:, 0], y[:, 1, :2] = 3 * x[:, 1], -2.0
    y[:, 1, 3].zero_()
    y[:, :, torch.tensor([2])] = 5 * x[:, :, :1]
    return y


# Each takes a batch of shape (examples, 2, 4).
OPERATIONS = {
    **{
        name: getattr(torch, name)
        for name in ("relu", "abs", "neg", "tanh", "sigmoid", "sin", "cos", "erf", "atan", "square")
    },
    **{
        name: getattr(functional, name)
        for name in (
            "softshrink",
            "hardsigmoid",
            "hardswish",
            "silu",
            "mish",
            "logsigmoid",
            "gelu",
            "selu",
            "relu6",
            "glu",
        )
    },
    "gelu tanh": nn.GELU("tanh"),
    "leaky": nn.LeakyReLU(-3.0),
    "rrelu": nn.RReLU(1.0, 3.0),
    "prelu": nn.PReLU(2),
    "celu": nn.CELU(0.5),
    "softplus": nn.Softplus(-0.5),
    "threshold": nn.Threshold(0.7, 0.7),
    "clamps": lambda x: x.clamp(0.5, 4).clamp_min(1).clamp_max(3) + x.clamp(min=x.flip(1)),
    "arithmetic": lambda x: torch.addcmul(torch.rsub(x, 2, alpha=3), x / -0.3, x - 1, value=2).float().double(),
    "squeeze and excitation": lambda x: x * x.mean(2, keepdim=True).sigmoid(),
    "matmul": lambda x: x @ x.mT,
    "einsum": lambda x: torch.einsum("bij,bkj->bj", x, x.roll(1, 2)),
    "baddbmm": lambda x: torch.baddbmm(x[..., :2], x, x.mT, beta=-2, alpha=0.5),
    "small products": each_example(
        lambda x: torch.addmv(x.mv(x[0]), x, x[1]) * x[0].dot(x[1]) + torch.addmm(x[:, :2], x, WEIGHT).mm(x).sum()
    ),
    "dynamic filter": each_example(lambda x: functional.conv1d(x[None], x[None, :, :2], x[0, :1])),
    "linear": nn.Linear(4, 3),
    "softmax": nn.Softmax(2),
    "log-softmax": nn.LogSoftmax(1),
    "attention": attend,
    "causal attention": lambda x: attend(x, is_causal=True, scale=-3.0),
    "masked attention": lambda x: attend(x, attn_mask=torch.tensor([[0, -math.inf], [-100, 5.0]], dtype=x.dtype)),
    "attention with a computed mask": lambda x: attend(x, attn_mask=50 * x[..., :2]),
    "grouped attention": lambda x: functional.scaled_dot_product_attention(
        x.view(-1, 2, 2, 2), *[x.view(-1, 1, 4, 2)] * 2, enable_gqa=True
    ),
    "written-out attention": lambda x: (x @ x.mT).masked_fill(~MASK[:, :2], -math.inf).softmax(-1) @ x,
    "transformer": nn.TransformerEncoderLayer(4, 2, 4, batch_first=True, layer_norm_eps=0.5),
    "layer norm": nn.LayerNorm(4, eps=0.1),
    "rms norm": nn.RMSNorm((2, 4), eps=0.1),
    "group norm": nn.GroupNorm(1, 2, eps=0.1),
    "instance norm": nn.InstanceNorm1d(2, eps=0.1, affine=True),
    "running statistics": nn.Sequential(nn.InstanceNorm1d(2, track_running_stats=True), nn.BatchNorm1d(2)),
    "normalize": lambda x: functional.normalize(x, dim=2, eps=0.3),
    "extremes": lambda x: (
        x.amax(1) + x.amin(1) + x.max(1).values - x.min(1).values + x.maximum(-x).minimum(2 * x).sum(1)
    ),
    "cumsum": lambda x: x.cumsum(2),
    "where": lambda x: torch.where(MASK, x, -3 * x),
    "overwritten": overwritten,
    "constant pad": lambda x: functional.pad(x, (1, -1), value=-4.0),
    "indexing": lambda x: x[:, :, INDEX] + x.index_select(2, INDEX) + x.gather(2, INDEX.expand(len(x), 2, 3)),
    "rearranging": lambda x: (
        torch.cat([*x.split(1, 1), *x.split([1, 1], 1), *x.unsafe_split(1, 1)], 1).repeat(1, 1, 2).unfold(2, 2, 2)
    ),
    "more rearranging": lambda x: (
        torch.stack(x.detach().rot90(1, (1, 2)).unbind(1), 1).diagonal(0, 1, 2).t().t()[:, None].squeeze(1)
    ),
    "scattering": lambda x: aten.alias(x).slice_scatter(3 * x[:, :1], 1, 0, 1).select_scatter(x[:, :, 0], 2, 3),
    "shuffles": lambda x: functional.pixel_unshuffle(
        functional.pixel_shuffle(functional.channel_shuffle(x.view(-1, 4, 1, 2), 2), 2), 2
    ),
    **{
        f"{name} {dims}": as_image(function, dims)
        for dims in (1, 2, 3)
        for name, function in {
            "max pool": getattr(nn, f"MaxPool{dims}d")(2, 1),
            "max pool with indices": lambda x, d=dims: getattr(functional, f"max_pool{d}d")(x, 2, return_indices=True)[
                0
            ],
            "adaptive max pool": getattr(nn, f"AdaptiveMaxPool{dims}d")(3),
            "average pool": getattr(nn, f"AvgPool{dims}d")(2, 1, 1, count_include_pad=False),
            "adaptive average pool": getattr(nn, f"AdaptiveAvgPool{dims}d")(3),
            "reflection": getattr(nn, f"ReflectionPad{dims}d")(1),
            "replication": getattr(nn, f"ReplicationPad{dims}d")(1),
            **{
                mode: nn.Upsample(3, mode=mode)
                for mode in ("nearest", "nearest-exact", ["linear", "bilinear", "trilinear"][dims - 1])
            },
        }.items()
    },
}


def as_model(operation):
    return randomised(operation.double()).eval() if isinstance(operation, nn.Module) else Function(operation)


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


def test_every_rule_is_in_that_search():
    graphs = [Network(as_model(operation)).capture(torch.zeros(1, 2, 4).double()) for operation in OPERATIONS.values()]
    used = {producer(node).name for graph in graphs for node in graph.nodes if node.kind}
    built_in = {
        name
        for name, rule in RULES.items()
        if getattr(rule, "func", rule).__module__.startswith("lightning_bounds.paths.rules")
    }
    assert built_in - used == set()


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


@torch.library.custom_op("tests::wave", mutates_args=())
def wave(x: torch.Tensor, frequency: float) -> torch.Tensor:
    return torch.cos(frequency * x)


def test_a_user_can_register_a_rule():
    model, x = Function(lambda x: wave(x, 5.0)), torch.zeros(1, 2)
    with pytest.raises(UnsupportedModelError, match=r"tests\.wave"):
        log10_path_norm(model, x)

    @register_rule(wave)
    def rule(operation):
        return operation.pointwise(operation["x"], lipschitz=operation["frequency"], at_zero=1.0, largest=1.0)

    assert (10 ** log10_path_norm(model, x), 10 ** log10_lipschitz_bound(model, x)) == pytest.approx((12, 10))
    with pytest.raises(ValueError, match="already has a rule"):
        register_rule(aten.relu)(rule)
    with pytest.raises(TypeError, match="custom_op"):
        register_rule(torch.relu)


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
