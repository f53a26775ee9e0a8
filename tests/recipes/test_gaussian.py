import pytest

import benchmark_kernel
import deep_tanh
import gp_convergence
import gp_inference


def test_every_ensemble_but_the_control_converges(run, tmp_path):
    *rows, dense_floor, convolutional_floor = run(gp_convergence.converge, "convergence", "--quick", "true")
    assert max(float(floor["kernel error"]) for floor in (dense_floor, convolutional_floor)) < 0.2
    assert len(rows) == 2 * 6 * 2
    for narrow, wide in zip(rows[::2], rows[1::2], strict=True):
        has_converged = float(wide["kernel error"]) < min(1, float(narrow["kernel error"]))
        assert has_converged == ("control" not in wide["ensemble"])
    assert (tmp_path / "out" / "convergence.png").exists()


def test_deep_tanh_starts_on_both_sides_of_the_critical_point(run, tmp_path):
    rows = run(deep_tanh.deep_tanh, "deep_tanh", "--quick", "true")
    assert [round(float(row["chi"]), 6) for row in rows[1::3]] == [1, 1]
    for ordered, chaotic in zip(rows[::3], rows[2::3], strict=True):
        assert float(ordered["chi"]) < 1 < float(chaotic["chi"])
        assert float(ordered["measured chi"]) < float(chaotic["measured chi"])
    assert (tmp_path / "out" / "deep_tanh.png").exists()


def test_inference_improves_with_data(run, tmp_path):
    few, many = run(gp_inference.infer, "inference", "--quick", "true")
    for method in gp_inference.METHODS:
        assert 60 < float(few[method]) < float(many[method])
    assert (tmp_path / "out" / "inference.png").exists()


def test_the_benchmark_compares_equal_kernels(run):
    rows = run(benchmark_kernel.benchmark, "kernel", "--quick", "true")
    assert max(float(row["relative difference"]) for row in rows) < 1e-5


@pytest.mark.parametrize(
    ("recipe", "arguments", "message"),
    [(gp_inference.infer, ["--sizes", "[5000]"], "up to 899"), (deep_tanh.deep_tanh, ["--density", "2"], "density")],
)
def test_bad_options_end_with_a_message(run, recipe, arguments, message):
    with pytest.raises(SystemExit, match=message):
        run(recipe, "none", "--dataset", "digits", *arguments)
