"""A classifier's margins, as objectives to bound."""

import torch
from torch import Tensor

from lightning_bounds.errors import CannotMeasureError
from lightning_bounds.local.layers.linear import Weighted
from lightning_bounds.local.network import LayeredNetwork
from lightning_bounds.local.passes import BATCH_ENTRIES, Objective, State
from lightning_bounds.local.region import Ball
from lightning_bounds.paths.captured import CapturedPaths
from lightning_bounds.paths.logits import require_logits


def logit_count(paths: CapturedPaths) -> int:
    """How many logits the model gives for one example."""
    if len(paths.graph.outputs) != 1:
        raise CannotMeasureError("The model returns several tensors. Wrap it so that it returns only the logits.")
    shape = paths.graph.outputs[0].shape
    is_by_example = paths.examples == 1 or shape[:1] == (paths.examples,)
    if not is_by_example or sum(size > 1 for size in shape) > 1 + (paths.examples > 1):
        raise CannotMeasureError("The logits must be one vector per example, with any final softmax over all of it.")
    require_logits(paths)
    return shape.numel() // paths.examples


def margins(network: LayeredNetwork, labels: Tensor, logits: int) -> Objective:
    """The label's logit less each other one. A single logit is that of class 1 against 0."""
    own = labels.view(-1, 1, 1)
    if logits == 1:
        return Objective(network.output, torch.zeros_like(own), (2 * own - 1).to(network.dtype))
    others = torch.arange(logits - 1, device=labels.device).view(1, -1, 1)
    entries = torch.cat(torch.broadcast_tensors(own, others + (others >= own)), 2)
    signs = torch.tensor([1.0, -1.0], dtype=network.dtype, device=labels.device)
    return Objective(network.output, entries, signs.expand_as(entries))


def interval_margins(network: LayeredNetwork, labels: Tensor, logits: int, state: State) -> Tensor:
    """Lower bounds on the `margins`, from the box before the last layer."""
    last = network.output
    is_matrix = isinstance(last, Weighted) and last.mapping is not None and last.mapping.is_matrix
    # A ball's bound takes memory for each example, row and entry, even where the examples share the rows.
    can_share = is_matrix and not isinstance(state.boxes[last.operands[0]], Ball)
    if not (can_share and logits > 1 and logits**2 <= min(width := last.operands[0].size, BATCH_ENTRIES // width)):
        return network.lower_bounds(margins(network, labels, logits), state, by_intervals=True)
    # With few classes, one matrix product for every label's margins is faster than coefficients for each example.
    _, entries, signs = margins(network, torch.arange(logits, device=labels.device), logits)
    every = Objective(last, entries.reshape(1, -1, 2), signs.reshape(1, -1, 2))
    bounds = network.sweep(every, state, by_intervals=True).view(len(labels), logits, -1)
    return bounds[torch.arange(len(labels), device=labels.device), labels]
