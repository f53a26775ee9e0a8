"""Train a classifier with BoundsMonitor, and log it for TensorBoard."""

import shlex
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import LambdaCallback, TQDMProgressBar
from lightning.pytorch.loggers import TensorBoardLogger
from torch.utils.data import DataLoader

from common import data, models
from common.options import Count, Run, main
from lightning_bounds import BoundsMonitor, CannotMeasureError, figures


def fit_and_show(
    run: Run,
    name: str,
    module: models.Classifier,
    splits: data.Splits,
    loaders: tuple[DataLoader[Any], DataLoader[Any]],
    epochs: int,
    other_monitors: Sequence[Callback] = (),
) -> None:
    """Train with BoundsMonitor, save its history and figures, and say where the curves and the report are."""
    monitor = BoundsMonitor(class_names=splits.class_names)
    logger = TensorBoardLogger(run.output, name=name, default_hp_metric=False)

    def show_accuracy(trainer: Trainer, _: object) -> None:
        print(f"Validation accuracy: {trainer.callback_metrics['accuracy/validation']:.1%}. To see the curves, run:")
        print(shlex.join([sys.executable, "-m", "tensorboard.main", "--logdir", str(run.output)]))

    # The output ends with the monitors' findings and the report's path. A rich progress bar would stay below those.
    bars = [TQDMProgressBar()] if run.progress else []
    callbacks = [*bars, LambdaCallback(on_train_end=show_accuracy), *other_monitors, monitor]
    trainer = run.trainer(max_epochs=epochs, callbacks=callbacks, logger=logger)
    trainer.fit(module, *loaders)

    run.save_csv("history", monitor.history)
    for figure in figures.__all__:
        with suppress(CannotMeasureError):  # A figure is left out where the model has none of its values.
            getattr(figures, figure)(monitor.history).savefig(run.output / f"{figure}.png")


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
