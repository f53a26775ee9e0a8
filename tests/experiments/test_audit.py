"""An audit's numbers, against those of the live run and against plain formulas."""

import math

import lightning
import pytest
import torch
from scipy.stats import beta
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset

import lightning_bounds as lb
from lightning_bounds.experiments.audit import robust_gap
from tests.helpers.audits import TEST, Net, Split, audited, saved_run
from tests.helpers.harness import (
    FIXTURES,
    TRAIN,
    VAL,
    Classifier,
    Stream,
    all_values,
    assert_has,
    blobs,
    gaps_of,
    loaders,
    make_trainer,
    mlp,
    training_state,
)
from tests.helpers.setups import SETUPS
from tests.released import resuming, training

pytestmark = pytest.mark.may_warn("only a full checkpoint")
# These compare two measurements of a live run.
MOVEMENT = ("output_change/", "path_metric/")


def numbers(record):
    return {key: value for key, value in record.items() if key != "stage" and not key.startswith(MOVEMENT)}


def errors_of(net, data):
    return int((net.eval()(data[:][0]).argmax(1) != data[:][1]).sum())


def test_each_checkpoint_gets_the_live_runs_numbers_under_its_epoch_and_step():
    live = lb.BoundsMonitor(probe_size=60, summary=False), lb.ErrorBoundMonitor(summary=False)
    paths = saved_run(Classifier(), *live, val_check_interval=3)
    history = audited(Classifier(), paths[1:3], probe_size=60).history
    assert [(r["checkpoint"], r["epoch"], r["step"]) for r in history] == [(str(paths[1]), 0, 6), (str(paths[2]), 1, 9)]
    for record, expected, guarantee in zip(history, live[0].history[1:], live[1].history[1:], strict=False):
        assert_has(record, numbers(expected), 1e-9)
        # Two checkpoints, four planned validations, and half for the classes.
        errors = round(guarantee["error_bound/measured"] * len(VAL))
        exact = beta.isf(0.05 / 2 * 0.9 / 4 / 2, errors + 1, len(VAL) - errors)
        assert record["error_bound/upper"] == pytest.approx(exact)
    assert_has(audited(Classifier(), paths[2]).history[0], numbers(live[1].history[2]), 1e-12)


def test_checkpoints_of_a_run_without_monitors_are_measured_and_the_run_is_counted():
    paths = saved_run(module := Classifier())
    record = audited(Classifier(), "run").history[-1]
    assert_has(record, all_values(module.net))
    errors = errors_of(module.net, VAL)
    assert record["checkpoint"] == str(paths[-1])
    assert beta.isf(0.05 / 2 / 2 / 2, errors + 1, len(VAL) - errors) < record["error_bound/upper"] < 1


@pytest.mark.parametrize("kind", ["weights only", "state_dict", "as they are"])
def test_weights_alone_get_a_guarantee_on_test_data_only(kind):
    path = saved_run(module := Classifier(), weights_only=True, max_epochs=1)[0]
    if kind == "state_dict":
        torch.save(module.state_dict(), path)
    model, given = (module, None) if kind == "as they are" else (Classifier(), path)
    (record,) = audited(model, given, test_loader=DataLoader(TEST, 30)).history
    labels = {"weights only": (0, 6), "state_dict": (None, None), "as they are": (0, 6)}
    assert (record["epoch"], record["step"]) == labels[kind]
    assert_has(record, all_values(module.net))
    assert record["test_class_gap/overall"] == pytest.approx(all_values(module.net, val=TEST)["class_gap/overall"])
    errors = errors_of(module.net, TEST)
    assert "error_bound/upper" not in record
    assert record["test_error_bound/upper"] == pytest.approx(beta.isf(0.05 / 2, errors + 1, len(TEST) - errors))


def test_validation_data_alone_say_why_weights_get_no_guarantee():
    with pytest.warns(lb.MonitorWarning, match="only a full checkpoint.*`test_loader=`"):
        result = audited(Classifier())
    assert not any(key.startswith("error_bound") for key in result.history[0])


def test_delta_is_divided_over_checkpoints_and_splits():
    paths = saved_run(module := Classifier())
    result = audited(Classifier(), paths, test_loader=DataLoader(TEST, 30), delta=0.1)
    errors = errors_of(module.net, TEST)
    exact = beta.isf(0.1 / 2 / 2 / 2, errors + 1, len(TEST) - errors)
    assert result.history[-1]["test_error_bound/upper"] == pytest.approx(exact)
    assert result.history[-1]["error_bound_basis/delta"] == 0.05
    assert any("spends its own delta" in note for note in result.checkpoints[-1].notes)


@pytest.mark.may_warn("error bound")
def test_a_test_set_that_is_the_validation_set_gets_no_single_look():
    result = audited(Classifier(), test_loader=DataLoader(VAL, 25))
    assert "test_error_bound/upper" not in result.history[0]
    assert any("test examples are validation's" in finding.text for finding in result.findings)


def test_all_training_data_are_searched_for_leaks():
    train = blobs(600, 1)
    val = ConcatDataset([VAL, Subset(train, range(590, 600))])
    result = audited(Classifier(), train_loader=DataLoader(train, 100), val_loader=DataLoader(val, 30), probe_size=30)
    assert result.history[0]["class_gap_probe/examples"] == 30
    assert [finding.examples for finding in result.findings if finding.kind == "leakage"] == [tuple(range(50, 60))]


@pytest.mark.slow
@pytest.mark.parametrize("has_monitor", [True, False])
def test_the_findings_are_the_live_runs_after_wrong_labels_have_been_memorised(has_monitor):
    def examples(count, seed):
        generator = torch.Generator().manual_seed(seed)
        labels = torch.arange(count) % 3
        return torch.randn(count, 200, generator=generator) + 4 * torch.eye(3, 200)[labels], labels

    def module():
        torch.manual_seed(0)
        return Classifier(nn.Sequential(nn.Linear(200, 64), nn.ReLU(), nn.Linear(64, 3)))

    inputs, labels = examples(600, 1)
    labels[:240:3] = 1
    data = DataLoader(TensorDataset(inputs, labels), 50), DataLoader(TensorDataset(*examples(600, 2)), 200)
    live = lb.BoundsMonitor(summary=False)
    paths = saved_run(module(), live, data=data, max_epochs=16)
    if not has_monitor:
        for path in paths:
            torch.save({**torch.load(path, weights_only=True), "callbacks": {}}, path)
    result = audited(module(), paths[-1:] if has_monitor else paths, train_loader=data[0], val_loader=data[1])
    assert result.history[-1]["class_error_train/1"] < 0.02
    found, expected = ([f for f in own.findings if f.split] for own in (result, live))
    assert "label_noise" in {finding.kind for finding in expected}
    assert [(f.kind, f.text) for f in found] == [(f.kind, f.text) for f in expected]
    assert has_monitor or found == expected


def test_checkpoints_of_the_first_release_give_its_numbers():
    path = FIXTURES / "released/checkpoints/bounds.ckpt"
    (live := lb.BoundsMonitor()).load_state_dict(torch.load(path, weights_only=True)["callbacks"][live.state_key])
    train, val = (DataLoader(training.examples(312, seed, resuming.MANY_CLASSES), 312) for seed in (1, 2))
    (record,) = audited(training.Classifier(resuming._wide_head), path, train_loader=train, val_loader=val).history
    keys = ("epoch", "step", "class_gap/overall", "class_gap/worst", "lipschitz/log10_upper", "cross_layer/alignment")
    assert_has(record, {key: live.history[-1][key] for key in keys}, 1e-6)
    assert record["error_bound/upper"] > record["error_bound/measured"]


def test_a_datamodule_is_set_up_once_for_training_and_once_for_the_test():
    live = lb.BoundsMonitor(summary=False)
    paths = saved_run(Net(3), live, data=(Split(),))
    result = audited(Net(3), paths, datamodule=(data := Split()))
    assert_has(result.history[-1], numbers(live.history[-1]), 1e-9)
    assert "test_error_bound/upper" in result.history[-1]
    assert (data.stages, data.trainer) == (["fit", "test"], None)


def test_a_random_split_is_kept_if_it_exists_and_warned_of_if_it_is_drawn_anew():
    live = lb.BoundsMonitor(summary=False)
    paths = saved_run(Net(3), live, data=(used := Split(seed=None),), max_epochs=1)
    assert_has(audited(Net(3), paths, datamodule=used).history[0], numbers(live.history[0]), 1e-9)
    with pytest.warns(lb.MonitorWarning, match="draws from a global random generator"):
        audited(Net(3), paths, datamodule=Split(seed=None))


def test_a_checkpoints_state_of_the_datamodule_is_used_and_then_taken_back():
    class Stateful(Split):
        def state_dict(self):
            return {"indices": [self.train.indices, self.val.indices]}

        def load_state_dict(self, state):
            self.train.indices, self.val.indices = state["indices"]

    live, data = lb.BoundsMonitor(summary=False), Stateful(seed=2)
    paths = saved_run(Net(3), live, data=(Stateful(seed=1),), max_epochs=1)
    assert_has(audited(Net(3), paths, datamodule=data).history[0], numbers(live.history[0]), 1e-9)
    (fresh := Stateful(seed=2)).setup("fit")
    assert data.state_dict() == fresh.state_dict()


def test_a_model_may_hold_its_data_have_one_step_and_depend_on_the_epoch():
    class SelfContained(Classifier):
        test_step = lightning.LightningModule.test_step

        def setup(self, stage):
            self.splits = dict(zip(("train", "val", "test"), (*loaders(), DataLoader(TEST, 30)), strict=True))

        def loss(self, batch):
            return nn.functional.cross_entropy(self.net(batch[0] * (1 + self.current_epoch)), batch[1])

        def configure_callbacks(self):
            return [live]

    for split in ("train", "val", "test"):
        setattr(SelfContained, f"{split}_dataloader", lambda self, split=split: self.splits[split])
    live = lb.ClassGapMonitor(summary=False)
    paths = saved_run(SelfContained(), data=(None,))
    (record,) = lb.audit(SelfContained(), checkpoints=paths[-1], progress=False).history
    assert len(live.history) == 2
    assert_has(record, numbers(live.history[-1]), 1e-9)
    assert "test_class_gap/overall" in record


@pytest.mark.slow
@pytest.mark.may_warn("error bound", "augmented")
@pytest.mark.parametrize(
    "name",
    [
        *("workers", "generators", "frozen BatchNorm", "pruned and spectral norm", "configure_model", "bf16-mixed"),
        *("float64", "compiled module", "manual optimisation", "weight averaging", "streams", "pytorch_lightning"),
    ],
)
def test_the_live_runs_numbers_come_out_under_each_setup(name):
    setup, live = SETUPS[name], lb.BoundsMonitor(summary=False)
    trainer = make_trainer(*setup.callbacks(), live, **setup.options, max_epochs=1)
    trainer.fit(setup.module(), *setup.data())
    trainer.save_checkpoint("last.ckpt")
    splits = dict(zip(("train_loader", "val_loader"), setup.data(), strict=True))
    options = {key: value for key, value in setup.options.items() if key == "precision"}
    (record,) = audited(setup.module(), "last.ckpt", **splits, trainer_options=options).history
    assert_has(record, numbers(live.history[-1]) | {"epoch": 1}, 1e-6)


@pytest.mark.parametrize("train", [TRAIN, Stream(TRAIN)], ids=["data set", "stream"])
def test_the_training_step_explains_a_validation_step_without_a_loss(train):
    def accuracy(self, batch):
        return float((self.net(batch[0]).numpy().argmax(1) == batch[1].numpy()).mean())

    before = training_state(module := Classifier(val_loss=accuracy))
    (record,) = audited(module, train_loader=DataLoader(train, 30)).history
    assert training_state(module) == before
    assert_has(record, gaps_of(module.net.eval()))


def test_a_regression_gets_its_gap():
    def real(data):
        return TensorDataset(data[:][0], data[:][0][:, 0].abs())

    def module():
        return Classifier(mlp(1), lambda self, batch: nn.functional.mse_loss(self.net(batch[0])[:, 0], batch[1]))

    live, data = lb.BoundsMonitor(summary=False), loaders(real(TRAIN), real(VAL))
    paths = saved_run(module(), live, data=data, max_epochs=1)
    with pytest.warns(lb.MonitorWarning, match="Skipped the error bound"):
        (record,) = audited(module(), paths, train_loader=data[0], val_loader=data[1]).history
    assert_has(record, numbers(live.history[0]), 1e-9)
    assert "loss_gap/overall" in record


class TestRobustGap:
    """A linear classifier's error under the worst attack has a closed form."""

    RADIUS = 0.1

    @pytest.fixture
    def module(self):
        layer = nn.Linear(6, 3, bias=False)
        layer.weight.data = torch.eye(3, 6)
        return Classifier(layer)

    def risk(self, data):
        inputs, labels = data[:]
        leads = inputs.gather(1, labels[:, None]) - inputs[:, :3].scatter(1, labels[:, None], -math.inf)
        return float((leads.amin(1) <= 2 * self.RADIUS).double().mean())

    def test_it_is_exact_when_every_training_example_is_attacked(self, module):
        result = audited(module, test_loader=DataLoader(TEST, 30), certified_radius=self.RADIUS)
        record = result.history[0]
        assert record["robust/train_risk_lower"] == pytest.approx(self.risk(TRAIN))
        assert record["robust/gap_upper"] == pytest.approx(self.risk(VAL) - self.risk(TRAIN))
        assert record["robust/gap"] == pytest.approx(record["robust/gap_upper"])
        errors = round(self.risk(TEST) * len(TEST))
        exact = beta.isf(0.05 / 4, errors + 1, len(TEST) - errors) - self.risk(TRAIN)
        assert record["test_error_bound/robust_gap_upper"] == pytest.approx(exact)
        assert "robust_gap_bound" in {finding.kind for finding in result.findings}

    def test_a_sample_takes_its_part_of_delta(self, module, monkeypatch):
        monkeypatch.setattr(robust_gap, "ATTACKED_EXAMPLES", 200)
        # Sorted, so that a sample from the start would be all errors.
        inputs, labels = blobs(900, 1)[:]
        order = (inputs[:, :3].argmax(1) == labels).int().argsort()
        train = TensorDataset(inputs[order], labels[order])
        splits = {"train_loader": DataLoader(train, 300), "val_loader": None, "test_loader": DataLoader(TEST, 60)}
        (record,) = audited(module, **splits, certified_radius=self.RADIUS).history
        limits = [beta.ppf(0.005, errors, 200 - errors + 1) for errors in range(1, 201)]
        assert min(abs(limit - record["test_robust/train_risk_lower"]) for limit in limits) < 1e-8
        assert self.risk(train) - 0.2 < record["test_robust/train_risk_lower"] < self.risk(train)
        assert record["test_error_bound_basis/delta"] == pytest.approx(0.045)

    @pytest.mark.parametrize(
        ("options", "reason"),
        [
            ({"train_loader": DataLoader(Stream(TRAIN), 30)}, "are a stream"),
            ({"trainer_options": {"precision": "bf16-mixed"}}, "low precision"),
        ],
    )
    def test_it_is_refused_where_it_could_be_wrong(self, module, options, reason):
        with pytest.warns(lb.MonitorWarning, match=f"Skipped the bound on the robust gap.*{reason}"):
            (record,) = audited(module, certified_radius=self.RADIUS, **options).history
        assert "robust/gap_upper" not in record
