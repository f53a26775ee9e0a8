"""The page and the history file that a run leaves in its logger's folder."""

import errno
import inspect
import json
import pickle
from dataclasses import replace
from pathlib import Path

import fsspec
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.loggers import CSVLogger

import lightning_bounds as lb
from lightning_bounds.dashboard.gallery import displayable
from lightning_bounds.dashboard.guarantee import guarantee_of
from lightning_bounds.dashboard.notes import Note, NoteKind
from lightning_bounds.dashboard.report.data import Snapshot
from lightning_bounds.dashboard.wording import percent_up
from lightning_bounds.engine import results as engine_results
from lightning_bounds.engine.callback import MeasuringCallback
from lightning_bounds.reporting import files, merging
from lightning_bounds.reporting.files import HISTORY, PAGE, read_runs
from tests.helpers import regression, resuming
from tests.helpers.harness import VAL, Classifier, blobs, fit, loaders, make_trainer, mlp, said
from tests.helpers.reports import IMAGES, Page, image_classifier, leaking_loaders, results

FOLDER = Path("logs/run/version_0")
# A logger that is given the folder of an earlier run says so.
pytestmark = pytest.mark.filterwarnings("ignore:Experiment logs directory")


def logger(version=0):
    return CSVLogger("logs", "run", version)


def stored(folder=FOLDER):
    return read_runs([folder])[0]


def stages(monitor):
    return [snapshot.stage for snapshot in monitor.snapshots]


def test_several_monitors_and_stages_make_one_page_whose_path_ends_the_summary(capsys):
    monitors = lb.ClassGapMonitor(), lb.PathNormMonitor(), lb.CrossLayerCorrelationMonitor(report=False)
    trainer = fit(module := image_classifier(), *monitors, data=(data := leaking_loaders()), logger=logger())
    printed = capsys.readouterr().out
    assert printed.endswith(f"Report: {(FOLDER / PAGE).absolute()}\n")
    assert printed.count("Report:") == 1
    trainer.validate(module, data[1], verbose=False)
    trainer.test(module, data[1], verbose=False)
    assert list(Path().rglob("*.html")) == [FOLDER / PAGE]
    assert [(own.name, own.records) for own in stored().monitors] == [
        (type(m).__name__, m.history) for m in monitors[:2]
    ]
    assert [stages(own) for own in stored().monitors] == [["fit", "validate", "test"]] * 2
    for monitor in (monitors[1], pickle.loads(pickle.dumps(monitors[0]))):
        assert monitor.save_report("a/b.html").read_bytes() == (FOLDER / PAGE).read_bytes()
    sections = Page(FOLDER / PAGE).sections
    assert all(finding.text in sections["findings"] for finding in monitors[0].findings)
    assert "Lipschitz constant" in sections["bounds"]
    assert "within_layer" not in sections["details"]
    assert "within_layer" in Page(monitors[2].save_report("own.html")).sections["details"]


def test_pictures_are_the_findings_examples_also_without_a_logger(tmp_path):
    fit(image_classifier(), monitor := lb.ClassGapMonitor(), data=leaking_loaders(), max_epochs=1)
    assert not list(tmp_path.iterdir())
    expected = displayable(list(IMAGES[37:40].permute(0, 2, 3, 1).numpy()))
    assert np.allclose(np.array(Page(monitor.save_report("page.html")).pictures()[:3]) / 255, expected, atol=0.003)


def test_private_pictures_stay_out_also_those_that_the_folder_already_had():
    fit(module := image_classifier(), lb.ClassGapMonitor(), data=(data := leaking_loaders()), logger=logger())
    assert Page(FOLDER / PAGE).pictures()
    private = lb.ClassGapMonitor(show_images=False, train_loader=data[0])
    make_trainer(private, logger=logger()).validate(module, data[1], verbose=False)
    assert not Page(FOLDER / PAGE).pictures()
    assert "png" not in (FOLDER / HISTORY).read_text()
    assert "Positions in the validation set: " in Page(FOLDER / PAGE).sections["findings"]


def test_a_remote_folder_gets_the_page_without_pictures():
    fit(image_classifier(), monitor := lb.ClassGapMonitor(), data=leaking_loaders(), max_epochs=1)
    folder = files.RunFolder(None, "memory://bucket/run")
    page = folder.write(monitor._history.results, 0)
    with fsspec.open(page, "rt", encoding="utf-8") as file:
        assert "Leakage" in (read := Page(file.read())).sections["findings"]
    assert not read.pictures()
    assert folder.earlier_results() == monitor._history.results.without_pictures()


def test_it_can_be_turned_off_and_is_quiet_without_a_summary(capsys):
    fit(Classifier(), lb.PathNormMonitor(report=False), logger=logger(0), max_epochs=1)
    fit(Classifier(), lb.PathNormMonitor(summary=False), logger=logger(1), max_epochs=1)
    assert {path.parent.name for path in Path().rglob("bounds_*")} == {"version_1"}
    assert "Report:" not in capsys.readouterr().out
    with pytest.raises(lb.ConfigurationError, match="True or False"):
        lb.BoundsMonitor(report="page.html")
    with pytest.raises(lb.CannotMeasureError, match="nothing to report yet"):
        lb.BoundsMonitor().save_report("page.html")


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_an_interrupted_run_leaves_its_page_and_its_own_exception(error, monkeypatch):
    def interrupt(trainer, module):
        if trainer.current_epoch == 1:
            monitors[1].save_report("so-far.html")
            raise error

    monkeypatch.setattr("signal.signal", lambda *args: None)  # Lightning would go on ignoring Ctrl+C.
    monitors = lb.PathNormMonitor(), lb.ClassGapMonitor()
    stop = LambdaCallback(on_train_epoch_start=interrupt)
    with pytest.raises((SystemExit, NameError) if error is KeyboardInterrupt else error):  # Lightning 2.4 lacks `exit`.
        fit(image_classifier(), *monitors, stop, data=leaking_loaders(), logger=logger())
    page = Page(FOLDER / PAGE)
    assert f"interrupted ({error.__name__})" in page.sections["header"]
    assert "Leakage" in page.sections["findings"]
    assert bool(page.pictures()) == (error is KeyboardInterrupt)
    assert Page(Path("so-far.html")).sections["bounds"] == page.sections["bounds"]
    assert [own.records for own in stored().monitors] == [monitor.history for monitor in monitors]


def test_resumes_and_evaluations_by_new_monitors_lose_nothing(monkeypatch):
    monkeypatch.setattr("lightning_bounds.engine.callback.DETAIL_BYTES", 1)  # A checkpoint has one record's details.
    resuming.run([whole := lb.ClassGapMonitor()], folder="whole")
    kill = LambdaCallback(on_train_batch_end=resuming.kill_in_third_epoch)
    with pytest.raises(resuming.KilledError):
        resuming.run([lb.ClassGapMonitor()], kill, folder="parts", logger=logger())
    for checkpoint in ("parts/epoch=1.ckpt", "parts/epoch=3.ckpt"):  # The second has nothing left to train.
        resuming.run([lb.ClassGapMonitor()], folder="parts", ckpt_path=checkpoint, logger=logger())
        assert (stored().monitors[0].records, stored().interruption) == (whole.history, "")
    for version in (0, 1):
        trainer = make_trainer(tester := lb.ClassGapMonitor(), logger=logger(version))
        trainer.test(WithTrainingData(), loaders()[1], ckpt_path="parts/epoch=1.ckpt", verbose=False)
    [here], [elsewhere] = stored().monitors, stored("logs/run/version_1").monitors
    assert here.records[:-1] == whole.history
    assert [finding.text for finding in here.snapshots[0].findings] == [finding.text for finding in whole.findings]
    assert [(s.stage, s.epoch) for s in here.snapshots] == [("fit", 3), ("test", 1)]
    has_training = len(tester.history) > 1  # Lightning 2.4 restores callbacks only in `fit`.
    assert [(s.stage, s.epoch) for s in elsewhere.snapshots] == [("fit", 1)] * has_training + [("test", 1)]
    assert stored().hyperparameters["optimizer.lr"] == "0.1"


class WithTrainingData(Classifier):
    def train_dataloader(self):
        return loaders()[0]


def test_training_anew_replaces_what_was_said_of_the_former_weights():
    trainer = fit(module := Classifier(), monitor := lb.PathNormMonitor(), logger=logger(), max_epochs=1)
    trainer.test(module, loaders()[1], verbose=False)
    fit(Classifier(), monitor, logger=trainer.logger, max_epochs=1)
    assert (stages(stored().monitors[0]), stored().monitors[0].records) == (["fit"], monitor.history)
    fit(Classifier(), lb.PathNormMonitor(prefix="fold1/"), logger=trainer.logger, max_epochs=1)
    assert [own.prefix for own in stored().monitors] == ["", "fold1/"]
    fit(Classifier(), lb.CrossLayerCorrelationMonitor(), logger=logger(), max_epochs=1)
    assert [own.name for own in stored().monitors] == ["CrossLayerCorrelationMonitor"]


def test_evaluations_on_other_data_are_kept_apart_up_to_a_limit(monkeypatch):
    monkeypatch.setattr(merging, "MAX_EVALUATIONS", 2)
    trainer, module = make_trainer(monitor := lb.ClassGapMonitor(), logger=logger()), WithTrainingData()
    for size in (20, 30, 40, 40):
        trainer.test(module, loaders(val=blobs(size, 3))[1], verbose=False)
    [own] = stored().monitors
    assert ([len(snapshot.outcomes.losses) for snapshot in own.snapshots], own.records) == ([30, 40], monitor.history)
    assert "(call 2)" in Page(FOLDER / PAGE).sections["classes"]


@pytest.mark.parametrize("failure", ["full disk", pytest.param("bug", marks=pytest.mark.provokes_internal_error)])
def test_a_failure_to_write_ends_nothing_and_leaves_the_earlier_files_whole(failure, monkeypatch):
    def fail(*args):
        raise OSError(errno.ENOSPC, "No space left") if failure == "full disk" else KeyError("planted")

    trainer = fit(module := Classifier(), monitor := lb.PathNormMonitor(), logger=logger(), max_epochs=1)
    before = {path: path.read_bytes() for path in FOLDER.glob("*bounds_*")}
    monkeypatch.setattr(*(files.os, "fsync") if failure == "full disk" else (engine_results, "merged"), fail)
    with pytest.warns(lb.MonitorWarning, match="report could not be written|Skipped the report"):
        assert trainer.validate(module, loaders()[1], verbose=False)
    assert {path: path.read_bytes() for path in FOLDER.glob("*bounds_*")} == before
    assert "report" in said(monitor)


def test_a_history_that_cannot_be_read_is_moved_aside():
    FOLDER.mkdir(parents=True)
    (FOLDER / HISTORY).write_text(newer := json.dumps({"format_version": 2}))
    with pytest.warns(lb.MonitorWarning, match=f"{HISTORY} cannot be read.* format 2"):
        make_trainer(lb.PathNormMonitor(), logger=logger()).validate(Classifier(), loaders()[1], verbose=False)
    assert [path.read_text() for path in FOLDER.glob("*.unread")] == [newer]
    assert stages(stored().monitors[0]) == ["validate"]


@pytest.mark.slow
def test_the_table_has_every_class_although_the_history_does_not():
    train, val = blobs(600, 1, 120), blobs(900, 2, 120)
    monitors = lb.BoundsMonitor(certified_radius=0.01), lb.PacBayesMonitor(scales=0.01, fractions=1.0)
    fit(module := Classifier(mlp(120, noisy=False)), *monitors, data=loaders(train, val), max_epochs=1, logger=logger())
    values = {key: value for own in stored().monitors for key, value in own.snapshots[0].values.items()}
    is_wrong = module.net(val[:][0]).argmax(1) != val[:][1]
    for label in val[:][1].unique().tolist():
        assert values[f"class_error_validation/{label}"] == pytest.approx(
            float(is_wrong[val[:][1] == label].double().mean())
        )
        assert {f"certified_accuracy/{label}", f"pac_bayes_error_upper/{label}"} <= values.keys()
    assert sum(key.startswith("class_error_validation/") for key in monitors[0].history[-1]) < 100
    assert stored().monitors[0].snapshots[0].outcomes.losses == is_wrong.tolist()


def test_a_regression_has_its_losses_and_groups():
    def loss(module, batch):
        return torch.nn.functional.mse_loss(module.net(batch[0]), batch[1])

    module, monitor = Classifier(regression.net(), loss), lb.BoundsMonitor(group_by=2, group_names=["even", "odd"])
    fit(module, monitor, data=regression.loaders(), logger=logger())
    sections, validation = Page(FOLDER / PAGE).sections, monitor.history[-1]["loss_gap/validation"]
    assert f"Loss {validation:.3g} measurement" in sections["bounds"]
    assert all(word in sections["classes"] for word in ("Groups", "Loss gap", "even", "odd"))
    assert np.mean(stored().monitors[0].snapshots[0].outcomes.losses) == pytest.approx(validation)


@pytest.mark.parametrize("are_logged", [True, False])
def test_hyperparameters_are_flat_text_unless_they_are_kept_from_loggers(are_logged):
    module = Classifier()
    module.save_hyperparameters(
        {"head": {"widths": (8, 3)}, "table": VAL, "rate": np.float32(0.5), "lr": 0.1}, logger=are_logged
    )
    fit(module, monitor := lb.PathNormMonitor(), max_epochs=1)
    own = {"head.widths": "[8, 3]", "table": "TensorDataset", "rate": "0.5"}
    found = monitor._history.results.hyperparameters
    assert {name: found[name] for name in own if name in found} == (own if are_logged else {})
    assert (found["optimizer"], found["train_loader.batch_size"]) == ("SGD", "16")
    assert [name for name, text in found.items() if text == "0.1"] == ["lr" if are_logged else "optimizer.lr"]


@pytest.mark.slow
def test_of_two_spawned_ranks_one_writes_and_the_parent_has_the_same_page():
    monitors, module = (lb.ClassGapMonitor(), lb.PathNormMonitor()), image_classifier()
    options = {"strategy": "ddp_fork", "devices": 2, "accelerator": "cpu", "max_epochs": 1}
    trainer = fit(module, *monitors, data=(data := leaking_loaders()), logger=logger(), **options)
    trainer.test(module, data[1], verbose=False)
    assert stages(stored().monitors[1]) == ["fit", "test"]
    assert Page(FOLDER / PAGE).pictures()
    assert monitors[1].save_report("page.html").read_bytes() == (FOLDER / PAGE).read_bytes()


def test_a_monitor_whose_hooks_another_callback_calls_writes_its_own_page():
    monitor, outer = lb.PathNormMonitor(), LambdaCallback()
    for name in vars(MeasuringCallback):
        if name.startswith("on_") or name in ("setup", "teardown"):
            setattr(outer, name, getattr(monitor, name))
    fit(Classifier(), outer, logger=logger(), max_epochs=1)
    assert stored().monitors[0].records == monitor.history != []


def test_a_resume_that_measures_nothing_adds_its_reason_to_the_last_measurement():
    earlier, reason = results(), Note(NoteKind.SKIPPED, "all", "The reason.")
    later = replace(earlier.monitors[0], snapshots=[Snapshot("fit", 0, 0, notes=[reason], time="later")])
    [snapshot] = merging.merged(earlier, replace(earlier, monitors=[later]), has_trained=True).monitors[0].snapshots
    assert (snapshot.values, snapshot.notes[-1]) == (earlier.monitors[0].snapshots[0].values, reason)


def test_the_guarantees_of_training_and_of_the_test_are_shown_with_their_own_conditions():
    trainer = fit(module := Classifier(), monitor := lb.ErrorBoundMonitor(), logger=logger())
    trainer.test(module, loaders(val=blobs(80, 3))[1], verbose=False)
    sections = Page(FOLDER / PAGE).sections
    of_test, _, of_training = sections["guarantee"].partition("Training, epoch 1")
    for text, record in ((of_test, monitor.history[-1]), (of_training, monitor.history[-2])):
        guarantee = guarantee_of(record)
        assert f"wrong on at most {percent_up(guarantee.upper)}" in text
        assert guarantee.statement in text
        unchecked, _, checked = text.partition("What was counted and checked")
        assert all(
            c.text in (checked if c.is_checked else unchecked) for c in guarantee.conditions if "`" not in c.text
        )
        assert all(percent_up(bound) in sections["classes"] for bound in guarantee.class_upper.values())
    assert percent_up(monitor.history[0]["error_bound/upper"]) in of_training.partition("an earlier checkpoint")[2]


def test_every_monitor_reports_by_default():
    monitors = [own for own in vars(lb).values() if isinstance(own, type) and issubclass(own, MeasuringCallback)]
    assert {inspect.signature(monitor).parameters["report"].default for monitor in monitors} == {True}


@pytest.mark.parametrize(
    ("limit", "when"), [({"max_epochs": 2}, "epoch 1, step 12"), ({"max_steps": 8}, "epoch 1, step 8")]
)
def test_a_test_after_fit_is_shown_under_the_epoch_that_made_its_weights(limit, when):
    trainer = fit(module := Classifier(), monitor := lb.ClassGapMonitor(summary=False), **limit)
    trainer.test(module, loaders()[1], verbose=False)
    assert f"Test, {when}" in Page(monitor.save_report("page.html")).sections["header"]
    assert monitor.history[-1]["epoch"] == trainer.current_epoch == 2


def test_weights_from_elsewhere_get_no_epoch_on_the_page():
    torch.save(Classifier().state_dict(), "weights.pt")
    data = {"train_loader": loaders()[0], "test_loader": loaders()[1]}
    result = lb.audit(Classifier(), checkpoints="weights.pt", progress=False, **data)
    make_trainer(monitor := lb.PathNormMonitor(summary=False)).test(Classifier(), data["test_loader"], verbose=False)
    audited, tested = Page(result.save_html("audit.html")), Page(monitor.save_report("test.html"))
    assert "the weights that were evaluated" in audited.sections["guarantee"]
    assert [name for name, text in audited.sections.items() if "the true error is at most" in text] == ["guarantee"]
    assert not any("step 0" in text for page in (audited, tested) for text in page.sections.values())
    assert set(lb.history_table(result.history)["step"]) == {-1}
