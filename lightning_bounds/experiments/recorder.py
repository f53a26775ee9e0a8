"""Records a run's predictions on the whole supersample, in the order of its pairs."""

from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.utils.data import DataLoader

from lightning_bounds.dashboard.notes import Notes
from lightning_bounds.engine import trainer_access
from lightning_bounds.engine.callback import MeasuringCallback
from lightning_bounds.engine.measurement import Measurement
from lightning_bounds.engine.options import Options
from lightning_bounds.engine.quantity import Quantity, Reading
from lightning_bounds.engine.run import MonitorRun
from lightning_bounds.errors import CannotMeasureError
from lightning_bounds.isolation.model import storage_address
from lightning_bounds.isolation.state import preserved
from lightning_bounds.quantities.classes import ClassTags
from lightning_bounds.sampling.loaders import batch_size_of, reading
from lightning_bounds.targets.labels import SOFT_LABELS, SoftLabelsError

_DROPS_ROWS = (
    "The step does not score each example once: {} examples gave {} labels. Leave out the examples that it ignores, "
    "or pass a `batch_fn=` that gives one label per example."
)


@dataclass
class Examples:
    """A supersample, pair after pair. Its labels are read once, for all runs."""

    loader: DataLoader[Any]
    training_loader: DataLoader[Any]
    keys: list[int]
    labels: Tensor | None = None

    def read_labels(self, measurement: Measurement) -> Tensor:
        if self.labels is None:
            labels = self._labels_one_by_one(self.loader, measurement)
            is_other_data = self.training_loader.dataset is not self.loader.dataset
            if is_other_data and not torch.equal(labels, self._labels_one_by_one(self.training_loader, measurement)):
                raise CannotMeasureError(
                    "`clean_dataset` has other labels than `dataset`. Both must hold the same examples in one order."
                )
            self.labels = labels
        return self.labels

    def _labels_one_by_one(self, loader: DataLoader[Any], measurement: Measurement) -> Tensor:
        """No sorting of a batch can move these. Each example comes twice, which keeps `squeeze()` harmless."""
        labels = []
        with reading(loader, [[key, key] for key in self.keys]) as batches:
            for batch in batches:
                found = measurement.call.labels_of(trainer_access.transferred(measurement.trainer, batch)).tolist()
                if len(found) != 2:
                    raise CannotMeasureError(_DROPS_ROWS.format(2, len(found)))
                labels.append(found[0])
        return torch.tensor(labels, device="cpu")

    def predict(self, measurement: Measurement) -> tuple[Tensor, int]:
        """The predicted classes, and how many the model has."""
        size, predictions = batch_size_of(self.loader), []
        chunks = [self.keys[start : start + size] for start in range(0, len(self.keys), size)]
        with measurement.evaluating(), preserved(seed=0):
            expected = self.read_labels(measurement).split(size)
            with reading(self.loader, chunks) as batches:
                for batch, own_labels in zip(batches, expected, strict=True):
                    logits, labels = measurement.call.classify(trainer_access.transferred(measurement.trainer, batch))
                    if len(labels) != len(own_labels):
                        raise CannotMeasureError(_DROPS_ROWS.format(len(own_labels), len(labels)))
                    if not torch.equal(labels.cpu(), own_labels):
                        raise CannotMeasureError(
                            "A batch's labels are not those of its examples in order, so its predictions cannot be "
                            "matched to the pairs. If the step or `collate_fn` reorders a batch, pass "
                            "`prediction_batch_size=1`. If labels are drawn at each reading, draw them once."
                        )
                    predictions.append(logits.argmax(1).cpu())
        return torch.cat(predictions).to(torch.int16 if logits.shape[1] < 2**15 else torch.int32), logits.shape[1]


class _Predictions(Quantity):
    title = "predictions"
    keys = ()
    works_sharded = True
    in_training_only = True

    def __init__(self, examples: Examples, tags: ClassTags) -> None:
        self._examples, self._tags = examples, tags
        self.by_epoch: dict[int, Tensor] = {}
        self.classes = self.epoch = 0
        self.made_at: tuple[int, int] | None = None

    def check(self, measurement: Measurement) -> tuple[str, ...]:
        # Without a sanity check only training has been seen, and validation may well be plainer.
        awaits_validation = measurement.validates and not measurement.trainer.num_sanity_val_steps
        with suppress(CannotMeasureError) if awaits_validation else nullcontext():
            measurement.call.require_classes()
            if self._examples.labels is None:
                self._predict(measurement)
        return self.keys

    def _predict(self, measurement: Measurement) -> Tensor:
        try:
            predictions, self.classes = self._examples.predict(measurement)
        except SoftLabelsError:
            raise CannotMeasureError(
                f"{SOFT_LABELS} Give hard labels with `batch_fn=` or `clean_collate_fn=`."
            ) from None
        self._tags.require_classes(self.classes)
        return predictions

    def measure(self, measurement: Measurement) -> Reading:
        # Validation comes first, and has any averaged weights in place. The epoch's end must not replace its result.
        if self.made_at != (now := (self.epoch, measurement.trainer.global_step)):
            self.by_epoch[self.epoch] = self._predict(measurement)
            self.made_at = now
        return Reading()


def _fingerprint(module: LightningModule) -> list[float]:
    tensors = [tensor for tensor in (*module.parameters(), *module.buffers()) if storage_address(tensor)]
    return [
        float(tensor.detach().sum(dtype=torch.promote_types(tensor.dtype, torch.float32)).abs()) for tensor in tensors
    ]


class SupersampleRecorder(MeasuringCallback):
    """Unlike a monitor, it ends a run whose predictions are missing, since they are all that the run is for."""

    def __init__(self, options: Options, examples: Examples, tags: ClassTags, notes: Notes) -> None:
        self._predictions = _Predictions(examples, tags)
        super().__init__(options, [self._predictions])
        self._history.notes = notes  # Shared between the runs, so that each thing is said once.
        self._weights_after_epoch: list[float] = []

    @property
    def classes(self) -> int:
        return self._predictions.classes

    def predictions_after(self, epochs: list[int]) -> Tensor:
        """(epochs, pairs, 2). The last are the trained module's, however many epochs it ran."""
        by_epoch = self._predictions.by_epoch
        if not by_epoch:
            raise CannotMeasureError("The Trainer ran no epoch. Check `trainer_options`.")
        last = max(by_epoch)
        return torch.stack([by_epoch[min(epoch, last)].view(-1, 2) for epoch in (*epochs[:-1], last)])

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._predictions.epoch = trainer.current_epoch + 1

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_epoch_end(trainer, pl_module)
        if self._options.schedule.at_validation(trainer.current_epoch):
            self._require_current(trainer)
        self._weights_after_epoch = _fingerprint(pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if _fingerprint(pl_module) != self._weights_after_epoch:  # Averaged or best weights were put in place.
            self._predictions.made_at = None
        self._pass_on(MonitorRun.measure_now, True)
        self._require_current(trainer)

    def _require_current(self, trainer: Trainer) -> None:
        predictions = self._predictions
        if predictions.made_at != (predictions.epoch, trainer.global_step):
            cause = " ".join(note.text for note in self._history.notes.values() if note.kind.is_warning)
            raise CannotMeasureError(f"The run has no predictions after epoch {predictions.epoch}. {cause}")
