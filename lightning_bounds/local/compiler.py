"""The domain whose values are layers: running a program on it compiles the program for bounds around examples."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from lightning_bounds.graph.nodes import Node, evaluate
from lightning_bounds.graph.operators import named_arguments, producer
from lightning_bounds.isolation.devices import moved
from lightning_bounds.local.layers import coupled
from lightning_bounds.local.layers.base import Layer
from lightning_bounds.local.layers.gates import Curve, Maxima, Prelu, Relu
from lightning_bounds.local.layers.linear import Gather, Given, LinearMap, Selection, Sum, Tail, Weighted
from lightning_bounds.local.rounding import Rounding
from lightning_bounds.local.windows import sliding_of, windows_of
from lightning_bounds.program import steps
from lightning_bounds.program.activations import ACTIVATIONS
from lightning_bounds.program.interpreter import Domain

T = TypeVar("T")
Shape = tuple[int, ...]


class Shaped(NamedTuple):
    """A layer, and the shape that its entries have in the captured example."""

    layer: Layer
    shape: Shape


class Compiler(Domain[Shaped]):
    """Reads the weights as they are now, differentiably. `tables` keeps what depends on shapes alone, for next time.

    A scale or shift is merged into the linear map before it, and a ReLU into the max-pool beside it. `sources` has
    the layer of each input. The `moving` one is held once, even where the capture needed the example twice.
    """

    missing_primitive = "bounds around an example have no rule for it"

    def __init__(
        self,
        moving: Node,
        device: torch.device,
        dtype: torch.dtype,
        rounding: Rounding | None,
        tables: dict[Any, Any],
        *,
        has_casts: bool,
    ) -> None:
        self._moving, self._device, self._dtype, self._rounding = moving, device, dtype, rounding
        self._tables, self._has_casts = tables, has_casts and rounding is not None
        self._summands: dict[Node, int] = {}
        self.input = Given(moving.shape[1:].numel(), rounding)
        self.sources: dict[steps.Source, Given] = {}

    def apply(self, step: steps.Step, *operands: Shaped) -> Shaped:
        result = super().apply(step, *operands)
        # The program leaves out casts, so in a model with several types any value may have been rounded.
        return self._affine(result, None, None) if self._has_casts else result

    def _remembered(self, key: Any, make: Callable[[], T]) -> T:
        if (key, self._device) not in self._tables:
            self._tables[key, self._device] = make()
        return self._tables[key, self._device]  # type: ignore[no-any-return]

    def _tensor(self, constant: Tensor) -> Tensor:
        constant = constant.clone() if constant.is_inference() else constant
        return moved(constant, self._device, self._dtype)

    def _ones(self, shape: Sequence[int]) -> Tensor:
        return torch.ones(shape, dtype=self._dtype, device=self._device)

    def _moved(self, key: Any, function: Callable[..., Tensor], *values: Shaped) -> Shaped:
        """Finds where each entry comes from by moving the entries' positions. A `key` of None is never remembered."""

        def table() -> tuple[Tensor | None, int, Shape]:
            sizes = [value.layer.size for value in values]
            positions = torch.arange(1, sum(sizes) + 1, dtype=torch.float64, device="cpu")
            result = function(
                *(part.clone().view(v.shape) for part, v in zip(positions.split(sizes), values, strict=True))
            )
            if len(values) == 1 and torch.equal(result.flatten(), positions):
                return None, 1, tuple(result.shape)
            index = result.flatten().long()
            return index.to(self._device), int(index.bincount(minlength=1).max()), tuple(result.shape)

        index, repeats, shape = table() if key is None else self._remembered(key, table)
        layers = [value.layer for value in values]
        return Shaped(layers[0] if index is None else Gather(layers, index, repeats, self._rounding), shape)

    def _expanded(self, x: Shaped, shape: Sequence[int]) -> Layer:
        return x.layer if x.shape == shape else self._moved((x.shape, tuple(shape)), lambda t: t.expand(shape), x).layer

    def joined(self, values: Sequence[Shaped]) -> Layer:
        """All the values' entries, one after the other."""
        key = tuple(value.shape for value in values), "joined"
        return self._moved(key, lambda *parts: torch.cat([part.flatten() for part in parts]), *values).layer

    def source(self, step: steps.Source, limit: Tensor | None) -> Shaped:
        if step.origin is self._moving:
            return Shaped(self._expanded(Shaped(self.input, (1, *step.shape[1:])), step.shape), tuple(step.shape))
        self.sources[step] = Given(step.shape.numel(), self._rounding)
        return Shaped(self.sources[step], tuple(step.shape))

    def constant(self, step: steps.Step, constant: Tensor) -> Shaped:
        value = Shaped(Given(constant.numel(), self._rounding, self._tensor(constant).flatten()), tuple(constant.shape))
        # A number of Python's is rounded to the model's type, and to the bound's.
        is_rounded = constant.dtype == torch.float64 and self._rounding is not None
        return self._affine(value, None, None) if is_rounded else value

    def _affine(self, x: Shaped, scale: Tensor | None, shift: Tensor | None, hidden: Tensor | float = 0.0) -> Shaped:
        """`hidden` is the size of any terms that cancel within `shift`."""
        shape = np.broadcast_shapes(x.shape, *(part.shape for part in (scale, shift) if part is not None))
        layer = self._expanded(x, shape)
        shifted = None
        if shift is not None:
            shift = self._tensor(shift)
            shifted = shift.detach().abs().masked_fill(shift.isneginf(), 0.0) + hidden
        flat = [
            None if part is None else self._tensor(part).expand(shape).flatten() for part in (scale, shift, shifted)
        ]
        # After a second scale, the size of the values between the two would be unknown.
        if isinstance(layer, Weighted) and (scale is None or (layer.tail.scale is None and layer.mapping is not None)):
            return Shaped(Weighted(layer.operands[0], layer.mapping, layer.tail.then(*flat), self._rounding), shape)
        return Shaped(Weighted(layer, None, Tail().then(*flat), self._rounding), shape)

    def affine(self, step: steps.Affine, x: Shaped, scale: Tensor | None, shift: Tensor | None) -> Shaped:
        hidden: Tensor | float = 0.0
        if step.operator in ("aten.batch_norm", "aten.instance_norm") and shift is not None:
            if (bias := named_arguments(producer(step.origin))["bias"]) is not None:
                hidden = 2 * self._tensor(evaluate([bias])[0].detach()).abs().view(shift.shape)
        elif shift is not None and (summands := self._summands.get(step.origin)) and not isinstance(x.layer, Weighted):
            hidden = summands * self._tensor(shift.detach()).abs().nan_to_num(posinf=0.0)
        return self._affine(x, scale, shift, hidden)

    def add(self, step: steps.Add, a: Shaped, b: Shaped) -> Shaped:
        shape = np.broadcast_shapes(a.shape, b.shape)
        layers = self._expanded(a, shape), self._expanded(b, shape)
        return Shaped(Sum(*layers, step.sign, self._summands.get(step.origin, 0), self._rounding), shape)

    def move(self, step: steps.Move, *arguments: Any) -> Shaped:
        values, indices = arguments[: len(step.operands)], [index.cpu() for index in arguments[len(step.operands) :]]
        return self._moved(None if indices else step, lambda *parts: step.function(*parts, *indices), *values)

    def linear(self, step: steps.Linear, x: Shaped, weight: Tensor) -> Shaped:
        weight = self._tensor(weight)
        if step.function is functional.linear and weight.ndim == 2 and x.layer.size == weight.shape[1]:
            size, fan_in = weight.shape
            mapping = LinearMap(functional.linear, torch.matmul, weight, size, fan_in, size, True, True)
            self._summands[step.origin] = fan_in
            return Shaped(Weighted(x.layer, mapping, Tail(), self._rounding), (*x.shape[:-1], size))
        return self._weighted(step, step.function, x, weight)

    def total(self, step: steps.Total, x: Shaped) -> Shaped:
        return self._weighted(step, lambda values, _: step.function(values), x, self._ones(()))

    def _weighted(self, step: steps.Sliding, function: steps.Bilinear, x: Shaped, weight: Tensor) -> Shaped:
        def geometry() -> tuple[Shape, int, int]:
            with torch.enable_grad():
                ones = self._ones(x.shape).requires_grad_()
                counts = function(ones, torch.ones_like(weight))
                (uses,) = torch.autograd.grad(counts.sum(), ones)
            return tuple(counts.shape), round(float(counts.detach().max())), round(float(uses.max()))

        def forward(rows: Tensor, weight: Tensor) -> Tensor:
            if is_convolution:
                return function(rows.reshape(-1, *x.shape[1:]), weight).reshape(len(rows), -1)
            return torch.vmap(lambda row: function(row.view(x.shape), weight).flatten())(rows.contiguous())

        def transpose(rows: Tensor, weight: Tensor) -> Tensor:
            if is_convolution:
                return _convolution_transpose(step, rows.reshape(-1, *shape[1:]), weight, x.shape).reshape(
                    len(rows), -1
                )
            at = rows.new_zeros(len(rows), x.layer.size)
            return torch.func.vjp(partial(forward, weight=weight), at)[1](rows)[0]  # type: ignore[no-any-return]

        shape, fan_in, fan_out = self._remembered(step, geometry)
        is_convolution = step.operator == "aten.convolution" and bool(step.kernel)
        # The model finds an interpolation's weights from positions that it has rounded.
        weight_error = 8 * fan_in if step.operator.startswith("aten.upsample") else 0
        size, is_plain = torch.Size(shape).numel(), is_convolution or function is functional.linear
        sliding = sliding_of(step, x.shape, shape)
        mapping = LinearMap(forward, transpose, weight, size, fan_in, fan_out, False, is_plain, weight_error, sliding)
        self._summands[step.origin] = fan_in
        return Shaped(Weighted(x.layer, mapping, Tail(), self._rounding), shape)

    def extreme(self, step: steps.Extreme, x: Shaped) -> Shaped:
        windows, shape = self._remembered(step, partial(windows_of, step, x.shape, self._device))
        if step.is_minimum:
            negated = self._affine(x, self._ones(()).neg(), None).layer
            return self._affine(
                Shaped(Maxima(negated, windows, False, self._rounding), shape), self._ones(()).neg(), None
            )
        has_relu = isinstance(x.layer, Relu)
        return Shaped(Maxima(x.layer.operands[0] if has_relu else x.layer, windows, has_relu, self._rounding), shape)

    def select(self, step: steps.Select, pair: Shaped, mask: Shaped) -> Shaped:
        shape = pair.shape[1:]
        return Shaped(Selection((pair.layer, self._expanded(mask, shape)), pair.layer.size // 2, self._rounding), shape)

    def average(self, step: steps.Average, x: Shaped, weights: Shaped) -> Shaped:
        terms = coupled.Masked(x.layer, self._expanded(weights, x.shape), step.size, self._rounding)
        return self._weighted(step, lambda values, _: step.total(values), Shaped(terms, x.shape), self._ones(()))

    def pointwise(self, step: steps.Pointwise, x: Shaped) -> Shaped:
        if step.activation is ACTIVATIONS["neg"]:
            return self._affine(x, self._ones(()).neg(), None)
        if step.activation is not ACTIVATIONS["relu"]:
            return Shaped(Curve(x.layer, step.activation, self._rounding), x.shape)
        if isinstance(x.layer, Maxima):
            return Shaped(Maxima(x.layer.operands[0], x.layer.windows, True, self._rounding), x.shape)
        return Shaped(Relu((x.layer,), x.layer.size, self._rounding), x.shape)

    def prelu(self, step: steps.Prelu, x: Shaped, slope: Tensor) -> Shaped:
        shape = np.broadcast_shapes(x.shape, tuple(slope.shape))
        return Shaped(
            Prelu(self._expanded(x, shape), self._tensor(slope).expand(shape).flatten(), self._rounding), shape
        )

    def product(self, step: steps.Product, a: Shaped, b: Shaped) -> Shaped:
        if step.function is not None:
            return self._contracted(step, step.function, a, b)
        shape = np.broadcast_shapes(a.shape, b.shape)
        layers = self._expanded(a, shape), self._expanded(b, shape)
        return Shaped(coupled.Times(layers, layers[0].size, self._rounding), shape)

    def _contracted(self, step: steps.Step, function: steps.Bilinear, a: Shaped, b: Shaped) -> Shaped:
        def flat(first: Tensor, second: Tensor) -> Tensor:
            return function(first.reshape(a.shape), second.reshape(b.shape)).flatten()

        counts = function(self._ones(a.shape), self._ones(b.shape))
        terms = self._summands[step.origin] = round(float(counts.max()))
        layer = coupled.Contraction((a.layer, b.layer), flat, counts.numel(), terms, self._rounding)
        return Shaped(layer, tuple(counts.shape))

    def softmax(self, step: steps.Softmax, x: Shaped) -> Shaped:
        return Shaped(coupled.Softmax((x.layer,), x.shape, (step.dim,), self._rounding), x.shape)

    def log_softmax(self, step: steps.LogSoftmax, x: Shaped) -> Shaped:
        return Shaped(coupled.LogSoftmax((x.layer,), x.shape, (step.dim,), self._rounding), x.shape)

    def attention(
        self, step: steps.Attention, scores: Shaped, values: Shaped, visible: Shaped, bias: Tensor | None
    ) -> Shaped:
        scores = scores if bias is None else self._affine(scores, None, bias)
        if step.is_causal:
            visible = self._affine(visible, self._ones(scores.shape[-2:]).tril(), None)
        shape = np.broadcast_shapes(scores.shape, visible.shape)
        layers = self._expanded(scores, shape), self._expanded(visible, shape)
        weights = Shaped(coupled.Softmax(layers, shape, (-1,), self._rounding), shape)
        return self._contracted(step, torch.matmul, weights, values)

    def standardize(self, step: steps.Standardize, x: Shaped) -> Shaped:
        layer = coupled.Standardized((x.layer,), (x.layer.size // step.size, step.size), (1,), self._rounding)
        layer.eps, layer.is_centred = step.eps, step.is_centred
        return Shaped(layer, x.shape)

    def unit_vector(self, step: steps.UnitVector, x: Shaped) -> Shaped:
        layer = coupled.UnitVector((x.layer,), x.shape, step.dims, self._rounding)
        layer.eps = step.eps
        return Shaped(layer, x.shape)


def _convolution_transpose(step: steps.Step, rows: Tensor, weight: Tensor, input_shape: Shape) -> Tensor:
    """As autograd would give it, but without running the convolution first."""
    arguments = named_arguments(producer(step.origin))
    geometry = [arguments[name] for name in ("stride", "padding", "dilation", "transposed", "output_padding", "groups")]
    like = rows.new_empty(len(rows), *input_shape[1:])
    if rows.ndim == 4 and rows.dtype == torch.float32:  # Several times faster for few channels.
        rows = rows.contiguous(memory_format=torch.channels_last)
        like = torch.empty_like(like, memory_format=torch.channels_last)
    return torch.ops.aten.convolution_backward(rows, like, weight, None, *geometry, [True, False, False])[0]  # type: ignore[no-any-return]
