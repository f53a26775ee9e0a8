import pytest

import benchmark_correlation
import pac_bayes
from lightning_bounds import Certificate


def test_the_certificate_recipe(run, tmp_path):
    split, initial = run(pac_bayes.pac_bayes, "certificate", "--quick", "true")
    assert (split["examples"], initial["examples"]) == ("180", "899")
    assert float(split["test error"]) < float(split["certificate"]) <= float(split["prior's own"]) < 0.4
    assert Certificate.load(tmp_path / "out/part-of-the-data.pt").error_upper == float(split["certificate"])
    assert (tmp_path / "out/certificate.png").stat().st_size > 5000


@pytest.mark.parametrize(("share", "message"), [(0.9999999, "leaves one part empty"), (1, "below 1")])
def test_a_share_that_leaves_nothing_to_certify(run, share, message):
    with pytest.raises(SystemExit, match=message):
        run(pac_bayes.pac_bayes, "certificate", "--quick", "true", "--prior_share", share)


def test_the_correlation_benchmark(run, tmp_path):
    rows = run(benchmark_correlation.benchmark, "memory", "--quick", "true")
    assert [(row["widths"], float(row["extra (MB)"]) > 0) for row in rows] == [("8-64-64-4", True), ("8-16-200", True)]
    assert "squeezenet1_1" in (tmp_path / "out/speed.csv").read_text("utf-8")
