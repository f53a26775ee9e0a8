"""Scores and labels are recognised by what the step does with them, and nothing else is taken for them."""

import pytest
import torch
import torchmetrics
from torch import nn
from torch.nn import functional
from torch.nn.functional import cross_entropy, log_softmax, logsigmoid, nll_loss, one_hot
from torch.utils.data import TensorDataset
from torchmetrics import functional as metrics
from torchmetrics import wrappers
from torchmetrics.classification import MulticlassAccuracy, MulticlassF1Score

from lightning_bounds import log10_lipschitz_bound
from tests.helpers.harness import (
    TRAIN,
    VAL,
    Classifier,
    all_values,
    assert_has,
    assert_no_gap,
    blobs,
    gaps_of,
    loaders,
    mlp,
    said,
)
from tests.helpers.models import Function
from tests.helpers.steps import measured, scored_by
from tests.oracles.gaps import expected_gaps


class Loss(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.register_buffer("scale", torch.tensor(1.0))

    def forward(self, *tensors):
        return self.scale * self.function(*tensors)


def picked(values, y):
    return values.gather(1, y.unsqueeze(1)).squeeze(1)


def smoothed(z, y):
    with torch.no_grad():
        wanted = torch.zeros_like(z).fill_(0.05).scatter_(1, y.unsqueeze(1), 0.9)
    return torch.mean(torch.sum(-wanted * z.log_softmax(-1), dim=-1))


def focal(z, y):
    log_p = picked(log_softmax(z, 1), y)
    return (-((1 - log_p.exp().detach()) ** 2) * log_p).mean()


def hinge(z, y):
    rivals = z.masked_fill(one_hot(y, 3).bool(), -1e9).amax(1)
    return (1 + rivals - picked(z, y)).relu().mean()


def by_hand_softmax(z, y):
    powers = (z - z.max(1, keepdim=True).values).exp()
    return -picked(powers / powers.sum(1, keepdim=True), y).log().mean()


def focal_term(z, y):
    log_p = z.log_softmax(1)
    return nll_loss((1 - log_p.exp()) ** 2 * log_p, y)


LOSSES = {
    "gather": lambda z, y: -0.9 * picked(z.log_softmax(1), y).mean() - 0.1 * z.log_softmax(1).mean(),
    "logsumexp": lambda z, y: (z.logsumexp(1) - picked(z, y)).mean(),
    "one-hot product": lambda z, y: -(one_hot(y, 3) * z.log_softmax(1)).sum(1).mean(),
    "arange": lambda z, y: -z.log_softmax(1)[torch.arange(z.size(0)), y].mean(),
    "range": lambda z, y: -torch.log(z.softmax(1)[range(len(y)), y] + 1e-9).mean(),
    "eye": lambda z, y: (z.softmax(1) - torch.eye(3, device=z.device)[y]).square().mean(),
    "Brier": lambda z, y: functional.mse_loss(z.softmax(1), one_hot(y, 3).float()),
    "scatter": smoothed,
    "focal": focal,
    "hinge": hinge,
    "hardest half": lambda z, y: (-picked(z.log_softmax(1), y)).topk(len(y) // 2).values.mean(),
    "smoothed binary targets": Loss(
        lambda z, y: functional.binary_cross_entropy_with_logits(
            z, torch.full(z.shape, 0.1).scatter_(1, y[:, None], 0.9)
        )
    ),
    "softmax by hand": by_hand_softmax,
    "soft targets": lambda z, y: cross_entropy(z, 0.85 * one_hot(y, 3) + 0.05),
    "divergence": lambda z, y: functional.kl_div(z.log_softmax(1), 0.85 * one_hot(y, 3) + 0.05, reduction="batchmean"),
    "one against all": Loss(lambda z, y: functional.binary_cross_entropy_with_logits(z, one_hot(y, 3).float())),
    "focal term": focal_term,
    "focal term of two softmaxes": lambda z, y: nll_loss((1 - z.softmax(1)) ** 2 * z.log_softmax(1), y),
    "negative probability": lambda z, y: nll_loss(z.softmax(1) ** 0.7, y),
    "guarded logarithm": lambda z, y: nll_loss((z.softmax(1) + 1e-8).log(), y),
    "class weights": lambda z, y: nll_loss(z.log_softmax(1) * z.new_tensor([1.0, 2.0, 3.0]), y),
    "margin": lambda z, y: cross_entropy(z - 0.5 * one_hot(y, 3), y),
    "focal module": Loss(focal_term),
    "smoothing module": Loss(smoothed),
    "nested modules": Loss(Loss(focal)),
    "margin module": Loss(lambda z, y: cross_entropy(torch.where(one_hot(y, 3).bool(), z - 0.5, z), y)),
}


@pytest.mark.parametrize("name", LOSSES)
def test_every_number_is_that_of_the_logits(name):
    module = scored_by(LOSSES[name])
    assert_has(measured(module).history[-1], all_values(module.net))


@pytest.mark.parametrize("name", ["focal", "focal term", "nested modules"])
def test_it_is_found_in_a_training_step_with_dropout(name):
    module = scored_by(LOSSES[name], mlp(), val_loss=lambda z, y: 0.0)
    assert_has(measured(module, num_sanity_val_steps=0).history[-1], all_values(module.net))


@pytest.mark.parametrize("name", ["focal", "focal term", "logsumexp"])
def test_a_temperature_stays_part_of_the_network_also_from_zero_logits(name):
    module = scored_by(lambda z, y: LOSSES[name](z / 4, y))
    nn.init.zeros_(module.net[-1].weight), nn.init.zeros_(module.net[-1].bias)
    assert_has(measured(module).history[-1], all_values(Function(lambda x, net: net(x) / 4, module.net)))


@pytest.mark.parametrize(
    ("ending", "loss"),
    [
        (nn.Softmax(1), lambda p, y: -picked(p, y).log().mean()),
        (nn.Softmax(1), lambda p, y: nll_loss((1 - p) ** 2 * p.log(), y)),
        (nn.LogSoftmax(1), lambda log_p, y: -picked(log_p, y).mean()),
        (nn.LogSoftmax(1), lambda log_p, y: nll_loss((1 - log_p.exp()) ** 2 * log_p, y)),
    ],
)
def test_a_network_that_ends_in_a_softmax(ending, loss):
    module = scored_by(loss, nn.Sequential(mlp(), ending))
    assert_has(measured(module).history[-1], all_values(module.net[0]))


def test_a_mean_of_two_softmaxes_is_the_prediction():
    def mean(self, x):
        return (self.net(x).softmax(1) + self.other(x).softmax(1)) / 2

    module = Classifier(loss=lambda self, batch: -picked(mean(self, batch[0]), batch[1]).log().mean())
    module.other = mlp()
    assert_has(measured(module).history[-1], gaps_of(lambda x: mean(module, x).log()))


def test_labels_that_a_loss_module_shifts():
    train, val = (TensorDataset(x, y + 1) for x, y in (TRAIN[:], VAL[:]))
    module = scored_by(Loss(lambda z, y: focal(z, y - 1)))
    assert_has(measured(module, loaders(train, val)).history[-1], all_values(module.net))


BINARY = {
    "logistic": lambda z, y: -(y * logsigmoid(z[:, 0]) + (1 - y) * logsigmoid(-z[:, 0])).mean(),
    "unguarded": lambda z, y: -(y * z[:, 0].sigmoid().log() + (1 - y) * (1 - z[:, 0].sigmoid()).log()).mean(),
    "stable": lambda z, y: (z[:, 0].clamp(min=0) - z[:, 0] * y + (-z[:, 0].abs()).exp().log1p()).mean(),
    "hinge": lambda z, y: (1 - (2 * y - 1) * z.squeeze(1)).relu().mean(),
    "typed like the logits": lambda z, y: functional.binary_cross_entropy_with_logits(z[:, 0], y.type_as(z)),
    "clamped": lambda z, y: functional.binary_cross_entropy(z.sigmoid().clamp(0.2, 0.8)[:, 0], y.float()),
    "smoothed": Loss(lambda z, y: (z[:, 0].sigmoid() - y).abs().pow(2).mean()),
}


@pytest.mark.parametrize("name", BINARY)
def test_one_logit(name):
    train, val, module = blobs(90, 1, 2), blobs(50, 2, 2), scored_by(BINARY[name], mlp(1))
    assert_has(measured(module, loaders(train, val)).history[-1], all_values(module.net, train, val))


def dice(p, wanted):
    return 1 - ((2 * (p * wanted).sum((0, 2, 3)) + 1) / ((p + wanted).sum((0, 2, 3)) + 1)).mean()


def dice_by_class(z, y):
    p, losses = z.softmax(1), []
    for label in range(1, 3):
        wanted = (y == label).float()
        losses.append(1 - 2 * (p[:, label] * wanted).sum() / (p[:, label].sum() + wanted.sum() + 1e-5))
    return sum(losses) / 2


def dice_with_void(z, y):
    counts = (y != 255).unsqueeze(1)
    return dice(z.log_softmax(1).exp() * counts, one_hot(y * counts[:, 0], 3).permute(0, 3, 1, 2) * counts)


def tversky(z, y):
    p, wanted = z.sigmoid().view(-1), y.view(-1)
    hits = (p * wanted).sum()
    return 1 - (hits + 1) / (hits + 0.3 * (p * (1 - wanted)).sum() + 0.7 * ((1 - p) * wanted).sum() + 1)


SEGMENTATION = {
    "dice": (3, lambda z, y: dice(z.softmax(1), one_hot(y, 3).movedim(-1, 1)), lambda y: y),
    "without background": (3, Loss(dice_by_class), lambda y: y),
    "a channel of labels": (
        3,
        Loss(lambda z, y: dice(z.softmax(1), torch.zeros_like(z).scatter(1, y, 1))),
        lambda y: y[:, None],
    ),
    "one-hot labels": (3, lambda z, y: dice(z.softmax(1), y), lambda y: one_hot(y, 3).movedim(-1, 1).float()),
    "void": (3, Loss(dice_with_void), lambda y: y),
    "tversky": (1, Loss(tversky), lambda y: y[:, None].float()),
}


@pytest.mark.parametrize("name", SEGMENTATION)
def test_overlap_losses(name):
    outputs, loss, pack = SEGMENTATION[name]

    def images(count):
        y = torch.randint(max(outputs, 2), (count, 4, 5))
        x = torch.randn(count, 2, 4, 5) + y[:, None]
        if name == "void":  # Not in the observed batch.
            y[16:, 0] = 255
        return x, y

    splits, module = (images(40), images(21)), scored_by(loss, nn.Conv2d(2, outputs, 3, padding=1))
    monitor = measured(module, loaders(*(TensorDataset(x, pack(y)) for x, y in splits)))
    flat = [part for x, y in splits for part in (module.net(x).movedim(1, -1)[y != 255], y[y != 255])]
    assert_has(monitor.history[-1], expected_gaps(*flat))


@pytest.mark.parametrize("is_flattened_first", [False, True])
def test_a_focal_term_on_flattened_pixels(is_flattened_first):
    def flat(values):
        return values.permute(0, 2, 3, 1).reshape(-1, 3)

    def loss(z, y):
        p = flat(z.softmax(1)) if is_flattened_first else z.softmax(1)
        term = (1 - p) ** 2 * p.log()
        return nll_loss(term if is_flattened_first else flat(term), y.flatten())

    splits = [(torch.randn(count, 2, 4, 5), torch.randint(3, (count, 4, 5))) for count in (40, 21)]
    module = scored_by(loss, nn.Conv2d(2, 3, 1))
    record = measured(module, loaders(*(TensorDataset(*split) for split in splits))).history[-1]
    gaps = expected_gaps(*(part for x, y in splits for part in (flat(module.net(x)), y.flatten())))
    assert_has(record, {**gaps, "lipschitz/log10_upper": log10_lipschitz_bound(module.net, splits[0][0])})


def token_losses(z, y):
    return -z.log_softmax(-1).gather(-1, y.unsqueeze(-1)).squeeze(-1)


@pytest.mark.parametrize(
    ("loss", "counts"),
    [
        (lambda z, y, mask: (token_losses(z, y) * mask).sum() / mask.sum(), lambda y, mask: mask),
        (lambda z, y, mask: token_losses(z, y).masked_fill(y.eq(0), 0).sum(), lambda y, mask: y != 0),
    ],
)
def test_padding_is_left_out_although_the_observed_batch_has_none(loss, counts):
    def sentences(count):
        y, mask = torch.randint(3, (count, 3)), torch.rand(count, 3) < 0.7
        y[:16], mask[:16] = y[:16].clamp(min=1), True
        return TensorDataset(torch.randn(count, 3, 6), y, mask)

    train, val, module = sentences(40), sentences(40), scored_by(loss)
    record = measured(module, loaders(train, val)).history[-1]
    seen, unseen = (
        (module.net(x).argmax(-1) != y)[counts(y, mask)].double().mean() for x, y, mask in (train[:], val[:])
    )
    assert record["class_gap/overall"] == pytest.approx(unseen - seen)


def top_k(z, y):
    correct = z.topk(2, 1, True, True)[1].t().eq(y.view(1, -1).expand(2, -1))
    return sum(correct[:k].reshape(-1).float().sum(0, keepdim=True).mul_(100 / y.size(0)) for k in (1, 2))


@pytest.mark.parametrize(
    "metric",
    [
        top_k,
        lambda z, y: (z.argsort(1, descending=True)[:, :2] == y[:, None]).any(1).float().mean(),
        lambda z, y: z.argmax(1, keepdim=True).eq(y.view_as(z[:, :1])).sum().item(),
        lambda z, y: (z.argmax(1) != y).float().mean(),
        lambda z, y: (one_hot(z.argmax(1), 3) * one_hot(y, 3)).float().mean(),
        lambda z, y: metrics.accuracy(z, y, task="multiclass", num_classes=3),
        lambda z, y: metrics.f1_score(z.softmax(1), y, task="multiclass", num_classes=3, average="macro"),
        wrappers.BootStrapper(MulticlassF1Score(3), 4),
        wrappers.BootStrapper(MulticlassF1Score(3), 4, sampling_strategy="multinomial"),
        wrappers.ClasswiseWrapper(MulticlassAccuracy(3, average=None)),
        wrappers.MinMaxMetric(MulticlassAccuracy(3)),
        wrappers.Running(MulticlassAccuracy(3), 2),
        torchmetrics.MetricCollection({"one": MulticlassAccuracy(3), "two": MulticlassAccuracy(3, top_k=2)}),
    ],
)
def test_a_metric_alone_reveals_the_labels(metric):
    def validate(self, batch):
        metric(self.net(batch[0]), batch[1])
        return 0.0

    module = Classifier(loss=lambda self, batch: self.net(batch[0]).square().mean(), val_loss=validate)
    module.metric = metric
    assert_has(measured(module).history[-1], all_values(module.net))


def policy_gradient(z, action, value):
    return -(picked(z.log_softmax(1), action) * value).mean()


def contrastive(z, is_same, _):
    distance = z.norm(dim=1)
    return (is_same * distance**2 + (1 - is_same) * (1 - distance).relu() ** 2).mean()


def cox(z, event, time):
    risk = z[:, 0] - ((time[None] >= time[:, None]) * z[:, 0].exp()).sum(1).log()
    return -(risk * event).mean()


def parity(z, group, value):
    decided = (z[:, 0] > 0).float()
    gap = (decided * group).sum() / group.sum() - (decided * (1 - group)).sum() / (1 - group).sum()
    return (z[:, 0] - value).abs().mean() + 0 * gap.detach()


# The number of outputs, the number of values of the integer in the batch, and the loss.
NO_CLASSES = {
    "regression on 0 and 1": (1, 2, lambda z, y, _: (z[:, 0] - y).square().mean()),
    "regression on counts": (1, 3, lambda z, y, _: (z[:, 0].exp() - y * z[:, 0]).mean()),
    "quantiles": (3, 3, lambda z, y, _: (y[:, None] - z).mul(0.3).maximum((z - y[:, None]) * 0.7).mean()),
    "expected value": (3, 3, lambda z, y, _: (z.softmax(1) @ z.new_tensor([0.0, 1.0, 2.0]) - y).square().mean()),
    "a mask": (1, 2, lambda z, mask, value: ((z[:, 0] - value).square() * mask).mean()),
    "a masked penalty": (1, 2, lambda z, mask, _: -(z[:, 0].sigmoid() * mask).mean()),
    "a head per group": (3, 3, lambda z, group, value: (picked(z, group) - value).square().mean()),
    "Q-learning": (3, 3, lambda z, action, value: (picked(z, action) - 1 - value.abs()).abs().mean()),
    "policy gradient": (3, 3, policy_gradient),
    "a class to avoid": (3, 3, lambda z, y, _: picked(z.softmax(1), y).mean()),
    "contrastive pairs": (3, 2, contrastive),
    "survival": (1, 2, cox),
    "parity between groups": (1, 2, parity),
    "a regression module": (1, 2, Loss(lambda z, y, _: (z[:, 0] - y).abs().mean())),
}


@pytest.mark.parametrize("name", NO_CLASSES)
def test_other_integers_are_neither_taken_nor_suggested_for_labels(name):
    outputs, values, loss = NO_CLASSES[name]
    data = loaders(*(TensorDataset(*blobs(64, seed, values)[:], torch.randn(64)) for seed in (1, 2)))
    monitor = measured(module := scored_by(loss, mlp(outputs)), data)
    compares_examples = name in ("survival", "parity between groups")
    assert_no_gap(monitor, "treats nothing in the batch as its class" if compares_examples else "read as a regression")
    assert "batch_fn" not in said(monitor)
    assert_has(monitor.history[-1], {"lipschitz/log10_upper": log10_lipschitz_bound(module.net, VAL[:][0])})


@pytest.mark.parametrize(
    "loss",
    [
        lambda z, x: -(x * logsigmoid(z) + (1 - x) * logsigmoid(-z)).mean(),
        functional.binary_cross_entropy_with_logits,
    ],
)
@pytest.mark.parametrize("target", [0, 1])
def test_an_autoencoder_of_bits_has_no_classes(loss, target):
    data = loaders(*(TensorDataset(*[(split[:][0] > 0).float()] * 2) for split in (TRAIN, VAL)))
    monitor = measured(Classifier(mlp(6), lambda self, batch: loss(self.net(batch[0]), batch[target])), data)
    assert_no_gap(monitor, "read as a regression")
    assert "batch_fn" not in said(monitor)


@pytest.mark.parametrize(
    ("loss", "said_instead"),
    [
        (lambda self, batch: (self.net(batch[0]) - batch[0]).square().mean(), "read as a regression"),
        (lambda self, batch: cross_entropy((z := self.net(batch[0])) @ z.T, torch.arange(len(z))), "Skipped the class"),
    ],
)
def test_self_supervision_is_not_told_to_use_the_labels_that_it_leaves_aside(loss, said_instead):
    monitor = measured(Classifier(mlp(6), loss))
    assert_no_gap(monitor, said_instead)
    assert "batch_fn" not in said(monitor)
