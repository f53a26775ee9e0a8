"""Every interval and test of the class gaps keeps its stated level.

The slow tests run the full grids. With `-m slow -s` they print the figures of docs/class-gaps.md.
"""

import itertools
import math

import numpy as np
import pytest
import torch
from scipy import stats
from torch.nn import functional

from lightning_bounds import OutcomeCounts, class_gaps
from lightning_bounds.classwise.counts import ClassTotals
from lightning_bounds.classwise.intervals import loss_gap, newcombe
from lightning_bounds.classwise.likelihood_ratio import deviance, rates_exceed
from lightning_bounds.classwise.outliers import outlier_signs
from lightning_bounds.robustness.gaps import robust_gaps
from tests.helpers import levels
from tests.helpers.levels import assert_rarely, class_sizes, covers, drawn_counts, error_totals, loss_totals

QUICK_AND_FULL = pytest.mark.parametrize("is_full", [False, pytest.param(True, marks=pytest.mark.slow)])
UNEQUAL = ["long tail", "label shift", "two large"]
LAYOUTS = [(1, 1), (5, 50), (50, 5), (30, 30), (500, 500), (5000, 10), (5000, 5000), *UNEQUAL]


@pytest.fixture
def generator():
    return np.random.default_rng(0)


def grid(is_full, *axes, quick_stride):
    """All combinations, or every so many of them."""
    return list(itertools.product(*axes))[:: 1 if is_full else quick_stride]


def report(what, shares):
    print(f"\n{what}: {min(shares):.1%} to {max(shares):.1%}, mean {np.mean(shares):.1%}, in {len(shares)} settings")


def named(train_rates, validation_rates, train_sizes=500, validation_sizes=500):
    """The outliers where the counts are the expected ones."""
    sides = ((train_sizes, train_rates), (validation_sizes, validation_rates))
    gaps = class_gaps(*(error_totals(sizes, np.multiply(sizes, rates).round()) for sizes, rates in sides))
    return {index: sign for index, sign in enumerate(gaps.outliers.tolist()) if sign}


def test_the_deviance_equals_a_search_over_all_rates(generator):
    for _ in range(30):
        trials = generator.choice([1.0, 7.0, 60.0, 2000.0], (2, 1))
        counts = generator.binomial(trials.astype(int), generator.choice([0.02, 0.5, 0.98], (2, 1))).astype(float)
        total = generator.uniform(0.3, 1) * (counts / trials).sum()
        first = np.linspace(max(0, total - 1), min(1, total), 5001)
        best = stats.binom.logpmf(counts, trials, np.stack([first, (total - first).clip(0, 1)])).sum(0).max()
        expected = 2 * (stats.binom.logpmf(counts, trials, counts / trials).sum() - best)
        assert deviance(counts, trials, total).item() == pytest.approx(expected, rel=2e-3, abs=2e-3)
        assert deviance(counts, trials, (counts / trials).sum() + 0.01).item() == 0


@pytest.mark.parametrize("level", [0.025, 0.025 / 1000])
@pytest.mark.parametrize("sizes", [(1, 40), (5, 50), (50, 5), (30, 30), (200, 10)])
def test_one_comparison_keeps_its_level_far_in_the_tail(sizes, level):
    counts = np.stack(np.meshgrid(*(np.arange(size + 1.0) for size in sizes), indexing="ij")).reshape(2, -1)
    trials = np.broadcast_to(np.array(sizes, float)[:, None], counts.shape)
    for total in (0.02, 0.1, 0.5, 0.9, 1.0, 1.1, 1.5):
        rejected = counts[:, rates_exceed(counts, trials, total, level)]
        for rate in np.linspace(max(0, total - 1), min(1, total), 15):
            chances = stats.binom.pmf(rejected[0], sizes[0], rate) * stats.binom.pmf(
                rejected[1], sizes[1], min(1, total - rate)
            )
            assert chances.sum() <= 1.25 * level, (total, rate)


@QUICK_AND_FULL
def test_equal_gaps_give_an_outlier_in_at_most_5_percent(generator, is_full):
    alarms = []
    train_rates_and_gaps = [((0, 0), 0.02), ((0, 0), 0.3), ((0.05, 0.05), 0.08), ((0.5, 0.5), 0), ((0, 0.4), 0.1)]
    for classes, layout, (rates, gap) in grid(
        is_full, (2, 3, 5, 10, 100, 1000), LAYOUTS, train_rates_and_gaps, quick_stride=13
    ):
        runs = np.clip(100_000 // classes, 200, 4000) // (1 if is_full else 4)
        rates = generator.uniform(*rates, classes)
        counts = drawn_counts(generator, class_sizes(layout, classes), [rates, rates + gap], runs)
        alarms.append(assert_rarely(outlier_signs(*counts, 0.95).any(-1), 0.05, (classes, layout, gap)))
    report("False alarms", alarms)


def test_a_thousand_classes_with_the_default_probe_give_no_false_outliers(generator):
    def draw():
        return (error_totals(size, generator.binomial(size, rate, 1000)) for size, rate in ((5, 0.05), (50, 0.13)))

    assert_rarely(np.array([bool(class_gaps(*draw()).outliers.any()) for _ in range(40)]), 0.05)


@QUICK_AND_FULL
def test_odd_classes_do_not_make_healthy_ones_outliers(generator, is_full):
    blamed, minorities = [], [(3, 1), (4, 1), (7, 2), (10, 1), (10, 2), (100, 5)]
    for (classes, odd), layout, distance, split, are_last in grid(
        is_full, minorities, [(30, 30), (5000, 5000), *UNEQUAL], (1.5, 2.5, 4, 30), (0, 1), (0, 1), quick_stride=23
    ):
        sizes, is_odd = class_sizes(layout, classes), (np.arange(classes) < odd)[:: -1 if are_last else 1]
        rates = np.array([[0.1], [0.12]]).repeat(classes, 1)
        rates[split] += is_odd * np.minimum(distance * np.sqrt(0.12 * (1 / sizes).sum(0)), 0.85)
        signs = outlier_signs(*drawn_counts(generator, sizes, rates, min(1000, 30_000 // classes)), 0.95)
        blamed.append(assert_rarely(signs[:, ~is_odd].any(-1), 0.05, (classes, odd, layout, distance, split)))
    report("Healthy classes named beside odd ones", blamed)


@pytest.mark.slow
def test_many_mildly_odd_classes_get_healthy_ones_named_more_often(generator):
    """The odd ones pull the typical gap towards them, and none is far enough off to be left out of it."""
    blamed = []
    for classes, layout, distance in itertools.product((20, 100), [(500, 500), "long tail"], (1.5, 2.5, 4)):
        sizes, is_odd = class_sizes(layout, classes), np.arange(classes) < 0.45 * classes
        rates = np.array([[0.1], [0.12]]).repeat(classes, 1)
        rates[1] += is_odd * np.minimum(distance * np.sqrt(0.12 * (1 / sizes).sum(0)), 0.85)
        signs = outlier_signs(*drawn_counts(generator, sizes, rates, 1000), 0.95)
        blamed.append(assert_rarely(signs[:, ~is_odd].any(-1), 0.18, (classes, layout, distance)))
    report("Healthy classes named beside many odd ones", blamed)


@QUICK_AND_FULL
def test_labels_whose_errors_are_correlated_keep_the_level(generator, is_full):
    alarms = []
    for labels, size, rate, relation in grid(
        is_full, (2, 3, 20), (10, 100, 2000), (0.02, 0.2, 0.45), ("together", "apart", "independent"), quick_stride=5
    ):
        errors = []
        for wrong in (rate, rate + 0.05):
            # Label 0 errs on examples of its own, or on the same ones as most others, or every label by itself.
            first, others, _ = generator.multinomial(size, [wrong, wrong, 1 - 2 * wrong], 2000).T
            alone = generator.binomial(size, wrong, (2000, labels))
            is_first = np.arange(labels) == 0
            if relation == "apart":
                alone = np.where(is_first, first[:, None], others[:, None])
            errors.append(np.where(is_first, alone, others[:, None]) if relation == "together" else alone)
        errors = np.array(errors, float)
        signs = outlier_signs(np.full_like(errors, size), errors, 0.95, share_examples=True)
        alarms.append(assert_rarely(signs.any(-1), 0.05, (labels, size, rate, relation)))
    report("False alarms with several labels", alarms)


@pytest.mark.parametrize("classes", [2, 3, 4, 10, 1000])
@pytest.mark.parametrize(("train", "validation", "sign"), [(0.37, 0.07, -1), (0.0, 0.95, 1)])
@pytest.mark.parametrize("odd_size", [100, 500, 50_000])
def test_only_the_odd_class_is_named(classes, train, validation, sign, odd_size):
    healthy, sizes = [0.02] * (classes - 1), [odd_size] + [500] * (classes - 1)
    assert named([train, *healthy], [validation, *healthy], sizes, sizes) == {0: sign}


def test_a_glaring_class_does_not_hide_milder_ones():
    assert named([0.02] * 9 + [0.4], [0.95, 0.9, 0.15] + [0.04] * 7) == {0: 1, 1: 1, 2: 1, 9: -1}


def test_of_two_equal_camps_the_one_nearer_to_no_gap_is_typical():
    assert named([0.02] * 4, [0.03, 0.4, 0.03, 0.4]) == {1: 1, 3: 1}


def test_nobody_is_named_where_only_a_tiny_class_could_say_which_is_typical():
    assert named([0.1, 0.1, 0.2], [0.1, 0.25, 0.2], [5000, 5000, 5], [5000, 5000, 5]) == {}


def test_classes_without_a_gap_take_no_part():
    assert named([0.0] * 5, [0, 0, 0, 0.5, 0.9], [500, 500, 500, 500, 0]) == {3: 1}
    assert named([0.0] * 2, [0.5, 0.0], [500, 0]) == {}


@pytest.mark.parametrize(
    ("classes", "size", "excess"), [(2, 500, 0.09), (3, 500, 0.1), (10, 30, 0.45), (10, 500, 0.09), (1000, 500, 0.11)]
)
def test_an_odd_class_is_found_four_times_in_five(generator, classes, size, excess):
    rates = np.array([[0.05], [0.13]]).repeat(classes, 1)
    rates[1, 0] += excess
    counts = drawn_counts(generator, class_sizes((size, size), classes), rates, min(2000, 100_000 // classes))
    print(f"\nMissed among {classes}: {assert_rarely(outlier_signs(*counts, 0.95)[:, 0] != 1, 0.2):.0%}")


@QUICK_AND_FULL
def test_the_error_interval_covers_at_every_size(is_full):
    """Counts are discrete, so the coverage of all but exact intervals swings around their level."""
    rates, coverages = np.r_[0, np.geomspace(5e-4, 0.04, 12), np.linspace(0.05, 0.5, 10), 0.7, 0.9, 0.97, 0.995], []
    for sizes in grid(is_full, (1, 2, 3, 6, 10, 12, 20, 50, 200), (1, 4, 7, 10, 14, 24, 45, 500), quick_stride=7):
        coverage = levels.exact_error_coverage(*sizes, rates)
        assert coverage.min() > (0.9 if sizes == (1, 1) else 0.92), sizes
        assert coverage.mean() > 0.95, sizes
        coverages += coverage.flatten().tolist()
    report("Coverage of error gaps", coverages)
    print(f"Below 93%: {np.mean(np.array(coverages) < 0.93):.1%} of the settings")


@pytest.mark.parametrize("size", [1, 10, 12])
def test_the_error_interval_covers_90_percent_at_its_worst_sizes(size):
    assert levels.exact_error_coverage(size, size, np.linspace(0, 1, 201)).min() > 0.9


def test_one_error_beside_a_far_larger_split_gets_the_exact_margin():
    gap = newcombe(error_totals(5000, 0), error_totals(50, 1), 0.95)
    assert gap.low.item() == pytest.approx(stats.binomtest(1, 50).proportion_ci().low)


@pytest.mark.parametrize(("train", "validation"), [((1, 6), (2, 7)), ((40, 200), (3, 9)), ((0, 20), (19, 20))])
def test_small_classes_and_wide_gaps_get_exact_limits(train, validation):
    seen, unseen = (stats.binomtest(*side) for side in (train, validation))
    margin = math.hypot(unseen.proportion_ci().high - unseen.statistic, seen.statistic - seen.proportion_ci().low)
    sides = error_totals(*train[::-1]), error_totals(*validation[::-1])
    expected = unseen.statistic - seen.statistic + margin
    assert newcombe(*sides, 0.95).high.item() == pytest.approx(expected)
    assert newcombe(*sides[::-1], 0.95).low.item() == pytest.approx(-expected)


def class_rates(generator, kind, classes):
    """Error rates that are equal, or lie in the first or the last class alone, or vary."""
    place = np.arange(classes)
    rates = {"rare": np.full(classes, 0.005), "first": 0.2 * (place == 0), "last": 0.4 * (place == classes - 1)}
    return rates.get(kind, generator.uniform(0, 0.5, classes))


@QUICK_AND_FULL
def test_weighted_classes_are_covered(generator, is_full):
    """The overall robust gap weights the training side alone. A sub-task weights both."""
    overall, subtask = [], []
    for classes, probe, held_out, imbalance, kind in grid(
        is_full, (2, 10, 50), (5, 50, 500), (100, 5000), (1, 10, 1000), ("rare", "first", "last", "all"), quick_stride=7
    ):
        shares = np.geomspace(imbalance, 1, classes) / np.geomspace(imbalance, 1, classes).sum()
        rates = class_rates(generator, kind, classes) * np.array([[1], [1.5]])
        truth, runs = shares @ (rates[1] - rates[0]), 1000
        sizes = np.stack([np.full((runs, classes), probe), generator.multinomial(held_out, shares, runs)])
        errors = generator.binomial(sizes, rates[:, None])
        counts = torch.from_numpy(np.stack([sizes, errors, errors], 1)).double()
        gap = robust_gaps(*counts, train_class_sizes=torch.from_numpy(1e6 * shares)).adversarial.gap
        overall.append(1 - assert_rarely(~covers(gap, truth), 0.05, (classes, probe, held_out, imbalance, kind)))
        counts = drawn_counts(generator, class_sizes((probe, held_out // classes), classes), rates, runs)
        gap = newcombe(
            *(error_totals(*side).pooled(torch.from_numpy(shares)) for side in zip(*counts, strict=True)), 0.95
        )
        subtask.append(1 - assert_rarely(~covers(gap, truth), 0.05, (classes, probe, held_out, imbalance, kind)))
    report("Coverage of overall robust gaps", overall)
    report("Coverage of sub-task gaps", subtask)


@QUICK_AND_FULL
def test_a_subtask_allows_for_errors_that_its_smallest_classes_did_not_show(generator, is_full):
    """A handful of errors decides here, so the coverage swings as that of a small class does."""
    coverages = []
    for classes, small, size, small_rate, rate in grid(
        is_full, (3, 10, 100), (1, 2), (5, 30), (0.02, 0.1, 0.3), (0, 0.01, 0.1), quick_stride=5
    ):
        is_small = np.arange(classes) < small
        sizes = np.stack([np.full(classes, 500), np.where(is_small, size, 1000)])
        rates = np.stack([np.zeros(classes), np.where(is_small, small_rate, rate)])
        sides = zip(*drawn_counts(generator, sizes, rates, 1000), strict=True)
        gap = newcombe(*(error_totals(*side).pooled(torch.ones(classes)) for side in sides), 0.95)
        setting = classes, small, size, small_rate, rate
        coverages.append(1 - assert_rarely(~covers(gap, rates[1].mean()), 0.1, setting))
    assert np.mean(coverages) > 0.95
    report("Coverage of sub-task gaps with very small classes", coverages)


def counted(generator, labels, margins, group_shares):
    """Scores on which each class is mistaken for the next, where its normal margin is negative."""
    classes, margin = len(margins), torch.from_numpy(generator.normal(margins[labels], 3))[:, None]
    own, rival = (functional.one_hot(torch.from_numpy(side), classes) for side in (labels, (labels + 1) % classes))
    counts = OutcomeCounts()
    groups = generator.random(len(labels)) < group_shares[labels]
    counts.update(own * margin - 100 * (1 - own - rival), torch.from_numpy(labels), groups=groups.tolist())
    return counts


@QUICK_AND_FULL
def test_specificity_and_groups_on_a_stratified_sample_are_covered(generator, is_full):
    coverages = {"specificity gaps": [], "groups' error gaps": [], "groups' loss gaps": []}
    for imbalance, probe, margins in grid(is_full, (30, 3, 1), (100, 600), ((4, 9, 9), (9, 4, 1)), quick_stride=12):
        shares, margins = np.array([imbalance, 1, 1]) / (imbalance + 2), np.array([margins, np.subtract(margins, 1)])
        group_shares = np.array([0.1, 0.5, 0.9])
        errors = np.diff(stats.norm.cdf(-margins / 3), axis=0)[0]
        losses = np.diff([[levels.softplus_losses(generator, m, 3).mean() for m in side] for side in margins], axis=0)[
            0
        ]
        mixes = shares * np.stack([1 - group_shares, group_shares])
        truths = np.roll(shares * errors, 1) / (1 - shares), *(mixes @ gap / mixes.sum(1) for gap in (errors, losses))
        runs = []
        for _ in range(300 if is_full else 80):
            labels = np.arange(3 * probe) % 3, generator.choice(3, 1000, p=shares)
            sides = (counted(generator, *side, group_shares) for side in zip(labels, margins, strict=True))
            gaps = class_gaps(*sides, train_class_sizes=torch.from_numpy(1e6 * shares))
            runs.append(list(map(covers, (gaps.specificity, gaps.groups.error, gaps.groups.loss), truths)))
        for (what, found), covered in zip(coverages.items(), zip(*runs, strict=True), strict=True):
            found += [1 - assert_rarely(~each, 0.05, (what, imbalance, probe)) for each in np.array(covered).T]
    for what, found in coverages.items():
        report(f"Coverage of {what}", found)


def test_a_group_allows_for_members_that_the_sample_of_a_large_class_missed(generator):
    sizes, group_shares, margins = np.array([30_000, 1000, 1000]), np.array([0.01, 0.5, 0.5]), np.array([0, 9, 9])
    members = sizes * group_shares
    truth = -members @ stats.norm.cdf(-margins / 3) / members.sum()
    faultless, missed = counted(generator, np.arange(3000) % 3, np.full(3, 50), group_shares), []
    for _ in range(100):
        train = counted(generator, np.arange(300) % 3, margins, group_shares)
        missed.append(
            ~covers(class_gaps(train, faultless, train_class_sizes=torch.tensor(sizes)).groups.error, truth)[1]
        )
    assert_rarely(np.array(missed), 0.05)


@QUICK_AND_FULL
def test_several_labels_of_one_example_are_covered(generator, is_full):
    """All labels of an example are right or wrong together, which is the worst case for pooling them."""
    coverages = []
    for size, margin in grid(is_full, (200, 30), (2, 5), quick_stride=4):
        error = stats.norm.cdf((1 - margin) / 3) - stats.norm.cdf(-margin / 3)
        loss = np.subtract(*(levels.softplus_losses(generator, mean, 3).mean() for mean in (margin - 1, margin)))
        runs = []
        for _ in range(300 if is_full else 80):
            sides = OutcomeCounts(multilabel=True), OutcomeCounts(multilabel=True)
            for counts, mean in zip(sides, (margin, margin - 1), strict=True):
                signs = torch.randn(size, 6).sign()
                counts.update(signs * (mean + 3 * torch.randn(size, 1)), signs > 0, groups=[0] * size)
            gaps = class_gaps(*sides, subtask_weights=[3, 1, 1, 1, 1, 0])
            estimates = gaps.recall, gaps.specificity, gaps.subtask.error, gaps.groups.error, gaps.groups.loss
            runs.append([covers(*pair).flat[0] for pair in zip(estimates, [error] * 4 + [loss], strict=True)])
        coverages += [1 - assert_rarely(~each, 0.05, (size, margin)) for each in np.array(runs).T]
    report("Coverage with several labels", coverages)


def sampled_loss_gaps(generator, populations, sizes, runs):
    """The gaps of classes with these pairs of populations, and the true gaps."""
    sides = (
        loss_totals(np.stack([generator.choice(pair[split], (runs, size)) for pair in populations], 1))
        for split, size in enumerate(sizes)
    )
    return loss_gap(*sides, 0.95), [validation.mean() - train.mean() for train, validation in populations]


def loss_settings(generator, kind):
    """Lists of classes, each a pair of populations. A class by itself is the hardest case: it sees no other's tail."""
    if kind == "digits":
        return levels.digit_losses()
    if kind == "normal margins":
        return [
            [[levels.softplus_losses(generator, mean, factor * spread) for factor in (2 / 3, 1)]]
            for mean, spread in itertools.product((-5, 0, 2, 5, 10, 20), (0.3, 2, 4.5, 10))
        ]
    bulks = [levels.softplus_losses(generator, mean, 2) for mean in (3, 10)]
    return [
        [[bulk, levels.with_confident_mistakes(generator, bulk, share, loss)]] * classes
        for bulk, share, (loss, classes) in itertools.product(bulks, (0.001, 0.005, 0.02), ((8, 1), (15, 1), (30, 10)))
    ]


@QUICK_AND_FULL
@pytest.mark.parametrize("kind", ["normal margins", "confident mistakes", "digits"])
def test_the_loss_interval_covers_skewed_losses(generator, kind, is_full):
    coverages, sizes = [], [(10, 10), (30, 30), (50, 100), (500, 50), (300, 300), (1000, 1000)]
    for populations, size in grid(is_full, loss_settings(generator, kind), sizes, quick_stride=7):
        runs = (2000 if is_full else 400) // min(len(populations), 4)
        covered = covers(*sampled_loss_gaps(generator, populations, size, runs))
        coverages += [1 - assert_rarely(~each, 0.05, (kind, size)) for each in covered.T]
    report(f"Coverage of loss gaps, {kind}", coverages)


@pytest.mark.parametrize(("size", "limit"), [(300, 1.6), (3000, 1.12)])
def test_the_loss_interval_nears_welchs_as_the_sample_grows(generator, size, limit):
    train, validation = (
        levels.softplus_losses(generator, 5, spread)[: 50 * size].reshape(50, -1) for spread in (3, 4.5)
    )
    welch = stats.ttest_ind(validation, train, axis=1, equal_var=False).confidence_interval()
    gap = class_gaps(loss_totals(train), loss_totals(validation)).loss
    assert 1 < np.median((gap.high - gap.low).numpy() / (welch.high - welch.low)) < limit


def test_the_loss_limits_are_near_a_bayesian_bootstrap_with_one_more_example(generator):
    losses = levels.softplus_losses(generator, 3, 3)[:200]
    weights = generator.dirichlet(np.ones(201), 20_000)
    expected = np.quantile(weights @ np.r_[losses, 0], 0.025), np.quantile(weights @ np.r_[losses, 12], 0.975)
    no_loss = ClassTotals(*torch.tensor([[1e12], [0], [0], [0]], dtype=torch.float64))
    gap = loss_gap(no_loss, loss_totals(losses[None]), 0.95)
    assert (gap.low.item(), gap.high.item()) == pytest.approx(expected, rel=0.05)


def test_only_too_few_examples_or_an_infinite_loss_leave_a_class_without_a_loss_interval():
    examples = torch.tensor([9.0, 10, 50, 50, 50, 0], dtype=torch.float64)
    each = torch.tensor([1.0, 1, 0, 700, math.inf, 0], dtype=torch.float64)
    totals = ClassTotals(examples, 0 * examples, examples * each, examples * each**2)
    gap = class_gaps(error_totals(100, [0] * 6), totals).loss
    assert gap.value.isfinite().tolist() == [True, True, True, True, False, False]
    assert covers(gap, each).tolist() == gap.low.isfinite().tolist() == [False, True, True, True, False, False]
