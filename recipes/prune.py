"""Does pruning by path magnitude beat pruning by magnitude, and what does rescaling the neurons do to each?

The rescaled network computes the same function. Masks are chosen on one or the other, and always applied to the
original, so that fine-tuning starts from the same scale. Every method gets the same refresh of BatchNorm's
statistics, on the same training examples.
"""

import copy
import math
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import mean
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.nn.utils import prune
from torch.optim.swa_utils import update_bn
from torch.utils.data import DataLoader

from common import data, models
from common.options import Count, RecipeError, Run, main
from lightning_bounds import path_magnitude_scores, rescale_neurons_

REFRESH_EXAMPLES = 512
PATH_METHODS: dict[str, dict[str, Any]] = {
    "path magnitude": {"q": 1},
    "l2 path magnitude": {"q": 2},
    "calibrated l2 path magnitude": {"q": 2, "calibrated": True},
}
PANELS = {"accuracy (%)": "At once", "refreshed (%)": "With BatchNorm refreshed", "fine-tuned (%)": "After fine-tuning"}


@dataclass(frozen=True)
class Training:
    """How each network is built, trained and fine-tuned."""

    model: models.ModelName
    image_size: int
    epochs: int
    fine_tune_epochs: int
    batch_size: int
    optimizer: models.OptimizerName
    learning_rate: float
    workers: int


def pruned(net: nn.Module, scores: dict[str, Tensor], amount: float) -> nn.Module:
    twin = copy.deepcopy(net)
    weights = {(twin.get_submodule(name.removesuffix(".weight")), "weight"): score for name, score in scores.items()}
    prune.global_unstructured(list(weights), prune.L1Unstructured, importance_scores=weights, amount=amount)
    return twin


def mask_of(net: nn.Module) -> Tensor:
    return torch.cat([mask.flatten() for name, mask in net.named_buffers() if name.endswith("_mask")])


def compare(
    run: Run,
    amounts: tuple[float, ...] = (0.4, 0.6, 0.8),
    epochs: int = 6,
    fine_tune_epochs: int = 1,
    dataset: data.DatasetName = "fashion-mnist",
    data_dir: Path = Path("data"),
    seeds: Count = 1,
    model: models.ModelName = "small-resnet",
    image_size: Count = 32,
    batch_size: Count = 128,
    optimizer: models.OptimizerName = "adam",
    learning_rate: float = 3e-3,
    workers: int = 0,
) -> None:
    """What to prune.

    Args:
        amounts: Shares of the weights to remove, over all layers.
        epochs: Epochs before pruning. 0 prunes a pretrained network as it is.
        fine_tune_epochs: Epochs after it, at a tenth of the learning rate. 0 leaves that out.
        dataset: "folder" reads one folder of images per class from --data_dir.
        data_dir: Where data sets are kept, or the image folder.
        seeds: How many networks to average over, with consecutive seeds from --seed.
        model: The network.
        image_size: The side to which a folder's images, and a pretrained network's inputs, are scaled.
        batch_size: Examples per step.
        optimizer: SGD has a momentum of 0.9.
        learning_rate: Before pruning.
        workers: Processes that load data.
    """
    if not all(0 < amount < 1 for amount in amounts):
        raise RecipeError(f"--amounts must lie between 0 and 1, got {amounts}.")
    if min(epochs, fine_tune_epochs) < 0:
        raise RecipeError(f"--epochs and --fine_tune_epochs must be at least 0, got {epochs} and {fine_tune_epochs}.")
    splits = data.load(dataset, data_dir, image_size)
    plan = Training(model, image_size, epochs, fine_tune_epochs, batch_size, optimizer, learning_rate, workers)
    own_runs = [replace(run, seed=run.seed + offset) for offset in range(seeds)]
    tables = [one_network(own, splits, amounts, plan) for own in own_runs]
    labelled = zip(own_runs, tables, strict=True)
    run.save_csv("pruning_by_seed", [{"seed": own.seed, **row} for own, table in labelled for row in table])
    rows = [
        {key: value if key == "method" else mean(row[key] for row in alike) for key, value in alike[0].items()}
        for alike in zip(*tables, strict=True)
    ]
    plot(rows).savefig(run.output / "pruning.png")
    run.report("pruning", rows)


def one_network(run: Run, splits: data.Splits, amounts: tuple[float, ...], plan: Training) -> list[dict[str, Any]]:
    device = run.trainer().strategy.root_device
    torch.manual_seed(run.seed)
    sample, _ = next(iter(DataLoader(splits.train, REFRESH_EXAMPLES)))
    dense = models.build(plan.model, splits.shape, len(splits.class_names), plan.image_size)

    def trained(net: nn.Module, epochs: int, learning_rate: float) -> nn.Module:
        torch.manual_seed(run.seed)
        module = models.Classifier(net.train(), learning_rate, plan.optimizer)
        run.trainer(max_epochs=epochs).fit(module, splits.loaders(plan.batch_size, plan.workers)[0])
        return net

    def accuracy(net: nn.Module) -> float:
        batches = DataLoader(splits.test, 4 * plan.batch_size, num_workers=plan.workers)
        hits = [models.logits_of(net, [images], device).argmax(1) == labels for images, labels in batches]
        return 100 * float(torch.cat(hits).double().mean())

    def row(method: str, amount: float, net: nn.Module, changed: float) -> dict[str, Any]:
        results = {"accuracy (%)": accuracy(net)}
        update_bn(sample.tensor_split(math.ceil(len(sample) / 128)), net, device)
        results["refreshed (%)"] = accuracy(net)
        if plan.fine_tune_epochs:
            results["fine-tuned (%)"] = accuracy(trained(net, plan.fine_tune_epochs, plan.learning_rate / 10))
        return {"method": method, "pruned (%)": 100 * amount, **results, "mask changed by rescaling (%)": changed}

    dense = (trained(dense, plan.epochs, plan.learning_rate) if plan.epochs else dense).cpu().eval()
    # In float32, rounding alone could swap two weights at the threshold.
    networks, example = [copy.deepcopy(dense).double() for _ in range(2)], sample[:1].double()
    rescale_neurons_(networks[1], example, seed=run.seed)
    methods = {
        method: [path_magnitude_scores(net, example, **options) for net in networks]
        for method, options in PATH_METHODS.items()
    }
    names = methods["path magnitude"][0]
    methods["magnitude"] = [{name: net.get_parameter(name).detach() for name in names} for net in networks]
    rows = [row("dense", 0.0, copy.deepcopy(dense), 0.0)]
    for method, scores in methods.items():
        for amount in amounts:
            before, after = (pruned(dense, each, amount) for each in scores)
            changed = 100 * float((mask_of(before) != mask_of(after)).double().mean())
            rows.append(row(method, amount, before, changed))
            label = f"{method}, rescaled"
            rows.append(row(label, amount, after, changed) if changed else {**rows[-1], "method": label})
    return rows


def plot(rows: list[dict[str, Any]]) -> Figure:
    titles = {column: title for column, title in PANELS.items() if column in rows[0]}
    figure = Figure(figsize=(4.5 * len(titles), 4), layout="constrained")
    for axes, (column, title) in zip(figure.subplots(1, len(titles)), titles.items(), strict=True):
        for method in dict.fromkeys(row["method"] for row in rows[1:]):
            points = [(row["pruned (%)"], row[column]) for row in rows if row["method"] in ("dense", method)]
            axes.plot(*zip(*points, strict=True), "x--" if "rescaled" in method else "o-", label=method)
        axes.set(xlabel="weights pruned (%)", ylabel="test accuracy (%)", title=title)
    figure.axes[0].legend()
    return figure


if __name__ == "__main__":
    main(compare)
