"""Supersample bounds as results, and what follows from them: error bars, sub-tasks, and means over supersamples."""

from collections.abc import Callable, Sequence
from dataclasses import InitVar, dataclass, field, fields, replace
from typing import Any

import torch
from torch import Tensor

from lightning_bounds.arguments import checked_integer, checked_number, plain
from lightning_bounds.classwise.cmi_error_bars import ByBound, ErrorBars, WeightedRuns, error_bars
from lightning_bounds.classwise.gaps import normalised_weights


@dataclass(frozen=True)
class PermutedBounds(ByBound):
    """The three estimates with the masks shuffled over the runs, which shows their bias. Diagnostics."""


@dataclass(frozen=True)
class CmiBounds:
    """Float64 tensors indexed by class or group, NaN where it has no examples. Measurements, all of them.

    `gap` is the held-out loss minus `train`, the training loss, both averaged over the runs. Each bound limits the
    absolute gap if its information terms are exact; here they are estimated, so read it beside `permuted`.
    `size` is half the number of examples in the supersample or, with known probabilities, half the expected number.
    """

    gap: Tensor
    delta_cmi_bound: Tensor
    e_cmi_bound: Tensor
    f_cmi_bound: Tensor
    permuted: PermutedBounds
    train: Tensor
    size: Tensor
    # What the values were computed from. It is no field, so that `dataclasses.asdict` gives only the values.
    parts: InitVar[tuple[WeightedRuns, ...]] = field(default=(), kw_only=True)

    def __post_init__(self, parts: tuple[WeightedRuns, ...]) -> None:
        object.__setattr__(self, "parts", parts)

    def error_bars(self, *, confidence: float = 0.95, permutations: int = 999, seed: int = 0) -> ErrorBars:
        """Intervals over runs for the gap and the bounds, and a permutation p-value for each bound. Measurements.

        The intervals are Student's t with the jackknife's variance over runs. The one-sided test shuffles each pair's
        bits over the runs, and is exact for independent masks. Neither is corrected for the number of classes.

        Args:
            confidence: The intervals' level.
            permutations: How many to compare with. The smallest p-value is 1 / (permutations + 1).
            seed: Seeds the permutations.
        Returns: `low`, `high` and `p_value`, each with the fields `delta_cmi_bound`, `e_cmi_bound` and `f_cmi_bound`.
            The first two also have `gap`.
        """
        if not (parts := _parts(self)):
            raise ValueError("Error bars need the runs behind the values, and a `spread` has none. Use the `mean`.")
        confidence = checked_number("confidence", confidence, above=0, below=1, example="0.95")
        estimates = torch.stack([self.gap, self.delta_cmi_bound, self.e_cmi_bound, self.f_cmi_bound])
        return error_bars(estimates, parts, confidence, checked_integer("permutations", permutations), plain(seed))

    def overall(self) -> "SubtaskBounds":
        """The gap over all examples, and the bounds on it that follow from the classes': sum_y (n_y / n) value_y.

        Returns: The same fields, as scalars.
        """
        return replace(self.subtask(self.size), size=self.size.sum())

    def subtask(self, subtask_weights: Sequence[float] | Tensor) -> "SubtaskBounds":
        """The task with class shares Q, proportional to `subtask_weights`: sum_y Q(y) value_y of each field.

        The weights `self.size` give the ordinary gap.
        """
        weights = normalised_weights(subtask_weights, self.gap.numel()).to(self.gap.device)
        if absent := ((weights > 0) & (self.size == 0)).nonzero().flatten().tolist():
            raise ValueError(f"The classes {absent} have no examples in the supersample. Give them the weight 0.")
        mixed = _combined([self], lambda values: (values[0].nan_to_num() * weights).sum())
        whole = (self.train.nan_to_num() * self.size).sum() / self.size.sum()
        return SubtaskBounds(**mixed, train_shift=mixed["train"] - whole, parts=_weighted(self, weights))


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
        present = torch.stack([~bounds.gap.isnan() for bounds in each]).double()
        shares = present / present.sum(0).clamp(min=1)
        parts = tuple(part for bounds, share in zip(each, shares, strict=True) for part in _weighted(bounds, share))
        kind, means = type(each[0]), _combined(each, lambda values: values.nanmean(0))
        return cls(kind(**means, parts=parts), kind(**_combined(each, _spread)), tuple(each))


def with_error_bars(summary: CmiSummary) -> dict[tuple[str, str], Tensor]:
    """The columns of a table, by the field and what is given of it: "" for its mean, "spread", "low" and so on."""
    sources = {"": summary.mean, "spread": summary.spread, "permuted": summary.mean.permuted}
    sources |= vars(summary.mean.error_bars())
    return {
        (name, kind): getattr(source, name)
        for name in ("gap", *vars(summary.mean.permuted))
        for kind, source in sources.items()
        if hasattr(source, name)
    }


def _parts(bounds: CmiBounds) -> tuple[WeightedRuns, ...]:
    return tuple(vars(bounds).get("parts", ()))  # Results that an earlier release pickled have none.


def _weighted(bounds: CmiBounds, weights: Tensor) -> tuple[WeightedRuns, ...]:
    return tuple(WeightedRuns(part.runs, part.weights * weights.cpu().numpy()) for part in _parts(bounds))


def _spread(values: Tensor) -> Tensor:
    freedom = ((~values.isnan()).sum(0) - 1).clamp(min=0)
    return ((values - values.nanmean(0)).square().nansum(0) / freedom).sqrt()


def _combined(results: Sequence[Any], reduce: Callable[[Tensor], Tensor]) -> dict[str, Any]:
    """The results' fields, in which each tensor is `reduce` of that field stacked over `results`."""
    columns = {entry.name: [getattr(result, entry.name) for result in results] for entry in fields(results[0])}
    return {
        name: PermutedBounds(**_combined(column, reduce)) if name == "permuted" else reduce(torch.stack(column))
        for name, column in columns.items()
    }
