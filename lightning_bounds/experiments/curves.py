"""The gap and bounds of each class and of all together, by epoch, for TensorBoard."""

import math
from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from lightning_bounds.classwise.cmi_results import CmiSummary, with_error_bars
from lightning_bounds.dashboard.layout import band, charted_tag, lines
from lightning_bounds.quantities.classes import MAX_LOGGED_CLASSES, ClassTags

_CHARTED = ("gap", "delta_cmi", "delta_cmi_permuted", "e_cmi", "f_cmi")
_BANDED = ("delta_cmi", "delta_cmi_low", "delta_cmi_high")
_SUFFIX = ".supersample"


def _by_group(summary: CmiSummary) -> dict[str, Tensor]:
    columns = with_error_bars(summary).items()
    return {f"{field.removesuffix('_bound')}_{kind}".rstrip("_"): values for (field, kind), values in columns}


def _tag(group: str, of_class: str | None) -> str:
    return f"supersample_overall/{group}" if of_class is None else f"supersample_{group}/{of_class}"


def _layout(names: list[str]) -> dict[str, dict[str, list[object]]]:
    def together(name: str | None) -> list[object]:
        return lines(_tag(group, name) for group in _CHARTED)

    bands = {name: band("supersample_delta_cmi", f"/{name}") for name in names}
    overall = {"Gap and bounds": together(None), "delta-CMI, with its 95% interval": band(_tag("delta_cmi", None))}
    return {
        "Supersample, all classes": overall,
        "Supersample gap and bounds": {name: together(name) for name in names},
        "Supersample delta-CMI, with its 95% interval": bands,
    }


def write_curves(folder: Path, by_epoch: Mapping[int, tuple[CmiSummary, CmiSummary]], tags: ClassTags) -> None:
    """Write each epoch's summaries by class and overall, replacing earlier curves.

    Of very many classes, only those with the largest final gaps are written.
    """
    from torch.utils.tensorboard import SummaryWriter

    final_gaps = by_epoch[max(by_epoch)][0].mean.gap.nan_to_num(-math.inf)
    classes = sorted(final_gaps.argsort(descending=True, stable=True)[:MAX_LOGGED_CLASSES].tolist())
    earlier = list(folder.glob(f"events.out.tfevents.*{_SUFFIX}"))
    with SummaryWriter(str(folder), purge_step=0, max_queue=1000, filename_suffix=_SUFFIX) as writer:
        writer.add_custom_scalars(_layout([tags[index] for index in classes]))
        for epoch, summaries in by_epoch.items():
            by_class, overall = map(_by_group, summaries)
            for group, values in by_class.items():
                scalars = {_tag(group, tags[index]): float(values[index]) for index in classes}
                scalars[_tag(group, None)] = float(overall[group])
                for tag, value in scalars.items():
                    if math.isfinite(value):
                        for copy in {tag, charted_tag(tag) if group in _CHARTED + _BANDED else tag}:
                            writer.add_scalar(copy, value, epoch)
    for path in earlier:
        path.unlink(missing_ok=True)
