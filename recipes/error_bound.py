"""How often is a bound on the true error false, when the validation data choose and steer the weights?"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

from common.options import Count, Run, main
from lightning_bounds.guarantee.account import Account
from lightning_bounds.guarantee.bounds import error_bounds
from lightning_bounds.guarantee.schedulers import CutCounter
from lightning_bounds.pac_bayes.bound import ErrorCounts, binomial_upper

EPOCHS, CLASSES, EXAMPLES, TRUE_ERROR, DELTA = 50, 10, 1000, 0.1, 0.05
LEGS = 10


@dataclass(frozen=True)
class Checkpoint:
    """A simulated network: which validation examples it gets wrong. Its true error is `TRUE_ERROR` in every class."""

    is_wrong: np.ndarray[Any, Any]
    account: Account

    @property
    def errors(self) -> int:
        return int(self.is_wrong.sum())


def trained(is_wrong: np.ndarray[Any, Any], share: float, generator: np.random.Generator) -> np.ndarray[Any, Any]:
    """An epoch draws the errors anew on this share of all inputs, which leaves the true error as it is."""
    return np.where(generator.random(EXAMPLES) < share, generator.random(EXAMPLES) < TRUE_ERROR, is_wrong)


def selection(generator: np.random.Generator) -> Iterator[Checkpoint]:
    """Independent checkpoints, which make the most of picking the best."""
    account = Account(EPOCHS)
    for _ in range(EPOCHS):
        account = account.validated()
        yield Checkpoint(generator.random(EXAMPLES) < TRUE_ERROR, account)


def feedback(generator: np.random.Generator) -> Iterator[Checkpoint]:
    """Each cut of a real ReduceLROnPlateau undoes the last epoch, so training climbs on the validation data."""
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0)
    scheduler = ReduceLROnPlateau(optimizer, factor=0.9, patience=0)
    counter, account = CutCounter(scheduler, (0, 0)), Account(EPOCHS)
    kept = generator.random(EXAMPLES) < TRUE_ERROR
    for _ in range(EPOCHS):
        account = replace(account, cuts=(counter.tally,)).validated()
        yield (checkpoint := Checkpoint(trained(kept, 0.2, generator), account))
        cuts = counter.tally[1]
        scheduler.step(checkpoint.errors)
        counter.update()
        kept = checkpoint.is_wrong if counter.tally[1] == cuts else kept


def resumes(generator: np.random.Generator) -> Iterator[Checkpoint]:
    """Each leg trains on from the best checkpoint of the one before."""
    is_wrong, account = generator.random(EXAMPLES) < TRUE_ERROR, Account(EPOCHS // LEGS)
    for _ in range(LEGS):
        leg = []
        for _ in range(EPOCHS // LEGS):
            account = account.validated()
            leg.append(Checkpoint(trained(is_wrong, 0.2, generator), account))
        yield from leg
        best = min(leg, key=lambda checkpoint: checkpoint.errors)
        is_wrong, account = best.is_wrong, best.account.resumed(EPOCHS // LEGS)


def false_bounds(scenario: Callable[[np.random.Generator], Iterator[Checkpoint]], seed: list[int]) -> dict[str, bool]:
    """For one run, whether each way to bound its error is false. The two controls bound only the best checkpoint."""
    generator = np.random.default_rng(seed)
    labels, checkpoints = torch.from_numpy(generator.integers(CLASSES, size=EXAMPLES)), list(scenario(generator))

    def is_false(checkpoint: Checkpoint) -> bool:
        counts = ErrorCounts.of(torch.from_numpy(checkpoint.is_wrong), labels, CLASSES)
        bounds = error_bounds(counts, math.log(DELTA) + checkpoint.account.log_share, has_radius=False, robust=None)
        return min(bounds.overall, float(bounds.by_class.min())) < TRUE_ERROR

    fewest = min(checkpoint.errors for checkpoint in checkpoints)
    return {
        "one look": bool(binomial_upper(fewest, EXAMPLES, math.log(DELTA)) < TRUE_ERROR),
        "counting only epochs": bool(binomial_upper(fewest, EXAMPLES, math.log(DELTA / EPOCHS)) < TRUE_ERROR),
        "the monitor": any(map(is_false, checkpoints)),
    }


def example_bounds() -> list[dict[str, Any]]:
    """The overall bound for 410 errors in 5,000 examples, at the end of several kinds of run."""
    last = Account(EPOCHS, EPOCHS, None)
    log_shares = {
        "test": 0.0,
        "50 epochs": last.log_share,
        "50 epochs, no limit set": replace(last, planned=None).log_share,
        "50 epochs, 3 cuts": replace(last, cuts=((EPOCHS - 1, 3),)).log_share,
        "50 epochs, 1 resume": last.resumed(EPOCHS).validated().log_share,
        "50 epochs, 3 resumes": last.resumed(EPOCHS).resumed(EPOCHS).resumed(EPOCHS).validated().log_share,
    }
    counts = ErrorCounts(*(torch.full((CLASSES,), count // CLASSES) for count in (410, 5000, 0)))
    found = {
        name: error_bounds(counts, math.log(DELTA) + log, has_radius=False, robust=None)
        for name, log in log_shares.items()
    }
    return [{"run": name, "bound": own.overall, "of a class": float(own.by_class[0])} for name, own in found.items()]


def error_bound(run: Run, runs: Count = 1000) -> None:
    """How much to simulate.

    Args:
        runs: The number of simulated runs of each kind.
    """
    rows: list[dict[str, Any]] = []
    for number, scenario in enumerate((selection, feedback, resumes)):
        found = [false_bounds(scenario, [run.seed, number, each]) for each in run.track(range(runs), scenario.__name__)]
        rows.append({"runs with": scenario.__name__, **{way: sum(f[way] for f in found) / runs for way in found[0]}})
    run.report("example", example_bounds())
    run.report("false_bounds", rows)


if __name__ == "__main__":
    main(error_bound)
