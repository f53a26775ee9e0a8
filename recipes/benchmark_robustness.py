"""What do RobustGapMonitor and the correlation penalties cost, in training steps?"""

from pathlib import Path
from typing import Any

import lightning
import torch
from torch import nn

from common import data, models, timing
from common.options import Count, Run, main
from lightning_bounds import RobustGapMonitor, cross_layer_penalty, within_layer_penalty

BATCH_SIZE = 128


class TimedMonitor(RobustGapMonitor):
    """Keeps the longest time that it took after a validation batch, which is where it attacks."""

    seconds = 0.0

    def on_validation_batch_end(self, trainer: lightning.Trainer, *args: Any, **kwargs: Any) -> None:
        start = timing.now()
        super().on_validation_batch_end(trainer, *args, **kwargs)
        if not trainer.sanity_checking:
            self.seconds = max(self.seconds, timing.now() - start)


def costs(run: Run, net: nn.Module, splits: data.Splits, epsilon: float, steps: int, repeats: int) -> dict[str, float]:
    monitor = TimedMonitor(epsilon, summary=False)
    trainer = run.trainer(max_steps=steps, val_check_interval=steps, check_val_every_n_epoch=None, callbacks=[monitor])
    trainer.fit(models.Classifier(net), *splits.loaders(BATCH_SIZE))
    net.to(trainer.strategy.root_device).train()
    images, labels = (part.to(trainer.strategy.root_device) for part in next(iter(splits.loaders(BATCH_SIZE)[0])))
    optimizer = torch.optim.Adam(net.parameters())

    def step() -> None:
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(images), labels).backward()
        optimizer.step()

    return {
        "cross-layer penalty": timing.ratio(lambda: cross_layer_penalty(net, images).backward(), step, repeats),
        "within-layer penalty": timing.ratio(lambda: within_layer_penalty(net, images).backward(), step, repeats),
        "one measurement": monitor.seconds * repeats / sum(timing.seconds(step) for _ in range(repeats)),
        "robust accuracy": 1 - monitor.history[-1]["robust/validation_risk"],
    }


def benchmark_robustness(
    run: Run,
    networks: tuple[models.ModelName, ...] = ("mlp", "cnn"),
    epsilon: float = 8 / 255,
    steps: Count = 200,
    repeats: Count = 20,
    data_dir: Path = Path("data"),
    quick: bool = False,
) -> None:
    """What to time.

    Args:
        networks: The networks.
        epsilon: The attack's l-infinity radius. The more examples withstand it, the longer it takes.
        steps: Training steps before the measurement.
        repeats: Timed calls of each penalty.
        data_dir: Where data sets are kept.
        quick: An MLP on the digits, to try the benchmark.
    """
    if quick:
        networks, steps, repeats = ("mlp",), 5, 2
    splits = data.load("digits" if quick else "fashion-mnist", data_dir)
    rows = []
    for name in networks:
        net = models.build(name, splits.shape, len(splits.class_names))
        rows.append({"model": name, **costs(run, net, splits, epsilon, steps, repeats)})
    run.report("costs", rows)


if __name__ == "__main__":
    main(benchmark_robustness)
