import pytest

import error_bound


@pytest.mark.parametrize("runs", [20, pytest.param(400, marks=pytest.mark.slow)])
def test_the_monitors_bounds_hold_where_uncorrected_ones_fail(run, runs):
    rows = {row.pop("runs with"): row for row in run(error_bound.error_bound, "false_bounds", "--runs", runs)}
    for row in rows.values():
        assert float(row["the monitor"]) <= (0.05 if runs > 100 else 0.15)
        assert float(row["one look"]) > 0.6
    assert all(float(rows[name]["counting only epochs"]) > 0.1 for name in ("feedback", "resumes"))
