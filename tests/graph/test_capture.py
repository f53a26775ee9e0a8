"""Ways in which a recorded graph can differ from its model."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from lightning_bounds import (
    PathGraph,
    UnsupportedModelError,
    layer_correlations,
    log10_lipschitz_bound,
    log10_measured_slope,
    log10_path_norm,
)
from lightning_bounds.errors import UserCodeError
from lightning_bounds.graph.nodes import evaluate
from lightning_bounds.graph.tracer import Tracer
from tests.helpers.models import Function, ResidualNet, with_ones

X = torch.zeros(1, 4)


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (lambda x: x * 100 if x[x < 0].numel() else x * 1, "data-dependent"),
        (lambda x: x * (1 + len(torch.nonzero(x > 1))), "data-dependent"),
        (lambda x: x + torch.relu(torch.tensor([x.sum()]) - 500), "outside torch"),
        (lambda x: x * len(x), "rest of its batch"),
    ],
)
def test_hidden_dependence_on_the_data_is_refused(function, named):
    with pytest.raises(UnsupportedModelError, match=named):
        log10_lipschitz_bound(Function(function), X)


@pytest.mark.parametrize(
    "draw",
    [
        lambda x, generator: torch.randn(x.shape, generator=generator),
        lambda x, generator: torch.zeros_like(x).normal_(generator=generator),
        lambda x, generator: torch.poisson(x.abs() + 3, generator),
    ],
)
def test_a_replay_leaves_the_models_own_generator_alone(draw):
    generator, tracer = torch.Generator().manual_seed(1), Tracer(nn.Identity())
    given = tracer.add_input(X)
    with tracer.recording():
        output = X + draw(X, generator)
    before = generator.get_state()
    [replayed] = evaluate([tracer.node_of(output)], {given: X})
    assert torch.equal(replayed, output)
    assert torch.equal(generator.get_state(), before)


def test_a_crash_of_the_model_is_the_users_error():
    with pytest.raises(UserCodeError, match="the model raised ZeroDivisionError") as caught:
        log10_path_norm(Function(lambda x: x * (1 / 0)), X)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


def test_a_bug_in_the_tracer_is_not_blamed_on_the_model(monkeypatch):
    monkeypatch.setattr(Tracer, "_track", lambda *_: {}["bug"])
    with pytest.raises(RuntimeError, match="recording its operations failed") as caught:
        log10_path_norm(nn.Linear(4, 1), X)
    assert isinstance(caught.value.__cause__, KeyError)


@pytest.mark.parametrize("size", [1, 2])
def test_running_out_of_memory_is_no_verdict(size):
    def function(x):
        if len(x) == size:
            raise torch.OutOfMemoryError
        return x * 2

    with pytest.raises(torch.OutOfMemoryError):
        log10_path_norm(Function(function), X)


def test_a_model_for_single_examples_is_bounded_only_on_one():
    model = Function(lambda x: x.view(1, 4) * 2)
    assert 10 ** log10_lipschitz_bound(model, X) == pytest.approx(8)
    with pytest.raises(UnsupportedModelError, match="could not be checked"):
        log10_lipschitz_bound(model, torch.zeros(3, 4))


def test_a_check_that_crashes_has_failed():
    class Picky(nn.Module):
        def forward(self, x):
            assert bool((x >= 0).all())
            return x - x.mean(0)

    with pytest.raises(UnsupportedModelError, match=r"could not be checked.*AssertionError"):
        log10_measured_slope(Picky(), X)


def test_tokens_that_come_sequence_first_are_refused():
    with pytest.raises(UnsupportedModelError, match="rest of its batch"):
        log10_lipschitz_bound(Function(lambda t, table: table(t).sum(0), nn.Embedding(5, 4)), torch.zeros(50, 2).long())


@pytest.mark.parametrize(
    ("function", "x", "norm", "bound"),
    [
        (lambda x: torch.cat([x, torch.full((len(x), 1), -3)], 1), X, 7, 4),
        (lambda x: torch.cat([x.new_zeros(len(x), 0), x], 1), X, 4, 4),
        (lambda x: x / 2, X.byte(), 2, 2),
    ],
)
def test_integers_and_empty_tensors(function, x, norm, bound):
    model = Function(function)
    assert (10 ** log10_path_norm(model, x), 10 ** log10_lipschitz_bound(model, x)) == pytest.approx((norm, bound))


@pytest.mark.parametrize(
    ("before", "read", "change"),
    [
        (torch.ones(10), lambda value, x: (x[..., None] * value).sum(2), lambda m: setattr(m, "value", torch.ones(3))),
        (
            torch.ones(4).bool(),
            lambda value, x: x[:, value].sum(1) / len(value[value]),
            lambda m: m.value[1:].fill_(False),
        ),
        ([torch.ones(4)], lambda value, x: x * value[0], lambda m: m.value.__setitem__(0, 9 * torch.ones(4))),
        (SimpleNamespace(t=1.0), lambda value, x: x / value.t, lambda m: setattr(m.value, "t", 0.01)),
        (np.ones(1), lambda value, x: x * float(value[0]), lambda m: m.value.fill(7)),
        (2.0, lambda value, x: x * value, lambda m: setattr(m, "value", torch.arange(4.0))),
        (torch.ones(4), lambda value, x: x * value, lambda m: setattr(m, "value", 5.0)),
        (nn.Parameter(torch.ones(())), lambda value, x: x * torch.tensor([value]), lambda m: m.value.data.fill_(100)),
    ],
)
def test_a_graph_is_never_stale(before, read, change):
    class Model(nn.Module):
        def forward(self, x):
            return read(self.value, x) * 1

    model = Model()
    model.value = before
    graph = PathGraph(model, X)
    change(model)
    assert graph.log10_norm(2) == log10_path_norm(model, X, q=2)


def test_a_graph_notices_weights_being_untied():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].weight = model[0].weight
    graph = PathGraph(model, X)
    model[0].weight = nn.Parameter(torch.full((4, 4), 100.0))
    assert graph.log10_norm() == log10_path_norm(model, X)


def test_the_first_input_is_the_first_in_the_signature():
    class Two(nn.Module):
        def forward(self, x, y):
            return 25 * x + y

    assert log10_lipschitz_bound(Two(), {"y": X, "x": X}) == pytest.approx(2)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("convert", [lambda model, x: torch.jit.script(model), torch.jit.trace])
def test_torchscript(convert):
    model, x = nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Conv2d(4, 2, 3)).eval(), torch.zeros(1, 1, 6, 6)
    assert log10_path_norm(convert(model, x), x) == pytest.approx(log10_path_norm(model, x))
    assert layer_correlations(convert(model, x), x) == layer_correlations(model, x)


def test_a_model_made_in_inference_mode_has_a_slope():
    with torch.inference_mode():
        model = ResidualNet(4)
    assert log10_measured_slope(model, torch.randn(2, 1, 8, 8)) < log10_lipschitz_bound(model, torch.zeros(1, 1, 8, 8))


@pytest.mark.parametrize(("widths", "weight"), [((1, 100_000, 1), 0.1), ((2,) * 7, 1e-10)])
def test_the_measured_slope_meets_a_tight_bound_from_below(widths, weight):
    model = with_ones(nn.Sequential(*map(nn.Linear, widths, widths[1:], [False] * 9)))
    for parameter in model.parameters():
        parameter.data.mul_(weight)
    x = torch.ones(8, widths[0])
    assert 0 <= log10_lipschitz_bound(model, x) - log10_measured_slope(model, x) < 1e-5


@pytest.mark.parametrize("name", ["branch_original", "weight_net"])
def test_layer_names_do_not_collide(name):
    inner = nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 4))
    model = Function(lambda x, holder: holder[name](x), nn.ModuleDict({name: inner}))
    assert list(layer_correlations(model, X).within_layer) == [f"parts.0.{name}.0", f"parts.0.{name}.1"]


def test_tied_and_einsum_layers_are_correlated_and_others_listed():
    first, second = nn.Linear(4, 6), nn.Linear(6, 3)
    plain = layer_correlations(Function(lambda x, a, b: b(a(x)), first, second), X)
    einsum = Function(lambda x, a, b: torch.einsum("bi,oi->bo", a(x), b.weight), first, second)
    assert layer_correlations(einsum, X) == plain
    tied = layer_correlations(Function(lambda x, a: nn.functional.linear(a(x), a.weight.t()), first), X)
    assert tied.within_layer["parts.0"] == plain.within_layer["parts.0"] != tied.within_layer["parts.0[1]"]
    from_the_left = Function(lambda x, a, b: b.weight.mm(a(x).T).T, first, second)
    assert "not applied as a linear layer" in str(layer_correlations(from_the_left, X).skipped)


class Mixing(nn.Module):
    """A plain layer, to which `mix` adds something too small for a comparison up to rounding to see."""

    def __init__(self, mix):
        super().__init__()
        self.layer, self.mix, self.first_mean = nn.Linear(4, 4), mix, None

    def forward(self, x):
        hidden = self.layer(x)
        return hidden + 2e-5 * self.mix(self, hidden)


def first_batchs_mean(model, hidden):
    if model.first_mean is None:
        model.first_mean = hidden.mean(0)
    return model.first_mean


def scripted_mix(hidden: torch.Tensor) -> torch.Tensor:
    return hidden.flip(0) if hidden.size(0) > 1 else hidden


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "mix",
    [
        lambda _, h: h.mean(0, keepdim=True),
        lambda _, h: h.mean(),
        lambda _, h: h.cumsum(0),
        lambda _, h: h.flip(0),
        lambda _, h: h[:1],
        lambda _, h: h.softmax(-2) * 10,
        lambda _, h: h.sum_to_size(1, 4),
        lambda _, h: h.flip(0) if len(h) > 1 else h,
        lambda _, h: h.view(4, -1).t(),
        lambda _, h: torch.kron(h, torch.ones(len(h), 1))[: len(h)],
        lambda _, h: nn.functional.layer_norm(h, h.shape) * 10,
        lambda _, h: nn.functional.batch_norm(h, torch.zeros(4), torch.ones(4), training=len(h) > 1) * 10,
        lambda _, h: torch.jit.script(scripted_mix)(h),
        first_batchs_mean,
    ],
)
def test_a_faint_dependence_on_the_batch_passes_no_quick_check(mix):
    torch.manual_seed(0)
    with pytest.raises(UnsupportedModelError, match="rest of its batch"):
        log10_measured_slope(Mixing(mix), X)


@pytest.mark.parametrize(
    ("model", "x", "batch_sizes"),
    [
        (ResidualNet(4), torch.zeros(5, 1, 8, 8), [1, 2]),
        (nn.TransformerEncoderLayer(4, 2, 4, batch_first=True), torch.zeros(5, 3, 4), [1, 2, 2, 2]),
    ],
)
def test_how_often_a_capture_and_its_check_run_the_model(model, x, batch_sizes, capsys):
    model.register_forward_pre_hook(lambda _, inputs: print(len(inputs[0])))
    PathGraph(model, x)
    assert list(map(int, capsys.readouterr().out.split())) == batch_sizes


def test_a_model_that_keeps_state_is_checked_from_the_same_state_each_time():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, x):
            return x * self.calls.add_(2)

    assert 10 ** log10_lipschitz_bound(Counting(), X) == pytest.approx(8)


def test_a_shared_input_of_length_three_is_not_taken_for_the_checks_examples():
    class Shifted(nn.Module):
        def forward(self, x, shift):
            return 2 * x - shift

    assert 10 ** log10_lipschitz_bound(Shifted(), (torch.zeros(5, 3), torch.ones(3))) == pytest.approx(6)
