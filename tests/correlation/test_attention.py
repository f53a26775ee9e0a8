"""Attention's value projection is paired with its output projection, however attention is written."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from lightning_bounds import cross_layer_penalty, layer_correlations
from tests.helpers.correlation import assert_pair
from tests.helpers.models import Function

WIDTH, HEADS, TOKENS = 6, 2, 3
X = torch.ones(2, TOKENS, WIDTH)
MIXES = {
    "fused kernel": lambda q, k, v: functional.scaled_dot_product_attention(q, k, v, is_causal=True),
    "matmul": lambda q, k, v: (q @ k.mT / 2).masked_fill(torch.eye(TOKENS).bool(), -torch.inf).softmax(-1) @ v,
    "einsum": lambda q, k, v: torch.einsum("bhij,bhjd->bhid", torch.einsum("bhid,bhjd->bhij", q, k).softmax(-1), v),
    "values on the left": lambda q, k, v: (v.mT @ (k @ q.mT).softmax(-2)).mT,
    "no softmax": lambda q, k, v: (q @ k.mT).relu() @ v,
}


def heads(x):
    return x.unflatten(-1, (-1, WIDTH // HEADS)).transpose(1, 2)


def joined(x):
    return x.transpose(1, 2).flatten(2)


@pytest.mark.parametrize("mix", MIXES)
def test_separate_projections(mix):
    def attend(x, value, query, key, output):
        return output(joined(MIXES[mix](*(heads(layer(x)) for layer in (query, key, value)))))

    value, *_, output = parts = [nn.Linear(WIDTH, WIDTH) for _ in range(4)]
    result = layer_correlations(Function(attend, *parts), X)
    assert_pair(result, "parts.0-parts.3", value.weight, output.weight.T)
    assert (list(result.alignment), list(result.skipped)) == (
        ["parts.0-parts.3"],
        ["parts.1-parts.3", "parts.2-parts.3"],
    )


@pytest.mark.parametrize("mix", MIXES)
@pytest.mark.parametrize("is_interleaved", [False, True])
def test_one_projection_for_queries_keys_and_values(mix, is_interleaved):
    def split(x):
        if is_interleaved:
            return x.unflatten(-1, (HEADS, -1)).transpose(1, 2).chunk(3, -1)
        return x.unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4).unbind()

    fused, output = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, 4)
    model = Function(lambda x, a, b: b(joined(MIXES[mix](*split(a(x))))), fused, output)
    rows = [6, 7, 8, 15, 16, 17] if is_interleaved else list(range(12, 18))
    result = layer_correlations(model, X)
    assert_pair(result, "parts.0-parts.1", fused.weight[rows], output.weight.T)
    assert cross_layer_penalty(model, X).item() == pytest.approx(result.alignment["parts.0-parts.1"], abs=1e-5)


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("source", ["self", "memory", "narrower memory"])
def test_multihead_attention(source, batch_first, need_weights):
    width = 4 if source == "narrower memory" else WIDTH
    attention = nn.MultiheadAttention(WIDTH, HEADS, batch_first=batch_first, kdim=width, vdim=width)

    def attend(x, part):
        x = x if batch_first else x.transpose(0, 1)
        memory = x if source == "self" else 2 * x[..., :width]
        return part(x, memory, memory, need_weights=need_weights)[0]

    result = layer_correlations(Function(attend, attention), X)
    (name,) = result.alignment
    values = attention.v_proj_weight if width != WIDTH else attention.in_proj_weight[2 * WIDTH :]
    assert name.endswith("-parts.0.out_proj")
    assert_pair(result, name, values, attention.out_proj.weight.T)


def test_a_value_head_that_several_query_heads_share():
    def attend(x, query, key, value, output):
        mixed = functional.scaled_dot_product_attention(*(heads(f(x)) for f in (query, key, value)), enable_gqa=True)
        return output(joined(mixed))

    *_, value, output = parts = nn.Linear(6, 12), nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(12, 5)
    result = layer_correlations(Function(attend, *parts), X)
    by_unit = output.weight.T.view(2, 2, 3, 5).transpose(1, 2).flatten(0, 1)
    assert_pair(result, "parts.2-parts.3", value.weight, by_unit)


def test_attention_across_channels_mixes_the_values_and_is_listed():
    def attend(x, value, output):
        return output(value(x) @ (value(x).mT @ value(x)).softmax(-1))

    result = layer_correlations(Function(attend, nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)), X)
    assert (result.alignment, result.skipped) == ({}, {"parts.0-parts.1": "their units are mixed on the way"})
