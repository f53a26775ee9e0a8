"""Counts of every kind of outcome, from which recall, specificity and the errors of groups follow."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_bounds.arguments import checked_optional_integer
from lightning_bounds.classwise.counts import ClassTotals
from lightning_bounds.errors import CannotMeasureError
from lightning_bounds.isolation.devices import as_float64
from lightning_bounds.targets.outcomes import Form, Outcomes, outcomes_of

MAX_GROUPS = 100
_UNMERGED_CELLS = 1 << 16

Group = int | str


def groups_in(values: Any) -> list[Group]:
    """One integer or string per example, from a tensor, an array or a list."""
    if hasattr(values, "shape"):
        values = (values.reshape(-1) if len(values.shape) == 2 and values.shape[1] == 1 else values).tolist()
    if not isinstance(values, list | tuple):
        raise CannotMeasureError(f"Expected one group per example, got a single {type(values).__name__}.")
    for value in values:
        if not isinstance(value, int | str) and not (isinstance(value, float) and value.is_integer()):
            raise CannotMeasureError(
                f"A group must be an integer or a string, got {value!r:.40}. Put a continuous attribute into bins."
            )
    return [value if isinstance(value, str) else int(value) for value in values]


def _summed(codes: Tensor, sums: Tensor) -> tuple[Tensor, Tensor]:
    distinct, places = codes.unique(return_inverse=True)
    return distinct, sums.new_zeros(len(sums), len(distinct)).index_add_(1, places, sums)


class OutcomeCounts:
    """Counts and losses by label, prediction and group, for `class_gaps`. A measurement.

    Only outcomes that occur take memory. Two of these can be added with `+`.

    Args:
        multilabel: Each logit is that of its own label being present, and the targets have the logits' shape.
        ignore_index: A label that is left out.

    >>> counts = OutcomeCounts()
    >>> counts.update(torch.tensor([[2.0, 0], [0, 2.0], [0, 2.0]]), torch.tensor([0, 0, 1]), groups=["a", "b", "b"])
    >>> counts.totals().error_rate.tolist(), counts.negatives().error_rate.tolist()
    ([0.5, 0.0], [0.0, 0.5])
    """

    def __init__(self, *, multilabel: bool = False, ignore_index: int | None = None) -> None:
        self.is_multilabel = bool(multilabel)
        self.ignore_index = checked_optional_integer("ignore_index", ignore_index, example=255)
        self.classes = 0
        self.are_independent = True
        self.groups: dict[Group | None, int] = {None: 0}
        self._cells = [(torch.zeros(0, dtype=torch.long), torch.zeros(3, 0, dtype=torch.float64))]
        self._unmerged = 0

    def update(self, logits: Tensor, targets: Tensor, *, groups: Tensor | Sequence[Group] | None = None) -> None:
        """Count a batch.

        Args:
            logits, targets: (examples, classes) and (examples,), or (examples, classes, ...) and a label per pixel.
            groups: An integer or a string for each example, such as a sensitive attribute.
        """
        form = Form.of(logits, targets, self.is_multilabel)
        given = None if groups is None else groups_in(groups)
        if given is not None and len(given) != len(logits):
            raise CannotMeasureError(f"Expected one group for each of {len(logits)} examples, got {len(given)}.")
        self.add(outcomes_of(logits, targets, form, ignore_index=self.ignore_index), given)

    def add(self, outcomes: Outcomes, groups: Sequence[Group] | None = None) -> None:
        """Count a batch whose scores are already turned into predictions and losses.

        Args:
            outcomes, groups: The batch's outcomes, and the group of each example.
        """
        if self.classes not in (0, outcomes.classes):
            raise CannotMeasureError(f"Expected scores for {self.classes} classes, got {outcomes.classes}.")
        self.classes, self.is_multilabel = outcomes.classes, outcomes.is_multilabel
        self.are_independent &= outcomes.are_independent
        codes = (2 * outcomes.subjects + outcomes.truths) * self.classes + outcomes.predictions
        if groups is not None:
            if outcomes.rows is None:
                raise CannotMeasureError(
                    "The step picks or flattens the rows that it scores, so they cannot be matched with the groups. "
                    "Pass `batch_fn=` for one row per example, and mark the others with `ignore_index`."
                )
            codes = codes + self._codes_per_group * codes.new_tensor(self._indices(groups))[outcomes.rows]
        losses = as_float64(outcomes.losses)
        self._include(codes.to(losses.device), torch.stack([torch.ones_like(losses), losses, losses.square()]))

    @property
    def _codes_per_group(self) -> int:
        return 2 * self.classes**2

    def _indices(self, groups: Sequence[Group | None]) -> list[int]:
        if len(self.groups.keys() | set(groups)) > MAX_GROUPS + 1:
            raise CannotMeasureError(f"There are more than {MAX_GROUPS} groups. Merge the small ones.")
        return [self.groups.setdefault(group, len(self.groups)) for group in groups]

    def _include(self, codes: Tensor, sums: Tensor) -> None:
        if len(codes) > _UNMERGED_CELLS // 16:
            codes, sums = _summed(codes, sums)
        self._cells.append((codes.cpu(), sums.cpu()))
        self._unmerged += len(codes)
        if self._unmerged > _UNMERGED_CELLS:
            self._merged()

    def _merged(self) -> tuple[Tensor, Tensor]:
        if len(self._cells) > 1:
            codes, sums = zip(*self._cells, strict=True)
            self._cells, self._unmerged = [_summed(torch.cat(codes), torch.cat(sums, 1))], 0
        return self._cells[0]

    def __add__(self, other: "OutcomeCounts") -> "OutcomeCounts":
        total = copy.deepcopy(self if self.classes else other)
        if self.classes and other.classes:
            codes, sums = other._merged()
            groups = torch.tensor(total._indices(list(other.groups)))[codes // self._codes_per_group]
            total._include(codes % self._codes_per_group + self._codes_per_group * groups, sums)
            total.are_independent &= other.are_independent
        return total

    def equals(self, other: "OutcomeCounts") -> bool:
        """Compare with other counts.

        Args:
            other: The other counts.
        Returns: Whether both have exactly the same groups, counts and losses.
        """
        return self.groups == other.groups and all(map(torch.equal, self._merged(), other._merged()))

    def _table(self) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        """Each cell's group, subject, truth and prediction, and the four rows of its `ClassTotals`."""
        if not self.classes:
            raise CannotMeasureError("Nothing has been counted. Call `update` first.")
        codes, sums = self._merged()
        predictions, rest = codes % self.classes, codes // self.classes
        truths, subjects, groups = rest % 2, rest // 2 % self.classes, rest // (2 * self.classes)
        errors = sums[0] * (predictions != (truths if self.is_multilabel else subjects))
        return groups, subjects, truths, predictions, torch.stack([sums[0], errors, *sums[1:]])

    def _by_class(self, truth: int | None) -> ClassTotals:
        _, subjects, truths, _, sums = self._table()
        kept = slice(None) if truth is None else truths == truth
        return ClassTotals(*sums.new_zeros(4, self.classes).index_add_(1, subjects[kept], sums[:, kept]))

    def totals(self) -> ClassTotals:
        """The counts of all examples.

        Returns: The totals of each class. With `multilabel`, each label's errors on all examples.
        """
        return self._by_class(None)

    def positives(self) -> ClassTotals:
        """The counts of the examples that have each class.

        Returns: Totals by class, whose error rate is 1 minus the recall.
        """
        return self._by_class(1)

    def confusions(self) -> tuple[Tensor, Tensor, Tensor]:
        """The confusion matrix, without its zeros. It is not defined with `multilabel`.

        Returns: The label, the prediction and the number of examples of each cell.
        """
        _, subjects, _, predictions, sums = self._table()
        cells, counts = _summed(subjects * self.classes + predictions, sums[:1])
        return cells // self.classes, cells % self.classes, counts[0]

    def negatives(self, class_sizes: Tensor | None = None) -> ClassTotals:
        """The counts of the examples that lack each class.

        Args:
            class_sizes: The real size of each class, if the counts are of a stratified sample.
        Returns: Totals by class, whose error rate is 1 minus the specificity. Only `multilabel` gives them a loss.
        """
        if self.is_multilabel:
            return self._by_class(0)
        _, subjects, _, predictions, sums = self._table()
        weights, own = self._weights(class_sizes), self.totals().examples

        def summed(factors: Tensor) -> Tensor:
            mistaken_for = torch.zeros_like(own).index_add_(0, predictions, factors[subjects] * sums[1])
            no_losses = torch.full((2, len(own)), torch.nan)
            return torch.stack([(factors * own).sum() - factors * own, mistaken_for, *no_losses])

        first, second = (weights * (own > 0)).topk(2).values
        heaviest_other = torch.where(weights == first, second, first)
        return ClassTotals.effective(summed(weights), summed(weights.square()), heaviest_other)

    def by_group(self, names: Sequence[Group], class_sizes: Tensor | None = None) -> ClassTotals:
        """The counts of each group. The labels of one example count as one observation, to be safe.

        Args:
            names: The groups.
            class_sizes: As for `negatives`.
        Returns: Totals in the order of `names`.
        """
        groups, subjects, _, _, sums = self._table()
        weights, columns = self._weights(class_sizes)[subjects], [self.groups.get(name, -1) for name in names]
        weighted, squared = (
            sums.new_zeros(4, len(self.groups) + 1).index_add_(1, groups, sums * factors)[:, columns]
            for factors in (weights, weights.square())
        )
        heaviest = weights.max()  # A group may have members in a class whose sample shows none.
        return ClassTotals.effective(weighted, squared * (self.classes if self.is_multilabel else 1), heaviest)

    def _weights(self, class_sizes: Tensor | None) -> Tensor:
        """How many real examples each counted one stands for, where the counts are of a stratified sample."""
        counted = self.totals().examples
        return torch.ones_like(counted) if class_sizes is None else class_sizes.cpu().to(counted) / counted.clamp(min=1)
