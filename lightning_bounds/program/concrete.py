"""The concrete domain: ordinary tensors, on which a program computes what its model does."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_bounds.errors import UnsupportedModelError
from lightning_bounds.graph.capture import Graph
from lightning_bounds.graph.inputs import Arguments, example_count, map_leaves, tensors_in
from lightning_bounds.graph.nodes import Node, evaluate
from lightning_bounds.isolation.devices import moved
from lightning_bounds.program import steps
from lightning_bounds.program.interpreter import Domain, Program
from lightning_bounds.program.lowering import out_of_place


class Concrete(Domain[Tensor]):
    """Computes in `dtype`, from the values in `given` of the graph's inputs, shaped as they were captured.

    `reader` gives each step's constants in place of the model.
    """

    def __init__(
        self, given: dict[Node, Tensor], dtype: torch.dtype, reader: Callable[[steps.Step], list[Any]] | None = None
    ) -> None:
        self._given, self._dtype, self._reader = given, dtype, reader
        self._device = next(iter(given.values())).device

    def read(self, step: steps.Step) -> list[Any]:
        def placed(constant: Tensor) -> Tensor:
            return moved(constant, self._device, self._dtype if constant.is_floating_point() else constant.dtype)

        return list(map_leaves(placed, super().read(step) if self._reader is None else self._reader(step)))

    def pull_back(self, step: steps.Step, coefficients: Tensor, operands: Sequence[Tensor]) -> Sequence[Tensor]:
        """The transposed Jacobian at `operands`, times `coefficients`.

        For Affine, Add, Move, Linear and Total that is the step's transpose, and only the operands' shapes matter.
        """
        return tuple(torch.func.vjp(partial(self.apply, step), *operands)[1](coefficients))

    def source(self, step: steps.Source, limit: Tensor | None) -> Tensor:
        value: Tensor = evaluate([step.origin], self._given, lambda node, of: out_of_place(node).run(of))[0]
        return value.to(self._dtype)

    def constant(self, step: steps.Constant, constant: Tensor) -> Tensor:
        return constant.to(self._dtype)

    def affine(self, step: steps.Affine, x: Tensor, scale: Tensor | None, shift: Tensor | None) -> Tensor:
        scaled = x if scale is None else x * scale
        return scaled if shift is None else scaled + shift

    def add(self, step: steps.Add, a: Tensor, b: Tensor) -> Tensor:
        return torch.add(a, b, alpha=step.sign)

    def move(self, step: steps.Move | steps.Linear | steps.Total, *arguments: Tensor) -> Tensor:
        return step.function(*arguments)

    linear = total = move

    def extreme(self, step: steps.Extreme, x: Tensor) -> Tensor:
        return -step.largest(-x) if step.is_minimum else step.largest(x)

    def select(self, step: steps.Select, pair: Tensor, mask: Tensor) -> Tensor:
        return torch.where(mask != 0, pair[0], pair[1])

    def average(self, step: steps.Average, x: Tensor, weights: Tensor) -> Tensor:
        return step.total(x * weights)

    def pointwise(self, step: steps.Pointwise, x: Tensor) -> Tensor:
        return step.activation.function(x)

    def prelu(self, step: steps.Prelu, x: Tensor, slope: Tensor) -> Tensor:
        return torch.where(x > 0, x, slope * x)

    def product(self, step: steps.Product, a: Tensor, b: Tensor) -> Tensor:
        return a * b if step.function is None else step.function(a, b)

    def softmax(self, step: steps.Softmax, x: Tensor) -> Tensor:
        return x.softmax(step.dim)

    def log_softmax(self, step: steps.LogSoftmax, x: Tensor) -> Tensor:
        return x.log_softmax(step.dim)

    def attention(
        self, step: steps.Attention, scores: Tensor, values: Tensor, visible: Tensor, bias: Tensor | None
    ) -> Tensor:
        if step.is_causal:
            visible = visible * scores.new_ones(scores.shape[-2:]).tril()
        scores = torch.where(visible != 0, scores if bias is None else scores + bias, -torch.inf)
        sees_none = scores.isneginf().all(-1, keepdim=True)
        return scores.masked_fill(sees_none, 0.0).softmax(-1).masked_fill(sees_none, 0.0) @ values

    def standardize(self, step: steps.Standardize, x: Tensor) -> Tensor:
        groups = x.reshape(-1, step.size)
        if step.is_centred:
            groups = groups - groups.mean(1, keepdim=True)
        return (groups * (groups.square().mean(1, keepdim=True) + step.eps).rsqrt()).reshape(x.shape)

    def unit_vector(self, step: steps.UnitVector, x: Tensor) -> Tensor:
        return x.div(torch.linalg.vector_norm(x, 2, step.dims, keepdim=True).clamp(min=step.eps))


def run_batch(
    graph: Graph,
    program: Program,
    inputs: Arguments,
    dtype: torch.dtype,
    reader: Callable[[steps.Step], list[Any]] | None = None,
) -> list[Tensor]:
    """The outputs of the graph's program in `dtype`, differentiable in `inputs` and the weights, also past a `detach`.

    Each has one row per example, and a row has the shape of the captured output, with its batch dimension.
    """
    if problems := program.unsupported(Concrete):
        raise UnsupportedModelError(problems)
    tensors, count = tensors_in(inputs), example_count(inputs)
    found, captured = [tuple(x.shape) for x in tensors], [tuple(node.shape) for node in graph.inputs]
    # As in the capture, a tensor that is not as long as the batch is shared by all examples.
    rows = example_count(graph.example)
    is_batched = [(a[:1], b[:1]) == ((count,), (rows,)) for a, b in zip(found, captured, strict=False)]
    as_captured = [(rows, *shape[1:]) if own else shape for shape, own in zip(found, is_batched, strict=False)]
    if len(found) != len(captured) or as_captured != captured:
        raise ValueError(f"The inputs have shapes {found}, but were captured as {captured}. Capture the model again.")

    def run_example(*example: Tensor) -> list[Tensor]:
        given = {node: x.expand(node.shape) for node, x in zip(graph.inputs, example, strict=True)}
        return program.run(Concrete(given, dtype, reader))

    return list(torch.vmap(run_example, tuple(0 if own else None for own in is_batched))(*tensors))
