"""Per-class generalization gaps during training."""

from collections.abc import Callable, Iterable
from typing import Any, Literal

from torch import Tensor

from lightning_bounds.classwise.gaps import ClassGaps
from lightning_bounds.engine.callback import MeasuringCallback
from lightning_bounds.engine.options import PROBE_SIZE, Options
from lightning_bounds.quantities.class_gap.groups import GroupBy, Grouping
from lightning_bounds.quantities.class_gap.quantity import ClassGap, SubtaskWeights
from lightning_bounds.quantities.gap import Gap


class ClassGapMonitor(MeasuringCallback):
    """Logs each class's validation error and loss minus its training error and loss, with 95% intervals.

    Also its recall and specificity gaps, and which classes differ from the typical one by more than chance. These are
    measurements. Both splits are measured in eval mode on the same weights. Targets may be one class per example,
    several labels per example, or a class per pixel or token; the last get no intervals. A regression gets the gap in
    its step's own loss.

    `findings` says which classes are in trouble and why, and `examples` gives the results for single examples.

    Args:
        class_names: One name per class, in label order. By default a class is logged under its index, and shown under
            the name in the data set's `classes` or the model's `id2label`.
        train_loader: Clean training examples to measure on, all of them; or the name of a method of the DataModule
            or LightningModule that returns their loader. By default, a sample of the Trainer's training data.
        probe_size: The size of that sample, which is fixed and stratified by class. None for the whole training set.
        group_by: Also log the gap of each group. The position or key of the batch's item that holds an integer or a
            string per example, or a function of the batch that returns them.
        group_names: The names of the groups 0, 1, ...
        subtask_weights: Also log the gap of a sub-task: one weight per class, or a dict from some classes' names or
            labels to theirs. They are scaled to add up to 1.
        ignore_index: A label to leave out, where the step's loss does not reveal it.
        submodule: Dotted name of the part of the LightningModule to measure.
        batch_fn: `batch -> (inputs, targets)`, where the step's own way cannot be inferred.
        output_fn: `output -> logits`, likewise.
        every_n_epochs: Measure in every nth epoch. By default, at each validation.
        every_n_train_steps: Measure after every nth optimizer step instead.
        prefix: Put before every key, as it is.
        on_unsupported: Whether what cannot be measured ends the run before training, or is explained once.
        summary: End `fit`, `validate` and `test` with the findings and a short table in the terminal.
        report: At their end or when interrupted, write `bounds_report.html` and `bounds_history.json` into the
            logger's folder. All the Trainer's monitors that have this on share one page.
        time_budget: The share of the run's time that the monitor may take, such as 0.01. It then passes over some of
            the scheduled measurements, but never the first or the last.
        show_images: Write the images that findings list to the loggers and the report. Pass False for private data.
        upload_images: Let those images leave this machine: to W&B, a remote MLflow store or a remote log folder.
    """

    def __init__(
        self,
        *,
        class_names: Iterable[str] | None = None,
        train_loader: Any = None,
        probe_size: int | None = PROBE_SIZE,
        group_by: GroupBy | None = None,
        group_names: Iterable[str] | None = None,
        subtask_weights: SubtaskWeights | None = None,
        ignore_index: int | None = None,
        submodule: str | None = None,
        batch_fn: Callable[[Any], tuple[Any, Any]] | None = None,
        output_fn: Callable[[Any], Tensor] | None = None,
        every_n_epochs: int | None = None,
        every_n_train_steps: int | None = None,
        prefix: str = "",
        on_unsupported: Literal["raise", "warn"] = "raise",
        summary: bool = True,
        report: bool = True,
        time_budget: float | None = None,
        show_images: bool = True,
        upload_images: bool = False,
    ) -> None:
        self._class_gap = ClassGap(class_names, Grouping(group_by, group_names), subtask_weights)
        super().__init__(Options.among(locals()), [Gap(self._class_gap)])

    @property
    def class_gaps(self) -> ClassGaps | None:
        """The last measurement in this process, for every class."""
        return self._class_gap.latest
