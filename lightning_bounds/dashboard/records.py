"""Reads a monitor's history: one dict per measurement, with `stage`, `epoch`, `step` and the values by key."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar
from weakref import WeakSet

Record = Mapping[str, Any]
Records = Sequence[Record]
LABELS = {"stage": str, "epoch": int, "step": int}  # What a record holds besides its values, with the types.


class FoundNames:
    """Class names that a monitor found by itself. Records hold only numbers, so the names are kept beside them."""

    in_use: ClassVar[WeakSet["FoundNames"]] = WeakSet()

    def __init__(self, records: Records, names: list[str]) -> None:
        self.records, self.names = records, names
        self.in_use.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return FoundNames, (self.records, self.names)


def shown_name(record: Record, tag: str) -> str:
    """The name of the class that is logged under `tag`."""
    owners = (found for found in list(FoundNames.in_use) if any(own is record for own in reversed(found.records)))
    names = next((found.names for found in owners), [])
    if not tag.isdecimal():
        return tag
    return str(names[int(tag)]) if int(tag) < len(names) else tag


def typical_gap(gaps: Sequence[float]) -> float:
    """The median, as the test for outliers takes it: of two middle gaps, the one nearer to 0.

    >>> typical_gap([0.4, -0.1]), typical_gap([0.4, -0.1, 0.2])
    (-0.1, 0.2)
    """
    return min(sorted(gaps)[(len(gaps) - 1) // 2 : len(gaps) // 2 + 1], key=abs, default=math.nan)


def group_of(record: Record, group: str) -> dict[str, float]:
    """The values under `<group>/<name>`, by name."""
    start = f"{group}/"
    return {key[len(start) :]: value for key, value in record.items() if key.startswith(start)}


def of_one_stage(history: Records) -> list[Record]:
    """The records of one stage, since a test must not continue validation's curve.

    That is training, unless there was none or the last stage has evaluated several checkpoints.
    """
    stages = [record.get("stage") for record in history]
    compares_checkpoints = len({record.get("step") for record in history if record.get("stage") == stages[-1]}) > 1
    wanted = ["fit"] if "fit" in stages and not compares_checkpoints else stages[-1:]
    return [record for record, stage in zip(history, stages, strict=True) if stage in wanted]


def with_group(history: Records, group: str) -> list[Record]:
    return of_one_stage([record for record in history if any(key.startswith(f"{group}/") for key in record)])


def worst_first(record: Record, group: str = "class_gap") -> list[str]:
    """The classes or groups that have a gap: those above the typical gap beyond chance, then by the size of the gap."""
    gaps, outliers = group_of(record, f"{group}_error"), group_of(record, f"{group}_outlier")
    return sorted(gaps, key=lambda name: (outliers.get(name, 0) <= 0, -gaps[name]))


def interval(record: Record, group: str, name: str) -> tuple[float, float] | None:
    low, high = record.get(f"{group}_low/{name}"), record.get(f"{group}_high/{name}")
    return None if low is None or high is None else (low, high)


def error_and_count(record: Record, split: str, name: str) -> str:
    """A class's error in "train" or "validation", such as "12% of 300"."""
    error, count = record.get(f"class_error_{split}/{name}"), record.get(f"class_examples_{split}/{name}")
    return "-" if error is None else f"{error:.0%}" + ("" if count is None else f" of {count:,.0f}")


def lipschitz_bound(record: Record) -> float | None:
    return record.get("lipschitz/log10_upper", record.get("lipschitz/log10_upper_on_box"))  # type: ignore[no-any-return]
