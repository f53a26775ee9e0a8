"""The guarantees on the true error, and each other bound beside what was measured."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from lightning_bounds.dashboard.guarantee import guarantee_of
from lightning_bounds.dashboard.keys import HEADLINES, NEVER_BELOW, is_headline
from lightning_bounds.dashboard.notes import NoteKind
from lightning_bounds.dashboard.records import Record
from lightning_bounds.dashboard.report.charts import Chart, chart
from lightning_bounds.dashboard.report.numbers import Number
from lightning_bounds.dashboard.report.views import View
from lightning_bounds.dashboard.wording import power_of_ten

# Each guarantee's key, and the keys of the bounds that come with it.
_GUARANTEES = {
    "error_bound/upper": ("error_bound/robust_upper",),
    "pac_bayes/error_upper": ("pac_bayes/prior_error_upper",),
}
_BY_CLASS = {"error_bound/upper": "error_bound_upper", "pac_bayes/error_upper": "pac_bayes_error_upper"}
_WITHIN_RADIUS = ("certified/accuracy", "lipschitz_local/log10_upper")
_TITLES = {
    "lipschitz/log10_upper": "Lipschitz constant",
    "lipschitz/log10_upper_on_box": "Lipschitz constant on the data's box",
    "lipschitz_l2/log10_upper": "Lipschitz constant in l2",
    "lipschitz_local/log10_upper": "Local Lipschitz constant",
    "path_norm/log10_l1": "Path-norm",
    "path_metric/log10_upper": "Movement of the weights",
    "output_change/log10_upper": "Movement of the outputs",
    "pruning/log10_output_change_upper": "Effect of pruning",
    "certified/accuracy": "Certified accuracy",
}


@dataclass(frozen=True)
class Bound:
    """A bound, the measurements that it limits, and their course in training. It covers inputs within `box`."""

    number: Number
    measured: list[Number]
    chart: Chart | None
    box: Number | None
    threat: str
    when: str

    @property
    def title(self) -> str:
        return _TITLES.get(self.number.key, self.number.key)

    @property
    def factor(self) -> str:
        """How many times higher than the measurement the bound is, where both are logarithms."""
        ratios = [self.number.value - other.value for other in self.measured if other.is_logarithm]
        return power_of_ten(ratios[0]) if ratios and math.isfinite(ratios[0]) else ""


@dataclass(frozen=True)
class Guarantee:
    """A bound on the true error, with the bounds that come with it, its worst class, and its earlier values.

    The monitor has verified what is `checked`, and the user has to vouch for what is `assumed`.
    """

    bound: Bound
    others: list[Number]
    worst_class: tuple[str, Number] | None
    course: list[Record]
    statement: str
    checked: list[str]
    assumed: list[str]


def _numbers(view: View, keys: Iterable[str]) -> list[Number]:
    return [number for key in keys if (number := view.number(key))]


def _bound(view: View, key: str) -> Bound:
    partners = (other for pair in NEVER_BELOW if key in pair for other in pair)
    measured = [number for number in _numbers(view, partners) if number.kind == "measurement"]
    course, snapshot = chart(view.course(key), [key, *(number.key for number in measured)]), view.source(key)[1]
    box = None if key == "lipschitz/log10_upper" else view.number(key.partition("/")[0] + "/box")
    threat = [note.text for note in snapshot.notes if note.subject == "certified radius" and key in _WITHIN_RADIUS]
    number = Number(key, view.values[key], view.held_out, view.when(snapshot))
    return Bound(number, measured, course, box, " ".join(threat), snapshot.when)


def bounds(view: View) -> list[Bound]:
    """Every bound that is not part of a guarantee. Those with a measurement come first."""
    elsewhere = {*_GUARANTEES, *(key for others in _GUARANTEES.values() for key in others)}
    keys = (key for key, entry in HEADLINES.items() if entry.kind == "bound" and key not in elsewhere)
    return sorted((_bound(view, key) for key in keys if key in view.values), key=lambda bound: not bound.measured)


def _guarantee(view: View, key: str) -> Guarantee:
    own, by_class = View([view.source(key)]), view.by_class(_BY_CLASS[key])
    name = max(by_class, key=by_class.__getitem__, default=None)
    worst = None if name is None else (name, Number(f"{_BY_CLASS[key]}/{name}", by_class[name]))
    statement, checked, assumed = "", [], [note.text for note in own.notes(NoteKind.CONDITION)]
    if stated := guarantee_of({"stage": own.stage, **own.values}):
        statement = stated.statement
        checked, assumed = ([c.text for c in stated.conditions if c.is_checked == side] for side in (True, False))
    others = _numbers(own, _GUARANTEES[key])
    return Guarantee(_bound(view, key), others, worst, view.course(key), statement, checked, assumed)


def guarantees(view: View) -> list[Guarantee]:
    return [_guarantee(view, key) for key in _GUARANTEES if key in view.values]


def headline_numbers(view: View) -> list[Number]:
    """In the order of docs/keys.md, and then those of further held-out loaders."""
    return _numbers(view, dict.fromkeys([*HEADLINES, *filter(is_headline, view.values)]))
