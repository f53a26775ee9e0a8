import torch

from lightning_bounds.correlation.estimators import IndexedRows


def all_rows(matrix):
    return IndexedRows(matrix, torch.arange(len(matrix)))


def defined(statistic):
    """An estimator's result as a float, or None where it is undefined."""
    return None if statistic.isnan() else statistic.item()
