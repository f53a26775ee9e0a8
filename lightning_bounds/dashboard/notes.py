"""What a monitor says besides its numbers."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum


class NoteKind(Enum):
    """What a note is about. The value heads the finding that repeats it."""

    SCOPE = "Scope"  # what was measured, on which data, and what a number assumes
    CONDITION = "Condition"  # what a guarantee on the true error assumes and covers
    OMISSION = "Left out"  # single values that are missing from a measurement
    COST = "Cost"
    SIGNAL = "Signal propagation"  # what the initial weights do to a signal
    PRECISION = "Precision"  # the bounds are for another arithmetic than the run's
    RESERVATION = "Reservation"  # a logged number may mislead
    SKIPPED = "Not measured"
    OUT_OF_MEMORY = "Out of memory"
    INTERNAL_ERROR = "Internal error"
    LOGGER_FAILED = "Not logged"
    UNKNOWN = "Note"

    @property
    def is_warning(self) -> bool:
        return self.is_finding and self not in (NoteKind.SIGNAL, NoteKind.PRECISION)

    @property
    def is_finding(self) -> bool:
        return self not in (NoteKind.SCOPE, NoteKind.CONDITION, NoteKind.OMISSION, NoteKind.COST)


@dataclass(frozen=True)
class Note:
    """One remark. A later note of the same kind and subject takes its place."""

    kind: NoteKind
    subject: str
    text: str
    advice: str = ""


Notes = dict[tuple[NoteKind, str], Note]

# `monitor.notes` are plain strings, which any serialiser takes. This finds their kinds again for `summary_table`.
_HANDED_OUT: dict[str, Note] = {}


def as_texts(notes: Iterable[Note]) -> list[str]:
    by_text = {note.text: note for note in notes}
    _HANDED_OUT.update(by_text)
    return list(by_text)


def from_texts(texts: Iterable[str]) -> list[Note]:
    """The notes that `as_texts` gave these strings for. Others, such as saved ones, have an unknown kind."""
    return [_HANDED_OUT.get(text) or Note(NoteKind.UNKNOWN, text, text) for text in texts]
