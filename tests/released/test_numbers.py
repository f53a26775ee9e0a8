"""Seeded runs give the numbers of the first release. They may log further keys.

To change a number on purpose, edit its line in `tests/fixtures/released/numbers`, or rewrite the keys that match a
pattern with `python -m tests.released.update 'class_gap_loss_low/*'`. Say in the commit why the old one was wrong.
"""

import pytest

from tests.released import stored
from tests.released.runs import RUNS


@pytest.mark.parametrize("name", RUNS)
def test_a_seeded_run_gives_the_released_numbers(name):
    now, released = RUNS[name](), stored.read(f"numbers/{name}")
    changed = [key for key in released if not stored.agrees(now.get(key), released[key])]
    assert not changed, "\n".join(f"{key}: was {released[key]}, is {now.get(key, 'gone')}" for key in changed)
