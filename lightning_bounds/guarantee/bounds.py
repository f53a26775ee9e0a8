"""The bounds of one look at held-out examples: overall, per class, and under attack."""

import math
from dataclasses import dataclass

from torch import Tensor

from lightning_bounds.pac_bayes.bound import ErrorCounts


@dataclass(frozen=True)
class ErrorBounds:
    """Upper bounds on the true error. `robust` is None if no examples were certified against an attack."""

    overall: float
    by_class: Tensor
    robust: float | None


def error_bounds(counts: ErrorCounts, log_delta: float, *, has_radius: bool, robust: ErrorCounts | None) -> ErrorBounds:
    """Exact binomial bounds that all hold together, except with probability exp(`log_delta`).

    The overall bound gets half of that, and the classes share the rest. With `has_radius`, the bound under attack
    takes half of the classes' part. `robust` counts each example that is not certified as an error.
    """
    half = log_delta - math.log(2)
    rest = half - math.log(2) * has_radius
    under_attack = robust.exact_overall_upper(rest) if has_radius and robust is not None else None
    return ErrorBounds(counts.exact_overall_upper(half), counts.exact_class_upper(rest), under_attack)
