import copy
import random

import numpy as np
import pytest
import torch
import torchmetrics
from torch import nn

from lightning_bounds import log10_path_norm
from lightning_bounds.isolation.model import untouched
from lightning_bounds.isolation.state import reachable


class Meddling(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(5, 4, max_norm=0.1)
        self.layer, self.frozen = nn.Linear(4, 4), nn.BatchNorm1d(4).eval()
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("mean", torch.zeros(4))
        self.register_buffer("variance", torch.ones(4))
        self.seen, self.count = [], 0
        self.generator, self.numpy_generator = torch.Generator().manual_seed(1), np.random.default_rng(1)

    def forward(self, tokens):
        x = self.table(tokens)
        self.layer.weight.data.clamp_(-0.1, 0.1)
        self.layer.bias.data = torch.zeros(4)
        self.calls += 1
        self.count += 1
        self.seen.append(x)
        self.cache = x
        nn.functional.batch_norm(x, self.mean, self.variance, training=True)
        torch.rand(1), torch.rand(1, generator=self.generator), random.random(), np.random.rand()
        self.numpy_generator.random()
        return self.frozen(self.layer(x))


def snapshot(model):
    return (
        {name: tensor.tolist() for name, tensor in model.state_dict().items()},
        [(module.training, sorted(vars(module))) for module in model.modules()],
        (
            list(model.seen),
            model.count,
            model.generator.get_state().tolist(),
            copy.deepcopy(model.numpy_generator).random(),
        ),
        (
            torch.get_rng_state().tolist(),
            random.getstate(),
            np.random.get_state()[1].tolist(),
            np.random.get_state()[2],
        ),
    )


def test_everything_is_put_back_even_after_an_error():
    model = Meddling()
    before = snapshot(model)

    def run_and_fail():
        with untouched(model):
            model(torch.arange(5))
            assert snapshot(model)[0] != before[0]
            raise KeyError

    with pytest.raises(KeyError):
        run_and_fail()
    assert snapshot(model) == before


def test_a_capture_between_forward_and_backward_does_not_break_the_gradient():
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3).eval(), nn.Linear(3, 1))
    x = torch.randn(4, 3)
    expected = torch.autograd.grad(model(x).sum(), model[0].weight)
    loss = model(x).sum()
    log10_path_norm(model, x)
    torch.testing.assert_close(torch.autograd.grad(loss, model[0].weight), expected, rtol=0, atol=0)


def test_a_metric_is_restored_without_searching_its_library():
    metric = torchmetrics.Accuracy("multiclass", num_classes=3)
    assert len(list(reachable([metric]))) < 200
    with untouched(metric):
        metric.update(torch.randn(5, 3), torch.zeros(5, dtype=torch.long))
    assert (int(metric.tp + metric.fn), metric.update_count) == (0, 0)
