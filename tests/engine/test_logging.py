"""What the monitors log, where and when."""

import json
import math
import warnings
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from rich.console import Console
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

from lightning_bounds import (
    BoundsMonitor,
    CannotMeasureError,
    ClassGapMonitor,
    ConfigurationError,
    CrossLayerCorrelationMonitor,
    MonitorWarning,
    PathNormMonitor,
    UnsupportedModelError,
    log10_lipschitz_bound,
    summary_table,
)
from lightning_bounds.dashboard.keys import entry_of
from tests.helpers.harness import (
    Classifier,
    MemoryLogger,
    all_values,
    assert_has,
    blobs,
    fit,
    loaders,
    make_trainer,
    mlp,
    said,
)
from tests.helpers.models import Function


def test_the_bundle_logs_the_right_values_and_so_do_the_three_monitors():
    module, bundle = Classifier(), BoundsMonitor()
    singles = [CrossLayerCorrelationMonitor(), PathNormMonitor(), ClassGapMonitor()]
    with warnings.catch_warnings():
        warnings.simplefilter("error", MonitorWarning)
        trainer = fit(module, bundle, *singles)
    last = bundle.history[-1]
    assert_has(last, all_values(module.net))
    assert last == {key: value for monitor in singles for key, value in monitor.history[-1].items()}
    assert last["lipschitz/log10_measured"] < last["lipschitz/log10_upper"] < last["path_norm/log10_l1"]
    assert "cross_layer_alignment/net.0-net.4" in last
    assert [(r["stage"], r["epoch"], r["step"]) for r in bundle.history] == [("fit", 0, 6), ("fit", 1, 12)]
    assert json.loads(json.dumps(bundle.history)) == bundle.history
    assert trainer.callback_metrics["class_gap/worst"].item() == pytest.approx(last["class_gap/worst"])
    assert trainer.callback_metrics["lipschitz/log10_upper"].item() >= last["lipschitz/log10_upper"]
    assert "Skipped" not in said(bundle)


def test_every_logged_key_is_in_the_table():
    fit(Classifier(), monitor := BoundsMonitor(certified_radius=0.1, group_by=1, subtask_weights=[1, 2, 3]))
    assert [key for key in monitor.history[-1] if entry_of(key) is None] == ["stage", "epoch", "step"]


class LogsEpochLoss(Classifier):
    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("train_loss", loss, on_step=True, on_epoch=True)
        return loss


class PlotsByEpoch(LogsEpochLoss):
    def on_validation_epoch_end(self):
        self.log("step", 100.0 + self.current_epoch)


@pytest.mark.parametrize(
    ("module", "monitor", "options", "own_key"),
    [
        (LogsEpochLoss, {}, {}, "val_loss"),
        (LogsEpochLoss, {}, {"accumulate_grad_batches": 4}, "val_loss"),
        (LogsEpochLoss, {}, {"val_check_interval": 2}, "val_loss"),
        (LogsEpochLoss, {}, {"check_val_every_n_epoch": 2, "max_epochs": 5}, "val_loss"),
        (LogsEpochLoss, {}, {"limit_val_batches": 0}, "train_loss_epoch"),
        (LogsEpochLoss, {"every_n_epochs": 1}, {"check_val_every_n_epoch": 2, "max_epochs": 3}, "train_loss_epoch"),
        (LogsEpochLoss, {"every_n_train_steps": 5}, {"log_every_n_steps": 5}, "train_loss_step"),
        (PlotsByEpoch, {}, {}, "val_loss"),
    ],
)
def test_values_share_the_x_axis_of_the_users_metrics(module, monitor, options, own_key):
    logger = MemoryLogger()
    fit(module(), PathNormMonitor(prefix="a_", **monitor), logger=logger, **options)
    steps = [[step for step, _ in logger.series(key)] for key in (own_key, "a_path_norm/log10_l1")]
    assert steps[0] == steps[1] != []


def test_every_n_epochs():
    fit(Classifier(), monitor := BoundsMonitor(every_n_epochs=2), max_epochs=5)
    assert [record["epoch"] for record in monitor.history] == [1, 3]


def test_tensorboard_and_csv_get_the_values_and_names_stay_text(tmp_path):
    names = ["a/b $x$ [red]", "猫 <b>*x*</b>", "猫 <b>*x*</b>"]
    board, table = TensorBoardLogger(tmp_path, "board"), CSVLogger(tmp_path, "table")
    fit(Classifier(), monitor := BoundsMonitor(class_names=names), logger=[board, table])
    events = EventAccumulator(board.log_dir).Reload()
    tags = [f"class_gap_error/{name}" for name in (names[0], f"{names[1]} (1)", f"{names[2]} (2)")]
    for tag in [*tags, "cross_layer/alignment", "lipschitz/log10_upper"]:
        assert [event.value for event in events.Scalars(tag)] == pytest.approx(
            [r[tag] for r in monitor.history], abs=1e-6
        )
        assert tag in Path(table.log_dir, "metrics.csv").read_text()
    assert b"    Measuring `net`" in events.Tensors("notes/BoundsMonitor/text_summary")[-1].tensor_proto.string_val[0]
    console = Console(record=True, width=100)
    console.print(summary_table(monitor.history))
    assert names[0] in console.export_text()


@pytest.mark.slow
def test_20000_classes_get_a_bounded_number_of_tags():
    train, val, logger = blobs(6000, 1, 20_000), blobs(2000, 2, 20_000), MemoryLogger()
    module, monitor = Classifier(mlp(20_000)), BoundsMonitor(train_loader=loaders(train)[0])
    fit(module, monitor, data=loaders(train, val), logger=logger, max_epochs=2, limit_train_batches=2)
    assert 10 <= len({key for _, row in logger.rows for key in row if key.startswith("class_gap_error/")}) <= 20
    in_both = set(train.tensors[1].tolist()) & set(val.tensors[1].tolist())
    assert set(monitor.class_gaps.error.value.isfinite().nonzero().flatten().tolist()) == in_both


def test_checkpoints_and_early_stopping_see_fresh_values():
    monitor, best = BoundsMonitor(), ModelCheckpoint(monitor="class_gap/mean")
    trainer = fit(
        Classifier(), EarlyStopping("path_norm/log10_l1", min_delta=9, patience=2), best, monitor, max_epochs=9
    )
    assert trainer.current_epoch == 3
    assert best.best_model_score.item() == pytest.approx(min(record["class_gap/mean"] for record in monitor.history))


KEY = "path_norm/log10_l1"


@pytest.mark.parametrize(
    ("monitor", "watcher", "options", "is_fresh"),
    [
        ({"every_n_epochs": 2}, lambda: EarlyStopping(KEY), {}, False),
        ({"every_n_epochs": 2}, lambda: EarlyStopping(KEY), {"check_val_every_n_epoch": 2}, True),
        ({"every_n_epochs": 2}, lambda: ModelCheckpoint(monitor=KEY, every_n_epochs=2), {}, True),
        ({}, lambda: EarlyStopping(KEY, check_on_train_epoch_end=True), {"check_val_every_n_epoch": 2}, False),
        ({}, lambda: ModelCheckpoint(monitor=KEY, every_n_train_steps=3), {}, False),
        ({"every_n_train_steps": 3}, lambda: ModelCheckpoint(monitor=KEY, every_n_train_steps=6), {}, True),
        ({"every_n_train_steps": 4}, lambda: ModelCheckpoint(monitor=KEY, every_n_train_steps=6), {}, False),
        ({"every_n_train_steps": 4}, lambda: EarlyStopping(KEY), {"val_check_interval": 2}, False),
        ({"every_n_train_steps": 2}, lambda: EarlyStopping(KEY, patience=9), {"val_check_interval": 2}, True),
        ({"every_n_train_steps": 7}, lambda: EarlyStopping(KEY), {}, False),
    ],
)
def test_watching_more_often_than_measuring_is_a_start_up_error(monitor, watcher, options, is_fresh):
    trainer = make_trainer(PathNormMonitor(**monitor), watcher(), **options)
    if is_fresh:
        trainer.fit(Classifier(), *loaders())
    else:
        with pytest.raises(ConfigurationError, match="more often than it is measured"):
            trainer.fit(Classifier(), *loaders())
    assert trainer.global_step == (12 if is_fresh else 0)


def unboundable():
    return nn.Sequential(mlp(), Function(lambda x: x + x.exp()))


@pytest.mark.parametrize("sanity_steps", [2, 0])
@pytest.mark.parametrize(
    ("callbacks", "net", "error", "message"),
    [
        (lambda: [PathNormMonitor()], unboundable, UnsupportedModelError, "aten.exp in net.1"),
        (lambda: [BoundsMonitor(on_unsupported="raise")], unboundable, UnsupportedModelError, "aten.exp in net.1"),
        (lambda: [BoundsMonitor(), EarlyStopping(KEY)], unboundable, ConfigurationError, "does not have"),
        (lambda: [BoundsMonitor(submodule="net.9")], mlp, ConfigurationError, "Choose from .'net.0'"),
        (lambda: [BoundsMonitor(class_names=["a", "b"])], mlp, ConfigurationError, "2 names, but the model scores 3"),
        (
            lambda: [BoundsMonitor(batch_fn=lambda batch: batch[0])],
            mlp,
            ConfigurationError,
            "must return .inputs, targets",
        ),
        (
            lambda: [BoundsMonitor(batch_fn=lambda batch: batch[::-1])],
            mlp,
            ConfigurationError,
            "failed on the first batch",
        ),
        (lambda: [BoundsMonitor(output_fn=lambda output: output["x"])], mlp, ConfigurationError, "output_fn"),
        (lambda: [BoundsMonitor(train_loader="clean")], mlp, ConfigurationError, "names no method"),
    ],
)
def test_a_mistake_fails_before_the_first_step(callbacks, net, error, message, sanity_steps):
    trainer = make_trainer(*callbacks(), num_sanity_val_steps=sanity_steps)
    with pytest.raises(error, match=message):
        trainer.fit(Classifier(net()), *loaders())
    assert trainer.global_step == 0


def test_a_class_gap_without_validation_is_refused_at_the_start():
    with pytest.raises(CannotMeasureError, match="no validation data"):
        fit(Classifier(), ClassGapMonitor(), data=loaders()[:1])


@pytest.mark.parametrize(
    "arguments",
    [
        {"every_n_epochs": 0},
        {"every_n_epochs": 1, "every_n_train_steps": 1},
        {"probe_size": 0.5},
        {"on_unsupported": "ignore"},
        {"submodule": nn.ReLU()},
        {"batch_fn": "x"},
        {"class_names": "abc"},
        {"train_loader": 3},
        {"prefix": None},
    ],
)
def test_bad_arguments_are_named(arguments):
    with pytest.raises(ConfigurationError, match=next(iter(arguments))):
        BoundsMonitor(**arguments)


def test_what_the_model_does_not_allow_is_explained_once_and_the_rest_goes_on():
    with pytest.warns(MonitorWarning) as caught:
        fit(Classifier(unboundable()), monitor := BoundsMonitor(), max_epochs=3)
    assert [("aten.exp" in str(w.message)) for w in caught if w.category is MonitorWarning] == [True]
    assert {"class_gap/worst", "cross_layer/alignment", "lipschitz/log10_measured"} < set(monitor.history[-1])
    assert not any("upper" in key or "path_norm" in key for key in monitor.history[-1])


@pytest.mark.parametrize("action", ["ignore", "error"])
def test_explanations_are_printed_where_warnings_are_silenced_or_fatal(action, capsys):
    with warnings.catch_warnings():
        warnings.simplefilter(action, MonitorWarning)
        fit(Classifier(unboundable()), BoundsMonitor())
    assert capsys.readouterr().err.count("aten.exp") == 1


@pytest.mark.parametrize("first_bad_epoch", [0, 2])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_later_failure_warns_once_and_never_ends_training(first_bad_epoch, value):
    def poison(trainer, module, *_):
        if trainer.current_epoch >= first_bad_epoch:
            module.net[-1].weight.data[0] = value

    monitor, logger = BoundsMonitor(on_unsupported="raise"), MemoryLogger()
    watchers = EarlyStopping("class_gap/worst", patience=9), ModelCheckpoint(monitor=KEY)
    with pytest.warns(MonitorWarning, match="NaN or infinity") as caught:
        trainer = fit(
            Classifier(), LambdaCallback(on_train_batch_end=poison), monitor, *watchers, max_epochs=5, logger=logger
        )
    assert trainer.current_epoch == 5
    assert sum(str(warning.message).count("the class gap") for warning in caught) == 1
    assert len(monitor.history) == len(logger.series(KEY)) == len(logger.series("class_gap/worst")) == first_bad_epoch
    if first_bad_epoch:
        assert trainer.callback_metrics[KEY].item() == pytest.approx(monitor.history[-1][KEY])


def test_a_logger_that_fails_does_not_end_training():
    class Picky(MemoryLogger):
        def log_metrics(self, metrics, step=None):
            if KEY in metrics:
                raise OSError("no room")

    working = MemoryLogger()
    with pytest.warns(MonitorWarning, match="no room"):
        fit(Classifier(), PathNormMonitor(), logger=[Picky(), working])
    assert len(working.series(KEY)) == 2


def test_a_dead_layer_logs_no_infinity():
    net = nn.Sequential(nn.Linear(6, 8), nn.Linear(8, 3, bias=False).requires_grad_(False))
    nn.init.zeros_(net[1].weight)
    fit(Classifier(net), monitor := BoundsMonitor())
    assert {KEY, "lipschitz/log10_upper", "cross_layer/alignment"}.isdisjoint(monitor.history[-1])
    assert monitor.history[-1]["class_gap/worst"] == 0
    assert "exactly 0" in said(monitor)


def test_a_model_without_parameters():
    module, monitor = Classifier(Function(lambda x: 2 * x[:, :3])), BoundsMonitor(train_loader=loaders()[0])
    with pytest.warns(MonitorWarning, match="no linear layer"):
        make_trainer(monitor).validate(module, loaders()[1], verbose=False)
    assert monitor.history[-1][KEY] == pytest.approx(math.log10(6))
    assert "class_gap/worst" in monitor.history[-1]


def test_a_model_with_layer_norm_gets_a_bound_on_the_box():
    net = nn.Sequential(nn.Linear(6, 8), nn.LayerNorm(8), Function(lambda x: x * x.sigmoid()), nn.Linear(8, 3))
    with pytest.warns(MonitorWarning, match="Skipped the path-norm"):
        fit(Classifier(net), monitor := PathNormMonitor())
    largest = loaders()[0].dataset.tensors[0].abs().max().item()
    expected = log10_lipschitz_bound(net, torch.zeros(1, 6), input_bound=largest)
    assert monitor.history[-1]["lipschitz/log10_measured"] < monitor.history[-1]["lipschitz/log10_upper_on_box"]
    assert monitor.history[-1]["lipschitz/log10_upper_on_box"] == pytest.approx(expected)
    assert f"above {largest:.4g}" in said(monitor)
