"""The exact tail against the binomial sum, and that the shares of delta never add up to more than there is."""

import itertools
import math

import numpy as np
import pytest
import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

from lightning_bounds.guarantee.account import Account, log_share_of_cuts
from lightning_bounds.guarantee.bounds import error_bounds
from lightning_bounds.guarantee.schedulers import CutCounter, plateau_schedulers, saved_tallies
from lightning_bounds.pac_bayes.bound import ErrorCounts, binomial_upper
from tests.oracles import pac_bayes as oracle


@pytest.mark.parametrize("delta", [0.4, 0.05, 1e-9, 1e-60, 1e-170])
def test_the_tail_is_that_of_the_binomial_sum_and_never_below(delta):
    for errors, examples in [(0, 1), (0, 50), (1, 2), (7, 30), (29, 30), (30, 30), (41, 900), (0, 10**6)]:
        expected = oracle.binomial_upper(errors, examples, delta)
        assert expected - 1e-14 <= binomial_upper(errors, examples, math.log(delta)) <= expected + 2e-8


def test_a_delta_that_underflows_still_gives_a_bound_and_no_examples_give_1():
    bounds = [float(binomial_upper(410, 5000, log_delta)) for log_delta in (-399, -401, -800, -1e9)]
    assert bounds == sorted(bounds)
    assert bounds[2] < bounds[3] == 1
    assert binomial_upper([0, 0], [0, 9], -3)[0] == 1


def test_410_errors_in_5000_over_50_epochs_and_10_classes():
    counts = ErrorCounts(torch.full((10,), 41), torch.full((10,), 500), torch.zeros(10, dtype=torch.long))
    log_delta = math.log(0.05) + Account(planned=50).validated().log_share
    bounds = error_bounds(counts, log_delta, has_radius=False, robust=None)
    assert bounds.overall == pytest.approx(oracle.binomial_upper(410, 5000, 0.05 * 0.9 / 50 / 2))
    assert bounds.overall <= 0.097


def test_all_sequences_of_cuts_share_at_most_1():
    for steps in range(9):
        total = sum(math.exp(log_share_of_cuts(steps, sum(cuts))) for cuts in itertools.product((0, 1), repeat=steps))
        assert total == pytest.approx(1 - 1 / (steps + 2))


def leg(start, validations):
    """The accounts of a leg's validations, and of the weights between them."""
    scored = list(itertools.accumulate(range(validations), lambda account, _: account.validated(), initial=start))
    return scored[1:], [account.later(steps) for account in scored for steps in range(12)]


@pytest.mark.parametrize("planned", [6, None])
def test_each_leg_stays_within_its_part_from_whichever_point_it_was_resumed(planned):
    def total(accounts):
        return sum(math.exp(account.log_share) for account in accounts)

    scored, between = leg(Account(planned), 6)
    assert 0.75 < total(scored) <= 0.9 + 1e-12
    assert 0.75e-5 < total(between) <= 1e-5
    resumed = [leg(point.resumed(planned), 6) for point in between]
    for side in (0, 1):
        assert 0.6e-5 < sum(total(accounts[side]) for accounts in resumed) <= 1e-5


def test_a_leg_stays_within_its_part_from_whichever_earlier_leg_it_went_on():
    def total(accounts):
        return sum(math.exp(account.log_inherited) for account in accounts)

    legs = [[Account(1)]]
    for latest in range(4):
        points = [point for starts in legs for start in starts for point in leg(start, 1)[1] if point.steps_later < 4]
        legs.append([point.resumed(1, latest) for point in points])
        assert {account.resumes for account in legs[-1]} == {latest + 1}
        assert 0.4 < total(legs[-1]) <= 1


def test_more_validations_than_planned_draw_on_the_reserve():
    assert math.exp(Account(planned=1).validated().validated().log_share) == pytest.approx(1e-5 / 4 / 2)


def test_a_resume_cannot_make_unknown_cuts_cheaper():
    guessed = Account(validations=9, steps_later=None, cuts=((8, 4),), is_reconstructed=True).resumed(None)
    assert guessed.cuts == ()
    assert guessed.log_inherited == pytest.approx(log_share_of_cuts(8, 4) - math.log(10 * 11 * 2))


@pytest.mark.parametrize("options", [{"patience": 0}, {"patience": 2, "cooldown": 1}, {"patience": 1, "min_lr": 0.2}])
@pytest.mark.parametrize("mode", ["min", "max"])
def test_cuts_are_counted_as_the_rate_shows_them_and_a_saved_state_allows_for_them(options, mode):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0)
    scheduler = ReduceLROnPlateau(optimizer, mode, 0.5, **options)
    counter, rates = CutCounter(scheduler, (0, 0)), {1.0}
    for step, metric in enumerate([math.nan, *np.random.default_rng(0).normal(size=40)], start=1):
        scheduler.step(metric)
        rates.add(optimizer.param_groups[0]["lr"])
        assert counter.update()
        assert counter.tally == (step, len(rates) - 1)
        [saved] = saved_tallies([scheduler.state_dict()])
        assert log_share_of_cuts(*saved) <= log_share_of_cuts(*counter.tally) + 1e-9
    assert len(rates) > 3


def test_wrapped_schedulers_are_found_and_unknown_ones_in_a_checkpoint_are_not_counted():
    class WarmUp:
        def __init__(self, after):
            self.after = after

        def state_dict(self):
            return vars(self)

    scheduler = ReduceLROnPlateau(torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0))
    assert plateau_schedulers([WarmUp(scheduler), scheduler, "other"]) == [scheduler]
    assert saved_tallies([WarmUp(scheduler).state_dict()]) == [(0, 0)]
    assert saved_tallies([{"best": 0.3, "last_epoch": 4}]) is None
