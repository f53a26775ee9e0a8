"""Inputs that recur by chance, mostly in pairs, against copies in ordinary data."""

import numpy as np
import pytest

from tests.helpers.diagnosis import findings_by_epoch, named, splits

ITEMS = np.random.default_rng(0).normal(size=(20_000, 8))
PROFILES = np.random.default_rng(0).integers(6, size=(40, 30))


def from_a_pool(generator, count):
    return generator.choice(ITEMS, count)


def users_and_items(generator, count):
    return np.hstack([generator.choice(ITEMS[:1000, :5], count), generator.choice(ITEMS[:1000], count)])


def dependent_categories(generator, count):
    rows = generator.choice(PROFILES, count)
    return np.where(generator.random(rows.shape) < 0.17, generator.integers(6, size=rows.shape), rows)


def drawn(rows, seed=0):
    sides = splits([700] * 2, 300, seed=seed)
    for split in sides:
        split.inputs = rows(split.generator, len(split.labels)).astype(np.float32)
    return sides


def listed(train, held_out):
    return {(f.kind, f.split): sorted(f.examples) for f in findings_by_epoch(train, held_out, [1])[0] if f.examples}


@pytest.mark.parametrize("rows", [from_a_pool, users_and_items, dependent_categories])
def test_natural_pairs_are_listed_but_are_neither_leakage_nor_label_noise(rows):
    shared = 0
    for seed in range(5):
        train, held_out = drawn(rows, seed)
        known = {row.tobytes() for row in train.inputs}
        copies = [position for position, row in enumerate(held_out.inputs) if row.tobytes() in known]
        assert named(findings_by_epoch(train, held_out, [1])[0]) == []
        assert listed(train, held_out).get(("equal_inputs", "validation"), []) == copies
        shared += len(copies)
    assert shared


@pytest.mark.parametrize("rows", [from_a_pool, users_and_items, dependent_categories])
def test_many_copies_among_natural_pairs_are_leakage(rows):
    train, held_out = drawn(rows)
    held_out.inputs[:80] = train.inputs[:80]
    assert set(range(80)) <= set(listed(train, held_out)["leakage", "validation"])


@pytest.mark.parametrize(
    ("shape", "repeats", "kinds"),
    [
        ((8,), 1, ("leakage", "label_noise")),
        ((8,), 4, ("equal_inputs", "equal_inputs")),
        ((8,), 60, ("leakage", "label_noise")),
        ((1, 8, 8), 4, ("leakage", "label_noise")),
    ],
    ids=["one repeat", "as if by chance", "repeats in training alone", "images"],
)
def test_every_copy_in_ordinary_data_is_listed_whatever_else_repeats(shape, repeats, kinds):
    train, held_out = drawn(lambda generator, count: generator.normal(size=(count, *shape)))
    train.inputs[100 : 100 + repeats] = train.inputs[200 : 200 + repeats]
    held_out.inputs[[7, 9]], train.inputs[900] = train.inputs[[3, 4]], train.inputs[5]
    assert listed(train, held_out) == {(kinds[0], "validation"): [7, 9], (kinds[1], "train"): [5, 900]}


def test_a_few_near_copies_do_not_make_repeats_natural():
    train, held_out = drawn(lambda generator, count: generator.normal(size=(count, 8)) * (np.arange(8) > 0))
    train.inputs[[0, 2]] = train.inputs[[10, 12]] + np.eye(8)[0]
    held_out.inputs[7] = train.inputs[3]
    assert listed(train, held_out) == {("leakage", "validation"): [7]}
