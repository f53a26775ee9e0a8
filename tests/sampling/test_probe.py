"""Which training examples the class gap is measured on."""

import numpy as np
import pytest
import torch
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import ConcatDataset, DataLoader, Dataset, SubsetRandomSampler, TensorDataset, default_collate

from lightning_bounds import BoundsMonitor, ClassGapMonitor, MonitorWarning
from lightning_bounds.errors import UserCodeError
from lightning_bounds.sampling import labels as label_scan
from lightning_bounds.sampling import samples
from tests.helpers.harness import (
    TRAIN,
    VAL,
    Classifier,
    Noisy,
    Stream,
    all_values,
    assert_has,
    blobs,
    fit,
    gaps_of,
    loaders,
    make_trainer,
    mlp,
    said,
)
from tests.oracles.gaps import class_errors

VAL_LOADER = loaders()[1]


def part(dataset, rows):
    return TensorDataset(*dataset[rows])


def test_the_sample_is_stratified_and_the_overall_gap_reweighted():
    # One example per class, repeated, so that any sample of a class has that class's error.
    labels = torch.tensor([0] * 900 + [1] * 95 + [2] * 5)
    train = TensorDataset(torch.eye(6)[[0, 0, 1]][labels], labels)
    module, monitor = Classifier(mlp(noisy=False)), ClassGapMonitor(probe_size=45)
    fit(module, monitor, data=loaders(train))
    assert monitor.class_gaps.train.examples.tolist() == [20, 20, 5]
    assert 0 < np.nanmean(class_errors(module.net.eval()(train.tensors[0]), labels)) < 1
    assert_has(monitor.history[-1], gaps_of(module.net, train))


def test_the_scan_for_labels_is_bounded_and_not_repeated_at_a_reload(monkeypatch, tmp_path):
    class Counted(Dataset):
        def __len__(self):
            return 10**6

        def __getitem__(self, index):
            reads.write(b".")  # A worker process can write here too.
            return TRAIN[index % len(TRAIN)]

    class Reloading(Classifier):
        def train_dataloader(self):
            return DataLoader(Counted(), 16)

        def val_dataloader(self):
            return VAL_LOADER

        def on_train_batch_start(self, batch, batch_idx):
            return -1 if batch_idx else None

    monkeypatch.setattr(label_scan, "SCAN_EXAMPLES", 5000)
    with (tmp_path / "reads").open("wb", buffering=0) as reads:
        monitor = ClassGapMonitor(probe_size=30)
        make_trainer(monitor, val_check_interval=1, reload_dataloaders_every_n_epochs=1).fit(Reloading())
        assert 1000 < reads.tell() < 1400
    assert [record["epoch"] for record in monitor.history] == [0, 1]
    assert monitor.class_gaps.train.examples.tolist() == [10, 10, 10]


def test_a_sample_too_large_for_the_cache_is_read_again(monkeypatch):
    monkeypatch.setattr(samples, "CACHE_BYTES", 100)
    fit(module := Classifier(), monitor := BoundsMonitor())
    assert_has(monitor.history[-1], all_values(module.net))


class EveryOther:
    def __init__(self):
        self.epoch = 0

    def __iter__(self):
        self.epoch += 1
        return iter([list(range(start, start + 18, 2)) for start in range(0, 90, 18)])

    def __len__(self):
        return 5


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"sampler": SubsetRandomSampler(range(0, 90, 2)), "batch_size": 9},
        lambda: {"batch_sampler": EveryOther()},
    ],
)
def test_a_sampler_that_defines_the_split_and_a_collate_fn_are_respected(options):
    def collate(items):
        return default_collate([(x * 2, y) for x, y in items])

    data = DataLoader(TRAIN, collate_fn=collate, **options()), DataLoader(VAL, 16, collate_fn=collate)
    fit(module := Classifier(), monitor := ClassGapMonitor(), data=data)
    assert_has(monitor.history[-1], gaps_of(lambda x: module.net.eval()(x * 2), part(TRAIN, slice(0, 90, 2))))
    assert getattr(data[0].batch_sampler, "epoch", 2) == 2


def test_augmentation_is_reported_and_a_clean_loader_avoids_it():
    class WithCleanData(Classifier):
        def clean_dataloader(self):
            return DataLoader(TRAIN, 32)

    module, augmented = WithCleanData(), ClassGapMonitor()
    given = ClassGapMonitor(train_loader=DataLoader(TRAIN, 32), prefix="given_")
    named = ClassGapMonitor(train_loader="clean_dataloader", prefix="named_")
    with pytest.warns(MonitorWarning, match="augmented.*train_loader="):
        fit(module, augmented, given, named, data=loaders(Noisy()))
    assert augmented.history[-1]["class_gap_probe/augmented"] == 1
    for clean in (given, named):
        assert_has(clean.history[-1], {**gaps_of(module.net.eval()), "class_gap_probe/augmented": 0})


def test_a_stream_is_copied_and_never_iterated_again():
    train, val = Stream(TRAIN), Stream(VAL)
    data = DataLoader(train, 16), DataLoader(val, 16)
    fit(module := Classifier(), monitor := BoundsMonitor(), data=data, max_epochs=3, num_sanity_val_steps=0)
    assert (train.passes, val.passes) == (3, 3)
    assert_has(monitor.history[-1], {**all_values(module.net), "class_gap_probe/examples": len(TRAIN)})


@pytest.mark.parametrize("limit", [{"limit_train_batches": 2}, {"overfit_batches": 2}])
@pytest.mark.parametrize("shuffle", [False, True])
def test_with_a_batch_limit_the_training_side_is_what_was_trained_on(limit, shuffle):
    class Remembering(Classifier):
        def on_train_batch_start(self, batch, batch_idx):
            seen.append(batch)

    seen, module, monitor = [], Remembering(), ClassGapMonitor()
    fit(module, monitor, data=(DataLoader(TRAIN, 16, shuffle=shuffle), VAL_LOADER), max_epochs=1, **limit)
    trained = TensorDataset(*(torch.cat(column).cpu() for column in zip(*seen, strict=True)))
    val = part(VAL, slice(32)) if "overfit_batches" in limit else VAL
    assert_has(monitor.history[-1], gaps_of(module.net.eval(), trained, val))


def test_combined_loaders_count_each_labelled_example_once():
    class Combining(Classifier):
        def training_step(self, batch, batch_idx):
            return self.loss(batch["a"]) + self.loss(batch["b"]) + self.net(batch["unlabelled"]).square().mean()

    extra = blobs(20, 3)
    train = {"unlabelled": DataLoader(torch.randn(32, 6), 16), "a": DataLoader(TRAIN, 16), "b": DataLoader(extra, 10)}
    module, monitor = Combining(), BoundsMonitor()
    fit(module, monitor, data=(CombinedLoader(train, "max_size_cycle"), [VAL_LOADER, DataLoader(extra, 8)]))
    both = TensorDataset(*default_collate(list(ConcatDataset([TRAIN, extra]))))
    assert_has(monitor.history[-1], all_values(module.net, both))
    assert "loader1_class_gap/worst" in monitor.history[-1]


def test_a_class_missing_from_validation_has_no_key():
    val = part(VAL, VAL.tensors[1] != 1)
    fit(module := Classifier(), monitor := ClassGapMonitor(class_names=["a", "b", "c"]), data=loaders(val=val))
    assert not any(key.endswith("/b") for key in monitor.history[-1])
    assert monitor.history[-1]["class_gap/mean"] == pytest.approx(gaps_of(module.net.eval(), val=val)["class_gap/mean"])
    assert "no gap (1): b" in said(monitor)


@pytest.mark.filterwarnings("ignore:Total length")
@pytest.mark.parametrize("empty", ["given", "validation", "validation stream"])
def test_an_empty_loader_gets_one_message(empty):
    nothing = part(TRAIN, slice(0))
    monitor = BoundsMonitor(train_loader=DataLoader(nothing) if empty == "given" else None)
    val = {"given": VAL, "validation": nothing, "validation stream": Stream(nothing)}[empty]
    with pytest.warns(MonitorWarning, match="class gap") as caught:
        fit(Classifier(), monitor, data=loaders(val=val))
    assert sum(warning.category is MonitorWarning for warning in caught) == 1
    assert "path_norm/log10_l1" in monitor.history[-1]
    assert "class_gap/worst" not in monitor.history[-1]


def test_an_error_of_the_data_set_is_the_users_and_one_of_the_visitor_is_not():
    with pytest.raises(UserCodeError, match=r"data set.*IndexError"):
        samples.LoaderSample(DataLoader(TRAIN), [len(TRAIN)]).visit(print)
    with pytest.raises(KeyError):
        samples.LoaderSample(DataLoader(TRAIN), [0]).visit(lambda batch: {}[0])
