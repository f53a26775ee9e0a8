"""One measurement: the model as it is now, and the quantities' work on it."""

import math
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn

from lightning_bounds import progress, torch_access
from lightning_bounds.dashboard.keys import NEVER_BELOW, for_loader
from lightning_bounds.dashboard.notes import Note, NoteKind
from lightning_bounds.discovery.call import ModelCall
from lightning_bounds.engine import trainer_access
from lightning_bounds.engine.failures import attempt, first_error, result_of
from lightning_bounds.engine.held_out import HeldOutBatch
from lightning_bounds.engine.kept import KeptCapture
from lightning_bounds.engine.modes import StepConditions, module_that_differs
from lightning_bounds.engine.parts import with_boundable_part
from lightning_bounds.engine.quantity import Quantity, Reading
from lightning_bounds.engine.ranks import Ranks
from lightning_bounds.engine.shapes import Shapes
from lightning_bounds.engine.splits import Splits
from lightning_bounds.engine.steps import evaluating
from lightning_bounds.errors import CannotMeasureError, UnsupportedModelError
from lightning_bounds.graph.capture import Graph
from lightning_bounds.graph.chunks import chunk_size, traced_in_chunks
from lightning_bounds.graph.inputs import Arguments, example_count
from lightning_bounds.isolation.precision import has_coarse_kernels
from lightning_bounds.paths.captured import CapturedPaths
from lightning_bounds.sampling.loaders import batch_size_of, is_indexable
from lightning_bounds.sampling.points import ProbePoints

# A quantity and the index of a held-out loader. An error under index 0 is that of the whole quantity.
Subject = tuple[Quantity, int]
InitialWeights = Mapping[tuple[nn.Module, str], Tensor]

_FOR_FLOAT32 = (
    "Bounds and certified accuracy hold for the network run in float32. This run computes in lower precision, where "
    "rounding alone can break them."
)


@dataclass
class Measurement:
    """Drives the quantities, and is what they measure on. An error stays with the quantity and loader that it hit.

    One capture serves all quantities. It is the one in `kept` only if the model is shown to compute that still.
    """

    quantities: Sequence[Quantity]
    trainer: Trainer
    known_call: ModelCall | Exception
    splits: Splits
    ranks: Ranks
    validates: bool
    conditions: StepConditions  # Of the last held-out pass, which may still be running.
    kept: KeptCapture
    ends_epoch: bool = False
    ends_training: bool = False  # The Trainer has then already counted the last epoch as done.
    # Stand in for the model's own, by module and name, where the first step ran before they could be measured.
    initial_weights: InitialWeights | None = None
    notes: list[Note] = field(default_factory=list)  # Those that belong to no single quantity.
    outputs_at_points: Tensor | None = None  # Left here by the search for slopes, which saves others a pass.
    _while_starting: ExitStack | None = None  # Until `start` returns, no step of the user's can change a weight.
    _chunks: dict[int, list[Graph]] = field(default_factory=dict)
    _other_modes: dict[int, str | None] = field(default_factory=dict)  # By the number of modules in training mode.
    _parts: dict[Quantity, Any] = field(default_factory=dict)
    _errors: dict[int, dict[Quantity, Exception]] = field(default_factory=lambda: {0: {}})

    @property
    def step(self) -> int:
        """How many optimizer steps the measured weights have taken."""
        return self.trainer.global_step if self.initial_weights is None else 0

    @cached_property
    def call(self) -> ModelCall:
        return result_of(self.known_call)

    def evaluating(self) -> AbstractContextManager[None]:
        return evaluating(self.trainer)

    @cached_property
    def graph(self) -> Graph:
        """The graph of one example."""
        with self.trainer.precision_plugin.forward_context():
            return self.kept.capture(self.call.network, self.call.example)

    @cached_property
    def paths(self) -> CapturedPaths:
        with self.trainer.precision_plugin.forward_context():
            paths = self.kept.paths(self.call.network, self.graph)
        if self._while_starting is not None:
            self._while_starting.enter_context(paths.fixed_weights())
        return paths

    @cached_property
    def shapes(self) -> Shapes:
        network, context = self.call.network, self.trainer.precision_plugin.forward_context

        def capture(example: Arguments) -> CapturedPaths:
            with context():
                return CapturedPaths(network, network.capture(example), to_logits=True)

        shapes = Shapes(self.call, self.points, self.paths, capture)
        shapes.update(self.trainer, self.splits)
        return shapes

    @cached_property
    def points(self) -> ProbePoints:
        return self.splits.points(self.call)

    @property
    def points_graph(self) -> Graph:
        """The graph of the probe points as one batch, up to the logits."""
        return self._points_in_chunks_of(example_count(self.points.inputs), self._trace)[0]

    def points_in_chunks(self, *, with_gradients: bool) -> list[Graph]:
        """Graphs of a few probe points each, for passes in float64 that need no more memory than training."""
        loaders = trainer_access.loaders_in(self.trainer.train_dataloader)
        batch_size = min([example_count(self.call.example), *map(batch_size_of, filter(is_indexable, loaders))])
        single, count = self.shapes.of_points, example_count(self.points.inputs)
        size = chunk_size(single.graph, count, batch_size, with_gradients=with_gradients)
        return self._points_in_chunks_of(size, partial(self.kept.trace, single, trace=self._trace))

    def _trace(self, inputs: Arguments) -> Graph:
        with self.trainer.precision_plugin.forward_context():
            return self.call.network.trace(inputs).without_final_activation()

    def _points_in_chunks_of(self, size: int, trace: Callable[[Arguments], Graph]) -> list[Graph]:
        assert self.points.inputs is not None
        if size not in self._chunks:
            self._chunks[size] = traced_in_chunks(trace, self.points.inputs, size)
        return self._chunks[size]

    @cached_property
    def input_bound(self) -> float:
        """The B of the box [-B, B] that holds the probe data."""
        if not math.isfinite(bound := self.points.input_bound(self.paths.graph)):
            raise CannotMeasureError("The probe data contain NaN or infinity.")
        return bound

    def _check_modes(self, quantity: Quantity) -> None:
        """Refuse the quantity, or warn, if validation runs another network than the one that is measured."""
        if quantity.in_other_modes == "unaffected":
            return
        modules = self.conditions.in_training_mode
        if len(modules) not in self._other_modes:
            with self.trainer.precision_plugin.forward_context():
                self._other_modes[len(modules)] = module_that_differs(self.call, modules)
        if module := self._other_modes[len(modules)] or "dropout" * self.conditions.has_live_dropout:
            text = f"Validation runs `{module}` in training mode, and monitors measure the model in eval mode."
            if quantity.in_other_modes == "refused":
                raise CannotMeasureError(f"{text} That is another network. Validate in eval mode.")
            text += " Their numbers can differ from your own metrics."
            self.notes.append(Note(NoteKind.RESERVATION, "modes", text))

    def scope_notes(self) -> list[Note]:
        """What a bound's reading has to say about the shapes and the arithmetic that it holds for."""
        notes = [Note(NoteKind.SCOPE, "shapes", self.shapes.description)]
        is_narrow = any(node.dtype in (torch.float16, torch.bfloat16) for node in self.graph.nodes)
        is_narrow |= self.conditions.is_autocast or self.trainer.precision not in ("32-true", "64-true")
        has_float32 = any(node.dtype == torch.float32 for node in self.graph.nodes)
        uses_cudnn = self.graph.has_recurrence or any("conv" in node.name for node in self.graph.nodes)
        if is_narrow or (has_float32 and has_coarse_kernels(self.graph.device, uses_cudnn=uses_cudnn)):
            notes.append(Note(NoteKind.PRECISION, "precision", _FOR_FLOAT32))
        return notes

    def start(self, *, only_check: bool = False) -> None:
        """Let each quantity make this rank's part, which after a check is the keys that it promises."""
        counted = progress.tracked(self.quantities, "Computing quantities", len(self.quantities), "quantity")
        with ExitStack() as self._while_starting, closing(counted):
            for quantity in counted:
                self._parts[quantity] = self._guarded(quantity, 0, self._part, quantity, only_check)
        self._while_starting = None

    def _part(self, quantity: Quantity, only_check: bool) -> Any:
        result_of(self.known_call)
        if self.ranks.is_sharded and not quantity.works_sharded:
            raise CannotMeasureError("Under FSDP2 no rank holds the whole model. Use one device, DDP or a checkpoint.")
        if quantity.uses_held_out and not self.validates:
            raise CannotMeasureError(
                "There is no validation data. Give the Trainer a `validation_step` and its loader."
            )
        if self.ranks.rank and not quantity.on_every_rank:
            return None
        self._check_modes(quantity)
        return quantity.check(self) if only_check else quantity.measure(self)

    def _guarded(self, quantity: Quantity, loader: int, function: Callable[..., Any], *args: Any) -> Any:
        if isinstance(outcome := attempt(function, *args), UnsupportedModelError):
            outcome = attempt(self._with_advice, outcome)
        if isinstance(outcome, Exception):
            self._errors[loader][quantity] = outcome
        return outcome

    def _with_advice(self, error: UnsupportedModelError) -> UnsupportedModelError:
        with self.trainer.precision_plugin.forward_context():
            return with_boundable_part(error, self.call)

    def readers(self, loader: int) -> list[Quantity]:
        """The quantities that still want this held-out loader's batches."""
        wanted = (q for q in self.quantities if (q.uses_every_loader if loader else q.uses_held_out))
        return [q for q in wanted if q not in self._errors[0] and q not in self._errors.get(loader, ())]

    def add(self, loader: int, held_out: HeldOutBatch | Exception) -> None:
        """Take in a batch of a held-out loader, or the error that made it useless."""
        self._errors.setdefault(loader, {})
        if self._other_modes and len(self.conditions.in_training_mode) not in self._other_modes:
            for quantity in [q for q in self.quantities if q not in self._errors[0]]:
                self._guarded(quantity, 0, self._check_modes, quantity)
        self._cover_new_shapes()
        for quantity in self.readers(loader):
            self._guarded(quantity, loader, lambda q: q.add(self._parts[q], result_of(held_out), self), quantity)

    def _cover_new_shapes(self) -> None:
        covering = [q for q in self.quantities if q.covers_shapes and q not in self._errors[0]]
        if not covering or self.ranks.rank:
            return
        is_new = attempt(lambda: self.shapes.update(self.trainer, self.splits))
        for quantity in covering if is_new else ():
            if isinstance(is_new, Exception):
                self._errors[0][quantity] = is_new
            else:
                self._parts[quantity] = self._guarded(quantity, 0, quantity.extend, self._parts[quantity], self)

    def add_sample(self, loader: int, call: ModelCall | Exception) -> None:
        """Outside validation, a sample of the validation data takes the place of the user's pass."""

        def visit(call: ModelCall) -> None:
            with self.evaluating():
                probe = self.splits.held_out(loader)
                is_distinct = probe.is_distinct_on_ranks
                probe.visit(
                    lambda batch: self.add(
                        loader, HeldOutBatch(self.trainer, call, batch, loader, is_distinct, sample=probe)
                    )
                )

        if self.readers(loader) and (error := attempt(lambda: visit(result_of(call)))):
            self.add(loader, error)

    def gather(self) -> dict[Subject, list[Any] | Exception]:
        """All ranks' parts, or the first error among them. Every rank calls this, and gets the same."""
        errors = {loader: list(map(found.get, self.quantities)) for loader, found in self._errors.items()}
        parts, all_errors = zip(*self.ranks.gather((list(self._parts.values()), errors)), strict=True)
        gathered: dict[Subject, list[Any] | Exception] = {}
        for index, quantity in enumerate(self.quantities):
            for loader in sorted(set().union(*all_errors)) if quantity.uses_every_loader else [0]:
                error = first_error(found[loader][index] for found in all_errors if loader in found)
                gathered[quantity, loader] = error or [own[index] for own in parts]
                if error and loader == 0:
                    break
        return gathered

    def finish(self) -> dict[Subject, Reading | Exception]:
        """The same outcomes on every rank."""
        outcomes = {subject: attempt(_reading, *subject, parts) for subject, parts in self.gather().items()}
        values = {key: value for o in outcomes.values() if isinstance(o, Reading) for key, value in o.values.items()}
        return {subject: attempt(_loggable, *subject, outcome, values) for subject, outcome in outcomes.items()}


def _reading(quantity: Quantity, loader: int, parts: list[Any] | Exception) -> Reading:
    with torch_access.below_autograd():
        return quantity.finish(result_of(parts), loader)


def _loggable(quantity: Quantity, loader: int, outcome: Reading | Exception, values: Mapping[str, float]) -> Reading:
    """The reading under its final keys. `values` are all quantities', against which its bounds get a last check."""
    reading = result_of(outcome)
    for upper, lower in NEVER_BELOW:
        if reading.values.get(upper, math.inf) < values.get(lower, -math.inf):
            raise AssertionError(f"`{upper}` is {reading.values[upper]!r}, below `{lower}` at {values[lower]!r}.")
    if zeros := [key for key, value in reading.values.items() if value == -math.inf and key in quantity.keys]:
        text = f"Not logged while exactly 0, which has no logarithm: {', '.join(zeros)}."
        reading.note(f"zeros of the {quantity.title}", text, NoteKind.OMISSION)
    # A value that is not finite would stop a run that EarlyStopping watches.
    reading.values, reading.unlogged = (
        {sys.intern(for_loader(key, loader)): value for key, value in values.items() if math.isfinite(value)}
        for values in (reading.values, reading.unlogged)
    )
    return reading
