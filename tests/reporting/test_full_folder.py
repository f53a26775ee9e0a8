"""A log folder that fills up."""

import csv
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger

from lightning_bounds import BoundsMonitor, MonitorWarning, figures
from tests.helpers.harness import Classifier, MemoryLogger, fit

resource = pytest.importorskip("resource")


@contextmanager
def files_of_at_most(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def own_losses(logger):
    with Path(logger.log_dir, "metrics.csv").open() as file:
        return [row["val_loss"] for row in csv.DictReader(file) if row["val_loss"]]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize("monitors", [1, 2])
@pytest.mark.parametrize("size", [1000, 4000, 6000])
@pytest.mark.parametrize("kind", [CSVLogger, TensorBoardLogger])
def test_a_run_that_fits_without_the_monitor_finishes_with_it(kind, size, monitors, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(figures, "__all__", [])
    logger, other = kind(tmp_path), MemoryLogger()
    monitors = [BoundsMonitor(prefix=str(number), summary=False) for number in range(monitors)]
    with pytest.warns(MonitorWarning, match="is full|report could not be written"), files_of_at_most(size):
        fit(Classifier(), *monitors, logger=[logger, other], max_epochs=6)
    assert any("is full" in note for monitor in monitors for note in monitor.notes)
    assert len(monitors[0].history) == len(other.series("0class_gap/worst")) == 6
    assert vars(logger).keys().isdisjoint({"save", "log_metrics", "finalize"})
    if kind is CSVLogger and size == 1000:  # The monitor's first write failed, and was taken back.
        assert list(map(float, own_losses(logger))) == [loss for _, loss in other.series("val_loss")]


def test_the_last_room_on_the_disk_is_left_to_the_user(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=1 << 20))
    with pytest.warns(MonitorWarning, match="leaves the last 1.0 MB"):
        fit(Classifier(), BoundsMonitor(), logger=(logger := CSVLogger(tmp_path)))
    assert len(own_losses(logger)) == 2
    assert "class_gap" not in Path(logger.log_dir, "metrics.csv").read_text()
