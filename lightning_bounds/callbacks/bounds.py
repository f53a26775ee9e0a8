"""The three main monitors in one callback."""

from collections.abc import Callable, Iterable
from typing import Any, Literal

from torch import Tensor

from lightning_bounds.arguments import checked_names
from lightning_bounds.classwise.gaps import ClassGaps
from lightning_bounds.engine.callback import MeasuringCallback
from lightning_bounds.engine.options import PROBE_SIZE, Options
from lightning_bounds.quantities.certified_threat import CertifiedThreat, InputRange
from lightning_bounds.quantities.class_gap.groups import GroupBy, Grouping
from lightning_bounds.quantities.class_gap.quantity import ClassGap, SubtaskWeights
from lightning_bounds.quantities.correlation import Correlation
from lightning_bounds.quantities.gap import Gap
from lightning_bounds.quantities.paths import path_quantities
from lightning_bounds.robustness.threat import PerChannel


class BoundsMonitor(MeasuringCallback):
    """`CrossLayerCorrelationMonitor`, `PathNormMonitor` and `ClassGapMonitor` in one.

    It shares one capture and one pass over the data among them. A quantity that the
    model does not allow is explained once, and the others go on.

    Args:
        class_names, train_loader, probe_size, group_by, group_names, subtask_weights, ignore_index:
            As for `ClassGapMonitor`.
        track_weights, certified_radius, certified_effort, input_range, mean, std: As for `PathNormMonitor`.
        submodule, batch_fn, output_fn, prefix, on_unsupported, summary, report: As for `ClassGapMonitor`.
        every_n_epochs, every_n_train_steps, time_budget, show_images, upload_images: Likewise.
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
        track_weights: bool = True,
        certified_radius: float | None = None,
        certified_effort: float = 1.0,
        input_range: InputRange = "auto",
        mean: PerChannel | None = None,
        std: PerChannel | None = None,
        submodule: str | None = None,
        batch_fn: Callable[[Any], tuple[Any, Any]] | None = None,
        output_fn: Callable[[Any], Tensor] | None = None,
        every_n_epochs: int | None = None,
        every_n_train_steps: int | None = None,
        prefix: str = "",
        on_unsupported: Literal["raise", "warn"] = "warn",
        summary: bool = True,
        report: bool = True,
        time_budget: float | None = None,
        show_images: bool = True,
        upload_images: bool = False,
    ) -> None:
        class_names = checked_names("class_names", class_names)
        self._class_gap = ClassGap(class_names, Grouping(group_by, group_names), subtask_weights)
        allowed = CertifiedThreat(certified_radius, certified_effort, input_range, mean, std)
        paths = path_quantities(track_weights, allowed, class_names)
        super().__init__(Options.among(locals()), [Correlation(), *paths, Gap(self._class_gap)])

    @property
    def class_gaps(self) -> ClassGaps | None:
        """The last class gap in this process, for every class."""
        return self._class_gap.latest
