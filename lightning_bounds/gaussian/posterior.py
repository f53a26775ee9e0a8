"""Exact Bayesian regression under a Gaussian-process prior."""

import math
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
    """Predictions in float64. The outputs are independent and share one covariance, which leaves out the noise.

    Attributes:
        mean: One row per test example.
        variance: One entry per test example.
        log_marginal_likelihood: ln p(y_train | x_train) under the prior and the noise, summed over the outputs.
        covariance: Between the test examples, if `full_covariance` asked for it.
    """

    mean: Tensor
    variance: Tensor
    log_marginal_likelihood: Tensor
    covariance: Tensor | None


@torch.no_grad()
def gp_posterior(
    kernel: Callable[[Tensor, Tensor], Tensor],
    x_train: Tensor,
    y_train: Tensor,
    x_test: Tensor,
    *,
    noise: float,
    full_covariance: bool = False,
) -> Posterior:
    """Exact Gaussian-process regression with a zero prior mean, by Cholesky decomposition.

    With A = K_XX + noise I over n examples, mean = K_*X A^-1 Y and covariance = K_** - K_*X A^-1 K_X*. Each output y
    adds -(y^T A^-1 y + ln det A + n ln(2 pi)) / 2 to the log marginal likelihood.

    Args:
        kernel: Gives the covariance matrix of two float64 batches.
        x_train, y_train: The training inputs, and their targets as (examples,) or (examples, outputs).
        x_test: The inputs to predict at.
        noise: The variance of the Gaussian noise on the targets.
        full_covariance: Also give the covariance between all test examples, and not only its diagonal.
    Returns: The posterior at `x_test`, and the log marginal likelihood, by which kernels and noises can be compared.
        The variance follows from the prior, and bounds no error.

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
    blocks = []
    for start in range(0, len(x_test), _TEST_BLOCK):
        rows = slice(start, start + _TEST_BLOCK)
        whitened = torch.linalg.solve_triangular(factor, covariance(x_test[rows], x_train).T, upper=False)
        prior = torch.cat([covariance(part, part).diagonal() for part in x_test[rows].split(_DIAGONAL_BLOCK)])
        mean[rows] = whitened.T @ targets
        variance[rows] = prior - torch.linalg.vector_norm(whitened, dim=0).square()
        blocks += [whitened] if full_covariance else []
    variance.clamp_(min=0)
    joint = factor.new_empty(0, 0) if full_covariance else None
    if blocks:
        whitened = torch.cat(blocks, 1)
        joint = covariance(x_test, x_test) - whitened.T @ whitened
        joint = (joint + joint.T).div_(2)  # Rounding must leave it symmetric, with `variance` on its diagonal.
        joint.diagonal().copy_(variance)
    normaliser = factor.diagonal().log().sum() + count * math.log(2 * math.pi) / 2
    likelihood = -targets.square().sum() / 2 - targets.shape[1] * normaliser
    return Posterior(mean.view(len(x_test), *y_train.shape[1:]), variance, likelihood, joint)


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
