"""A mean over a padding mask is bounded for every mask. The oracle tries them all."""

import itertools
import math

import pytest
import torch
from torch import nn

from lightning_bounds import (
    CannotMeasureError,
    UnsupportedModelError,
    certified_accuracy,
    log10_lipschitz_bound,
    log10_measured_slope,
    log10_path_metric_bound,
    log10_path_norm,
)
from lightning_bounds.graph.capture import Network
from lightning_bounds.graph.inputs import Arguments
from lightning_bounds.program.concrete import run_batch
from lightning_bounds.program.lowering import lower

LENGTH = 3
MASKS = torch.tensor(list(itertools.product([1, 0], repeat=LENGTH)))
POSITION_GAINS = torch.tensor([[1.0], [4.0], [2.0]])


class Pooled(nn.Module):
    """With positive weights and inputs it is linear, so its Lipschitz constant for a mask is its gradient's sum."""

    def __init__(self, pool):
        super().__init__()
        self.first, self.last, self.pool = nn.Linear(2, LENGTH), nn.Linear(LENGTH, 2), pool
        for parameter in self.parameters():
            nn.init.uniform_(parameter, 0.1, 1.0)

    def forward(self, x, mask):
        return self.last(self.pool(self.first(x).relu() * POSITION_GAINS, mask))


def expanded(h, m):
    m = m.unsqueeze(-1).expand(h.size()).float()
    return torch.sum(h * m, 1) / torch.clamp(m.sum(1), min=1e-9)


POOLS = [
    lambda h, m: (h * m[..., None]).sum(1) / m.sum(1, keepdim=True).clamp(min=1),
    lambda h, m: (m[..., None] * h).sum(1) / (m.sum(1)[:, None] + 1e-8),
    lambda h, m: (h * m[..., None]).sum(-2) / m.sum(-1, keepdim=True),
    lambda h, m: h.masked_fill(m[..., None] == 0, 0).sum(1) / m.float().sum(1, keepdim=True).clamp_min(1),
    lambda h, m: h.masked_fill(~m.bool()[..., None], 0.0).sum(1) / (m != 0).sum(1, keepdim=True),
    lambda h, m: torch.where(m[..., None] > 0, h, 0.0).sum(1) / torch.max(m.sum(1, keepdim=True), torch.ones(1)),
    lambda h, m: torch.where(m.bool()[..., None], torch.zeros_like(h), h).sum(1) / (1 - m.float()).sum(1)[:, None],
    lambda h, m: (h.mT * m[:, None]).sum(2, keepdim=True).squeeze(2) / m.sum(1, keepdim=True),
    lambda h, m: (h * (m / m.sum(1, keepdim=True).clamp(min=1))[..., None]).sum(1),
    lambda h, m: (h * m[..., None] / m.sum(1)[:, None, None]).sum(1),
    expanded,
]


@pytest.mark.parametrize("dtype", [torch.bool, torch.long, torch.float32])
@pytest.mark.parametrize("pool", POOLS)
def test_the_bound_is_the_steepest_slope_over_all_masks(pool, dtype):
    model, masks = Pooled(pool), MASKS.to(dtype)
    x = torch.rand(len(masks), LENGTH, 2).requires_grad_()
    outputs = model(x, masks)
    is_defined = outputs.isfinite().all(1)
    steepest = torch.autograd.grad(outputs.sum(), x)[0].sum((1, 2))[is_defined].max().item()
    bound = log10_lipschitz_bound(model, (x, masks))
    assert 10**bound == pytest.approx(steepest, rel=1e-5)
    assert log10_measured_slope(model, (x[is_defined], masks[is_defined])) <= bound
    assert bound <= log10_path_norm(model, (x, masks))
    graph = Network(model).capture((x, masks))
    (found,) = run_batch(graph, lower(graph), Arguments((x, masks), {}), torch.float32)
    torch.testing.assert_close(found[:, 0], outputs, equal_nan=True)


@pytest.mark.parametrize(
    "pool",
    [
        lambda h, m: h.sum(1) / (m.sum(1, keepdim=True) + 1e-8),
        lambda h, m: (h * m[..., None]).sum(1) / (m == 0).sum(1, keepdim=True),
        lambda h, m: (h * m[..., None]).sum(1) / m[:, 1:].sum(1, keepdim=True),
        lambda h, m: (h * m[:, :1, None]).sum(1) / m.sum(1, keepdim=True),
        lambda h, m: (h * m[:, None]).sum(1) / m.sum(1, keepdim=True),
        lambda h, m: (h * m[..., None]).sum(1) / m.sum(1, keepdim=True).clamp(min=1, max=2),
        lambda h, m: (h * m[..., None]).sum(1) / (m.sum(1, keepdim=True) - 0.99),
        lambda h, m: (h * m[..., None]).sum(1) / (m.sum(1, keepdim=True) + -0.99),
        lambda h, m: (h * m[..., None]).sum(1) / m.sum(1, keepdim=True).bool(),
        lambda h, m: h.masked_fill(m[..., None] == 0, 5).sum(1) / m.sum(1, keepdim=True),
        lambda h, m: (h * (h > 1)).sum(1) / (h > 1).sum(1),
        lambda h, m: (h * h).sum(1) / h.sum(1),
    ],
)
@pytest.mark.parametrize("dtype", [torch.bool, torch.long, torch.float32])
def test_a_quotient_that_is_no_mean_is_refused(pool, dtype):
    with pytest.raises(UnsupportedModelError, match=r"aten\.div"):
        log10_lipschitz_bound(Pooled(pool), (torch.rand(2, LENGTH, 2), MASKS[:2].to(dtype)), input_bound=1.0)


def test_a_mask_with_other_values_is_refused_in_any_row_and_any_batch():
    model, x, labels = Pooled(POOLS[2]), torch.rand(2, LENGTH, 2), torch.zeros(2).long()
    good, bad = MASKS[:2].float(), torch.tensor([[1.0, 1.0, 0.0], [1.0, -0.99, 0.0]])
    with pytest.raises(UnsupportedModelError, match="mask of 0 and 1"):
        log10_lipschitz_bound(model, (x, bad))
    with pytest.raises(CannotMeasureError, match="other values than 0 and 1"):
        certified_accuracy(model, [((x, good), labels), ((x, bad), labels)], 0.1)


def test_a_mask_that_the_bound_would_move_is_refused():
    class MaskFirst(Pooled):
        def forward(self, mask, x):
            return super().forward(x, mask)

    with pytest.raises(UnsupportedModelError, match="pass the mask later"):
        log10_lipschitz_bound(MaskFirst(POOLS[0]), (MASKS.float(), torch.rand(len(MASKS), LENGTH, 2)))


class OnTokens(nn.Module):
    def __init__(self, pool):
        super().__init__()
        self.table, self.pool = nn.Embedding(5, 4), pool

    def forward(self, tokens, mask):
        return self.pool(self.table(tokens), tokens, mask)


@pytest.mark.parametrize(
    "pool",
    [
        lambda h, tokens, _: (h * (tokens[..., None] != 0)).sum(1) / (~(tokens == 0)).sum(1, keepdim=True),
        lambda h, _, mask: expanded(h, mask),
    ],
)
def test_a_model_on_tokens_is_bounded_from_its_embedding(pool):
    inputs = torch.tensor([[3, 4, 0], [1, 0, 0]]), torch.tensor([[1.0, 1.0, 0.0], [1.0, 0.0, 0.0]])
    assert 10 ** log10_lipschitz_bound(OnTokens(pool), inputs) == pytest.approx(4)
    assert 10 ** log10_measured_slope(OnTokens(pool), inputs) == pytest.approx(4, rel=1e-5)


def test_tokens_that_happen_to_be_0_and_1_are_no_mask():
    model = OnTokens(lambda h, tokens, _: (h * (tokens[..., None] != 0)).sum(1) / (tokens == 1).sum(1, keepdim=True))
    with pytest.raises(UnsupportedModelError, match=r"aten\.div"):
        log10_lipschitz_bound(model, (MASKS, MASKS))


def test_the_bound_in_the_weights_holds_for_every_mask():
    first, second = Pooled(POOLS[0]), Pooled(POOLS[0])
    inputs = torch.ones(len(MASKS), LENGTH, 2), MASKS.bool()
    change = (first(*inputs) - second(*inputs)).abs().sum(1).max().item()
    assert math.log10(change) <= log10_path_metric_bound(first, second, inputs)
