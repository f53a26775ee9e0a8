"""One finished run as a file: versioned, written atomically, and read without pickle."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lightning_bounds.classwise.cmi_inputs import checked_indices
from lightning_bounds.classwise.information import Array
from lightning_bounds.errors import ConfigurationError, UserCodeError, users_code
from lightning_bounds.reporting.files import whole_or_not_at_all
from lightning_bounds.targets.labels import MAX_CLASSES

FORMAT_VERSION = 1
_ARRAYS = ("indices", "labels", "mask", "epochs", "predictions")
_HEADER = {"supersample": int, "run": int, "classes": int, "settings": dict, "examples": str}
_OPTIONAL_SETTINGS = {"optimizers"}  # Compared only where both sides have them.


class RecordError(ValueError):
    """A supersample record is damaged, repeated, missing, or from another experiment."""


@dataclass(frozen=True)
class RunRecord:
    """One run's mask and predictions. All runs share `settings`; those of a supersample share the hash `examples`."""

    supersample: int
    run: int
    settings: dict[str, Any]
    examples: str
    classes: int
    indices: Array
    labels: Array
    mask: Array
    epochs: Array
    predictions: Array


def record_name(supersample: int, run: int) -> str:
    return f"supersample-{supersample:03d}-run-{run:04d}.npz"


def write_record(record: RunRecord, path: Path) -> None:
    header = {"format_version": FORMAT_VERSION, **{k: v for k, v in vars(record).items() if k in _HEADER}}
    with whole_or_not_at_all(path) as file:
        np.savez_compressed(file, header=json.dumps(header), **{name: getattr(record, name) for name in _ARRAYS})


def read_record(path: Path) -> RunRecord:
    with path.open("rb") as file:
        try:
            # A damaged file can make NumPy and zipfile raise almost anything.
            with users_code("Reading it"), np.load(file, allow_pickle=False) as archive:
                header = json.loads(archive["header"].item())
                is_current = (version := header.pop("format_version")) == FORMAT_VERSION
                arrays = {name: archive[name] for name in _ARRAYS if is_current}
            if is_current:
                return _checked(header, arrays)
        except (UserCodeError, ConfigurationError) as error:
            raise RecordError(
                f"{path} is truncated, damaged or not a supersample record. Remove it, and the experiment trains that "
                f"run again. {error}"
            ) from error
    raise RecordError(
        f"{path} has format {version!r}, and this release reads format {FORMAT_VERSION}. Upgrade lightning_bounds."
    )


def _checked(header: dict[str, Any], arrays: dict[str, Any]) -> RunRecord:
    if {name: type(value) for name, value in header.items()} != _HEADER or header["classes"] > MAX_CLASSES:
        raise ConfigurationError("Its header has a field that is missing, unknown or of the wrong type.")
    record = RunRecord(**header, **arrays)
    shape = checked_indices("indices", record.indices, ("pairs", 2), high=np.iinfo(np.int64).max).shape
    epochs = checked_indices("epochs", record.epochs, ("epochs",), low=1, high=np.iinfo(np.int64).max)
    checked_indices("labels", record.labels, shape, high=record.classes - 1)
    checked_indices("mask", record.mask, shape[:1], high=1)
    checked_indices("predictions", record.predictions, (len(epochs), *shape), high=record.classes - 1)
    return record


def require_settings(path: Path, record: RunRecord, settings: Mapping[str, Any], other: object) -> None:
    found = record.settings
    uncompared = _OPTIONAL_SETTINGS - (found.keys() & settings.keys())
    differences = [
        f"{name} is {found.get(name)!r} against {settings.get(name)!r}"
        for name in {**found, **settings}
        if found.get(name) != settings.get(name) and name not in uncompared
    ]
    if differences:
        raise RecordError(
            f"{path} is from a different experiment than {other}: {'; '.join(differences)}. Give each experiment its "
            "own folder."
        )


def require_same_examples(path: Path, is_same: bool, other: object) -> None:
    if not is_same:
        raise RecordError(
            f"{path} is from a different supersample than {other}: its examples or labels differ. Give each data set "
            "its own folder."
        )


def require_alike(path: Path, record: RunRecord, other_path: object, other: RunRecord) -> None:
    require_settings(path, record, other.settings, other_path)
    if record.classes != other.classes or not np.array_equal(record.epochs, other.epochs):
        raise RecordError(f"{path} has other classes or epochs than {other_path}. Give each experiment its own folder.")
    if record.supersample == other.supersample:
        same_arrays = np.array_equal(record.indices, other.indices) and np.array_equal(record.labels, other.labels)
        require_same_examples(path, same_arrays and record.examples == other.examples, other_path)


def read_folders(folders: Iterable[Path]) -> dict[Path, RunRecord]:
    """All records in the folders, which must be distinct runs of one experiment."""
    records: dict[Path, RunRecord] = {}
    runs: dict[tuple[int, int], Path] = {}
    first_of: dict[int, Path] = {}
    for path in (path for folder in folders for path in sorted(folder.glob("[!.]*.npz"))):
        record = records[path] = read_record(path)
        for other in (next(iter(records)), first_of.setdefault(record.supersample, path)):
            require_alike(path, record, other, records[other])
        if (key := (record.supersample, record.run)) in runs:
            raise RecordError(
                f"{path} is a duplicate of {runs[key]}: both hold run {record.run} of supersample "
                f"{record.supersample}. Remove one."
            )
        runs[key] = path
    return records
