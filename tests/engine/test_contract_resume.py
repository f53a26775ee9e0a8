"""The contract, continued: checkpoints."""

import io

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback

from lightning_bounds import BoundsMonitor, ConfigurationError
from tests.helpers.harness import FIXTURES, Classifier, MemoryLogger, Noisy, fit, loaders, seed_all
from tests.helpers.resuming import KilledError, kill_in_third_epoch, run
from tests.helpers.setups import MONITORS

pytestmark = pytest.mark.filterwarnings("ignore:Checkpoint directory")


@pytest.mark.parametrize("monitors", MONITORS)
@pytest.mark.parametrize(
    ("schedule", "options"),
    [({}, {}), ({}, {"at_epoch_end": False}), ({"every_n_train_steps": 4}, {}), ({}, {"limit_val_batches": 0})],
)
@pytest.mark.may_warn("no validation data")
def test_a_killed_and_resumed_run_logs_what_an_unbroken_one_does(monitors, schedule, options, tmp_path):
    unbroken, killed, resumed = (MONITORS[monitors](**schedule) for _ in range(3))
    expected = run(unbroken, folder=tmp_path / "unbroken", **options)
    logger = MemoryLogger()
    with pytest.raises(KilledError):
        run(killed, LambdaCallback(on_train_batch_end=kill_in_third_epoch), folder=tmp_path, logger=logger, **options)
    torch.load(tmp_path / "epoch=1.ckpt", weights_only=True)
    run(resumed, folder=tmp_path, ckpt_path=tmp_path / "epoch=1.ckpt", logger=logger, **options)
    assert [monitor.history for monitor in resumed] == [monitor.history for monitor in unbroken]
    for key in unbroken[-1].history[-1].keys() - {"stage", "epoch", "step"} if unbroken[-1].history else ():
        assert logger.series(key) == expected.series(key)


@pytest.mark.may_warn("are augmented")
def test_an_augmented_stratified_probe_is_the_same_in_every_process():
    module, readings = Classifier(), []
    for seed in (1, 2):
        seed_all(seed)
        train = Noisy()
        train.generator.normal(size=seed)
        monitor = BoundsMonitor(probe_size=30)
        fit(module.eval(), monitor, data=loaders(train), max_epochs=1, gradient_clip_val=1e-30)
        readings.append(monitor.history)
    assert readings[0] == readings[1]


@pytest.mark.filterwarnings("ignore:Be aware that when using")
@pytest.mark.parametrize("monitors", MONITORS)
def test_checkpoints_pass_between_runs_with_and_without_monitors(monitors, tmp_path):
    run([], folder=tmp_path / "without")
    added = MONITORS[monitors]()
    run(added, EarlyStopping("class_gap/worst"), folder=tmp_path / "with", ckpt_path=tmp_path / "without/epoch=1.ckpt")
    assert [record["epoch"] for record in added[0].history] == [2, 3]
    assert len(run([], folder=tmp_path, ckpt_path=tmp_path / "with/epoch=2.ckpt").series("val_loss")) == 1
    torch.load(tmp_path / "with/epoch=2.ckpt", weights_only=True)
    assert isinstance(Classifier.load_from_checkpoint(tmp_path / "with/epoch=2.ckpt"), Classifier)


def test_state_stays_under_a_megabyte_and_keeps_every_headline():
    monitor = BoundsMonitor()
    details = {f"class_gap_error_high/class number {index}": 0.1 for index in range(600 + 3 * 150)}
    for epoch in range(1000):
        monitor.history.append({"stage": "fit", "epoch": epoch, "step": epoch, "class_gap/worst": epoch / 7, **details})
    torch.save(monitor.state_dict(), stored := io.BytesIO())
    assert stored.tell() < 1_000_000
    restored = BoundsMonitor()
    restored.load_state_dict(torch.load(io.BytesIO(stored.getvalue()), weights_only=True))
    assert [record["class_gap/worst"] for record in restored.history] == [epoch / 7 for epoch in range(1000)]
    assert restored.history[-50:] == monitor.history[-50:]


def test_format_1_opens():
    monitor = BoundsMonitor()
    monitor.load_state_dict(torch.load(FIXTURES / "monitor_state_v1.pt", weights_only=True))
    assert monitor.history == [
        {"stage": "fit", "epoch": 0, "step": 6, "class_gap/worst": 0.25, "class_gap_error/cat": 0.25},
        {"stage": "test", "epoch": 1, "step": 12, "path_norm/log10_l1": 1.5, "class_gap_error/dog": -0.5},
    ]
    assert monitor.state_dict()["memory"] == {"followed_classes": [7, 3]}


def test_a_newer_format_is_refused():
    with pytest.raises(ConfigurationError, match=r"format 2.*Upgrade"):
        BoundsMonitor().load_state_dict({"format_version": 2})
