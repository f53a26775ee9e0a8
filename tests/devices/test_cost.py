"""What `BoundsMonitor()` costs an accelerator: memory, and waits of the host."""

import gc

import pytest
import torch
from lightning.pytorch import Callback
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchvision.models import resnet18

import lightning_bounds as lb
from tests.helpers import devices
from tests.helpers.devices import DEVICE, HOST, assert_same, needs_simulator, peak_bytes, trained
from tests.helpers.harness import Classifier

ALL_KEYS = {
    *("lipschitz/log10_upper", "lipschitz/log10_measured", "path_norm/log10_l2", "path_metric/log10_upper"),
    *("output_change/log10_measured", "cross_layer/alignment", "class_gap/worst"),
}


class PlainDescent(Classifier):
    """An optimizer without state leaves the monitor the least room."""

    def configure_optimizers(self):
        return torch.optim.SGD([weight for weight in self.parameters() if weight.requires_grad], lr=1e-3)


def full_resnet():
    return resnet18(num_classes=3)


def narrow_resnet():
    """ResNet-18 with a sixteenth of the channels."""
    model = full_resnet()
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            inputs = 3 if module is model.conv1 else module.in_channels // 16
            module.weight = nn.Parameter(4 * module.weight.data[: module.out_channels // 16, :inputs])
        elif isinstance(module, nn.BatchNorm2d):
            module.__init__(module.num_features // 16)
    model.fc = nn.Linear(32, 3)
    return model


def convolutions():
    """Its activations outweigh its weights."""
    blocks = [part for _ in range(4) for part in (nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(True))]
    return nn.Sequential(nn.Conv2d(3, 8, 1), *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3))


def two_epochs(device, build, callback, *, batch_size, side=32, batches=1, module=PlainDescent, is_frozen=False):
    def built():
        model = build().requires_grad_(not is_frozen)
        list(model.children())[-1].requires_grad_()
        return model

    count = max(16, batches * batch_size)
    images = torch.rand(count, 3, side, side, generator=torch.Generator().manual_seed(0))
    loader = DataLoader(TensorDataset(images, torch.arange(count) % 3), batch_size)
    return trained(device, built, callback, module=module, data=(loader, loader), limit_val_batches=batches)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("build", "is_frozen", "batch_size", "side"),
    [
        (full_resnet, True, 4, 32),
        (convolutions, False, 16, 16),
        slow(full_resnet, False, 4, 32),
        slow(full_resnet, False, 32, 32),
        *(slow(full_resnet, True, *size) for size in ((32, 32), (4, 128), (16, 128), (32, 224))),
    ],
)
def test_the_peak_memory_is_near_that_of_training(build, is_frozen, batch_size, side):
    monitor, options = lb.BoundsMonitor(summary=False), {"batch_size": batch_size, "side": side, "is_frozen": is_frozen}
    alone = peak_bytes(lambda: two_epochs(DEVICE, build, Callback(), **options))
    monitored = peak_bytes(lambda: two_epochs(DEVICE, build, monitor, **options))
    assert monitor.history[-1].keys() >= ALL_KEYS
    assert monitored <= 1.25 * alone


@needs_simulator
def test_beside_the_models_own_passes_the_monitor_holds_two_large_batches(monkeypatch):
    for module in ("discovery.recording", "engine.held_out"):
        monkeypatch.setattr(f"lightning_bounds.{module}.LARGE_BYTES", 1 << 16)
    held = []

    def note(pool, inputs):
        if len(inputs[0]) == 256:
            held.append(devices.simulator.state.live_bytes)

    def build():
        (pool := nn.AdaptiveAvgPool2d(1)).register_forward_pre_hook(note)
        return nn.Sequential(pool, nn.Flatten(), nn.Linear(3, 3))

    most = []
    for callback in (Callback(), lb.BoundsMonitor(summary=False)):
        gc.collect()
        held.clear()
        two_epochs(DEVICE, build, callback, batch_size=256, side=16, batches=2)
        most.append(max(held))
    assert most[1] - most[0] < 1.1 * (2 * 256 + 16) * 3 * 16 * 16 * 4


@needs_simulator
def test_between_measurements_one_batch_and_the_probe_points_stay_on_the_device():
    held = []

    class Noting(PlainDescent):
        def on_train_epoch_start(self):
            gc.collect()
            held.append(devices.simulator.state.live_bytes)

    def build():
        return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 3))

    for callback in (Callback(), lb.BoundsMonitor(summary=False)):
        two_epochs(DEVICE, build, callback, batch_size=64, side=16, module=Noting)
    _, alone, _, monitored = held
    assert monitored - alone < 1.1 * (64 + 16) * 3 * 16 * 16 * 4


@needs_simulator
def test_after_the_run_the_monitor_holds_nothing_on_the_device():
    held, callbacks = [], (Callback(), lb.BoundsMonitor(summary=False))
    for callback in callbacks:  # Lightning leaves the optimizer's tensors behind any callback's `log`.
        gc.collect()
        before = devices.simulator.state.live_bytes
        two_epochs(DEVICE, convolutions, callback, batch_size=8, side=4)
        gc.collect()
        held.append(devices.simulator.state.live_bytes - before)
    assert callbacks[1].history[-1].keys() >= ALL_KEYS
    assert held[1] == held[0]


def test_blocks_and_chunks_give_the_cpus_values(monkeypatch):
    monkeypatch.setattr("lightning_bounds.isolation.devices._SMALLEST_BLOCK", 200)
    found, expected = (
        two_epochs(device, convolutions, lb.BoundsMonitor(summary=False), batch_size=8, side=4)
        for device in (DEVICE, HOST)
    )
    assert_same(found, expected)


@needs_simulator
@pytest.mark.parametrize("build", [narrow_resnet, slow(full_resnet)])
def test_a_measurement_of_resnet18_makes_few_syncs(build):
    class Counting(PlainDescent):
        def on_train_epoch_start(self):
            devices.simulator.state.syncs.clear()

    history = two_epochs(DEVICE, build, lb.BoundsMonitor(summary=False), batch_size=16, batches=2, module=Counting)
    assert history[-1].keys() >= ALL_KEYS
    syncs = devices.simulator.state.syncs
    assert 0 < syncs.total() <= 150, syncs.most_common(10)


@needs_simulator
@pytest.mark.parametrize("has_zeros", [False, True])
def test_the_path_norm_penalty_makes_at_most_two_syncs_a_step(has_zeros):
    model, x = resnet18(zero_init_residual=has_zeros), torch.zeros(2, 3, 32, 32)
    expected = lb.path_norm_penalty(model, x).item()
    model, x = model.to(DEVICE), x.to(DEVICE)
    lb.path_norm_penalty(model, x)
    (syncs := devices.simulator.state.syncs).clear()
    (penalty := lb.path_norm_penalty(model, x)).backward()
    assert 0 < syncs.total() <= 2, syncs
    assert penalty.item() == pytest.approx(expected)
