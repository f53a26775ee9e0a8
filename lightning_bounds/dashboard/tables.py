"""A monitor's history as tables for the terminal."""

import math
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from lightning_bounds.arguments import one_or_several, plain
from lightning_bounds.dashboard.findings import findings, heading, where_examples
from lightning_bounds.dashboard.keys import HEADLINES, is_headline, is_lower_bound, is_upper_bound, without_loader
from lightning_bounds.dashboard.notes import Note, from_texts
from lightning_bounds.dashboard.records import (
    Record,
    Records,
    error_and_count,
    group_of,
    interval,
    of_one_stage,
    shown_name,
    with_group,
    worst_first,
)
from lightning_bounds.diagnosis.finding import Finding

if TYPE_CHECKING:
    from rich.console import Group
    from rich.table import Table

# The headline keys on which a decision can turn.
_DECISIVE = (
    *("class_gap/overall", "class_error/worst", "group_gap/worst", "subtask_gap/error", "loss_gap/overall"),
    *("lipschitz/log10_upper", "lipschitz/log10_upper_on_box", "lipschitz_l2/log10_upper"),
    *("certified/accuracy", "robust/validation_risk"),
    *("pac_bayes/error_upper", "error_bound/upper", "error_bound/robust_upper", "pruning/sparsity", "signal/chi"),
)
_FEW_KEYS, _FEW_CLASSES = 3, 5


def _number(key: str, value: float) -> str:
    if "loss_gap/" in key:
        return f"{value:+.3g}" if "/overall" in key else f"{value:.3g}"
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
    """A monitor's history as tables for the terminal: every headline key, the worst classes, and what follows.

    Args:
        history: A monitor's `history`.
        max_classes: How many classes to list, from the largest gap down.
        notes: A monitor's `notes`, of which the warnings are repeated.

    Returns:
        A renderable to print with rich.
    """
    from rich.console import Group

    history = of_one_stage(history)
    tables = (
        _headline_table(history, _headline_keys(history)),
        *_class_table(history, plain(max_classes), with_loss=True),
    )
    return Group(*tables, *map(paragraph, findings(history, from_texts(one_or_several(notes)))))


def closing_summary(history: Records, notes: Iterable[Note], diagnosed: Iterable[Finding]) -> "Group":
    """The findings, then the worst classes and the few numbers on which a decision can turn."""
    from rich.console import Group
    from rich.text import Text

    keys = _headline_keys(history)
    few = [key for key in keys if without_loader(key) in _DECISIVE] or keys[:_FEW_KEYS]
    paragraphs = [part for finding in findings(history, notes, diagnosed) for part in (paragraph(finding), "")]
    more = Text("All numbers: rich.print(lightning_bounds.summary_table(monitor.history))", "dim")
    return Group(
        *paragraphs, *_class_table(history, _FEW_CLASSES, with_loss=False), _headline_table(history, few), more
    )


def paragraph(finding: Finding) -> Any:
    from rich.text import Text

    sentences = finding.text, finding.advice, where_examples(finding) if finding.examples else ""
    return Text.assemble((f"{heading(finding)}. ", "bold"), " ".join(filter(None, sentences)))


def _headline_keys(history: Records) -> list[str]:
    found = set(filter(is_headline, {key for record in history for key in record}))
    return sorted(found, key=lambda key: (key not in HEADLINES, list(HEADLINES).index(without_loader(key)), key))


def _headline_table(history: Records, keys: list[str]) -> "Table":
    from rich import box
    from rich.table import Column, Table

    numbers = (Column(title, justify="right") for title in ("first", "last", "in epoch"))
    table = Table(Column("key", no_wrap=True), *numbers, "kind", box=box.SIMPLE_HEAD)
    for key in keys:
        records = [record for record in history if key in record]
        first, last, kind = records[0], records[-1], HEADLINES[without_loader(key)].kind
        table.add_row(key, _number(key, first[key]), _number(key, last[key]), str(last.get("epoch", "")), kind)
    return table


def _class_table(history: Records, count: int, *, with_loss: bool) -> Iterator["Table"]:
    """Each split's error with its number of examples, and the gap between them."""
    from rich import box
    from rich.table import Column, Table
    from rich.text import Text

    for last in with_group(history, "class_gap_error")[-1:] if count else ():
        held_out = "test" if last.get("stage") == "test" else "validation"
        titles = ["training", held_out, "gap", "95% interval", *["loss gap"] * with_loss]
        title = f"Error and number of examples; the gap is {held_out} minus training"
        columns = (Column(name, justify="right") for name in titles)
        table = Table("class", *columns, box=box.SIMPLE_HEAD, title=title, title_justify="left", min_width=len(title))
        for tag in _shown_classes(last, count):
            ends, loss = interval(last, "class_gap_error", tag), last.get(f"class_gap_loss/{tag}")
            cells = [error_and_count(last, split, tag) for split in ("train", "validation")]
            cells.append("-" if (gap := last.get(f"class_gap_error/{tag}")) is None else f"{gap:+.1%}")
            cells.append("-" if ends is None else f"{ends[0]:+.1%} to {ends[1]:+.1%}")
            table.add_row(Text(shown_name(last, tag)), *cells, *["-" if loss is None else f"{loss:.3f}"] * with_loss)
        yield table
