"""A monitor's records and notes, and how the records are stored in checkpoints."""

import math
from copy import deepcopy
from typing import Any

import numpy as np
import torch

from lightning_bounds.dashboard.keys import is_headline
from lightning_bounds.dashboard.notes import Note, NoteKind, Notes
from lightning_bounds.dashboard.records import LABELS, FoundNames, Records
from lightning_bounds.dashboard.report.data import RunResults
from lightning_bounds.diagnosis.examples import Columns
from lightning_bounds.diagnosis.finding import Finding
from lightning_bounds.errors import require_format
from lightning_bounds.reporting import history_file
from lightning_bounds.reporting.names import Spellings

FORMAT_VERSION = 1
DETAIL_BYTES = 600_000


def _packed(records: Records, keys: list[str]) -> dict[str, Any]:
    values = [[record.get(key, math.nan) for key in keys] for record in records]
    return {"keys": keys, "values": torch.tensor(values, dtype=torch.float64).view(len(records), len(keys))}


def _unpack_into(records: list[dict[str, Any]], table: dict[str, Any]) -> None:
    """A table with fewer rows than there are records belongs to the last ones."""
    rows = table["values"].tolist()
    for record, row in zip(records[len(records) - len(rows) :], rows, strict=True):
        record.update((key, value) for key, value in zip(table["keys"], row, strict=True) if not math.isnan(value))


class History:
    """The records of past measurements, and the latest note of each kind on each subject.

    `diagnosed` are the latest findings about the data, and `examples` the latest columns by split.
    `shown_names` are the latest names of the classes, by label. `results` are those of all the monitors of the last
    `fit`, `validate` or `test`, on the first rank.
    """

    def __init__(self) -> None:
        self.records: list[dict[str, Any]] = []
        self.notes: Notes = {}
        self.diagnosed: list[Finding] = []
        self.examples: dict[str, Columns] = {}
        self.shown_names: list[str] | None = None
        self.results: RunResults | None = None
        self._found_names: FoundNames | None = None
        self.spellings: Spellings = {}  # For the loggers that do not take every name.

    def show_names(self, names: list[str] | None, *, are_found: bool) -> None:
        """`are_found` says that the user gave none, so that the keys hold labels in their place."""
        self.shown_names = names
        self._found_names = FoundNames(self.records, names) if names and are_found else None

    def add_note(self, note: Note) -> bool:
        """Whether it says anything new."""
        if is_new := self.notes.get((note.kind, note.subject)) != note:
            self.notes[note.kind, note.subject] = note
        return is_new

    def stored(self, detail_bytes: float) -> dict[str, Any]:
        """Tensors and builtins only. Every headline value is kept, and the newest details that fit `detail_bytes`."""
        keys = dict.fromkeys(key for record in self.records for key in record if key not in LABELS)
        details = [key for key in keys if not is_headline(key)]
        kept = int(min(len(self.records), max(1, detail_bytes / (8 * len(details) or 1))))
        return {
            "format_version": FORMAT_VERSION,
            "labels": {label: [record[label] for record in self.records] for label in LABELS},
            **({"class_names": self._found_names.names} if self._found_names else {}),
            **({"spellings": deepcopy(self.spellings)} if self.spellings else {}),
            "headlines": _packed(self.records, list(filter(is_headline, keys))),
            "details": _packed(self.records[len(self.records) - kept :], details),
        }

    def unstored(self) -> dict[str, Any]:
        """What checkpoints leave out and a spawned process hands back all the same, as tensors and builtins."""
        return {
            "notes": [(note.kind.name, note.subject, note.text, note.advice) for note in self.notes.values()],
            "diagnosed": [vars(finding) for finding in self.diagnosed],
            "results": self.results and history_file.as_text(self.results),
            "examples": {
                split: {name: c.tolist() if c.dtype == object else torch.from_numpy(c) for name, c in columns.items()}
                for split, columns in self.examples.items()
            },
        }

    def take_over(self, unstored: dict[str, Any]) -> None:
        for kind, *fields in unstored["notes"]:
            self.add_note(Note(NoteKind[kind], *fields))
        self.diagnosed = [Finding(**fields) for fields in unstored["diagnosed"]]
        self.results = unstored["results"] and history_file.from_text(unstored["results"])
        for split, columns in unstored["examples"].items():
            self.examples[split] = {
                name: np.array(c, dtype=object) if isinstance(c, list) else c.numpy() for name, c in columns.items()
            }

    def restore(self, state: dict[str, Any]) -> None:
        require_format(state, FORMAT_VERSION, "monitor state", "resume without this monitor")
        labels, self.diagnosed = state["labels"], []
        self.records[:] = [dict(zip(labels, row, strict=True)) for row in zip(*labels.values(), strict=True)]
        _unpack_into(self.records, state["headlines"])
        _unpack_into(self.records, state["details"])
        self.show_names(state.get("class_names"), are_found=True)
        self.spellings |= deepcopy(state.get("spellings", {}))
