"""Findings about the data, from all training examples and in the light of the run's earlier measurements."""

from collections.abc import Iterable, Mapping
from typing import Any

from lightning_bounds.diagnosis.finding import Finding
from lightning_bounds.engine.callback import MeasuringCallback
from lightning_bounds.engine.measurement import Measurement
from lightning_bounds.engine.options import Options
from lightning_bounds.experiments.audit.checkpoints import Checkpoint
from lightning_bounds.quantities.class_gap.diagnosing import Occasion
from lightning_bounds.quantities.class_gap.groups import Grouping
from lightning_bounds.quantities.class_gap.quantity import ClassGap
from lightning_bounds.quantities.gap import Gap
from lightning_bounds.reporting.history import FORMAT_VERSION


class ReplayedGap(Gap):
    """Follows the checkpoints of one run, as the run's own gap would have followed its validations."""

    def __init__(self, class_names: Iterable[str] | None) -> None:
        super().__init__(ClassGap(class_names, Grouping(None, None), None))
        self._occasion: Occasion | None = None

    def move_to(self, checkpoint: Checkpoint, *, is_last: bool) -> None:
        """Prepare for this checkpoint's validation, and take over what the run's own monitor remembered."""
        if checkpoint.path is not None and checkpoint.epoch is not None:
            self._occasion = Occasion("validation", checkpoint.epoch + 1, is_last)
        if (state := _gap_state_in(checkpoint.content)) is None:
            return
        records = self._of_classes.state.records  # No checkpoint holds them.
        self.state.restored(state["memory"])
        self._of_classes.state.records = records
        if state["labels"]["step"][-1:] == [checkpoint.step]:  # That measurement is about to be made again.
            course = self._of_classes.state.diagnosis.course
            del course.curve[-1:]
            for counted in (course, self._of_loss.state):
                counted.measurements = max(0, counted.measurements - 1)

    def measure(self, measurement: Measurement) -> Any:
        part = super().measure(measurement)
        part.occasion = self._occasion or part.occasion
        return part


def _gap_state_in(content: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """That of a monitor without a prefix, which is taken to be about the whole model."""
    states = content.get("callbacks", {})
    found = (states.get(f"{name}{ {'prefix': ''} }") for name in ("BoundsMonitor", "ClassGapMonitor"))
    return next((state for state in found if state and state.get("format_version") == FORMAT_VERSION), None)


class DataMonitor(MeasuringCallback):
    """Measures the gap on all training examples, for the sake of its findings alone."""

    def __init__(self, gap: ReplayedGap, arguments: Mapping[str, Any]) -> None:
        super().__init__(Options.among({**arguments, "probe_size": None}), [gap])

    @property
    def diagnosed(self) -> list[Finding]:
        return self._history.diagnosed
