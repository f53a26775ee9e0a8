"""Augmented training sets that follow torchvision's `transform` convention are measured with validation's."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset, default_collate
from torchvision import transforms
from torchvision.datasets import ImageFolder, VisionDataset

from lightning_bounds import ClassGapMonitor, MonitorWarning, RobustGapMonitor
from tests.helpers.harness import Classifier, assert_has, fit, gaps_of, said, seed_all, training_state

GENERATOR = torch.Generator().manual_seed(0)
LABELS = torch.arange(120) % 3
IMAGES = (torch.rand(120, 1, 6, 6, generator=GENERATOR) + (torch.arange(6) // 2 == LABELS.view(-1, 1, 1, 1)) / 4) / 1.25
NORMALISE = transforms.Normalize(0.5, 0.25)
AUGMENT = transforms.Compose([transforms.RandomCrop(6, 1, padding_mode="edge"), transforms.RandomHorizontalFlip()])
BOTH = transforms.Compose([AUGMENT, NORMALISE])
CLEANED = "read with validation's transform"


class Pictures(VisionDataset):
    def __init__(self, rows, transform, images=IMAGES):
        super().__init__(None, transform=transform)
        self.images, self.labels = images[rows], LABELS[rows]

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return (self.transform or torch.clone)(self.images[index]), self.labels[index]


FIRST, LAST, ALL = slice(72), slice(72, None), slice(None)


def network(channels=1):
    return nn.Sequential(nn.Flatten(), nn.Linear(36 * channels, 3))


def mixing(examples):
    inputs, labels = default_collate(examples)
    return inputs.lerp(inputs.roll(1, 0), 0.2 * torch.rand(()).item()), labels


RIGHT = {
    "plain": lambda: (Pictures(FIRST, BOTH), Pictures(LAST, NORMALISE), {}),
    "subsets": lambda: (Subset(Pictures(ALL, BOTH), range(72)), Subset(Pictures(ALL, NORMALISE), range(72, 120)), {}),
    "concatenated": lambda: (
        ConcatDataset([Pictures(slice(30), BOTH), Subset(Pictures(ALL, BOTH), range(30, 72))]),
        Pictures(LAST, NORMALISE),
        {},
    ),
    "mixing collate": lambda: (Pictures(FIRST, BOTH), Pictures(LAST, NORMALISE), {"collate_fn": mixing}),
}


@pytest.mark.parametrize("options", [{}, {"num_sanity_val_steps": 0, "check_val_every_n_epoch": 2}])
@pytest.mark.parametrize("name", RIGHT)
def test_the_gap_is_that_of_the_clean_examples_and_training_is_unchanged(name, options):
    states, monitor = [], ClassGapMonitor()
    for monitors in ([], [monitor]):
        seed_all()
        train, validation, arguments = RIGHT[name]()
        data = DataLoader(train, 16, shuffle=True, **arguments), DataLoader(validation, 16)
        fit(module := Classifier(network()), *monitors, data=data, **options)
        states.append(training_state(module))
    assert states[0] == states[1]
    clean = (TensorDataset(NORMALISE(IMAGES[rows]), LABELS[rows]) for rows in (FIRST, LAST))
    assert_has(monitor.history[-1], {**gaps_of(module.net, *clean), "class_gap_probe/augmented": 0})
    assert CLEANED in said(monitor)


def test_image_folders_and_the_attack(tmp_path):
    for index, (image, label) in enumerate(zip(IMAGES[:24], LABELS, strict=False)):
        (folder := tmp_path / f"class {label}").mkdir(exist_ok=True)
        transforms.ToPILImage()(image).save(folder / f"{index}.png")
    sets = [ImageFolder(tmp_path, transforms.Compose([*own, transforms.ToTensor()])) for own in ([AUGMENT], [])]
    fit(Classifier(network(3)), monitor := RobustGapMonitor(0.0), data=[DataLoader(own, 8) for own in sets])
    assert_has(monitor.history[-1], {"robust/natural_gap": 0, "robust_probe/augmented": 0})


class Relabelled(Pictures):
    """Its transform also decides the label."""

    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        return image, (label + (self.transform is BOTH)) % 3


def one_set_split_in_two():
    whole = Pictures(ALL, BOTH)
    return Subset(whole, range(72)), Subset(copy.copy(whole), range(72, 120))


WRONG = {
    "validation is augmented too": one_set_split_in_two,
    "validation lacks the normalisation": lambda: (Pictures(FIRST, BOTH), Pictures(LAST, None)),
    "validation was normalised beforehand": lambda: (Pictures(FIRST, BOTH), Pictures(LAST, None, NORMALISE(IMAGES))),
    "training's raw images are larger": lambda: (
        Pictures(FIRST, transforms.RandomCrop(6), IMAGES.repeat(1, 1, 2, 2)),
        Pictures(LAST, None),
    ),
    "training's raw images are bytes": lambda: (
        Pictures(FIRST, transforms.Compose([lambda x: x / 255, BOTH]), (255 * IMAGES).byte()),
        Pictures(LAST, NORMALISE),
    ),
    "other labels": lambda: (Relabelled(FIRST, BOTH), Pictures(LAST, NORMALISE)),
}


@pytest.mark.parametrize("name", WRONG)
def test_a_copy_that_is_not_right_is_not_used(name):
    with pytest.warns(MonitorWarning, match="are augmented"):
        fit(Classifier(network()), monitor := ClassGapMonitor(), data=[DataLoader(own, 16) for own in WRONG[name]()])
    assert monitor.history[-1]["class_gap_probe/augmented"] == 1
    assert CLEANED not in said(monitor)
