"""Data and a module for recipes that train hundreds of small runs, where collating and logging would take most time."""

from typing import Any

import lightning
import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from common.models import mlp


class Sliced(TensorDataset):
    """A batch is one slice. Its loaders need `collate_fn=as_it_is`."""

    def __getitems__(self, indices: list[int]) -> list[Tensor]:
        rows = torch.tensor(indices)
        return [tensor.index_select(0, rows) for tensor in self.tensors]


def as_it_is(batch: Any) -> Any:
    return batch


class SmallMlp(lightning.LightningModule):
    def __init__(self, shape: torch.Size, classes: int) -> None:
        super().__init__()
        self.net = mlp(shape, classes, width=128)

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=3e-3, fused=True)
