"""The few numbers that sum up a view, by which checkpoints and runs are set side by side."""

from collections.abc import Sequence
from dataclasses import dataclass

from lightning_bounds.dashboard.report.numbers import Number
from lightning_bounds.dashboard.report.views import View

_TITLES = {
    "loss_gap/validation": "Held-out loss",
    "loss_gap/train": "Training loss",
    "loss_gap/overall": "Gap in loss",
    "class_error/worst": "Worst class's error",
    "class_gap/overall": "Gap to training",
    "error_bound/upper": "True error",
    "error_bound/robust_upper": "True error under attack",
    "pac_bayes/error_upper": "True error, PAC-Bayes network",
    "certified/accuracy": "Certified accuracy",
    "robust/validation_risk": "Error under attack",
    "lipschitz/log10_upper": "Lipschitz constant",
    "lipschitz_l2/log10_upper": "Lipschitz constant in l2",
}


@dataclass(frozen=True)
class Quantity:
    """One quantity's number in each view, or None where it was not measured."""

    title: str
    kind: str
    numbers: list[Number | None]


def held_out_error(view: View) -> Number | None:
    """The classes' errors, pooled. Only examples with one class each have their results kept, and can be pooled."""
    errors, counts = view.by_class("class_error_validation"), view.by_class("class_examples_validation")
    if not (view.outcomes and view.outcomes.labels) or not (total := sum(counts.values())):
        return None
    return Number("class_error_validation/", sum(errors.get(name, 0) * n for name, n in counts.items()) / total)


def overview(views: Sequence[View]) -> list[Quantity]:
    """The quantities that any of the views has."""
    found = {"Held-out error": [held_out_error(view) for view in views]}
    found |= {title: [view.number(key) for view in views] for key, title in _TITLES.items()}
    return [Quantity(title, next(filter(None, row)).kind, row) for title, row in found.items() if any(row)]
