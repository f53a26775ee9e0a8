import copy
import pickle
from functools import partial
from itertools import pairwise
from statistics import fmean

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

from lightning_bounds import (
    BoundsMonitor,
    CannotMeasureError,
    cross_layer_penalty,
    layer_correlations,
    path_norm_penalty,
    within_layer_penalty,
)
from lightning_bounds.correlation import estimators
from lightning_bounds.graph.capture import Network
from tests.helpers.harness import Classifier, fit, mlp, seed_all, training_state
from tests.helpers.models import Function, ResidualNet
from tests.oracles import correlation as oracle

PENALTIES = {"cross": cross_layer_penalty, "squared": partial(cross_layer_penalty, squared=True)}
PENALTIES["within"] = within_layer_penalty


def stack(*sizes):
    return nn.Sequential(*(nn.Linear(a, b) for a, b in pairwise(sizes))), torch.randn(3, sizes[0])


def logged(model, x):
    found = layer_correlations(model, x)
    alignments = list(found.alignment.values()) or [0.0]
    squares = [value**2 for value in alignments]
    return {"cross": fmean(alignments), "squared": fmean(squares), "within": fmean(found.within_layer.values() or [0])}


def assert_agree(model, x, tolerance=1e-5):
    for name, expected in logged(model, x).items():
        model.zero_grad()
        (value := PENALTIES[name](model, x)).backward()
        assert value.item() == pytest.approx(expected, abs=tolerance)
        assert all(p.grad.isfinite().all() for p in model.parameters() if p.grad is not None)


def convolutions():
    layers = [nn.Conv2d(2, 6, 3), nn.Conv2d(6, 6, 3, groups=3), nn.Conv2d(6, 6, 1, groups=6), nn.Conv2d(6, 8, 1)]
    layers += [nn.ConvTranspose2d(8, 5, 2), nn.Flatten(), nn.Linear(20, 3)]
    return nn.Sequential(*layers), torch.randn(2, 2, 5, 5)


def reparametrized():
    model, x = stack(5, 8, 7, 4)
    prune.ln_structured(model[0], "weight", 2, n=2, dim=0)
    parametrizations.spectral_norm(model[1]), parametrizations.weight_norm(model[2])
    return model, x


MODELS = {
    "stack": lambda: stack(5, 8, 3, 7, 4),
    "residual": lambda: (ResidualNet(6), torch.randn(2, 1, 8, 8)),
    "convolutions": convolutions,
    "reparametrized": reparametrized,
    "reused": lambda: (Function(lambda x, a, b: b(a(a(a(x)))), nn.Linear(6, 6), nn.Linear(6, 3)), torch.randn(2, 6)),
}


@pytest.mark.parametrize("name", MODELS)
def test_values_are_the_logged_ones(name, device):
    model, x = MODELS[name]()
    assert_agree(model.to(device), x.to(device))


def test_wide_layers_are_sampled_as_the_logged_ones_are(monkeypatch):
    monkeypatch.setattr(estimators, "MAX_UNITS", 10)
    assert_agree(*stack(5, 40, 30, 4))


def test_gradients_are_those_of_the_definitions():
    model, x = stack(3, 5, 3)
    first, second = (layer.double().weight for layer in model)
    definitions = {
        "cross": lambda: oracle.alignment(first.data, second.data.T),
        "within": lambda: fmean(oracle.mean_absolute_cosine(weight.data) for weight in (first, second)),
    }
    for name, definition in definitions.items():
        gradients = torch.autograd.grad(PENALTIES[name](model, x.double()), (first, second))
        for weight, gradient in zip((first, second), gradients, strict=True):
            direction, values = torch.randn_like(weight), []
            for step in (1e-6, -2e-6, 1e-6):
                weight.data += step * direction
                values.append(definition())
            assert (gradient * direction).sum().item() == pytest.approx((values[0] - values[1]) / 2e-6, abs=1e-7)


@pytest.mark.parametrize("factor", [0, 1e-42, 1e-25, 1e25])
@pytest.mark.parametrize("units", [2, 6, 8])
def test_dead_and_extreme_units_keep_the_value_right_and_the_gradient_finite(units, factor):
    model, x = stack(5, 8, 8, 4)
    model[0].weight.data[:units] *= factor
    model[2].weight.data[:, -units:] *= factor
    assert_agree(model, x)


@pytest.mark.parametrize("initialise", [nn.init.orthogonal_, nn.init.ones_, nn.init.zeros_])
def test_undefined_pairs_count_as_none(initialise):
    model, x = stack(64, 64, 64)
    for layer in model:
        initialise(layer.weight)
    assert layer_correlations(model, x).alignment == {}
    assert_agree(model, x)


@pytest.mark.parametrize("penalty", [*PENALTIES.values(), path_norm_penalty])
def test_autocast_changes_nothing(penalty):
    model, x = stack(5, 8, 4)
    expected = penalty(copy.deepcopy(model), x)
    with torch.autocast("cpu", torch.bfloat16):
        value = penalty(model, x.bfloat16())
    value.backward()
    assert torch.equal(value, expected)
    assert model[0].weight.grad.any()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_weights(dtype):
    model, x = stack(5, 8, 4)
    model[0].weight.data[0] = 1e-7
    assert_agree(model.to(dtype), x.to(dtype))


def test_one_capture_serves_both_until_the_model_changes(monkeypatch):
    captures, capture = [], Network.capture
    monkeypatch.setattr(Network, "capture", lambda *args: (captures.append(1), capture(*args))[1])
    model, x = stack(5, 8, 8, 4)
    with torch.inference_mode():
        cross_layer_penalty(model, x)
    for _ in range(3):
        sum(penalty(model, x) for penalty in (*PENALTIES.values(), path_norm_penalty)).backward()
    assert len(captures) == 2
    assert b"lightning_bounds" not in pickle.dumps(model)
    prune.l1_unstructured(model[1], "weight", 0.5)
    assert_agree(model, x)


def test_nothing_to_penalise_is_an_error():
    with pytest.raises(CannotMeasureError, match="no cross-layer correlation"):
        cross_layer_penalty(*stack(5, 3, 4))
    with pytest.raises(CannotMeasureError, match="no within-layer correlation"):
        within_layer_penalty(*stack(5, 1))


def trained(penalty, *monitors, wrap=lambda module: module, **options):
    def plain(self, batch):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    seed_all()
    module = Classifier(mlp(), lambda self, batch: plain(self, batch) + penalty(self.net, batch[0]), plain)
    fit(wrap(module), *monitors, **options)
    return module


@pytest.mark.parametrize("name", PENALTIES)
def test_one_line_in_a_training_step_lowers_what_a_monitor_logs(name):
    options = {"precision": "bf16-mixed", "num_sanity_val_steps": 0}
    baseline = logged(trained(lambda *_: 0, **options).net, torch.zeros(1, 6))[name]
    expected = training_state(trained(PENALTIES[name], **options))
    module = trained(PENALTIES[name], monitor := BoundsMonitor(), **options)
    assert training_state(module) == expected
    value = monitor.history[-1]["within_layer/correlation" if name == "within" else "cross_layer/alignment"]
    assert (value**2 if name == "squared" else value) < baseline - 0.2 * abs(baseline)


@pytest.mark.slow
@pytest.mark.parametrize("penalty", [cross_layer_penalty, within_layer_penalty, path_norm_penalty])
def test_a_compiled_step(penalty):
    torch.compiler.reset()
    compiled = trained(penalty, wrap=partial(torch.compile, backend="eager"))
    torch.testing.assert_close(compiled.state_dict(), trained(penalty).state_dict())
