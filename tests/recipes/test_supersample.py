import math

import pytest
import torch

from benchmark_cmi import benchmark_cmi
from class_bounds import class_bounds, with_label_noise
from class_noise import class_noise, summary_rows


def test_class_bounds(run, tmp_path):
    rows = run(class_bounds, "class_bounds", "--quick", "true", "--label_noise", "[0.1]")
    assert len(rows) == 2 * 10
    bounds = torch.tensor([[float(row[name]) for name in ("delta-CMI", "e-CMI", "f-CMI")] for row in rows])
    assert (bounds.diff() >= 0).all()
    assert (bounds.mean(0).diff() > 0.1).all()
    assert len(list((tmp_path / "out").glob("*.png"))) == 2
    assert all(float(row["delta-CMI low"]) <= float(row["delta-CMI"]) < float(row["delta-CMI high"]) for row in rows)
    assert all(0 < float(row["f-CMI p-value"]) <= 1 for row in rows)
    assert (tmp_path / "out" / "overall.csv").read_text().count("delta-CMI") == 2
    assert "Spearman permuted" in (tmp_path / "out" / "correlations.csv").read_text()
    with pytest.raises(SystemExit, match="seed is 0 against 1"):
        run(class_bounds, "class_bounds", "--quick", "true", "--label_noise", "[0.1]", "--seed", 1)


def test_label_noise_moves_its_share():
    labels = torch.randint(3, (20_000,))
    assert float((with_label_noise(labels, 0.2, 3, 0) != labels).double().mean()) == pytest.approx(0.2, abs=0.01)


def test_class_noise(run, tmp_path):
    rows = run(class_noise, "runs", "--quick", "true")
    none, worst, control = rows[:3]
    assert [row["noise on"] for row in rows] == ["none", "worst class", "all classes"] * 2
    assert len({row["overall gap"] for row in (none, worst, control)}) == 3
    assert 0.05 < (float(control["applied"]) / float(worst["applied"])) ** 2 < 0.15
    assert (tmp_path / "out" / "class_noise.png").exists()


def test_differences_are_paired_by_seed():
    measures = ("class gap", "class test error", "overall gap", "overall test error")
    settings = {("none", 0.0): (10, 50), ("worst class", 0.1): (9, 47), ("all classes", 0.1): (9, 47)}
    rows = [
        {"noise on": target, "std": std, **dict.fromkeys(measures, value)}
        for (target, std), values in settings.items()
        for value in values
    ]
    row = summary_rows(rows)[0]
    assert (row["minus none"], row["minus all"]) == (-2, 0)
    assert row["minus none, 95% margin"] == pytest.approx(math.tan(0.475 * math.pi))


def test_benchmark(run):
    rows = run(benchmark_cmi, "cmi", "--quick", "true")
    assert [row["pairs"] for row in rows] == ["100", "400", "1600"]
    assert float(rows[0]["extra MB"]) < float(rows[2]["extra MB"])
