"""Initialisers in the manner of `torch.nn.init`, whose wide networks all converge to the same Gaussian process."""

from lightning_bounds.gaussian.ensembles import block_sparse_, low_rank_, normal_, orthogonal_, uniform_
from lightning_bounds.gaussian.low_rank import LowRank
from lightning_bounds.gaussian.whole_model import edge_of_chaos_

__all__ = ["LowRank", "block_sparse_", "edge_of_chaos_", "low_rank_", "normal_", "orthogonal_", "uniform_"]
