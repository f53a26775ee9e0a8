"""Data and modules for recipes that train hundreds of small runs, where collating and logging would take most time."""

from functools import partial
from typing import Any

import lightning
import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from common import models
from common.data import Splits


class Sliced(TensorDataset):
    """A batch is one slice. Its loaders need `collate_fn=as_it_is`."""

    def __getitems__(self, indices: list[int]) -> list[Tensor]:
        rows = torch.tensor(indices)
        return [tensor.index_select(0, rows) for tensor in self.tensors]


def as_it_is(batch: Any) -> Any:
    return batch


class SilentClassifier(lightning.LightningModule):
    """Trains without logging or validating."""

    def __init__(self, net: nn.Module, optimizer: models.OptimizerName, learning_rate: float) -> None:
        super().__init__()
        self.net = net
        self._new_optimizer = partial(models.new_optimizer, optimizer, learning_rate=learning_rate, fused=True)

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self._new_optimizer(self.net)


class SmallMlp(SilentClassifier):
    """The module of the default network. Its stored supersample records are recognised by this name."""


def new_module(
    model: models.ModelName, splits: Splits, image_size: int, optimizer: models.OptimizerName, learning_rate: float
) -> SilentClassifier:
    net = models.build(model, splits.shape, len(splits.class_names), image_size)
    return (SmallMlp if model == "small-mlp" else SilentClassifier)(net, optimizer, learning_rate)


def loader_options(model: models.ModelName, size: int, batch_size: int) -> dict[str, Any]:
    """For a loader of `size` examples of a `Sliced`. BatchNorm cannot train on a last batch of one example."""
    return {"collate_fn": as_it_is, "drop_last": size > 1 and size % batch_size == 1 and not model.endswith("mlp")}
