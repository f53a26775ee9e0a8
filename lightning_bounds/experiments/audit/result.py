"""What an audit gives."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from pathlib import Path
from typing import Any

from lightning_bounds.dashboard.findings import findings
from lightning_bounds.dashboard.keys import in_stage
from lightning_bounds.dashboard.notes import Note, NoteKind, as_texts
from lightning_bounds.dashboard.report.data import MonitorResults, RunResults, Snapshot
from lightning_bounds.dashboard.report.page import render_page
from lightning_bounds.diagnosis.finding import Finding
from lightning_bounds.experiments.audit.checkpoints import Checkpoint
from lightning_bounds.reporting.files import save_page


@dataclass(frozen=True)
class CheckpointResult:
    """One checkpoint's results: its `record` of the history, its `findings` in order of harm, and the `notes`."""

    path: Path | None
    record: dict[str, Any] = field(repr=False)
    findings: list[Finding] = field(repr=False)
    notes: list[str] = field(repr=False)

    @classmethod
    def of(cls, checkpoint: Checkpoint, passes: Sequence[MonitorResults]) -> "CheckpointResult":
        record: dict[str, Any] = {"checkpoint": checkpoint.path and str(checkpoint.path)}
        record |= {"stage": passes[0].snapshots[0].stage, "epoch": checkpoint.epoch, "step": checkpoint.step}
        found: list[Finding] = []
        notes: list[Note] = []
        for own in passes:
            snapshot = own.snapshots[0]
            for key, value in own.records[0].items():
                record.setdefault(in_stage(key, snapshot.stage), value)
            # Both passes see the same training examples, and would report their faults twice.
            known = {(finding.kind, finding.classes) for finding in found if finding.split == "train"}
            found += (f for f in snapshot.findings if f.split != "train" or (f.kind, f.classes) not in known)
            notes += snapshot.notes
        diagnosed = [finding for finding in found if finding.split is not None]
        in_order = list(dict.fromkeys([*findings([], notes, diagnosed), *found]))
        return cls(checkpoint.path, record, in_order, as_texts(notes))


def skipping_note(path: Path, reason: str) -> Note:
    return Note(NoteKind.SKIPPED, str(path), f"Skipped the checkpoint {path}. {reason}")


class AuditResult:
    """The results of `audit`.

    Attributes:
        checkpoints: A `CheckpointResult` for each checkpoint that was measured, in the given order.
        skipped: Why each of the others was not, by its path.
    """

    def __init__(self, name: str) -> None:
        self.checkpoints: list[CheckpointResult] = []
        self.skipped: dict[Path, str] = {}
        self._name = name
        self._passes: list[tuple[Checkpoint, MonitorResults]] = []

    def add(self, checkpoint: Checkpoint, passes: Sequence[MonitorResults]) -> None:
        self.checkpoints.append(CheckpointResult.of(checkpoint, passes))
        self._passes += [(replace(checkpoint, content={}), own) for own in passes]

    @property
    def history(self) -> list[dict[str, Any]]:
        """One dict per checkpoint: `checkpoint`, `stage`, `epoch`, `step`, and the values by key.

        The keys of what was measured on test data start with `test_`.
        """
        return [own.record for own in self.checkpoints]

    @property
    def findings(self) -> list[Finding]:
        """Those of the last checkpoint, in the light of its run's earlier ones; then one for each that was skipped."""
        last = [finding for own in self.checkpoints[-1:] for finding in own.findings]
        return last + findings([], self._skipping_notes())

    def _skipping_notes(self) -> list[Note]:
        return [skipping_note(path, reason) for path, reason in self.skipped.items()]

    def save_html(self, path: str | os.PathLike[str]) -> Path:
        """Write the report on all the checkpoints: one HTML file that needs no network.

        Args:
            path: The file to write. Its folder is made if there is none.

        Returns:
            That path.
        """
        titles = short_names([own.path for own in self.checkpoints if own.path])
        snapshots = [Snapshot("validate", 0, 0, notes=self._skipping_notes(), title="Files")] * bool(self.skipped)
        for checkpoint, own in self._passes:
            snapshots.append(replace(own.snapshots[0], title=titles[checkpoint.path] if checkpoint.path else ""))
        named = self._passes[-1][1] if self._passes else MonitorResults("audit", "", [], [])
        monitor = replace(named, records=[], snapshots=snapshots)
        return save_page(render_page(RunResults(f"Audit of {self._name}", [monitor])), path)

    def __repr__(self) -> str:
        return f"<AuditResult of {self._name}: {len(self.checkpoints)} measured, {len(self.skipped)} skipped>"


def short_names(paths: Sequence[Path]) -> dict[Path, str]:
    """Each path without the folders that all of them share."""
    parts = [Path(os.path.abspath(path)).parts for path in paths]
    folders = zip(*(own[:-1] for own in parts), strict=False)
    shared = len(list(takewhile(lambda names: len(set(names)) == 1, folders)))
    return {path: str(Path(*own[shared:])) for path, own in zip(paths, parts, strict=True)}
