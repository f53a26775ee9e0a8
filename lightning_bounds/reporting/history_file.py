"""The history file: a run's results as JSON. docs/formats.md describes it."""

import json
import math
from dataclasses import MISSING, fields, is_dataclass
from enum import Enum
from functools import cache
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

from lightning_bounds.dashboard.records import LABELS
from lightning_bounds.dashboard.report.data import MonitorResults, RunResults
from lightning_bounds.errors import ConfigurationError, require_format

FORMAT_VERSION = 1
_NOT_FINITE = ("inf", "-inf", "nan")
_field_types = cache(get_type_hints)


def _encoded(value: Any) -> Any:
    """JSON has no infinite numbers, so they become strings. Records become columns, which name each key once."""
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, list | tuple):
        return list(map(_encoded, value))
    if isinstance(value, dict):
        return {key: _encoded(item) for key, item in value.items()}
    if isinstance(value, Enum):
        return value.name.lower()
    if isinstance(value, MonitorResults):
        keys = dict.fromkeys([*LABELS, *(key for record in value.records for key in record)])
        return _encoded(vars(value) | {"records": {key: [record.get(key) for record in value.records] for key in keys}})
    return _encoded(vars(value) if is_dataclass(value) else value.item())


def as_text(results: RunResults) -> str:
    return json.dumps({"format_version": FORMAT_VERSION, **_encoded(results)}, separators=(",", ":"))


def _damaged(where: str, expected: str) -> ConfigurationError:
    return ConfigurationError(f"`{where.lstrip('.')}` should be {expected}.")


def _records(columns: Any, where: str) -> list[dict[str, Any]]:
    columns = _decoded(dict[str, list[Any]], columns, where)
    if not LABELS.keys() <= columns.keys() or len(set(map(len, columns.values()))) > 1:
        raise _damaged(where, "columns of one length, among them stage, epoch and step")
    records: list[dict[str, Any]] = [{} for _ in columns["stage"]]
    for key, column in columns.items():
        kind, place = LABELS.get(key, float), f"{where}.{key}"
        for record, value in zip(records, column, strict=True):
            if value is not None or key in LABELS:
                record[key] = _decoded(kind, value, place)
    return records


def _instance(kind: Any, value: Any, where: str) -> Any:
    """Unknown fields are passed over, so that a later release can add some without a new version."""
    value, types, given = _decoded(dict[str, Any], value, where), _field_types(kind), {}
    for field in fields(kind):
        place = f"{where}.{field.name}"
        if field.name == "records":
            given[field.name] = _records(value.get(field.name), place)
        elif field.name in value or field.default is field.default_factory is MISSING:
            given[field.name] = _decoded(types[field.name], value.get(field.name), place)
    return kind(**given)


def _decoded(kind: Any, value: Any, where: str) -> Any:
    """The value as the annotation `kind` describes it. `where` names it if it is something else."""
    if kind is Any or type(value) is kind:
        return value
    if kind is float and (type(value) is int or value in _NOT_FINITE):
        return float(value)
    origin, parts = get_origin(kind), get_args(kind)
    if origin is UnionType:
        return None if value is None else _decoded(parts[0], value, where)
    if origin in (list, tuple) and isinstance(value, list):
        return origin(_decoded(parts[0], item, where) for item in value)
    if origin is dict and isinstance(value, dict):
        return {key: _decoded(parts[1], item, f"{where}.{key}") for key, item in value.items()}
    if is_dataclass(kind):
        return _instance(kind, value, where)
    if origin is None and issubclass(kind, Enum) and isinstance(value, str):
        return kind.__members__.get(value.upper(), kind["UNKNOWN"])
    raise _damaged(where, f"of type {kind.__name__}, but is {value!r:.40}")


def from_text(text: str | bytes) -> RunResults:
    """Raises a `ConfigurationError` that says what is wrong with a damaged or newer file."""
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ConfigurationError(f"It is not complete JSON: {error}.") from None
    if not isinstance(content, dict) or "format_version" not in content:
        raise ConfigurationError("It is not a history file of lightning_bounds, which has a `format_version`.")
    require_format(content, FORMAT_VERSION, "history", "open the page beside it")
    results: RunResults = _instance(RunResults, content, "")
    for outcomes in filter(None, (s.outcomes for monitor in results.monitors for s in monitor.snapshots)):
        if len(outcomes.labels) not in (0, len(outcomes.losses)) or min(outcomes.labels, default=0) < 0:
            raise _damaged("outcomes.labels", "one class for each loss")
    return results
