"""Simulated and enumerated samples with known true gaps, for measuring the levels of intervals and tests."""

import functools

import numpy as np
import torch
from scipy import stats
from sklearn.datasets import load_digits
from torch import nn

from lightning_bounds.classwise.counts import ClassTotals
from lightning_bounds.classwise.intervals import newcombe

POPULATION = 200_000


def error_totals(examples, errors):
    examples, errors = torch.broadcast_tensors(*(torch.tensor(np.array(side, float)) for side in (examples, errors)))
    return ClassTotals(examples, errors, torch.zeros_like(errors), torch.zeros_like(errors))


def loss_totals(losses):
    """The totals over the last axis."""
    sums = torch.from_numpy(np.stack([losses.sum(-1), (losses**2).sum(-1)]))
    return ClassTotals(torch.full_like(sums[0], losses.shape[-1]), torch.zeros_like(sums[0]), *sums)


def covers(estimate, truth):
    """Whether each interval holds the truth. A missing interval does not."""
    truth = torch.as_tensor(truth, dtype=torch.float64)
    return ((estimate.low <= truth + 1e-12) & (truth - 1e-12 <= estimate.high)).numpy()


def assert_rarely(events, rate, context="", *, false_failures=1e-4):
    """Fails if independent events are more frequent than `rate` can explain, and returns their frequency."""
    assert events.sum() <= stats.binom.isf(false_failures, events.size, rate), f"{events.mean():.1%} for {context}"
    return events.mean()


def exact_error_coverage(train_size, validation_size, rates):
    """The coverage of the error gap's 95% interval for each pair of true rates, summed over all possible counts."""
    counts = np.meshgrid(np.arange(train_size + 1), np.arange(validation_size + 1), indexing="ij")
    gap = newcombe(error_totals(train_size, counts[0]), error_totals(validation_size, counts[1]), 0.95)
    train, validation = (
        stats.binom.pmf(np.arange(size + 1), size, rates[:, None]) for size in (train_size, validation_size)
    )
    return np.array(
        [[train[i] @ covers(gap, q - p) @ validation[j] for j, q in enumerate(rates)] for i, p in enumerate(rates)]
    )


def class_sizes(layout, classes):
    """Examples per split and class, for a pair of sizes or the name of an unequal layout."""
    if not isinstance(layout, str):
        return np.array(layout)[:, None].repeat(classes, 1)
    tail, two_large = np.geomspace(5000, 5, classes).round(), np.where(np.arange(classes) < 2, 5000, 5)
    layouts = {"long tail": (tail, tail), "label shift": (tail, tail[::-1]), "two large": (two_large, two_large)}
    return np.array(layouts[layout], int)


def drawn_counts(generator, sizes, rates, runs):
    """Examples and errors of shape (2, runs, classes), from sizes and true error rates of shape (2, classes)."""
    examples = np.broadcast_to(sizes[:, None], (2, runs, sizes.shape[1]))
    return examples.astype(float), generator.binomial(examples, np.asarray(rates)[:, None]).astype(float)


def softplus_losses(generator, mean, spread):
    """A population of cross-entropies whose margins are normal."""
    return np.logaddexp(0, -generator.normal(mean, spread, POPULATION))


def with_confident_mistakes(generator, losses, share, loss):
    return np.where(generator.random(len(losses)) < share, loss, losses)


@functools.cache
def digit_losses():
    """Each class's training and held-out losses of an MLP on digits: early, when trained, and when overconfident."""
    digits, populations = load_digits(), []
    inputs, labels = torch.tensor(digits.data).float() / 4, torch.tensor(digits.target)
    is_seen = torch.arange(len(labels)) < 400
    model = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    for step in range(301):
        losses = nn.functional.cross_entropy(model(inputs), labels, reduction="none")
        if step in (3, 15, 300):
            sides = [[losses[side & (labels == label)] for side in (is_seen, ~is_seen)] for label in range(10)]
            populations.append([[side.detach().double().numpy() for side in pair] for pair in sides])
        optimizer.zero_grad()
        losses[is_seen].mean().backward()
        optimizer.step()
    return populations
