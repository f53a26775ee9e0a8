import pytest
from torch import nn

from lightning_bounds import layer_correlations
from lightning_bounds.correlation.estimators import IndexedRows, Matrices
from tests.oracles import correlation as oracle


def all_rows(*matrices):
    return Matrices(*map(IndexedRows, matrices))


def defined(statistic):
    """An estimator's result as a float, or None where it is undefined."""
    return None if statistic.isnan() else statistic.item()


def correlations_of(incoming, outgoing):
    """Of the pair "0-2", whose shared units have these rows as their weights."""
    model = nn.Sequential(nn.Linear(*incoming.T.shape), nn.ReLU(), nn.Linear(*outgoing.shape))
    model[0].weight.data, model[2].weight.data = incoming, outgoing.T
    return layer_correlations(model, incoming[:1])


def assert_pair(result, name, incoming, outgoing):
    incoming, outgoing = (side.detach().flatten(1) for side in (incoming, outgoing))
    assert result.alignment[name] == pytest.approx(oracle.alignment(incoming, outgoing), abs=1e-9)
    assert result.pearson[name] == pytest.approx(oracle.pearson(incoming, outgoing), abs=1e-9)
