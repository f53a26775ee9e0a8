"""Keeps a result for each shape of example, since a bound holds only for the shape that it was derived for."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from lightning_bounds.errors import CannotMeasureError
from lightning_bounds.graph.capture import Network
from lightning_bounds.graph.staleness import call_signature
from lightning_bounds.paths.captured import CapturedPaths

T = TypeVar("T")
MAX_SHAPES = 100


class PerShape(Generic[T]):
    """`derive(paths)` for each kind of batch, up to the logits. `first` is a capture that is already there.

    Batches are of one kind if their examples agree in shape and type, and their non-tensor arguments are equal.
    """

    def __init__(self, network: Network, first: CapturedPaths, derive: Callable[[CapturedPaths], T]) -> None:
        self._network, self._derive = network, derive
        self._signatures = [call_signature(first.graph.batch)]
        self.results = [derive(first)]

    def __getitem__(self, inputs: Any) -> T:
        signature = call_signature(self._network.arguments(inputs))
        if signature not in self._signatures:
            if len(self._signatures) == MAX_SHAPES:
                raise CannotMeasureError(
                    f"The batches differ in their examples' shape or their non-tensor arguments in over {MAX_SHAPES} "
                    "ways, and each needs a bound of its own. Pad the examples to a few sizes, and pass what varies "
                    "as a tensor."
                )
            paths = CapturedPaths(self._network, self._network.capture(inputs), to_logits=True)
            self.results.append(self._derive(paths))
            self._signatures.append(signature)
        return self.results[self._signatures.index(signature)]
