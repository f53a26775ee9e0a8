"""Draws the correlations of each layer or pair beside their values by chance."""

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING

import numpy as np

from lightning_bounds.dashboard import drawing
from lightning_bounds.dashboard.records import Record, group_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def beside_chance(record: Record, title: str, panels: Mapping[str, str], marked: Collection[str] = ()) -> "Figure":
    """A panel for each group of keys, under its title, and a row for each layer or pair.

    A grey bar leads from 0 to the value by chance, or covers two standard deviations on either side of 0. The `marked`
    rows stand out in the first panel.
    """
    names = max((list(group_of(record, group)) for group in panels), key=len)
    figure, rows = drawing.new_figure(len(names) + 2, f"{title}, epoch {record['epoch']}"), np.arange(len(names))
    size = min(5, max(2, 80 / len(names)))

    def column(group: str) -> np.ndarray:
        return np.array([record.get(f"{group}/{name}", np.nan) for name in names])

    for axes, (group, label) in zip(figure.subplots(1, len(panels), sharey=True), panels.items(), strict=True):
        spread = np.nan_to_num(2 * column(f"{group}_spread"))
        ends = -spread, spread + np.nan_to_num(column(f"{group}_chance"))
        axes.hlines(rows, *ends, color="0.75", linewidth=min(8, 80 / len(names)), label="by chance")
        axes.plot(column(group), rows, "o", color=drawing.BLUE, ms=size, label="measured")
        axes.set_title(label, fontsize=drawing.SMALL)
        axes.locator_params("x", nbins=2)
        axes.tick_params(labelsize=drawing.SMALL)
    first, values = figure.axes[0], column(next(iter(panels)))
    if beyond := [row for row, name in enumerate(names) if name in marked]:
        first.plot(values[beyond], beyond, "D", color=drawing.VERMILLION, ms=size, label="beyond chance")
    drawing.label_rows(first, drawing.without_common_module(names), np.nan_to_num(values).tolist())
    drawing.legend_below(figure, first, 3)
    return figure
