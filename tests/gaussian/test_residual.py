"""`init.edge_of_chaos_` on residual networks: the warning, and the scaling of the branches."""

import warnings

import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional

from lightning_bounds import init
from tests.helpers.harness import training_state
from tests.helpers.models import Function
from tests.oracles.gaussian import stack

WIDTH = 32


class Sum(nn.Module):
    def __init__(self, *branches, skip=None):
        super().__init__()
        self.branches, self.skip = nn.ModuleList(branches), skip or nn.Identity()

    def forward(self, x):
        added = [branch(x) for branch in self.branches]
        return sum(added, self.skip(x))


def layer():
    return nn.Linear(WIDTH, WIDTH)


BLOCKS = {
    "one layer": lambda: Sum(nn.Sequential(nn.ReLU(), layer())),
    "activation last": lambda: Sum(nn.Sequential(layer(), nn.ReLU())),
    "two layers": lambda: Sum(nn.Sequential(nn.ReLU(), layer(), nn.ReLU(), layer())),
    "norm last": lambda: Sum(nn.Sequential(layer(), nn.ReLU(), layer(), nn.BatchNorm1d(WIDTH))),
    "norm first": lambda: Sum(nn.Sequential(nn.LayerNorm(WIDTH), layer(), nn.ReLU(), layer())),
    "parallel": lambda: Sum(nn.Sequential(nn.ReLU(), layer()), nn.Sequential(nn.ReLU(), layer())),
}


def network(kind, blocks):
    return nn.Sequential(
        nn.Linear(64, WIDTH), *(BLOCKS[kind]() for _ in range(blocks)), nn.ReLU(), nn.Linear(WIDTH, 10)
    )


def initialise_in_silence(model, activation="relu", **options):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        return init.edge_of_chaos_(model, activation, **options)


@pytest.mark.parametrize("has_example", [False, True])
@pytest.mark.parametrize("kind", BLOCKS)
def test_branches_are_warned_of_before_anything_changes(kind, has_example):
    model = network(kind, 2)
    before = training_state(model)
    with pytest.raises(UserWarning, match=r"in 1, 2\. chi = 1 describes a plain stack.*`scale_branches=True`"):
        initialise_in_silence(model, example_input=torch.ones(2, 64) if has_example else None)
    assert training_state(model) == before


class ResidualLayer(nn.Linear):
    def forward(self, x):
        return x + super().forward(x.relu())


def stem_block_and_head(x, block, stem, head):
    x = stem(x)
    return head((x + block(x.relu())).flatten(1))


WITHOUT_EXAMPLE = {
    "no forward": lambda: nn.ModuleDict({"net": network("one layer", 1)}),
    "transformer": lambda: nn.Sequential(nn.Embedding(5, 8), nn.TransformerEncoderLayer(8, 2, 16)),
    "resnet18": lambda: pytest.importorskip("torchvision").models.resnet18(),
    "subclass of a layer": lambda: nn.Sequential(layer(), ResidualLayer(WIDTH, WIDTH)),
    "stem registered late": lambda: Function(stem_block_and_head, layer(), nn.Linear(3, WIDTH), layer()),
    "head for one image size": lambda: Function(
        stem_block_and_head, nn.Conv2d(2, 2, 1), nn.Conv2d(1, 2, 1), nn.Linear(2 * 28 * 28, 3)
    ),
}


@pytest.mark.parametrize("name", WITHOUT_EXAMPLE)
def test_branches_are_found_without_an_example(name):
    model = WITHOUT_EXAMPLE[name]()
    with pytest.raises(UserWarning, match="residual branches"):
        initialise_in_silence(model)
    assert not any(module._forward_pre_hooks for module in model.modules())


def test_the_run_on_a_made_up_input_leaves_no_trace():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.net, self.calls = nn.Sequential(layer(), nn.BatchNorm1d(WIDTH)), 0

        def forward(self, x):
            self.calls += 1
            warnings.warn("A warning of the model's own.", stacklevel=1)
            return self.net(x + torch.randn_like(x))

    model, state = Counting(), torch.get_rng_state()
    initialise_in_silence(model, generator=torch.Generator())
    assert (model.calls, int(model.net[1].num_batches_tracked), model.training) == (0, 0, True)
    assert torch.equal(torch.get_rng_state(), state)


def test_other_sums_are_no_branches():
    class Towers(nn.Module):
        def __init__(self):
            super().__init__()
            self.left, self.right, self.position = layer(), layer(), nn.Parameter(torch.ones(WIDTH))

        def forward(self, a, b):
            joined = self.left(a) + self.right(b) + self.position
            return joined + joined.relu()

    initialise_in_silence(Towers(), example_input=(torch.ones(2, WIDTH), torch.ones(2, WIDTH)))
    for model in (Towers(), stack([4, 4, 4])):
        initialise_in_silence(model)


@pytest.mark.parametrize(
    ("kind", "factors"),
    [
        ("one layer", {"0.1": 1 / 4}),
        ("two layers", {"0.1": 1 / 2, "0.3": 1 / 2}),
        ("norm first", {"0.1": 1 / 2, "0.3": 1 / 2}),
        ("norm last", {"0.3": 1 / 4}),
        ("parallel", {"0.1": 1 / 8, "1.1": 1 / 8}),
    ],
)
def test_each_branch_shrinks_by_the_number_of_branches_and_nothing_else_changes(kind, factors, device):
    plain, scaled = (network(kind, 4).to(device) for _ in range(2))
    options = {"example_input": torch.ones(2, 64, device=device), "ensemble": "block_sparse"}
    with pytest.warns(UserWarning, match="residual"):
        init.edge_of_chaos_(plain, "tanh", generator=torch.Generator().manual_seed(0), **options)
    for _ in range(2):
        initialise_in_silence(
            scaled, "tanh", generator=torch.Generator().manual_seed(0), scale_branches=True, **options
        )
    for name, expected in plain.named_parameters():
        owner, _, attribute = name.partition(".branches.")[2].rpartition(".")
        factor = factors.get(owner, 1) if attribute == "weight" else 1 / (4 + 4 * (kind == "parallel"))
        torch.testing.assert_close(scaled.get_parameter(name), expected * (factor if owner in factors else 1))


def test_a_projection_on_the_skip_connection_is_not_scaled():
    model = nn.Sequential(*(Sum(stack([WIDTH] * 3, nn.ReLU), skip=layer()) for _ in range(9)))
    initialise_in_silence(model, scale_branches=True, example_input=torch.ones(2, WIDTH))
    variances = [WIDTH * part.weight.square().mean().item() for part in (model[4].skip, model[4].branches[0][2])]
    assert variances == pytest.approx([2, 2 / 9], rel=0.2)


def test_what_cannot_be_scaled_is_said():
    with pytest.raises(ValueError, match="`example_input`"):
        init.edge_of_chaos_(network("one layer", 2), "relu", scale_branches=True)
    bare = Sum(nn.Sequential(layer(), nn.LayerNorm(WIDTH, elementwise_affine=False)))
    for model in (bare, nn.TransformerEncoderLayer(WIDTH, 2, 16, batch_first=True)):
        with pytest.warns(UserWarning, match="such as attention or a norm without weights"):
            init.edge_of_chaos_(model, "relu", scale_branches=True, example_input=torch.ones(2, 3, WIDTH))


@pytest.mark.filterwarnings("ignore:The model has residual branches")
@pytest.mark.parametrize("kind", [pytest.param(k, marks=[pytest.mark.slow] * (k != "one layer")) for k in BLOCKS])
def test_a_hundred_scaled_blocks_train(kind):
    """`-s` prints the variance's growth over the blocks, and the accuracy on digits that were held out."""
    digits, found = load_digits(), {}
    x, y = functional.layer_norm(torch.tensor(digits.data).float(), (64,)), torch.tensor(digits.target)
    for is_scaled in (False, True):
        model = network(kind, 100)
        init.edge_of_chaos_(model, "relu", scale_branches=is_scaled, example_input=x[:2])
        with torch.no_grad():
            growth = float(model[:-2](x[:64]).double().square().mean() / model[0](x[:64]).square().mean())
        rate = 0.5 / sum(len(block.branches) for block in model[1:-2])  # The branches' updates add up.
        optimizer = torch.optim.SGD(model.parameters(), lr=rate, momentum=0.9, foreach=True)
        for batch in torch.randint(1400, (150, 64)):
            optimizer.zero_grad()
            if not (loss := functional.cross_entropy(model(x[batch]), y[batch])).isfinite():
                break
            loss.backward()
            optimizer.step()
        with torch.no_grad():
            found[is_scaled] = growth, float((model(x[1400:]).argmax(1) == y[1400:]).float().mean())
    print(f"\n{kind}: unscaled {found[False]}, scaled {found[True]}")
    assert 0.5 < found[True][0] < 2
    assert found[True][1] > 0.75
    assert "norm" in kind or (found[False][0] > 1e20 and found[False][1] < 0.2)
