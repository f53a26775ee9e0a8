import copy
from functools import partial

import pytest
import torch
from scipy import stats
from torch import nn
from torch.nn.utils import prune

from lightning_bounds import BoundsMonitor, init
from tests.helpers.harness import CLASSES, FEATURES, Classifier, all_values, assert_has, fit, said
from tests.oracles.gaussian import stack

DRAWS = {
    "normal": init.normal_,
    "uniform": init.uniform_,
    "orthogonal": init.orthogonal_,
    "low_rank": partial(init.low_rank_, rank=2),
    "block_sparse": partial(init.block_sparse_, density=0.6),
}


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


@pytest.mark.parametrize("shape", [(3, 5), (5, 3), (3, 3, 2)])
@pytest.mark.parametrize("name", DRAWS)
def test_entries_are_centred_uncorrelated_and_exchangeable(name, shape):
    count, tensors = 1500, torch.empty(1500, *shape)
    for tensor in tensors:
        DRAWS[name](tensor, weight_variance=2.5)
    w = tensors * (tensors[0, 0].numel() / 2.5) ** 0.5
    flat = w.flatten(1)
    products = flat[:, :, None] * flat[:, None]
    assert flat.mean(0).abs().max() < 4.5 / count**0.5
    assert ((products.mean(0) - torch.eye(flat.shape[1])).abs() <= 5 * products.std(0) / count**0.5).all()
    # Any two rows, or any two columns, depend on each other in the same way. Unshuffled blocks would not.
    sizes = w.abs().reshape(count, *shape[:2], -1).mean(-1)
    for matrix in (sizes, sizes.mT):
        first, second = torch.triu_indices(matrix.shape[1], matrix.shape[1], 1)
        overlaps = (matrix[:, first] * matrix[:, second]).mean(-1)
        assert stats.f_oneway(*overlaps.T.numpy()).pvalue > 1e-4


@pytest.mark.parametrize(
    ("draw", "kurtosis"),
    [
        (init.normal_, 3),
        (init.uniform_, 1.8),
        (init.orthogonal_, 3),
        (partial(init.low_rank_, rank=100), 3),
        (partial(init.block_sparse_, density=0.25), 12),
    ],
)
def test_fourth_moments(draw, kurtosis):
    w = draw(torch.empty(400, 400)) * 20
    assert float(w.pow(4).mean()) == pytest.approx(kurtosis, rel=0.06)
    assert float((w[:, ::2] * w[:, 1::2]).square().mean()) == pytest.approx(1, rel=0.1)


@pytest.mark.parametrize("shape", [(1, 1), (1, 7), (7, 1), (12, 12), (30, 8), (8, 30), (9, 10, 3, 2), (4, 5, 2, 2, 2)])
def test_rank_density_and_orthogonality_for_any_shape(shape, device):
    tensor = torch.empty(shape, device=device)
    rows, columns = tensor.flatten(1).shape
    for rank in {1, (min(rows, columns) + 1) // 2, min(rows, columns)}:
        assert torch.linalg.matrix_rank(init.low_rank_(tensor, rank).flatten(1)) == rank
    values = torch.linalg.svdvals(init.orthogonal_(tensor, weight_variance=3).flatten(1))
    assert values.square().tolist() == pytest.approx([3 * max(rows, columns) / columns] * len(values), rel=1e-4)
    for density in (0.01, 0.25, 0.7, 1):
        filters = init.block_sparse_(tensor, density).reshape(*shape[:2], -1) != 0
        mask, read = filters.all(-1), max(1, round(density * shape[1]))
        assert torch.equal(mask, filters.any(-1))
        assert mask.sum(1).tolist() == [read] * rows
        assert int(mask.any(0).sum()) == min(shape[1], rows * read)


def test_sparse_weights_are_shuffled_diagonal_blocks():
    patterns, rows = (init.block_sparse_(torch.empty(12, 20), 0.25) != 0).unique(dim=0, return_counts=True)
    assert rows.tolist() == [3] * 4
    assert patterns.sum(0).tolist() == [1] * 20


@pytest.mark.parametrize("name", DRAWS)
def test_in_place_and_from_the_generator_alone(name, device):
    before = torch.get_rng_state()
    weight = nn.Parameter(
        torch.empty(6, 4, 3, 3, dtype=torch.bfloat16, device=device).to(memory_format=torch.channels_last)
    )
    assert DRAWS[name](weight, generator=seeded()) is weight
    assert torch.equal(weight.cpu(), DRAWS[name](torch.empty(weight.shape), generator=seeded()).bfloat16())
    assert torch.equal(torch.get_rng_state(), before)
    assert DRAWS[name](weight[:3]).shape == (3, 4, 3, 3)
    assert DRAWS[name](torch.empty(0, 3)).shape == (0, 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: init.normal_(torch.empty(3)), "outputs, inputs"),
        (lambda: init.normal_(nn.Linear(2, 2)), "layer.weight"),
        (lambda: init.uniform_(torch.empty(3, 3), weight_variance=-1), "weight_variance"),
        (lambda: init.low_rank_(torch.empty(3, 5), 4), "at most 3"),
        (lambda: init.low_rank_(torch.empty(3, 5), 0.5), "integer"),
        (lambda: init.block_sparse_(torch.empty(3, 5), 0), "density"),
        (lambda: init.normal_(torch.empty(3, 5), generator=0), "torch.Generator"),
        (lambda: init.normal_(prune.identity(nn.Linear(2, 2), "weight").weight), "pruned or parametrized"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.parametrize("ensemble", DRAWS)
def test_a_whole_model_is_critical_with_an_iid_first_layer(ensemble):
    model, before = stack([200, 200, 200, 200, 10]), torch.get_rng_state()
    point = init.edge_of_chaos_(model, nn.Tanh(), ensemble=ensemble, generator=seeded())
    assert torch.equal(torch.get_rng_state(), before)
    assert (point.weight_variance, point.bias_variance) == pytest.approx((1.760955, 0.05))
    weights = [layer.weight.detach() for layer in model[::2]]
    assert [float(w.square().sum(1).mean()) for w in weights] == pytest.approx([1.76] * 4, rel=0.2)
    assert float(torch.cat([layer.bias.detach() for layer in model[::2]]).var()) == pytest.approx(0.05, rel=0.2)
    ranks = [int(torch.linalg.matrix_rank(w, rtol=1e-6)) for w in weights]
    assert ranks == ([200, 50, 50, 10] if ensemble == "low_rank" else [200, 200, 200, 10])
    densities = [float((w != 0).float().mean()) for w in weights]
    assert densities == pytest.approx([1, *[0.25 if ensemble == "block_sparse" else 1] * 3], abs=1e-3)
    assert stats.kstest(weights[0].flatten() * (200 / 1.761) ** 0.5, "norm").statistic < 0.07


@pytest.mark.parametrize("keep_structure", [False, True])
def test_the_first_layer_can_be_structured(keep_structure):
    models = {ensemble: stack([200, 200, 3]) for ensemble in ("block_sparse", "low_rank", "orthogonal")}
    for ensemble, model in models.items():
        keeps = keep_structure and ensemble != "orthogonal"
        point = init.edge_of_chaos_(model, "tanh", ensemble=ensemble, structured_first_layer=True, keep_structure=keeps)
        assert model[0].weight.square().sum(1).mean().item() == pytest.approx(point.weight_variance, rel=0.06)
        assert ("weight" in dict(model[0].named_parameters())) != keeps
    sparse, low_rank, orthogonal = (model[0].weight.detach() for model in models.values())
    assert (sparse.count_nonzero(1) == 50).all()
    assert torch.linalg.matrix_rank(low_rank) == 50
    torch.testing.assert_close(orthogonal @ orthogonal.T, point.weight_variance * torch.eye(200))
    with pytest.raises(ValueError, match="needs an `ensemble`"):
        init.edge_of_chaos_(stack([4, 4]), "tanh", structured_first_layer=True)


def test_grouped_and_transposed_convolutions_keep_the_variance():
    model = nn.Sequential(nn.Conv2d(32, 64, 3, groups=4), nn.ConvTranspose2d(64, 48, 4, stride=2, groups=2))
    init.edge_of_chaos_(model, "linear", ensemble="block_sparse")
    assert float(model(torch.randn(4, 32, 12, 12)).detach()[..., 4:-4, 4:-4].var()) == pytest.approx(1, rel=0.1)


def test_the_first_layer_is_found_by_the_data_flow():
    class Backwards(nn.Module):
        def __init__(self):
            super().__init__()
            self.head, self.stem = nn.Linear(8, 8), nn.Linear(8, 8)

        def forward(self, x):
            return self.head(self.stem(x).relu())

    model = Backwards()
    init.edge_of_chaos_(model, "relu", ensemble="block_sparse", example_input=torch.zeros(1, 8))
    assert [int(layer.weight.count_nonzero()) for layer in (model.stem, model.head)] == [64, 16]


def tied():
    model = stack([4, 4, 4, 4])
    model[4].weight = model[2].weight
    return model


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (lambda: stack([4, 4, 4], bias=False), {}, r"no bias.*\['0'\]"),
        (lambda: nn.Sequential(nn.Linear(4, 4), prune.identity(nn.Linear(4, 4), "weight")), {}, "`1` is already"),
        (tied, {"ensemble": "low_rank", "keep_structure": True}, "shares its weight"),
        (lambda: nn.Embedding(3, 3), {}, "no linear layer"),
        (lambda: stack([4, 4]), {"ensemble": "sparse"}, "block_sparse"),
        (lambda: stack([4, 4]), {"density": 0.1}, "need `ensemble="),
        (lambda: stack([4, 4]), {"keep_structure": True}, "need `ensemble="),
        (lambda: stack([4, 4]), {"activation": "gelu"}, "no stable critical point"),
    ],
)
def test_a_refused_model_is_unchanged(build, options, message):
    model = build()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=message):
        init.edge_of_chaos_(model, **{"activation": "tanh", **options})
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def structured(ensemble, **options):
    net = stack([FEATURES, 12, 12, CLASSES], nn.ReLU)
    init.edge_of_chaos_(net, "relu", ensemble=ensemble, generator=seeded(), **options)
    return net


def test_orthogonality_is_not_kept_in_silence():
    with pytest.warns(UserWarning, match="will not keep orthogonality"):
        structured("orthogonal", keep_structure=True)


@pytest.mark.parametrize("ensemble", ["block_sparse", "low_rank"])
def test_structure_survives_training_and_the_other_monitors_are_right(ensemble):
    net, twin, monitor = structured(ensemble, keep_structure=True), structured(ensemble), BoundsMonitor()
    net = copy.deepcopy(net)  # As `save_hyperparameters` and weight averaging do.
    initial = net[2].weight.detach().clone()
    torch.testing.assert_close(initial, twin[2].weight)
    fit(Classifier(net), monitor, gradient_clip_val=1.0)
    loaded = structured(ensemble, keep_structure=True)
    loaded.load_state_dict(net.state_dict())
    loaded(torch.zeros(1, FEATURES))
    twin.load_state_dict({name: getattr(loaded[int(name[0])], name[2:]) for name in twin.state_dict()})
    trained = twin[2].weight.detach()
    assert (trained - initial).abs().max() > 0.01
    if ensemble == "low_rank":
        assert torch.linalg.matrix_rank(trained) == 3
    else:
        assert torch.equal(trained != 0, initial != 0)
    assert_has(monitor.history[-1], all_values(twin))
    assert "cross_layer_alignment/net.0-net.2" in monitor.history[-1]
    assert "Skipped" not in said(monitor)
