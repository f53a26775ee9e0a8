"""The gap between the splits: by class for a classifier, and in the step's own loss for a regression."""

from dataclasses import dataclass
from typing import Any

from lightning_bounds.engine.held_out import HeldOutBatch
from lightning_bounds.engine.measurement import Measurement
from lightning_bounds.engine.quantity import Quantity, QuantityState, Reading, StoredState
from lightning_bounds.errors import CannotMeasureError
from lightning_bounds.quantities.class_gap.quantity import ClassGap
from lightning_bounds.quantities.regression.quantity import LossGap, LossPart


@dataclass
class _States(QuantityState):
    """The states stay with the two quantities."""

    of_classes: ClassGap
    of_loss: LossGap

    def stored(self) -> StoredState:
        return {**self.of_classes.state.stored(), **self.of_loss.state.stored()}

    def restored(self, stored: StoredState) -> "_States":
        self.of_classes.state = self.of_classes.state.restored(stored)
        self.of_loss.state = self.of_loss.state.restored(stored)
        return self


class Gap(Quantity):
    """Which of the two applies is known only once a step has run."""

    title = ClassGap.title
    on_every_rank = True
    works_sharded = True
    uses_held_out = True
    uses_every_loader = True
    uses_training_data = True
    uses_loss = True

    def __init__(self, of_classes: ClassGap) -> None:
        self._of_classes, self._of_loss = of_classes, LossGap(of_classes.grouping)
        self.keys = of_classes.keys + LossGap.keys
        self.state = _States(self._of_classes, self._of_loss)

    def _for_call(self, measurement: Measurement) -> Quantity:
        return self._of_classes if measurement.call.loss is None else self._of_loss

    def _for_part(self, part: Any) -> Quantity:
        return self._of_loss if isinstance(part, LossPart) else self._of_classes

    def check(self, measurement: Measurement) -> tuple[str, ...]:
        return self._for_call(measurement).check(measurement)

    def measure(self, measurement: Measurement) -> Any:
        return self._for_call(measurement).measure(measurement)

    def add(self, part: Any, held_out: HeldOutBatch, measurement: Measurement) -> None:
        self._for_part(part).add(part, held_out, measurement)

    def finish(self, parts: list[Any], loader: int) -> Reading:
        if len(set(map(type, parts))) > 1:
            raise CannotMeasureError("The step was read as a classification on one rank and a regression on another.")
        return self._for_part(parts[0]).finish(parts, loader)

    def all_class_values(self) -> dict[str, float]:
        return self._of_classes.all_class_values()
