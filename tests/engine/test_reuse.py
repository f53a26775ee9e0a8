"""What a monitor keeps between measurements is used only while the model is the same computation."""

import gc
import math
import weakref

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback
from torch import nn
from torch.nn.utils import prune

import lightning_bounds as lb
from lightning_bounds.engine import kept as keeping
from lightning_bounds.engine.kept import KeptCapture
from lightning_bounds.errors import CannotMeasureError
from lightning_bounds.graph.adjacency import find_pairs
from lightning_bounds.graph.capture import Network
from lightning_bounds.graph.fidelity import flow_if_unchanged
from lightning_bounds.graph.inputs import Arguments
from lightning_bounds.graph.nodes import evaluate
from lightning_bounds.paths.captured import CapturedPaths
from lightning_bounds.quantities.movement import Movement
from tests.helpers.harness import CLASSES, VAL, Classifier, assert_has, fit, seed_all, weight_values

X = VAL.tensors[0][:8]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Linear(X.shape[1], 8), nn.BatchNorm1d(8)
        self.middle, self.other, self.last = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, CLASSES)
        self.activation, self.factor, self.skips, self.shift, self.order = nn.ReLU(), 2.0, False, 0, None

    def forward(self, x):
        x = self.activation(self.norm(self.first(x))).roll(self.shift, 1)
        x = x if self.order is None else x[:, self.order]
        return self.last(x if self.skips else self.middle(x).relu()) * self.factor


def branch_on_a_weight(net):
    net.last.register_forward_hook(lambda layer, _, y: 3 * y if layer.bias.abs().sum() > 0 else y)


CHANGES = {
    "nothing": lambda net: None,
    "a number": lambda net: setattr(net, "factor", 5.0),
    "a setting": lambda net: setattr(net.norm, "eps", 0.5),
    "the units' order": lambda net: setattr(net, "shift", 3),
    "an index tensor": lambda net: setattr(net, "order", torch.arange(8).flip(0)),
    "a branch": lambda net: setattr(net, "skips", True),
    "a branch on a weight": branch_on_a_weight,
    "an activation": lambda net: setattr(net, "activation", nn.Tanh()),
    "a module of the same shape": lambda net: setattr(net, "middle", nn.Linear(8, 8)),
    "a parameter": lambda net: setattr(net.last, "weight", nn.Parameter(4 * net.last.weight.detach())),
    "a hook": lambda net: net.middle.register_forward_hook(lambda _, __, y: 3 * y),
    "a mask": lambda net: prune.l1_unstructured(net.middle, "weight", 0.5),
}


class Change(Callback):
    def __init__(self, change):
        self.change = change

    def on_validation_start(self, trainer, module):
        if trainer.current_epoch == 1:
            self.change(module.net)


def records(change, epochs=2):
    seed_all()
    monitor, module = lb.BoundsMonitor(summary=False), Classifier(Net())
    fit(module, Change(change), monitor, max_epochs=epochs, limit_train_batches=1, limit_val_batches=1)
    return monitor.history, module.net


@pytest.mark.may_warn("reads a weight as a Python number")
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_after_a_change_all_values_are_those_of_a_monitor_that_keeps_nothing(change, monkeypatch):
    history, net = records(change)
    assert_has(history[-1], weight_values(net))
    assert "lipschitz/log10_measured" in history[-1]
    monkeypatch.setattr(keeping, "flow_if_unchanged", lambda *_: None)
    monkeypatch.setattr(Movement, "_outputs", property(lambda _: None, lambda *_: None), raising=False)
    assert history == records(change)[0]


def test_an_unchanged_model_is_not_traced_again(monkeypatch):
    traces, trace = [], Network.trace
    monkeypatch.setattr(Network, "trace", lambda *args: traces.append(1) or trace(*args))
    records(CHANGES["nothing"], epochs=1)
    in_one_epoch = len(traces)
    records(CHANGES["nothing"], epochs=3)
    assert len(traces) == 2 * in_one_epoch


def through(kept, net, x=X, trace=None):
    network, inputs = Network(net), Arguments.of(x)
    paths = kept.paths(network, single := kept.capture(network, inputs))
    graph = kept.trace(paths, inputs, trace or network.trace)
    outputs = evaluate(graph.outputs, graph.given())[0]
    return outputs, [pair.units.tolist() for pair in kept.derived(find_pairs, single)], single


def test_a_kept_trace_reads_the_new_inputs_and_weights():
    kept, net = KeptCapture(), Net().eval()
    first = through(kept, net)[2]
    net.last.weight = nn.Parameter(4 * net.last.weight.detach())
    outputs, _, second = through(kept, net, -X, trace=pytest.fail)
    assert torch.equal(outputs, net(-X))
    assert second is first


@pytest.mark.parametrize("is_buffer", [True, False])
def test_other_values_in_the_same_index_tensor_are_noticed(is_buffer):
    kept, net, order = KeptCapture(), Net().eval(), torch.arange(8)
    if is_buffer:
        net.order = order
    else:
        net.middle.register_forward_pre_hook(lambda _, inputs: inputs[0][:, order])
    assert through(kept, net)[1][0] == list(range(8))
    order.copy_(order.flip(0))
    outputs, units, _ = through(kept, net)
    assert torch.equal(outputs, net(X))
    assert units[0] == order.tolist()


class Wired(nn.Module):
    """All its forms have the same outputs for now, since `second` copies `first` and `gate` is 0."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(X.shape[1], 4), nn.Linear(X.shape[1], 4)
        self.second.load_state_dict(self.first.state_dict())
        self.gate, self.joined = nn.Parameter(torch.zeros(4)), lambda a, b, gate: a + gate * (b * 2.0).roll(1, 1)

    def forward(self, x):
        return self.joined(self.first(x), self.second(x), self.gate)


SCRIPTED = torch.jit.CompilationUnit("def double_(x):\n    return x.mul_(2.0)\n")
HIDDEN_CHANGES = {
    "the order of operands": lambda a, b, gate: b + gate * (a * 2.0).roll(1, 1),
    "an integer": lambda a, b, gate: a + gate * (b * 2.0).roll(2, 1),
    "a float": lambda a, b, gate: a + gate * (b * 2.5).roll(1, 1),
    "a keyword": lambda a, b, gate: a + gate * (b * 2.0).roll(1, dims=0),
    "a write in TorchScript": lambda a, b, gate: a + gate * (SCRIPTED.double_(b) * 2.0).roll(1, 1),
    "a tensor from outside": lambda a, b, gate, zeros=torch.zeros(4): a + zeros * (b * 2.0).roll(1, 1),  # noqa: B008
}


@pytest.mark.parametrize("joined", HIDDEN_CHANGES.values(), ids=HIDDEN_CHANGES)
def test_a_change_that_leaves_the_outputs_as_they_are_is_noticed(joined):
    kept, net = KeptCapture(), Wired()
    outputs, _, first = through(kept, net)
    assert through(kept, net)[2] is first
    net.joined = joined
    assert torch.equal(net(X), outputs)
    assert through(kept, net)[2] is not first


def test_numpy_numbers_are_compared_by_value():
    kept, net = KeptCapture(), Wired()
    net.shift, net.joined = np.int64(1), lambda a, b, gate: a + gate * b.roll(net.shift, 1)
    first = through(kept, net)[2]
    assert through(kept, net)[2] is first
    net.shift = np.int64(2)
    assert through(kept, net)[2] is not first


def test_a_weight_that_starts_to_mix_examples_is_noticed():
    kept, net = KeptCapture(), Wired()
    net.joined = lambda a, b, gate: a + gate * b.flip(0)
    network = Network(net)
    assert not kept.paths(network, kept.capture(network, Arguments.of(X))).discrepancies
    nn.init.ones_(net.gate)
    assert kept.paths(network, kept.capture(network, Arguments.of(X))).discrepancies


def test_a_model_that_stores_values_may_start_to_read_them():
    kept, net, seen = KeptCapture(), Wired(), []
    net.joined = lambda a, b, gate: seen.append(a.sum().item()) or a
    assert not through(kept, net)[2].branches
    net.joined = lambda a, b, gate: b if a.sum().item() > 1e9 else a
    assert through(kept, net)[2].branches


@pytest.mark.parametrize("change", [nn.Module.double, lambda net: net.norm.register_parameter("bias", None)])
def test_other_types_and_tensors_are_noticed(change):
    kept, net = KeptCapture(), Net().eval()
    through(kept, net)
    change(net)
    x = X.to(net.first.weight.dtype)
    assert torch.equal(through(kept, net, x)[0], net(x))


def test_a_users_rule_is_asked_again():
    schedule, kept, net = {"frequency": 2.0}, KeptCapture(), nn.Identity()

    @torch.library.custom_op("tests::scheduled_wave", mutates_args=())
    def wave(x: torch.Tensor) -> torch.Tensor:
        return torch.sin(schedule["frequency"] * x)

    lb.register_rule(wave)(lambda op: op.pointwise(op["x"], lipschitz=schedule["frequency"], at_zero=0.0))
    network = Network(net, wave)
    for schedule["frequency"] in (2.0, 50.0):
        paths = kept.paths(network, kept.capture(network, Arguments.of(X)))
        assert paths.log10_lipschitz_bound(None) == pytest.approx(math.log10(schedule["frequency"] * X.shape[1]))


def test_a_parameter_that_becomes_a_buffer_is_noticed():
    kept, net = KeptCapture(), Net().eval()
    first, weight = through(kept, net)[2], net.middle.weight.detach()
    del net.middle.weight
    net.middle.register_buffer("weight", weight)
    assert through(kept, net)[2] is not first


@torch.library.custom_op("tests::jittered", mutates_args=())
def jittered(x: torch.Tensor) -> torch.Tensor:
    return x + torch.rand_like(x)


DRAWING = {
    "an activation": lambda a, b, gate: nn.functional.rrelu(a, training=True),
    "on a weight": lambda a, b, gate: a + nn.functional.rrelu(gate - 1, training=True),
    "a custom operator on a weight": lambda a, b, gate: a + jittered(gate),
}


@pytest.mark.parametrize("joined", DRAWING.values(), ids=DRAWING)
def test_the_check_of_a_model_that_draws_numbers_leaves_the_generator_alone(joined):
    network = Network(net := Wired())
    net.joined, before = joined, torch.get_rng_state()
    flow_if_unchanged(network, network.capture(X))
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("final", [nn.Identity(), nn.Softmax(1)])
def test_earlier_batches_are_let_go(final):
    kept, net, x = KeptCapture(), nn.Sequential(Net(), final).eval(), X.clone()
    first, memory = through(kept, net, x)[2], weakref.ref(x.untyped_storage())
    del x
    assert through(kept, net, -X)[2] is first
    gc.collect()
    assert memory() is None


def test_constants_are_read_again_once_the_weights_may_change():
    net = Net()
    paths = CapturedPaths(Network(net), Network(net).capture(X))
    with paths.fixed_weights():
        assert paths.log10_lipschitz_bound(None) == lb.log10_lipschitz_bound(net, X)
        assert paths.log10_norm(1.0) == lb.log10_path_norm(net, X)
    net.norm.running_var.fill_(0.01)
    assert paths.log10_lipschitz_bound(None) == lb.log10_lipschitz_bound(net, X)
    assert paths.log10_norm(1.0) == lb.log10_path_norm(net, X)
    net.norm.running_var.fill_(torch.nan)
    with pytest.raises(CannotMeasureError, match="running_var"):
        paths.require_finite_weights()
