"""One finished run as a file: versioned, written atomically, and read without pickle."""

import json
import os
import uuid
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lightning_bounds.classwise.cmi_inputs import indices
from lightning_bounds.classwise.information import Array
from lightning_bounds.targets.labels import MAX_CLASSES

FORMAT_VERSION = 1
_ARRAYS = ("indices", "labels", "mask", "epochs", "predictions")
_IF_KNOWN = ("optimizers",)  # A record need not have these settings.


class RecordError(ValueError):
    """A supersample record is damaged, repeated, missing, or from another experiment."""


@dataclass(frozen=True)
class Record:
    """`settings` are the same in the whole experiment; `examples`, a digest, in all runs of one supersample."""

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


def write_record(record: Record, path: Path) -> None:
    """The file appears whole or not at all, also if the machine goes down."""
    header = {"format_version": FORMAT_VERSION, **{k: v for k, v in vars(record).items() if k not in _ARRAYS}}
    unfinished = path.with_name(f".{path.stem}.{uuid.uuid4().hex}.tmp")
    try:
        with unfinished.open("xb") as file:
            np.savez_compressed(file, header=json.dumps(header), **{name: getattr(record, name) for name in _ARRAYS})
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def read_record(path: Path) -> Record:
    with path.open("rb") as file:
        try:
            with np.load(file, allow_pickle=False) as archive:
                header = json.loads(archive["header"].item())
                if (version := header.pop("format_version")) == FORMAT_VERSION:
                    return _checked(Record(**header, **{name: archive[name] for name in _ARRAYS}))
        except MemoryError:
            raise
        except Exception as error:
            raise RecordError(
                f"{path} is truncated, damaged or no supersample record ({type(error).__name__}). Remove it, and the "
                "experiment trains that run again."
            ) from error
    raise RecordError(
        f"{path} has format {version!r}, and this release reads format {FORMAT_VERSION}. Upgrade lightning_bounds."
    )


def _checked(record: Record) -> Record:
    kinds = {"supersample": int, "run": int, "classes": int, "settings": dict, "examples": str}
    if not all(isinstance(getattr(record, name), kind) for name, kind in kinds.items()) or record.classes > MAX_CLASSES:
        raise ValueError("The header has a field of the wrong kind.")
    shape = indices("indices", record.indices, ("pairs", 2), high=np.iinfo(np.int64).max).shape
    epochs = indices("epochs", record.epochs, ("epochs",), low=1, high=np.iinfo(np.int64).max)
    indices("labels", record.labels, shape, high=record.classes - 1)
    indices("mask", record.mask, shape[:1], high=1)
    indices("predictions", record.predictions, (len(epochs), *shape), high=record.classes - 1)
    return record


def require_settings(path: Path, record: Record, settings: Mapping[str, Any], other: object) -> None:
    found = record.settings
    differences = [
        f"{name} is {found.get(name)!r} against {settings.get(name)!r}"
        for name in {**found, **settings}
        if found.get(name) != settings.get(name) and (name not in _IF_KNOWN or (name in found and name in settings))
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


def require_alike(path: Path, record: Record, other_path: object, other: Record) -> None:
    require_settings(path, record, other.settings, other_path)
    if record.classes != other.classes or not np.array_equal(record.epochs, other.epochs):
        raise RecordError(f"{path} has other classes or epochs than {other_path}. Give each experiment its own folder.")
    if record.supersample == other.supersample:
        same_arrays = np.array_equal(record.indices, other.indices) and np.array_equal(record.labels, other.labels)
        require_same_examples(path, same_arrays and record.examples == other.examples, other_path)


def read_folders(folders: Iterable[Path]) -> dict[Path, Record]:
    """All records in the folders, which must be distinct runs of one experiment."""
    records: dict[Path, Record] = {}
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
