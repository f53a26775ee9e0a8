"""ErrorBoundMonitor's values, and how it counts the run that made the weights."""

import copy
import pickle

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint, StochasticWeightAveraging
from lightning.pytorch.tuner import Tuner
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import DataLoader

from lightning_bounds import (
    MonitorWarning,
    PathMagnitudePruning,
    certify,
    projected_gradient_attack,
)
from lightning_bounds.dashboard.guarantee import guarantee_of
from tests.helpers.guarantees import (
    NOT_KNOWN,
    RESERVED,
    Plateau,
    assert_bounds,
    assert_refused,
    conditions,
    every_epoch,
    mistakes,
    monitor,
    share_of,
    share_of_cuts,
    validated,
)
from tests.helpers.harness import (
    FIXTURES,
    VAL,
    Classifier,
    MemoryLogger,
    blobs,
    fit,
    loaders,
    make_trainer,
    mlp,
    said,
)
from tests.helpers.setups import SETUPS, Data, plain_copy, train, weight_averaging
from tests.oracles.pac_bayes import binomial_upper

slow = pytest.mark.slow
QUICK_SETUPS = ("plain", "generators", "weight averaging", "streams")


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[slow] * (n not in QUICK_SETUPS)) for n in SETUPS if "inductor" not in n]
)
@pytest.mark.may_warn("no validation data")
def test_right_values_and_identical_training(name):
    setup, sanity_steps = SETUPS[name], 2 * (list(SETUPS).index(name) % 2)
    watcher = monitor(on_unsupported="warn", **setup.schedule)
    _, without = train(setup, [], sanity_steps)
    module, with_monitor = train(setup, [watcher], sanity_steps)
    assert with_monitor == without
    if setup.gap_tolerance is None:
        assert_refused(watcher, "no validation data")
        return
    record = watcher.history[-1]
    assert "Skipped" not in said(watcher)
    assert sum(map(share_of, watcher.history)) <= 0.9 + 1e-9
    assert ("precision" in conditions(record)) == ("bf16" in name)
    if "bf16" not in name:
        assert_bounds(record, plain_copy(module), share_of(record))


@pytest.mark.parametrize(
    ("options", "shares"),
    [
        ({"max_epochs": 3}, [0.3] * 3),
        ({"val_check_interval": 0.5}, [0.9 / 4] * 4),
        ({"max_epochs": -1, "max_steps": 14, "val_check_interval": 2}, [0.9 / 7] * 7),
        pytest.param({"max_epochs": 5, "check_val_every_n_epoch": 2}, [0.45] * 2, marks=slow),
        pytest.param({"val_check_interval": 4, "check_val_every_n_epoch": None}, [0.3] * 3, marks=slow),
        pytest.param({"max_epochs": 9, "max_steps": 6, "accumulate_grad_batches": 2}, [0.45] * 2, marks=slow),
    ],
)
def test_delta_is_divided_evenly_over_the_validations_that_the_trainer_fixes(options, shares):
    fit(module := Classifier(), watcher := monitor(), **options)
    assert list(map(share_of, watcher.history)) == pytest.approx(shares)
    if watcher.history[-1]["step"] == module.trainer.global_step:
        assert_bounds(watcher.history[-1], module.net, shares[-1])


def test_an_open_ended_run_counts_every_validation_measured_or_not():
    stop = LambdaCallback(on_train_epoch_end=lambda t, _: setattr(t, "should_stop", t.current_epoch == 3))
    fit(module := Classifier(), watcher := monitor(every_n_epochs=2, delta=0.01), stop, max_epochs=-1)
    assert list(map(share_of, watcher.history)) == pytest.approx([0.9 / 6, 0.9 / 20])
    assert_bounds(watcher.history[-1], module.net, 0.9 / 20, delta=0.01)


def test_a_validation_at_a_step_that_early_stopping_chose_is_not_one_of_the_planned():
    stopper = EarlyStopping("metric", patience=1, check_on_train_epoch_end=False)
    fit(Plateau([1] * 9, patience=9), watcher := monitor(), stopper, max_epochs=9, min_steps=15)
    assert [record["step"] for record in watcher.history] == [6, 12, 15]
    assert share_of(watcher.history[-1]) == pytest.approx(RESERVED / 10 / (4 * 5) * share_of_cuts(2, 0))


def test_keys_reach_the_logger_rounded_up_and_can_choose_the_checkpoint(tmp_path):
    saver, logger = ModelCheckpoint(tmp_path, monitor="error_bound/upper"), MemoryLogger()
    fit(Classifier(), watcher := monitor(class_names=["cat", "dog", "fox"]), saver, logger=logger, max_epochs=4)
    for key in ("error_bound/upper", "error_bound_upper/dog"):
        for (_, logged), record in zip(logger.series(key), watcher.history, strict=True):
            assert record[key] <= logged < record[key] + 1e-6
    assert not logger.series("error_bound_basis/delta")
    assert saver.best_model_score == pytest.approx(min(record["error_bound/upper"] for record in watcher.history))
    assert "With 95% confidence, the true error is at most" in watcher.findings[-1].text
    assert "all 90 training examples" in said(watcher)
    assert pickle.loads(pickle.dumps(watcher)).history == watcher.history


@pytest.mark.parametrize(
    "options",
    [{}, pytest.param({"patience": 1}, marks=slow), pytest.param({"cooldown": 1, "min_lr": 0.03}, marks=slow)],
)
def test_each_step_and_cut_of_a_plateau_scheduler_is_counted(options):
    fit(module := Plateau([3, 2, 2, 2, 1, 1, 1, 1], **options), watcher := monitor(), max_epochs=8)
    cuts = [len(set(module.rates[: epoch + 1])) - 1 for epoch in range(8)]
    assert cuts[-1] >= 2
    shares = [0.9 / 8 * share_of_cuts(epoch, cuts[epoch]) for epoch in range(8)]
    assert list(map(share_of, watcher.history)) == pytest.approx(shares)
    assert_bounds(watcher.history[-1], module.net, shares[-1])
    assert f"{cuts[-1]} cuts of the learning rate in 7 steps" in said(watcher)


class ByHand(Classifier):
    """Steps two schedulers that the Trainer does not know of."""

    times = 1

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        self.plateaus = [ReduceLROnPlateau(optimizer, factor=0.5, patience=patience) for patience in (0, 9)]
        return optimizer

    def on_train_epoch_end(self):
        for scheduler in self.plateaus * self.times:
            scheduler.step(1.0)


def test_schedulers_that_the_module_steps_itself_multiply():
    fit(ByHand(), watcher := monitor(), max_epochs=4)
    assert share_of(watcher.history[-1]) == pytest.approx(0.9 / 4 * share_of_cuts(3, 2) * share_of_cuts(3, 0))


def test_feedback_that_cannot_be_counted_is_refused():
    class ByValue(ReduceLROnPlateau):
        def step(self, metrics):
            self.optimizer.param_groups[0]["lr"] = float(metrics) / 100

    with pytest.warns(MonitorWarning, match="ByValue follows a metric"):
        fit(Plateau(scheduler=ByValue), watcher := monitor(on_unsupported="warn"))
    assert not watcher.history
    (module := ByHand()).times = 2
    with pytest.warns(MonitorWarning, match="stepped once at a time"):
        fit(module, watcher := monitor())
    assert len(watcher.history) == 1


def test_a_resume_pays_for_its_part_of_the_reserve_and_for_the_choice_of_checkpoint(tmp_path):
    fit(first := Plateau(), monitor(), every_epoch(tmp_path, save_on_train_epoch_end=False), max_epochs=4)
    second, path = Plateau(), tmp_path / "epoch=3.ckpt"
    saver = every_epoch(tmp_path / "second", save_on_train_epoch_end=False)
    with pytest.warns(UserWarning, match="dirpath has changed"):
        fit(second, watcher := monitor(), saver, ckpt_path=path, max_epochs=7)
    record, chosen = watcher.history[-1], 1 / 5 / 2
    steps = second.trainer.lr_scheduler_configs[0].scheduler.last_epoch - 1
    cuts = len({*first.rates, *second.rates}) - 1
    assert (record["error_bound_basis/resumes"], cuts) == (1, 2)
    assert_bounds(record, second.net, RESERVED / 7 * chosen * share_of_cuts(steps, cuts))
    assert "1 resume or further fit" in conditions(record)["looks"].text
    assert "changed at a resume" in conditions(record)["delta"].text


def test_a_further_fit_from_restored_weights_is_counted_and_one_from_unknown_weights_is_not(tmp_path):
    fit(module := Classifier(), watcher := monitor(on_unsupported="warn"), every_epoch(tmp_path), max_epochs=3)
    states = [torch.load(tmp_path / f"epoch={epoch}.ckpt", weights_only=True)["state_dict"] for epoch in (0, 1)]
    module.load_state_dict(states[1])
    fit(module, watcher, max_epochs=1)
    assert_bounds(watcher.history[-1], module.net, RESERVED * (1 / 4 / 2))
    fit(other := Classifier(), watcher, max_epochs=1)
    assert_bounds(watcher.history[-1], other.net, RESERVED)
    other.load_state_dict({name: (states[0][name] + states[1][name]) / 2 for name in states[0]})
    with pytest.warns(MonitorWarning, match=NOT_KNOWN):
        fit(other, watcher, max_epochs=1)
    assert len(watcher.history) == 5


def test_a_new_monitor_on_trained_weights_says_what_it_cannot_know():
    fit(module := Classifier(), fresh := monitor(), max_epochs=1)
    fit(module, later := monitor(), max_epochs=1)
    assert "trained_start" not in conditions(fresh.history[-1])
    assert not conditions(later.history[-1])["trained_start"].is_checked


@pytest.mark.parametrize("hook", ["on_validation_end", "on_train_epoch_end", "on_train_epoch_start"])
@pytest.mark.parametrize("order", [1, pytest.param(-1, marks=slow)])
def test_going_back_to_the_best_weights_ends_the_guarantee(hook, order):
    best = {}

    def keep(trainer, module):
        if not trainer.sanity_checking and not best:
            best.update(copy.deepcopy(module.state_dict()))

    def restore(trainer, module):
        if trainer.global_step == 12:
            module.load_state_dict(best)

    callbacks = [LambdaCallback(on_validation_start=keep, **{hook: restore}), watcher := monitor()]
    with pytest.warns(MonitorWarning, match="went back to earlier weights|changed during a pass"):
        fit(Classifier(), *callbacks[::order], max_epochs=4)
    assert len(watcher.history) == 2


class Calibrated(Classifier):
    def on_validation_epoch_end(self):
        with torch.no_grad():
            self.net[-1].bias += 0.01


class Adapting(Classifier):
    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        self.net[1].running_mean += 0.01 * batch[0].mean()


@pytest.mark.parametrize(
    ("module", "sanity_steps", "name", "records"),
    [(Calibrated, 0, "net.4.bias", 1), (Calibrated, 2, "net.4.bias", 0), (Adapting, 0, "net.1.running_mean", 0)],
)
def test_weights_that_validation_changes_are_refused(module, sanity_steps, name, records):
    with pytest.warns(MonitorWarning, match="changed during a pass"):
        fit(module(), watcher := monitor(on_unsupported="warn", batch_fn=tuple), num_sanity_val_steps=sanity_steps)
    assert_refused(watcher, f"`{name}` changed", records=records)


@pytest.mark.parametrize("order", [1, -1])
def test_averaged_weights_that_another_callback_swaps_in_are_not_taken_for_feedback(order):
    def swap(_, module):
        with torch.no_grad():
            module.net[-1].weight.copy_(module.net[-1].weight.flip(0))

    callbacks = [LambdaCallback(on_validation_start=swap, on_validation_end=swap), watcher := monitor()]
    fit(module := Classifier(), *callbacks[::order])
    swap(None, module)
    assert_bounds(watcher.history[-1], module.net, 0.45)


@slow
@pytest.mark.parametrize("kind", ["swa", "ema"])
def test_the_weights_that_averaging_leaves_are_known(kind):
    averaging = StochasticWeightAveraging(0.05, 1) if kind == "swa" else weight_averaging()
    fit(module := Classifier(mlp(noisy=False)), watcher := monitor(), averaging, max_epochs=3)
    share = 0.3 if kind == "ema" else RESERVED * (1 / 4 / 2) / 2 / 2
    assert_bounds(validated(watcher, module), module.net, share)


@slow
def test_the_tuner_starts_no_leg():
    module, watcher = Classifier(), monitor()
    module.lr, trainer = 0.1, make_trainer(watcher)
    Tuner(trainer).lr_find(module, datamodule=Data(), num_training=25)
    trainer.fit(module, datamodule=Data())
    assert list(map(share_of, watcher.history)) == pytest.approx([0.45, 0.45])


def test_class_names_that_the_data_declare_go_into_the_finding_and_not_into_keys():
    (data := blobs(50, 2)).classes = ["cat", "dog", "fox"]
    fit(Classifier(), watcher := monitor(), data=loaders(val=data), max_epochs=1)
    worst = max(range(3), key=lambda label: watcher.history[-1][f"error_bound_upper/{label}"])
    assert f"that of {data.classes[worst]} (" in watcher.findings[-1].text


def test_the_bound_under_attack_counts_what_is_not_certified():
    data, radius = blobs(200, 3), 0.05
    watcher = monitor(certified_radius=radius, every_n_epochs=2)
    fit(module := Classifier(mlp(noisy=False)), watcher, data=(loaders()[0], DataLoader(data, 100)))
    record, net = watcher.history[-1], module.net.cpu().eval()
    assert_bounds(record, net, 0.45, data, class_part=1 / 4)
    certified = certify(net, *data[:], radius, method="splitting").is_certified
    broken = ~projected_gradient_attack(net, *data[:], radius).is_robust
    assert mistakes(net, data)[0].sum() < broken.sum() <= (~certified).sum()
    assert record["error_bound/robust_upper"] == pytest.approx(
        binomial_upper(int((~certified).sum()), 200, 0.05 * 0.45 / 4)
    )
    assert "Under any attack within 0.05" in guarantee_of(record).statement


def test_a_model_that_cannot_be_certified_keeps_its_plain_bound():
    class Sorted(torch.nn.Module):
        def forward(self, x):
            return x * torch.linalg.vector_norm(x.cumprod(1), dim=1, keepdim=True).cos()

    module, watcher = (
        Classifier(mlp(noisy=False).insert(0, Sorted())),
        monitor(certified_radius=0.1, on_unsupported="warn"),
    )
    with pytest.warns(MonitorWarning, match="Skipped the error bound"):
        fit(module, watcher, max_epochs=1)
    assert "error_bound/robust_upper" not in watcher.history[-1]
    assert_bounds(watcher.history[-1], module.net, 0.9, VAL, class_part=1 / 4)


def test_a_scheduler_that_is_made_after_training_began_is_counted_too():
    class Late(ByHand):
        def configure_optimizers(self):
            return Classifier.configure_optimizers(self)

        def on_train_start(self):
            self.plateaus = [ReduceLROnPlateau(self.trainer.optimizers[0], factor=0.5, patience=0)]

    fit(Late(), watcher := monitor(), max_epochs=4)
    assert share_of(watcher.history[-1]) == pytest.approx(0.9 / 4 * share_of_cuts(3, 2))


@pytest.mark.filterwarnings("ignore:Checkpoint directory")
def test_a_refusal_outlives_a_resume_and_does_not_end_it(tmp_path):
    with pytest.warns(MonitorWarning, match="changed during a pass"):
        fit(Calibrated(), monitor(), every_epoch(tmp_path), num_sanity_val_steps=0)
    with pytest.warns(MonitorWarning, match="changed during a pass"):
        trainer = fit(
            Classifier(), watcher := monitor(), every_epoch(tmp_path), ckpt_path=tmp_path / "epoch=1.ckpt", max_epochs=3
        )
    assert (trainer.global_step, len(watcher.history)) == (18, 1)


@slow
@pytest.mark.may_warn(NOT_KNOWN)
def test_an_assumed_checkpoint_holds_for_one_call_also_in_other_processes():
    checkpoint = torch.load(FIXTURES / "error_bound_v1.ckpt", weights_only=True)
    (module := Plateau()).load_state_dict(checkpoint["state_dict"])
    (watcher := monitor()).assume_checkpoint(checkpoint)
    for evaluated in (module, Plateau()):
        validated(watcher, evaluated, strategy="ddp_fork", accelerator="cpu", devices=2)
    assert [record["stage"] for record in watcher.history] == ["validate"]
    assert NOT_KNOWN in said(watcher)


def test_a_validation_that_is_resumed_in_its_middle_is_measured_on_all_examples():
    class Saving(Classifier):
        def validation_step(self, batch, batch_idx):
            if batch_idx == 2:
                self.trainer.save_checkpoint("middle.ckpt")
            super().validation_step(batch, batch_idx)

    fit(Saving(), monitor(), max_epochs=1)
    fit(Classifier(), watcher := monitor(), ckpt_path="middle.ckpt")
    assert [(r["step"], r["error_bound_basis/examples"]) for r in watcher.history] == [(6, 50), (12, 50)]


@slow
def test_a_time_budget_makes_up_for_the_last_validation_with_its_share():
    stopper = EarlyStopping("metric", patience=2)
    fit(module := Plateau([1] * 9, patience=9), watcher := monitor(time_budget=1e-6), stopper, max_epochs=9)
    assert watcher.history[-1]["step"] == 18
    assert_bounds(watcher.history[-1], module.net, 0.1 * share_of_cuts(2, 0))


@slow
def test_a_pruned_run_can_be_validated_and_trained_on():
    fit(module := Classifier(), watcher := monitor(), PathMagnitudePruning(0.5, rewind_to_epoch=0), max_epochs=3)
    assert list(map(share_of, watcher.history)) == pytest.approx([0.3] * 3)
    assert share_of(validated(watcher, module)) < RESERVED
    fit(module, watcher, max_epochs=1)
    assert len(watcher.history) == 5
