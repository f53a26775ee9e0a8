"""Recall, specificity, groups, sub-tasks and outliers, without a Trainer."""

import numpy as np
import pytest
import torch
from scipy.stats import binomtest
from sklearn.metrics import accuracy_score, hamming_loss
from torch.nn import functional

from lightning_bounds import CannotMeasureError, ClassCounts, ConfigurationError, OutcomeCounts, class_gaps
from lightning_bounds.classwise.counts import ClassTotals
from lightning_bounds.classwise.intervals import clopper_pearson
from tests.oracles.gaps import class_errors, recall_and_specificity


def split(count, classes=4, skill=1.0):
    labels = torch.randint(classes, (count,))
    return torch.randn(count, classes) + skill * functional.one_hot(labels, classes), labels, torch.randint(3, (count,))


def counted(logits, targets, groups=None, **options):
    counts = OutcomeCounts(**options)
    for rows in torch.arange(len(logits)).split(37):
        counts.update(logits[rows], targets[rows], groups=None if groups is None else groups[rows])
    return counts


def totals(examples, errors):
    examples, errors = torch.as_tensor(examples).double(), torch.as_tensor(errors).double()
    return ClassTotals(examples, errors, errors, errors)


@pytest.mark.parametrize("sizes", [None, [1000.0, 100.0, 30.0, 500.0]])
def test_recall_specificity_and_groups_equal_scikit_learns(sizes):
    train, val = split(300, skill=2), split(200)
    weights = None if sizes is None else (torch.tensor(sizes) / train[1].bincount())[train[1]].numpy()
    gaps = class_gaps(counted(*train), counted(*val), train_class_sizes=sizes and torch.tensor(sizes))
    seen = recall_and_specificity(train[0].argmax(1), train[1], 4, weights)
    unseen = recall_and_specificity(val[0].argmax(1), val[1], 4)
    assert gaps.recall.value.numpy() == pytest.approx(seen[0] - unseen[0])
    assert gaps.specificity.value.numpy() == pytest.approx(seen[1] - unseen[1], abs=1e-7)
    assert gaps.groups.names == [0, 1, 2]
    for group in range(3):
        a, b = train[2] == group, val[2] == group
        own_weights = None if weights is None else weights[a]
        accuracy = accuracy_score(train[1][a], train[0][a].argmax(1), sample_weight=own_weights)
        assert gaps.groups.error.value[group] == pytest.approx(
            accuracy - accuracy_score(val[1][b], val[0][b].argmax(1)), abs=1e-7
        )
        loss = np.average(functional.cross_entropy(train[0][a], train[1][a], reduction="none"), weights=own_weights)
        expected = functional.cross_entropy(val[0][b], val[1][b]).item() - loss
        assert gaps.groups.loss.value[group] == pytest.approx(expected, abs=1e-5)


def test_the_tally_agrees_with_class_counts_also_when_added_up():
    logits, labels, groups = split(70_000)
    plain = ClassCounts(4)
    plain.update(logits, labels)
    whole = OutcomeCounts()
    whole.update(logits, labels, groups=groups)
    order = groups[:300].argsort(descending=True)  # The two parts meet the groups in different orders.
    parts = OutcomeCounts() + counted(logits[order], labels[order], groups[order])
    rest = OutcomeCounts()
    rest.update(logits[300:], labels[300:], groups=groups[300:])
    torch.testing.assert_close(vars((parts + rest).totals()), vars(plain.totals()))
    torch.testing.assert_close(vars((rest + parts).by_group([0, 1, 2])), vars(whole.by_group([0, 1, 2])))


def test_several_labels_per_example():
    (train, train_labels), (val, val_labels) = ((torch.randn(n, 5), torch.rand(n, 5) < 0.3) for n in (120, 80))
    groups = torch.arange(120) % 2
    gaps = class_gaps(
        counted(train, train_labels, groups, multilabel=True), counted(val, val_labels, groups, multilabel=True)
    )
    seen, unseen = recall_and_specificity(train > 0, train_labels, 5), recall_and_specificity(val > 0, val_labels, 5)
    assert gaps.recall.value.numpy() == pytest.approx(seen[0] - unseen[0])
    assert gaps.specificity.value.numpy() == pytest.approx(seen[1] - unseen[1])
    assert gaps.overall == pytest.approx(hamming_loss(val_labels, val > 0) - hamming_loss(train_labels, train > 0))
    odd = hamming_loss(val_labels[1::2], val[1::2] > 0) - hamming_loss(train_labels[1::2], train[1::2] > 0)
    assert gaps.groups.error.value[1] == pytest.approx(odd)
    assert counted(train, train_labels, groups, multilabel=True).by_group([1]).examples.item() == pytest.approx(60)


def test_pixels_get_gaps_without_intervals():
    sides = [(torch.randn(n, 3, 4, 5), torch.randint(4, (n, 4, 5))) for n in (40, 9)]
    gaps = class_gaps(*(counted(*side, ignore_index=3) for side in sides))
    train, val = (class_errors(logits.movedim(1, -1)[labels != 3], labels[labels != 3]) for logits, labels in sides)
    assert gaps.error.value.numpy() == pytest.approx(val - train)
    assert all(e.low.isnan().all() and e.high.isnan().all() for e in (gaps.error, gaps.loss, gaps.specificity))
    assert not gaps.outliers.any()


def test_a_subtask_weights_the_classes():
    train, val = split(300, skill=2), split(200)
    seen, unseen = class_errors(*train[:2]), class_errors(*val[:2])
    subtask = class_gaps(counted(*train), counted(*val), subtask_weights=[3, 0, 1, 0]).subtask
    assert subtask.error.value.item() == pytest.approx(np.average(unseen - seen, weights=[3, 0, 1, 0]))
    whole = 1 - accuracy_score(train[1], train[0].argmax(1))
    assert subtask.to_training == pytest.approx(np.average(unseen, weights=[3, 0, 1, 0]) - whole)


@pytest.mark.parametrize("weights", [[1, 1], [1, -1, 1, 1], [0, 0, 0, 0], [1, 1, 1, float("nan")], "abcd"])
def test_bad_subtask_weights_are_named(weights):
    with pytest.raises(ConfigurationError, match="subtask_weights"):
        class_gaps(counted(*split(40)), counted(*split(40)), subtask_weights=weights)


def test_intervals_on_a_stratified_sample_cover_the_truth():
    # Class 0 is 90% of the data and a third of the sample. Each class is mistaken for the next at its own rate.
    shares, rates, covered = torch.tensor([0.9, 0.05, 0.05]), torch.tensor([0.1, 0.4, 0.2]), []

    def draw(labels):
        predictions = (labels + (torch.rand(len(labels)) < rates[labels])) % 3
        counts = OutcomeCounts()
        counts.update(functional.one_hot(predictions, 3).float(), labels, groups=torch.randint(2, labels.shape))
        return counts

    for _ in range(200):
        sides = draw(torch.arange(300) % 3), draw(shares.multinomial(1000, True))
        gaps = class_gaps(*sides, train_class_sizes=9000 * shares, subtask_weights=[1, 2, 0])
        estimates = gaps.specificity, gaps.groups.error, gaps.subtask.error
        covered.append(torch.cat([((e.low <= 0) & (e.high >= 0)).view(-1) for e in estimates]))
    coverage = torch.stack(covered).double().mean(0)
    assert coverage.min() > 0.95 - 3 * (0.95 * 0.05 / 200) ** 0.5
    assert coverage.mean() < 0.99


@pytest.mark.parametrize("errors", [0, 3, 20])
def test_exact_limits_equal_scipys(errors):
    found = clopper_pearson(totals([20], [errors]), 0.999)
    assert (found.low.item(), found.high.item()) == pytest.approx(tuple(binomtest(errors, 20).proportion_ci(0.999)))


@pytest.mark.parametrize(
    ("classes", "train_size", "val_size", "train_rate"),
    [(2, 400, 300, [0.0, 0.4]), (10, 500, 500, 0.2), (300, 20, 50, 0.1), (300, 5000, 10, 0.0)],
)
def test_equal_gaps_rarely_give_an_outlier(classes, train_size, val_size, train_rate):
    generator, alarms, plain_alarms = np.random.default_rng(0), 0, 0
    for _ in range(100):
        train, val = (
            totals([size] * classes, generator.binomial(size, np.add(train_rate, gap), classes))
            for size, gap in ((train_size, 0), (val_size, 0.02))
        )
        gaps = class_gaps(train, val)
        alarms += bool(gaps.outliers.any())
        plain_alarms += bool(((gaps.error.low > gaps.overall) | (gaps.error.high < gaps.overall)).any())
    assert alarms <= 10  # 5% gives more than 10 of 100 once in 87 times.
    assert classes < 300 or plain_alarms > 90


def test_a_memorised_class_is_named_among_hundreds():
    generator, rates = np.random.default_rng(0), np.full(300, 0.3)
    rates[[7, 8]] = 0.9, 0.0
    train_rates = np.where(np.arange(300) == 7, 0.0, np.where(np.arange(300) == 8, 0.8, 0.2))
    train, val = (totals([size] * 300, generator.binomial(size, p)) for size, p in ((40, train_rates), (50, rates)))
    outliers = class_gaps(train, val).outliers
    assert {index: int(outliers[index]) for index in outliers.nonzero().flatten().tolist()} == {7: 1, 8: -1}


@pytest.mark.parametrize(
    ("groups", "message"), [(torch.rand(200), "bins"), (torch.arange(200), "more than 100"), ([1], "for each of 200")]
)
def test_bad_groups_are_named(groups, message):
    with pytest.raises(CannotMeasureError, match=message):
        OutcomeCounts().update(*split(200)[:2], groups=groups)


def test_other_class_frequencies_in_training_make_no_outlier():
    generator, rates = np.random.default_rng(0), np.array([0.02, 0.1, 0.4])
    train, val = (totals(sizes, generator.binomial(sizes, rates)) for sizes in ([500, 500, 9000], [9000, 500, 500]))
    gaps = class_gaps(train, val)
    assert gaps.overall < -0.3
    assert gaps.reweighted == pytest.approx(np.average(gaps.error.value, weights=[9000, 500, 500]))
    assert not gaps.outliers.any()


def test_the_effective_size_gives_the_variance_of_a_weighted_rate():
    # All errors lie in the heavy class, where Kish's size alone would claim half the real variance.
    sizes, generator = torch.tensor([100.0, 10.0] + [10.0] * 8), np.random.default_rng(0)
    pooled = [totals([200] * 10, generator.binomial(200, [0.2] + [0.0] * 9)).pooled(sizes) for _ in range(400)]
    claimed = np.mean([side.error_rate * (1 - side.error_rate) / side.examples for side in pooled])
    assert claimed == pytest.approx((100 / 190) ** 2 * 0.2 * 0.8 / 200, rel=0.1)


def test_a_subtask_of_many_small_classes_is_covered():
    generator, covered = np.random.default_rng(0), 0
    for _ in range(300):
        train, val = (totals([size] * 50, generator.binomial(size, rate, 50)) for size, rate in ((50, 0), (5, 0.05)))
        error = class_gaps(train, val, subtask_weights=[1] * 50).subtask.error
        covered += bool(error.low <= 0.05 <= error.high)
    assert covered / 300 > 0.95 - 3 * (0.95 * 0.05 / 300) ** 0.5


def test_a_subtask_with_a_missing_class_has_no_gap():
    assert class_gaps(
        totals([5, 5], [1, 1]), totals([5, 0], [1, 0]), subtask_weights=[1, 1]
    ).subtask.error.value.isnan()
