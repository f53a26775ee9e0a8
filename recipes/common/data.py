"""Image data sets with pixels in [0, 1], split into training, validation and test."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset

from common.options import RecipeError

DatasetName = Literal["digits", "fashion-mnist", "mnist", "cifar10", "cifar100", "folder"]

_TORCHVISION = {"fashion-mnist": "FashionMNIST", "mnist": "MNIST", "cifar10": "CIFAR10", "cifar100": "CIFAR100"}
_DEBIAN_FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
_VALIDATION_EXAMPLES = 5000


@dataclass(frozen=True)
class Splits:
    """Digits and image folders have no test split of their own, so theirs is the validation split."""

    train: Subset[Any]
    validation: Subset[Any]
    test: Subset[Any]
    class_names: list[str]

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self.train[0][0].shape)

    def loaders(self, batch_size: int, workers: int = 0) -> tuple[DataLoader[Any], DataLoader[Any]]:
        # BatchNorm cannot train on a last batch of one example.
        drop_last = len(self.train) % batch_size == 1
        return (
            DataLoader(self.train, batch_size, shuffle=True, drop_last=drop_last, num_workers=workers),
            DataLoader(self.validation, batch_size, num_workers=workers),
        )


def as_tensors(split: Subset[Any]) -> tuple[torch.Tensor, torch.Tensor]:
    images, labels = next(iter(DataLoader(split, len(split))))
    return images, labels


def _split(data: Any, held_out: int, class_names: list[str], test: Dataset[Any] | None = None) -> Splits:
    order = torch.randperm(len(data), generator=torch.Generator().manual_seed(0)).tolist()
    validation = Subset(data, order[:held_out])
    whole_test = validation if test is None else Subset(test, range(len(test)))  # type: ignore[arg-type]
    return Splits(Subset(data, order[held_out:]), validation, whole_test, class_names)


def _digits() -> Splits:
    from sklearn.datasets import load_digits

    digits = load_digits()
    data = TensorDataset(torch.tensor(digits.images).float()[:, None] / 16, torch.tensor(digits.target))
    names = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
    return _split(data, len(data) // 2, names)


def _from_torchvision(name: str, folder: Path) -> Splits:
    from torchvision import datasets

    raw = folder / "FashionMNIST" / "raw"
    if name == "fashion-mnist" and not raw.exists() and _DEBIAN_FASHION_MNIST.is_dir():
        raw.mkdir(parents=True)
        for archive in _DEBIAN_FASHION_MNIST.glob("*.gz"):
            datasets.utils.extract_archive(str(archive), str(raw))
    try:
        parts = [getattr(datasets, _TORCHVISION[name])(folder, train=train, download=True) for train in (True, False)]
    except (OSError, RuntimeError) as error:
        debian = ", or install Debian's dataset-fashion-mnist" if name == "fashion-mnist" else ""
        raise RecipeError(
            f"{name} is not in {folder} and could not be downloaded ({str(error).splitlines()[0]}). Fetch it with "
            f"torchvision.datasets.{_TORCHVISION[name]}(root, download=True) and pass that root as --data_dir{debian}."
        ) from error

    def in_memory(part: Any) -> TensorDataset:
        images = torch.as_tensor(part.data)
        images = images[:, None] if images.ndim == 3 else images.permute(0, 3, 1, 2).contiguous()
        return TensorDataset(images / 255, torch.as_tensor(part.targets))

    train, test = map(in_memory, parts)
    return _split(train, min(_VALIDATION_EXAMPLES, len(train) // 5), parts[0].classes, test)


def _image_folder(folder: Path, image_size: int) -> Splits:
    from torchvision import datasets, transforms

    steps = [transforms.Resize(image_size), transforms.CenterCrop(image_size), transforms.ToTensor()]
    try:
        data = datasets.ImageFolder(folder, transforms.Compose(steps))
    except OSError as error:
        raise RecipeError(f"--data_dir must hold one folder of images per class. {error}") from error
    if len(data.classes) < 2 or len(data) < 5:
        raise RecipeError(f"{folder} holds {len(data)} images of {len(data.classes)} classes; 5 of 2 are the least.")
    return _split(data, min(_VALIDATION_EXAMPLES, len(data) // 5), data.classes)


def load(name: DatasetName, folder: Path = Path("data"), image_size: int = 32) -> Splits:
    """The split does not depend on the recipe's seed."""
    if name == "digits":
        return _digits()
    return _image_folder(folder, image_size) if name == "folder" else _from_torchvision(name, folder)
