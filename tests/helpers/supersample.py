"""A small supersample experiment, and modules that note what they were given."""

import torch
from torch.utils.data import TensorDataset

from lightning_bounds import (
    SupersampleExperiment,
)
from tests.helpers.harness import Classifier, blobs

INPUTS, LABELS = blobs(60, 1).tensors
DATA = TensorDataset(INPUTS, LABELS, torch.arange(60))


def experiment(folder="runs", build=Classifier, data=DATA, **options):
    defaults = {"max_epochs": 2, "pairs": 22, "runs": 2, "batch_size": 8, "progress": False}
    return SupersampleExperiment(data, build, folder, **{**defaults, **options})


def contents(results):
    return [{name: tensor.tolist() for name, tensor in vars(part).items()} for part in results.supersamples]


@torch.no_grad()
def predicted(module):
    modes = {part: part.training for part in module.modules()}
    found = module.eval().net(INPUTS.to(module.device)).argmax(1).cpu()
    for part, mode in modes.items():
        part.training = mode
    return found


def keeping(modules, build):
    """Collects the modules that are built. The first two only describe the experiment."""
    return lambda: (modules.append(build()), modules[-1])[1]


class Watched(Classifier):
    def __init__(self):
        super().__init__()
        self.seen, self.validated, self.by_epoch = set(), set(), []

    def on_train_batch_start(self, batch, batch_idx):
        self.seen.update(batch[2].tolist())

    def on_validation_batch_start(self, batch, batch_idx):
        self.validated.update(batch[2].tolist())

    def on_train_epoch_end(self):
        self.by_epoch.append(predicted(self))


def again(folder="runs", **options):
    return experiment(folder, **{"build": Watched, "runs": 3, "supersamples": 2, **options})
