"""The correlation study's tables, from one row per run."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import product
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import stats

Row = dict[str, Any]
Array = NDArray[np.float64]

STATISTICS = ("alignment", "pearson", "within layer")
GAPS = ("natural gap", "robust gap")
HELD_EQUAL = {"nothing": (), "depth": ("depth",), "depth and beta": ("depth", "beta")}
_ROUNDING = 1e-9


def grouped(rows: Sequence[Row], *names: str) -> dict[tuple[Any, ...], list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[tuple(row[name] for name in names)].append(row)
    return dict(sorted(groups.items()))


def means(runs: Sequence[Row], columns: Sequence[str]) -> list[Row]:
    """Each setting's mean over the seeds."""
    names = ("depth", "beta", "penalty")
    return [
        {**dict(zip(names, key, strict=True)), **{name: fmean(run[name] for run in group) for name in columns}}
        for key, group in grouped(runs, *names).items()
    ]


def _spearman(runs: Sequence[Row], held_equal: Sequence[str], pairs: Sequence[tuple[str, str]]) -> Array:
    """One correlation per pair of columns, with ranks taken among the runs that agree in `held_equal`."""
    groups = grouped(runs, *held_equal).values()
    tables = [[[(run[first], run[second]) for first, second in pairs] for run in group] for group in groups]
    ranks = np.concatenate([(stats.rankdata(table, axis=0) - 0.5) / len(table) - 0.5 for table in tables])
    with np.errstate(invalid="ignore"):
        ranks /= np.linalg.norm(ranks, axis=0)
    return np.asarray(ranks.prod(axis=2).sum(axis=0))


def spearman_intervals(
    runs: Sequence[Row], held_equal: Sequence[str], pairs: Sequence[tuple[str, str]]
) -> tuple[Array, Array, Array]:
    """Spearman's correlations with 95% intervals: Student's, on Fisher's z, with the jackknife's standard error.

    The seeds of one setting resemble each other, so the jackknife leaves out whole settings. A percentile bootstrap
    does not serve for so few. A resample repeats some settings and lacks others, so at equal depth little but the
    seeds' noise may be left to rank, and nearly all resamples fall below a strong correlation.

    Args:
        runs: One row per run, with its `depth` and `beta`.
        held_equal: Runs are ranked among those that agree in these columns.
        pairs: The names of the columns to correlate.

    Returns:
        The estimates, the lower ends and the upper ends. The ends are NaN where the runs show no standard error:
        if a correlation is perfect with or without some setting, or if no setting changes it.
    """
    estimates = _spearman(runs, held_equal, pairs)
    settings = list(grouped(runs, "depth", "beta").values())
    if len(settings) < 2:
        return estimates, np.full_like(estimates, math.nan), np.full_like(estimates, math.nan)
    rests = [[run for other in settings if other is not left_out for run in other] for left_out in settings]
    correlations = np.stack([estimates, *(_spearman(rest, held_equal, pairs) for rest in rests)])
    z = np.arctanh(np.where(np.abs(correlations) < 1 - _ROUNDING, correlations, math.nan))
    freedom = len(settings) - 1
    error = np.sqrt(freedom * z[1:].var(axis=0))
    reach = stats.t.ppf(0.975, freedom) * np.where(error > _ROUNDING, error, math.nan)
    return estimates, np.tanh(z[0] - reach), np.tanh(z[0] + reach)


def rank_correlations(runs: Sequence[Row]) -> list[Row]:
    """Spearman's correlation of each statistic with each gap over the runs without penalty, with its 95% interval."""
    plain = [run for run in runs if not run["penalty"]]
    pairs = list(product(STATISTICS, GAPS))
    rows = []
    for label, held_equal in HELD_EQUAL.items():
        for (statistic, gap), value, low, high in zip(
            pairs, *spearman_intervals(plain, held_equal, pairs), strict=True
        ):
            names = {"held equal": label, "statistic": statistic, "gap": gap}
            rows.append({**names, "spearman": float(value), "low": float(low), "high": float(high)})
    return rows


def twins(runs: Sequence[Row]) -> list[tuple[Row, Row]]:
    """Each penalised run, after the run that differs from it in the penalty alone."""
    groups = grouped(runs, "depth", "beta", "seed").values()
    return [(min(g, key=lambda run: run["penalty"]), run) for g in groups for run in g if run["penalty"]]


def intervention(runs: Sequence[Row]) -> list[Row]:
    """The mean change that the penalty makes, with Student's 95% interval over the twins of all depths."""
    rows = []
    for beta in sorted({run["beta"] for run in runs if run["penalty"]}):
        pairs = [(plain, penalised) for plain, penalised in twins(runs) if plain["beta"] == beta]
        for name in ("alignment", *GAPS, "natural risk", "robust risk"):
            changes = [penalised[name] - plain[name] for plain, penalised in pairs]
            mean = fmean(changes)
            spread = float(stats.t.ppf(0.975, len(pairs) - 1) * stats.sem(changes)) if len(pairs) > 1 else math.nan
            before = {"beta": beta, "quantity": name, "without": fmean(plain[name] for plain, _ in pairs)}
            rows.append({**before, "change": mean, "low": mean - spread, "high": mean + spread, "twins": len(pairs)})
    return rows
