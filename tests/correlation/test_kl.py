import statistics

import pytest
import torch
from torch import nn

from lightning_bounds import (
    BoundsMonitor,
    ConfigurationError,
    CrossLayerCorrelationMonitor,
    PacBayesMonitor,
    correlated_layers_kl,
    layer_correlations,
)
from lightning_bounds.correlation import estimators, kl
from lightning_bounds.pac_bayes.margin import margin_bound
from tests.helpers.correlation import all_rows
from tests.helpers.harness import Classifier, MemoryLogger, fit
from tests.oracles import correlation as oracle


def dense_terms(first, second):
    incoming, outgoing = first.weight.detach(), second.weight.detach().T
    within = oracle.within_layer_kl(oracle.mean_absolute_cosine(incoming), *incoming.shape)
    return within, oracle.cross_layer_kl(oracle.mean_column_cosine(incoming, outgoing), incoming, outgoing)


@pytest.mark.parametrize("seed", range(5))
def test_terms_equal_the_dense_gaussian_kl(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 3))
    found = layer_correlations(model, torch.zeros(1, 4))
    expected = dense_terms(model[0], model[2])
    assert (found.within_layer_kl["0"], found.cross_layer_kl["0-2"]) == pytest.approx(expected, rel=1e-5)


def test_a_convolution_counts_all_its_weights_and_groups_add_up():
    model = nn.Sequential(nn.Conv1d(2, 6, 3), nn.Conv1d(6, 8, 2, groups=2))
    found = layer_correlations(model, torch.zeros(1, 2, 6))
    assert found.within_layer_kl["0"] == pytest.approx(oracle.within_layer_kl(found.within_layer["0"], 6, 2 * 3))
    assert found.within_layer_kl["1"] == pytest.approx(2 * oracle.within_layer_kl(found.within_layer["1"], 4, 3 * 2))


@pytest.mark.parametrize("correlations", [(0.3, 0.0), (0.5, -0.6), (0.4, 0.4, 0.4)])
def test_the_sum_over_pairs_is_a_lower_limit_for_a_chain(correlations):
    neighbours = torch.tensor(correlations, dtype=torch.float64).diag(1)
    chain = torch.kron(torch.eye(len(neighbours)) + neighbours + neighbours.T, torch.eye(3).double())
    total, exact = sum(kl.cross_layer_kl(r, 3) for r in correlations), oracle.kl_from_independence(chain)
    assert total < exact if all(correlations) else total == pytest.approx(exact)


def test_the_sum_over_pairs_is_exact_if_each_layer_depends_only_on_its_feeder():
    correlations = 0.9, -0.8, 0.7
    rows = [torch.eye(4).double()[0]]
    for r, own in zip(correlations, torch.eye(4).double()[1:], strict=True):
        rows.append(r * rows[-1] + (1 - r**2) ** 0.5 * own)
    chain = torch.kron(torch.stack(rows) @ torch.stack(rows).T, torch.eye(3).double())
    assert sum(kl.cross_layer_kl(r, 3) for r in correlations) == pytest.approx(oracle.kl_from_independence(chain))


MOVES = [torch.linspace(-1, 2, size).view(shape) for size, shape in ((6, (2, 3)), (4, (2, 2)), (5, (5,)), (3, (1, 3)))]
SHAPES = (6, 4), (4, 5), (5, 3)


@pytest.mark.parametrize("layers", [2, 3, 4])
@pytest.mark.parametrize("constants", [(), (1,), (0, 1, 2)])
def test_the_posteriors_kl_equals_that_of_dense_gaussians(layers, constants):
    given = [
        0.07 * (-1) ** i if i in constants else 0.2 * torch.rand(SHAPES[i]).double() - 0.1 for i in range(layers - 1)
    ]
    dense = oracle.block_tridiagonal(
        [own * torch.ones(shape).double() for own, shape in zip(given, SHAPES, strict=False)]
    )
    moves, scales = MOVES[:layers], [0.5, 2.0, 1.0, 3.0][:layers]
    assert correlated_layers_kl(moves, scales, given) == pytest.approx(oracle.dense_kl(moves, scales, dense), rel=1e-10)


def test_the_posteriors_kl_rises_with_the_correlation():
    values = [correlated_layers_kl(MOVES, 2.0, [size, -size, size]) for size in (0, 0.03, 0.06, 0.12)]
    assert values[0] == pytest.approx(sum(move.square().sum().item() for move in MOVES) / 8)
    assert values == sorted(set(values))
    assert correlated_layers_kl(MOVES[:1], 2.0, []) == pytest.approx(MOVES[0].square().sum().item() / 8)


@pytest.mark.parametrize(
    ("moves", "noise", "correlations", "message"),
    [
        (MOVES[:3], 1.0, [0.18, 0.18], "up to entry 1, their matrix is not positive definite"),
        (MOVES[:2], 1.0, [float("nan")], "not positive definite"),
        (MOVES[:2], 1.0, [torch.zeros(4, 6)], r"the shape \(6, 4\), got \(4, 6\)"),
        (MOVES[:2], 1.0, [], "one entry fewer"),
        (MOVES[:2], 0.0, [0.0], "`noise` must be a positive number"),
        (MOVES[:2], [1.0] * 3, [0.0], "one for each layer"),
        ([MOVES[0] / 0], 1.0, [], "`moves` must be finite"),
    ],
)
def test_an_impossible_posterior_is_refused(moves, noise, correlations, message):
    with pytest.raises(ConfigurationError, match=message):
        correlated_layers_kl(moves, noise, correlations)


@pytest.mark.parametrize("is_last_frozen", [False, True])
def test_the_margin_bound_with_correlation_adds_the_terms_of_the_layers_that_get_noise(is_last_frozen):
    net = nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 4), nn.Tanh(), nn.Linear(4, 3))
    net[4].requires_grad_(not is_last_frozen)
    monitor = PacBayesMonitor(prior="start", scales=[0.03], fractions=[1.0], summary=False)
    fit(Classifier(net), monitor, max_epochs=1)
    record = monitor.history[-1]
    added = dense_terms(net[0], net[2])[1] + (0 if is_last_frozen else dense_terms(net[2], net[4])[1])
    plain, correlated = (record[f"pac_bayes_margin_kl/{name}"] for name in ("independent", "correlated"))
    assert correlated - plain == pytest.approx(added, rel=1e-5)
    rise = margin_bound(0, plain + added, 90, 0.05) - margin_bound(0, plain, 90, 0.05)
    assert record["pac_bayes/margin_bound_correlated"] - record["pac_bayes/margin_bound"] == pytest.approx(
        rise, rel=1e-4
    )


def test_independent_weights_give_about_a_half():
    cosines = (estimators.pearson_and_cosine(*map(all_rows, torch.randn(2, 100, 5)))[1].item() for _ in range(400))
    assert statistics.fmean(kl.cross_layer_kl(r, 100) for r in cosines) == pytest.approx(0.5, abs=0.12)


def test_infinite_and_undefined_terms_have_no_value():
    model = nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 3))
    model[1].weight.data = model[0].weight.data.T
    found = layer_correlations(model, torch.zeros(1, 3))
    assert (found.cross_layer_kl, found.skipped) == ({}, {"0-1": "a correlation of 1 or none, which has no KL"})
    model[0].weight.data = torch.randn(5, 1) * torch.randn(3)
    assert "0" not in layer_correlations(model, torch.zeros(1, 3)).within_layer_kl
    column = torch.randn(5, 1)
    cancelling = all_rows(torch.cat([column, -column], 1))
    assert estimators.pearson_and_cosine(all_rows(torch.randn(5, 3)), cancelling)[1].isnan()


@pytest.mark.parametrize("monitor", [CrossLayerCorrelationMonitor, BoundsMonitor])
def test_the_monitors_log_each_term_and_the_sums(monitor):
    net = nn.Sequential(nn.Linear(6, 5), nn.ReLU(), nn.Linear(5, 4), nn.ReLU(), nn.Linear(4, 3))
    fit(Classifier(net), monitor(), logger=(logger := MemoryLogger()), max_epochs=1)
    logged = {key: value for _, row in logger.rows for key, value in row.items()}
    (within, cross), (_, next_cross) = dense_terms(net[0], net[2]), dense_terms(net[2], net[4])
    assert logged["within_layer_kl/net.0"] == pytest.approx(within, rel=1e-4)
    assert logged["cross_layer_kl/net.0-net.2"] == pytest.approx(cross, rel=1e-4)
    assert logged["cross_layer/kl"] == pytest.approx(cross + next_cross, rel=1e-4)
    assert logged["within_layer/kl"] == pytest.approx(sum(logged[f"within_layer_kl/net.{i}"] for i in (0, 2, 4)))


@pytest.mark.parametrize("number", [0.1, torch.tensor(0.1, dtype=torch.float64)])
def test_one_correlation_serves_all_pairs(number):
    moves = [torch.ones(2), torch.ones(1), torch.ones(3)]
    assert correlated_layers_kl(moves, 1.0, number) == correlated_layers_kl(moves, 1.0, [0.1, 0.1])
