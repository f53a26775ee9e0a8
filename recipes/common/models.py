"""The recipes' networks, and an ordinary LightningModule that knows nothing of the monitors."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, Literal

import lightning
import torch
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn

from common.options import RecipeError

ModelName = Literal[
    "mlp", "small-mlp", "cnn", "small-resnet", "resnet18", "resnet50", "pretrained-resnet18", "pretrained-resnet50"
]
OptimizerName = Literal["adam", "sgd"]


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


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.first, self.first_norm = nn.Conv2d(inputs, outputs, 3, 2, 1, bias=False), nn.BatchNorm2d(outputs)
        self.second, self.second_norm = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)
        self.shortcut = nn.Sequential(nn.Conv2d(inputs, outputs, 1, 2, bias=False), nn.BatchNorm2d(outputs))

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.first_norm(self.first(x)).relu()
        return torch.relu(self.second_norm(self.second(hidden)) + self.shortcut(x))


def small_resnet(shape: torch.Size, classes: int) -> nn.Module:
    stem = nn.Conv2d(shape[0], 16, 3, 2, 1, bias=False), nn.BatchNorm2d(16), nn.ReLU()
    return nn.Sequential(
        *stem, Block(16, 32), Block(32, 64), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, classes)
    )


def resnet(name: str, shape: torch.Size, classes: int) -> nn.Module:
    import torchvision

    net: nn.Module = torchvision.models.get_model(name, num_classes=classes)
    net.conv1 = nn.Conv2d(shape[0], 64, 7, stride=2, padding=3, bias=False)
    return net


class Normalized(nn.Module):
    """Takes pixels in [0, 1] to the scale of a pretrained network. A grey image becomes three channels."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.std


def pretrained_resnet(name: str, shape: torch.Size, classes: int, image_size: int) -> nn.Module:
    """timm's ImageNet weights, on images scaled to `image_size`. Their last layer is kept only for 1,000 classes."""
    try:
        import timm

        net: Any = timm.create_model(f"{name}.a1_in1k", pretrained=True, num_classes=classes)
    except ImportError as error:
        raise RecipeError("A pretrained ResNet needs timm. Install it with `pip install timm`.") from error
    except (OSError, RuntimeError) as error:
        raise RecipeError(
            f"The weights timm/{name}.a1_in1k could not be loaded from Hugging Face ({error}). Without a network, "
            "copy them into the cache that HF_HOME names."
        ) from error
    resize = nn.Identity() if shape[1:] == (image_size, image_size) else nn.Upsample(image_size, mode="bilinear")
    return nn.Sequential(resize, Normalized(net.pretrained_cfg["mean"], net.pretrained_cfg["std"]), net)


def build(name: ModelName, shape: torch.Size, classes: int, image_size: int = 32) -> nn.Module:
    """Only a pretrained network scales its images to `image_size`."""
    if name.startswith("pretrained-"):
        return pretrained_resnet(name.removeprefix("pretrained-"), shape, classes, image_size)
    own: dict[str, Callable[[torch.Size, int], nn.Module]] = {
        "mlp": mlp,
        "small-mlp": partial(mlp, width=128),
        "cnn": cnn,
        "small-resnet": small_resnet,
    }
    return own[name](shape, classes) if name in own else resnet(name, shape, classes)


def new_optimizer(name: OptimizerName, net: nn.Module, learning_rate: float, **options: Any) -> torch.optim.Optimizer:
    if name == "sgd":
        return torch.optim.SGD(net.parameters(), lr=learning_rate, momentum=0.9, **options)
    return torch.optim.Adam(net.parameters(), lr=learning_rate, **options)


@torch.no_grad()
def logits_of(net: nn.Module, batches: Iterable[Tensor], device: torch.device) -> Tensor:
    """The network's outputs in eval mode, on the CPU. It is moved to `device`, since Lightning leaves it on the CPU."""
    net.to(device).eval()
    return torch.cat([net(images.to(device)) for images in batches]).cpu()


class Classifier(lightning.LightningModule):
    def __init__(self, net: nn.Module, learning_rate: float = 1e-3, optimizer: OptimizerName = "adam") -> None:
        super().__init__()
        self.net = net
        self.learning_rate = learning_rate
        self._optimizer_name = optimizer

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
        return new_optimizer(self._optimizer_name, self, self.learning_rate)
