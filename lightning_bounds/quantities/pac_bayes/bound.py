"""The certificate as a quantity: which prior it uses, what it checks first, and what it remembers."""

import weakref
from dataclasses import astuple
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from lightning_bounds.dashboard.wording import listed
from lightning_bounds.engine import trainer_access
from lightning_bounds.engine.failure import Failure, attempt
from lightning_bounds.engine.quantity import Moment, Quantity, Reading
from lightning_bounds.errors import CannotMeasureError
from lightning_bounds.pac_bayes import freshness
from lightning_bounds.pac_bayes.bound import ErrorCounts
from lightning_bounds.pac_bayes.certificate import Certificate, certify
from lightning_bounds.pac_bayes.confidence import MAX_RESUMES, DeltaBudget
from lightning_bounds.pac_bayes.draws import Grid
from lightning_bounds.pac_bayes.margin import sampled_margin_bound
from lightning_bounds.pac_bayes.prior import Prior
from lightning_bounds.pac_bayes.weights import require_same_layout, weights_of
from lightning_bounds.quantities.classes import ClassTags, logged_classes
from lightning_bounds.quantities.pac_bayes.checks import require_function_of_weights
from lightning_bounds.quantities.pac_bayes.examples import CertifyingExamples

_NAME_THE_PRIOR = (
    "A prior that has seen the certifying examples gives a false certificate. Start from a fresh model, or pass "
    '`prior=snapshot_prior(model, trained_on=...)`, or `prior="start"` if you know that these weights saw none of them.'
)
_SHARDED = "Under FSDP2 no rank holds the whole model. Certify on one device or with DDP."
# What belongs to one prior. The account does not: it goes on.
_BOUNDS = ("certificate", "prior_error_upper")
_RESULTS = ("examples", "labels", "few_labels", "reference", *_BOUNDS)


class PacBayesBound(Quantity):
    """The first rank does all the work, and its `memory` holds the prior, the account and the best certificate."""

    title = "PAC-Bayes certificate"
    keys = ("pac_bayes/error_upper", "pac_bayes/prior_error_upper", "pac_bayes/error_measured")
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
        self._failure: Failure | None = None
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
        if self._named is None and attempt(lambda: freshness.sign_of_overwriting(model)) is None:
            found = attempt(lambda: _checksum(model))
            self._as_built = None if isinstance(found, Failure) else found

    def prepare(self, model: nn.Module, memory: dict[str, Any]) -> None:
        self._forget_examples()
        if memory.get("delta", [self._delta])[0] > self._delta:  # The checkpoint's bounds have less confidence.
            for name in _BOUNDS:
                memory.pop(name, None)
        memory["delta"] = [self._delta]
        self._failure = attempt(partial(self._choose_prior, model, memory))

    def _choose_prior(self, model: Any, memory: dict[str, Any]) -> None:
        is_late = model.trainer.global_step > 0
        is_other_model = self._owner is not None and self._owner() is not model and not is_late
        self._owner = weakref.ref(model)
        if "prior" in memory and isinstance(self._named, Prior):
            if _stored_prior(memory).is_like(self._named):
                return
        elif "prior" in memory and not is_other_model:
            return
        for name in ("prior", "unchecked", *_RESULTS):
            memory.pop(name, None)
        if self._named is None:
            if is_late:
                _refuse_start(f"the run is already at step {model.trainer.global_step:,}")
            if _checksum(model) != self._as_built:
                _refuse_start(freshness.sign_of_overwriting(model))
            _refuse_start(freshness.sign_of_training(model))
            memory["unchecked"] = []
        memory["prior"] = [(self._named if isinstance(self._named, Prior) else Prior.of(model)).state()]

    def check(self, moment: Moment) -> tuple[str, ...]:
        if moment.ranks.is_sharded:
            raise CannotMeasureError(_SHARDED)
        if moment.ranks.rank == 0:
            self._verified(moment)
        return self.keys

    def _verified(self, moment: Moment) -> tuple[Prior, CertifyingExamples]:
        """The prior and the examples, if all that can be checked of the bound's assumptions holds."""
        if self._failure is not None:
            raise self._failure.error.with_traceback(None)
        if "prior" not in moment.memory:
            raise CannotMeasureError(_SHARDED)
        moment.call.require_classes()
        prior = _stored_prior(moment.memory)
        require_same_layout(moment.trainer.lightning_module, prior.weights, "its prior")
        examples = self._current_examples(moment, prior)
        self._tags.require_classes(examples.classify_few(moment, prior.weights)[0].shape[1])
        if "unchecked" in moment.memory:
            sign = freshness.sign_of_skill(prior, partial(examples.classify_few, moment))
            self._failure = attempt(partial(_refuse_start, sign))  # Finding it took many passes.
            _refuse_start(sign)
            del moment.memory["unchecked"]
        require_function_of_weights(moment, prior, examples)
        return prior, examples

    def _current_examples(self, moment: Moment, prior: Prior) -> CertifyingExamples:
        loaded = trainer_access.loaded_training_data(moment.trainer) if self._certify_on is None else None
        if self._examples is None or loaded is not self._loaded:
            examples = CertifyingExamples(moment, self._certify_on, self._max_examples, prior)
            if moment.memory.setdefault("examples", [examples.fingerprint]) != [examples.fingerprint]:
                raise CannotMeasureError(
                    "The certifying examples are not those that the run began with, and examples chosen along the way "
                    "are no uniform sample. Pass one fixed data set as `certify_on=`, and seed any random split."
                )
            self._examples, self._loaded = examples, loaded
        self._examples.read_few_again()
        return self._examples

    def measure(self, moment: Moment) -> Reading:
        prior, examples = self._verified(moment)
        memory, trained = moment.memory, weights_of(moment.trainer.lightning_module)
        account = DeltaBudget(*memory.get("account", ())).next()
        memory["account"] = list(astuple(account))
        if account.resumes > MAX_RESUMES:
            raise CannotMeasureError(f"The confidence level covers {MAX_RESUMES:,} resumes, and this is one more.")
        with torch.inference_mode(False), torch.no_grad():
            self._prior_counts = self._prior_counts or examples.count_errors(moment, prior.weights)
            own, drawn = certify(
                prior,
                trained,
                partial(examples.count_errors, moment),
                delta=self._delta * account.share,
                grid=self._grid,
                estimate_error=partial(examples.estimate_error, moment),
                prior_counts=self._prior_counts,
                start=self._start,
            )
            classify = partial(examples.classify_few, moment)
            margin = attempt(lambda: sampled_margin_bound(prior, trained, classify, drawn.examples, self._delta))
        # A poor point may lie on a plateau, which no descent leaves.
        self._start = (drawn.fraction, drawn.scale) if drawn.error_upper < own.error_upper else None
        earlier = map(Certificate.from_state, memory.get("certificate", ()))
        best = min(*earlier, own, drawn, key=lambda certificate: certificate.error_upper)
        memory["certificate"] = [best.state()]
        memory["prior_error_upper"] = [min([*memory.get("prior_error_upper", ()), own.error_upper])]
        reading = self._reading(best, drawn, memory)
        if isinstance(margin, float):
            reading.values["pac_bayes/margin_bound"] = margin
        self._annotate(reading, prior, examples, trained)
        return reading

    def _reading(self, best: Certificate, drawn: Certificate, memory: dict[str, Any]) -> Reading:
        values = best.error_upper, memory["prior_error_upper"][0], best.error_measured
        reading = Reading(dict(zip(self.keys, values, strict=True)))
        for index in logged_classes(best.class_error_upper, memory, "followed_classes"):
            reading.values[f"pac_bayes_error_upper/{self._tags[index]}"] = float(best.class_error_upper[index])
        reading.values["pac_bayes_draw_upper/error"] = drawn.error_upper
        for name in ("fraction", "scale", "log_ratio", "error_measured", "examples", "delta"):
            reading.values[f"pac_bayes_draw/{name}"] = float(getattr(drawn, name))
        return reading

    def _annotate(self, reading: Reading, prior: Prior, examples: CertifyingExamples, now: dict[str, Tensor]) -> None:
        origin = "the initialisation" if self._named is None else "the one that was named"
        reading.notes.append(
            f"With confidence {1 - self._delta:.6g} over the whole run, the certificate holds for the network that "
            f"`certified_network` returns, not for the trained one. It assumes independent examples, and that neither "
            f"the prior ({origin}) nor the preprocessing depends on them."
        )
        if examples.population > self._max_examples:
            reading.notes.append(f"Errors are counted on {self._max_examples:,} of {examples.population:,} examples.")
        counts = self._prior_counts
        if counts is not None and (ignored := examples.size - counts.total - int(counts.dropped.sum())):
            reading.notes.append(f"The step ignores {ignored:,} examples, and the bounds say nothing of their kind.")
        if examples.repeats:
            reading.notes.append(
                f"Examples that equal another, or one that the prior saw, count only as errors ({examples.repeats:,})."
            )
        undrawn = {name: own for name, own in prior.weights.items() if name not in prior.drawn}
        if kept := [name for name, own in undrawn.items() if not torch.equal(own.to(now[name]), now[name])]:
            names = listed(kept, 3)
            reading.notes.append(
                f"What gets no noise keeps the prior's values in the certified network, at a cost in accuracy: {names}"
            )


def _stored_prior(memory: dict[str, Any]) -> Prior:
    return Prior.from_state(memory["prior"][0])


def _checksum(model: nn.Module) -> float:
    weights = (weight for weight in model.parameters() if not nn.parameter.is_lazy(weight))
    return sum(float(weight.detach().cpu().abs().sum(dtype=torch.float64)) for weight in weights)


def _refuse_start(sign: str | None) -> None:
    if sign is not None:
        raise CannotMeasureError(f"The model does not look freshly initialised: {sign}. {_NAME_THE_PRIOR}")
