"""What reaches TensorBoard's files and the terminal."""

import re
from itertools import count

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.loggers import TensorBoardLogger
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout
from torch import nn

from lightning_bounds import BoundsMonitor, ClassGapMonitor, MonitorWarning, PathNormMonitor, figures
from lightning_bounds.dashboard.keys import HEADLINES
from lightning_bounds.reporting import media
from tests.helpers.harness import Classifier, fit, mlp, seed_all, training_state
from tests.helpers.models import Function


@pytest.fixture
def drawn(monkeypatch):
    """The length of the history at each drawing, of one small figure."""
    lengths = []

    def figure(history):
        from matplotlib.figure import Figure

        lengths.append(len(history))
        return Figure((1, 1))

    monkeypatch.setattr(figures, "__all__", ["class_gap_bars"])
    monkeypatch.setattr(figures, "class_gap_bars", figure)
    return lengths


def read(logger):
    return EventAccumulator(logger.log_dir, tensor_size_guidance={"scalars": 0, "text": 0}).Reload()


def last_text(events, tag):
    return events.Tensors(f"{tag}/text_summary")[-1].tensor_proto.string_val[0].decode()


def test_two_monitors_share_one_layout_and_every_tag_is_described(tmp_path, drawn):
    logger = TensorBoardLogger(tmp_path, prefix="run")
    monitors = PathNormMonitor(prefix="a+", certified_radius=0.1), ClassGapMonitor(class_names=["x/y", "(", "z"])
    fit(Classifier(), *monitors, logger=logger)
    events = read(logger)
    scalars = events.PluginTagToContent("scalars")
    stored = events.Tensors("custom_scalars__config__")[-1].tensor_proto.string_val[0]
    charts = {chart.title: chart for category in Layout.FromString(stored).category for chart in category.chart}
    patterns = charts["Lipschitz bound above measured slope (log10) [run-a+]"].multiline.tag
    assert [[tag for tag in scalars if re.match(pattern, tag)] for pattern in patterns] == [
        [f"run-a+{key}"] for key in ("lipschitz/log10_upper", "lipschitz/log10_measured")
    ]
    (band,) = charts["x/y"].margin.series
    assert (band.value, band.lower, band.upper) == tuple(f"run-class_gap_error{e}/x/y" for e in ("", "_low", "_high"))
    for monitor, prefix in zip(monitors, ("run-a+", "run-"), strict=True):
        for key in monitor.history[-1].keys() & HEADLINES.keys():
            assert HEADLINES[key].kind in events.SummaryMetadata(prefix + key).summary_description.lower()
            assert len(events.Tensors(prefix + key)) == sum(key in record for record in monitor.history)
    assert "**Class gaps.**" in last_text(events, "run-findings/ClassGapMonitor")


def test_figures_leave_training_as_it_is(tmp_path):
    states = []
    for monitors in ([], [BoundsMonitor()]):
        seed_all()
        fit(module := Classifier(), *monitors, logger=(logger := TensorBoardLogger(tmp_path)), max_epochs=1)
        states.append(training_state(module))
    assert states[0] == states[1]
    assert {"figures/class_gap_bars", "figures/lipschitz_growth"} < read(logger).PluginTagToContent("images").keys()


def test_figures_take_a_fixed_share_of_the_time(tmp_path, drawn, monkeypatch):
    # Reading the clock takes a second, and an epoch 200: a drawing of one second is due after 500.
    clock, epochs = count(), []
    monkeypatch.setattr(media, "perf_counter", lambda: next(clock) + 200 * len(epochs))
    each_epoch = LambdaCallback(on_train_epoch_start=lambda *_: epochs.append(1))
    fit(Classifier(), each_epoch, ClassGapMonitor(), logger=TensorBoardLogger(tmp_path), max_epochs=8)
    assert drawn == [1, 4, 7, 8]


@pytest.mark.provokes_internal_error
def test_a_figure_that_fails_costs_no_scalar_and_no_training(tmp_path, monkeypatch):
    monkeypatch.setattr(figures, "alignment_by_epoch", lambda history: 1 / 0)
    with pytest.warns(MonitorWarning, match="(?s)Skipped the figures.*internal error.*ZeroDivisionError"):
        fit(Classifier(), BoundsMonitor(), logger=(logger := TensorBoardLogger(tmp_path)))
    assert len(read(logger).Tensors("class_gap/worst")) == 2


def test_a_skipped_measurement_is_among_the_findings(tmp_path, drawn, capsys):
    net = nn.Sequential(mlp(), Function(lambda x: x + x.exp()))
    with pytest.warns(MonitorWarning, match="aten.exp"):
        fit(Classifier(net), BoundsMonitor(), logger=(logger := TensorBoardLogger(tmp_path)), max_epochs=1)
    assert re.search(
        r"Not measured.* Skipped the Lipschitz.*aten.exp", last_text(read(logger), "findings/BoundsMonitor")
    )
    assert "aten.exp" in capsys.readouterr().out


@pytest.mark.parametrize("summary", [True, False])
def test_a_table_ends_the_run_unless_it_is_turned_off(summary, capsys):
    fit(Classifier(), BoundsMonitor(summary=summary, class_names=["[red]", "b", "c"]))
    printed = capsys.readouterr().out
    assert (printed.count("lipschitz/log10_upper"), "[red]" in printed, bool(printed)) == (summary,) * 3


def test_the_layers_factors_multiply_to_the_bound():
    net = nn.Sequential(nn.Linear(6, 4), nn.ReLU(), nn.Linear(4, 5), nn.Sigmoid(), nn.Linear(5, 3))
    fit(Classifier(net), monitor := PathNormMonitor(), max_epochs=1)
    first = net[0].weight.abs().sum(1)
    second = net[2].weight.abs() @ first / 4
    bound = (net[4].weight.abs() @ second).sum()
    expected = torch.stack([first.max(), second.max() / first.max(), bound / second.max()]).log10().tolist()
    assert [monitor.history[0][f"lipschitz_log10_growth/net.{i}"] for i in (0, 2, 4)] == pytest.approx(
        expected, abs=1e-6
    )
