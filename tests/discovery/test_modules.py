"""Other people's modules: each pattern gives the hand-computed value, or is refused by name."""

import copy

import lightning as L
import pytest
import torch
import torchmetrics
from torch import nn
from torch.nn import functional
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

from lightning_bounds import BoundsMonitor, MonitorWarning, log10_lipschitz_bound, log10_path_norm
from tests.helpers.harness import (
    TRAIN,
    VAL,
    Classifier,
    all_values,
    assert_has,
    assert_no_gap,
    blobs,
    fit,
    gaps_of,
    loaders,
    make_trainer,
    mlp,
    said,
    weight_values,
)
from tests.helpers.models import Function


@pytest.fixture(params=[2, 0], ids=["sanity", "no sanity"])
def monitored(request):
    def run(module, data=None, **arguments):
        fit(module, monitor := BoundsMonitor(**arguments), data=data, num_sanity_val_steps=request.param)
        module.eval()
        return monitor

    return run


def repacked(pack, train=TRAIN, val=VAL):
    return loaders(*([pack(x, y) for x, y in dataset] for dataset in (train, val)))


@pytest.mark.parametrize(
    ("ending", "loss"),
    [
        (nn.LogSoftmax(1), functional.nll_loss),
        (nn.Softmax(1), lambda scores, y: functional.nll_loss(scores.log(), y)),
        (nn.Identity(), nn.CrossEntropyLoss(label_smoothing=0.1)),
        (nn.Identity(), lambda scores, y: cross_entropy(scores, functional.one_hot(y, 3).float())),
        (
            nn.Identity(),
            lambda scores, y: (scores.argmax(1) == y).float().mean() - scores.log_softmax(1)[range(len(y)), y].mean(),
        ),
    ],
)
def test_log_probabilities_probabilities_and_other_losses(monitored, ending, loss):
    module = Classifier(nn.Sequential(mlp(), ending), lambda self, batch: loss(self.net(batch[0]), batch[1]))
    monitor = monitored(module)
    assert_has(monitor.history[-1], all_values(module.net[0]))
    assert ("before the final" in said(monitor)) != isinstance(ending, nn.Identity)


@pytest.mark.parametrize(
    ("ending", "loss"),
    [
        (nn.Identity(), lambda scores, y: functional.binary_cross_entropy_with_logits(scores.squeeze(), y.float())),
        (nn.Sigmoid(), lambda scores, y: functional.binary_cross_entropy(scores, y.float().view(y.size(0), 1))),
    ],
)
def test_one_logit(monitored, ending, loss):
    train, val = blobs(90, 1, 2), blobs(50, 2, 2)
    module = Classifier(nn.Sequential(mlp(1), ending), lambda self, batch: loss(self.net(batch[0]), batch[1]))
    assert_has(monitored(module, loaders(train, val)).history[-1], all_values(module.net[0], train, val))


@pytest.mark.parametrize("arguments", [{}, {"batch_fn": tuple}])
def test_one_output_for_regression(monitored, arguments):
    module = Classifier(mlp(1), lambda self, batch: functional.mse_loss(self.net(batch[0])[:, 0], batch[1].float()))
    monitor = monitored(module, loaders(blobs(90, 1, 2), blobs(50, 2, 2)), **arguments)
    assert_no_gap(monitor, "regression")
    assert_has(monitor.history[-1], weight_values(module.net))


class LossFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp()

    def forward(self, features, labels=None):
        logits = self.body(features)
        return (logits,) if labels is None else (cross_entropy(logits.view(-1, 3), labels.view(-1)), logits)


@pytest.mark.parametrize(
    "arguments", [{}, {"batch_fn": lambda batch: ({"features": batch["features"]}, batch["labels"])}]
)
def test_a_keyword_dict_in_and_a_loss_first_tuple_out(monitored, arguments):
    module = Classifier(LossFirst(), lambda self, batch: self.net(**batch)[0])
    monitor = monitored(module, repacked(lambda x, y: {"labels": y, "features": x}), **arguments)
    assert_has(monitor.history[-1], all_values(module.net.body))


def test_a_dict_out_with_column_targets(monitored):
    net = Function(lambda x, body: {"features": x, "scores": body(x)}, mlp())
    module = Classifier(net, lambda self, batch: cross_entropy(self.net(batch[0])["scores"], batch[1].squeeze(1)))
    assert_has(monitored(module, repacked(lambda x, y: (x, y[None]))).history[-1], all_values(net.parts[0]))


def test_a_four_item_batch(monitored):
    module = Classifier(loss=lambda self, batch: cross_entropy(self.net(batch[1]), batch[3]))
    monitor = monitored(module, repacked(lambda x, y: ("file.png", x, (y + 1) % 3, y)))
    assert_has(monitor.history[-1], all_values(module.net))


def normalise_in_place(x):
    x -= 1
    return x.div_(0.5)


@pytest.mark.parametrize(
    "normalise", [lambda x: (x.view(x.size(0), -1) - 1) / 0.5, lambda x: normalise_in_place(x).flatten(1)]
)
def test_normalisation_and_flattening_in_the_step(monitored, normalise):
    module = Classifier(loss=lambda self, batch: cross_entropy(self.net(normalise(batch[0])), batch[1]))
    record = monitored(module, repacked(lambda x, y: (x.view(2, 3), y))).history[-1]
    assert_has(record, {**weight_values(module.net), **gaps_of(lambda x: module.net((x - 1) / 0.5))})


def test_transfer_hooks_normalise_the_probe_and_do_not_augment_it():
    class Data(L.LightningDataModule):
        def train_dataloader(self):
            return loaders()[0]

        def val_dataloader(self):
            return loaders()[1]

        def on_before_batch_transfer(self, batch, dataloader_idx):
            return [batch[0].sub_(1), batch[1]]

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return [batch[0] * 2 + self.trainer.training * torch.randn_like(batch[0]), batch[1]]

    module, monitor = Classifier(), BoundsMonitor()
    make_trainer(monitor).fit(module, datamodule=Data())
    assert_has(
        monitor.history[-1], {**gaps_of(lambda x: module.net.eval()((x - 1) * 2)), "class_gap_probe/augmented": 0}
    )


def mixup(self, batch):
    x, y = batch
    order, share = torch.randperm(len(x), device=x.device), torch.rand(()).item()
    scores = self.net(share * x + (1 - share) * x[order])
    return share * cross_entropy(scores, y) + (1 - share) * cross_entropy(scores, y[order])


def plain(self, batch):
    return cross_entropy(self.net(batch[0]), batch[1])


def unknown_loss(self, batch):
    return self.net(batch[0]).square().mean()


@pytest.mark.parametrize(("loss", "val_loss"), [(mixup, plain), (plain, unknown_loss)])
def test_either_step_can_reveal_the_call(monitored, loss, val_loss):
    module = Classifier(loss=loss, val_loss=val_loss)
    assert_has(monitored(module).history[-1], all_values(module.net))


@pytest.mark.parametrize(
    ("val_loss", "reason"), [(mixup, "cannot be repeated"), (unknown_loss, "no known classification loss")]
)
@pytest.mark.may_warn("no known classification loss", "cannot be repeated")
def test_an_unrepeatable_call_is_refused_with_a_batch_fn_that_works(monitored, val_loss, reason):
    module = Classifier(loss=mixup, val_loss=val_loss)
    monitor = monitored(module)
    assert_no_gap(monitor, reason)
    assert "batch_fn=lambda batch: (batch[0], batch[1])" in said(monitor)
    assert_has(monitor.history[-1], weight_values(module.net))
    assert_has(monitored(module, batch_fn=lambda batch: (batch[0], batch[1])).history[-1], all_values(module.net))


@pytest.mark.may_warn("cannot be repeated")
def test_a_number_read_from_the_batch_is_not_taken_for_a_constant(monitored):
    module = Classifier(loss=lambda self, batch: cross_entropy(self.net(batch[0] / batch[0].max().item()), batch[1]))
    assert_no_gap(monitored(module), "cannot be repeated")


@pytest.mark.may_warn("other inputs than those inferred")
def test_a_call_that_changes_with_the_batch_is_caught(monitored):
    def loss(self, batch):
        return cross_entropy(self.net(batch[0] if len(batch[0]) == 16 else -batch[0]), batch[1])

    assert_no_gap(monitored(Classifier(loss=loss)), "other inputs than those inferred")


def test_a_temperature_that_the_step_anneals_is_followed(monitored):
    module = Classifier(
        loss=lambda self, batch: cross_entropy(self.net(batch[0]) * (1.0 + 2 * self.current_epoch), batch[1])
    )
    assert_has(monitored(module).history[-1], all_values(Function(lambda x, net: 3 * net(x), module.net)))


@pytest.mark.may_warn("random")
def test_a_random_model_is_refused(monitored):
    monitor = monitored(Classifier(nn.Sequential(mlp(), Function(lambda x: x + torch.randn_like(x)))))
    assert_no_gap(monitor, "random or stateful")
    assert not any("lipschitz" in key for key in monitor.history[-1])


@pytest.mark.parametrize(
    "predict", [lambda scores: scores, lambda scores: scores.softmax(1), lambda scores: scores.argmax(1)]
)
@pytest.mark.parametrize("call", ["update", "forward"])
def test_a_metric_reveals_the_call_and_is_not_polluted(monitored, predict, call):
    def score(self, batch):
        getattr(self.accuracy, call)(predict(self.net(batch[0])), batch[1])
        return 0.0

    class Scored(Classifier):
        def on_validation_epoch_start(self):
            self.accuracy.reset()

    module = Scored(loss=unknown_loss, val_loss=score)
    module.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
    assert_has(monitored(module).history[-1], all_values(module.net))
    assert (module.accuracy.tp + module.accuracy.fn).sum() == len(VAL)


class TwoNetworks(Classifier):
    def __init__(self):
        super().__init__()
        self.teacher = mlp()

    def forward(self, x):
        return self.teacher(x)


@pytest.mark.may_warn("do not come from `teacher`")
def test_forward_uses_another_network_than_validation(monitored):
    module = TwoNetworks()
    assert_has(monitored(module).history[-1], all_values(module.net))
    assert_has(monitored(module, batch_fn=tuple).history[-1], all_values(module.net))
    assert_has(monitored(module, batch_fn=tuple, submodule="teacher").history[-1], all_values(module.teacher))
    monitor = monitored(module, submodule="teacher")
    assert_has(monitor.history[-1], weight_values(module.teacher))
    assert_no_gap(monitor, "do not come from `teacher`")


@pytest.mark.parametrize("run", [lambda self, x: self(x), lambda self, x: self.forward(x)])
def test_forward_is_measured_whole(monitored, run):
    class WithForward(Classifier):
        def forward(self, x):
            return self.net(x * 3)

    module = WithForward(loss=lambda self, batch: cross_entropy(run(self, batch[0]), batch[1]))
    assert_has(monitored(module).history[-1], all_values(Function(lambda x, net: net(x * 3), module.net)))
    assert "forward" not in vars(module)


def test_a_step_that_chains_several_modules(monitored):
    def loss(self, batch):
        hidden = functional.dropout(self.net[0](batch[0]).relu_(), 0.2, self.training)
        return cross_entropy(self.net[2](hidden), batch[1])

    module = Classifier(mlp(noisy=False), loss)
    assert_has(monitored(module).history[-1], all_values(module.net))


def test_an_inner_part_is_bounded_while_the_gap_stays_the_whole_models(monitored):
    net = nn.Sequential(nn.Linear(6, 6), Function(torch.exp), nn.Tanh(), mlp())
    record = monitored(Classifier(net), submodule="net.3").history[-1]
    assert_has(record, {**weight_values(net[3]), **gaps_of(net)})
    assert record["lipschitz/log10_measured"] < record["lipschitz/log10_upper"]


@pytest.mark.may_warn("no known classification loss")
def test_embeddings_as_output(monitored):
    module = Classifier(mlp(5), lambda self, batch: torch.cdist(*[self.net(batch[0])] * 2).sub(1).square().mean())
    monitor = monitored(module)
    assert_no_gap(monitor, "no known classification loss")
    assert_has(monitor.history[-1], weight_values(module.net))


@pytest.mark.parametrize(
    "loss",
    [
        lambda self, batch: cross_entropy(self.net(batch[0])[batch[1] >= 0], batch[1][batch[1] >= 0]),
        lambda self, batch: cross_entropy(self.net(batch[0]), batch[1], ignore_index=-1),
    ],
)
def test_only_some_rows_are_scored(monitored, loss):
    def hide(dataset):
        x, y = dataset.tensors
        return TensorDataset(x, y.masked_fill(torch.arange(len(y)) % 3 == 0, -1))

    scored = [TensorDataset(*dataset[torch.arange(len(dataset)) % 3 != 0]) for dataset in (TRAIN, VAL)]
    module = Classifier(loss=loss)
    assert_has(monitored(module, loaders(hide(TRAIN), hide(VAL))).history[-1], all_values(module.net, *scored))


def test_patches_in_training_and_whole_volumes_in_validation(monitored):
    def volumes(side):
        return TensorDataset(torch.randn(4, 1, side, side, side), torch.randint(2, (4, side, side, side)))

    net = nn.Sequential(nn.Conv3d(1, 4, 3, padding=1), nn.ReLU(), nn.Conv3d(4, 2, 1))
    monitor = monitored(Classifier(net), loaders(volumes(3), volumes(6)))
    assert "class_gap/worst" in monitor.history[-1]
    assert "(1, 6, 6, 6)" in said(monitor)
    record = monitor.history[-1]
    assert record["path_norm/log10_l1"] == pytest.approx(log10_path_norm(net, torch.zeros(1, 1, 6, 6, 6)))
    assert record["lipschitz/log10_measured"] < record["lipschitz/log10_upper"]


def test_a_token_model_starts_after_the_embedding(monitored):
    net = nn.Sequential(nn.Embedding(9, 3), nn.Flatten(), mlp())
    monitor = monitored(Classifier(net), repacked(lambda x, y: (x[:2].abs().long(), y)))
    assert monitor.history[-1]["lipschitz/log10_upper"] == pytest.approx(
        log10_lipschitz_bound(net[2], torch.zeros(1, 6))
    )
    assert monitor.history[-1]["lipschitz/log10_measured"] < monitor.history[-1]["lipschitz/log10_upper"]
    assert "after the embedding `net.0`" in said(monitor)


def test_validation_is_not_run_twice_and_the_users_steps_are_never_called():
    class Counting(Classifier):
        def validation_step(self, batch, batch_idx):
            steps.append(batch_idx)
            super().validation_step(batch, batch_idx)

    steps, rows, module = [], [], Counting()
    module.net.register_forward_pre_hook(
        lambda _, args: rows.extend(copy.copy(args[0]).cpu()) if module.current_epoch == 1 else None
    )
    fit(module, BoundsMonitor(), num_sanity_val_steps=0)
    assert steps == [0, 1, 2, 3] * 2
    assert sum(torch.equal(row, VAL[-1][0]) for row in rows) == 1


@pytest.mark.parametrize(
    ("relabel", "reason"),
    [
        (lambda y: functional.one_hot(y, 3) * 0.7 + 0.1, "soft labels"),
        (lambda y: y + 1, "label 3"),
    ],
)
def test_labels_that_are_no_classes(relabel, reason):
    monitor = BoundsMonitor(batch_fn=lambda batch: (batch[0], relabel(batch[1])))
    with pytest.warns(MonitorWarning, match=reason):
        fit(Classifier(), monitor)
    assert_no_gap(monitor, reason)
