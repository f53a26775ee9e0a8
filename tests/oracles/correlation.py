"""The correlation statistics by their definitions."""

from itertools import combinations, permutations

import numpy as np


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
