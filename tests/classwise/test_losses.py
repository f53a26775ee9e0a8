"""The interval of a gap in an unbounded loss."""

import math

import numpy as np
import pytest

from lightning_bounds.classwise.losses import GroupedLosses, LossTotals, gap_interval

# How to draw losses, and their mean.
LAWS = {
    "squared normal": (lambda g, n: g.normal(size=n) ** 2, 1.0),
    "squared t with 3 degrees": (lambda g, n: g.standard_t(3, n) ** 2, 3.0),
    "log-normal": (lambda g, n: g.lognormal(0, 2, n), math.exp(2)),
    "negative": (lambda g, n: g.normal(size=n) ** 2 / 2 - 2, -1.5),
}


@pytest.mark.parametrize("size", [30, 1000])
@pytest.mark.parametrize("law", LAWS)
def test_the_intervals_that_are_given_hold_their_level(law, size):
    (draw, mean), generator = LAWS[law], np.random.default_rng(0)
    samples = ((0.1 * draw(generator, 500), draw(generator, size)) for _ in range(400))
    given = [ends for pair in samples if (ends := gap_interval(*map(LossTotals.of, pair)))]
    assert len(given) > 120
    assert np.mean([low <= 0.9 * mean <= high for low, high in given]) >= 0.95


def test_a_small_sample_of_a_tail_that_barely_has_a_mean_is_covered_less_often():
    generator = np.random.default_rng(0)
    samples = ((0.1 * generator.normal(size=500) ** 2, 1 + generator.pareto(1.1, 30)) for _ in range(1000))
    given = [ends for pair in samples if (ends := gap_interval(*map(LossTotals.of, pair)))]
    print(f"\n{(coverage := np.mean([low <= 11 - 0.1 <= high for low, high in given])):.0%} of {len(given)}")
    assert coverage >= 0.85


def test_a_clear_gap_is_told_from_none():
    generator = np.random.default_rng(0)
    low, high = gap_interval(*(LossTotals.of(scale * generator.normal(size=500) ** 2) for scale in (0.06, 0.78)))
    assert 0.5 < low < 0.72 < high < 1.3


def test_there_is_no_interval_without_a_mean_or_with_few_examples():
    generator = np.random.default_rng(0)
    light = LossTotals.of(generator.random(100))
    assert gap_interval(light, LossTotals.of(generator.random(29))) is None
    assert not any(gap_interval(light, LossTotals.of(generator.standard_cauchy(2000) ** 2)) for _ in range(50))


def test_totals_of_parts_add_up_to_those_of_the_whole():
    losses, parts = np.random.default_rng(0).lognormal(size=500), [GroupedLosses(), GroupedLosses()]
    for part, rows in zip(parts, (slice(123), slice(123, None)), strict=True):
        part.add(losses[rows], [index % 2 for index in range(500)][rows])
    odd = (parts[0] + parts[1]).by_group[1]
    assert (odd.examples, odd.mean, odd.squared_deviations) == pytest.approx(
        (250, losses[1::2].mean(), 250 * losses[1::2].var())
    )
    assert list(odd.largest) == sorted(losses[1::2])[-101:]
