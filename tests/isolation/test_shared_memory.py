"""A cache in shared memory is read as it stands, and is not filled by a monitor's reading."""

import multiprocessing

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset

from lightning_bounds.isolation import worker
from lightning_bounds.sampling.loaders import reading

pytestmark = pytest.mark.skipif(not worker.can_fork(), reason="needs Linux")
SHARED = {
    "tensor": lambda: torch.zeros(4).share_memory_(),
    "array": lambda: torch.from_numpy(np.frombuffer(multiprocessing.RawArray("f", 4), np.float32)),
}


class Cached(Dataset):
    def __init__(self, values):
        self.values = values

    def __getitem__(self, index):
        if not self.values[index]:
            self.values[index] = index + 1
        return self.values[index]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", SHARED)
def test_reading_fills_only_its_own_view(kind, workers):
    cached = Cached(SHARED[kind]())
    cached.values[1] = 9
    # `list` hands on views of the cache itself.
    with reading(DataLoader(cached, num_workers=workers, collate_fn=list), [[0, 1, 2]]) as batches:
        assert [[value.item() for value in batch] for batch in batches] == [[1, 9, 3]]
    assert cached.values.tolist() == [0, 9, 0, 0]
