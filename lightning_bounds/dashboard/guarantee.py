"""The guarantee in one of `ErrorBoundMonitor`'s records, with its conditions in plain words."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, fields

from lightning_bounds.dashboard.notes import Note, NoteKind
from lightning_bounds.dashboard.records import Record, group_of
from lightning_bounds.dashboard.wording import percent_up

__all__ = ["BASIS", "NOTE_SUBJECTS", "Basis", "Condition", "Guarantee", "guarantee_of", "percent_up"]

BASIS = "error_bound_basis"
NOTE_SUBJECTS = tuple(f"{part} in {stage}" for stage in ("fit", "validate", "test") for part in ("counted", "assumed"))


@dataclass
class Basis:
    """The numbers behind a guarantee. A record has each under `error_bound_basis/<name>`."""

    delta: float
    log10_share: float = 0.0  # Of `delta`, for this record's bounds.
    checkpoints: int = 1  # That share `delta`.
    examples: int = 0  # That count.
    errors: int = 0
    ignored: int = 0
    is_single_look: bool = False
    # Unless it is a single look: the run up to these weights.
    validations: int = 0
    planned_validations: int = 0
    is_between_validations: bool = False
    resumes: int = 0
    scheduler_steps: int = 0
    cuts: int = 0
    has_trained_start: bool = False
    is_reconstructed: bool = False
    # Held-out examples that equal another, and what they were compared with. An unknown size is 0.
    repeats: int = 0
    seen_in_training: int = 0
    training_compared: int = 0
    training_size: int = 0
    is_training_augmented: bool = False
    shared_with_validation: int = 0
    validation_compared: int = 0
    unread_loaders: int = 0
    loaders: int = 1
    is_stream: bool = False
    has_low_precision: bool = False
    # The attack, and the range that its inputs stay in.
    radius: float = math.nan
    lowest: float = -math.inf
    highest: float = math.inf


@dataclass(frozen=True)
class Condition:
    """One thing that a guarantee rests on. Unless it `is_checked`, the user has to vouch for it."""

    kind: str
    is_checked: bool
    text: str


@dataclass(frozen=True)
class Guarantee:
    """Upper bounds on the true error, which all hold except with probability `delta`. `class_upper` is by tag."""

    stage: str
    upper: float
    measured: float
    errors: int
    examples: int
    delta: float
    robust_upper: float | None
    radius: float | None
    class_upper: dict[str, float]
    conditions: tuple[Condition, ...]

    @property
    def statement(self) -> str:
        split = "test" if self.stage == "test" else "validation"
        text = (
            f"With {_confidence(self.delta)} confidence, the true error is at most {percent_up(self.upper)}: there are "
            f"{self.errors:,} errors in {self.examples:,} {split} examples."
        )
        if self.robust_upper is None:
            return text
        return f"{text} Under any attack within {self.radius:.4g} it is at most {percent_up(self.robust_upper)}."

    def notes(self) -> list[Note]:
        """The conditions that were checked as one note, and the others as a second."""
        counted, assumed = (" ".join(c.text for c in self.conditions if c.is_checked == side) for side in (True, False))
        return [
            Note(NoteKind.SCOPE, f"counted in {self.stage}", counted),
            Note(NoteKind.SCOPE, f"assumed in {self.stage}", f"The error bound cannot check the following. {assumed}"),
        ]


def _confidence(delta: float) -> str:
    return f"{math.floor(round(1e6 * (1 - delta), 3)) / 1e4:g}%"


def _times(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _looks(basis: Basis, stage: str) -> Iterator[Condition]:
    if stage == "fit":
        text = f"All bounds of the run hold together with {_confidence(basis.delta)} confidence, the best one's too."
        text += " If `delta` was changed at a resume, the risks of its values add up." * (basis.resumes > 0)
    else:
        text = f"This call spends its own delta of {basis.delta:g}, so the risks of several calls add up."
        text += f" It is divided over {basis.checkpoints:,} checkpoints." * (basis.checkpoints > 1)
    yield Condition("delta", True, text)
    if basis.is_single_look:
        text = "It is a single look: the test examples must have chosen nothing, also through an earlier test's result."
        yield Condition("single_look", False, text)
        return
    counted = [
        _times(basis.planned_validations, "planned validation") if basis.planned_validations else "every validation",
        *["every step between them"] * basis.is_between_validations,
        *[f"{_times(basis.resumes, 'resume')} or further fit{'s' * (basis.resumes > 1)}"] * (basis.resumes > 0),
    ]
    if basis.scheduler_steps:
        cuts = f"{'up to ' * basis.is_reconstructed}{_times(basis.cuts, 'cut')}"
        counted.append(f"{cuts} of the learning rate in {_times(basis.scheduler_steps, 'step')} of ReduceLROnPlateau")
    reason = "Most test examples are validation's, so it" if stage == "test" else "The bound"
    yield Condition("looks", True, f"{reason} allows for {', and for '.join(counted)}.")
    text = (
        "The validation data must have steered nothing else: no hyperparameter, choice among runs, choice of "
        "checkpoints to average, preprocessing, or schedule written by hand."
    )
    yield Condition("other_feedback", False, text)
    if basis.has_trained_start:
        text = "The run began with weights that look trained. They must not have seen or been chosen on these examples."
        yield Condition("trained_start", False, text)
    if basis.is_reconstructed:
        text = (
            "The run is counted from a checkpoint's counters. It must not have been continued from a chosen "
            "checkpoint, nor begun with weights that these examples chose."
        )
        yield Condition("reconstructed", False, text)


def _copies(basis: Basis, stage: str) -> Iterator[Condition]:
    compared = basis.training_compared
    if compared:
        amount = f"all {compared:,}" if compared == basis.training_size else f"{compared:,}"
        amount += f" of {basis.training_size:,}" * (compared < basis.training_size)
        text = (
            f"The examples were compared with each other and with {amount} training examples. Copies count only if "
            f"they are errors: {basis.repeats:,} of an earlier example, and {basis.seen_in_training:,} of training's."
        )
    else:
        text = f"Copies of an earlier example count only if they are errors, and there are {basis.repeats:,}."
    yield Condition("copies", True, text)
    if not compared:
        text = "Training must have seen none of the examples; no training data were compared. Pass `train_loader=`."
        yield Condition("training_not_compared", False, text)
    elif compared != basis.training_size:
        yield Condition("training_not_compared", False, "The rest of the training data must hold none of the examples.")
    if basis.is_training_augmented:
        text = "Augmentation must hide no copy in the training data. Pass the clean examples as `train_loader=`."
        yield Condition("training_augmented", False, text)
    if basis.resumes or stage != "fit":
        text = "No pretraining, and no fit on other data or under another random split, may have seen the examples."
        yield Condition("earlier_training", False, text)
    if basis.is_single_look and basis.validation_compared:
        text = (
            f"They were compared with {basis.validation_compared:,} validation examples too, and "
            f"{basis.shared_with_validation:,} are copies of those."
        )
        yield Condition("validation_copies", True, text)
    if basis.is_single_look and (basis.unread_loaders or not basis.validation_compared):
        known = "not all of which could be" if basis.validation_compared else "of which none were"
        text = f"The test set must share nothing with the validation data, {known} compared."
        yield Condition("validation_not_compared", False, text)


def _sample(basis: Basis, stage: str) -> Iterator[Condition]:
    text = (
        "The examples must be independent draws from the data that the model will meet, with the labels that count "
        "as right: not balanced by class, no near copies, and not several from one source, such as a patient."
    )
    yield Condition("independent_draws", False, text)
    if basis.is_stream:
        yield Condition("stream", False, "They come from a stream, which must not augment, weight or select them.")
    if basis.loaders > 1:
        yield Condition("loaders", True, f"Of {basis.loaders} held-out loaders, the bounds are for the first.")
    if basis.ignored:
        text = f"The step ignores {_times(basis.ignored, 'example')}, and the bounds say nothing of their kind."
        yield Condition("ignored", True, text)
    if basis.has_low_precision:
        text = "The model must be run in the same low precision as here"
        text += ", but in float32 for the bound under attack" * math.isfinite(basis.radius)
        yield Condition("precision", False, f"{text}.")
    if math.isfinite(basis.radius):
        text = f"An attack may move each entry of the input by {basis.radius:.4g}"
        is_limited = math.isfinite(basis.lowest) or math.isfinite(basis.highest)
        text += f", within [{basis.lowest:g}, {basis.highest:g}]" * is_limited
        yield Condition("attack", True, f"{text}. Each example that is not proved to withstand it counts as an error.")


def guarantee_of(record: Record) -> Guarantee | None:
    """The guarantee of a record, or None if it has none. A checkpoint keeps the basis only of its newer records."""
    found = group_of(record, BASIS)
    if "error_bound/upper" not in record or "delta" not in found:
        return None
    basis = Basis(**{own.name: own.type(found[own.name]) for own in fields(Basis) if own.name in found})  # type: ignore[operator]
    stage, robust = record.get("stage", "fit"), record.get("error_bound/robust_upper")
    return Guarantee(
        stage,
        record["error_bound/upper"],
        record["error_bound/measured"],
        basis.errors,
        basis.examples,
        basis.delta,
        robust,
        None if robust is None else basis.radius,
        group_of(record, "error_bound_upper"),
        tuple(condition for read in (_looks, _copies, _sample) for condition in read(basis, stage)),
    )
