"""The PAC-Bayes margin bound on the trained weights. It is a diagnostic, since its condition is only sampled."""

import math
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from lightning_bounds.pac_bayes.draws import Draws
from lightning_bounds.pac_bayes.prior import Prior
from lightning_bounds.pac_bayes.weights import Weights

_PILOT_SCALE = 1e-3
_NOISE_DRAWS = 5


def margin_bound(margin_error: float, kl: float, examples: int, delta: float) -> float:
    """margin error at gamma + 4 sqrt((KL + ln(6 n / delta)) / (n - 1)), a diagnostic.

    It limits the error of the posterior's mean if the posterior's noise moves the logits of all inputs by less than
    gamma / 4, with probability 1/2.

    >>> round(margin_bound(0.1, 100.0, 50_000, 0.05), 4)
    0.2923
    """
    return margin_error + 4 * math.sqrt((kl + math.log(6 * examples / delta)) / (examples - 1))


@dataclass(frozen=True)
class MarginTerms:
    """What enters `margin_bound`, for a posterior with independent weights."""

    margin_error: float
    kl: float


def sampled_margin_terms(
    prior: Prior,
    trained: Mapping[str, Tensor],
    classify: Callable[[Weights], tuple[Tensor, Tensor]],
) -> MarginTerms | None:
    """The margin error and the KL, with the noise and the margins measured on the few examples behind `classify`.

    The noise is sized so that gamma is near the median positive margin. Gamma is then four times the median, over a
    few draws, of the largest change of a logit. There is no value if no example is classified rightly.
    """
    generator = np.random.default_rng(0)
    draws = Draws(prior, trained, generator)
    logits, labels = classify(draws.weights(1.0, 0.0))
    margins = logits.gather(1, labels[:, None])[:, 0] - logits.scatter(1, labels[:, None], -math.inf).amax(1)

    def change(scale: float) -> float:
        largest = float((classify(draws.weights(1.0, scale))[0] - logits).abs().max())
        draws.redraw(generator)
        return largest

    if not bool((margins > 0).any()) or (pilot := change(_PILOT_SCALE)) == 0:
        return None
    scale = _PILOT_SCALE * float(margins[margins > 0].median()) / (4 * pilot)
    gamma = 4 * statistics.median(change(scale) for _ in range(_NOISE_DRAWS))
    return MarginTerms(float((margins <= gamma).double().mean()), draws.kl(1.0, scale))
