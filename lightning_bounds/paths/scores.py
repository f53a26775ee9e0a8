"""Path-magnitude scores, and the masks that prune by them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lightning_bounds.graph.adjacency import find_layers, read_outside_layers
from lightning_bounds.graph.capture import Graph
from lightning_bounds.graph.nodes import ModuleTensor, Node, ancestors, evaluate
from lightning_bounds.isolation.devices import moved
from lightning_bounds.paths.captured import CapturedPaths
from lightning_bounds.paths.domains.norm import PathSums
from lightning_bounds.program.steps import Linear, Step


def scored_weights(graph: Graph, modules: Mapping[str, nn.Module]) -> dict[Node, tuple[str, Node]]:
    """By each layer's node, the name and the node of the weight whose entries a mask would set to 0."""
    named = {layer.node: weight for layer in find_layers(graph) if (weight := layer.prunable_weight(modules))}
    elsewhere = {node for node in read_outside_layers(graph) if isinstance(node.function, ModuleTensor)}
    return {node: weight for node, weight in named.items() if elsewhere.isdisjoint(ancestors([weight[1]]))}


def magnitude_scores(paths: CapturedPaths, dtype: torch.dtype | None = None) -> dict[str, Tensor]:
    """The scores of `path_magnitude_scores`, computed in `dtype` or wider."""
    paths.require(PathSums)
    weights = scored_weights(paths.graph, paths.modules)
    if not weights:
        return {}
    with paths.computing(with_gradients=True):
        leaves: dict[str, Tensor] = {}
        for name, node in weights.values():
            if name not in leaves:
                with torch.no_grad():
                    weight = evaluate([node])[0]
                leaves[name] = moved(weight.detach(), paths.device, dtype or paths.dtype).abs().requires_grad_()

        def read(step: Step) -> list[Any]:
            if isinstance(step, Linear) and step.origin in weights:
                name, node = weights[step.origin]
                return step.read_constants({node: leaves[name]})
            with torch.no_grad():
                constants = [None if value is None else value.detach() for value in step.read_constants({})]
            return [constants[0].abs()] if isinstance(step, Linear) and constants[0] is not None else constants

        log_norm = paths.per_example(paths.log_output_sums(1.0, read, dtype))
        gradients = torch.autograd.grad(log_norm, list(leaves.values()), materialize_grads=True)
    return {
        name: leaf.detach().mul_(gradient) for (name, leaf), gradient in zip(leaves.items(), gradients, strict=True)
    }


def masks_for(
    scores: Mapping[str, Tensor], amount: float, kept: Mapping[str, Tensor] | None = None
) -> dict[str, Tensor]:
    """True for the weights that stay when the share `amount` with the lowest scores, over all layers, goes.

    Weights that `kept` has already dropped go first. Ties go in order of position.
    """
    ranked = [
        s.cpu().masked_fill(~kept[name].cpu(), -1) if kept and name in kept else s.cpu() for name, s in scores.items()
    ]
    flat = torch.cat([score.flatten() for score in ranked])
    stays = torch.ones_like(flat, dtype=torch.bool)
    stays[flat.argsort(stable=True)[: round(amount * len(flat))]] = False
    parts = stays.split([score.numel() for score in ranked])
    return {name: part.view(score.shape).clone() for name, part, score in zip(scores, parts, ranked, strict=True)}
