"""A classifier's logits and margins, computed in float64 so that rounding certifies nothing."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from lightning_bounds.errors import CannotMeasureError
from lightning_bounds.graph.capture import Graph, Network
from lightning_bounds.graph.inputs import by_example, example_count, map_leaves, take_examples
from lightning_bounds.targets.labels import classification

_CHUNK = 256


@dataclass(frozen=True)
class Evaluated:
    """`source_sizes` has, for each example, the largest absolute value in each of the graph's sources."""

    logits: Tensor
    labels: Tensor
    source_sizes: Tensor

    @property
    def leads(self) -> Tensor:
        """By how much the true class's logit exceeds each other's; infinite for the class itself."""
        own = self.logits.gather(1, self.labels[:, None])
        return (own - self.logits).scatter(1, self.labels[:, None], torch.inf)

    def leads_beyond_rounding(self, graph: Graph) -> Tensor:
        """The model runs in its own precision, so a lead within its rounding certifies nothing."""
        rounding = 16 * torch.finfo(graph.outputs[0].dtype or torch.float32).eps
        return self.leads - rounding * self.logits.nan_to_num(neginf=0.0).abs().amax(1, keepdim=True)


def evaluate_examples(network: Network, single: Graph, inputs: Any, targets: Tensor) -> Iterator[Evaluated]:
    """The logits of a batch, in chunks. `single` is the captured graph, up to the logits, of one such example."""
    copies = example_count(single.example)
    inputs = network.arguments(inputs)
    count, targets = example_count(inputs), torch.as_tensor(targets)
    if len(targets) != count:
        raise CannotMeasureError(f"Got {len(targets)} targets for {count} examples; each needs exactly one.")
    if len(single.outputs) != 1:
        raise CannotMeasureError("The model returns several tensors. Wrap it so that it returns only the logits.")
    if sum(size > 1 for size in single.outputs[0].shape) > 1 + (copies > 1):
        raise CannotMeasureError("The logits must be one vector per example, with any final softmax over all of it.")
    device = next(iter(single.given().values())).device
    for start in range(0, count, _CHUNK):
        rows = list(range(start, min(count, start + _CHUNK)))
        # A model that cannot take one example gets it twice.
        chunk = map_leaves(lambda x: x.to(device), take_examples(inputs, rows * (copies if len(rows) == 1 else 1)))
        graph = network.trace(chunk).without_final_activation()
        if not graph.are_binary(graph.masks):
            raise CannotMeasureError(
                "A padding mask holds other values than 0 and 1, for which the bound does not hold."
            )
        with torch.no_grad():
            logits, *sources = graph.run_as(torch.float64, graph.given(), [*graph.outputs, *graph.sources])
        batch = example_count(chunk)
        sizes = [
            by_example(v, node.shape, batch).abs().amax(1) for v, node in zip(sources, single.sources, strict=True)
        ]
        logits = logits[: len(rows)] if batch > 1 else logits.reshape(1, -1)
        yield Evaluated(*classification(logits, targets[rows]), torch.stack(sizes, 1)[: len(rows)])


def first_and_all(data: Iterable[Any]) -> tuple[Any, Iterator[tuple[Any, Tensor]]]:
    """The first inputs of an iterable of (inputs, targets) batches, and all of its batches, in one pass."""

    def checked(batch: Any) -> tuple[Any, Tensor]:
        if not isinstance(batch, tuple | list) or len(batch) != 2 or not isinstance(batch[1], Tensor):
            raise ValueError("`data` must yield (inputs, targets) batches: a DataLoader, or `[(inputs, targets)]`.")
        return batch[0], batch[1]

    batches = map(checked, data)
    if (first := next(batches, None)) is None:
        raise ValueError("`data` gave no batch.")
    return first[0], chain([first], batches)
