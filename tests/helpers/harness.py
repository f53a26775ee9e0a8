"""Small data sets, modules and Trainers, and the values that a monitor should find on them."""

import copy
import random
import statistics
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.loggers import Logger
from torch import nn
from torch.nn import functional
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    TensorDataset,
)

from lightning_bounds import (
    layer_correlations,
    log10_lipschitz_bound,
    log10_path_norm,
)
from tests.oracles.gaps import expected_gaps

FEATURES, CLASSES = 6, 3


def blobs(count, seed, classes=CLASSES):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(classes, (count,), generator=generator)
    return TensorDataset(
        torch.randn(count, FEATURES, generator=generator) + functional.one_hot(labels % FEATURES, FEATURES), labels
    )


TRAIN, VAL = blobs(90, 1), blobs(50, 2)


def loaders(train=TRAIN, val=VAL, **options):
    return DataLoader(train, 16, shuffle=True, **options), DataLoader(val, 16, **options)


class Stream(IterableDataset):
    def __init__(self, dataset):
        self.dataset, self.passes = dataset, 0

    def __iter__(self):
        self.passes += 1
        return (self.dataset[index] for index in range(len(self.dataset)))


def mlp(outputs=CLASSES, *, noisy=True):
    hidden = [nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.3)] if noisy else [nn.ReLU()]
    return nn.Sequential(nn.Linear(FEATURES, 8), *hidden, nn.Linear(8, outputs))


class Steps:
    """No `forward`, and a validation step that returns nothing. `loss(self, batch)` replaces the usual loss."""

    def __init__(self, net=None, loss=None, val_loss=None):
        super().__init__()
        self.net = mlp() if net is None else net
        self._loss, self._val_loss = loss, val_loss

    def loss(self, batch):
        return functional.cross_entropy(self.net(batch[0]), batch[1]) if self._loss is None else self._loss(self, batch)

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        loss = self.loss(batch) if self._val_loss is None else self._val_loss(self, batch)
        self.log("val_loss", loss, batch_size=1)

    def test_step(self, batch, batch_idx):
        self.validation_step(batch, batch_idx)

    def configure_optimizers(self):
        return torch.optim.SGD([p for p in self.parameters() if p.requires_grad], lr=0.1, momentum=0.5)


class Classifier(Steps, L.LightningModule):
    pass


class MemoryLogger(Logger):
    name, version = "memory", 0

    def __init__(self):
        super().__init__()
        self.rows = []

    def log_metrics(self, metrics, step=None):
        self.rows.append((step, dict(metrics)))

    def log_hyperparams(self, *args, **kwargs):
        pass

    def series(self, key):
        return [(step, row[key]) for step, row in self.rows if key in row]


def make_trainer(*callbacks, trainer_class=L.Trainer, **options):
    defaults = {
        "max_epochs": 2,
        "devices": 1,
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "enable_checkpointing": any(type(callback).__name__ == "ModelCheckpoint" for callback in callbacks),
    }
    return trainer_class(callbacks=list(callbacks), **{**defaults, **options})


def fit(module, *callbacks, data=None, ckpt_path=None, **options):
    trainer = make_trainer(*callbacks, **options)
    trainer.fit(module, *(data or loaders()), ckpt_path=ckpt_path)
    return trainer


def seed_all(seed=0):
    torch.manual_seed(seed), np.random.seed(seed), random.seed(seed)


def training_state(module):
    """All that a monitor must leave bit-identical."""
    return (
        {name: tensor.tolist() for name, tensor in module.state_dict().items()},
        [part.training for part in module.modules()],
        torch.get_rng_state().tolist(),
        [state.tolist() for state in torch.cuda.get_rng_state_all()] if torch.cuda.is_initialized() else [],
        (np.random.get_state()[1].tolist(), np.random.get_state()[2], random.getstate()),
    )


@torch.no_grad()
def gaps_of(logits_of, train=TRAIN, val=VAL):
    return expected_gaps(logits_of(train[:][0]), train[:][1], logits_of(val[:][0]), val[:][1])


def weight_values(net, x=VAL.tensors[0]):
    correlations = layer_correlations(net, x)
    return {
        "path_norm/log10_l1": log10_path_norm(net, x),
        "path_norm/log10_l2": log10_path_norm(net, x, q=2),
        "lipschitz/log10_upper": log10_lipschitz_bound(net, x),
        "cross_layer/alignment": statistics.fmean(correlations.alignment.values()),
        "cross_layer/pearson": statistics.fmean(correlations.pearson.values()),
        "within_layer/correlation": statistics.fmean(correlations.within_layer.values()),
    }


def all_values(net, train=TRAIN, val=VAL):
    net = copy.deepcopy(net).cpu().float().eval()
    return {**weight_values(net), **gaps_of(net, train, val)}


def assert_has(record, expected, tolerance=1e-5):
    __tracebackhide__ = True
    assert {key: record.get(key) for key in expected} == pytest.approx(expected, abs=tolerance)


def said(monitor):
    return "\n".join(monitor.notes)


class Noisy(Dataset):
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __len__(self):
        return len(TRAIN)

    def __getitem__(self, index):
        return TRAIN[index][0] + self.generator.normal(), TRAIN[index][1]


FIXTURES = Path(__file__).parents[1] / "fixtures"


def assert_no_gap(monitor, reason):
    assert not any(key.startswith("class_gap") for record in monitor.history for key in record)
    assert reason in said(monitor)
