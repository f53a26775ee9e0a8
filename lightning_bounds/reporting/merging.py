"""Joins the results of a run's calls: a fit, its resumes, and evaluations, in one process or in several."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

from lightning_bounds.dashboard.report.data import MonitorResults, RunResults, Snapshot

MAX_EVALUATIONS = 20


def _labels(record: dict[str, Any]) -> tuple[Any, ...]:
    return record["stage"], record["epoch"], record["step"]


def _records(earlier: list[dict[str, Any]], later: list[dict[str, Any]], has_trained: bool) -> list[dict[str, Any]]:
    """A checkpoint drops old details, so a record that agrees with an earlier one is that one.

    Training that went on from an older checkpoint replaces what had followed it.
    """
    unmatched = defaultdict(list)
    for place, record in enumerate(earlier):
        unmatched[_labels(record)].append(place)
    new = []
    for record in later:
        places = unmatched[_labels(record)]
        if (match := next((place for place in places if record.items() <= earlier[place].items()), None)) is None:
            new.append(record)
        else:
            places.remove(match)
    replaced = {place for labels, places in unmatched.items() if has_trained and labels[0] == "fit" for place in places}
    return [record for place, record in enumerate(earlier) if place not in replaced] + new


def _supersedes(snapshot: Snapshot, other: Snapshot) -> bool:
    if snapshot.stage != other.stage:
        return False
    if snapshot.stage == "fit":
        return (bool(snapshot.values), snapshot.time) >= (bool(other.values), other.time)
    return (snapshot.epoch, snapshot.step, snapshot.values) == (other.epoch, other.step, other.values)


def _snapshots(earlier: list[Snapshot], later: list[Snapshot]) -> list[Snapshot]:
    """The end of training, and the newest evaluations that differ from each other."""
    kept: list[Snapshot] = []
    for snapshot in sorted([*earlier, *later], key=lambda snapshot: snapshot.time):
        kept = [other for other in kept if not _supersedes(snapshot, other)]
        if (place := next((i for i, other in enumerate(kept) if _supersedes(other, snapshot)), None)) is None:
            kept.append(snapshot)
        else:  # A resume that measured nothing may say why.
            kept[place] = replace(kept[place], notes=list(dict.fromkeys([*kept[place].notes, *snapshot.notes])))
    oldest = [snapshot for snapshot in kept if snapshot.stage != "fit"][:-MAX_EVALUATIONS]
    return [snapshot for snapshot in kept if not any(snapshot is other for other in oldest)]


def merged(earlier: RunResults, later: RunResults, *, has_trained: bool) -> RunResults:
    """All that either holds, each thing once. `has_trained` says that `later` comes from a `fit`."""
    monitors: dict[tuple[str, str], MonitorResults] = {monitor.identity: monitor for monitor in earlier.monitors}
    for monitor in later.monitors:
        before = monitors.get(monitor.identity, replace(monitor, records=[], snapshots=[]))
        monitors[monitor.identity] = replace(
            monitor,
            records=_records(before.records, monitor.records, has_trained),
            snapshots=_snapshots(before.snapshots, monitor.snapshots),
            class_names=monitor.class_names or before.class_names,
        )
    # An evaluation may well have a Trainer with other settings, and has not changed how training ended.
    described_by = (earlier, later) if has_trained else (later, earlier)
    settings = described_by[0].hyperparameters | described_by[1].hyperparameters
    return RunResults(later.name, list(monitors.values()), settings, described_by[1].interruption)
