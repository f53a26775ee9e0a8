"""What ErrorBoundMonitor knows of the run that made a checkpoint."""

import copy

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import ConcatDataset, Subset

from lightning_bounds import (
    ConfigurationError,
    MonitorWarning,
)
from tests.helpers.guarantees import (
    NOT_KNOWN,
    RESERVED,
    Plateau,
    assert_bounds,
    conditions,
    every_epoch,
    monitor,
    share_of_cuts,
    validated,
)
from tests.helpers.harness import (
    FIXTURES,
    TRAIN,
    VAL,
    Classifier,
    fit,
    loaders,
    make_trainer,
    said,
    seed_all,
)


@pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`")
class TestValidate:
    @pytest.fixture(scope="class")
    @classmethod
    def run(cls, tmp_path_factory):
        seed_all()
        folder = tmp_path_factory.mktemp("run")
        savers = every_epoch(folder), ModelCheckpoint(folder, "{step}", every_n_train_steps=8, save_top_k=-1)
        weights = ModelCheckpoint(folder, "weights-{epoch}", save_top_k=-1, save_weights_only=True, monitor="step")
        fit(Plateau(), watcher := monitor(), *savers, weights, max_epochs=5)
        return folder, watcher

    def test_a_checkpoint_gets_the_bound_that_it_had_in_the_run(self, run):
        folder, live = run
        record = validated(fresh := monitor(prefix="other/"), Plateau(), folder / "epoch=3.ckpt")
        keys = ["epoch", "step", "error_bound/upper", "error_bound_upper/1"]
        assert [record[key] for key in keys] == [live.history[3][key] for key in keys]
        assert "spends its own delta" in said(fresh)

    def test_one_between_validations_pays_for_its_step(self, run):
        record = validated(monitor(), module := Plateau(), run[0] / "step=8.ckpt")
        assert_bounds(record, module.net, RESERVED / 6 / (3 * 4) * share_of_cuts(1, 0))

    def test_bare_weights_are_known_only_to_the_monitor_that_saw_them(self, run):
        folder, live = run
        record = validated(copy.deepcopy(live), module := Plateau(), folder / "weights-epoch=1.ckpt")
        assert record["error_bound/upper"] == live.history[1]["error_bound/upper"]
        for path in (folder / "weights-epoch=1.ckpt", None):
            with pytest.warns(MonitorWarning, match=NOT_KNOWN):
                assert validated(monitor(), module, path) is None

    def test_a_checkpoint_without_the_monitor_is_counted_from_its_counters(self, run):
        checkpoint = torch.load(run[0] / "epoch=4.ckpt", weights_only=True) | {"callbacks": {}}
        (module := Plateau()).load_state_dict(checkpoint["state_dict"])
        (watcher := monitor()).assume_checkpoint(checkpoint, among=3)
        record = validated(watcher, module)
        assert_bounds(record, module.net, 0.9 / (5 * 6) * min(share_of_cuts(4, cuts) for cuts in range(5)) / 3)
        assert not conditions(record)["reconstructed"].is_checked
        with pytest.warns(MonitorWarning, match=NOT_KNOWN):
            validated(watcher, module)

    def test_so_is_one_from_within_an_epoch(self, run):
        checkpoint = torch.load(run[0] / "step=8.ckpt", weights_only=True) | {"callbacks": {}}
        torch.save(checkpoint, "plain.ckpt")
        record = validated(monitor(), module := Plateau(), "plain.ckpt")
        assert_bounds(record, module.net, RESERVED / 2 / (9 * 10) * share_of_cuts(1, 1))

    def test_a_checkpoint_of_weights_changed_after_the_run_gives_no_bound(self):
        trainer = fit(module := Classifier(), monitor(), max_epochs=1)
        module.net[-1].bias.data += 1
        trainer.save_checkpoint("changed.ckpt")
        with pytest.warns(MonitorWarning, match=NOT_KNOWN):
            validated(watcher := monitor(), module, "changed.ckpt")
        assert all(record["stage"] == "fit" for record in watcher.history)


@pytest.mark.parametrize("call", ["fit", "validate", "test"])
def test_a_split_that_was_drawn_anew_is_refused(call):
    fit(Classifier(), monitor(), max_epochs=1).save_checkpoint("last.ckpt")
    train, held_out = loaders(ConcatDataset([Subset(TRAIN, range(50, 90)), VAL]), Subset(TRAIN, range(50)))
    trainer = make_trainer(watcher := monitor(train_loader=train))
    with pytest.warns(MonitorWarning, match="50 held-out examples are in a sample of the data that the run trained on"):
        getattr(trainer, call)(Classifier(), *[train] * (call == "fit"), held_out, ckpt_path="last.ckpt")
    assert {(record["stage"], record["step"]) for record in watcher.history} <= {("fit", 6)}


def test_copies_that_the_run_found_are_known_without_its_training_data():
    data = loaders(val=ConcatDataset([VAL, Subset(TRAIN, range(30))]))
    fit(Classifier(), live := monitor(), data=data, max_epochs=1).save_checkpoint("last.ckpt")
    make_trainer(fresh := monitor()).validate(Classifier(), data[1], ckpt_path="last.ckpt", verbose=False)
    assert fresh.history[-1]["stage"] == "validate"
    assert fresh.history[-1]["error_bound/upper"] == live.history[0]["error_bound/upper"]
    assert not conditions(fresh.history[-1])["earlier_training"].is_checked


def test_a_cut_after_the_last_validation_is_counted_when_the_run_goes_on():
    fit(Plateau([1] * 3), monitor(), max_epochs=2).save_checkpoint("last.ckpt")
    fit(module := Plateau([1] * 3), watcher := monitor(), ckpt_path="last.ckpt", max_epochs=3)
    assert module.rates == [0.05]
    assert [watcher.history[-1][f"error_bound_basis/{name}"] for name in ("scheduler_steps", "cuts")] == [2, 1]


def test_the_stored_format_still_loads():
    path = FIXTURES / "error_bound_v1.ckpt"
    stored = torch.load(path, weights_only=True)["callbacks"][monitor().state_key]
    record = validated(monitor(), module := Plateau(), path)
    assert_bounds(record, module.net, 0.9 / 4 * share_of_cuts(3, 1))
    stored["memory"]["error_bound"][0]["format_version"] = 2
    with pytest.raises(ConfigurationError, match="state of ErrorBoundMonitor"):
        monitor().load_state_dict(stored)
