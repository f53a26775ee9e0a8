"""Does pruning by path magnitude beat pruning by magnitude, and what does rescaling the neurons do to each?

The rescaled network computes the same function. Masks are chosen on one or the other, and always applied to the
original, so that fine-tuning starts from the same scale. Every method gets the same refresh of BatchNorm's
statistics, on the same training examples.
"""

import copy
from dataclasses import replace
from pathlib import Path
from statistics import mean
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.nn.utils import prune
from torch.optim.swa_utils import update_bn

from common import data, models
from common.options import Count, RecipeError, Run, main
from lightning_bounds import path_magnitude_scores

REFRESH_EXAMPLES = 512
PANELS = {"accuracy (%)": "At once", "refreshed (%)": "With BatchNorm refreshed", "fine-tuned (%)": "After fine-tuning"}


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.first, self.first_norm = nn.Conv2d(inputs, outputs, 3, 2, 1, bias=False), nn.BatchNorm2d(outputs)
        self.second, self.second_norm = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)
        self.shortcut = nn.Sequential(nn.Conv2d(inputs, outputs, 1, 2, bias=False), nn.BatchNorm2d(outputs))

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.first_norm(self.first(x)).relu()
        return torch.relu(self.second_norm(self.second(hidden)) + self.shortcut(x))


def residual_network(channels: int, classes: int) -> nn.Module:
    stem = nn.Conv2d(channels, 16, 3, 2, 1, bias=False), nn.BatchNorm2d(16), nn.ReLU()
    return nn.Sequential(
        *stem, Block(16, 32), Block(32, 64), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, classes)
    )


@torch.no_grad()
def rescaled(net: nn.Module) -> nn.Module:
    """A float64 copy in which each block's hidden channels are scaled by random factors from 1/100 to 100."""
    twin = copy.deepcopy(net).double()
    for block in (module for module in twin.modules() if isinstance(module, Block)):
        factors = 100 ** (2 * torch.rand_like(block.first_norm.bias) - 1)
        block.first_norm.weight.mul_(factors)
        block.first_norm.bias.mul_(factors)
        block.second.weight.div_(factors[:, None, None])
    return twin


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
    epochs: Count = 6,
    fine_tune_epochs: int = 1,
    dataset: data.DatasetName = "fashion-mnist",
    data_dir: Path = Path("data"),
    seeds: Count = 1,
) -> None:
    """What to prune.

    Args:
        amounts: Shares of the weights to remove, over all layers.
        epochs: Epochs before pruning.
        fine_tune_epochs: Epochs after it, at a tenth of the learning rate. 0 leaves that out.
        dataset: The data set.
        data_dir: Where data sets are kept.
        seeds: How many networks to average over, with consecutive seeds from --seed.
    """
    if not all(0 < amount < 1 for amount in amounts):
        raise RecipeError(f"--amounts must lie between 0 and 1, got {amounts}.")
    if fine_tune_epochs < 0:
        raise RecipeError(f"--fine_tune_epochs must be at least 0, got {fine_tune_epochs}.")
    splits = data.load(dataset, data_dir)
    own_runs = [replace(run, seed=run.seed + offset) for offset in range(seeds)]
    tables = [one_network(own, splits, amounts, epochs, fine_tune_epochs) for own in own_runs]
    labelled = zip(own_runs, tables, strict=True)
    run.save_csv("pruning_by_seed", [{"seed": own.seed, **row} for own, table in labelled for row in table])
    rows = [
        {key: value if key == "method" else mean(row[key] for row in alike) for key, value in alike[0].items()}
        for alike in zip(*tables, strict=True)
    ]
    plot(rows).savefig(run.output / "pruning.png")
    run.report("pruning", rows)


def one_network(
    run: Run, splits: data.Splits, amounts: tuple[float, ...], epochs: int, fine_tune_epochs: int
) -> list[dict[str, Any]]:
    torch.manual_seed(run.seed)
    images, labels = data.as_tensors(splits.test)
    sample = torch.stack([splits.train[index][0] for index in range(min(REFRESH_EXAMPLES, len(splits.train)))])

    def trained(net: nn.Module, count: int, learning_rate: float) -> nn.Module:
        torch.manual_seed(run.seed)
        run.trainer(max_epochs=count).fit(models.Classifier(net.train(), learning_rate), splits.loaders(128)[0])
        return net

    @torch.no_grad()
    def accuracy(net: nn.Module) -> float:
        predictions = torch.cat([net.eval()(batch).argmax(1) for batch in images.split(500)])
        return 100 * float((predictions == labels).double().mean())

    def row(method: str, amount: float, net: nn.Module, changed: float) -> dict[str, Any]:
        results = {"accuracy (%)": accuracy(net)}
        update_bn(sample.split(128), net)
        results["refreshed (%)"] = accuracy(net)
        if fine_tune_epochs:
            results["fine-tuned (%)"] = accuracy(trained(net, fine_tune_epochs, 3e-4))
        return {"method": method, "pruned (%)": 100 * amount, **results, "mask changed by rescaling (%)": changed}

    dense = trained(residual_network(splits.shape[0], len(splits.class_names)), epochs, 3e-3).eval()
    networks = copy.deepcopy(dense).double(), rescaled(dense)
    l1_paths, l2_paths = ([path_magnitude_scores(net, images[:1].double(), q=q) for net in networks] for q in (1, 2))
    magnitudes = [{name: net.get_parameter(name).detach() for name in l1_paths[0]} for net in networks]
    rows = [row("dense", 0.0, copy.deepcopy(dense), 0.0)]
    for method, scores in (("path magnitude", l1_paths), ("l2 path magnitude", l2_paths), ("magnitude", magnitudes)):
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
