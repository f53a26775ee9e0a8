"""Walking nested arguments."""

import pytest

from lightning_bounds.graph.inputs import leaves_in, map_leaves


@pytest.mark.parametrize(
    ("leaf_type", "leaves", "doubled"),
    [
        (int, [1, 3, 5], (2, [2.5, (6, "a")], {"key": 10})),
        (float | str, [2.5, "a"], (1, [5.0, (3, "aa")], {"key": 5})),
    ],
)
def test_plain_values_can_be_leaves(leaf_type, leaves, doubled):
    tree = (1, [2.5, (3, "a")], {"key": 5})
    assert leaves_in(tree, leaf_type) == leaves
    assert map_leaves(lambda leaf: 2 * leaf, tree, leaf_type) == doubled
