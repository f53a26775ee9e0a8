"""A network together with limits on its true error."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lightning_bounds.errors import require_format
from lightning_bounds.pac_bayes import draws as drawing
from lightning_bounds.pac_bayes.bound import ErrorCounts
from lightning_bounds.pac_bayes.prior import FORMAT_VERSION, Prior
from lightning_bounds.pac_bayes.search import search
from lightning_bounds.pac_bayes.weights import Model, Weights, copy_with


@dataclass(frozen=True, eq=False)
class Certificate:
    """Bounds on the true error of the network with `weights`, overall and for each class.

    They say nothing of the trained weights. The network lies `fraction` of the way from the prior to those, plus noise
    of standard deviation `scale`; both are 0 for the prior itself. `error_measured` is its error on the `examples`
    that count. `delta` is the chance that any bound of the measurement that made it is wrong.
    """

    error_upper: float
    class_error_upper: Tensor
    error_measured: float
    examples: int
    fraction: float
    scale: float
    log_ratio: float
    delta: float
    weights: Weights = field(repr=False)
    attributes: dict[str, Any] = field(default_factory=dict, repr=False)

    def network(self, model: Model) -> Model:
        """The certified network: a copy of `model`, in eval mode, with these weights and plain attributes."""
        return copy_with(model, self.weights, self.attributes)

    def state(self) -> dict[str, Any]:
        """Tensors and builtins only."""
        state = {**vars(self), "format_version": FORMAT_VERSION}
        return {name: value for name, value in state.items() if name != "attributes" or value}

    @classmethod
    def from_state(cls, state: Any) -> "Certificate":
        require_format(state, FORMAT_VERSION, "certificate", "load a file that `Certificate.save` wrote")
        return cls(**{name: value for name, value in state.items() if name != "format_version"})

    def save(self, path: str | os.PathLike[str]) -> None:
        torch.save(self.state(), path)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Certificate":
        return cls.from_state(torch.load(path, map_location="cpu", weights_only=True))


def certify(
    prior: Prior,
    trained: Mapping[str, Tensor],
    count_errors: Callable[[Weights], ErrorCounts],
    *,
    delta: float,
    grid: drawing.Grid,
    estimate_error: Callable[[Weights], float],
    prior_counts: ErrorCounts,
    start: tuple[float, float] | None = None,
) -> tuple[Certificate, Certificate]:
    """The certificates of the prior itself and of a drawn network. All their bounds hold with probability 1 - delta.

    The prior gets half of `delta`, and the grid's points share the other half. Each network's part is halved again,
    between its overall bound and its classes'. `count_errors` runs on independent examples that the prior does not
    depend on. `estimate_error` only guides the choice of a point, so it may use any examples.
    """
    draws = drawing.Draws(prior, trained, drawing.fresh_generator())

    def certificate(weights: Weights, counts: ErrorCounts, point: tuple[float, float], share: float) -> Certificate:
        ratio = draws.log_ratio(*point) if point[1] else 0.0
        bounds = counts.overall_upper(ratio, share / 2), counts.class_upper(ratio, share / 2)
        measured = int(counts.errors.sum()) / max(1, counts.total)
        return Certificate(*bounds, measured, counts.total, *point, ratio, delta, weights, prior.attributes)

    each = delta / 2 / len(grid)
    point = search(draws, grid, estimate_error, max(1, prior_counts.total), each / 2, start=start)
    own, drawn = {name: t.to(trained[name].dtype) for name, t in prior.weights.items()}, draws.weights(*point)
    return certificate(own, prior_counts, (0.0, 0.0), delta / 2), certificate(drawn, count_errors(drawn), point, each)
