"""The correlation statistics by their definitions."""

from itertools import combinations, permutations

import numpy as np
import torch
from torch.distributions import MultivariateNormal, kl_divergence


def hsic(first, second):
    """The U-statistic over all tuples of distinct units."""
    units = range(len(first))
    pairs = np.mean([first[i, j] * second[i, j] for i, j in permutations(units, 2)])
    triples = np.mean([first[i, j] * second[i, k] for i, j, k in permutations(units, 3)])
    quadruples = np.mean([first[i, j] * second[k, m] for i, j, k, m in permutations(units, 4)])
    return pairs - 2 * triples + quadruples


def alignment(incoming, outgoing):
    directions = [
        np.array([row / np.linalg.norm(row) for row in side.double().numpy()]) for side in (incoming, outgoing)
    ]
    first, second = (rows @ rows.T for rows in directions)
    return hsic(first, second) / np.sqrt(hsic(first, first) * hsic(second, second))


def pearson(incoming, outgoing):
    return np.mean([np.corrcoef(p, q)[0, 1] for p in incoming.double().numpy().T for q in outgoing.double().numpy().T])


def mean_absolute_cosine(rows):
    pairs = combinations(rows.double().numpy(), 2)
    return np.mean([abs(a @ b) / np.linalg.norm(a) / np.linalg.norm(b) for a, b in pairs])


def mean_column_cosine(incoming, outgoing):
    first, second = (
        ((side - side.mean(0)) / side.std(0)).mean(1) for side in (incoming.double().numpy(), outgoing.double().numpy())
    )
    return first @ second / np.linalg.norm(first) / np.linalg.norm(second)


def kl_from_independence(correlations):
    """Between dense Gaussians with the same mean and the same, unequal variances."""
    count = len(correlations)
    mean, spread = torch.zeros(count).double(), torch.linspace(0.5, 2, count).double()
    posterior = MultivariateNormal(mean, spread[:, None] * correlations * spread)
    return float(kl_divergence(posterior, MultivariateNormal(mean, spread.square().diag())))


def within_layer_kl(correlation, units, inputs):
    between_units = torch.full((units, units), correlation, dtype=torch.float64).fill_diagonal_(1)
    return kl_from_independence(torch.kron(between_units, torch.eye(inputs).double()))


def cross_layer_kl(correlation, incoming, outgoing):
    """Over all weights of both layers. Each unit's mean incoming weight correlates with its mean outgoing one."""
    (units, inputs), outputs = incoming.shape, outgoing.shape[1]
    one_unit = torch.full((inputs, outputs), correlation / np.sqrt(inputs * outputs), dtype=torch.float64)
    cross = torch.kron(torch.eye(units).double(), one_unit)
    joint = torch.eye(sum(cross.shape)).double()
    joint[: len(cross), len(cross) :], joint[len(cross) :, : len(cross)] = cross, cross.T
    return kl_from_independence(joint)


def centred_cosines(rows):
    """The U-centred cosines at norm 1. The alignment is the inner product of two such matrices."""
    directions = torch.nn.functional.normalize(rows.double(), dim=1).numpy()
    cosines, count = directions @ directions.T, len(rows)
    np.fill_diagonal(cosines, 0)
    sums = cosines.sum(0)
    centred = cosines - (sums[:, None] + sums) / (count - 2) + sums.sum() / ((count - 1) * (count - 2))
    np.fill_diagonal(centred, 0)
    return centred / np.linalg.norm(centred)


def cosine_under_random_signs(weight, draws=20):
    """The mean absolute cosine of (units, inputs, kernel positions), with a fair coin for each weight's sign."""
    sets = weight.permute(2, 0, 1) if weight.shape[2] == 1 else weight.transpose(0, 1)
    directions = torch.nn.functional.normalize(sets * torch.randn(draws, *sets.shape).sign(), dim=-1)
    first, second = torch.triu_indices(len(weight), len(weight), 1)
    return (directions @ directions.mT)[..., first, second].abs().mean().item()


def dense_kl(moves, scales, correlations):
    """Between Gaussians over all weights, the posterior with this correlation matrix and the prior with none."""
    mean = torch.cat([move.flatten() for move in moves]).double()
    spread = torch.cat(
        [torch.full((move.numel(),), s, dtype=torch.float64) for move, s in zip(moves, scales, strict=True)]
    )
    posterior = MultivariateNormal(mean, spread[:, None] * correlations * spread)
    return float(kl_divergence(posterior, MultivariateNormal(torch.zeros_like(mean), spread.square().diag())))


def block_tridiagonal(blocks):
    """Identities on the diagonal, and the blocks beside it."""
    above = torch.block_diag(*blocks).double()
    above = torch.nn.functional.pad(above, (len(blocks[0]), 0, 0, blocks[-1].shape[1]))
    return torch.eye(len(above)).double() + above + above.T
