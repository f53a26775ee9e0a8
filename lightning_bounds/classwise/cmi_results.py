"""Supersample bounds as results, and what follows from them: sub-tasks, and means over supersamples."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, is_dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


@dataclass(frozen=True)
class PermutedBounds:
    """What the three estimates read when the masks are shuffled over the runs: their bias. Diagnostics."""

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
        weights = torch.as_tensor(subtask_weights, dtype=torch.float64).to(self.gap.device)
        if weights.shape != self.gap.shape or not bool((weights >= 0).all() and 0 < weights.sum() < math.inf):
            raise ValueError(
                f"`subtask_weights` must be {self.gap.numel()} finite numbers, none negative and not all 0; got "
                f"{subtask_weights!r}."
            )
        if absent := ((weights > 0) & (self.size == 0)).nonzero().flatten().tolist():
            raise ValueError(f"The classes {absent} have no examples in the supersample. Give them the weight 0.")
        mixed = combined([self], lambda values: (values[0].nan_to_num() * weights).sum() / weights.sum())
        whole = (self.train.nan_to_num() * self.size).sum() / self.size.sum()
        return SubtaskBounds(**vars(mixed), train_shift=mixed.train - whole)


@dataclass(frozen=True)
class SubtaskBounds(CmiBounds):
    """One number in each field. `train_shift` is the sub-task's training loss minus that of the whole training set.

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
        return cls(combined(each, lambda values: values.nanmean(0)), combined(each, _spread), tuple(each))


def _spread(values: Tensor) -> Tensor:
    freedom = ((~values.isnan()).sum(0) - 1).clamp(min=0)
    return ((values - values.nanmean(0)).square().nansum(0) / freedom).sqrt()


def combined(results: Sequence[T], reduce: Callable[[Tensor], Tensor]) -> T:
    """A result of the same kind, whose every tensor is `reduce` of the stacked ones."""
    parts: list[Any] = list(results)
    if not is_dataclass(parts[0]):
        return reduce(torch.stack(parts))  # type: ignore[return-value]
    values = {f.name: combined([getattr(part, f.name) for part in parts], reduce) for f in fields(parts[0])}
    return type(results[0])(**values)
