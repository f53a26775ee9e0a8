import csv
import pickle
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torchvision
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import benchmark_certify
import benchmark_fixed_cost
import benchmark_import
import benchmark_overhead
import benchmark_paths
import certify
import prune
import supported
import train
from common import data

ROOT = Path(__file__).parents[2]


def test_quickstart_names_its_planted_faults_and_its_report_and_fills_tensorboard(tmp_path):
    command = [sys.executable, ROOT / "recipes/quickstart.py", "--epochs", "10"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert (tmp_path / "runs/quickstart/class_gap_bars.png").exists()
    assert re.search(r"lipschitz/log10_upper .* bound", printed)
    for start in ("Guarantee. With 95%", "Label noise. ", "Leakage. 20 of", "Rare class. eight"):
        assert f"\n{start}" in printed
    assert "tensorboard.main --logdir runs/quickstart\n" in printed
    assert (tmp_path / printed.split()[-1]).read_text("utf-8").startswith("<!")
    assert printed.count("bounds_report.html") == 1
    events = EventAccumulator(str(tmp_path / "runs/quickstart/digits-mlp/version_0")).Reload()
    for tag in ("cross_layer/alignment", "lipschitz/log10_upper", "class_gap_error/eight"):
        assert [event.step for event in events.Scalars(tag)] == [
            event.step for event in events.Scalars("loss/validation")
        ]


@pytest.mark.parametrize("model", ["mlp", "cnn", "resnet18"])
def test_train_on_an_image_folder(run, tmp_path, model):
    for index in range(22):
        folder = tmp_path / "images" / ("café [b]", "$x$")[index % 2]
        folder.mkdir(parents=True, exist_ok=True)
        Image.new(("RGB", "L", "RGBA")[index % 3], (20 + index, 30), "grey").save(folder / f"{index}.png")
    arguments = "--dataset", "folder", "--data_dir", tmp_path / "images", "--model", model, "--epochs", 1
    (record,) = run(train.train, "history", *arguments, "--image_size", 16)
    assert float(record["lipschitz/log10_measured"]) < float(record["lipschitz/log10_upper"])
    assert {"class_gap_error/café [b]", "class_gap_error/$x$"} & record.keys()


@pytest.mark.parametrize(("name", "dataset"), [("cifar10", "CIFAR10"), ("cifar100", "CIFAR100")])
def test_cifar_is_read_from_files_in_its_own_format(name, dataset, tmp_path, monkeypatch):
    source = getattr(torchvision.datasets, dataset)
    monkeypatch.setattr(torchvision.datasets.cifar, "check_integrity", lambda *args: True)
    (folder := tmp_path / source.base_folder).mkdir()
    planes = np.repeat(np.array([0, 51, 255], np.uint8), 1024)
    for file, _ in (*source.train_list, *source.test_list):
        (folder / file).write_bytes(pickle.dumps({"data": np.tile(planes, (10, 1)), "labels": [0, 1] * 5}))
    (folder / source.meta["filename"]).write_bytes(pickle.dumps({source.meta["key"]: ["a", "b"]}))
    splits = data.load(name, tmp_path)
    assert (splits.shape, splits.class_names) == ((3, 32, 32), ["a", "b"])
    assert splits.test[0][0][:, 5, 7].tolist() == pytest.approx([0, 0.2, 1])


def test_missing_data_says_how_to_get_it(run, monkeypatch):
    def offline(self):
        raise RuntimeError("no network")

    monkeypatch.setattr(torchvision.datasets.MNIST, "download", offline)
    with pytest.raises(SystemExit, match=r"could not be downloaded.*--data_dir"):
        run(train.train, "history", "--dataset", "mnist")
    with pytest.raises(SystemExit, match="one folder of images per class"):
        run(train.train, "history", "--dataset", "folder")


@pytest.mark.slow
def test_certify(run, tmp_path):
    plain, penalised = run(
        certify.certify, "certified", "--dataset", "digits", "--strengths", [0, 0.2], "--radius", 0.02
    )
    assert float(plain["certified (%)"]) < float(penalised["certified (%)"]) <= float(penalised["under attack (%)"])
    assert plain["broken at own radius"] == penalised["broken at own radius"] == "0"
    assert (tmp_path / "out/certified.png").exists()
    *_, penalised, trained = csv.DictReader((tmp_path / "out/within_range.csv").read_text("utf-8").splitlines())
    assert float(trained["by intervals (%)"]) <= float(trained["certified (%)"]) <= float(trained["under attack (%)"])
    assert float(trained["certified (%)"]) > float(penalised["certified (%)"])


def test_the_certification_benchmark(run):
    intervals, linear, splitting, *_ = run(benchmark_certify.benchmark_certify, "certified", "--quick", "true")
    counts = [int(row["certified"]) for row in (intervals, linear, splitting)]
    assert 0 < counts[0] <= counts[1] <= counts[2] <= int(splitting["not broken"])


def test_prune(run):
    rows = run(prune.compare, "pruning", "--dataset", "digits", "--epochs", 2, "--amounts", [0.6])
    changed = {row["method"]: float(row["mask changed by rescaling (%)"]) for row in rows}
    assert (
        changed["path magnitude, rescaled"]
        == changed["l2 path magnitude, rescaled"]
        == changed["calibrated l2 path magnitude, rescaled"]
        == 0
        < changed["magnitude, rescaled"]
    )


@pytest.mark.slow
def test_the_benchmarks_run(run, tmp_path):
    arguments = "--dataset", "digits", "--networks", "[mlp]", "--epochs", 1, "--memory_epochs", 2
    budgets = "--budgets", "[0.0001]", "--budget_epochs", 3
    assert [row["model"] for row in run(benchmark_overhead.benchmark, "overhead", *arguments, *budgets)] == ["mlp"]
    with (tmp_path / "out" / "budget.csv").open() as file:
        assert [row["measurements"] for row in csv.DictReader(file)] == ["2"]
    (row,) = run(benchmark_fixed_cost.benchmark, "fixed_cost", "--networks", "[resnet18]", "--epochs", 1)
    assert float(row["measurement (ms)"]) > 0
    (row,) = run(
        benchmark_paths.benchmark, "speed", "--networks", "[squeezenet1_1]", "--depths", [2, 4], "--repeats", 1
    )
    assert float(row["norm's memory (weights)"]) > 0


def test_the_docs_list_every_rule_and_every_classifier():
    page = (ROOT / "docs/supported.md").read_text(encoding="utf-8")
    assert supported.operator_table() in page
    assert [name for name in torchvision.models.list_models(torchvision.models) if f"| {name} |" not in page] == []


@pytest.mark.slow
def test_every_torchvision_classifier_has_a_finite_sound_bound(run):
    rows = run(supported.supported, "classifiers")
    assert len(rows) >= 80
    assert all(-np.inf < float(row["log10 measured"]) <= float(row["log10 bound"]) < np.inf for row in rows)


@pytest.mark.slow
def test_the_import_benchmark_runs(run):
    (row,) = run(benchmark_import.benchmark, "import", "--repeats", 1)
    assert float(row["added, median (%)"]) > 0
