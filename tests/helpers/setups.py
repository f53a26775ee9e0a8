"""The modules, data and Trainer options under which every callback has to keep its promises."""

import random
from collections import defaultdict
from dataclasses import dataclass, field

import lightning as L
import numpy as np
import pytest
import pytorch_lightning
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.data import DataLoader, Dataset

from lightning_bounds import BoundsMonitor, ClassGapMonitor, CrossLayerCorrelationMonitor, PathNormMonitor
from tests.helpers.harness import (
    TRAIN,
    VAL,
    Classifier,
    MemoryLogger,
    Steps,
    Stream,
    loaders,
    make_trainer,
    mlp,
    seed_all,
    training_state,
)
from tests.helpers.versions import compiled_module

MONITORS = {
    "bundle": lambda **schedule: [BoundsMonitor(**schedule)],
    "separate": lambda **schedule: [
        monitor(on_unsupported="warn", **schedule)
        for monitor in (CrossLayerCorrelationMonitor, PathNormMonitor, ClassGapMonitor)
    ],
}


MODULE_GENERATOR = random.Random()


class Augmented(Dataset):
    """Draws from every kind of generator, and adds nothing, so that the expected gaps stay known."""

    def __init__(self):
        self.generator = torch.Generator().manual_seed(3)
        numpy_generator = np.random.default_rng(3)
        self.transform = lambda: numpy_generator.random()

    def __len__(self):
        return len(TRAIN)

    def draws(self):
        own = torch.rand(1, generator=self.generator).item(), self.transform(), MODULE_GENERATOR.random()
        return (*own, torch.rand(1).item(), np.random.rand(), random.random())

    def __getitem__(self, index):
        return *TRAIN[index], sum(self.draws())


def with_draws():
    MODULE_GENERATOR.seed(0)
    return DataLoader(Augmented(), 16, shuffle=True, generator=torch.Generator().manual_seed(5)), loaders()[1]


class UsesDraws(Classifier):
    def training_step(self, batch, batch_idx):
        return self.loss(batch) * batch[2].mean().float() / 3


class Manual(Classifier):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        for optimizer in self.optimizers():
            optimizer.zero_grad()
            self.manual_backward(self.loss(batch))
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.SGD(self.net[index].parameters(), lr=0.1) for index in (0, -1)]


class Collector:
    def __init__(self):
        self.seen = defaultdict(list)

    def collect(self, module, args, output):
        self.seen["hidden"].append(output)


class KeepsActivations(Classifier):
    """A helper's hook collects activations for the loss, and `forward` logs."""

    def __init__(self):
        super().__init__()
        self.collector = Collector()
        self.net[0].register_forward_hook(self.collector.collect)

    def forward(self, x):
        if self.trainer.validating:
            self.log("val_loss", x.mean(), batch_size=1)
        return self.net(x)

    def loss(self, batch):
        loss = nn.functional.cross_entropy(self(batch[0]), batch[1])
        return loss + 0.1 * torch.stack(self.collector.seen.pop("hidden")).square().mean()


class CachesNoise(Augmented):
    def __init__(self):
        self.cache = {}

    def draws(self):
        return self.cache.setdefault(len(self.cache) % 90, torch.rand(3).tolist())


class Standalone(Steps, pytorch_lightning.LightningModule):
    pass


class Late(Classifier):
    def configure_model(self):
        self.net = nn.Sequential(nn.LazyLinear(8), nn.ReLU(), nn.Linear(8, 3))
        self.net(TRAIN[:2][0])


def frozen_norm():
    module = Classifier()
    module.net[1].eval()
    return module


def reparametrized():
    net = mlp()
    prune.random_unstructured(net[0], "weight", 0.3)
    parametrizations.spectral_norm(net[-1])
    return Classifier(net)


def plain_copy(module):
    """The network as an ordinary one, with its effective weights."""
    net, twin = getattr(module.net, "_orig_mod", module.net).eval(), mlp()
    if len(net) != len(twin):
        return net
    net(VAL[:2][0].to(next(net.parameters())))
    twin.load_state_dict({name: getattr(net[int(name[0])], name[2:]) for name in twin.state_dict()})
    return twin


def weight_averaging(**options):
    if not hasattr(L.pytorch.callbacks, "WeightAveraging"):
        pytest.skip("This release of Lightning has no WeightAveraging.")
    return L.pytorch.callbacks.WeightAveraging(**options)


@dataclass
class Setup:
    module: object = Classifier
    data: object = loaders
    options: dict = field(default_factory=dict)
    schedule: dict = field(default_factory=dict)
    callbacks: object = list
    tolerance: float = 1e-5
    gap_tolerance: float | None = 1e-5


def compiled(backend):
    return lambda: compiled_module(Classifier(), backend)


SETUPS = {
    "plain": Setup(),
    "workers": Setup(data=lambda: loaders(num_workers=1, persistent_workers=True), schedule={"every_n_train_steps": 4}),
    "generators": Setup(UsesDraws, with_draws),
    "caching data set": Setup(UsesDraws, lambda: loaders(CachesNoise())),
    "collecting hook": Setup(KeepsActivations),
    "frozen BatchNorm": Setup(frozen_norm),
    "pruned and spectral norm": Setup(reparametrized, schedule={"every_n_train_steps": 2}),
    "configure_model": Setup(Late),
    "bf16-mixed": Setup(options={"precision": "bf16-mixed"}, gap_tolerance=0.08),
    "bf16-true": Setup(options={"precision": "bf16-true"}, gap_tolerance=0.08),
    "float64": Setup(options={"precision": "64-true"}),
    "compiled module": Setup(compiled("aot_eager")),
    "compiled network": Setup(lambda: Classifier(torch.compile(mlp(), backend="aot_eager"))),
    "accumulation": Setup(options={"accumulate_grad_batches": 4, "val_check_interval": 3}),
    "accumulation by steps": Setup(options={"accumulate_grad_batches": 2}, schedule={"every_n_train_steps": 2}),
    "manual optimisation": Setup(Manual, schedule={"every_n_train_steps": 3}),
    "weight averaging": Setup(
        callbacks=lambda: [weight_averaging(use_buffers=False)], module=lambda: Classifier(mlp(noisy=False))
    ),
    "validation by steps": Setup(options={"val_check_interval": 4, "check_val_every_n_epoch": None}),
    "validation every other epoch": Setup(options={"check_val_every_n_epoch": 2}),
    "no validation": Setup(data=lambda: loaders()[:1], gap_tolerance=None),
    "one long epoch": Setup(options={"max_epochs": 1}, schedule={"every_n_train_steps": 2}),
    "streams": Setup(data=lambda: [DataLoader(Stream(split), 16) for split in (TRAIN, VAL)]),
    "fast_dev_run": Setup(options={"fast_dev_run": 6}),
    "pytorch_lightning": Setup(Standalone, options={"trainer_class": pytorch_lightning.Trainer}),
    "inductor": Setup(compiled("inductor")),
    "inductor network": Setup(lambda: Classifier(torch.compile(mlp()))),
}


def train(setup, monitors, sanity_steps):
    torch.compiler.reset()
    seed_all()
    module, logger = setup.module(), MemoryLogger()
    options = {"num_sanity_val_steps": sanity_steps, "logger": logger, **setup.options}
    trainer = make_trainer(*setup.callbacks(), *monitors, **options)
    trainer.fit(module, *setup.data())
    return module, (training_state(module), logger.series("val_loss"), trainer.global_step)


class Data(L.LightningDataModule):
    def __init__(self, batch_size: int = 16):
        super().__init__()
        self.batch_size = batch_size

    def train_dataloader(self):
        return DataLoader(TRAIN, self.batch_size, shuffle=True, drop_last=True)

    def val_dataloader(self):
        return DataLoader(VAL, self.batch_size)

    test_dataloader = val_dataloader


class Configurable(Classifier):
    def __init__(self):
        super().__init__()
