"""Signs that weights are no fresh initialisation. None is proof, and nothing can prove that they are one."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from lightning_bounds.graph.nodes import module_paths
from lightning_bounds.pac_bayes.prior import Prior
from lightning_bounds.pac_bayes.weights import Weights

_SHUFFLES = 500
_MAX_SIDE = 1024


def _layers(model: nn.Module) -> dict[str, list[Tensor]]:
    """The weight and bias of each linear layer and convolution that stores them plainly."""
    return {
        path: [tensor for key in ("weight", "bias") if (tensor := module._parameters.get(key)) is not None]
        for module, path in module_paths(model).items()
        if isinstance(module, nn.Linear | nn.modules.conv._ConvNd)
        and module._parameters.get("weight") is not None
        and not nn.parameter.is_lazy(module.weight)
    }


def sign_of_overwriting(model: nn.Module) -> str | None:
    """A constructor writes a tensor once. Other initialisations write it again, but make the bias constant."""
    for path, tensors in _layers(model).items():
        if len(tensors) == 2 and all(not tensor.is_inference() and tensor._version > 1 for tensor in tensors):
            bias = tensors[1].detach()
            if len(bias.unique()) > 1:
                return f"`{path}` was loaded or trained after it was built"
    return None


def sign_of_training(model: nn.Module) -> str | None:
    for module, path in module_paths(model).items():
        batches = module._buffers.get("num_batches_tracked")
        if batches is not None and batches > 1:  # One batch of zeros is a common way to find a layer's size.
            return f"`{path}` holds the statistics of {int(batches):,} batches"
    for path, (weight, *_) in _layers(model).items():
        if _has_structure(weight.detach().flatten(1)[:_MAX_SIDE, :_MAX_SIDE].cpu().float()):
            return f"the weights of `{path}` are not independent of each other"
    return None


def _has_structure(matrix: Tensor) -> bool:
    """Independent entries of spread s give a largest singular value near s (sqrt(rows) + sqrt(columns))."""
    matrix = matrix - matrix.mean()
    limit = matrix.square().mean().sqrt() * (1.1 * sum(map(math.sqrt, matrix.shape)) + 4)
    vector = torch.randn(matrix.shape[1], generator=torch.Generator().manual_seed(0), device="cpu")
    for _ in range(20):
        vector = nn.functional.normalize(matrix.T @ (matrix @ vector), dim=0)
    return bool((matrix @ vector).norm() > limit)


def sign_of_skill(prior: Prior, classify: Callable[[Weights], tuple[Tensor, Tensor]]) -> str | None:
    """Whether the prior classifies well, and better than all of many shuffles of its weights.

    On easy data a fresh network can be good by luck, but then its shuffles are as lucky.
    """
    logits, labels = classify(prior.weights)
    loss = nn.functional.cross_entropy(logits, labels)
    if not loss < 0.8 * torch.special.entr(labels.bincount() / len(labels)).sum():
        return None
    generator = torch.Generator().manual_seed(0)

    def shuffled(tensor: Tensor) -> Tensor:
        return tensor.flatten()[torch.randperm(tensor.numel(), generator=generator, device="cpu")].view(tensor.shape)

    for _ in range(_SHUFFLES):
        weights = {**prior.weights, **{name: shuffled(prior.weights[name]) for name in prior.drawn}}
        if nn.functional.cross_entropy(*classify(weights)) <= loss:
            return None
    return f"it already gets {float((logits.argmax(1) == labels).double().mean()):.0%} of the examples right"
