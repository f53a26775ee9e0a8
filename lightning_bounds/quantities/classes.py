"""What the per-class quantities share: pooling counts over ranks, and which classes are logged under which names."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_bounds.dashboard.keys import distinct_tags
from lightning_bounds.engine.quantity import Moment
from lightning_bounds.errors import CannotMeasureError, ConfigurationError
from lightning_bounds.graph.inputs import cloned

MAX_LOGGED_CLASSES = 100
NEWLY_FOLLOWED = 10


def pooled(by_rank: Sequence[Tensor | None], are_distinct: bool, split: str) -> Tensor:
    counts = [found for found in by_rank if found is not None]
    if not counts:
        raise CannotMeasureError(f"The {split} loader gave no examples.")
    # Without a distributed sampler every rank may hold the same data, which must not narrow the intervals.
    are_replicas = not are_distinct and all(torch.equal(counts[0], other) for other in counts)
    return counts[0] if are_replicas else torch.stack(counts).sum(0)


def real_class_sizes(by_rank: Iterable[tuple[dict[int, float] | None, Tensor | None]], classes: int) -> Tensor:
    """From each rank's estimate or, where its sample was not stratified, from the examples that it counted."""
    sizes = torch.zeros(classes, dtype=torch.float64)
    for estimated, counted in by_rank:
        if estimated is not None:
            sizes[list(estimated)] += sizes.new_tensor(list(estimated.values()))
        elif counted is not None:
            sizes += counted
    return sizes


def require_classifier(moment: Moment) -> None:
    if not moment.validates:
        raise CannotMeasureError("There is no validation data. Give the Trainer a `validation_step` and its loader.")
    moment.call.require_task()


def logged_classes(badness: Tensor, memory: dict[str, Any], name: str) -> list[int]:
    """All classes or, where that would flood the loggers, those that have been among the worst."""
    if len(badness) <= MAX_LOGGED_CLASSES:
        return list(range(len(badness)))
    worst = badness.nan_to_num(-2.0).argsort(descending=True, stable=True)[:NEWLY_FOLLOWED].tolist()
    followed = [index for index in memory.get(name, []) if index < len(badness)]
    memory[name] = list(dict.fromkeys([*followed, *worst]))[:MAX_LOGGED_CLASSES]
    return list(memory[name])


class ClassTags:
    """The name under which each class is logged."""

    def __init__(self, class_names: Sequence[str] | None) -> None:
        if isinstance(class_names, str | dict | set):
            raise ConfigurationError(f"`class_names` must list one name per class, in order; got {class_names!r}.")
        self._names = list(class_names if class_names is not None else [])
        self._tags = None if class_names is None else distinct_tags(list(class_names))

    def check(self, moment: Moment) -> None:
        """Classify the batch that the call was found on, and count its classes."""
        require_classifier(moment)
        with moment.evaluating():
            self.require_classes(moment.call.classify(cloned(moment.call.first_batch))[0].shape[1])

    def require_classes(self, classes: int) -> None:
        if self._tags is not None and len(self._tags) != classes:
            raise ConfigurationError(
                f"`class_names` has {len(self._tags)} names, but the model scores {classes} classes. Give one name "
                "per class (two for a single logit), or none."
            )

    def index_of(self, name: str | int) -> int:
        """The label of a class that is given by its label or its name."""
        if isinstance(name, int):
            return name
        if name not in self._names:
            raise ConfigurationError(f"{name!r} is not among the `class_names`. Give those, or the class's label.")
        return self._names.index(name)

    def __getitem__(self, index: int) -> str:
        return str(index) if self._tags is None else self._tags[index]
