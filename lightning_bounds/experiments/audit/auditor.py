"""Measures one checkpoint after another, and divides the audit's delta among them."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torch.nn.parameter import is_lazy

from lightning_bounds.dashboard.notes import Note, NoteKind
from lightning_bounds.dashboard.report.data import MonitorResults
from lightning_bounds.engine.trainer_access import epoch_of_weights
from lightning_bounds.errors import CannotMeasureError, ConfigurationError, users_code
from lightning_bounds.experiments.audit import passes
from lightning_bounds.experiments.audit.checkpoints import Checkpoint, load_weights, read_checkpoint
from lightning_bounds.experiments.audit.data import DataSource, Loaders
from lightning_bounds.experiments.audit.diagnosing import ReplayedGap
from lightning_bounds.experiments.audit.lending import lent
from lightning_bounds.experiments.audit.monitors import Confidence, PassMonitors, Settings
from lightning_bounds.experiments.audit.progress import AuditProgress
from lightning_bounds.experiments.audit.result import AuditResult, skipping_note
from lightning_bounds.experiments.audit.robust_gap import is_sampled
from lightning_bounds.experiments.trainers import without_banners
from lightning_bounds.graph.inputs import host_copy
from lightning_bounds.reporting.reporter import show

# Of delta, where the bound on the robust gap attacks only a sample of the training data.
SHARE_OF_TRAINING_SAMPLE = 0.1
_UNKNOWN_RUN = (
    "Skipped the error bound on the validation data. They may have chosen these weights, and only a full checkpoint "
    "says how often they were looked at."
)


@dataclass
class Auditor:
    """One call of `audit`."""

    model: Any
    source: DataSource
    settings: Settings
    delta: float
    trainer_options: Mapping[str, Any]
    _previous: Checkpoint | None = None
    _gaps: dict[bool, ReplayedGap] = field(default_factory=dict)  # By whether the split is the test's.
    _said: set[tuple[NoteKind, str]] = field(default_factory=set)

    def run(self, paths: Sequence[Path], *, shows_progress: bool) -> AuditResult:
        result, count = AuditResult(type(self.model).__name__), max(1, len(paths))
        progress = AuditProgress(count, is_enabled=shows_progress)
        with closing(progress), without_banners(), self.source.opened():
            for place, path in enumerate(paths or [None]):
                is_last = path is None or all(later.parent != path.parent for later in paths[place + 1 : place + 2])
                if (refusal := self._add(result, path, progress, count, is_last=is_last)) is not None:
                    if path is None:
                        raise refusal
                    result.skipped[path] = str(refusal)
                    progress.clear()
                    show(f"audit: {skipping_note(path, str(refusal)).text}", NoteKind.SKIPPED)
                progress.count_checkpoint()
        return result

    def _add(
        self, result: AuditResult, path: Path | None, progress: AuditProgress, count: int, *, is_last: bool
    ) -> CannotMeasureError | None:
        """Returns why this checkpoint cannot be measured, if so. What would fail with every checkpoint is raised."""
        model, source = self.model, self.source
        try:
            checkpoint = self._as_it_is() if path is None else read_checkpoint(path)
        except CannotMeasureError as refusal:
            return refusal
        with lent(model, [source.datamodule, *vars(source.given).values()]):
            trainer = passes.attached_trainer(model, source.datamodule, self.trainer_options, progress)
            with source.loaders_for(trainer, checkpoint.content) as loaders:
                if loaders.val is None and loaders.test is None:
                    raise ConfigurationError(
                        "An audit needs held-out data. Pass `val_loader=`, `test_loader=`, or a `datamodule=` that has "
                        "either."
                    )
                passes.configure(trainer)
                try:
                    notes = [*source.notes, *load_weights(model, checkpoint)]
                    found = self._measure(trainer, checkpoint, loaders, notes, count, is_last=is_last)
                except CannotMeasureError as refusal:
                    return refusal
                finally:
                    with users_code("The model's `teardown`"):
                        model.teardown("fit")
        result.add(checkpoint, found)
        progress.clear()
        self._show(checkpoint, [note for own in found for note in own.snapshots[0].notes])
        return None

    def _as_it_is(self) -> Checkpoint:
        """Its weights are loaded again, since `setup` or `configure_model` may build or fill the layers anew."""
        model, state = self.model, self.model.state_dict()
        state.update({name: host_copy(value) for name, value in state.items() if not is_lazy(value)})
        epoch = epoch_of_weights(model.trainer) if model.current_epoch else 0
        return Checkpoint(None, {"state_dict": state}, epoch, model.global_step)

    def _measure(
        self, trainer: Any, checkpoint: Checkpoint, loaders: Loaders, notes: list[Note], count: int, *, is_last: bool
    ) -> list[MonitorResults]:
        if self._previous is None or not checkpoint.follows(self._previous):
            self._gaps = {is_test: ReplayedGap(self.settings.shared["class_names"]) for is_test in (False, True)}
        self._previous = replace(checkpoint, content={})
        self._gaps[False].move_to(checkpoint, is_last=is_last)
        splits = [is_test for is_test, loader in enumerate((loaders.val, loaders.test)) if loader is not None]
        is_shared = self.settings.allowed.is_wanted and is_sampled(loaders.training_size)
        of_sample = self.delta * SHARE_OF_TRAINING_SAMPLE * is_shared
        guaranteed = [is_test for is_test in splits if is_test or checkpoint.tells_its_run]
        found = []
        for is_test in map(bool, splits):
            of_errors = (self.delta - of_sample) / len(guaranteed) if is_test in guaranteed else None
            confidence = Confidence(of_errors, of_sample / len(splits), count)
            monitors = PassMonitors(self.settings, checkpoint, loaders, self._gaps[is_test], confidence)
            passes.run_pass(trainer, checkpoint, loaders, monitors.callbacks, is_test=is_test)
            found.append(own := monitors.results())
            own.snapshots[0].notes.extend([*notes, *self._on_confidence(of_errors, has_other=bool(guaranteed))])
        return found

    def _on_confidence(self, of_errors: float | None, *, has_other: bool) -> list[Note]:
        if of_errors is None:
            advice = "" if has_other else "Pass examples that chose nothing as `test_loader=`."
            return [Note(NoteKind.OMISSION if has_other else NoteKind.SKIPPED, "error bound", _UNKNOWN_RUN, advice)]
        text = (
            f"The guarantees on this split have {of_errors:g} of the audit's delta. All bounds of the audit "
            f"hold together, except with probability {self.delta:g}."
        )
        return [Note(NoteKind.CONDITION, "delta of the audit", text)] * (of_errors < self.delta)

    def _show(self, checkpoint: Checkpoint, notes: Sequence[Note]) -> None:
        """Each warning once, with the first checkpoint that has it, and the first other note on each subject."""
        for note in notes:
            if (said := (note.kind, note.text if note.kind.is_warning else note.subject)) not in self._said:
                self._said.add(said)
                where = f" of {checkpoint.path}" if checkpoint.path and note.kind.is_warning else ""
                show(f"audit{where}: {note.text} {note.advice}".rstrip(), note.kind)
