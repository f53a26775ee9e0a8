"""The interface between the engine and what it measures."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from torch import nn

from lightning_bounds.dashboard.notes import Note, NoteKind
from lightning_bounds.diagnosis.examples import Columns
from lightning_bounds.diagnosis.finding import Finding
from lightning_bounds.engine.held_out import HeldOutBatch

if TYPE_CHECKING:
    from lightning_bounds.engine.measurement import Measurement

# Quantities' states as a checkpoint holds them: lists of builtins and tensors, by names that are fixed for good.
StoredState = Mapping[str, list[Any]]


@dataclass
class Reading:
    """A quantity's result: `values` to log by key, `unlogged` ones for the history alone, and notes.

    `findings` are about the data, in order of harm. `examples` are the columns of each split's examples.
    """

    values: dict[str, float] = field(default_factory=dict)
    unlogged: dict[str, float] = field(default_factory=dict)
    notes: list[Note] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    examples: dict[str, Columns] = field(default_factory=dict)
    class_names: list[str] | None = None  # To show, by label.
    are_names_found: bool = False  # Then the keys hold labels in their place.

    def note(self, subject: str, text: str, kind: NoteKind = NoteKind.SCOPE, advice: str = "") -> None:
        self.notes.append(Note(kind, subject, text, advice))


class QuantityState:
    """What a quantity has to remember when a run is resumed. By default, nothing."""

    def stored(self) -> StoredState:
        return {}

    def restored(self, stored: StoredState) -> "QuantityState":
        """A state of the same type, from what the `stored` of all the monitor's quantities gave."""
        return self


class Quantity:
    """One thing to measure. The engine calls `measure`, then `add` for each held-out batch, then `finish`."""

    title: str  # Follows "Skipped the" in messages.
    keys: tuple[str, ...]  # The headline keys.
    state = QuantityState()
    essential = True  # Otherwise it is explained and skipped even under `on_unsupported="raise"`.
    on_every_rank = False  # Otherwise the first rank works alone until `finish`.
    works_sharded = False
    uses_held_out = False
    uses_every_loader = False  # Otherwise only the first held-out loader.
    uses_training_data = False
    uses_loss = False  # Whether a regression's loss has to be found for it.
    uses_training_modes = False  # Then a measurement at the start waits for the hooks that freeze modules.
    in_training_only = False
    # Where validation keeps modules in training mode, while the quantity is about the model in eval mode.
    in_other_modes: Literal["refused", "noted", "unaffected"] = "noted"
    covers_shapes = False  # Whether it wants `extend` to be called.

    def prepare(self, model: nn.Module) -> None:
        """On the first rank, at the start of training and before any step has changed the model."""

    def note_outside_training(self) -> Note | None:
        """What to say in `validate` and `test`, if the quantity is `in_training_only`."""
        return None

    def check(self, measurement: "Measurement") -> tuple[str, ...]:
        """Before training: raise if this cannot be measured, and return the keys that it will have otherwise."""
        return self.keys

    def measure(self, measurement: "Measurement") -> Any:
        """This rank's part of the result, which must be picklable. Unless `finish` is overridden, a `Reading`."""
        raise NotImplementedError

    def add(self, part: Any, held_out: HeldOutBatch, measurement: "Measurement") -> None:
        """Update `part` with a held-out batch."""

    def extend(self, part: Any, measurement: "Measurement") -> Any:
        """The part, brought up to date after a held-out batch has shown a new shape of example."""
        return self.measure(measurement)

    def finish(self, parts: list[Any], loader: int) -> Reading:
        """On every rank: the result for one held-out loader, from all ranks' parts."""
        return parts[0]  # type: ignore[no-any-return]

    def all_class_values(self) -> dict[str, float]:
        """For the report: the latest reading's values by class, also for the classes that have no keys of their own."""
        return {}
