"""How a run's `delta` is spent, so that all its certificates hold together."""

from dataclasses import dataclass

MAX_RESUMES = 10_000
_FOR_RESUMES = 0.1


@dataclass(frozen=True)
class Account:
    """A run is a first leg and any number of resumed ones. A leg's t-th measurement gets 1 / (t (t + 1)) of its part.

    A checkpoint cannot know what was spent after it was saved, or by other runs that started from it. So a resumed
    leg never goes on with the checkpoint's count: it takes one of `MAX_RESUMES` equal parts that are set aside.

    >>> Account().next().share, round(Account().resumed().next().share, 9)
    (0.45, 5e-06)
    """

    resumes: int = 0
    measurements: int = 0

    def next(self) -> "Account":
        return Account(self.resumes, self.measurements + 1)

    def resumed(self) -> "Account":
        return Account(self.resumes + 1)

    @property
    def share(self) -> float:
        """The part of `delta` that belongs to the last measurement."""
        part = _FOR_RESUMES / MAX_RESUMES if self.resumes else 1 - _FOR_RESUMES
        return part / (self.measurements * (self.measurements + 1))
