"""One monitor's part in one `fit`, `validate` or `test`: what happens at each point of the loop."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

from lightning.pytorch import Trainer

from lightning_bounds.discovery.recording import replaced
from lightning_bounds.engine import trainer_access
from lightning_bounds.engine.failure import Failure, attempt, first_failure
from lightning_bounds.engine.held_out import HeldOutLoader
from lightning_bounds.engine.key_readers import Watchers
from lightning_bounds.engine.measurement import Measurement
from lightning_bounds.engine.options import Options
from lightning_bounds.engine.quantity import Moment, Quantity, Reading
from lightning_bounds.engine.ranks import Ranks
from lightning_bounds.engine.splits import Splits
from lightning_bounds.errors import ConfigurationError, UnsupportedModelError
from lightning_bounds.reporting.history import History
from lightning_bounds.reporting.writer import Writer


class Run:
    """Errors leave this object only while `may_raise`, which ends with the first optimizer step."""

    def __init__(
        self,
        trainer: Trainer,
        options: Options,
        quantities: Sequence[Quantity],
        history: History,
        writer: Writer,
        trained_on: list[Any],
    ) -> None:
        self.trainer = trainer
        self.writer = writer
        self.may_raise = True
        self._options = options
        self._quantities = quantities
        self._history = history
        self._ranks = Ranks(trainer)
        self._held_out = {0: HeldOutLoader(trainer, 0, options)}
        self._discovery = self._held_out[0].discovery
        self._splits = Splits(trainer, options, self._ranks, trained_on)
        self._measurement: Measurement | None = None
        self._watchers = Watchers(trainer, writer)
        self._validates = True
        self.is_checked = False
        self._is_due = False
        self._step_before_batch = 0

    def start_training(self) -> None:
        trainer = self.trainer
        has_batches = not trainer_access.held_out_loaders(trainer) or sum(trainer.num_val_batches) > 0
        states = self._ranks.gather((trainer.enable_validation and has_batches, self._discovery.is_settled))
        self._validates, is_settled = map(all, zip(*states, strict=True))
        for record in self._history.records:
            if record["stage"] == "fit":
                self.writer.offer(record)
        self._watchers.find(self._quantities, self._options.schedule, validates=self._validates)
        if self._ranks.rank == 0 and not self._ranks.is_sharded:
            for quantity in self._quantities:
                attempt(partial(quantity.prepare, trainer.lightning_module, self._history.memory))
        if is_settled:
            self._check()
            self._measure_initial_weights()

    def before_training_batch(self, batch: Any, batch_idx: int) -> None:
        self._step_before_batch = self.trainer.global_step
        if not self.is_checked or (self._discovery.may_drift and self._may_measure_after(batch_idx)):
            self._discovery.before_training_step(batch)
        if any(quantity.uses_training_data for quantity in self._quantities):
            self._splits.offer_training_batch(batch)

    def _may_measure_after(self, batch_idx: int) -> bool:
        trainer, schedule = self.trainer, self._options.schedule
        ends_epoch = trainer.is_last_batch or batch_idx + 1 == trainer.num_training_batches
        if ends_epoch and schedule.at_epoch_end(trainer.current_epoch, validates=self._validates, was_measured=False):
            return True
        return schedule.at_step(trainer.global_step, trainer.global_step + len(trainer.optimizers))

    def before_backward(self) -> None:
        """The last chance to refuse a run whose sanity check is off. Sharded weights must not be run here."""
        if not self.is_checked and self._discovery.step_has_returned and not self._ranks.is_sharded:
            self._check()
            self._measure_initial_weights()

    def _measure_initial_weights(self) -> None:
        if self.trainer.global_step == 0 and any(quantity.measures_initial_weights for quantity in self._quantities):
            self.measure_now(False)

    def after_training_batch(self) -> None:
        if not self.is_checked:
            self.may_raise = self.trainer.global_step == self._step_before_batch
            self._check()
        if self._options.schedule.at_step(self._step_before_batch, self.trainer.global_step):
            self.measure_now(False)

    def end_training_epoch(self) -> None:
        self._splits.end_pass(is_training=True)
        last = [record for record in self._history.records[-1:] if record["step"] > 0]
        was_measured = [(r["stage"], r["epoch"]) for r in last] == [("fit", self.trainer.current_epoch)]
        if self._options.schedule.at_epoch_end(
            self.trainer.current_epoch, validates=self._validates, was_measured=was_measured
        ):
            self.measure_now(True)

    def start_held_out_pass(self) -> None:
        trainer = self.trainer
        is_scheduled = self._validates and self._options.schedule.at_validation(trainer.current_epoch)
        self._is_due = not trainer.sanity_checking and (trainer.state.fn != "fit" or is_scheduled)
        self._measurement = None
        for loader in self._held_out.values():
            loader.examples_seen = 0

    def before_held_out_batch(self, step_name: str, batch: Any, index: int) -> None:
        if index not in self._held_out:
            if not any(quantity.uses_every_loader for quantity in self._quantities):
                return
            self._held_out[index] = HeldOutLoader(self.trainer, index, self._options, self._discovery)
        uses_scores = any(quantity.uses_held_out for quantity in self._quantities)
        if uses_scores and not self._is_due and not self.trainer.sanity_checking:
            self._splits.offer_held_out_batch(batch, index)
        wants_scores = self._measurement is not None and self._measurement.wants_held_out
        self._held_out[index].before_step(step_name, batch, wants_scores=wants_scores)

    def after_held_out_batch(self, batch: Any, index: int) -> None:
        if index not in self._held_out or (self._held_out[index].examples_seen and not self._is_due):
            return
        with self._own_passes():
            held_out = self._held_out[index].after_step(batch)
            unknown = first_failure([attempt(held_out.get_call)]) if index == 0 else None
            if self._is_due and self._measurement is None:
                # Weight averaging has its weights in place here, but maybe not at the end of the pass.
                self._measurement = Measurement(
                    self._quantities, unknown.throw if unknown else self._moment, self._ranks
                )
            if self._measurement is not None:
                if unknown is not None:
                    self._measurement.fail_held_out(unknown)
                self._measurement.add(held_out)

    def end_held_out_pass(self) -> None:
        if not self.trainer.sanity_checking:
            self._splits.end_pass(is_training=False)
        if not self._is_due:
            return
        measurement, self._measurement = self._measurement, None
        with self._own_passes():
            measurement = measurement or Measurement(self._quantities, self._moment, self._ranks)
        on_first = [q.title for q in self._quantities if q.uses_held_out and not q.uses_every_loader]
        if len(trainer_access.held_out_loaders(self.trainer)) > 1 and on_first:
            self.writer.tell("loaders", f"Of several held-out loaders, the first gives the {' and '.join(on_first)}.")
        self._conclude(measurement)

    def close(self) -> None:
        for loader in self._held_out.values():
            loader.discovery.cancel()

    @contextmanager
    def _own_passes(self) -> Iterator[None]:
        """Every rank enters this before any runs the model. A `forward` that logs must not log these passes."""
        with replaced(self.trainer.lightning_module, "log", lambda *_, **__: None), self._ranks.weights.serving():
            yield

    def _moment(self) -> Moment:
        return Moment(
            self.trainer,
            self._discovery.call,
            self._splits,
            self._ranks,
            self._history.memory,
            validates=self._validates,
        )

    def measure_now(self, at_train_epoch_end: bool) -> None:
        """Measure outside validation."""
        with self._ranks.with_first_ranks_statistics(), self._own_passes():
            self._discovery.after_step()
            measurement = Measurement(self._quantities, self._moment, self._ranks)
            for index, loader in self._held_out.items():
                measurement.add_own_held_out_pass(index, loader.call)
        self._conclude(measurement)
        self.writer.flush(at_train_epoch_end=at_train_epoch_end)

    def _check(self) -> None:
        """Try each quantity before training, so that a mistake costs seconds and not an epoch."""
        self.is_checked = True
        moment = cache(self._moment)
        with self._own_passes():
            self._discovery.after_step()
            found = [attempt(partial(lambda quantity: quantity.check(moment()), q)) for q in self._quantities]
        awaits_validation = self._validates and not self._discovery.saw_held_out
        is_known = not isinstance(call := attempt(lambda: self._discovery.call), Failure)
        # `batch_fn` is not meant for the batch of combined loaders.
        is_combined = len(trainer_access.training_loaders(self.trainer)) > 1
        may_raise, self.may_raise = self.may_raise, False
        failures: dict[Quantity, Failure] = {}
        promised: dict[Quantity, Sequence[str]] = {}
        for quantity, parts in zip(self._quantities, zip(*self._ranks.gather(found), strict=True), strict=True):
            failure = first_failure(parts)
            is_mistake = failure is not None and isinstance(failure.error, ConfigurationError) and not is_combined
            if failure is None:
                promised[quantity] = parts[0]
            elif awaits_validation and (quantity.uses_held_out or not is_known) and not is_mistake:
                promised[quantity] = quantity.keys  # Validation may well be plainer than training.
            else:
                failures[quantity] = failure
        error = self._reason_to_stop(failures) or self._watchers.missing_key(promised, failures)
        if error is not None and may_raise:
            self.may_raise = True
            raise error
        if is_known and not awaits_validation:
            self.writer.tell("call", call.summary)
        self._explain(failures)
        self.writer.flush()

    def _reason_to_stop(self, failures: Mapping[Quantity, Failure]) -> Exception | None:
        for quantity, failure in failures.items():
            is_fatal = quantity.essential and self._options.on_unsupported == "raise"
            if is_fatal or isinstance(failure.error, ConfigurationError):
                return failure.error
        return None

    def _explain(self, failures: Mapping[Quantity, Failure]) -> None:
        self.writer.explain({quantity.title: str(failure.error) for quantity, failure in failures.items()})

    def _conclude(self, measurement: Measurement) -> None:
        outcomes = measurement.finish(self._history.memory)
        failures = {quantity: outcome for quantity, outcome in outcomes.items() if isinstance(outcome, Failure)}
        if self.trainer.state.fn != "fit" and self.may_raise and not self._history.records:
            mistakes = (UnsupportedModelError, ConfigurationError)
            if error := self._reason_to_stop({q: f for q, f in failures.items() if isinstance(f.error, mistakes)}):
                raise error
        if not isinstance(call := attempt(lambda: self._discovery.call), Failure):
            self.writer.tell("call", call.summary)
        self._explain(failures)
        values: dict[str, float] = {}
        unlogged: dict[str, float] = {}
        for reading in outcomes.values():
            if isinstance(reading, Reading):
                values.update(reading.values)
                unlogged.update(reading.unlogged)
                self.writer.report(reading.notes, reading.warnings)
        if values:
            stage = self.trainer.state.fn.value if self.trainer.state.fn else ""
            labels = {"stage": stage, "epoch": self.trainer.current_epoch, "step": self.trainer.global_step}
            self._history.records.append({**labels, **values, **unlogged})
            self.writer.publish(values)
