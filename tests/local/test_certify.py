import copy
import itertools

import pytest
import torch
from torch import nn

from lightning_bounds import (
    CannotMeasureError,
    ConfigurationError,
    UnsupportedModelError,
    certified_loss,
    certify,
    log10_local_lipschitz_bound,
    projected_gradient_attack,
    register_rule,
)
from lightning_bounds.local import passes, verifier
from tests.helpers.models import Function, ResidualNet
from tests.oracles.verification import least_margin

METHODS = ("intervals", "linear", "splitting")


def mlp(*widths, activation=nn.ReLU):
    layers = [nn.Linear(a, b) for a, b in itertools.pairwise(widths)]
    for layer in layers:
        nn.init.kaiming_normal_(layer.weight)
    return nn.Sequential(*(part for layer in layers for part in (layer, activation())))[:-1]


def assert_counterexamples_are_real(result, model, x, labels, radius, norm="linf"):
    distances = (result.points.double() - x.double()).flatten(1).norm(2 if norm == "l2" else torch.inf, dim=1)
    assert (distances <= radius).all()
    assert ((result.points >= 0) & (result.points <= 1)).all()
    assert torch.equal(model(result.points).argmax(1) != labels, result.is_broken)


@pytest.mark.parametrize(
    ("inputs", "radius", "count"),
    [(3, 0.2, 4), (20, 0.07, 4), *(pytest.param(*case, 60, marks=pytest.mark.slow) for case in ((3, 0.2), (20, 0.07)))],
)
def test_splitting_agrees_with_an_exact_solver(inputs, radius, count):
    model, pool = mlp(inputs, 8, 8, 3), torch.rand(300, inputs)
    model[-1].bias.data -= model(pool).mean(0).detach()
    linear = certify(model, pool, model(pool).argmax(1), radius, input_range=(0, 1))
    x = pool[~linear.is_certified & ~linear.is_broken][:count]
    labels, ends = model(x).argmax(1), [(x + side * radius).clamp(0, 1).numpy() for side in (-1, 1)]
    exact = torch.tensor([least_margin(model, *row) for row in zip(*ends, labels.tolist(), strict=True)])
    result = certify(model, x, labels, radius, input_range=(0, 1), method="splitting")
    assert result.is_certified.any()
    assert (exact[result.is_certified] > 0).all()
    assert result.is_certified[exact > 0.01].all()
    assert_counterexamples_are_real(result, model, x, labels, radius)


NETWORKS = {
    "relu": (lambda: mlp(20, 16, 16, 3), (20,), 0.1),
    "tanh": (lambda: mlp(20, 12, 12, 3, activation=nn.Tanh), (20,), 0.1),
    "few inputs": (lambda: mlp(2, 12, 12, 3, activation=nn.GELU), (2,), 0.3),
    "residual": (lambda: ResidualNet(3).eval(), (1, 6, 6), 0.1),
}


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("name", NETWORKS)
def test_each_method_includes_the_last_and_no_attack_breaks_it(name, norm):
    build, shape, largest = NETWORKS[name]
    model, x = build(), torch.rand(24, *shape).round(decimals=1)
    list(model.parameters())[-1].data -= model(x).mean(0).detach()
    labels, threat = model(x).argmax(1), {"norm": norm, "input_range": (0, 1)}
    radii = largest * (3 if norm == "l2" else 1) * torch.logspace(-2.5, 0.3, len(x), dtype=torch.float64)
    results = [certify(model, x, labels, radii, method=method, effort=1 / 64, **threat) for method in METHODS]
    is_robust = projected_gradient_attack(model, x, labels, radii, steps=20, restarts=4, **threat).is_robust
    for weaker, stronger in itertools.pairwise(results):
        assert (stronger.is_certified >= weaker.is_certified).all()
    assert 0 < results[0].is_certified.sum() < results[-1].is_certified.sum() <= is_robust.sum() < len(x)
    assert is_robust[results[-1].is_certified].all()
    assert_counterexamples_are_real(results[-1], model, x, labels, radii, norm)


@pytest.mark.parametrize(("norm", "order"), [("linf", 1), ("l2", 2)])
@pytest.mark.parametrize("method", METHODS[1:])
def test_a_linear_classifier_is_decided_at_its_exact_radius(norm, order, method):
    model, x = nn.Linear(30, 1), torch.randn(10, 30)
    labels, exact = (model(x)[:, 0] > 0).long(), (model(x)[:, 0].abs() / model.weight.norm(order)).detach()
    assert certify(model, x, labels, exact - 1e-4, norm=norm, method=method).is_certified.all()
    assert certify(model, x, labels, exact + 1e-4, norm=norm, method=method).is_broken.all()


def test_the_range_counts_in_l2_and_the_ball_stays_around_the_example():
    model, labels = nn.Linear(2, 1), torch.ones(2)
    model.weight.data, model.bias.data = torch.tensor([[10.0, 1.0]]), torch.tensor([0.0])
    x, radii = torch.tensor([[0.0, 0.5]] * 2), torch.tensor([0.49, 0.51])
    assert certify(model, x, labels, radii, norm="l2", input_range=(0, 1)).is_certified.tolist() == [True, False]
    assert certify(model, x, labels, radii, norm="l2").is_broken.all()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("hide", ["bias", "cast", "batch norm"])
def test_what_only_rounding_breaks_is_not_certified(hide, method):
    norm = nn.BatchNorm1d(1, eps=2**-60).eval()
    norm.running_mean.fill_(2.0**24)
    norm.bias.data.fill_(2.0**24)
    identity = {
        "bias": lambda x, _: x + 2.0**24 - 2.0**24,
        "cast": lambda x, _: (x + 2048).half().float() - 2048,
        "batch norm": lambda x, norm: norm(x - 1) + 1,
    }[hide]
    model, x = Function(lambda x, norm: identity(x, norm) - 0.25, norm), torch.tensor([[1.5]])
    assert not certify(model, x, torch.ones(1), 1.0, method=method).is_certified.any()
    if hide != "cast":
        assert certify(model.double(), x.double(), torch.ones(1), 1.0, method=method).is_certified.all()


def test_an_overflow_within_the_radius_is_not_certified():
    model = Function(lambda x: ((x * 1e30).relu() * 1e30 * 0).tanh() + 1)
    assert model(torch.ones(1)).isnan()
    assert (
        certify(model, -torch.ones(2, 1), torch.ones(2), 2.0, method="intervals").is_certified.tolist() == [False] * 2
    )


def test_results_depend_on_neither_the_batch_nor_its_pieces(monkeypatch):
    model, x = mlp(20, 12, 12, 3), torch.rand(12, 20)
    before, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    whole = certify(model, x, model(x).argmax(1), 0.06, method="splitting", effort=1 / 64)
    monkeypatch.setattr(passes, "BATCH_ENTRIES", 100)
    with torch.inference_mode():
        pieces = certify(model, x.flip(0), model(x).argmax(1).flip(0), 0.06, method="splitting", effort=1 / 64)
    assert torch.equal(whole.is_certified, pieces.is_certified.flip(0))
    assert torch.equal(generator, torch.get_rng_state())
    assert model.training
    assert all(weight.grad is None and torch.equal(weight, before[name]) for name, weight in model.named_parameters())


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding.from_pretrained(torch.tensor([[0.0], [1.0]]))

    def forward(self, tokens, x, offset, mask):
        return (torch.where(mask, x, -x) + offset + self.table(tokens)).squeeze().sigmoid()[:, None]


def test_only_the_first_float_input_moves():
    x, offset = torch.tensor([[1.0], [1.0], [1.0], [-1.0]]), torch.tensor([[0.0], [0.6], [0.0], [0.6]])
    inputs = torch.tensor([0, 0, 1, 0]), x, offset, x > 0
    result = certify(TwoInputs(), inputs, torch.ones(4), 1.5)
    assert (result.is_certified.tolist(), result.is_broken.tolist()) == (
        [False, True, True, True],
        [True] + [False] * 3,
    )


class MaskedMean(nn.Linear):
    def forward(self, x, mask):
        return ((x - x.flip(2)) * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1) @ self.weight.T


@pytest.mark.parametrize("dtype", [torch.bool, torch.long, torch.float32])
def test_a_mean_over_a_padding_mask_is_decided_at_its_exact_radius(dtype):
    model, x = MaskedMean(3, 1, bias=False), torch.randn(4, 4, 3)
    inputs = x.requires_grad_(), torch.ones(4, 4).tril().to(dtype)
    logits = model(*inputs)[:, 0]
    slopes = torch.autograd.grad(logits.sum(), x)[0].abs().sum((1, 2))
    radii, labels = logits.detach().abs() / slopes, (logits > 0).long()
    assert certify(model, inputs, labels, 0.99 * radii).is_certified.all()
    assert certify(model, inputs, labels, 1.01 * radii).is_broken.all()
    torch.testing.assert_close(10 ** log10_local_lipschitz_bound(model, inputs, 1.0).float(), slopes)
    assert certified_loss(model, inputs, labels, radii) >= 0.693


@torch.library.custom_op("local_tests::difference", mutates_args=())
def difference(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return a - b


register_rule(difference)(lambda operation: operation.add(operation["a"], operation["b"]))
FUNCTIONS = [certify, certified_loss, lambda m, x, _, *a, **k: log10_local_lipschitz_bound(m, x, *a, **k)]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_what_cannot_be_bounded_is_refused_by_name(function):
    x, labels, model = torch.rand(4, 3), torch.zeros(4), nn.Linear(3, 2)
    with pytest.raises(UnsupportedModelError, match=r"(?s)difference.*only magnitudes.*aten\.exp"):
        function(Function(lambda x: difference(x, x.flip(1)).exp()), x, labels, 0.1)
    with pytest.raises(ConfigurationError, match="outside `input_range`"):
        function(model, x - 1, labels, 0.1, input_range=(0, 1))
    for radius in (-0.1, torch.nan, torch.ones(3), "1"):
        with pytest.raises(ConfigurationError, match="`radius` must be"):
            function(model, x, labels, radius)
    with pytest.raises(CannotMeasureError, match="NaN"):
        function(model, x / 0, labels, 0.1)
    with pytest.raises(CannotMeasureError, match="Tokens"):
        function(nn.Embedding(2, 2), labels.long(), labels, 0.1)


@pytest.mark.parametrize("function", FUNCTIONS[:2])
def test_targets_that_do_not_fit_are_refused(function):
    with pytest.raises(CannotMeasureError, match="3 targets for 4 examples"):
        function(nn.Linear(3, 2), torch.rand(4, 3), torch.zeros(3), 0.1)
    with pytest.raises(CannotMeasureError, match="label 2"):
        function(nn.Linear(3, 2), torch.rand(4, 3), torch.full((4,), 2), 0.1)


def test_an_unknown_method_is_refused():
    with pytest.raises(ConfigurationError, match="`method`"):
        certify(nn.Linear(3, 2), torch.rand(4, 3), torch.zeros(4), 0.1, method="crown")


def test_a_hopeless_network_is_given_up_after_a_few_examples(monkeypatch):
    model, x = mlp(*[32] * 12, 3), torch.rand(50, 32)
    tried, bound = [], verifier.Verifier._bound
    monkeypatch.setattr(verifier.Verifier, "_bound", lambda *args: tried.append(len(args[2])) or bound(*args))
    with pytest.warns(UserWarning, match="too large or too deep"):
        result = certify(model, x, model(x).argmax(1), 0.1, effort=1e-6)
    assert tried == [1, 1, 1]
    assert not (result.is_certified | result.is_broken).any()


@pytest.mark.slow
def test_resnet18_is_given_up():
    import torchvision

    model, x = torchvision.models.resnet18().eval(), torch.rand(8, 3, 224, 224)
    with pytest.warns(UserWarning, match="too large or too deep"):
        assert not certify(model, x, model(x).argmax(1), 1 / 255, method="splitting").is_certified.any()


def test_what_stays_undecided_is_attacked_towards_the_unlikelier_classes():
    def logits(x):
        # Only the least likely class can win, and a linear bound stops at the product, so it points nowhere.
        return (x[:, :1] * x[:, 1:2]) * torch.tensor([0.0, 0, 0, 0, 1]) + torch.tensor([3.0, 2, 2, 2, 0])

    model, x, labels = Function(logits), torch.ones(1, 20), torch.zeros(1)
    assert not certify(model, x, labels, 1.0, method="splitting", effort=1 / 8).is_broken.any()
    assert certify(model, x, labels, 1.0, method="splitting").is_broken.all()


@pytest.mark.parametrize("classes", [2, 4, 5])
def test_intervals_fold_each_labels_margins_into_the_last_layer(classes):
    model, x = mlp(6, 16, classes).double(), torch.randn(200, 6, dtype=torch.float64)
    first, last, labels = model[0], model[2], model(x).argmax(1)
    low, high = ((first(x) + side * 0.05 * first.weight.abs().sum(1)).relu()[:, None] for side in (-1, 1))
    weight, bias = last.weight[labels, None] - last.weight, last.bias[labels, None] - last.bias
    expected = (torch.minimum(weight * low, weight * high).sum(2) + bias >= 0).all(1)
    assert 0 < expected.sum() < len(x)
    assert torch.equal(certify(model, x, labels, 0.05, method="intervals").is_certified, expected)
