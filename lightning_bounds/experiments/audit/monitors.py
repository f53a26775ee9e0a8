"""The monitors of one pass over held-out data, and what they find together."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from lightning_bounds.callbacks.bounds import BoundsMonitor
from lightning_bounds.callbacks.error_bound import ErrorBoundMonitor
from lightning_bounds.callbacks.robust_gap import RobustGapMonitor
from lightning_bounds.dashboard.findings import findings
from lightning_bounds.dashboard.notes import Note, NoteKind
from lightning_bounds.dashboard.report.data import MonitorResults, Snapshot
from lightning_bounds.engine import trainer_access
from lightning_bounds.engine.callback import MeasuringCallback, results_of
from lightning_bounds.engine.options import Options
from lightning_bounds.errors import CannotMeasureError, ConfigurationError
from lightning_bounds.experiments.audit.checkpoints import Checkpoint
from lightning_bounds.experiments.audit.data import Loaders
from lightning_bounds.experiments.audit.diagnosing import DataMonitor, ReplayedGap
from lightning_bounds.experiments.audit.robust_gap import AttackedTraining, gap_bounds
from lightning_bounds.quantities.certified_threat import CertifiedThreat


@dataclass(frozen=True)
class Settings:
    """An audit's arguments for its monitors: those that all of them take, and those that describe the attacker."""

    shared: Mapping[str, Any]
    threat: Mapping[str, Any]
    probe_size: int | None
    show_images: bool

    @property
    def allowed(self) -> CertifiedThreat:
        return CertifiedThreat(**{name.removeprefix("certified_"): value for name, value in self.threat.items()})


@dataclass(frozen=True)
class Confidence:
    """What one pass may spend of delta, on all `checkpoints` together. Without `of_errors` it gives no guarantee."""

    of_errors: float | None
    of_training_sample: float
    checkpoints: int


class _Guarantee(ErrorBoundMonitor):
    def compare_with(self, validation: Any) -> None:
        """A test example that validation has is no fresh draw."""
        self._bound.state.validation_loaders = trainer_access.loaders_in(validation)


class PassMonitors:
    """They serve one pass, so that no note or number of another checkpoint can linger in them."""

    def __init__(
        self, settings: Settings, checkpoint: Checkpoint, loaders: Loaders, gap: ReplayedGap, confidence: Confidence
    ) -> None:
        stream = loaders.train if loaders.training_size is None else None
        shared = {**settings.shared, "train_loader": stream, "summary": False, "on_unsupported": "warn"}
        self._data = DataMonitor(gap, {**shared, "show_images": settings.show_images})
        self._measuring: list[MeasuringCallback] = [
            BoundsMonitor(**shared, **settings.threat, probe_size=settings.probe_size, show_images=False)
        ]
        if confidence.of_errors is not None:
            guarantee = _Guarantee(**shared, **settings.threat, delta=confidence.of_errors, probe_size=None)
            try:
                guarantee.assume_checkpoint(checkpoint.content, among=confidence.checkpoints)
            except ConfigurationError as error:  # A newer release wrote it. Other checkpoints may still be read.
                raise CannotMeasureError(str(error)) from None
            guarantee.compare_with(loaders.val)
            self._measuring.append(guarantee)
        if (allowed := settings.allowed).is_wanted:
            units = {name: settings.threat[name] for name in ("input_range", "mean", "std")}
            attacked = AttackedTraining(allowed, confidence.of_training_sample / confidence.checkpoints)
            self._measuring.append(RobustGapMonitor(allowed.radius, **shared, **units))
            self._measuring.append(MeasuringCallback(Options.among({**shared, "probe_size": None}), [attacked]))

    @property
    def callbacks(self) -> list[MeasuringCallback]:
        return [*self._measuring, self._data]

    def results(self) -> MonitorResults:
        """After the pass: the results of all of them as those of one monitor, with one snapshot."""
        main, *others, data = map(_own_results, self.callbacks)
        snapshots, of_data = [own.snapshots[-1] for own in (main, *others)], data.snapshots[-1]
        values = {key: value for snapshot in snapshots for key, value in snapshot.values.items()}
        record = {key: value for own in (main, *others) for found in own.records for key, value in found.items()}
        record, values = record | gap_bounds(values), values | gap_bounds(values)
        notes = [note for snapshot in snapshots for note in snapshot.notes] + _about_findings(of_data)
        # The pictures refer to the diagnosed findings by their places, so those stay in front.
        found = findings([record], (), self._data.diagnosed)
        merged = replace(snapshots[0], values=values, findings=found, notes=notes, pictures=of_data.pictures)
        return replace(main, name="audit", records=[record], snapshots=[merged])


def _own_results(monitor: MeasuringCallback) -> MonitorResults:
    return next(own for own in results_of(monitor).monitors if own.name == type(monitor).__name__)


def _about_findings(of_data: Snapshot) -> list[Note]:
    """The notes on its gap would contradict those on the gap that is reported, which is for a sample."""
    notes = [note for note in of_data.notes if note.kind.is_warning]
    if (examples := of_data.values.get("class_gap_probe/examples")) is not None:
        text = f"Leaks and wrong labels were looked for in {examples:,.0f} training examples."
        notes.append(Note(NoteKind.SCOPE, "examples behind the findings", text))
    return notes
