"""The examples that bounds are compared on, and the box that holds the probe data."""

from dataclasses import dataclass, field
from typing import Any

import torch

from lightning_bounds.discovery.call import ModelCall
from lightning_bounds.graph.capture import Graph
from lightning_bounds.graph.inputs import Arguments, cloned, example_count, settings_in, take_examples, tensors_in
from lightning_bounds.graph.nodes import ancestors, evaluate
from lightning_bounds.graph.operators import named_arguments

POINTS = 16
# A bound is derived for each shape of example that the data have, up to this many.
MAX_SHAPES = 16


def shape_of(batch: Any) -> str:
    """The shapes of one example's tensors, as messages show them."""
    count = example_count(batch)
    return ", ".join(str(tuple(t.shape[t.shape[:1] == (count,) :])) for t in tensors_in(batch))


def add_shape(examples: dict[str, Arguments], inputs: Arguments, *, copy: bool = True) -> None:
    """Keep a few examples of each shape and set of Python arguments, up to one more than the limit."""
    settings = settings_in(inputs)
    shape = shape_of(inputs) + f" with the arguments {settings}" * bool(settings)
    if shape not in examples and len(examples) <= MAX_SHAPES:
        few = take_examples(inputs, slice(POINTS))
        examples[shape] = cloned(few) if copy else few


@dataclass
class ProbePoints:
    """A few of the probe's examples of each shape, the first shape's as `inputs`, and each input's largest value."""

    inputs: Arguments | None = None
    largest: torch.Tensor | None = None
    by_shape: dict[str, Arguments] = field(default_factory=dict)

    def include(self, inputs: Arguments) -> None:
        largest = torch.tensor(
            [float(t.abs().max()) if t.numel() and t.dtype != torch.bool else 1.0 for t in tensors_in(inputs)],
            dtype=torch.float64,
        )
        self.largest = largest if self.largest is None else torch.maximum(self.largest, largest)
        add_shape(self.by_shape, inputs)
        self.inputs = next(iter(self.by_shape.values()))

    def input_bound(self, graph: Graph) -> float:
        """The half-width B of the box [-B, B] that holds the probe's inputs, or an embedding's whole table."""
        assert self.largest is not None
        largest: dict[Any, float] = dict(zip(graph.inputs, self.largest.tolist(), strict=True))
        bounds = [0.0]
        for source in graph.sources:
            if source.name != "aten.embedding":
                bounds += [largest[node] for node in ancestors([source]) if node in largest and _is_numeric(source)]
            elif source is graph.sources[0]:
                bounds.append(float(evaluate([named_arguments(source)["weight"]])[0].detach().abs().max()))
        return float(torch.tensor(bounds, dtype=torch.float64).max())


def _is_numeric(source: Any) -> bool:
    return all(operand.dtype != torch.bool for operand in source.operands)


def differs_in_scale(call: ModelCall, batch: Any) -> bool:
    """Whether the inputs in `batch` have a very different spread or mean from those of the call's example batch."""
    pairs = zip(tensors_in(call.example), tensors_in(call.inputs and call.inputs_of(batch)), strict=False)
    known, other = next(((a.float(), b.float()) for a, b in pairs if a.is_floating_point()), (None, None))
    if known is None or other is None or min(known.numel(), other.numel()) < 64:
        return False
    (spread, mean), (other_spread, other_mean) = torch.std_mean(known), torch.std_mean(other)
    smaller, larger = sorted([float(spread), float(other_spread)])
    return larger > 8 * smaller or abs(float(mean - other_mean)) > 3 * larger
