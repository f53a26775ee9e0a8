"""All that a report is made from. The history file holds exactly these fields."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

from lightning_bounds.dashboard.notes import Note
from lightning_bounds.diagnosis.finding import Finding


@dataclass(frozen=True)
class Thumbnail:
    """The picture of one example. `finding` is its finding's place in the snapshot, and `png` the file in base64."""

    finding: int
    position: int
    label: str
    prediction: str
    png: str = field(repr=False)


@dataclass(frozen=True)
class HeldOutLosses:
    """The result of each held-out example, by which two runs are compared.

    A classifier's `losses` are 1 for an error and 0 otherwise. A regression has the step's loss, and no `labels`.
    `digest` is a hash of the examples' positions and targets, so runs with the same one can be paired.
    """

    digest: str
    labels: list[int] = field(repr=False)
    losses: list[float] = field(repr=False)


@dataclass(frozen=True)
class Snapshot:
    """One monitor's last measurement of one `fit`, `validate` or `test`, and the notes of that call.

    `values` are by key, as in a record, but cover every class. `title` may name the checkpoint. `time` is when the
    call ended, in UTC and ISO format.
    """

    stage: str
    epoch: int
    step: int
    values: dict[str, float] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    pictures: list[Thumbnail] = field(default_factory=list)
    outcomes: HeldOutLosses | None = None
    title: str = ""
    time: str = ""

    @property
    def when(self) -> str:
        """Its epoch and step, if known. Weights that were loaded from elsewhere are evaluated at step 0."""
        is_known = self.values and (self.step or self.stage == "fit")
        return f"epoch {self.epoch}, step {self.step:,}" if is_known else ""

    @property
    def occasion(self) -> tuple[Any, ...]:
        """Equal for snapshots that are shown together. Training has one end, wherever each monitor last measured."""
        return ("fit",) if self.stage == "fit" else (self.stage, self.title or self.time, self.epoch, self.step)


@dataclass(frozen=True)
class MonitorResults:
    """One monitor's records and snapshots, both from the oldest on.

    `class_names` are the names to show, by label. Keys hold a class's label, or its name if `has_named_keys`.
    """

    name: str
    prefix: str
    records: list[dict[str, Any]]
    snapshots: list[Snapshot]
    class_names: list[str] | None = None
    has_named_keys: bool = False

    @property
    def identity(self) -> tuple[str, str]:
        return self.name, self.prefix

    def without_pictures(self) -> "MonitorResults":
        return replace(self, snapshots=[replace(snapshot, pictures=[]) for snapshot in self.snapshots])


@dataclass(frozen=True)
class RunResults:
    """The results of all of a run's monitors. `interruption` names the exception that ended training, if one did."""

    name: str
    monitors: list[MonitorResults]
    hyperparameters: dict[str, str] = field(default_factory=dict)
    interruption: str = ""

    def without_pictures(self, but_of: Collection[tuple[str, str]] = ()) -> "RunResults":
        """`but_of` are the identities of the monitors that keep theirs."""
        return replace(self, monitors=[m if m.identity in but_of else m.without_pictures() for m in self.monitors])
