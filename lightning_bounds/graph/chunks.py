"""Splits a batch so that passes over it in float64 need no more of an accelerator's memory than training does."""

from collections.abc import Callable

from lightning_bounds.graph.capture import Graph
from lightning_bounds.graph.inputs import Arguments, example_count, take_examples
from lightning_bounds.graph.nodes import Kind, Node
from lightning_bounds.isolation.devices import is_host

_FLOAT64_BYTES = 8
# Beyond training's activations, a pass may take this share of the weights' memory.
_SHARE_OF_WEIGHTS = 1 / 8


def _bytes(node: Node) -> int:
    return 0 if node.dtype is None else node.shape.numel() * node.dtype.itemsize


def _held_in_training(single: Graph) -> int:
    """A low estimate of the bytes of activations that a training step holds at once, for the graph's examples.

    That is a layer's input and output or, behind a trainable weight, the half of all values that autograd keeps.
    """
    trained = {node for node in single.stored.values() if node.function().requires_grad}
    for node in single.nodes:
        if not trained.isdisjoint(node.operands):
            trained.add(node)
    varying = [node for node in single.nodes if node.kind is Kind.VARIABLE]
    return max(2 * max(map(_bytes, varying), default=0), sum(_bytes(node) for node in varying if node in trained) // 2)


def chunk_size(single: Graph, count: int, batch_size: int, *, with_gradients: bool) -> int:
    """How many of `count` examples to run at once, where training takes `batch_size`. It divides `count`.

    `single` is the captured graph of one such example. The host takes them all, which is fastest.
    """
    if single.needs_whole_batch or is_host(single.device):
        return count
    least = example_count(single.example)
    entries = [node.shape.numel() for node in single.nodes if node.kind is Kind.VARIABLE] or [0]
    needed = _FLOAT64_BYTES * (sum(entries) if with_gradients else 3 * max(entries)) / least
    spare = batch_size * _held_in_training(single) / least + _SHARE_OF_WEIGHTS * sum(
        map(_bytes, single.stored.values())
    )
    sizes = [size for size in range(least, count + 1) if count % size == 0] or [count]
    return max((size for size in sizes if size * needed <= spare), default=sizes[0])


def traced_in_chunks(trace: Callable[[Arguments], Graph], inputs: Arguments, size: int) -> list[Graph]:
    """A graph for each `size` examples. One trace serves them all, unless it depends on their values."""
    chunks = [take_examples(inputs, slice(start, start + size)) for start in range(0, example_count(inputs), size)]
    first = trace(chunks[0])
    graphs = [first, *(trace(chunk) if first.branches else first for chunk in chunks[1:])]
    # A trace copies its inputs, and these need no copy.
    return [graph.on(chunk) for graph, chunk in zip(graphs, chunks, strict=True)]
