"""Where CUDA or MPS behave unlike the CPU, the values are the CPU's all the same."""

from functools import partial

import pytest
import torch
from lightning.pytorch import Callback
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

import lightning_bounds as lb
from lightning_bounds.isolation import devices
from lightning_bounds.isolation.precision import full_precision
from lightning_bounds.isolation.state import preserved
from tests.helpers.devices import DEVICE, HOST, assert_same, needs_simulator, trained
from tests.helpers.harness import Classifier, blobs

X = blobs(8, 2).tensors[0]
DATA = {"data": (DataLoader(blobs(16, 1), 16), DataLoader(blobs(16, 2), 16)), "max_epochs": 1}


def plain():
    return nn.Sequential(nn.Linear(6, 5), nn.ReLU(), nn.Linear(5, 3))


def assert_trains_alike(device, build, monitor, key, **options):
    found, expected = (trained(place, build, monitor(summary=False), **DATA, **options) for place in (device, HOST))
    assert any(name.startswith(key) for name in expected[-1])
    assert_same(found, expected)


def assert_computes_alike(device, build, function):
    model = build()
    expected = function(model, X)
    assert_same(function(model.to(device), X.to(device)), expected)


def test_moving_and_casting_loses_nothing(device):
    x = torch.tensor([1.5, -2.0])
    assert devices.moved(x.to(device), HOST, torch.float64).tolist() == x.tolist()
    assert devices.moved(x.double(), device, torch.float32).tolist() == x.tolist()
    assert devices.moved(x.double()[0], device, torch.float32).item() == 1.5


def test_tensors_of_any_type_and_layout_travel_together(device):
    matrix = torch.randn(3, 5)
    tensors = [matrix > 0, matrix.T, matrix[0, 1], torch.arange(3), matrix[:0], matrix.half(), matrix[:1, 2]]
    for found in (there := devices.moved_together(tensors, device), devices.moved_together(there, HOST)):
        assert [(t.dtype, t.shape, t.tolist()) for t in found] == [(t.dtype, t.shape, t.tolist()) for t in tensors]
    assert {tensor.device for tensor in there} == {device}


@pytest.mark.parametrize("factor", [1e-30, 1.0])
def test_path_sums_that_underflow_or_lie_far_apart(device, factor):
    """Two branches, of which the one that is smaller by 10^360 on the way ends up deciding the bound."""

    def build():
        scales = [factor] * 12 + [1 / factor] * 13
        layers = [nn.Linear(6, 6, bias=False) for _ in scales]
        for layer, scale in zip(layers, scales, strict=True):
            layer.weight.data = torch.tensor([scale, 1, 1, 1, 1, 0]).diag()
        return nn.Sequential(*layers)

    assert_computes_alike(device, build, lambda *given: (lb.log10_lipschitz_bound(*given), lb.log10_path_norm(*given)))


def test_a_weight_that_is_not_finite_is_named(device):
    model = plain().to(device)
    model[2].weight.data[0, 0] = torch.nan
    for function in (lb.log10_lipschitz_bound, lb.log10_path_norm, lb.log10_sharpness_bound, lb.layer_correlations):
        with pytest.raises(lb.CannotMeasureError, match=r"`2.* contains NaN"):
            function(model, X.to(device))


def test_the_check_for_dependence_on_the_batch_in_float64(device):
    class Counting(nn.Linear):
        def forward(self, x):
            return super().forward(x) * len(x)

    with pytest.raises(lb.UnsupportedModelError, match="rest of its batch"):
        lb.log10_path_norm(Counting(6, 3).to(device), X.to(device))


def test_a_loss_with_weights_for_the_examples(device):
    def loss(module, batch):
        return (functional.cross_entropy(module.net(batch[0]), batch[1], reduction="none") * (batch[1] + 1.0)).mean()

    assert_trains_alike(device, plain, lb.ClassGapMonitor, "class_gap", module=partial(Classifier, loss=loss))


def test_signals_beyond_the_range_of_float32(device):
    def build():
        model = plain()
        model[0].weight.data *= 1e-25
        model[0].bias.data *= 0
        return model

    assert_trains_alike(device, build, lb.SignalPropagationMonitor, "signal")


def test_a_transformer_is_not_refused_for_its_fused_kernel():
    def build():
        layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, activation="gelu", batch_first=True)
        return nn.Sequential(nn.Linear(6, 8), nn.Unflatten(1, (2, 4)), layer, nn.Flatten(), nn.Linear(8, 3))

    history = trained(DEVICE, build, lb.ClassGapMonitor(summary=False), **DATA)
    assert "class_gap/worst" in history[-1]
    assert torch.backends.mha.get_fastpath_enabled()


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.first, self.core, self.last = nn.Linear(6, 6), kind(3, 4), nn.Linear(4, 3)

    def forward(self, x):
        steps, state = self.first(x).view(-1, 2, 3).transpose(0, 1), None
        if isinstance(self.core, nn.RNNBase):
            return self.last(self.core(steps)[0][-1])
        for step in steps:
            state = self.core(step, state)
        return self.last(state[0] if isinstance(state, tuple) else state)


def slope_and_attack(model, x):
    labels = torch.zeros(len(x), dtype=torch.long, device=x.device)
    return lb.log10_measured_slope(model, x), lb.projected_gradient_attack(model, x, labels, 5.0, steps=2).is_robust


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_layers_have_gradients_in_eval_mode(kind):
    assert_computes_alike(DEVICE, partial(Recurrent, kind), slope_and_attack)
    assert_trains_alike(DEVICE, partial(Recurrent, kind), lb.SignalPropagationMonitor, "signal_log10_gradient")
    assert torch.backends.cudnn.enabled


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell])
def test_recurrent_cells_are_bounded(kind, device):
    def measured(model, x):
        bound = lb.log10_lipschitz_bound(model, x, input_bound=2.0)
        return bound, lb.log10_measured_slope(model, x), lb.layer_correlations(model, x)

    assert_computes_alike(device, partial(Recurrent, kind), measured)


@pytest.mark.filterwarnings("error:.*deterministic")
def test_deterministic_mode_with_a_frozen_pooling_layer():
    def build():
        body = nn.Sequential(nn.Linear(6, 9), nn.Unflatten(1, (1, 3, 3)), nn.AdaptiveAvgPool2d(2), nn.Flatten())
        return nn.Sequential(body.requires_grad_(False), nn.Linear(4, 3))

    try:
        assert_trains_alike(DEVICE, build, lb.SignalPropagationMonitor, "signal_log10_gradient", deterministic=True)
        assert_computes_alike(DEVICE, build, slope_and_attack)
        assert torch.are_deterministic_algorithms_enabled()
        assert not torch.is_deterministic_algorithms_warn_only_enabled()
    finally:
        torch.use_deterministic_algorithms(False)


def test_bounds_ignore_tf32():
    def build():
        return nn.Sequential(nn.Linear(6, 300), nn.ReLU(), nn.Linear(300, 300))

    model = build()
    expected = lb.path_magnitude_scores(model, X)["0.weight"]
    torch.set_float32_matmul_precision("high")
    try:
        found = lb.path_magnitude_scores(model.to(DEVICE), X.to(DEVICE))["0.weight"]
    finally:
        torch.set_float32_matmul_precision("highest")
    torch.testing.assert_close(found.cpu(), expected, rtol=2e-5, atol=0)


def test_full_precision_switches_off_the_devices_autocast():
    with torch.autocast(DEVICE.type, torch.float16), full_precision():
        assert not torch.is_autocast_enabled(DEVICE.type)


def test_full_precision_reaches_cudnns_recurrent_layers(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    with full_precision():
        assert torch.backends.cudnn.rnn.fp32_precision != "tf32"
    assert torch.backends.cudnn.rnn.fp32_precision == "tf32"


def test_a_seed_reaches_the_devices_generator():
    def drawn(seed):
        with preserved(devices=[DEVICE], seed=seed):
            return torch.rand(3, device=DEVICE).tolist()

    first = drawn(0)
    torch.rand(1, device=DEVICE)
    assert drawn(0) == first != drawn(1)


class Augmenting(Classifier):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return [batch[0] + 1e-3 * torch.randn_like(batch[0]), batch[1]]


@pytest.mark.may_warn("are augmented")
def test_augmentation_on_the_device_is_noticed():
    history = trained(DEVICE, plain, lb.ClassGapMonitor(summary=False), module=Augmenting, **DATA)
    assert history[-1]["class_gap_probe/augmented"] == 1
    with pytest.raises((lb.CannotMeasureError, lb.ConfigurationError), match="augment"):
        trained(DEVICE, plain, lb.PacBayesMonitor(summary=False), module=Augmenting, **DATA)


@needs_simulator
@pytest.mark.may_warn("are augmented")
def test_monitors_leave_training_and_the_devices_generator_alone(device):
    def after(monitor):
        modules = []
        trained(device, lambda: modules.append(Augmenting()) or modules[0], monitor, module=lambda m: m, **DATA)
        return [weight.tolist() for weight in modules[0].state_dict().values()], torch.rand(2, device=device).tolist()

    assert after(lb.BoundsMonitor(every_n_train_steps=1, summary=False)) == after(Callback())
