"""Lets a Trainer load other weights into the user's model and run it, and then puts everything back."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from lightning_bounds.isolation.devices import started_gpus
from lightning_bounds.isolation.journal import Journal
from lightning_bounds.isolation.state import preserved, reachable
from lightning_bounds.isolation.tensors import SavedTensors


class _SavedWeights(SavedTensors):
    """Copies the model's own tensors however large they are, since a checkpoint is sure to overwrite them."""

    def __init__(self, weights: Iterable[Tensor]) -> None:
        super().__init__()
        self._is_unlimited = True
        for weight in weights:
            self.protect(weight)
        self._is_unlimited = False

    def _save(self, data: Tensor) -> None:
        if self._is_unlimited and not data.is_meta:
            self._copies.append((data, data.to("cpu", copy=True)))
        else:
            super()._save(data)


@contextmanager
def lent(model: nn.Module, data: Iterable[Any]) -> Iterator[None]:
    """On exit, restore the model with its weights, gradients, device and attributes, and the random generators.

    A deep copy would not do: hooks and closures in it would still run the original's weights.
    """
    weights = [*model.parameters(), *model.buffers()]
    saved = _SavedWeights(weights)
    journal = Journal(saved, locks_large_arrays=False)
    with ExitStack() as stack:
        stack.enter_context(preserved(reachable(data), devices=[*started_gpus(), *(w.device for w in weights)]))
        for weight in model.parameters():  # A Trainer drops the gradients, and moving the model would move them.
            stack.callback(setattr, weight, "grad", weight.grad)
            weight.grad = None
        stack.callback(saved.restore)
        stack.enter_context(journal.recording())
        for module in model.modules():
            journal.protect(module)
        yield
