"""A batch of examples with the changes that are allowed around them."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from lightning_bounds.errors import CannotMeasureError, ConfigurationError
from lightning_bounds.graph.inputs import Arguments, example_count, map_leaves, take_examples, tensors_in
from lightning_bounds.isolation.devices import moved
from lightning_bounds.local.layers.base import Box, Layer
from lightning_bounds.local.network import LayeredNetwork, moving_input
from lightning_bounds.local.region import region_around
from lightning_bounds.paths.captured import CapturedPaths
from lightning_bounds.robustness.threat import Region, Threat, checked_radii

# A point is a counterexample only if it is within the radius, which float32 may round up.
_INSIDE = 1 - 2**-20


@dataclass(frozen=True)
class Examples:
    """The model's `inputs`, of which the tensor at `position` may move by `radii` under `threat`."""

    inputs: Arguments
    position: int
    radii: Tensor
    threat: Threat

    @classmethod
    def checked(cls, paths: CapturedPaths, inputs: Arguments, radius: Any, threat: Threat) -> "Examples":
        """Refuses radii that do not fit, inputs outside the threat's range, and other shapes than were captured."""
        count, radii, graph = example_count(inputs), checked_radii(radius, "radius"), paths.graph
        if radii.shape not in ((), (count,)):
            raise ConfigurationError(
                f"`radius` must be one number, or one for each of the {count} examples; got shape {tuple(radii.shape)}."
            )
        found, captured = ([tuple(x.shape[1:]) for x in tensors] for tensors in (tensors_in(inputs), graph.inputs))
        if found != captured:
            raise CannotMeasureError(f"The examples have shapes {found}, but the model was captured on {captured}.")
        examples = cls(inputs, graph.inputs.index(moving_input(paths)), radii.expand(count), threat)
        threat.require_admits(examples.moving)
        return examples

    def __len__(self) -> int:
        return len(self.radii)

    @property
    def moving(self) -> Tensor:
        return tensors_in(self.inputs)[self.position].detach()

    def take(self, rows: Tensor | slice) -> "Examples":
        on_host = rows.cpu() if isinstance(rows, Tensor) else rows
        return replace(self, inputs=take_examples(self.inputs, on_host), radii=self.radii[on_host])  # type: ignore[arg-type]

    def at(self, points: Tensor) -> Arguments:
        """The inputs, with `points` in the place of the moving one."""
        positions = iter(range(len(tensors_in(self.inputs))))
        return map_leaves(lambda x: points if next(positions) == self.position else x, self.inputs)  # type: ignore[no-any-return]

    def given(self, network: LayeredNetwork) -> dict[Layer, Box]:
        """The boxes that a pass over the network starts from."""
        outward = network.rounding is not None
        region = region_around(self.moving, self.radii, self.threat, network.dtype, outward=outward)
        return network.given(region, self.inputs)

    @property
    def inner_radii(self) -> Tensor:
        return self.radii * _INSIDE

    def nearest_allowed(self, points: Tensor) -> Tensor:
        """Inputs for the model that are allowed, and close to these flat points."""
        x = self.moving
        std = self.threat.normalisation(x)[1]
        offsets = ((points.view_as(x) - x) * std).to(std.dtype).reshape(len(x), -1).nan_to_num()
        region = Region(self.threat, x, moved(self.inner_radii, x.device, std.dtype))
        return region.points(region.stepped(offsets, torch.zeros_like(offsets), 0.0))
