"""What the figures share: colours that colour-blind readers can tell apart, and labels that stay legible."""

import textwrap
from collections.abc import Sequence
from itertools import takewhile
from typing import TYPE_CHECKING, Any

import numpy as np

from lightning_bounds.dashboard.records import Record

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Okabe and Ito's palette.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#E69F00", "#CC79A7", "#56B4E9", "#000000", "#F0E442")
BLUE, VERMILLION, _, ORANGE, _, SKY_BLUE = COLOURS[:6]
# TensorBoard first shows an image about 350 pixels wide, and in Time Series 215 high. At that width a
# point of these figures is 1.1 pixels, so no text may be smaller than SMALL, and only so many rows can be named.
SMALL = 9
MAX_LABELS = 10
_WIDTH_IN_INCHES, _DOTS_PER_INCH = 4.375, 160
_LABEL_LENGTH, _TITLE_LENGTH = 20, 58


def new_figure(rows: int, title: str) -> "Figure":
    """A figure for this many labelled rows, on which matplotlib's default font sizes are legible in TensorBoard."""
    from matplotlib.figure import Figure

    size = _WIDTH_IN_INCHES, 2.25 + 0.05 * min(rows, MAX_LABELS)
    figure = Figure(figsize=size, dpi=_DOTS_PER_INCH, layout="constrained")
    lines = (textwrap.fill(line, _TITLE_LENGTH) for line in title.splitlines())
    figure.suptitle("\n".join(lines), fontsize=10, parse_math=False)
    return figure


def legend_below(figure: "Figure", axes: "Axes", columns: int) -> None:
    spacing: dict[str, Any] = {"handlelength": 1.2, "handletextpad": 0.4, "columnspacing": 1, "labelspacing": 0.1}
    place: dict[str, Any] = {"loc": "outside lower center", "borderpad": 0, "borderaxespad": 0.1, "frameon": False}
    handles, labels = axes.get_legend_handles_labels()
    figure.legend(handles, labels, ncols=columns, fontsize=SMALL, **spacing, **place)


def shortened(name: str, length: int = _LABEL_LENGTH) -> str:
    half = length // 2
    return name if len(name) <= length else f"{name[: length - half - 1]}…{name[-half:]}"


def without_common_module(names: Sequence[str]) -> list[str]:
    """Long layer and pair names without the module that holds them all."""
    levels = zip(*(part.split(".")[:-1] for name in names for part in name.split("-")), strict=False)
    common = "".join(f"{level[0]}." for level in takewhile(lambda level: len(set(level)) == 1, levels))
    if max(map(len, names)) <= _LABEL_LENGTH:
        return list(names)
    return ["-".join(part.removeprefix(common) for part in name.split("-")) for name in names]


def label_rows(axes: "Axes", names: Sequence[str], importance: Sequence[float] | None = None) -> None:
    """Names from the top down. Where not all fit, the most important ones that keep their distance."""
    spacing, chosen = len(names) / MAX_LABELS, list[int]()
    for row in sorted(range(len(names)), key=lambda row: -importance[row] if importance else row):
        if all(abs(row - other) >= spacing for other in chosen):
            chosen.append(row)
    chosen.sort()
    axes.set_yticks(chosen, [shortened(names[row]) for row in chosen], fontsize=SMALL, parse_math=False)
    axes.set_ylim(len(names) - 0.5, -0.5)


def heat_map(axes: "Axes", values: Any, records: Sequence[Record], limit: float) -> Any:
    """Rows over time, red above 0 and blue below. Missing values are grey."""
    from matplotlib import colormaps
    from matplotlib.ticker import MaxNLocator

    colours = colormaps["RdBu_r"].with_extremes(bad="0.6")
    image = axes.imshow(np.ma.masked_invalid(values), colours, aspect="auto", vmin=-limit, vmax=limit)
    image.set_interpolation("nearest" if len(values) < 300 else "antialiased")
    unit = "epoch" if len({record["epoch"] for record in records}) == len(records) else "step"
    ticks = MaxNLocator(3, integer=True, min_n_ticks=1).tick_values(0, max(1, len(records) - 1))
    columns = [int(tick) for tick in ticks if 0 <= tick < len(records)]
    axes.set_xticks(columns, [str(records[column][unit]) for column in columns])
    axes.set_xlabel(unit)
    return image
