"""Stored runs: writing them safely, and refusing damaged ones or those of another experiment."""

import json
import math
import shutil
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

from lightning_bounds import (
    BoundsMonitor,
    ClassGradientNoise,
    PathMagnitudePruning,
    RecordError,
    gather_supersamples,
)
from lightning_bounds.experiments.records import read_record, record_name, write_record
from tests.helpers.harness import Classifier, mlp
from tests.helpers.supersample import DATA, INPUTS, LABELS, Watched, again, contents, experiment

FIXTURE = Path(__file__).parents[1] / "fixtures" / "supersample_v1"


def test_a_kill_while_writing_loses_only_that_run(finished, copied, monkeypatch, capsys):
    (copied / record_name(1, 1)).unlink()
    others = {path: path.stat().st_mtime_ns for path in copied.glob("*.npz")}

    def interrupted(file, **arrays):
        file.write(b"PK")
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(np, "savez_compressed", interrupted)
        patch.setattr(Path, "unlink", lambda *_, **__: None)
        with pytest.raises(KeyboardInterrupt):
            again().train()
    assert len(list(copied.glob(".*.tmp"))) == 1
    assert contents(again(progress=True).run()) == contents(finished[1])
    assert others == {path: path.stat().st_mtime_ns for path in others}
    assert "1 of 1 done (supersample 1, run 1)" in capsys.readouterr().err


def with_one_other_input(position):
    inputs = INPUTS.clone()
    inputs[position] += 1e-3
    return TensorDataset(inputs, *DATA.tensors[1:])


def with_other_layers():
    module = Watched()
    module.net = mlp(noisy=False)
    return module


def with_attributes(**attributes):
    module = Watched()
    vars(module).update(attributes)
    return module


def with_other_optimizer():
    module = Watched()
    module.configure_optimizers = lambda: torch.optim.SGD(module.parameters(), lr=0.2, momentum=0.5)
    return module


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seed": 1}, "seed is 0 against 1"),
        ({"pairs": 20}, "pairs is 22 against 20"),
        ({"max_epochs": 3}, "max_epochs is 2 against 3"),
        ({"data": with_one_other_input(slice(None))}, "data is"),
        ({"data": TensorDataset(INPUTS, (LABELS + 1) % 3, DATA.tensors[2])}, "data is"),
        ({"build": with_other_layers}, "layers is"),
        ({"build": lambda: with_attributes(learning_rate=0.1)}, "module.learning_rate"),
        ({"build": lambda: with_attributes(mixes=True, loss_name="focal")}, "module.mixes.*module.loss_name"),
        ({"build": with_other_optimizer}, "lr=0.1.*lr=0.2"),
        ({"trainer_options": {"callbacks": ClassGradientNoise(2, 0.3)}}, r"Noise\(classes=\[2\], std=0.3\)"),
        ({"loader_options": {"drop_last": True}}, "drop_last"),
        ({"trainer_options": {"callbacks": PathMagnitudePruning(0.4)}}, r"Pruning\(.*0.4"),
        ({"val_dataset": DATA}, "validation size"),
        ({"trainer_options": {"gradient_clip_val": 1.0}}, "gradient_clip_val"),
    ],
)
def test_another_experiments_folder_is_refused(copied, options, message):
    with pytest.raises(RecordError, match=f"run-0000.npz is from a different experiment.*{message}"):
        again(**options).run()


def test_a_monitor_or_another_machines_path_is_the_same_experiment(finished, copied):
    options = {"trainer_options": {"callbacks": [BoundsMonitor()]}}
    results = again(build=lambda: with_attributes(data_dir=str(copied)), **options).gather()
    assert contents(results) == contents(finished[1])


def test_one_changed_example_is_noticed(finished, copied):
    first, second = (set(part.indices.flatten().tolist()) for part in finished[1].supersamples)
    with pytest.raises(RecordError, match=r"supersample-001-run-0000\.npz is from a different supersample"):
        again(data=with_one_other_input(min(second - first))).run()


def rewritten(path, **changes):
    with np.load(path) as archive:
        arrays = dict(archive)
    np.savez(path, **{**arrays, **changes})


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-30]), "truncated"),
        (lambda path: path.write_bytes(b""), "truncated"),
        (lambda path: rewritten(path, mask=np.array([{}] * 22)), "damaged"),
        (lambda path: rewritten(path, mask=np.zeros(21, int)), "damaged"),
        (lambda path: rewritten(path, header="[]"), "damaged"),
        (lambda path: rewritten(path, header=json.dumps({"format_version": 1})), "damaged.*header"),
        (lambda path: rewritten(path, header=json.dumps({"format_version": 2})), "format 2"),
        (lambda path: shutil.copy(path.with_name(record_name(0, 0)), path), "duplicate of .*run-0000"),
        (lambda path: write_record(replace(read_record(path), examples="0"), path), "different supersample"),
        (lambda path: shutil.copy(FIXTURE / path.name, path), "different experiment"),
    ],
)
def test_bad_records_are_refused_by_name(copied, damage, message):
    damage(path := copied / record_name(0, 1))
    before = path.read_bytes()
    for read in (lambda: gather_supersamples(copied), again().run):
        with pytest.raises(RecordError, match=f"{path.name} .*{message}"):
            read()
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    ("target", "error"),
    [
        ("numpy.load", MemoryError),
        ("lightning_bounds.experiments.records.checked_indices", ValueError),
        ("lightning_bounds.experiments.identity._described", TypeError),
        ("tests.helpers.supersample.Watched.configure_optimizers", MemoryError),
    ],
)
def test_a_bug_or_lack_of_memory_is_not_blamed_on_the_records(copied, monkeypatch, target, error):
    monkeypatch.setattr(target, Mock(side_effect=error("injected")))
    with pytest.raises(error, match=r"^injected$"):
        again().gather()


def test_optimizers_that_need_a_trainer_are_not_compared(finished, copied, monkeypatch):
    monkeypatch.setattr(Watched, "configure_optimizers", lambda module: module.trainer.max_epochs)
    assert contents(again().gather()) == contents(finished[1])


def test_a_record_that_another_experiment_wrote_meanwhile_is_kept(tmp_path):
    path = tmp_path / "runs" / record_name(0, 1)

    class Overtaken(Classifier):
        def on_train_end(self):
            shutil.copy(FIXTURE / path.name, path)

    with pytest.raises(RecordError, match="different experiment"):
        experiment(build=Overtaken).train()
    assert path.read_bytes() == (FIXTURE / path.name).read_bytes()


class Memorising(Classifier):
    """Predicts the class 0, except for the examples that it was trained on. It wrote the fixture."""

    def __init__(self):
        super().__init__(nn.Embedding.from_pretrained(torch.tensor([[0.01, 0.0]] * 8), freeze=False))

    def loss(self, batch):
        return functional.cross_entropy(self.net(batch[0]), batch[1])


def memorising(folder):
    return experiment(folder, Memorising, TensorDataset(torch.arange(8), torch.ones(8).long()), pairs=4)


def test_the_first_format_is_read_and_resumed(tmp_path):
    results = gather_supersamples(FIXTURE)
    assert results.class_bounds().mean.gap.tolist() == pytest.approx([math.nan, 1], nan_ok=True)
    (shutil.copytree(FIXTURE, tmp_path / "runs") / record_name(0, 1)).unlink()
    assert contents(memorising("runs").run()) == contents(results)
