"""Counts the decisions that `ReduceLROnPlateau` takes, as it runs or from its saved state."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from lightning_bounds.guarantee.account import log_share_of_cuts

_PLATEAU_STATE = {"last_epoch", "patience", "cooldown", "num_bad_epochs"}


def plateau_schedulers(holders: Iterable[Any]) -> list[ReduceLROnPlateau]:
    """Those among `holders`, in their attributes, or two levels further down, as in a list of warm-up wrappers."""
    found: dict[int, ReduceLROnPlateau] = {}
    level = list(holders)
    for _ in range(4):
        found |= {id(item): item for item in level if isinstance(item, ReduceLROnPlateau)}
        level = [part for item in level for part in _parts(item)]
    return list(found.values())


def _parts(item: Any) -> Iterable[Any]:
    if isinstance(item, list | tuple | dict):
        return () if len(item) > 16 else item.values() if isinstance(item, dict) else item
    is_holder = isinstance(item, nn.Module) or hasattr(type(item), "state_dict")
    return getattr(item, "__dict__", {}).values() if is_holder else ()


def decides_like_torch(scheduler: ReduceLROnPlateau) -> bool:
    """Whether a step can only cut the rate or leave it. A subclass might set it by the metric's value."""
    subclasses = type(scheduler).__mro__[: type(scheduler).__mro__.index(ReduceLROnPlateau)]
    return not any(name in vars(subclass) for subclass in subclasses for name in ("step", "_reduce_lr"))


@dataclass(frozen=True)
class _Snapshot:
    steps: int
    best: float
    is_out_of_patience: bool  # The next step cuts the rate, unless it brings a new best.
    rates: list[float]

    @classmethod
    def of(cls, scheduler: ReduceLROnPlateau) -> "_Snapshot":
        is_out = scheduler.num_bad_epochs >= scheduler.patience and not scheduler.in_cooldown
        rates = [float(group["lr"]) for group in scheduler.optimizer.param_groups]
        return cls(scheduler.last_epoch, scheduler.best, is_out, rates)


class CutCounter:
    """Follows one scheduler without touching it. `tally` is its steps and cuts, which go on from the given ones."""

    def __init__(self, scheduler: ReduceLROnPlateau, tally: tuple[int, int]) -> None:
        self.scheduler, self._seen, self.tally = scheduler, _Snapshot.of(scheduler), tally

    def update(self) -> bool:
        """Count the scheduler's step, if it has taken one. False if it took several, whose cuts are not known."""
        if self.scheduler.last_epoch == self._seen.steps:
            return True
        before, now = self._seen, _Snapshot.of(self.scheduler)
        is_cut = before.is_out_of_patience and now.best == before.best and now.rates != before.rates
        self._seen, self.tally = now, (self.tally[0] + 1, self.tally[1] + is_cut)
        return now.steps == before.steps + 1


def saved_tallies(state: Any) -> list[tuple[int, int]] | None:
    """For each plateau scheduler in a saved state: its steps, and the possible number of cuts with the least share.

    The state does not say how many cuts there were. None if a scheduler follows a metric in some other way.

    >>> saved_tallies([{"last_epoch": 50, "patience": 10, "cooldown": 0, "num_bad_epochs": 3}, {"gamma": 0.1}])
    [(50, 4)]
    """
    if isinstance(state, ReduceLROnPlateau):
        state = vars(state)
    if isinstance(state, Mapping) and state.keys() >= _PLATEAU_STATE:
        steps, patience, cooldown = (state[name] for name in ("last_epoch", "patience", "cooldown"))
        possible = range(int((steps + cooldown) // (patience + 1 + cooldown)) + 1)
        return [(steps, min(possible, key=lambda cuts: log_share_of_cuts(steps, cuts)))]
    if isinstance(state, Mapping) and state.keys() & {"best", "patience"}:
        return None
    parts = state.values() if isinstance(state, Mapping) else state if isinstance(state, list | tuple) else ()
    found = list(map(saved_tallies, parts))
    return None if None in found else [tally for tallies in found for tally in tallies or ()]
