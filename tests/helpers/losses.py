"""Losses of unusual forms, for `harness.Classifier`."""

import torch
from torch import nn
from torch.nn import functional

from tests.helpers.harness import Classifier


def mixup(module, batch):
    order = torch.randperm(len(batch[0]))
    share = torch.rand(()).item()
    targets = functional.one_hot(batch[1], 3)
    mixed = share * targets + (1 - share) * targets[order]
    return functional.cross_entropy(module.net(share * batch[0] + (1 - share) * batch[0][order]), mixed)


def binary(outputs, **options):
    loss = functional.binary_cross_entropy_with_logits
    return Classifier(nn.Linear(6, outputs), lambda m, b: loss(m.net(b[0]), (b[0][:, :outputs] > 0).float(), **options))


def pixels():
    net = nn.Sequential(nn.Unflatten(1, (1, 6)), nn.Conv1d(1, 3, 1))
    return Classifier(net, lambda module, batch: functional.cross_entropy(module.net(batch[0]), (batch[0] > 0).long()))
