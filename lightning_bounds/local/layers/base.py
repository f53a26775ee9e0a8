"""What every layer can do, and the intervals that it works on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_bounds.local.rounding import Rounding
from lightning_bounds.program.steps import KernelAxis

Rows = Tensor | slice
Grid = tuple[int, ...]


class Sliding(NamedTuple):
    """How a 2-d kernel slides over one image, and the (channels, height, width) of its operand and its result."""

    kernel: tuple[KernelAxis, ...]
    operand: Grid
    result: Grid


def taken(values: Tensor, rows: Rows) -> Tensor:
    """`values[rows]`, by a faster kernel where `rows` lists positions."""
    return values[rows] if isinstance(rows, slice) or rows.dtype == torch.bool else values.index_select(0, rows)


def dot(coefficients: Tensor, values: Tensor) -> Tensor:
    """(examples, rows, entries) times (examples, entries), summed over the entries. One example's rows serve all."""
    if len(coefficients) == 1:
        return values @ coefficients[0].T
    return (values[:, None] @ coefficients.mT)[:, 0]


@dataclass(frozen=True)
class Box:
    """Limits on each entry, as (examples, entries). They include `noise`, the rounding of the layer that gave them."""

    low: Tensor
    high: Tensor
    noise: Tensor | None = None

    @cached_property
    def centre(self) -> Tensor:
        return (self.low + self.high).mul_(0.5)

    @cached_property
    def radius(self) -> Tensor:
        return (self.high - self.low).mul_(0.5)

    @cached_property
    def magnitude(self) -> Tensor:
        return torch.maximum(-self.low, self.high)

    def take(self, rows: Rows) -> "Box":
        return Box(*(None if part is None else taken(part, rows) for part in (self.low, self.high, self.noise)))  # type: ignore[arg-type]

    def least(self, coefficients: Tensor, rounding: Rounding | None) -> Tensor:
        """A lower bound on each row of `coefficients` times any point of the box."""
        radius = self.radius
        if rounding is not None:
            radius = radius.add(self.magnitude, alpha=2 * rounding.of_dot(radius.shape[1]))
        return dot(coefficients, self.centre) - dot(coefficients.abs(), radius)


@dataclass(frozen=True)
class Slopes:
    """Limits `centre +- radius` on gradients, as (examples, rows, entries)."""

    centre: Tensor
    radius: Tensor

    @property
    def magnitude(self) -> Tensor:
        return self.centre.abs() + self.radius

    @classmethod
    def within(cls, magnitude: Tensor) -> "Slopes":
        return cls(torch.zeros_like(magnitude), magnitude)

    def __add__(self, other: "Slopes") -> "Slopes":
        return Slopes(self.centre + other.centre, self.radius + other.radius)

    def widened(self, share: float) -> "Slopes":
        return Slopes(self.centre, self.radius.add(self.magnitude, alpha=share))

    def times(self, low: Tensor, high: Tensor) -> "Slopes":
        """The product with any factor between `low` and `high`, which broadcast against the gradients."""
        below, above = self.centre - self.radius, self.centre + self.radius
        least, most = product_range(below, above, low, high)
        return Slopes((least + most) / 2, (most - least) / 2)


def product_range(a_low: Tensor, a_high: Tensor, b_low: Tensor, b_high: Tensor) -> tuple[Tensor, Tensor]:
    corners = a_low * b_low, a_low * b_high, a_high * b_low, a_high * b_high
    least = torch.minimum(torch.minimum(*corners[:2]), torch.minimum(*corners[2:]))
    return least, torch.maximum(torch.maximum(*corners[:2]), torch.maximum(*corners[2:]))


Boxes = Mapping["Layer", Box]
# The coefficients on each operand, or on none if the layer has used them up, and the constant that is left over.
Pulled = tuple[Sequence[Tensor], Tensor | None]


class Layer:
    """A function of earlier layers, with `size` entries. `rounding` is None where rounding is ignored.

    `cost` counts the work of carrying one row of coefficients back through it, in entries touched. `terms` is the
    most numbers that doing so adds up for one result.
    """

    terms = 1
    sliding: Sliding | None = None

    def __init__(self, operands: Sequence["Layer"], size: int, rounding: Rounding | None) -> None:
        self.operands, self.size, self.rounding = tuple(operands), size, rounding
        self.cost = size + sum(operand.size for operand in operands)

    def interval(self, *operands: Box) -> Box:
        """A box around the layer's values, exact or as the model rounds them, for any operands in their boxes."""
        raise NotImplementedError

    def pull_back(self, coefficients: Tensor, boxes: Boxes) -> Pulled:
        """A linear function of the operands that is at most `coefficients` times the layer. By default, a constant."""
        return (), boxes[self].least(coefficients, self.rounding)

    def pull_back_entries(self, entries: Tensor, signs: Tensor, boxes: Boxes) -> Pulled | None:
        """`pull_back` for rows that hold only `signs` at `entries`, if the layer has a faster way to do that."""
        return None

    def pull_back_slopes(self, slopes: Slopes, boxes: Boxes) -> Sequence[Slopes]:
        """Limits on the gradient in each operand, from limits on that in the layer. The caller allows for rounding."""
        return ()

    def noisy(self, low: Tensor, high: Tensor, magnitude: Tensor, roundings: int = 0) -> Box:
        """The box, widened by so many roundings of numbers up to `magnitude`."""
        if self.rounding is None:
            return Box(low, high)
        noise = self.rounding.checked(magnitude * self.rounding.of_both(roundings), magnitude, roundings)
        return Box(low - noise, high + noise, noise)

    def noise_cost(self, coefficients: Tensor, boxes: Boxes) -> Tensor | None:
        noise = boxes[self].noise
        return None if noise is None else -dot(coefficients.abs(), noise)
