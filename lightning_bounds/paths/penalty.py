"""A path-norm penalty to add to a training loss."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from lightning_bounds.graph.inputs import Arguments
from lightning_bounds.graph.kept import kept_capture, uncompiled
from lightning_bounds.isolation.devices import moved
from lightning_bounds.paths.numbers.logarithms import log_sum
from lightning_bounds.paths.path_graph import PathGraph


def path_norm_penalty(model: nn.Module, example_input: Any) -> Tensor:
    """`ln(1 + l1 path-norm)` up to the logits, differentiable in the weights. A diagnostic to add to a loss.

    The logarithm keeps it in range at any depth, and makes one coefficient suit networks of different size. The
    capture is made at the first call, and renewed when the model, an example's shape or a non-tensor argument changes.

    Args:
        model: A module that has a path-norm.
        example_input: A batch. The result holds for examples of its shape and type, with its non-tensor arguments.

    Returns:
        A scalar tensor. Its gradient also reaches the weights before a `detach` or in a `no_grad` block.

    >>> model, x = nn.Linear(3, 2), torch.randn(8, 3)
    >>> loss = model(x).square().mean() + 0.1 * path_norm_penalty(model, x)
    >>> loss.backward()
    """
    return uncompiled(_penalty)(model, example_input)


def _capture(model: nn.Module, inputs: Arguments) -> PathGraph:
    return PathGraph(model, inputs, to_logits=True)


def _penalty(model: nn.Module, example_input: Any) -> Tensor:
    paths = kept_capture(model, example_input, _capture).current()
    with paths.computing(with_gradients=torch.is_grad_enabled()):
        log_norm = log_sum(paths.log_output_sums(1.0)) - math.log(paths.examples)
        penalty = torch.nn.functional.softplus(log_norm, threshold=50)
    return moved(
        penalty, paths.graph.device, torch.promote_types(paths.graph.outputs[0].dtype or torch.float32, torch.float32)
    )
