"""Does cross-layer correlation widen the natural and the robust gap, and do the gaps follow when it is lowered?"""

import math
from dataclasses import asdict, dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader, Subset, TensorDataset

from common import data, models, study_figures, study_tables
from common.options import Count, RecipeError, Run, main
from lightning_bounds import CrossLayerCorrelationMonitor, RobustGapMonitor, cross_layer_penalty

BATCH_SIZE = 128
COLUMNS = {
    "alignment": "cross_layer/alignment",
    "pearson": "cross_layer/pearson",
    "within layer": "within_layer/correlation",
    "natural gap": "robust/natural_gap",
    "robust gap": "robust/gap",
    "natural risk": "robust/natural_validation_risk",
    "robust risk": "robust/validation_risk",
}


@dataclass(frozen=True)
class Setting:
    """`beta` is the strength of TRADES, and 0 is natural training."""

    depth: int
    beta: float
    penalty: float
    seed: int


def divergence(logits: Tensor, moved_logits: Tensor) -> Tensor:
    """The mean of KL(prediction || prediction at the moved input)."""
    return functional.kl_div(moved_logits.log_softmax(1), logits.log_softmax(1), reduction="batchmean", log_target=True)


def trades_loss(net: nn.Module, images: Tensor, labels: Tensor, beta: float, epsilon: float, steps: int) -> Tensor:
    """Cross-entropy, plus `beta` times the largest divergence found within `epsilon` (Zhang et al. 2019)."""
    logits = net(images)
    low, high = (images - epsilon).clamp(min=0), (images + epsilon).clamp(max=1)
    moved = images + 1e-3 * torch.randn_like(images)  # The divergence has no gradient at the image itself.
    for _ in range(steps):
        (gradient,) = torch.autograd.grad(divergence(logits.detach(), net(moved.requires_grad_())), moved)
        moved = moved.detach().add(gradient.sign_(), alpha=2 * epsilon / steps).clamp_(low, high)
    return functional.cross_entropy(logits, labels) + beta * divergence(logits, net(moved))


class Trades(models.Classifier):
    def __init__(self, net: nn.Module, setting: Setting, epsilon: float, steps: int) -> None:
        super().__init__(net)
        self.setting, self.epsilon, self.steps = setting, epsilon, steps

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        images, labels = batch
        if self.setting.beta:
            loss = trades_loss(self.net, images, labels, self.setting.beta, self.epsilon, self.steps)
        else:
            loss = functional.cross_entropy(self.net(images), labels)
        if self.setting.penalty:
            loss = loss + self.setting.penalty * cross_layer_penalty(self.net, images, squared=True)
        return loss


def mlp(sizes: list[int]) -> nn.Module:
    layers: list[nn.Module] = [nn.Flatten()]
    for inputs, outputs in pairwise(sizes):
        layer = nn.Linear(inputs, outputs)
        nn.init.kaiming_normal_(layer.weight)  # Under torch's default, little of the input reaches an eighth layer.
        layers += [layer, nn.ReLU()]
    return nn.Sequential(*layers[:-1])


class Sliced(TensorDataset):
    """Gives a whole batch in one indexing operation."""

    def __getitems__(self, rows: list[int]) -> list[Tensor]:
        return [tensor[rows] for tensor in self.tensors]


def first_examples(split: Subset[Any], count: int) -> Sliced:
    return Sliced(*data.as_tensors(Subset(split, range(min(count, len(split))))))


def alignment_over_time(setting: Setting, monitor: CrossLayerCorrelationMonitor) -> list[dict[str, Any]]:
    """Pair k joins layers k and k + 1."""
    rows = []
    for record in monitor.history:
        pairs = [key.partition("/")[2] for key in record if key.startswith("cross_layer_pearson/")]
        for number, pair in enumerate(pairs, 1):
            values = {name: record.get(f"cross_layer_{name}/{pair}", math.nan) for name in ("alignment", "pearson")}
            rows.append({**asdict(setting), "epoch": record["epoch"] + 1, "pair": number, **values})
    return rows


def correlation_study(
    run: Run,
    depths: tuple[Count, ...] = (2, 4, 8),
    betas: tuple[float, ...] = (0.0, 1.0, 3.0, 6.0),
    seeds: Count = 3,
    penalty: float = 10.0,
    epsilon: float = 8 / 255,
    trades_steps: Count = 5,
    width: Count = 128,
    examples: Count = 4000,
    epochs: Count = 30,
    dataset: data.DatasetName = "fashion-mnist",
    data_dir: Path = Path("data"),
    quick: bool = False,
) -> None:
    """What to train.

    Args:
        depths: Numbers of linear layers.
        betas: Strengths of TRADES; 0 is natural training. The least and the greatest are also run with the penalty.
        seeds: Runs of each setting, seeded from --seed upwards.
        penalty: The coefficient of the mean squared alignment.
        epsilon: The l-infinity radius in training and in measuring, for pixels in [0, 1].
        trades_steps: Gradient steps that TRADES takes on each batch.
        width: Units in each hidden layer.
        examples: How many to train on, and at most how many to validate on. All are attacked.
        epochs: Passes over the training data.
        dataset: The data set.
        data_dir: Where data sets are kept.
        quick: A few tiny runs on the digits, to try the recipe.
    """
    if quick:
        depths, betas, seeds, trades_steps, width, examples, epochs = (2, 4), (0.0, 6.0), 2, 2, 32, 512, 2
        dataset = "digits"
    if min(depths, default=0) < 2 or width < 4:
        raise RecipeError("Alignment needs --depths of 2 or more, and a --width of 4 or more.")
    if not betas or not all(0 <= value < math.inf for value in (*betas, penalty, epsilon)) or penalty == 0:
        raise RecipeError("--betas and --epsilon must be at least 0, and --penalty above 0.")
    splits = data.load(dataset, data_dir)
    train, validation = first_examples(splits.train, examples), first_examples(splits.validation, examples)
    arms = [(beta, 0.0) for beta in sorted(set(betas))] + [(beta, penalty) for beta in sorted({min(betas), max(betas)})]
    settings = [
        Setting(int(depth), beta, strength, run.seed + offset)
        for offset in range(seeds)
        for depth in sorted(set(depths))
        for beta, strength in arms
    ]
    runs: list[dict[str, Any]] = []
    curves: list[dict[str, Any]] = []
    for setting in run.track(settings, "Training"):
        # Runs that share a seed and a depth share their initial weights and the order of their batches.
        torch.manual_seed(setting.seed)
        net = mlp([splits.shape.numel(), *[width] * (setting.depth - 1), len(splits.class_names)])
        order = torch.Generator().manual_seed(setting.seed)
        correlation = CrossLayerCorrelationMonitor(every_n_epochs=1, summary=False)
        robust = RobustGapMonitor(epsilon, input_range=(0, 1), probe_size=examples, summary=False)
        trainer = replace(run, progress=False).trainer(
            max_epochs=epochs, check_val_every_n_epoch=epochs, callbacks=[correlation, robust]
        )
        trainer.fit(
            Trades(net, setting, epsilon, trades_steps),
            DataLoader(train, BATCH_SIZE, shuffle=True, generator=order, collate_fn=list),
            DataLoader(validation, 4 * BATCH_SIZE, collate_fn=list),
        )
        last = {key: value for record in correlation.history[-1:] + robust.history for key, value in record.items()}
        runs.append({**asdict(setting), **{name: last.get(key, math.nan) for name, key in COLUMNS.items()}})
        curves += alignment_over_time(setting, correlation)
        run.save_csv("runs", runs)
        run.save_csv("pairs", curves)

    study_figures.pairs_over_time(curves).savefig(run.output / "pairs.png")
    study_figures.gaps_against_alignment(runs).savefig(run.output / "gaps.png")
    run.report("settings", study_tables.means(runs, list(COLUMNS)))
    run.report("rank_correlations", study_tables.rank_correlations(runs))
    run.report("intervention", study_tables.intervention(runs))


if __name__ == "__main__":
    main(correlation_study)
