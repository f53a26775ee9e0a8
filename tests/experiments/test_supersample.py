import json
import math
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import Callback, EarlyStopping, StochasticWeightAveraging, WeightAveraging
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.nn import functional
from torch.utils.data import Subset, TensorDataset, default_collate

from lightning_bounds import (
    BoundsMonitor,
    CannotMeasureError,
    ClassGradientNoise,
    ConfigurationError,
    PathMagnitudePruning,
    RecordError,
    SupersampleExperiment,
    class_cmi_bounds,
    gather_supersamples,
    group_cmi_bounds,
)
from lightning_bounds.experiments.records import read_record, record_name, write_record
from tests.helpers.harness import Classifier, Stream, blobs, mlp, training_state
from tests.helpers.losses import binary, mixup, pixels
from tests.helpers.setups import SETUPS, Standalone

INPUTS, LABELS = blobs(60, 1).tensors
DATA = TensorDataset(INPUTS, LABELS, torch.arange(60))
FIXTURE = Path(__file__).parents[1] / "fixtures" / "supersample_v1"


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


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder, modules = tmp_path_factory.mktemp("finished"), []
    names = ["a/b", "$c$ (d)", "e"]
    results = experiment(folder, keeping(modules, Watched), runs=3, supersamples=2, class_names=names).run()
    return folder, results, modules[2:]


@pytest.fixture
def copied(finished, tmp_path):
    return shutil.copytree(finished[0], tmp_path / "runs")


def again(folder="runs", **options):
    return experiment(folder, **{"build": Watched, "runs": 3, "supersamples": 2, **options})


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


def test_the_bounds_are_those_of_the_plain_functions(finished):
    results, groups = finished[1], (INPUTS[:, 0] > 0).long()

    def check(summary, function, position=-1):
        each = [function(part, part.predictions[position], part.labels, part.masks) for part in results.supersamples]
        values = torch.stack([bounds.delta_cmi_bound for bounds in each])
        torch.testing.assert_close(summary.mean.delta_cmi_bound, values.mean(0))
        torch.testing.assert_close(summary.spread.delta_cmi_bound, values.std(0))

    check(results.class_bounds(epoch=1), lambda _, *runs: class_cmi_bounds(*runs), 0)
    check(results.class_bounds(metric="specificity"), lambda _, *runs: class_cmi_bounds(*runs, metric="specificity"))
    check(results.group_bounds(groups), lambda part, *runs: group_cmi_bounds(*runs, groups[part.indices]))
    check(results.subtask_bounds([1, 0, 2]), lambda _, *runs: class_cmi_bounds(*runs).subtask([1, 0, 2]))
    named = results.subtask_bounds({"a/b": 1, 2: 2})
    check(named, lambda _, *runs: class_cmi_bounds(*runs).subtask([1, 0, 2]))
    assert results.class_names == ("a/b", "$c$ (d)", "e")
    with pytest.raises(ValueError, match=r"names \[3\]"):
        results.subtask_bounds({0: 1, 3: 1})
    with pytest.raises(ValueError, match=r"epochs \[1, 2\]"):
        results.class_bounds(epoch=0)
    with pytest.raises(ValueError, match=r"`groups` must have the shape \(60\)"):
        results.group_bounds(groups[:44])


def test_tensorboard_has_each_curve_once(finished, copied):
    results = finished[1]
    results.write_tensorboard(copied / "tensorboard")
    [file] = (copied / "tensorboard").iterdir()
    events = EventAccumulator(str(file)).Reload()
    tags = events.Tags()["scalars"]
    assert sum(tag.startswith("supersample_") for tag in tags) == 3 * 11
    assert len(tags) == 3 * 11 + 5  # A chart needs its own copy of a tag with brackets.
    for group, pick in {
        "gap": lambda summary: summary.mean.gap,
        "e_cmi_spread": lambda summary: summary.spread.e_cmi_bound,
        "f_cmi_permuted": lambda summary: summary.mean.permuted.f_cmi_bound,
    }.items():
        curve = {event.step: event.value for event in events.Scalars(f"supersample_{group}/$c$ (d)")}
        assert curve == pytest.approx({epoch: float(pick(results.class_bounds(epoch=epoch))[1]) for epoch in (1, 2)})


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
    "sorted batches": (lambda: Classifier(loss=sorting), {"prediction_batch_size": 1}),
    "last epoch off the schedule": (Classifier, {"max_epochs": 3, "every_n_epochs": 2}),
    "dropped last batch": (Classifier, {"loader_options": {"drop_last": True}}),
    "max_steps": (Classifier, {"max_epochs": 3, "trainer_options": {"max_steps": 4}}),
    "weight averaging": (lambda: Classifier(mlp(noisy=False)), {"trainer_options": {"callbacks": WeightAveraging()}}),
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


@pytest.mark.filterwarnings("ignore::lightning_bounds.MonitorWarning")
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"build": lambda: Classifier(loss=sorting)}, "prediction_batch_size=1"),
        ({"loader_options": {"collate_fn": sorting_collate}}, "prediction_batch_size=1"),
        ({"data": TensorDataset(INPUTS, LABELS.masked_fill(INPUTS[:, 0] > 1.5, -100))}, "each example once"),
        ({"build": lambda: Classifier(loss=own_loss)}, "batch_fn="),
        ({"build": lambda: Classifier(loss=own_loss), "trainer_options": {"num_sanity_val_steps": 0}}, "batch_fn="),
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
