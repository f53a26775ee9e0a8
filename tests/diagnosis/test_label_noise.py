"""Label noise from whole vectors of probabilities, in which an example has several rivals."""

import numpy as np
import pytest
from scipy.special import softmax

from lightning_bounds.diagnosis.course import Course
from lightning_bounds.diagnosis.diagnose import Diagnosis
from lightning_bounds.diagnosis.evidence import Evidence, Split
from lightning_bounds.diagnosis.examples import RIVALS, ExampleRecord, Scores
from lightning_bounds.diagnosis.significance import FALSE_ALARM_RATE, LABEL_NOISE_FACTOR, label_noise_level
from tests.helpers.levels import assert_rarely

CLASSES, SIZE = 8, 200
LABELS = np.repeat(np.arange(CLASSES), SIZE)


def scored(probabilities, labels=LABELS, first_input=0):
    rows = np.arange(len(labels))
    others = np.where(np.arange(probabilities.shape[1]) == labels[:, None], -1, probabilities)
    rivals = np.argsort(-others)[:, : min(RIVALS, others.shape[1] - 1)]
    known = rows, np.empty(len(rows), dtype=object), first_input + rows, labels, probabilities.argmax(1), rivals
    return Scores(*known, -np.log(probabilities[rows, labels]), np.take_along_axis(others, rivals, 1))


def label_noise_in(measurements, diagnosis=None, **evidence):
    """The findings after the last of these pairs of training and validation probabilities."""
    diagnosis, records, sizes = diagnosis or Diagnosis(), [None, None], np.full(CLASSES, float(SIZE))
    for epoch, pair in enumerate(measurements, 1):
        records = [ExampleRecord.of(scored(pair[side], first_input=side << 20), records[side]) for side in (0, 1)]
        sides = (Split(name, sizes, 0 * sizes, None, record) for name, record in zip("tv", records, strict=True))
        known = {"is_last": epoch == len(measurements), **evidence}
        findings = diagnosis.findings(Evidence(*sides, sizes, str, epoch, **known))
    return [finding for finding in findings if finding.kind == "label_noise"]


def with_rows(*blocks):
    """Sure of every label, but for blocks of rows with the given probabilities of the first classes."""
    probabilities = softmax(8.0 * np.eye(CLASSES)[LABELS], 1)
    for rows, values in blocks:
        probabilities[rows] = np.pad(values, (0, CLASSES - len(values)), constant_values=1e-4)
    return probabilities


@pytest.mark.parametrize("classes", [2, 4, 30])
def test_the_leads_are_those_of_the_averaged_probabilities(classes):
    generator, labels, record = np.random.default_rng(0), np.arange(60) % classes, None
    favoured = np.eye(classes)[(labels + 1) % classes]
    history = softmax(generator.normal(size=(20, 60, classes)) + 8 * favoured, 2)
    for probabilities in history:
        record = ExampleRecord.of(scored(probabilities, labels), record)
    expected = history.mean(0) - history.mean(0)[np.arange(60), labels, None]
    exact = classes - 1 if classes <= RIVALS + 1 else 1  # Of many classes, the weak rivals come and go.
    assert record.rivals[:, 0].tolist() == ((labels + 1) % classes).tolist()
    assert record.leads[:, :exact] == pytest.approx(np.take_along_axis(expected, record.rivals[:, :exact], 1))


def test_flips_are_found_although_each_is_taken_for_another_neighbour_of_its_class():
    flips = [(slice(8 * n, 8 * n + 8), [0.2, 0.3, *[1e-4] * n, 0.4]) for n in range(4)]
    hard = [(slice(100 + 2 * n, 102 + 2 * n), [0.3, 1e-4, *[1e-4] * n, 0.6]) for n in range(4)]
    (finding,) = label_noise_in([(with_rows(*flips, *hard), with_rows(*hard))])
    assert (finding.classes, sorted(finding.examples)) == ((0, 1), list(range(32)))


@pytest.mark.parametrize(
    ("second", "classes"),
    [
        ((slice(36), [0.1, 0.5, 0.3]), (0, 1)),
        ((slice(55), [0.1, 0.5, 0.3]), (0, 1, 2)),
        ((slice(60, 96), [0.1, 0.01, 0.8]), (0, 1, 2)),
    ],
    ids=["a neighbour", "as likely", "other examples"],
)
def test_a_second_class_is_named_if_it_is_as_likely_or_about_other_examples(second, classes):
    (finding,) = label_noise_in([(with_rows((slice(60), [0.1, 0.8]), second), with_rows())])
    assert finding.classes == classes


def test_the_end_of_training_spends_what_later_measurements_would_have_had():
    few, diagnosis = [(with_rows((slice(8), [0.4, 0.5])), with_rows())] * 2, Diagnosis()
    assert not label_noise_in(few, is_last=False)
    assert label_noise_in(few, diagnosis)
    assert Course.restored(diagnosis.course.stored()).last_of_training == 2
    label_noise_in(few, diagnosis)
    assert diagnosis.course.last_of_training == 2


@pytest.mark.parametrize("last", [None, 1, 12, 300])
def test_the_levels_add_up_to_the_rate_wherever_training_ends(last):
    spent = sum(label_noise_level(measurement, last) for measurement in range(1, 20_000))
    assert 0.999 < spent / (LABEL_NOISE_FACTOR * FALSE_ALARM_RATE) <= 1


def test_a_course_without_the_end_of_training_is_restored():
    assert Course.restored({"measurements": 3, "curve": [], "mixups": [], "early_gaps": {}}) == Course(3)


@pytest.mark.parametrize("runs", [10, pytest.param(400, marks=pytest.mark.slow)])
def test_equal_splits_with_many_rivals_keep_the_false_alarm_rate(runs):
    generator, shape, alarms = np.random.default_rng(0), (2, len(LABELS), CLASSES), []
    for _ in range(runs):
        lasting = 2 * np.eye(CLASSES)[LABELS] + 1.5 * generator.normal(size=shape)
        alarms.append(bool(label_noise_in(softmax(lasting + generator.normal(size=(4, *shape)), -1))))
    print(f"\n{assert_rarely(np.array(alarms), LABEL_NOISE_FACTOR * FALSE_ALARM_RATE, false_failures=0.01):.1%}")
