"""`validate` and `test` on checkpoints."""

import pytest
from lightning.pytorch.callbacks import ModelCheckpoint
from rich.console import Console

from lightning_bounds import BoundsMonitor, MonitorWarning, PacBayesMonitor, summary_table
from tests.helpers.harness import Classifier, MemoryLogger, fit, loaders, make_trainer, mlp, said
from tests.helpers.versions import IS_LIGHTNING_2_4

KEY = "lipschitz/log10_upper"


@pytest.mark.parametrize("stage", ["validate", "test"])
@pytest.mark.parametrize("weights_only", [False, True])
def test_each_checkpoint_is_recorded_under_its_own_epoch_and_step(stage, weights_only, tmp_path):
    saver = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1, save_weights_only=weights_only)
    fit(Classifier(), live := BoundsMonitor(), saver, max_epochs=5)
    monitor, logger = BoundsMonitor(train_loader=loaders()[0]), MemoryLogger()
    for epoch in (1, 3):
        evaluate = getattr(make_trainer(monitor, logger=logger), stage)
        evaluate(Classifier(), loaders()[1], ckpt_path=tmp_path / f"epoch={epoch}.ckpt", verbose=False)
    *training, first, second = monitor.history
    restores_callbacks = not weights_only and not IS_LIGHTNING_2_4
    assert training == (live.history[:4] if restores_callbacks else [])
    for record, expected in ((first, live.history[1]), (second, live.history[3])):
        assert [record[key] for key in ("epoch", "step", KEY)] == [expected[key] for key in ("epoch", "step", KEY)]
    assert [row["epoch"] for _, row in logger.rows if any("class_gap_error/" in key for key in row)] == [1, 3]
    console = Console(record=True, width=120)
    console.print(summary_table(monitor.history))
    (row,) = (line.split() for line in console.export_text().splitlines() if f" {KEY} " in line)
    assert list(map(float, row[1:4])) == pytest.approx([first[KEY], second[KEY], 3], abs=1e-3)


def test_testing_the_best_checkpoint_keeps_the_live_history():
    module, monitor = Classifier(), BoundsMonitor()
    trainer = fit(module, monitor, ModelCheckpoint(monitor="step", mode="min"), max_epochs=3)
    trainer.test(module, loaders()[1], ckpt_path="best", verbose=False)
    trainer.test(module, loaders()[1], verbose=False)
    assert [(r["stage"], r["epoch"]) for r in monitor.history[:4]] == [("fit", 0), ("fit", 1), ("fit", 2), ("test", 0)]


def test_the_certificate_says_what_it_is_outside_training():
    module, monitor = Classifier(mlp(noisy=False)), PacBayesMonitor()
    with pytest.warns(MonitorWarning, match="made during `fit`.*none yet"):
        make_trainer(monitor).test(module, loaders()[1], verbose=False)
    fit(module, monitor, max_epochs=1).test(module, loaders()[1], verbose=False)
    assert "so evaluate that one" in said(monitor)
