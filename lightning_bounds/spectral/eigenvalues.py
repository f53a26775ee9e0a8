"""Upper limits on the eigenvalues and inverses of symmetric float64 matrices, which hold despite rounding.

Each rests on a Cholesky factorisation that ran to its end. In floating point, that of an n x n matrix is the exact
factorisation of another matrix, whose distance in spectral norm is below `(n + 1) * EPS` times the trace. An estimate
only proposes the number to be proved.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

EPS = torch.finfo(torch.float64).eps
# Up to this size, all eigenvalues cost less than an iteration does.
_SMALL = 128
_ITERATIONS = 24


def _rising(value: float, factor: float) -> Iterator[float]:
    for _ in range(200):
        yield value
        value *= factor
    raise ArithmeticError("No multiple of the identity was proved to exceed the matrix, which cannot be finite.")


def _factor_of_gap(matrix: Tensor, level: float, shift: float) -> Tensor | None:
    """The Cholesky factor of `(1 + shift) I - matrix / level`, if there is one."""
    gap = matrix / -level
    gap.diagonal().add_(1 + shift)
    factor, failure = torch.linalg.cholesky_ex(gap)
    return None if failure else factor


def _cholesky_error(size: int) -> float:
    """The most that forming and factorising a matrix with entries within [-1, 1] changes it, in spectral norm."""
    return 2 * EPS * size * (size + 8)


def estimated_largest(matrix: Tensor) -> float:
    """The largest eigenvalue of a positive semi-definite matrix, or a little less, by Lanczos's method."""
    if len(matrix) > _SMALL:
        basis, images = matrix.new_zeros(2, _ITERATIONS, len(matrix))
        vector = matrix.new_empty(len(matrix)).normal_(generator=torch.Generator().manual_seed(0))
        for index in range(_ITERATIONS):
            basis[index] = vector / vector.norm()
            vector = images[index] = matrix @ basis[index]
            for _ in range(2):  # Once would leave too much rounding.
                vector = vector - (basis @ vector) @ basis
            if vector.norm() <= 1e-10 * images[index].norm():
                break
        matrix = basis @ images.T
    return float(torch.linalg.eigvalsh(matrix)[-1])


def proved_largest(matrix: Tensor) -> float:
    """A number just above the largest eigenvalue of a positive semi-definite matrix that is not 0."""
    level, error = estimated_largest(matrix), _cholesky_error(len(matrix))
    if _factor_of_gap(matrix, level * (1 + error), 0.0) is None:
        levels = (torch.linalg.eigvalsh(matrix)[-1].item() * (1 + margin) for margin in _rising(error, 4.0))
        level = next(tried for tried in levels if _factor_of_gap(matrix, tried, 0.0) is not None)
    return level * (1 + error) ** 2


def proved_inverse(matrix: Tensor, level: float) -> tuple[float, Tensor]:
    """`level`, raised until it is above all eigenvalues, and an upper limit on `(I - matrix / level)^-1`."""
    size = len(matrix)
    for tried in _rising(level, 1.25):
        if (factor := _factor_of_gap(matrix, tried, -_cholesky_error(size))) is not None:
            inverse = torch.cholesky_inverse(factor)
            # Inverting a triangle L errs by size * EPS * |L^-1| |L| |L^-1|, and the trace is the square of |L^-1|.
            if (error := 8 * EPS * math.pow(size * inverse.trace().item(), 1.5)) < 1e-3:
                break
    inverse.diagonal().add_(error)
    return tried, inverse


def proved_factor(matrix: Tensor) -> Tensor:
    """An L for which `L @ L.T` is just above a positive semi-definite matrix with a diagonal of 1."""
    shifts = _rising(2 * _cholesky_error(len(matrix)), 4.0)
    return next(factor for shift in shifts if (factor := _factor_of_gap(matrix, -1.0, shift - 1)) is not None)
