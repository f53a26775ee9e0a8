"""Which tensor of a batch the attack moves, and what its radius means there."""

from typing import Any

import torch
from torch import Tensor

from lightning_bounds.engine.measurement import Measurement
from lightning_bounds.errors import CannotMeasureError
from lightning_bounds.graph.closeness import agree
from lightning_bounds.graph.inputs import cloned, tensors_in
from lightning_bounds.robustness.threat import Threat
from lightning_bounds.robustness.victim import Victim


def victim_of(measurement: Measurement, batch: Any, limit: int | None = None) -> tuple[Victim, Tensor]:
    """Those of the batch's first `limit` examples that the loss does not ignore, and their labels."""
    call, task = measurement.call, measurement.call.require_task()
    inputs, labels = call.scored_examples(batch, limit)
    are_probabilities = task.are_probabilities and call.has_fixed_inputs
    return Victim(call.network.function, inputs, are_probabilities=are_probabilities), labels


def require_the_steps_classifier(measurement: Measurement) -> None:
    """The attack runs the network alone, which has to predict what the step does."""
    call = measurement.call
    if call.inputs is None:
        raise CannotMeasureError("The step's inputs cannot be made again from a batch. Pass `batch_fn=`.")
    victim, labels = victim_of(measurement, call.first_batch)
    if len(labels) == 0:
        return
    expected = call.classify(cloned(call.first_batch))[0]
    logits = victim.logits(victim.source, torch.arange(len(labels)))
    # The allowance is for near-ties, which another batch size may round the other way.
    if logits.shape != expected.shape or not agree(
        expected.softmax(1).amax(1), expected.softmax(1).gather(1, logits.argmax(1, keepdim=True))[:, 0], 0.05
    ):
        raise CannotMeasureError(
            f"The outputs of {call.description} are not the scores that the step classifies by. Attack the whole "
            "classifier: leave out `submodule=`, or say how to get the scores with `output_fn=`."
        )


def units_note(
    measurement: Measurement, threat: Threat, radius: float, split: str, lowest: float, highest: float
) -> str:
    """What the radius means on a split's inputs, which run from `lowest` to `highest`."""
    call = measurement.call
    norm = "l-infinity" if threat.norm == "linf" else "l2"
    units = f"the first floating-point input of {call.description}"
    if threat.is_normalised:
        units += " with `mean` and `std` undone"
    else:
        units += ", after any normalisation by the data set, a transfer hook or the step"
    is_limited = threat.lowest > -torch.inf or threat.highest < torch.inf
    limit = f"keeps them in [{threat.lowest:g}, {threat.highest:g}]" if is_limited else "gives them no limit"
    note = (
        f"The {norm} radius {radius:.4g} is in the units of {units}. The {split} sample's values "
        f"there run from {lowest:.3g} to {highest:.3g}, and the attack {limit}."
    )
    if not threat.is_normalised:
        source = victim_of(measurement, call.first_batch)[0].source.flatten()
        given = [tensor.flatten() for tensor in tensors_in(call.first_batch) if tensor.numel() == len(source)]
        if given and not any(agree(source, tensor) for tensor in given):
            note += " These are not the values in the batch."
        note += " If they are normalised, pass `mean=` and `std=` for a radius in raw units."
    return note
