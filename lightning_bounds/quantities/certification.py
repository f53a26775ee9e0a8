"""Certified accuracy on the held-out data during training."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_bounds.dashboard.notes import NoteKind
from lightning_bounds.engine.held_out import HeldOutBatch
from lightning_bounds.engine.measurement import Measurement
from lightning_bounds.engine.quantity import Quantity, Reading
from lightning_bounds.engine.ranks import RankCounts, pooled
from lightning_bounds.errors import CannotMeasureError
from lightning_bounds.graph.closeness import agree
from lightning_bounds.graph.inputs import Arguments, cloned
from lightning_bounds.paths.certified import Certified, Certifier
from lightning_bounds.paths.domains.sensitivity import BoxSensitivities
from lightning_bounds.paths.margins import evaluate_examples
from lightning_bounds.paths.shapes import PerShape
from lightning_bounds.quantities.certified_threat import CertifiedThreat
from lightning_bounds.quantities.classes import ClassTags, FollowedClasses
from lightning_bounds.quantities.proofs import Budget, Proofs
from lightning_bounds.robustness.threat import Threat

_ONLY_A_PART = "`submodule` names a part of the classifier, whose outputs are not the logits."
_BY_CLASS = ("certified_accuracy", "certified_clean_accuracy", "certified_attacked_accuracy")


@dataclass
class CertificationPart:
    """`tally` counts by class the examples, and those that are certified, correct, and not broken."""

    budget: Budget
    description: str
    tally: RankCounts[Tensor] = field(default_factory=RankCounts)
    tools: tuple[Threat, Certifier, PerShape[Proofs]] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return CertificationPart, (self.budget, self.description, self.tally)


class Certification(Quantity):
    """Each rank takes the best proof for each of its own held-out examples, and attacks those that are left."""

    title = "certified accuracy"
    keys = ("certified/accuracy", "certified/clean_accuracy")
    state: FollowedClasses
    on_every_rank = True
    in_other_modes = "refused"
    uses_held_out = True
    uses_training_data = True

    def __init__(self, allowed: CertifiedThreat, class_names: Iterable[str] | None) -> None:
        self._allowed = allowed
        self._tags = ClassTags(class_names)
        self.state = FollowedClasses("least_certified_classes")
        self._latest = list[float]()  # Each class's certified accuracy.

    def check(self, measurement: Measurement) -> tuple[str, ...]:
        self._tags.check(measurement)
        measurement.paths.require(BoxSensitivities)
        if not (call := measurement.call).has_fixed_inputs:
            with measurement.evaluating():
                if call.inputs is None or not _gives_the_logits(measurement):
                    raise CannotMeasureError(_ONLY_A_PART)
        self._allowed.of_batch(self._allowed.of_run(measurement), call.example)
        return self.keys

    def measure(self, measurement: Measurement) -> CertificationPart:
        self.check(measurement)
        call, paths, budget = measurement.call, measurement.paths, Budget(self._allowed.effort)
        input_bound = measurement.input_bound + self._largest_reach(call.example) if paths.needs_box else None
        proofs = PerShape(call.network, paths, partial(Proofs, call.network, budget=budget))
        tools = self._allowed.of_run(measurement), Certifier(call.network, paths, input_bound), proofs
        return CertificationPart(budget, self._allowed.description(tools[0], call.description), tools=tools)

    def _largest_reach(self, inputs: Arguments) -> float:
        return self._allowed.radius if (reach := self._allowed.reach(inputs)) is None else float(reach.max())

    def add(self, part: CertificationPart, held_out: HeldOutBatch, measurement: Measurement) -> None:
        part.tally.is_distinct = held_out.is_distinct_on_ranks
        if (judged := self._judged(part, held_out, measurement)) is not None:
            flags, labels, classes = judged
            counts = torch.zeros(len(flags), classes, dtype=torch.float64, device="cpu")
            part.tally.add(counts.index_add_(1, labels, flags.double()))

    def certified(self, part: CertificationPart, held_out: HeldOutBatch, measurement: Measurement) -> Tensor:
        """On the host: which of the batch's scored examples are certified."""
        judged = self._judged(part, held_out, measurement)
        return torch.zeros(0, dtype=torch.bool, device="cpu") if judged is None else judged[0][1]

    def _judged(
        self, part: CertificationPart, held_out: HeldOutBatch, measurement: Measurement
    ) -> tuple[Tensor, Tensor, int] | None:
        """The scored examples' flags, in the rows of `tally`; their labels; and the number of classes."""
        assert part.tools is not None
        call, (step_logits, step_labels) = measurement.call, held_out.classify()
        with measurement.evaluating():
            inputs, labels = call.scored_examples(held_out.batch, held_out.examples)
            if not (chunks := list(part.tools[1].evaluate(inputs, labels))):
                return None
            logits = torch.cat([chunk.logits for chunk in chunks])
            if not call.has_fixed_inputs and not _are_the_steps(logits, step_logits, measurement):
                raise CannotMeasureError(_ONLY_A_PART)
            if len(step_labels) and not agree(logits.softmax(1), step_logits.softmax(1), 0.25):
                raise CannotMeasureError(
                    "The step rearranges the model's outputs, so they are not the logits it scores."
                )
            labels = labels.cpu()
            flags = self._flags(part, inputs, labels, chunks, logits.argmax(1).cpu() == labels)
        return flags, labels, logits.shape[1]

    def _flags(
        self, part: CertificationPart, inputs: Arguments, labels: Tensor, chunks: list[Certified], is_correct: Tensor
    ) -> Tensor:
        assert part.tools is not None
        radius, threat = self._allowed.radius, self._allowed.of_batch(part.tools[0], inputs)
        is_certified = torch.cat([chunk.radii for chunk in chunks]).cpu() > self._largest_reach(inputs)
        is_unbroken = is_correct.clone()
        if bool((is_correct & ~is_certified).any()):
            proofs, reach = part.tools[2][inputs], self._allowed.reach(inputs)
            is_certified |= is_correct & torch.cat([proofs.by_l2(chunk, radius, reach) for chunk in chunks])
            rows = (is_correct & ~is_certified).nonzero()[:, 0]
            proved, broken = proofs.around(inputs, labels, rows, radius, threat)
            is_certified[rows], is_unbroken[rows] = proved, ~broken
        return torch.stack([torch.ones_like(is_correct), is_certified, is_correct, is_unbroken])

    def finish(self, parts: list[CertificationPart], loader: int) -> Reading:
        counts = pooled([part.tally for part in parts], "held-out")
        shortened = next((part.budget.shortened for part in parts if part.budget.shortened), None)
        # Without an attack on every example, the share that is not broken would pass for robust.
        counts = counts[:-1] if shortened else counts
        overall, by_class = (counts[1:].sum(1) / counts[0].sum()).tolist(), counts[1:] / counts[0]
        self._latest = by_class[0].tolist()
        reading = Reading(dict(zip((*self.keys, "certified/attacked_accuracy"), overall, strict=False)))
        for index in self.state.updated(1 - by_class[0]):
            for group, share in zip(_BY_CLASS, by_class[:, index].tolist(), strict=False):
                (reading.values if group == _BY_CLASS[0] else reading.unlogged)[f"{group}/{self._tags[index]}"] = share
        reading.note("certified radius", parts[0].description)
        if shortened:
            text = f"Fewer examples may be certified, and their accuracy under attack is left out: {shortened}."
            reading.note("certified effort", text, NoteKind.OMISSION)
        return reading

    def all_class_values(self) -> dict[str, float]:
        return {f"{_BY_CLASS[0]}/{self._tags[index]}": share for index, share in enumerate(self._latest)}


def _gives_the_logits(measurement: Measurement) -> bool:
    call = measurement.call
    inputs, labels = call.scored_examples(call.first_batch)
    expected = call.classify(cloned(call.first_batch))[0]
    if measurement.paths.graph.outputs[0].shape.numel() // measurement.paths.examples not in (1, expected.shape[1]):
        return False
    found = [chunk.logits for chunk in evaluate_examples(call.network, measurement.paths.graph, inputs, labels)]
    return not found or _are_the_steps(torch.cat(found), expected, measurement)


def _are_the_steps(logits: Tensor, step_logits: Tensor, measurement: Measurement) -> bool:
    """Whether a part's outputs are the step's logits but for rounding, and for a shift that a log-softmax makes."""
    if logits.shape != step_logits.shape:
        return False
    tolerance = 1e-3 if measurement.trainer.precision in ("32-true", "64-true") else 0.05
    # The step's own probabilities have lost the differences that are larger than this.
    own, expected = ((x - x.amax(1, keepdim=True)).clamp(min=-8) for x in (logits, step_logits))
    return agree(own, expected, tolerance)
