"""One step of the infinite-width recursion: an activation, then a dense layer or a convolution.

Tensors here are shaped (*positions, rows, columns), and variances (*positions, examples, 1).
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from lightning_bounds.errors import CannotMeasureError
from lightning_bounds.gaussian.activations import GaussianActivation
from lightning_bounds.gaussian.products import Products, products, tabulated_mean_square
from lightning_bounds.gaussian.quadrature import mean_square

_TABLE_TOLERANCE = 2e-3


@dataclass(frozen=True)
class FilterAxis:
    """A convolution's filter along one dimension. `padding` counts the zeros before and after."""

    size: int
    stride: int
    padding: tuple[int, int]
    dilation: int

    def mean(self, values: Tensor, dim: int) -> Tensor:
        padded = functional.pad(values, (0, 0) * (values.ndim - 1 - dim) + self.padding)
        starts = padded.shape[dim] - self.dilation * (self.size - 1)
        if starts < 1:
            raise ValueError(
                f"A filter of size {self.size} does not fit the {values.shape[dim]} positions that reach it. "
                "Use larger inputs, padding, or fewer layers."
            )
        every = (*[slice(None)] * dim, slice(None, None, self.stride))
        first, *others = (padded.narrow(dim, offset * self.dilation, starts)[every] for offset in range(self.size))
        return sum(others, first) / self.size


@dataclass(frozen=True)
class Stage:
    """An activation and the layer after it. Without `filter_axes` the layer is dense, and reads all positions."""

    activation: GaussianActivation
    weight_variance: float
    bias_variance: float
    filter_axes: tuple[FilterAxis, ...] = ()

    def mixed(self, values: Tensor) -> Tensor:
        """The mean over the positions that each output reads."""
        for dim, axis in enumerate(self.filter_axes):
            values = axis.mean(values, dim)
        return values if self.filter_axes or values.ndim == 2 else values.flatten(0, -3).mean(0)

    def variance_after(self, variance: Tensor) -> Tensor:
        return self.bias_variance + self.weight_variance * self.mixed(mean_square(self.activation, variance))

    def correlation_map(self, variance: Tensor, after: Tensor, dtype: torch.dtype) -> Products:
        """From a block's correlations to those after this stage. Unlike covariances, these cannot overflow."""
        scale = inverse_deviation(after)
        keeps_positions = variance.ndim == 2
        gain = math.sqrt(self.weight_variance) * (scale if keeps_positions else torch.ones_like(variance))
        product_of = products(self.activation, variance.sqrt(), gain, dtype)
        if not self.activation.has_closed_form:
            self._require_accurate_table(variance, after)
        bias = (math.sqrt(self.bias_variance) * scale).to(dtype)

        def block(correlation: Tensor, rows: slice, columns: slice) -> Tensor:
            result = product_of(correlation, rows, columns)
            if not keeps_positions:
                result = self.mixed(result).mul_(scale[..., rows, :]).mul_(scale[..., columns, :].mT)
            if self.bias_variance:
                result.addcmul_(bias[..., rows, :], bias[..., columns, :].mT)
            return result.clamp_(-1, 1)

        return block

    def _require_accurate_table(self, variance: Tensor, after: Tensor) -> None:
        """Check the table of products against `after`, which comes from a much finer quadrature."""
        tabulated = self.mixed(tabulated_mean_square(self.activation, variance.sqrt()))
        error = (self.bias_variance + self.weight_variance * tabulated - after).abs()
        negligible = 1e-12 * self.weight_variance * self.mixed(variance).clamp(max=1)
        if bool((error > _TABLE_TOLERANCE * after + negligible).any()):
            raise CannotMeasureError(
                f"{self.activation.name} changes too abruptly to tabulate within {_TABLE_TOLERANCE:.1%} for variances "
                f"from {float(variance.min()):.3g} to {float(variance.max()):.3g}. Rescale the inputs or "
                "`weight_variance`, or use a smoother activation."
            )


def inverse_deviation(variance: Tensor) -> Tensor:
    """1 / sqrt(variance), or 0 for a variance of 0, which gives that example the correlation 0 with all others."""
    return variance.rsqrt().where(variance > 0, 0)


def by_position(inputs: Tensor) -> Tensor:
    """(examples, channels, *positions) as (*positions, examples, channels)."""
    return inputs.movedim((0, 1), (-2, -1))


def input_variance(inputs: Tensor) -> Tensor:
    parts = [by_position(part).double().square().mean(-1, keepdim=True) for part in inputs.split(256)]
    return torch.cat(parts, -2)


def input_directions(inputs: Tensor, variance: Tensor, dtype: torch.dtype) -> Tensor:
    """Unit vectors over the channels, whose inner products are the inputs' correlations."""
    scale = (inverse_deviation(variance) / math.sqrt(inputs.shape[1])).clamp(max=torch.finfo(dtype).max)
    return by_position(inputs).to(dtype) * scale.to(dtype)
