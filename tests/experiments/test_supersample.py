"""Training the runs of a supersample experiment."""

import math
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import Callback, EarlyStopping, StochasticWeightAveraging
from torch import nn
from torch.nn import functional
from torch.utils.data import Subset, TensorDataset, default_collate

from lightning_bounds import (
    CannotMeasureError,
    ConfigurationError,
    RecordError,
    gather_supersamples,
)
from tests.helpers.harness import Classifier, Stream, mlp, training_state
from tests.helpers.losses import binary, mixup, pixels
from tests.helpers.setups import SETUPS, Standalone, weight_averaging
from tests.helpers.supersample import DATA, INPUTS, LABELS, Watched, again, contents, experiment, keeping, predicted


def test_each_run_trains_on_its_half_and_its_predictions_belong_to_the_pairs(finished):
    _, results, modules = finished
    runs = [(part, run) for part in results.supersamples for run in range(3)]
    for (part, run), module in zip(runs, modules, strict=True):
        assert len(part.indices.unique()) == 44
        assert torch.equal(part.labels, LABELS[part.indices])
        assert module.validated < module.seen == set(part.indices[torch.arange(22), part.masks[run]].tolist())
        assert part.predictions[:, run].tolist() == [found[part.indices].tolist() for found in module.by_epoch]
    assert len({str(part.masks[run]) for part, run in runs}) == 6
    assert not torch.equal(*(part.indices for part in results.supersamples))


def test_jobs_in_any_order_and_folder_give_the_same_runs_and_leave_the_generators(finished):
    module = Classifier()
    before = training_state(module)
    again("b").train(job=1, jobs=2)
    again("a").train(job=0, jobs=2)
    assert training_state(module) == before
    assert contents(gather_supersamples("a", "b")) == contents(finished[1])
    with pytest.raises(RecordError, match="lacks 3 of 6 runs: supersample-000-run-0001"):
        again("a").gather()
    with pytest.warns(UserWarning, match=r"supersamples \[1\] have only one run"):
        assert len(again("a").gather(allow_missing=True).supersamples) == 1


class NoValidation(Classifier):
    validation_step = LightningModule.validation_step


def mixing():
    return Classifier(loss=mixup, val_loss=lambda m, batch: functional.cross_entropy(m.net(batch[0]), batch[1]))


def sorting(module, batch):
    order = batch[0][:, 0].argsort()
    return functional.cross_entropy(module.net(batch[0][order]), batch[1][order])


def sorting_collate(examples):
    return default_collate(sorted(examples, key=lambda example: float(example[0][0])))


def mixing_collate(examples):
    inputs, labels, _ = default_collate(examples)
    return tuple(0.75 * part + 0.25 * part.roll(1, 0) for part in (inputs, functional.one_hot(labels, 3)))


MIXING_LOADER = {"loader_options": {"collate_fn": mixing_collate}}


def own_loss(module, batch):
    return -module.net(batch[0]).log_softmax(1).gather(1, batch[1][:, None]).mean()


def loss_without_labels(module, batch):
    return module.net(batch[0]).square().mean()


def masked(index):
    def loss(module, batch):
        return (functional.cross_entropy(module.net(batch[0]), batch[1], reduction="none") * (batch[2] > index)).mean()

    return loss


class Shifting(Callback):
    def on_train_end(self, trainer, module):
        module.net[-1].bias.data[0] += 5


CASES = {
    "pytorch_lightning": (Standalone, {}),
    "lazy layer": (lambda: Classifier(nn.LazyLinear(3)), {}),
    "no validation step": (NoValidation, {}),
    "mixup": (mixing, {}),
    "no sanity check": (Classifier, {"trainer_options": {"num_sanity_val_steps": 0}}),
    "mixup, no sanity check": (mixing, {"trainer_options": {"num_sanity_val_steps": 0}}),
    "other weights at the end": (NoValidation, {"trainer_options": {"callbacks": Shifting()}}),
    "an extra epoch": (Classifier, {"trainer_options": {"callbacks": StochasticWeightAveraging(1.0, 1, 1)}}),
    "a mask that keeps all": (lambda: Classifier(loss=masked(-1)), {}),
    "mixup in the loader": (NoValidation, {**MIXING_LOADER, "clean_collate_fn": default_collate}),
    "own loss": (lambda: Classifier(loss=own_loss), {"batch_fn": lambda batch: batch[:2], "output_fn": lambda x: x}),
    "own loss, found": (lambda: Classifier(loss=own_loss), {}),
    "sorted batches": (lambda: Classifier(loss=sorting), {"prediction_batch_size": 1}),
    "last epoch off the schedule": (Classifier, {"max_epochs": 3, "every_n_epochs": 2}),
    "dropped last batch": (Classifier, {"loader_options": {"drop_last": True}}),
    "max_steps": (Classifier, {"max_epochs": 3, "trainer_options": {"max_steps": 4}}),
    "weight averaging": (lambda: Classifier(mlp(noisy=False)), {}),
    "workers": (Classifier, {"loader_options": {"num_workers": 1, "persistent_workers": True}}),
    **{
        name: (SETUPS[name].module, {"trainer_options": SETUPS[name].options})
        for name in ("collecting hook", "manual optimisation", "compiled module", "accumulation", "validation by steps")
    },
}
SLOW = (
    *("workers", "compiled module", "collecting hook", "accumulation", "validation by steps", "no sanity check"),
    *("mixup", "lazy layer", "dropped last batch", "manual optimisation", "no validation step", "sorted batches"),
)


@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.slow] * (n in SLOW)) for n in CASES])
def test_the_last_predictions_are_those_of_the_trained_module(name):
    (build, options), modules = CASES[name], []
    if name == "weight averaging":
        options = {"trainer_options": {"callbacks": weight_averaging()}}
    [part] = experiment(build=keeping(modules, build), **options).run().supersamples
    assert part.predictions[-1].tolist() == [predicted(module)[part.indices].tolist() for module in modules[2:]]


def test_each_run_stops_early_by_itself_on_the_given_validation_data():
    modules, stopping = [], EarlyStopping("val_loss", min_delta=100, patience=1)
    options = {"val_dataset": Subset(DATA, range(5)), "trainer_options": {"callbacks": [stopping]}}
    [part] = experiment(build=keeping(modules, Watched), max_epochs=4, **options).run().supersamples
    for run, module in enumerate(modules[2:]):
        first, last = (found[part.indices].tolist() for found in module.by_epoch)
        assert part.predictions[:, run].tolist() == [first, last, last, last]
        assert module.validated == set(range(5))


class Jittered(TensorDataset):
    def __getitem__(self, index):
        return INPUTS[index] + torch.randn(6), LABELS[index]


class Unrepeatable(TensorDataset):
    def __getitem__(self, index):
        return INPUTS[index] + np.random.default_rng().random(), LABELS[index]


@pytest.mark.slow
def test_augmented_data():
    experiment("seeded", data=Jittered(LABELS)).train(jobs=2)
    assert len(experiment("seeded", data=Jittered(LABELS)).run().supersamples[0].masks) == 2
    modules = []
    results = experiment(build=keeping(modules, Classifier), data=Unrepeatable(LABELS), clean_dataset=DATA).run()
    [part] = results.supersamples
    assert part.predictions[-1, -1].tolist() == predicted(modules[-1])[part.indices].tolist()


class Diverging(Callback):
    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch:
            module.net[0].weight.data.fill_(math.nan)


SHARED, FROZEN, TABLE = mlp(), mlp().requires_grad_(False), torch.zeros(4, 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"build": lambda: Classifier(loss=sorting)}, "prediction_batch_size=1"),
        ({"loader_options": {"collate_fn": sorting_collate}}, "prediction_batch_size=1"),
        ({"data": TensorDataset(INPUTS, LABELS.masked_fill(INPUTS[:, 0] > 1.5, -100))}, "each example once"),
        ({"build": lambda: Classifier(loss=loss_without_labels)}, "batch_fn="),
        (
            {"build": lambda: Classifier(loss=loss_without_labels), "trainer_options": {"num_sanity_val_steps": 0}},
            "batch_fn=",
        ),
        ({"build": lambda: Classifier(loss=masked(5))}, "each example once"),
        ({"build": lambda: binary(3)}, "several labels per example"),
        ({"build": pixels}, "per pixel"),
        (MIXING_LOADER, "clean_collate_fn="),
        ({"data": (INPUTS, LABELS)}, "TensorDataset"),
        ({"data": {"train": DATA, "test": DATA}}, "one split"),
        ({"val_dataset": []}, "`val_dataset` is empty"),
        ({"trainer_options": {"callbacks": [Diverging()]}}, "after epoch 2.*NaN"),
        ({"clean_dataset": Subset(DATA, range(59, -1, -1))}, "other labels"),
        ({"clean_dataset": Subset(DATA, range(5))}, "`clean_dataset` has 5"),
        ({"data": Unrepeatable(LABELS)}, "clean_dataset="),
        ({"data": Stream(DATA)}, "length and indices"),
        ({"build": lambda: Classifier(SHARED)}, "the same `net.0.weight`"),
        ({"build": lambda: Classifier(nn.Sequential(FROZEN, nn.Linear(3, 3)))}, "the same `net.0.1.running_mean`"),
        ({"build": lambda: Classifier(nn.Embedding.from_pretrained(TABLE, freeze=False))}, "the same `net.weight`"),
        ({"build": SHARED}, "must be a function"),
        ({"build": mlp}, "must return a LightningModule"),
        ({"class_names": ["a", "b"]}, "2 names"),
        ({"runs": 1}, "One run"),
        ({"pairs": 31}, "62 examples"),
        ({"loader_options": {"sampler": [0]}}, "sampler"),
        ({"trainer_options": {"accelerator": "cpu", "devices": 2}}, "one device"),
    ],
)
@pytest.mark.may_warn("no known classification loss", "NaN or infinity")
def test_refusals_leave_no_record(options, message, tmp_path):
    with pytest.raises((ConfigurationError, CannotMeasureError), match=message):
        experiment(**options).run()
    assert not list(tmp_path.rglob("*.npz"))


@pytest.mark.slow
def test_two_tasks_of_a_cluster_job_share_a_folder(finished, tmp_path):
    cluster = {"SLURM_NTASKS": "2", "SLURM_NODEID": "0", "SLURM_JOB_NAME": "runs"}
    tasks = [
        subprocess.Popen(
            [sys.executable, "-m", __name__, tmp_path / "runs"],
            cwd=Path(__file__).parents[2],
            env={**os.environ, **cluster, "SLURM_PROCID": task, "SLURM_LOCALID": task, "PYTHONHASHSEED": task},
        )
        for task in "01"
    ]
    assert [task.wait(300) for task in tasks] == [0, 0]
    assert contents(again().gather()) == contents(finished[1])


if __name__ == "__main__":
    again(sys.argv[1]).train(job=int(os.environ["SLURM_PROCID"]), jobs=2)
