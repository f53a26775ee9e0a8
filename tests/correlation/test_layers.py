import math
import statistics

import pytest
import torch
import torchvision
from torch import nn
from torch.nn.utils import parametrizations, prune

from lightning_bounds import CannotMeasureError, layer_correlations
from lightning_bounds.correlation import batches, estimators
from tests.helpers.correlation import all_rows, assert_pair, defined
from tests.helpers.models import Function
from tests.oracles import correlation as oracle

_COSINE_ROUNDING = 1e-7  # All that an orthogonal layer's cosines consist of.


def alignment(incoming, outgoing):
    return defined(estimators.alignment(all_rows(incoming), all_rows(outgoing)).value)


def comparable(result, field):
    values = getattr(result, field)
    return values if field in ("skipped", "redundant") else pytest.approx(values, rel=1e-5, abs=_COSINE_ROUNDING)


def within_layer(weight):
    layer = nn.Linear(*weight.T.shape, bias=False)
    layer.weight.data = weight
    return layer_correlations(layer, weight[:1]).within_layer.get("(Linear)")


@pytest.mark.parametrize("seed", range(5))
def test_dense_layers(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(5, 7), nn.BatchNorm1d(7), nn.GELU(), nn.Dropout(), nn.Linear(7, 3))
    result = layer_correlations(model, torch.zeros(2, 5))
    assert_pair(result, "0-4", model[0].weight, model[4].weight.T)
    expected = {name: oracle.mean_absolute_cosine(model[int(name)].weight.detach()) for name in "04"}
    assert result.within_layer == pytest.approx(expected, abs=1e-6)


def test_convolutions_pooling_and_flattening():
    model = nn.Sequential(
        nn.Conv2d(2, 5, 3),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(2),
        nn.ConvTranspose2d(5, 6, 2),
        nn.Flatten(),
        nn.Linear(54, 4),
    )
    result = layer_correlations(model, torch.zeros(1, 2, 6, 6))
    assert_pair(result, "0-3", model[0].weight, model[3].weight)
    assert_pair(result, "3-5", model[3].weight.transpose(0, 1), model[5].weight.view(4, 6, 9).transpose(0, 1))
    per_channel = [oracle.mean_absolute_cosine(model[0].weight.detach()[:, channel].flatten(1)) for channel in range(2)]
    assert result.within_layer["0"] == pytest.approx(statistics.fmean(per_channel), abs=1e-6)


def test_channels_last_flattening_and_a_shuffle_are_followed():
    conv, head = nn.Conv1d(2, 6, 1), nn.Linear(12, 3)
    model = Function(lambda x, a, b: b(a(x).flip(1).transpose(1, 2).flatten(1)), conv, head)
    result = layer_correlations(model, torch.zeros(1, 2, 2))
    assert_pair(result, "parts.0-parts.1", conv.weight, head.weight.view(3, 2, 6).permute(2, 0, 1).flip(0))
    assert result.within_layer["parts.0"] == pytest.approx(
        oracle.mean_absolute_cosine(conv.weight.detach()[..., 0]), abs=1e-6
    )


def test_after_concatenation_the_deepest_layer_is_paired_on_its_own_columns():
    last, shallow, first, deep = nn.Linear(9, 3), nn.Linear(3, 4), nn.Linear(3, 4), nn.Linear(4, 5)
    model = Function(
        lambda x, *parts: last(torch.cat([deep(first(x)), shallow(x)][::-1], 1)), last, shallow, first, deep
    )
    result = layer_correlations(model, torch.zeros(1, 3))
    assert list(result.pearson) == ["parts.2-parts.3", "parts.3-parts.0"]
    assert_pair(result, "parts.3-parts.0", deep.weight, last.weight.T[4:])


def test_of_two_equally_deep_layers_the_later_is_paired():
    model = Function(lambda x, a, b, c: c(b(x) + a(x)), nn.Linear(3, 4), nn.Linear(3, 4), nn.Linear(4, 2))
    result = layer_correlations(model, torch.zeros(1, 3))
    assert list(result.pearson) == ["parts.0-parts.2"]
    assert result.skipped == {"parts.1-parts.2": "the second is paired with another layer"}


@pytest.mark.parametrize(
    "mixing",
    [
        lambda x: x.cumsum(1),
        lambda x: x.softmax(1),
        lambda x: nn.functional.max_pool1d(x, 3, 1, 1),
        lambda x: x.sort().values,
    ],
)
def test_layers_are_not_paired_across_an_operation_that_mixes_units(mixing):
    model = nn.Sequential(nn.Linear(3, 6), Function(mixing), nn.Linear(6, 2))
    result = layer_correlations(model, torch.zeros(1, 3))
    assert (result.pearson, result.skipped) == ({}, {"0-2": "their units are mixed on the way"})


def test_resnet18_has_twenty_pairs():
    result = layer_correlations(torchvision.models.resnet18(), torch.zeros(1, 3, 32, 32))
    assert (len(result.within_layer), len(result.alignment)) == (21, 20)
    assert {"layer1.1.conv2-layer2.0.downsample.0", "layer2.0.conv2-layer2.1.conv1", "layer4.1.conv2-fc"} < set(
        result.alignment
    )
    assert max(map(abs, result.alignment.values())) < 0.1


def test_transformer_blocks_and_data_dependent_models():
    block = nn.TransformerEncoderLayer(8, 2, 6, batch_first=True)
    result = layer_correlations(Function(lambda x, part: part(x if x.sum() > 0 else -x), block), torch.ones(1, 3, 8))
    assert_pair(result, "parts.0.linear1-parts.0.linear2", block.linear1.weight, block.linear2.weight.T)
    assert list(result.within_layer) == [
        f"parts.0.{n}" for n in ("self_attn.in_proj", "self_attn.out_proj", "linear1", "linear2")
    ]


def test_grouped_convolutions_are_skipped_and_listed():
    model = nn.Sequential(nn.Conv1d(4, 4, 1), nn.Conv1d(4, 4, 3, groups=4), nn.Conv1d(4, 4, 1))
    result = layer_correlations(model, torch.zeros(1, 4, 5))
    assert result.alignment == {}
    assert result.skipped["0-1"] == result.skipped["1-2"] == "grouped convolution"


def test_effective_weights_are_read_after_pruning_and_parametrization():
    model = nn.Sequential(
        prune.random_unstructured(nn.Linear(6, 5), "weight", 0.2), parametrizations.weight_norm(nn.Linear(5, 3))
    )
    model[0].weight_orig.data.normal_()
    assert_pair(
        layer_correlations(model, torch.zeros(1, 6)),
        "0-1",
        model[0].weight_orig * model[0].weight_mask,
        model[1].weight.T,
    )


def test_alignment_ignores_order_scale_and_dead_units():
    incoming, outgoing = torch.randn(2, 20, 6)
    order, scales = torch.randperm(20), 10 ** torch.linspace(-12, 12, 20)[:, None]
    changed = [
        torch.cat([(incoming * scales)[order], torch.zeros(1, 6)]),
        torch.cat([(outgoing / scales)[order], torch.ones(1, 6)]),
    ]
    assert alignment(*changed) == pytest.approx(alignment(incoming, outgoing), abs=1e-6)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_undefined_statistics_have_no_value(dtype):
    orthogonal, generic = nn.init.orthogonal_(torch.empty(32, 64)).to(dtype), torch.randn(32, 64).to(dtype)
    assert alignment(orthogonal, generic) is None
    assert alignment(generic, generic) == pytest.approx(1)
    assert alignment(generic[:3], generic[:3]) is None
    assert all(
        map(torch.isnan, estimators.pearson_and_cosine(all_rows(torch.full_like(generic, 0.1)), all_rows(generic)))
    )
    assert within_layer(generic[:, :1]) is None
    assert within_layer(torch.zeros_like(generic)) is None


def test_independent_weights_read_as_chance():
    values = [alignment(*torch.randn(2, 50, 30)) for _ in range(200)]
    assert abs(statistics.fmean(values)) < 0.01
    assert statistics.stdev(values) == pytest.approx(1.5 / 50, rel=0.25)
    within = within_layer(torch.randn(3000, 200))
    assert within == pytest.approx(math.sqrt(2 / (math.pi * 200)), rel=0.01)


def test_no_layers_and_nan_weights_are_refused():
    with pytest.raises(CannotMeasureError, match="no linear layer"):
        layer_correlations(nn.ReLU(), torch.zeros(1, 3))
    model = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2))
    model[1].weight.data[0, 0] = math.nan
    with pytest.raises(CannotMeasureError, match="`1` contains NaN"):
        layer_correlations(model, torch.zeros(1, 3))


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize(("inputs", "units"), [(1, 3), (3, 1), (3, 20)])
def test_a_weight_that_is_not_finite_is_refused_wherever_it_is(inputs, units, bad, monkeypatch):
    monkeypatch.setattr(estimators, "MAX_UNITS", 6)
    for unit in range(0, units, 4):
        layer = nn.Linear(inputs, units)
        layer.weight.data[unit, 0] = bad
        with pytest.raises(CannotMeasureError, match="`0` contains NaN"):
            layer_correlations(nn.Sequential(layer), torch.zeros(1, inputs))


def test_the_size_of_the_blocks_changes_nothing(monkeypatch):
    model = nn.Sequential(nn.Conv1d(3, 6, 3), nn.Flatten(), nn.Linear(12, 7), nn.Linear(7, 9))
    model[2].weight.data[1] = 0
    whole = layer_correlations(model, torch.zeros(1, 3, 4))
    monkeypatch.setattr(estimators, "_BLOCK_ENTRIES", 16)
    monkeypatch.setattr(estimators, "_STRIP_ROWS", 4)
    for name, values in vars(layer_correlations(model, torch.zeros(1, 3, 4))).items():
        assert values == comparable(whole, name)


def test_small_layers_read_the_same_together_as_alone(monkeypatch):
    convolutions = [nn.Conv1d(6, 6, size, groups=groups) for size, groups in ((3, 2), (3, 2), (1, 1), (2, 1), (2, 1))]
    linears = [nn.Linear(6 + index % 4, 6 + (index + 1) % 4) for index in range(36)]
    model = nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(12, 6), *linears, nn.Linear(6, 2))
    linears[1].weight.data[1:4] = 0
    linears[3].weight.data.fill_(0.5)
    nn.init.orthogonal_(linears[5].weight)
    together = layer_correlations(model, torch.zeros(1, 6, 8))
    assert len(together.alignment) > batches._BATCH_SIZE
    monkeypatch.setattr(batches, "_BATCH_SIZE", 1)
    for name, values in vars(layer_correlations(model, torch.zeros(1, 6, 8))).items():
        assert values == comparable(together, name)
        assert list(values) == list(getattr(together, name))


def test_a_wide_layer_is_read_on_a_fixed_sample_of_its_units(monkeypatch):
    monkeypatch.setattr(estimators, "MAX_UNITS", 6)
    model = nn.Sequential(nn.Linear(4, 20), nn.Linear(20, 3))
    state = torch.get_rng_state()
    result = layer_correlations(model, torch.zeros(1, 4))
    assert torch.equal(state, torch.get_rng_state())
    torch.manual_seed(1)
    incoming, outgoing = (side.detach()[estimators.sample_units(20)] for side in (model[0].weight, model[1].weight.T))
    assert_pair(result, "0-1", incoming, outgoing)
    assert result.within_layer["0"] == pytest.approx(oracle.mean_absolute_cosine(incoming), abs=1e-6)
    cosine = oracle.mean_column_cosine(incoming, outgoing)
    assert result.cross_layer_kl["0-1"] == pytest.approx(-20 / 2 * math.log(1 - cosine**2))


@pytest.mark.parametrize("scale", [1.0, 1e-30, 1e30, 0.0])
def test_many_units_read_the_same_in_float32(scale):
    incoming = torch.randn(300, 400)
    outgoing = incoming + torch.randn(300, 400)
    incoming[7] *= scale
    exact = alignment(incoming.double(), outgoing.double())
    assert alignment(incoming, outgoing) == pytest.approx(exact, abs=1e-6)
    assert alignment(nn.init.orthogonal_(incoming), outgoing) is None


def test_rows_read_whole_keep_their_gradient():
    source = torch.randn(4, 3, 2, requires_grad=True)
    whole = estimators.IndexedRows(source, torch.tensor([[3, 0], [1, 2]])).whole()
    assert torch.equal(whole, torch.stack([source[[3, 0]].flatten(), source[[1, 2]].flatten()]))
    assert whole.requires_grad
