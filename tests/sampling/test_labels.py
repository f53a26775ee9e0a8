"""How many examples are read to stratify a sample, and that the sample is the one that a full scan gives."""

from collections import Counter

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset, TensorDataset

from lightning_bounds.sampling import labels, samples
from lightning_bounds.sampling.labels import LabelFinder

LABELS = np.random.default_rng(0).choice(3, 2000, p=[0.9, 0.09, 0.01])
SIZE = 90


class Labelled(Dataset):
    def __init__(self, values=LABELS, **offered):
        self.values = values
        vars(self).update(offered)

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        return 0.0, int(self.values[index])


class WithProperty(Labelled):
    @property
    def targets(self):
        self.was_asked = True
        return self.values.tolist()


def stratify(dataset, finder=None):
    """The sample's keys, the classes' sizes, and the number of examples read."""
    reads = []

    def labels_of(batch):
        reads.append(len(batch[1]))
        return batch[1]

    return *samples.stratified_keys(DataLoader(dataset, 100), range(len(dataset)), SIZE, labels_of, None, finder), sum(
        reads
    )


def by_full_scan(dataset):
    """The classes take turns, each giving its next example in a fixed shuffle."""
    order = torch.randperm(len(dataset), generator=torch.Generator().manual_seed(0)).tolist()
    sizes, turns = Counter(), []
    for place, key in enumerate(order):
        sizes[label := int(dataset[key][1])] += 1
        turns.append((sizes[label], place))
    return [order[place] for place in sorted(place for _, place in sorted(turns)[:SIZE])], dict(sizes)


OFFERING = {
    "list": lambda: Labelled(targets=LABELS.tolist()),
    "tensor": lambda: Labelled(labels=torch.tensor(LABELS)[:, None]),
    "names": lambda: Labelled(targets=[["dog", "cat", "ant"][label] for label in LABELS]),
    "shifted": lambda: Labelled(targets=LABELS + 1),
    "property": WithProperty,
    "TensorDataset": lambda: TensorDataset(torch.zeros(2000), torch.tensor(LABELS), torch.arange(2000)),
    "Subset of ConcatDataset": lambda: Subset(
        ConcatDataset([Labelled(targets=LABELS), Subset(Labelled(labels=LABELS), torch.arange(500, 0, -1))]),
        range(700, 2400),
    ),
}


@pytest.mark.parametrize("kind", OFFERING)
def test_offered_labels_give_the_same_sample_from_few_reads(kind):
    dataset = OFFERING[kind]()
    *found, reads = stratify(dataset)
    assert tuple(found) == by_full_scan(dataset)
    assert reads <= 3 * labels.CHECKED_EXAMPLES
    assert not hasattr(dataset, "was_asked")


WRONG = {
    "none": None,
    "in another order": LABELS[::-1],
    "right about the large class only": (np.arange(2000) % 500 == 0).astype(int),
    "a placeholder": [0] * 2000,
    "coarser": np.minimum(LABELS, 1),
    "too few": LABELS[:10],
    "ragged": [[0], [1, 2]] * 1000,
    "by name": dict(enumerate(LABELS)),
}


@pytest.mark.parametrize("kind", WRONG)
def test_wrong_labels_are_not_used(kind):
    dataset = Labelled(targets=WRONG[kind])
    assert stratify(dataset)[:2] == by_full_scan(dataset)


@pytest.mark.parametrize("is_small", [True, False])
def test_the_same_data_are_scanned_once(is_small, monkeypatch):
    monkeypatch.setattr(labels, "SCAN_EXAMPLES", 2000 if is_small else 1500)
    finder, dataset = LabelFinder(), Labelled()
    assert stratify(dataset, finder)[2] == (2000 if is_small else 300)
    for again in (dataset, Labelled(), Subset(dataset, np.random.default_rng(1).permutation(2000))):
        *found, reads = stratify(again, finder)
        assert reads == labels.CHECKED_EXAMPLES
        assert tuple(found) == stratify(again)[:2]


def test_data_with_new_labels_are_scanned_again():
    finder, dataset = LabelFinder(), Labelled()
    stratify(dataset, finder)
    dataset.values = LABELS[::-1]
    assert stratify(dataset, finder)[:2] == by_full_scan(dataset)


def test_a_partial_scan_estimates_the_sizes_of_sorted_classes():
    _, sizes, reads = stratify(Labelled(np.arange(100_000) // 25_000))
    assert reads == 4000
    assert sizes == pytest.approx(dict.fromkeys(range(4), 25_000), rel=0.11)  # Four standard errors.
