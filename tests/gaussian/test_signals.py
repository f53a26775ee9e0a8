import itertools
import math
import re
from functools import partial

import pytest
import torch
from torch import nn

from lightning_bounds import CannotMeasureError, init
from lightning_bounds.gaussian.batch_statistics import with_batch_statistics
from lightning_bounds.gaussian.plain_stack import plain_stack
from lightning_bounds.gaussian.prediction import SignalPhase, phase_of, predicted_signals
from lightning_bounds.gaussian.signals import measure_signals
from lightning_bounds.gaussian.verdict import Growth, Theory, verdict
from lightning_bounds.graph.adjacency import find_layers
from lightning_bounds.graph.capture import Network
from lightning_bounds.graph.inputs import Arguments
from tests.oracles import gaussian as oracle
from tests.oracles.gaussian import stack


class Custom(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            self.add_module(name, part)

    def forward(self, x):
        return self.function(self, x)


def traced(model, x):
    return Network(model).trace(Arguments.of(x))


def table(signals):
    return torch.tensor(list(vars(signals).values()), dtype=torch.float64).T


def residual():
    return Custom(lambda m, x: x + m.inner(x), inner=stack([6, 9, 6], nn.ReLU))


def two_layers(between):
    return nn.Sequential(nn.Linear(6, 6), between, nn.Linear(6, 3))


def cnn(*between):
    return nn.Sequential(nn.Conv2d(2, 4, 3), *between, nn.ReLU(inplace=True), nn.Flatten(), nn.LazyLinear(3))


ROWS, IMAGES = partial(torch.randn, 5, 6), partial(torch.randn, 5, 2, 6, 6)
MODELS = {
    "plain": (lambda: stack([6, 8, 8, 3]), ROWS, None),
    "frozen": (lambda: stack([6, 8, 3]).requires_grad_(False), ROWS, None),
    "dropout": (lambda: two_layers(nn.Sequential(nn.PReLU(), nn.Dropout())), ROWS, None),
    "convolutional": (cnn, IMAGES, None),
    "residual": (lambda: nn.Sequential(residual(), residual(), nn.Linear(6, 3)), ROWS, "bypasses `0.inner.0`"),
    "BatchNorm": (lambda: cnn(nn.BatchNorm2d(4)), IMAGES, "batch_norm in `1`"),
    "LayerNorm": (lambda: two_layers(nn.LayerNorm(6, elementwise_affine=False)), ROWS, "layer_norm in `1`"),
    "pooling": (lambda: cnn(nn.MaxPool2d(2)), IMAGES, "max_pool2d in `1`"),
    "running sum": (lambda: two_layers(Custom(lambda _, x: x.cumsum(-1))), ROWS, "cumsum in `1`"),
    "grouped": (lambda: cnn(nn.Conv2d(4, 4, 1, groups=2)), IMAGES, "grouped"),
    "tokens": (lambda: nn.Sequential(nn.Embedding(9, 6), stack([6, 8, 3])), lambda: torch.randint(9, (5, 4)), "tokens"),
}


@pytest.mark.parametrize("name", MODELS)
def test_measured_on_any_model_and_predicted_only_for_plain_ones(name, device):
    build, inputs, obstacle = MODELS[name]
    model, x = build(), inputs()
    model(x)
    expected = torch.tensor(list(oracle.signals(model, x).values()), dtype=torch.float64)
    graph = traced(model.to(device), x.to(device))
    with torch.inference_mode():
        torch.testing.assert_close(table(measure_signals(graph)), expected, atol=1e-5, rtol=0)
    assert all(parameter.grad is None for parameter in model.parameters())
    if obstacle is None:
        assert table(predicted_signals(plain_stack(graph))).isfinite().all()
    else:
        with pytest.raises(CannotMeasureError, match=obstacle):
            plain_stack(graph)


@pytest.mark.parametrize("steps", [3, 5])
@pytest.mark.parametrize("merges", [False, True])
def test_examples_are_found_when_time_comes_first(steps, merges):
    def forward(module, x):
        x = x.transpose(0, 1)
        return module.layer(x.flatten(0, 1) if merges else x)

    model, x = Custom(forward, layer=nn.Linear(6, 4)), torch.randn(5, steps, 6)
    expected = oracle.signals(model.layer, x)[""][1]
    assert measure_signals(traced(model, x)).correlation == pytest.approx([expected], abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["resnet18", "transformer", "lstm"])
def test_real_architectures(name):
    if name == "resnet18":
        model, x = pytest.importorskip("torchvision").models.resnet18(), torch.randn(4, 3, 32, 32)
    elif name == "transformer":
        model, x = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), torch.randn(4, 4, 8)
    else:
        parts = {"stem": nn.Linear(6, 6), "lstm": nn.LSTM(6, 8, batch_first=True), "head": nn.Linear(8, 3)}
        model, x = Custom(lambda m, x: m.head(m.lstm(m.stem(x))[0][:, -1]), **parts), torch.randn(4, 7, 6)
    graph = traced(model, x)
    found = dict(zip((layer.name for layer in find_layers(graph)), table(measure_signals(graph)).tolist(), strict=True))
    assert torch.tensor(list(found.values())).isfinite().all()
    for layer, expected in oracle.signals(model, x).items():
        assert found[layer] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("norm", [nn.BatchNorm2d, partial(nn.InstanceNorm2d, affine=True, track_running_stats=True)])
@pytest.mark.parametrize("training", [[], ["1"], ["1", "3.norm"]])
def test_norms_in_training_mode_use_the_statistics_of_their_input(norm, training, device):
    block = Custom(lambda m, x: x + m.norm(m.layer(x)), layer=nn.Conv2d(4, 4, 1), norm=norm(4))
    model, x = cnn(norm(4), nn.Tanh(), block), IMAGES()
    model(3 * x + 1)
    expected = torch.tensor(list(oracle.signals(model, x, training=training).values()), dtype=torch.float64)
    before = {name: tensor.tolist() for name, tensor in model.state_dict().items()}
    found = with_batch_statistics(traced(model.to(device), x.to(device)), list(map(model.get_submodule, training)))
    torch.testing.assert_close(table(measure_signals(found.graph)), expected, atol=1e-5, rtol=0)
    assert (found.switched, found.switched + found.frozen) == (training, ["1", "3.norm"])
    assert {name: tensor.tolist() for name, tensor in model.state_dict().items()} == before


def test_norms_whose_mode_decides_nothing_keep_their_running_statistics():
    fixed = Custom(lambda m, x: nn.functional.batch_norm(x, m.mean, m.mean + 1))
    fixed.register_buffer("mean", torch.rand(6))
    for model, x in ((two_layers(fixed), ROWS()), (two_layers(nn.BatchNorm1d(6)), ROWS()[:1])):
        found = with_batch_statistics(graph := traced(model, x), list(model.modules()))
        assert (found.unswitched, found.graph.outputs) == (["1"], graph.outputs)


@pytest.mark.parametrize(
    ("steps", "factors"), [(1, (0.6, 0.7, 1.4, 1.6)), (20, (0.94, 0.96, 1.04, 1.06)), (1000, (0.997, 0.998, 1, 1.003))]
)
def test_the_limits_of_critical(steps, factors):
    phases = [Growth(steps * math.log10(factor), 0, steps).phase() for factor in factors]
    assert phases == ["ordered", "critical", "critical", "chaotic"]
    assert all(verdict(Growth(size, 0, steps), None) == ("", "") for size in (-math.inf, math.nan))


@pytest.mark.parametrize("limit", [SignalPhase("ordered", 0.5), SignalPhase("critical", 1), SignalPhase("chaotic", 2)])
@pytest.mark.parametrize("is_padded", [False, True])
def test_no_theory_overrules_the_measured_numbers(limit, is_padded):
    for size, steps, predicted in itertools.product((-9, -1.1, -0.4, 0, 0.4, 1.1, 9), (1, 2, 50), (-5, 0, 5)):
        text, advice = verdict(Growth(size, 0, steps), Theory(Growth(predicted, 0, steps), limit, is_padded))
        is_small = abs(size) < 1 and steps == 50
        phase = "critical" if is_small or not size else "ordered" if size < 0 else "chaotic"
        assert re.findall("ordered|critical|chaotic", text + advice) == [phase]
        assert ("edge_of_chaos_" in advice) == (phase == limit.name != "critical")


def test_an_operator_without_a_derivative_ends_the_gradient_and_nothing_else():
    found = measure_signals(traced(two_layers(Custom(lambda _, x: torch.special.zeta(x.abs() + 2, 2.0))), ROWS()))
    assert table(found).isnan().tolist() == [[False, False, True]] * 2


def test_shapes_that_depend_on_the_examples_cost_only_the_correlation():
    def forward(module, x):
        return module.layer(x[x[:, 0, 0] > 0].reshape(2, 2, 2, 6))

    x = torch.randn(2, 8, 6)
    x[:, 0, 0] = torch.tensor([1, -1])
    found = measure_signals(traced(Custom(forward, layer=nn.Linear(6, 3)), x))
    assert table(found).isnan().tolist() == [[False, True, False]]


def test_shared_and_constant_weights_get_no_prediction():
    layer, constant = nn.Linear(6, 6), stack([6, 30, 3])
    nn.init.constant_(constant[0].weight, 0.1)
    for model, obstacle in ((nn.Sequential(layer, nn.Tanh(), layer), "more than once"), (constant, "not centred")):
        with pytest.raises(CannotMeasureError, match=obstacle):
            plain_stack(traced(model, ROWS()))


def wide_cnn():
    options = [{"padding": 1}, {"padding": 1, "stride": 2}, {"padding": 2, "dilation": 2}]
    layers = [nn.Conv2d(192 if index else 2, 192, 3, **option) for index, option in enumerate(options)]
    return nn.Sequential(*(part for layer in layers for part in (layer, nn.Tanh())), nn.Flatten(), nn.Linear(1728, 400))


@pytest.mark.parametrize(
    ("build", "inputs", "ensemble"),
    [
        (lambda: stack([6, *[700] * 5]), ROWS, "normal"),
        (lambda: stack([6, 900, 500, 900, 700], nn.ReLU).append(nn.ReLU()), ROWS, "block_sparse"),
        (lambda: stack([6, *[700] * 4], lambda: Custom(lambda _, x: x * torch.sigmoid(1.7 * x))), ROWS, "uniform"),
        (wide_cnn, IMAGES, "normal"),
    ],
)
def test_wide_networks_do_what_is_predicted(build, inputs, ensemble):
    model = build()
    init.edge_of_chaos_(model, "linear", weight_variance=3, bias_variance=0.1, ensemble=ensemble, keep_structure=True)
    graph = traced(model, inputs())
    torch.testing.assert_close(
        table(predicted_signals(plain_stack(graph))), table(measure_signals(graph)), atol=0.08, rtol=0
    )


@pytest.mark.parametrize(
    ("activation", "bias_variance", "weight_variances"),
    [(nn.Tanh, 0.05, (1.3, None, 2.3)), (nn.ReLU, 0, (1.7, None, 2.3))],
)
def test_the_phase(activation, bias_variance, weight_variances):
    model, found = stack([6, *[128] * 6, 3], activation), []
    for weight_variance in weight_variances:
        point = init.edge_of_chaos_(model, activation, weight_variance=weight_variance, bias_variance=bias_variance)
        found.append(phase_of(plain_stack(traced(model, ROWS()))))
        assert found[-1].chi == pytest.approx(point.chi, abs=0.025)
    assert [phase.name for phase in found] == ["ordered", "critical", "chaotic"]


@pytest.mark.parametrize("power", [-20, 20])
def test_signals_far_beyond_float64_are_exact(power):
    """Scaling every weight of a ReLU network without biases shifts the logarithms and changes nothing else."""
    model, x = stack([6, *[24] * 40], nn.ReLU, bias=False), ROWS()
    init.edge_of_chaos_(model, "relu")

    def both():
        graph = traced(model, x)
        return torch.stack([table(measure_signals(graph)), table(predicted_signals(plain_stack(graph)))])

    expected = both()
    for layer in model[::2]:
        layer.weight.data *= 10.0**power
    expected[..., 0] += 2 * power * torch.arange(1, 41)
    expected[..., 2] += 2 * power * torch.arange(39, -1, -1)
    torch.testing.assert_close(both(), expected, atol=1e-4, rtol=0)


def test_a_bias_brings_a_faded_signal_back():
    model, x = stack([6, *[8] * 9], nn.Tanh), ROWS()
    for layer in model[:14:2]:
        layer.weight.data *= 1e-20
        layer.bias.data *= 0
    expected = torch.tensor(list(oracle.signals(model, x).values()), dtype=torch.float64)
    assert expected[6, 0] < -280 < -3 < expected[7, 0]
    graph = traced(model, x)
    torch.testing.assert_close(table(measure_signals(graph)), expected)
    assert predicted_signals(plain_stack(graph)).log10_variance[7] == pytest.approx(
        math.log10(model[14].bias.detach().square().mean())
    )
