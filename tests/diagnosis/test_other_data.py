"""Real training runs on scikit-learn's data, with one problem planted or none."""

import numpy as np
import pytest
import torch
from sklearn.datasets import load_breast_cancer, load_digits
from sklearn.preprocessing import scale
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_bounds import ClassGapMonitor
from tests.helpers.harness import Classifier, fit

pytestmark = pytest.mark.slow

FAULTS = ("label_noise", "shift", "leakage", "rare_class")


class WithAdam(Classifier):
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 5e-3)


def loaded(name):
    x, y = (load_breast_cancer if name == "breast cancer" else load_digits)(return_X_y=True)
    return scale(x) if name == "breast cancer" else x / 16, y % 2 if name == "odd digits" else y


@pytest.mark.parametrize("problem", [None, *FAULTS])
@pytest.mark.parametrize("name", ["digits", "odd digits", "breast cancer"])
def test_the_planted_problem_is_named_and_no_other(name, problem):
    (x, y), generator = loaded(name), np.random.default_rng(10)
    train, held_out = np.split(generator.permutation(len(y)), [2 * len(y) // 3])
    first, second = generator.permutation(y.max() + 1)[:2].tolist()
    if problem == "label_noise":
        y[train[y[train] == second][::4]] = first
    elif problem == "shift":
        x[train[y[train] == first], 0] = 4
    elif problem == "leakage":
        held_out[:5] = train[:5]
    elif problem == "rare_class":
        train = np.setdiff1d(train, train[y[train] == first][8:])
    sets = [TensorDataset(torch.tensor(x[rows]).float(), torch.tensor(y[rows])) for rows in (train, held_out)]
    module = WithAdam(nn.Sequential(nn.Linear(x.shape[1], 64), nn.ReLU(), nn.Linear(64, y.max() + 1)))
    data = DataLoader(sets[0], 64, shuffle=True), DataLoader(sets[1], 600)
    fit(module, monitor := ClassGapMonitor(summary=False), data=data, max_epochs=10)
    found = [finding for finding in monitor.findings if finding.kind in FAULTS]
    assert [finding.kind for finding in found] == [problem] * (problem is not None)
    if problem == "leakage":
        assert found[0].examples == tuple(range(5))
    elif problem is not None:
        assert found[0].classes == ((first, second) if problem == "label_noise" else (first,))
