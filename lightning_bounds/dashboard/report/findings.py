"""The page's first section: findings, each with the pictures of its examples."""

from dataclasses import dataclass

from lightning_bounds.dashboard.findings import findings, heading, where_examples
from lightning_bounds.dashboard.notes import NoteKind
from lightning_bounds.dashboard.report.data import Thumbnail
from lightning_bounds.dashboard.report.views import View
from lightning_bounds.dashboard.wording import listed
from lightning_bounds.diagnosis.finding import Finding

SKIPPED = (NoteKind.SKIPPED, NoteKind.OUT_OF_MEMORY, NoteKind.INTERNAL_ERROR, NoteKind.LOGGER_FAILED)
# Findings that put a measurement into words. The others say that something needs attention.
_SUMMARIES = {
    **dict.fromkeys(("class_gap", "group_gap", "loss_gap", "robustness"), ("measurement",)),
    **dict.fromkeys(("lipschitz_bound", "certified_accuracy"), ("bound", "measurement")),
    **dict.fromkeys(("pac_bayes", "robust_gap_bound"), ("bound",)),
    "signal": ("measurement", "diagnostic"),
    "aligned_layers": ("diagnostic",),
    **dict.fromkeys(("precision", "not_looked_at"), ()),
}
# The kinds of the numbers in a finding's text, where they are not just measurements.
_KINDS = {**_SUMMARIES, "redundant_units": ("diagnostic",), "reservation": ()}


@dataclass(frozen=True)
class Card:
    """One finding. `kinds` are those of the numbers in its text."""

    finding: Finding
    heading: str
    classes: str
    kinds: tuple[str, ...]
    pictures: list[Thumbnail]
    when: str

    @property
    def needs_attention(self) -> bool:
        return self.finding.kind not in _SUMMARIES

    @property
    def positions(self) -> str:
        return where_examples(self.finding) if self.finding.examples else ""


def _card(view: View, finding: Finding, pictures: list[Thumbnail], when: str) -> Card:
    classes = listed([view.class_name(label) for label in finding.classes], 3)
    return Card(finding, heading(finding), classes, _KINDS.get(finding.kind, ("measurement",)), pictures, when)


def cards(view: View) -> list[Card]:
    """The findings of all the view's monitors, each once. The guarantee and what was skipped have their sections."""
    by_text: dict[str, Card] = {}
    for _, snapshot in view.parts:
        for place, finding in enumerate(snapshot.findings):
            pictures = [picture for picture in snapshot.pictures if picture.finding == place]
            if pictures or finding.text not in by_text:
                by_text[finding.text] = _card(view, finding, pictures, view.when(snapshot))
    for remark in findings([], view.notes(*(kind for kind in NoteKind if kind not in SKIPPED))):
        by_text.setdefault(remark.text, _card(view, remark, [], ""))
    return [card for card in by_text.values() if card.finding.kind != "error_bound"]
