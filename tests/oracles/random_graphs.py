"""Small random networks whose stages say what they are, so that an oracle can list their paths."""

import math
import random
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn
from torch.nn import functional


@dataclass
class Stage:
    kind: str  # affine, window, pointwise, add, subtract, maximum or concatenate
    function: object
    inputs: tuple
    lipschitz: float = 1.0


class Staged(nn.Module):
    def __init__(self, stages):
        super().__init__()
        self.stages = stages
        self.parts = nn.ModuleList(stage.function for stage in stages if isinstance(stage.function, nn.Module))

    def forward(self, x):
        values = [x]
        for stage in self.stages:
            values.append(stage.function(*(values[index] for index in stage.inputs)))
        return values[-1]


HOMOGENEOUS = [(nn.ReLU, 1), (lambda: torch.abs, 1), (lambda: nn.LeakyReLU(0.1), 1), (lambda: nn.LeakyReLU(-2.5), 2.5)]
OTHERS = [
    (nn.ReLU6, 1),
    (nn.Tanh, 1),
    (nn.Sigmoid, 1 / 4),
    (nn.Hardsigmoid, 1 / 6),
    (nn.Hardswish, 3 / 2),
    (nn.SiLU, 1.09984),
    (nn.GELU, 1.12891),
    (lambda: nn.GELU("tanh"), 1.129),
    (nn.Mish, 1.0885),
    (nn.Softplus, 1),
    (lambda: nn.ELU(1.7), 1.7),
    (lambda: nn.Hardtanh(0.5, 2.0), 1),
]


def layer_class(name, dims):
    return getattr(nn, f"{name}{dims}d")


def randomised(module):
    with torch.no_grad():
        for name, tensor in module.state_dict().items():
            if tensor.is_floating_point():
                tensor.copy_(torch.rand_like(tensor) + 0.2 if "running_var" in name else torch.randn_like(tensor))
    return module


def convolution(rng, shape):
    dims, channels = len(shape) - 2, shape[1]
    groups = rng.choice([1, channels])
    options = {
        "groups": groups,
        "bias": rng.random() < 0.7,
        "dilation": rng.choice([1, 2]),
        "stride": rng.choice([1, 2]),
    }
    kernel = [rng.choice([1, 2, 3 if dims == 1 else 2]) for _ in range(dims)]
    outputs = groups * rng.choice([1, 2]) if groups < 3 else groups
    if rng.random() < 0.3:
        extra = rng.randrange(options["stride"])
        return layer_class("ConvTranspose", dims)(
            channels, outputs, kernel, padding=rng.choice([0, 1]), output_padding=extra, **options
        )
    return layer_class("Conv", dims)(channels, outputs, kernel, padding=rng.choice([0, 1, "same"]), **options)


def random_stage(rng, shapes, activations):
    """A stage on the last value, which may not fit its shape."""
    last, shape = len(shapes) - 1, shapes[-1]
    dims = len(shape) - 2
    earlier = [index for index, other in enumerate(shapes[:-1]) if other == shape]
    pool = {
        "kernel_size": rng.choice([2, 3]),
        "stride": rng.choice([1, 2]),
        "padding": rng.choice([0, 1]),
        "ceil_mode": rng.random() < 0.5,
    }
    make, lipschitz = rng.choice(activations)
    mode = rng.choice(["reflect", "replicate", "circular", "constant"])
    pad = partial(
        functional.pad, pad=[1, rng.choice([0, 1])] * dims, mode=mode, value=-0.7 if mode == "constant" else None
    )
    constant = torch.randn(shape[1:], dtype=torch.float64)
    affine = [
        *[lambda: convolution(rng, shape)] * 6,
        *[lambda: layer_class("BatchNorm", dims)(shape[1], affine=rng.random() < 0.8)] * 2,
        lambda: nn.Linear(shape[-1], rng.choice([1, 2, 3])),
        lambda: layer_class("AvgPool", dims)(count_include_pad=rng.random() < 0.5, **pool),
        lambda: layer_class("AdaptiveAvgPool", dims)(rng.choice([1, 2, 3])),
        lambda: nn.Upsample(scale_factor=1.5),
        lambda: nn.Upsample(
            scale_factor=1.5, mode=["linear", "bilinear", "trilinear"][dims - 1], align_corners=rng.random() < 0.5
        ),
        lambda: nn.Dropout(0.5),
        lambda: pad,
        lambda: lambda x: x.transpose(1, -1),
        lambda: lambda x: x[..., 1:].roll(1, -1),
        lambda: lambda x: x.mean(-1, keepdim=True),
        lambda: lambda x: constant - x,
        lambda: lambda x: x / constant,
    ]
    windows = [
        lambda: layer_class("MaxPool", dims)(dilation=rng.choice([1, 2]), **pool),
        lambda: layer_class("AdaptiveMaxPool", dims)(rng.choice([1, 2])),
        lambda: lambda x: x.amax(1, keepdim=True),
    ]
    joins = [
        ("add", torch.add),
        ("subtract", torch.sub),
        ("maximum", torch.maximum),
        ("concatenate", lambda a, b: torch.cat([a, b], 1)),
    ]
    draw = rng.random()
    if earlier and rng.random() < 0.4:
        return Stage(*rng.choice(joins), (last, rng.choice(earlier)))
    if draw < 0.55:
        return Stage("affine", rng.choice(affine)(), (last,))
    if draw < 0.7:
        return Stage("window", rng.choice(windows)(), (last,))
    if draw < 0.97:
        return Stage("pointwise", make(), (last,), lipschitz)
    return Stage(*rng.choice(joins), (last, last))


def random_network(seed, *, homogeneous=False, depth=7, scale=1):
    """A float64 model in eval mode, and a batch of one example for it."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    dims = rng.choice([1, 2, 3])
    x = torch.randn(1, 2, *[{1: 5, 2: 3, 3: 2}[dims] * scale] * dims, dtype=torch.float64)
    stages, values = [], [x]
    while len(stages) < depth:
        try:
            stage = random_stage(rng, [value.shape for value in values], HOMOGENEOUS + ([] if homogeneous else OTHERS))
            if isinstance(stage.function, nn.Module):
                randomised(stage.function.double().eval())
            value = stage.function(*(values[index] for index in stage.inputs)).detach()
        except (RuntimeError, ValueError):
            continue
        if 0 < value.numel() <= 60 * scale**dims and value.abs().max() < math.inf:
            stages.append(stage)
            values.append(value)
    stages.append(Stage("affine", nn.Flatten(), (len(stages),)))
    stages.append(Stage("affine", randomised(nn.Linear(values[-1].numel(), 2).double()), (len(stages),)))
    return Staged(stages).eval(), x
