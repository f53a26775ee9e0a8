"""Calls of known losses and metrics, whose arguments say which of a step's tensors are scores and targets."""

import inspect
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from torch import Tensor
from torch.nn import functional
from torchmetrics import Metric

from lightning_bounds.graph.nodes import Node
from lightning_bounds.targets.outcomes import Form


class Criterion(IntEnum):
    """What a step judges its scores with. An earlier kind identifies class scores more reliably."""

    LOSS = 0
    METRIC = 1
    COMPARISON = 2
    HAND_WRITTEN = 3
    REGRESSION = 4


@dataclass(frozen=True)
class CriterionCall:
    """The arguments of one call of a loss or metric. `are_probabilities` is None if the call does not say."""

    kind: Criterion
    name: str
    scores: Tensor
    targets: Tensor
    are_probabilities: bool | None = None
    ignore_index: int | None = None
    is_binary: bool = False
    loss: Tensor | None = None
    weight: Tensor | None = None
    threshold: float | None = None
    top_k: int | None = None


@dataclass(frozen=True)
class Candidate:
    """Possible scores and targets, as recorded computations.

    If the criterion was given predicted classes, `predictions` is their node and `decisions` their values. `form` and
    `mask` are set where an experiment has shown them.
    """

    criterion: CriterionCall
    scores: Node
    targets: Node | None
    predictions: Node | None = None
    decisions: Tensor | None = None
    form: Form | None = None
    mask: tuple[Node, bool] | None = None

    @property
    def is_binary(self) -> bool:
        """Whether each score is a separate yes-or-no prediction."""
        decides_each = self.decisions is not None and self.decisions.numel() == self.criterion.scores.numel()
        return self.criterion.is_binary or decides_each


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


def loss_call(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], loss: Any = None) -> CriterionCall | None:
    if function not in _CLASSIFICATION_LOSSES and function not in _REGRESSION_LOSSES:
        return None
    given = inspect.signature(function).bind(*args, **kwargs).arguments
    scores, targets = given["input"], given["target"]
    if function in _REGRESSION_LOSSES:
        return CriterionCall(Criterion.REGRESSION, function.__name__, scores, targets)
    are_probabilities, is_binary = _CLASSIFICATION_LOSSES[function]
    options = are_probabilities, given.get("ignore_index"), is_binary, loss, given.get("weight")
    return CriterionCall(Criterion.LOSS, function.__name__, scores, targets, *options)


def metric_call(metric: Metric, args: tuple[Any, ...], kwargs: dict[str, Any]) -> CriterionCall | None:
    tensors = [*args, *(kwargs[name] for name in ("preds", "target") if name in kwargs)]
    family = [base for base in type(metric).__mro__ if base.__module__.startswith("torchmetrics.classification")]
    if not family or len(tensors) != 2 or not all(isinstance(tensor, Tensor) for tensor in tensors):
        return None
    is_binary = any(base.__name__.startswith(("Binary", "Multilabel")) for base in family)
    options: dict[str, Any] = {name: getattr(metric, name, None) for name in ("ignore_index", "threshold", "top_k")}
    return CriterionCall(
        Criterion.METRIC, type(metric).__name__, tensors[0], tensors[1], is_binary=is_binary, **options
    )
