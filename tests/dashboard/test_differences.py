"""The tests between runs: their p-values against SciPy's, and their level and power by simulation."""

import numpy as np
import pytest
from scipy import stats

from lightning_bounds.dashboard.report.data import HeldOutLosses
from lightning_bounds.dashboard.report.differences import LEVEL, HeldOut, differences


def classifier(labels, wrong, digest="same"):
    names = list(map(str, range(labels.max() + 1)))
    counts = zip(np.bincount(labels, wrong).astype(int).tolist(), np.bincount(labels).tolist(), strict=True)
    outcomes = HeldOutLosses(digest, labels.tolist(), wrong.astype(float).tolist())
    return HeldOut(outcomes, {name: own for name, own in zip(names, counts, strict=True) if own[1]}, names)


def regression(losses):
    return HeldOut(HeldOutLosses("same", [], losses.tolist()), {})


def test_the_p_values_are_scipys():
    rng = np.random.default_rng(0)
    labels, first, second = rng.integers(3, size=200), rng.random(200) < 0.2, rng.random(200) < 0.3
    for digest in ("same", "other"):
        found = differences([classifier(labels, first), classifier(labels, second, digest)])
        assert [difference.subject for difference in found] == [None, "0", "1", "2"]
        for difference, rows in zip(found, [labels >= 0, *(labels == label for label in range(3))], strict=True):
            a, b = first[rows], second[rows]
            table = [[a.sum(), (~a).sum()], [b.sum(), (~b).sum()]]
            unpaired = min(1, *(2 * stats.fisher_exact(table, side).pvalue for side in ("less", "greater")))
            paired = stats.binomtest(int((a & ~b).sum()), int((a != b).sum())).pvalue
            assert difference.p_value == pytest.approx(paired if digest == "same" else unpaired)
            assert difference.means == pytest.approx((a.mean(), b.mean()))
    losses = rng.exponential(size=(2, 50))
    assert differences(list(map(regression, losses)))[0].p_value == pytest.approx(stats.ttest_rel(*losses).pvalue)


def test_equal_runs_do_not_differ_and_too_few_losses_are_not_tested():
    labels = np.arange(40) % 2
    for run in (classifier(labels, labels > 0), regression(np.arange(40.0))):
        assert {(found.p_value, found.is_beyond_noise) for found in differences([run, run])} == {(1.0, False)}
    assert differences([regression(np.zeros(29)), regression(np.ones(29))]) == []


def shared_examples(rng, runs=4, classes=10, size=2000, worse_by=0.0):
    """The runs find the same examples hard."""
    labels, difficulty = rng.integers(classes, size=size), rng.beta(0.1, 0.6, size)
    return [classifier(labels, rng.random(size) < difficulty + worse_by * (run == 0)) for run in range(runs)]


def opposite_errors(rng):
    """An unpaired test would be wrong here."""
    labels, wrong = rng.integers(2, size=2000), rng.random(2000) < 0.5
    return [classifier(labels, wrong), classifier(labels, ~wrong)]


def own_examples(rng):
    labels = [rng.integers(10, size=size) for size in (300, 1000, 3000)]
    return [classifier(own, rng.random(len(own)) < 0.03 * (1 + own), str(len(own))) for own in labels]


def heavy_losses(rng):
    shared = rng.standard_t(5, 200)
    return [regression((shared + 0.5 * rng.normal(size=200)) ** 2) for _ in range(4)]


EQUAL_RUNS = {
    "4 runs, 10 classes": shared_examples,
    "2 runs, 1,000 classes": lambda rng: shared_examples(rng, 2, 1000, 20_000),
    "opposite errors": opposite_errors,
    "different examples": own_examples,
    "regression": heavy_losses,
}


def share_with_a_verdict(draw, trials):
    rng = np.random.default_rng(0)
    return np.mean([any(found.is_beyond_noise for found in differences(draw(rng))) for _ in range(trials)])


@pytest.mark.slow
@pytest.mark.parametrize("case", EQUAL_RUNS)
def test_equally_good_runs_rarely_get_any_verdict(case):
    share = share_with_a_verdict(EQUAL_RUNS[case], 300 if "1,000" in case else 1000)
    print(f"{case}: {share:.1%}")
    assert share <= LEVEL


def test_the_level_holds_and_a_thousand_classes_do_not_drown_an_overall_difference():
    assert share_with_a_verdict(shared_examples, 100) <= LEVEL
    assert share_with_a_verdict(lambda rng: shared_examples(rng, 2, 1000, 5000, worse_by=0.025), 10) >= 0.9
