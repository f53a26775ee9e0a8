"""Adds up the variance that unit noise on the chosen examples would give an optimizer step's gradient."""

from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import distributed

from lightning_bounds.discovery.call import ModelCall
from lightning_bounds.engine import trainer_access
from lightning_bounds.engine.discovery import Discovery
from lightning_bounds.engine.failures import attempt, first_error, is_verdict, result_of
from lightning_bounds.engine.options import Options
from lightning_bounds.engine.ranks import Ranks
from lightning_bounds.engine.steps import WrappedStep, evaluating, without_logging
from lightning_bounds.errors import CannotMeasureError, ConfigurationError
from lightning_bounds.graph.inputs import cloned
from lightning_bounds.isolation.state import preserved
from lightning_bounds.quantities.class_noise.reduction import ReductionObserver
from lightning_bounds.quantities.classes import ClassTags


class NoiseVariance:
    """Lives for one `fit`. The first training step is observed to learn where its labels are."""

    def __init__(
        self, trainer: Trainer, options: Options, classes: list[int], tags: ClassTags, reduction: str | None
    ) -> None:
        self._trainer, self._classes, self._tags, self._reduction = trainer, classes, tags, reduction
        self._ranks = Ranks(trainer)
        self._discovery = Discovery(trainer, options)
        self._losses = ReductionObserver()
        self._step: WrappedStep | None = None
        self._call: ModelCall | None = None
        self._batch_variance = 0.0
        self.variance = 0.0

    def before_step(self, batch: Any) -> None:
        if self._call is not None:
            self._batch_variance = self._variance_of(self._call, batch)  # The step may edit the batch in place.
            return
        self.close()
        self._discovery.observe("training_step", batch)
        if self._reduction is None and not trainer_access.is_compiled(self._trainer):
            self._step = WrappedStep(self._trainer, "training_step", lambda: self._losses)

    def before_backward(self) -> None:
        if self._call is None:
            with without_logging(self._trainer):
                outcome = attempt(self._learn_call)
            if error := first_error(self._ranks.gather(outcome)):
                cause = f"ClassGradientNoise cannot follow the training step. {error}"
                raise type(error)(cause) if is_verdict(error) else error
        # Lightning divides every loss by the full count, also in an epoch's last, shorter window.
        self.variance += self._batch_variance / self._trainer.accumulate_grad_batches**2

    def _learn_call(self) -> None:
        self._discovery.conclude()
        call = result_of(self._discovery.known())
        with evaluating(self._trainer):
            count = call.class_count()
        self._tags.require_classes(count)
        if self._classes[-1] >= count:
            raise ConfigurationError(f"`classes` has {self._classes[-1]}, but the model scores 0 to {count - 1}.")
        if self._losses.doubt is not None:
            raise CannotMeasureError(
                f"It calls {self._losses.doubt}, so an example's share of the loss is not known. Pass "
                '`reduction="mean"` to divide by the number of examples that the loss neither ignores nor masks, or '
                '`reduction="sum"` to divide by nothing.'
            )
        self._batch_variance, self._call = self._variance_of(call, call.first_batch), call

    def _variance_of(self, call: ModelCall, batch: Any) -> float:
        """Of one batch's gradient, if each chosen example's has unit variance."""
        if call.is_inferred:
            labels = call.labels_of(batch).cpu()
        else:  # `batch_fn` may edit the batch, or draw random numbers.
            with preserved(devices=[self._trainer.strategy.root_device]):
                labels = call.labels_of(cloned(batch)).cpu()
        if (ignored := call.require_task().ignore_index) is not None:
            labels = labels[labels != ignored]
        chosen = int(torch.isin(labels, labels.new_tensor(self._classes)).sum())
        return chosen if self._reduction == "sum" else chosen / max(1, len(labels)) ** 2

    def take_variance(self) -> float:
        """Of the gradient that the optimizer gets, which DDP has averaged over the ranks."""
        variance, self.variance = self.variance, 0.0
        if self._ranks.count == 1:
            return variance
        total = torch.tensor(variance, dtype=torch.float64, device=self._trainer.strategy.root_device)
        distributed.all_reduce(total)
        return float(total) / self._ranks.count**2

    def close(self) -> None:
        if self._step is not None:
            self._step.cancel()
        self._discovery.cancel()
