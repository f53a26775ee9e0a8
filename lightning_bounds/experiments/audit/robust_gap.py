"""A bound on the robust gap: the certified held-out error minus a lower limit on the attacked training error."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from lightning_bounds.engine.measurement import Measurement
from lightning_bounds.engine.quantity import Quantity, Reading
from lightning_bounds.engine.splits import Probe
from lightning_bounds.errors import CannotMeasureError
from lightning_bounds.pac_bayes.bound import binomial_upper
from lightning_bounds.quantities.certified_threat import CertifiedThreat
from lightning_bounds.quantities.robust_gap.inputs import require_the_steps_classifier, victim_of
from lightning_bounds.robustness.attack import RESTARTS, STEPS, Attack
from lightning_bounds.robustness.threat import checked_radii
from lightning_bounds.robustness.victim import differentiating
from lightning_bounds.sampling.samples import LoaderSample

ATTACKED_EXAMPLES = 5000
LOWER_KEY = "robust/train_risk_lower"


def is_sampled(training_size: int | None) -> bool:
    """Whether only a sample is attacked, so that the lower limit needs a part of delta."""
    return (training_size or 0) > ATTACKED_EXAMPLES


def _drawn(probe: Probe) -> Probe:
    """Independent uniform draws from all of the probe's examples, so that their errors are binomial."""
    parts = [(part.loader, part.keys) for part in probe.parts if isinstance(part, LoaderSample)]
    generator, total = torch.Generator().manual_seed(0), sum(len(keys) for _, keys in parts)
    places = torch.randint(total, (ATTACKED_EXAMPLES,), generator=generator, device="cpu").tolist()
    samples: list[Any] = []
    for loader, keys in parts:
        samples.append(LoaderSample(loader, [keys[place] for place in places if 0 <= place < len(keys)], keep=False))
        places = [place - len(keys) for place in places]
    return replace(probe, parts=samples)


class AttackedTraining(Quantity):
    """A lower limit on the share of the training examples that some attack within the radius makes wrong.

    Each error that the attack finds is real. If it tried every example, the limit is therefore certain. On a sample it
    is Clopper and Pearson's, which fails with probability `delta`. The monitor's probe must hold all training examples.
    """

    title = "bound on the robust gap"
    keys = (LOWER_KEY,)
    in_other_modes = "refused"
    uses_training_data = True

    def __init__(self, allowed: CertifiedThreat, delta: float) -> None:
        self._allowed, self._delta = allowed, delta

    def measure(self, measurement: Measurement) -> Reading:
        if measurement.trainer.precision not in ("32-true", "64-true") or measurement.conditions.is_autocast:
            raise CannotMeasureError("Errors in low precision need not be those of the certified network. Use float32.")
        with measurement.evaluating():
            require_the_steps_classifier(measurement)
            probe = measurement.splits.training(measurement.call)
            if probe.is_copied or probe.is_augmented:
                raise CannotMeasureError(
                    "The training data are a stream or are augmented, so they are no fixed set of examples. Pass a "
                    "clean data set with a length as `train_loader=`."
                )
            errors, examples = self._attacked(measurement, _drawn(probe) if is_sampled(probe.population) else probe)
        if not examples:
            raise CannotMeasureError("The step's loss ignores all the training examples.")
        text = f"For the bound on the robust gap, an attack found {errors:,} errors in {examples:,} training examples"
        if is_sampled(probe.population):
            lower = 1 - float(binomial_upper(examples - errors, examples, math.log(self._delta)))
            text += f", drawn from {probe.population:,}. That lower limit fails with probability {self._delta:.2g}."
        else:
            lower, text = errors / examples, f"{text}, which are all of them."
        reading = Reading({LOWER_KEY: lower})
        reading.note("attacked training examples", text)
        return reading

    def _attacked(self, measurement: Measurement, probe: Probe) -> tuple[int, int]:
        threat, radius = self._allowed.of_run(measurement), checked_radii(self._allowed.radius)
        flags: list[bool] = []

        def attack(batch: Any) -> None:
            victim, labels = victim_of(measurement, batch)
            if not len(labels):
                return
            if not threat.admits(victim.source):
                raise CannotMeasureError("Some training examples lie outside the inputs' range. Pass `input_range=`.")
            with differentiating(measurement.call.network.root):
                flags.extend(Attack(STEPS, RESTARTS).run(victim, labels, radius, threat).is_robust.tolist())

        probe.visit(attack)
        return flags.count(False), len(flags)


def gap_bounds(values: Mapping[str, float]) -> dict[str, float]:
    """The bounds on the gap that one pass's values give: on the held-out examples, and on the true error."""
    if LOWER_KEY not in values:
        return {}
    errors = {"robust/gap_upper": 1 - values.get("certified/accuracy", math.nan)}
    errors["error_bound/robust_gap_upper"] = values.get("error_bound/robust_upper", math.nan)
    # The last term covers the rounding of the shares and of their difference.
    return {key: error - values[LOWER_KEY] + 1e-12 for key, error in errors.items() if not math.isnan(error)}
