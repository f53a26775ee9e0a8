"""How does exact Bayesian inference with an infinitely wide ReLU network compare with training a finite one?"""

from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, TensorDataset

from common import data, models
from common.options import Count, RecipeError, Run, main
from lightning_bounds import gp_posterior, init, nngp_kernel

METHODS = ("Gaussian process (%)", "trained network (%)")
GROUPS = 10


class Regressor(models.Classifier):
    """Fits the targets that the Gaussian process is given, by the same squared error."""

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        return functional.mse_loss(self.net(batch[0]), batch[1])

    def configure_optimizers(self) -> OptimizerLRScheduler:
        optimizer = torch.optim.Adam(self.parameters(), lr=self.learning_rate)
        decay = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.max_steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": decay, "interval": "step"}}


def trained_network(run: Run, x: Tensor, targets: Tensor, depth: int, width: int, steps: int) -> nn.Module:
    sizes = [x.shape[1], *[width] * depth, targets.shape[1]]
    net = nn.Sequential(*[part for shape in pairwise(sizes) for part in (nn.Linear(*shape), nn.ReLU())][:-1])
    init.edge_of_chaos_(net, "relu")
    nn.init.zeros_(net[-1].get_parameter("weight"))  # Start at the prior's mean, not at a draw from it.
    examples = TensorDataset(x, targets)
    batches = BatchSampler(RandomSampler(examples, num_samples=128 * steps), 128, drop_last=False)
    trainer = run.trainer(max_steps=steps, limit_val_batches=0)
    trainer.fit(Regressor(net), DataLoader(examples, None, sampler=batches))
    return net


def plot(rows: list[dict[str, Any]], by_variance: list[dict[str, Any]]) -> Figure:
    figure = Figure(figsize=(9, 4), layout="constrained")
    left, right = figure.subplots(1, 2)
    for method, marker in zip(METHODS, "os", strict=True):
        label = method.removesuffix(" (%)")
        left.semilogx([row["examples"] for row in rows], [row[method] for row in rows], marker=marker, label=label)
        right.plot(*([row[key] for row in by_variance] for key in ("posterior variance", method)), marker=marker)
    left.set(xlabel="training examples", ylabel="test accuracy (%)")
    left.legend()
    right.set(xlabel="posterior variance, by tenths of the test set", title=f"{rows[-1]['examples']:,} examples")
    return figure


def infer(
    run: Run,
    sizes: tuple[Count, ...] = (100, 300, 1000, 3000, 10000),
    depth: Count = 3,
    noise: float = 1e-4,
    width: Count = 512,
    steps: Count = 2000,
    dataset: data.DatasetName = "fashion-mnist",
    data_dir: Path = Path("data"),
    quick: bool = False,
) -> None:
    """What to compare. Each image is standardised, and the targets are one-hot vectors minus their mean.

    Args:
        sizes: Numbers of training examples. The Gaussian process needs 16 bytes times their square.
        depth: Hidden layers of both networks.
        noise: The variance of the noise on the targets.
        width: Units per layer of the finite network.
        steps: Its Adam steps, on batches of 128.
        dataset: The data set.
        data_dir: Where data sets are kept.
        quick: Small sizes, on the digits.
    """
    if quick:
        sizes, width, steps, dataset = (50, 400), 64, 80, "digits"
    splits = data.load(dataset, data_dir)
    if not sizes or max(sizes) > len(splits.train):
        raise RecipeError(f"--sizes must list numbers up to {len(splits.train)}, the training examples of {dataset}.")
    (x, labels), (x_test, test_labels) = (data.as_tensors(split) for split in (splits.train, splits.test))
    x, x_test = (functional.layer_norm(images, splits.shape).flatten(1) for images in (x, x_test))
    classes = len(splits.class_names)
    targets = functional.one_hot(labels, classes) - 1 / classes
    kernel = partial(nngp_kernel, depth=depth, activation="relu", weight_variance=2.0, bias_variance=0.0)

    def accuracies(hits: list[Tensor], chosen: Tensor | slice) -> dict[str, float]:
        return {method: 100 * float(hit[chosen].double().mean()) for method, hit in zip(METHODS, hits, strict=True)}

    rows: list[dict[str, Any]] = []
    for size in sorted(sizes):
        try:
            posterior = gp_posterior(kernel, x[:size], targets[:size], x_test, noise=noise)
        except ValueError as error:
            raise RecipeError(error) from error
        net = trained_network(run, x[:size], targets[:size], depth, width, steps)
        guesses = posterior.mean.argmax(1), net(x_test).argmax(1)
        hits = [guess == test_labels for guess in guesses]
        agreement = 100 * float((guesses[0] == guesses[1]).double().mean())
        rows.append({"examples": size, **accuracies(hits, slice(None)), "same answer (%)": agreement})
    by_variance = [
        {"posterior variance": float(posterior.variance[group].mean()), **accuracies(hits, group)}
        for group in posterior.variance.argsort().chunk(GROUPS)
    ]
    plot(rows, by_variance).savefig(run.output / "inference.png")
    run.save_csv("by_variance", by_variance)
    run.report("inference", rows)


if __name__ == "__main__":
    main(infer)
