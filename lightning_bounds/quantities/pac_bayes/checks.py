"""Checks that the model's predictions are a function of its weights and one example, and stay the same function."""

import zlib
from typing import Any

import numpy as np
from torch import Tensor

from lightning_bounds.engine.measurement import Measurement
from lightning_bounds.errors import CannotMeasureError
from lightning_bounds.pac_bayes.draws import Draws
from lightning_bounds.pac_bayes.prior import Prior
from lightning_bounds.pac_bayes.weights import attributes_of
from lightning_bounds.quantities.independence import differ
from lightning_bounds.quantities.pac_bayes.examples import CertifyingExamples
from lightning_bounds.quantities.pac_bayes.state import CertificateState


def _plain(value: Any) -> Any:
    return value.cpu().double() if isinstance(value, Tensor) else value


def require_function_of_weights(
    measurement: Measurement, prior: Prior, examples: CertifyingExamples, state: CertificateState
) -> None:
    """One fixed network near the prior must score a few examples as it did at first, and each by itself.

    Otherwise training has changed something that is not drawn, such as a fitted threshold. The network has some
    noise, since a layer that starts at zero would hide all that comes before it.
    """
    weights = Draws(prior, prior.weights, np.random.default_rng(0)).weights(0.0, 0.01)
    if state.reference is None:
        examples.require_independent_scores(measurement, weights)
        state.reference = examples.scores_of_few(measurement, weights)
    scores = examples.scores_of_few(measurement, weights, with_own_attributes=True)
    if differ(state.reference, scores, up_to_scale=True):
        now = attributes_of(measurement.trainer.lightning_module)
        changed = [
            name.lstrip(".")
            for name, old in prior.attributes.items()
            if name in now and not np.array_equal(_plain(old), _plain(now[name]))
        ]
        raise CannotMeasureError(
            "With the prior's parameters and buffers the model no longer gives the scores that it gave at first, so "
            f"something else has changed ({', '.join(changed[:6]) or 'the data, the preprocessing, or the step'}). "
            "What is learnt outside the parameters cannot be certified, and earlier certificates hold only for what "
            "it was then. Make it a parameter or a buffer."
        )
    state.few_labels = checksum_of_unchanged(examples.classify_few(measurement, weights)[1], state.few_labels)


def checksum_of_unchanged(labels: Tensor, earlier: int | None) -> int:
    """The labels' checksum, which must equal any `earlier` one: changed labels might be the model's own guesses."""
    checksum = zlib.crc32(labels.numpy().tobytes())
    if earlier not in (None, checksum):
        raise CannotMeasureError(
            "The certifying examples' labels, or which of them the loss ignores, have changed since the run began. "
            "Pass one fixed data set with the true labels as `certify_on=`."
        )
    return checksum
