"""Plain floats serve only where nothing was lost, and logarithms take over elsewhere."""

import pytest
import torch
from torch import nn

import lightning_bounds as lb

X = torch.zeros(1, 1, dtype=torch.float64)


def chain(*exponents):
    """One path, whose weights are those powers of 10."""
    layers = [nn.Linear(1, 1, bias=False).double() for _ in exponents]
    for layer, exponent in zip(layers, exponents, strict=True):
        nn.init.constant_(layer.weight, 10.0**exponent)
    return nn.Sequential(*layers)


EXPONENTS = [(3, -5), (-90,) * 4 + (90,) * 4, (90,) * 4 + (-90,) * 4, (-200, 200), (-99, -110, 200), (-90, -250, 300)]


@pytest.mark.parametrize("exponents", EXPONENTS)
def test_values_that_leave_float64s_range_on_the_way_come_back(exponents):
    for q in (0.5, 1, 2, 3):
        assert lb.log10_path_norm(chain(*exponents), X, q=q) == pytest.approx(sum(exponents), abs=1e-9)
    pruned = chain(*exponents)
    nn.init.zeros_(pruned[-1].weight)
    assert 0 <= lb.log10_path_metric_bound(chain(*exponents), pruned, X) - sum(exponents) < 1e-8
