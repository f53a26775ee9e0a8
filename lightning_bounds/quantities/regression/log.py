"""Collects a regression's losses during a pass: totals of all examples, and a record of single ones."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_bounds.classwise.losses import GroupedLosses
from lightning_bounds.classwise.tally import Group
from lightning_bounds.diagnosis.examples import UNKNOWN, Columns, ExampleRecord
from lightning_bounds.quantities.class_gap.log import ExampleLog, InputSummary

_PENDING_BATCHES = 64


class LossLog(ExampleLog):
    """An example's prediction and target are kept as the bits of a float32, in place of its prediction and rival."""

    def add_results(self, results: Sequence[Tensor], examples: int, batch_inputs: InputSummary | None) -> None:
        """Take in the `losses_of` a batch, of which all after the first `examples` are padding."""
        losses, *compared = (result.detach().float() for result in results)
        count = len(losses)
        if not compared or compared[0].numel() != count:
            compared = [torch.full_like(losses, math.nan)] * 2
        bits = torch.stack([values.reshape(count) for values in compared]).view(torch.int32).long()
        classes = torch.cat([torch.full_like(bits[:1], UNKNOWN), bits])[:, :examples]
        numbers = torch.stack([losses, torch.zeros_like(losses)])[:, :examples]
        self._add(classes, numbers, torch.arange(examples, device=losses.device), count, batch_inputs)


def regression_columns(record: ExampleRecord) -> Columns:
    """The columns of a `LossLog`'s examples. `label` is the target; it is NaN where an example has several."""
    bits = record.latest.prediction, record.latest.rivals[:, 0]
    prediction, target = (column.astype(np.int32).view(np.float32) for column in bits)
    return record.columns() | {"label": target, "prediction": prediction}


class LossTally:
    """Sums a pass's losses by group, and moves them to the host only now and then."""

    def __init__(self) -> None:
        self._totals = GroupedLosses()
        self._losses: list[Tensor] = []
        self._groups: list[Group] = []

    def add(self, losses: Tensor, groups: Sequence[Group]) -> None:
        self._losses.append(losses.detach())
        self._groups += groups[: len(losses)]
        if len(self._losses) >= _PENDING_BATCHES:
            self.totals()

    def totals(self) -> GroupedLosses:
        if self._losses:
            self._totals.add(torch.cat(self._losses).cpu().numpy(), self._groups)
        self._losses, self._groups = [], []
        return self._totals

    def __getstate__(self) -> dict[str, Any]:
        self.totals()
        return vars(self)
