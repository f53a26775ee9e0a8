"""Whether a network starts ordered, critical or chaotic, in words.

The verdict is read off the numbers that the monitor logs, so it cannot contradict them. The theory explains it.
"""

import math
from dataclasses import dataclass

from lightning_bounds.gaussian.prediction import Phase, SignalPhase

# A critical network's squared gradient changes by at most this factor per layer. Since a finite network scatters, a
# shallow one may still change it 1.5-fold in all; and since the factors add up, a deep one at most tenfold.
_PER_LAYER, _LEAST_IN_ALL, _MOST_IN_ALL = 1.05, 1.5, 10
# Critical layers may be this far off per layer while the variance is still on its way to their fixed point.
_PER_LAYER_IN_TRANSIENT = 4 / 3
# Powers of ten that pooling and norms can account for, by rescaling a gradient once.
_RESCALING = 3


@dataclass(frozen=True)
class Growth:
    """What the `signal/` keys say: log10 of the factors between the first layer and one that is `steps` deeper."""

    log10_gradient: float
    log10_variance: float
    steps: int

    @property
    def chi(self) -> float:
        return float(10 ** min(self.log10_gradient / self.steps, 300)) if self.steps else math.nan

    def phase(self, per_layer: float = _PER_LAYER) -> Phase | None:
        """None for a single layer, or where the gradient is 0 or cannot be taken."""
        if not self.steps or not math.isfinite(self.log10_gradient):
            return None
        band = min(max(self.steps * math.log10(per_layer), math.log10(_LEAST_IN_ALL)), math.log10(_MOST_IN_ALL))
        if abs(self.log10_gradient) <= band:
            return "critical"
        return "ordered" if self.log10_gradient < 0 else "chaotic"


@dataclass(frozen=True)
class Theory:
    """What is expected of a plain stack at infinite width: over its own layers, and in the limit of many more."""

    predicted: Growth
    limit: SignalPhase
    is_padded: bool


def verdict(measured: Growth, theory: Theory | None) -> tuple[str, str]:
    """A diagnostic: sentences on what was measured, and advice. The first are empty if there is nothing to judge."""
    has_critical_layers = theory is not None and theory.limit.name == "critical" and not theory.is_padded
    per_layer = _PER_LAYER_IN_TRANSIENT if has_critical_layers else _PER_LAYER
    if (phase := measured.phase(per_layer)) is None:
        return "", ""
    text = (
        f"The network starts {phase}: from the last layer back to the first, a gradient's squared norm "
        f"{_change(measured.log10_gradient)}, a factor of {measured.chi:.3g} per layer."
    )
    if math.isfinite(measured.log10_variance):
        text += f" Forwards, the variance {_change(measured.log10_variance)}."
    if theory is not None:
        text += f" At infinite width, the predicted factor averages {theory.predicted.chi:.3g}."
        if not theory.is_padded and abs(theory.predicted.chi - theory.limit.chi) > 0.1 * theory.limit.chi:
            text += f" Many more such layers would take it to {theory.limit.chi:.3g}."
        text += " The theory holds at initialisation only."
    if phase == "critical":
        return text, ""
    return text, _general_advice(measured) if theory is None else _advice(phase, theory, per_layer)


def _change(log10_factor: float) -> str:
    size = f"{10 ** abs(log10_factor):.3g}" if abs(log10_factor) < 2.99 else f"10^{abs(log10_factor):.1f}"
    return f"{'shrinks' if log10_factor < 0 else 'grows'} {size}-fold"


def _general_advice(measured: Growth) -> str:
    where = "`figures.signal_by_layer` shows where it changes."
    if abs(measured.log10_gradient) < _RESCALING:
        return f"{where} Pooling and norms rescale a gradient once, which does no harm."
    return (
        f"{where} A deep stack of BatchNorm needs skip connections, and residual branches need "
        "`init.edge_of_chaos_(..., scale_branches=True)`."
    )


def _advice(phase: Phase, theory: Theory, per_layer: float) -> str:
    if theory.limit.name == phase:
        return "Initialise it with `init.edge_of_chaos_`."
    if theory.predicted.phase(per_layer) != phase:
        return "The cause is the finite width or rank: an infinitely wide network would do otherwise. Widen the layers."
    if theory.is_padded and phase == "ordered":
        return 'Zero padding loses signal at the borders. Use `padding_mode="circular"`, or a larger `weight_variance`.'
    return "The hidden layers' variances are not the cause. Check the scale of the inputs and of the last layer."
