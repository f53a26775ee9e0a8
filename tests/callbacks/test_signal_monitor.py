"""SignalPropagationMonitor's part of the contract, and what is particular to it."""

import copy
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.data import DataLoader

from lightning_bounds import CannotMeasureError, SignalPropagationMonitor, init
from lightning_bounds.dashboard.notes import from_texts
from lightning_bounds.quantities import signals as signal_propagation
from tests.helpers import resuming
from tests.helpers.harness import (
    CLASSES,
    FEATURES,
    TRAIN,
    VAL,
    Classifier,
    MemoryLogger,
    assert_has,
    fit,
    loaders,
    make_trainer,
    mlp,
    said,
    seed_all,
    training_state,
)
from tests.helpers.models import Function
from tests.helpers.ranks import TWO_RANKS, Sharded, whole_state
from tests.helpers.setups import SETUPS, Manual, plain_copy, train
from tests.oracles import gaussian as oracle

pytestmark = pytest.mark.filterwarnings("ignore:Checkpoint directory")
QUICK = ("generators", "pruned and spectral norm", "bf16-mixed", "manual optimisation")


@pytest.fixture
def points(monkeypatch):
    """The examples of each measurement."""
    seen, original = [], signal_propagation.measure_signals

    def spy(graph, stored):
        seen.append(graph.example.args[0].cpu())
        return original(graph, stored)

    monkeypatch.setattr(signal_propagation, "measure_signals", spy)
    return seen


def expected_values(net, x, *, is_frozen=False):
    norms = [name for name, module in net.named_modules() if isinstance(module, nn.BatchNorm1d) and not is_frozen]
    found = oracle.signals(net, x, training=norms)
    groups = ("signal_log10_variance", "signal_correlation", "signal_log10_gradient")
    values = {f"{group}/net.{name}": v for name, row in found.items() for group, v in zip(groups, row, strict=True)}
    first, *_, last = found.values()
    values["signal/log10_variance_growth"], values["signal/correlation"] = last[0] - first[0], last[1]
    values["signal/log10_gradient_growth"] = first[2] - last[2]
    values["signal/chi"] = 10 ** ((first[2] - last[2]) / (len(found) - 1))
    return values


@pytest.mark.parametrize("sanity_steps", [2, 0])
@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.slow] * (n not in QUICK)) for n in SETUPS])
@pytest.mark.may_warn("compiled training step")
def test_right_values_and_identical_training(name, sanity_steps, points):
    setup = SETUPS[name]
    monitor = SignalPropagationMonitor(**setup.schedule)
    _, without = train(setup, [], sanity_steps)
    module, with_monitor = train(setup, [monitor], sanity_steps)
    if "inductor" in name:  # One validation batch runs eagerly, which changes the last bits of its loss.
        without, with_monitor = without[::2], with_monitor[::2]
    assert with_monitor == without
    assert_has(monitor.history[-1], expected_values(plain_copy(module), points[-1], is_frozen="frozen" in name), 1e-4)
    is_unobserved = sanity_steps == 0 and ("compiled" in name or "inductor" in name)
    assert monitor.history[0]["step"] == 0 or is_unobserved
    assert "Skipped" not in said(monitor) or is_unobserved


def manual(net):
    module = Manual()
    module.net = net
    return module


@pytest.mark.parametrize("sanity_steps", [2, 0])
@pytest.mark.parametrize("build", [Classifier, manual])
def test_the_first_record_is_of_the_initial_weights_with_the_prediction(build, sanity_steps, points):
    net, monitor, logger = oracle.stack([FEATURES, 64, 64, 64, CLASSES]), SignalPropagationMonitor(), MemoryLogger()
    init.edge_of_chaos_(net, "tanh")
    initial = copy.deepcopy(net)
    fit(build(net), monitor, num_sanity_val_steps=sanity_steps, max_epochs=1, logger=logger)
    first, last = monitor.history
    assert first["step"] == 0 == logger.series("signal/chi")[0][0]
    assert len(points[0]) == 16
    assert all((TRAIN.tensors[0] == row).all(1).any() for row in points[0])
    assert_has(first, expected_values(initial, points[0]))
    assert {key.replace("/", "_predicted/") for key in last if "/" in key} == first.keys() - last.keys()
    assert "starts critical" in said(monitor)


@pytest.mark.parametrize(("weight_variance", "phase"), [(1e-3, "ordered"), (1e3, "chaotic")])
def test_deep_networks_leave_no_value_missing(weight_variance, phase):
    net, monitor = oracle.stack([FEATURES, *[24] * 39, CLASSES], nn.ReLU), SignalPropagationMonitor()
    init.edge_of_chaos_(net, "relu", weight_variance=weight_variance)
    fit(Classifier(net), monitor, max_steps=1)
    record = monitor.history[0]
    assert len(record) == 3 + 2 * (4 + 3 * 40)
    assert abs(record["signal/log10_variance_growth"]) > 90
    assert record["signal/chi"] == pytest.approx(weight_variance / 2, rel=0.3)
    assert f"starts {phase}" in said(monitor)


def stated_verdict(monitor):
    """The verdict, once its direction and its factor are checked against the logged numbers."""
    phase, change, factor = re.search(r"starts (\w+): .*? norm (\w+) .*? a factor of (\S+) per", said(monitor)).groups()
    growth = monitor.history[0]["signal/log10_gradient_growth"]
    assert factor == f"{monitor.history[0]['signal/chi']:.3g}"
    assert change == ("grows" if growth >= 0 else "shrinks")
    assert {"ordered": growth < -0.15, "critical": abs(growth) <= 1, "chaotic": growth > 0.15}[phase]
    return phase


@pytest.mark.parametrize(
    ("weight_variance", "phase", "advice"),
    [
        (0.5, "ordered", "edge_of_chaos_"),
        (1, "ordered", "Zero padding"),
        (1.2, "ordered", "Zero padding"),
        (1.5 ** (8 / 9), "critical", None),
        (2, "chaotic", "edge_of_chaos_"),
    ],
)
def test_the_verdict_on_a_padded_network_follows_its_numbers(weight_variance, phase, advice):
    """Of two positions, each reads two entries through a filter of three. So chi is 2/3 of the weight variance."""
    layers = [nn.Conv1d(3 if index == 0 else 256, 256, 3, padding=1) for index in range(9)]
    net = nn.Sequential(nn.Unflatten(1, (3, 2)), *layers, nn.Flatten(), nn.Linear(512, CLASSES))
    init.edge_of_chaos_(net, "linear", weight_variance=weight_variance)
    fit(Classifier(net), monitor := SignalPropagationMonitor(), max_steps=1, limit_val_batches=0)
    assert stated_verdict(monitor) == phase
    [note] = [note for note in from_texts(monitor.notes) if note.subject == "start"]
    assert advice in note.advice if advice else not note.advice


def normalised_stack(blocks, norm=nn.BatchNorm1d):
    parts = [part for _ in range(blocks) for part in (norm(32), nn.ReLU(), nn.Linear(32, 32))]
    net = nn.Sequential(nn.Linear(FEATURES, 32), *parts, nn.Linear(32, CLASSES))
    init.edge_of_chaos_(net, "relu")
    return net


@pytest.mark.parametrize("norm", [nn.BatchNorm1d, nn.SyncBatchNorm])
def test_gradients_that_batch_statistics_blow_up_are_seen_and_named(norm, points):
    states, monitor = [], SignalPropagationMonitor()
    for monitors in ([], [monitor]):
        seed_all()
        fit(module := Classifier(normalised_stack(25, norm)), *monitors, max_steps=1, gradient_clip_val=1)
        states.append(training_state(module))
    assert states[0] == states[1]
    seed_all()
    assert_has(monitor.history[0], expected_values(normalised_stack(25), points[0]), 1e-3)
    assert monitor.history[0]["signal/log10_gradient_growth"] > 3
    assert stated_verdict(monitor) == "chaotic"
    assert "statistics of the 16 measured examples" in said(monitor)


@pytest.mark.parametrize("sanity_steps", [2, 0])
@pytest.mark.parametrize("hook", ["on_fit_start", "on_train_start", "on_train_epoch_start"])
def test_a_norm_that_a_hook_freezes_keeps_its_running_statistics(hook, sanity_steps, points):
    module = type("Freezing", (Classifier,), {hook: lambda self: self.net[1].eval()})(normalised_stack(2))
    initial, monitor = copy.deepcopy(module.net), SignalPropagationMonitor()
    fit(module, monitor, max_epochs=1, num_sanity_val_steps=sanity_steps)
    for record, net in zip(monitor.history, (initial, module.net), strict=True):
        variance = oracle.signals(net, points[0], training=["4"])["6"][0]
        assert record["signal_log10_variance/net.6"] == pytest.approx(variance, abs=1e-5)
    assert "use their running statistics: net.1." in said(monitor)


def test_a_stack_that_ends_before_its_fixed_point_is_told_its_own_factor():
    net, monitor = oracle.stack([FEATURES, 64, 64, 64, CLASSES], nn.GELU), SignalPropagationMonitor()
    init.edge_of_chaos_(net, "gelu", weight_variance=1.7, bias_variance=0)
    fit(Classifier(net), monitor, max_steps=1)
    assert "starts ordered" in said(monitor)
    assert f"factor averages {monitor.history[0]['signal_predicted/chi']:.3g}." in said(monitor)


@pytest.mark.slow
@pytest.mark.may_warn("compiled training step")
def test_a_compiled_model_without_a_sanity_check_needs_batch_fn_for_its_initial_weights():
    told, inferring = (
        SignalPropagationMonitor(submodule="net", batch_fn=lambda batch: batch),
        SignalPropagationMonitor(prefix="other/"),
    )
    train(SETUPS["compiled module"], [told, inferring], 0)
    assert told.history[0]["step"] == 0 < inferring.history[0]["step"]
    assert "cannot be watched" in said(inferring)


def test_values_and_the_phase_reach_tensorboard(tmp_path):
    logger = TensorBoardLogger(tmp_path)
    fit(Classifier(mlp(noisy=False)), SignalPropagationMonitor(), logger=logger)
    events = EventAccumulator(logger.log_dir).Reload()
    assert [event.step for event in events.Scalars("signal_correlation/net.2")] == [0, 5, 11]
    assert [event.step for event in events.Scalars("signal_correlation_predicted/net.2")] == [0]
    notes = events.Tensors("notes/SignalPropagationMonitor/text_summary")[-1]
    assert b"starts ordered" in notes.tensor_proto.string_val[0]


def test_other_models_are_measured_and_told_why_nothing_is_predicted():
    monitor, net = SignalPropagationMonitor(), mlp()
    nn.init.zeros_(net[-1].weight)
    fit(Classifier(net), monitor, max_epochs=1)
    assert not any("predicted" in key for key in monitor.history[0])
    assert "signal_correlation/net.0" in monitor.history[0]
    assert "batch_norm in `net.1`" in said(monitor)
    assert "gradient is exactly 0" in said(monitor)
    assert "starts" not in said(monitor)


@pytest.mark.parametrize(
    ("activation", "gain", "reason"),
    [
        (lambda x: torch.sin(300 * x), 1, "too abruptly"),
        (lambda x: (x > 0).float(), 1, "no derivative"),
        (torch.exp, 8, "overflows"),
    ],
)
def test_signals_are_measured_where_the_theory_cannot_be_evaluated(activation, gain, reason):
    seed_all()
    first, second, last = nn.Linear(FEATURES, 8), nn.Linear(8, 8), nn.Linear(8, CLASSES)
    first.weight.data *= gain
    monitor, net = SignalPropagationMonitor(), nn.Sequential(first, Function(activation), second, nn.Tanh(), last)
    fit(Classifier(net), monitor, max_steps=1)
    assert "signal_log10_variance/net.0" in monitor.history[0]
    assert not any("predicted" in key for key in monitor.history[0])
    assert reason in said(monitor)


def test_validate_measures_without_predicting(points):
    monitor, net = SignalPropagationMonitor(), mlp(noisy=False)
    make_trainer(monitor).validate(Classifier(net), loaders()[1], verbose=False)
    assert_has(monitor.history[0], expected_values(net, points[0]))
    assert not any("predicted" in key for key in monitor.history[0])


def test_a_model_that_samples_in_eval_mode_trains_as_before():
    class Noise(nn.Module):
        def __init__(self):
            super().__init__()
            self.generator = torch.Generator().manual_seed(1)

        def forward(self, x):
            return x + torch.randn(x.shape, generator=self.generator).to(x) + torch.randn_like(x)

    states, monitor = [], SignalPropagationMonitor(submodule="net", batch_fn=lambda batch: batch)
    for monitors in ([], [monitor]):
        seed_all()
        module = Classifier(mlp(noisy=False).insert(1, Noise()))
        fit(module, *monitors)
        states.append(training_state(module))
    assert states[0] == states[1]
    assert len(monitor.history) == 3


def test_batches_of_one_example_have_no_correlation():
    monitor = SignalPropagationMonitor()
    fit(Classifier(mlp(noisy=False)), monitor, data=(DataLoader(TRAIN), DataLoader(VAL)), max_steps=1)
    assert "signal/chi" in monitor.history[0]
    assert "hold only one" in said(monitor)


def test_a_model_without_layers_is_refused_before_training():
    with pytest.raises(CannotMeasureError, match="no linear layer"):
        fit(Classifier(nn.LayerNorm(FEATURES)), SignalPropagationMonitor())


def test_a_resumed_run_has_the_history_of_an_unbroken_one(tmp_path):
    unbroken, resumed = SignalPropagationMonitor(), SignalPropagationMonitor()
    resuming.run([unbroken], folder=tmp_path)
    torch.load(tmp_path / "epoch=1.ckpt", weights_only=True)
    resuming.run([resumed], folder=tmp_path / "resumed", ckpt_path=tmp_path / "epoch=1.ckpt")
    assert resumed.history == unbroken.history
    assert [record["step"] for record in resumed.history] == [0, 6, 12, 18, 24]


def sharding():
    return ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)


class SharedStatistics(nn.SyncBatchNorm):
    """Torch's own synchronises only on GPUs. In training mode this one too waits for every rank."""

    def forward(self, x):
        if self.training:
            torch.distributed.all_reduce(x.detach().mean(0))
        return nn.BatchNorm1d.forward(self, x)


class LateSync(Classifier):
    def on_train_start(self):
        self.net[1].__class__ = SharedStatistics  # On the CPU, DDP refuses to wrap a SyncBatchNorm.


SCENARIOS = {
    "ddp": (Classifier, DDPStrategy, 2),
    "ddp, BatchNorm": (Classifier, DDPStrategy, 2),
    "ddp, SyncBatchNorm": (LateSync, DDPStrategy, 0),
    "fsdp, BatchNorm": (Sharded, sharding, 2),
    "ddp, manual": (manual, lambda: DDPStrategy(find_unused_parameters=True), 0),
    "fsdp": (Sharded, sharding, 2),
    "fsdp without sanity check": (Sharded, sharding, 0),
}


def main(folder):
    results = {}
    for name, (build, strategy, sanity_steps) in SCENARIOS.items():
        states, monitor = [], SignalPropagationMonitor()
        for monitors in ([], [monitor]):
            seed_all()
            module = build(mlp(noisy="BatchNorm" in name))
            trainer = fit(module, *monitors, strategy=strategy(), num_sanity_val_steps=sanity_steps, **TWO_RANKS)
            states.append(whole_state(module))
        results[name] = {"states": states, "history": monitor.history, "notes": said(monitor)}
    torch.save(results, Path(folder, f"{trainer.global_rank}.pt"))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


@pytest.mark.slow
def test_two_processes(tmp_path, points):
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    root = Path(__file__).parents[2]
    subprocess.run([sys.executable, *launch, "-m", __name__, tmp_path], cwd=root, timeout=400, check=True)
    first, second = (torch.load(tmp_path / f"{rank}.pt", weights_only=True) for rank in range(2))
    for name, result in first.items():
        seed_all()
        net, alone = mlp(noisy="BatchNorm" in name), SignalPropagationMonitor()
        fit(Classifier(net), alone, accelerator="cpu")
        torch.testing.assert_close(*result["states"], rtol=0, atol=0)
        assert result["history"] == second[name]["history"]
        net.load_state_dict(result["states"][1])
        assert_has(result["history"][-1], expected_values(net, points[0]))
        if name == "fsdp without sanity check":
            assert "only after a sanity check" in result["notes"]
        else:
            assert result["history"][0] == pytest.approx(alone.history[0], abs=1e-5)


if __name__ == "__main__":
    main(sys.argv[1])
