"""How a run's `delta` is spent, so that all its certificates hold together."""

from dataclasses import dataclass

MAX_RESUMES = 10_000
FOR_RESUMES = 0.1


@dataclass(frozen=True)
class DeltaBudget:
    """Divides the failure probability `delta` over the measurements of a run, by a union bound.

    The run up to its first resume gets 90%, and its t-th measurement 1 / (t (t + 1)) of that. A checkpoint cannot know
    what was spent after it was saved, or by other runs that started from it. So each resume starts a new count, on one
    of `MAX_RESUMES` equal parts of the other 10%.

    >>> DeltaBudget().next().share, round(DeltaBudget().resumed().next().share, 9)
    (0.45, 5e-06)
    """

    resumes: int = 0
    measurements: int = 0

    def next(self) -> "DeltaBudget":
        return DeltaBudget(self.resumes, self.measurements + 1)

    def resumed(self) -> "DeltaBudget":
        return DeltaBudget(self.resumes + 1)

    @property
    def share(self) -> float:
        """The part of `delta` that belongs to the last measurement."""
        part = FOR_RESUMES / MAX_RESUMES if self.resumes else 1 - FOR_RESUMES
        return part / (self.measurements * (self.measurements + 1))
