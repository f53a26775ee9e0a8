"""The correlation study's tables, from one row per run."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import stats

Row = dict[str, Any]

STATISTICS = ("alignment", "pearson", "within layer")
GAPS = ("natural gap", "robust gap")
HELD_EQUAL = {"nothing": (), "depth": ("depth",), "depth and beta": ("depth", "beta")}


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


def _spearman(runs: Sequence[Row], held_equal: Sequence[str]) -> NDArray[np.float64]:
    """Statistics by gaps, with ranks taken among the runs that agree in `held_equal`."""
    tables = [
        [[run[n] for n in (*STATISTICS, *GAPS)] for run in group] for group in grouped(runs, *held_equal).values()
    ]
    ranks = np.concatenate([(stats.rankdata(table, axis=0) - 0.5) / len(table) - 0.5 for table in tables])
    with np.errstate(invalid="ignore"):
        ranks /= np.linalg.norm(ranks, axis=0)
    return np.asarray(ranks[:, : len(STATISTICS)].T @ ranks[:, len(STATISTICS) :])


def rank_correlations(runs: Sequence[Row], resamples: int) -> list[Row]:
    """Spearman's correlation over the runs without penalty, with a 95% percentile bootstrap interval.

    The seeds of one setting resemble each other, so whole settings are resampled, not runs.
    """
    plain = [run for run in runs if not run["penalty"]]
    settings = list(grouped(plain, "depth", "beta").values())
    draws = np.random.default_rng(0).integers(len(settings), size=(resamples, len(settings)))
    rows = []
    for label, held_equal in HELD_EQUAL.items():
        resampled = np.stack([_spearman([run for i in draw for run in settings[i]], held_equal) for draw in draws])
        for (first, second), value in np.ndenumerate(_spearman(plain, held_equal)):
            values = resampled[:, first, second]
            has_interval = len(settings) > 1 and not math.isnan(value)
            low, high = np.nanquantile(values, [0.025, 0.975]) if has_interval else (math.nan, math.nan)
            names = {"held equal": label, "statistic": STATISTICS[first], "gap": GAPS[second]}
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
