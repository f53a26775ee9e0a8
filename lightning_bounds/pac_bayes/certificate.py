"""A network together with limits on its true error."""

import math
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
    """PAC-Bayes bounds on the true error of one network. They say nothing of the trained weights.

    Args:
        error_upper, class_error_upper: The bounds, overall and for each class.
        error_measured, examples: The network's error on the certifying examples, and how many of them count.
        fraction, scale: The network lies `fraction` of the way from the prior to the trained weights, plus noise of
            standard deviation `scale`. Both are 0 for the prior itself.
        log_ratio: ln(posterior density / prior density) at the network.
        delta: The probability that any bound from the same measurement is wrong.
        weights, attributes: The network's parameters and buffers, and its modules' plain attributes, by name.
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
        """The network that the bounds hold for.

        Args:
            model: The model that was monitored. It is not changed.
        Returns: A copy of `model` in eval mode, with the certified weights and attributes.
        """
        return copy_with(model, self.weights, self.attributes)

    def state(self) -> dict[str, Any]:
        """The certificate in a form that a checkpoint can store.

        Returns: A dict of tensors and builtins, with a format version.
        """
        state = {**vars(self), "format_version": FORMAT_VERSION}
        return {name: value for name, value in state.items() if name != "attributes" or value}

    @classmethod
    def from_state(cls, state: Any) -> "Certificate":
        """Rebuild a stored certificate.

        Args:
            state: What `state` returned.
        Returns: The certificate.
        """
        require_format(state, FORMAT_VERSION, "certificate", "load a file that `Certificate.save` wrote")
        return cls(**{name: value for name, value in state.items() if name != "format_version"})

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the certificate to a file that `load` reads.

        Args:
            path: The file to write.
        """
        torch.save(self.state(), path)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Certificate":
        """Read a certificate, without running any code from the file.

        Args:
            path: A file that `save` wrote.
        Returns: The certificate, on the CPU.
        """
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
        if point[1]:
            bounds = counts.overall_upper(ratio, share / 2), counts.class_upper(ratio, share / 2)
        else:  # The prior does not depend on the examples, so the exact binomial tail holds for it.
            bounds = counts.exact_overall_upper(math.log(share / 2)), counts.exact_class_upper(math.log(share / 2))
        measured = int(counts.errors.sum()) / max(1, counts.total)
        return Certificate(*bounds, measured, counts.total, *point, ratio, delta, weights, prior.attributes)

    each = delta / 2 / len(grid)
    point = search(draws, grid, estimate_error, max(1, prior_counts.total), each / 2, start=start)
    own, drawn = {name: t.to(trained[name].dtype) for name, t in prior.weights.items()}, draws.weights(*point)
    return certificate(own, prior_counts, (0.0, 0.0), delta / 2), certificate(drawn, count_errors(drawn), point, each)
