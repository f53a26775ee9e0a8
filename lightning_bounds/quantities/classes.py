"""What the per-class quantities share: the classes' sizes, and which classes are logged under which names."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lightning_bounds.arguments import checked_names
from lightning_bounds.dashboard.keys import distinct_tags, for_loader, loader_of, without_loader
from lightning_bounds.engine.measurement import Measurement
from lightning_bounds.engine.quantity import QuantityState, StoredState
from lightning_bounds.errors import ConfigurationError

MAX_LOGGED_CLASSES = 100
NEWLY_FOLLOWED = 10


def real_class_sizes(by_rank: Iterable[tuple[dict[int, float] | None, Tensor | None]], classes: int) -> Tensor:
    """From each rank's estimate or, where its sample was not stratified, from the examples that it counted."""
    sizes = torch.zeros(classes, dtype=torch.float64)
    for estimated, counted in by_rank:
        if estimated is not None:
            sizes[list(estimated)] += sizes.new_tensor(list(estimated.values()))
        elif counted is not None:
            sizes += counted
    return sizes


@dataclass
class FollowedClasses(QuantityState):
    """Which classes have keys of their own, by held-out loader. `name` is the lists' name in checkpoints."""

    name: str
    by_loader: dict[int, list[int]] = field(default_factory=dict)

    def updated(self, badness: Tensor, loader: int = 0) -> list[int]:
        """All classes or, where that would flood the loggers, those that have been among the worst."""
        if len(badness) <= MAX_LOGGED_CLASSES:
            return list(range(len(badness)))
        worst = badness.nan_to_num(-2.0).argsort(descending=True, stable=True)[:NEWLY_FOLLOWED].tolist()
        followed = [index for index in self.by_loader.get(loader, []) if index < len(badness)]
        self.by_loader[loader] = list(dict.fromkeys([*followed, *worst]))[:MAX_LOGGED_CLASSES]
        return self.by_loader[loader]

    def stored(self) -> StoredState:
        return {for_loader(self.name, loader): list(classes) for loader, classes in self.by_loader.items()}

    def restored(self, stored: StoredState) -> "FollowedClasses":
        own = {loader_of(name): list(classes) for name, classes in stored.items() if without_loader(name) == self.name}
        return FollowedClasses(self.name, own)


class ClassTags:
    """The name under which each class is logged, and the name that is `shown`, which the monitor may have found."""

    def __init__(self, class_names: Iterable[str] | None) -> None:
        self.names = checked_names("class_names", class_names)
        self._tags = None if self.names is None else distinct_tags(self.names)
        self.shown = self._tags

    def adopt(self, declared: Iterable[Sequence[str]], classes: int) -> None:
        """Show the first list that has a name for each class, unless the user gave names. Keys stay as they are."""
        found = next((distinct_tags(names) for names in declared if len(names) == classes), None)
        if self._tags is None and found != self.shown:
            self.shown = found

    def check(self, measurement: Measurement) -> None:
        """Classify the batch that the call was found on, and count its classes."""
        with measurement.evaluating():
            self.require_classes(measurement.call.class_count())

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
        if self.names is None or name not in self.names:
            raise ConfigurationError(f"{name!r} is not among the `class_names`. Give those, or the class's label.")
        return self.names.index(name)

    def name_of(self, index: int) -> str:
        """The name to show in findings."""
        return f"class {index}" if self.shown is None else self.shown[index]

    def __getitem__(self, index: int) -> str:
        return str(index) if self._tags is None else self._tags[index]
