"""BatchNorm's running statistics for a pruned model, found on recorded graphs so that the model is not touched."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_bounds.graph.capture import Graph
from lightning_bounds.graph.inputs import example_count
from lightning_bounds.graph.nodes import ModuleTensor, Node, evaluate, module_paths, stored_tensors
from lightning_bounds.graph.operators import named_arguments, producer
from lightning_bounds.graph.replay import Replay
from lightning_bounds.isolation.devices import HOST, moved_together
from lightning_bounds.isolation.model import full_precision

# The statistics come from whole batches, until they have had this many examples.
EXAMPLES = 512


def _stored_statistics(node: Node) -> tuple[Node, Node] | None:
    """The buffers with the running mean and variance, if the node is a BatchNorm that has them."""
    if node.name != "aten.batch_norm":
        return None
    mean, variance = (named_arguments(node)[name] for name in ("running_mean", "running_var"))
    is_stored = all(own is not None and isinstance(own.function, ModuleTensor) for own in (mean, variance))
    return (mean, variance) if is_stored else None


def has_statistics(graph: Graph) -> bool:
    return any(_stored_statistics(producer(node)) for node in graph.nodes)


class Statistics:
    """The mean and variance of each BatchNorm's input over some batches, when each normalises by the batch's own."""

    def __init__(self) -> None:
        self.examples = 0
        # By the names of the two buffers: for each batch, the entries per channel and their variance and mean.
        self._batches: dict[tuple[str, str], list[tuple[int, Tensor]]] = defaultdict(list)

    def add(self, batch: Graph, replaced: Mapping[Node, Tensor]) -> None:
        """Run the graph of one batch, with other values for the `replaced` constants."""
        is_double = any(node.dtype == torch.float64 for node in batch.outputs)
        replay = Replay(torch.float64 if is_double else torch.float32, False, replaced)
        with torch.no_grad(), full_precision():
            evaluate(batch.outputs, batch.given(), partial(self._run, replay))
        self.examples += example_count(batch.example)

    def _run(self, replay: Replay, node: Node, value_of: Callable[[Node], Any]) -> Any:
        if (buffers := _stored_statistics(node)) is None:
            return replay.run(node, value_of)
        x = replay.cast(value_of(named_arguments(node)["input"]))
        variance, mean = torch.var_mean(x, [0, *range(2, x.ndim)], correction=0)
        count, names = x.numel() // len(mean), tuple(own.function.path for own in buffers)  # type: ignore[attr-defined]
        self._batches[names].append((count, torch.stack([variance, mean])))
        # One entry cannot be normalised by itself.
        own = dict(zip(buffers, (mean, variance), strict=True)) if count > 1 else {}
        return replay.run(node, lambda operand: own[operand] if operand in own else value_of(operand))

    def by_name(self) -> dict[str, Tensor]:
        """The new value of each buffer, in float64 on the host. The variance is unbiased, as BatchNorm's is."""
        found = {}
        for (mean_name, variance_name), batches in self._batches.items():
            counts, moments = zip(*batches, strict=True)
            if (total := sum(counts)) > 1:
                variances, means = torch.stack(moved_together(moments, HOST)).double().unbind(1)
                found[mean_name] = means.new_tensor(counts) @ means / total
                squares = variances + (means - found[mean_name]).square()
                found[variance_name] = means.new_tensor(counts) @ squares / (total - 1)
        return found


def load_statistics(model: nn.Module, statistics: Mapping[str, Tensor]) -> None:
    with torch.no_grad():
        for module, path in module_paths(model).items():
            for tensor, reader in stored_tensors(module, path):
                if reader.path in statistics:
                    tensor.copy_(statistics[reader.path])
