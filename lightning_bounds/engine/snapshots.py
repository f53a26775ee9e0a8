"""Keeps what the report needs of one monitor's last measurement in a `fit`, `validate` or `test`."""

import hashlib
import math
from collections.abc import Callable, Sequence

import numpy as np

from lightning_bounds.dashboard.findings import findings
from lightning_bounds.dashboard.gallery import Gallery
from lightning_bounds.dashboard.records import LABELS, Record, Records
from lightning_bounds.dashboard.report.data import HeldOutLosses, Snapshot
from lightning_bounds.dashboard.report.thumbnails import thumbnails
from lightning_bounds.diagnosis.examples import Columns
from lightning_bounds.engine.quantity import Quantity
from lightning_bounds.reporting.reporter import Reporter


def _values(record: Record) -> dict[str, float]:
    return {key: value for key, value in record.items() if key not in LABELS}


def _outcomes(columns: Columns) -> HeldOutLosses:
    labels = columns["label"]
    digest = hashlib.sha256(columns["index"].tobytes() + labels.tobytes()).hexdigest()[:16]
    if np.issubdtype(labels.dtype, np.integer):
        return HeldOutLosses(digest, labels.tolist(), (columns["prediction"] != labels).astype(int).tolist())
    return HeldOutLosses(digest, [], columns["loss"].tolist())


def from_records(records: Records) -> Snapshot:
    """The snapshot of the last record, as far as the records alone give it."""
    last = records[-1]
    return Snapshot(last["stage"], last["epoch"], last["step"], _values(last), findings(records))


class Snapshots:
    """Lives for one `fit`, `validate` or `test`. `read_galleries` reads the images of the latest findings."""

    def __init__(
        self, reporter: Reporter, quantities: Sequence[Quantity], read_galleries: Callable[[], list[Gallery]]
    ) -> None:
        self._reporter, self._quantities, self._read_galleries = reporter, quantities, read_galleries
        self._earlier_records = self._records_at_reading = len(reporter.history.records)
        self._galleries: list[Gallery] = []

    def galleries(self) -> list[Gallery]:
        """Those of the latest measurement, read once for the loggers and the report."""
        if self._records_at_reading != (count := len(self._reporter.history.records)):
            self._records_at_reading, self._galleries = count, []
            self._galleries = self._read_galleries()
        return self._galleries

    def latest(self, stage: str, time: str) -> Snapshot:
        """It has pictures if the `galleries` of this measurement were read. Without a measurement it has only notes."""
        history, notes = self._reporter.history, list(self._reporter.told.values())
        if len(history.records) == self._earlier_records:
            return Snapshot(stage, 0, 0, notes=notes, time=time)
        record, values = history.records[-1], dict[str, float]()
        for quantity in self._quantities:
            if not record.keys().isdisjoint(quantity.keys):  # Otherwise its latest values are of older weights.
                values |= {key: value for key, value in quantity.all_class_values().items() if not math.isnan(value)}
        values |= _values(record)
        found = findings(history.records, (), history.diagnosed)
        pictures = thumbnails(self._galleries if self._records_at_reading == len(history.records) else [], found)
        columns = history.examples.get("test" if stage == "test" else "validation")
        has_outcomes = columns is not None and not record.keys().isdisjoint(("class_gap/outliers", "loss_gap/overall"))
        outcomes = _outcomes(columns) if columns and has_outcomes else None
        return Snapshot(stage, record["epoch"], record["step"], values, found, notes, pictures, outcomes, time=time)
