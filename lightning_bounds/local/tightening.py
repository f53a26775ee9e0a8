"""Tightens the boxes of hidden layers by linear bounds, where that improves a gate's relaxation."""

from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor

from lightning_bounds.local.ascent import PASSES_PER_STEP, Dual, ascend
from lightning_bounds.local.layers.base import Box, Layer
from lightning_bounds.local.layers.gates import Gate
from lightning_bounds.local.layers.linear import Weighted
from lightning_bounds.local.network import LayeredNetwork
from lightning_bounds.local.passes import Objective, Passes, State
from lightning_bounds.local.region import Ball

# Coefficients of about this many entries stay in a processor's cache.
_CACHED_ENTRIES = 1 << 19
# Lower bounds on a layer's entries times signs, where those are not 0.
Search = Callable[[Passes, Layer, State, Tensor], Tensor]


def _is_tight(network: LayeredNetwork, layer: Layer, region: Box) -> bool:
    """Whether intervals give this layer's exact range: at most one linear map lies between it and the input."""
    behind = [earlier for earlier in network.behind(layer) if earlier.operands]
    if not all(isinstance(earlier, Weighted) for earlier in behind):
        return False
    maps = [earlier.mapping for earlier in behind if earlier.mapping is not None]  # type: ignore[attr-defined]
    if isinstance(region, Ball):
        return not maps or (len(behind) == 1 and maps[0].has_plain_rows)
    return len(maps) <= 1


def _row_cost(network: LayeredNetwork, layer: Layer) -> int:
    patches = network.patches(layer)
    return network.row_cost(layer) if patches is None else patches.network.row_cost(patches.network.output)


def full_work(network: LayeredNetwork) -> int:
    """The work of tightening every hidden entry of one example from both sides."""
    return sum(2 * gate.operands[0].size * _row_cost(network, gate.operands[0]) for gate in network.gates[1:])


def tightened(network: LayeredNetwork, given: Mapping[Layer, Box], allowance: float, ascent_steps: int = 0) -> State:
    """Each layer's box, with about `allowance` work for each example and gate, spent on the widest entries first.

    With `ascent_steps`, as much again goes into optimising the bounds on the entries that are still unsettled.
    """
    region = given[network.input]

    def tighten(gate: Gate, state: State) -> None:
        layer = gate.operands[0]
        if _is_tight(network, layer, region):
            return
        for earlier in network.behind(layer):
            if isinstance(earlier, Gate):
                state.lines_of(earlier)
        rows = int(allowance / _row_cost(network, layer) / 2)
        searches: list[tuple[Search, int]] = [(_linear, rows)]
        if ascent_steps:
            searches.append((partial(_optimised, steps=ascent_steps), rows // (PASSES_PER_STEP * ascent_steps)))
        for search, count in searches:
            # One side settles most entries, and then the other is not needed.
            likely = torch.where(gate.needs_low_first(state.boxes[layer]), 1.0, -1.0).to(network.dtype)
            for side in (likely, -likely):
                signs = side * _widest(gate, state.boxes[layer], count)
                state.boxes[layer] = _narrowed(state.boxes[layer], signs, _search(search, network, layer, state, signs))

    if all(layer in given for layer in network.layers) and all(
        _is_tight(network, g.operands[0], region) for g in network.gates
    ):
        return State(dict(given))
    return network.intervals(given, tighten)


def _widest(gate: Gate, box: Box, count: int) -> Tensor:
    """A mask of at most `count` unsettled entries for each example."""
    is_wanted = gate.unsettled(box)
    if count >= is_wanted.shape[1]:
        return is_wanted
    widest = box.radius.where(is_wanted, -1.0).topk(count).indices
    return is_wanted & torch.zeros_like(is_wanted).scatter(1, widest, True)


def _narrowed(box: Box, signs: Tensor, found: Tensor) -> Box:
    """A bound that is NaN changes nothing, and a box that is NaN stays so."""
    low = found.where((signs > 0) & (found > box.low), box.low)
    return Box(low, (-found).where((signs < 0) & (-found < box.high), box.high), box.noise)


def _search(search: Search, network: LayeredNetwork, layer: Layer, state: State, signs: Tensor) -> Tensor:
    if (patches := network.patches(layer)) is None or not bool(signs.any()):
        return search(network, layer, state, signs)
    small = patches.network
    signs = signs.view(len(signs), small.output.size, -1).mT
    found, small.work = torch.empty_like(signs), 0
    for examples, positions, own in patches.pieces(state):
        chosen = signs[examples, positions]
        found[examples, positions] = search(small, small.output, own, chosen.flatten(0, 1)).reshape(chosen.shape)
    network.work += small.work
    return found.mT.flatten(1)


def _linear(network: Passes, layer: Layer, state: State, signs: Tensor) -> Tensor:
    counts, order = (signs != 0).sum(1).sort(descending=True, stable=True)
    found, widest = torch.full_like(signs, -torch.inf), max(earlier.size for earlier in network.behind(layer))
    first, listed = 0, counts.tolist()
    # Examples with about as many wanted entries go together, since each gets as many rows as the first.
    while first < len(listed) and listed[first]:
        examples = order[first : first + max(1, _CACHED_ENTRIES // (listed[first] * widest))]
        own = signs[examples]
        entries = own.abs().topk(listed[first], sorted=False).indices
        objective = Objective(layer, entries[..., None], own.gather(1, entries)[..., None])
        found[examples[:, None], entries] = network.lower_bounds(objective, state.take(examples))
        first += len(examples)
    return found


def _optimised(network: Passes, layer: Layer, state: State, signs: Tensor, steps: int) -> Tensor:
    found, wanted = torch.full_like(signs, -torch.inf), signs.nonzero()
    for part in wanted.split(max(1, network.batch_size // 2)) if len(wanted) else ():
        examples, entries = part.unbind(1)
        objective = Objective(layer, entries.view(-1, 1, 1), signs[examples, entries].view(-1, 1, 1))
        own = state.take(examples)
        found[examples, entries] = ascend(network, objective, own, Dual.initial(network, layer, own), steps)[0]
    return found
