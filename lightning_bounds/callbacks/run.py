"""One monitor's part in one `fit`, `validate` or `test`: what happens at each point of the loop."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

from lightning.pytorch import Trainer

from lightning_bounds.callbacks import trainer_access
from lightning_bounds.callbacks.discovery import Discovery, evaluating
from lightning_bounds.callbacks.held_out import HeldOutBatch
from lightning_bounds.callbacks.history import History
from lightning_bounds.callbacks.measurement import Failure, Measurement, attempt, first_failure
from lightning_bounds.callbacks.options import Options
from lightning_bounds.callbacks.quantity import Moment, Quantity, Reading
from lightning_bounds.callbacks.ranks import Ranks, is_spread_over_ranks, padding_in_batch
from lightning_bounds.callbacks.schedule import watchers_of
from lightning_bounds.callbacks.splits import Splits
from lightning_bounds.callbacks.writer import Writer
from lightning_bounds.dashboard.keys import for_loader
from lightning_bounds.errors import CannotMeasureError, ConfigurationError, UnsupportedModelError
from lightning_bounds.graph.inputs import example_count
from lightning_bounds.probe.call import ModelCall, Task
from lightning_bounds.probe.recording import replaced

# Lightning sets the validation loaders up late if the first epoch has no validation.
_LOADERS_IF_UNKNOWN = 16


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
        self._discovery = Discovery(trainer, options)
        self._discoveries = {0: self._discovery}
        self._splits = Splits(trainer, options, self._ranks, trained_on)
        self._measurement: Measurement | None = None
        self._watchers: list[Any] = []
        self._validates = True
        self.is_checked = False
        self._is_due = False
        self._step_before_batch = 0
        self._held_out_examples = Counter[int]()

    def start_training(self) -> None:
        trainer = self.trainer
        has_batches = not trainer_access.held_out_loaders(trainer) or sum(trainer.num_val_batches) > 0
        states = self._ranks.gather((trainer.enable_validation and has_batches, self._discovery.is_settled))
        self._validates, is_settled = map(all, zip(*states, strict=True))
        self._watchers = watchers_of(trainer, {tag for q in self._quantities for tag in self._tags(q, q.keys)})
        for record in self._history.records:
            if record["stage"] == "fit":
                self.writer.offer(record)
        for watcher in self._watchers:
            self._options.schedule.require_fresh_for(watcher, trainer, validates=self._validates)
            self.writer.hold_place_for(watcher)
        if self._ranks.rank == 0 and not self._ranks.is_sharded:
            for quantity in self._quantities:
                attempt(partial(quantity.prepare, trainer.lightning_module, self._history.memory))
        if is_settled:
            self._check()
            self._measure_initial_weights()

    def _tags(self, quantity: Quantity, keys: Sequence[str]) -> list[str]:
        count = len(trainer_access.held_out_loaders(self.trainer)) or _LOADERS_IF_UNKNOWN
        loaders = range(count if quantity.uses_every_loader else 1)
        return [self.writer.tag(for_loader(key, loader)) for key in keys for loader in loaders]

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
        self._measurement, self._held_out_examples = None, Counter()

    def before_held_out_batch(self, step_name: str, batch: Any, loader: int) -> None:
        if loader not in self._discoveries:
            if not any(quantity.uses_every_loader for quantity in self._quantities):
                return
            self._discoveries[loader] = Discovery(self.trainer, self._options, self._discovery)
        is_first = self._held_out_examples[loader] == 0
        uses_scores = any(quantity.uses_held_out for quantity in self._quantities)
        if uses_scores and not self._is_due and not self.trainer.sanity_checking:
            self._splits.offer_held_out_batch(batch, loader)
        wants_scores = self._measurement is not None and self._measurement.wants_held_out
        if is_first or wants_scores:
            self._discoveries[loader].before_held_out_step(
                step_name, batch, is_first=is_first, wants_scores=wants_scores
            )

    def after_held_out_batch(self, batch: Any, loader: int) -> None:
        if loader in self._discoveries and (self._is_due or self._held_out_examples[loader] == 0):
            with self._own_passes():
                self._take_held_out_batch(batch, loader)

    def _take_held_out_batch(self, batch: Any, loader: int) -> None:
        discovery, before = self._discoveries[loader], self._held_out_examples[loader]
        examples = max(1, example_count(batch if discovery.batch is None else discovery.batch))
        self._held_out_examples[loader] += examples
        discovery.after_step()
        scores = attempt(discovery.scores_of_step)
        stale = scores if isinstance(scores, Failure) else None
        if self._is_due and self._measurement is None:
            # Weight averaging has its weights in place here, but maybe not at the end of the pass.
            get_moment = stale.throw if stale and not loader else self._moment
            self._measurement = Measurement(self._quantities, get_moment, self._ranks)
        if self._measurement is not None and self._measurement.wants_held_out:
            if stale and not loader:
                self._measurement.fail_held_out(stale)
            source = trainer_access.held_out_loaders(self.trainer)[loader]
            layout = padding_in_batch(source, before, examples), is_spread_over_ranks(source)
            get_call = stale.throw if stale else partial(self._call_for, loader)
            calls = get_call, partial(evaluating, self.trainer)
            self._measurement.add(HeldOutBatch(discovery.batch, loader, *layout, *calls, None if stale else scores))
        discovery.batch, discovery.recording = None, None

    def _call_for(self, loader: int) -> ModelCall:
        call = self._discoveries[loader].call
        if loader and isinstance(call.task, Task) and not call.runs_like(self._discovery.call):
            raise CannotMeasureError("The step scores it with other modules or arguments than the first loader.")
        return call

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
        for discovery in self._discoveries.values():
            discovery.cancel()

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
            for loader in self._discoveries:
                measurement.add_own_held_out_pass(loader, partial(self._call_for, loader))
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
        is_combined = (
            len(trainer_access.training_loaders(self.trainer)) > 1
        )  # `batch_fn` is not meant for such a batch.
        may_raise, self.may_raise = self.may_raise, False
        failures: dict[Quantity, Failure] = {}
        promised: set[str] = set()
        for quantity, parts in zip(self._quantities, zip(*self._ranks.gather(found), strict=True), strict=True):
            failure = first_failure(parts)
            is_mistake = failure is not None and isinstance(failure.error, ConfigurationError) and not is_combined
            if failure is None:
                promised.update(self._tags(quantity, parts[0]))
            elif awaits_validation and (quantity.uses_held_out or not is_known) and not is_mistake:
                promised.update(self._tags(quantity, quantity.keys))  # Validation may well be plainer than training.
            else:
                failures[quantity] = failure
        error = self._reason_to_stop(failures, promised)
        if error is not None and may_raise:
            self.may_raise = True
            raise error
        if is_known and not awaits_validation:
            self.writer.tell("call", call.summary)
        self._explain(failures)
        self.writer.flush()

    def _reason_to_stop(self, failures: Mapping[Quantity, Failure], promised: set[str]) -> Exception | None:
        for quantity, failure in failures.items():
            is_fatal = quantity.essential and self._options.on_unsupported == "raise"
            if is_fatal or isinstance(failure.error, ConfigurationError):
                return failure.error
        for watcher in self._watchers:
            if watcher.monitor not in promised:
                causes = [f.error for q, f in failures.items() if watcher.monitor in self._tags(q, q.keys)]
                return ConfigurationError(
                    f"{type(watcher).__name__} watches `{watcher.monitor}`, which this model does not have. "
                    f"Watch one of {sorted(promised)}. {causes[0] if causes else ''}".strip()
                )
        return None

    def _explain(self, failures: Mapping[Quantity, Failure]) -> None:
        self.writer.explain({quantity.title: str(failure.error) for quantity, failure in failures.items()})

    def _conclude(self, measurement: Measurement) -> None:
        outcomes = measurement.finish(self._history.memory)
        failures = {quantity: outcome for quantity, outcome in outcomes.items() if isinstance(outcome, Failure)}
        if self.trainer.state.fn != "fit" and self.may_raise and not self._history.records:
            mistakes = (UnsupportedModelError, ConfigurationError)
            if error := self._reason_to_stop(
                {q: f for q, f in failures.items() if isinstance(f.error, mistakes)}, set()
            ):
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
