"""A history as a tidy table: one row for each value."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from lightning_bounds.dashboard.keys import entry_of, is_headline
from lightning_bounds.dashboard.records import LABELS, Record, Records
from lightning_bounds.dashboard.report.data import MonitorResults, RunResults
from lightning_bounds.diagnosis.examples import Columns
from lightning_bounds.errors import ConfigurationError
from lightning_bounds.reporting.files import read_runs

_TYPES = {
    **dict.fromkeys(("run", "monitor", "prefix", "stage"), object),
    **dict.fromkeys(("epoch", "step"), np.int64),
    **dict.fromkeys(("key", "quantity", "item", "kind"), object),
    "value": np.float64,
}


def _rows(run: RunResults, monitor: MonitorResults) -> Iterator[tuple[Any, ...]]:
    for record in monitor.records:
        labels = {label: record[label] for label in LABELS}
        for key, value in record.items():
            if key not in labels:
                quantity, _, item = (key, "", "") if is_headline(key) else key.partition("/")
                kind = "" if (entry := entry_of(key)) is None else entry.kind
                yield run.name, monitor.name, monitor.prefix, *labels.values(), key, quantity, item, kind, value


def tidy(runs: Sequence[RunResults]) -> Columns:
    rows = [row for run in runs for monitor in run.monitors for row in _rows(run, monitor)]
    return {name: np.array([row[place] for row in rows], kind) for place, (name, kind) in enumerate(_TYPES.items())}


def _of_checkpoint(record: Record) -> RunResults:
    """An audit's record holds both splits, names its file, and may lack its epoch and step."""
    labels = {label: -1 if record[label] is None else record[label] for label in LABELS}
    validation, test = dict(labels), labels | {"stage": "test"}
    for key, value in record.items():
        if key not in labels and key != "checkpoint":
            (test if key.startswith("test_") else validation)[key.removeprefix("test_")] = value
    return RunResults(record["checkpoint"] or "", [MonitorResults("", "", [validation, test], [])])


def history_table(history: Records | str | os.PathLike[str] | Sequence[str | os.PathLike[str]]) -> Columns:
    """A history as a tidy table, with one row for each value. `pandas.DataFrame` takes it as it is.

    Args:
        history: The `history` of a monitor or an audit; or the folder of a run, a folder of such folders, or a list
            of them.

    Returns:
        NumPy arrays: `run`, `monitor` and `prefix`, which are empty for a monitor's `history`; `stage`, `epoch` and
        `step`; `key`, and its two parts `quantity` and `item`, the class, layer or pair that a detail key is about;
        `kind`, which is "bound", "measurement" or "diagnostic"; and `value`. An audit's `run` is the checkpoint, and
        an unknown epoch or step is -1.

    >>> table = history_table([{"stage": "fit", "epoch": 0, "step": 9, "class_gap_error/cat": 0.25}])
    >>> [table[name].tolist() for name in ("step", "quantity", "item", "kind", "value")]
    [[9], ['class_gap_error'], ['cat'], ['measurement'], [0.25]]
    """
    given: Any = [history] if isinstance(history, str | os.PathLike) else history
    given = list(given) if isinstance(given, Iterable) else [given]
    if all(isinstance(record, Mapping) and LABELS.keys() <= record.keys() for record in given):
        if all("checkpoint" in record for record in given):
            return tidy(list(map(_of_checkpoint, given)))
        return tidy([RunResults("", [MonitorResults("", "", given, [])])])
    if all(isinstance(path, str | os.PathLike) for path in given):
        return tidy(read_runs(given))
    raise ConfigurationError(f"`history` must be a monitor's `history` or the folders of runs, got {history!r:.80}.")
