"""Each way to a false certificate is refused by name, or gives a true one."""

import copy
import math
from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from torch import nn
from torch.nn import functional
from torch.nn.utils import prune
from torch.utils import data

from lightning_bounds import CannotMeasureError, Certificate, ConfigurationError, snapshot_prior, split_for_prior
from lightning_bounds.pac_bayes import freshness
from lightning_bounds.pac_bayes.prior import Prior
from tests.helpers.certificates import assert_is_certified, small_monitor
from tests.helpers.harness import TRAIN, VAL, Classifier, Stream, blobs, fit, loaders, mlp, said

pytestmark = pytest.mark.filterwarnings("ignore:Checkpoint directory", "ignore:Be aware that when using")


def certified(module=None, train=TRAIN, *callbacks, options=None, **arguments):
    module, monitor = module or Classifier(), small_monitor(**arguments)
    train = train if isinstance(train, data.DataLoader | list) else loaders(train)[0]
    fit(module, *callbacks, monitor, data=(train, loaders()[1]), **{"max_epochs": 1, **(options or {})})
    return module, monitor


def assert_refused(reason, *args, **arguments):
    with pytest.raises(CannotMeasureError, match=reason):
        certified(*args, **arguments)


def trained(examples=TRAIN, net=None, **options):
    fit(module := Classifier(net), data=loaders(examples), **{"max_epochs": 1, **options})
    return module


class Noisy(data.Dataset):
    def __len__(self):
        return len(TRAIN)

    def __getitem__(self, index):
        return TRAIN[index][0] + 0.1 * torch.randn(6), TRAIN[index][1]


# The examples


def test_the_sample_is_uniform_and_not_stratified_or_the_start_of_the_data():
    inputs, labels = blobs(600, 3)[:]
    labels = (torch.arange(600) >= 540).long()
    _, monitor = certified(
        None, data.TensorDataset(inputs, labels), max_examples=200, options={"limit_train_batches": 2}
    )
    assert monitor.certificate.examples == 200
    assert 10 <= monitor._bound._prior_counts.examples[1] <= 30


@pytest.mark.parametrize(
    "options",
    [
        {"sampler": data.WeightedRandomSampler(1 + 20.0 * (TRAIN[:][1] == 0), 200)},
        {"sampler": data.RandomSampler(TRAIN, replacement=True, num_samples=200)},
        {"sampler": data.DistributedSampler(TRAIN, num_replicas=4, rank=0)},
        {"drop_last": True},
    ],
    ids=["weighted", "with replacement", "padded", "drop_last"],
)
def test_each_example_counts_once_whatever_the_sampler_draws(options):
    assert_is_certified(*certified(None, data.DataLoader(TRAIN, 16, **options)))


def test_a_sampler_may_define_the_split_but_not_pick_examples():
    loader = data.DataLoader(TRAIN, 16, sampler=data.SubsetRandomSampler([*range(40), *range(40)]))
    assert_is_certified(*certified(None, loader), data.TensorDataset(*TRAIN[:40]))
    picky = data.WeightedRandomSampler((TRAIN[:][1] != 0).float(), 32)
    assert_refused("WeightedRandomSampler leaves examples out", None, data.DataLoader(TRAIN, 16, sampler=picky))


def test_copies_do_not_tighten_the_bound_even_under_other_ids():
    inputs, labels = (torch.cat([tensor] * 3) for tensor in TRAIN[:])
    module, monitor = certified(None, data.TensorDataset(inputs, labels, torch.arange(270)))
    errors = int((monitor.certified_network(module).net(TRAIN[:][0]).argmax(1) != TRAIN[:][1]).sum())
    assert monitor.certificate.examples == 90 + 2 * errors
    assert monitor.certificate.error_measured == 3 * errors / (90 + 2 * errors)
    assert "count only as errors (180)" in said(monitor)


def test_augmentation_is_refused_and_a_clean_twin_serves():
    def noisy_collate(items):
        inputs, labels = data.default_collate(items)
        return inputs + torch.randn_like(inputs), labels

    class InHook(Classifier):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch[0] + torch.randn_like(batch[0]), batch[1]

    assert_refused("augmented", None, Noisy())
    assert_refused("augmented", None, data.DataLoader(TRAIN, 16, collate_fn=noisy_collate))
    assert_refused("augmented", InHook())
    assert_is_certified(*certified(None, Noisy(), certify_on=TRAIN))


def test_streams_and_several_loaders_are_refused():
    assert_refused("stream.*certify_on", None, data.DataLoader(Stream(TRAIN), 16))
    module = Classifier(
        loss=lambda self, batch: functional.cross_entropy(self.net(batch[0][0]), batch[0][1]),
        val_loss=lambda self, batch: functional.cross_entropy(self.net(batch[0]), batch[1]),
    )
    assert_refused("several loaders", module, list(loaders()))


def test_several_predictions_per_example_are_refused():
    def loss(self, batch):
        return functional.cross_entropy(self.net(batch[0].flatten(0, 1)), batch[1].flatten())

    pairs = [data.TensorDataset(part[:][0].view(-1, 2, 6), part[:][1].view(-1, 2)) for part in (TRAIN, VAL)]
    monitor = small_monitor(batch_fn=lambda batch: (batch[0].flatten(0, 1), batch[1].flatten()))
    with pytest.raises(CannotMeasureError, match="not independent"):
        fit(Classifier(loss=loss), monitor, data=loaders(*pairs))


@pytest.mark.may_warn("not those that the run began with")
def test_examples_chosen_along_the_way_end_the_certificates_and_not_the_run():
    class Curriculum(Classifier):
        def train_dataloader(self):
            return data.DataLoader(data.Subset(TRAIN, range(90 - 30 * self.current_epoch)), 16)

    monitor = small_monitor()
    trainer = fit(Curriculum(), monitor, data=(None, loaders()[1]), reload_dataloaders_every_n_epochs=1)
    assert (trainer.current_epoch, len(monitor.history)) == (2, 1)
    assert "not those that the run began with" in said(monitor)


@pytest.mark.parametrize("epoch", [0, 1])
@pytest.mark.may_warn("have changed since the run began")
def test_labels_that_change_in_place_end_the_certificates(epoch):
    examples = blobs(200, 1)

    def relabel(trainer, module):
        if trainer.current_epoch == epoch:
            examples.tensors[1].copy_(module.net(examples.tensors[0]).argmax(1))

    _, monitor = certified(None, examples, LambdaCallback(on_train_epoch_start=relabel), options={"max_epochs": 2})
    assert len(monitor.history) == epoch
    assert "have changed since the run began" in said(monitor)


def test_scores_that_depend_on_the_label_are_refused():
    def loss(self, batch):
        return functional.cross_entropy(self.net(batch[0]) + 9 * functional.one_hot(batch[1], 3), batch[1])

    assert_refused("depend on its label", Classifier(loss=loss))


def test_masked_examples_do_not_count():
    def loss(self, batch):
        return (functional.cross_entropy(self.net(batch[0]), batch[1], reduction="none") * batch[2]).mean()

    train, val = (data.TensorDataset(*part[:], (torch.arange(len(part)) % 3 > 0).float()) for part in (TRAIN, VAL))
    fit(module := Classifier(loss=loss), monitor := small_monitor(), data=loaders(train, val), max_epochs=1)
    assert_is_certified(module, monitor, data.TensorDataset(*TRAIN[train[:][2] > 0]))
    assert "ignores 30 examples" in said(monitor)


def test_a_few_scored_tokens_of_one_example_and_several_labels_are_refused():
    def loss(self, batch):
        labels = functional.pad(batch[1][:, None], (0, 1), value=-100)
        return functional.cross_entropy(self.net(batch[0]).view(-1, 3), labels.flatten())

    def several(self, batch):
        return functional.binary_cross_entropy_with_logits(self.net(batch[0]), (batch[0][:, :3] > 0).float())

    assert_refused("not independent", Classifier(mlp(6), loss))
    assert_refused("one class per example", Classifier(loss=several))


def test_a_data_set_that_gives_whole_batches_is_still_read_by_example():
    class Sliced(data.TensorDataset):
        def __getitems__(self, rows):
            return [tensor[rows] for tensor in self.tensors]

    loader = data.DataLoader(Sliced(*TRAIN[:]), 16, collate_fn=list)
    assert_is_certified(*certified(None, loader))
    assert_refused("saw 90 of the 90", prior=snapshot_prior(Classifier(), trained_on=loader))


# The prior


def test_loaded_weights_are_refused_even_under_a_new_head():
    source, module = trained(net=mlp(noisy=False)), Classifier(mlp(noisy=False))
    module.load_state_dict(source.state_dict())
    module.net[-1] = nn.Linear(8, 3)
    assert_refused(r"`net.0` was loaded or trained.*prior=", module)
    assert_refused("was loaded or trained", source)  # A second `fit`, with a new monitor.


def test_trained_weights_are_recognised_in_a_copy():
    assert_refused("statistics of 6 batches", Classifier(copy.deepcopy(trained().net)))
    skilled = trained(blobs(600, 1), mlp(noisy=False), max_epochs=2).net
    assert_refused("already gets", Classifier(copy.deepcopy(skilled)), data.DataLoader(blobs(600, 1), 128))
    backbone = nn.Sequential(nn.Linear(6, 64), nn.Linear(64, 64), nn.Linear(64, 3))
    backbone[1].weight.data += 0.05 * torch.randn(64, 1) * torch.randn(64)
    assert_refused("`net.1` are not independent", Classifier(backbone))


def test_skill_in_frozen_weights_is_recognised():
    skilled = copy.deepcopy(trained(blobs(600, 1), mlp(noisy=False), max_epochs=2).net).requires_grad_(False)
    classify = lambda weights: (torch.func.functional_call(skilled, weights, TRAIN[:][0]), TRAIN[:][1])  # noqa: E731
    assert "already gets" in freshness.sign_of_skill(Prior.of(skilled), classify)


def test_a_late_start_is_refused_unless_the_prior_is_named(tmp_path):
    trained(net=mlp(noisy=False)).trainer.save_checkpoint(path := tmp_path / "late.ckpt")
    options = {"ckpt_path": path, "max_epochs": 2}
    assert_refused("already at step 6", Classifier(mlp(noisy=False)), options=options)
    fresh = blobs(70, 5)
    assert_is_certified(
        *certified(Classifier(mlp(noisy=False)), options=options, prior="start", certify_on=fresh), fresh
    )


def test_a_second_fit_keeps_the_prior_and_the_count_and_a_new_model_gets_its_own_prior():
    module = Classifier()
    start = copy.deepcopy(module)
    _, monitor = certified(module)
    fit(module, monitor, max_epochs=1)
    assert_is_certified(module, monitor, prior=start)
    other = Classifier(mlp(noisy=False))
    start = copy.deepcopy(other)
    fit(other, monitor, max_epochs=1)
    assert_is_certified(other, monitor, prior=start)
    deltas = [record["pac_bayes_draw/delta"] for record in monitor.history]
    assert deltas == pytest.approx([0.045 / 2, 0.045 / 6, 0.045 / 12])


def test_examples_that_the_prior_saw_are_refused():
    first, second = split_for_prior(TRAIN)
    module = trained(first)
    prior = snapshot_prior(module)
    assert_refused("saw 45 of the 90", module, prior=prior)
    assert_refused("saw 50 of the 50", module, prior=prior, certify_on=VAL)
    assert_refused("saw 45 of the 45", module, prior=prior, certify_on=data.TensorDataset(*TRAIN[first.indices]))
    assert_refused("saw 1 of the 46", module, data.Subset(TRAIN, [*second.indices, first.indices[0]]), prior=prior)
    assert_refused("The prior saw", module, split_for_prior(TRAIN, seed=1)[1], prior=prior)
    start = copy.deepcopy(module)
    assert_is_certified(*certified(module, prior=prior, certify_on=second), second, prior=start)


def test_an_augmented_prior_is_checked_by_position():
    module = trained(split_for_prior(Noisy())[0])
    prior, unhelpful = snapshot_prior(module), snapshot_prior(module, trained_on=[])
    with_twin = snapshot_prior(module, trained_on=split_for_prior(TRAIN)[0])
    assert_refused("saw 45 of the 90", module, prior=prior)
    assert_refused("cannot be ruled out", module, blobs(70, 5), prior=prior)
    assert_refused("cannot be ruled out", module, blobs(70, 5), prior=unhelpful)
    assert certified(copy.deepcopy(module), blobs(70, 5), prior=with_twin)[1].certificate.examples == 70
    assert certified(module, split_for_prior(TRAIN)[1], prior=prior)[1].certificate.examples == 45


def test_a_prior_must_say_what_it_saw():
    with pytest.raises(ConfigurationError, match="trained_on"):
        snapshot_prior(Classifier())
    with pytest.raises(ConfigurationError, match="snapshot_prior"):
        small_monitor(prior=Classifier().state_dict())
    with pytest.raises(ConfigurationError, match="reloads its data"):
        snapshot_prior(trained(reload_dataloaders_every_n_epochs=1))
    module = Classifier()
    assert_refused("saw 90 of the 90", module, prior=snapshot_prior(module, trained_on=TRAIN))


# What is not drawn


def test_statistics_masks_and_frozen_weights_are_the_priors():
    module = Classifier()
    prune.random_unstructured(module.net[0], "weight", 0.2)
    module.net[-1].bias.requires_grad_(False)
    before = copy.deepcopy(module.state_dict())

    def change(trainer, module):
        prune.l1_unstructured(module.net[0], "weight", 0.5)
        module.net[-1].bias.data += 1

    _, monitor = certified(
        module, TRAIN, LambdaCallback(on_train_epoch_start=change), options={"num_sanity_val_steps": 0}
    )
    weights = monitor.certified_network(module).state_dict()
    for name in ("net.1.running_mean", "net.1.running_var", "net.0.weight_mask", "net.4.bias"):
        assert torch.equal(weights[name], before[name])
        assert not torch.equal(module.state_dict()[name], before[name])
    assert_is_certified(module, monitor)
    assert "keeps the prior's values" in said(monitor)


@pytest.mark.may_warn("differ in the names or shapes")
def test_pruning_after_the_prior_ends_the_certificates():
    pruning = LambdaCallback(on_train_epoch_end=lambda _, module: prune.l1_unstructured(module.net[0], "weight", 0.5))
    _, monitor = certified(None, TRAIN, pruning, options={"max_epochs": 2})
    assert len(monitor.history) == 1
    assert "net.0.weight_mask" in said(monitor)


class Shift(nn.Module):
    """Learns from its training batches, outside any parameter or buffer."""

    def __init__(self, as_number):
        super().__init__()
        self.offset, self.as_number = 0.0 if as_number else torch.zeros(6), as_number

    def forward(self, x):
        if self.training:
            self.offset = float(x.mean()) if self.as_number else x.mean(0)
        return x - self.offset


@pytest.mark.parametrize("as_number", [False, True])
@pytest.mark.may_warn("something else has changed")
def test_what_is_learnt_in_a_plain_attribute_is_refused(as_number):
    def module():
        net = nn.Sequential(Shift(as_number), mlp(noisy=False))
        nn.init.zeros_(net[1][-1].weight)
        return Classifier(net)

    _, monitor = certified(module())
    assert monitor.history == []
    assert "something else has changed (net.0.offset)" in said(monitor)
    assert_refused("net.0.offset", module(), options={"num_sanity_val_steps": 0})


def test_an_attribute_that_is_fitted_later_is_not_in_the_certified_network(tmp_path):
    module, monitor = certified(Classifier(nn.Sequential(Shift(False).eval(), mlp(noisy=False))))
    module.net[0].offset = torch.full((6,), 5.0)
    assert_is_certified(module, monitor)
    monitor.certificate.save(tmp_path / "saved.pt")
    assert not Certificate.load(tmp_path / "saved.pt").network(module).net[0].offset.any()
    assert module.net[0].offset.all()


@pytest.mark.may_warn("something else has changed")
def test_preprocessing_fitted_during_the_run_is_refused_and_a_temperature_is_not():
    fitted = {"shift": 0.0, "temperature": 1.0}

    def loss(self, batch):
        return functional.cross_entropy(self.net(batch[0] - fitted["shift"]) / fitted["temperature"], batch[1])

    def change(trainer, module):
        fitted["shift" if trainer.current_epoch else "temperature"] += 0.5

    _, monitor = certified(
        Classifier(loss=loss), TRAIN, LambdaCallback(on_train_epoch_start=change), options={"max_epochs": 2}
    )
    assert len(monitor.history) == 1
    assert "something else has changed" in said(monitor)


def test_scores_that_depend_on_the_batch_are_refused():
    net = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8, track_running_stats=False), nn.Linear(8, 3))
    assert_refused("rest of its batch", Classifier(net))


@pytest.mark.may_warn("NaN or infinity")
def test_weights_that_are_not_finite_get_no_certificate():
    spoil = LambdaCallback(on_train_epoch_end=lambda _, module: module.net[0].bias.data.fill_(math.nan))
    _, monitor = certified(None, TRAIN, spoil, options={"max_epochs": 2})
    assert len(monitor.history) == 1


# The confidence level


def test_resumes_from_an_old_checkpoint_never_spend_a_share_twice(tmp_path):
    module = Classifier()
    start = copy.deepcopy(module)
    saving = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    _, first = certified(module, TRAIN, saving, options={"max_epochs": 3})
    deltas, ratios = ([record[f"pac_bayes_draw/{key}"] for record in first.history] for key in ("delta", "log_ratio"))
    assert deltas == pytest.approx([0.045 / 2, 0.045 / 6, 0.045 / 12])
    for monitor in (small_monitor(), small_monitor(), first):
        fit(module := Classifier(), monitor, ckpt_path=tmp_path / "epoch=0.ckpt", max_epochs=3)
        assert [record["pac_bayes_draw/delta"] for record in monitor.history[1:]] == pytest.approx([2.5e-7, 5e-7 / 6])
        assert_is_certified(module, monitor, prior=start)
        ratios += [record["pac_bayes_draw/log_ratio"] for record in monitor.history[1:]]
    assert len(set(ratios)) == 9


def test_a_resume_keeps_no_bound_that_its_arguments_contradict(tmp_path):
    prior = partial(snapshot_prior, Classifier())
    module, first = certified(prior=prior(trained_on=[]), delta=0.9)
    module.trainer.save_checkpoint(tmp_path / "last.ckpt")
    options = {"ckpt_path": tmp_path / "last.ckpt", "max_epochs": 2}
    _, stricter = certified(options=options, prior=prior(trained_on=[]), delta=0.01)
    assert stricter.certificate.delta == pytest.approx(0.01 * 5e-6)
    assert stricter.history[-1]["pac_bayes/prior_error_upper"] > first.history[-1]["pac_bayes/prior_error_upper"]
    assert_refused("saw 90 of the 90", options=options, prior=prior(trained_on=TRAIN))


def test_a_checkpoint_from_before_the_first_measurement_starts_a_new_leg_too(tmp_path):
    certified(None, TRAIN, ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=2))
    with pytest.warns(UserWarning, match="resuming from a checkpoint"):
        _, monitor = certified(options={"ckpt_path": tmp_path / "step=2.ckpt"})
    assert [record["pac_bayes_draw/delta"] for record in monitor.history] == pytest.approx([2.5e-7])
