"""Joins the ranks' results for single examples, and keeps each split's running record."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from lightning_bounds.dashboard.notes import NoteKind
from lightning_bounds.diagnosis.evidence import Profiles
from lightning_bounds.diagnosis.examples import UNKNOWN, ExampleRecord, Scores, combined, occurrences, places_in
from lightning_bounds.diagnosis.inputs import MEAN
from lightning_bounds.engine.quantity import Reading
from lightning_bounds.quantities.class_gap.log import ExampleLog


@dataclass(frozen=True)
class SplitExamples:
    """What all ranks know about one split's examples. `size` counts those without a record too."""

    record: ExampleRecord
    profiles: Profiles | None
    size: int | None


def _looked_up(scores: Scores, log: ExampleLog) -> Scores:
    """With the positions of equal examples in the log's catalogue. Twins are interchangeable, so each gets one."""
    assert log.catalogue is not None
    known, wanted = (
        combined(log.catalogue.fingerprints, log.catalogue.labels),
        combined(scores.fingerprint, scores.label),
    )
    places = places_in(combined(known, occurrences(known)), combined(wanted, occurrences(wanted)))
    places = np.where(places == UNKNOWN, places_in(known, wanted), places)  # A sampler may draw one example twice.
    # Without classes, equal inputs may have different targets.
    is_found = (places != UNKNOWN) & ~((scores.label == UNKNOWN) & np.isin(wanted, known[occurrences(known) > 0]))
    positions, paths = log.catalogue.positions[places], log.catalogue_paths[places]
    paths[~is_found] = None
    return replace(scores, position=np.where(is_found, positions, UNKNOWN), path=paths)


def _without_positions(scores: Scores) -> Scores:
    return replace(scores, position=np.full(len(scores), UNKNOWN))


def _joined(logs: Sequence[ExampleLog], parts: list[Scores], is_distinct: bool) -> tuple[Scores, str | None]:
    """All ranks' examples, each once, and why positions are missing if they are."""
    obstacle = next(filter(None, (log.obstacle for log in logs)), None)
    if not is_distinct and len(parts) > 1:
        # Each rank has its own sampler or data set. The ranks may see the same examples, or number theirs alike.
        parts = [
            part if log.catalogue is None else _looked_up(part, log) for log, part in zip(logs, parts, strict=True)
        ]
        if all(np.array_equal(np.sort(part.identity), np.sort(parts[0].identity)) for part in parts):
            parts = parts[:1]
        scores = Scores.joined(parts)
        known = scores[scores.position != UNKNOWN]
        if len(np.unique(known.position)) < len(np.unique(combined(known.position, known.fingerprint, known.label))):
            return _without_positions(scores), "each rank has a data set of its own"
    else:
        scores = Scores.joined(parts) if logs[0].catalogue is None else _looked_up(Scores.joined(parts), logs[0])
    scores = scores[(scores.position == UNKNOWN) | (occurrences(scores.position) == 0)]
    return scores[scores.position.argsort(kind="stable")], obstacle


def _joined_profiles(parts: Sequence[Profiles]) -> Profiles | None:
    """Ranks that saw the same examples must not make a test more certain."""
    distinct = list({np.sort(part.values[:, MEAN]).tobytes(): part for part in parts}.values())
    if len(distinct) < 2:
        return distinct[0] if distinct else None
    labels, values = np.concatenate([p.labels for p in distinct]), np.concatenate([p.values for p in distinct])
    return Profiles(labels, values, distinct[0].shape if len({part.shape for part in distinct}) == 1 else None)


class Records:
    """The running record of each split, by its name. No checkpoint holds them."""

    def __init__(self) -> None:
        self.by_split: dict[str, ExampleRecord] = {}

    def updated(
        self, split: str, logs: Sequence[ExampleLog | None], is_distinct: bool, reading: Reading, weight: float = 1.0
    ) -> SplitExamples | None:
        """Add a measurement. Its columns, and a note on unknown positions, go into `reading`."""
        found = [(log, scores) for log in logs if log is not None and (scores := log.scores()) is not None]
        if not any(len(scores) for _, scores in found):
            return None
        filled = [log for log, _ in found]
        scores, obstacle = _joined(filled, [scores for _, scores in found], is_distinct)
        self.by_split[split] = record = ExampleRecord.of(scores, self.by_split.get(split), weight)
        reading.examples[split] = record.columns()
        if (scores.position == UNKNOWN).any():
            why = obstacle or "they differ from one reading to the next, or their batches lost examples"
            text = f'The positions of examples in "{split}" are not known, and their `index` is -1: {why}.'
            reading.note(f"positions in {split}", text, NoteKind.OMISSION)
        return SplitExamples(record, _joined_profiles([log.profiles for log in filled if log.profiles]), filled[0].size)
