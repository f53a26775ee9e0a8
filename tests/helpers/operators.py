"""A small model for every operator that has a rule."""

import math

import torch
from torch import nn
from torch.nn import functional

from tests.helpers.models import Function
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
    "signs": lambda x: torch.cat(
        [x + x.flip(1), x.sub(x.flip(1), alpha=3), x - 1, 1 - x, x.add(WEIGHT.T, alpha=-2), WEIGHT.T - x], 1
    ),
    "unsigned constant": lambda x: x - torch.arange(4, dtype=torch.uint8),
    "clamp between tensors": lambda x: x.clamp(x.flip(1), x.flip(2)) - 2 * x.clamp(max=WEIGHT.T),
    "in place": lambda x: x.new_zeros(len(x), 2, 4).add_(x).sub_(0.5).neg_().unsqueeze_(1).transpose_(2, 3),
    "written into a constant": each_example(lambda x: x.new_ones(5, 4).index_put_((torch.tensor([3, 1]),), x)),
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
    "causal attention": lambda x: attend(x, is_causal=True, scale=3.0),
    "causal attention of unequal lengths": lambda x: (
        functional.scaled_dot_product_attention(x.mT, x[..., :2], x, is_causal=True).sum(1)
        + functional.scaled_dot_product_attention(x[..., :2], x.mT, x.mT, is_causal=True).flatten(1)
    ),
    "pools that overhang": lambda x: (
        functional.avg_pool2d(x, (2, 3), 2, 1, ceil_mode=True)
        + functional.avg_pool2d(x, (2, 3), 2, 1, ceil_mode=True, divisor_override=-3)
        + functional.max_pool2d(x, (2, 3), 2, 1, ceil_mode=True)
    ),
    "attention with a negative scale": lambda x: attend(x, scale=-3.0),
    "masked attention": lambda x: attend(x, attn_mask=torch.tensor([[0, -math.inf], [-100, 5.0]], dtype=x.dtype)),
    "attention that hides every key from a query": lambda x: attend(x, attn_mask=torch.tensor([[0, 0], [0, 1]]).bool()),
    "attention with a computed mask": lambda x: attend(x, attn_mask=50 * x[..., :2]),
    "grouped attention": lambda x: functional.scaled_dot_product_attention(
        x.view(-1, 2, 2, 2), *[x.view(-1, 1, 4, 2)] * 2, enable_gqa=True
    ),
    "written-out attention": lambda x: (x @ x.mT).masked_fill(~MASK[:, :2], -math.inf).softmax(-1) @ x,
    "transformer": nn.TransformerEncoderLayer(4, 2, 4, batch_first=True, layer_norm_eps=0.5),
    "layer norm": nn.LayerNorm(4, eps=0.1),
    "rms norm": nn.RMSNorm((2, 4), eps=0.1),
    "group norm": nn.GroupNorm(1, 2, eps=0.1),
    "two groups": lambda x: functional.group_norm(x.mT, 2, eps=0.1),
    "stretching": lambda x: functional.interpolate(x[:, None], scale_factor=(1.2, 1.7), mode="bilinear"),
    "instance norm": nn.InstanceNorm1d(2, eps=0.1, affine=True),
    "running statistics": nn.Sequential(nn.InstanceNorm1d(2, track_running_stats=True), nn.BatchNorm1d(2)),
    "normalize": lambda x: functional.normalize(x, dim=2, eps=0.3),
    "normalize and repeat": lambda x: (y := x[:, None]) / y.norm(2, 3, True).clamp_min(3).expand(-1, 50, 2, 4),
    "channels last": lambda x: x.view(-1, 2, 2, 2).contiguous(memory_format=torch.channels_last),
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
    "scattering from the end": lambda x: x.slice_scatter(-x[..., :2], -1, -3, 9, 2).select_scatter(x[:, 0], 1, -1),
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
