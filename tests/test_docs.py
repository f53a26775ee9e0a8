import re
from pathlib import Path

import pytest

import lightning_bounds

DOCS = Path(__file__).parents[1] / "docs"


@pytest.mark.parametrize("example", re.findall(r"```python\n(.*?)```", (DOCS / "paths.md").read_text("utf-8"), re.S))
def test_the_examples_run(example):
    exec(example, {"__name__": "example"})


def test_every_public_name_is_in_the_manual():
    manual = "".join(page.read_text("utf-8") for page in DOCS.glob("*.md"))
    assert [name for name in lightning_bounds.__all__ if name not in manual] == []
