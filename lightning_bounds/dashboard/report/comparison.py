"""The page that compares several runs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

from lightning_bounds.dashboard.notes import NoteKind
from lightning_bounds.dashboard.report.bounds import guarantees
from lightning_bounds.dashboard.report.classes import Table, column_of, tables_of
from lightning_bounds.dashboard.report.data import MonitorResults, RunResults, Snapshot
from lightning_bounds.dashboard.report.differences import LEVEL, PAIRED_T, Difference, HeldOut, differences
from lightning_bounds.dashboard.report.findings import SKIPPED, cards
from lightning_bounds.dashboard.report.numbers import Number
from lightning_bounds.dashboard.report.overview import overview
from lightning_bounds.dashboard.report.page import filled
from lightning_bounds.dashboard.report.views import View, views_of
from lightning_bounds.dashboard.wording import listed

_NOTHING_MEASURED = View([(MonitorResults("", "", [], []), Snapshot("fit", 0, 0))])


@dataclass(frozen=True)
class _Entrant:
    """One network in the comparison: a run or, where its monitors have several prefixes, one of those."""

    name: str
    run: RunResults
    view: View


@dataclass(frozen=True)
class _Verdict:
    """A difference, with the entrant that has the lower error or loss first."""

    difference: Difference
    entrants: tuple[_Entrant, ...]
    numbers: tuple[Number, ...]

    @property
    def settings(self) -> str:
        """How the two runs' hyperparameters differ."""
        first, second = (entrant.run.hyperparameters for entrant in self.entrants)
        names = [name for name in first | second if first.get(name) != second.get(name)]
        changes = [f"{name} {first.get(name, 'unset')} against {second.get(name, 'unset')}" for name in names]
        return listed(changes, 3) or "Their recorded hyperparameters are the same."


def _entrants(runs: Sequence[RunResults]) -> list[_Entrant]:
    """Like is compared with like: the newest test if all have one, else validation, of the same stage if possible."""
    candidates: dict[tuple[int, str], list[View]] = {}
    for place, run in enumerate(runs):
        for view in views_of(run) or [_NOTHING_MEASURED]:
            candidates.setdefault((place, view.prefix), []).append(view)
    stages = [{view.stage for view in views if view.values} for views in candidates.values()]
    shared = next((stage for stage in ("test", "validate", "fit") if all(stage in own for own in stages)), None)
    return [
        _Entrant(
            f"{runs[place].name} {prefix}".strip(),
            runs[place],
            min(views, key=lambda view: (not view.values, view.stage != shared, view.stage == "test")),
        )
        for (place, prefix), views in candidates.items()
    ]


def _held_out(view: View) -> HeldOut:
    outcomes = view.outcomes
    errors, examples = view.by_class("class_error_validation"), view.by_class("class_examples_validation")
    are_independent = "class_gap/outliers" in view.values  # Pixels and tokens are not.
    wrong = {name: errors.get(name, math.nan) * n for name, n in examples.items() if n >= 1}
    counts = {name: (round(k), round(examples[name])) for name, k in wrong.items() if math.isfinite(k)}
    labels = range(1 + max(outcomes.labels, default=-1) if outcomes else 0)
    return HeldOut(outcomes, counts if are_independent else {}, [view.class_name(label) for label in labels])


def _verdict(difference: Difference, entrants: Sequence[_Entrant]) -> _Verdict:
    key = "loss_gap/validation" if difference.test == PAIRED_T else "class_error_validation/"
    means, places = zip(*sorted(zip(difference.means, difference.runs, strict=True)), strict=True)
    return _Verdict(difference, tuple(entrants[place] for place in places), tuple(Number(key, mean) for mean in means))


def _class_table(entrants: Sequence[_Entrant], found: Sequence[Difference]) -> list[Table]:
    group, counted = "class_error_validation", "class_examples_validation"
    columns = [column_of(entrant.view, group, entrant.name, counted) for entrant in entrants]
    return tables_of("Class", columns, {d.subject: ["Differs"] for d in found if d.is_beyond_noise and d.subject})


def render_comparison(runs: Sequence[RunResults]) -> str:
    """A comparison of runs with distinct names, as one HTML document that refers to no other file."""
    entrants = _entrants(runs)
    found = differences([_held_out(entrant.view) for entrant in entrants])
    names = dict.fromkeys(name for run in runs for name in run.hyperparameters)
    settings = {name: [entrant.run.hyperparameters.get(name) for entrant in entrants] for name in names}
    untested = set(combinations(range(len(entrants)), 2)) - {difference.runs for difference in found}
    by_class = sorted((d for d in found if d.subject is not None and d.is_beyond_noise), key=lambda d: d.p_value)
    return filled(
        "comparison.html",
        entrants=entrants,
        overall=[_verdict(difference, entrants) for difference in found if difference.subject is None],
        by_class=[_verdict(difference, entrants) for difference in by_class],
        untested=[f"{entrants[i].name} and {entrants[j].name}" for i, j in sorted(untested)],
        class_comparisons=sum(difference.subject is not None for difference in found),
        tests=list(dict.fromkeys(difference.test for difference in found)),
        level=LEVEL,
        overview=overview([entrant.view for entrant in entrants]),
        differing={name: values for name, values in settings.items() if len(set(values)) > 1},
        shared={name: values[0] for name, values in settings.items() if len(set(values)) == 1},
        tables=_class_table(entrants, found),
        cards=[[card for card in cards(entrant.view) if card.needs_attention] for entrant in entrants],
        guarantees=[guarantees(entrant.view) for entrant in entrants],
        skipped=[[(note, []) for note in entrant.view.notes(*SKIPPED, NoteKind.OMISSION)] for entrant in entrants],
    )
