"""A data set in memory whose batches are one slice, which is several times faster than collating examples."""

from typing import Any

from torch import Tensor
from torch.utils.data import TensorDataset


class Sliced(TensorDataset):
    """Its loaders need `collate_fn=as_it_is`."""

    def __getitems__(self, indices: list[int]) -> list[Tensor]:
        return [tensor[indices] for tensor in self.tensors]


def as_it_is(batch: Any) -> Any:
    return batch
