"""Runs every test on a measurement, and puts the findings in order of harm."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial

import numpy as np

from lightning_bounds.diagnosis.classes import failing_classes, hard_classes, is_small, rare_classes
from lightning_bounds.diagnosis.copies import equal_inputs
from lightning_bounds.diagnosis.course import Course, Point
from lightning_bounds.diagnosis.evidence import Evidence, Weighed
from lightning_bounds.diagnosis.finding import Finding
from lightning_bounds.diagnosis.fit import overfitting, underfitting
from lightning_bounds.diagnosis.input_shift import InputShift, input_shift
from lightning_bounds.diagnosis.inputs import MEAN, SPREAD
from lightning_bounds.diagnosis.label_noise import label_noise
from lightning_bounds.diagnosis.remarks import class_shares, not_looked_at, overconfidence
from lightning_bounds.diagnosis.shift import shift
from lightning_bounds.diagnosis.significance import label_noise_level, level_at

# Faults in the data make the other numbers mislead, so they come first.
_FAULTS = ("leakage", "shift", "label_noise")
_REMARKS = ("equal_inputs", "class_shares", "overconfidence", "not_looked_at")


def in_order_of_harm(found: Iterable[Weighed], evidence: Evidence) -> list[Finding]:
    """Faults in the data, then what the model has not learnt, then remarks; each by the share that it affects.

    Each says how many examples were not looked at, and a last remark says what could have been missed among them.
    """
    found = [*((replace(f, text=f.text + evidence.unseen), harm) for f, harm in found), *not_looked_at(evidence)]
    ranked = sorted(found, key=lambda pair: (pair[0].kind not in _FAULTS, pair[0].kind in _REMARKS, -pair[1]))
    return [finding for finding, _ in ranked]


def _classes_of(found: Iterable[Weighed]) -> set[int]:
    return {label for finding, _ in found for label in finding.classes}


class Diagnosis:
    """Turns the measurements of one run into findings."""

    def __init__(self, course: Course | None = None) -> None:
        self.course = course or Course()
        self._compared_inputs: tuple[object, InputShift] | None = None

    def _input_shift(self, evidence: Evidence, level: float) -> InputShift:
        """The same inputs are compared only once, in whatever order they come."""
        train, held_out = evidence.train.profiles, evidence.held_out.profiles
        if train is None or held_out is None:
            return InputShift()
        digest = [
            hash(np.sort(side.values[:, MEAN] + side.values[:, SPREAD] + side.labels).tobytes())
            for side in (train, held_out)
        ]
        if self._compared_inputs is None or self._compared_inputs[0] != digest:
            found = input_shift(train, held_out, level, may_be_augmented=evidence.may_be_augmented)
            self._compared_inputs = digest, found
        return self._compared_inputs[1]

    def _label_noise_level(self, evidence: Evidence) -> float:
        course = self.course
        if course.last_of_training is None and evidence.is_last and evidence.epochs is not None:
            course.last_of_training = course.measurements
        return label_noise_level(course.measurements, course.last_of_training)

    def findings(self, evidence: Evidence) -> list[Finding]:
        """What this measurement shows in the light of the earlier ones, which it then joins."""
        course = self.course
        course.measurements += 1
        level = level_at(course.measurements)
        if evidence.train.record is None or evidence.held_out.record is None:
            return in_order_of_harm(hard_classes(evidence, level), evidence)
        if evidence.epochs is not None:
            course.extend_curve(Point(evidence.epochs, *evidence.overall_errors))
        noise = list(label_noise(evidence, course, self._label_noise_level(evidence)))
        small = set(np.flatnonzero(is_small(evidence.distinct_sizes)).tolist())
        noisy = {mixup.label for mixup in course.mixups}
        inputs = self._input_shift(evidence, level / 2)
        shifts = list(shift(evidence, course, inputs, level / 2, small=small, noisy=noisy))
        rare = list(rare_classes(evidence, level))
        found = [*noise, *shifts, *rare, *equal_inputs(evidence, level)]
        found += hard_classes(evidence, level, rare=_classes_of(rare), noisy=_classes_of(noise))
        if all(finding.classes for finding, _ in shifts):  # A shift of all classes explains every gap.
            for test in (partial(overfitting, evidence, course), partial(failing_classes, evidence)):
                found += test(level / 2, _classes_of(f for f in found if f[0].kind != "leakage"))
        found += [*underfitting(evidence, course, level), *class_shares(evidence, level)]
        return in_order_of_harm([*found, *overconfidence(evidence, level)], evidence)
