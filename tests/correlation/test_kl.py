import statistics

import pytest
import torch
from torch import nn

from lightning_bounds import BoundsMonitor, CrossLayerCorrelationMonitor, layer_correlations
from lightning_bounds.correlation import estimators, kl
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


def test_independent_weights_give_about_a_half():
    cosines = (
        estimators.pearson_and_cosine(*([all_rows(w)] for w in torch.randn(2, 100, 5)))[1].item() for _ in range(400)
    )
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
    assert estimators.pearson_and_cosine([all_rows(torch.randn(5, 3))], [cancelling])[1].isnan()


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
