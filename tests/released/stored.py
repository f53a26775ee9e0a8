"""The files in `tests/fixtures/released`, which hold what the first release did."""

import json
import math
from pathlib import Path

FOLDER = Path(__file__).parents[1] / "fixtures" / "released"


def read(name):
    return json.loads((FOLDER / f"{name}.json").read_text(encoding="utf-8"))


def write(name, entries):
    """One entry a line, so that a diff shows exactly what was changed."""
    lines = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
    (FOLDER / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


def agrees(now, released):
    """Whether the numbers are the same, within what another CPU or release of torch may change."""
    if isinstance(released, dict):
        return isinstance(now, dict) and all(agrees(now.get(name), entry) for name, entry in released.items())
    if isinstance(released, list):
        return isinstance(now, list) and len(now) == len(released) and all(map(agrees, now, released))
    if isinstance(released, float):
        return now is not None and math.isclose(now, released, rel_tol=1e-5, abs_tol=1e-6)
    return now == released


def rounded(numbers):
    """Seven digits are well within what `agrees` allows."""
    return json.loads(json.dumps(numbers), parse_float=lambda text: float(f"{float(text):.7g}"))
