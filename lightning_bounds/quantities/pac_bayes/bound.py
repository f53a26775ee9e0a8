"""The certificate as a quantity: which prior it uses, what it checks first, and what it remembers."""

import math
import os
import weakref
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from lightning_bounds.dashboard.notes import Note, NoteKind
from lightning_bounds.dashboard.wording import listed
from lightning_bounds.engine import trainer_access
from lightning_bounds.engine.failures import attempt, result_of
from lightning_bounds.engine.measurement import Measurement
from lightning_bounds.engine.quantity import Quantity, Reading
from lightning_bounds.errors import CannotMeasureError, ConfigurationError
from lightning_bounds.pac_bayes import freshness
from lightning_bounds.pac_bayes.bound import ErrorCounts
from lightning_bounds.pac_bayes.certificate import certify
from lightning_bounds.pac_bayes.confidence import MAX_RESUMES, DeltaBudget
from lightning_bounds.pac_bayes.draws import Grid
from lightning_bounds.pac_bayes.prior import Prior
from lightning_bounds.pac_bayes.weights import Weights, require_same_layout, weights_of
from lightning_bounds.quantities.classes import ClassTags
from lightning_bounds.quantities.pac_bayes.checks import checksum_of_unchanged, require_function_of_weights
from lightning_bounds.quantities.pac_bayes.examples import CertifyingExamples
from lightning_bounds.quantities.pac_bayes.margin import margin_reading
from lightning_bounds.quantities.pac_bayes.state import CertificateState

_NAME_THE_PRIOR = (
    "A prior that has seen the certifying examples gives a false certificate. Start from a fresh model, or pass "
    '`prior=snapshot_prior(model, trained_on=...)`, or `prior="start"` if you know that these weights saw none of them.'
)


class PacBayesBound(Quantity):
    """The first rank does all the work."""

    title = "PAC-Bayes certificate"
    keys = ("pac_bayes/error_upper", "pac_bayes/prior_error_upper", "pac_bayes/error_measured")
    state: CertificateState
    in_training_only = True

    def __init__(
        self,
        prior: Prior | Literal["start"] | None,
        certify_on: Any,
        max_examples: int,
        delta: float,
        grid: Grid,
        tags: ClassTags,
    ) -> None:
        self._named = prior
        self._certify_on = certify_on
        self._max_examples = max_examples
        self._delta = delta
        self._grid = grid
        self._tags = tags
        self._owner: weakref.ref[nn.Module] | None = None
        self._as_built: float | None = None
        self._refusal: Exception | None = None
        self.state = CertificateState()
        self._forget_examples()

    def _forget_examples(self) -> None:
        self._examples: CertifyingExamples | None = None
        self._loaded: object = None
        self._prior_counts: ErrorCounts | None = None
        self._start: tuple[float, float] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_owner": None, "_examples": None, "_loaded": None}

    def note_as_built(self, model: nn.Module) -> None:
        """The Tuner and weight averaging overwrite a fresh model with its own weights before training starts."""
        if self._named is None and freshness.sign_of_overwriting(model) is None:
            self._as_built = _checksum(model)

    def prepare(self, model: nn.Module) -> None:
        self._forget_examples()
        if (self.state.delta or 0.0) > self._delta:  # The checkpoint's bounds have less confidence.
            self.state.certificate = self.state.prior_error_upper = None
        self.state.delta = self._delta
        self._refusal = attempt(self._choose_prior, model)

    def _choose_prior(self, model: Any) -> None:
        state, is_late = self.state, model.trainer.global_step > 0
        is_other_model = self._owner is not None and self._owner() is not model and not is_late
        self._owner = weakref.ref(model)
        if state.prior and (state.prior.is_like(self._named) if isinstance(self._named, Prior) else not is_other_model):
            return
        state = self.state = CertificateState(state.account, state.delta, state.followed)
        if self._named is None:
            if is_late:
                _refuse_start(f"the run is already at step {model.trainer.global_step:,}")
            if _checksum(model) != self._as_built:
                _refuse_start(freshness.sign_of_overwriting(model))
            _refuse_start(freshness.sign_of_training(model))
            state.is_unchecked = True
        state.prior = self._named if isinstance(self._named, Prior) else Prior.of(model)

    def note_outside_training(self) -> Note:
        text = "A certificate is made during `fit`, and `validate` and `test` add nothing to it."
        if self.state.certificate is None:
            return Note(NoteKind.SKIPPED, self.title, f"Skipped the {self.title}. {text} There is none yet.")
        bound = math.ceil(1000 * self.state.certificate.error_upper) / 1000
        advice = f"Its bound of {bound:.1%} is for the network that `certified_network` returns, so evaluate that one."
        return Note(NoteKind.SCOPE, "evaluation", f"{text} {advice}")

    def all_class_values(self) -> dict[str, float]:
        bounds = [] if self.state.certificate is None else self.state.certificate.class_error_upper.tolist()
        return {f"pac_bayes_error_upper/{self._tags[index]}": bound for index, bound in enumerate(bounds)}

    def check(self, measurement: Measurement) -> tuple[str, ...]:
        self._verified(measurement)
        return self.keys

    def _verified(self, measurement: Measurement) -> tuple[Prior, CertifyingExamples]:
        """The prior and the examples, if all that can be checked of the bound's assumptions holds."""
        result_of(self._refusal)
        prior = self.state.prior
        assert prior is not None
        measurement.call.require_classes()
        require_same_layout(measurement.trainer.lightning_module, prior.weights, "its prior")
        examples = self._current_examples(measurement, prior)
        self._tags.require_classes(examples.classify_few(measurement, prior.weights)[0].shape[1])
        if self.state.is_unchecked:
            sign = freshness.sign_of_skill(prior, partial(examples.classify_few, measurement))
            self._refusal = attempt(_refuse_start, sign)  # Finding it took many passes.
            result_of(self._refusal)
            self.state.is_unchecked = False
        require_function_of_weights(measurement, prior, examples, self.state)
        return prior, examples

    def _current_examples(self, measurement: Measurement, prior: Prior) -> CertifyingExamples:
        loaded = trainer_access.loaded_training_data(measurement.trainer) if self._certify_on is None else None
        if self._examples is None or loaded is not self._loaded:
            examples = CertifyingExamples(measurement, self._certify_on, self._max_examples, prior)
            if self.state.examples not in (None, examples.fingerprint):
                raise CannotMeasureError(
                    "The certifying examples are not those that the run began with, and examples chosen along the way "
                    "are no uniform sample. Pass one fixed data set as `certify_on=`, and seed any random split."
                )
            self.state.examples, self._examples, self._loaded = examples.fingerprint, examples, loaded
        self._examples.read_few_again()
        return self._examples

    def measure(self, measurement: Measurement) -> Reading:
        prior, examples = self._verified(measurement)
        state, trained = self.state, weights_of(measurement.trainer.lightning_module)
        account = state.account = (state.account or DeltaBudget()).next()

        def count_errors(weights: Weights) -> ErrorCounts:
            counts, labels = examples.count_errors(measurement, weights)
            state.labels = checksum_of_unchanged(labels, state.labels)
            return counts

        if account.resumes > MAX_RESUMES:
            raise CannotMeasureError(f"The confidence level covers {MAX_RESUMES:,} resumes, and this is one more.")
        with torch.inference_mode(False), torch.no_grad():
            self._prior_counts = self._prior_counts or count_errors(prior.weights)
            own, drawn = certify(
                prior,
                trained,
                count_errors,
                delta=self._delta * account.share,
                grid=self._grid,
                estimate_error=partial(examples.estimate_error, measurement),
                prior_counts=self._prior_counts,
                start=self._start,
            )
            classify = partial(examples.classify_few, measurement)
            reading = margin_reading(measurement, prior, trained, classify, drawn.examples, self._delta)
        # A poor point may lie on a plateau, which no descent leaves.
        self._start = (drawn.fraction, drawn.scale) if drawn.error_upper < own.error_upper else None
        best = min(filter(None, (state.certificate, own, drawn)), key=lambda certificate: certificate.error_upper)
        prior_upper = min(state.prior_error_upper or math.inf, own.error_upper)
        state.certificate, state.prior_error_upper = best, prior_upper
        reading.values |= zip(self.keys, (best.error_upper, prior_upper, best.error_measured), strict=True)
        for index in state.followed.updated(best.class_error_upper):
            reading.values[f"pac_bayes_error_upper/{self._tags[index]}"] = float(best.class_error_upper[index])
        reading.values["pac_bayes_draw_upper/error"] = drawn.error_upper
        for name in ("fraction", "scale", "log_ratio", "error_measured", "examples", "delta"):
            reading.values[f"pac_bayes_draw/{name}"] = float(getattr(drawn, name))
        self._annotate(reading, prior, examples, trained)
        return reading

    def _annotate(self, reading: Reading, prior: Prior, examples: CertifyingExamples, now: dict[str, Tensor]) -> None:
        condition = partial(reading.note, kind=NoteKind.CONDITION)
        origin = "the initialisation" if self._named is None else "the one that was named"
        condition(
            "certificate",
            f"With confidence {1 - self._delta:.6g} over the whole run, the certificate holds for the network that "
            f"`certified_network` returns, not for the trained one. It assumes independent examples, and that neither "
            f"the prior ({origin}) nor the preprocessing depends on them.",
        )
        if examples.population > self._max_examples:
            condition("sample", f"Errors are counted on {self._max_examples:,} of {examples.population:,} examples.")
        counts = self._prior_counts
        if counts is not None and (ignored := examples.size - counts.total - int(counts.dropped.sum())):
            condition("ignored", f"The step ignores {ignored:,} examples, and the bounds say nothing of their kind.")
        if examples.repeats:
            text = f"Examples that equal another or one that the prior saw count only as errors ({examples.repeats:,})."
            condition("repeats", text)
        undrawn = {name: own for name, own in prior.weights.items() if name not in prior.drawn}
        if kept := [name for name, own in undrawn.items() if not torch.equal(own.to(now[name]), now[name])]:
            text = "What gets no noise keeps the prior's values in the certified network, at a cost in accuracy"
            condition("undrawn", f"{text}: {listed(kept, 3)}")


def checked_prior(prior: Any) -> Prior | Literal["start"] | None:
    if prior is None or isinstance(prior, Prior) or (isinstance(prior, str) and prior == "start"):
        return prior  # type: ignore[return-value]
    if isinstance(prior, str | os.PathLike):
        return Prior.load(prior)
    raise ConfigurationError(
        f'`prior` must come from `snapshot_prior(model)`, or be the path of a saved one, or "start"; got '
        f"{type(prior).__name__}. Weights alone do not say which examples they saw."
    )


def _checksum(model: nn.Module) -> float:
    weights = (weight for weight in model.parameters() if not nn.parameter.is_lazy(weight))
    return sum(float(weight.detach().cpu().abs().sum(dtype=torch.float64)) for weight in weights)


def _refuse_start(sign: str | None) -> None:
    if sign is not None:
        raise CannotMeasureError(f"The model does not look freshly initialised: {sign}. {_NAME_THE_PRIOR}")
