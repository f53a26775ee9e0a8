"""Each class's gap and bounds by epoch, for TensorBoard."""

import math
from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from lightning_bounds.classwise.cmi_results import CmiSummary
from lightning_bounds.dashboard.layout import charted_tag, lines
from lightning_bounds.quantities.classes import MAX_LOGGED_CLASSES, ClassTags

_BOUNDS = ("delta_cmi", "e_cmi", "f_cmi")
_CHARTED = ("gap", "delta_cmi", "delta_cmi_permuted", "e_cmi", "f_cmi")
_SUFFIX = ".supersample"


def _by_group(summary: CmiSummary) -> dict[str, Tensor]:
    groups = {"gap": summary.mean.gap, "gap_spread": summary.spread.gap}
    for name in _BOUNDS:
        for suffix, bounds in (("", summary.mean), ("_spread", summary.spread), ("_permuted", summary.mean.permuted)):
            groups[name + suffix] = getattr(bounds, f"{name}_bound")
    return groups


def write_curves(folder: Path, by_epoch: Mapping[int, CmiSummary], tags: ClassTags) -> None:
    """Write the curves, replacing earlier ones. Of very many classes, only those with the largest final gaps."""
    from torch.utils.tensorboard import SummaryWriter

    final_gaps = by_epoch[max(by_epoch)].mean.gap.nan_to_num(-math.inf)
    classes = sorted(final_gaps.argsort(descending=True, stable=True)[:MAX_LOGGED_CLASSES].tolist())
    earlier = list(folder.glob(f"events.out.tfevents.*{_SUFFIX}"))
    with SummaryWriter(str(folder), purge_step=0, max_queue=1000, filename_suffix=_SUFFIX) as writer:
        charts = {tags[index]: lines(f"supersample_{group}/{tags[index]}" for group in _CHARTED) for index in classes}
        writer.add_custom_scalars({"Supersample gap and bounds": charts})
        for epoch, summary in by_epoch.items():
            for group, values in _by_group(summary).items():
                for index in classes:
                    if math.isfinite(value := float(values[index])):
                        tag = f"supersample_{group}/{tags[index]}"
                        for copy in {tag, charted_tag(tag) if group in _CHARTED else tag}:
                            writer.add_scalar(copy, value, epoch)
    for path in earlier:
        path.unlink(missing_ok=True)
