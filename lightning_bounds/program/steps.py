"""The primitive steps that every operator is reduced to. Each says exactly what it computes."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from lightning_bounds.graph.nodes import Node, ancestors
from lightning_bounds.graph.operators import producer
from lightning_bounds.program.activations import Activation

Reduction = Callable[[Tensor], Tensor]
Bilinear = Callable[[Tensor, Tensor], Tensor]


class KernelAxis(NamedTuple):
    """How the kernel of a convolution or pool slides along one spatial axis. `span` includes the dilation's gaps."""

    span: int
    stride: int
    padding: int
    dilation: int


@dataclass(eq=False, repr=False, kw_only=True)
class Step:
    """One primitive, computed for the graph's node `origin`. Tensors broadcast as they do in torch.

    `operands` are earlier steps, and `constants` are nodes that do not depend on the input. A domain runs a
    `LogSoftmax` as `domain.log_softmax(step, *operands, *constants)`, and so on; each step's docstring names those
    arguments in order. `is_exact` is False for the steps of a user's rule that promises only magnitudes.
    """

    primitive: ClassVar[str]
    origin: Node
    operands: tuple["Step", ...] = ()
    constants: tuple[Node | None, ...] = ()
    is_exact: bool = True
    # The constants' values, while `Program.holding_constants` lasts. A step's copies share the list.
    held: list[Any] = field(default_factory=list)

    def __init_subclass__(cls) -> None:
        cls.primitive = re.sub(r"\B([A-Z])", r"_\1", cls.__name__).lower()

    @property
    def operator(self) -> str:
        return producer(self.origin).name

    @cached_property
    def _constant_nodes(self) -> tuple[list[Node], set[Node]]:
        """The nodes behind the constants, and those among them whose `detach` would hide a weight from gradients.

        A `detach` of a weight that also arrives directly stays: it is a straight-through estimator, or the like.
        """
        ends = [node for node in self.constants if node is not None]
        nodes = ancestors(ends)
        detaches = [node for node in nodes if node.name == "aten.detach"]
        direct = set(ancestors(ends, given=detaches)) if detaches else set()
        return nodes, {node for node in detaches if direct.isdisjoint(ancestors([node]))}

    def read_constants(self, given: Mapping[Node, Tensor]) -> list[Any]:
        """The constants' current values, with those of the nodes in `given` replaced."""
        if self.held and not given:
            return list(self.held)
        nodes, skipped = self._constant_nodes
        values: dict[Node, Any] = {}
        for node in nodes:
            if node in given:
                values[node] = given[node]
            else:
                values[node] = values[node.args[0]] if node in skipped else node.run(values.__getitem__)
        return [None if node is None else values[node] for node in self.constants]


@dataclass(eq=False, repr=False, kw_only=True)
class Source(Step):
    """(limit): an input, an embedding of tokens, or a boolean mask as 0 and 1. Its value is that of `origin`.

    No entry is larger in magnitude than those of `limit`, if there is one. Bounds in the input move the primary source.
    """

    shape: torch.Size
    is_primary: bool


class Constant(Step):
    """(constant): a tensor that does not depend on the input."""


class Affine(Step):
    """(x, scale, shift): `x * scale + shift`, entry by entry. Either constant may be None."""


@dataclass(eq=False, repr=False, kw_only=True)
class Add(Step):
    """(a, b): `a + sign * b`, with a sign of 1 or -1."""

    sign: int


@dataclass(eq=False, repr=False, kw_only=True)
class Move(Step):
    """(*values, *indices): `function` of them, which only selects, repeats and rearranges entries of the values."""

    function: Callable[..., Tensor]


@dataclass(eq=False, repr=False, kw_only=True)
class Sliding(Step):
    """Base of the steps that may slide a kernel over their operand's last axes. If they do not, `kernel` is empty."""

    kernel: tuple[KernelAxis, ...] = ()


@dataclass(eq=False, repr=False, kw_only=True)
class Linear(Sliding):
    """(x, weight): `function(x, weight)`, a sum of products of one entry of each.

    `axis` is the dimension of the result that the weight's rows map to, if there is one.
    """

    function: Bilinear
    axis: int | None


@dataclass(eq=False, repr=False, kw_only=True)
class Total(Sliding):
    """(x): `function(x)`, which adds up entries with weight 1."""

    function: Reduction


@dataclass(eq=False, repr=False, kw_only=True)
class Choice(Sliding):
    """Base of the steps that take one of up to `size` entries for each result; `largest` and `total` reduce those."""

    largest: Reduction
    total: Reduction
    size: int


@dataclass(eq=False, repr=False, kw_only=True)
class Extreme(Choice):
    """(x): the maxima `largest(x)`, or the minima `-largest(-x)`."""

    is_minimum: bool = False


class Select(Choice):
    """(pair, mask): `pair[0]` where the mask is 1 and `pair[1]` where it is 0. The mask depends on discrete inputs."""


class Average(Choice):
    """(x, weights): `total(x * weights)`, a mean over a padding mask. The weights are a source that stays fixed.

    They are not negative, and those of one result add up to at most 1.
    """


@dataclass(eq=False, repr=False, kw_only=True)
class Pointwise(Step):
    """(x): the activation of each entry."""

    activation: Activation


@dataclass(eq=False, repr=False, kw_only=True)
class LipschitzMap(Step):
    """(x): a function of each entry, known only by its Lipschitz constant, value at 0 and largest magnitude."""

    lipschitz: float
    at_zero: float
    largest: float


class Prelu(Step):
    """(x, slope): `x` where it is positive, and `slope * x` elsewhere."""


@dataclass(eq=False, repr=False, kw_only=True)
class Product(Step):
    """(a, b): `function(a, b)`, a sum of products of one entry of each; or `a * b` if there is no function."""

    function: Bilinear | None


@dataclass(eq=False, repr=False, kw_only=True)
class Softmax(Step):
    """(x): the softmax along `dim`."""

    dim: int


@dataclass(eq=False, repr=False, kw_only=True)
class LogSoftmax(Step):
    """(x): the logarithm of the softmax along `dim`."""

    dim: int


@dataclass(eq=False, repr=False, kw_only=True)
class Attention(Step):
    """(scores, values, visible, bias): `softmax(scores + bias) @ values`, on scores that are already scaled.

    A query sees the keys where `visible` is 1 and, if causal, none after its own position. Seeing none gives 0.
    """

    is_causal: bool


@dataclass(eq=False, repr=False, kw_only=True)
class Standardize(Step):
    """(x): each run of `size` consecutive entries, less its mean if centred, over `sqrt(its mean square + eps)`."""

    size: int
    is_centred: bool
    eps: float


@dataclass(eq=False, repr=False, kw_only=True)
class UnitVector(Step):
    """(x): `x` over its l2 norm along `dims`, or over `eps` if that is larger."""

    dims: tuple[int, ...]
    eps: float


@dataclass(eq=False, repr=False, kw_only=True)
class Unsupported(Step):
    """An operator that no domain can run, with the reason."""

    reason: str
