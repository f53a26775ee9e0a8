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
    **dict.fromkeys(("pac_bayes", "error_bound"), ("bound",)),
    **dict.fromkeys(("signal", "precision"), ("diagnostic",)),
}


@dataclass(frozen=True)
class Card:
    """One finding. `kinds` are those of the numbers in its text."""

    finding: Finding
    heading: str
    classes: str
    kinds: tuple[str, ...]
    pictures: list[Thumbnail]

    @property
    def needs_attention(self) -> bool:
        return self.finding.kind not in _SUMMARIES

    @property
    def positions(self) -> str:
        return where_examples(self.finding) if self.finding.examples else ""


def cards(view: View) -> list[Card]:
    """The findings of all the view's monitors, each once. What was skipped has its own section."""
    pictures: dict[Finding, list[Thumbnail]] = {}
    for _, snapshot in view.parts:
        for place, finding in enumerate(snapshot.findings):
            pictures[finding] = pictures.get(finding) or [p for p in snapshot.pictures if p.finding == place]
    remarks = findings([], view.notes(*(kind for kind in NoteKind if kind not in SKIPPED)))
    said = {finding.text for finding in pictures}
    pictures |= {remark: [] for remark in remarks if remark.text not in said}
    return [
        Card(
            finding,
            heading(finding),
            listed([view.class_name(label) for label in finding.classes], 3),
            _SUMMARIES.get(finding.kind, () if finding.kind == "reservation" else ("measurement",)),
            own,
        )
        for finding, own in pictures.items()
    ]
