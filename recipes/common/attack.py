"""A projected-gradient attack in l-infinity, to try certificates against."""

import torch
from torch import Tensor, nn


def survives(model: nn.Module, inputs: Tensor, labels: Tensor, radii: Tensor, steps: int = 40) -> Tensor:
    """Which examples stay correct at every point tried within their own radius. Pixels may leave [0, 1]."""
    radii = radii.view(-1, *[1] * (inputs.ndim - 1)).to(inputs)
    offset = torch.zeros_like(inputs)
    survived = torch.ones_like(labels, dtype=torch.bool)
    for step in range(steps + 1):
        logits = model(inputs + offset.requires_grad_())
        survived &= logits.argmax(1) == labels
        rival = logits.scatter(1, labels[:, None], -torch.inf).amax(1)
        (gradient,) = torch.autograd.grad((rival - logits.gather(1, labels[:, None])[:, 0]).sum(), offset)
        offset = (offset.detach() + gradient.sign() * radii * 2 / (step + 2)).clamp(-radii, radii)
    return survived
