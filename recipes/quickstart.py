"""Train a small network on scikit-learn's digits, with three faults planted for the monitors to find.

It downloads nothing and takes seconds.
"""

from dataclasses import replace

import torch
from torch.utils.data import Subset, TensorDataset

from common import data, models
from common.options import Count, Run, main
from lightning_bounds import ErrorBoundMonitor
from train import fit_and_show

COPIES, EIGHTS = 20, 6
PLANTED = (
    f"Planted in the digits: a third of training's sevens are labelled one, training keeps only {EIGHTS} eights, and "
    f"{COPIES} of its images are also in validation."
)


def with_faults(splits: data.Splits) -> data.Splits:
    (images, labels), (held_out, held_out_labels) = map(data.as_tensors, (splits.train, splits.validation))
    is_kept = (labels != 8) | ((labels == 8).cumsum(0) <= EIGHTS)
    images, labels = images[is_kept], labels[is_kept]
    validation = TensorDataset(torch.cat([held_out, images[:COPIES]]), torch.cat([held_out_labels, labels[:COPIES]]))
    labels[torch.where(labels == 7)[0][::3]] = 1
    train, validation_part = (Subset(part, range(len(part))) for part in (TensorDataset(images, labels), validation))
    return replace(splits, train=train, validation=validation_part)


def quickstart(run: Run, epochs: Count = 30) -> None:
    """How long to train.

    Args:
        epochs: Passes over the training data.
    """
    print(PLANTED)
    torch.set_num_threads(
        1
    )  # So small a network gains nothing from more, and on a busy machine they wait for each other.
    splits = with_faults(data.load("digits"))
    module = models.Classifier(models.build("mlp", splits.shape, len(splits.class_names)))
    guarantee = ErrorBoundMonitor(class_names=splits.class_names)
    fit_and_show(run, "digits-mlp", module, splits, splits.loaders(32), epochs, [guarantee])


if __name__ == "__main__":
    main(quickstart)
