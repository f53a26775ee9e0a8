"""The bound on the true error as a quantity: what each rank counts, and what all the counts give together."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import torch
from torch import Tensor

from lightning_bounds.dashboard.guarantee import BASIS, Basis, guarantee_of
from lightning_bounds.dashboard.notes import NoteKind
from lightning_bounds.diagnosis.inputs import scrambled
from lightning_bounds.engine import trainer_access
from lightning_bounds.engine.held_out import HeldOutBatch
from lightning_bounds.engine.measurement import Measurement
from lightning_bounds.engine.quantity import Quantity, Reading
from lightning_bounds.engine.training_data import declared_validation_loaders
from lightning_bounds.errors import CannotMeasureError
from lightning_bounds.graph.inputs import cloned, tensors_in
from lightning_bounds.guarantee.account import MOST_RESUMES, Account
from lightning_bounds.guarantee.bounds import error_bounds
from lightning_bounds.guarantee.weights import Checksums
from lightning_bounds.pac_bayes.bound import ErrorCounts
from lightning_bounds.pac_bayes.examples import later_copies
from lightning_bounds.quantities.certification import Certification, CertificationPart
from lightning_bounds.quantities.certified_threat import CertifiedThreat
from lightning_bounds.quantities.classes import ClassTags
from lightning_bounds.quantities.error_bound import examples
from lightning_bounds.quantities.error_bound.ledger import Ledger
from lightning_bounds.sampling.names import declared_names

# The rows of a part's table, which has one column for each held-out example that the loss does not ignore.
_FINGERPRINT, _LABEL, _IS_WRONG, _IS_UNCERTIFIED = range(4)
_COMPARE_ALL = "`probe_size=None` or, if a sampler or a limit picks each epoch's examples, them all as `train_loader=`"


@dataclass
class _Part:
    """One rank's results. `trained` and `validated` are the fingerprints of all such examples that it knows."""

    account: Account
    checksum: int  # Of the weights.
    training: examples.TrainingExamples
    trained: Tensor
    validated: Tensor
    trace: examples.TrainingTrace
    basis: Basis
    stage: str
    declared_names: Sequence[Sequence[str]] = ()
    reads_pass: bool = True
    is_checked: bool = False
    tables: list[Tensor] = field(default_factory=list)
    rows: int = 0  # With the ignored examples.
    classes: int = 0
    shapes: set[tuple[int, ...]] = field(default_factory=set)
    is_distinct: bool = False
    certification: CertificationPart | None = None
    uncertified_because: str | None = None

    @property
    def is_test(self) -> bool:
        return self.stage == "test"

    @property
    def table(self) -> Tensor:
        return torch.cat([examples.NO_EXAMPLES.view(4, 0), *self.tables], 1)


class ErrorBound(Quantity):
    """Each rank classifies its own held-out examples. Repeats are found among those of all ranks."""

    title = "error bound"
    state: Ledger
    on_every_rank = True
    in_other_modes = "refused"
    uses_held_out = True
    uses_training_data = True

    def __init__(self, delta: float, allowed: CertifiedThreat, class_names: Iterable[str] | None) -> None:
        self.keys = ("error_bound/upper", "error_bound/measured", *["error_bound/robust_upper"] * allowed.is_wanted)
        self._delta, self._allowed, self._tags = delta, allowed, ClassTags(class_names)
        self._certification = Certification(allowed, None) if allowed.is_wanted else None
        self.state = Ledger()
        self.end_call()

    def end_call(self) -> None:
        """Let go of what belongs to one `fit`, `validate` or `test`."""
        self._training = examples.TrainingReader()
        self._held_out: examples.HeldOutExamples | None = None
        self._unread_loaders: int | None = None
        self._contents: dict[Any, int] = {}
        self.state.end_call()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_training": examples.TrainingReader(), "_held_out": None}

    def check(self, measurement: Measurement) -> tuple[str, ...]:
        self._tags.check(measurement)
        # A resumed run is under way, so what only warned before the resume must not end it now.
        if measurement.ranks.rank == 0 and not measurement.trainer.global_step:
            _require_countable(self.state.account_outside_validation())
        if trainer_access.held_out_loaders(measurement.trainer):
            self._examples(measurement).require_independent(measurement, measurement.call.first_batch)
        with measurement.evaluating():
            _classified(HeldOutBatch(measurement.trainer, measurement.call, measurement.call.first_batch, 0, False))
        if self._certification is not None:
            self._certification.check(measurement)
        return self.keys

    def _examples(self, measurement: Measurement) -> examples.HeldOutExamples:
        if not (found := trainer_access.held_out_loaders(measurement.trainer)):
            raise CannotMeasureError("Lightning has not set up the validation data yet.")
        if self._held_out is None or self._held_out.loader is not found[0]:
            self._held_out, self._unread_loaders = examples.HeldOutExamples(measurement, found[0]), None
        return self._held_out

    def measure(self, measurement: Measurement) -> _Part:
        trainer, ledger = measurement.trainer, self.state
        self._tags.check(measurement)
        weights = Checksums.of(trainer.lightning_module)
        # The other ranks get the first one's buffers in the first step.
        if measurement.ranks.rank == 0 and (change := ledger.change_in_pass(weights)):
            raise CannotMeasureError(change)
        account = ledger.account_of(weights)
        if measurement.ranks.rank == 0 and not trainer.testing:
            _require_countable(account)
        held_out, training = self._examples(measurement), self._training.examples(measurement)
        ledger.trained = examples.merged([ledger.trained, training.fingerprints])
        validated = self._validation_fingerprints(measurement, held_out)
        basis = Basis(
            delta=self._delta,
            checkpoints=ledger.among,
            loaders=len(trainer_access.held_out_loaders(trainer)),
            unread_loaders=self._unread_loaders or 0,
            is_stream=held_out.is_stream,
            has_low_precision=_has_low_precision(measurement),
        )
        stage = trainer.state.fn.value if trainer.state.fn else ""
        part = _Part(account, weights.whole, training, ledger.trained, validated, ledger.trace, basis, stage)
        part.declared_names = declared_names(measurement.splits.datasets(), trainer.lightning_module)
        if self._certification is not None:
            self._start_certifying(part, self._certification, measurement)
        if (probe := held_out.whole(measurement) if ledger.is_just_resumed else held_out.substitute) is not None:
            with measurement.evaluating():
                is_distinct = probe.is_distinct_on_ranks
                probe.visit(
                    lambda b: self.add(part, HeldOutBatch(trainer, measurement.call, b, 0, is_distinct), measurement)
                )
            part.reads_pass = False
        return part

    def _validation_fingerprints(self, measurement: Measurement, held_out: examples.HeldOutExamples) -> Tensor:
        """Any validation loader may choose weights, also with examples that the bound does not use."""
        trainer, ledger = measurement.trainer, self.state
        if self._unread_loaders is None:
            if trainer.testing:
                sources = list(enumerate(declared_validation_loaders(trainer) or ledger.validation_loaders))
            else:
                is_in_pass = held_out.substitute is None and (ledger.is_in_pass or held_out.is_stream)
                sources = list(enumerate(trainer_access.held_out_loaders(trainer)))[is_in_pass:]
            found, self._unread_loaders = examples.validation_fingerprints(measurement, sources)
            ledger.validated = examples.merged([ledger.validated, found])
        return ledger.validated

    def _start_certifying(self, part: _Part, certification: Certification, measurement: Measurement) -> None:
        try:
            part.certification = certification.measure(measurement)
        except CannotMeasureError as refusal:
            part.uncertified_because = str(refusal)
            return
        threat = self._allowed.of_run(measurement)
        part.basis.radius, part.basis.lowest, part.basis.highest = self._allowed.radius, threat.lowest, threat.highest

    def add(self, part: _Part, held_out: HeldOutBatch, measurement: Measurement) -> None:
        if not part.reads_pass or not held_out.examples:
            return
        if not part.is_checked:
            self._examples(measurement).require_independent(measurement, held_out.batch)
        with measurement.evaluating():
            prints, labels, is_wrong, part.classes = _classified(held_out)
        is_uncertified = is_wrong
        if self._certification is not None and part.certification is not None and len(labels):
            try:
                is_uncertified = is_wrong | ~self._certification.certified(part.certification, held_out, measurement)
            except CannotMeasureError as refusal:
                part.certification, part.uncertified_because = None, str(refusal)
        part.tables.append(torch.stack([prints, labels, is_wrong.long(), is_uncertified.long()]))
        part.shapes |= {tuple(tensor.shape[1:]) for tensor in tensors_in(held_out.batch)}
        part.rows += held_out.examples
        part.is_checked, part.is_distinct = True, held_out.is_distinct_on_ranks

    def finish(self, parts: list[_Part], loader: int) -> Reading:
        first, basis = parts[0], parts[0].basis
        table = self._pooled(parts)
        prints, labels, is_wrong, is_uncertified = table
        trained = examples.merged(part.trained for part in parts)
        is_trained = _compare_with_training(prints, trained, first.trace, parts, basis)
        validated = examples.merged(part.validated for part in parts)
        is_shared = torch.isin(prints, validated) if first.is_test else torch.zeros_like(is_trained)
        self.state.validated = validated if first.is_test else examples.merged([validated, prints])
        if first.stage == "fit":
            self.state.trace = first.trace.extended(trained, self.state.validated)
        basis.validation_compared, basis.shared_with_validation = len(validated) * first.is_test, int(is_shared.sum())
        basis.is_single_look = first.is_test and 2 * basis.shared_with_validation <= len(prints)
        log_share = 0.0 if basis.is_single_look else _count_the_run(first.account, basis)
        basis.log10_share = (log_share - math.log(basis.checkpoints)) / math.log(10)
        is_copy = later_copies(prints)
        is_repeat = is_copy | is_trained | (is_shared & basis.is_single_look)
        classes, refusal = max(part.classes for part in parts), _first(part.uncertified_because for part in parts)
        counts, robust = (
            ErrorCounts.of(flags.bool(), labels, classes, is_repeat=is_repeat) for flags in (is_wrong, is_uncertified)
        )
        log_delta = math.log(self._delta / basis.checkpoints) + log_share
        bounds = error_bounds(counts, log_delta, has_radius=self._allowed.is_wanted, robust=None if refusal else robust)
        basis.examples, basis.errors, basis.repeats = counts.total, int(counts.errors.sum()), int(is_copy.sum())
        reading = Reading({"error_bound/upper": bounds.overall})
        reading.values["error_bound/measured"] = basis.errors / max(1, basis.examples)
        if bounds.robust is not None:
            reading.values["error_bound/robust_upper"] = bounds.robust
        self._tags.adopt(first.declared_names, classes)
        self._add_classes(reading, bounds.by_class, counts)
        reading.unlogged |= {f"{BASIS}/{own.name}": float(getattr(basis, own.name)) for own in fields(basis)}
        guarantee = guarantee_of({"stage": first.stage, **reading.values, **reading.unlogged})
        reading.notes += guarantee.notes() if guarantee else []
        _note_certification(reading, parts, refusal)
        return reading

    def _pooled(self, parts: list[_Part]) -> Tensor:
        """The table of all ranks' examples, if they can be independent draws that one network has classified."""
        first, tables = parts[0], [part.table for part in parts]
        if len({part.checksum for part in parts}) > 1:
            raise CannotMeasureError(
                "The ranks hold different weights or buffers, so they score different networks. Leave DDP's "
                "`broadcast_buffers` on."
            )
        are_replicas = not first.is_distinct and all(_checksum(table) == _checksum(tables[0]) for table in tables)
        table = tables[0] if are_replicas else torch.cat(tables, 1)
        rows = first.rows if are_replicas else sum(part.rows for part in parts)
        if not table.shape[1]:
            raise CannotMeasureError("The held-out loader gave no examples.")
        first.basis.ignored = rows - table.shape[1]
        # Other shapes or another number of examples have a plain reason, such as progressive resizing.
        form = frozenset().union(*(part.shapes for part in parts)), rows
        if self._contents.setdefault(form, _checksum(table)) != _checksum(table):
            raise CannotMeasureError(
                "The held-out examples or their labels differ from one validation to the next, so they are augmented, "
                "or chosen along the way. Validate on one fixed set."
            )
        return table

    def _add_classes(self, reading: Reading, upper: Tensor, counts: ErrorCounts) -> None:
        measured, sizes = (counts.errors.double() / counts.examples).tolist(), counts.examples.tolist()
        reading.class_names, reading.are_names_found = self._tags.shown, self._tags.names is None
        followed = set(self.state.followed.updated(upper))
        for index, bound in enumerate(upper.tolist()):
            tag = self._tags[index]
            (reading.values if index in followed else reading.unlogged)[f"error_bound_upper/{tag}"] = bound
            if index in followed:
                reading.unlogged[f"error_bound_measured/{tag}"] = measured[index]
                reading.unlogged[f"error_bound_examples/{tag}"] = float(sizes[index])


def _first(texts: Iterable[str | None]) -> str | None:
    return next(filter(None, texts), None)


def _checksum(table: Tensor) -> int:
    """Of the examples and their labels, in any order."""
    return int(scrambled(table[_FINGERPRINT] + table[_LABEL]).sum())


def _has_low_precision(measurement: Measurement) -> bool:
    is_narrow = any(weight.itemsize < 4 for weight in measurement.trainer.lightning_module.parameters())
    is_narrow |= measurement.trainer.precision not in ("32-true", "64-true")
    return is_narrow or measurement.conditions.is_autocast


def _classified(held_out: HeldOutBatch) -> tuple[Tensor, Tensor, Tensor, int]:
    """On the host, for the examples that the loss does not ignore: fingerprints, labels, errors. Then the classes."""
    call, (logits, labels) = held_out.call, held_out.classify()
    prints, given = examples.fingerprints_of(call, held_out.batch), call.labels_of(cloned(held_out.batch)).cpu()
    if len(given) != len(prints) or call.require_task().row_selectors:
        raise CannotMeasureError(
            f"The step scores {len(given):,} chosen rows or parts of {len(prints):,} examples, and those need not be "
            "independent draws. Score each example once, and leave some out with the loss's `ignore_index`."
        )
    ignored = call.require_task().ignore_index
    prints, given = prints[: held_out.examples], given[: held_out.examples]
    prints = prints if ignored is None else prints[given != ignored]
    return prints, labels.cpu(), (logits.argmax(1) != labels).cpu(), logits.shape[1]


def _require_countable(account: Account) -> None:
    if account.obstacle is not None:
        raise CannotMeasureError(account.obstacle)
    if account.resumes > MOST_RESUMES:
        raise CannotMeasureError(f"The confidence level covers {MOST_RESUMES:,} resumes, and the run has had more.")


def _count_the_run(account: Account, basis: Basis) -> float:
    """Write the account into `basis`, and return the log of its share."""
    try:
        _require_countable(account)
    except CannotMeasureError as refusal:  # In `test`, it is only known now that the run matters.
        raise CannotMeasureError(f"Most of the test examples are validation's. {refusal}") from None
    basis.validations, basis.planned_validations = account.validations, account.planned or 0
    basis.is_between_validations, basis.resumes = account.steps_later is not None, account.resumes
    basis.scheduler_steps, basis.cuts = (sum(tally[column] for tally in account.cuts) for column in (0, 1))
    basis.has_trained_start, basis.is_reconstructed = account.has_trained_start, account.is_reconstructed
    return account.log_share


def _compare_with_training(
    prints: Tensor, trained: Tensor, trace: examples.TrainingTrace, parts: list[_Part], basis: Basis
) -> Tensor:
    """Which held-out examples training saw. Copies in a part of the training data mean more of them in the rest."""
    is_trained, training = torch.isin(prints, torch.cat([trained, trace.copies])), parts[0].training
    if moved := int((torch.isin(prints, trace.sample) & ~is_trained).sum()):
        raise CannotMeasureError(
            f"{moved:,} held-out examples are in a sample of the data that the run trained on, and in no training data "
            "that are at hand now, so more are likely to be missed. If the split is drawn at random, give it a fixed "
            "seed. Otherwise pass the run's training data as `train_loader=`."
        )
    shares = [len(part.training.fingerprints) for part in parts]
    basis.training_compared = sum(shares) if training.is_distinct_on_ranks else max(shares)
    basis.training_size, basis.is_training_augmented = training.population or 0, training.is_augmented
    basis.seen_in_training = int(is_trained.sum())
    if basis.seen_in_training and (training.is_augmented or basis.training_compared < basis.training_size):
        how = "augmented" if training.is_augmented else "a sample"
        advice = "the clean examples as `train_loader=`" if training.is_augmented else _COMPARE_ALL
        raise CannotMeasureError(
            f"{basis.seen_in_training:,} held-out examples are among the {basis.training_compared:,} training examples "
            f"that were compared. Those are {how}, so more copies are likely to be missed. Pass {advice}."
        )
    return is_trained


def _note_certification(reading: Reading, parts: list[_Part], refusal: str | None) -> None:
    if refusal:
        reading.note("error bound under attack", f"Skipped the error bound under attack. {refusal}", NoteKind.SKIPPED)
    elif (certification := parts[0].certification) is not None:
        reading.note("certified radius", certification.description)
        if shortened := _first(part.certification.budget.shortened for part in parts if part.certification):
            text = f"Fewer examples may be certified, which raises the bound under attack: {shortened}."
            reading.note("certified effort", text, NoteKind.OMISSION)
