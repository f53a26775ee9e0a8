"""Heuristics that detect weights which are not a fresh initialisation. They prove nothing, either way."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from lightning_bounds.graph.nodes import module_paths
from lightning_bounds.pac_bayes.prior import Prior
from lightning_bounds.pac_bayes.weights import Weights
from lightning_bounds.torch_access import Convolution, buffer_table, write_count

_SHUFFLES = 500
_MAX_SIDE = 1024
# Vision transformers draw their biases with a spread of 1e-6.
_ALMOST_CONSTANT = 2e-5


def _layers(model: nn.Module) -> dict[str, tuple[Tensor, Tensor | None]]:
    """The weight and bias of each linear layer and convolution. A pruned or parametrized weight is its largest part."""
    layers: dict[str, tuple[Tensor, Tensor | None]] = {}
    for module, path in module_paths(model).items():
        if isinstance(module, nn.Linear | Convolution):
            parts = [t for t in module.parameters() if not nn.parameter.is_lazy(t) and t.ndim > 1 and t.numel()]
            if parts:
                own = dict(module.named_parameters(recurse=False))
                layers[path] = own.get("weight", max(parts, key=Tensor.numel)), own.get("bias")
    return layers


def _varies(bias: Tensor) -> bool:
    return float(bias.detach().max() - bias.detach().min()) > _ALMOST_CONSTANT


def _in_default_units(tensor: Tensor, weight: Tensor) -> Tensor:
    """Magnitudes that are uniform on [0, 1] under torch's default initialisation."""
    return tensor.detach().abs().float() * math.sqrt(weight[0].numel())


def _is_reset(weight: Tensor, bias: Tensor) -> bool:
    """Whether the layer looks as after `reset_parameters()`, which fills an interval exactly up to its ends."""
    widest, widest_bias = (float(_in_default_units(tensor, weight).max()) for tensor in (weight, bias))
    return max(widest, widest_bias) <= 1 + 1e-6 and widest >= 1 - 1e-6 - 20 / weight.numel()


def _is_near_default(weight: Tensor, bias: Tensor) -> bool:
    """Whether the spreads are near torch's default, as after a little training. A third write excuses the weight."""
    spread, bias_spread = (3 * float(_in_default_units(tensor, weight).square().mean()) for tensor in (weight, bias))
    return 1 / 4 < bias_spread < 4 and (1 / 2 < spread < 2 or write_count(weight) > 2)


def sign_of_overwriting(model: nn.Module) -> str | None:
    """A reason to think that weights were loaded or trained, from how often they were written to; or None.

    A constructor writes a tensor once. Most initialisations that write it again make the bias constant, and those that
    draw the biases do so once, in every layer. Loading a whole model looks like the latter, but leaves either nearly
    the constructor's spreads, or what `sign_of_training` finds.
    """
    layers = _layers(model)
    varied = {path: (w, b) for path, (w, b) in layers.items() if b is not None and _varies(b)}
    suspects = [path for path, pair in varied.items() if min(map(write_count, pair)) > 1 and not _is_reset(*pair)]
    are_all_redrawn = all(
        write_count(weight) > 1 if bias is None else write_count(bias) == 2 and (path in varied or bias.numel() == 1)
        for path, (weight, bias) in layers.items()
    )
    if not suspects or (are_all_redrawn and 2 * sum(_is_near_default(*pair) for pair in varied.values()) < len(varied)):
        return None
    return f"`{suspects[0]}` was loaded or trained after it was built"


def sign_of_training(model: nn.Module) -> str | None:
    """A reason to think that the model was trained, from batch-norm counts and structure in its weights; or None."""
    for module, path in module_paths(model).items():
        batches = buffer_table(module).get("num_batches_tracked")
        if batches is not None and batches > 1:  # One batch of zeros is a common way to find a layer's size.
            return f"`{path}` holds the statistics of {int(batches):,} batches"
    for path, (weight, _) in _layers(model).items():
        matrix = weight.detach().flatten(1)
        if _has_structure(matrix[:_MAX_SIDE, :_MAX_SIDE].cpu().float()) and not _is_random_of_low_rank(matrix):
            return f"the weights of `{path}` are not independent of each other"
    return None


def _largest_by_chance(norm: Tensor, rows: int, columns: int) -> Tensor:
    """Independent entries of spread s give a largest singular value near s (sqrt(rows) + sqrt(columns))."""
    return norm / math.sqrt(rows * columns) * (1.1 * (math.sqrt(rows) + math.sqrt(columns)) + 4)


def _has_structure(matrix: Tensor) -> bool:
    is_sparse = 2 * matrix.count_nonzero() < matrix.numel()
    matrix = matrix - matrix.mean()
    limit = _largest_by_chance(matrix.norm(), *matrix.shape)
    if is_sparse:  # With few entries each, some rows and columns are far longer than the rest by chance.
        limit = limit.maximum(matrix.norm(dim=0).max() + matrix.norm(dim=1).max())
    vector = torch.randn(matrix.shape[1], generator=torch.Generator().manual_seed(0), device="cpu")
    for _ in range(20):
        vector = nn.functional.normalize(matrix.T @ (matrix @ vector), dim=0)
    return bool((matrix @ vector).norm() > limit)


def _is_random_of_low_rank(matrix: Tensor) -> bool:
    """Whether, within the few directions that it spans, it has the singular values of independent entries."""
    values = torch.linalg.svdvals(matrix.cpu().float())
    rank = int((values > 0.01 * values[0]).sum())
    return rank < len(values) and bool(values[0] <= _largest_by_chance(values.norm(), rank, matrix.shape[1]))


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

    # The skill may lie in frozen weights or in buffers, as under adapters.
    names = [name for name, t in prior.weights.items() if name in prior.drawn or (t.ndim > 1 and t.is_floating_point())]
    for _ in range(_SHUFFLES):
        weights = {**prior.weights, **{name: shuffled(prior.weights[name]) for name in names}}
        if nn.functional.cross_entropy(*classify(weights)) <= loss:
            return None
    return f"it already gets {float((logits.argmax(1) == labels).float().mean()):.0%} of the examples right"
