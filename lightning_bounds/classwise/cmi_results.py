"""Supersample bounds as results, and what follows from them: sub-tasks, and means over supersamples."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_bounds.classwise.gaps import normalised_weights


@dataclass(frozen=True)
class PermutedBounds:
    """The three estimates with the masks shuffled over the runs, which shows their bias. Diagnostics."""

    delta_cmi_bound: Tensor
    e_cmi_bound: Tensor
    f_cmi_bound: Tensor


@dataclass(frozen=True)
class CmiBounds:
    """Float64 tensors indexed by class or group, NaN where it has no examples. Measurements, all of them.

    `gap` is the held-out loss minus `train`, the training loss, both averaged over the runs. Each bound limits the
    absolute gap if its information terms are exact; here they are estimated, so read it beside `permuted`.
    `size` is half the number of examples in the supersample.
    """

    gap: Tensor
    delta_cmi_bound: Tensor
    e_cmi_bound: Tensor
    f_cmi_bound: Tensor
    permuted: PermutedBounds
    train: Tensor
    size: Tensor

    def subtask(self, subtask_weights: Sequence[float] | Tensor) -> "SubtaskBounds":
        """The task with class shares Q, proportional to `subtask_weights`: sum_y Q(y) value_y of each field.

        The weights `self.size` give the ordinary gap.
        """
        weights = normalised_weights(subtask_weights, self.gap.numel()).to(self.gap.device)
        if absent := ((weights > 0) & (self.size == 0)).nonzero().flatten().tolist():
            raise ValueError(f"The classes {absent} have no examples in the supersample. Give them the weight 0.")
        mixed = _combined([self], lambda values: (values[0].nan_to_num() * weights).sum())
        whole = (self.train.nan_to_num() * self.size).sum() / self.size.sum()
        return SubtaskBounds(**vars(mixed), train_shift=mixed.train - whole)


@dataclass(frozen=True)
class SubtaskBounds(CmiBounds):
    """The bounds of a reweighted task, as scalars. `train_shift` is its training loss minus that of the whole set.

    So the sub-task's held-out error exceeds the whole training error by at most a bound plus `train_shift`.
    """

    train_shift: Tensor


@dataclass(frozen=True)
class CmiSummary:
    """The mean and the standard deviation over supersamples, and the bounds of each. One supersample has NaN spread."""

    mean: CmiBounds
    spread: CmiBounds
    each: tuple[CmiBounds, ...]

    @classmethod
    def of(cls, each: Sequence[CmiBounds]) -> "CmiSummary":
        """A class that a supersample lacks is summarised over the others."""
        if len({bounds.gap.shape for bounds in each}) != 1:
            raise ValueError("Expected the bounds of at least one supersample, all with the same `num_classes`.")
        return cls(_combined(each, lambda values: values.nanmean(0)), _combined(each, _spread), tuple(each))


def _spread(values: Tensor) -> Tensor:
    freedom = ((~values.isnan()).sum(0) - 1).clamp(min=0)
    return ((values - values.nanmean(0)).square().nansum(0) / freedom).sqrt()


def _combined(results: Sequence[Any], reduce: Callable[[Tensor], Tensor]) -> Any:
    """A result of the same class, in which each tensor is `reduce` of that field stacked over `results`."""
    if isinstance(first := results[0], Tensor):
        return reduce(torch.stack(list(results)))
    return type(first)(**{name: _combined([getattr(part, name) for part in results], reduce) for name in vars(first)})
