"""Train a classifier with BoundsMonitor, and log it for TensorBoard."""

import shlex
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback
from lightning.pytorch.loggers import TensorBoardLogger
from torch.utils.data import DataLoader

from common import data, models
from common.options import Count, Run, main
from lightning_bounds import BoundsMonitor, CannotMeasureError, figures
from lightning_bounds.reporting.files import PAGE


def fit_and_show(
    run: Run,
    name: str,
    module: models.Classifier,
    splits: data.Splits,
    loaders: Sequence[DataLoader[Any]],
    epochs: int,
    other_monitors: Sequence[Callback] = (),
) -> None:
    """Train with BoundsMonitor, save its history and figures, and say where the curves and the report are."""
    monitor = BoundsMonitor(class_names=splits.class_names)
    logger = TensorBoardLogger(run.output, name=name, default_hp_metric=False)
    trainer = run.trainer(max_epochs=epochs, callbacks=[*other_monitors, monitor], logger=logger)
    trainer.fit(module, *loaders)

    run.save_csv("history", monitor.history)
    for figure in figures.__all__:
        with suppress(CannotMeasureError):  # A figure is left out where the model has none of its values.
            getattr(figures, figure)(monitor.history).savefig(run.output / f"{figure}.png")
    print(f"Validation accuracy: {trainer.callback_metrics['accuracy/validation']:.1%}. To see the curves, run:")
    print(shlex.join([sys.executable, "-m", "tensorboard.main", "--logdir", str(run.output)]))
    print(f"Open the report in a browser: {Path(logger.log_dir, PAGE)}")


def train(
    run: Run,
    dataset: data.DatasetName = "fashion-mnist",
    model: models.ModelName = "cnn",
    epochs: Count = 10,
    batch_size: Count = 128,
    learning_rate: float = 1e-3,
    data_dir: Path = Path("data"),
    image_size: Count = 32,
    workers: int = 0,
) -> None:
    """What to train.

    Args:
        dataset: "folder" reads one folder of images per class from --data_dir.
        model: The network.
        epochs: Passes over the training data.
        batch_size: Examples per step.
        learning_rate: For Adam.
        data_dir: Where data sets are kept, or the image folder.
        image_size: The side to which a folder's images, and a pretrained network's inputs, are scaled.
        workers: Processes that load data.
    """
    splits = data.load(dataset, data_dir, image_size)
    module = models.Classifier(models.build(model, splits.shape, len(splits.class_names), image_size), learning_rate)
    fit_and_show(run, f"{dataset}-{model}", module, splits, splits.loaders(batch_size, workers), epochs)


if __name__ == "__main__":
    main(train)
