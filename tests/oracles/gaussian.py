"""The Gaussian limit's formulas one pair at a time, finite networks, and signals by hooks and plain autograd."""

import copy
import math
from itertools import pairwise

import torch
from scipy import integrate
from torch import nn
from torch.nn import functional

GRID = torch.linspace(-9, 9, 601, dtype=torch.float64)
WEIGHTS = (-GRID.square() / 2).softmax(0)


def expectation(function, variance):
    """By adaptive quadrature."""

    def integrand(z):
        return float(function(torch.tensor(math.sqrt(variance) * z, dtype=torch.float64))) * math.exp(-z * z / 2)

    return integrate.quad(integrand, -10, 10, points=[0], epsabs=1e-11, limit=200)[0] / math.sqrt(2 * math.pi)


def derivative(function):
    return lambda u: (function(u + 1e-6) - function(u - 1e-6)) / 2e-6


def product(function, q1, q2, k):
    """E f(u) f(v), on a square grid of two independent Gaussians."""
    c = min(1.0, max(-1.0, k / math.sqrt(q1 * q2))) if q1 * q2 else 0.0
    v = math.sqrt(q2) * (c * GRID[:, None] + math.sqrt(1 - c * c) * GRID)
    return float((WEIGHTS * function(math.sqrt(q1) * GRID)) @ function(v) @ WEIGHTS)


def relu_product(_, q1, q2, k):
    angle = math.acos(min(1.0, max(-1.0, k / math.sqrt(q1 * q2)))) if q1 * q2 else 0.0
    return (math.sqrt(max(0.0, q1 * q2 - k * k)) + (math.pi - angle) * k) / (2 * math.pi)


def kernel(x1, x2, depth, function, weight_variance, bias_variance, *, product=product, size=None, **filter_options):
    """With a filter `size`, the hidden layers are torch's convolutions by a filter that takes the mean."""

    def layer(moments, is_dense):
        if is_dense:
            return bias_variance + weight_variance * moments.reshape(3, -1).mean(1, keepdim=True)
        ones = torch.ones(1, 1, *size, dtype=torch.float64)
        mean = getattr(functional, f"conv{len(size)}d")(moments[:, None], ones / ones.numel(), **filter_options)
        return bias_variance + weight_variance * mean[:, 0]

    def entry(a, b):
        moments = torch.stack([a * a, b * b, a * b]).mean(1)
        for _ in range(depth):
            moments = layer(moments, size is None)
            after = [
                [product(function, *triple) for triple in ((q1, q1, q1), (q2, q2, q2), (q1, q2, k))]
                for q1, q2, k in moments.reshape(3, -1).T.tolist()
            ]
            moments = torch.tensor(after, dtype=torch.float64).T.reshape(moments.shape)
        return float(layer(moments, True)[2])

    return torch.tensor([[entry(a, b) for b in x2.double()] for a in x1.double()], dtype=torch.float64)


def stack(sizes, activation=nn.Tanh, **options):
    layers = [part for shape in pairwise(sizes) for part in (nn.Linear(*shape, **options), activation())]
    return nn.Sequential(*layers[:-1])


def signals(model, x, *, example_axis=0, training=()):
    """By layer name: log10 variance, correlation, and log10 gradient, for the signs that the library draws.

    The submodules named in `training` run in training mode.
    """
    model, outputs = copy.deepcopy(model).cpu().double().eval(), {}
    for name in training:
        model.get_submodule(name).train()

    def keep(name):
        return lambda module, args, output: outputs.setdefault(name, output).clone()

    for name, module in model.named_modules():
        if isinstance(module, nn.Linear | nn.modules.conv._ConvNd):
            module.register_forward_hook(keep(name))
    result = model(x.double().requires_grad_() if x.is_floating_point() else x)
    signs = 2.0 * torch.randint(2, result.shape, generator=torch.Generator().manual_seed(0)) - 1
    gradients = torch.autograd.grad((signs * result).sum(), list(outputs.values()))
    found = {}
    for (name, output), gradient in zip(outputs.items(), gradients, strict=True):
        rows = output.detach().movedim(example_axis, 0).flatten(1)
        cosines = [float(a @ b / a.norm() / b.norm()) for i, a in enumerate(rows) for b in rows[:i]]
        found[name] = (
            math.log10(rows.square().mean()),
            sum(cosines) / len(cosines),
            math.log10(gradient.square().sum() / signs.numel()),
        )
    return found
