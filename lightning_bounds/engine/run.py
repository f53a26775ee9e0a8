"""One monitor's part in one `fit`, `validate` or `test`: what happens at each point of the loop."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from torch import nn
from torch.utils.data import DataLoader

from lightning_bounds import progress
from lightning_bounds.dashboard.notes import Note, NoteKind
from lightning_bounds.discovery.call import ModelCall
from lightning_bounds.engine import trainer_access
from lightning_bounds.engine.budget import COSTLY_SHARE, TimeBudget, is_last_chance
from lightning_bounds.engine.discovery import Discovery
from lightning_bounds.engine.failures import Phase, attempt, ends_run, explained, is_verdict, kept
from lightning_bounds.engine.galleries import galleries, images_in
from lightning_bounds.engine.held_out import HeldOutPass
from lightning_bounds.engine.kept import KeptCapture
from lightning_bounds.engine.key_readers import offer, require_fresh_keys, require_promised_keys
from lightning_bounds.engine.measurement import InitialWeights, Measurement, Subject
from lightning_bounds.engine.options import Options
from lightning_bounds.engine.quantity import Quantity, Reading
from lightning_bounds.engine.ranks import Ranks, unsupported_strategy
from lightning_bounds.engine.schedule import Periodic
from lightning_bounds.engine.snapshots import Snapshots
from lightning_bounds.engine.splits import Splits
from lightning_bounds.engine.steps import without_logging
from lightning_bounds.errors import CannotMeasureError, ConfigurationError
from lightning_bounds.graph.inputs import host_copy
from lightning_bounds.isolation.data import noting_fallbacks
from lightning_bounds.reporting.reporter import Reporter


class MonitorRun:
    """Decides when to measure, and sends the results on. Its hooks are called inside `guarded`."""

    def __init__(
        self, trainer: Trainer, options: Options, quantities: Sequence[Quantity], reporter: Reporter, splits: Splits
    ) -> None:
        self.reporter = reporter
        self.phase = Phase.CHECKING
        self.labels: dict[str, int] = {}  # The epoch or step to record, where the Trainer's is not the weights'.
        self._trainer, self._options, self._schedule, self._splits = trainer, options, options.schedule, splits
        self._is_fit = trainer.state.fn == "fit"
        self._quantities = [quantity for quantity in quantities if self._is_fit or not quantity.in_training_only]
        self._idle = [quantity for quantity in quantities if quantity not in self._quantities]
        self._ranks = Ranks(trainer)
        self._discovery = Discovery(trainer, options, finds_loss=any(q.uses_loss for q in self._quantities))
        self._kept = KeptCapture()
        self._held_out = HeldOutPass(trainer, self._discovery)
        self.budget = TimeBudget(options.time_budget)
        self._validates = True
        self._is_pass_measured = self._is_pass_partial = False
        self._is_start_pending = False
        self._batches_done = 0
        self._step_before_batch = 0
        self._initial_weights: InitialWeights | None = None
        self.snapshots = Snapshots(
            reporter, self._quantities, partial(galleries, reporter.history, self._loader_of_images)
        )
        self._measurement: Measurement | None = None  # That of the running held-out pass.

    @contextmanager
    def guarded(self, title: str = "measurement") -> Iterator[None]:
        """Lets out only the errors that `ends_run` allows. Others are reported as having skipped `title`."""
        try:
            yield
        except Exception as error:
            if self.phase is Phase.STOPPING:
                raise
            self._stop_for(error, is_essential=True)
            self.reporter.tell(*explained({title: kept(error)}))

    def _stop_for(self, error: Exception, *, is_essential: bool) -> None:
        if ends_run(error, self.phase, is_required=is_essential and self._options.on_unsupported == "raise"):
            self.phase = Phase.STOPPING
            raise error

    @contextmanager
    def _checking(self, *, then: Phase) -> Iterator[None]:
        self.phase = Phase.TRAINING if self.phase is Phase.TRAINING else Phase.CHECKING
        with self.guarded():
            yield
        self.phase = then

    def begin(self) -> bool:
        """Whether anything can be measured under this Trainer."""
        evaluation = Phase.LATER_EVALUATION if self.reporter.history.records else Phase.FIRST_EVALUATION
        if (refusal := unsupported_strategy(self._trainer)) is not None:
            self._stop_for(CannotMeasureError(refusal), is_essential=True)
            self.reporter.tell(Note(NoteKind.SKIPPED, "strategy", f"Nothing is measured. {refusal}"))
            return False
        with self._checking(then=Phase.WAITING if self._is_fit else evaluation):
            self._options.part_of(self._trainer.lightning_module)
            self.reporter.tell(*filter(None, (quantity.note_outside_training() for quantity in self._idle)))
        return True

    def start_training(self) -> None:
        trainer = self._trainer
        has_batches = not trainer_access.held_out_loaders(trainer) or sum(trainer.num_val_batches) > 0
        states = self._ranks.gather((trainer.enable_validation and has_batches, self._discovery.is_settled))
        self._validates, is_settled = map(all, zip(*states, strict=True))
        for record in self.reporter.history.records:
            if record["stage"] == "fit":
                offer(trainer, self.reporter.headlines(record))
        with self._checking(then=Phase.WAITING):
            require_fresh_keys(trainer, self._options, self._quantities, validates=self._validates)
        for quantity in self._quantities if self._ranks.rank == 0 and not self._ranks.is_sharded else ():
            with self.guarded():
                quantity.prepare(trainer.lightning_module)
        if is_settled:
            is_start = trainer.global_step == 0 and self._schedule.at_start()
            self._is_start_pending = is_start and any(quantity.uses_training_modes for quantity in self._quantities)
            self._check(has_initial_weights=is_start and not self._is_start_pending)

    def before_training_batch(self, batch: Any, batch_idx: int) -> None:
        if self._is_start_pending:
            self._is_start_pending = False
            self.measure_now()
        self._step_before_batch, self._batches_done = self._trainer.global_step, batch_idx + 1
        if self.phase is Phase.WAITING or (self._discovery.may_be_outdated() and self._may_measure_after(batch_idx)):
            self._discovery.observe("training_step", batch)
        if any(quantity.uses_training_data for quantity in self._quantities):
            self._splits.offer_training_batch(batch)
        if self.phase is Phase.WAITING and self._trainer.global_step == 0 and self._schedule.at_start():
            self._keep_initial_weights()

    def _may_measure_after(self, batch_idx: int) -> bool:
        trainer, schedule = self._trainer, self._schedule
        ends_epoch = trainer.is_last_batch or batch_idx + 1 == trainer.num_training_batches
        if ends_epoch and schedule.at_epoch_end(trainer.current_epoch, validates=self._validates, was_measured=False):
            return True
        return schedule.at_step(trainer.global_step, trainer.global_step + len(trainer.optimizers))

    def _keep_initial_weights(self) -> None:
        """Without a sanity check the first step shows the model's call, but a manual one also changes the weights."""
        model = self._trainer.lightning_module
        if self._ranks.is_sharded:
            text = "Sharded weights can be measured before the first step only after a sanity check. Turn it on."
            self.reporter.tell(Note(NoteKind.OMISSION, "initial weights", text))
        elif not model.automatic_optimization:
            self._initial_weights = {
                (owner, name): host_copy(tensor)
                for owner in model.modules()
                for name, tensor in (*owner.named_parameters(recurse=False), *owner.named_buffers(recurse=False))
                if self._ranks.rank == 0 and not nn.parameter.is_lazy(tensor)
            }

    def before_backward(self) -> None:
        """The last chance to refuse a run whose sanity check is off. Sharded weights must not be run here."""
        if self.phase is Phase.WAITING and self._discovery.step_has_returned and not self._ranks.is_sharded:
            self._check(has_initial_weights=self._trainer.global_step == 0)

    def after_training_batch(self) -> None:
        if self.phase is Phase.WAITING:
            if self._trainer.global_step > self._step_before_batch:
                self.phase = Phase.TRAINING  # Too late to stop: the check can only warn.
            self._check(has_initial_weights=self._initial_weights is not None)
        if self._schedule.at_step(self._step_before_batch, self._trainer.global_step) and self._takes_chance():
            self.measure_now()

    def end_training_epoch(self) -> None:
        self._splits.end_pass(is_training=True)
        if self.phase is Phase.WAITING:  # A resumed run finishes its checkpoint's epoch before any step has run.
            return
        epoch, last = self._trainer.current_epoch, self.reporter.history.records[-1:]
        was_measured = any((r["stage"], r["epoch"]) == ("fit", epoch) and r["step"] > 0 for r in last)
        was_measured |= self.budget.missed_epoch == epoch
        if (
            self._schedule.at_epoch_end(epoch, validates=self._validates, was_measured=was_measured)
            and self._takes_chance()
        ):
            self.measure_now(ends_epoch=True)

    def start_held_out_pass(self) -> None:
        self._held_out, self._measurement = HeldOutPass(self._trainer, self._discovery), None
        trainer, last = self._trainer, self.reporter.history.records[-1:]
        # Before any batch comes the sanity check or a resumed validation. Lightning 2.4 resumes even a finished one.
        self._is_pass_partial = self._is_fit and not self._batches_done
        is_repeated = self._is_pass_partial and any(record["step"] == trainer.global_step for record in last)
        is_due = self._validates and self._schedule.at_validation(trainer.current_epoch) and not is_repeated
        self._is_pass_measured = not self._is_fit or (is_due and not trainer.sanity_checking and self._takes_chance())

    def _takes_chance(self) -> bool:
        """Whether to measure where the schedule says so. Under a time budget, the first rank's clock decides."""
        if not isinstance(schedule := self._schedule, Periodic):
            return True
        self._mention_cost()
        is_taken = self.budget.has_room()
        if self.budget.share is not None:
            is_last = is_last_chance(self._trainer, schedule, self._batches_done, validates=self._validates)
            is_taken = self._ranks.gather(is_taken or is_last)[0]
        self.budget.missed_epoch = None if is_taken else self._trainer.current_epoch
        return is_taken

    def _mention_cost(self) -> None:
        is_news = self._options.suggests_budget and (NoteKind.COST, "time") not in self.reporter.history.notes
        if is_news and self.budget.share is None and self.budget.recurring_share > COSTLY_SHARE:
            text = f"Measuring takes over {COSTLY_SHARE:.0%} of the run's time. Pass `time_budget=0.01` for at most 1%."
            self.reporter.tell(Note(NoteKind.COST, "time", text))

    def end_training(self) -> None:
        """A run that ends unforeseen, as by early stopping, makes up for a last chance that it passed over."""
        if self.budget.missed_epoch is not None:
            self.labels = {"epoch": self.budget.missed_epoch}
            self.measure_now(ends_epoch=True, ends_training=True)
        self._mention_cost()
        self.draw_figures()

    def _follows(self, loader: int) -> bool:
        return loader == 0 or any(quantity.uses_every_loader for quantity in self._quantities)

    def before_held_out_batch(self, batch: Any, loader: int) -> None:
        if not self._follows(loader):
            return
        if loader == 0 and any(quantity.covers_shapes for quantity in self._quantities):
            self._splits.note_held_out_shape(batch)
        is_unmeasured = not self._is_pass_measured and not self._is_pass_partial
        if is_unmeasured and any(quantity.uses_held_out for quantity in self._quantities):
            self._splits.offer_held_out_batch(batch, loader)
        wants_scores = self._measurement is not None and bool(self._measurement.readers(loader))
        self._held_out.before_step(batch, loader, wants_scores=wants_scores)

    def rehearse(self, training_batch: Callable[[], Any]) -> None:
        with self._own_passes():
            self._discovery.rehearse(training_batch)

    def after_held_out_batch(self, batch: Any, loader: int) -> None:
        if not self._follows(loader) or (self._held_out.examples_seen[loader] and not self._is_pass_measured):
            return
        with self._own_passes():
            held_out = attempt(self._held_out.after_step, batch, loader)
            error = held_out if isinstance(held_out, Exception) else None
            if self._is_pass_measured:
                if self._measurement is None:
                    # Weight averaging has its weights in place here, but maybe not at the end of the pass.
                    with nullcontext() if isinstance(held_out, Exception) else held_out.set_aside(batch):
                        self._measurement = self._started(None if loader else error)
                self._measurement.add(loader, held_out)
            elif error is not None and not is_verdict(error):
                self.reporter.tell(*explained({"check of the model's call": error}))

    def end_held_out_pass(self) -> None:
        if not self._is_pass_partial:
            self._splits.end_pass(is_training=False)
        if not self._is_pass_measured:
            return
        measurement, self._measurement = self._measurement, None
        with self._own_passes():
            measurement = measurement or self._started()
        on_first = [q.title for q in self._quantities if q.uses_held_out and not q.uses_every_loader]
        if len(trainer_access.held_out_loaders(self._trainer)) > 1 and on_first:
            text = f"Of several held-out loaders, the first gives the {' and '.join(on_first)}."
            self.reporter.tell(Note(NoteKind.SCOPE, "loaders", text))
        self._conclude(measurement)

    def flush(self, ends_epoch: bool = False) -> None:
        """Write to the loggers. This comes after the user's own epoch-end logging, which may choose the x-axis."""
        step = trainer_access.logger_step(self._trainer, at_train_epoch_end=ends_epoch)
        self.reporter.flush(step, self.labels.get("epoch", self._trainer.current_epoch))
        self.draw_figures(is_last=False)

    def draw_figures(self, is_last: bool = True) -> None:
        with self.guarded("figures"):
            self.reporter.draw_figures(self.snapshots.galleries, is_last=is_last)
            if (is_last or not self._is_fit) and self._ranks.rank == 0:
                self.snapshots.galleries()  # The report needs them once the loaders are gone.

    def _loader_of_images(self, split: str) -> DataLoader[Any] | None:
        call = self._discovery.known()
        is_wanted = (
            self._options.show_images and isinstance(call, ModelCall) and images_in(call.first_batch) is not None
        )
        return self._splits.sources.loader_of(split) if is_wanted else None

    def close(self) -> None:
        self._held_out.cancel()
        self._discovery.cancel()

    @contextmanager
    def _own_passes(self) -> Iterator[None]:
        """Every rank enters this before any runs the model."""
        bar = self._trainer.progress_bar_callback
        with (
            without_logging(self._trainer),
            self._ranks.working_alone(),
            progress.shown(self._trainer.is_global_zero and bar is not None and getattr(bar, "is_enabled", True)),
            noting_fallbacks() as obstacles,
        ):
            yield
        if obstacles:
            text = (
                f"The data were read in the training process, because {' and '.join(sorted(obstacles))}. Generators "
                "and Python objects were restored, but not open files, connections, a library's own state or arrays "
                "of hundreds of megabytes. If reading changes those, give the loader `num_workers=1`."
            )
            self.reporter.tell(Note(NoteKind.SCOPE, "isolation", text))

    def _started(self, error: Exception | None = None, *, only_check: bool = False, **occasion: Any) -> Measurement:
        call = error or self._discovery.known()
        conditions = self._held_out.conditions
        if any(quantity.uses_training_data for quantity in self._quantities):
            self._splits.find_loaders()
        measurement = Measurement(
            self._quantities,
            self._trainer,
            call,
            self._splits,
            self._ranks,
            self._validates,
            conditions,
            self._kept,
            **occasion,
        )
        measurement.start(only_check=only_check)
        return measurement

    def measure_now(self, ends_epoch: bool = False, ends_training: bool = False) -> None:
        """Measure outside validation."""
        weights, self._initial_weights = self._initial_weights, None
        with self._ranks.with_first_ranks_statistics(), self._own_passes():
            self._discovery.conclude()
            measurement = self._started(ends_epoch=ends_epoch, ends_training=ends_training, initial_weights=weights)
            for loader in sorted({0, *self._held_out.examples_seen}):
                measurement.add_sample(loader, self._discovery.known(loader))
        self._conclude(measurement)
        self.flush(ends_epoch)

    def _check(self, *, has_initial_weights: bool) -> None:
        """Try each quantity before training, so that a mistake costs seconds and not an epoch."""
        with self._checking(then=Phase.TRAINING):
            with self._own_passes():
                self._discovery.conclude()
                measurement = self._started(only_check=True)
            awaits_validation = self._validates and not self._discovery.saw_held_out
            is_known = isinstance(measurement.known_call, ModelCall)
            # `batch_fn` is not meant for the batch of combined loaders.
            is_combined = len(trainer_access.training_loaders(self._trainer)) > 1
            promised: dict[Quantity, Sequence[str] | Exception] = {}
            errors: dict[Subject, Exception] = {}
            for (quantity, _), outcome in measurement.gather().items():
                promised[quantity] = quantity.keys if isinstance(outcome, Exception) else outcome[0]
                if not isinstance(outcome, Exception):
                    continue
                is_excusable = is_verdict(outcome) and (is_combined or not isinstance(outcome, ConfigurationError))
                # Validation may well be plainer than training.
                if not (is_excusable and awaits_validation and (quantity.uses_held_out or not is_known)):
                    errors[quantity, 0] = outcome
                    promised[quantity] = outcome if is_verdict(outcome) else quantity.keys
            self._stop_for_any(errors)
            with self.guarded():
                require_promised_keys(self._trainer, self._options, promised)
            self._explain(errors, None if awaits_validation else measurement.known_call)
            self.flush()
        if has_initial_weights and self._schedule.at_start():
            self.measure_now()

    def _stop_for_any(self, errors: Mapping[Subject, Exception]) -> None:
        for (quantity, loader), error in errors.items():
            if loader == 0:
                self._stop_for(error, is_essential=quantity.essential)

    def _explain(self, errors: Mapping[Subject, Exception], call: ModelCall | Exception | None) -> None:
        if isinstance(call, ModelCall):
            self.reporter.tell(Note(NoteKind.SCOPE, "call", call.summary))
        titles = (q.title + f" for held-out loader #{loader}" * (loader > 0) for q, loader in errors)
        self.reporter.tell(*explained(dict(zip(titles, errors.values(), strict=True))))

    def _conclude(self, measurement: Measurement) -> None:
        outcomes = measurement.finish()
        errors = {subject: outcome for subject, outcome in outcomes.items() if isinstance(outcome, Exception)}
        self._stop_for_any(errors)
        self._explain(errors, measurement.known_call)
        self.reporter.tell(*measurement.notes)
        values: dict[str, float] = {}
        unlogged: dict[str, float] = {}
        for reading in outcomes.values():
            if isinstance(reading, Reading):
                values |= reading.values
                unlogged |= reading.unlogged
                self.reporter.tell(*reading.notes)
        if values:
            labels = {"epoch": self._trainer.current_epoch, "step": measurement.step} | self.labels
            readings = [reading for reading in outcomes.values() if isinstance(reading, Reading)]
            for named in (reading for reading in readings if reading.class_names):
                self.reporter.history.show_names(named.class_names, are_found=named.are_names_found)
            self.reporter.record(labels, values, unlogged)
            self.reporter.history.diagnosed = [finding for reading in readings for finding in reading.findings]
            self.reporter.history.examples.update(pair for reading in readings for pair in reading.examples.items())
            offer(self._trainer, self.reporter.headlines(values))
