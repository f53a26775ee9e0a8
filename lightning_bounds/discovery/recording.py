"""Records modules' arguments and outputs during the user's step, so that the model need not run again."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from lightning_bounds.errors import CannotMeasureError
from lightning_bounds.graph.closeness import agree
from lightning_bounds.graph.inputs import LARGE_BYTES, Arguments, cloned, cloned_unless_in, placed_tensors, settings_in
from lightning_bounds.isolation.patches import replaced, temporary
from lightning_bounds.isolation.precision import autocast_devices

# Gives the conditions under which the model may run without leaving a trace.
Evaluating = Callable[[], AbstractContextManager[Any]]


class CallMismatchError(CannotMeasureError):
    """The step called its modules with other arguments than the `ModelCall` would."""


@contextmanager
def hooked(
    root: nn.Module,
    modules: Iterable[nn.Module],
    before: Callable[[nn.Module, Arguments], None],
    after: Callable[[nn.Module, Any], None],
) -> Iterator[None]:
    """Call `before` and `after` around each of `modules`, but stay invisible to `torch.compile`."""

    def enter(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not torch.compiler.is_compiling():
            before(module, Arguments(args, kwargs))

    def leave(module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        if not torch.compiler.is_compiling():
            after(module, output)

    root_forward = root.forward

    def forward(*args: Any, **kwargs: Any) -> Any:
        enter(root, args, kwargs)
        output = None
        try:
            output = root_forward(*args, **kwargs)
            return output
        finally:
            leave(root, args, output)

    with ExitStack() as stack:
        for module in modules:
            if module is root:
                # A hook would miss `self.forward(x)`, and would fire when DDP routes a whole step through `forward`.
                stack.enter_context(replaced(root, "forward", forward))
            elif not isinstance(module, torch.jit.ScriptModule):
                stack.enter_context(temporary(module.register_forward_pre_hook(enter, with_kwargs=True, prepend=True)))
                stack.enter_context(temporary(module.register_forward_hook(leave, always_call=True)))
        yield


@dataclass
class RecordedCall:
    module: nn.Module
    arguments: Arguments
    in_training_mode: list[nn.Module]
    is_autocast: bool
    output: Any = None

    def has_arguments(self, arguments: Arguments) -> bool:
        mine, theirs = (dict(placed_tensors(side)) for side in (self.arguments, arguments))
        is_alike = mine.keys() == theirs.keys() and settings_in(self.arguments) == settings_in(arguments)
        return is_alike and all(agree(mine[place], theirs[place], 0.0) for place in mine)


class Recording:
    """The outermost calls of the hooked modules, with copies of their tensors.

    `batch` is a copy of the step's batch that nothing edits. Its large tensors serve for arguments that equal them.
    """

    def __init__(self, batch: Any = None) -> None:
        self.batch = batch
        self.calls: list[RecordedCall] = []
        self.depth = 0

    def before(self, module: nn.Module, arguments: Arguments) -> None:
        self.depth += 1
        if self.depth == 1:
            in_training_mode = [part for part in module.modules() if part.training]
            arguments = cloned_unless_in(self.batch, arguments, LARGE_BYTES)
            self.calls.append(RecordedCall(module, arguments, in_training_mode, bool(autocast_devices())))

    def after(self, module: nn.Module, output: Any) -> None:
        self.depth -= 1
        if self.depth == 0:
            self.calls[-1].output = cloned(output)

    @property
    def is_usable(self) -> bool:
        """Whether the outputs are those of the model in eval mode."""
        return not any(call.in_training_mode for call in self.calls)

    def output_of(self, module: nn.Module, arguments: Arguments) -> Any:
        """What the module returned for exactly these arguments. Raises `CallMismatchError` if it never got them."""
        for call in self.calls:
            if call.module is module and call.has_arguments(arguments):
                return call.output
        raise CallMismatchError(f"The step gave its {type(module).__name__} other inputs than those inferred.")
