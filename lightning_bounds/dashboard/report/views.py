"""Puts together what several monitors found on one occasion, such as the end of training or one test."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from lightning_bounds.dashboard.notes import Note, NoteKind
from lightning_bounds.dashboard.records import Record, group_of
from lightning_bounds.dashboard.report.data import HeldOutLosses, MonitorResults, RunResults, Snapshot
from lightning_bounds.dashboard.report.numbers import Number

_STAGES = {"fit": "Training", "validate": "Validation", "test": "Test"}


@dataclass
class View:
    """The snapshots of one occasion and prefix, each with its monitor. `call` numbers the views of one title."""

    parts: list[tuple[MonitorResults, Snapshot]]
    call: int = 1

    @property
    def time(self) -> str:
        return max(snapshot.time for _, snapshot in self.parts)

    @property
    def prefix(self) -> str:
        return self.parts[0][0].prefix

    @property
    def stage(self) -> str:
        return self.parts[0][1].stage

    @property
    def held_out(self) -> str:
        return "test" if self.stage == "test" else "validation"

    @property
    def latest(self) -> Snapshot:
        """Monitors with different schedules may have last measured at different steps."""
        return max((snapshot for _, snapshot in self.parts), key=lambda s: (bool(s.values), s.step))

    @property
    def title(self) -> str:
        latest, stage = self.latest, _STAGES.get(self.stage, self.stage)
        name = f"{latest.title}, {self.held_out}" if latest.title else stage
        when = f", {latest.when}" if latest.when else ""
        return f"{self.prefix} {name}{when}".strip() + f" (call {self.call})" * (self.call > 1)

    @cached_property
    def values(self) -> dict[str, float]:
        by_age = sorted((snapshot for _, snapshot in self.parts), key=lambda snapshot: snapshot.step)
        return {key: value for snapshot in by_age for key, value in snapshot.values.items()}

    @property
    def outcomes(self) -> HeldOutLosses | None:
        """They exist where single examples were examined."""
        return next(filter(None, (snapshot.outcomes for _, snapshot in self.parts)), None)

    def number(self, key: str) -> Number | None:
        if key not in self.values:
            return None
        return Number(key, self.values[key], self.held_out, self.when(self.source(key)[1]))

    def when(self, snapshot: Snapshot) -> str:
        """The epoch and step of a snapshot that is older than the view's title says, and otherwise nothing."""
        return snapshot.when if snapshot.step != self.latest.step else ""

    def source(self, key: str) -> tuple[MonitorResults, Snapshot]:
        """The monitor and the snapshot that the key's value comes from."""
        return max(reversed([part for part in self.parts if key in part[1].values]), key=lambda part: part[1].step)

    def course(self, key: str) -> list[Record]:
        """The records of training that led up to the key's value. An evaluation has none."""
        records = self.source(key)[0].records if self.stage == "fit" else []
        return [record for record in records if record["stage"] == "fit" and key in record]

    def notes(self, *kinds: NoteKind) -> list[Note]:
        """Those of these kinds, and each text once."""
        found = (note for _, snapshot in self.parts for note in snapshot.notes if note.kind in kinds)
        return list({note.text: note for note in found}.values())

    @cached_property
    def _class_names(self) -> list[str]:
        return next((monitor.class_names for monitor, _ in self.parts if monitor.class_names), [])

    def class_name(self, label: int) -> str:
        return self._class_names[label] if 0 <= label < len(self._class_names) else f"class {label}"

    def by_class(self, group: str) -> dict[str, float]:
        """The values under `<group>/<class>`, by the name to show. One monitor may know names that another lacks."""
        return {
            tag if monitor.has_named_keys or not tag.isdecimal() else self.class_name(int(tag)): value
            for monitor, snapshot in sorted(self.parts, key=lambda part: part[1].step)
            for tag, value in group_of(snapshot.values, group).items()
        }


def views_of(run: RunResults) -> list[View]:
    """One for each prefix and occasion, the newest first."""
    views: dict[tuple[Any, ...], View] = {}
    for monitor in run.monitors:
        for snapshot in monitor.snapshots:
            views.setdefault((monitor.prefix, *snapshot.occasion), View([])).parts.append((monitor, snapshot))
    by_age = sorted(views.values(), key=lambda view: view.time)
    titles = Counter[str]()
    for view in by_age:
        titles[view.title] += 1
        view.call = titles[view.title]
    prefixes = [monitor.prefix for monitor in run.monitors]
    return sorted(by_age, key=lambda view: -prefixes.index(view.prefix))[::-1]
