"""RobustGapMonitor: its values, the units of its radius, and the contract of every monitor."""

import copy
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.cli import LightningCLI
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from lightning_bounds import (
    CannotMeasureError,
    ConfigurationError,
    PathNormMonitor,
    RobustGapMonitor,
    projected_gradient_attack,
)
from tests.helpers import ranks, resuming
from tests.helpers.harness import (
    TRAIN,
    VAL,
    Classifier,
    Noisy,
    Stream,
    assert_has,
    blobs,
    fit,
    loaders,
    make_trainer,
    mlp,
    said,
    seed_all,
    training_state,
)
from tests.helpers.models import Function
from tests.helpers.setups import SETUPS, Configurable, Data, plain_copy, train
from tests.oracles.robustness import expected_risks, linear_worst_margins

pytestmark = pytest.mark.filterwarnings("ignore:Checkpoint directory")
EPSILON = 0.1
PIXELS = [TensorDataset((0.3 + 0.5 * split[:][0]).clamp(0, 1), split[:][1]) for split in (TRAIN, VAL)]
MEAN, STD = torch.linspace(0.2, 0.7, 6), torch.linspace(0.2, 0.5, 6)
QUICK_SETUPS = ("plain", "generators", "weight averaging", "bf16-mixed")


def exact(weight, bias, splits=(TRAIN, VAL), epsilon=EPSILON, **threat):
    return expected_risks(partial(linear_worst_margins, weight, bias, **threat), *splits, epsilon)


def by_the_function(net, splits=(TRAIN, VAL)):
    net = copy.deepcopy(net).cpu().float()
    return expected_risks(lambda *batch: projected_gradient_attack(net, *batch).is_robust, *splits, EPSILON)


def measured(module, *arguments, data=(TRAIN, VAL), **options):
    fit(module, monitor := RobustGapMonitor(*arguments or [EPSILON], **options), data=loaders(*data), max_epochs=1)
    return monitor


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_a_linear_classifier_gets_its_exact_risks(norm):
    monitor = measured(module := Classifier(nn.Linear(6, 3)), 0.3, norm=norm)
    record = monitor.history[-1]
    assert_has(record, exact(*module.parameters(), epsilon=0.3, norm=norm))
    assert record["robust/natural_validation_risk"] < record["robust/validation_risk"] < 1
    for split, (x, labels) in (("train", TRAIN.tensors), ("validation", VAL.tensors)):
        natural = (module.net(x).argmax(1) != labels).double().mean().item()
        assert record[f"robust/turned_{split}_risk"] == pytest.approx(record[f"robust/{split}_risk"] - natural)
    for key in ("robust/gap{}", "robust/natural_gap{}", "robust_gap{}/2", "robust_natural_gap{}/0"):
        assert record[key.format("_low")] < record[key.format("")] < record[key.format("_high")]
    assert monitor.robust_gaps.adversarial_by_class.gap.value[1] == record["robust_gap/1"]
    assert "gives them no limit" in said(monitor)


def test_the_risk_is_never_above_what_the_certified_radii_allow():
    attacked, certified = RobustGapMonitor(0.05, steps=20), PathNormMonitor(certified_radius=0.05)
    fit(Classifier(), attacked, certified, max_epochs=3)
    for found, bound in zip(attacked.history, certified.history, strict=True):
        assert found["robust/validation_risk"] <= 1 - bound["certified/accuracy"] + 1e-12 < 1
        for label in range(3):
            assert found[f"robust_validation_risk/{label}"] <= 1 - bound[f"certified_accuracy/{label}"] + 1e-12


def normalised(x):
    return (x - MEAN.to(x)) / STD.to(x)


class InHook(Classifier):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return normalised(batch[0]), batch[1]


class InForward(Classifier):
    def forward(self, x):
        return self.net(normalised(x))

    def loss(self, batch):
        return functional.cross_entropy(self(batch[0]), batch[1])


def in_step(net):
    return Classifier(net, lambda self, batch: functional.cross_entropy(self.net(normalised(batch[0])), batch[1]))


@pytest.mark.parametrize("place", [Classifier, InHook, in_step, InForward])
def test_the_units_of_epsilon_wherever_the_inputs_are_normalised(place):
    seen = [TensorDataset(normalised(split[:][0]), split[:][1]) for split in PIXELS]
    told = RobustGapMonitor(EPSILON, mean=MEAN.tolist(), std=STD, prefix="raw/")
    untold, layer = RobustGapMonitor(EPSILON), nn.Linear(6, 3)
    fit(place(layer), told, untold, data=loaders(*seen if place is Classifier else PIXELS), max_epochs=1)
    in_pixels = exact(layer.weight / STD, layer(normalised(torch.zeros(6))), PIXELS, input_range=(0, 1))
    assert in_pixels != exact(layer.weight / STD, layer(normalised(torch.zeros(6))), PIXELS)
    if place is InForward:
        assert_has(untold.history[-1], in_pixels)
        assert "run from 0 to 1, and the attack keeps them in [0, 1]" in said(untold)
    else:
        assert_has(told.history[-1], in_pixels)
        assert_has(untold.history[-1], exact(*layer.parameters(), seen))
        assert "keeps them in [0, 1]" in said(told)
        assert "pass `mean=` and `std=`" in said(untold)
    assert ("not the values in the batch" in said(untold)) == (place is in_step)


def test_a_submodule_that_gives_the_scores_is_attacked_at_its_own_input():
    monitor = measured(module := InForward(nn.Linear(6, 3)), data=PIXELS, submodule="net")
    seen = [TensorDataset(normalised(split[:][0]), split[:][1]) for split in PIXELS]
    assert_has(monitor.history[-1], exact(*module.parameters(), seen))


def test_no_range_can_be_asked_for():
    monitor = measured(module := Classifier(nn.Linear(6, 3)), data=PIXELS, input_range=None)
    assert_has(monitor.history[-1], exact(*module.parameters(), PIXELS))


BINARY_LOSSES = {
    "logit": lambda z, y: functional.binary_cross_entropy_with_logits(z.squeeze(1), y.float()),
    "sigmoid": lambda z, y: functional.binary_cross_entropy(z.sigmoid(), y.float()[:, None]),
    "other probability": lambda z, y: functional.binary_cross_entropy((z.tanh() + 1) / 2, y.float()[:, None]),
}


@pytest.mark.parametrize("name", BINARY_LOSSES)
def test_one_score_for_two_classes(name):
    splits = blobs(81, 1, classes=2), blobs(49, 2, classes=2)
    module = Classifier(nn.Linear(6, 1), lambda self, batch: BINARY_LOSSES[name](self.net(batch[0]), batch[1]))
    assert_has(measured(module, data=splits).history[-1], exact(*module.parameters(), splits))


def test_ignored_labels_and_declared_calls():
    def loss(self, batch):
        return functional.nll_loss(self.net(batch[0]).softmax(1).log(), batch[1], ignore_index=2)

    module = Classifier(nn.Linear(6, 3), loss)
    monitors = RobustGapMonitor(EPSILON), RobustGapMonitor(EPSILON, batch_fn=tuple, prefix="declared/")
    fit(module, *monitors, max_epochs=1)
    kept = [TensorDataset(*split[split[:][1] != 2]) for split in (TRAIN, VAL)]
    for monitor in monitors:
        assert_has(monitor.history[-1], exact(*module.parameters(), kept))
        assert "robust_gap/2" not in monitor.history[-1]


def test_masked_examples_are_left_out_and_other_forms_of_target_are_refused():
    def loss(self, batch):
        return (functional.cross_entropy(self.net(batch[0]), batch[1], reduction="none") * batch[2]).mean()

    def several(self, batch):
        return functional.binary_cross_entropy_with_logits(self.net(batch[0]), (batch[0][:, :3] > 0).float())

    splits = [TensorDataset(*split[:], (torch.arange(len(split)) % 3 > 0).float()) for split in (TRAIN, VAL)]
    monitor = measured(module := Classifier(nn.Linear(6, 3), loss), data=splits)
    kept = [TensorDataset(*split[split[:][2] > 0][:2]) for split in splits]
    assert_has(monitor.history[-1], exact(*module.parameters(), kept))
    with pytest.raises(CannotMeasureError, match="one class per example"):
        measured(Classifier(loss=several))


def test_samples_are_bounded_and_stand_for_their_splits():
    # The rare class is always wrong, and comes last.
    x, labels = torch.ones(400, 1), (torch.arange(400) >= 360).long()
    module = Classifier(nn.Linear(1, 2))
    module.net.bias.data = torch.tensor([100.0, 0.0])
    monitor = measured(module, data=[TensorDataset(x, labels)] * 2, probe_size=60, class_names=["common", "rare"])
    sizes = {"robust_probe/train_examples": 60, "robust_probe/validation_examples": 60}
    assert_has(monitor.history[-1], {**sizes, "robust/train_risk": 0.1, "robust_validation_risk/rare": 1})
    streams = [DataLoader(Stream(split), 16) for split in (TRAIN, VAL)]
    fit(Classifier(), monitor := RobustGapMonitor(EPSILON, probe_size=20), data=streams, max_epochs=1)
    assert_has(monitor.history[-1], dict.fromkeys(sizes, 20))


@pytest.mark.may_warn("gradient is exactly 0", "are augmented")
def test_masked_gradients_and_augmentation_are_reported():
    assert "gradient is exactly 0" in said(measured(Classifier(nn.Sequential(Function(torch.round), nn.Linear(6, 3)))))
    monitor = measured(Classifier(), data=(Noisy(), VAL))
    assert "are augmented" in said(monitor)
    assert "gradient is exactly 0" not in said(monitor)


@pytest.mark.parametrize(
    ("net", "options", "error", "message"),
    [
        (mlp, {"input_range": (0, 1)}, ConfigurationError, "outside `input_range`"),
        (mlp, {"std": [1, 2]}, ConfigurationError, "one per channel"),
        (mlp, {"submodule": "net.0"}, CannotMeasureError, "not the scores"),
        (lambda: nn.Sequential(Function(torch.detach), nn.Linear(6, 3)), {}, CannotMeasureError, "no gradient"),
    ],
)
def test_what_cannot_work_is_refused_before_training(net, options, error, message):
    with pytest.raises(error, match=message):
        measured(module := Classifier(net()), **options)
    assert module.global_step == 0


@pytest.mark.parametrize("epsilon", [-1, None, True, [0.1, 0.2]])
def test_a_bad_radius_is_refused_at_once(epsilon):
    with pytest.raises(ConfigurationError, match="`epsilon` must be"):
        RobustGapMonitor(epsilon)


def contract_cases():
    for name in SETUPS:
        for sanity_steps in (0, 2):
            is_quick = name in QUICK_SETUPS and QUICK_SETUPS.index(name) % 2 == sanity_steps // 2
            yield pytest.param(name, sanity_steps, marks=[] if is_quick else [pytest.mark.slow])


@pytest.mark.parametrize(("name", "sanity_steps"), list(contract_cases()))
@pytest.mark.may_warn("no validation data")
def test_right_values_and_identical_training(name, sanity_steps):
    setup = SETUPS[name]
    monitor = RobustGapMonitor(EPSILON, on_unsupported="warn", **setup.schedule)
    plain, without = train(setup, [], sanity_steps)
    module, with_monitor = train(setup, [monitor], sanity_steps)
    if "inductor" in name:  # One validation batch runs eagerly, which changes the last bits of its loss.
        without, with_monitor = without[::2], with_monitor[::2]
    assert with_monitor == without
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (module, plain)), rtol=0, atol=0)
    if setup.gap_tolerance is None:
        assert "no validation data" in said(monitor)
        return
    expected = by_the_function(plain_copy(module))
    if "bf16" in name:
        expected = {key: value for key, value in expected.items() if key.startswith("robust/")}
    assert_has(monitor.history[-1], expected, setup.gap_tolerance)
    assert "Skipped" not in said(monitor)


def test_validate_and_test_in_inference_mode_before_fit():
    def run(*monitors):
        seed_all()
        module, trainer = Classifier(), make_trainer(*monitors, max_epochs=1)
        expected = by_the_function(module.net)
        returned = trainer.validate(module, datamodule=Data(), verbose=False)[0]
        trainer.test(module, datamodule=Data(), verbose=False)
        trainer.fit(module, datamodule=Data())
        return training_state(module), expected, returned

    state, expected, returned = run(monitor := RobustGapMonitor(EPSILON))
    assert state == run()[0]
    assert returned["robust/gap"] == pytest.approx(expected["robust/gap"])
    for record, stage in zip(monitor.history, ("validate", "test"), strict=False):
        assert_has(record, {**expected, "stage": stage})


def test_a_killed_and_resumed_run_logs_what_an_unbroken_one_does(tmp_path):
    unbroken, killed, resumed = (RobustGapMonitor(EPSILON, steps=2, probe_size=30) for _ in range(3))
    resuming.run([unbroken], folder=tmp_path / "unbroken")
    with pytest.raises(resuming.KilledError):
        resuming.run([killed], LambdaCallback(on_train_batch_end=resuming.kill_in_third_epoch), folder=tmp_path)
    torch.load(tmp_path / "epoch=1.ckpt", weights_only=True)
    resuming.run([resumed], folder=tmp_path, ckpt_path=tmp_path / "epoch=1.ckpt")
    assert len(unbroken.history) == 4
    assert resumed.history == unbroken.history


def test_lightning_cli_and_a_checkpoint_that_watches_the_risk(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", ["train"])
    (tmp_path / "config.yaml").write_text(f"""
trainer:
  max_epochs: 1
  devices: 1
  enable_progress_bar: false
  callbacks:
    - class_path: {RobustGapMonitor.__module__}.RobustGapMonitor
      init_args: {{epsilon: 0.2, input_range: [-50, 50], mean: 1, std: [2, 2, 2, 2, 2, 2]}}
    - class_path: {ModelCheckpoint.__module__}.ModelCheckpoint
      init_args: {{monitor: robust/validation_risk}}
""")
    cli = LightningCLI(Configurable, Data, args=["fit", "--config", "config.yaml"], seed_everything_default=0)
    expected = by_the_function(cli.model.net)["robust/validation_risk"]
    assert cli.trainer.checkpoint_callback.best_model_score.item() == pytest.approx(expected)


RANK_SCENARIOS = ("ddp", "ddp without sanity check", "ddp by steps", "ddp own shards", "ddp replicas", "fsdp")


def main(folder):
    results = {}
    for name in RANK_SCENARIOS:
        module_class, arguments, data, options = ranks.scenarios()[name]
        schedule, states = {key: value for key, value in arguments.items() if key.startswith("every")}, []
        for is_monitored in (False, True):
            seed_all()
            module = module_class(mlp(noisy=name != "fsdp"))
            monitor = RobustGapMonitor(EPSILON, on_unsupported="warn", **schedule)
            trainer = fit(module, *[monitor] * is_monitored, data=data, **ranks.TWO_RANKS, **options())
            states.append(ranks.whole_state(module))
        results[name] = {"states": states, "history": monitor.history, "notes": said(monitor)}
    torch.save(results, Path(folder, f"{trainer.global_rank}.pt"))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


@pytest.mark.slow
def test_two_processes(tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launch, "--nproc-per-node=2", "-m", __name__, tmp_path]
    subprocess.run(command, cwd=Path(__file__).parents[2], timeout=400, check=True)
    first, second = (torch.load(tmp_path / f"{rank}.pt", weights_only=True) for rank in range(2))
    for name, result in first.items():
        for rank in (first, second):
            torch.testing.assert_close(*rank[name]["states"], rtol=0, atol=0)
        assert result["history"] == second[name]["history"]
        if name == "fsdp":
            assert "Under FSDP2" in result["notes"]
            continue
        (net := mlp()).load_state_dict(result["states"][1])
        sizes = {"robust_probe/train_examples": 91, "robust_probe/validation_examples": 33}
        assert_has(result["history"][-1], {**sizes, **by_the_function(net, (ranks.TRAIN, ranks.VAL))})


if __name__ == "__main__":
    main(sys.argv[1])


@pytest.mark.parametrize("kind", [lambda data: data, Stream], ids=["indexed", "stream"])
def test_without_training_data_the_held_out_error_is_still_measured(kind):
    module, loader = Classifier(), DataLoader(kind(VAL), 16)
    both, alone = (RobustGapMonitor(0.1, summary=False, train_loader=given) for given in (loaders()[0], None))
    for monitor in (both, alone):
        make_trainer(monitor).test(module, loader, verbose=False)
    held_out = {key: value for key, value in both.history[-1].items() if "validation_risk" in key}
    assert {key: value for key, value in alone.history[-1].items() if "risk" in key or "gap" in key} == held_out
    assert "only the held-out error is measured" in said(alone)
    assert "Under attack the held-out error is at least" in alone.findings[-1].text
