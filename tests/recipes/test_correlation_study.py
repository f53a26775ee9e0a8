import math

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

import correlation_study as study
from benchmark_robustness import benchmark_robustness
from common import study_tables


def test_quick_mode(run, tmp_path):
    rows = run(study.correlation_study, "runs", "--quick", "true")
    assert len({(row["depth"], row["beta"], row["penalty"], row["seed"]) for row in rows}) == len(rows) == 16
    for row in rows:
        assert 0 < float(row["natural risk"]) < float(row["robust risk"]) <= 1
    size = {
        penalty: sum(abs(float(row["alignment"])) for row in rows if row["penalty"] == penalty)
        for penalty in ("0.0", "10.0")
    }
    assert size["10.0"] < 0.8 * size["0.0"]
    for name in ("pairs.png", "gaps.png", "pairs.csv", "settings.csv", "rank_correlations.csv", "intervention.csv"):
        assert (tmp_path / "out" / name).stat().st_size > 100
    with pytest.raises(SystemExit, match="--depths of 2 or more"):
        run(study.correlation_study, "runs", "--depths", [1])


def test_trades_finds_a_corner_at_which_a_linear_model_diverges():
    layer, x, labels = nn.Linear(5, 2), torch.rand(1, 5), torch.tensor([0])
    towards = 0.3 * layer.weight.diff(dim=0).sign()
    here = torch.distributions.Categorical(logits=layer(x))
    corners = [torch.distributions.Categorical(logits=layer((x + side * towards).clamp(0, 1))) for side in (1, -1)]
    losses = [(6 * torch.distributions.kl_divergence(here, there) - here.log_prob(labels)).item() for there in corners]
    loss = study.trades_loss(layer, x, labels, 6, 0.3, 5).item()
    assert min(abs(loss - expected) for expected in losses) < 1e-5
    assert layer.weight.grad is None


def made_up_runs():
    """Depth raises both alignment and the gaps, while at equal depth alignment lowers them."""
    runs = []
    for depth in (2, 4, 8):
        for beta in (0, 1, 6):
            for seed, noise in enumerate(torch.rand(3, 4).tolist()):
                values = dict(zip(("pearson", "within layer", "natural risk", "robust risk"), noise, strict=True))
                values |= {"alignment": depth + noise[0], **dict.fromkeys(study_tables.GAPS, depth - noise[0])}
                runs.append({"depth": depth, "beta": beta, "penalty": 0, "seed": seed, **values})
    return runs


def test_rank_correlations():
    runs = made_up_runs()
    rows = study_tables.rank_correlations([*runs, {**runs[0], "penalty": 1, "alignment": 99}])
    table = {(row["held equal"], row["statistic"]): row for row in rows if row["gap"] == "robust gap"}
    for name in study_tables.STATISTICS:
        expected = stats.spearmanr([run[name] for run in runs], [run["robust gap"] for run in runs])
        assert table["nothing", name]["spearman"] == pytest.approx(expected.statistic)
    assert table["nothing", "within layer"]["low"] < 0 < table["nothing", "within layer"]["high"]
    # Seeds that only repeat each other must not narrow an interval.
    for row, repeated in zip(rows, study_tables.rank_correlations(3 * runs), strict=True):
        assert repeated == pytest.approx(row, nan_ok=True)
    assert table["nothing", "alignment"]["spearman"] > 0.5
    perfect = table["depth", "alignment"]
    assert perfect["spearman"] == pytest.approx(-1)
    assert math.isnan(perfect["low"])
    assert math.isnan(perfect["high"])


def simulated_studies(correlation, share_of_setting, count):
    """Independent studies of 3 depths, 4 strengths and 3 seeds, each in its own pair of columns."""
    random = np.random.default_rng(0)

    def correlated(*shape):
        first, other = random.standard_normal((2, *shape, count))
        return np.concatenate([first, correlation * first + math.sqrt(1 - correlation**2) * other], axis=-1)

    values = math.sqrt(share_of_setting) * correlated(3, 4, 1) + math.sqrt(1 - share_of_setting) * correlated(3, 4, 3)
    names = [f"{side}{study}" for side in "xy" for study in range(count)]
    runs = [
        {"depth": depth, "beta": beta, **dict(zip(names, values[depth, beta, seed].tolist(), strict=True))}
        for depth, beta, seed in np.ndindex(3, 4, 3)
    ]
    return runs, list(zip(names[:count], names[count:], strict=True))


def test_an_interval_is_the_jackknifes_on_fishers_z():
    runs, pairs = simulated_studies(0.7, 0.5, 1)

    def z(rows):
        return math.atanh(stats.spearmanr([row["x0"] for row in rows], [row["y0"] for row in rows]).statistic)

    pseudo_values = [12 * z(runs) - 11 * z(runs[:start] + runs[start + 3 :]) for start in range(0, 36, 3)]
    expected = np.tanh(stats.t.interval(0.95, 11, loc=z(runs), scale=stats.sem(pseudo_values)))
    assert np.concatenate(study_tables.spearman_intervals(runs, (), pairs)[1:]) == pytest.approx(expected)


@pytest.mark.parametrize("held_equal", study_tables.HELD_EQUAL.values(), ids=study_tables.HELD_EQUAL)
@pytest.mark.parametrize("correlation", [0, 0.5, 0.9, 0.98])
@pytest.mark.parametrize("share_of_setting", [0, 0.9])
def test_intervals_hold_their_estimate_and_keep_their_level(held_equal, correlation, share_of_setting):
    runs, pairs = simulated_studies(correlation, share_of_setting, 500)
    estimates, low, high = study_tables.spearman_intervals(runs, held_equal, pairs)
    is_given = ~np.isnan(low)
    # Three seeds often agree perfectly, and then no interval is given.
    assert is_given.mean() > (0.5 if "beta" in held_equal else 0.95)
    assert ((low < estimates) & (estimates < high))[is_given].all()
    coverage = ((low <= estimates.mean()) & (estimates.mean() <= high))[is_given].mean()
    assert coverage > 0.95 - 3 * math.sqrt(0.95 * 0.05 / is_given.sum())


def test_one_setting_gives_no_interval():
    rows = study_tables.rank_correlations(made_up_runs()[:3])
    assert all(math.isnan(row["low"]) and math.isnan(row["high"]) for row in rows)


def test_the_intervention_is_a_paired_comparison():
    runs = made_up_runs()
    plain = [run for run in runs if run["beta"] == 6]
    penalised = [{**run, "penalty": 1, "robust gap": run["robust gap"] + torch.rand(()).item()} for run in plain]
    (row,) = (row for row in study_tables.intervention(penalised + runs) if row["quantity"] == "robust gap")
    expected = stats.ttest_rel(*([run["robust gap"] for run in side] for side in (penalised, plain)))
    assert (row["low"], row["high"]) == pytest.approx(tuple(expected.confidence_interval()))


def test_the_benchmark_runs(run):
    (row,) = run(benchmark_robustness, "costs", "--quick", "true")
    assert all(float(row[name]) > 0 for name in ("cross-layer penalty", "within-layer penalty", "one measurement"))
