"""Radii and ranges that may differ from one entry of the inputs to the next."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_bounds.errors import ConfigurationError
from lightning_bounds.isolation.devices import moved, widest_float
from lightning_bounds.robustness.threat import Norm, Threat, checked_numbers, checked_radii

InputRange = Sequence[float | Tensor] | Tensor
_RANGE = "(lowest, highest), such as (0, 1), where each is a number or a tensor that broadcasts against the inputs"


def checked_threat(norm: Norm, input_range: Any) -> tuple[Threat, Tensor | None]:
    """A range of two numbers is part of the threat. The ends of any other come beside it, stacked along a last axis."""
    is_listed = isinstance(input_range, list | tuple) or (
        isinstance(input_range, Tensor | np.ndarray) and input_range.ndim > 0
    )
    ends = [checked_numbers("input_range", end, _RANGE) for end in input_range] if is_listed else []
    if len(ends) != 2 or not any(end.ndim for end in ends):
        return Threat(norm, input_range, None, None), None
    try:
        lowest, highest = torch.broadcast_tensors(*ends)
    except RuntimeError:
        shapes = " and ".join(str(tuple(end.shape)) for end in ends)
        raise ConfigurationError(f"`input_range` must be {_RANGE}; got shapes {shapes}.") from None
    if not bool((lowest <= highest).all()):
        raise ConfigurationError("`input_range` must be (lowest, highest), but some lowest value is higher, or NaN.")
    return Threat(norm, None, None, None), torch.stack([lowest, highest], -1)


def _by_example(values: Tensor, inputs: Tensor) -> Tensor | None:
    """`values` with the axes of `inputs` and one row per example, or None if they do not broadcast against them."""
    shape = (1,) * (inputs.ndim - values.ndim) + tuple(values.shape)
    if len(shape) != inputs.ndim or any(size not in (1, full) for size, full in zip(shape, inputs.shape, strict=True)):
        return None
    return values.reshape(shape).expand(len(inputs), *shape[1:])


def fitted_radii(radius: Any, inputs: Tensor, norm: Norm) -> Tensor:
    """A vector with each example's radius, or else a tensor with the axes of `inputs` that broadcasts against them."""
    given, count = checked_radii(radius, "radius"), len(inputs)
    # A vector is never read as one radius per feature, or its meaning would depend on the size of the batch.
    if given.shape in ((), (count,)):
        return given.expand(count)
    if given.ndim == 1 or (radii := _by_example(given, inputs)) is None:
        raise ConfigurationError(
            f"`radius` must be one number, or one for each of the {count} examples, or a tensor with two or more axes "
            f"that broadcasts against the inputs' shape {tuple(inputs.shape)}; got shape {tuple(given.shape)}."
        )
    if radii.numel() == count:
        return radii.reshape(count)
    if norm == "l2":
        raise ConfigurationError(
            f"In l2, `radius` must be one number for each example; got shape {tuple(given.shape)}. To weigh the "
            "entries differently, make their scaling the model's first step."
        )
    return radii


def fitted_ends(ends: Tensor, inputs: Tensor) -> Tensor:
    """The ends from `checked_threat`, with one row per example. Refuses inputs that are outside them."""
    lowest, highest = (_by_example(end, inputs) for end in ends.unbind(-1))
    if lowest is None or highest is None:
        raise ConfigurationError(
            f"`input_range` must be {_RANGE}; got shape {tuple(ends.shape[:-1])} for inputs of shape "
            f"{tuple(inputs.shape)}. A range for each channel of an image has shape (channels, 1, 1)."
        )
    below, above = (moved(end, inputs.device, widest_float(inputs.device)) for end in (lowest, highest))
    # Each entry's own range says how far rounding may have moved it, since another entry may be far larger.
    sizes = torch.maximum(*(end.abs().nan_to_num(posinf=0.0) for end in (below, above))).minimum(inputs.abs().max())
    excess = torch.maximum(below - inputs, inputs - above) - 4 * torch.finfo(inputs.dtype).eps * sizes
    if bool(excess.max() > 0):
        place = tuple(map(int, np.unravel_index(int(excess.argmax()), inputs.shape)))
        low, high = (float(end.expand(inputs.shape)[place]) for end in (lowest, highest))
        raise ConfigurationError(
            f"The model's input at {place} is {float(inputs[place]):.7g}, outside `input_range` ({low:.7g}, "
            f"{high:.7g}). Give the range in the units of the model's input, or widen it."
        )
    return torch.stack([lowest, highest], -1)


def rounded_inward(ends: Tensor, dtype: torch.dtype) -> Tensor:
    """The least and the greatest number of `dtype` within each pair of ends, which are along the last axis."""
    inward, nearest = ends.new_tensor([1.0, -1.0]), ends.to(dtype)
    return nearest.where((nearest - ends) * inward >= 0, nearest.nextafter((inward * torch.inf).to(dtype)))
