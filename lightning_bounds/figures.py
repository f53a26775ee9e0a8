"""The dashboard's figures. Each is a function of a monitor's `history`, and returns a matplotlib `Figure`."""

from typing import TYPE_CHECKING, Any

import numpy as np

from lightning_bounds.dashboard import drawing
from lightning_bounds.dashboard.chance_panels import beside_chance
from lightning_bounds.dashboard.drawing import MAX_LABELS, SMALL
from lightning_bounds.dashboard.keys import PAIR_JOIN
from lightning_bounds.dashboard.layer_findings import aligned_pairs
from lightning_bounds.dashboard.records import (
    Record,
    Records,
    group_of,
    interval,
    lipschitz_bound,
    shown_name,
    typical_gap,
    with_group,
    worst_first,
)
from lightning_bounds.dashboard.wording import power_of_ten
from lightning_bounds.errors import CannotMeasureError

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

__all__ = [
    "alignment_by_epoch",
    "certified_by_class",
    "class_errors",
    "class_gap_bars",
    "class_gap_by_epoch",
    "confused_pairs",
    "cross_layer_and_chance",
    "lipschitz_growth",
    "lipschitz_l2_growth",
    "signal_by_layer",
    "within_layer_and_chance",
]

_MAX_COLUMNS = 300
_BARS = {
    1: (drawing.VERMILLION, "//", "above typical"),
    0: ("0.7", None, "within noise"),
    -1: (drawing.SKY_BLUE, None, "below typical"),
}


def _records(history: Records, group: str, monitor: str) -> list[Record]:
    if not (records := with_group(history, group)):
        raise CannotMeasureError(
            f"The history has no `{group}/...` values. Pass the `history` of a {monitor} that ran."
        )
    kept = np.linspace(0, len(records) - 1, min(len(records), _MAX_COLUMNS)).round()
    return [records[int(index)] for index in kept]


def _names(records: list[Record], group: str) -> list[str]:
    return list({name: None for record in records[::-1] for name in group_of(record, group)})


def _table(records: list[Record], group: str, names: list[str]) -> Any:
    return np.array([[record.get(key, np.nan) for record in records] for key in (f"{group}/{n}" for n in names)])


def _held_out(record: Record) -> str:
    return "test" if record.get("stage") == "test" else "validation"


def _caveat(record: Record) -> str:
    return "\nTraining is augmented, so its error reads high" * bool(record.get("class_gap_probe/augmented"))


def _gap_title(record: Record) -> str:
    return f"{_held_out(record).capitalize()} minus training error (measurement)"


def _label_classes(axes: "Axes", record: Record, tags: list[str]) -> None:
    drawing.label_rows(axes, [shown_name(record, tag) for tag in tags])


def _paired_bars(axes: "Axes", record: Record, group: str, names: list[str]) -> None:
    """For each name, its share in training above its share in the held-out split."""
    sides = ("train", "training", drawing.SKY_BLUE, -0.2), ("validation", _held_out(record), drawing.VERMILLION, 0.2)
    for split, label, colour, offset in sides:
        shares = [100 * record.get(f"{group}_{split}/{name}", np.nan) for name in names]
        axes.barh(np.arange(len(names)) + offset, shares, 0.4, color=colour, label=label)
    axes.set_xlim(0, max(1.0, axes.get_xlim()[1]))
    axes.xaxis.set_major_formatter("{x:g}%")
    axes.locator_params("x", nbins=4)


def class_errors(history: Records) -> "Figure":
    """Plot each class's latest training and validation error, with the numbers of examples behind them.

    Args:
        history: The `history` of a ClassGapMonitor or a BoundsMonitor.
    Returns: Two bars for each of the 10 classes with the highest validation error.
    """
    record = _records(history, "class_error_validation", "ClassGapMonitor")[-1]
    errors = group_of(record, "class_error_validation")
    tags = sorted(errors, key=lambda tag: -errors[tag])[:MAX_LABELS]
    subject = f"The {MAX_LABELS} highest errors" if len(errors) > MAX_LABELS else "Error by class"
    figure = drawing.new_figure(len(tags), f"{subject} (measurement), epoch {record['epoch']}{_caveat(record)}")
    axes = figure.subplots()
    _paired_bars(axes, record, "class_error", tags)
    _label_classes(axes, record, tags)
    counts = [[record.get(f"class_examples_{split}/{tag}", 0) for split in ("train", "validation")] for tag in tags]
    right = axes.secondary_yaxis("right")
    right.set_ticks(range(len(tags)), [f"{seen:,.0f} | {unseen:,.0f}" for seen, unseen in counts], fontsize=SMALL)
    right.tick_params(length=0)
    right.set_ylabel(f"examples: training | {_held_out(record)}", fontsize=SMALL)
    drawing.legend_below(figure, axes, 2)
    return figure


def confused_pairs(history: Records) -> "Figure":
    """Plot the pairs of classes that the model confuses most.

    Args:
        history: The `history` of a ClassGapMonitor or a BoundsMonitor.
    Returns: For 8 pairs, the share of the first class that is taken for the second, in training and in validation.
    """
    record = _records(history, "class_error_validation", "ClassGapMonitor")[-1]
    sides = [group_of(record, f"class_confusion_{split}") for split in ("train", "validation")]
    if not any(sides):  # Several labels per example have no pairs. Neither has a model without mistakes.
        _records(history, "class_confusion_validation", "ClassGapMonitor")
    pairs = sorted(sides[0] | sides[1], key=lambda pair: -sum(side.get(pair, 0) for side in sides))
    title = f"Most confused: label → prediction, epoch {record['epoch']}{_caveat(record)}"
    figure = drawing.new_figure(len(pairs) + 2, title)
    axes = figure.subplots()
    _paired_bars(axes, record, "class_confusion", pairs)
    names = ([drawing.shortened(shown_name(record, tag), 13) for tag in pair.split(PAIR_JOIN, 1)] for pair in pairs)
    axes.set_yticks(range(len(pairs)), list(map(PAIR_JOIN.join, names)), fontsize=SMALL, parse_math=False)
    axes.set(ylim=(max(1, len(pairs)) - 0.5, -0.5), xlabel="share of the label's examples")
    drawing.legend_below(figure, axes, 2)
    return figure


def class_gap_by_epoch(history: Records) -> "Figure":
    """Plot each class's error gap over time.

    Args:
        history: The `history` of a ClassGapMonitor or a BoundsMonitor.
    Returns: A heat map, worst class first. With more than 10 classes, the worst 10 beside all of them.
    """
    records = _records(history, "class_gap_error", "ClassGapMonitor")
    names = worst_first(records[-1])
    gaps, has_more = 100 * _table(records, "class_gap_error", names), len(names) > MAX_LABELS
    figure = drawing.new_figure(len(names), _gap_title(records[-1]) + _caveat(records[-1]))
    limit = max(1.0, np.nanmax(np.abs(gaps)))
    panels = figure.subplots(1, 1 + has_more, squeeze=False, width_ratios=[2, 1][: 1 + has_more])[0]
    image = drawing.heat_map(panels[0], gaps[:MAX_LABELS], records, limit)
    _label_classes(panels[0], records[-1], names[:MAX_LABELS])
    if has_more:
        drawing.heat_map(panels[1], gaps, records, limit)
        panels[0].set_title(f"the worst {MAX_LABELS}", fontsize=SMALL)
        panels[1].set_title(f"{len(names):,}", fontsize=SMALL)
        panels[1].set(xticks=[], yticks=[], xlabel="")
    figure.colorbar(image, ax=panels, label="gap in points")
    return figure


def class_gap_bars(history: Records) -> "Figure":
    """Plot each class's latest error gap.

    Args:
        history: The `history` of a ClassGapMonitor or a BoundsMonitor.
    Returns: Bars with 95% intervals, which mark the classes that differ from the typical one beyond noise.
    """
    record = _records(history, "class_gap_error", "ClassGapMonitor")[-1]
    ranked = worst_first(record)
    gaps, outliers = group_of(record, "class_gap_error"), group_of(record, "class_gap_outlier")
    names, has_more = ranked[:MAX_LABELS], len(ranked) > MAX_LABELS
    figure = drawing.new_figure(len(names) + 2, f"{_gap_title(record)}, epoch {record['epoch']}{_caveat(record)}")
    panels = figure.subplots(1, 1 + has_more, squeeze=False, width_ratios=[5, 2][: 1 + has_more])[0]
    axes = panels[0]
    for sign, (colour, hatch, label) in _BARS.items():
        if rows := [row for row, name in enumerate(names) if outliers.get(name, 0) == sign]:
            style = {"color": colour, "hatch": hatch, "label": label if "class_gap/outliers" in record else ""}
            axes.barh(rows, [100 * gaps[names[row]] for row in rows], 0.7, edgecolor="white", **style)
    ends = {row: found for row, name in enumerate(names) if (found := interval(record, "class_gap_error", name))}
    if ends:
        axes.hlines(list(ends), *(100 * np.array(list(ends.values())).T), color="black", label="95% interval")
    axes.axvline(0, color="black", linewidth=0.6)
    typical = 100 * record.get("class_gap_typical/error", typical_gap(list(gaps.values())))
    axes.axvline(typical, color="0.3", linestyle="--", label=f"typical class {typical:+.1f}")
    axes.use_sticky_edges = False
    _label_classes(axes, record, names)
    axes.set_xlabel(f"gap in points{f', worst {MAX_LABELS}' * has_more}")
    drawing.legend_below(figure, axes, 3)
    if has_more:
        panels[1].hist(100 * np.array(list(gaps.values())), 15, color="0.7")
        panels[1].axvline(typical, color="0.3", linestyle="--")
        panels[1].set(xlabel=f"of {len(ranked):,}", yticks=[])
        panels[1].locator_params("x", nbins=2)
    return figure


def certified_by_class(history: Records) -> "Figure":
    """Plot each class's latest accuracy: clean, under attack, and certified.

    Args:
        history: The `history` of a PathNormMonitor or a BoundsMonitor with a `certified_radius`.
    Returns: Bars in front of each other, least certified class first. With more than 10 classes, the worst 10.
    """
    record = _records(history, "certified_accuracy", "PathNormMonitor with a `certified_radius`")[-1]
    certified = group_of(record, "certified_accuracy")
    names = sorted(certified, key=certified.__getitem__)[:MAX_LABELS]
    subject = f"The {MAX_LABELS} least certified classes" if len(certified) > MAX_LABELS else "Accuracy by class"
    figure = drawing.new_figure(len(names), f"{subject}, epoch {record['epoch']}")
    axes = figure.subplots()
    for group, colour, height, label in (
        ("certified_clean_accuracy", "0.75", 0.8, "clean (measurement)"),
        ("certified_attacked_accuracy", drawing.ORANGE, 0.6, "under attack (measurement)"),
        ("certified_accuracy", drawing.BLUE, 0.4, "certified (bound)"),
    ):
        if shares := group_of(record, group):
            widths = [100 * shares.get(name, np.nan) for name in names]
            axes.barh(range(len(names)), widths, height, color=colour, label=label)
    _label_classes(axes, record, names)
    axes.set(xlabel="accuracy in percent", xlim=(0, 100))
    drawing.legend_below(figure, axes, 2)
    return figure


def alignment_by_epoch(history: Records) -> "Figure":
    """Plot the alignment of each pair of adjacent layers over time.

    Args:
        history: The `history` of a CrossLayerCorrelationMonitor or a BoundsMonitor.
    Returns: A heat map with a row for each pair, from the input down.
    """
    records = _records(history, "cross_layer_alignment", "CrossLayerCorrelationMonitor")
    names = _names(records, "cross_layer_alignment")
    values = _table(records, "cross_layer_alignment", names)
    figure = drawing.new_figure(len(names), "Alignment of adjacent layers (diagnostic)")
    axes = figure.subplots()
    image = drawing.heat_map(axes, values, records, max(0.1, np.nanmax(np.abs(values))))
    drawing.label_rows(axes, drawing.without_common_module(names), np.nanmax(values, 1).tolist())
    axes.set_ylabel("from the input down")
    figure.colorbar(image, ax=axes, label="0 is chance, 1 is aligned")
    return figure


def cross_layer_and_chance(history: Records) -> "Figure":
    """Plot each pair's latest alignment, Pearson correlation and KL term beside their values by chance.

    Args:
        history: The `history` of a CrossLayerCorrelationMonitor or a BoundsMonitor.
    Returns: A row for each pair. Grey bars show two standard deviations under shuffles, or the KL's mean.
    """
    last = _records(history, "cross_layer_pearson", "CrossLayerCorrelationMonitor")[-1]
    panels = {"cross_layer_alignment": "alignment", "cross_layer_pearson": "Pearson", "cross_layer_kl": "KL"}
    aligned = aligned_pairs(with_group(history, "cross_layer_pearson"))
    return beside_chance(last, "Adjacent layers (diagnostic)", panels, aligned)


def within_layer_and_chance(history: Records) -> "Figure":
    """Plot each layer's latest mean cosine between units and its KL term beside their values by chance.

    Args:
        history: The `history` of a CrossLayerCorrelationMonitor or a BoundsMonitor.
    Returns: A row for each layer. Grey bars end at the values under shuffled signs.
    """
    last = _records(history, "within_layer_correlation", "CrossLayerCorrelationMonitor")[-1]
    panels = {"within_layer_correlation": "mean |cosine|", "within_layer_kl": "KL"}
    return beside_chance(last, "Units of one layer (diagnostic)", panels)


def lipschitz_growth(history: Records) -> "Figure":
    """Plot the factor by which each layer raises the Lipschitz bound. The factors multiply to the bound.

    Args:
        history: The `history` of a PathNormMonitor or a BoundsMonitor.
    Returns: A bar for each layer at the last measurement, with a mark for the first.
    """
    records = _records(history, "lipschitz_log10_growth", "PathNormMonitor")
    bound_name = "bound" if "lipschitz/log10_upper" in records[-1] else "bound on the data's box"
    ends = {bound_name: lipschitz_bound(records[-1]), "measured slope": records[-1].get("lipschitz/log10_measured")}
    return _growth_bars(records, "lipschitz_log10_growth", "Lipschitz bound", ends)


def lipschitz_l2_growth(history: Records) -> "Figure":
    """Plot the factor by which each layer raises the l2 Lipschitz bound. The factors multiply to the bound.

    Args:
        history: The `history` of a PathNormMonitor or a BoundsMonitor, on a model that has a path-norm.
    Returns: A bar for each layer at the last measurement, with a mark for the first.
    """
    records = _records(history, "lipschitz_l2_log10_growth", "PathNormMonitor")
    keys = {"bound": "lipschitz_l2/log10_upper", "measured slope": "lipschitz_l2/log10_measured"}
    ends = {name: records[-1].get(key) for name, key in keys.items()}
    return _growth_bars(records, "lipschitz_l2_log10_growth", "l2 Lipschitz bound", ends)


def _growth_bars(records: list[Record], group: str, title: str, ends: dict[str, float | None]) -> "Figure":
    first, last = (group_of(records[index], group) for index in (0, -1))
    totals = [f"{name} {power_of_ten(value)}" for name, value in ends.items() if value is not None]
    figure = drawing.new_figure(len(last) + 2, f"Where the {title} grows (diagnostic)\n{', '.join(totals)}")
    axes, rows = figure.subplots(), range(len(last))
    axes.barh(rows, list(last.values()), 0.7, color=drawing.BLUE, label=f"epoch {records[-1]['epoch']}")
    if len(records) > 1:
        size, label = min(10, 110 / len(last)), f"epoch {records[0]['epoch']}"
        at_first = [first.get(name, np.nan) for name in last]
        axes.plot(at_first, rows, "|", color=drawing.ORANGE, ms=size, mew=2, label=label)
    axes.axvline(0, color="black", linewidth=0.6)
    drawing.label_rows(axes, drawing.without_common_module(list(last)), list(last.values()))
    axes.set(xlabel="log10 of the layer's factor", ylabel="from the input down")
    drawing.legend_below(figure, axes, 2)
    return figure


def signal_by_layer(history: Records) -> "Figure":
    """Plot variance, correlation and gradient size along the depth.

    Args:
        history: The `history` of a SignalPropagationMonitor.
    Returns: Three panels, with the first and the last measurement and the theory's prediction for the start.
    """
    records = _records(history, "signal_log10_variance", "SignalPropagationMonitor")
    figure = drawing.new_figure(8, "Do signals survive the depth? (measurement)")
    names = _names(records, "signal_log10_variance")
    titles = {
        "log10_variance": "log10\nvariance",
        "correlation": "cosine of two\nexamples",
        "log10_gradient": "log10\ngradient²",
    }
    curves = [(records[0], "", f"step {records[0]['step']}", drawing.BLUE, "-")]
    if len(records) > 1:
        curves.append((records[-1], "", f"step {records[-1]['step']}", drawing.VERMILLION, "--"))
    curves.append((records[0], "_predicted", "theory at the start", "black", ":"))
    for axes, (name, title) in zip(figure.subplots(1, 3), titles.items(), strict=True):
        for record, suffix, label, colour, style in curves:
            if found := group_of(record, f"signal_{name}{suffix}"):
                values = [found.get(layer, np.nan) for layer in names]
                marker = "." if len(names) < 30 else ""
                axes.plot(range(1, len(names) + 1), values, style, marker=marker, color=colour, label=label)
        low, high = axes.get_ylim()
        least_height = 1.0 if name == "correlation" else 2.0  # So that a flat curve looks flat.
        margin = max(0.0, least_height - (high - low)) / 2
        axes.set(xlim=(0.5, len(names) + 0.5), ylim=(low - margin, high + margin))
        is_complete = len(group_of(records[-1], f"signal_{name}")) == len(names)
        axes.set_title(title + "\n(where defined)" * (not is_complete), fontsize=SMALL)
        axes.set_xlabel("layer")
        axes.locator_params("x", integer=True, nbins=2)
        axes.tick_params(labelsize=SMALL)
    drawing.legend_below(figure, figure.axes[0], 3)
    return figure
