"""Checks that a graph, recorded on one example, is what the model does to every example."""

from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor

from lightning_bounds.errors import UnsupportedOperation, UserCodeError, users_code
from lightning_bounds.graph.calls import Call, CallLog
from lightning_bounds.graph.capture import Graph, Network
from lightning_bounds.graph.closeness import agree, differs
from lightning_bounds.graph.flow import Flow, FlowLog
from lightning_bounds.graph.inputs import (
    Arguments,
    by_example,
    example_count,
    holds_examples,
    map_leaves,
    take_examples,
    tensors_in,
)
from lightning_bounds.graph.nodes import ModuleTensor, root_label, unbound
from lightning_bounds.isolation.precision import full_precision

_NOT_REPRODUCED = "its recorded operations do not reproduce its output: it is random, or calls code outside torch"
_NEEDS_WHOLE_BATCH = (
    "it does not run on a single example, and bounds and slopes are per example: the first dimension must count "
    "examples that are independent of each other"
)
_DEPENDS_ON_BATCH = "an example's output depends on the rest of its batch"


def discrepancies(network: Network, graph: Graph) -> list[UnsupportedOperation]:
    """Why the model is not one fixed function of each example, made of the graph's operations; empty if it is."""
    return checked(network, graph)[0]


def checked(network: Network, graph: Graph) -> tuple[list[UnsupportedOperation], Flow | None]:
    """The `discrepancies`, and the result of `flow_if_unchanged`."""
    found = list(graph.escapes)
    for node in graph.nodes:
        if node.is_random:
            found.append(UnsupportedOperation(node.name, node.module, "it is random in eval mode"))
        elif node.function is unbound and node not in graph.inputs:
            found.append(UnsupportedOperation(node.name, node.module, "it overwrites an argument without returning it"))
    if found:
        return found, None
    if graph.needs_whole_batch:
        reason: str | None = f"{_NEEDS_WHOLE_BATCH}. {graph.needs_whole_batch}"
    elif (flow := (checks := _Checks(network, graph)).flow_if_quickly_passed()) is not None:
        return [], flow
    else:
        reason = checks.failure()
    return [UnsupportedOperation("forward", root_label(network.root), reason)] if reason else [], None


def flow_if_unchanged(network: Network, graph: Graph) -> Flow | None:
    """What the model asks of torch on a pair of examples, if a quick check shows that it computes the graph.

    While this stays equal to what it was just after the capture, a fresh capture would give the same graph.
    """
    return _Checks(network, graph).flow_if_quickly_passed()


class _Checks:
    """Runs the model on other values and batch sizes. The rows of `_three` are three examples that it has not seen."""

    def __init__(self, network: Network, graph: Graph) -> None:
        self._network, self._graph = network, graph
        self._three = _fresh(take_examples(graph.example, [0, 0, 0]))
        self._pair = self._batch_of([2, 1])
        self._like_example = self._batch_of([2, 1][: example_count(graph.example)])

    def _batch_of(self, rows: list[int]) -> Arguments:
        # Not `take_examples`, which would also cut a tensor of length 3 that all examples share.
        example = self._graph.example
        are_cut = (holds_examples(tensor, example_count(example)) for tensor in tensors_in(example))
        return map_leaves(lambda x: torch.stack([x[row] for row in rows]) if next(are_cut) else x, self._three)  # type: ignore[no-any-return]

    def flow_if_quickly_passed(self) -> Flow | None:
        """A quick check can pass a model. Only the slow one can fail it."""
        graph, log = self._graph, FlowLog()
        if graph.calls is None or graph.branches:
            return None
        passes = self._passes_row_by_row if graph.keeps_rows_apart else self._passes_back_to_back
        log.enter(node.function.held() for node in graph.order if isinstance(node.function, ModuleTensor))
        with suppress(UserCodeError):
            if passes(graph.calls, log):
                return log.flow
        return None

    def failure(self) -> str | None:
        """The reason for refusing the model, or None."""
        try:
            return self._failure_in_isolated_runs()
        except UserCodeError as error:
            return f"it could not be checked on other values and batch sizes. {error}"

    def _replay(self) -> list[Tensor]:
        return self._graph.run(self._graph.given(self._like_example))

    def _passes_row_by_row(self, recorded: list[Call], log: CallLog) -> bool:
        """One run suffices if the graph cannot mix examples, and the model makes the same calls on a pair of them."""
        with self._network.isolated():
            outputs = self._network.run(self._pair, log)
        if len(log.calls) != len(recorded) or not all(map(_is_doubled, recorded, log.calls)):
            return False
        # Torch's own operators for rows write to no stored tensor, so most replays need no isolation.
        conditions = self._network.isolated if self._graph.may_have_side_effects else full_precision
        with conditions(), torch.no_grad(), users_code("The replay"):
            return _all_agree([output[:1] for output in outputs], self._replay())

    def _passes_back_to_back(self, recorded: list[Call], log: CallLog) -> bool:
        """Three runs on pairs, without restoring the model in between. They count if each makes the recorded calls."""
        functions, are_alike = [call.function for call in recorded], list[bool]()

        def run(inputs: Arguments) -> list[Tensor]:
            outputs = self._network.run(inputs, own := CallLog() if are_alike else log)
            are_alike.append([call.function for call in own.calls] == functions)
            return outputs

        with self._network.isolated():
            if (on_pair := self._outputs_if_rows_are_apart(run)) is None or not all(are_alike):
                return False
            with users_code("The replay"):  # The runs may have changed the state that it reads.
                replayed = self._replay()
        if example_count(self._graph.example) > 1:
            return _all_agree(on_pair, replayed)
        has_two_rows = [output.numel() for output in on_pair] == [2 * output.numel() for output in replayed]
        return has_two_rows and _first_example_agrees(replayed, on_pair)

    def _failure_in_isolated_runs(self) -> str | None:
        alone = None
        if not self._graph.branches:
            alone = self._network.outputs(self._like_example)
            with self._network.isolated():
                if not _all_agree(alone, self._replay()):
                    return _NOT_REPRODUCED
        try:
            return _DEPENDS_ON_BATCH if self._depends_on_batch(alone) else None
        except UserCodeError:
            if self._takes_batches():
                raise
            return None

    def _takes_batches(self) -> bool:
        """False only if the model was given one example, and fails on two copies of it."""
        graph = self._graph
        try:
            return example_count(graph.batch) > 1 or bool(self._network.outputs(take_examples(graph.example, [0, 0])))
        except UserCodeError:
            return False

    def _outputs_if_rows_are_apart(self, run: Callable[[Arguments], list[Tensor]]) -> list[Tensor] | None:
        """The outputs on `_pair`, or None if an output entry moves with both examples of a batch, on whichever axis."""
        base, first, second = (run(self._batch_of(rows)) for rows in ([0, 1], [2, 1], [0, 2]))
        for output, first_changed, second_changed in zip(base, first, second, strict=False):
            if output.shape == first_changed.shape == second_changed.shape:
                tolerance = 16 * torch.finfo(output.dtype).eps
                if bool((differs(output, first_changed, tolerance) & differs(output, second_changed, tolerance)).any()):
                    return None
        return first

    def _depends_on_batch(self, alone: list[Tensor] | None) -> bool:
        """Whether an example's outputs change with the other example of a pair, or differ from those it has `alone`."""
        if (on_pair := self._outputs_if_rows_are_apart(self._network.outputs)) is None:
            return True
        if alone is None or example_count(self._graph.example) > 1 or _first_example_agrees(alone, on_pair):
            return False
        # A deep network can blow up the rounding of another kernel, which float64 rules out.
        one, both = self._graph, self._network.trace(self._pair)
        return not _first_example_agrees(
            one.run_as(torch.float64, one.given(self._like_example)), both.run_as(torch.float64, both.given())
        )


def _fresh(inputs: Arguments) -> Arguments:
    """Other values in the floating-point inputs or, if there is none, other tokens in the first."""
    generator, tensors = torch.Generator().manual_seed(0), tensors_in(inputs)
    tokens = None if any(tensor.is_floating_point() for tensor in tensors) else tensors[0]

    def redrawn(tensor: Tensor) -> Tensor:
        if tensor is tokens:
            # Any vocabulary has the tokens 0 and 1. The last example differs from the others at every position.
            return torch.cat([torch.zeros_like(tensor[1:]), torch.ones_like(tensor[:1])]) if tensor.ndim else tensor
        if not tensor.is_floating_point() or tensor.layout != torch.strided:
            return tensor
        return (3 * torch.randn(tensor.shape, generator=generator, device="cpu")).to(tensor)

    return map_leaves(redrawn, inputs)  # type: ignore[no-any-return]


def _is_doubled(recorded: Call, on_a_pair: Call) -> bool:
    """Whether it is the same call, with two rows in place of one wherever its result depends on the input."""
    has_shape = recorded.shape is None or on_a_pair.shape == (2, *recorded.shape[1:])
    return has_shape and (recorded.function, recorded.settings) == (on_a_pair.function, on_a_pair.settings)


def _all_agree(actual: list[Tensor], replayed: list[Tensor]) -> bool:
    return len(actual) == len(replayed) and all(map(agree, actual, replayed))


def _first_example_agrees(alone: list[Tensor], in_a_pair: list[Tensor]) -> bool:
    outputs = zip(alone, in_a_pair, strict=True)
    return all(agree(a.flatten(), by_example(b, a.shape, 2)[0]) for a, b in outputs if b.numel() == 2 * a.numel())
