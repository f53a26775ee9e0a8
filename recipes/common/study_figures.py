"""The correlation study's figures."""

from collections.abc import Sequence
from statistics import fmean

from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from common.study_tables import GAPS, Row, grouped, twins

_MARKERS = "osD^vP*X"


def _training(beta: float, penalty: float = 0.0) -> str:
    return (f"TRADES {beta:g}" if beta else "natural") + (" + penalty" if penalty else "")


def pairs_over_time(curves: Sequence[Row]) -> Figure:
    """A panel per depth and kind of training. A line is the mean over the seeds, and its band their range."""
    depths, arms = list(grouped(curves, "depth")), list(grouped(curves, "penalty", "beta"))
    figure = Figure(figsize=(2.2 * len(arms) + 1.5, 2 * len(depths) + 0.6), layout="constrained")
    grid = figure.subplots(len(depths), len(arms), sharex=True, sharey=True, squeeze=False)
    for (depth, penalty, beta, pair), rows in grouped(curves, "depth", "penalty", "beta", "pair").items():
        axes = grid[depths.index((depth,)), arms.index((penalty, beta))]
        by_epoch = {epoch: [row["alignment"] for row in found] for (epoch,), found in grouped(rows, "epoch").items()}
        mean, low, high = ([reduce(values) for values in by_epoch.values()] for reduce in (fmean, min, max))
        colour = f"C{(pair - 1) % 8}"
        axes.plot(list(by_epoch), mean, color=colour, label=f"{pair} and {pair + 1}")
        axes.fill_between(list(by_epoch), low, high, color=colour, alpha=0.2, linewidth=0)
    for axes, (penalty, beta) in zip(grid[0], arms, strict=True):
        axes.set_title(_training(beta, penalty), fontsize="medium")
    for axes, (depth,) in zip(grid[:, 0], depths, strict=True):
        axes.set_ylabel(f"alignment, {depth} layers")
    figure.supxlabel("epoch", fontsize="medium")
    figure.legend(*grid[-1, 0].get_legend_handles_labels(), title="layers", loc="outside right center")
    return figure


def gaps_against_alignment(runs: Sequence[Row]) -> Figure:
    """A point per run. A line leads from a run to its twin with the penalty."""
    depths, betas = (sorted({run[name] for run in runs}) for name in ("depth", "beta"))
    colours = {depth: f"C{index % 8}" for index, depth in enumerate(depths)}
    markers = {beta: _MARKERS[index % len(_MARKERS)] for index, beta in enumerate(betas)}
    figure = Figure(figsize=(11, 4.2), layout="constrained")
    for axes, gap in zip(figure.subplots(1, len(GAPS)), GAPS, strict=True):
        for pair in twins(runs):
            axes.plot([r["alignment"] for r in pair], [100 * r[gap] for r in pair], color="grey", linewidth=0.5)
        for run in runs:
            colour, marker = colours[run["depth"]], markers[run["beta"]]
            fill = "none" if run["penalty"] else colour
            axes.plot(run["alignment"], 100 * run[gap], marker=marker, color=colour, markerfacecolor=fill)
        axes.set(xlabel="mean alignment", ylabel=f"{gap} (points)")
    entries = [Line2D([], [], color=colour, linewidth=6, label=f"{d} layers") for d, colour in colours.items()]
    entries += [Line2D([], [], color="black", marker=m, linestyle="", label=_training(b)) for b, m in markers.items()]
    entries.append(Line2D([], [], color="grey", marker="o", markerfacecolor="none", label="with the penalty"))
    figure.legend(handles=entries, loc="outside right center")
    return figure
