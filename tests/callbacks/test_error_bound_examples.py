"""Which held-out examples ErrorBoundMonitor counts, which it refuses, and when `test` may take a single look."""

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler, default_collate

from lightning_bounds import CannotMeasureError, MonitorWarning
from lightning_bounds.sampling.loaders import shuffled
from tests.helpers import ranks
from tests.helpers.guarantees import RESERVED, assert_bounds, assert_refused, conditions, monitor
from tests.helpers.harness import (
    TRAIN,
    VAL,
    Classifier,
    MemoryLogger,
    Noisy,
    Stream,
    blobs,
    fit,
    loaders,
    make_trainer,
    mlp,
    said,
)
from tests.helpers.setups import Data

TEST = blobs(60, 7)


def joined(*parts):
    return TensorDataset(*map(torch.cat, zip(*parts, strict=True)))


def on(val, train=TRAIN, **options):
    return DataLoader(train, 16, shuffle=True), DataLoader(val, 16, **options)


def single_test(watcher, module, data, path=None, **options):
    trainer = make_trainer(watcher, **options)
    return trainer.test(module, DataLoader(data, 16), ckpt_path=path, verbose=False)[0]


@pytest.mark.parametrize("kind", [lambda data: data, Stream], ids=["indexed", "stream"])
def test_copies_count_only_as_errors(kind):
    data = joined(VAL[:], VAL[:20], TRAIN[:30])
    both = DataLoader(kind(TRAIN), 16), DataLoader(kind(data), 16)
    fit(module := Classifier(), watcher := monitor(), data=both)
    assert_bounds(watcher.history[-1], module.net, 0.45, data, is_copy=torch.arange(100) >= 50)
    assert "20 of an earlier example, and 30 of training's" in said(watcher)


def test_it_says_how_much_training_data_it_compared_and_refuses_where_a_sample_shows_copies():
    fit(Classifier(), watcher := monitor(probe_size=30), max_epochs=1)
    assert "30 of 90 training examples" in said(watcher)
    assert not conditions(watcher.history[-1])["training_not_compared"].is_checked
    with pytest.warns(MonitorWarning, match="more copies are likely.*probe_size=None"):
        fit(Classifier(), watcher := monitor(probe_size=30), data=on(joined(VAL[:], TRAIN[:40])), max_epochs=1)
    assert not watcher.history


class Resampling:
    def __len__(self):
        return 45

    def __iter__(self):
        return iter(torch.randperm(90)[:45].tolist())


@pytest.mark.parametrize(("order", "limit"), [({"sampler": Resampling()}, 1.0), ({"shuffle": True}, 3)])
def test_one_epoch_of_changing_training_examples_is_only_a_sample(order, limit):
    data = DataLoader(TRAIN, 15, **order), DataLoader(joined(VAL[:], TRAIN[:40]), 16)
    with pytest.warns(MonitorWarning, match="among the 45 training examples.*more copies are likely"):
        fit(Classifier(), watcher := monitor(), data=data, max_epochs=1, limit_train_batches=limit)
    assert not watcher.history


def test_examples_that_an_earlier_fit_trained_on_stay_seen():
    fit(module := Classifier(), watcher := monitor(), max_epochs=1)
    data = joined(VAL[:], TRAIN[:30])
    fit(module, watcher, data=on(data, TEST), max_epochs=1)
    assert_bounds(watcher.history[-1], module.net, RESERVED / 4, data, is_copy=torch.arange(80) >= 50)


def test_augmented_training_data_are_stated_as_unchecked():
    fit(Classifier(), watcher := monitor(), data=on(VAL, Noisy()), max_epochs=1, precision="64-true")
    assert "training_augmented" in conditions(watcher.history[-1])


@pytest.mark.parametrize(("options", "drop_last", "count"), [({"limit_val_batches": 2}, False, 32), ({}, True, 50)])
def test_a_pass_over_the_start_of_sorted_data_is_replaced_by_a_uniform_sample(options, drop_last, count):
    data = TensorDataset(*VAL[VAL.tensors[1].argsort(stable=True)])
    fit(module := Classifier(), watcher := monitor(), data=on(data, drop_last=drop_last), max_epochs=1, **options)
    assert_bounds(watcher.history[-1], module.net, 0.9, TensorDataset(*data[shuffled(range(50), count)]))


def test_ignored_examples_are_left_out():
    labels = VAL.tensors[1].masked_fill(torch.arange(50) % 5 == 0, -100)
    fit(module := Classifier(), watcher := monitor(), data=on(TensorDataset(VAL.tensors[0], labels)), max_epochs=1)
    assert_bounds(watcher.history[-1], module.net, 0.9, TensorDataset(*VAL[labels >= 0]))
    assert "ignores 10 examples" in said(watcher)


class Jittered(TensorDataset):
    def __getitem__(self, index):
        x, label = super().__getitem__(index)
        return x + 0.01 * torch.randn(x.shape), label


def two_crops(items):
    x, labels = default_collate(items)
    return torch.cat([x, x + 0.01]), labels.repeat(2)


class AlwaysDropping(nn.Module):
    def forward(self, x):
        return functional.dropout(x, 0.5, training=True)


class StaysInTraining(Classifier):
    def on_validation_model_eval(self):
        pass


class ReadsLabels(nn.Linear):
    def forward(self, x, labels):
        return super().forward(x) + functional.one_hot(labels, 3)


def with_layer(layer):
    return lambda: Classifier(mlp(noisy=False).insert(1, layer))


REFUSALS = {
    "augmented": (Classifier, lambda: on(Jittered(*VAL.tensors)), {}, "they are augmented"),
    "noise in the step": (
        lambda: Classifier(val_loss=lambda m, b: functional.cross_entropy(m.net(b[0] + torch.randn_like(b[0])), b[1])),
        loaders,
        {},
        "it uses mixup, noise",
    ),
    "weighted": (
        Classifier,
        lambda: on(VAL, sampler=WeightedRandomSampler([1.0] * 50, 50)),
        {},
        "WeightedRandomSampler",
    ),
    "crops": (Classifier, lambda: on(VAL, collate_fn=two_crops), {}, "not independent"),
    "short stream": (Classifier, lambda: on(Stream(VAL)), {"limit_val_batches": 2}, "cuts a stream short"),
    "batch statistics": (with_layer(nn.BatchNorm1d(8, track_running_stats=False)), loaders, {}, "rest of its batch"),
    "dropout": (with_layer(AlwaysDropping()), loaders, {}, "random or stateful"),
    "training mode": (StaysInTraining, loaders, {}, "training mode|changed during"),
    "labels": (
        lambda: Classifier(ReadsLabels(6, 3), lambda m, b: functional.cross_entropy(m.net(*b), b[1])),
        loaders,
        {},
        "depend on its label",
    ),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_what_is_no_independent_draw_is_refused_before_training(name):
    module, data, options, reason = REFUSALS[name]
    trainer = make_trainer(monitor(), **options)
    with pytest.raises(CannotMeasureError, match=reason):
        trainer.fit(module(), *data())
    assert trainer.global_step == 0


def test_dropout_that_stays_on_is_refused_also_where_the_call_is_given():
    with pytest.raises(CannotMeasureError, match="on chance"):
        fit(with_layer(AlwaysDropping())(), monitor(batch_fn=tuple, submodule="net"))


def test_a_stream_that_changes_is_refused_once_that_shows():
    with pytest.warns(MonitorWarning, match="differ from one validation to the next"):
        fit(Classifier(), watcher := monitor(), data=on(Stream(Jittered(*VAL.tensors))))
    assert len(watcher.history) == 1
    assert not conditions(watcher.history[0])["stream"].is_checked


def test_scores_that_are_nan_give_no_bound():
    inputs = VAL.tensors[0].index_fill(0, torch.tensor([49]), torch.nan)
    with pytest.warns(MonitorWarning, match="NaN"):
        fit(Classifier(), watcher := monitor(on_unsupported="warn"), data=on(TensorDataset(inputs, VAL.tensors[1])))
    assert not watcher.history


def test_a_test_set_gets_a_single_look_under_keys_of_its_own():
    fit(module := Classifier(), watcher := monitor())
    results = single_test(watcher, module, TEST, logger=(logger := MemoryLogger()))
    assert_bounds(record := watcher.history[-1], module.net, 1.0, TEST)
    assert results["test_error_bound/upper"] >= record["error_bound/upper"]
    assert logger.series("test_error_bound_upper/0")
    assert not logger.series("error_bound_upper/0")
    assert "50 validation examples too, and 0" in conditions(record)["validation_copies"].text
    assert {"validation_not_compared", "training_not_compared"}.isdisjoint(conditions(record))
    single_test(fresh := monitor(), module, TEST)
    assert {"validation_not_compared", "training_not_compared"} <= conditions(fresh.history[-1]).keys()


@pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`")
def test_test_examples_that_any_validation_loader_had_count_only_as_errors(tmp_path):
    second = blobs(20, 9)
    both = loaders()[0], [loaders()[1], DataLoader(second, 16)]
    fit(Classifier(), watcher := monitor(), ModelCheckpoint(tmp_path, "last"), data=both, max_epochs=1)
    assert "the bounds are for the first" in said(watcher)
    data = joined(TEST[:], VAL[:10], second[:10])
    single_test(fresh := monitor(), module := Classifier(), data, tmp_path / "last.ckpt")
    assert_bounds(fresh.history[-1], module.net, 1.0, data, is_copy=torch.arange(80) >= 60)


def test_a_test_on_the_validation_data_counts_the_run_or_gives_nothing():
    fit(module := Classifier(), watcher := monitor())
    single_test(watcher, module, VAL)
    assert_bounds(watcher.history[-1], module.net, 0.45)
    with pytest.warns(MonitorWarning, match="Most of the test examples are validation's"):
        make_trainer(fresh := monitor()).test(module, datamodule=Data(), verbose=False)
    assert_refused(fresh, "is not known")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "options"),
    [
        (Classifier, {}),
        (Classifier, {"use_distributed_sampler": False}),
        (ranks.OwnShards, {"use_distributed_sampler": False}),
    ],
    ids=["padded", "replicas", "own shards"],
)
def test_two_processes_count_each_example_once(module, options):
    module, watcher = module(), monitor()
    data = (None, None) if isinstance(module, ranks.OwnShards) else loaders(ranks.TRAIN, ranks.VAL)
    trainer = fit(module, watcher, data=data, strategy="ddp_fork", **ranks.TWO_RANKS, **options)
    assert_bounds(watcher.history[-1], module.net, 0.45, ranks.VAL)
    assert watcher.history[-1]["error_bound_basis/repeats"] == 0
    trainer.validate(module, data[1], verbose=False)
    assert watcher.history[-1]["stage"] == "validate"
    assert_bounds(watcher.history[-1], module.net, 0.45, ranks.VAL)
