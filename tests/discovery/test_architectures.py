"""Models that are not one call from a batch of rows to logits, their parts, and the advice that they get."""

import copy
import re

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss, normalize
from torch.utils.data import DataLoader, TensorDataset

from lightning_bounds import BoundsMonitor, log10_lipschitz_bound
from tests.helpers.harness import (
    TRAIN,
    VAL,
    Classifier,
    all_values,
    assert_has,
    assert_no_gap,
    gaps_of,
    loaders,
    mlp,
    said,
    weight_values,
)
from tests.helpers.models import Function
from tests.helpers.steps import measured, scored_by
from tests.oracles.gaps import expected_gaps


def mean_cosine(layer):
    rows = normalize(layer.weight.detach().double(), dim=1)
    return float(((rows @ rows.T).abs().sum() - len(rows)) / (len(rows) * (len(rows) - 1)))


class ReturnsLoss(Classifier):
    def __init__(self, criterion, net=None):
        super().__init__(net, lambda self, batch: self(batch).mean())
        self.criterion = criterion

    def forward(self, batch):
        return self.criterion(self.net(batch[0]), batch[1])


@pytest.mark.parametrize("sanity", [2, 0])
@pytest.mark.parametrize(
    "criterion",
    [
        nn.CrossEntropyLoss(),
        nn.CrossEntropyLoss(reduction="none"),
        lambda z, y: -z.log_softmax(1).gather(1, y[:, None]).mean(),
    ],
)
def test_a_forward_that_returns_the_loss(criterion, sanity):
    module = ReturnsLoss(criterion)
    assert_has(measured(module, num_sanity_val_steps=sanity).history[-1], all_values(module.net))


@pytest.mark.parametrize(
    ("criterion", "said_instead"),
    [
        (lambda z, y: mse_loss(z[:, 0], y * 0.3), "read as a regression"),
        (lambda z, y: (z - 1).abs().mean(), "Skipped the class gap"),
    ],
)
def test_a_forward_that_returns_another_loss_has_its_networks_bound(criterion, said_instead):
    monitor = measured(module := ReturnsLoss(criterion))
    assert_has(monitor.history[-1], weight_values(module.net))
    assert_no_gap(monitor, said_instead)


def test_a_loss_two_modules_deep():
    class Wrapper(nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, x, y):
            return {"loss": self.inner((x, y))}

    module = Classifier(Wrapper(ReturnsLoss(cross_entropy)), lambda self, batch: self.net(*batch)["loss"])
    assert_has(measured(module).history[-1], all_values(module.net.inner.net))


def test_a_language_model_that_shifts_its_labels_inside():
    class LanguageModel(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(nn.Embedding(4, 5), nn.Linear(5, 4))

        def forward(self, tokens, labels):
            logits = self.body(tokens)
            return cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()), logits

    train, val = torch.randint(4, (40, 6)), torch.randint(4, (20, 6))
    module = Classifier(LanguageModel(), lambda self, tokens: self.net(tokens, tokens)[0])
    monitor = measured(module, loaders(train, val))
    flat = [part for x in (train, val) for part in (module.net.body(x)[:, :-1].flatten(0, 1), x[:, 1:].flatten())]
    assert_has(monitor.history[-1], expected_gaps(*flat))
    assert "several losses" not in said(monitor)


class GraphNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(6, 8), nn.Linear(8, 3)

    def forward(self, x, edges):
        hidden = self.first(x).relu()
        if edges.is_floating_point():
            return self.last(edges @ hidden)
        return self.last(hidden.index_add(0, edges[1], hidden[edges[0]]))


def adjacency(edges, nodes):
    return torch.zeros(nodes, nodes).index_put(tuple(edges), torch.tensor(0.5))


@pytest.mark.parametrize("form", [lambda edges, _: edges, adjacency, lambda *graph: adjacency(*graph).to_sparse()])
def test_a_graph_network(form):
    graphs = [(torch.randn(n, 6), form(torch.randint(n, (2, 40)), n), torch.randint(3, (n,))) for n in (20, 24, 22, 27)]
    module = Classifier(GraphNet(), lambda self, batch: cross_entropy(self.net(*batch[:2]), batch[2]))
    monitor = measured(module, (DataLoader(graphs[:2], None), DataLoader(graphs[2:], None)))
    splits = [
        torch.cat(part)
        for split in (graphs[:2], graphs[2:])
        for part in zip(*((module.net(x, e), y) for x, e, y in split), strict=True)
    ]
    assert_has(
        monitor.history[-1],
        {**expected_gaps(*splits), "within_layer_correlation/net.first": mean_cosine(module.net.first)},
    )


class Recurrent(nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.first, self.cell, self.last = nn.Linear(6, 8), cell(8, 8, batch_first=True), nn.Linear(8, 3)
        self.state = None

    def forward(self, x):
        if self.state is not None and self.state[0].shape[-2] != len(x):
            self.state = None
        output, state = self.cell(self.first(x)[:, None], self.state)
        self.state = tuple(part.detach() for part in state) if isinstance(state, tuple) else state.detach()
        return self.last(output[:, 0])


class ResetsState(Classifier):
    def on_train_epoch_start(self):
        self.net.state = None

    on_validation_epoch_start = on_validation_epoch_end = on_train_epoch_start


def state_in_the_step(self, batch):
    return cross_entropy(Recurrent.forward(self.net, batch[0]), batch[1])


@pytest.mark.parametrize("sanity", [2, 0])
@pytest.mark.parametrize("cell", [nn.GRU, nn.LSTM])
@pytest.mark.parametrize(("kind", "loss"), [(Classifier, None), (ResetsState, None), (ResetsState, state_in_the_step)])
def test_carried_state_leaves_the_correlations(kind, loss, cell, sanity):
    module = kind(Recurrent(cell), loss)
    monitor = measured(module, max_epochs=2, num_sanity_val_steps=sanity)
    assert_has(monitor.history[-1], {"within_layer_correlation/net.first": mean_cosine(module.net.first)})
    assert_no_gap(monitor, "carries state")


def test_an_activation_that_is_only_kept_is_no_state():
    class Keeps(Classifier):
        def forward(self, x):
            self.hidden = self.net[:-1](x).detach()
            return self.net(x)

    module = Keeps(loss=lambda self, batch: cross_entropy(self(batch[0]), batch[1]))
    assert_has(measured(module).history[-1], all_values(module.net))


def looped(x, stem, blocks, head):
    x = stem(x)
    for block in blocks:
        x = block(x)
    return head(x)


def residual(x, stem, blocks, head):
    x = stem(x)
    for block in blocks:
        x = x + block(x)
    return head(x)


def blocks():
    return [nn.Linear(6, 6), nn.ReLU(), nn.Linear(6, 6)]


def measured_part(module, name):
    return measured(module, monitor=BoundsMonitor(submodule=name, on_unsupported="warn"))


@pytest.mark.parametrize("container", [lambda: nn.Sequential(*blocks()), lambda: nn.ModuleList(blocks())])
def test_a_part_that_forward_loops_over(container):
    net = Function(looped, nn.Linear(6, 4), nn.Linear(6, 3))
    net.parts[0] = nn.Sequential(nn.Linear(6, 5), nn.ReLU())
    part = container()
    part[0] = nn.Linear(5, 6)
    net.parts.insert(1, part)
    record = measured_part(Classifier(net), "net.parts.1").history[-1]
    assert_has(record, {**weight_values(nn.Sequential(*part), torch.zeros(1, 5)), **gaps_of(net)})


def test_a_container_is_not_what_runs_if_the_loop_adds_to_it():
    net = Function(residual, nn.Linear(6, 6), nn.Sequential(*blocks()), nn.Linear(6, 3))
    monitor = measured_part(Classifier(net), "net.parts.1")
    assert not any("lipschitz" in key for record in monitor.history for key in record)
    assert "Choose one of its parts that does run: `net.parts.1.0`" in said(monitor)
    assert "lipschitz/log10_upper" in measured_part(Classifier(net), "net.parts.1.0").history[-1]


def test_a_part_that_never_runs_is_not_fed_the_models_input():
    module = Classifier()
    module.projection = nn.Linear(6, 4)
    monitor = measured_part(module, "projection")
    assert not any("lipschitz" in key for record in monitor.history for key in record)
    assert "never calls `projection`" in said(monitor)


def test_an_unused_copy_of_an_inner_part_takes_that_parts_inputs():
    module = Classifier(nn.Sequential(nn.Linear(6, 5), nn.Sequential(nn.Linear(5, 3))))
    module.average = copy.deepcopy(module.net[1])
    bound = log10_lipschitz_bound(module.average, torch.zeros(1, 5))
    assert_has(measured_part(module, "average").history[-1], {"lipschitz/log10_upper": bound})


def test_a_part_whose_forward_is_called_directly():
    net = Function(lambda x, stem, body: body.forward(stem(x)), nn.Linear(6, 5), nn.Sequential(nn.Linear(5, 3)))
    bound = measured_part(Classifier(net), "net.parts.1").history[-1]["lipschitz/log10_upper"]
    assert bound == pytest.approx(log10_lipschitz_bound(net.parts[1], torch.zeros(1, 5)))


@pytest.mark.parametrize("run", [lambda body, x: body(x), lambda body, x: looped(x, torch.relu, body, torch.relu)])
def test_a_refusal_names_the_largest_part_that_can_be_bounded(run):
    def forward(x, recurrent, body, unused):
        return run(body, recurrent(x[:, None])[0][:, 0])

    module = Classifier(Function(forward, nn.GRU(6, 6, batch_first=True), mlp(), nn.Linear(50, 50)))
    assert 'pass `submodule="net.parts.1"`' in said(measured(module))
    record = measured_part(module.train(), "net.parts.1").history[-1]
    assert_has(record, {"lipschitz/log10_upper": log10_lipschitz_bound(module.net.parts[1], VAL[:][0])})


def test_no_part_is_advised_where_none_can_be_bounded():
    net = Function(lambda x, recurrent: recurrent(x[:, None])[0][:, 0], nn.GRU(6, 3, batch_first=True))
    notes = said(measured(Classifier(net)))
    assert "cannot be bounded" in notes
    assert "submodule" not in notes


class TakesDict(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp()

    def forward(self, inputs):
        return self.body(inputs["x"])


@pytest.mark.parametrize(
    ("net", "pack", "inputs", "labels"),
    [
        (mlp, lambda x, y: {"id": y + 5, "label": y, "image": x}, lambda b: b["image"], lambda b: b["label"]),
        (TakesDict, lambda x, y: ({"id": y, "x": x}, y), lambda b: {"x": b[0]["x"]}, lambda b: b[1]),
    ],
)
def test_the_advised_batch_fn_gives_the_right_gap(net, pack, inputs, labels):
    def noisy(self, batch):
        given = inputs(batch)
        shaken = (
            {"x": given["x"] + torch.randn_like(given["x"])}
            if isinstance(given, dict)
            else given + torch.randn_like(given)
        )
        return cross_entropy(self.net(shaken), labels(batch))

    data = loaders(*([pack(x, y) for x, y in split] for split in (TRAIN, VAL)))
    module = Classifier(net(), noisy)
    batch_fn = eval(re.search("`batch_fn=(.*?)`", said(measured(module, data)))[1])
    monitor = measured(module, data, BoundsMonitor(batch_fn=batch_fn))
    assert_has(monitor.history[-1], gaps_of(getattr(module.net, "body", module.net)))


def test_a_regression_is_not_told_to_pass_labels():
    data = loaders(*(TensorDataset(x, x.sum(1), y) for x, y in (TRAIN[:], VAL[:])))
    monitor = measured(scored_by(lambda z, value, _: (z.sum(1) - value).abs().mean()), data)
    assert_no_gap(monitor, "read as a regression")
    assert "batch_fn" not in said(monitor)
