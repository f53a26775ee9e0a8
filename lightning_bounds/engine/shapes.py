"""The shapes of example that a run's data have. A bound holds for one shape, so each gets its own capture."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from lightning.pytorch import Trainer

from lightning_bounds.discovery.call import ModelCall
from lightning_bounds.engine.splits import Splits
from lightning_bounds.engine.steps import evaluating
from lightning_bounds.errors import CannotMeasureError
from lightning_bounds.graph.inputs import Arguments, map_leaves
from lightning_bounds.paths.captured import CapturedPaths
from lightning_bounds.sampling.points import MAX_SHAPES, ProbePoints, add_shape, shape_of

T = TypeVar("T")


class Shapes:
    """For one measurement: the observed step's shape, then the probe's, then those that validation has shown."""

    def __init__(
        self, call: ModelCall, points: ProbePoints, first: CapturedPaths, capture: Callable[[Arguments], CapturedPaths]
    ) -> None:
        self._call, self._capture = call, capture
        self._examples: dict[str, Arguments] = {}
        for inputs in (call.example, *points.by_shape.values()):
            add_shape(self._examples, inputs, copy=False)  # They are copies already.
        self._captured = {next(iter(self._examples)): first}
        self._results: dict[tuple[Any, ...], Any] = {}
        self._points_shape = next(iter(points.by_shape))
        self._batch_shapes = {shape_of(call.first_batch)}

    def update(self, trainer: Trainer, splits: Splits) -> bool:
        """Take in the held-out batches that have passed, and say whether any of them has a new shape."""
        known, device = len(self._examples), trainer.strategy.root_device
        for shape, batch in splits.held_out_shapes.items() if self._call.inputs is not None else ():
            if shape not in self._batch_shapes:
                self._batch_shapes.add(shape)
                # A batch that the call cannot take gives no shape, and `description` then claims none for it.
                with evaluating(trainer), suppress(CannotMeasureError):
                    add_shape(self._examples, self._call.inputs_of(map_leaves(lambda part: part.to(device), batch)))
        return len(self._examples) > known

    def _paths(self, shape: str) -> CapturedPaths:
        if shape not in self._captured:
            self._captured[shape] = self._capture(self._examples[shape])
        return self._captured[shape]

    @property
    def of_points(self) -> CapturedPaths:
        """The capture for the examples that slopes and changes are measured on."""
        return self._paths(self._points_shape)

    @property
    def are_too_many(self) -> bool:
        return len(self._examples) > MAX_SHAPES

    def all(self) -> list[CapturedPaths]:
        if self.are_too_many:
            raise CannotMeasureError(
                f"A bound holds for one shape of example, and the data have more than {MAX_SHAPES}. Pad or crop the "
                "batches to fewer shapes, or call `log10_lipschitz_bound` on the shape that matters."
            )
        return list(map(self._paths, self._examples))

    def each(self, function: Callable[..., T], *args: Any) -> list[T]:
        """`function(capture, *args)` for every shape. It is not called again for the shapes that it has had."""
        for paths in self.all():
            if (function, paths, args) not in self._results:
                self._results[function, paths, args] = function(paths, *args)
        return [self._results[function, paths, args] for paths in self.all()]

    @property
    def description(self) -> str:
        masks = " A padding mask must hold only 0 and 1." * any(paths.graph.masks for paths in self._captured.values())
        return f"The bounds hold for examples of shape {' or '.join(self._examples)}, and for no others.{masks}"
