"""Which differences between runs' held-out results are beyond the noise of the held-out examples.

Runs on the same examples are compared example by example: by McNemar's exact test for errors, and by a paired t-test
for a regression's losses. Errors on different examples get Fisher's exact test. Half of the level goes to the overall
comparisons and half to those of the classes, each by Holm's method. So the chance of any false verdict is at most
`LEVEL`, however many runs and classes there are, and many classes do not drown the overall comparison.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np
import scipy

from lightning_bounds.dashboard.report.data import HeldOutLosses
from lightning_bounds.diagnosis.examples import Floats, Mask
from lightning_bounds.diagnosis.significance import fisher

LEVEL = 0.05
MIN_PAIRED_LOSSES = 30
MCNEMAR, FISHER, PAIRED_T = "McNemar's exact test", "Fisher's exact test", "the paired t-test"


@dataclass(frozen=True)
class HeldOut:
    """What a run offers for a comparison.

    `counts` are each class's errors and independent examples, by name. `class_names` are those names by label.
    """

    outcomes: HeldOutLosses | None
    counts: Mapping[str, tuple[int, int]]
    class_names: Sequence[str] = ()


@dataclass(frozen=True)
class Difference:
    """One comparison of two runs, given by their places. `subject` is a class, or None for all examples."""

    runs: tuple[int, int]
    subject: str | None
    means: tuple[float, float]
    examples: tuple[int, int]
    test: str
    p_value: float
    is_beyond_noise: bool = False


def holm(p_values: Floats, level: float) -> Mask:
    """Which hypotheses are rejected, such that the chance of any false rejection is at most `level`.

    >>> holm(np.array([0.04, 0.01, 0.02, 0.5]), 0.06).tolist()
    [False, True, True, False]
    """
    order, rejected = p_values.argsort(), np.zeros(len(p_values), dtype=bool)
    rejected[order] = np.logical_and.accumulate(p_values[order] <= level / np.arange(len(p_values), 0, -1))
    return rejected


def _paired_errors(runs: tuple[int, int], first: HeldOut, wrong: Floats, other_wrong: Floats) -> Iterator[Difference]:
    assert first.outcomes is not None
    labels = np.array(first.outcomes.labels)
    weights = np.ones(len(labels)), wrong, other_wrong, wrong > other_wrong, wrong < other_wrong
    counts = np.stack([np.bincount(labels, weight) for weight in weights])
    examples, errors, other_errors, worse, better = np.column_stack([counts.sum(1), counts])
    p_values = (2 * scipy.stats.binom.cdf(np.minimum(worse, better), worse + better, 0.5)).clip(max=1)
    for place in np.flatnonzero(examples).tolist():
        size, name = int(examples[place]), first.class_names[place - 1] if place else None
        means = errors[place] / size, other_errors[place] / size
        yield Difference(runs, name, means, (size, size), MCNEMAR, float(p_values[place]))


def _paired_losses(runs: tuple[int, int], losses: Floats, other_losses: Floats) -> Iterator[Difference]:
    if (size := len(losses)) < MIN_PAIRED_LOSSES:
        return
    changes = losses - other_losses
    with np.errstate(divide="ignore", invalid="ignore"):
        t = np.abs(changes.mean()) / changes.std(ddof=1) * np.sqrt(size)
    p_value = float(np.nan_to_num(2 * scipy.stats.t.sf(t, size - 1), nan=1.0))
    yield Difference(runs, None, (float(losses.mean()), float(other_losses.mean())), (size, size), PAIRED_T, p_value)


def _unpaired_errors(runs: tuple[int, int], first: HeldOut, second: HeldOut) -> Iterator[Difference]:
    counts: dict[str | None, tuple[int, ...]] = {
        name: (*own, *second.counts[name]) for name, own in first.counts.items() if name in second.counts
    }
    # With several labels an example, the classes' errors are not independent, and cannot be pooled.
    if all(run.counts and run.outcomes and run.outcomes.labels for run in (first, second)):
        counts[None] = tuple(sum(side) for run in (first, second) for side in zip(*run.counts.values(), strict=True))
    errors, examples, other_errors, other_examples = np.array(list(counts.values())).reshape(-1, 4).T
    tails = (
        fisher(errors, examples, other_errors, other_examples),
        fisher(other_errors, other_examples, errors, examples),
    )
    for (name, own), p_value in zip(counts.items(), (2 * np.minimum(*tails)).clip(max=1).tolist(), strict=True):
        yield Difference(runs, name, (own[0] / own[1], own[2] / own[3]), (own[1], own[3]), FISHER, p_value)


def _compared(runs: tuple[int, int], first: HeldOut, second: HeldOut) -> Iterator[Difference]:
    if first.outcomes is None or second.outcomes is None or first.outcomes.digest != second.outcomes.digest:
        return _unpaired_errors(runs, first, second)
    losses = np.array(first.outcomes.losses), np.array(second.outcomes.losses)
    return _paired_errors(runs, first, *losses) if first.outcomes.labels else _paired_losses(runs, *losses)


def differences(runs: Sequence[HeldOut]) -> list[Difference]:
    """Every comparison that can be made between two of the runs, the overall ones first. All tests are two-sided."""
    found = [each for i, j in combinations(range(len(runs)), 2) for each in _compared((i, j), runs[i], runs[j])]
    judged: list[Difference] = []
    for is_overall in (True, False):
        family = [each for each in found if (each.subject is None) == is_overall]
        verdicts = holm(np.array([each.p_value for each in family]), LEVEL / 2).tolist()
        judged += (replace(each, is_beyond_noise=verdict) for each, verdict in zip(family, verdicts, strict=True))
    return judged
