import copy
import math

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader

from lightning_bounds import (
    BoundsMonitor,
    ConfigurationError,
    PathMagnitudePruning,
    UnsupportedModelError,
    log10_path_metric_bound,
    path_magnitude_scores,
    path_norm_penalty,
)
from lightning_bounds.experiments.identity import learner_settings
from lightning_bounds.graph.capture import Network
from lightning_bounds.quantities.pruning.statistics import Statistics
from tests.helpers.harness import (
    FIXTURES,
    TRAIN,
    Classifier,
    all_values,
    assert_has,
    fit,
    loaders,
    make_trainer,
    mlp,
    seed_all,
)
from tests.helpers.models import Function
from tests.helpers.setups import SETUPS, train, weight_averaging
from tests.helpers.versions import compiled_module

pytestmark = pytest.mark.filterwarnings("ignore:Checkpoint directory")
X = TRAIN.tensors[0]


def zeros(net):
    return torch.cat([(net[index].weight == 0).flatten().cpu() for index in (0, -1)])


@pytest.mark.parametrize("compiles", [False, True])
def test_one_shot_pruning_removes_the_lowest_scores_for_good_and_logs_its_bound(compiles):
    module, pruning = Classifier(), PathMagnitudePruning(0.5, after_epochs=0)
    dense, keys = copy.deepcopy(module.net).eval(), list(module.state_dict())
    fit(compiled_module(module, "aot_eager") if compiles else module, pruning, monitor := BoundsMonitor())
    scores = torch.cat([score.flatten() for score in path_magnitude_scores(dense, X).values()])
    assert torch.equal(zeros(module.net), scores <= scores.sort().values[35])
    assert list(module.state_dict()) == keys
    pruned = copy.deepcopy(dense)
    for index in (0, -1):
        pruned[index].weight.data.mul_(module.net[index].weight != 0)
    (record,) = pruning.history
    bound = log10_path_metric_bound(dense, pruned, X) + math.log10(X.abs().max())
    assert_has(record, {"pruning/sparsity": 0.5, "pruning/log10_output_change_upper": bound})
    changes = (dense(X) - pruned(X)).abs().sum(1).log10()
    assert (changes - record["pruning/log10_output_change_measured"]).abs().min() < 1e-4
    assert changes.max() < bound
    assert_has(monitor.history[-1], all_values(module.net))


@pytest.mark.parametrize("name", ["bf16-mixed", "bf16-true", "accumulation", "manual optimisation", "no validation"])
@pytest.mark.parametrize("arguments", [{}, {"q": 2, "refresh_batch_norm": True}])
def test_pruned_weights_stay_zero_in_other_set_ups(name, arguments):
    module, _ = train(SETUPS[name], [pruning := PathMagnitudePruning(0.5, **arguments)], sanity_steps=2)
    (record,) = pruning.history
    assert zeros(module.net).sum() == 36
    assert record["pruning/log10_output_change_measured"] < record["pruning/log10_output_change_upper"]


def test_iterative_pruning_with_rewinding():
    states, module = [], Classifier()
    keep = LambdaCallback(on_train_epoch_start=lambda _, m: states.append(copy.deepcopy(m.net.state_dict())))
    pruning = PathMagnitudePruning(0.75, after_epochs=[2, 3], rewind_to_epoch=1)
    fit(module, pruning, keep, max_epochs=4)
    assert [(record["epoch"], record["pruning/sparsity"]) for record in pruning.history] == [(1, 0.5), (2, 0.75)]
    for state in states[2:]:
        for name, tensor in state.items():
            assert torch.equal(tensor, states[1][name] * (tensor != 0 if name in ("0.weight", "4.weight") else 1))
    assert ((states[3]["0.weight"] == 0) >= (states[2]["0.weight"] == 0)).all()
    assert zeros(module.net).sum() == 54
    assert pruning.state_dict()["pruning"]["rewind"] == {}


@pytest.mark.parametrize("scoring", [{"q": 2}, {"q": 2, "calibrated": True}], ids=str)
def test_l2_scores_choose_the_masks_and_the_bound_includes_the_refreshed_statistics(scoring):
    module, states = Classifier(), []
    dense = copy.deepcopy(module.net).eval()
    keep = LambdaCallback(on_train_epoch_start=lambda _, m: states.append(copy.deepcopy(m.net.state_dict())))
    pruning = PathMagnitudePruning(0.5, after_epochs=0, refresh_batch_norm=True, **scoring)
    fit(module, pruning, keep, max_epochs=1)
    (pruned := mlp().eval()).load_state_dict(states[0])
    scores = torch.cat([score.flatten() for score in path_magnitude_scores(dense, X, **scoring).values()])
    assert torch.equal(zeros(pruned), scores <= scores.sort().values[35])
    torch.testing.assert_close((pruned[1].running_var, pruned[1].running_mean), torch.var_mean(pruned[0](X), 0))
    (record,) = pruning.history
    bound = log10_path_metric_bound(dense, pruned, X) + math.log10(X.abs().max())
    assert_has(record, {"pruning/log10_output_change_upper": bound})
    changes = (dense(X) - pruned(X)).abs().sum(1).log10()
    assert (changes - record["pruning/log10_output_change_measured"]).abs().min() < 1e-4


def test_refreshed_statistics_are_those_of_torchs_own_update():
    blocks = ((nn.Conv1d(2, 2, 3, padding=1), nn.BatchNorm1d(2), nn.Tanh()) for _ in range(3))
    net = nn.Sequential(nn.Unflatten(1, (2, 3)), *(part for block in blocks for part in block))
    statistics, network = Statistics(), Network(net)
    statistics.add(network.trace(network.arguments(X)), {})
    torch.optim.swa_utils.update_bn([X], net)
    expected = {name: buffer for name, buffer in net.named_buffers() if "running" in name}
    torch.testing.assert_close(statistics.by_name(), expected, check_dtype=False, rtol=1e-4, atol=1e-5)


def test_a_refresh_without_batch_norm_says_so():
    fit(Classifier(mlp(noisy=False)), pruning := PathMagnitudePruning(refresh_batch_norm=True), max_epochs=1)
    assert "no BatchNorm" in pruning.notes[-1]


def test_supersample_records_name_the_new_arguments_only_where_they_are_used():
    def described(**arguments):
        return learner_settings(Classifier(), {"callbacks": [PathMagnitudePruning(**arguments)]})["callbacks"]

    assert described(q=1, refresh_batch_norm=False) == "PathMagnitudePruning(after_epochs=[1], amount=0.5)"
    assert described(q=2, refresh_batch_norm=True).endswith("amount=0.5, q=2.0, refresh_batch_norm=True)")
    assert described(q=2, calibrated=True).endswith("amount=0.5, calibrated=True, q=2.0)")


def run(folder, ckpt_path=None, *, at_epoch_end=True, **arguments):
    seed_all()
    module, pruning = Classifier(mlp(noisy=False)), PathMagnitudePruning(0.6, after_epochs=[2, 4], **arguments)
    if "refresh_batch_norm" in arguments:
        module.net.insert(1, nn.BatchNorm1d(8))
    checkpoint = ModelCheckpoint(folder, "{epoch}", save_top_k=-1, save_on_train_epoch_end=at_epoch_end)
    fit(module, pruning, checkpoint, data=(DataLoader(TRAIN, 16), loaders()[1]), max_epochs=5, ckpt_path=ckpt_path)
    return module, pruning


@pytest.mark.parametrize("arguments", [{}, {"rewind_to_epoch": 0}, {"rewind_to_epoch": 1}])
def test_a_resumed_run_ends_with_the_same_weights(arguments, tmp_path):
    module, pruning = run(tmp_path, **arguments)
    for epoch in range(4):
        resumed, again = run(tmp_path / "again", tmp_path / f"epoch={epoch}.ckpt", **arguments)
        torch.testing.assert_close(resumed.state_dict(), module.state_dict(), rtol=0, atol=0)
        assert again.history == pruning.history
    torch.load(tmp_path / "epoch=4.ckpt", weights_only=True)
    plain = Classifier.load_from_checkpoint(tmp_path / "epoch=4.ckpt", net=mlp(noisy=False))
    assert torch.equal(zeros(plain.net), zeros(module.net))


def test_a_checkpoint_holds_the_statistics_that_wait_for_the_next_epoch(tmp_path):
    module, _ = run(tmp_path, q=2, refresh_batch_norm=True)
    resumed, _ = run(tmp_path / "again", tmp_path / "epoch=3.ckpt", q=2, refresh_batch_norm=True)
    torch.testing.assert_close(resumed.state_dict(), module.state_dict(), rtol=0, atol=0)


def test_a_run_that_resumes_just_before_a_step_catches_up(tmp_path):
    run(tmp_path, at_epoch_end=False)
    module, pruning = run(tmp_path / "again", tmp_path / "epoch=1.ckpt", at_epoch_end=False)
    assert (len(pruning.history), zeros(module.net).sum()) == (2, 43)


def test_format_1_opens_and_tells_pruned_weights_from_other_zeros():
    module, pruning = Classifier(mlp(noisy=False)), PathMagnitudePruning(0.5, after_epochs=[1, 2], rewind_to_epoch=0)
    pruning.load_state_dict(torch.load(FIXTURES / "pruning_state_v1.pt", weights_only=True))
    assert pruning.state_dict()["pruning"]["rewind"]["net.2.bias"].tolist() == [1, 2, 3]
    module.net[2].weight.data[0] = 0
    trainer = make_trainer(pruning, max_epochs=-1, max_steps=3, limit_train_batches=3)
    trainer.fit(module, *loaders())
    assert (module.net[2].weight[0] != 0).tolist() == [False, True, *[False] * 6]
    assert (module.net[0].weight == 0).flatten().nonzero().tolist() == [[0]]


def test_each_checkpoint_holds_the_weights_that_earned_its_score():
    """That of the third epoch is saved after the pruning step is measured, and before the weights change."""
    scored = ModelCheckpoint(monitor="val_loss", save_top_k=-1)
    fit(Classifier(), PathMagnitudePruning(0.8, after_epochs=3, rewind_to_epoch=0), scored, max_epochs=4)
    assert len(scored.best_k_models) == 4
    for path, score in scored.best_k_models.items():
        (result,) = make_trainer().validate(Classifier(), loaders()[1], ckpt_path=path, verbose=False)
        assert result["val_loss"] == pytest.approx(score.item())


def test_one_callback_prunes_two_models_that_train_with_the_penalty_and_a_monitor():
    def loss(self, batch):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1]) + 0.01 * path_norm_penalty(self.net, batch[0])

    pruning = PathMagnitudePruning(0.5)
    for sanity_steps in (2, 0):
        fit(module := Classifier(loss=loss), pruning, monitor := BoundsMonitor(), num_sanity_val_steps=sanity_steps)
        assert zeros(module.net).sum() == 36
        assert_has(monitor.history[-1], all_values(module.net))


def test_a_weight_that_another_module_reads_is_left_alone():
    net = Function(lambda x, a, b: nn.functional.linear(a(x), b.weight), nn.Linear(6, 8), nn.Linear(8, 3))
    fit(Classifier(net), PathMagnitudePruning(0.5))
    assert [(part.weight == 0).sum().item() for part in net.parts] == [24, 0]


def test_frozen_layers_are_left_alone():
    module = Classifier()
    module.net[0].requires_grad_(False)
    fit(module, pruning := PathMagnitudePruning(0.5))
    assert [(module.net[index].weight == 0).sum().item() for index in (0, -1)] == [0, 12]
    assert "net.0.weight" in pruning.notes[-1]


class SameOnAllRanks(Classifier):
    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            first, second = self.all_gather(self.net[1].running_var)
            assert torch.equal(first, second)


def test_two_processes_apply_the_same_masks_and_statistics():
    module, pruning = SameOnAllRanks(), PathMagnitudePruning(0.5, refresh_batch_norm=True)
    fit(module, pruning, strategy="ddp_spawn", devices=2, accelerator="cpu")
    assert (zeros(module.net).sum(), len(pruning.history)) == (36, 1)


@pytest.mark.parametrize(
    ("start", "message"),
    [
        (lambda: PathMagnitudePruning(50), "`amount`"),
        (lambda: PathMagnitudePruning(q=0.5), "`q`"),
        (lambda: PathMagnitudePruning(refresh_batch_norm=256), "`refresh_batch_norm`"),
        (lambda: PathMagnitudePruning(rewind_to_epoch=0, refresh_batch_norm=True), "one or the other"),
        (lambda: PathMagnitudePruning(after_epochs=[2, 1]), "`after_epochs`"),
        (lambda: PathMagnitudePruning(rewind_to_epoch=1), "`rewind_to_epoch`"),
        (lambda: fit(Classifier(), PathMagnitudePruning(after_epochs=3)), "`max_epochs` is 2"),
        (lambda: fit(Classifier(), PathMagnitudePruning(after_epochs=2, rewind_to_epoch=0)), "after a rewind"),
        (lambda: fit(Classifier(), PathMagnitudePruning(), weight_averaging()), "averaging"),
        (lambda: fit(Classifier(), PathMagnitudePruning(after_epochs=0), num_sanity_val_steps=0), "sanity check"),
    ],
)
def test_mistakes_are_named(start, message):
    with pytest.raises(ConfigurationError, match=message):
        start()


def test_a_model_without_a_path_norm_is_refused_before_training():
    with pytest.raises(UnsupportedModelError, match="layer_norm"):
        fit(Classifier(nn.Sequential(nn.LayerNorm(6), mlp())), PathMagnitudePruning())
