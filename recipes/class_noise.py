"""Does gradient noise on the worst class narrow its gap more than as much noise on all classes does?"""

import math
from collections import defaultdict
from itertools import product
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from scipy.stats import t as student
from torch import Tensor, nn
from torch.utils.data import DataLoader

from common import data, models
from common.options import Count, RecipeError, Run, main
from common.small_runs import Sliced, loader_options, new_module
from lightning_bounds import ClassCounts, ClassGradientNoise, class_gaps
from lightning_bounds.classwise.gaps import ClassGaps

NONE, WORST, ALL = "none", "worst class", "all classes"
MEASURES = ("class gap", "class test error", "overall gap", "overall test error")
Rows = list[dict[str, Any]]


def measures(gaps: ClassGaps, worst: int) -> dict[str, float]:
    test = gaps.validation
    overall_error = float(test.errors.sum() / test.examples.sum())
    values = float(gaps.error.value[worst]), float(test.error_rate[worst]), gaps.overall, overall_error
    return {name: 100 * value for name, value in zip(MEASURES, values, strict=True)}


def mean_and_margin(values: Tensor) -> tuple[float, float]:
    """With the half-width of Student's 95% interval."""
    return float(values.mean()), float(student.ppf(0.975, len(values) - 1) * values.std() / math.sqrt(len(values)))


def by_setting(rows: Rows, measure: str) -> dict[tuple[str, float], Tensor]:
    values = defaultdict(list)
    for row in rows:
        values[row["noise on"], row["std"]].append(row[measure])
    return {setting: torch.tensor(seeds, dtype=torch.float64) for setting, seeds in values.items()}


def summary_rows(rows: Rows) -> Rows:
    """Differences are taken seed by seed, since a seed fixes the initial weights and the order of the batches."""
    summary = []
    for measure in MEASURES:
        values = by_setting(rows, measure)
        for std in (std for target, std in values if target == WORST):
            none, own, control = values[NONE, 0.0], values[WORST, std], values[ALL, std]
            row: dict[str, Any] = {"measure (%)": measure, "std": std, NONE: float(none.mean())}
            row.update({WORST: float(own.mean()), ALL: float(control.mean())})
            for title, other in (("minus none", none), ("minus all", control)):
                row[title], row[f"{title}, 95% margin"] = mean_and_margin(own - other)
            summary.append(row)
    return summary


def noise_figure(rows: Rows, stds: list[float], class_name: str) -> Figure:
    figure = Figure(figsize=(13, 4), layout="constrained")
    panels = figure.subplots(1, len(MEASURES))
    for axes, measure in zip(panels, MEASURES, strict=True):
        values = by_setting(rows, measure)
        mean, margin = mean_and_margin(values[NONE, 0.0])
        axes.axhspan(mean - margin, mean + margin, color="grey", alpha=0.2)
        axes.axhline(mean, color="black", linewidth=1, label="no noise")
        for target, shift, marker in ((WORST, -0.06, "o"), (ALL, 0.06, "s")):
            means, margins = zip(*(mean_and_margin(values[target, std]) for std in stds), strict=True)
            axes.errorbar(torch.arange(len(stds)) + shift, means, margins, marker=marker, label=f"noise on {target}")
        axes.set_xticks(range(len(stds)), map(str, stds))
        axes.set(xlabel="std on the worst class", ylabel=f"{measure} (%)")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.suptitle(f"Worst class: {class_name}. Means over seeds, with 95% intervals", parse_math=False)
    return figure


def class_noise(
    run: Run,
    stds: tuple[float, ...] = (0.03, 0.1, 0.3),
    seeds: Count = 8,
    size: Count = 2000,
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
    """What to train. A pilot run chooses the class by its validation gap, and the other runs are scored on test data.

    Args:
        stds: The noise on each example of the worst class. The control has std * sqrt(that class's share) on all.
        seeds: Runs per setting.
        size: Training examples.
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
        stds, seeds, size, epochs, dataset = (0.1,), 2, 200, 4, "digits"
    if seeds < 2 or not stds or not all(0 < std < math.inf for std in stds):
        raise RecipeError("Intervals need at least 2 --seeds, and --stds must be positive numbers.")
    splits = data.load(dataset, data_dir, image_size)
    if size > len(splits.train):
        raise RecipeError(f"--size is {size:,}, and {dataset} has {len(splits.train):,} training examples.")
    train = data.as_tensors(torch.utils.data.Subset(splits.train, range(size)))
    classes, test, levels = len(splits.class_names), data.as_tensors(splits.test), sorted(set(stds))
    device = run.trainer().strategy.root_device

    def trained(seed: int, *noise: ClassGradientNoise) -> nn.Module:
        torch.manual_seed(seed)
        module = new_module(model, splits, image_size, optimizer, learning_rate)
        loader = DataLoader(Sliced(*train), batch_size, shuffle=True, **loader_options(model, size, batch_size))
        Run(run.seed, run.output, False).trainer(max_epochs=epochs, callbacks=list(noise)).fit(module, loader)
        return module.net

    def gaps_of(net: nn.Module, held_out: tuple[Tensor, Tensor]) -> ClassGaps:
        counts = ClassCounts(classes), ClassCounts(classes)
        for count, (images, labels) in zip(counts, (train, held_out), strict=True):
            count.update(models.logits_of(net, images.split(8 * batch_size), device), labels)
        return class_gaps(*counts)

    pilot = gaps_of(trained(run.seed + seeds), data.as_tensors(splits.validation))
    worst = int(pilot.error.value.nan_to_num(-1).argmax())
    share = float((train[1] == worst).double().mean())
    settings = [(NONE, 0.0), *product((WORST, ALL), levels)]
    rows: Rows = []
    for seed, (target, std) in run.track(list(product(range(run.seed, run.seed + seeds), settings)), "Training"):
        applied = std * math.sqrt(share) if target == ALL else std
        noise = [ClassGradientNoise(range(classes) if target == ALL else worst, applied)] if std else []
        labels = {"class": splits.class_names[worst], "seed": seed, "noise on": target, "std": std, "applied": applied}
        rows.append({**labels, **measures(gaps_of(trained(seed, *noise), test), worst)})
        run.save_csv("runs", rows)
    noise_figure(rows, levels, splits.class_names[worst]).savefig(run.output / "class_noise.png")
    print(f"The worst class is {splits.class_names[worst]}, with {share:.1%} of the training examples.")
    run.report("class_noise", summary_rows(rows))


if __name__ == "__main__":
    main(class_noise)
