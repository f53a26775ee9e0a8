"""The coordinates of small line charts, which the templates draw as SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from lightning_bounds.dashboard.records import Records
from lightning_bounds.dashboard.report.numbers import Number

_MOST_POINTS = 300


@dataclass(frozen=True)
class Line:
    """`points` are in percent of the chart, from its top left corner."""

    kind: str
    points: str


@dataclass(frozen=True)
class Chart:
    """Lines, and the labels of the axes' ends."""

    lines: list[Line]
    top: str
    bottom: str
    start: str
    end: str
    is_logarithmic: bool


def chart(records: Records, keys: Sequence[str]) -> Chart | None:
    """These keys, which share a unit, over the steps. None if there is no course to show."""
    records = [*records[: -1 : math.ceil(len(records) / _MOST_POINTS) or 1], *records[-1:]]
    series = {key: [(r["step"], r[key]) for r in records if math.isfinite(r.get(key, math.nan))] for key in keys}
    steps = [step for points in series.values() for step, _ in points]
    if len(set(steps)) < 2:
        return None
    values = [value for points in series.values() for _, value in points]
    first, last, high = min(steps), max(steps), Number(keys[0], max(values))
    low = Number(keys[0], min(*values, 0.0) if high.is_share else min(values))
    span = (high.value - low.value) or 1.0

    def place(step: int, value: float) -> str:
        return f"{100 * (step - first) / (last - first):.1f},{100 - 100 * (value - low.value) / span:.1f}"

    lines = [Line(Number(key, 0).kind, " ".join(place(*p) for p in points)) for key, points in series.items() if points]
    return Chart(lines, high.text, low.text, f"step {first:,}", f"step {last:,}", high.is_logarithm)
