"""A captured graph, checked against its model and reduced to steps: what every path quantity is computed from."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from lightning_bounds.arguments import checked_number, plain
from lightning_bounds.errors import CannotMeasureError, UnsupportedModelError, UnsupportedOperation
from lightning_bounds.graph.capture import Graph, Network
from lightning_bounds.graph.fidelity import checked
from lightning_bounds.graph.inputs import example_count
from lightning_bounds.graph.nodes import module_paths, root_label
from lightning_bounds.graph.outline import outline_digest
from lightning_bounds.isolation.devices import float64_device, is_host, read_together, without_cudnn
from lightning_bounds.isolation.model import full_precision
from lightning_bounds.paths.domains.base import Reader
from lightning_bounds.paths.domains.norm import PathSums, finite, log_path_sums
from lightning_bounds.paths.domains.sensitivity import BoxSensitivities, Sensitivities
from lightning_bounds.paths.numbers.logarithms import LogNumbers, in_logarithms, log_sum
from lightning_bounds.paths.numbers.plain import PlainNumbers, in_float64
from lightning_bounds.paths.shortening import shortened
from lightning_bounds.program.interpreter import Domain, Program, StepCallback
from lightning_bounds.program.lowering import lower

LN_10 = math.log(10)
# Below this many weights, float64 costs no more than the interpreter's own overhead.
_SMALL_MODEL = 1 << 16


def rounded_up(logs: Tensor) -> Tensor:
    """Logarithms raised past the rounding error of a float64 pass, so that a tight bound is still a bound."""
    return torch.where(logs.isfinite(), logs + 1e-11 * logs.abs().clamp(min=1), logs)


def _log_sensitivities(
    program: Program, on_step: StepCallback | None, numbers: LogNumbers | PlainNumbers
) -> list[Tensor]:
    see = on_step and (lambda step, x, finished: on_step(step, x.log(), finished))
    outputs = program.run(Sensitivities(numbers), see if isinstance(numbers, PlainNumbers) else on_step)
    return list(map(numbers.logs, outputs))


class CapturedPaths:
    """A model's program, and the path sums on it. They follow the current weights, but not changes of structure."""

    def __init__(self, network: Network, graph: Graph, *, to_logits: bool = False) -> None:
        self.discrepancies, self.flow = checked(network, graph)
        self.graph = graph.without_final_activation() if to_logits else graph
        self.modules = {path or root_label(module): module for module, path in module_paths(network.root).items()}
        self.program = lower(self.graph)
        self.examples = example_count(graph.example)
        weights = [node.function() for node in self.graph.stored.values()]
        self.device = float64_device(graph.device)
        is_small = sum(weight.numel() for weight in weights) <= _SMALL_MODEL
        is_double = any(weight.dtype == torch.float64 for weight in weights)
        self.dtype = torch.float64 if is_small or is_double else torch.float32
        self._accepted: set[type] = set()
        self._are_weights_fixed = self._are_known_finite = False

    @contextmanager
    def fixed_weights(self) -> Iterator[None]:
        """For several passes between which the weights stay as they are: what all of them need is worked out once."""
        self._are_weights_fixed = True
        try:
            with self.program.holding_constants():
                yield
        finally:
            self._are_weights_fixed = self._are_known_finite = False

    def require(self, domain: type[Domain[Any]]) -> None:
        """Raise `UnsupportedModelError` unless `domain` can bound every operation."""
        if domain not in self._accepted:
            if problems := self.problems(domain):
                raise UnsupportedModelError(problems)
            self._accepted.add(domain)

    def problems(self, domain: type[Domain[Any]]) -> list[UnsupportedOperation]:
        named = {(found.operator, found.module) for found in self.discrepancies}
        without_rule = [
            found for found in self.program.unsupported(domain) if (found.operator, found.module) not in named
        ]
        return [*self.graph.branches, *self.discrepancies, *without_rule]

    @cached_property
    def shortened(self) -> Program:
        """The program for passes from an input of ones, without the positions that are equal there."""
        return shortened(self.program)

    @cached_property
    def digest(self) -> str:
        """Recognises what the graph computes, apart from its weights' values."""
        return outline_digest(self.graph)

    @property
    def needs_box(self) -> bool:
        return bool(self.program.unsupported(Sensitivities))

    def require_finite_weights(self) -> None:
        if self._are_known_finite:
            return
        stored = {name: node.function() for name, node in self.graph.stored.items() if node.is_float}
        stored = {name: tensor for name, tensor in stored.items() if tensor.numel()}
        ends = read_together([end for tensor in stored.values() for end in torch.aminmax(tensor.detach())])
        for (name, tensor), lowest, highest in zip(stored.items(), ends[::2], ends[1::2], strict=True):
            # A buffer may be an attention mask, where -inf has a meaning.
            if not highest < math.inf or (isinstance(tensor, torch.nn.Parameter) and lowest == -math.inf):
                raise CannotMeasureError(f"`{name}` contains NaN or infinity, so the model has no finite bound.")
        self._are_known_finite = self._are_weights_fixed

    @contextmanager
    def computing(self, *, with_gradients: bool = False) -> Iterator[None]:
        """Full precision, and plain sums of products: cuDNN's FFT and Winograd kernels lose small entries."""
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.set_grad_enabled(with_gradients))
            stack.enter_context(full_precision())
            if not is_host(self.device):
                stack.enter_context(without_cudnn())
            yield

    @contextmanager
    def naming_bad_weights(self) -> Iterator[None]:
        try:
            yield
        except CannotMeasureError:
            self.require_finite_weights()
            raise

    def per_example(self, logs: Tensor) -> Tensor:
        """The logarithm of the sum of `exp(logs)`, for one example."""
        with self.naming_bad_weights():
            return finite(log_sum(logs)) - math.log(self.examples)

    def log_output_sums(self, q: float, magnitudes: Reader | None = None, dtype: torch.dtype | None = None) -> Tensor:
        """For each output entry, the logarithm of its own path-norm to the power q. Call within `computing()`."""
        q = checked_number("q", q, above=0)
        self.require(PathSums)
        with self.naming_bad_weights():
            return log_path_sums(self.shortened, q, self.device, dtype or self.dtype, magnitudes)

    def log10_norm(self, q: float, *, r: float | None = None) -> float:
        q = checked_number("q", q, above=0)
        r = q if r is None else plain(r)
        with self.computing():
            log_norms = self.log_output_sums(q) / q
            if r == math.inf:
                return log_norms.max().item() / LN_10
            r = checked_number("r", r, above=0)
            return self.per_example(r * log_norms).item() / (r * LN_10)

    def log10_bound_on_norm(self) -> float:
        """The l1 path-norm in float64 and rounded up, for where it is shown as a bound."""
        with self.computing():
            return rounded_up(self.per_example(self.log_output_sums(1.0, dtype=torch.float64))).item() / LN_10

    def log_sensitivities(
        self, input_bound: float | None, program: Program | None = None, on_step: StepCallback | None = None
    ) -> list[Tensor]:
        """The logarithm of S at the outputs of `program`, a part of the model's, or of the whole model."""
        if input_bound is not None:
            input_bound = checked_number("input_bound", input_bound)
        on_box = input_bound is not None and self.needs_box
        self.require(BoxSensitivities if on_box else Sensitivities)
        self.require_finite_weights()
        program = program or self.program
        with self.computing():
            if input_bound is None or not on_box:
                return in_float64(self.device, partial(_log_sensitivities, program, on_step))
            outputs = in_logarithms(
                self.device, lambda numbers: program.run(BoxSensitivities(numbers, input_bound), on_step)
            )
            return [output.sensitivity for output in outputs]

    def log10_lipschitz_bound(self, input_bound: float | None, on_step: StepCallback | None = None) -> float:
        logs = torch.cat([output.flatten() for output in self.log_sensitivities(input_bound, on_step=on_step)])
        return rounded_up(self.per_example(logs)).item() / LN_10
