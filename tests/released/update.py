"""Rewrites pinned numbers on purpose: `python -m tests.released.update 'class_gap_loss_low/*' ...`.

Only the keys that match a pattern and whose numbers have changed are rewritten, and those no longer logged are removed.
"""

import sys
from fnmatch import fnmatchcase

from tests.released import stored
from tests.released.runs import RUNS


def update(patterns):
    for name, run in RUNS.items():
        pinned = stored.read(f"numbers/{name}")
        keys = [key for key in pinned if any(fnmatchcase(key, pattern) for pattern in patterns)]
        now = run() if keys else {}
        for key in keys:
            if key not in now:
                print(f"{name}: removed {key}")
                del pinned[key]
            elif not stored.agrees(now[key], pinned[key]):
                print(f"{name}: rewrote {key}")
                pinned[key] = stored.rounded(now[key])
        stored.write(f"numbers/{name}", pinned)


if __name__ == "__main__":
    update(sys.argv[1:] or sys.exit(__doc__))
