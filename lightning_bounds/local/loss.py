"""A loss that trains a classifier towards a certificate."""

from typing import Any

import torch
from torch import Tensor, nn

from lightning_bounds.errors import CannotMeasureError
from lightning_bounds.graph.capture import Network
from lightning_bounds.graph.inputs import Arguments
from lightning_bounds.graph.kept import kept_capture, uncompiled
from lightning_bounds.local.examples import Examples
from lightning_bounds.local.limits import InputRange, checked_threat
from lightning_bounds.local.margins import logit_count, margins
from lightning_bounds.local.network import LayeredNetwork
from lightning_bounds.local.verifier import working_type
from lightning_bounds.paths.path_graph import PathGraph
from lightning_bounds.targets.labels import classification


def certified_loss(
    model: nn.Module,
    inputs: Any,
    targets: Tensor,
    radius: float | Tensor,
    *,
    input_range: InputRange | None = None,
) -> Tensor:
    """The mean of an upper bound on each example's worst cross-entropy within an l-infinity radius, for training.

    It is the cross-entropy of the margins' interval bounds (Gowal et al. 2018), and the plain one at radius 0. Let
    the radius rise from 0 over the first 40% or so of the run. Unlike `certify`, it does not allow for rounding.

    The model is taken in eval mode: dropout is off, and BatchNorm uses its running statistics, which only a forward
    pass of your own updates. The capture is made at the first call, and renewed when the model or a shape changes.

    Args:
        model: A classifier made of supported operators. It gives logits, or one logit for two classes.
        inputs: A batch: a tensor, or a tuple or dict of arguments. Only the first floating-point tensor moves.
        targets: The class of each example.
        radius: In the units of the model's input; one number, a vector with one per example, or a tensor
            with more axes that broadcasts against the inputs.
        input_range: The lowest and highest value of an input, such as (0, 1). Each may be a tensor that broadcasts
            against the inputs. By default there is no limit.

    Returns:
        A scalar tensor, differentiable in the weights.

    >>> model, x, labels = nn.Linear(3, 2), torch.rand(8, 3), torch.randint(2, (8,))
    >>> loss = certified_loss(model, x, labels, 0.1, input_range=(0, 1))
    >>> bool(loss > nn.functional.cross_entropy(model(x), labels))
    True
    """
    return uncompiled(_loss)(model, inputs, targets, radius, input_range)


def _capture(model: nn.Module, inputs: Arguments) -> tuple[PathGraph, dict[Any, dict[Any, Any]]]:
    return PathGraph(model, inputs, to_logits=True), {}


def _loss(model: nn.Module, inputs: Any, targets: Tensor, radius: Any, input_range: InputRange | None) -> Tensor:
    threat, ends = checked_threat("linf", input_range)
    graph, tables = kept_capture(model, inputs, _capture)
    if (paths := graph.current()) not in tables:
        tables.clear()
    with paths.computing(with_gradients=torch.is_grad_enabled()):
        network = LayeredNetwork(paths, working_type(paths), tables.setdefault(paths, {}), with_rounding=False)
        examples = Examples.checked(paths, Network(model).arguments(inputs), radius, threat, ends)
        logits = logit_count(paths)
        if len(targets := torch.atleast_1d(torch.as_tensor(targets))) != len(examples):
            raise CannotMeasureError(
                f"Got {len(targets)} targets for {len(examples)} examples; each needs exactly one."
            )
        labels = classification(torch.zeros(len(examples), logits, device=network.device), targets)[1].clone()
        state = network.intervals(examples.given(network))
        bounds = network.sweep(margins(network, labels, logits), state, by_intervals=True)
        return torch.nn.functional.pad(-bounds, (1, 0)).logsumexp(1).mean()
