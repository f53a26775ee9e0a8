"""Certified accuracy on the held-out data during training."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_bounds.engine.held_out import HeldOutBatch
from lightning_bounds.engine.quantity import Moment, Quantity, Reading
from lightning_bounds.errors import CannotMeasureError, ConfigurationError
from lightning_bounds.graph.closeness import agree
from lightning_bounds.paths.certified import CertifiedAccuracy, Certifier
from lightning_bounds.paths.domains.sensitivity import BoxSensitivities
from lightning_bounds.quantities.classes import ClassTags, logged_classes, pooled


@dataclass
class _Part:
    certifier: Certifier | None
    counts: Tensor | None = None
    is_distinct_on_ranks: bool = False

    def __reduce__(self) -> tuple[Any, ...]:
        return _Part, (None, self.counts, self.is_distinct_on_ranks)


class Certification(Quantity):
    """Each rank bounds the sensitivities for itself, and runs its own held-out batches again in float64."""

    title = "certified accuracy"
    keys = ("certified/accuracy", "certified/clean_accuracy")
    uses_held_out = True
    uses_training_data = True

    def __init__(self, radius: float, class_names: Sequence[str] | None) -> None:
        if isinstance(radius, bool) or not isinstance(radius, int | float) or not 0 <= radius < torch.inf:
            raise ConfigurationError(
                f"`certified_radius` must be a number of at least 0, such as 2 / 255; got {radius!r}."
            )
        self._radius = radius
        self._tags = ClassTags(class_names)

    def check(self, moment: Moment) -> tuple[str, ...]:
        self._tags.check(moment)
        moment.paths.require(BoxSensitivities)
        if not moment.call.has_fixed_inputs:
            raise CannotMeasureError("`submodule` names a part of the classifier, whose outputs are not the logits.")
        return self.keys

    def start(self, moment: Moment) -> _Part:
        self.check(moment)
        input_bound = moment.input_bound + self._radius if moment.paths.needs_box else None
        return _Part(Certifier(moment.call.network, moment.paths, input_bound))

    def add(self, part: _Part, held_out: HeldOutBatch, moment: Moment) -> None:
        assert part.certifier is not None
        call, (step_logits, step_labels) = moment.call, held_out.classify()
        with moment.evaluating():
            evaluated = list(part.certifier.evaluate(*call.scored_examples(held_out.batch, held_out.examples)))
        if len(step_labels) and not agree(
            torch.cat([e.logits for e in evaluated]).softmax(1), step_logits.softmax(1), 0.25
        ):
            raise CannotMeasureError("The step rearranges the model's outputs, so they are not the logits it scores.")
        for chunk in evaluated:
            counts = part.certifier.counts(chunk, self._radius)
            part.counts = counts if part.counts is None else part.counts + counts
        part.is_distinct_on_ranks = held_out.is_distinct_on_ranks

    def finish(self, parts: list[_Part], memory: dict[str, Any]) -> Reading:
        result = CertifiedAccuracy.of(
            pooled([part.counts for part in parts], parts[0].is_distinct_on_ranks, "held-out")
        )
        values = dict(zip(self.keys, (result.overall, result.clean), strict=True))
        for index in logged_classes(1 - result.per_class, memory, "least_certified_classes"):
            values[f"certified_accuracy/{self._tags[index]}"] = float(result.per_class[index])
        note = f"Accuracy is certified at l-infinity radius {self._radius:.4g}, in the units of the measured inputs."
        return Reading(values, [note])
