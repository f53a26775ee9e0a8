"""The formulas against their oracles, and their coverage where the true error is known."""

import itertools
import math

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

from lightning_bounds.pac_bayes import draws as drawing
from lightning_bounds.pac_bayes.bound import ErrorCounts, error_upper
from lightning_bounds.pac_bayes.certificate import certify
from lightning_bounds.pac_bayes.confidence import MAX_RESUMES, DeltaBudget
from lightning_bounds.pac_bayes.draws import Draws, Grid
from lightning_bounds.pac_bayes.margin import margin_bound, sampled_margin_terms
from lightning_bounds.pac_bayes.prior import Prior
from lightning_bounds.pac_bayes.search import MAX_TRIALS, search
from tests.oracles import pac_bayes as oracle


def linear_prior(weight):
    return Prior({"w": weight}, ("w",), {}, ())


def test_the_bound_is_the_oracles_rounded_up():
    for share, examples, ratio in itertools.product((0, 0.1, 0.9, 1), (10, 1000, 10**7), (-50, -3, 0, 40, 1e9)):
        arguments = share * examples, examples, ratio, 0.01
        expected = oracle.error_upper(*arguments)
        assert expected - 1e-14 <= error_upper(*arguments) <= expected + 2e-6


def test_no_examples_and_a_ratio_of_nan_give_one():
    assert error_upper(0, 0, 0.0, 0.05) == error_upper(0, 100, math.nan, 0.05) == 1


@pytest.mark.parametrize("examples", [1, 2, 7, 50])
def test_exact_coverage_for_a_fixed_network(examples):
    errors, truths = np.arange(examples + 1), np.linspace(0.001, 0.999, 500)[:, None]
    failing = stats.binom.pmf(errors, examples, truths) * (error_upper(errors, examples, 0.0, 0.3) < truths)
    assert 0 < failing.sum(1).max() <= 0.3


def test_repeats_are_covered_whichever_of_them_are_independent():
    is_wrong = torch.tensor([True] * 3 + [False] * 17 + [True] * 2 + [False] * 30)
    counts = ErrorCounts.of(is_wrong, torch.zeros(52, dtype=torch.long), 1, is_repeat=torch.arange(52) >= 20)
    assert (counts.errors.item(), counts.total) == (5, 22)
    for wrong, right in itertools.product(range(3), range(31)):
        assert counts.overall_upper(2.0, 0.05) >= oracle.error_upper(3 + wrong, 20 + wrong + right, 2.0, 0.05)


def test_all_shares_of_all_legs_add_up_to_at_most_one():
    def spent(account):
        return math.fsum((account := account.next()).share for _ in range(20_000))

    assert 0.999 < spent(DeltaBudget()) + MAX_RESUMES * spent(DeltaBudget(0, 7).resumed()) <= 1


def test_the_log_ratio_is_that_of_the_two_densities():
    prior, trained = ({"w": torch.randn(5, 4).double(), "b": torch.randn(()).double()} for _ in range(2))
    draws = Draws(Prior(prior, ("w", "b"), {}, ()), trained, np.random.default_rng(0))
    for point in ((1.0, 0.5), (0.1, 0.01)):
        assert draws.log_ratio(*point) == pytest.approx(oracle.log_ratio(draws.weights(*point), prior, trained, *point))


def test_the_noise_is_standard_normal_times_the_scale():
    draws = Draws(linear_prior(torch.ones(5000)), {"w": torch.full((5000,), 3.0)}, np.random.default_rng(0))
    assert stats.kstest(draws.weights(0.25, 0.1)["w"], "norm", args=(1.5, 0.1)).pvalue > 0.01


def test_rounding_to_the_models_dtype_does_not_lower_the_ratio():
    prior, trained = torch.ones(1000, dtype=torch.bfloat16), torch.full((1000,), 1.5, dtype=torch.bfloat16)
    narrow, wide = (
        Draws(linear_prior(prior.to(dtype)), {"w": trained.to(dtype)}, np.random.default_rng(0))
        for dtype in (torch.bfloat16, torch.float64)
    )
    point = 0.002, 1e-4
    rounded = narrow.weights(*point)
    assert torch.equal(rounded["w"], wide.weights(*point)["w"].bfloat16())
    assert oracle.log_ratio(rounded, {"w": prior}, {"w": trained}, *point) < 0  # What would be claimed from these.
    assert narrow.log_ratio(*point) == wide.log_ratio(*point) > 40_000


def test_the_noise_does_not_repeat_under_a_seed_and_leaves_the_generators_alone(seeded_noise):
    from lightning import seed_everything

    found = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("os.environ", {})
        for _ in range(2):
            seed_everything(0, verbose=False)
            found.append((seeded_noise().standard_normal(), np.random.rand(), torch.rand(1).item()))
    assert found[0][0] != found[1][0]
    assert found[0][1:] == found[1][1:]


def test_the_search_stays_on_the_grid_and_ends_near_its_best_point():
    grid, draws = Grid(), Draws(linear_prior(torch.zeros(200)), {"w": torch.ones(200) / 4}, np.random.default_rng(0))
    tried = []

    def error(weights):
        tried.append(weights)
        return float(stats.norm.cdf(-1.5 * weights["w"].mean() / (0.02 + weights["w"].std())))

    def bound(point):
        return error_upper(2000 * error(draws.weights(*point)), 2000, draws.log_ratio(*point), 1e-4)

    found = search(draws, grid, error, 2000, 1e-4)
    assert len(tried) <= MAX_TRIALS
    assert found in (points := list(itertools.product(grid.fractions, grid.scales)))
    assert bound(found) <= min(map(bound, points)) + 0.01 < 0.5


class Gaussians:
    """x = y * signal + noise, on which a linear classifier's true error is known for both classes."""

    def __init__(self, examples, features, signal):
        self.signal = torch.ones(features).double() * signal / math.sqrt(features)
        self.labels = torch.randint(2, (examples,))
        self.signs = 2.0 * self.labels - 1
        self.inputs = self.signs[:, None] * self.signal + torch.randn(examples, features).double()

    def fitted(self):
        return {"w": (self.signs[:, None] * self.inputs).mean(0)}

    def counts(self, weights):
        return ErrorCounts.of((self.inputs @ weights["w"] > 0) != self.labels.bool(), self.labels, 2)

    def true_error(self, weights):
        return stats.norm.cdf(-float(self.signal @ weights["w"] / weights["w"].norm()))

    def certify(self, prior, delta, grid):
        def estimate(weights):
            return int(self.counts(weights).errors.sum()) / len(self.labels)

        options = {"estimate_error": estimate, "prior_counts": self.counts(prior.weights)}
        return certify(prior, self.fitted(), self.counts, delta=delta, grid=grid, **options)


def failure_rate(trials, shape, *, prior_saw_examples=False):
    """How often a bound of the prior, and one of the draw, is false at delta = 0.5; and the draw's mean bound."""
    failures, bounds = np.zeros(2), []
    for _ in range(trials):
        task = Gaussians(*shape)
        prior = linear_prior(task.fitted()["w"] if prior_saw_examples else 0.01 * torch.randn(shape[1]).double())
        found = task.certify(prior, 0.5, Grid((0.1, 0.3), (0.5, 1.0)))
        failures += [float(min(c.error_upper, *c.class_error_upper)) < task.true_error(c.weights) for c in found]
        bounds.append(found[1].error_upper)
    return *(failures / trials), np.mean(bounds)


@pytest.mark.parametrize("trials", [30, pytest.param(500, marks=pytest.mark.slow)])
def test_coverage_by_simulation(trials, monkeypatch):
    easy, memorised = (400, 5, 1.0), (60, 600, 0.3)
    for shape in (memorised, easy):
        of_prior, of_draw, bound = failure_rate(trials, shape)
        # The exact tail has no slack: it uses up the prior's half of delta.
        assert of_prior <= stats.binom.isf(0.001, trials, 0.25) / trials
        assert of_draw <= 0.05
    assert bound < 0.35
    # The simulation can tell: these two mistakes give false certificates.
    assert failure_rate(10, memorised, prior_saw_examples=True)[0] == 1
    monkeypatch.setattr(Draws, "log_ratio", lambda *_: 0.0)
    assert failure_rate(10, memorised)[1] == 1


def test_delta_is_divided_over_the_prior_the_whole_grid_and_the_classes():
    task, grid = Gaussians(300, 4, 1.0), Grid()
    prior = linear_prior(torch.randn(4).double() / 10)
    for found, share in zip(task.certify(prior, 0.05, grid), (0.05 / 2, 0.05 / 2 / 288), strict=True):
        counts, ratio = task.counts(found.weights), 0.0
        if found.scale:
            ratio = oracle.log_ratio(found.weights, prior.weights, task.fitted(), found.fraction, found.scale)
        assert found.log_ratio == pytest.approx(ratio, abs=1e-4)
        assert found.error_upper == pytest.approx(
            oracle.certified_upper(int(counts.errors.sum()), 300, found, share / 2)
        )
        by_class = zip(counts.errors.tolist(), counts.examples.tolist(), strict=True)
        expected = [oracle.certified_upper(*pair, found, share / 4) for pair in by_class]
        assert found.class_error_upper.tolist() == pytest.approx(expected)


def test_the_grid_does_not_follow_the_data_or_the_weights(monkeypatch):
    tried, weights = set(), Draws.weights
    monkeypatch.setattr(Draws, "weights", lambda self, *point: (tried.add(point), weights(self, *point))[1])
    for signal in (0.01, 1.0, 100.0):
        Gaussians(50, 3, signal).certify(linear_prior(torch.randn(3).double()), 0.05, Grid())
    assert tried <= set(itertools.product(Grid().fractions, Grid().scales))


def test_the_margin_bound_where_the_noises_effect_is_known(monkeypatch):
    class Constant:
        def standard_normal(self, count):
            return np.ones(count)

    monkeypatch.setattr(drawing.np.random, "default_rng", lambda seed: Constant())
    inputs = torch.tensor([-1.0, 1.0, 2.0, 4.0, 8.0]).double()

    def classify(weights):
        return nn.functional.pad((weights["w"] * inputs)[:, None], (0, 1)), torch.zeros(5, dtype=torch.long)

    terms = sampled_margin_terms(linear_prior(torch.zeros(1)), {"w": torch.ones(1).double()}, classify)
    found = margin_bound(terms.margin_error, terms.kl, 10**6, 0.05)
    # Gamma is the median margin, 2. Noise of 1/16 moves the largest logit by gamma / 4, and has a KL of 128.
    spread = 4 * math.sqrt((128 + math.log(6e6 / 0.05)) / (10**6 - 1))
    assert found in (pytest.approx(2 / 5 + spread), pytest.approx(3 / 5 + spread))  # One margin equals gamma.
