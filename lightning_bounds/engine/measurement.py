"""One measurement of several quantities, in which a failure stays with the quantity that it hit."""

import math
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from lightning_bounds.discovery.call import ModelCall
from lightning_bounds.engine.failure import Failure, attempt, first_failure
from lightning_bounds.engine.held_out import HeldOutBatch
from lightning_bounds.engine.quantity import Moment, Quantity, Reading
from lightning_bounds.engine.ranks import Ranks


class Measurement:
    def __init__(self, quantities: Sequence[Quantity], get_moment: Callable[[], Moment], ranks: Ranks) -> None:
        self._quantities = quantities
        self._ranks = ranks
        self._moment = moment = attempt(get_moment)
        self._parts = {
            q: moment if isinstance(moment, Failure) else attempt(partial(q.start, moment)) for q in quantities
        }

    @property
    def wants_held_out(self) -> bool:
        return any(q.uses_held_out and not isinstance(part, Failure) for q, part in self._parts.items())

    def fail_held_out(self, failure: Failure) -> None:
        for quantity, part in self._parts.items():
            if quantity.uses_held_out and not isinstance(part, Failure):
                self._parts[quantity] = failure

    def add(self, held_out: HeldOutBatch) -> None:
        for quantity, part in self._parts.items():
            is_wanted = quantity.uses_every_loader if held_out.loader else quantity.uses_held_out
            if is_wanted and not isinstance(part, Failure):
                outcome = attempt(partial(quantity.add, part, held_out, self._moment))
                self._parts[quantity] = outcome if isinstance(outcome, Failure) else part

    def add_own_held_out_pass(self, loader: int, get_call: Callable[[], ModelCall]) -> None:
        """Outside validation, a sample of the validation data takes the place of the user's pass."""
        moment: Moment = self._moment

        def visit() -> None:
            with moment.evaluating():
                probe = moment.splits.held_out(loader)
                probe.visit(
                    lambda batch: self.add(
                        HeldOutBatch(batch, loader, 0, probe.is_distinct_on_ranks, get_call, moment.evaluating)
                    )
                )

        if self.wants_held_out and isinstance(outcome := attempt(visit), Failure):
            if loader:
                self.add(HeldOutBatch(None, loader, 0, False, outcome.throw, moment.evaluating))
            else:
                self.fail_held_out(outcome)

    def finish(self, memory: dict[str, Any]) -> dict[Quantity, Reading | Failure]:
        """The same outcomes on every rank."""
        by_rank = self._ranks.gather(list(self._parts.values()))
        outcomes = {}
        for quantity, parts in zip(self._quantities, zip(*by_rank, strict=True), strict=True):
            outcomes[quantity] = first_failure(parts) or attempt(partial(_finite, quantity, list(parts), memory))
        return outcomes


def _finite(quantity: Quantity, parts: list[Any], memory: dict[str, Any]) -> Reading:
    """A value that is not finite would stop a run that EarlyStopping watches."""
    reading = quantity.finish(parts, memory)
    if zeros := [key for key, value in reading.values.items() if value == -math.inf and key in quantity.keys]:
        reading.notes.append(f"Not logged while exactly 0, which has no logarithm: {', '.join(zeros)}.")
    reading.values = {sys.intern(key): value for key, value in reading.values.items() if math.isfinite(value)}
    reading.unlogged = {sys.intern(key): value for key, value in reading.unlogged.items() if math.isfinite(value)}
    return reading
