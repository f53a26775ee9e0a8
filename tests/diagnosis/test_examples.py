"""`monitor.examples`: each row is that of the example at its `index`, however the loader orders them."""

import io
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch.nn import functional
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
    default_collate,
)

from lightning_bounds import CannotMeasureError, ClassGapMonitor, ConfigurationError, PathNormMonitor
from lightning_bounds.diagnosis import inputs
from lightning_bounds.quantities.class_gap import diagnosing, log
from tests.helpers.harness import TRAIN, VAL, Classifier, Stream, blobs, fit, loaders, make_trainer, mlp, said

COPIES = (3, 20, 49)


def with_copies(validation=VAL, places=COPIES):
    x, y = (tensor.clone() for tensor in validation.tensors)
    x[list(places)], y[list(places)] = TRAIN[: len(places)]
    return TensorDataset(x, y)


def trained(train=None, validation=None, module=None, trainer=None, **options):
    module, monitor = module or Classifier(mlp(noisy=False)), ClassGapMonitor(summary=False, **options)
    data = [usual if given is None else given for given, usual in zip((train, validation), loaders(), strict=True)]
    fit(module, monitor, data=data, **trainer or {})
    return module, monitor


@torch.no_grad()
def assert_rows_match(columns, dataset, module, positions):
    assert columns["index"].tolist() == sorted(positions)
    x, y = default_collate([dataset[index] for index in columns["index"].tolist()])
    logits = module.net(x)
    assert columns["label"].tolist() == y.tolist()
    assert columns["prediction"].tolist() == logits.argmax(1).tolist()
    assert columns["loss"] == pytest.approx(functional.cross_entropy(logits, y, reduction="none").numpy(), abs=1e-5)


def leaked(monitor):
    return [finding.examples for finding in monitor.findings if finding.kind == "leakage"]


def copying_collate(examples):
    return default_collate(examples)


def sorting_collate(examples):
    return default_collate(sorted(examples, key=lambda example: float(example[0][0])))


@pytest.mark.parametrize(
    ("options", "positions"),
    [
        ({"batch_size": 16}, range(50)),
        ({"batch_size": 16, "shuffle": True}, range(50)),
        ({"batch_size": 16, "drop_last": True}, range(48)),
        ({"batch_size": 16, "collate_fn": copying_collate}, range(50)),
        ({"batch_size": 7, "sampler": list(range(49, 0, -2))}, range(1, 50, 2)),
        ({"batch_size": 7, "sampler": SubsetRandomSampler(range(3, 40))}, range(3, 40)),
        ({"batch_size": 7, "sampler": WeightedRandomSampler([0] * 45 + [1] * 5, 200)}, range(45, 50)),
        ({"batch_sampler": [[9, 3], [20, 1, 49]]}, [1, 3, 9, 20, 49]),
        ({"batch_sampler": BatchSampler(range(10, 30), 8, False)}, range(10, 30)),
    ],
)
def test_validation_positions_under_any_sampler(options, positions):
    module, monitor = trained(validation=DataLoader(data := with_copies(), **options))
    assert_rows_match(monitor.examples("validation"), data, module, positions)
    assert_rows_match(monitor.examples("train"), TRAIN, module, range(90))
    assert leaked(monitor) == [tuple(position for position in COPIES if position in positions)]


@pytest.mark.parametrize("shuffle", [False, True])
def test_positions_under_a_batch_limit_and_in_a_stratified_probe(shuffle):
    validation = DataLoader(VAL, 16, shuffle=shuffle)
    module, monitor = trained(validation=validation, trainer={"limit_val_batches": 2}, probe_size=30)
    for split, data, count in (("validation", VAL, 32), ("train", TRAIN, 30)):
        columns = monitor.examples(split)
        assert len(set(columns["index"])) == count
        assert_rows_match(columns, data, module, columns["index"])


def test_positions_between_validations_and_in_a_test():
    module, monitor = trained(every_n_train_steps=6)
    assert_rows_match(monitor.examples("validation"), VAL, module, range(50))
    make_trainer(monitor).test(module, DataLoader(data := with_copies(), 16), verbose=False)
    assert_rows_match(monitor.examples("test"), data, module, range(50))
    assert [(f.split, f.examples) for f in monitor.findings if f.kind == "leakage"] == [("test", COPIES)]


@pytest.mark.parametrize("shuffle", [False, True])
def test_ignored_labels_have_no_row(shuffle):
    x, y = with_copies().tensors
    data = TensorDataset(x, y.where(torch.arange(50) % 6 != 0, -100))
    module, monitor = trained(validation=DataLoader(data, 16, shuffle=shuffle))
    assert_rows_match(monitor.examples("validation"), data, module, [p for p in range(50) if p % 6])
    assert leaked(monitor) == [COPIES]


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda data: DataLoader(Stream(data), 16), "stream"),
        (lambda data: DataLoader(data, 16, collate_fn=sorting_collate), "may change their order"),
    ],
)
def test_unknown_positions_are_not_made_up(make, reason):
    _, monitor = trained(make(TRAIN), make(with_copies()))
    for split, count in (("train", 90), ("validation", 50)):
        assert monitor.examples(split)["index"].tolist() == [-1] * count
    assert reason in said(monitor)
    assert leaked(monitor) == [()]
    assert monitor.findings[0].text.startswith("3 of 50")


def test_a_transfer_hook_that_sorts_a_batch_gives_no_wrong_positions():
    class Sorting(Classifier):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return [tensor[batch[0][:, 0].argsort()] for tensor in batch]

    _, monitor = trained(module=Sorting())
    assert {*monitor.examples("train")["index"], *monitor.examples("validation")["index"]} == {-1}


def test_suspicion_is_the_weighted_mean_loss_and_inputs_are_hashed_once(monkeypatch):
    hashed, original, losses, weights = [], inputs.fingerprints, [], []
    monkeypatch.setattr(inputs, "fingerprints", lambda tensors: hashed.append(len(tensors[0])) or original(tensors))

    def score(_, module):
        losses.append(functional.cross_entropy(module.net(TRAIN[:][0]), TRAIN[:][1], reduction="none").detach())
        held_out_loss = functional.cross_entropy(module.net(VAL[:][0]), VAL[:][1]).item()
        weights.append(min(1, losses[-1].mean().item() / held_out_loss) ** 4)

    monitor, scorer = ClassGapMonitor(summary=False), LambdaCallback(on_train_epoch_end=score)
    fit(Classifier(mlp(noisy=False)), monitor, scorer, max_epochs=15)
    assert monitor.examples("train")["suspicion"] == pytest.approx(
        np.average(torch.stack(losses), 0, weights), abs=1e-5
    )
    assert min(weights) < 0.9
    assert sum(hashed) == len(TRAIN) + len(VAL)


class Folder(TensorDataset):
    def __init__(self, data, name):
        super().__init__(*data.tensors)
        self.samples = [(Path(name, f"{index}.png"), 0) for index in range(len(data))]


@pytest.mark.parametrize("shuffle", [False, True])
def test_paths_under_subsets_and_concatenation(shuffle):
    validation = ConcatDataset([Subset(Folder(VAL, "a"), [7, 5]), Subset(VAL, [0]), Subset(Folder(VAL, "b"), [1])])
    train = Subset(Subset(Folder(TRAIN, "t"), range(10, 90)), range(5, 80))
    _, monitor = trained(DataLoader(train, 16), DataLoader(validation, 3, shuffle=shuffle))
    assert monitor.examples("validation")["path"].tolist() == ["a/7.png", "a/5.png", None, "b/1.png"]
    assert monitor.examples("train")["path"].tolist() == [f"t/{index}.png" for index in range(15, 90)]
    assert list(trained()[1].examples("train")) == ["index", "label", "prediction", "loss", "suspicion"]


def test_a_large_validation_set_keeps_a_fixed_sample_and_every_copy(monkeypatch):
    monkeypatch.setattr(diagnosing, "MAX_HELD_OUT_EXAMPLES", 40)
    monkeypatch.setattr(log, "_PENDING_EXAMPLES", 100)
    data = with_copies(blobs(600, 3), copies := tuple(range(5, 600, 50)))
    (module, monitor), (_, other) = (trained(validation=DataLoader(data, size)) for size in (64, 50))
    columns = monitor.examples("validation")
    assert 40 <= len(columns["index"]) <= 40 + len(copies)
    assert_rows_match(columns, data, module, other.examples("validation")["index"])
    assert leaked(monitor) == [copies]
    assert f"{600 - len(columns['index'])} validation examples were not looked at" in monitor.findings[0].text


def test_the_probe_can_be_the_whole_training_set():
    train, validation = DataLoader(blobs(5100, 1), 1024), DataLoader(Subset(blobs(5100, 1), range(0, 5100, 5)), 1024)
    _, sampled = trained(train, validation, trainer={"max_epochs": 1})
    assert "100 training examples were not looked at" in sampled.findings[0].text
    _, whole = trained(train, validation, trainer={"max_epochs": 1}, probe_size=None)
    assert whole.examples("train")["index"].tolist() == list(range(5100))
    assert leaked(whole) == [tuple(range(1020))]


def test_findings_on_a_stream_say_how_much_of_it_was_looked_at():
    _, monitor = trained(DataLoader(Stream(TRAIN), 16), DataLoader(with_copies(), 16), probe_size=40)
    assert monitor.findings[0].text.endswith("Any training examples beyond the first 40 were not looked at.")


def test_a_checkpoint_holds_the_course_but_no_examples():
    _, monitor = trained(DataLoader(blobs(3000, 1), 512))
    torch.save(monitor.state_dict(), stored := io.BytesIO())
    assert stored.tell() < 10_000
    (resumed := ClassGapMonitor()).load_state_dict(torch.load(io.BytesIO(stored.getvalue()), weights_only=True))
    assert resumed._class_gap.state.diagnosis.course == monitor._class_gap.state.diagnosis.course
    with pytest.raises(CannotMeasureError, match="No checkpoint holds it"):
        resumed.examples("train")


def test_a_second_run_starts_its_records_anew():
    _, monitor = trained()
    fit(Classifier(), monitor, max_epochs=1)
    assert monitor.examples("train")["suspicion"] == pytest.approx(monitor.examples("train")["loss"])


def test_every_monitor_has_findings_and_explains_missing_examples():
    monitor = PathNormMonitor(summary=False)
    assert monitor.findings == []
    fit(Classifier(), monitor, max_epochs=1)
    assert [finding.kind for finding in monitor.findings] == ["lipschitz_bound"]
    with pytest.raises(CannotMeasureError, match="ClassGapMonitor and BoundsMonitor keep one"):
        monitor.examples("train")
    with pytest.raises(ConfigurationError, match="got 'val'"):
        monitor.examples("val")


@pytest.mark.parametrize(
    ("shuffle", "is_spread"),
    [(False, True), *(pytest.param(case, case, marks=pytest.mark.slow) for case in (True, False))],
)
def test_findings_and_examples_come_back_from_two_ranks(shuffle, is_spread):
    data = Folder(with_copies(blobs(51, 2)), "v")  # One rank gets a repeat as padding.
    sampler = SubsetRandomSampler(range(51)) if shuffle else None
    ranks = {"strategy": "ddp_spawn", "devices": 2, "accelerator": "cpu", "use_distributed_sampler": is_spread}
    module, monitor = trained(validation=DataLoader(data, 16, sampler=sampler), trainer=ranks)
    assert_rows_match(monitor.examples("validation"), data, module, range(51))
    assert_rows_match(monitor.examples("train"), TRAIN, module, range(90))
    assert monitor.examples("validation")["path"].tolist() == [f"v/{index}.png" for index in range(51)]
    assert leaked(monitor) == [COPIES]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.long, torch.uint8, torch.bool])
def test_fingerprints_are_equal_exactly_for_equal_rows(dtype):
    rows = torch.randint(2, (3000, 2, 6)).to(dtype).transpose(1, 2)
    found = inputs.fingerprints([rows[:, :4], rows[:, 4:]]).numpy()
    expected = np.unique(rows.double().flatten(1).numpy(), axis=0, return_inverse=True)[1].ravel()
    assert len(set(zip(found, expected, strict=True))) == len(set(found)) == len(set(expected))
