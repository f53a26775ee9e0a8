"""Does a sparse or low-rank tanh network of 50 layers train at the critical point, and on either side of it?"""

from itertools import pairwise, product
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, TensorDataset

from common import data, models
from common.options import Count, RecipeError, Run, main
from lightning_bounds import SignalPropagationMonitor, edge_of_chaos, init
from lightning_bounds.gaussian.whole_model import Ensemble

ENSEMBLES: tuple[Ensemble, ...] = ("block_sparse", "low_rank")
FACTORS = {"ordered": 0.5, "critical": 1.0, "chaotic": 3.0}  # Of the critical weight variance.
BATCH_SIZE = 64
CHECKS, VALIDATION_EXAMPLES = 8, 1000
PROFILES = {"correlation": "correlation between examples", "log10_gradient": "log10 squared gradient norm"}


class Deep(models.Classifier):
    """Plain momentum: Adam would rescale each layer's gradient, and hide whether it vanishes."""

    def __init__(self, net: nn.Module, learning_rate: float) -> None:
        super().__init__(net, learning_rate)
        self.curve: list[tuple[int, float]] = []

    def on_validation_end(self) -> None:
        self.curve.append((self.global_step, 100 * float(self.trainer.callback_metrics["accuracy/validation"])))

    def configure_optimizers(self) -> OptimizerLRScheduler:
        optimizer = torch.optim.SGD(self.parameters(), lr=self.learning_rate, momentum=0.9)
        decay = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.max_steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": decay, "interval": "step"}}


def standardised(split: Any) -> tuple[Tensor, Tensor]:
    images, labels = data.as_tensors(split)
    return functional.layer_norm(images, images.shape[1:]).flatten(1), labels


def train(run: Run, log_name: str | None, module: Deep, examples: list[TensorDataset], steps: int) -> dict[str, Any]:
    """Returns the monitor's record from before the first step."""
    training, validation = examples
    batches = BatchSampler(RandomSampler(training, num_samples=BATCH_SIZE * steps), BATCH_SIZE, drop_last=False)
    monitor = SignalPropagationMonitor(every_n_train_steps=steps, summary=False)
    logger = TensorBoardLogger(run.output, name=log_name, default_hp_metric=False) if log_name else False
    trainer = run.trainer(
        max_steps=steps,
        val_check_interval=max(1, steps // CHECKS),
        limit_val_batches=1,
        num_sanity_val_steps=0,
        callbacks=[monitor],
        logger=logger,
    )
    trainer.fit(module, DataLoader(training, batch_sampler=batches), DataLoader(validation, VALIDATION_EXAMPLES))
    return monitor.history[0]


def plot(best: dict[tuple[str, str], tuple[Deep, dict[str, Any]]]) -> Figure:
    figure = Figure(figsize=(12, 7), layout="constrained")
    panels = dict(zip(ENSEMBLES, figure.subplots(2, 3, sharex="col", sharey="col"), strict=True))
    for (ensemble, phase), (module, initial) in best.items():
        *profiles, learning = panels[ensemble]
        colour, title = f"C{list(FACTORS).index(phase)}", ensemble.replace("_", " ")
        for axes, (group, label) in zip(profiles, PROFILES.items(), strict=True):
            for suffix, style, legend in (("", "-", phase), ("_predicted", ":", f"{phase}, predicted")):
                values = [value for key, value in initial.items() if key.startswith(f"signal_{group}{suffix}/")]
                axes.plot(range(1, len(values) + 1), values, style, color=colour, label=legend)
            axes.set(title=f"{title}, before training", xlabel="layer", ylabel=label)
        learning.plot(*zip(*module.curve, strict=True), "o-", color=colour)
        learning.set(title=f"{title}, in training", xlabel="step", ylabel="validation accuracy (%)", ylim=(0, 100))
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return figure


def deep_tanh(
    run: Run,
    depth: Count = 50,
    width: Count = 128,
    density: float = 0.25,
    rank_fraction: float = 0.25,
    bias_variance: float = 0.001,
    learning_rates: tuple[float, ...] = (3e-4, 3e-3),
    steps: Count = 500,
    dataset: data.DatasetName = "fashion-mnist",
    data_dir: Path = Path("data"),
    quick: bool = False,
    structured_first_layer: bool = False,
) -> None:
    """What to train. The structure is kept throughout. The figure shows each start's best run by validation accuracy.

    Args:
        depth: Hidden layers.
        width: Units per layer.
        density: The sparse layers' share of nonzero weights.
        rank_fraction: The low-rank layers' share of the full rank.
        bias_variance: The variance of the initial biases.
        learning_rates: Each start is trained once with each.
        steps: Steps of SGD with momentum, on batches of 64 standardised images.
        dataset: The data set.
        data_dir: Where data sets are kept.
        quick: A few steps of a small network, on the digits. Only the first run is logged to TensorBoard.
        structured_first_layer: Make the first layer sparse or low-rank too.
    """
    if quick:
        depth, width, learning_rates, steps, dataset = 6, 32, (1e-2,), 3, "digits"
    if not (0 < density <= 1 and 0 < rank_fraction <= 1 and bias_variance >= 0 and min(learning_rates, default=0) > 0):
        raise RecipeError(
            "Use a density and rank fraction in (0, 1], positive learning rates and no negative variance."
        )
    splits = data.load(dataset, data_dir)
    examples = [TensorDataset(*standardised(split)) for split in (splits.train, splits.validation)]
    x_test, test_labels = standardised(splits.test)
    sizes = [splits.shape.numel(), *[width] * depth, len(splits.class_names)]
    critical = edge_of_chaos("tanh", bias_variance).weight_variance
    rows: list[dict[str, Any]] = []
    best: dict[tuple[str, str], tuple[Deep, dict[str, Any]]] = {}
    for ensemble, (phase, factor), rate in product(ENSEMBLES, FACTORS.items(), learning_rates):
        torch.manual_seed(run.seed)
        net = nn.Sequential(*[part for shape in pairwise(sizes) for part in (nn.Linear(*shape), nn.Tanh())][:-1])
        start = init.edge_of_chaos_(
            net,
            "tanh",
            bias_variance=bias_variance,
            weight_variance=factor * critical,
            ensemble=ensemble,
            density=density,
            rank_fraction=rank_fraction,
            keep_structure=True,
            structured_first_layer=structured_first_layer,
        )
        module = Deep(net, rate)
        log_name = None if quick and rows else f"{ensemble}-{phase}-{rate:g}"
        initial = train(run, log_name, module, examples, steps)
        if module.curve[-1] >= best.setdefault((ensemble, phase), (module, initial))[0].curve[-1]:
            best[ensemble, phase] = module, initial
        with torch.no_grad():
            accuracy = 100 * float((net(x_test).argmax(1) == test_labels).double().mean())
        chis = {"chi": start.chi, "measured chi": initial["signal/chi"]}
        scores = {"validation (%)": module.curve[-1][1], "test (%)": accuracy}
        rows.append({"ensemble": ensemble, "start": phase, **chis, "rate": rate, **scores})
    plot(best).savefig(run.output / "deep_tanh.png")
    run.report("deep_tanh", rows)


if __name__ == "__main__":
    main(deep_tanh)
