"""Follows the runs of one monitor, and knows the account of all weights that it has seen."""

import weakref
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor, nn

from lightning_bounds.engine import trainer_access
from lightning_bounds.engine.failures import attempt
from lightning_bounds.engine.quantity import QuantityState, StoredState
from lightning_bounds.errors import require_format
from lightning_bounds.guarantee.account import Account
from lightning_bounds.guarantee.schedulers import CutCounter, decides_like_torch, plateau_schedulers
from lightning_bounds.guarantee.weights import Checksums
from lightning_bounds.pac_bayes import freshness
from lightning_bounds.quantities.classes import FollowedClasses
from lightning_bounds.quantities.error_bound.examples import NO_EXAMPLES, TrainingTrace, merged
from lightning_bounds.quantities.error_bound.progress import (
    OTHER_SCHEDULER,
    USE_A_TEST_SET,
    may_validate_after,
    planned_validations,
    reconstructed_account,
)
from lightning_bounds.reporting.loggers import is_a

FORMAT_VERSION = 1
_NAME = "error_bound"
_UNKNOWN = Account(
    obstacle="The run that made these weights is not known, so neither is how often the validation data chose among "
    f"them. Pass a full checkpoint as `ckpt_path=`, or use the monitor that followed the run. {USE_A_TEST_SET}"
)
_ROLLED_BACK = (
    "Training went back to earlier weights, which the validation data may have chosen, and that cannot be counted "
    f"within a run. Stop, and resume from the checkpoint with `ckpt_path=`. {USE_A_TEST_SET}"
)
# They change the weights when training ends, by a rule that reads no held-out data.
_FINISHING = ("StochasticWeightAveraging", "WeightAveraging", "PathMagnitudePruning", "ModelPruning")


def _changed(name: str) -> str:
    return (
        f"`{name}` changed during a pass over held-out data, so the model may depend on them. Leave parameters and "
        "buffers alone there, and keep records such as a best score in plain attributes."
    )


class Ledger(QuantityState):
    """The callback passes Lightning's hooks on to it. Of several ranks, the first one's accounts are used.

    `trained` and `validated` are the fingerprints of the examples that training saw, and that may have chosen weights.
    """

    def __init__(self) -> None:
        self.followed = FollowedClasses("error_bound_classes")
        self.trained: Tensor = NO_EXAMPLES
        self.validated: Tensor = NO_EXAMPLES
        self.trace = TrainingTrace()
        self.validation_loaders: list[Any] = []
        self.among = 1  # How many checkpoints share this call's delta.
        self._known: dict[int, Account] = {}  # By the weights' checksum.
        self._resumes: int | None = None  # The most of any leg so far, or None before the first.
        self._model: weakref.ref[nn.Module] | None = None  # That of the latest call.
        self._trained_model: weakref.ref[nn.Module] | None = None
        self._loaded: Account | None = None  # That of the checkpoint which this call has loaded.
        self._leg: Account | None = None  # While training runs: the account at its last validation.
        self._final: Account | None = None  # That at the end of this call's training.
        # A scheduler takes its last step after the last validation, so the account of those weights lacks it.
        self._final_cuts: tuple[tuple[int, int], ...] = ()
        self._loaded_cuts: tuple[tuple[int, int], ...] = ()
        self._step = self._step_of_validation = 0
        self._counters: list[CutCounter] = []
        self._at_fit_start = 0
        self._around_pass: list[Checksums] = []  # From just before the held-out pass, and from its start.
        self.is_in_pass = self._awaits_training = False
        self.is_just_resumed = False  # Until the first training batch, a validation may be the rest of one.
        self._obstacle: str | None = None  # Found outside training.
        self._account_of_pass = _UNKNOWN

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_model": None, "_trained_model": None, "_counters": [], "validation_loaders": []}

    @property
    def is_training(self) -> bool:
        return self._leg is not None

    def attach(self, model: nn.Module) -> None:
        self._model = weakref.ref(model)

    # Checkpoints

    def stored(self) -> StoredState:
        model = self._model() if self._model else None
        account = None if model is None else attempt(self._account_to_save, model)
        own = {
            "format_version": FORMAT_VERSION,
            "account": account.state() if isinstance(account, Account) else None,
            "resumes": self._resumes,
            "known": {checksum: known.state() for checksum, known in self._known.items()},
            "validated": self.validated,
            "trace": dict(vars(self.trace)),
            "final_cuts": () if self.is_training else self._final_cuts,
        }
        return {_NAME: [own], **self.followed.stored()}

    def _account_to_save(self, model: nn.Module) -> Account:
        if self._leg is None:
            return self._known.get(Checksums.of(model).whole, _UNKNOWN)
        self._check_for_rollback(model)
        steps = self._steps_since_validation()
        return self._now(None if self._leg.validations and not steps else steps)

    def restored(self, stored: StoredState) -> "Ledger":
        """This ledger, which has learnt what the stored one knew. What was spent since then stays spent."""
        for own in stored.get(_NAME, ()):
            require_format(own, FORMAT_VERSION, "state of ErrorBoundMonitor", "resume without this monitor")
            self._known = {key: Account.from_state(known) for key, known in own["known"].items()} | self._known
            self._resumes = max((count for count in (self._resumes, own["resumes"]) if count is not None), default=None)
            self.validated = merged([self.validated, own["validated"].cpu()])
            self.trace = TrainingTrace(**{name: prints.cpu() for name, prints in own.get("trace", {}).items()})
        self.followed = self.followed.restored(stored)
        return self

    def load(self, checkpoint: Mapping[str, Any]) -> None:
        """The next call begins with this checkpoint's weights. A monitor with any prefix may have written to it."""
        states = (state for state in checkpoint.get("callbacks", {}).values() if isinstance(state, Mapping))
        memories = (state["memory"] for state in states if isinstance(state.get("memory"), Mapping))
        if (memory := next((memory for memory in memories if _NAME in memory), None)) is None:
            self._loaded, self._loaded_cuts = reconstructed_account(checkpoint), ()
            return
        self.restored(memory)
        account = memory[_NAME][0]["account"]
        self._loaded = None if account is None else Account.from_state(account)
        self._loaded_cuts = tuple(map(tuple, memory[_NAME][0].get("final_cuts", ())))

    def end_call(self) -> None:
        self._loaded = self._leg = self._final = self._obstacle = None
        self._counters, self._around_pass, self.among = [], [], 1
        self.is_in_pass = self._awaits_training = self.is_just_resumed = False

    # Training

    def start_fit(self, model: nn.Module) -> None:
        self._around_pass = [Checksums.of(model)]
        self._at_fit_start = self._around_pass[0].whole

    def start_training(self, trainer: Trainer) -> None:
        model, planned = trainer.lightning_module, planned_validations(trainer)
        origin = self._origin(trainer)
        if origin.is_start:
            self.trained, self.trace = NO_EXAMPLES, TrainingTrace()
            self._known.setdefault(self._at_fit_start, origin)
        leg = replace(origin, planned=planned) if origin.is_start else origin.resumed(planned, self._resumes or 0)
        self._resumes = max(leg.resumes, 0 if self._resumes is None else self._resumes + 1)
        self._leg, self._trained_model = replace(leg, resumes=self._resumes), weakref.ref(model)
        self._step = self._step_of_validation = trainer.global_step
        self._around_pass, self._awaits_training = [], False
        self.is_just_resumed = trainer.global_step > 0
        self._obstruct(self._obstacle)
        self._follow_schedulers(trainer, is_late=False)

    def _origin(self, trainer: Trainer) -> Account:
        """The account of the weights that training begins with."""
        model = trainer.lightning_module
        # The Tuner loads a checkpoint from before the first step.
        if self._loaded is not None and trainer.global_step:
            return replace(self._loaded, cuts=self._loaded_cuts or self._loaded.cuts)
        if (known := self._known.get(self._at_fit_start)) is not None:
            return known
        looks_trained = bool(freshness.sign_of_overwriting(model) or freshness.sign_of_training(model))
        was_trained_here = self._trained_model is not None and self._trained_model() is model
        if trainer.global_step or (was_trained_here and looks_trained):
            return _UNKNOWN
        return Account(has_trained_start=looks_trained)

    def _follow_schedulers(self, trainer: Trainer, *, is_late: bool) -> None:
        """Begin to count the cuts of those that are new. If it `is_late`, they must not have stepped yet."""
        assert self._leg is not None
        configs = trainer.lr_scheduler_configs
        holders = trainer.lightning_module, *trainer_access.callbacks(trainer)
        unlike: list[object] = [
            c.scheduler for c in configs if c.reduce_on_plateau and not plateau_schedulers([c.scheduler])
        ]
        for scheduler in plateau_schedulers([*(config.scheduler for config in configs), *holders]):
            if all(counter.scheduler is not scheduler for counter in self._counters):
                inherited = self._leg.cuts[len(self._counters) :]
                self._counters.append(CutCounter(scheduler, inherited[0] if inherited else (0, 0)))
                unlike += [scheduler] * (not decides_like_torch(scheduler) or (is_late and scheduler.last_epoch > 0))
        if unlike:
            self._obstruct(f"{type(unlike[0]).__name__} {OTHER_SCHEDULER}")

    def _obstruct(self, obstacle: str | None) -> None:
        """From here on the weights have no bound on validation data. Those before keep theirs."""
        self._obstacle = self._obstacle or obstacle
        if self._leg is not None and self._leg.obstacle is None:
            self._leg = replace(self._leg, obstacle=obstacle)

    def _count_cuts(self) -> None:
        for counter in self._counters:
            if not counter.update():
                self._obstruct(f"A scheduler {OTHER_SCHEDULER}")

    def _steps_since_validation(self) -> int:
        return self._step - self._step_of_validation

    def _now(self, steps_later: int | None) -> Account:
        self._count_cuts()
        assert self._leg is not None
        tallies = tuple(counter.tally for counter in self._counters)
        return replace(self._leg, cuts=tallies + self._leg.cuts[len(tallies) :], steps_later=steps_later)

    def account_outside_validation(self) -> Account:
        return _UNKNOWN if self._leg is None else self._now(self._steps_since_validation())

    def account_of(self, weights: Checksums) -> Account:
        """That of the weights that are being measured."""
        if self.is_in_pass:
            return self._account_of_pass
        # A time budget may measure when training has ended, and other weights have been put in place.
        return self.account_outside_validation() if self.is_training else self._known.get(weights.whole, _UNKNOWN)

    def before_training_batch(self, model: nn.Module) -> None:
        self._count_cuts()
        self._check_for_rollback(model)
        self._around_pass, self._awaits_training, self.is_just_resumed = [], False, False

    def after_training_batch(self, trainer: Trainer, batch_idx: int) -> None:
        self._step = trainer.global_step
        self._count_cuts()
        if may_validate_after(trainer, batch_idx):  # Before any callback swaps averaged weights in.
            self._around_pass = [Checksums.of(trainer.lightning_module)]

    def _check_for_rollback(self, model: nn.Module) -> None:
        if self._awaits_training:
            checksum = Checksums.of(model).whole
            if checksum in self._known and all(checksum != recent.whole for recent in self._around_pass):
                self._obstruct(_ROLLED_BACK)

    def note_weights(self, model: nn.Module) -> None:
        """Remember the weights in training, in case they are evaluated or trained on later."""
        self._check_for_rollback(model)
        checksums = Checksums.of(model)
        if checksums.whole not in self._known:
            self._known[checksums.whole] = self.account_outside_validation()
            self._around_pass.append(checksums)

    def end_epoch(self, trainer: Trainer) -> None:
        self._follow_schedulers(trainer, is_late=True)
        self._count_cuts()
        self.note_weights(trainer.lightning_module)

    def end_training(self, trainer: Trainer) -> None:
        self._final, self._leg = self.account_outside_validation(), None
        self._final_cuts = self._final.cuts
        self.end_fit(trainer)

    def end_fit(self, trainer: Trainer) -> None:
        if self._final and any(is_a(callback, *_FINISHING) for callback in trainer_access.callbacks(trainer)):
            self._known.setdefault(Checksums.of(trainer.lightning_module).whole, self._final.resumed(None))

    # Held-out passes

    def start_pass(self, trainer: Trainer) -> None:
        self.is_in_pass, self._account_of_pass = False, _UNKNOWN
        if trainer.state.fn == "fit":
            self.validation_loaders = trainer_access.held_out_loaders(trainer)
        if self._leg is not None and not trainer.sanity_checking:
            self._follow_schedulers(trainer, is_late=True)
            if trainer_access.is_stopping(trainer):  # Then it validates once more, at a step that data may have chosen.
                self._account_of_pass = self.account_outside_validation()
            else:
                self._leg, self._step_of_validation = self._now(self._steps_since_validation()).validated(), self._step
                self._resumes = max(self._resumes or 0, self._leg.resumes)
                self._account_of_pass = self._leg
        self._around_pass.append(Checksums.of(trainer.lightning_module))

    def before_held_out_batch(self, trainer: Trainer) -> None:
        """At the first batch, any averaged weights are in place."""
        if self.is_in_pass:
            return
        self.is_in_pass = True
        self._around_pass.append(scored := Checksums.of(trainer.lightning_module))
        if trainer.state.fn != "fit":
            self._account_of_pass = self._loaded or self._known.get(scored.whole, _UNKNOWN)
        elif not trainer.sanity_checking:
            self._known.setdefault(scored.whole, self._account_of_pass)

    def change_in_pass(self, now: Checksums) -> str | None:
        """Why the running pass gives no bound, if its first step has changed the model."""
        name = now.first_change(*self._around_pass[-1:]) if self.is_in_pass else None
        return None if name is None else _changed(name)

    def end_pass(self, trainer: Trainer) -> None:
        self.is_in_pass = False
        if trainer.state.fn == "fit":
            self._count_cuts()
            name = Checksums.of(trainer.lightning_module).first_change(*self._around_pass)
            self._obstruct(None if name is None else _changed(name))
            self._awaits_training = True
