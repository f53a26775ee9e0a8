"""Carries a domain's values forward through a program's steps, and coefficients backward."""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

import torch

from lightning_bounds.errors import UnsupportedOperation
from lightning_bounds.isolation.precision import full_precision
from lightning_bounds.program.steps import Affine, Step, Unsupported

Value = TypeVar("Value")
# Called after each step with the step, its value, and the steps whose values are no longer needed.
StepCallback = Callable[[Step, Any, set[Step]], None]
_HELD_ENTRIES = 1 << 12
_INEXACT = "its rule gives only magnitudes, and this needs the exact function (see `exact` in `register_rule`)"


class Domain(Generic[Value]):
    """One kind of value, such as tensors or path sums, with a method for each primitive that it can carry them through.

    It refuses other primitives with `missing_primitive` as the reason, and inexact steps unless it `ignores_signs`.
    """

    missing_primitive = "this kind of bound has no rule for it"
    ignores_signs = False

    def read(self, step: Step) -> list[Any]:
        """The step's constants, in the form that the domain's methods take."""
        return step.read_constants({})

    def apply(self, step: Step, *operands: Value) -> Value:
        constants = self.read(step) if step.constants else ()
        result: Value = getattr(self, step.primitive)(step, *operands, *constants)
        return result


class Program:
    """Those of `steps` that `outputs` need, in order."""

    def __init__(self, steps: Sequence[Step], outputs: Sequence[Step]) -> None:
        needed = set(outputs)
        for step in reversed(steps):
            if step in needed:
                needed.update(step.operands)
        self.steps = [step for step in steps if step in needed]
        self.outputs = tuple(outputs)
        last_reader = {operand: step for step in self.steps for operand in step.operands}
        self._last_reads = [
            {operand for operand in step.operands if last_reader[operand] is step and operand not in self.outputs}
            for step in self.steps
        ]

    def unsupported(self, domain: type[Domain[Any]]) -> list[UnsupportedOperation]:
        """The operations that `domain` cannot run. Ask before `run`, which does not check."""

        def reason(step: Step) -> str | None:
            if isinstance(step, Unsupported):
                return step.reason
            if not (step.is_exact or domain.ignores_signs):
                return _INEXACT
            return None if hasattr(domain, step.primitive) else domain.missing_primitive

        return [UnsupportedOperation(s.operator, s.origin.module, why) for s in self.steps if (why := reason(s))]

    @contextmanager
    def holding_constants(self) -> Iterator[None]:
        """Read small scales and shifts, such as a folded BatchNorm, once for all runs within. They get no gradients.

        The weights must not change meanwhile.
        """
        affines = [step for step in self.steps if isinstance(step, Affine)]
        try:
            with torch.inference_mode(False), torch.no_grad(), full_precision():
                for step in affines:
                    values = step.read_constants({})
                    if all(value is None or value.numel() <= _HELD_ENTRIES for value in values):
                        step.held[:] = values
            yield
        finally:
            for step in affines:
                step.held.clear()

    def run(self, domain: Domain[Value], on_step: StepCallback | None = None) -> list[Value]:
        """The outputs' values. Each other value is dropped after its last use."""
        values: dict[Step, Value] = {}
        for step, finished in zip(self.steps, self._last_reads, strict=True):
            values[step] = domain.apply(step, *(values[operand] for operand in step.operands))
            if on_step is not None:
                on_step(step, values[step], finished)
            for operand in finished:
                del values[operand]
        return [values[step] for step in self.outputs]

    def run_backward(
        self,
        start: Mapping[Step, Value],
        pull_back: Callable[[Step, Value], Sequence[Value]],
        add: Callable[[Value, Value], Value] = operator.add,
    ) -> dict[Step, Value]:
        """The reverse sweep: what arrives at each source and constant, from coefficients on any steps in `start`.

        `pull_back` turns a step's coefficients into one for each operand. It sees each step once, after `add` has
        joined what all of the step's readers sent.
        """
        pending = dict(start)
        for step in reversed(self.steps):
            if step.operands and step in pending:
                for operand, sent in zip(step.operands, pull_back(step, pending.pop(step)), strict=True):
                    pending[operand] = add(pending[operand], sent) if operand in pending else sent
        return pending
