"""The supersample's intervals and p-values: against plain loops, and their levels by simulation (`-s` prints them)."""

import dataclasses
import itertools
import math
import pickle

import numpy as np
import pytest
import torch
from scipy import stats

from lightning_bounds import class_cmi_bounds, gather_supersamples, group_cmi_bounds
from lightning_bounds.classwise import cmi_resampling
from lightning_bounds.classwise.cmi_results import CmiSummary
from tests.helpers.harness import FIXTURES
from tests.helpers.levels import assert_rarely
from tests.oracles import cmi as oracle
from tests.oracles.cmi import made_up


def three(values):
    return torch.stack([values.delta_cmi_bound, values.e_cmi_bound, values.f_cmi_bound]).numpy()


def four(values):
    return np.stack([values.gap.numpy(), *three(values)])


def looped_variance(statistic, predictions, labels, masks, largest_weight):
    """The jackknife's, plus that of two mistakes."""
    runs = len(masks)
    others = [[run for run in range(runs) if run != left] for left in range(runs)]
    values = np.stack([statistic(predictions[rest], labels, masks[rest]) for rest in others])
    steps = np.array([1 / runs, *[math.sqrt(2 * math.log(2) / runs)] * 3])
    floor = 2 * np.multiply.outer(steps, largest_weight) ** 2
    return (runs - 1) / runs * ((values - values.mean(0)) ** 2).sum(0) + floor


def assert_interval(bounds, margin, **options):
    bars, low = bounds.error_bars(permutations=1, **options), four(bounds) - margin
    low[1:] = low[1:].clip(0)
    np.testing.assert_allclose([four(bars.low), four(bars.high)], [low, four(bounds) + margin], atol=1e-6)


@pytest.mark.parametrize("kind", ["class", "specificity", "group", "known", "subtask"])
def test_the_interval_is_that_of_leaving_out_each_run(kind, monkeypatch):
    monkeypatch.setattr(cmi_resampling, "_BLOCK_ENTRIES", 40)
    runs, groups = made_up(runs=7, pairs=24), torch.randint(-1, 2, (24, 2))
    bounds_of = {
        "class": class_cmi_bounds,
        "specificity": lambda *runs: class_cmi_bounds(*runs, metric="specificity"),
        "group": lambda *runs: group_cmi_bounds(*runs, groups),
        "known": lambda *runs: class_cmi_bounds(*runs, class_probabilities=[0.2, 0.3, 0.4, 0.1]),
        "subtask": lambda *runs: class_cmi_bounds(*runs).subtask([0, 1, 3]),
    }[kind]
    bounds = bounds_of(*runs)
    weight = 1 / bounds.size.numpy()
    if kind == "subtask":
        weight = ([0, 0.25, 0.75] / class_cmi_bounds(*runs).size.numpy()).max()
    variance = looped_variance(lambda *rest: four(bounds_of(*rest)), *runs, weight)
    assert_interval(bounds, stats.t.ppf(0.9, 6) * np.sqrt(variance), confidence=0.8)


def test_the_mean_over_supersamples_gets_welchs_interval():
    """They have different numbers of runs, and the first lacks a class."""
    each = [made_up(runs=5, pairs=20, classes=2), made_up(runs=8, pairs=20)]
    bounds = [class_cmi_bounds(*runs, num_classes=4) for runs in each]
    with np.errstate(all="ignore"):
        first, second = (
            looped_variance(lambda *rest: four(class_cmi_bounds(*rest, num_classes=4)), *runs, 1 / own.size.numpy())
            for runs, own in zip(each, bounds, strict=True)
        )
    first, second = np.nan_to_num(first) * [0.25, 0.25, 0, 0], second * [0.25, 0.25, 1, 1]
    freedom = (first + second) ** 2 / (first**2 / 4 + second**2 / 7)
    summary = CmiSummary.of(bounds)
    assert_interval(summary.mean, stats.t.ppf(0.975, freedom) * np.sqrt(first + second))
    assert np.isnan(three(summary.mean.error_bars().p_value)).all(0).tolist() == [False, False, False, True]
    with pytest.raises(ValueError, match="Use the `mean`"):
        summary.spread.error_bars()


@pytest.mark.parametrize("metric", ["error", "specificity"])
def test_the_p_value_is_that_of_all_permutations(metric, monkeypatch):
    monkeypatch.setattr(cmi_resampling, "_SHUFFLES", 1000)
    predictions = torch.tensor([[[0, 1], [1, 1]], [[1, 0], [0, 0]], [[0, 2], [1, 0]], [[0, 0], [1, 1]]])
    labels, masks = torch.tensor([[0, 0], [1, 0]]), torch.tensor([[0, 0], [1, 1], [0, 1], [1, 0]])
    members, losses = labels == 0, predictions != labels
    if metric == "specificity":
        members, losses = labels != 0, predictions == 0
    orders = [sorted(set(itertools.permutations(bits))) for bits in masks.T.tolist()]
    real, *permuted = (
        oracle.one_group(predictions, losses, members, torch.tensor(bits).T)[1:4]
        for bits in (masks.T.tolist(), *itertools.product(*orders))
    )
    found = class_cmi_bounds(predictions, labels, masks, metric=metric).error_bars(permutations=5000).p_value
    assert three(found)[:, 0] == pytest.approx((np.stack(permuted) >= real - 1e-6).mean(0), abs=0.05)


def test_memorising_is_told_from_being_hard_with_eight_runs():
    labels, masks = torch.arange(3).repeat_interleave(100)[:, None].expand(-1, 2), torch.randint(2, (8, 300))
    is_unseen = masks[..., None] != torch.arange(2)
    rates = torch.where(labels == 0, 0.25 + 0.5 * is_unseen, 0.5 * (labels == 1))
    bounds = class_cmi_bounds(torch.where(torch.rand(8, 300, 2) < rates, 3, labels), labels, masks)
    memorised, hard, perfect = bounds.error_bars().p_value.delta_cmi_bound.tolist()
    assert bounds.delta_cmi_bound[1] > 0.4
    assert (memorised, perfect) == (0.001, 1)
    assert hard > 0.005
    assert bounds.overall().error_bars().p_value.delta_cmi_bound < 0.05


def test_results_keep_their_own_runs_and_leave_the_generators_alone():
    predictions, _, masks = runs = made_up()
    bounds, state = class_cmi_bounds(*runs), torch.get_rng_state()
    expected = three(bounds.error_bars().p_value)
    predictions.zero_(), masks.zero_()
    assert (three(pickle.loads(pickle.dumps(bounds)).error_bars().p_value) == expected).all()
    assert (three(bounds.error_bars(seed=1).p_value) != expected).any()
    assert torch.equal(torch.get_rng_state(), state)
    assert "parts" not in dataclasses.asdict(bounds)
    for options in ({"confidence": 95}, {"permutations": 0}):
        with pytest.raises(ValueError, match=next(iter(options))):
            bounds.error_bars(**options)


def test_records_of_the_first_format_get_error_bars_as_far_as_two_runs_allow():
    bars = gather_supersamples(FIXTURES / "supersample_v1").overall_bounds().mean.error_bars()
    assert np.isnan(four(bars.high)).tolist() == [False, True, True, True]
    assert (three(bars.p_value) > 0).all()


def simulated(generator, learner, runs, pairs, repeats):
    """Independent repetitions of one experiment, as the groups of one supersample. A third of the pairs are mixed."""
    masks = generator.integers(2, size=(runs, repeats, pairs))
    is_unseen, hardness = masks[..., None] != np.arange(2), np.linspace(0.02, 0.98, 2 * pairs).reshape(2, -1).T
    luck = generator.uniform(0.3, 1, (runs, repeats, 1, 1))  # Some runs train better than others.
    rates = {
        "guesses": 0.5,
        "uneven runs": hardness * luck,
        # What it does on a pair depends on the other pairs' bits, and so says nothing of its own.
        "reads other bits": hardness * (masks.sum(2, keepdims=True) - masks > (pairs - 1) / 2)[..., None],
        "memorises": hardness * np.where(is_unseen, 0.7, 0.2),
        "memorises unevenly": hardness * np.where(is_unseen, luck, 0.1),
        "rarely errs": np.where(is_unseen, 0.003, 0),
    }[learner]
    predictions = (generator.random(is_unseen.shape) < rates) * generator.integers(1, 3, is_unseen.shape)
    groups = np.arange(repeats)[:, None, None] + np.zeros((pairs, 2), int)
    groups[:, ::3, 1] = -1
    groups = groups.reshape(-1, 2)
    return group_cmi_bounds(predictions.reshape(runs, -1, 2), 0 * groups, masks.reshape(runs, -1), groups)


def sizes(*quick):
    """Runs and pairs."""
    every = [(3, 30), (4, 30), (8, 5), (8, 30), (8, 200), (20, 30), (40, 30)]
    return [pytest.param(*size, marks=[pytest.mark.slow] * (size not in quick)) for size in every]


@pytest.mark.parametrize(("runs", "pairs"), sizes((8, 30)))
@pytest.mark.parametrize("learner", ["guesses", "uneven runs", "reads other bits"])
def test_the_level_of_the_p_value(learner, runs, pairs):
    bounds = simulated(np.random.default_rng(0), learner, runs, pairs, 1000)
    p_values = three(bounds.error_bars(permutations=99).p_value)
    rates = [assert_rarely(row <= 0.05, 0.05) for row in p_values]
    print(f"\nfalse alarms, {learner}, {runs} runs, {pairs} pairs: {np.array(rates)}")
    assert p_values.mean() < 0.6 or runs == 3, "Only the many ties among three runs may make the test cautious."


@pytest.mark.parametrize(("runs", "pairs"), sizes((8, 30)))
@pytest.mark.parametrize("learner", ["guesses", "uneven runs", "memorises", "memorises unevenly", "rarely errs"])
def test_the_level_of_the_interval(learner, runs, pairs):
    bounds = simulated(np.random.default_rng(0), learner, runs, pairs, 1000)
    bars, estimates = bounds.error_bars(permutations=1), four(bounds)
    truth = estimates.mean(1, keepdims=True)
    misses = (truth < four(bars.low)) | (truth > four(bars.high))
    widths = (four(bars.high) - estimates).mean(1) / (1.96 * estimates.std(1))
    print(f"\ncoverage, {learner}, {runs} runs, {pairs} pairs: {1 - misses.mean(1)}, widths {widths.round(1)}")
    for row in misses:
        assert_rarely(row, 0.05)
