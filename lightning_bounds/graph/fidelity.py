"""Checks that a graph, recorded on one example, is what the model does to every example."""

import torch
from torch import Tensor

from lightning_bounds.errors import UnsupportedOperation, UserCodeError
from lightning_bounds.graph.capture import Graph, Network
from lightning_bounds.graph.closeness import agree, differs
from lightning_bounds.graph.inputs import Arguments, by_example, example_count, map_leaves, take_examples, tensors_in
from lightning_bounds.graph.nodes import evaluate, root_label, unbound
from lightning_bounds.isolation.model import full_precision, untouched


def discrepancies(network: Network, graph: Graph) -> list[UnsupportedOperation]:
    """Why the model is not one fixed function of each example, made of the graph's operations; empty if it is."""
    found = list(graph.escapes)
    for node in graph.nodes:
        if node.is_random:
            found.append(UnsupportedOperation(node.name, node.module, "it is random in eval mode"))
        elif node.function is unbound and node not in graph.inputs:
            found.append(UnsupportedOperation(node.name, node.module, "it overwrites an argument without returning it"))
    if found:
        return found
    reason = _failed_check(network, graph)
    return [UnsupportedOperation("forward", root_label(network.root), reason)] if reason else []


def _failed_check(network: Network, graph: Graph) -> str | None:
    if graph.needs_whole_batch:
        return (
            "it does not run on a single example, and bounds and slopes are per example: the first dimension must "
            f"count examples that are independent of each other. {graph.needs_whole_batch}"
        )
    generator = torch.Generator().manual_seed(0)
    try:
        if not graph.branches and not _reproduces(network, graph, _fresh(graph.example, generator)):
            return "its recorded operations do not reproduce its output: it is random, or calls code outside torch"
        if _depends_on_batch(network, graph, _fresh(take_examples(graph.example, [0, 0, 0]), generator)):
            return "an example's output depends on the rest of its batch"
    except UserCodeError as error:
        return f"it could not be checked on other values and batch sizes. {error}"
    return None


def _fresh(inputs: Arguments, generator: torch.Generator) -> Arguments:
    """Other values in the floating-point inputs or, if there is none, other tokens in the first."""
    tensors = tensors_in(inputs)
    tokens = None if any(tensor.is_floating_point() for tensor in tensors) else tensors[0]

    def redrawn(tensor: Tensor) -> Tensor:
        if tensor is tokens:
            # Any vocabulary has the tokens 0 and 1. The last example differs from the others at every position.
            return torch.cat([torch.zeros_like(tensor[1:]), torch.ones_like(tensor[:1])]) if tensor.ndim else tensor
        if not tensor.is_floating_point() or tensor.layout != torch.strided:
            return tensor
        noise = 3 * torch.randn(tensor.shape, generator=generator, device="cpu")
        return noise.to(tensor)

    return map_leaves(redrawn, inputs)  # type: ignore[no-any-return]


def _reproduces(network: Network, graph: Graph, inputs: Arguments) -> bool:
    actual = network.outputs(inputs)
    with untouched(network.root), full_precision():
        replayed = evaluate(graph.outputs, graph.given(inputs))
    return len(actual) == len(replayed) and all(map(agree, actual, replayed))


def _takes_batches(network: Network, graph: Graph) -> bool:
    """False only if the model was given one example, and fails on two copies of it."""
    try:
        return example_count(graph.batch) > 1 or bool(network.outputs(take_examples(graph.example, [0, 0])))
    except UserCodeError:
        return False


def _depends_on_batch(network: Network, graph: Graph, three: Arguments) -> bool:
    """Whether an output entry moves with both examples of a batch, on whichever axis, or with its size."""
    try:
        base, first, second = (network.outputs(take_examples(three, rows)) for rows in ([0, 1], [2, 1], [0, 2]))
    except UserCodeError:
        if _takes_batches(network, graph):
            raise
        return False
    for output, first_changed, second_changed in zip(base, first, second, strict=True):
        if output.shape == first_changed.shape == second_changed.shape:
            tolerance = 16 * torch.finfo(output.dtype).eps
            if bool((differs(output, first_changed, tolerance) & differs(output, second_changed, tolerance)).any()):
                return True
    if graph.branches or example_count(graph.example) > 1:
        return False
    one = take_examples(three, [0])
    if _first_example_agrees(network.outputs(one), base):
        return False
    # A deep network can blow up the rounding of another kernel, which float64 rules out.
    both = network.trace(take_examples(three, [0, 1]))
    return not _first_example_agrees(
        graph.run_as(torch.float64, graph.given(one)), both.run_as(torch.float64, both.given())
    )


def _first_example_agrees(alone: list[Tensor], in_a_pair: list[Tensor]) -> bool:
    outputs = zip(alone, in_a_pair, strict=True)
    return all(agree(a.flatten(), by_example(b, a.shape, 2)[0]) for a, b in outputs if b.numel() == 2 * a.numel())
