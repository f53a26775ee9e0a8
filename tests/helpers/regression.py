"""A small regression: inputs, a target, and one of two groups."""

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def noisy_line(count, seed):
    generator = torch.Generator().manual_seed(seed)
    inputs, noise = torch.randn(count, 6, generator=generator), torch.randn(count, 1, generator=generator)
    return TensorDataset(inputs, 0.4 * inputs.sum(1, keepdim=True) + 0.5 * noise, torch.arange(count) % 2)


# Both sizes are odd, so the last batch is smaller and a distributed sampler pads.
TRAIN, VAL = noisy_line(101, 1), noisy_line(71, 2)


def loaders(train=TRAIN, val=VAL):
    return DataLoader(train, 16, shuffle=True), DataLoader(val, 16)


def net():
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Dropout(0.1), nn.Linear(8, 1), nn.Hardtanh(-3, 3))


@torch.no_grad()
def losses_one_by_one(loss, network, dataset):
    """The loss of a batch of one, for each example."""
    batches = (dataset[index : index + 1] for index in range(len(dataset)))
    return np.array([float(loss(network.eval()(inputs), *others)) for inputs, *others in batches])
