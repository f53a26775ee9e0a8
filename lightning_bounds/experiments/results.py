"""The gathered runs of a supersample experiment, and their bounds."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_bounds.arguments import plain_values
from lightning_bounds.classwise.cmi import Metric, class_cmi_bounds, group_cmi_bounds
from lightning_bounds.classwise.cmi_inputs import checked_count, checked_indices, checked_probabilities
from lightning_bounds.classwise.cmi_results import CmiSummary
from lightning_bounds.experiments.curves import write_curves
from lightning_bounds.experiments.records import RecordError, RunRecord, read_folders
from lightning_bounds.quantities.classes import ClassTags


@dataclass(frozen=True)
class Supersample:
    """The runs on one draw of the pairs.

    `indices`, into the data set, and `labels` are (pairs, 2). `masks` is (runs, pairs), and `predictions` is
    (epochs, runs, pairs, 2).
    """

    indices: Tensor
    labels: Tensor
    masks: Tensor
    predictions: Tensor

    @classmethod
    def of(cls, runs: Sequence[RunRecord]) -> "Supersample":
        masks, predictions = np.stack([run.mask for run in runs]), np.stack([run.predictions for run in runs], 1)
        return cls(*map(torch.from_numpy, (runs[0].indices, runs[0].labels, masks, predictions)))


@dataclass(frozen=True)
class SupersampleResults:
    """All runs of an experiment. Predictions were recorded after each number of finished epochs in `epochs`."""

    supersamples: tuple[Supersample, ...]
    epochs: tuple[int, ...]
    class_names: tuple[str, ...]
    dataset_size: int

    @classmethod
    def of(cls, records: Iterable[RunRecord], class_names: Iterable[str] | None) -> "SupersampleResults":
        ordered = sorted(records, key=lambda record: (record.supersample, record.run))
        by_supersample = {index: list(runs) for index, runs in groupby(ordered, lambda record: record.supersample)}
        single = [index for index, runs in by_supersample.items() if len(runs) < 2]
        if len(single) == len(by_supersample):
            raise RecordError(f"Bounds need 2 runs of one supersample, and {len(ordered)} records were found in all.")
        if single:
            warnings.warn(f"The supersamples {single} have only one run so far, and are left out.", stacklevel=3)
        first = ordered[0]
        tags = ClassTags(class_names)
        tags.require_classes(first.classes)
        return cls(
            tuple(Supersample.of(runs) for runs in by_supersample.values() if len(runs) > 1),
            tuple(first.epochs.tolist()),
            tuple(map(str, range(first.classes) if tags.names is None else tags.names)),
            first.settings["dataset size"],
        )

    def _runs_after(self, epoch: int | None) -> list[tuple[Tensor, Tensor, Tensor]]:
        if epoch is not None and epoch not in self.epochs:
            raise ValueError(f"Predictions were recorded after the epochs {list(self.epochs)}, not after {epoch!r}.")
        position = -1 if epoch is None else self.epochs.index(epoch)
        return [(part.predictions[position], part.labels, part.masks) for part in self.supersamples]

    def class_bounds(
        self, *, epoch: int | None = None, metric: Metric = "error", class_probabilities: Any = None
    ) -> CmiSummary:
        """Each class's gap and bounds after `epoch` epochs; by default, at the end. See `class_cmi_bounds`."""
        known = {"num_classes": len(self.class_names), "class_probabilities": plain_values(class_probabilities)}
        return CmiSummary.of([class_cmi_bounds(*runs, metric=metric, **known) for runs in self._runs_after(epoch)])

    def overall_bounds(self, *, epoch: int | None = None) -> CmiSummary:
        """The gap over all examples, and the bounds on it that follow from the classes' ones."""
        return CmiSummary.of([bounds.overall() for bounds in self.class_bounds(epoch=epoch).each])

    def group_bounds(self, groups: Any, *, epoch: int | None = None, group_probabilities: Any = None) -> CmiSummary:
        """Each group's gap and bounds. `groups` has a number for each example of the data set, or -1 for none."""
        groups = checked_indices("groups", groups, (self.dataset_size,), low=-1)
        probabilities = checked_probabilities("group_probabilities", group_probabilities, is_whole=False)
        count = checked_count("num_groups", None, groups, probabilities)
        bounds_of = partial(group_cmi_bounds, num_groups=count, group_probabilities=probabilities)
        parts = zip(self._runs_after(epoch), self.supersamples, strict=True)
        return CmiSummary.of([bounds_of(*runs, groups[part.indices.numpy()]) for runs, part in parts])

    def subtask_bounds(
        self,
        subtask_weights: Sequence[float] | Tensor | Mapping[Any, float],
        *,
        epoch: int | None = None,
        class_probabilities: Any = None,
    ) -> CmiSummary:
        """The gap and bounds of a reweighted task, from one weight per class or a dict by class name or label."""
        subtask_weights = plain_values(subtask_weights)
        if isinstance(subtask_weights, Mapping):
            tags, classes = ClassTags(self.class_names), range(len(self.class_names))
            by_label = {tags.index_of(name): weight for name, weight in subtask_weights.items()}
            subtask_weights = [by_label.pop(label, 0.0) for label in classes]
            if by_label:
                raise ValueError(f"`subtask_weights` names {list(by_label)}, but the classes are 0 to {classes[-1]}.")
        by_class = self.class_bounds(epoch=epoch, class_probabilities=class_probabilities)
        return CmiSummary.of([bounds.subtask(subtask_weights) for bounds in by_class.each])

    def write_tensorboard(self, folder: str | Path) -> None:
        """Write the gaps, bounds and error bars by epoch, replacing what this wrote into the folder before."""
        by_epoch = {epoch: (self.class_bounds(epoch=epoch), self.overall_bounds(epoch=epoch)) for epoch in self.epochs}
        write_curves(Path(folder), by_epoch, ClassTags(self.class_names))


def gather_supersamples(*folders: str | Path, class_names: Iterable[str] | None = None) -> SupersampleResults:
    """Read the finished runs of one `SupersampleExperiment`, without its data or its model.

    Args:
        folders: The folders that its jobs wrote to.
        class_names: One name per class, in label order.
    Returns: The runs, with methods that compute their gaps and bounds.
    """
    if missing := [str(folder) for folder in folders if not Path(folder).is_dir()]:
        raise RecordError(f"There is no folder {', '.join(missing)}. Pass the `folder` of a SupersampleExperiment.")
    return SupersampleResults.of(read_folders(map(Path, folders)).values(), class_names)
