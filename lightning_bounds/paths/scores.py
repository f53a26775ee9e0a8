"""Path-magnitude scores, and the masks that prune by them."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lightning_bounds.arguments import checked_number, plain
from lightning_bounds.errors import ConfigurationError
from lightning_bounds.graph.adjacency import find_layers, read_outside_layers
from lightning_bounds.graph.capture import Graph
from lightning_bounds.graph.nodes import ModuleTensor, Node, ancestors, evaluate
from lightning_bounds.isolation.devices import moved
from lightning_bounds.paths.calibration import calibrated_output_sums
from lightning_bounds.paths.captured import CapturedPaths
from lightning_bounds.paths.domains.norm import PathSums
from lightning_bounds.program.steps import Linear, Step

# The whole gradient of a larger weight would cost more in fresh memory than its layer does in arithmetic.
_LARGE_WEIGHT = 1 << 23


class _ScoreInPlace(torch.autograd.Function):
    """Passes on a block of magnitudes. The backward pass toward `anchor` multiplies the block by its gradient."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, block: Tensor) -> Tensor:
        ctx.block = block.data
        return block.data

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None]:
        ctx.block.mul_(gradient)
        return None, None


class _InBlocks:
    """The magnitudes of a large weight that one layer uses. They turn into its scores a block of rows at a time."""

    def __init__(self, magnitudes: Tensor, anchor: Tensor) -> None:
        self._magnitudes, self._anchor = magnitudes, anchor
        self.shape, self.device = magnitudes.shape, magnitudes.device

    def split(self, rows: int) -> Iterator[Tensor]:
        # Lazily: autograd works back in the order of creation, and so frees each block's gradient before the next.
        return (_ScoreInPlace.apply(self._anchor, block) for block in self._magnitudes.split(rows))


def scored_weights(graph: Graph, modules: Mapping[str, nn.Module]) -> dict[Node, tuple[str, Node]]:
    """By each layer's node, the name and the node of the weight whose entries a mask would set to 0."""
    named = {layer.node: weight for layer in find_layers(graph) if (weight := layer.prunable_weight(modules))}
    elsewhere = {node for node in read_outside_layers(graph) if isinstance(node.function, ModuleTensor)}
    return {node: weight for node, weight in named.items() if elsewhere.isdisjoint(ancestors([weight[1]]))}


def checked_order(q: float) -> float:
    """The order of the path-norm behind the scores. Below 1, its derivative at a weight of 0 is infinite."""
    if (q := checked_number("q", q, above=0)) < 1:
        raise ConfigurationError(f"`q` must be at least 1, such as 1 or 2, got {q!r}.")
    return float(q)


def checked_calibration(calibrated: bool, q: float) -> bool:
    if not isinstance(calibrated := plain(calibrated), bool):
        raise ConfigurationError(f"`calibrated` must be True or False, got {calibrated!r}.")
    if calibrated and q != 2:
        raise ConfigurationError(
            f"`calibrated` matches squared path sums to variances, so it needs `q=2`; got q={q:g}."
        )
    return calibrated


def magnitude_scores(
    paths: CapturedPaths, dtype: torch.dtype | None = None, q: float = 1.0, calibrated: bool = False
) -> dict[str, Tensor]:
    """The scores of `path_magnitude_scores`, computed in `dtype` or wider."""
    q = checked_order(q)
    calibrated = checked_calibration(calibrated, q)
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
                leaves[name] = moved(weight.detach(), paths.device, dtype or paths.dtype).abs()
        in_blocks, anchor = _scored_in_blocks(paths, weights), torch.zeros((), device=paths.device, requires_grad=True)
        whole = [leaf.requires_grad_() for name, leaf in leaves.items() if name not in in_blocks]

        def read(step: Step) -> list[Any]:
            if isinstance(step, Linear) and step.origin in weights:
                name, node = weights[step.origin]
                if name in in_blocks:
                    return [_InBlocks(leaves[name], anchor)]
                return step.read_constants({node: leaves[name]})
            with torch.no_grad():
                constants = [None if value is None else value.detach() for value in step.read_constants({})]
            return [constants[0].abs()] if isinstance(step, Linear) and constants[0] is not None else constants

        sums = calibrated_output_sums(paths, read) if calibrated else paths.log_output_sums(q, read, dtype)
        log_norm = paths.per_example(sums) / q
        gradients = torch.autograd.grad(log_norm, [*whole, anchor], materialize_grads=True)
    for leaf, gradient in zip(whole, gradients, strict=False):
        leaf.detach().mul_(gradient)
    return {name: leaf.detach() for name, leaf in leaves.items()}


def _scored_in_blocks(paths: CapturedPaths, weights: Mapping[Node, tuple[str, Node]]) -> set[str]:
    """The names of the large weights that a single layer applies as they are, row by row."""
    uses = Counter(name for name, _ in weights.values())
    layers = (step for step in paths.program.steps if isinstance(step, Linear) and step.origin in weights)
    by_rows = (weights[s.origin] for s in layers if s.axis is not None and s.constants[0] is weights[s.origin][1])
    return {name for name, node in by_rows if uses[name] == 1 and node.shape.numel() > _LARGE_WEIGHT}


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
