"""Which part of `delta` belongs to the weights at one point of a run, so that the bounds of all points hold together.

Given the training data and the seeds, weights are determined by where they lie in the run and by the decisions that
held-out data took on the way. Each possible combination gets a share of `delta`, and the shares sum to at most 1. By
a union bound, it then does not matter how the held-out data chose among them.
"""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any

from lightning_bounds.pac_bayes.confidence import FOR_RESUMES, MAX_RESUMES

# A resume takes one of the reserve's parts for its validations, and one for the weights between them.
MOST_RESUMES = MAX_RESUMES // 2 - 1
_LOG_RESERVED_PART = math.log(FOR_RESUMES / MAX_RESUMES)
_FOR_LATEST_LEG = 0.9  # Of the choice which leg to go on from. The earlier ones share the rest.


def _log_share_of_nth(n: int, among: int | None = None) -> float:
    """Of the shares for n = 1, 2, ..., which sum to 1: equal ones if their number is known, else 1 / (n (n + 1))."""
    return -math.log(among or n * (n + 1))


def log_share_of_cuts(steps: int, cuts: int) -> float:
    """The log of 1 / ((j + 1) (j + 2) C(m, j)): the share of one way to place j cuts among m steps of a scheduler.

    >>> round(math.exp(log_share_of_cuts(10, 0)), 9), round(1 / math.exp(log_share_of_cuts(10, 2)))
    (0.5, 540)
    """
    ways = math.lgamma(steps + 1) - math.lgamma(cuts + 1) - math.lgamma(steps - cuts + 1)
    return _log_share_of_nth(cuts + 1) - ways


@dataclass(frozen=True)
class Account:
    """Where some weights lie in a run, and what held-out data decided on the way. A leg is a run's part in one `fit`.

    Args:
        planned: How many validations the Trainer has fixed for this leg, if it has.
        validations: How many this leg has had.
        steps_later: Optimizer steps since the last of them. None for the very weights that it scored.
        resumes: How many resumes and further fits came before this leg.
        log_inherited: The log of the share of the points from which training went on.
        cuts: For each plateau scheduler, its steps and how many of them cut the learning rate, over all legs.
        has_trained_start: Whether the run began with weights that looked trained.
        is_reconstructed: Whether a part of the run is known only from a checkpoint's counters.
        obstacle: If the weights depend on held-out data in a way that cannot be counted, the sentences that say how.

    >>> round(math.exp(Account(planned=50).validated().log_share), 9)
    0.018
    """

    planned: int | None = None
    validations: int = 0
    steps_later: int | None = 0
    resumes: int = 0
    log_inherited: float = 0.0
    cuts: tuple[tuple[int, int], ...] = ()
    has_trained_start: bool = False
    is_reconstructed: bool = False
    obstacle: str | None = None

    def validated(self) -> "Account":
        """The account at the next validation. One more than was planned begins a new leg."""
        account = self.resumed(None) if self.validations == self.planned else self
        return replace(account, validations=account.validations + 1, steps_later=None)

    def later(self, steps: int) -> "Account":
        """The account of other weights than the last validation scored, this many optimizer steps after it."""
        return replace(self, steps_later=steps)

    def resumed(self, planned: int | None, latest: int = 0) -> "Account":
        """The account at the start of a leg that trains on from here. Held-out data may have chosen this point.

        They may have chosen its leg too, among all up to the `latest`, which is given by its number of resumes.
        """
        latest = max(latest, self.resumes)
        of_leg = (1 - _FOR_LATEST_LEG) / latest if self.resumes < latest else _FOR_LATEST_LEG if latest else 1.0
        log_inherited = self.log_inherited + self._log_share_of_point + math.log(of_leg)
        leg = Account(planned, 0, 0, latest + 1, log_inherited, self.cuts)
        if self.is_reconstructed:  # Its cuts are the dearest that were possible, so real ones cannot be added to them.
            leg = replace(leg, log_inherited=leg.log_inherited + self._log_share_of_cuts, cuts=())
        inherited = {name: getattr(self, name) for name in ("has_trained_start", "is_reconstructed", "obstacle")}
        return replace(leg, **inherited)

    @property
    def is_start(self) -> bool:
        """Whether these are the weights that a run began with."""
        return (self.validations, self.steps_later, self.log_inherited, self.obstacle) == (0, 0, 0.0, None)

    @property
    def _log_share_of_point(self) -> float:
        """Among all optimizer steps of the leg."""
        stretches = None if self.planned is None else self.planned + 1
        return _log_share_of_nth(self.validations + 1, stretches) + _log_share_of_nth((self.steps_later or 0) + 1)

    @property
    def _log_share_of_cuts(self) -> float:
        return sum(log_share_of_cuts(*tally) for tally in self.cuts)

    @property
    def log_share(self) -> float:
        """The log of the part of `delta` that belongs to these weights."""
        if self.steps_later is None:
            leg = _LOG_RESERVED_PART if self.resumes else math.log(1 - FOR_RESUMES)
            place = leg + _log_share_of_nth(self.validations, self.planned)
        else:
            place = _LOG_RESERVED_PART + self._log_share_of_point
        return place + self.log_inherited + self._log_share_of_cuts

    def state(self) -> dict[str, Any]:
        """Builtins only."""
        return asdict(self)

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Account":
        return cls(**{**state, "cuts": tuple(map(tuple, state["cuts"]))})
