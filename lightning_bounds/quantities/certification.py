"""Certified accuracy on the held-out data during training."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lightning_bounds.arguments import checked_number
from lightning_bounds.engine.held_out import HeldOutBatch
from lightning_bounds.engine.measurement import Measurement
from lightning_bounds.engine.quantity import Quantity, Reading
from lightning_bounds.engine.ranks import RankCounts, pooled
from lightning_bounds.errors import CannotMeasureError
from lightning_bounds.graph.closeness import agree
from lightning_bounds.paths.certified import CertifiedAccuracy, Certifier
from lightning_bounds.paths.domains.sensitivity import BoxSensitivities
from lightning_bounds.quantities.classes import ClassTags, FollowedClasses


@dataclass
class _Part:
    certifier: Certifier | None
    tally: RankCounts[Tensor] = field(default_factory=RankCounts)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Part, (None, self.tally)


class Certification(Quantity):
    """Each rank bounds the sensitivities for itself, and runs its own held-out batches again in float64."""

    title = "certified accuracy"
    keys = ("certified/accuracy", "certified/clean_accuracy")
    state: FollowedClasses
    on_every_rank = True
    in_other_modes = "refused"
    uses_held_out = True
    uses_training_data = True

    def __init__(self, radius: float, class_names: Iterable[str] | None) -> None:
        self._radius = checked_number("certified_radius", radius, example="2 / 255")
        self._tags = ClassTags(class_names)
        self.state = FollowedClasses("least_certified_classes")

    def check(self, measurement: Measurement) -> tuple[str, ...]:
        self._tags.check(measurement)
        measurement.paths.require(BoxSensitivities)
        if not measurement.call.has_fixed_inputs:
            raise CannotMeasureError("`submodule` names a part of the classifier, whose outputs are not the logits.")
        return self.keys

    def measure(self, measurement: Measurement) -> _Part:
        self.check(measurement)
        input_bound = measurement.input_bound + self._radius if measurement.paths.needs_box else None
        return _Part(Certifier(measurement.call.network, measurement.paths, input_bound))

    def add(self, part: _Part, held_out: HeldOutBatch, measurement: Measurement) -> None:
        assert part.certifier is not None
        call, (step_logits, step_labels) = measurement.call, held_out.classify()
        with measurement.evaluating():
            evaluated = list(part.certifier.evaluate(*call.scored_examples(held_out.batch, held_out.examples)))
        if len(step_labels) and not agree(
            torch.cat([e.logits for e in evaluated]).softmax(1), step_logits.softmax(1), 0.25
        ):
            raise CannotMeasureError("The step rearranges the model's outputs, so they are not the logits it scores.")
        for chunk in evaluated:
            part.tally.add(part.certifier.counts(chunk, self._radius))
        part.tally.is_distinct = held_out.is_distinct_on_ranks

    def finish(self, parts: list[_Part], loader: int) -> Reading:
        result = CertifiedAccuracy.of(pooled([part.tally for part in parts], "held-out"))
        reading = Reading(dict(zip(self.keys, (result.overall, result.clean), strict=True)))
        for index in self.state.updated(1 - result.per_class):
            reading.values[f"certified_accuracy/{self._tags[index]}"] = float(result.per_class[index])
        text = f"Accuracy is certified at l-infinity radius {self._radius:.4g}, in the units of the measured inputs."
        reading.note("certified radius", text)
        return reading
