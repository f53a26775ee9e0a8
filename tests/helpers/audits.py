"""Runs that save every checkpoint, and the classes of a LightningCLI configuration."""

from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, random_split

import lightning_bounds as lb
from tests.helpers.harness import FEATURES, Classifier, blobs, fit, loaders

TEST = blobs(60, 3)


def saved_run(module, *callbacks, folder="run", weights_only=False, **options):
    """Train, and give the paths of the checkpoints of all validations."""
    saver = ModelCheckpoint(folder, save_top_k=-1, save_weights_only=weights_only, save_on_train_epoch_end=False)
    fit(module, *callbacks, saver, **options)
    return sorted(Path(folder).glob("*.ckpt"), key=lambda path: torch.load(path, weights_only=True)["global_step"])


def audited(module, checkpoints=None, **options):
    splits = {} if "datamodule" in options else dict(zip(("train_loader", "val_loader"), loaders(), strict=True))
    return lb.audit(module, checkpoints=checkpoints, **{**splits, "progress": False, **options})


class Net(Classifier):
    def __init__(self, classes: int = 2, width: int = 8, activation: nn.Module | None = None):
        super().__init__(nn.Sequential(nn.Linear(FEATURES, width), activation or nn.ReLU(), nn.Linear(width, classes)))
        self.save_hyperparameters("classes", "width")


class Split(L.LightningDataModule):
    """Splits by the global generator if `seed` is None. Like most, it sets up only what the stage needs."""

    def __init__(self, classes: int = 3, batch_size: int = 32, seed: int | None = 0):
        super().__init__()
        self.classes, self.batch_size, self.seed = classes, batch_size, seed
        self.train = self.val = self.test = None
        self.stages = []

    def setup(self, stage):
        self.stages.append(stage)
        generator = torch.default_generator if self.seed is None else torch.Generator().manual_seed(self.seed)
        if stage == "fit":
            self.train, self.val = random_split(blobs(160, 1, self.classes), [96, 64], generator)
        elif stage == "test":
            self.test = blobs(60, 3, self.classes)

    def train_dataloader(self):
        return DataLoader(self.train, self.batch_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.val, self.batch_size)

    def test_dataloader(self):
        return DataLoader(self.test, self.batch_size)
