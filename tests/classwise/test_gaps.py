import math

import numpy as np
import pytest
import torch
from scipy import stats
from torch.nn import functional

from lightning_bounds import CannotMeasureError, ClassCounts, class_gaps
from lightning_bounds.classwise.counts import ClassTotals
from tests.oracles import gaps as oracle


def totals(logits, labels):
    counts = ClassCounts(max(2, logits[0].numel())).to(logits.device)
    for part in zip(logits.split(17), labels.split(17), strict=True):
        counts.update(*part)
    return counts.totals()


def error_totals(errors, examples):
    errors, examples = (torch.as_tensor(side, dtype=torch.float64) for side in (errors, examples))
    return ClassTotals(examples, errors, errors, errors)


@pytest.mark.parametrize("shape", [(), (1,), (2,), (6,)])
def test_gaps_equal_scikit_learn(shape, device):
    classes = max(2, math.prod(shape))
    train, val = (
        (torch.randn(n, *shape, device=device), torch.randint(classes, (n,), device=device)) for n in (200, 90)
    )
    gaps = class_gaps(totals(*train), totals(*val))
    expected = oracle.expected_gaps(*train, *val)
    actual = {f"class_gap/{name}": getattr(gaps, name) for name in ("worst", "mean", "overall")}
    for name in ("error", "loss"):
        actual.update({f"class_gap_{name}/{i}": value for i, value in enumerate(getattr(gaps, name).value.tolist())})
    assert actual == pytest.approx(expected, abs=1e-6)


def test_the_metric_works_by_itself():
    logits, labels = torch.randn(60, 4), torch.randint(3, (60,))
    counts = ClassCounts(4, ignore_index=-1)
    torch.nn.ModuleList([counts]).to(torch.bfloat16)
    first_batch = counts(logits[:20], functional.one_hot(labels[:20], 4).float())
    counts(torch.cat([logits[20:], torch.randn(1, 4)]), torch.cat([labels[20:], torch.tensor([-1])])[:, None])
    np.testing.assert_allclose(first_batch["error_rate"], oracle.class_errors(logits[:20], labels[:20]))
    np.testing.assert_allclose(counts.compute()["error_rate"], oracle.class_errors(logits, labels))
    np.testing.assert_allclose(counts.compute()["mean_loss"], oracle.class_losses(logits, labels), rtol=1e-6)
    counts.reset()
    assert counts.totals().examples.sum() == 0


def test_a_class_missing_from_either_split_has_no_value():
    gaps = class_gaps(error_totals([5, 0, 1], [10, 0, 10]), error_totals([1, 3, 0], [10, 10, 0]))
    assert [side.isnan().tolist() for side in vars(gaps.error).values()] == [[False, True, True]] * 3
    assert (gaps.worst, gaps.mean, gaps.overall) == pytest.approx((-0.4, -0.4, 4 / 20 - 6 / 20))
    with pytest.raises(CannotMeasureError, match="No class has examples in both"):
        class_gaps(error_totals([0, 0], [1, 0]), error_totals([0, 0], [0, 1]))


def test_the_overall_gap_is_reweighted_to_the_real_class_sizes():
    gaps = class_gaps(
        error_totals([0, 5], [10, 10]), error_totals([0, 0], [9, 1]), train_class_sizes=torch.tensor([900, 100])
    )
    assert gaps.overall == pytest.approx(-0.05)


@pytest.mark.parametrize(
    ("train", "val"), [((48, 80), (56, 70)), ((0, 20), (0, 10)), ((0, 10), (10, 10)), ((1, 12), (4, 14))]
)
def test_newcombe_interval_combines_scipys_wilson_intervals(train, val):
    (low_t, high_t), (low_v, high_v) = (stats.binomtest(*side).proportion_ci(method="wilson") for side in (train, val))
    p_t, p_v = train[0] / train[1], val[0] / val[1]
    expected = p_v - p_t - math.hypot(p_v - low_v, high_t - p_t), p_v - p_t + math.hypot(high_v - p_v, p_t - low_t)
    error = class_gaps(*(error_totals([side[0]], [side[1]]) for side in (train, val))).error
    assert (error.low.item(), error.high.item()) == pytest.approx(expected)


def test_the_error_interval_covers_the_true_gap_95_times_in_100():
    generator, runs = np.random.default_rng(0), 4000
    train, val = (error_totals(generator.binomial(n, p, runs), [n] * runs) for n, p in ((200, 0.05), (80, 0.2)))
    error = class_gaps(train, val).error
    assert ((error.low <= 0.15) & (error.high >= 0.15)).double().mean() == pytest.approx(0.95, abs=0.015)


@pytest.mark.parametrize(
    ("logits", "targets", "message"),
    [
        (torch.tensor([[math.nan, 0]]), torch.tensor([0]), "NaN or infinity"),
        (torch.tensor([[math.inf, 0]]), torch.tensor([0]), "NaN or infinity"),
        (torch.tensor([-math.inf]), torch.tensor([0]), None),
        (torch.zeros(1, 2), torch.tensor([2]), "label 2"),
        (torch.zeros(1, 2), torch.tensor([-1]), "label -1"),
        (torch.zeros(1, 2), torch.tensor([[0.3, 0.7]]), "soft labels"),
        (torch.zeros(1, 2), torch.tensor([[1.0, 1.0]]), "several labels"),
        (torch.zeros(2, 2, 3, 3), torch.zeros(2, 3, 3), "per pixel"),
        (torch.zeros(3, 2), torch.tensor([0, 1]), "Expected scores of shape"),
    ],
)
def test_bad_input_gets_the_right_value_or_a_message(logits, targets, message):
    counts = ClassCounts(2)
    if message is None:
        assert counts(logits, targets)["errors"].tolist() == [0, 0]
        return
    with pytest.raises(CannotMeasureError, match=message):
        counts.update(logits, targets)
    assert counts.totals().examples.sum() == 0


def test_too_many_classes_are_refused():
    with pytest.raises(ValueError, match="1,000,000"):
        ClassCounts(10**9)
