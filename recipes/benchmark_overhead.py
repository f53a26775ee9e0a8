"""How much time and memory does BoundsMonitor() add to training?

Two identical runs, one with the monitor, take turns every few batches, and each is charged only for its own turns.
Whatever else the machine does then slows both alike.
"""

import gc
import statistics
import tempfile
import threading
import tracemalloc
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.loggers import TensorBoardLogger

from common import data, models
from common.options import Count, Run, main
from common.timing import now, seconds
from lightning_bounds import BoundsMonitor

BATCH_SIZE = 256
BATCHES_PER_TURN = 3


class TakingTurns(Callback):
    """Adds up each epoch's seconds, with its validation. Those before and after training count toward the first."""

    def __init__(self, mine: threading.Semaphore, theirs: threading.Semaphore) -> None:
        self.seconds: dict[int, float] = defaultdict(float)
        self._mine, self._theirs = mine, theirs
        self._epoch, self._start = 0, 0.0

    def wait(self) -> None:
        self._mine.acquire()
        self._start = now()

    def hand_over(self, turns: int = 1) -> None:
        self.seconds[self._epoch] += now() - self._start
        self._theirs.release(turns)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.hand_over()
        self._epoch = trainer.current_epoch
        self.wait()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.hand_over()
        self._epoch = 0
        self.wait()

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if batch_idx % BATCHES_PER_TURN == 0:
            self.hand_over()
            self.wait()


class ShortFirstEpoch(models.Classifier):
    """The first epoch is there to warm up and to show the one-off cost, so it trains on only a few batches."""

    def training_step(self, batch: Any, batch_idx: int) -> Any:
        return super().training_step(batch, batch_idx) if self.current_epoch or batch_idx < 10 else None


def _fit(run: Run, model: models.ModelName, splits: data.Splits, epochs: int, callbacks: list[Callback]) -> None:
    module = ShortFirstEpoch(models.build(model, splits.shape, len(splits.class_names)))
    with tempfile.TemporaryDirectory() as logs:
        trainer = replace(run, progress=False).trainer(
            max_epochs=epochs, callbacks=callbacks, logger=TensorBoardLogger(logs)
        )
        trainer.fit(module, *splits.loaders(BATCH_SIZE))


def time_overhead(run: Run, model: models.ModelName, splits: data.Splits, epochs: int) -> dict[str, Any]:
    first, second = threading.Semaphore(1), threading.Semaphore(0)
    plain, monitored = TakingTurns(first, second), TakingTurns(second, first)

    def take_part(clock: TakingTurns, monitors: list[Callback]) -> None:
        clock.wait()
        try:
            _fit(run, model, splits, epochs, [clock, *monitors])
        finally:
            clock.hand_over(turns=(epochs + 1) * len(splits.train))  # Enough for the other to finish alone.

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(take_part, (plain, monitored), ([], [BoundsMonitor()])))
    extra = [monitored.seconds[epoch] - plain.seconds[epoch] for epoch in range(epochs)]
    percents = [100 * extra[epoch] / plain.seconds[epoch] for epoch in range(1, epochs)]
    return {
        "model": model,
        "epoch (s)": statistics.median(plain.seconds[epoch] for epoch in range(1, epochs)),
        "median overhead (%)": statistics.median(percents),
        "mean overhead (%)": statistics.fmean(percents),
        "largest overhead (%)": max(percents),
        "one-off cost (s)": extra[0] - statistics.median(extra[1:]),
    }


def share_under_budget(run: Run, budget: float | None, splits: data.Splits, epochs: int) -> dict[str, Any]:
    """The share of the small CNN's run that passes inside the monitor's hooks, timed from outside the monitor."""
    monitor, spent = BoundsMonitor(time_budget=budget, summary=False), []

    def timed(hook: Any, *args: Any, **kwargs: Any) -> None:
        spent.append(seconds(lambda: hook(*args, **kwargs)))

    for name in (name for name in vars(Callback) if name.startswith("on_")):
        setattr(monitor, name, partial(timed, getattr(monitor, name)))
    module = models.Classifier(models.build("cnn", splits.shape, len(splits.class_names)))
    trainer = replace(run, progress=False).trainer(max_epochs=epochs, callbacks=[monitor], logger=False)
    total = seconds(lambda: trainer.fit(module, *splits.loaders(BATCH_SIZE)))
    return {
        "time_budget": budget or "none",
        "run (s)": total,
        "monitor's share (%)": 100 * sum(spent) / total,
        "measurements": len(monitor.history),
        "epochs": epochs,
    }


def memory_growth(run: Run, epochs: int) -> list[dict[str, Any]]:
    """Python's heap and the live tensors, at a tenth, half and the end of a long monitored run on the digits."""
    rows = []

    def measure(trainer: Trainer, module: LightningModule) -> None:
        if trainer.current_epoch + 1 in (max(1, epochs // 10), epochs // 2, epochs):
            gc.collect()
            tensors = [item for item in gc.get_objects() if type(item) is torch.Tensor and item.layout == torch.strided]
            rows.append(
                {
                    "epoch": trainer.current_epoch + 1,
                    "Python heap (MB)": tracemalloc.get_traced_memory()[0] / 1e6,
                    "tensors": len(tensors),
                    "tensor memory (MB)": sum(tensor.nbytes for tensor in tensors) / 1e6,
                }
            )

    splits = data.load("digits")
    tracemalloc.start()
    _fit(run, "cnn", splits, epochs, [BoundsMonitor(summary=False), LambdaCallback(on_train_epoch_end=measure)])
    tracemalloc.stop()
    return rows


def benchmark(
    run: Run,
    networks: tuple[models.ModelName, ...] = ("cnn", "resnet18"),
    dataset: data.DatasetName = "fashion-mnist",
    epochs: Count = 2,
    memory_epochs: Count = 200,
    data_dir: Path = Path("data"),
    budgets: tuple[float | None, ...] = (None, 0.05, 0.01),
    budget_epochs: Count = 400,
    budget_dataset: data.DatasetName = "digits",
) -> None:
    """What to time.

    Args:
        networks: The models.
        dataset: Fashion-MNIST gives 55,000 training and 5,000 validation examples.
        epochs: Timed epochs after the first.
        memory_epochs: The length of the run in which memory is watched.
        data_dir: Where data sets are kept.
        budgets: The values of `time_budget` to try; null is the default schedule.
        budget_epochs: The length of each of those runs.
        budget_dataset: Their data.
    """
    run.report("memory", memory_growth(run, memory_epochs))
    if budgets:
        splits = data.load(budget_dataset, data_dir)
        run.report("budget", [share_under_budget(run, budget, splits, budget_epochs) for budget in budgets])
    if networks:
        splits = data.load(dataset, data_dir)
        rows = [time_overhead(run, model, splits, 1 + epochs) for model in run.track(networks, "Timing")]
        run.report("overhead", rows)


if __name__ == "__main__":
    main(benchmark)
