import itertools
import math

import numpy as np
import pytest
import torch
from scipy.stats import binom, entropy

from lightning_bounds import class_cmi_bounds, class_kl_bound, class_weight_cmi_bound, group_cmi_bounds
from lightning_bounds.classwise import cmi
from lightning_bounds.classwise.cmi_results import CmiSummary
from tests.oracles import cmi as oracle
from tests.oracles.cmi import made_up

ONE_BIT = math.sqrt(2 * math.log(2))


def three(bounds):
    return torch.stack([bounds.delta_cmi_bound, bounds.e_cmi_bound, bounds.f_cmi_bound])


def table(bounds):
    return torch.cat([bounds.gap[None], three(bounds), bounds.train[None]]).numpy()


def assert_close(actual, expected):
    # The root magnifies scikit-learn's rounding where the information is 0.
    np.testing.assert_allclose(actual, expected, atol=1e-7, rtol=0)


@pytest.mark.parametrize("kind", ["class", "group", "recall", "specificity"])
def test_against_the_loop_in_several_blocks(kind, monkeypatch):
    monkeypatch.setattr(cmi, "_BLOCK_ENTRIES", 45)
    predictions, labels, masks = runs = made_up()
    masks[:, 0] = 1
    groups = torch.randint(-1, 2, labels.shape)
    bounds, expected = {
        "class": (class_cmi_bounds(*runs), lambda m: oracle.by_group(predictions, labels, m, labels, 3)),
        "group": (
            group_cmi_bounds(*runs, groups, num_groups=3),
            lambda m: oracle.by_group(predictions, labels, m, groups, 3),
        ),
        "recall": (
            class_cmi_bounds(*runs, metric="recall"),
            lambda m: oracle.by_rate(predictions, lambda c: labels == c, lambda c: predictions == labels, m, 3),
        ),
        "specificity": (
            class_cmi_bounds(*runs, metric="specificity"),
            lambda m: oracle.by_rate(predictions, lambda c: labels != c, lambda c: predictions != c, m, 3),
        ),
    }[kind]
    assert_close(table(bounds), expected(masks))
    shuffled = torch.from_numpy(np.random.default_rng(0).permuted(masks.numpy(), axis=0))
    assert torch.equal(shuffled.sum(0), masks.sum(0))
    assert_close(three(bounds.permuted), expected(shuffled)[1:4])


@pytest.mark.parametrize("metric", ["error", "specificity"])
def test_order_and_range_and_the_inequality_under_complementary_masks(metric):
    for _ in range(30):
        predictions, labels, masks = made_up(runs=2 * int(torch.randint(1, 9, ())), pairs=40, errors=torch.rand(2))
        masks[1::2] = 1 - masks[::2]
        bounds = class_cmi_bounds(predictions, labels, masks, metric=metric)
        chain = torch.cat([bounds.gap.abs()[None], three(bounds), torch.full_like(bounds.gap, 2 * ONE_BIT)[None]])
        assert (chain.diff(dim=0) >= -1e-12).all()


def test_a_learner_that_memorises_one_class():
    labels, masks = torch.tensor([[0, 0]] * 50 + [[1, 1]] * 50), torch.randint(2, (200, 100))
    masks[1::2] = 1 - masks[::2]
    is_unseen = masks[..., None] != torch.arange(2)
    bounds = class_cmi_bounds(torch.where(is_unseen, 1, labels), labels, masks)
    assert bounds.gap.tolist() == [1, 0]
    assert_close(three(bounds), [[ONE_BIT, 0]] * 3)
    assert (three(bounds.permuted) < 0.1).all()


def test_a_learner_that_ignores_its_data():
    predictions, labels, masks = made_up(runs=50, pairs=3000, errors=(0.7, 0.7))
    assert (three(class_cmi_bounds(predictions[:1].expand_as(predictions), labels, masks)) == 0).all()
    guessing = class_cmi_bounds(predictions, labels, masks)
    assert guessing.gap.abs().max() < 0.02
    assert (three(guessing) > 0.1).all()
    torch.testing.assert_close(three(guessing), three(guessing.permuted), rtol=0.06, atol=0)


def test_sub_tasks():
    predictions, labels, masks = made_up()
    bounds = class_cmi_bounds(predictions, labels, masks, num_classes=4)
    wrong, is_trained = (predictions != labels).double(), masks[..., None] == torch.arange(2)
    whole = bounds.subtask(bounds.size)
    assert_close([whole.gap, whole.train_shift], [wrong[~is_trained].mean() - wrong[is_trained].mean(), 0])
    part = bounds.subtask([3, 0, 1, 0])
    expected = oracle.by_group(predictions, labels, masks, labels, 3) @ [0.75, 0, 0.25]
    assert_close(table(part), expected)
    assert_close(part.train_shift, expected[4] - wrong[is_trained].mean())
    assert_close(three(part.permuted), three(bounds.permuted)[:, :3].numpy() @ [0.75, 0, 0.25])
    for weights in ([1, 1], [0] * 4, [1, -1, 1, 0], [math.nan, 1, 1, 0]):
        with pytest.raises(ValueError, match="subtask_weights"):
            bounds.subtask(weights)
    with pytest.raises(ValueError, match=r"classes \[3\] have no examples"):
        bounds.subtask([1, 1, 1, 1])


def test_the_overall_bounds_follow_from_the_classes_and_lie_above_those_of_one_group():
    predictions, labels, masks = runs = made_up(runs=10, pairs=30)
    masks[1::2] = 1 - masks[::2]
    overall, shares = class_cmi_bounds(*runs, num_classes=4).overall(), labels.flatten().bincount().numpy() / 60
    assert_close(table(overall), oracle.by_group(*runs, labels, 3) @ shares)
    as_one = oracle.one_group(predictions, predictions != labels, torch.ones_like(labels).bool(), masks)
    assert_close([overall.gap, overall.size], [as_one[0], 30])
    assert overall.gap.abs() <= overall.delta_cmi_bound
    assert (three(overall)[1:].numpy() >= as_one[2:4]).all()
    assert_close(table(class_cmi_bounds(*runs, class_probabilities=[0.1, 0.2, 0.6, 0.1]).overall()), table(overall))


@pytest.mark.parametrize("metric", ["error", "specificity"])
def test_known_probabilities_replace_the_counts(metric):
    runs, known = made_up(), np.array([0.2, 0.3, 0.5])
    counted, found = (class_cmi_bounds(*runs, metric=metric, class_probabilities=p) for p in (None, known))
    sizes = 14 * (known if metric == "error" else 1 - known)
    assert_close(found.size, sizes)
    assert_close(table(found) * sizes, table(counted) * counted.size.numpy())
    assert_close(three(found.permuted).numpy() * sizes, three(counted.permuted) * counted.size)
    by_group = group_cmi_bounds(*runs, runs[1] - 1, group_probabilities=known[1:])
    assert_close(table(by_group), table(class_cmi_bounds(*runs, class_probabilities=known))[:, 1:])
    assert_close(class_weight_cmi_bound(0.5, [[0, 0], [0, 1]], class_probabilities=[0.8, 0.1, 0.1]), [1.25, 5, 0])


def test_known_probabilities_make_the_mean_over_all_supersamples_the_expected_gap():
    """The learner knows only the example that it saw, so each class's gap is 1. Some supersamples lack a class."""
    masks, known, mean = torch.tensor([[0], [1]]), torch.tensor([0.9, 0.1], dtype=torch.float64), 0
    for labels in torch.tensor(list(itertools.product((0, 1), repeat=2)))[:, None]:
        predictions = torch.where(masks[..., None] == torch.arange(2), labels, 1 - labels)
        mean += known[labels].prod() * class_cmi_bounds(predictions, labels, masks, class_probabilities=known).gap
    assert_close(mean, [1, 1])


@pytest.mark.parametrize("known", [[0.5, 0.5], [0.5, 0.5, 0], [1, 2, 3], [0.6, 0.6, -0.2], [math.nan] * 3, "abc", 1])
def test_bad_probabilities(known):
    with pytest.raises(ValueError, match="`class_probabilities`"):
        class_cmi_bounds(*made_up(pairs=40), class_probabilities=known)


def test_mean_and_spread_skip_the_supersamples_that_lack_a_class():
    each = [class_cmi_bounds(*made_up(classes=classes), num_classes=4) for classes in (2, 3, 3)]
    summary, values = CmiSummary.of(each), np.stack([table(bounds) for bounds in each])
    assert_close(table(summary.mean)[:, :3], np.nanmean(values[..., :3], 0))
    assert_close(table(summary.spread)[:, :3], np.nanstd(values[..., :3], 0, ddof=1))
    assert summary.spread.gap[3].isnan()
    assert CmiSummary.of(each[:1]).spread.gap.isnan().all()


def test_narrow_types_arrays_and_devices(device):
    predictions, labels, masks = made_up(classes=200)
    expected, state = table(class_cmi_bounds(predictions, labels, masks)), torch.get_rng_state()
    assert_close(table(class_cmi_bounds(predictions.byte().numpy(), labels.byte(), masks.bool())), expected)
    bounds = class_cmi_bounds(predictions.to(device), labels.tolist(), masks.float().to(device))
    assert bounds.gap.device.type == device.type
    assert_close(bounds.gap.cpu(), expected[0])
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda p, y, m: (p[:1], y, m[:1]), "One run"),
        (lambda p, y, m: (p, y, m[:1].expand_as(m)), "same mask"),
        (lambda p, y, m: (p[..., 0], y, m), "`predictions` must have the shape"),
        (lambda p, y, m: (p, y[1:], m), "`labels` must have the shape"),
        (lambda p, y, m: (p, y, m.T), "`masks` must have the shape"),
        (lambda p, y, m: (p + 0.5, y, m), "whole numbers"),
        (lambda p, y, m: (p, y - 1, m), "`labels` must lie"),
        (lambda p, y, m: (p, y * 10**9, m), "`labels` must lie"),
        (lambda p, y, m: (p, y, 2 * m - 1), "`masks` must lie"),
    ],
)
def test_bad_input(edit, message):
    with pytest.raises(ValueError, match=message):
        class_cmi_bounds(*edit(*made_up()))


def test_an_unknown_metric():
    with pytest.raises(ValueError, match="`metric` must be one of"):
        class_cmi_bounds(*made_up(), metric="precision")


def test_the_bound_from_the_weights_information_on_an_enumerated_learner():
    """The weights are a threshold: the mean of the training inputs, rounded."""
    inputs = torch.tensor([[0, 8], [1, 5], [4, 7], [4, 5], [2, 3], [6, 4]])
    labels = torch.tensor([[0, 1], [0, 1], [0, 1], [1, 1], [0, 0], [1, 0]])
    masks = torch.tensor(list(itertools.product((0, 1), repeat=6)))
    weights = inputs[torch.arange(6), masks].double().mean(1).round()
    information = [oracle.mutual_info_score(weights.long(), bits) for bits in masks.T]
    expected = [
        sum(math.sqrt(2 * nats) for nats, pair in zip(information, labels, strict=True) if c in pair)
        / (int((labels == c).sum()) / 2)
        for c in range(2)
    ]
    bound = class_weight_cmi_bound(information, labels, num_classes=3)
    assert_close(bound, [*expected, math.nan])
    exact = class_cmi_bounds(inputs > weights[:, None, None], labels, masks)
    assert (exact.gap.abs() <= exact.f_cmi_bound).all()
    assert (exact.f_cmi_bound > 0).all()
    assert (exact.f_cmi_bound <= bound[:2] + 1e-7).all()
    assert_close(class_weight_cmi_bound(math.log(2), [[0, 0]]), [ONE_BIT])


@pytest.mark.parametrize("examples", [1, 3, 9])
def test_the_kl_bound_is_nearly_tight_on_a_majority_vote(examples):
    """X is a fair bit, W the majority of the training bits, and the loss 1{W != X}."""
    agree = binom.sf(examples // 2 - 1, examples - 1, 0.5)
    bound = float(class_kl_bound(entropy([agree, 1 - agree], [0.5, 0.5])))
    assert agree - 0.5 <= bound <= 1.2 * (agree - 0.5)


def test_the_formulas_refuse_bad_terms():
    for call in (
        lambda: class_kl_bound(-1),
        lambda: class_kl_bound(1, sigma=0),
        lambda: class_weight_cmi_bound(math.nan, [[0, 1]]),
        lambda: class_weight_cmi_bound([1, 1], [[0, 1]]),
    ):
        with pytest.raises(ValueError, match=r"`(kl|sigma|information)`"):
            call()
