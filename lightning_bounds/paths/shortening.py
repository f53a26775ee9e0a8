"""Speeds up path-norms of convolutional networks, by computing rows and columns that are equal only once.

The pass starts from a constant image, so away from the padding every activation is constant along each spatial
axis. A shortened tensor keeps one entry of that stretch, and a convolution or pool is run on just enough of it to
give one entry of its own. Steps that know nothing of this get their operands back at full length.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from lightning_bounds.program import steps
from lightning_bounds.program.interpreter import Program
from lightning_bounds.program.steps import KernelAxis, Move, Sliding, Source, Step

# Per spatial axis, the positions that are equal. None for a tensor that is held whole.
Stretches = tuple[range, ...] | None


class _Select:
    """Picks positions along each axis. They are computed on the device once, since a copy would wait for it."""

    def __init__(self, positions: dict[int, Callable[[torch.device], Tensor]]) -> None:
        self._positions = positions
        self._tensors: dict[tuple[int, torch.device], Tensor] = {}

    def __call__(self, x: Tensor) -> Tensor:
        for axis, positions_on in self._positions.items():
            if (axis, x.device) not in self._tensors:
                self._tensors[axis, x.device] = positions_on(x.device)
            x = x.index_select(axis, self._tensors[axis, x.device])
        return x


def _held_positions(length: int, held: range, wanted: range, copies: int, device: torch.device) -> Tensor:
    """Where to read a tensor that keeps one of `held`, for one that keeps `copies` of `wanted`, which lies in it."""
    at = torch.cat([torch.arange(*ends, device=device) for ends in ((0, wanted.start + copies), (wanted.stop, length))])
    return torch.where(at < held.stop, at.clamp(max=held.start), at - (len(held) - 1))


def _through(stretch: range, axis: KernelAxis) -> range:
    """The outputs whose windows lie wholly in the stretch."""
    first = -(-(stretch.start + axis.padding) // axis.stride)
    return range(first, (stretch.stop + axis.padding - axis.span) // axis.stride + 1)


def _ignores_position(step: Step) -> bool:
    shape = step.origin.shape
    if any(
        operand.origin.shape[2:] != shape[2:] or len(operand.origin.shape) != len(shape) for operand in step.operands
    ):
        return False
    if isinstance(step, Move):
        return step.operator == "aten.cat" and step.origin.args[1:2] in ((1,), (1 - len(shape),))
    if not isinstance(step, steps.Affine | steps.Add | steps.Pointwise | steps.LipschitzMap | steps.Prelu):
        return False
    constants = (value for value in step.read_constants({}) if value is not None)
    return all(value.shape[2 - len(shape) :].numel() == 1 for value in constants)


class _Shortener:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self._made: dict[Step, tuple[Step, Stretches]] = {}

    def operand(self, step: Step, wanted: Stretches = None, copies: list[int] | None = None) -> Step:
        made, held = self._made[step]
        if held is None:
            return made
        indices: dict[int, Callable[[torch.device], Tensor]] = {}
        for axis, length in enumerate(step.origin.shape[2:]):
            stretch, count = (range(1), 1) if wanted is None else (wanted[axis], copies[axis] if copies else 1)
            if count - len(stretch) != 1 - len(held[axis]):  # The lengths differ.
                indices[2 + axis] = partial(_held_positions, length, held[axis], stretch, count)
        if indices:
            made = Move(origin=step.origin, operands=(made,), function=_Select(indices))
            self.steps.append(made)
        return made

    def add(self, step: Step) -> None:
        held = [stretches for operand in step.operands if (stretches := self._made[operand][1]) is not None]
        shape, made = step.origin.shape, step
        wanted: Stretches = None
        result: Stretches = None
        copies = None
        if isinstance(step, Source) and len(shape) > 2 and shape.numel():
            result = tuple(map(range, shape[2:]))
            made = replace(step, shape=torch.Size([*shape[:2], *[1] * len(result)]))
        elif held and len(held) == len(step.operands):
            if isinstance(step, Sliding) and len(step.kernel) == len(held[0]):
                wanted, result = held[0], tuple(map(_through, held[0], step.kernel))
                copies = [len(a) - (len(b) - 1) * w.stride for a, b, w in zip(wanted, result, step.kernel, strict=True)]
            elif _ignores_position(step):
                shared = (
                    range(max(r.start for r in axis), min(r.stop for r in axis)) for axis in zip(*held, strict=True)
                )
                wanted = result = tuple(shared)
            if result is not None and not all(result):
                wanted = result = None
        operands = tuple(self.operand(operand, wanted, copies) for operand in step.operands)
        self.steps.append(replace(made, operands=operands))
        self._made[step] = self.steps[-1], result


def shortened(program: Program) -> Program:
    """A program with the same outputs, and the same gradients in the weights."""
    shortener = _Shortener()
    with torch.no_grad():
        for step in program.steps:
            shortener.add(step)
    outputs = [shortener.operand(step) for step in program.outputs]
    return Program(shortener.steps, outputs)
