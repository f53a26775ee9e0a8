"""A captured model as layers."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from lightning_bounds.errors import CannotMeasureError
from lightning_bounds.graph.inputs import Arguments, example_count, tensors_in
from lightning_bounds.graph.nodes import Kind, Node
from lightning_bounds.local.compiler import Compiler
from lightning_bounds.local.layers.base import Box, Layer
from lightning_bounds.local.layers.linear import Given
from lightning_bounds.local.passes import Passes
from lightning_bounds.local.patches import Patches
from lightning_bounds.local.rounding import Rounding
from lightning_bounds.paths.captured import CapturedPaths
from lightning_bounds.program.concrete import Concrete


def moving_input(paths: CapturedPaths) -> Node:
    """The input that may change: the first floating-point one, as for the attack."""
    graph = paths.graph
    node = next((node for node in graph.inputs if node.is_float), None)
    if node is None or graph.sources[:1] != [node] or node.shape[:1] != (paths.examples,):
        raise CannotMeasureError(
            "Bounds around an example need a first floating-point input that has one row per example and that the "
            "outputs depend on. Tokens and integer pixels cannot move: pass the part of the model behind the "
            "embedding or conversion."
        )
    return node


@contextmanager
def plain_arithmetic(paths: CapturedPaths) -> Iterator[None]:
    """No gradients, and only kernels whose rounding is that of plain sums of products."""
    with paths.computing(), torch.backends.nnpack.flags(enabled=False):
        yield


class LayeredNetwork(Passes):
    """The layers of a captured model, with its weights as they are now, computing in `dtype` on the model's device."""

    def __init__(
        self, paths: CapturedPaths, dtype: torch.dtype, tables: dict[Any, Any], *, with_rounding: bool = True
    ) -> None:
        paths.require(Compiler)
        self._graph, moving = paths.graph, moving_input(paths)
        device = paths.graph.given()[moving].device
        types = {node.dtype for node in paths.graph.nodes if node.dtype and node.is_float and node.kind > Kind.CONSTANT}
        coarsest = max(types, key=lambda found: torch.finfo(found).eps)
        rounding = Rounding(coarsest, dtype, 8 * len(paths.program.steps)) if with_rounding else None
        compiler = Compiler(moving, device, dtype, rounding, tables, has_casts=len(types) > 1)
        super().__init__(compiler.input, compiler.joined(paths.program.run(compiler)), dtype, device, rounding)
        self._sources = compiler.sources
        self._patches: dict[Layer, Patches | None] = {}

    def patches(self, layer: Layer) -> Patches | None:
        if layer not in self._patches:
            self._patches[layer] = Patches.of(self, layer)
        return self._patches[layer]

    def given(self, region: Box, inputs: Arguments) -> dict[Layer, Box]:
        """The boxes of the inputs and constants, where `region` is that of the moving one among `inputs`."""
        count, boxes = len(region.low), dict[Layer, Box]({self.input: region})
        tensors, captured = tensors_in(inputs), example_count(self._graph.example)
        pairs = zip(tensors, self._graph.inputs, strict=True)
        axes = tuple(0 if (x.shape[:1], node.shape[:1]) == ((count,), (captured,)) else None for x, node in pairs)
        for step, layer in self._sources.items():

            def of_example(*example: Tensor, step: Any = step) -> Tensor:
                given = {node: x.expand(node.shape) for node, x in zip(self._graph.inputs, example, strict=True)}
                return Concrete(given, self.dtype).source(step, None).flatten()

            values = torch.vmap(of_example, axes)(*tensors)
            boxes[layer] = Box(values, values)
        for layer in self.layers:  # type: ignore[assignment]
            if isinstance(layer, Given) and layer.constant is not None:
                boxes[layer] = Box(layer.constant.expand(count, -1), layer.constant.expand(count, -1))
        return boxes
