"""Chooses each step's rule from the shapes and weights: a sharp one where it applies, and else that for magnitudes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_bounds.graph.nodes import Node
from lightning_bounds.graph.operators import RESHAPES, aten_names, named_arguments
from lightning_bounds.isolation.devices import HOST
from lightning_bounds.program import steps
from lightning_bounds.program.interpreter import Domain
from lightning_bounds.spectral import gram
from lightning_bounds.spectral.layers import Layer, require_finite
from lightning_bounds.spectral.maps import (
    ANY_SIGNS,
    Channels,
    Magnitudes,
    Map,
    Scaling,
    Slopes,
    ones,
    transposed,
    without_weight,
)
from lightning_bounds.spectral.moves import Layout, plan_move

_REDUCTIONS = aten_names("sum mean amax amin max min")
# Operators that treat all channels alike, with the number of last axes on which they work.
_SPATIAL = {
    f"aten.{name}": dims
    for dims, interpolation in enumerate(("linear", "bilinear", "trilinear"), start=1)
    for name in (
        *(f"{adaptive}{kind}_pool{dims}d" for adaptive in ("", "adaptive_") for kind in ("max", "avg")),
        f"max_pool{dims}d_with_indices",
        f"upsample_{interpolation}{dims}d",
    )
}


@dataclass(frozen=True)
class Plan:
    """A step's result: the sum of what the maps make of the operands with these places.

    With `parts` it is their concatenation instead, and they have that many channels each.
    """

    layout: Layout
    maps: dict[int, list[Map]]
    parts: tuple[int, ...] = ()


def _plan(shape: Sequence[int], channels: Channels, *maps: Map) -> Plan:
    return Plan(Layout(torch.Size(shape), channels), {0: list(maps)})


def _broadcast(x: Layout, *others: Any) -> tuple[Layout, list[Map]]:
    shape = torch.Size(np.broadcast_shapes(x.shape, *(other.shape for other in others if other is not None)))
    if shape.numel() == x.shape.numel() or not x.varies:
        return Layout(shape, x.channels, x.varies), []
    layout, maps = plan_move(lambda values: values.expand(shape), [x])
    return layout, maps.get(0, [])


@lru_cache
def _tap_classes(
    sizes: tuple[int, ...], strides: tuple[int, ...], gaps: tuple[int, ...], *, is_transposed: bool
) -> Tensor | None:
    """Two taps of a convolution read the same positions only if they lie a multiple of the stride apart."""
    strides, gaps = strides * len(sizes), gaps * len(sizes)
    residues = (
        [tap * gap % stride for tap in range(size)] for size, stride, gap in zip(sizes, strides, gaps, strict=False)
    )
    numbers: dict[Any, int] = {}
    classes = [0 if is_transposed else numbers.setdefault(tap, len(numbers)) for tap in product(*residues)]
    return None if len(set(classes)) == len(classes) else torch.tensor(classes, device=HOST)


def _convolution(step: steps.Linear, x: Layout, weight: Tensor, arguments: Mapping[str, Any]) -> Plan | None:
    shape, groups = step.origin.shape, arguments["groups"]
    if groups > 1 and max(shape[1], x.shape[1]) > gram.MAX_CHANNELS:
        return None
    grouped = weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)
    by_tap = grouped.permute(0, 2, 3, 1) if arguments["transposed"] else grouped.transpose(2, 3)
    geometry = weight.shape[2:], tuple(arguments["stride"]), tuple(arguments["dilation"])
    classes = _tap_classes(*geometry, is_transposed=arguments["transposed"])
    layer = Layer(by_tap, classes)
    return _plan(shape, Channels.along(shape, 1), *x.regrouped(Channels.along(x.shape, 1)), layer)


def _matrix_product(shape: torch.Size, x: Layout, weight: Tensor, axis: int) -> Plan:
    """`weight` times each vector along `axis`. A vector that was flattened from several positions has one tap each."""
    wanted, (count, inner) = Channels.along(x.shape, axis), x.channels
    if wanted.inner == 1 and count > 1 and wanted.number % (count * inner) == 0:
        by_tap = weight.reshape(len(weight), -1, count, inner).transpose(2, 3).flatten(1, 2)
        return _plan(shape, Channels.along(shape, axis), Layer(by_tap[None]))
    return _plan(shape, Channels.along(shape, axis), *x.regrouped(wanted), Layer(weight[None, :, None]))


def _layer(step: steps.Linear, x: Layout, weight: Tensor) -> Plan | None:
    """The plan of a linear layer, matrix product or convolution whose weight is the constant."""
    arguments, node, shape = named_arguments(step.origin), step.constants[0], step.origin.shape
    if step.operator == "aten.convolution" and arguments["weight"] is node:
        return _convolution(step, x, weight, arguments)
    if step.operator == "aten.linear" and arguments["weight"] is node and weight.ndim == 2:
        return _matrix_product(shape, x, weight, -1)
    if step.operator in ("aten.mm", "aten.addmm", "aten.bmm") and weight.shape[:-2].numel() == 1:
        matrix = weight.reshape(weight.shape[-2:])
        return _matrix_product(shape, x, *((matrix.T, -1) if arguments["mat2"] is node else (matrix, -2)))
    return None


def _alike_in_all_channels(step: steps.Step, x: Layout, total: steps.Reduction) -> Plan | None:
    """The plan of a map of the positions alone. P grows by its largest row sum times its largest column sum."""
    count, inner = x.channels
    if dims := _SPATIAL.get(step.operator):
        plane = torch.Size([1] * (len(x.shape) - dims)) + x.shape[-dims:]
        if count > 1 and inner % plane.numel():
            return None
        sums = total(ones(plane))
        shape, inner = x.shape[:-dims] + sums.shape[-dims:], inner // plane.numel() * sums.numel()
        row_sum, column_sum = sums.max().item(), transposed(total, plane, torch.ones_like(sums)).max().item()
    elif step.operator in _REDUCTIONS and x.shape and x.shape.numel():
        given = named_arguments(step.origin).get("dim")
        reduced = {dim % len(x.shape) for dim in ([given] if isinstance(given, int) else given or range(len(x.shape)))}
        axis = x.channels.axis_in(x.shape)
        if count > 1 and (axis is None or axis in reduced):
            return None
        shape = step.origin.shape
        inner = math.prod(size for dim, size in enumerate(x.shape) if dim > (axis or 0) and dim not in reduced)
        row_sum, column_sum = x.shape.numel() // shape.numel(), 1
    else:
        return None
    channels = Channels(count, inner if count > 1 else 1)
    if isinstance(step, steps.Choice):
        return _plan(shape, channels, ANY_SIGNS, Scaling(math.log(max(column_sum, 1)) / 2))
    return _plan(shape, channels, Scaling(math.log(row_sum * column_sum) / 2 + 1e-12))


def _by_magnitudes(x: Layout, function: steps.Bilinear, weight: Tensor, largest: steps.Reduction | None = None) -> Plan:
    shape = function(ones(x.shape), weight.double()).shape
    rule = Magnitudes(function, weight, (x.shape, shape), largest)
    return _plan(shape, Channels(shape.numel()), *x.regrouped(x.entries), rule)


class Planner(Domain[Layout]):
    """Fills `plans` for the steps whose results vary, given the `constants` on the host."""

    def __init__(self, constants: Mapping[Node, Tensor]) -> None:
        self._constants = constants
        self.plans: dict[steps.Step, Plan] = {}

    def apply(self, step: steps.Step, *operands: Layout) -> Layout:
        if isinstance(step, steps.Source):
            return Layout(step.shape, varies=step.is_primary and step.shape.numel() > 0)
        constants = [None if node is None else self._constants[node] for node in step.constants]
        plan: Plan = getattr(self, step.primitive)(step, *operands, *constants)
        maps = {place: own for place, own in plan.maps.items() if operands[place].varies}
        if not maps or not plan.layout.shape.numel():
            return Layout(plan.layout.shape, varies=False)
        if not step.is_exact:
            maps = {place: [ANY_SIGNS, *own] for place, own in maps.items()}
        self.plans[step] = Plan(Layout(plan.layout.shape, plan.layout.channels), maps, plan.parts)
        return self.plans[step].layout

    def constant(self, step: steps.Constant, constant: Tensor) -> Plan:
        return Plan(Layout(constant.shape), {})

    def affine(self, step: steps.Affine, x: Layout, scale: Tensor | None, shift: Tensor | None) -> Plan:
        x, maps = _broadcast(x, scale, shift)
        if scale is None or not x.shape.numel():
            return _plan(x.shape, x.channels, *maps)
        scale = scale.double()
        logs = scale.abs().log_()
        require_finite(largest := logs.max().item())
        axes = [axis for axis in range(-scale.ndim, 0) if scale.shape[axis] > 1]
        own_axis = x.channels.axis_in(x.shape)
        # An average pool's divisors depend only on the position.
        if not axes or (step.operator in _SPATIAL and own_axis is not None and own_axis - len(x.shape) not in axes):
            return _plan(x.shape, x.channels, *maps, Scaling(largest))
        channels = Channels.along(x.shape, axes[0])
        if len(axes) > 1 or x.channels not in (channels, Channels(1)):
            channels, logs, scale = x.entries, logs.expand(x.shape), scale.expand(x.shape)
        scaling = Scaling(logs.flatten(), torch.ones_like(scale).copysign_(scale).flatten())
        return _plan(x.shape, channels, *maps, *x.regrouped(channels), scaling)

    def add(self, step: steps.Add, a: Layout, b: Layout) -> Plan:
        terms = [_broadcast(a, b), _broadcast(b, a)]
        result = terms[0][0]
        wanted = {x.channels for x, _ in terms} - {Channels(1)} or {Channels(1)}
        channels = wanted.pop() if len(wanted) == 1 else result.entries
        maps = {place: [*own, *x.regrouped(channels)] for place, (x, own) in enumerate(terms)}
        return Plan(Layout(result.shape, channels), maps)

    def move(self, step: steps.Move, *arguments: Any) -> Plan:
        operands, indices = arguments[: len(step.operands)], arguments[len(step.operands) :]
        shape = step.origin.shape
        if step.origin.name in RESHAPES:
            return _plan(shape, operands[0].channels)
        if step.origin.name == "aten.cat" and all(x.varies and x.shape.numel() for x in operands):
            given = named_arguments(step.origin)
            wanted = [Channels.along(x.shape, given["dim"]) for x in operands]
            pairs = list(zip(operands, wanted, strict=True))
            if len(given["tensors"]) == len(pairs) and all(x.channels in (own, Channels(1)) for x, own in pairs):
                maps = {place: x.regrouped(own) for place, (x, own) in enumerate(pairs)}
                return Plan(
                    Layout(shape, Channels.along(shape, given["dim"])), maps, tuple(own.number for own in wanted)
                )
        return Plan(*plan_move(lambda *values: step.function(*values, *indices), operands))

    def linear(self, step: steps.Linear, x: Layout, weight: Tensor) -> Plan:
        plan = None
        if step.operator in _SPATIAL:
            plan = _alike_in_all_channels(step, x, lambda values: step.function(values, weight.abs()))
        elif weight.numel() and x.shape.numel():
            plan = _layer(step, x, weight if weight.is_floating_point() else weight.double())
        return plan or _by_magnitudes(x, step.function, weight)

    def total(self, step: steps.Total, x: Layout) -> Plan:
        plan = _alike_in_all_channels(step, x, step.function)
        return plan or _by_magnitudes(x, without_weight(step.function), ones(()))

    def extreme(self, step: steps.Choice, x: Layout, *fixed: Layout) -> Plan:
        plan = _alike_in_all_channels(step, x, step.total) if isinstance(step, steps.Extreme) else None
        return plan or _by_magnitudes(x, without_weight(step.total), ones(()), step.largest)

    select = average = extreme  # Each result moves by no more than one of its entries does.

    def pointwise(self, step: steps.Pointwise, x: Layout) -> Plan:
        return _plan(x.shape, x.channels, Slopes(*step.activation.slopes))

    def lipschitz_map(self, step: steps.LipschitzMap, x: Layout) -> Plan:
        return _plan(x.shape, x.channels, Slopes(-step.lipschitz, step.lipschitz))

    def prelu(self, step: steps.Prelu, x: Layout, slope: Tensor) -> Plan:
        require_finite(slope.abs().max().item())
        x, maps = _broadcast(x, slope)
        return _plan(x.shape, x.channels, *maps, Slopes(min(slope.min().item(), 1.0), max(slope.max().item(), 1.0)))
