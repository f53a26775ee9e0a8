"""Tiny training runs in float64, which come out the same on any CPU. They use nothing of the package."""

from collections import defaultdict

import lightning
import numpy as np
import torch
from lightning.pytorch.loggers import Logger
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

FEATURES = 4


def examples(count, seed, classes=3):
    """Inputs, labels and groups. Inputs are multiples of 1/64 in [0, 1], so their digests never vary."""
    centres, random = np.random.RandomState(0).randint(8, 56, (classes, FEATURES)), np.random.RandomState(seed)
    labels = np.concatenate([np.arange(classes), random.randint(classes, size=count - classes)])
    inputs = (centres[labels] + random.randint(-20, 21, (count, FEATURES))).clip(0, 64) / 64
    columns = inputs, labels.astype(np.int64), random.randint(2, size=count, dtype=np.int64)
    return TensorDataset(*map(torch.from_numpy, columns))


def mlp(classes=3, activation=nn.ReLU):
    return nn.Sequential(nn.Linear(FEATURES, 8), activation(), nn.Linear(8, 6), activation(), nn.Linear(6, classes))


def normalised_mlp():
    """LayerNorm has a Lipschitz bound only on a box."""
    return nn.Sequential(nn.Linear(FEATURES, 6), nn.LayerNorm(6), nn.GELU(), nn.Linear(6, 3))


class ResidualNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(1, 4, 2, padding=1), nn.BatchNorm2d(4), nn.ReLU())
        self.block = nn.Conv2d(4, 4, 3, padding=1)
        self.head = nn.Sequential(nn.MaxPool2d(2, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3))

    def forward(self, x):
        x = self.stem(x.view(-1, 1, 2, 2))
        return self.head(x + self.block(x).relu())


class Classifier(lightning.LightningModule):
    def __init__(self, build=mlp, rate=0.5):
        super().__init__()
        self.net, self.rate = build().double(), rate

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        return functional.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        return functional.cross_entropy(self(batch[0]), batch[1])

    def test_step(self, batch, batch_idx):
        return functional.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.rate, momentum=0.5)


class ManualClassifier(Classifier):
    def __init__(self, build=mlp):
        super().__init__(build)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers()
        optimizer.zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        optimizer.step()


class StepLogger(Logger):
    """Keeps each key's `(step, value)` pairs."""

    name, version = "steps", 0

    def __init__(self):
        super().__init__()
        self.received = defaultdict(list)

    def log_metrics(self, metrics, step=None):
        for key, value in metrics.items():
            self.received[key].append((step, float(value)))

    def log_hyperparams(self, params):
        pass


def fit(*callbacks, build=mlp, module=Classifier, data=None, ckpt_path=None, **options):
    """Trains from one seed, by default for 2 epochs of 4 steps, and returns the Trainer."""
    torch.manual_seed(0)
    model = module(build)
    order = torch.Generator().manual_seed(0)
    data = data or (DataLoader(examples(96, 1), 24, shuffle=True, generator=order), DataLoader(examples(60, 2), 30))
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}
    options = {**quiet, "max_epochs": 2, "logger": StepLogger(), **options}
    trainer = lightning.Trainer(accelerator="cpu", devices=1, callbacks=list(callbacks), **options)
    trainer.fit(model, *data, ckpt_path=ckpt_path)
    return trainer
