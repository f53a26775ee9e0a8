"""Exact Bayesian regression under a Gaussian-process prior."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_bounds.arguments import checked_number, require_finite_tensor
from lightning_bounds.isolation.devices import as_float64, moved

_TEST_BLOCK = 2048
_DIAGONAL_BLOCK = 64


@dataclass(frozen=True)
class Posterior:
    """Predictions in float64. `variance` has one entry per test example, shared by all outputs, without the noise."""

    mean: Tensor
    variance: Tensor


@torch.no_grad()
def gp_posterior(
    kernel: Callable[[Tensor, Tensor], Tensor], x_train: Tensor, y_train: Tensor, x_test: Tensor, *, noise: float
) -> Posterior:
    """Exact Gaussian-process regression with a zero prior mean, by Cholesky decomposition.

    mean = K_*X (K_XX + noise I)^-1 Y, and variance = K_** - K_*X (K_XX + noise I)^-1 K_X* on the diagonal.

    Args:
        kernel: Gives the covariance matrix of two float64 batches.
        x_train, y_train: The training inputs, and their targets as (examples,) or (examples, outputs).
        x_test: The inputs to predict at.
        noise: The variance of the Gaussian noise on the targets.
    Returns: The posterior mean and variance at `x_test`. The variance follows from the prior, and bounds no error.

    >>> x = torch.ones(1, 1)
    >>> posterior = gp_posterior(lambda a, b: a @ b.T, x, torch.tensor([4.0]), 2 * x, noise=3.0)
    >>> posterior.mean.tolist(), posterior.variance.tolist()
    ([2.0], [3.0])
    """
    noise = checked_number("noise", noise)
    for name, value in (("x_train", x_train), ("y_train", y_train), ("x_test", x_test)):
        require_finite_tensor(name, value)
    if not x_train.ndim or not len(x_train) or x_test.ndim != x_train.ndim or x_test.shape[1:] != x_train.shape[1:]:
        raise ValueError(
            "`x_train` must hold at least one example, and `x_test` examples of the same shape, got "
            f"{tuple(x_train.shape)} and {tuple(x_test.shape)}."
        )
    if y_train.shape[:1] != (count := len(x_train),) or y_train.ndim > 2:
        raise ValueError(f"`y_train` must be shaped ({count},) or ({count}, outputs), got {tuple(y_train.shape)}.")

    def covariance(a: Tensor, b: Tensor) -> Tensor:
        matrix = kernel(as_float64(a), as_float64(b))
        require_finite_tensor("kernel(a, b)", matrix)
        if matrix.shape != (len(a), len(b)):
            raise ValueError(f"`kernel(a, b)` must be shaped ({len(a)}, {len(b)}), got {tuple(matrix.shape)}.")
        return as_float64(matrix)

    x_train = as_float64(x_train)
    factor = _cholesky(covariance(x_train, x_train).clone(), noise)
    targets = torch.linalg.solve_triangular(
        factor, moved(y_train, factor.device, factor.dtype).reshape(len(factor), -1), upper=False
    )
    mean, variance = factor.new_empty(len(x_test), targets.shape[1]), factor.new_empty(len(x_test))
    for start in range(0, len(x_test), _TEST_BLOCK):
        rows = slice(start, start + _TEST_BLOCK)
        whitened = torch.linalg.solve_triangular(factor, covariance(x_test[rows], x_train).T, upper=False)
        prior = torch.cat([covariance(part, part).diagonal() for part in x_test[rows].split(_DIAGONAL_BLOCK)])
        mean[rows] = whitened.T @ targets
        variance[rows] = prior - torch.linalg.vector_norm(whitened, dim=0).square()
    return Posterior(mean.view(len(x_test), *y_train.shape[1:]), variance.clamp_(min=0))


def _cholesky(matrix: Tensor, noise: float) -> Tensor:
    largest = float(matrix.diagonal().max())
    matrix.diagonal().add_(noise)
    factor: Tensor
    factor, failure = torch.linalg.cholesky_ex(matrix)
    # Rounding can leave a singular matrix a tiny positive pivot, and the solution is then noise.
    if failure or bool((factor.diagonal().square() <= 1e-14 * matrix.diagonal()).any()):
        raise ValueError(
            f"The kernel matrix plus `noise={noise:g}` is singular or indefinite, as duplicate examples or a very deep "
            f"kernel make it. Raise `noise`, say to {max(1e-6 * largest, 10 * noise) or 1e-6:.1g}."
        )
    return factor
