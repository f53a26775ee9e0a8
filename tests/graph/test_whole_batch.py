"""Models that cannot run on one row of their batch have correlations, and no bound per example."""

import pytest
import torch
from torch import nn

from lightning_bounds import UnsupportedModelError, layer_correlations, log10_lipschitz_bound, log10_measured_slope
from lightning_bounds.graph.capture import Network

NODES, WIDTH = 8, 8  # Equal, so that shapes cannot tell rows from features.
EDGES = torch.tensor([[0, 1, 2, 7, 5, 3, 4, 6], [1, 2, 0, 3, 5, 7, 6, 4]])


class TwoLayers(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.first, self.last, self.between = nn.Linear(6, WIDTH), nn.Linear(WIDTH, 5), between

    def forward(self, x, other):
        return self.last(self.between(self.first(x).relu(), other))


def wide(index):
    return index[:, None].expand(-1, WIDTH)


def sparse(edges, size):
    return torch.sparse_coo_tensor(edges, torch.ones(edges.shape[1]), (size, size), check_invariants=False)


@pytest.mark.parametrize(
    ("between", "other"),
    [
        (lambda h, e: torch.zeros_like(h).index_add(0, e[1], h[e[0]]), EDGES),
        (lambda h, e: torch.zeros_like(h).scatter_add_(0, wide(e[1]), h.index_select(0, e[0])), EDGES),
        (lambda h, e: h.scatter_reduce(0, wide(e[1]), h.gather(0, wide(e[0])), "amax"), EDGES),
        (lambda h, e: torch.zeros_like(h).index_put_((e[1],), h[e[0]], accumulate=True), EDGES),
        (lambda h, e: torch.sparse.mm(sparse(e, len(h)), h), EDGES),
        (lambda h, adjacency: adjacency @ h, sparse(EDGES, NODES)),
        (lambda h, adjacency: adjacency @ h, torch.rand(NODES, NODES)),
        (lambda h, state: torch.stack([h, state[-1]]).sum(0), torch.ones(3, NODES, WIDTH)),
    ],
)
def test_layers_pair_across_the_rows_and_bounds_are_refused(between, other):
    model, inputs = TwoLayers(between), (torch.randn(NODES, 6), other)
    found = layer_correlations(model, inputs)
    model.between = lambda h, _: h
    assert found == layer_correlations(model, inputs)
    assert list(found.alignment) == ["first-last"]
    model.between = between
    for function in (log10_lipschitz_bound, log10_measured_slope):
        with pytest.raises(UnsupportedModelError, match=r"does not run on a single example|could not be checked"):
            function(model, inputs)


@pytest.mark.parametrize(
    "between",
    [
        lambda h, e: h.index_add(1, e[1], h[e[0]]),
        lambda h, e: h[e[0]].index_select(1, e[1]),
        lambda h, e: h[e[0]] @ sparse(e, len(h)).to_dense(),
    ],
)
def test_layers_do_not_pair_where_the_data_mix_features(between):
    found = layer_correlations(TwoLayers(between), (torch.randn(NODES, 6), EDGES))
    assert (list(found.within_layer), found.alignment) == (["first", "last"], {})


def test_recurrent_state_and_a_square_mask_with_time_first():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn, self.layer = nn.GRU(4, 8, batch_first=True), nn.TransformerEncoderLayer(8, 2, 8)

        def forward(self, x, state, mask):
            return self.layer(self.rnn(x, state)[0].transpose(0, 1), mask)

    inputs = torch.randn(3, 5, 4), torch.zeros(1, 3, 8), torch.ones(5, 5).bool().triu(1)
    assert "layer.linear1-layer.linear2" in layer_correlations(Model(), inputs).alignment


def test_an_index_out_of_range_never_reaches_its_kernel():
    """On a GPU it would be a device-side assertion, after which training cannot go on."""
    raised = []

    def between(hidden, edges):
        try:
            return hidden.index_add(0, edges[1], hidden[edges[0]])
        except (IndexError, RuntimeError) as error:
            raised.append(error)
            raise

    assert Network(TwoLayers(between)).capture((torch.randn(NODES, 6), EDGES)).needs_whole_batch
    assert not raised
