"""Large tensors of a validation batch are shared between the monitor's copies, but only where they are equal."""

import pytest
import torch
from torch import nn

import lightning_bounds as lb
from tests.helpers.harness import Classifier, fit, seed_all


class Editing(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = Classifier().net

    def forward(self, x):
        return self.net(x.mul_(2))


class EditingStep(Classifier):
    def validation_step(self, batch, batch_idx):
        batch[0].mul_(2)
        return super().validation_step(batch, batch_idx)


@pytest.mark.parametrize("build", [Classifier, EditingStep, lambda: Classifier(Editing())])
def test_sharing_changes_no_value(build, monkeypatch):
    def history():
        seed_all()
        fit(build(), monitor := lb.ClassGapMonitor(summary=False), max_epochs=2, limit_train_batches=1)
        return monitor.history, torch.as_tensor(monitor.examples("validation")["loss"]).tolist()

    expected = history()
    for module in ("discovery.recording", "engine.held_out"):
        monkeypatch.setattr(f"lightning_bounds.{module}.LARGE_BYTES", 0)
    assert history() == expected
