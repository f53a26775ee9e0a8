"""Accounts for what a pass on scaled floats may have lost to underflow, with few reads from the device.

Each operation leaves a record of its result's range, still on the device. The records are then read together. Where a
term may have underflowed, a result gets a limit on what each entry lost. That limit grows with the values, and is
dropped once every entry is so much larger that it is below rounding.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

_MOST_TERMS = 2.0**24
# Unread records keep their operands alive. Without gradients, which do that anyway, they are read at this many entries.
_MOST_KEPT_ENTRIES = 1 << 19


class OutOfRangeError(ArithmeticError):
    """The entries of one tensor lie too far apart for this type."""


@dataclass(slots=True)
class Range:
    """No entry of a tensor is above `largest`, or has lost more than `loss`. `Ledger.settle` fills in both."""

    largest: float = 0.0
    loss: float = 0.0


@dataclass(slots=True)
class _Record:
    result: Range
    ends: tuple[Tensor, Tensor]
    operands: Sequence[Range]
    gain: Callable[[], float]
    log_smallest_term: Callable[[], Tensor]
    is_normalised: bool


class Ledger:
    """The records of one pass in `dtype`."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._tiny = torch.finfo(dtype).tiny
        # A gradient also has to be right for the weights that carry only a small share of the paths.
        self._negligible = torch.finfo(dtype).eps ** (2 if torch.is_grad_enabled() else 1)
        self._records: list[_Record] = []
        self._kept_entries = 0

    def record(
        self,
        ends: tuple[Tensor, Tensor],
        operands: Sequence[Range],
        gain: Callable[[], float],
        log_smallest_term: Callable[[], Tensor],
        *,
        is_normalised: bool,
    ) -> Range:
        """The range of a result with these smallest and largest entries.

        Args:
            ends: The two entries, before any normalisation.
            operands: The ranges of what it was computed from.
            gain: By how much the operation can multiply an error in an operand. Called only if there is one.
            log_smallest_term: The logarithm of its smallest factor or product that is not 0. Called only if it matters.
            is_normalised: Whether the result is then divided by its largest entry.
        """
        self._records.append(_Record(result := Range(), ends, operands, gain, log_smallest_term, is_normalised))
        return result

    def keep(self, entries: int) -> None:
        """Count the entries of tensors that a record holds on to."""
        self._kept_entries += entries
        if self._kept_entries > _MOST_KEPT_ENTRIES and not torch.is_grad_enabled():
            self.settle()

    def settle(self) -> None:
        """Fill in the ranges, or raise `OutOfRangeError`. It takes two reads at most unless a term has underflowed."""
        records, self._records, self._kept_entries = self._records, [], 0
        ends = torch.stack([end for record in records for end in record.ends]).tolist() if records else []
        limits, doubtful = [], {}
        for position, (record, smallest, largest) in enumerate(zip(records, ends[::2], ends[1::2], strict=True)):
            if not largest < math.inf:
                raise OutOfRangeError
            divisor = largest if record.is_normalised and largest else 1.0
            record.result.largest = largest / divisor
            # A factor that underflowed is multiplied by an operand, and dividing a result can make it underflow too.
            new_loss = self._tiny * _MOST_TERMS * max(1.0, divisor, *(operand.largest for operand in record.operands))
            limits.append((smallest, largest, divisor, new_loss))
            if new_loss > self._negligible * smallest:
                with torch.no_grad():
                    doubtful[position] = record.log_smallest_term()
        log_terms = dict(zip(doubtful, torch.stack([*doubtful.values()]).tolist(), strict=True)) if doubtful else {}
        for position, (record, (smallest, largest, divisor, new_loss)) in enumerate(zip(records, limits, strict=True)):
            loss = sum(operand.loss for operand in record.operands)
            loss *= record.gain() if loss else 0.0
            # Exact zeros are common after pruning, and cost nothing if no term was small enough to vanish.
            if loss or not log_terms.get(position, math.inf) >= math.log(self._tiny * max(1.0, divisor)):
                loss += new_loss
            if not loss <= self._negligible * largest:
                raise OutOfRangeError
            record.result.loss = 0.0 if loss <= self._negligible * smallest else loss / divisor
