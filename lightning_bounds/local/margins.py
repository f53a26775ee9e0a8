"""A classifier's margins, as objectives to bound."""

import torch
from torch import Tensor

from lightning_bounds.errors import CannotMeasureError
from lightning_bounds.local.network import LayeredNetwork
from lightning_bounds.local.passes import Objective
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
