import torch

from lightning_bounds.correlation.estimators import IndexedRows


def all_rows(matrix):
    return IndexedRows(matrix, torch.arange(len(matrix)))
