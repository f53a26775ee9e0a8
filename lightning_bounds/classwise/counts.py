"""Sufficient statistics of the errors and losses in each class."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_bounds.arguments import checked_integer, checked_optional_integer, plain
from lightning_bounds.isolation.devices import float64_device, moved
from lightning_bounds.targets.labels import MAX_CLASSES, classification


@dataclass(frozen=True)
class ClassTotals:
    """Sums over the examples of each class, in float64. A class without examples has NaN rates, never 0."""

    examples: Tensor
    errors: Tensor
    loss: Tensor
    squared_loss: Tensor

    @classmethod
    def effective(cls, weighted: Tensor, squared: Tensor, heaviest: Tensor | float = 0.0) -> "ClassTotals":
        """The same rates, on as many unweighted examples as would be equally informative.

        The first two arguments have this class's four rows: summed with the examples' weights, and with their
        squares. The size is Kish's, or less where the errors or losses vary most among the heavy examples. A few heavy
        examples may also show no error by luck, so the size leaves room for three more errors of weight `heaviest`.
        """
        total, rate, loss, square = weighted[0], *(weighted[1:] / weighted[0])
        # Wilson's 95% margin m on a rare count k of examples of weight w solves m^2 = 1.96^2 w (k + m).
        margin, rarer_count = 3 * heaviest, total * torch.minimum(rate, 1 - rate)
        mean_squared_weights = (
            margin**2 / (1.96**2 * (rarer_count + margin)),
            squared[0] / total,
            (squared[1] * (1 - 2 * rate) + squared[0] * rate**2) / (total * rate * (1 - rate)).clamp(min=1e-9),
            (squared[3] - 2 * loss * squared[2] + squared[0] * loss**2) / (total * (square - loss**2)).clamp(min=1e-9),
        )
        largest = torch.stack(mean_squared_weights).nan_to_num(0.0).amax(0)
        return cls(*(weighted * (1 / largest).nan_to_num(0.0, 0.0)))

    def pooled(self, sizes: Tensor) -> "ClassTotals":
        """All classes together, as if they had these sizes."""
        rows = torch.stack([self.examples, self.errors, self.loss, self.squared_loss])
        weights = moved(sizes, rows.device, rows.dtype) / self.examples.clamp(min=1)
        parts = (torch.where(weights > 0, rows * factor, 0.0) for factor in (weights, weights.square()))
        weighted, squared = (part.sum(-1) for part in parts)
        return self.effective(weighted, squared, (weights * (self.examples > 0)).amax(-1))

    def at_most(self, examples: Tensor) -> "ClassTotals":
        """The same rates on no more examples than this, for observations that are not independent."""
        factor = (examples / self.examples).clamp(max=1)
        return ClassTotals(*(row * factor for row in (self.examples, self.errors, self.loss, self.squared_loss)))

    @property
    def error_rate(self) -> Tensor:
        return self.errors / self.examples

    @property
    def mean_loss(self) -> Tensor:
        return self.loss / self.examples


class ClassCounts(Metric):
    """A torchmetrics `Metric` that counts examples, errors and cross-entropy per class. A measurement.

    Args:
        num_classes: How many classes the model scores; 2 if it gives one logit.
        ignore_index: A label whose examples are left out.
        sync_on_compute: Sum over all processes in `compute`.

    >>> counts = ClassCounts(num_classes=3)
    >>> counts.update(torch.tensor([[2.0, 0, 0], [0, 2.0, 0], [0, 2.0, 0]]), torch.tensor([0, 0, 1]))
    >>> counts.compute()["error_rate"].tolist()
    [0.5, 0.0, nan]
    """

    full_state_update = False
    is_differentiable = False
    sums: Tensor

    def __init__(self, num_classes: int, *, ignore_index: int | None = None, sync_on_compute: bool = True) -> None:
        super().__init__(sync_on_compute=plain(sync_on_compute))
        self.num_classes = checked_integer("num_classes", num_classes, least=2, most=MAX_CLASSES)
        self.ignore_index = checked_optional_integer("ignore_index", ignore_index, example=255)
        self.add_state("sums", torch.zeros(4, self.num_classes, dtype=torch.float64), dist_reduce_fx="sum")

    def update(self, logits: Tensor, targets: Tensor) -> None:
        """Count a batch.

        Args:
            logits: Logits or log-probabilities as (examples, classes), or one logit per example for two classes.
            targets: The class of each example.
        """
        logits, labels = classification(logits, targets, ignore_index=self.ignore_index)
        if logits.shape[1] != self.num_classes:
            raise ValueError(f"Expected scores for {self.num_classes} classes, got {logits.shape[1]}.")
        losses = -logits.log_softmax(1).gather(1, labels[:, None]).flatten()
        rows = torch.stack([torch.ones_like(losses), (logits.argmax(1) != labels).to(losses), losses])
        rows = moved(rows, self.sums.device, torch.float64)
        self.sums.index_add_(1, labels.to(self.sums.device), torch.cat([rows, rows[2:].square()]))

    def _apply(self, fn: Callable[[Tensor], Tensor], exclude_state: Sequence[str] = "") -> torch.nn.Module:
        # A parent's `.to(torch.bfloat16)` moves the sums, but must not round them. Without float64 they stay behind.
        device = fn(torch.zeros(0, device=self.device)).device
        return super()._apply(
            lambda t: t.to(float64_device(device) if t.dtype == torch.float64 else device), exclude_state
        )

    def totals(self) -> ClassTotals:
        """This process's counts, as `class_gaps` takes them.

        Returns: A copy of the sums for each class.
        """
        return ClassTotals(*self.sums.clone())

    def compute(self) -> dict[str, Tensor]:
        """The counts and rates so far.

        Returns: The tensors `examples`, `errors`, `error_rate` and `mean_loss`, indexed by class.
        """
        totals = self.totals()
        return {
            "examples": totals.examples.long(),
            "errors": totals.errors.long(),
            "error_rate": totals.error_rate,
            "mean_loss": totals.mean_loss,
        }
