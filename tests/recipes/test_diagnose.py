import pytest
import torch
from torch.utils.data import Subset, TensorDataset

import diagnose
from common import data


@pytest.fixture(autouse=True)
def small_images(monkeypatch):
    """Each class is a fixed pattern in noise, with dark corners."""
    labels = torch.arange(3000) % 10
    images = torch.rand(10, 1, 28, 28)[labels] + 0.3 * torch.rand(3000, 1, 28, 28)
    images[..., :5, :5] = 0
    whole = Subset(TensorDataset(images, labels), range(3000))
    monkeypatch.setattr(data, "load", lambda *_: data.Splits(whole, whole, whole, []))
    monkeypatch.setattr(diagnose, "LONG_TAIL", (200,) * 10)
    monkeypatch.setattr(diagnose, "VALIDATION_PER_CLASS", 100)


def test_the_planted_problems_are_found(run):
    (row,) = run(diagnose.diagnose, "planted", "--runs", 1, "--epochs", 4, "--models", "[mlp]")
    assert [row[name] for name in ("shift", "label noise", "rare class", "every copy")] == ["1"] * 4


def test_augmented_data_without_problems_raise_no_alarm(run):
    (row,) = run(
        diagnose.diagnose, "unplanted", "--study", "unplanted", "--runs", 1, "--epochs", 1, "--models", "[cnn]"
    )
    assert [row[name] for name in ("shift", "label noise", "leakage")] == ["0"] * 3


def test_every_fold_of_the_comparison_trains_on_wrong_labels(monkeypatch):
    labels, trained_on = torch.arange(500) % 10, []
    monkeypatch.setattr(diagnose, "loader", lambda _, images, *__, **___: trained_on.append(images[:, 0, 0, 0]) or [])
    images = (torch.arange(500) < 50).float()[:, None, None, None].expand(-1, 1, 28, 28)
    diagnose.cross_validated("mlp", diagnose.Problem((images, labels), (images, labels)), 1)
    assert [float(is_wrong.mean()) for is_wrong in trained_on] == pytest.approx([0.1] * 5, abs=0.04)


def test_suspicion_ranks_the_wrong_labels_first(run):
    options = "--study", "ranking", "--runs", 1, "--epochs", 3, "--models", "[mlp]", "--per_class", 100
    (row,) = run(diagnose.diagnose, "ranking", *options)
    assert float(row["suspicion"]) > 0.9
