"""A bound is for the function that really runs: its shapes, modes, constants and precision."""

import copy
import math

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader

from lightning_bounds import (
    BoundsMonitor,
    CannotMeasureError,
    MonitorWarning,
    PathMagnitudePruning,
    PathNormMonitor,
    RobustGapMonitor,
    log10_lipschitz_bound,
    log10_path_metric_bound,
    log10_path_norm,
)
from lightning_bounds.errors import InternalErrorWarning
from lightning_bounds.isolation.precision import full_precision
from lightning_bounds.paths.captured import CapturedPaths
from lightning_bounds.quantities import movement
from lightning_bounds.sampling.points import MAX_SHAPES
from tests.helpers.harness import TRAIN, Classifier, all_values, assert_has, fit, make_trainer, mlp, said

UPPER, MOVED = "lipschitz/log10_upper", "output_change/log10_upper"


class Summing(nn.Module):
    """Its slope grows with the length of its input."""

    def __init__(self):
        super().__init__()
        self.convolution, self.head = nn.Conv1d(1, 2, 3, padding=1), nn.Linear(2, 3)

    def forward(self, x):
        return self.head(self.convolution(x).relu().sum(-1) / 10)


def of_lengths(*lengths):
    return DataLoader([(torch.randn(6, 1, length), torch.arange(6) % 3) for length in lengths], None)


@pytest.mark.parametrize("schedule", [{}, {"every_n_train_steps": 2}])
@pytest.mark.parametrize(("train", "validation"), [((40, 4), (4, 4)), ((4, 4), (40, 4)), ((4, 8), (4, 4, 4, 40))])
def test_the_bounds_cover_every_shape_of_training_and_validation(train, validation, schedule):
    module, monitor, earlier = Classifier(Summing()), PathNormMonitor(**schedule), []
    keep = LambdaCallback(on_train_epoch_start=lambda *_: earlier.append(copy.deepcopy(module.net)))
    fit(module, monitor, keep, data=(of_lengths(*train), of_lengths(*validation)), max_epochs=3)
    longest = torch.zeros(1, 1, 40)
    expected = {
        UPPER: log10_lipschitz_bound(module.net, longest),
        "path_norm/log10_l1": log10_path_norm(module.net, longest),
        "path_metric/log10_upper": log10_path_metric_bound(module.net, earlier[-1], longest),
    }
    assert_has(monitor.history[-1], expected)
    (shapes,) = (note for note in monitor.notes if "bounds hold for" in note)
    assert all(f"(1, {length})" in shapes for length in (*train, *validation))


def test_a_shape_that_turns_up_late_in_a_single_pass_is_covered():
    module, monitor = Classifier(Summing()), PathNormMonitor()
    make_trainer(monitor).validate(module, of_lengths(4, 4, 40), verbose=False)
    assert monitor.history[0][UPPER] == pytest.approx(log10_lipschitz_bound(module.net, torch.zeros(1, 1, 40)))


def test_a_pruning_steps_bound_covers_every_shape():
    module, pruning = Classifier(Summing()), PathMagnitudePruning(0.5, after_epochs=0)
    dense, data = copy.deepcopy(module.net), (of_lengths(4), of_lengths(4, 40))
    fit(module, pruning, data=data, max_epochs=1)
    pruned = copy.deepcopy(dense)
    for weight, trained in zip(pruned.parameters(), module.net.parameters(), strict=True):
        weight.data.mul_(trained != 0)
    (record,) = pruning.history
    distance = log10_path_metric_bound(dense, pruned, torch.zeros(1, 1, 40))
    assert record["pruning/log10_output_change_upper"] == pytest.approx(distance + math.log10(record["pruning/box"]))


def test_too_many_shapes_are_refused_and_the_measurements_go_on():
    data = of_lengths(*range(2, MAX_SHAPES + 3)), of_lengths(2)
    with pytest.warns(MonitorWarning, match=f"more than {MAX_SHAPES}"):
        fit(Classifier(Summing()), monitor := PathNormMonitor(), data=data)
    measured = {
        "lipschitz/log10_measured",
        "lipschitz_l2/log10_measured",
        "output_change/log10_measured",
        "path_metric/flipped_signs",
    }
    assert monitor.history[-1].keys() - {"stage", "epoch", "step"} == measured


class KeepsOn(Classifier):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def on_validation_model_eval(self):
        self.eval()
        self.net[self.layer].train()


class TurnsOnInTheStep(Classifier):
    def validation_step(self, batch, batch_idx):
        self.net[3].train()
        self.loss(batch)
        self.net[3].eval()


@pytest.mark.parametrize("schedule", [{}, {"every_n_train_steps": 5}])
@pytest.mark.parametrize(
    ("module", "name"), [(lambda: KeepsOn(1), "net.1"), (lambda: KeepsOn(3), "net.3"), (TurnsOnInTheStep, "net.3")]
)
def test_a_network_that_validation_runs_in_training_mode_gets_no_bound(module, name, schedule):
    monitor = BoundsMonitor(certified_radius=0.01, **schedule)
    with pytest.warns(MonitorWarning, match=f"Validation runs `{name}` in training mode"):
        fit(module(), monitor)
    assert {key.partition("/")[0] for key in monitor.history[-1]}.isdisjoint({"lipschitz", "certified", "path_norm"})
    assert {"class_gap/worst", "cross_layer/alignment"} < monitor.history[-1].keys()
    assert "can differ from your own metrics" in said(monitor)


class TurnsOnLater(Classifier):
    def validation_step(self, batch, batch_idx):
        self.net[3].train(batch_idx > 0)
        self.loss(batch)


def dropping(is_on):
    def loss(self, batch):
        hidden = nn.functional.dropout(self.net[0](batch[0]), training=is_on(self))
        return nn.functional.cross_entropy(self.net[4](hidden), batch[1])

    return Classifier(loss=loss)


@pytest.mark.parametrize(("module", "name"), [(TurnsOnLater, "net.3"), (lambda: dropping(lambda _: True), "dropout")])
def test_nor_does_one_with_dropout_in_later_batches_or_in_the_step_itself(module, name):
    monitor = PathNormMonitor(on_unsupported="warn")
    with pytest.warns(MonitorWarning, match=f"Validation runs `{name}` in training mode"):
        fit(module(), monitor)
    assert not any(UPPER in record for record in monitor.history)


def test_a_steps_dropout_that_follows_the_mode_costs_nothing():
    fit(dropping(lambda module: module.training), monitor := PathNormMonitor())
    assert UPPER in monitor.history[-1]


@pytest.mark.parametrize("monitor", [PathNormMonitor, lambda: RobustGapMonitor(0.1)])
def test_that_is_a_start_up_error_where_refusals_are_raised(monitor):
    with pytest.raises(CannotMeasureError, match="training mode"):
        fit(KeepsOn(3), monitor())


def test_a_mode_that_changes_nothing_costs_nothing():
    fit(module := KeepsOn(0), monitor := BoundsMonitor())
    assert_has(monitor.history[-1], all_values(module.net))


class Adjustable(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.activation, self.factor = mlp(noisy=False), nn.LeakyReLU(0.1), 1.0
        self.shift, self.listed = 0, [torch.ones(3)]

    def forward(self, x):
        return self.activation(self.net(x.roll(self.shift, 1))) * self.factor * self.listed[0]


CHANGES = {
    "number": lambda net: setattr(net, "factor", 50.0),
    "integer": lambda net: setattr(net, "shift", 1),
    "a module's setting": lambda net: setattr(net.activation, "negative_slope", 0.9),
    "another module": lambda net: setattr(net, "activation", nn.Tanh()),
    "a tensor in a list": lambda net: net.listed[0].fill_(9),
}


@pytest.mark.parametrize("resumes", [False, True])
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.filterwarnings("ignore:Checkpoint directory")
def test_no_movement_is_logged_across_a_change_besides_the_weights(change, resumes, tmp_path):
    module, monitor = Classifier(Adjustable()), PathNormMonitor()
    changing = LambdaCallback(on_train_epoch_start=lambda t, m: t.current_epoch == 2 and CHANGES[change](m.net))
    if resumes:
        fit(module, PathNormMonitor(), ModelCheckpoint(tmp_path, "{epoch}"))
    fit(module, monitor, changing, max_epochs=4, ckpt_path=tmp_path / "epoch=1.ckpt" if resumes else None)
    for key in (MOVED, "path_metric/log10_upper", "output_change/log10_measured"):
        assert [key in record for record in monitor.history] == [False, True, False, True]
    assert "more than the weights has changed" in said(monitor)


def test_a_boolean_buffer_leaves_the_movement_bounded():
    class Masking(nn.Linear):
        def forward(self, x):
            return super().forward(x.masked_fill(self.hidden, 0.0))

    (net := Masking(6, 3)).register_buffer("hidden", torch.arange(6) > 3)
    fit(Classifier(net), monitor := PathNormMonitor())
    assert monitor.history[-1][MOVED] >= monitor.history[-1]["output_change/log10_measured"]


def test_an_argument_that_batch_fn_changes_is_followed():
    class Tempered(nn.Linear):
        def forward(self, x, factor=1.0):
            return super().forward(x) * factor

    module = Classifier(Tempered(6, 3))
    monitor = PathNormMonitor(batch_fn=lambda batch: ((batch[0], 100.0 / 10**module.current_epoch), batch[1]))
    fit(module, monitor)
    assert monitor.history[-1][UPPER] == pytest.approx(1 + log10_lipschitz_bound(module.net, TRAIN[:][0]))


@pytest.mark.parametrize("precision", ["32-true", "64-true", "bf16-mixed", "bf16-true"])
def test_lower_precision_is_named_in_the_notes_and_the_summary(precision, capsys):
    fit(Classifier(), monitor := PathNormMonitor(certified_radius=0.01), precision=precision)
    summary = " ".join(capsys.readouterr().out.split())
    assert ("lower precision" in said(monitor), "lower precision" in summary) == ("16" in precision,) * 2
    assert "certified for the network run in float32" in summary


def test_so_is_the_steps_own_autocast():
    def loss(self, batch):
        with torch.autocast(self.device.type, torch.bfloat16):
            return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    fit(Classifier(loss=loss), monitor := PathNormMonitor(), max_epochs=1)
    assert "lower precision" in said(monitor)


def test_so_are_coarser_matrix_products():
    with full_precision():  # Puts the flags back.
        torch.set_float32_matmul_precision("medium")
        try:
            fit(Classifier(), monitor := PathNormMonitor(), max_epochs=1)
        finally:
            torch.set_float32_matmul_precision("highest")
    assert "lower precision" in said(monitor)


@pytest.mark.provokes_internal_error
@pytest.mark.parametrize(
    ("owner", "name", "key"),
    [
        (CapturedPaths, "log10_lipschitz_bound", UPPER),
        (CapturedPaths, "log10_bound_on_norm", "path_norm/log10_l1"),
        (movement, "log10_distance_to", MOVED),
    ],
)
@pytest.mark.parametrize("false_bound", [-9.0, -math.inf])
def test_a_bound_below_its_measurement_is_never_logged(owner, name, key, false_bound, monkeypatch):
    monkeypatch.setattr(owner, name, lambda *_: false_bound)
    with pytest.warns(InternalErrorWarning, match=f"`{key}` is -.*, below"):
        trainer = fit(Classifier(), monitor := PathNormMonitor())
    assert key not in monitor.history[-1].keys() | trainer.callback_metrics.keys()
    assert "lipschitz/log10_measured" in monitor.history[-1]


@pytest.mark.parametrize("rate", [0.0, 1e-15, 1e-13])
def test_a_tight_bound_is_not_taken_for_a_false_one(rate):
    class Creeping(Classifier):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=rate)

    ones = DataLoader([(torch.ones(4, 1), torch.zeros(4, dtype=torch.long))], None)
    fit(Creeping(nn.Linear(1, 2)), monitor := PathNormMonitor(), data=(ones, ones), precision="64-true", max_epochs=4)
    assert all(UPPER in record for record in monitor.history)
