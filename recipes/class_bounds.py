"""How do each class's gap and its supersample bounds change with the training-set size and with label noise?"""

import math
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from scipy.stats import spearmanr
from torch import Tensor

from common import data, models
from common.options import Count, RecipeError, Run, main
from common.small_runs import Sliced, loader_options, new_module
from lightning_bounds import ConfigurationError, RecordError, SupersampleExperiment
from lightning_bounds.classwise.cmi_results import CmiSummary, with_error_bars

BOUNDS = {"delta-CMI": "delta_cmi_bound", "e-CMI": "e_cmi_bound", "f-CMI": "f_cmi_bound"}
OVERALL_COLUMNS = ("low", "high", "permuted", "p-value")
Columns = dict[str, Tensor]
# Both by label noise and training-set size.
Summaries = dict[tuple[float, int], CmiSummary]
Tables = dict[tuple[float, int], Columns]


def with_label_noise(labels: Tensor, share: float, classes: int, seed: int) -> Tensor:
    """That share of the labels is moved to another class, once, so held-out labels are as noisy as training labels."""
    generator = torch.Generator().manual_seed(seed)
    is_moved = torch.rand(len(labels), generator=generator) < share
    return (labels + is_moved * torch.randint(1, classes, labels.shape, generator=generator)) % classes


def rank_correlation(values: Tensor, gaps: Tensor) -> float:
    return float(spearmanr(values, gaps, nan_policy="omit").statistic)


def columns_of(summary: CmiSummary) -> Columns:
    """The gap and each bound, with their spread over supersamples, baseline, 95% interval over runs and p-value."""
    titles = {field: title for title, field in {"gap": "gap", **BOUNDS}.items()}
    return {
        f"{titles[field]} {kind.replace('_', '-')}".strip(): values
        for (field, kind), values in with_error_bars(summary).items()
    }


def class_rows(tables: Tables, names: Sequence[str]) -> list[dict[str, Any]]:
    rows = []
    for ((noise, size), columns), (index, name) in product(tables.items(), enumerate(names)):
        values = {title: float(column[index]) for title, column in columns.items()}
        rows.append({"label noise": noise, "size": size, "class": name, **values})
    return rows


def overall_rows(summaries: Summaries) -> list[dict[str, Any]]:
    rows = []
    for (noise, size), summary in summaries.items():
        columns = columns_of(CmiSummary.of([bounds.overall() for bounds in summary.each]))
        for title in ("gap", *BOUNDS):
            values = {name: float(columns.get(f"{title} {name}", math.nan)) for name in OVERALL_COLUMNS}
            rows.append({"label noise": noise, "size": size, "of": title, "value": float(columns[title]), **values})
    return rows


def correlation_rows(summaries: Summaries) -> list[dict[str, Any]]:
    rows = []
    for ((noise, size), summary), (title, field) in product(summaries.items(), BOUNDS.items()):
        gap, bound, permuted = summary.mean.gap, getattr(summary.mean, field), getattr(summary.mean.permuted, field)
        rows.append(
            {
                **{"label noise": noise, "size": size, "bound": title, "mean gap": float(gap.nanmean())},
                **{"mean bound": float(bound.nanmean()), "mean permuted": float(permuted.nanmean())},
                **{"Spearman": rank_correlation(bound, gap), "Spearman permuted": rank_correlation(permuted, gap)},
            }
        )
    return rows


def size_figure(tables: Tables, noise: float, names: Sequence[str]) -> Figure:
    sizes = [size for level, size in tables if level == noise]
    figure = Figure(figsize=(13, 1 + 2.5 * (rows := -(-len(names) // 5))), layout="constrained")
    panels = figure.subplots(rows, 5, sharex=True, sharey=True, squeeze=False).flatten()
    for index, (axes, name) in enumerate(zip(panels, names, strict=False)):
        own = {title: [float(tables[noise, size][title][index]) for size in sizes] for title in tables[noise, sizes[0]]}
        for title, colour in zip(("gap", *BOUNDS), ("black", "C0", "C1", "C2"), strict=True):
            axes.errorbar(
                sizes, own[title], own[f"{title} spread"], color=colour, marker="o", markersize=3, label=title
            )
            axes.fill_between(sizes, own[f"{title} low"], own[f"{title} high"], color=colour, alpha=0.15, linewidth=0)
            if title != "gap":
                axes.plot(
                    sizes, own[f"{title} permuted"], color=colour, linestyle=":", label=f"{title}, permuted masks"
                )
                by_chance = [
                    v if p > 0.05 else math.nan for v, p in zip(own[title], own[f"{title} p-value"], strict=True)
                ]
                axes.plot(sizes, by_chance, "o", color=colour, markerfacecolor="white", zorder=3)
        axes.set_title(name, parse_math=False)
        axes.set_xscale("log")
        axes.set_xticks(sizes, [f"{size:,}" for size in sizes])
        axes.set_xticks([], minor=True)
    for axes in panels[len(names) :]:
        axes.set_visible(False)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center")
    figure.suptitle(
        f"Label noise {noise:.0%}. Bands: 95% intervals over runs. Bars: standard deviations over supersamples. "
        "Hollow: p above 0.05"
    )
    figure.supxlabel("training examples")
    figure.supylabel("held-out minus training error")
    return figure


def scatter_figure(summaries: Summaries) -> Figure:
    noises = list(dict.fromkeys(noise for noise, _ in summaries))
    figure = Figure(figsize=(12, 0.5 + 3.5 * len(noises)), layout="constrained")
    panels = figure.subplots(len(noises), len(BOUNDS), squeeze=False)
    for axes, (noise, (title, field)) in zip(panels.flat, product(noises, BOUNDS.items()), strict=True):
        for position, size in enumerate(size for level, size in summaries if level == noise):
            mean, colour = summaries[noise, size].mean, f"C{position % 8}"
            axes.scatter(mean.gap, getattr(mean, field), color=colour, s=20, label=f"{size:,} examples")
            axes.scatter(mean.gap, getattr(mean.permuted, field), color=colour, s=20, marker="x", label="permuted")
        axes.axline((0, 0), slope=1, color="grey", linestyle=":", label="bound = gap")
        axes.set(xlabel="a class's gap", ylabel=f"its {title} bound", title=f"label noise {noise:.0%}")
    figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside right center")
    return figure


def class_bounds(
    run: Run,
    sizes: tuple[int, ...] = (250, 750, 2000),
    label_noise: tuple[float, ...] = (0.0, 0.1),
    runs: Count = 16,
    supersamples: Count = 2,
    epochs: Count = 20,
    dataset: data.DatasetName = "fashion-mnist",
    data_dir: Path = Path("data"),
    quick: bool = False,
    model: models.ModelName = "small-mlp",
    image_size: Count = 32,
    batch_size: Count = 128,
    optimizer: models.OptimizerName = "adam",
    learning_rate: float = 3e-3,
) -> None:
    """What to train. A recipe that was stopped goes on from its records in the output folder.

    Args:
        sizes: Training-set sizes; each takes twice as many examples.
        label_noise: Shares of the labels that are moved to another class.
        runs: Runs per supersample.
        supersamples: Draws of the pairs.
        epochs: Passes over the training data.
        dataset: "folder" reads one folder of images per class from --data_dir, into memory.
        data_dir: Where data sets are kept, or the image folder.
        quick: A few short runs on the digits instead.
        model: The network.
        image_size: The side to which a folder's images, and a pretrained network's inputs, are scaled.
        batch_size: Examples per step.
        optimizer: SGD has a momentum of 0.9.
        learning_rate: The optimizer's, for the whole run.
    """
    if quick:
        sizes, runs, supersamples, epochs, dataset = (40, 80), 3, 1, 4, "digits"
    if not sizes or not label_noise or not all(0 <= share <= 1 for share in label_noise):
        raise RecipeError("Give at least one of --sizes and of --label_noise, which are shares from 0 to 1.")
    splits = data.load(dataset, data_dir, image_size)
    images, labels = data.as_tensors(splits.train)
    names = splits.class_names
    try:
        experiments = {
            (noise, size): SupersampleExperiment(
                Sliced(images, with_label_noise(labels, noise, len(names), run.seed)),
                lambda: new_module(model, splits, image_size, optimizer, learning_rate),
                run.output / f"noise-{noise}-size-{size}",
                max_epochs=epochs,
                pairs=size,
                runs=runs,
                supersamples=supersamples,
                batch_size=batch_size,
                seed=run.seed,
                class_names=names,
                every_n_epochs=5,
                prediction_batch_size=8 * batch_size,
                loader_options=loader_options(model, size, batch_size),
                progress=run.progress,
            )
            for noise, size in product(label_noise, sorted(sizes))
        }
        summaries = {setting: experiment.run().class_bounds() for setting, experiment in experiments.items()}
    except (ConfigurationError, RecordError) as error:
        raise RecipeError(str(error)) from error
    tables = {setting: columns_of(summary) for setting, summary in summaries.items()}
    for noise in label_noise:
        size_figure(tables, noise, names).savefig(run.output / f"bounds_by_size_noise_{noise}.png")
    scatter_figure(summaries).savefig(run.output / "bound_against_gap.png")
    run.save_csv("class_bounds", class_rows(tables, names))
    run.report("overall", overall_rows(summaries))
    run.report("correlations", correlation_rows(summaries))


if __name__ == "__main__":
    main(class_bounds)
