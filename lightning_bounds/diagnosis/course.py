"""What the diagnosis remembers of earlier measurements. It is small enough for checkpoints."""

from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

_CURVE_POINTS = 200


class Point(NamedTuple):
    """The overall errors at one measurement."""

    epochs: int
    train: float
    held_out: float


class Mixup(NamedTuple):
    """The strongest evidence so far that training examples with `label` belong to the class `rival`.

    Either may be `UNKNOWN`, for any class. `hits` of `trials` training examples were taken for another class, and
    `held_out_hits` of `held_out_trials`. `witnesses` are the identities of a few of the former.
    """

    label: int
    rival: int
    p_value: float
    hits: int
    trials: int
    held_out_hits: int
    held_out_trials: int
    witnesses: list[int]


@dataclass
class Course:
    """The course of a run.

    Attributes:
        measurements: How many there have been.
        curve: The overall errors during training, thinned out in a long run.
        mixups: Label noise that has been found. It is kept, since memorising the wrong labels hides it again.
        early_gaps: The classes that had a large gap as soon as they were learnt, with the number of epochs by then.
            `UNKNOWN` stands for all classes together.
        last_of_training: The number of the measurement at which training first ended, if it has.
    """

    measurements: int = 0
    curve: list[Point] = field(default_factory=list)
    mixups: list[Mixup] = field(default_factory=list)
    early_gaps: dict[int, int] = field(default_factory=dict)
    last_of_training: int | None = None

    def extend_curve(self, point: Point) -> None:
        if len(self.curve) >= _CURVE_POINTS:
            older = _CURVE_POINTS // 2
            self.curve[:older] = self.curve[:older:2]
        self.curve.append(point)

    def stored(self) -> dict[str, Any]:
        """Builtins only."""
        return {**asdict(self), "curve": list(map(list, self.curve)), "mixups": list(map(list, self.mixups))}

    @classmethod
    def restored(cls, stored: dict[str, Any]) -> "Course":
        curve, mixups = [Point(*point) for point in stored["curve"]], [Mixup(*mixup) for mixup in stored["mixups"]]
        return cls(stored["measurements"], curve, mixups, dict(stored["early_gaps"]), stored.get("last_of_training"))
