"""Initialises every linear layer and convolution of a model in one call."""

import math
import warnings
from collections import Counter
from typing import Any, Literal, get_args

import torch
from torch import Generator, nn
from torch.nn.utils import parametrize, prune

from lightning_bounds import torch_access
from lightning_bounds.arguments import checked_number
from lightning_bounds.gaussian import ensembles
from lightning_bounds.gaussian.activations import as_activation
from lightning_bounds.gaussian.criticality import MeanField, edge_of_chaos, mean_field
from lightning_bounds.gaussian.low_rank import LowRank
from lightning_bounds.gaussian.residual import Branch, guessed_branches, owners, residual_branches
from lightning_bounds.graph.adjacency import find_layers
from lightning_bounds.graph.capture import Graph, Network
from lightning_bounds.graph.nodes import ancestors
from lightning_bounds.program.activations import Elementwise

Ensemble = Literal["normal", "uniform", "orthogonal", "low_rank", "block_sparse"]
_UNSTRUCTURED = {"normal": ensembles.normal_, "uniform": ensembles.uniform_, "orthogonal": ensembles.orthogonal_}


def edge_of_chaos_(
    model: nn.Module,
    activation: str | Elementwise,
    *,
    bias_variance: float | None = None,
    weight_variance: float | None = None,
    ensemble: Ensemble | None = None,
    density: float | None = None,
    rank_fraction: float | None = None,
    keep_structure: bool = False,
    structured_first_layer: bool = False,
    scale_branches: bool = False,
    example_input: Any = None,
    generator: Generator | None = None,
) -> MeanField:
    """Initialise all linear layers and convolutions at the edge of chaos, where gradients keep their size with depth.

    The theory is that of a plain stack, so residual branches get a warning unless they are scaled. Embeddings, norms,
    recurrent layers and `nn.MultiheadAttention` are left as they are. If this raises, no weight has changed.

    Args:
        model: Changed in place.
        activation: The model's activation, by name or as a callable.
        bias_variance: By default 0 for ReLU and leaky ReLU, and 0.05 for the others.
        weight_variance: Replaces the critical value, to start ordered or chaotic.
        ensemble: The distribution of the weights after the first layer; `normal` by default.
        density: For `block_sparse`, the share of its inputs that each unit reads; 0.25 by default.
        rank_fraction: For `low_rank`, the rank as a share of the full one; 0.25 by default. The last layer's is that
            share of its inputs, so that a few outputs stay independent.
        keep_structure: Hold the zeros with `torch.nn.utils.prune`, or the rank with a parametrization. Build the
            optimizer afterwards, and make the same call before loading a checkpoint.
        structured_first_layer: Draw the first layer from `ensemble` too. By default it is iid, as the Gaussian-process
            limit requires.
        scale_branches: Shrink each of L residual branches by 1 / L, shared evenly among its layers. If a norm ends the
            branch, set that norm's weight to 1 / L instead. This needs `example_input`.
        example_input: A batch, to find the first and last layers and the residual branches by the data flow. Without
            it, the order of registration decides, and branches are looked for on a made-up input.
        generator: The source of all random numbers.
    Returns: The variances before any scaling, with the fixed point, chi and depth scale that a plain stack has there.

    >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 8))
    >>> edge_of_chaos_(model, "relu", ensemble="block_sparse", keep_structure=True).weight_variance
    2.0
    >>> float(model[2].weight_mask.mean())
    0.25
    """
    if ensemble is None and (density is not None or rank_fraction is not None or keep_structure):
        raise ValueError(
            '`density`, `rank_fraction` and `keep_structure` need `ensemble="block_sparse"` or `ensemble="low_rank"`.'
        )
    if ensemble is None and structured_first_layer:
        raise ValueError('`structured_first_layer` needs an `ensemble` to draw it from, such as "block_sparse".')
    if scale_branches and example_input is None:
        raise ValueError("`scale_branches` finds the branches by running the model. Pass a batch as `example_input`.")
    ensemble = "normal" if ensemble is None else ensemble
    if ensemble not in get_args(Ensemble):
        raise ValueError(f"`ensemble` must be one of {get_args(Ensemble)}, got {ensemble!r}.")
    if keep_structure and ensemble == "orthogonal":
        warnings.warn("`keep_structure` keeps zeros or a rank. Training will not keep orthogonality.", stacklevel=2)
    density = checked_number("density", 0.25 if density is None else density, above=0, most=1)
    rank_fraction = checked_number("rank_fraction", 0.25 if rank_fraction is None else rank_fraction, above=0, most=1)
    f = as_activation(activation)
    if bias_variance is None:
        bias_variance = 0.05 if f.slopes is None else 0.0
    if weight_variance is None:
        point = edge_of_chaos(f, bias_variance)
    else:
        point = mean_field(f, weight_variance=weight_variance, bias_variance=bias_variance)
    layers = _layers(model, keeps_structure=keep_structure and ensemble not in _UNSTRUCTURED)
    graph = None if example_input is None else Network(model).capture(example_input)
    first, last = _first_and_last(list(layers), graph)
    iid = set() if structured_first_layer else first
    if point.bias_variance and (bare := [name for m, name in layers.items() if m.bias is None and m not in last]):
        raise ValueError(
            f"These layers have no bias, so they cannot have bias variance {point.bias_variance:g}: {bare}. "
            "Give them one, or pass `bias_variance=0`."
        )
    branches = [] if graph is None else residual_branches(graph)
    scaled = [branch for branch in branches if scale_branches and _can_scale(branch, layers)]
    unscaled = guessed_branches(model) if graph is None else [b.module for b in branches if b not in scaled]
    if unscaled:
        warnings.warn(_about_unscaled(unscaled, point, was_asked=scale_branches), stacklevel=2)
    share = 1 / max(1, len(branches))
    # A layer in nested branches takes the smallest of its factors, that of the shallowest branch.
    deepest_first = sorted((branch for branch in scaled if branch.depth), key=lambda branch: -branch.depth)
    factors = {layer: share ** (1 / branch.depth) for branch in deepest_first for layer in branch.layers}
    for norm in (norm for branch in scaled for norm in branch.norms):
        nn.init.constant_(norm.get_parameter("weight"), share)
    for layer in sorted(layers, key=lambda layer: layer in iid):  # A weight tied to a first layer ends up iid.
        weight = layer.weight
        variance = point.weight_variance * weight[0].numel() / _fan_in(layer) * factors.get(layer, 1) ** 2
        if layer in iid or ensemble in _UNSTRUCTURED:
            draw = ensembles.uniform_ if ensemble == "uniform" else ensembles.normal_
            (draw if layer in iid else _UNSTRUCTURED[ensemble])(weight, weight_variance=variance, generator=generator)
        elif ensemble == "block_sparse":
            mask = ensembles.masked_normal_(weight, density, variance, generator)
            if keep_structure:
                with torch.no_grad():  # `copy.deepcopy` refuses a masked weight that has a graph.
                    prune.custom_from_mask(layer, "weight", mask)
        else:
            full = min(len(weight), weight[0].numel())
            rank = min(full, max(1, round(rank_fraction * (weight[0].numel() if layer in last else full))))
            ensembles.low_rank_(weight, rank, weight_variance=variance, generator=generator)
            if keep_structure and rank < full:
                parametrize.register_parametrization(layer, "weight", LowRank(weight.shape, rank))
        if layer.bias is not None:
            bias = ensembles.scratch_like(layer.bias, generator).normal_(generator=generator)
            with torch.no_grad():
                layer.bias.copy_(bias * (math.sqrt(point.bias_variance) * (share if layer in factors else 1)))
    return point


def _can_scale(branch: Branch, layers: dict[Any, str]) -> bool:
    if branch.depth:
        return bool(branch.layers) and branch.layers <= layers.keys()
    return bool(branch.norms) and all("weight" in torch_access.parameter_table(norm) for norm in branch.norms)


def _about_unscaled(modules: list[str], point: MeanField, *, was_asked: bool) -> str:
    names = list(dict.fromkeys(modules))
    advice = (
        "They end in something that is not drawn here, such as attention or a norm without weights. Scale those."
        if was_asked
        else "Pass `scale_branches=True` with an `example_input`."
    )
    return (
        f"The model has residual branches that are not scaled, in {', '.join(names[:3])}{', ...' * (len(names) > 3)}. "
        f"chi = {point.chi:.3g} describes a plain stack, and not this model: each branch adds its variance to that of "
        f"its skip connection, which can double it in every block. {advice}"
    )


def _layers(model: nn.Module, *, keeps_structure: bool) -> dict[Any, str]:
    modules = {module: name or type(module).__name__ for name, module in Network(model).root.named_modules()}
    in_attention = {module.out_proj for module in modules if isinstance(module, nn.MultiheadAttention)}
    layers: dict[Any, str] = {
        module: name
        for module, name in modules.items()
        if isinstance(module, nn.Linear | torch_access.Convolution) and module not in in_attention
    }
    if not layers:
        raise ValueError("The model has no linear layer or convolution to initialise.")
    holders = Counter(id(parameter) for module in modules for parameter in module.parameters(recurse=False))
    for layer, name in layers.items():
        if not {"weight", "bias"} <= torch_access.parameter_table(layer).keys():
            raise ValueError(f"`{name}` is already pruned or parametrized. Initialise the model before that.")
        if nn.parameter.is_lazy(layer.weight) or layer.weight.is_meta or not layer.weight.numel():
            raise ValueError(f"`{name}` has no weights yet. Materialise it, or run one batch through a lazy model.")
        if not layer.weight.is_floating_point() or hasattr(layer.weight, "full_tensor"):
            raise ValueError(f"`{name}` is complex, quantized or sharded. Initialise the plain model first.")
        if keeps_structure and holders[id(layer.weight)] > 1:
            raise ValueError(f"`{name}` shares its weight, and `keep_structure` would untie it. Pass False.")
    return layers


def _first_and_last(layers: list[Any], graph: Graph | None) -> tuple[set[Any], set[Any]]:
    """The layers that no other one feeds, and those that feed no other."""
    if graph is None:
        return {layers[0]}, {layers[-1]}
    applied = {layer.node: owners(layer.weight) for layer in find_layers(graph)}
    feeding = set(ancestors(operand for node in applied for operand in node.operands))
    fed = set()
    for node in graph.nodes:
        if any(operand in applied or operand in fed for operand in node.operands):
            fed.add(node)
    first = {owner for node, found in applied.items() if node not in fed for owner in found}
    return first, {owner for node, found in applied.items() if node not in feeding for owner in found}


def _fan_in(layer: Any) -> float:
    """How many inputs an output reads. For a transposed convolution with a stride, that is an average."""
    if not getattr(layer, "transposed", False):
        return float(layer.weight[0].numel())
    return float(layer.in_channels / layer.groups * math.prod(layer.kernel_size) / math.prod(layer.stride))
