"""Whole runs whose data, hooks or model keep state: training is the same to the bit, with and without a monitor."""

import lightning as L
import pytest
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset, default_collate

from lightning_bounds import ClassGapMonitor, PathNormMonitor, progress
from lightning_bounds.isolation import worker
from tests.helpers.harness import TRAIN, VAL, Classifier, fit, make_trainer, said, seed_all, training_state
from tests.helpers.stateful import STATEFUL


class Drawing(Dataset):
    def __init__(self, draw):
        self.draw = draw

    def __len__(self):
        return len(TRAIN)

    def __getitem__(self, index):
        self.draw("data set", index)
        return TRAIN[index]


class Stateful(L.LightningDataModule):
    """Each place has a state of its own, and `drawn` has every value that training got."""

    def __init__(self, kind):
        super().__init__()
        self.states = {place: STATEFUL[kind]() for place in ("data set", "collate", "loader", "hook", "forward")}
        self.drawn = []

    def draw(self, place, key):
        self.drawn.append((place, self.states[place](key)))

    def collate(self, items):
        self.draw("collate", len(items))
        return default_collate(items)

    def train_dataloader(self):
        self.draw("loader", 0)
        return DataLoader(Drawing(self.draw), 16, shuffle=True, collate_fn=self.collate)

    def val_dataloader(self):
        return DataLoader(VAL, 16)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        self.draw("hook", len(self.drawn) % 100)
        return batch


@pytest.mark.parametrize("can_fork", [worker.can_fork(), False])
@pytest.mark.parametrize("kind", ["cache with NumPy flags", "slots", "cycle"])
def test_state_anywhere_leaves_training_as_it_was(kind, can_fork, monkeypatch):
    def run(*callbacks):
        seed_all()
        module, data, trainer = Classifier(), Stateful(kind), make_trainer(*callbacks)
        module.net.register_forward_pre_hook(lambda _, args: data.draw("forward", len(args[0])))
        trainer.validate(module, datamodule=data, verbose=False)
        trainer.fit(module, datamodule=data)
        return training_state(module), data.drawn

    monkeypatch.setattr(worker, "can_fork", lambda: can_fork)
    monitor = ClassGapMonitor(probe_size=30)
    assert run(monitor) == run()
    assert all("class_gap/worst" in record for record in monitor.history)
    assert ("read in the training process, because this platform" in said(monitor)) != can_fork


def test_the_data_module_is_restored_where_forward_reaches_it_through_the_trainer():
    class Reaching(Classifier):
        def forward(self, x):
            self.trainer.datamodule.draw("forward", 0)
            return self.net(x)

    def run(*callbacks):
        seed_all()
        module = Reaching(loss=lambda self, batch: functional.cross_entropy(self(batch[0]), batch[1]))
        make_trainer(*callbacks).fit(module, datamodule=(data := Stateful("slots")))
        return data.drawn

    assert run(PathNormMonitor()) == run()


@pytest.mark.parametrize("has_bar", [True, False])
def test_slow_work_shows_progress_unless_the_trainers_bar_is_off(has_bar, monkeypatch, capsys):
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    fit(Classifier(), ClassGapMonitor(probe_size=30), max_epochs=1, enable_progress_bar=has_bar)
    shown = "".join(capsys.readouterr())
    assert {text in shown for text in ("Reading labels", "Measuring:", "Computing quantities")} == {has_bar}
