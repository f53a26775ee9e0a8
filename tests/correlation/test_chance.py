"""The values by chance against real shuffles, and the false alarms of the finding on aligned pairs."""

import itertools
import math

import numpy as np
import pytest
import torch
import torchvision
from torch import nn

from lightning_bounds import CrossLayerCorrelationMonitor, figures, init, layer_correlations
from lightning_bounds.correlation import chance, estimators
from lightning_bounds.dashboard.layer_findings import aligned_pairs, layer_findings
from lightning_bounds.dashboard.layout import layout
from lightning_bounds.diagnosis.significance import FALSE_ALARM_RATE
from lightning_bounds.quantities.correlation import correlation_reading
from tests.helpers.correlation import all_rows, correlations_of
from tests.helpers.harness import Classifier, MemoryLogger, fit
from tests.oracles import correlation as oracle


def under_shuffles(incoming, outgoing, orders):
    """The alignment, the Pearson value and the cosine for each order of the outgoing side's units."""
    sides = all_rows(*[incoming] * len(orders)), all_rows(*(outgoing[list(order)] for order in orders))
    return estimators.alignment(*sides).value, *estimators.pearson_and_cosine(*sides)[:2]


@pytest.mark.parametrize("units", [4, 5, 6])
def test_the_means_and_spreads_are_those_over_all_shuffles(units):
    incoming, outgoing = torch.randn(units, 3).exp(), torch.randn(units, 2) + 1
    found = correlations_of(incoming, outgoing)
    alignments, pearsons, _ = under_shuffles(incoming, outgoing, list(itertools.permutations(range(units))))
    for values, spread in ((alignments, found.alignment_spread), (pearsons, found.pearson_spread)):
        assert values.mean().item() == pytest.approx(0, abs=1e-12)
        assert values.std(correction=0).item() == pytest.approx(spread["0-2"])


def test_dead_units_do_not_count_in_the_spread():
    incoming, outgoing = torch.randn(2, 9, 3)
    outgoing[:3] = 0
    assert correlations_of(incoming, outgoing).alignment_spread == {"0-2": chance.alignment_spread(6)}


@pytest.mark.parametrize("units", [8, 30])
def test_the_kl_by_chance_is_near_its_mean_over_shuffles(units):
    incoming, outgoing = torch.randn(2, units, 4)
    cosines = under_shuffles(incoming, outgoing, [torch.randperm(units).tolist() for _ in range(2000)])[2]
    mean = (-units / 2 * (-cosines.square()).log1p()).mean().item()
    assert correlations_of(incoming, outgoing).cross_layer_kl_chance["0-2"] == pytest.approx(mean, rel=0.12)


@pytest.mark.parametrize(
    ("build", "tolerance"),
    [
        (lambda: torch.randn(12, 40, 1), 0.15),
        (lambda: torch.rand(100, 50, 1), 0.04),
        (lambda: torch.randn(1, 300, 1).repeat(100, 1, 1), 0.04),
        (lambda: torch.randn(300, 200, 1) * (torch.rand(300, 200, 1) < 0.05), 0.08),
        (lambda: torch.randn(80, 20, 9) + 2, 0.04),
        (lambda: torch.randn(80, 20, 9) * torch.logspace(-1, 1, 9), 0.04),
    ],
)
def test_the_cosine_by_chance_is_that_under_shuffled_signs(build, tolerance):
    weight = build()
    layer = nn.Conv1d(weight.shape[1], weight.shape[0], weight.shape[2])
    layer.weight.data = weight
    state = torch.get_rng_state(), np.random.get_state()[1].copy()
    found = layer_correlations(nn.Sequential(layer), weight[:1])
    assert torch.equal(state[0], torch.get_rng_state())
    assert (state[1] == np.random.get_state()[1]).all()
    assert found.within_layer_chance["0"] == pytest.approx(oracle.cosine_under_random_signs(weight), rel=tolerance)
    units, inputs, cosine = len(weight), weight[0].numel(), found.within_layer_chance["0"]
    expected = -inputs / 2 * ((units - 1) * math.log(1 - cosine) + math.log(1 + (units - 1) * cosine))
    assert found.within_layer_kl_chance.get("0") == (pytest.approx(expected) if found.within_layer_kl else None)


def record_of(model, example):
    reading = correlation_reading(layer_correlations(model, example))
    return {"stage": "fit", "epoch": 0, "step": 0, **reading.values, **reading.unlogged}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["resnet18", "mobilenet_v2", "swin_t"])
def test_untrained_classifiers_read_as_chance_and_have_no_finding(name):
    record = record_of(torchvision.models.get_model(name), torch.zeros(1, 3, 64, 64))
    assert record["within_layer/kl"] == pytest.approx(record["within_layer/kl_chance"], rel=0.02)
    assert abs(record["cross_layer/alignment"]) < 4 * record["cross_layer/alignment_spread"]
    assert layer_findings([record]) == []


INITIALISERS = {
    "default": lambda weight: weight,
    "orthogonal": nn.init.orthogonal_,
    "small": lambda weight: nn.init.normal_(weight, std=0.02),
    "sparse": lambda weight: nn.init.sparse_(weight, 0.6),
    "low rank": lambda weight: init.low_rank_(weight, min(8, *weight.shape)),
    "block sparse": lambda weight: init.block_sparse_(weight, max(0.2, 1 / len(weight))),  # Every unit is read.
    "zero": nn.init.zeros_,
}


@pytest.mark.parametrize("initialise", INITIALISERS)
@pytest.mark.parametrize("widths", [(1, 64, 64, 1), (2, 200, 16, 2), (20, 100, 100, 100, 10)])
def test_untrained_networks_have_no_finding(widths, initialise):
    layers = list(map(nn.Linear, widths, widths[1:]))
    for layer in layers[1:]:
        INITIALISERS[initialise](layer.weight)
    model = nn.Sequential(*(part for layer in layers for part in (layer, nn.ReLU())))
    assert layer_findings([record_of(model, torch.zeros(1, widths[0]))]) == []


UNITS = 64
STRUCTURES = {
    "independent": lambda: torch.randn(UNITS, 50),
    "rank 1": lambda: torch.randn(UNITS, 1) * torch.randn(50),
    "rank 2": lambda: torch.randn(UNITS, 2) @ torch.randn(2, 50),
    "4 clusters": lambda: torch.randn(4, 50)[torch.arange(UNITS) % 4] + 0.3 * torch.randn(UNITS, 50),
    "90% zeros": lambda: torch.randn(UNITS, 50) * (torch.rand(UNITS, 50) < 0.1) + 1e-6 * torch.randn(UNITS, 50),
    "heavy tails": lambda: torch.randn(UNITS, 50) / torch.randn(UNITS, 50),
    "8 equal units": lambda: torch.randn(UNITS, 500)[torch.arange(UNITS).clamp(min=7)],
}


def alignment_and_p_value(first, second):
    terms = first * second
    value, spread = terms.sum(), chance.alignment_spread(len(terms))
    return value, chance.alignment_p_value(value, spread, math.sqrt(2 * np.vdot(terms, terms)))


def false_alarm_rate(structure, runs, epochs=20, pairs=3):
    """Each measurement shuffles every pair afresh, which gives false alarms the most chances."""
    generator, alarms = np.random.default_rng(0), 0
    for _ in range(runs):
        first, second = (oracle.centred_cosines(STRUCTURES[structure]()) for _ in range(2))
        history = []
        for _ in range(epochs):
            history.append({"cross_layer/alignment": 0.0})
            for pair in range(pairs):
                order = generator.permutation(UNITS)
                value, p_value = alignment_and_p_value(first, second[order][:, order])
                history[-1] |= {
                    f"cross_layer_alignment/{pair}": value,
                    f"cross_layer_alignment_p_value/{pair}": p_value,
                }
            if aligned_pairs(history):
                alarms += 1
                break
    return alarms / runs


@pytest.mark.parametrize("structure", ["rank 2", "8 equal units"])
def test_the_simulation_has_the_logged_alignment_and_p_value(structure):
    incoming = STRUCTURES[structure]()
    outgoing = incoming + 0.5 * STRUCTURES[structure]()
    expected = alignment_and_p_value(oracle.centred_cosines(incoming), oracle.centred_cosines(outgoing))
    found = correlations_of(incoming, outgoing)
    assert (found.alignment["0-2"], found.alignment_p_value["0-2"]) == pytest.approx(expected, rel=1e-6, abs=0)


@pytest.mark.slow
@pytest.mark.parametrize("structure", STRUCTURES)
def test_false_alarms_over_pairs_and_epochs_are_within_the_stated_rate(structure):
    rate = false_alarm_rate(structure, runs=2000)
    print(f"{structure}: {rate:.2%}")
    assert rate <= FALSE_ALARM_RATE


def test_the_limit_rises_with_the_pairs_and_the_measurements():
    def record(pairs, stage="fit"):
        values = {f"cross_layer_alignment/{pair}": 0.1 for pair in range(pairs)}
        p_values = {f"cross_layer_alignment_p_value/{pair}": 0.5 if pair else 2e-4 for pair in range(pairs)}
        return {"stage": stage, "cross_layer/alignment": 0.0, **values, **p_values}

    assert aligned_pairs([record(1)]) == aligned_pairs([record(1)] * 50 + [record(1, "test")]) == ["0"]
    assert aligned_pairs([record(10)]) == aligned_pairs([record(1)] * 50) == []


def test_a_monitor_names_the_aligned_pair_and_shows_each_statistic_beside_chance():
    net = nn.Sequential(
        *(part for n, m in ((6, 48), (48, 6), (6, 48), (48, 3)) for part in (nn.Linear(n, m), nn.Tanh()))
    )
    net[2].weight.data = net[0].weight.data.T.clone()
    monitor, logger = CrossLayerCorrelationMonitor(summary=False), MemoryLogger()
    fit(Classifier(net), monitor, logger=logger, max_epochs=1, limit_train_batches=1)
    (finding,) = monitor.findings
    assert finding.kind == "aligned_layers"
    assert "1 of 3 pairs" in finding.text
    assert "net.0-net.2 (1.00, by chance 0 ± 0.03)" in finding.text

    record, found = monitor.history[-1], layer_correlations(net, torch.zeros(1, 6))
    assert record["cross_layer/alignment_spread"] == pytest.approx(math.hypot(*found.alignment_spread.values()) / 3)
    assert record["within_layer/kl_chance"] == pytest.approx(sum(found.within_layer_kl_chance.values()))
    charts = layout(("", key) for _, row in logger.rows for key in row)["Correlation"]
    assert [len(tags) for _, tags in charts.values()] == [2] * 5

    alignment, _, kl = figures.cross_layer_and_chance(monitor.history).axes
    spread = found.alignment_spread["0-2"]
    assert alignment.collections[0].get_segments()[0][:, 0] == pytest.approx([-2 * spread, 2 * spread])
    assert [list(line.get_ydata()) for line in alignment.lines] == [[0, 1, 2], [0]]
    assert kl.collections[0].get_segments()[1][:, 0] == pytest.approx([0, found.cross_layer_kl_chance["2-4"]])
    cosine = figures.within_layer_and_chance(monitor.history).axes[0]
    assert list(cosine.lines[0].get_xdata()) == pytest.approx(list(found.within_layer.values()))
    assert cosine.collections[0].get_segments()[3][1, 0] == pytest.approx(found.within_layer_chance["6"])
