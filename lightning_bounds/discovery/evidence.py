"""The calls in a step that reveal which tensors are scores and which are targets."""

import inspect
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from torch import Tensor
from torch.nn import functional
from torchmetrics import Metric

from lightning_bounds.graph.nodes import Node


class Witness(IntEnum):
    """What kind of call it was, most telling first."""

    LOSS = 0
    METRIC = 1
    COMPARISON = 2
    REGRESSION = 3


@dataclass(frozen=True)
class Sighting:
    """Scores and targets as they reached a loss or metric. `are_probabilities` is None if the call does not say."""

    witness: Witness
    name: str
    scores: Tensor
    targets: Tensor
    are_probabilities: bool | None = None
    ignore_index: int | None = None
    is_binary: bool = False
    loss: Tensor | None = None
    weight: Tensor | None = None


@dataclass(frozen=True)
class Evidence:
    """A sighting, with the recorded computations that gave its scores and targets, and the classes it predicted."""

    sighting: Sighting
    scores: Node
    targets: Node | None
    decisions: Tensor | None

    @property
    def is_binary(self) -> bool:
        """Whether each score is judged by itself."""
        decides_each = self.decisions is not None and self.decisions.numel() == self.sighting.scores.numel()
        return self.sighting.is_binary or decides_each


_CLASSIFICATION_LOSSES: dict[Any, tuple[bool, bool]] = {  # takes probabilities, is binary
    functional.cross_entropy: (False, False),
    functional.nll_loss: (False, False),
    functional.multi_margin_loss: (False, False),
    functional.binary_cross_entropy_with_logits: (False, True),
    functional.binary_cross_entropy: (True, True),
    functional.multilabel_soft_margin_loss: (False, True),
}
_REGRESSION_LOSSES = {
    functional.mse_loss,
    functional.l1_loss,
    functional.smooth_l1_loss,
    functional.huber_loss,
    functional.poisson_nll_loss,
    functional.gaussian_nll_loss,
}


def loss_sighting(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], loss: Any = None) -> Sighting | None:
    if function not in _CLASSIFICATION_LOSSES and function not in _REGRESSION_LOSSES:
        return None
    given = inspect.signature(function).bind(*args, **kwargs).arguments
    scores, targets = given["input"], given["target"]
    if function in _REGRESSION_LOSSES:
        return Sighting(Witness.REGRESSION, function.__name__, scores, targets)
    are_probabilities, is_binary = _CLASSIFICATION_LOSSES[function]
    options = are_probabilities, given.get("ignore_index"), is_binary, loss, given.get("weight")
    return Sighting(Witness.LOSS, function.__name__, scores, targets, *options)


def metric_sighting(metric: Metric, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Sighting | None:
    tensors = [*args, *(kwargs[name] for name in ("preds", "target") if name in kwargs)]
    family = [base for base in type(metric).__mro__ if base.__module__.startswith("torchmetrics.classification")]
    if not family or len(tensors) != 2 or not all(isinstance(tensor, Tensor) for tensor in tensors):
        return None
    is_binary = any(base.__name__.startswith(("Binary", "Multilabel")) for base in family)
    ignore_index = getattr(metric, "ignore_index", None)
    return Sighting(Witness.METRIC, type(metric).__name__, tensors[0], tensors[1], None, ignore_index, is_binary)
