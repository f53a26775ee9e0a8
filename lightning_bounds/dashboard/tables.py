"""A monitor's history as tables for the terminal."""

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from lightning_bounds.arguments import one_or_several, plain
from lightning_bounds.dashboard.findings import findings, heading
from lightning_bounds.dashboard.keys import HEADLINES, is_headline, is_lower_bound, is_upper_bound, without_loader
from lightning_bounds.dashboard.notes import Note, from_texts
from lightning_bounds.dashboard.records import (
    Record,
    Records,
    error_and_count,
    group_of,
    interval,
    of_one_stage,
    with_group,
    worst_first,
)
from lightning_bounds.diagnosis.finding import Finding

if TYPE_CHECKING:
    from rich.console import Group


def _number(key: str, value: float) -> str:
    if "gap" in key and not key.endswith("/outliers"):
        return f"{value:+.1%}"
    if "class_error" in key:
        return f"{value:.1%}"
    if is_upper_bound(key):
        return f"{math.ceil(1000 * value) / 1000:.3f}"
    if is_lower_bound(key):
        return f"{math.floor(1000 * value) / 1000:.3f}"
    return f"{value:,.0f}" if key.endswith("/outliers") or abs(value) >= 1000 else f"{value:.3f}"


def _shown_classes(record: Record, count: int) -> list[str]:
    """Those with the largest gaps. The last row goes to the class with the highest error, if it has no other."""
    ranked, errors = worst_first(record)[:count], group_of(record, "class_error_validation")
    hardest = max(errors, key=errors.__getitem__, default=None)
    return ranked if hardest is None or hardest in ranked or count < 2 else [*ranked[: count - 1], hardest]


def summary_table(history: Records, *, max_classes: int = 10, notes: Iterable[str] = ()) -> "Group":
    """A monitor's history as tables for the terminal: the headline keys, the worst classes, and what follows.

    Args:
        history: A monitor's `history`.
        max_classes: How many classes to list, from the largest gap down.
        notes: A monitor's `notes`, of which the warnings are repeated.

    Returns:
        A renderable to print with rich.
    """
    return summary_of(history, plain(max_classes), from_texts(one_or_several(notes)))


def summary_of(history: Records, max_classes: int, notes: Iterable[Note], diagnosed: Iterable[Finding] = ()) -> "Group":
    from rich import box
    from rich.console import Group
    from rich.table import Column, Table
    from rich.text import Text

    history = of_one_stage(history)
    numbers = (Column(title, justify="right") for title in ("first", "last", "in epoch"))
    headlines = Table(Column("key", no_wrap=True), *numbers, "kind", box=box.SIMPLE_HEAD)
    found = set(filter(is_headline, {key for record in history for key in record}))
    for name in sorted(found, key=lambda key: (key not in HEADLINES, list(HEADLINES).index(without_loader(key)), key)):
        records = [record for record in history if name in record]
        kind = HEADLINES[without_loader(name)].kind
        first, last = records[0], records[-1]
        headlines.add_row(name, _number(name, first[name]), _number(name, last[name]), str(last.get("epoch", "")), kind)
    parts: list[Any] = [headlines]
    for last in with_group(history, "class_gap_error")[-1:] if max_classes else ():
        held_out = "Test" if last.get("stage") == "test" else "Validation"
        numbers = (
            Column(title, justify="right")
            for title in ("training", held_out.lower(), "gap", "95% interval", "loss gap")
        )
        title = f"{held_out} minus training error"
        parts.append(classes := Table("class", *numbers, box=box.SIMPLE_HEAD, title=title, title_justify="left"))
        for name in _shown_classes(last, max_classes):
            ends, loss = interval(last, "class_gap_error", name), last.get(f"class_gap_loss/{name}")
            margin = "-" if ends is None else f"{ends[0]:+.1%} to {ends[1]:+.1%}"
            gap = "-" if (size := last.get(f"class_gap_error/{name}")) is None else f"{size:+.1%}"
            errors = (error_and_count(last, split, name) for split in ("train", "validation"))
            classes.add_row(Text(name), *errors, gap, margin, "-" if loss is None else f"{loss:.3f}")
    for finding in findings(history, notes, diagnosed):
        parts.append(Text.assemble((f"{heading(finding)}. ", "bold"), f"{finding.text} {finding.advice}".rstrip()))
    return Group(*parts)
