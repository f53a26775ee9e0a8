"""Penalties on cross-layer and within-layer correlation, to add to a training loss.

They equal the statistics in `estimators`, which work in place and so have no gradient. Here whatever is dead or
undefined is masked instead of dropped, so that no value has to be read back from the device.
"""

from typing import Any

import torch
from torch import Tensor, nn

from lightning_bounds.correlation.estimators import compared_vectors, rounding_noise, sample_units
from lightning_bounds.correlation.layers import named_layers_and_pairs
from lightning_bounds.correlation.reading import shared_rows
from lightning_bounds.errors import CannotMeasureError
from lightning_bounds.graph.capture import Network
from lightning_bounds.graph.inputs import Arguments
from lightning_bounds.graph.kept import kept_capture, uncompiled
from lightning_bounds.graph.layers import Layer
from lightning_bounds.graph.nodes import evaluate
from lightning_bounds.graph.staleness import Structure
from lightning_bounds.isolation.model import full_precision

_BLOCK_ENTRIES = 1 << 20


def cross_layer_penalty(model: nn.Module, example_input: Any, *, squared: bool = False) -> Tensor:
    """A differentiable penalty on the alignment of adjacent layers: the logged `cross_layer/alignment`, a diagnostic.

    It is the mean, over adjacent layers, of the debiased CKA between their shared units' incoming and outgoing
    directions. A pair whose alignment is undefined is left out, and while all are, the penalty is 0.

    Args:
        model: Captured at the first call, and again when it or the shape of an example changes.
        example_input: A batch. Layers are paired by how it flows through the model.
        squared: Average the squares, which are least at no alignment. The plain mean can be pushed below 0.
    Returns: A scalar to add to the loss.

    >>> model, x = nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 6)), torch.randn(4, 6)
    >>> model[2].weight.data = model[0].weight.data.T.clone()
    >>> round(cross_layer_penalty(model, x).item(), 4)
    1.0
    """
    return uncompiled(_cross_layer)(model, example_input, squared)


def within_layer_penalty(model: nn.Module, example_input: Any) -> Tensor:
    """A penalty on units of one layer that point the same way: the logged `within_layer/correlation`, a diagnostic.

    It is the mean, over the layers, of the mean absolute cosine between distinct units' incoming weights. Units whose
    weights are all 0 are left out.

    Args:
        model, example_input: As for `cross_layer_penalty`, which shares the capture.
    Returns: A scalar to add to the loss. It can be differentiated once.

    >>> layer = nn.Linear(2, 2)
    >>> layer.weight.data = torch.tensor([[1.0, 0.0], [-1.0, 1.0]])
    >>> round(within_layer_penalty(layer, torch.zeros(1, 2)).item(), 4)
    0.7071
    """
    return uncompiled(_within_layer)(model, example_input)


class _CapturedLayers:
    """The layers and pairs that the monitor averages over."""

    def __init__(self, model: nn.Module, inputs: Arguments) -> None:
        if any(hasattr(weight, "full_tensor") for weight in model.parameters()):
            raise CannotMeasureError("A correlation penalty needs whole weights, and these are sharded. Use DDP.")
        self._graph = Network(model).capture(inputs)
        self._structure = Structure(model)
        layers, pairs = named_layers_and_pairs(self._graph)
        self.layers = list(layers.values())
        self.pairs = [pair for pair in pairs.values() if pair.first.groups == pair.second.groups == 1]

    def is_stale(self) -> bool:
        return self._structure.has_changed() or not self._graph.assumptions_hold()


def _weights(layers: list[Layer]) -> dict[Layer, Tensor]:
    weights = evaluate([layer.weight for layer in layers])
    return {layer: layer.by_unit(weight) for layer, weight in zip(layers, weights, strict=True)}


def _cross_layer(model: nn.Module, example_input: Any, squared: bool) -> Tensor:
    pairs = kept_capture(model, example_input, _CapturedLayers, is_stale=_CapturedLayers.is_stale).pairs
    with full_precision():
        weights = _weights(list(dict.fromkeys(layer for pair in pairs for layer in (pair.first, pair.second))))
        shared = (shared_rows(pair, weights[pair.first], weights[pair.second]) for pair in pairs)
        found = [_alignment(a.whole(), b.whole()) for a, b in filter(None, shared) if a.rows >= 4]
    if not found:
        raise CannotMeasureError(
            "No layer of this model feeds another through 4 or more units without groups, so there is no cross-layer "
            "correlation to penalise. `layer_correlations(model, example_input).skipped` gives the reasons."
        )
    values, is_defined = _stacked(found)
    return _mean(values.square() if squared else values, is_defined)


def _within_layer(model: nn.Module, example_input: Any) -> Tensor:
    layers = kept_capture(model, example_input, _CapturedLayers, is_stale=_CapturedLayers.is_stale).layers
    with full_precision():
        compared = (compared_vectors(weight, layer.groups) for layer, weight in _weights(layers).items())
        found = [_mean_absolute_cosine(vectors) for vectors in compared if min(vectors.shape[1:]) > 1]
    if not found:
        raise CannotMeasureError(
            "No layer of this model has two units with more than one shared input, so there is no within-layer "
            "correlation to penalise."
        )
    return _mean(*_stacked(found))


def _stacked(found: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    device = found[-1][0].device
    values, is_defined = (torch.stack([part.to(device) for part in parts]) for parts in zip(*found, strict=True))
    return values, is_defined


def _mean(values: Tensor, is_defined: Tensor) -> Tensor:
    return (values * is_defined).sum() / is_defined.sum().clamp(min=1)


def _directions(vectors: Tensor) -> tuple[Tensor, Tensor]:
    """The vectors along the last dimension at length 1, and which of them are not 0."""
    smallest = max(1e-12, torch.finfo(vectors.dtype).tiny)
    vectors = vectors.to(torch.promote_types(vectors.dtype, torch.float32))
    largest = vectors.detach().abs().amax(-1, keepdim=True)
    # A direction's gradient grows as 1 / length, so a unit that has decayed to almost nothing counts but gets none.
    scaled = torch.where(largest < smallest, vectors.detach(), vectors) / largest.masked_fill(largest == 0, 1)
    # Only a zero vector is now shorter than 1.
    return scaled / torch.linalg.vector_norm(scaled, dim=-1, keepdim=True).clamp(min=0.5), largest[..., 0] != 0


def _alignment(incoming: Tensor, outgoing: Tensor) -> tuple[Tensor, Tensor]:
    """The value, and whether it is defined."""
    (first, first_alive), (second, second_alive) = _directions(incoming), _directions(outgoing.to(incoming.device))
    alive = (first_alive & second_alive).to(first.dtype)
    distinct = torch.outer(alive, alive).fill_diagonal_(0)
    count, is_defined = alive.sum().clamp(min=4), alive.sum() >= 4
    product, scale = distinct, alive.new_ones(())
    for directions, weights in ((first, incoming), (second, outgoing)):
        cosines = directions @ directions.T * distinct
        margins = cosines.sum(0) / (count - 2)
        centred = (cosines - margins[:, None] - (margins - margins.sum() / (count - 1))) * distinct
        # Summed by `sum`, since `vector_norm` loses digits over millions of float32 entries.
        squares = centred.square().sum()
        varies = squares > (rounding_noise(weights.dtype, weights.shape[1]) * count).square()
        product, scale = product * centred, scale * torch.where(varies, squares, 1).rsqrt()
        is_defined = is_defined & varies
    return product.sum() * scale, is_defined


def _mean_absolute_cosine(vectors: Tensor) -> tuple[Tensor, Tensor]:
    """The value, and whether it is defined."""
    directions, alive = _directions(vectors[:, sample_units(vectors.shape[1])].contiguous())
    # The sum of |d_i . d_j| is that of d_i . pull_i, with pull_i the sum of sign(d_i . d_j) d_j, and its gradient is
    # 2 pull_i. So the cosines, half a gigabyte for a 3x3 convolution of 512 channels, need not be kept.
    pulls = []
    for block in directions.detach().split(max(1, _BLOCK_ENTRIES // directions.shape[1] ** 2)):
        signs = (block @ block.mT).sign_()
        signs.diagonal(dim1=1, dim2=2).zero_()
        pulls.append(signs @ block)
    sums = (directions * torch.cat(pulls)).sum((1, 2))
    counts = alive.sum(1)
    means = (2 * sums - sums.detach()) / (counts * (counts - 1)).clamp(min=1)
    return _mean(means, counts > 1), (counts > 1).any()
