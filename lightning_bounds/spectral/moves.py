"""Finds out what a move does to the channels, by running it on the entries' own numbers."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_bounds.isolation.devices import HOST
from lightning_bounds.spectral.maps import Channels, Map, Regrouping, Selection


class Layout(NamedTuple):
    """A tensor's shape and channels, and whether it depends on the input that the bound moves."""

    shape: torch.Size
    channels: Channels = Channels(1)
    varies: bool = True

    @property
    def entries(self) -> Channels:
        """The channels if each entry is one."""
        return Channels(self.shape.numel())

    def regrouped(self, channels: Channels) -> list[Map]:
        return [] if channels == self.channels else [Regrouping(self.shape.numel(), self.channels, channels)]


def _selection(origins: Tensor, old: Channels, new: Channels) -> Selection | None:
    """The move, if it is one choice of channels for all positions and one choice of positions for all channels."""
    origins = origins.reshape(-1, *new)
    channels = (origins // old.inner % old.number).masked_fill_(origins < 0, -1)
    chosen = channels.amax((0, 2))
    # A position is named by its entry in the first channel.
    positions = (origins - channels * old.inner).masked_fill_(origins < 0, -1).amax(1, keepdim=True)
    expected = (positions + chosen[:, None] * old.inner).masked_fill_((positions < 0) | (chosen[:, None] < 0), -1)
    if not torch.equal(expected, origins):
        return None
    return Selection(chosen, old.number, int(torch.bincount(positions[positions >= 0]).max()))


def _channels_after(origins: Tensor, operand: Layout) -> Channels:
    old = operand.channels
    if old == operand.entries and old.number > 1:
        return Channels(origins.numel())
    axes = (Channels.along(origins.shape, axis) for axis in range(origins.ndim))
    candidates = dict.fromkeys([old, *sorted(axes, key=lambda new: new.number != old.number), Channels(1)])
    fitting = (new for new in candidates if origins.numel() % math.prod(new) == 0)
    return next((new for new in fitting if _selection(origins, old, new)), Channels(origins.numel()))


def _maps(origins: Tensor, operand: Layout, new: Channels) -> list[Map]:
    if selection := _selection(origins, operand.channels, new):
        return [selection]
    by_entry = Layout(origins.shape, Channels(origins.numel()))
    selection = Selection(origins.flatten(), operand.entries.number, 1)
    return [*operand.regrouped(operand.entries), selection, *by_entry.regrouped(new)]


def plan_move(function: Callable[..., Tensor], operands: Sequence[Layout]) -> tuple[Layout, dict[int, list[Map]]]:
    """The result's layout, and the maps of the operands that it reads. The result is the sum of what they give."""
    sizes = [operand.shape.numel() for operand in operands]
    numbers = torch.arange(1, sum(sizes) + 1, dtype=torch.float64, device=HOST).split(sizes)
    moved = function(*(part.view(operand.shape) for part, operand in zip(numbers, operands, strict=True))).long()
    origins = {}
    for place, operand in enumerate(operands):
        if operand.varies:
            own = moved - (sum(sizes[:place]) + 1)
            if (is_own := (own >= 0) & (own < sizes[place])).any():
                origins[place] = own.masked_fill_(~is_own, -1)
    if not origins:
        return Layout(moved.shape, varies=False), {}
    widest = max(origins, key=lambda place: operands[place].channels.number)
    channels = _channels_after(origins[widest], operands[widest])
    return Layout(moved.shape, channels), {at: _maps(own, operands[at], channels) for at, own in origins.items()}
