"""A batch of examples with the changes that are allowed around them."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from lightning_bounds.errors import CannotMeasureError
from lightning_bounds.graph.inputs import Arguments, map_leaves, take_examples, tensors_in
from lightning_bounds.isolation.devices import moved, widest_float
from lightning_bounds.local.layers.base import Box, Layer
from lightning_bounds.local.limits import fitted_ends, fitted_radii, rounded_inward
from lightning_bounds.local.network import LayeredNetwork, moving_input
from lightning_bounds.local.region import region_around
from lightning_bounds.paths.captured import CapturedPaths
from lightning_bounds.robustness.threat import Region, Threat

# A point is a counterexample only if it is within the radius, which float32 may round up.
_INSIDE = 1 - 2**-20


@dataclass(frozen=True)
class Examples:
    """The model's `inputs`, of which the tensor at `position` may move by `radii` under `threat`.

    `ends` take the place of the threat's range where that differs between entries. See `limits` for the shapes.
    """

    inputs: Arguments
    position: int
    radii: Tensor
    threat: Threat
    ends: Tensor | None = None

    @classmethod
    def checked(
        cls, paths: CapturedPaths, inputs: Arguments, radius: Any, threat: Threat, ends: Tensor | None = None
    ) -> "Examples":
        """Refuses limits that do not fit, inputs outside the range, and other shapes than were captured."""
        graph = paths.graph
        found, captured = ([tuple(x.shape[1:]) for x in tensors] for tensors in (tensors_in(inputs), graph.inputs))
        if found != captured:
            raise CannotMeasureError(f"The examples have shapes {found}, but the model was captured on {captured}.")
        position = graph.inputs.index(moving_input(paths))
        moving = tensors_in(inputs)[position].detach()
        radii = fitted_radii(radius, moving, threat.norm)
        threat.require_admits(moving)
        return cls(inputs, position, radii, threat, None if ends is None else fitted_ends(ends, moving))

    def __len__(self) -> int:
        return len(self.radii)

    @property
    def moving(self) -> Tensor:
        return tensors_in(self.inputs)[self.position].detach()

    def take(self, rows: Tensor | slice) -> "Examples":
        on_host = rows.cpu() if isinstance(rows, Tensor) else rows
        ends = None if self.ends is None else self.ends[on_host]
        return replace(self, inputs=take_examples(self.inputs, on_host), radii=self.radii[on_host], ends=ends)  # type: ignore[arg-type]

    def at(self, points: Tensor) -> Arguments:
        """The inputs, with `points` in the place of the moving one."""
        positions = iter(range(len(tensors_in(self.inputs))))
        return map_leaves(lambda x: points if next(positions) == self.position else x, self.inputs)  # type: ignore[no-any-return]

    def given(self, network: LayeredNetwork) -> dict[Layer, Box]:
        """The boxes that a pass over the network starts from."""
        # A radius or an end that underflowed would leave out points of the exact region.
        tiny, ends = max(torch.finfo(network.dtype).tiny, torch.finfo(self.moving.dtype).tiny), self.ends
        radii = self.radii.clamp(min=tiny).where(self.radii > 0, 0.0)
        if bool((underflows := (self._range != 0) & (self._range.abs() < tiny)).any()):
            ends = radii.new_tensor([-tiny, tiny]).where(underflows, self._range)
        limits = self._flat_limits(radii, ends, network.dtype)
        region = region_around(self.moving, *limits, self.threat, outward=network.rounding is not None)
        return network.given(region, self.inputs)

    @property
    def _range(self) -> Tensor:
        """The lowest and the highest value along a last axis, in whichever form they were given."""
        return self.radii.new_tensor([self.threat.lowest, self.threat.highest]) if self.ends is None else self.ends

    def _flat_limits(self, radii: Tensor, ends: Tensor | None, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
        x = self.moving
        radii = moved(radii, x.device, dtype)
        ends = None if ends is None else moved(ends, x.device, dtype).expand(*x.shape, 2).reshape(len(x), -1, 2)
        return radii if radii.ndim == 1 else radii.expand(x.shape).flatten(1), ends

    def search_limits(self) -> tuple[Tensor, Tensor | None]:
        """The radii and ends of the `Region` in which to look for counterexamples, on the inputs' device."""
        dtype = torch.promote_types(self.moving.dtype, torch.float32)
        # Near underflow, offsets round up by more than `_INSIDE` allows for.
        is_precise = self.radii >= torch.finfo(dtype).tiny / torch.finfo(dtype).eps
        return self._flat_limits(self.radii * _INSIDE * is_precise, self.ends, dtype)

    def nearest_allowed(self, points: Tensor) -> Tensor:
        """Inputs for the model that are allowed, and close to these flat points."""
        x, threat = self.moving, self.threat
        std = threat.normalisation(x)[1]
        offsets = ((points.view_as(x) - x) * std).to(std.dtype).reshape(len(x), -1).nan_to_num()
        radii, ends = self.search_limits()
        region = Region(threat, x, radii, ends)
        offsets = region.stepped(offsets, torch.zeros_like(offsets), 0.0)
        points = region.points(_within_balls(offsets, radii) if threat.norm == "l2" else offsets)
        if threat.is_normalised:
            return points
        # The offset to an end of the range is rounded, and so is the end itself.
        lowest, highest = moved(rounded_inward(self._range, x.dtype), x.device, x.dtype).unbind(-1)
        return points.clamp(lowest.minimum(x), highest.maximum(x))


def _within_balls(offsets: Tensor, radii: Tensor) -> Tensor:
    """Each row, shortened to its l2 radius. A plain `norm` is too inexact on long rows, and underflows on tiny ones."""
    wide = offsets.to(widest_float(offsets.device))
    lengths = (wide / radii[:, None]).nan_to_num(0.0).square().sum(1, keepdim=True).sqrt()
    return (wide / lengths.clamp(min=1)).to(offsets.dtype)
