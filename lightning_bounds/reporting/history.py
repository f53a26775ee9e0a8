"""A monitor's records: how they are stored in checkpoints, and how they return from a spawned process."""

import math
import os
import tempfile
import uuid
import weakref
from pathlib import Path
from typing import Any

import torch

from lightning_bounds.dashboard.keys import is_headline
from lightning_bounds.errors import require_format

FORMAT_VERSION = 1
_DETAIL_BYTES = 600_000

Record = dict[str, Any]
_LABELS = ("stage", "epoch", "step")


def _packed(records: list[Record], keys: list[str]) -> dict[str, Any]:
    values = [[record.get(key, math.nan) for key in keys] for record in records]
    return {"keys": keys, "values": torch.tensor(values, dtype=torch.float64).view(len(records), len(keys))}


def _unpack_into(records: list[Record], table: dict[str, Any]) -> None:
    """A table with fewer rows than there are records belongs to the last ones."""
    rows = table["values"].tolist()
    for record, row in zip(records[len(records) - len(rows) :], rows, strict=True):
        record.update((key, value) for key, value in zip(table["keys"], row, strict=True) if not math.isnan(value))


class History:
    """The records of past measurements, what the user was told, and what each quantity remembers."""

    def __init__(self) -> None:
        self.records: list[Record] = []
        self.notes: dict[str, str] = {}
        self.memory: dict[str, Any] = {}
        self._process = os.getpid()
        self._mailbox = Path(tempfile.gettempdir(), f"lightning_bounds-{uuid.uuid4().hex}.pt")
        weakref.finalize(self, _remove_if_owner, self._mailbox, self._process)

    def state(self, detail_bytes: float = _DETAIL_BYTES) -> dict[str, Any]:
        """Tensors and builtins only. Every headline value is kept, and the newest details that fit `detail_bytes`."""
        keys = dict.fromkeys(key for record in self.records for key in record if key not in _LABELS)
        details = [key for key in keys if not is_headline(key)]
        kept = int(min(len(self.records), max(1, detail_bytes / (8 * len(details) or 1))))
        return {
            "format_version": FORMAT_VERSION,
            "labels": {label: [record[label] for record in self.records] for label in _LABELS},
            "headlines": _packed(self.records, list(filter(is_headline, keys))),
            "details": _packed(self.records[len(self.records) - kept :], details),
            "memory": {name: list(value) for name, value in self.memory.items()},
        }

    def load(self, state: dict[str, Any]) -> None:
        require_format(state, FORMAT_VERSION, "monitor state", "resume without this monitor")
        labels = state["labels"]
        self.records[:] = [dict(zip(labels, row, strict=True)) for row in zip(*labels.values(), strict=True)]
        _unpack_into(self.records, state["headlines"])
        _unpack_into(self.records, state["details"])
        self.memory.clear()
        self.memory.update(state["memory"])

    def send_home(self) -> None:
        """Lightning brings nothing of a callback back from a spawned process, so it travels through a file."""
        if os.getpid() != self._process:
            with open(self._mailbox, "wb", opener=lambda path, flags: os.open(path, flags | os.O_EXCL, 0o600)) as file:
                torch.save({**self.state(math.inf), "notes": self.notes}, file)

    def collect(self) -> None:
        """Take over what a spawned process left. The next spawned one does so too, if the parent has not looked."""
        if self._mailbox.exists():
            state = torch.load(self._mailbox, weights_only=True)
            self._mailbox.unlink()
            self.load(state)
            self.notes.update(state["notes"])


def _remove_if_owner(path: Path, process: int) -> None:
    if os.getpid() == process:
        path.unlink(missing_ok=True)
