"""A monitor's history as tables for the terminal."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from lightning_bounds.dashboard.keys import HEADLINES
from lightning_bounds.dashboard.wording import AUGMENTED

if TYPE_CHECKING:
    from rich.console import Group


def _number(key: str, value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:+.1%}" if key.startswith("class_gap") else f"{value:.3f}"


def summary_table(history: Sequence[Mapping[str, Any]], *, max_classes: int = 10) -> "Group":
    """The first and last value of each headline key, and the classes with the largest gaps. Print it with rich."""
    from rich import box
    from rich.console import Group
    from rich.table import Column, Table
    from rich.text import Text

    numbers = (Column(title, justify="right") for title in ("first", "last"))
    headlines = Table(Column("key", no_wrap=True), *numbers, "kind", box=box.SIMPLE_HEAD)
    for name, key in HEADLINES.items():
        if values := [record[name] for record in history if name in record]:
            headlines.add_row(name, _number(name, values[0]), _number(name, values[-1]), key.kind)
    last = next((record for record in reversed(history) if "class_gap/worst" in record), None)
    if last is None:
        return Group(headlines)
    gaps = {key.partition("/")[2]: value for key, value in last.items() if key.startswith("class_gap_error/")}
    numbers = (Column(title, justify="right") for title in ("error gap", "95% interval", "loss gap"))
    classes = Table("class", *numbers, box=box.SIMPLE_HEAD, title="Validation minus training", title_justify="left")
    for name in sorted(gaps, key=lambda name: -gaps[name])[:max_classes]:
        low, high = (_number("class_gap", last.get(f"class_gap_error_{end}/{name}")) for end in ("low", "high"))
        loss = _number("loss", last.get(f"class_gap_loss/{name}"))
        classes.add_row(Text(name), _number("class_gap", gaps[name]), f"{low} to {high}", loss)
    return Group(headlines, classes, *([Text(AUGMENTED)] if last.get("class_gap_probe/augmented") else []))
