import csv
import logging
import os

import numpy as np
import pytest
import torch

from common import options
from lightning_bounds.pac_bayes import draws

pytest.register_assert_rewrite("tests.helpers")
pytest_plugins = ["pytester", "tests.helpers.named_warnings"]
# The search for doctests would import the simulator, which takes over the whole process.
collect_ignore = ["helpers"]
for name in ("lightning.pytorch", "pytorch_lightning", "lightning.fabric"):
    logging.getLogger(name).setLevel(logging.ERROR)
if os.environ.get("PYTEST_XDIST_WORKER"):
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def seeded_in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.fixture
def device():
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture
def run(tmp_path):
    """Runs a recipe with its output in `tmp_path / "out"`, and gives the rows of one of its tables."""

    def run(recipe, table, *arguments):
        options.main(recipe, ["--output", str(tmp_path / "out"), "--progress", "false", *map(str, arguments)])
        with (tmp_path / "out" / f"{table}.csv").open(encoding="utf-8") as file:
            return list(csv.DictReader(file))

    yield run
    logging.disable(logging.NOTSET)


@pytest.fixture(autouse=True)
def seeded_noise(monkeypatch):
    """The noise goes on from one draw to the next, and is the same in each run of a test. Gives the real source."""
    real, generator = draws.fresh_generator, np.random.default_rng(0)
    monkeypatch.setattr(draws, "fresh_generator", lambda: generator)
    return real
