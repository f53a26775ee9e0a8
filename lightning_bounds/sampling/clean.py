"""The training examples without augmentation, for data sets that follow torchvision's `transform` convention."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, DataLoader, Subset

from lightning_bounds.errors import users_code
from lightning_bounds.sampling.loaders import batch_size_of

# torchvision's data sets apply the first to the input, or the second to the input and the target together.
_TRANSFORMS = ("transform", "transforms")
# How far augmentation may move the inputs' mean, in standard deviations, and by what factor their spread.
_SHIFT, _STRETCH = 0.5, 1.5


def underlying(dataset: Any) -> Iterator[Any]:
    """The data sets that hold the examples, below any `Subset` and `ConcatDataset`, and those wrappers first."""
    yield dataset
    if isinstance(dataset, Subset | ConcatDataset):
        for part in dataset.datasets if isinstance(dataset, ConcatDataset) else [dataset.dataset]:
            yield from underlying(part)


def _transforms_of(dataset: Any) -> dict[str, Any]:
    return {name: value for name, value in getattr(dataset, "__dict__", {}).items() if name in _TRANSFORMS}


def _with_transforms(dataset: Any, transforms: dict[str, Any]) -> Any:
    """A shallow copy, which shares the examples themselves."""
    with users_code("Copying the training set"):
        twin = copy.copy(dataset)
    if own := _transforms_of(dataset):
        vars(twin).update({name: transforms.get(name) for name in own})
    elif isinstance(dataset, Subset):
        twin.dataset = _with_transforms(dataset.dataset, transforms)
    elif isinstance(dataset, ConcatDataset):
        twin.datasets = [_with_transforms(part, transforms) for part in dataset.datasets]
    return twin


def with_validations_transform(train: DataLoader[Any], validation: DataLoader[Any]) -> Iterator[DataLoader[Any]]:
    """Unverified loaders of the training set: with its own collate function, then with validation's."""
    transforms = next(filter(None, map(_transforms_of, underlying(validation.dataset))), None)
    if transforms is None or not any(map(_transforms_of, underlying(train.dataset))):
        return
    dataset = _with_transforms(train.dataset, transforms)
    options = {name: getattr(train, name) for name in ("num_workers", "worker_init_fn", "multiprocessing_context")}
    for collate in [train.collate_fn, validation.collate_fn][: 1 + (train.collate_fn is not validation.collate_fn)]:
        yield DataLoader(dataset, batch_size_of(train), collate_fn=collate, **options)


def are_on_one_scale(augmented: Sequence[Tensor], clean: Sequence[Tensor]) -> bool:
    """Whether the same examples, read both ways, look alike to a model. A missing normalisation makes them differ."""
    sides = (
        [tensor.cpu().double().flatten() for tensor in side if tensor.is_floating_point()]
        for side in (augmented, clean)
    )
    before, after = (torch.std_mean(torch.cat(side)) if side else None for side in sides)
    if before is None or after is None:
        return before is after
    smaller, larger = sorted([float(before[0]), float(after[0])])
    return larger <= _STRETCH * smaller and abs(float(before[1] - after[1])) <= _SHIFT * larger
