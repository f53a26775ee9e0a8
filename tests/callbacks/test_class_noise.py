"""With a loss of zero and plain SGD at rate 1, a step moves the weights by the noise alone."""

import os
import subprocess
import sys
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch import nn
from torch.nn import functional
from torch.nn.utils import parameters_to_vector
from torch.utils.data import DataLoader, TensorDataset

from lightning_bounds import BoundsMonitor, CannotMeasureError, ClassGradientNoise, ConfigurationError
from lightning_bounds.callbacks import class_noise
from tests.helpers.harness import TRAIN, Classifier, blobs, fit, make_trainer, seed_all, training_state
from tests.helpers.losses import binary, mixup, pixels
from tests.helpers.setups import SETUPS, Manual, train
from tests.helpers.versions import IS_LIGHTNING_2_4

STD, CHOSEN = 0.5, [0, 2]
DATA = blobs(37, 1)  # Batches of 8, 8, 8, 8 and 5.
DATA.tensors[1][8:16] = 1
LABELS = DATA.tensors[1]


class Still(L.LightningModule):
    def __init__(self, factor=0.0, fused=False, **loss_options):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(6, 4000), nn.ReLU(), nn.Linear(4000, 3))
        self.factor, self.fused, self.loss_options, self.moves = factor, fused, loss_options, []

    def training_step(self, batch, batch_idx):
        return self.factor * functional.cross_entropy(self.net(batch[0]), batch[1], **self.loss_options)

    def optimizer_step(self, *args, **kwargs):
        before = parameters_to_vector(self.parameters()).detach()
        super().optimizer_step(*args, **kwargs)
        self.moves.append((before - parameters_to_vector(self.parameters()).detach()).float().cpu())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1.0, fused=self.fused)


def moves_of(module, *callbacks, data=DATA, **options):
    fit(module, *callbacks, data=[DataLoader(data, 8)], **{"max_epochs": 1, **options})
    return module.moves


def per_example_std(batches, divisor, reduce=torch.mean):
    """Gives each chosen example its own noise, and reduces and accumulates as the loss does."""
    noisy = [STD * torch.randn(len(y), 40_000) * torch.isin(y, torch.tensor(CHOSEN))[:, None] for y in batches]
    return float(sum(reduce(gradients, 0) / divisor for gradients in noisy).std())


def assert_like_oracle(moves, windows, divisor, reduce=torch.mean):
    expected = [per_example_std(window, divisor, reduce) for window in windows]
    assert [float(move.std()) for move in moves] == pytest.approx(expected, rel=0.025)


def scaled():
    scaler = torch.amp.GradScaler("cpu", init_scale=256.0, growth_interval=1)
    return {"accelerator": "cpu", "plugins": MixedPrecision("16-mixed", "cpu", scaler)}


@pytest.mark.parametrize(
    ("window", "fused", "options"),
    [
        (1, False, dict),
        (3, False, dict),
        (2, False, lambda: {"precision": "bf16-mixed"}),
        (2, False, scaled),
        (2, True, scaled),
    ],
    ids=["plain", "accumulation", "bf16", "GradScaler", "GradScaler, fused"],
)
def test_the_variance_is_that_of_noise_on_each_example(window, fused, options):
    noise, batches = ClassGradientNoise(CHOSEN, STD), LABELS.split(8)
    moves = moves_of(Still(fused=fused), noise, accumulate_grad_batches=window, **options())
    assert_like_oracle(moves, [batches[start : start + window] for start in range(0, 5, window)], window)
    assert noise.last_std == pytest.approx(float(moves[-1].std()), rel=0.02)
    assert abs(torch.corrcoef(torch.stack([moves[0], moves[-1]]))[0, 1]) < 0.02


def test_ignored_examples_skipped_batches_and_a_summed_loss():
    moves = moves_of(Still(ignore_index=2), ClassGradientNoise(CHOSEN, STD))
    assert_like_oracle(moves, [[y[y != 2]] for y in LABELS.split(8)], 1)
    moves = moves_of(Still(reduction="sum"), ClassGradientNoise(CHOSEN, STD, reduction="sum"))
    assert_like_oracle(moves, [[y] for y in LABELS.split(8)], 1, torch.sum)

    class Skips(Still):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) if batch_idx in (2, 3) else None

    with pytest.warns(UserWarning, match="returned `None`"):
        moves = moves_of(Skips(), ClassGradientNoise(CHOSEN, STD), accumulate_grad_batches=5)
    assert_like_oracle(moves, [LABELS.split(8)[2:4]], 5)


def test_masked_examples_do_not_count():
    class Masked(Still):
        def training_step(self, batch, batch_idx):
            losses = functional.cross_entropy(self.net(batch[0]), batch[1], reduction="none")
            return 0 * (losses * batch[2]).sum() / batch[2].sum()

    kept = torch.arange(37) % 3 > 0
    data = TensorDataset(*DATA.tensors, kept.float())
    moves = moves_of(Masked(), ClassGradientNoise(CHOSEN, STD, reduction="mean"), data=data)
    assert_like_oracle(moves, [[y[k]] for y, k in zip(LABELS.split(8), kept.split(8), strict=True)], 1)


def test_classes_by_name():
    named = ClassGradientNoise(["cat", 0], STD, class_names=["ant", "bee", "cat"])
    assert named.state_key == ClassGradientNoise(CHOSEN, STD).state_key
    assert_like_oracle(moves_of(Still(), named, max_steps=1), [[LABELS[:8]]], 1)
    with pytest.raises(ConfigurationError, match="2 names"):
        moves_of(Still(), ClassGradientNoise("bee", STD, class_names=["ant", "bee"]))


def test_batch_fn_reaches_neither_the_batch_nor_the_generators():
    states = []
    for callbacks in ([], [ClassGradientNoise(0, 0.0, batch_fn=lambda b: (b[0].add_(torch.rand(())), b[1]))]):
        seed_all()
        fit(module := Classifier(), *callbacks, max_epochs=1, limit_val_batches=0)
        states.append(training_state(module))
    assert states[0] == states[1]


@pytest.mark.parametrize("options", [dict, scaled])
def test_the_noise_adds_to_the_gradient_and_is_clipped_with_it(options):
    def first_move(factor, std, **clipping):
        seed_all()
        return moves_of(Still(factor), ClassGradientNoise(CHOSEN, std), max_steps=1, **clipping, **options())[0]

    noisy = first_move(1.0, 0.0) + first_move(0.0, STD)
    torch.testing.assert_close(first_move(1.0, STD, gradient_clip_val=2.0), 2 * noisy / noisy.norm(), atol=1e-6, rtol=0)


def test_seeds_and_classes_have_their_own_noise():
    def first_move(global_seed, classes=0, seed=None):
        seed_all(global_seed)
        return moves_of(Still(), ClassGradientNoise(classes, STD, seed=seed), max_steps=1)[0]

    moves = [first_move(0), first_move(1), first_move(0, classes=2), first_move(2, seed=0)]
    expected = torch.eye(4)
    expected[0, 3] = expected[3, 0] = 1
    torch.testing.assert_close(torch.corrcoef(torch.stack(moves)), expected, atol=0.02, rtol=0)


QUICK = ("generators", "pytorch_lightning")


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n not in QUICK)) for n in SETUPS if "manual" not in n]
)
def test_only_the_noise_changes_training(name):
    batch_fn = (lambda batch: batch) if name in ("compiled module", "inductor") else None
    plain, silent, noisy = (
        train(SETUPS[name], [] if std is None else [ClassGradientNoise(1, std, batch_fn=batch_fn)], 2)[1]
        for std in (None, 0.0, STD)
    )
    assert silent == plain
    assert noisy[0][0] != plain[0][0]
    assert noisy[0][1:] == plain[0][1:]


def test_beside_a_monitor():
    states = []
    for monitors in ([], [BoundsMonitor()]):
        states.append(train(SETUPS["plain"], [*monitors, ClassGradientNoise(1, STD)], 0)[1])
    assert states[0] == states[1]
    assert "class_gap/worst" in monitors[0].history[-1]


@pytest.mark.parametrize("checkpoint", ["epoch=0-step=3.ckpt", "epoch=1-step=4.ckpt"])
def test_resuming_is_exact(checkpoint, tmp_path):
    class Repeating(Classifier):
        """Lightning restarts a loader that is resumed within an epoch, so every batch is the same."""

        def on_before_batch_transfer(self, batch, dataloader_idx):
            return TRAIN[:16]

    def run(global_seed, *callbacks, **options):
        seed_all(global_seed)
        module = Repeating(nn.Linear(6, 3))
        data = [DataLoader(TRAIN, 16)]
        fit(
            module,
            ClassGradientNoise(1, STD),
            *callbacks,
            data=data,
            max_epochs=3,
            accumulate_grad_batches=2,
            **options,
        )
        return training_state(module)[0]

    by_steps = {"every_n_train_steps": 4} if "step=4" in checkpoint else {}
    unbroken = run(0, ModelCheckpoint(tmp_path, save_top_k=-1, **by_steps))
    if by_steps and IS_LIGHTNING_2_4:  # It trains on the checkpoint's batch again, unless that is counted as done.
        stored = torch.load(tmp_path / checkpoint, weights_only=True)
        for count in ("total", "current"):
            stored["loops"]["fit_loop"]["epoch_loop.batch_progress"][count]["completed"] += 1
        torch.save(stored, tmp_path / checkpoint)
    assert run(1, ckpt_path=tmp_path / checkpoint) == unbroken


def test_the_stored_state():
    state = torch.load(Path(__file__).parents[1] / "fixtures" / "class_noise_state_v1.pt", weights_only=True)
    unbroken, resumed = ClassGradientNoise(CHOSEN, STD, seed=7), ClassGradientNoise(CHOSEN, STD)
    moves_of(Still(), unbroken)
    resumed.load_state_dict(state)
    torch.testing.assert_close(moves_of(Still(), resumed), moves_of(Still(), unbroken), atol=1e-6, rtol=0)
    with pytest.raises(ConfigurationError, match="format 2"):
        resumed.load_state_dict({**state, "format_version": 2})


class Searching(Classifier):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters())


def sparse():
    net = nn.EmbeddingBag(9, 3, sparse=True)
    return Classifier(net, lambda module, batch: functional.cross_entropy(module.net((batch[0] > 0).long()), batch[1]))


@pytest.mark.parametrize(
    ("module", "classes", "message"),
    [
        (Manual, 0, "automatic optimization"),
        (Searching, 0, "LBFGS"),
        (sparse, 0, "sparse=False"),
        (Classifier, 3, "scores 0 to 2"),
        (lambda: Classifier(loss=mixup), 0, "batch_fn="),
        (lambda: Classifier(loss=lambda m, b: functional.mse_loss(m.net(b[0]), b[0][:, :3])), 0, "regression"),
        (lambda: Still(reduction="sum"), 0, "reduction='sum'"),
        (lambda: Still(weight=torch.ones(3)), 0, "with `weight`"),
        (lambda: binary(1, pos_weight=torch.tensor(3.0)), 0, "with `pos_weight`"),
        (lambda: binary(3), 0, "several labels per example"),
        (pixels, 0, "per pixel"),
    ],
)
def test_refusals_come_before_the_first_step(module, classes, message):
    trainer = make_trainer(ClassGradientNoise(classes, STD), accelerator="cpu", limit_val_batches=0)
    with pytest.raises((ConfigurationError, CannotMeasureError), match=message):
        trainer.fit(module(), DataLoader(DATA, 8))
    assert trainer.global_step == 0


def test_mixup_with_batch_fn():
    noise = ClassGradientNoise(CHOSEN, STD, batch_fn=lambda batch: batch)
    fit(Classifier(loss=mixup), noise, data=[DataLoader(DATA, 8)], limit_val_batches=0)
    assert noise.last_std == pytest.approx(per_example_std([LABELS[32:]], 1), rel=0.02)


@pytest.mark.parametrize(
    "arguments",
    [{"classes": []}, {"classes": "cat"}, {"classes": -1}, {"std": -1}, {"std": float("nan")}, {"reduction": "none"}],
)
def test_bad_arguments(arguments):
    with pytest.raises(ConfigurationError, match=f"`{next(iter(arguments))}`"):
        ClassGradientNoise(**{"classes": 0, "std": 1.0, **arguments})


def test_sharding_is_refused():
    trainer = make_trainer(accelerator="cpu", strategy=ModelParallelStrategy())
    with pytest.raises(ConfigurationError, match="ModelParallelStrategy"):
        ClassGradientNoise(0, STD).on_fit_start(trainer, Classifier())


# The first rank gets the even examples, and none of them is chosen in its first batch.
SPREAD = blobs(48, 3)
SPREAD.tensors[1][:16:2] = 1


class OwnShard(Still):
    def train_dataloader(self):
        return DataLoader(TensorDataset(*SPREAD[self.global_rank :: 2]), 8)


def main(folder):
    results = {}
    for name, window in (("plain", 1), ("accumulation", 2), ("mixed hardware", 1)):
        module = OwnShard()
        if name == "mixed hardware":
            class_noise.hardware_name = lambda device: str(torch.distributed.get_rank())
            randn = torch.randn
            torch.randn = lambda *a, randn=randn, **k: randn(*a, **k) * (1 + torch.distributed.get_rank())
        options = {"accelerator": "cpu", "devices": 2, "strategy": DDPStrategy(), "use_distributed_sampler": False}
        trainer = make_trainer(ClassGradientNoise(CHOSEN, STD), max_epochs=1, accumulate_grad_batches=window, **options)
        seed_all(int(os.environ["RANK"]))
        trainer.fit(module)
        results[name] = window, module.moves
    torch.save(results, Path(folder, f"{trainer.global_rank}.pt"))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


@pytest.mark.slow
def test_two_ranks_stay_identical_and_count_all_examples(tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launch, "--nproc-per-node=2", "-m", __name__, tmp_path]
    subprocess.run(command, cwd=Path(__file__).parents[2], timeout=300, check=True)
    first, second = (torch.load(tmp_path / f"{rank}.pt", weights_only=True) for rank in range(2))
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    shards = [SPREAD.tensors[1][rank::2].split(8) for rank in range(2)]
    for window, moves in first.values():
        windows = [[y for shard in shards for y in shard[start : start + window]] for start in range(0, 3, window)]
        assert_like_oracle(moves, windows, 2 * window)


if __name__ == "__main__":
    main(sys.argv[1])
