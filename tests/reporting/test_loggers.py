"""The real MLflow and W&B, offline; which loggers get pictures of examples; and loggers that fail."""

import csv
import io
import json
import os
import random
import subprocess
import sys
from pathlib import Path

import fsspec
import pytest
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from matplotlib.image import imread

from lightning_bounds import BoundsMonitor, ClassGapMonitor, ConfigurationError, MonitorWarning, figures
from lightning_bounds.engine import galleries
from lightning_bounds.reporting.files import HISTORY, PAGE, RunFolder
from lightning_bounds.reporting.locality import is_local_folder
from tests.helpers.harness import Classifier, MemoryLogger, fit, seed_all, training_state
from tests.helpers.resuming import KilledError, kill_in_third_epoch
from tests.helpers.trackers import (
    fit_arguments_with_pictures,
    mlflow_artifacts,
    mlflow_curves,
    mlflow_logger,
    offline,
    wandb_logger,
    wandb_rows,
)

pytestmark = pytest.mark.filterwarnings("error:MLFlow only allows")
ROOT = Path(__file__).parents[2]
PICTURE = b"data:image/png"
BOTH_WAYS = [False, pytest.param(True, marks=pytest.mark.slow)]


@pytest.fixture(autouse=True)
def one_figure_and_one_gallery(monkeypatch):
    monkeypatch.setattr(figures, "__all__", ["class_gap_bars"])
    monkeypatch.setattr(galleries, "MAX_GALLERIES", 1)


def fit_pictures(logger, **arguments):
    (module, data), monitor = fit_arguments_with_pictures(), ClassGapMonitor(summary=False, **arguments)
    return fit(module, monitor, data=data, logger=logger, max_epochs=1), monitor


def events_in(logger):
    files, folder = fsspec.url_to_fs(logger.log_dir)
    return b"".join(map(files.cat_file, files.glob(f"{folder}/events.*")))


def report_in(logger):
    """Whether its page and its history file have pictures."""
    files, folder = fsspec.url_to_fs(logger.log_dir)
    return PICTURE in files.cat_file(f"{folder}/{PAGE}"), b'"png"' in files.cat_file(f"{folder}/{HISTORY}")


def test_mlflow_gets_the_report_and_the_figures_and_findings_of_each_stage_as_artifacts(tmp_path):
    trainer, monitor = fit_pictures(logger := mlflow_logger(tmp_path), prefix="student/")
    leakage = monitor.findings[0]
    trainer.test(trainer.lightning_module, trainer.val_dataloaders, verbose=False)
    stored = mlflow_artifacts(logger)
    for stage in ("fit", "test"):
        for image in ("figures/class_gap_bars", "finding_examples/1"):
            assert imread(io.BytesIO(stored[f"lightning_bounds/{stage}/student/{image}.png"])).std() > 0.05
    assert stored[f"lightning_bounds/{PAGE}"] == monitor.save_report("page.html").read_bytes()
    assert PICTURE in stored[f"lightning_bounds/{PAGE}"]
    assert leakage.kind == "leakage"
    assert (
        f"**Leakage.** {leakage.text[:20]}"
        in stored["lightning_bounds/fit/student/findings/ClassGapMonitor.md"].decode()
    )
    assert b"Test error minus" in stored["lightning_bounds/test/student/findings/ClassGapMonitor.md"]
    assert b"Measuring `net`" in stored["lightning_bounds/fit/student/notes/ClassGapMonitor.md"]


@pytest.mark.parametrize("asks", BOTH_WAYS)
def test_a_remote_mlflow_store_gets_pictures_only_on_request(asks, tmp_path, monkeypatch):
    local = offline("mlflow.store.artifact.local_artifact_repo").LocalArtifactRepository
    registry = offline("mlflow.store.artifact.artifact_repository_registry")._artifact_repository_registry
    monkeypatch.setitem(registry._registry, "bucket", lambda *_, **__: local(str(tmp_path / "bucket")))
    fit_pictures(logger := mlflow_logger(tmp_path, artifact_location="bucket://team/runs"), upload_images=asks)
    stored = mlflow_artifacts(logger)
    assert "lightning_bounds/fit/figures/class_gap_bars.png" in stored
    assert any("finding_examples" in path for path in stored) == asks
    assert (PICTURE in stored[f"lightning_bounds/{PAGE}"]) == asks


@pytest.mark.parametrize("asks", BOTH_WAYS)
def test_wandb_gets_images_and_tables_and_pictures_only_on_request(asks, tmp_path):
    with wandb_logger(tmp_path) as logger:
        _, monitor = fit_pictures([logger, beside := TensorBoardLogger(tmp_path)], upload_images=asks)
    rows = wandb_rows(logger)
    stored = {key: value for row in rows for key, value in row.items()}
    assert imread(io.BytesIO(stored["figures/class_gap_bars"])).std() > 0.05
    table = json.loads(stored["findings/ClassGapMonitor"])
    assert [row[1:3] for row in table["data"]] == [[finding.text, finding.advice] for finding in monitor.findings]
    assert monitor.notes[0] in [text for _, text in json.loads(stored["notes/ClassGapMonitor"])["data"]]
    assert {row["trainer/global_step"] for row in rows if "trainer/global_step" in row} == {1}
    assert ("finding_examples/1" in stored) == asks
    assert b"finding_examples" in events_in(beside)
    assert report_in(beside) == (True, True)
    assert b"Leakage" in stored["bounds_report"]
    assert (stored["bounds_report"] == Path(beside.log_dir, PAGE).read_bytes()) == asks
    sent = [file.read_bytes() for file in Path(logger.experiment.dir).parent.rglob("*") if file.is_file()]
    assert any(PICTURE in content for content in sent) == asks
    assert sum(content.startswith(b"\x89PNG") for content in sent) == 1 + asks


@pytest.mark.slow
@pytest.mark.parametrize("asks", [False, True])
@pytest.mark.parametrize("way", ["sync_tensorboard", "the run's folder"])
def test_a_tensorboard_that_wandb_uploads_gets_pictures_only_on_request(way, asks, tmp_path):
    with wandb_logger(tmp_path, sync_tensorboard=way == "sync_tensorboard") as logger:
        beside = TensorBoardLogger(tmp_path if way == "sync_tensorboard" else logger.experiment.dir)
        fit_pictures([beside, logger], upload_images=asks)
    assert b"figures/class_gap_bars" in events_in(beside)
    assert (b"finding_examples" in events_in(beside)) == asks
    assert report_in(beside) == (asks or way == "sync_tensorboard",) * 2


@pytest.mark.parametrize("asks", BOTH_WAYS)
def test_a_remote_folder_gets_pictures_only_on_request(asks, tmp_path):
    fit_pictures(logger := TensorBoardLogger(f"memory://{tmp_path}"), upload_images=asks)
    assert b"figures/class_gap_bars" in events_in(logger)
    assert (b"finding_examples" in events_in(logger)) == asks
    assert report_in(logger) == (asks, asks)


def test_one_monitors_permission_does_not_cover_anothers_pictures(tmp_path):
    monitors = [ClassGapMonitor(prefix="public/", upload_images=True), ClassGapMonitor(prefix="private/")]
    (module, data), logger = fit_arguments_with_pictures(), CSVLogger(f"memory://{tmp_path}")
    fit(module, *monitors, data=data, logger=logger, max_epochs=1)
    stored = RunFolder(logger, logger.log_dir).earlier_results().monitors
    assert [bool(monitor.snapshots[-1].pictures) for monitor in stored] == [True, False]


@pytest.mark.slow
def test_an_interrupted_run_leaves_its_report_with_mlflow_and_wandb(tmp_path):
    with wandb_logger(tmp_path) as wandb, pytest.raises(KilledError):
        fit(
            Classifier(),
            ClassGapMonitor(),
            LambdaCallback(on_train_batch_end=kill_in_third_epoch),
            logger=[wandb, mlflow := mlflow_logger(tmp_path)],
            max_epochs=3,
        )
    assert b"KilledError" in mlflow_artifacts(mlflow)[f"lightning_bounds/{PAGE}"]
    assert b"KilledError" in wandb_rows(wandb)[-1]["bounds_report"]


@pytest.mark.slow
def test_offline_wandb_0_19_gets_no_tables(tmp_path, monkeypatch):
    monkeypatch.setattr(offline("wandb"), "__version__", "0.19.0")
    with wandb_logger(tmp_path) as logger:
        fit_pictures(logger)
    keys = {key for row in wandb_rows(logger) for key in row}
    assert {"bounds_report", "figures/class_gap_bars"} <= keys
    assert "findings/ClassGapMonitor" not in keys


def test_only_paths_and_file_urls_of_this_machine_are_local():
    local = ["runs", "/data/runs", Path("12:30/runs"), r"C:\runs", "C:/runs", "file:./mlruns", "file:///data/runs"]
    remote = ["s3://b/runs", "simplecache::gs://b", "dbfs:/runs", "mlflow-artifacts:/1/a", "file://host/runs"]
    assert [folder for folder in local + remote if is_local_folder(folder)] == local


@pytest.mark.parametrize("arguments", [{"upload_images": "no"}, {"upload_images": True, "show_images": False}])
def test_an_unclear_permission_is_refused(arguments):
    with pytest.raises(ConfigurationError, match="upload_images"):
        BoundsMonitor(**arguments)


@pytest.mark.slow
def test_all_loggers_at_once_get_the_same_values_and_leave_training_as_it_is(tmp_path):
    states = []
    for monitors in ([], [BoundsMonitor(upload_images=True), BoundsMonitor(prefix="again_")]):
        (folder := tmp_path / str(len(monitors))).mkdir()
        with wandb_logger(folder) as wandb:
            loggers = [wandb, mlflow := mlflow_logger(folder), TensorBoardLogger(folder), CSVLogger(folder)]
            assert mlflow.run_id  # MLflow draws a new run's name from the global generator.
            seed_all()
            module, data = fit_arguments_with_pictures()
            fit(module, *monitors, data=data, logger=[*loggers, plain := MemoryLogger()])
            states.append(training_state(module))
    assert states[0] == states[1]
    curves, rows = mlflow_curves(mlflow), wandb_rows(wandb)
    for key in {key for _, row in plain.rows for key in row} - {"epoch"}:
        assert (
            curves[key] == [(row["trainer/global_step"], row[key]) for row in rows if key in row] == plain.series(key)
        )
    images = {
        "lightning_bounds/fit/figures/class_gap_bars.png",
        "lightning_bounds/fit/again_/figures/class_gap_bars.png",
    }
    assert images <= mlflow_artifacts(mlflow).keys()


def retrying_in_vain(*_, **__):
    raise RuntimeError(f"No answer after a pause of {random.random():.1f} s.")


@pytest.mark.parametrize("method", ["log_text", "log_image", "add_text", "add_image", "add_custom_scalars"])
def test_a_logger_that_fails_costs_neither_training_nor_the_other_loggers(method, tmp_path, monkeypatch):
    seed_all()
    fit(module := Classifier(), max_epochs=1)
    expected = training_state(module)
    failing = mlflow_logger(tmp_path) if method.startswith("log") else TensorBoardLogger(tmp_path)
    monkeypatch.setattr(failing.experiment, method, retrying_in_vain)
    seed_all()
    with pytest.warns(MonitorWarning, match=f"missing from {type(failing).__name__}.*No answer"):
        fit(module := Classifier(), ClassGapMonitor(), logger=[failing, other := MemoryLogger()], max_epochs=1)
    assert training_state(module) == expected
    assert len(other.series("class_gap/worst")) == 1


def test_rows_that_a_csv_logger_cannot_write_do_not_fail_the_users_next_write(tmp_path, monkeypatch):
    write = csv.DictWriter.writerows
    monkeypatch.setattr(
        csv.DictWriter,
        "writerows",
        lambda self, rows: (retrying_in_vain if any(row.get("class_gap/mean") for row in rows) else write)(self, rows),
    )
    with pytest.warns(MonitorWarning, match="missing from CSVLogger"):
        fit(Classifier(), ClassGapMonitor(), logger=(logger := CSVLogger(tmp_path)))
    rows = list(csv.DictReader(Path(logger.log_dir, "metrics.csv").read_text().splitlines()))
    assert [(row["epoch"], bool(row["val_loss"])) for row in rows] == [("0", True), ("1", True)]


@pytest.mark.slow
def test_neither_library_is_imported_for_other_loggers():
    script = (
        "import sys; from lightning_bounds import BoundsMonitor; from tests.helpers.harness import Classifier, fit;"
        "from lightning.pytorch.loggers import TensorBoardLogger;"
        "fit(Classifier(), BoundsMonitor(), logger=TensorBoardLogger('.'), max_epochs=1);"
        "assert sys.modules.keys().isdisjoint({'mlflow', 'wandb'})"
    )
    subprocess.run([sys.executable, "-c", script], check=True, env={**os.environ, "PYTHONPATH": str(ROOT)})
