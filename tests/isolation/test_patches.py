"""A copy or pickle that is made while a monitor watches has nothing of the monitor in it."""

import copy
import inspect
import pickle

import lightning as L
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from torch import nn

from lightning_bounds import ClassGapMonitor
from lightning_bounds.isolation.patches import replaced
from tests.helpers.harness import Classifier, fit, loaders, make_trainer, seed_all, training_state

COPIERS = {"deepcopy": copy.deepcopy, "pickle": lambda original: pickle.loads(pickle.dumps(original))}


class Distilling(Classifier):
    """Each validation step, and the first training step, takes a frozen copy of the module as its teacher."""

    def __init__(self, copier):
        super().__init__()
        self.copier, self.teachers = copier, []

    def forward(self, x):
        return self.net(x)

    def loss(self, batch):
        if not (self.training and self.teachers):
            self.teachers = []
            self.teachers = [COPIERS[self.copier](self).eval().requires_grad_(False)]
            assert not any(part._forward_hooks or part._forward_pre_hooks for part in self.teachers[0].modules())
        assert list(inspect.signature(self.forward).parameters) == ["x"]
        scores = self(batch[0])
        return nn.functional.cross_entropy(scores, batch[1]) + (scores - self.teachers[0](batch[0])).square().mean()


@pytest.mark.parametrize("copier", COPIERS)
def test_a_teacher_that_a_step_copies_is_independent(copier):
    def run(*callbacks):
        seed_all()
        fit(module := Distilling(copier), *callbacks, num_sanity_val_steps=0)
        return training_state(module)

    assert run(monitor := ClassGapMonitor(), ClassGapMonitor(prefix="other/")) == run()
    assert "class_gap/worst" in monitor.history[-1]


class Data(L.LightningDataModule):
    def train_dataloader(self):
        return loaders()[0]

    def val_dataloader(self):
        return loaders()[1]


class Pickling(L.Callback):
    """Does what a spawned worker's start does if `collate_fn` is a method of the DataModule, which has the Trainer."""

    def on_validation_batch_start(self, trainer, *_):
        twin = pickle.loads(pickle.dumps(trainer.datamodule)).trainer
        assert twin.logger.save.__self__ is twin.logger
        assert twin.strategy.load_model_state_dict.__self__ is twin.strategy


def test_the_trainer_can_be_pickled_during_a_run(tmp_path):
    trainer = make_trainer(monitor := ClassGapMonitor(), Pickling(), logger=CSVLogger(tmp_path), log_every_n_steps=1)
    trainer.validate(module := Classifier(), Data(), verbose=False)
    trainer.fit(module, Data())
    assert len(monitor.history) == 3


def test_a_copy_keeps_the_instances_own_method():
    layer = nn.Identity()
    layer.forward = torch.neg
    with replaced(layer, "forward", torch.exp):
        twin = copy.deepcopy(layer)
    assert twin.forward is layer.forward is torch.neg
