"""The tests behind the findings against plain formulas, and their false-alarm rates by simulation."""

from collections import Counter

import numpy as np
import pytest
from scipy import stats

from lightning_bounds.diagnosis import significance
from lightning_bounds.diagnosis.significance import FALSE_ALARM_RATE, LABEL_NOISE_FACTOR
from tests.helpers.diagnosis import findings_by_epoch, splits


def exact(hits, trials, others, other_trials):
    return stats.fisher_exact([[hits, trials - hits], [others, other_trials - others]], "greater").pvalue


def test_tarones_correction_against_its_definition():
    generator = np.random.default_rng(0)
    trials, other_trials = generator.integers(1, 40, (2, 150))
    hits, others = generator.binomial(trials, generator.beta(0.3, 1, 150)), generator.binomial(other_trials, 0.03)
    tables = list(zip(hits, trials, others, other_trials, strict=True))
    smallest = np.array([exact(min(h + o, t), t, h + o - min(h + o, t), u) for h, t, o, u in tables])
    divisor = next(k for k in range(1, 200) if (smallest <= 0.05 / k).sum() <= k)
    expected = [exact(*table) <= 0.05 / divisor for table in tables]
    assert 0 < sum(expected) < divisor < 100
    assert significance.significant_among(hits, trials, others, other_trials, level=0.05).tolist() == expected


@pytest.mark.parametrize("count", [2, 3, 6, 7])
def test_the_median_of_the_others(count):
    values = np.random.default_rng(count).integers(4, size=count).astype(float)
    expected = [np.median(np.delete(values, index)) for index in range(count)]
    assert significance.median_of_others(np.append(values, np.nan)).tolist() == [*expected, np.median(values)]


@pytest.mark.parametrize(("rate", "other"), [(0.5, 0.3), (0.3, 0.0), (0.98, 0.02), (0.1, 0.1)])
@pytest.mark.parametrize(("trials", "other_trials"), [(5, 80), (60, 60), (80, 8)])
def test_the_limit_of_a_difference_keeps_its_level(rate, other, trials, other_trials):
    hits, others = np.arange(trials + 1)[:, None], np.arange(other_trials + 1)
    chances = stats.binom.pmf(hits, trials, rate) * stats.binom.pmf(others, other_trials, other)
    limits = significance.least_difference(hits, trials, others, other_trials, 0.001)
    assert chances[limits > rate - other].sum() <= 0.001


def test_other_class_shares_do_not_pass_for_a_difference():
    trials, other_trials, rates = np.array([900, 100]), np.array([100, 900]), np.array([0.5, 0.05])
    assert significance.stratified(trials * rates, trials, other_trials * rates, other_trials) == 1


SETTINGS = {
    "2 classes": ([300, 300], 150),
    "10 classes in a long tail": (np.geomspace(400, 60, 10).astype(int), 60),
    "1,000 classes": ([5] * 1000, 10),
}


@pytest.mark.parametrize(
    ("setting", "runs"),
    [
        *zip(SETTINGS, (20, 10, 2), strict=True),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in zip(SETTINGS, (200, 100, 20), strict=True)),
    ],
)
def test_healthy_runs_keep_the_false_alarm_rate_over_all_their_epochs(setting, runs):
    alarms = Counter()
    for seed in range(runs):
        by_epoch = findings_by_epoch(*splits(*SETTINGS[setting], 0.15, seed=seed), range(1, 13))
        alarms.update({finding.kind for findings in by_epoch for finding in findings})
    print(setting, runs, dict(alarms))
    for kind in ("label_noise", "shift", "leakage", "rare_class", "hard_class", "overfitting", "underfitting"):
        rate = FALSE_ALARM_RATE * (LABEL_NOISE_FACTOR if kind == "label_noise" else 1)
        assert alarms[kind] <= stats.binom.isf(0.01, runs, rate), kind
