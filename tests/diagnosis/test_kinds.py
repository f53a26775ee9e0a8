"""Each cause gets its own kind of finding, and not that of its look-alike."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_bounds import ClassGapMonitor
from lightning_bounds.diagnosis.course import Course
from lightning_bounds.diagnosis.diagnose import Diagnosis
from lightning_bounds.diagnosis.examples import UNKNOWN, ExampleRecord, Scores
from tests.helpers.diagnosis import findings_by_epoch, named, splits
from tests.helpers.harness import Classifier, fit, loaders

CLASS_COUNTS = pytest.mark.parametrize(("classes", "size"), [(2, 300), (10, 300), (1000, 30)])


def last(train, held_out, epochs=range(1, 6), **evidence):
    return findings_by_epoch(train, held_out, epochs, **evidence)[-1]


def with_class_1(classes, usual, odd):
    return np.where(np.arange(classes) == 1, odd, usual)


@CLASS_COUNTS
def test_flipped_labels_are_named_with_their_pair_and_examples(classes, size):
    train, held_out = splits([size] * classes, 2 * size, 0.02)
    train.taken_for = dict.fromkeys(range(size, size + size // 2), 0)
    (finding,) = [finding for finding in last(train, held_out) if finding.kind != "overconfidence"]
    assert (finding.kind, finding.classes, finding.split) == ("label_noise", (1, 0), "train")
    assert set(train.taken_for) <= set(finding.examples)
    assert len(finding.examples) <= 1.1 * len(train.taken_for)


def test_label_noise_is_remembered_through_memorising_and_a_resume_until_the_labels_change():
    train, held_out = splits([300] * 4, 300, 0.02)
    train.taken_for, diagnosis = dict.fromkeys(range(60), 2), Diagnosis()
    findings_by_epoch(train, held_out, range(1, 4), diagnosis)
    train.taken_for, train.record, held_out.record = {}, None, None
    resumed = Diagnosis(Course.restored(diagnosis.course.stored()))
    assert named(last(train, held_out, diagnosis=resumed)) == [("label_noise", (0, 2))]
    train.labels[:60] = 2
    assert "label_noise" not in dict(named(last(train, held_out, diagnosis=resumed)))


def test_random_labels_are_one_finding_about_all_classes():
    train, held_out = splits([300] * 10, 200, 0.03)
    train.taken_for = {row: (train.labels[row] + 1 + row // 10 % 9) % 10 for row in range(0, 3000, 10)}
    assert named(last(train, held_out)) == [("label_noise", ())]


def test_augmentation_is_not_label_noise():
    assert named(last(*splits([500] * 10, 300, 0.17, 0.1), may_be_augmented=True)) == []


def test_averages_over_different_measurements_are_not_compared():
    train, held_out = splits([500] * 4, 500, lambda epoch: 0.9 if epoch < 4 else 0.05)
    findings_by_epoch(train, held_out, range(1, 4))
    held_out.record = None
    assert named(last(train, held_out, [4])) == []


@CLASS_COUNTS
def test_an_early_gap_is_a_shift_and_a_growing_one_is_overfitting(classes, size):
    sizes, failing = [size] * classes, with_class_1(classes, 0.05, 0.95)
    assert named(last(*splits(sizes, size, 0.05, failing))) == [("shift", (1,))]
    memorised = splits(sizes, size, lambda epoch: failing if epoch < 10 else 0.03, failing)
    found = named(last(*memorised, [1, 2, 5, 20]))
    assert ("overfitting", (1,)) in found
    assert {kind for kind, _ in found} == {"overfitting"}


def test_a_gap_that_is_first_seen_late_names_both_causes():
    findings = last(*splits([300] * 5, 300, 0.01, with_class_1(5, 0.05, 0.7)), [30])
    assert "overfitting or a shift" in findings[0].text


def test_a_gap_in_all_classes_from_the_first_epoch_is_one_shift():
    assert named(last(*splits([300] * 5, 300, 0.05, 0.6))) == [("shift", ())]


def test_a_finding_about_a_class_without_mistakes_still_has_examples():
    train, held_out = splits([200] * 5, 100, 1e-9)
    train.inputs[train.labels == 3, 2] = 4
    assert held_out.labels[list(last(train, held_out)[0].examples)].tolist() == [3] * 20


def test_a_mark_on_one_class_is_a_shift_before_the_model_uses_it():
    train, held_out = splits([200] * 5, 100)
    train.inputs[train.labels == 3, 2] = 4
    assert named(last(train, held_out)) == [("shift", (3,))]


@pytest.mark.parametrize(("scale", "offset"), [(4, 0), (1, 2)])
@pytest.mark.parametrize("may_be_augmented", [False, True])
def test_a_split_that_is_not_normalised(scale, offset, may_be_augmented):
    train, held_out = splits([5] * 200, 5)
    held_out.inputs = held_out.inputs * scale + offset
    assert named(last(train, held_out, may_be_augmented=may_be_augmented)) == [("shift", ())]


def test_augmented_inputs_are_no_shift():
    train, held_out = splits([200] * 5, 100)
    train.inputs[:, 0], held_out.inputs[:, 0] = 0, 1
    assert named(last(train, held_out, may_be_augmented=True)) == []


@CLASS_COUNTS
def test_a_hard_class_is_named_with_what_it_is_taken_for(classes, size):
    train, held_out = splits([size] * classes, size, with_class_1(classes, 0.02, 0.6 if classes > 2 else 0.3))
    held_out.rivals[held_out.labels == 1] = train.rivals[train.labels == 1] = 0
    findings = last(train, held_out)
    assert named(findings) == [("hard_class", (1,))]
    assert "most often taken for class 0" in findings[0].text


@pytest.mark.parametrize("size", [2, 200])
@pytest.mark.parametrize(("classes", "wrong"), [(2, 1), (2, 2), (10, 1), (10, 7), (1000, 1)])
def test_a_class_that_is_always_wrong_is_always_named(classes, wrong, size):
    errors = (np.arange(classes) < wrong).astype(float)
    findings = last(*splits([min(size, 20_000 // classes)] * classes, min(size, 20_000 // classes), errors), [1])
    assert {label for kind, labels in named(findings) for label in labels} == set(range(wrong))


def test_a_class_that_fails_in_validation_is_named_although_the_probe_has_few_of_it():
    findings = last(*splits([5] * 1000, 20, 0.001, with_class_1(1000, 0.05, 1.0)), [1])
    assert named(findings) == [("overfitting", (1,))]
    assert "overfitting, a shift or a hard class" in findings[0].text


def test_every_finding_says_what_was_not_looked_at():
    errors = np.array([0.02, 0.02, 0.6, 0.02, 0.02, 0.02])
    train, held_out = splits([300] * 5 + [20], 300, errors, with_class_1(6, errors, 0.95))
    held_out.inputs[7], train.taken_for, train.unscored = train.inputs[3], dict.fromkeys(range(100), 3), 4000
    *findings, remark = last(train, held_out)
    assert {"leakage", "shift", "label_noise", "hard_class", "rare_class"} <= {finding.kind for finding in findings}
    assert all(finding.text.endswith(". 4,000 training examples were not looked at.") for finding in findings)
    assert (remark.kind, remark.text[:30]) == ("not_looked_at", "Only 1,520 of 5,520 training e")
    assert "single class" not in remark.text
    train.unscored = 0
    assert not any("looked at" in finding.text for finding in last(train, held_out, [1]))


def test_a_thousand_classes_without_a_finding_get_no_all_clear_from_a_sample():
    train, held_out = splits([5] * 1000, 5, 0.02)
    train.unscored = 1_000_000
    remark = last(train, held_out, [1])[-1]
    assert "copies of the others in validation go unnoticed" in remark.text
    assert "With about 5 of each class, a shift" in remark.text
    assert "`probe_size=None`" in remark.advice


def test_rare_absent_and_unjudged_classes():
    findings = last(*splits([400, 30, 0, 400, 400, 400], [100, 100, 100, 3, 100, 100], 0.02))
    assert named(findings) == [("rare_class", (2,)), ("rare_class", (1,)), ("rare_class", (3,))]
    assert "only 30 training examples" in findings[1].text
    assert findings[-1].kind in ("class_shares", "overconfidence")


def test_a_memorised_small_class_is_rare_and_no_shift():
    assert named(last(*splits([900, 100, 900], 300, 0.02, [0.02, 0.9, 0.02]))) == [("rare_class", (1,))]


@pytest.mark.parametrize("held_out_error", [0.02, 0.8])
def test_an_oversampled_class_is_rare_and_neither_shift_nor_label_noise(held_out_error):
    train, held_out = splits([300] * 4, 300, 0.02, with_class_1(4, 0.02, held_out_error))
    train.inputs[300:600] = np.tile(train.inputs[300:303], (100, 1))
    train.taken_for = dict.fromkeys(range(300, 600, 3), 2) if held_out_error < 0.5 else {}
    findings = last(train, held_out)
    assert named(findings) == [("rare_class", (1,))]
    assert "only 3 distinct training examples" in findings[0].text


def test_a_data_set_that_repeats_itself_has_no_early_epochs():
    train, held_out = splits([600] * 4, 300, 0.01, 0.6)
    train.inputs[:] = train.inputs[np.arange(2400) // 10 * 10]
    assert "shift" not in dict(named(last(train, held_out)))


def test_a_gap_after_one_pass_over_few_large_examples_names_both_causes():
    train, held_out = splits([40] * 5, 100, 0.01, 0.7)
    for split in (train, held_out):
        split.inputs = split.generator.normal(size=(len(split.inputs), 500)).astype(np.float32)
    findings = last(train, held_out)
    assert named(findings) == [("overfitting", ())]
    assert "overfitting or a shift" in findings[0].text


def test_the_gap_of_a_rare_class_is_no_overfitting_of_the_model():
    train, held_out = splits(
        [900, 30, 900], 300, lambda epoch: with_class_1(3, 0.02, 0.9 / epoch**2), [0.02, 0.9, 0.02]
    )
    assert named(last(train, held_out)) == [("rare_class", (1,))]


def test_underfitting_without_a_trend_advises_both():
    findings = last(*splits([500] * 4, 500, lambda epoch: 0.7 - 0.03 * epoch), [1, 10], is_last=True)
    assert findings[0].advice.startswith("Train for longer if the loss is still falling; otherwise")


def test_overfitting_needs_validation_to_stand_still():
    sizes, falling = [500] * 4, lambda epoch: 0.3 / epoch
    assert named(last(*splits(sizes, 500, falling, 0.3))) == [("overfitting", ())]
    assert named(last(*splits(sizes, 500, lambda epoch: falling(epoch) / 4, lambda epoch: 0.42 - 0.06 * epoch))) == []


def test_underfitting_waits_for_the_first_epochs_to_pass():
    by_epoch = findings_by_epoch(*splits([500] * 4, 500, 0.4), range(1, 6))
    assert list(map(named, by_epoch)) == [[], [], *[[("underfitting", ())]] * 3]
    learning = [500] * 4, 500, lambda epoch: 0.7 - 0.08 * epoch
    assert named(last(*splits(*learning))) == []
    assert last(*splits(*learning), is_last=True)[0].advice.startswith("Train for longer")


def test_guessing_the_commonest_class_is_underfitting_despite_a_low_error():
    findings = last(*splits([1900, 100], [950, 50], [0.0, 1.0]))
    assert "no better than always guessing class 0" in findings[0].text


@CLASS_COUNTS
def test_a_single_copy_is_leakage_and_a_contradicted_one_label_noise(classes, size):
    train, held_out = splits([size] * classes, size, 0.02)
    held_out.inputs[7], train.inputs[size] = train.inputs[3], train.inputs[5]
    found = {finding.kind: finding for finding in last(train, held_out, [1])}
    assert (found["leakage"].split, found["leakage"].examples) == ("validation", (7,))
    assert (found["label_noise"].classes, sorted(found["label_noise"].examples)) == ((0, 1), [5, size])


@pytest.mark.parametrize("levels", [2, 3, 6, 10])
def test_naturally_equal_rows_are_neither(levels):
    for seed in range(5):
        train, held_out = splits([700] * 2, 300, seed=seed)
        for split in (train, held_out):
            split.inputs = split.generator.integers(levels, size=split.inputs.shape).astype(np.float32)
        assert named(last(train, held_out, [1])) == []


def test_a_placeholder_is_no_leakage_and_hides_none():
    train, held_out = splits([700] * 2, 300)
    train.inputs[::50] = held_out.inputs[::50] = 0
    assert named(last(train, held_out, [1])) == []
    held_out.inputs[7], held_out.summaries = train.inputs[3], None
    found = {finding.kind: finding.examples for finding in last(train, held_out, [1])}
    assert (found["leakage"], found["equal_inputs"]) == ((7,), tuple(range(0, 600, 50)))


def test_popular_items_with_continuous_features_are_no_leakage():
    items, popularity = np.random.default_rng(0).normal(size=(100_000, 8)), np.arange(20, 100_020) ** -0.8
    for seed in range(5):
        train, held_out = splits([700] * 2, 300, seed=seed)
        for split in (train, held_out):
            split.inputs[:] = split.generator.choice(items, len(split.inputs), p=popularity / popularity.sum())
        assert named(last(train, held_out, [1])) == []


def test_natural_pairs_with_two_labels_are_no_leakage_under_a_stratified_probe():
    train, held_out = splits([600, 600], [5400, 60])
    # Each input of the small class also occurs in the large one, of which the probe has a tenth.
    partners = train.generator.permutation(6000)[:660]
    large = np.zeros((6000, 8))
    large[:, 0] = np.arange(6000)
    train.inputs[:] = np.concatenate([large[:600], large[partners[:600]]])
    held_out.inputs[:] = np.concatenate([large[600:], large[partners[600:]]])
    assert "leakage" not in dict(named(last(train, held_out, [1])))


def test_copies_among_naturally_equal_rows_are_leakage():
    train, held_out = splits([700] * 2, 300)
    for split in (train, held_out):
        split.inputs = split.generator.integers(5, size=split.inputs.shape).astype(np.float32)
    held_out.inputs[:60] = train.inputs[:60]
    (finding,) = (finding for finding in last(train, held_out, [1]) if finding.kind == "leakage")
    assert set(range(60)) <= set(finding.examples)


def test_faults_in_the_data_come_first_and_each_by_its_harm():
    errors = np.array([0.02, 0.02, 0.02, 0.4, 0.8, 0.02, 0.02, 0.02])
    train, held_out = splits([300] * 8, 300, errors, np.where(np.arange(8) == 0, 0.95, errors))
    held_out.inputs[400] = train.inputs[400]
    expected = [("shift", (0,)), ("leakage", (1,)), ("hard_class", (4,)), ("hard_class", (3,))]
    assert named(last(train, held_out)) == expected


def test_a_record_without_classes_averages_the_loss():
    def scores(positions, losses):
        unknown, paths = np.full(len(positions), UNKNOWN), np.empty(len(positions), dtype=object)
        return Scores(
            np.array(positions),
            paths,
            *[unknown] * 3,
            unknown[:, None],
            np.array(losses),
            np.zeros((len(positions), 1)),
        )

    record = ExampleRecord.of(scores([5, 2, 9], [3.0, 7.0, 1.0]), ExampleRecord.of(scores([2, 5], [1.0, 2.0])))
    assert record.suspicion.tolist() == [2.5, 4.0, 1.0]
    assert record.positions(record.suspicion > 2) == (2, 5)


class AlwaysFirst(nn.Linear):
    def forward(self, x):
        return super().forward(x) * 0 + x.new_tensor([5.0, -5.0, -5.0])


@pytest.mark.parametrize("is_multilabel", [False, True])
def test_the_summary_names_a_class_that_is_always_wrong(is_multilabel, capsys):
    def several(data):
        return DataLoader(TensorDataset(data.dataset[:][0], torch.eye(3)[data.dataset[:][1]]), 16)

    def binary_loss(module, batch):
        return nn.functional.binary_cross_entropy_with_logits(module.net(batch[0]), batch[1])

    module = Classifier(AlwaysFirst(6, 3), binary_loss if is_multilabel else None)
    data = list(map(several, loaders())) if is_multilabel else loaders()
    fit(module, monitor := ClassGapMonitor(class_names=["ant", "bee", "cow"], probe_size=60), data=data, max_epochs=1)
    assert {f.classes for f in monitor.findings if f.kind == "hard_class"} == {(1,), (2,)}
    assert all("30 training examples were not looked at" in f.text for f in monitor.findings if f.kind == "hard_class")
    assert "Hard class. bee has 100% error" in capsys.readouterr().out
    if not is_multilabel:
        record = monitor.history[-1]
        errors = [record[f"class_error_{split}/{name}"] for split in ("train", "validation") for name in ("ant", "cow")]
        assert (errors, record["class_error/worst"]) == ([0, 1, 0, 1], 1)
