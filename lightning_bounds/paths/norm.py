"""The domain of path-norms: a unit carries the sum of `abs(product of weights) ** q` over the paths to it."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from lightning_bounds.paths.log_numbers import LogNumbers
from lightning_bounds.paths.scaled_numbers import OutOfRangeError, ScaledNumbers
from lightning_bounds.paths.steps import Domain, Program, Step

Reader = Callable[[Step], list[Any]]


def _scalar(value: float) -> Tensor:
    return torch.tensor(value, dtype=torch.float64, device="cpu")


class PathSums(Domain[Any]):
    """One pass on an input of ones, in either kind of numbers."""

    def __init__(self, numbers: LogNumbers | ScaledNumbers, reader: Reader | None = None) -> None:
        self.numbers: Any = numbers
        self._reader = reader

    def read(self, step: Step) -> list[Any]:
        return super().read(step) if self._reader is None else self._reader(step)

    def source(self, limit: Tensor | None, *, shape: torch.Size, is_primary: bool) -> Any:
        return self.numbers.full(shape, 1.0)

    def constant(self, constant: Tensor) -> Any:
        return self.numbers.lift(constant)

    def affine(self, x: Any, scale: Tensor | None, shift: Tensor | None) -> Any:
        return self.numbers.affine(x, scale, shift)

    def linear_block(self, x: Any, weight: Tensor, function: Callable[[Tensor, Tensor], Tensor]) -> Any:
        return self.numbers.linear(x, weight, function)

    def add(self, a: Any, b: Any) -> Any:
        return self.numbers.add(a, b)

    def move(self, *arguments: Any, function: Callable[..., Tensor], count: int) -> Any:
        indices = [index.to(self.numbers.device) for index in arguments[count:]]
        return self.numbers.move(list(arguments[:count]), lambda *values: function(*values, *indices))

    def total(self, x: Any, *, function: Callable[[Tensor], Tensor]) -> Any:
        return self.numbers.total(x, function)

    def maximum(self, x: Any, *, largest: Any, total: Callable[[Tensor], Tensor], window: int) -> Any:
        return self.numbers.total(x, total)

    def pointwise(self, x: Any, *, lipschitz: float, at_zero: float, largest: float) -> Any:
        if lipschitz == 1 and at_zero == 0:
            return x
        return self.numbers.affine(x, _scalar(lipschitz), _scalar(at_zero) if at_zero else None)

    def slope(self, x: Any, slope: Tensor) -> Any:
        return self.numbers.affine(x, slope.abs().clamp(min=1), None)


def log_path_sums(
    program: Program, q: float, device: torch.device, dtype: torch.dtype, magnitudes: Reader | None = None
) -> Tensor:
    """The logarithm of each output's path sum, from the fastest numbers, starting at `dtype`, that lose nothing.

    `magnitudes` reads the constants in place of the model, and gives the weights of linear steps without their signs.
    """

    def run(numbers: LogNumbers | ScaledNumbers) -> Tensor:
        domain = PathSums(numbers, magnitudes)
        return torch.cat([domain.numbers.logs(output).flatten() for output in program.run(domain)])

    for float_type in dict.fromkeys((dtype, torch.float64)):
        with suppress(OutOfRangeError, OverflowError):
            return run(ScaledNumbers(device, float_type, q, takes_magnitudes=magnitudes is not None))
    return run(LogNumbers(device, q))
