"""The domain of path-norms: a unit carries the sum of `abs(product of weights) ** q` over the paths to it."""

import math
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from lightning_bounds.errors import CannotMeasureError
from lightning_bounds.isolation.devices import is_host
from lightning_bounds.paths.domains.base import LipschitzFunction, PathDomain, Reader
from lightning_bounds.paths.numbers.logarithms import LogNumbers
from lightning_bounds.paths.numbers.plain import PlainNumbers, in_float64
from lightning_bounds.paths.numbers.scaled import ScaledNumbers
from lightning_bounds.paths.numbers.underflow import OutOfRangeError
from lightning_bounds.program import steps
from lightning_bounds.program.interpreter import Program


def _scalar(value: float) -> Tensor:
    return torch.tensor(value, dtype=torch.float64, device="cpu")


class PathSums(PathDomain[Any]):
    """One pass on an input of ones, in any kind of numbers."""

    def __init__(self, numbers: LogNumbers | PlainNumbers | ScaledNumbers, reader: Reader | None = None) -> None:
        self.numbers: Any = numbers
        self._reader = reader

    def read(self, step: steps.Step) -> list[Any]:
        return super().read(step) if self._reader is None else self._reader(step)

    def source(self, step: steps.Source, limit: Tensor | None) -> Any:
        return self.numbers.full(step.shape, 1.0)

    def constant(self, step: steps.Constant, constant: Tensor) -> Any:
        return self.numbers.lift(constant)

    def affine(self, step: steps.Affine, x: Any, scale: Tensor | None, shift: Tensor | None) -> Any:
        return self.numbers.affine(x, scale, shift)

    def linear(self, step: steps.Linear, x: Any, weight: Any) -> Any:
        # A reader's tensor of magnitudes is whole already, and joining the gradients of blocks would copy it once more.
        if self._reader is not None and isinstance(weight, Tensor):
            return self.linear_block(x, weight, step.function)
        return super().linear(step, x, weight)

    def linear_block(self, x: Any, weight: Tensor, function: steps.Bilinear) -> Any:
        return self.numbers.linear(x, weight, function)

    def add(self, step: steps.Add, a: Any, b: Any) -> Any:
        return self.numbers.add(a, b)

    def move(self, step: steps.Move, *arguments: Any) -> Any:
        count = len(arguments) - len(step.constants)
        indices = [index.to(self.numbers.device) for index in arguments[count:]]
        return self.numbers.move(list(arguments[:count]), lambda *values: step.function(*values, *indices))

    def total(self, step: steps.Total, x: Any) -> Any:
        return self.numbers.total(x, step.function)

    def extreme(self, step: steps.Choice, x: Any) -> Any:
        return self.numbers.total(x, step.total)

    def lipschitz_map(self, function: LipschitzFunction, x: Any) -> Any:
        return self.grown(x, function.lipschitz, function.at_zero)

    def grown(self, x: Any, factor: float, term: float = 0.0) -> Any:
        """`x * abs(factor) + abs(term)`."""
        if factor == 1 and term == 0:
            return x
        return self.numbers.affine(x, _scalar(factor), _scalar(term) if term else None)

    def prelu(self, step: steps.Prelu, x: Any, slope: Tensor) -> Any:
        return self.numbers.affine(x, slope.abs().clamp(min=1), None)


def finite(logs: Tensor) -> Tensor:
    """The logarithms of path sums, unless one is infinite or NaN."""
    if not logs.max().item() < math.inf:
        raise CannotMeasureError("A constant of the model is NaN or infinite, so it has no finite bound.")
    return logs


def log_path_sums(
    program: Program, q: float, device: torch.device, dtype: torch.dtype, magnitudes: Reader | None = None
) -> Tensor:
    """The logarithm of each output's path sum, from the fastest numbers, starting at `dtype`, that lose nothing.

    All are `finite`. `magnitudes` reads the constants in place of the model, and gives the weights of linear steps
    without their signs.
    """

    def run(numbers: LogNumbers | PlainNumbers | ScaledNumbers) -> Tensor:
        domain = PathSums(numbers, magnitudes)
        return torch.cat([domain.numbers.logs(output).flatten() for output in program.run(domain)])

    if not torch.is_grad_enabled() and (dtype == torch.float64 or not is_host(device)):
        return finite(in_float64(device, run, q))
    for float_type in dict.fromkeys((dtype, torch.float64)):
        with suppress(OutOfRangeError):
            return run(ScaledNumbers(device, float_type, q, takes_magnitudes=magnitudes is not None))
    return finite(run(LogNumbers(device, q)))
