"""PacBayesMonitor keeps the contract of all monitors, and hands back what it certified."""

import copy
import subprocess
import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_bounds import (
    CannotMeasureError,
    Certificate,
    ConfigurationError,
    PacBayesMonitor,
    init,
    snapshot_prior,
    split_for_prior,
)
from lightning_bounds.pac_bayes import freshness
from lightning_bounds.pac_bayes.examples import Fingerprints
from lightning_bounds.pac_bayes.prior import Prior
from tests.helpers import setups
from tests.helpers.certificates import assert_is_certified, small_monitor
from tests.helpers.harness import (
    TRAIN,
    Classifier,
    MemoryLogger,
    blobs,
    fit,
    loaders,
    make_trainer,
    mlp,
    said,
    seed_all,
)
from tests.helpers.ranks import TWO_RANKS, Sharded
from tests.oracles import pac_bayes as oracle

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests" / "fixtures"
QUICK_SETUPS = ("plain", "generators", "bf16-mixed", "no validation")
SETUPS = [pytest.param(name, marks=[] if name in QUICK_SETUPS else [pytest.mark.slow]) for name in setups.SETUPS]
MANY = blobs(1500, 1)


def test_without_arguments_an_ordinary_module_gets_a_true_and_useful_certificate():
    module, monitor, logger = Classifier(mlp(noisy=False)), PacBayesMonitor(), MemoryLogger()
    start = copy.deepcopy(module)
    fit(
        module,
        monitor,
        data=(DataLoader(MANY, 250), loaders()[1]),
        logger=logger,
        max_epochs=10,
        check_val_every_n_epoch=10,
    )
    assert_is_certified(module, monitor, MANY, prior=start, grid_size=288)
    found, record = monitor.certificate, monitor.history[-1]
    ratio = oracle.log_ratio(found.weights, start.state_dict(), module.state_dict(), found.fraction, found.scale)
    assert found.log_ratio == pytest.approx(ratio, abs=1e-3)
    inputs, labels = blobs(50_000, 7)[:]
    is_wrong = (monitor.certified_network(module).net(inputs).argmax(1) != labels).float()
    assert is_wrong.mean() < found.error_upper < 0.62 < record["pac_bayes/prior_error_upper"]
    assert all(is_wrong[labels == index].mean() < found.class_error_upper[index] for index in range(3))
    assert record["pac_bayes/margin_bound"] > found.error_upper
    assert found.error_upper <= logger.series("pac_bayes/error_upper")[-1][1] < found.error_upper + 1e-6


@pytest.mark.parametrize("sanity_steps", [2, pytest.param(0, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", SETUPS)
def test_right_values_and_identical_training(name, sanity_steps):
    setup = setups.SETUPS[name]
    needs_clean_data = name in ("generators", "caching data set", "streams")
    clean = TensorDataset(*TRAIN[:], torch.zeros(90)) if name != "streams" else TRAIN
    monitor = small_monitor(**setup.schedule, certify_on=clean if needs_clean_data else None)
    _, without = setups.train(setup, [], sanity_steps)
    module, with_monitor = setups.train(setup, [monitor], sanity_steps)
    step = 2 if "inductor" in name else 1  # One validation batch runs eagerly, which changes its loss's last bits.
    assert with_monitor[::step] == without[::step]
    assert "Skipped" not in said(monitor)
    assert "failed" not in said(monitor)
    module = getattr(module, "_orig_mod", module)
    precision = partial(torch.autocast, "cpu") if name == "bf16-mixed" else nullcontext
    with torch.compiler.set_stance("force_eager"):
        assert_is_certified(module, monitor, precision=precision)


def test_tied_and_recurrent_weights_are_drawn_once():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn, self.first, self.second = nn.GRU(3, 3, batch_first=True), nn.Linear(3, 3), nn.Linear(3, 3)
            self.second.weight = self.first.weight

        def forward(self, x):
            return self.second(self.first(self.rnn(x.view(-1, 2, 3))[1][0]))

    fit(module := Classifier(Recurrent()), monitor := small_monitor(), max_epochs=1)
    module.step_outputs = [{"loss": module.loss(TRAIN[:4])}]  # These cannot be deep-copied.
    assert_is_certified(module, monitor)
    network = monitor.certified_network(module)
    assert network.net.first.weight is network.net.second.weight is not module.net.first.weight


@pytest.mark.parametrize(
    "initialise", [None, nn.init.xavier_uniform_, nn.init.kaiming_normal_, nn.init.orthogonal_, nn.init.zeros_]
)
def test_usual_initialisations_look_fresh(initialise):
    for shape in [(1, 1), (2, 3), (10, 500), (300, 300)] * 5:
        layer = nn.Linear(*shape)
        if initialise is not None:
            initialise(layer.weight), nn.init.zeros_(layer.bias)
        assert freshness.sign_of_overwriting(layer) is freshness.sign_of_training(layer) is None


def each_layer(weight, bias):
    return lambda net: [(weight(layer.weight), bias(layer.bias)) for layer in net[::2]]


REDRAWN = {
    "reset": lambda net: [layer.reset_parameters() for layer in net[::2]],
    "normal biases": each_layer(nn.init.xavier_normal_, nn.init.normal_),
    "small biases": each_layer(nn.init.kaiming_normal_, partial(nn.init.normal_, std=0.01)),
    "vision transformer": each_layer(nn.init.trunc_normal_, partial(nn.init.normal_, std=1e-6)),
    **{
        f"{ensemble}, kept {kept}": partial(
            init.edge_of_chaos_, activation="tanh", ensemble=ensemble, keep_structure=kept
        )
        for ensemble in ("orthogonal", "low_rank", "block_sparse")
        for kept in (False, True)
    },
}


@pytest.mark.parametrize("name", REDRAWN)
def test_redrawn_biases_look_fresh_until_they_are_trained_and_loaded(name):
    def build():
        net = nn.Sequential(nn.Linear(64, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 4))
        REDRAWN[name](net)
        return net

    net, loaded = build(), build()
    assert freshness.sign_of_overwriting(net) is freshness.sign_of_training(net) is None
    net(torch.randn(8, 64)).square().mean().backward()
    torch.optim.Adam(net.parameters()).step()
    loaded.load_state_dict(net.state_dict())
    assert "was loaded or trained" in freshness.sign_of_overwriting(loaded)


@pytest.mark.parametrize("head", [None, (3, False), (1, True)])
def test_a_slightly_trained_default_model_is_recognised_once_loaded(head):
    net, loaded = mlp(noisy=False), mlp(noisy=False)
    with torch.no_grad():
        for weight in net.parameters():
            weight.mul_(1.2 if head is None else 3)
    loaded.load_state_dict(net.state_dict())
    loaded[-1] = loaded[-1] if head is None else nn.Linear(8, *head)
    assert "was loaded or trained" in freshness.sign_of_overwriting(loaded)


def test_a_very_sparse_initialisation_looks_fresh():
    for shape in [(64, 64), (64, 10), (256, 10)] * 10:
        init.block_sparse_((layer := nn.Linear(*shape)).weight, 0.03)
        assert freshness.sign_of_training(layer) is None


def test_a_lucky_initialisation_looks_fresh():
    inputs = 30 * torch.tensor([[1.0, 0.0], [-1.0, 0.0]])
    lucky = Prior({"w": torch.tensor([[0.3, -0.2], [-0.5, 0.1]])}, ("w",), {}, ())
    assert freshness.sign_of_skill(lucky, lambda weights: (inputs @ weights["w"].T, torch.arange(2))) is None


def test_examples_of_any_kind_are_told_apart():
    from PIL import Image

    for make in (
        lambda value: (Image.new("L", (2, 2), value), 0),
        lambda value: {"ids": [value, 5], "label": 0},
        lambda value: (f"text {value}", 0),
        lambda value: ({"a": torch.full((2,), value).bfloat16()}, torch.tensor(0)),
    ):
        contents = Fingerprints.of(DataLoader([make(1), make(2), make(1)]), range(3)).contents
        assert contents[0] == contents[2] != contents[1]


def test_the_best_network_is_kept_and_watchers_see_it(tmp_path):
    module, monitor = Classifier(), small_monitor(class_names=["a $x$", "b/c", "d"], prefix="p/")
    saving = ModelCheckpoint(tmp_path / "saved", monitor="p/pac_bayes/error_upper")
    fit(module, monitor, saving, EarlyStopping("p/pac_bayes/error_upper"), max_epochs=3)
    logged = [record["pac_bayes/error_upper"] for record in monitor.history]
    each = [min(r["pac_bayes_draw_upper/error"], r["pac_bayes/prior_error_upper"]) for r in monitor.history]
    assert logged == [min(each[: index + 1]) for index in range(3)]
    assert "pac_bayes_error_upper/b/c" in monitor.history[-1]
    restored = small_monitor(prefix="p/")
    restored.load_state_dict(torch.load(saving.best_model_path, weights_only=True)["callbacks"][monitor.state_key])
    torch.testing.assert_close(restored.certificate.weights, monitor.certificate.weights, rtol=0, atol=0)


def test_testing_the_best_checkpoint_is_no_resume(tmp_path):
    trainer = fit(module := Classifier(), monitor := small_monitor(), ModelCheckpoint(tmp_path), max_epochs=1)
    trainer.test(module, loaders()[1], ckpt_path="best", verbose=False)
    assert monitor.state_dict()["memory"]["account"] == [0, 1]


def test_a_prior_from_outside_a_trainer_runs_the_data_modules_hooks():
    class Shifted(setups.Data):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch[0] + 1, batch[1]

    monitor = small_monitor(prior=snapshot_prior(module := Classifier(), trained_on=[]))
    make_trainer(monitor, max_epochs=1).fit(module, datamodule=Shifted())
    assert_is_certified(module, monitor, TensorDataset(TRAIN[:][0] + 1, TRAIN[:][1]))


def test_the_tuner_costs_neither_the_prior_nor_confidence():
    class Tunable(Classifier):
        lr = 0.1

    module, monitor = Tunable(), small_monitor()
    start, trainer = copy.deepcopy(module), make_trainer(monitor, max_epochs=1)
    Tuner(trainer).lr_find(module, *loaders(), num_training=20, max_lr=0.1)
    trainer.fit(module, *loaders())
    assert_is_certified(module, monitor, prior=start)
    assert monitor.certificate.delta == pytest.approx(0.045 / 2)


def test_lightning_cli_with_a_saved_prior(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", ["train"])
    snapshot_prior(start := Classifier(), trained_on=[]).save(tmp_path / "prior.pt")
    (tmp_path / "run.yaml").write_text(f"""
trainer:
  max_epochs: 1
  devices: 1
  logger: false
  enable_progress_bar: false
  callbacks:
    - class_path: {PacBayesMonitor.__module__}.PacBayesMonitor
      init_args: {{prior: prior.pt, certify_on: train_dataloader, scales: [0.1], fractions: [1], delta: 0.01}}
""")
    cli = LightningCLI(
        setups.Configurable, setups.Data, args=["fit", "--config", "run.yaml"], seed_everything_default=False
    )
    assert_is_certified(cli.model, cli.trainer.callbacks[0], prior=start)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"delta": 95}, "`delta`"),
        ({"delta": float("nan")}, "`delta`"),
        ({"scales": [0.0]}, "`scales`"),
        ({"fractions": []}, "`fractions`"),
        ({"max_examples": 0}, "`max_examples`"),
        ({"certify_on": TRAIN[:]}, "`certify_on`"),
        ({"prior": "missing.pt"}, "No prior could be read"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ConfigurationError, match=message):
        PacBayesMonitor(**arguments)


def test_other_mistakes_are_named():
    with pytest.raises(CannotMeasureError, match="Call `fit` first"):
        PacBayesMonitor().certified_network(Classifier())
    with pytest.raises(ConfigurationError, match="leaves one part empty"):
        split_for_prior(TRAIN, prior_share=0.999)
    with pytest.raises(ConfigurationError, match="names no method"):
        fit(Classifier(), PacBayesMonitor(certify_on="clean"))
    with pytest.raises(ConfigurationError, match="has 2 names"):
        fit(Classifier(), PacBayesMonitor(class_names=["a", "b"]))
    with pytest.raises(CannotMeasureError, match="whole LightningModule"):
        fit(module := Classifier(), PacBayesMonitor(prior=snapshot_prior(module.net, trained_on=[])))


def test_format_1_opens_and_a_newer_one_is_refused(tmp_path):
    state, monitor = torch.load(FIXTURES / "pac_bayes_state_v1.pt", weights_only=True), small_monitor()
    monitor.load_state_dict(state)
    assert_is_certified(Classifier(mlp(noisy=False)), monitor, split_for_prior(TRAIN)[1], has_exact_tail=False)
    torch.save(state["memory"]["prior"][0], tmp_path / "prior.pt")
    assert [len(part.contents) for part in Prior.load(tmp_path / "prior.pt").seen] == [45, 50]
    monitor.certificate.save(tmp_path / "certificate.pt")
    assert Certificate.load(tmp_path / "certificate.pt").state().keys() == state["memory"]["certificate"][0].keys()
    state["memory"]["certificate"][0]["format_version"] = 2
    with pytest.raises(ConfigurationError, match="format 2"):
        small_monitor().load_state_dict(state)


def in_two_processes():
    odd, states = blobs(91, 1), []
    for monitors in ([], [small_monitor()]):
        seed_all()
        start = copy.deepcopy(module := Classifier())
        trainer = fit(module, *monitors, data=loaders(odd), strategy=DDPStrategy(), **TWO_RANKS)
        states.append({**module.state_dict(), "rng": torch.get_rng_state()})
    torch.testing.assert_close(*states, rtol=0, atol=0)
    assert len(monitors[0].history) == 2
    assert trainer.strategy.broadcast(monitors[0].history) == monitors[0].history
    if trainer.is_global_zero:
        assert_is_certified(module, monitors[0], odd, prior=start)
    strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
    with pytest.raises(CannotMeasureError, match="FSDP2"):
        fit(Sharded(mlp(noisy=False)), small_monitor(), strategy=strategy, **TWO_RANKS)
    torch.distributed.destroy_process_group()


@pytest.mark.slow
def test_two_ranks_count_no_padding_and_train_identically():
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    subprocess.run([*launch, "--nproc-per-node=2", "-m", __name__], cwd=ROOT, timeout=300, check=True)


@pytest.mark.slow
def test_spawned_ranks_bring_the_certified_network_back():
    odd, module, monitor = blobs(91, 1), Classifier(), small_monitor()
    start = copy.deepcopy(module)
    fit(module, monitor, data=loaders(odd), strategy="ddp_spawn", **TWO_RANKS)
    assert_is_certified(module, monitor, odd, prior=start)


if __name__ == "__main__":
    in_two_processes()
