"""The tables with a row for each class or group."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

from lightning_bounds.dashboard.findings import heading
from lightning_bounds.dashboard.keys import for_loader, loader_of
from lightning_bounds.dashboard.records import group_of
from lightning_bounds.dashboard.report.numbers import Number
from lightning_bounds.dashboard.report.views import View

# Each column's keys, its title, and the keys of the numbers of examples behind it.
_OF_CLASSES = (
    ("class_error_validation", "{held_out} error", "class_examples_validation"),
    ("class_error_train", "Training error", "class_examples_train"),
    ("class_gap_error", "Gap", ""),
    ("error_bound_measured", "Error counted for the bound", "error_bound_examples"),
    ("error_bound_upper", "True error", ""),
    ("pac_bayes_error_upper", "True error, PAC-Bayes network", ""),
    ("certified_accuracy", "Certified accuracy", ""),
    ("robust_validation_risk", "Error under attack", ""),
    ("robust_gap", "Gap under attack", ""),
)
_OF_GROUPS = (("group_gap_error", "Error gap", ""), ("group_gap_loss", "Loss gap", ""))


@dataclass(frozen=True)
class Cell:
    """A value with its 95% interval or its number of examples, where it has those."""

    number: Number
    interval: tuple[Number, Number] | None
    examples: float | None


@dataclass(frozen=True)
class Column:
    title: str
    kind: str
    cells: dict[str, Cell]
    when: str


@dataclass(frozen=True)
class Table:
    """`names` are the rows, from the first column's highest value down. `marks` are their findings' headings."""

    subject: str
    names: list[str]
    columns: list[Column]
    marks: Mapping[str, list[str]] = field(default_factory=dict)


def column_of(view: View, group: str, title: str, counted: str) -> Column:
    """The values under `<group>/`, with the numbers of examples under `<counted>/`."""
    read = partial(group_of, view.values) if group.startswith("group_") else view.by_class
    low, high, counts = read(f"{group}_low"), read(f"{group}_high"), read(counted) if counted else {}
    number, cells = partial(Number, f"{group}/"), {}
    for name, value in read(group).items():
        interval = (number(low[name]), number(high[name])) if name in low and name in high else None
        cells[name] = Cell(number(value), interval, counts.get(name))
    first = next((view.number(key) for key in view.values if key.startswith(f"{group}/")), None)
    return Column(title, number(0).kind, cells, first.when if first else "")


def tables_of(subject: str, columns: list[Column], marks: Mapping[str, list[str]]) -> list[Table]:
    if not (columns := [column for column in columns if column.cells]):
        return []
    first, names = columns[0].cells, dict.fromkeys(name for column in columns for name in column.cells)
    rows = sorted(names, key=lambda name: -first[name].number.value if name in first else math.inf)
    return [Table(subject, rows, columns, marks)]


def _marks(view: View) -> dict[str, list[str]]:
    marks: dict[str, dict[str, None]] = defaultdict(dict)
    for finding in (finding for _, snapshot in view.parts for finding in snapshot.findings):
        for label in finding.classes if finding.kind != "leakage" else ():  # Copies are of any class.
            marks[view.class_name(label)][heading(finding)] = None
    for name, sign in view.by_class("class_gap_outlier").items():
        if sign > 0:
            marks[name]["Large gap"] = None
    return {name: list(headings) for name, headings in marks.items()}


def tables(view: View) -> list[Table]:
    """The table of classes and that of groups, where there are any."""
    held_out = view.held_out.capitalize()
    repeated = "error_bound_measured" if "class_error/worst" in view.values else None  # Nearly the held-out error.
    of_classes = [
        column_of(view, key, title.format(held_out=held_out), n) for key, title, n in _OF_CLASSES if key != repeated
    ]
    for loader in sorted(set(map(loader_of, view.values)) - {0}):
        further = (("class_error_validation", "Error"), ("class_gap_error", "Gap"))
        of_classes += (
            column_of(view, for_loader(key, loader), f"{title}, loader {loader}", "") for key, title in further
        )
    of_groups = [column_of(view, *column) for column in _OF_GROUPS]
    return tables_of("Class", of_classes, _marks(view)) + tables_of("Group", of_groups, {})
