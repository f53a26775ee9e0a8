import math

import pytest
import torch
from scipy.stats import binomtest
from torch import nn

from lightning_bounds import CannotMeasureError, ConfigurationError
from lightning_bounds.errors import UserCodeError
from lightning_bounds.robustness.attack import projected_gradient_attack as attack
from lightning_bounds.robustness.gaps import robust_gaps
from tests.helpers.harness import mlp, training_state
from tests.helpers.models import Function
from tests.oracles.robustness import linear_worst_margins

ORDERS = {"linf": math.inf, "l2": 2}


def linear_problem(outputs=3, count=200):
    """Many pixels lie at the ends of [0, 1], and the labels are the predictions."""
    layer, x = nn.Linear(12, outputs), (0.5 + 0.6 * torch.randn(count, 12)).clamp(0, 1)
    layer.bias.data = -layer.weight.data.sum(1) / 2
    return layer, x, (layer(x)[:, 0] > 0).long() if outputs == 1 else layer(x).argmax(1)


def assert_matches(result, margins, tolerance):
    is_clear = margins.abs() > tolerance
    assert 0.1 < (margins > 0).double().mean() < 0.9
    assert is_clear.double().mean() > 0.8
    assert result.is_robust.cpu()[is_clear].tolist() == (margins > 0)[is_clear].tolist()


@pytest.mark.parametrize("outputs", [1, 2, 5])
@pytest.mark.parametrize("input_range", [None, (0, 1)])
@pytest.mark.parametrize(("norm", "epsilon"), [("linf", 0.08), ("l2", 0.25)])
def test_a_linear_classifier_gets_its_exact_risk(norm, epsilon, input_range, outputs, device):
    layer, x, labels = (part.to(device) for part in linear_problem(outputs))
    result = attack(layer, x, labels, epsilon, norm=norm, input_range=input_range, restarts=max(1, outputs - 1))
    margins = linear_worst_margins(*layer.parameters(), x, labels, epsilon, norm, input_range or (-9, 9))
    assert_matches(result, margins, 1e-3 if (norm, input_range) == ("l2", (0, 1)) else 1e-5)
    assert (result.points - x).norm(ORDERS[norm], dim=1).max() <= epsilon * (1 + 1e-6)
    assert input_range is None or 0 <= result.points.min() <= result.points.max() <= 1
    assert torch.equal(attack(layer, result.points, labels, 0).is_correct, result.is_robust)


@pytest.mark.parametrize(("norm", "epsilon"), [("linf", 0.08), ("l2", 0.25)])
def test_radius_and_range_are_in_raw_units_for_each_channel(norm, epsilon):
    layer, raw, labels = linear_problem()
    mean, std = torch.tensor([0.5, 0.1, 0.3]).view(3, 1, 1), torch.tensor([0.1, 0.5, 2.0]).view(3, 1, 1)
    model = Function(lambda x, layer: layer((x * std + mean).flatten(1)), layer)
    x = (raw.view(-1, 3, 2, 2) - mean) / std
    result = attack(model, x, labels, epsilon, norm=norm, input_range=(0, 1), mean=[0.5, 0.1, 0.3], std=std)
    assert_matches(result, linear_worst_margins(*layer.parameters(), raw, labels, epsilon, norm, (0, 1)), 1e-3)
    with pytest.raises(ConfigurationError, match="pass the `mean` and `std`"):
        attack(model, x, labels, epsilon, input_range=(0, 1))


@pytest.mark.parametrize("norm", ORDERS)
@pytest.mark.parametrize(
    ("outputs", "head"),
    [
        (3, nn.Identity()),
        (3, nn.LogSoftmax(1)),
        (3, nn.Softmax(1)),
        (3, Function(lambda x: x.softmax(1).log())),
        (1, Function(lambda x: torch.sigmoid(x).squeeze())),
    ],
)
def test_the_scale_of_the_logits_does_not_matter(outputs, head, norm):
    layer, x, labels = linear_problem(outputs)
    expected = attack(layer, x, labels, 0.15, norm=norm).is_robust
    saturated = nn.Sequential(layer, Function(lambda logits: 2.0**20 * logits), head)
    faint = nn.Sequential(layer, Function(lambda logits: 2.0**-100 * logits))
    assert 0 < expected.sum() < len(x)
    for model in (saturated, faint):
        assert torch.equal(attack(model, x, labels, 0.15, norm=norm).is_robust, expected)


@pytest.mark.parametrize("norm", ["linf", pytest.param("l2", marks=pytest.mark.slow)])
def test_with_enough_restarts_it_finds_all_that_a_grid_finds(norm):
    model = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 3))
    x = torch.randn(200, 2)
    model[-1].bias.data -= model(x).mean(0).detach()
    labels, grid = model(x).argmax(1), torch.cartesian_prod(*[torch.linspace(-0.3, 0.3, 15)] * 2)
    grid = grid[grid.norm(ORDERS[norm], dim=1) <= 0.3]
    is_broken = (model(x[:, None] + grid).argmax(2) != labels[:, None]).any(1)
    assert is_broken.sum() > 40
    assert attack(model, x, labels, 0.3, norm=norm).is_robust[is_broken].double().mean() < 0.05
    assert not attack(model, x, labels, 0.3, norm=norm, restarts=60).is_robust[is_broken].any()


def test_it_leaves_no_trace_and_ignores_the_order_of_the_batch():
    model, x, labels = mlp(), torch.randn(60, 6), torch.arange(60) % 3
    model[0].bias.grad, given = torch.ones(8), x.clone()
    before = training_state(model)
    result = attack(nn.Sequential(Function(lambda x: x.mul_(2)), model), x, labels, 0.2, restarts=4)
    flipped = attack(model, 2 * x.flip(0), labels.flip(0), 0.4, restarts=4)
    assert training_state(model) == before
    assert torch.equal(x, given)
    assert [None if p.grad is None else p.grad.sum() for p in model.parameters()] == [None, 8, *[None] * 4]
    assert 0 < result.is_robust.sum() < result.is_correct.sum() < 60
    torch.testing.assert_close(2 * result.points, flipped.points.flip(0))


def test_inference_mode_with_a_table_cached_in_it():
    layer, x, labels = linear_problem()
    expected = attack(layer, x, labels, 0.08).is_robust
    with torch.inference_mode():
        table = torch.ones(12)
        result = attack(
            Function(lambda x, layer: layer(x * table), layer), x.clone(), labels.clone(), torch.tensor(0.08)
        )
    assert torch.equal(result.is_robust, expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_around_a_training_step(dtype):
    layer, x, labels = linear_problem()
    with torch.autocast("cpu", dtype):
        result = attack(layer, x, labels, 0.08)
        nn.functional.cross_entropy(layer(result.points), labels).backward()
    assert_matches(result, linear_worst_margins(*layer.parameters(), x, labels, 0.08), 0.01)
    assert layer.weight.grad.any()


@pytest.mark.parametrize("norm", ORDERS)
def test_half_precision_inputs_stay_in_the_ball(norm):
    layer, x, labels = linear_problem()
    result = attack(layer.bfloat16(), x := x.bfloat16(), labels, 0.07, norm=norm)
    assert 0.06 < (result.points.double() - x.double()).norm(ORDERS[norm], dim=1).max() <= 0.07


def test_other_inputs_follow_their_examples():
    class Masked(nn.Linear):
        def forward(self, mask, x, shift):
            return {"logits": super().forward(x * mask).squeeze() + shift}

    layer, x, labels = linear_problem()
    model, mask = Masked(12, 3), (torch.arange(200) % 2 == 0)[:, None].expand(200, 12)
    model.load_state_dict(layer.state_dict())
    inputs = {"shift": torch.zeros(3), "x": x, "mask": mask}
    result = attack(model, inputs, labels, 0.08, output_fn=lambda output: output["logits"])
    assert torch.equal(result.is_robust[::2], attack(layer, x, labels, 0.08).is_robust[::2])
    assert torch.equal(result.is_stalled[1::2], result.is_correct[1::2])
    assert result.is_stalled[1::2].any()
    assert not result.is_stalled[::2].any()
    with pytest.raises(CannotMeasureError, match="returned a dict"):
        attack(model, inputs, labels, 0.08)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"epsilon": -1}, "`epsilon` must be"),
        ({"epsilon": math.nan}, "`epsilon` must be"),
        ({"epsilon": "8/255"}, "`epsilon` must be"),
        ({"epsilon": torch.ones(3)}, "one `epsilon` for all or for each"),
        ({"targets": torch.zeros(3)}, "a target for each"),
        ({"targets": torch.full((200,), 7)}, "Found the label 7"),
        ({"norm": "l1"}, "`norm` must be"),
        ({"steps": 0}, "`steps` must be"),
        ({"input_range": (1, 0)}, "`input_range` must be"),
        ({"std": 0}, "above 0"),
        ({"mean": [1, 2]}, "one per channel"),
        ({"inputs": torch.ones(200, 12).long()}, "tokens or integer pixels"),
        ({"inputs": torch.full((200, 12), math.nan)}, "NaN"),
        ({"output_fn": torch.Tensor.detach}, "no gradient"),
    ],
)
def test_bad_input_is_named(arguments, message):
    layer, x, labels = linear_problem()
    with pytest.raises(ValueError, match=message):
        attack(layer, **{"inputs": x, "targets": labels, "epsilon": 0.1, **arguments})


def test_the_overall_interval_is_newcombes():
    train, validation = torch.tensor([[30.0, 50], [0, 0], [18, 30]]), torch.tensor([[60.0, 10], [0, 0], [50, 6]])
    gap = robust_gaps(train.double(), validation.double()).adversarial.gap
    seen, unseen = (binomtest(*counts).proportion_ci(method="wilson") for counts in ((48, 80), (56, 70)))
    assert float(gap.low) == pytest.approx(0.2 - math.hypot(0.8 - unseen.low, seen.high - 0.6))
    assert float(gap.high) == pytest.approx(0.2 + math.hypot(unseen.high - 0.8, 0.6 - seen.low))


def test_the_interval_of_a_stratified_sample_covers_the_true_gap():
    shares, risks = torch.tensor([0.9, 0.1]).double(), torch.tensor([[0.4, 0.05], [0.5, 0.3]]).double()
    truth, covered = shares @ (risks[1] - risks[0]), 0
    for _ in range(300):
        labels = torch.multinomial(shares, 400, replacement=True)
        sizes = torch.stack([torch.full((2,), 100.0), labels.bincount(minlength=2)]).double()
        train, validation = torch.stack([sizes, *[torch.binomial(sizes, risks)] * 2], dim=1)
        gap = robust_gaps(train, validation, train_class_sizes=shares).adversarial.gap
        covered += bool(gap.low <= truth <= gap.high)
    assert 0.92 < covered / 300 < 0.99


def test_an_error_in_the_model_is_reported_as_the_users():
    with pytest.raises(UserCodeError, match=r"The model raised RuntimeError.*shapes"):
        attack(nn.Linear(3, 2), torch.ones(4, 5), torch.zeros(4).long(), 0.1)
