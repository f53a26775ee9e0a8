"""At the end of a `fit`, `validate` or `test`: makes one report of all the Trainer's monitors."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from typing import Any
from weakref import WeakSet

from lightning.pytorch import Trainer

from lightning_bounds.dashboard.notes import Note, NoteKind
from lightning_bounds.dashboard.report.data import MonitorResults, RunResults, Snapshot
from lightning_bounds.engine import trainer_access
from lightning_bounds.engine.options import Options
from lightning_bounds.engine.run import MonitorRun
from lightning_bounds.engine.settings import settings_of
from lightning_bounds.engine.snapshots import from_records
from lightning_bounds.errors import ConfigurationError
from lightning_bounds.reporting.files import RunFolder
from lightning_bounds.reporting.history import History
from lightning_bounds.reporting.merging import merged

# The loggers whose folder has a report from this process. A later `fit` with one of them adds to that report.
_HAVE_REPORTED: WeakSet[Any] = WeakSet()


@dataclass(frozen=True)
class Contributor:
    """A monitor, as far as the report is concerned. It has a `run` during `fit`, `validate` and `test`."""

    name: str
    options: Options
    history: History
    run: MonitorRun | None

    def results(self, snapshots: list[Snapshot]) -> MonitorResults:
        """Training that is known only from a checkpoint gets a snapshot without a time, which any other replaces."""
        records, options = list(self.history.records), self.options
        if trained := [record for record in records if record["stage"] == "fit"]:
            snapshots = [from_records(trained), *snapshots]
        names = self.history.shown_names
        return MonitorResults(self.name, options.prefix, records, snapshots, names, options.has_class_names)

    @property
    def identity(self) -> tuple[str, str]:
        return self.name, self.options.prefix


def _snapshot(trainer: Trainer, run: MonitorRun, stage: str, time: str) -> Snapshot:
    """An evaluation after `fit` is recorded under Lightning's epoch, and shown under the one that made its weights."""
    snapshot = run.snapshots.latest(stage, time)
    if stage == "fit" or run.labels or not snapshot.values:
        return snapshot
    return replace(snapshot, epoch=trainer_access.epoch_of_weights(trainer))


def results_so_far(
    trainer: Trainer, monitors: Sequence[Contributor], stored: RunResults | None = None, interruption: str = ""
) -> RunResults:
    """The running call's results, joined with those of the monitors' earlier calls and those `stored` in a file."""
    time, stage = datetime.now(timezone.utc).isoformat(timespec="microseconds"), trainer.state.fn
    assert stage is not None
    parts, folder = [], RunFolder.among(trainer.loggers)
    for monitor in monitors:
        parts.append(monitor.results([_snapshot(trainer, monitor.run, stage.value, time)] if monitor.run else []))
    name = folder.name if folder else type(trainer.lightning_module).__name__
    results = stored or RunResults(name, [])
    for monitor in monitors:
        if (own := monitor.history.results) is not None:
            own = replace(own, monitors=[part for part in own.monitors if part.identity == monitor.identity])
            results = merged(results, own, has_trained=not results.monitors)
    if stage == "fit" and trainer.ckpt_path is None:
        results = replace(results, monitors=[_before_retraining(part, parts) for part in results.monitors])
    latest = RunResults(name, parts, settings_of(trainer), interruption)
    results = merged(results, latest, has_trained=stage == "fit")
    private = {monitor.identity for monitor in monitors if not monitor.options.show_images}
    return replace(results, monitors=[m.without_pictures() if m.identity in private else m for m in results.monitors])


def _before_retraining(monitor: MonitorResults, training: Sequence[MonitorResults]) -> MonitorResults:
    """A second `fit` counts its steps anew, so evaluations of the first one's weights would pass for its own."""
    is_retrained = any(snapshot.stage == "fit" for snapshot in monitor.snapshots)
    return (
        replace(monitor, snapshots=[])
        if is_retrained and monitor.identity[1] in {m.prefix for m in training}
        else monitor
    )


def _stored(trainer: Trainer, folder: RunFolder | None, run: MonitorRun) -> RunResults | None:
    """What the folder holds of this run. Training from scratch in a used folder is another run."""
    is_new_run = trainer.state.fn == "fit" and trainer.ckpt_path is None
    if folder is None or (is_new_run and folder.logger not in _HAVE_REPORTED):
        return None
    try:
        return folder.earlier_results()
    except (ConfigurationError, OSError) as error:
        run.reporter.tell(Note(NoteKind.LOGGER_FAILED, "earlier history", str(error)))
        return None


def conclude(trainer: Trainer, monitors: Sequence[Contributor], interruption: str) -> str | None:
    """On the first rank: give each monitor its results, and publish those that want a report.

    Returns the path of the page, if one was written.
    """
    for monitor in monitors:
        if not monitor.options.report:
            monitor.history.results = results_so_far(trainer, [monitor], interruption=interruption)
    reporting = [monitor for monitor in monitors if monitor.options.report]
    if not reporting or (run := reporting[0].run) is None:
        return None
    if interruption and not any(monitor.history.records for monitor in reporting):
        return None  # A run that could not start must not replace an earlier one's report.
    folder = RunFolder.among(trainer.loggers)
    results = results_so_far(trainer, reporting, _stored(trainer, folder, run), interruption)
    for monitor in reporting:
        monitor.history.results = results
    if folder is not None:
        _HAVE_REPORTED.add(folder.logger)
    return run.reporter.publish(results, folder, {m.identity for m in reporting if m.options.upload_images})
