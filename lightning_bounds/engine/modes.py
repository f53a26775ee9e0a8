"""Whether validation runs another network than the one in eval mode, which is the one that monitors measure."""

from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from lightning_bounds.discovery.call import ModelCall
from lightning_bounds.graph.capture import Network
from lightning_bounds.graph.outline import outline


@dataclass
class StepConditions:
    """How the steps of a held-out pass have run the model so far."""

    in_training_mode: set[nn.Module] = field(default_factory=set)
    has_live_dropout: bool = False  # In the step's own code, where no module's mode shows it.
    is_autocast: bool = False


def module_that_differs(call: ModelCall, in_training_mode: Collection[nn.Module]) -> str | None:
    """The first module that computes something else with those modules in training mode, if any does."""

    def as_in_validation(*args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            for module in in_training_mode:
                stack.callback(setattr, module, "training", module.training)
                module.training = True
            return call.network.function(*args, **kwargs)

    if not in_training_mode:
        return None
    measured, real = (net.trace(call.example) for net in (call.network, Network(call.network.root, as_in_validation)))
    if (expected := outline(measured)) == (found := outline(real)):
        return None
    differing = (node for node, a, b in zip(real.nodes, found, expected, strict=False) if a != b and node.module)
    return next(differing, real.outputs[0]).module
