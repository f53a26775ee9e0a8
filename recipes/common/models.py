"""The recipes' networks, and an ordinary LightningModule that knows nothing of the monitors."""

from typing import Literal

import lightning
import torch
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn

ModelName = Literal["mlp", "cnn", "resnet18"]


def mlp(shape: torch.Size, classes: int, width: int = 256) -> nn.Module:
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(shape.numel(), width),
        nn.ReLU(),
        nn.Linear(width, width),
        nn.ReLU(),
        nn.Linear(width, classes),
    )


def cnn(shape: torch.Size, classes: int) -> nn.Module:
    channels, height, width = shape
    return nn.Sequential(
        *(nn.Conv2d(channels, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(32 * (height // 4) * (width // 4), 128), nn.ReLU(), nn.Dropout(0.2)),
        nn.Linear(128, classes),
    )


def resnet18(shape: torch.Size, classes: int) -> nn.Module:
    import torchvision

    net: nn.Module = torchvision.models.resnet18(num_classes=classes)
    net.conv1 = nn.Conv2d(shape[0], 64, 7, stride=2, padding=3, bias=False)
    return net


def build(name: ModelName, shape: torch.Size, classes: int) -> nn.Module:
    return (
        cnn(shape, classes)
        if name == "cnn"
        else resnet18(shape, classes)
        if name == "resnet18"
        else mlp(shape, classes)
    )


class Classifier(lightning.LightningModule):
    def __init__(self, net: nn.Module, learning_rate: float = 1e-3) -> None:
        super().__init__()
        self.net = net
        self.learning_rate = learning_rate

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        images, labels = batch
        loss = nn.functional.cross_entropy(self.net(images), labels)
        self.log("loss/train", loss, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> None:
        images, labels = batch
        logits = self.net(images)
        self.log("loss/validation", nn.functional.cross_entropy(logits, labels))
        self.log("accuracy/validation", (logits.argmax(1) == labels).float().mean(), prog_bar=True)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        return torch.optim.Adam(self.parameters(), lr=self.learning_rate)
